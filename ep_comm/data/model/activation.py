"""The arithmetic of a layer's experts, from config.json and what its family's code fixes. It is never guessed."""

import dataclasses
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from ep_comm.data.activation import FLAGS, FUNCTIONS, Activation
from ep_comm.data.errors import ArgumentError, CheckpointError
from ep_comm.data.model import other_keys
from ep_comm.data.model.families import ANY, BY_FUNCTION, FAMILIES, UNNAMED, Family, find_family
from ep_comm.data.model.settings import Settings

Arithmetic = str | Mapping[str, Any] | None
"""A family to read config.json as, or the formula itself in the keywords of `ExpertWeights.from_tensors`."""

STATED_KEY = "ep_comm_arithmetic"
_STATED_FIELDS = {name: name for name in ("limit", "alpha", "up_offset", "gate_cap", "up_cap")} | {
    "limit_after_activation": "limit_after_function",
    "router_weight_on_input": "router_weight_on_input",
}
_STATED_KEYS = ("activation", *_STATED_FIELDS, "hidden_size", "interleaved")
# Where these are 0, there is none.
_BOUNDS = ("limit", "gate_cap", "up_cap")
_BOUND_KEYS = {
    key for one in (*FAMILIES.values(), *BY_FUNCTION.values()) for key, field in one.fields.items() if field in _BOUNDS
}
# Each holds, for some layers, keys that replace the model's.
_OVERRIDES = ("block_configs", "mtp_block_configs", "per_layer_config")


