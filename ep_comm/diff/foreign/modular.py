"""Records an object with the `prepare` and `finalize` of vLLM's modular kernels."""

import collections
import threading
from collections.abc import Callable
from typing import Any

import torch

from ep_comm.diff.foreign import formats
from ep_comm.diff.foreign.call import Arrival, ForeignCall, Site, is_watched
from ep_comm.diff.recorder import muted

_PREPARE = ("a1", "topk_weights", "topk_ids", "num_experts", "expert_map", "on_input", "quant_config", "deferred")
_FINALIZE = ("output", "fused_expert_output", "topk_weights", "topk_ids", "on_input", "reducer")
_KEYWORDS = {
    "apply_router_weight_on_input": "on_input",
    "defer_input_quant": "deferred",
    "weight_and_reduce_impl": "reducer",
}
_WEIGHING_REDUCERS = ("TopKWeightAndReduceDelegate", "TopKWeightAndReduceContiguous")

Finish = Callable[[Any], None]


def named(names: tuple[str, ...], args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    given = dict(zip(names, args, strict=False)) | {_KEYWORDS.get(key, key): value for key, value in kwargs.items()}
    return dict.fromkeys(names) | given


def arrival_for(quant_config: Any, values: torch.Tensor, scales: torch.Tensor | None, **rest: Any) -> Arrival:
    promised, global_scale = formats.promised_by(quant_config), None
    if promised == "fp8_tensor" and scales is None and values.element_size() == 1:
        scales = getattr(quant_config, "a1_scale", None)
    elif promised in ("nvfp4", "nvfp4_swizzled"):
        global_scale = getattr(quant_config, "a1_gscale", None)
    return Arrival(values, scales, promised, global_scale=global_scale, **rest)


def _then(result: Any, finish: Finish) -> Any:
    """`result` is a receiver, or a hook and a receiver. Add `finish` to the receiver."""
    hook, receiver = result if isinstance(result, tuple) else (None, result)

    def receive() -> Any:
        with muted():
            received = receiver()
        finish(received)
        return received

    def run_hook() -> None:
        with muted():
            hook()  # type: ignore[misc]

    return (hook and run_hook, receive) if isinstance(result, tuple) else receive


class ModularTap:
    """Wraps the object's own methods in place, so that it keeps its class."""

    def __init__(self, inner: Any, site: Callable[[], Site]) -> None:
        self._site = site
        # Micro-batches run a thread each. Within a thread, batches are finalized in the order of their prepares.
        self._open: dict[int, collections.deque[ForeignCall]] = collections.defaultdict(collections.deque)
        for name, begin in self.beginnings().items():
            if hasattr(inner, name):
                setattr(inner, name, self._wrapped(getattr(inner, name), begin, name))
        inner.ep_comm_tap = self

    def beginnings(self) -> dict[str, Callable[..., Finish]]:
        """By method: what to do with its arguments, which gives what to do with its result."""
        halves = {"prepare": self._begin_prepare, "finalize": self._begin_finalize}
        return halves | {f"{name}_async": begin for name, begin in halves.items()}

    def padding(self, tokens: int) -> torch.Tensor | None:
        """bool by token, for a server that tells."""
        return None

    def unchecked_sums(self) -> str | None:
        return None

    def take_open(self) -> ForeignCall | None:
        """This thread's oldest call that was prepared, and not finalized."""
        waiting = self._open.get(threading.get_ident())
        call = waiting.popleft() if waiting else None
        if not waiting:
            self._open.pop(threading.get_ident(), None)
        return call

    def _wrapped(self, method: Callable[..., Any], begin: Callable[..., Finish], name: str) -> Callable[..., Any]:
        opens = name.startswith("prepare")

        def wrapped(*args: Any, **kwargs: Any) -> Any:
            call = None if not is_watched() else ForeignCall() if opens else self.take_open()
            if call is None:
                return method(*args, **kwargs)
            steps: list[Finish] = []
            with call.guarded():
                steps.append(begin(call, args, kwargs))

            def finish(result: Any) -> None:
                if opens:
                    self._open[threading.get_ident()].append(call)
                with call.guarded():
                    for step in steps:
                        step(result)

            with muted():
                result = method(*args, **kwargs)
            if name.endswith("_async"):
                return _then(result, finish)
            finish(result)
            return result

        return wrapped

    def _begin_prepare(self, call: ForeignCall, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Finish:
        given, site = named(_PREPARE, args, kwargs), self._site()
        x, experts = given["a1"], given["expert_map"]
        call.begin(site, x.device)
        tokens = x, given["topk_ids"], given["topk_weights"], given["num_experts"]
        own = range(given["num_experts"]) if experts is None else experts
        call.sent(*tokens, own, padding=self.padding(len(x)), on_input=bool(given["on_input"]))
        return lambda result: call.arrived(_arrival(given["quant_config"], *result))

    def _begin_finalize(self, call: ForeignCall, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Finish:
        given = named(_FINALIZE, args, kwargs)
        results, ids = given["fused_expert_output"], given["topk_ids"]
        # Experts return either their weighted sum, or a result for each pick that `finalize` weighs and adds.
        by_pick = results.dim() == 3
        if not by_pick and type(given["reducer"]).__name__ in _WEIGHING_REDUCERS and len(results) == ids.numel():
            results, by_pick = results.unflatten(0, tuple(ids.shape)), True
        call.computed(results, is_weighted=not by_pick or bool(given["on_input"]))
        return lambda _: call.returned(given["output"], self.unchecked_sums())


def _arrival(quant_config: Any, values: torch.Tensor, scales: Any, meta: Any, ids: Any, weights: Any) -> Arrival:
    counts = getattr(meta, "expert_num_tokens", None)
    if values.dim() == 3:
        return arrival_for(quant_config, values, scales, counts=counts)
    if (alignment := getattr(meta, "expert_input_alignment", None)) and counts is not None:
        return arrival_for(quant_config, values, scales, weights=weights, counts=counts, alignment=alignment)
    # DeepEP V2 may leave it to the experts to make the ids global, and to ignore those of dead rows.
    if getattr(meta, "rank_expert_offset", None) is not None:
        rest = {"has_local_ids": True, "live_count": meta.psum_recv_per_rank[-1:]}
        return arrival_for(quant_config, values, scales, ids=ids, weights=weights, **rest)
    return arrival_for(quant_config, values, scales, ids=ids, weights=weights)
