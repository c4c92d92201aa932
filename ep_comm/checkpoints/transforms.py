"""Rotations. One that was folded into the weights needs nothing from us, and one at run time is refused."""

import re
from collections.abc import Iterator

from ep_comm.checkpoints.linear import Linear
from ep_comm.checkpoints.names import locate
from ep_comm.checkpoints.rules import compile_pattern
from ep_comm.checkpoints.store import Store
from ep_comm.data.model.settings import Settings

_FOLDED, _IN_ATTENTION, _AROUND_A_MODULE = ("weight_input", "weight_output"), ("q_attn", "k_cache"), ("input", "output")
_NO_EXPERTS_CLASS = re.compile(r"\w*(Attention|Embedding|Norm)|lm_head")
# Saving can rename and fuse modules after the targets were recorded.
_OTHER_NAMES = ("gate_proj", "up_proj", "down_proj", "gate_up_proj", "w1", "w2", "w3")
_QUARK_AT_RUN_TIME = ("r4", "online_r1_rotation", "online-had")


class Transforms:
    def __init__(self, settings: Settings | None, store: Store) -> None:
        self._at_run_time: list[Settings] = []
        self._store = store
        if settings is None:
            return
        groups = settings.section("transform_config").section("config_groups")
        for step in (step for name in groups.values for step in groups.section(name).sections("apply")):
            if step.word("location", among=_FOLDED + _IN_ATTENTION + _AROUND_A_MODULE) not in _FOLDED:
                self._at_run_time.append(step)
        _check_quark(settings, store)

    def refuse_any(self) -> None:
        for name in _stored_rotations(self._store):
            raise self._store.tensor(name).error("is a rotation at run time, which is not supported")
        for step in self._at_run_time:
            raise step.error("location", f"is {step.word('location')!r}, and transforms at run time are not supported")

    def refuse_on(self, linear: Linear) -> None:
        for step in self._at_run_time:
            if step.word("location") in _AROUND_A_MODULE and _is_applied(step, linear.stem):
                problem = f"puts a transform on {linear.stem} at run time, which is not supported"
                raise step.error("location", f"is {step.word('location')!r}, and {problem}")


def _check_quark(settings: Settings, store: Store) -> None:
    """Quark stores a module's rotation beside its weights, where it is refused as unread. Early releases didn't."""
    for algorithm in settings.sections("algo_config"):
        for key in filter(algorithm.get, _QUARK_AT_RUN_TIME):
            if not _stored_rotations(store):
                raise algorithm.error(key, "is set, and rotations at run time are not supported")


def _stored_rotations(store: Store) -> list[str]:
    return [name for name in store.names if name.endswith(".input_rotation")]


def _is_applied(step: Settings, stem: str) -> bool:
    targets, ignored = _names(step, "targets"), _names(step, "ignore")
    if any(_matches(step, target, stem) for target in ignored):
        return False
    if any(target.isidentifier() and not _NO_EXPERTS_CLASS.fullmatch(target) for target in targets):
        return True  # a class, which the files don't record
    return any(_matches(step, target, name) for name in _spellings(stem) for target in targets)


def _spellings(stem: str) -> Iterator[str]:
    """What the projection, and the modules of its layer that hold it, may have been called."""
    rest = place[1] if (place := locate(stem)) else stem
    layer, parts = stem.removesuffix(rest), rest.split(".")
    for block in {parts[0], "mlp"}:
        path = [block, *parts[1:]]
        yield from (layer + ".".join(path[:length]) for length in range(1, len(path) + 1))
        for module in _OTHER_NAMES:
            yield layer + ".".join([*path[:-1], module])
            yield layer + ".".join([block, "experts", "0", module])


def _matches(step: Settings, target: str, name: str) -> bool:
    if target.startswith("re:"):
        return compile_pattern(target.removeprefix("re:"), step, "targets").match(name) is not None
    place = locate(target)
    return target == name or (place is not None and place == locate(name))


def _names(step: Settings, key: str) -> list[str]:
    names = step.get(key) or []
    names = [names] if isinstance(names, str) else names
    if not isinstance(names, list) or not all(isinstance(name, str) for name in names):
        raise step.error(key, f"must be a list of strings, not {names!r}")
    return names