class Formula:
    """Reads the experts' arithmetic. `sections` lead from all of config.json to its language model's part."""

    def __init__(self, sections: Sequence[Settings], text: Settings, stated: Arithmetic) -> None:
        self._sections, self._text = sections, text
        self._is_stated = stated is not None or STATED_KEY in sections[0]
        self._name = "this model"
        self._own = self._recognize()
        self.family = self._own
        """None if its code has not been read."""
        self._interleaved: bool | None = None
        self._numbers = text
        if stated is not None:
            value = stated if isinstance(stated, str) or not isinstance(stated, Mapping) else dict(stated)
            self._state(Settings(text.file, {"arithmetic": value}, "the argument "), "arithmetic")
        elif self._is_stated:
            self._state(sections[0], STATED_KEY)

    def _recognize(self) -> Family | None:
        """Servers choose the code by the architecture, and new models often borrow a model type."""
        for section in reversed(self._sections):
            for key in ("architectures", "model_type"):
                if name := section.get(key):
                    # torch's fully_shard renames the class that a model is then saved under.
                    self._name = str(name[0] if isinstance(name, list) else name).removeprefix("FSDP")
                    self._named_by = section, key
                    return find_family(self._name)
        return UNNAMED

    def _state(self, holder: Settings, key: str) -> None:
        if isinstance(name := holder.get(key), str):
            self.family = find_family(name)
            if self.family is None:
                raise holder.error(key, f"is {name!r}, which is no family that ep_comm knows")
            return
        stated = self._numbers = holder.section(key)
        for other in stated.values.keys() - _STATED_KEYS:
            raise stated.error(other, f"is not a keyword; those are {', '.join(_STATED_KEYS)}")
        function: Any = stated.word("activation", among=FUNCTIONS)
        self._interleaved = stated.flag("interleaved", False) if "interleaved" in stated else None
        self.family = Family(Activation(function), _STATED_FIELDS, words=())

    def is_interleaved(self, module: str, in_blocks: bool) -> bool:
        """Whether gate and up alternate row by row in `module`. Its shape is the same either way."""
        if self._interleaved is not None:
            return self._interleaved
        if in_blocks:  # gpt-oss's MXFP4
            return True
        named = self.family if self._numbers is self._text else None
        answers = {one.interleaved == module for one in (self._own, named) if one is not None and one is not UNNAMED}
        # Inkling's w13 is interleaved, and the w13 that servers hold is not.
        if len(answers) > 1 or (module == "w13" and answers != {True}):
            raise CheckpointError(
                f"{self._text.file}: it is unknown whether gate and up alternate row by row in the {module} of "
                f'{self._name}. Give the formula, as in arithmetic={{"activation": "silu", "interleaved": False}}'
            )
        return answers == {True}

    def width(self) -> int | None:
        """What the experts take and return, if that is not the model's hidden size."""
        if self._numbers is not self._text and "hidden_size" in self._numbers:
            return self._numbers.integer("hidden_size")
        if self.family is not None and self.family.width_key:
            return self._text.integer(self.family.width_key)
        return next((self._text.integer(key) for key in other_keys.LATENT if self._text.get(key)), None)

    def check_width(self, hidden_size: int) -> None:
        """Raises if a key that we don't know may hold a latent width."""
        for settings, key in self._unknown_keys(self.family or UNNAMED):
            value = settings.get(key)
            is_narrower = type(value) is int and 8 <= value < hidden_size and value % 8 == 0
            is_their_size = other_keys.names_routed_experts(key) and re.search("hidden|dim|width", key)
            if value and (is_narrower or is_their_size or re.search("latent|compression", key)):
                raise settings.error(
                    key,
                    f"is {value!r}, which ep_comm doesn't know, and may be the width that the experts work at. "
                    f'Give that width as hidden_size=, or as "hidden_size" under "{STATED_KEY}" in this file',
                )

    def activation(self, layer: int, gated: bool) -> Activation:
        if self.family is None:
            section, key = self._named_by
            raise self._refusal(section, key, f"is {self._name!r}, whose experts' arithmetic ep_comm doesn't know")
        family = self._with_its_function(self.family)
        for settings, key in self._unknown_keys(family):
            problem = (
                f"is {settings.get(key)!r}, and ep_comm doesn't know what that does to the experts of {self._name}"
            )
            raise self._refusal(settings, key, problem)
        for key, value in family.fixed.items():
            if key in self._text and self._text.get(key) != value:
                raise self._refusal(self._text, key, f"is {self._text.get(key)!r}, and only {value!r} is supported")
        for key in family.required:
            # A null cap says that there is none.
            if key not in (self._text.values if key in _BOUND_KEYS else self._text):
                raise self._refusal(self._text, key, f"is missing, and {self._name} has no sure default for it")
        fields: dict[str, Any] = {}
        for key, field in family.fields.items():
            if key in self._numbers.values:
                value = self._read(key, field, layer, getattr(family.base, field))
                if fields.setdefault(field, value) != value:
                    raise self._refusal(self._numbers, key, f"is {value}, but another key gives {fields[field]}")
        activation = dataclasses.replace(family.base, **fields)
        try:
            return activation.checked(gated)
        except ArgumentError as error:
            raise CheckpointError(f"{self._text.file}: gives the experts {activation}, but {error}") from None

    def _read(self, key: str, field: str, layer: int, default: Any) -> float | bool | None:
        settings = self._numbers.entry(key, layer) if isinstance(self._numbers.get(key), list) else self._numbers
        if field in FLAGS:
            return settings.flag(key, default)
        if field not in _BOUNDS:
            return settings.number(key, default)
        # A null limit turns the family's off. SiTU always has its cap.
        return settings.number(key, 0.0) or (default if field == "gate_cap" else None)

    def _with_its_function(self, family: Family) -> Family:
        text, key = self._text, family.function_key
        if family.words == ():
            return family
        if key not in text:
            # The family's code ignores hidden_act, so it can only confirm the default.
            same = family.words or [w for w, one in BY_FUNCTION.items() if one.base.function == family.base.function]
            if "hidden_act" in text and text.word("hidden_act") not in same:
                raise self._refusal(text, "hidden_act", f"is {text.word('hidden_act')!r}, but {self._name} reads {key}")
            return family
        if key == "ffn_act_fn" and isinstance(text.get(key), dict):
            function = text.section(key)
            for argument in function.values.keys() - {"name"}:
                raise self._refusal(function, argument, "is an argument of the activation, which is not supported")
            word = function.word("name", default="silu")
        else:
            word = text.word(key)
        if word not in (words := family.words or BY_FUNCTION):
            raise self._refusal(text, key, f"is {word!r}, which is not supported; the choices are {', '.join(words)}")
        if family.words is not ANY:
            return family
        named = BY_FUNCTION[word]
        flags = {name: getattr(family.base, name) for name in FLAGS}
        base = dataclasses.replace(named.base, limit=named.base.limit or family.base.limit, **flags)
        return dataclasses.replace(family, base=base, fields={**family.fields, **named.fields})

    def _unknown_keys(self, family: Family) -> Iterator[tuple[Settings, str]]:
        """Those that are neither read for `family` nor known to be about something else."""
        if self._is_stated:
            return
        read = {"hidden_act", family.function_key, family.width_key, *family.fields, *family.fixed, *other_keys.LATENT}
        read.update(*(keys for start, keys in other_keys.ELSEWHERE_IN.items() if self._name.lower().startswith(start)))
        own = self._sections[-1]
        for settings in (own, own.section("ffn_config")):
            yield from ((settings, key) for key in _unknown(settings) if key not in read and key not in _OVERRIDES)
        for key in filter(own.get, _OVERRIDES):
            entries = own.get(key)
            for entry in (
                entries.values() if isinstance(entries, dict) else entries if isinstance(entries, list) else ()
            ):
                layer = Settings(own.file, entry if isinstance(entry, dict) else {}, f"{own.prefix}{key}.*.")
                yield from ((layer, name) for name in _unknown(layer) if layer.get(name) != own.get(name))
        # The other keys around a language model are those of the other towers.
        for outer in self._sections[:-1]:
            about_experts = (key for key in _unknown(outer) if other_keys.names_routed_experts(key))
            yield from ((outer, key) for key in about_experts if outer.get(key) != own.get(key))

    def _refusal(self, settings: Settings, key: str, problem: str) -> CheckpointError:
        advice = (
            'To state the arithmetic, name a family that computes the same, as in arithmetic="qwen3_moe", '
            'or give the formula, as in arithmetic={"activation": "silu", "limit": 7.0}. '
            f'Either may also stand under "{STATED_KEY}" in config.json, where the commands find it too'
        )
        return CheckpointError(f"{settings.error(key, problem)}. {advice}")


def _unknown(settings: Settings) -> Iterator[str]:
    for key, value in settings.values.items():
        is_off = not (any(value) if isinstance(value, list) else value)
        # False may also turn a part of the usual expert off.
        is_absent = value is None or (is_off and (key in _BOUND_KEYS or not other_keys.may_name_a_part(key)))
        if not is_absent and not other_keys.leaves_experts_alone(key):
            yield key
