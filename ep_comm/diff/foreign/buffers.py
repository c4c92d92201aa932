"""Records DeepEP's `Buffer` and `ElasticBuffer`, and FlashInfer's `MoEEpCommunication`."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch

from ep_comm.diff.foreign import formats
from ep_comm.diff.foreign.call import Arrival, ForeignCall, Site, counts_from_ends, is_watched
from ep_comm.diff.recorder import muted

_MOST_OPEN = 64
Arguments = dict[str, Any]


class _BufferTap:
    """For each wrapped method `name`, `_before_name` gets its arguments and `_after_name` its result too."""

    METHODS: tuple[str, ...] = ("dispatch", "combine")

    def __init__(self, inner: Any, site: Callable[[], Site]) -> None:
        self._inner, self._site = inner, site
        self._open: dict[int, tuple[object, ForeignCall]] = {}
        """By the identity of a handle, which is held so that it stays unique."""
        for name in self.METHODS:
            setattr(inner, name, self._wrapped(name, getattr(inner, name)))
        inner.ep_comm_tap = self

    def _wrapped(self, name: str, method: Callable[..., Any]) -> Callable[..., Any]:
        signature, before, after = (
            inspect.signature(method),
            getattr(self, f"_before_{name}"),
            getattr(self, f"_after_{name}"),
        )

        @functools.wraps(method)
        def wrapped(*args: Any, **kwargs: Any) -> Any:
            if not is_watched():
                return method(*args, **kwargs)
            try:
                bound = signature.bind(*args, **kwargs)
            except TypeError:
                return method(*args, **kwargs)
            bound.apply_defaults()
            given = bound.arguments
            call = ForeignCall() if name.endswith("dispatch") else self._open.pop(id(given.get("handle")), (0, None))[1]
            if call is not None:
                with call.guarded():
                    before(call, given)
            with muted():
                result = method(*args, **kwargs)
            if call is not None:
                with call.guarded():
                    return after(call, given, result) or result
            return result

        return wrapped

    def _leave_open(self, handle: object, call: ForeignCall) -> None:
        self._open[id(handle)] = handle, call
        if len(self._open) > _MOST_OPEN:
            self._open.pop(next(iter(self._open)))[1].leave_out("a dispatch was never combined")

    def _before_combine(self, call: ForeignCall, given: Arguments) -> None:
        call.computed(given["x"], is_weighted=True)

    def _after_combine(self, call: ForeignCall, given: Arguments, result: Any) -> None:
        _wait(call, result[2])
        call.returned(result[0], "combine adds a bias" if given.get("bias") is not None else None)

    def _send(self, call: ForeignCall, given: Arguments, num_experts: Callable[[], int]) -> None:
        x, scales = _pair(given["x"])
        call.begin(self._site(), x.device)
        if given["topk_idx"] is None or given["topk_weights"] is None:
            return call.leave_out("a dispatch was given no topk_idx and topk_weights")
        call.sent(x, given["topk_idx"], given["topk_weights"], num_experts(), None, scales=scales)


def _pair(rows: Any) -> tuple[torch.Tensor, torch.Tensor | None]:
    return (rows[0], rows[1]) if isinstance(rows, tuple) else (rows, None)


def _arrival(rows: Any, **rest: Any) -> Arrival:
    return Arrival(*_pair(rows), formats.inferred(*_pair(rows)), **rest)


def _wait(call: ForeignCall, event: Any) -> None:
    """The copies run on the caller's stream, and the library may still be writing on its own."""
    if call.is_wanted and getattr(event, "event", None) is not None:
        event.current_stream_wait()


def _once_received(call: ForeignCall, result: tuple[Any, ...], finish: Callable[[], None]) -> tuple[Any, ...]:
    """`result` ends with an event and a hook. If there is a hook, nothing has arrived before it has run."""
    *rest, event, hook = result
    if hook is None:
        _wait(call, event)
        finish()
        return result

    def hook_and_record() -> None:
        with muted():
            hook()
        with call.guarded():
            finish()

    return (*rest, event, hook_and_record)


class DeepEpTap(_BufferTap):
    METHODS: tuple[str, ...] = ("dispatch", "combine", "low_latency_dispatch", "low_latency_combine")

    def _before_dispatch(self, call: ForeignCall, given: Arguments) -> None:
        self._send(call, given, lambda: len(given["num_tokens_per_expert"]))

    def _after_dispatch(self, call: ForeignCall, given: Arguments, result: Any) -> None:
        rows, ids, weights, _, handle, event = result
        if given["handle"] is None:
            self._leave_open(handle, call)
            _wait(call, event)
            call.arrived(_arrival(rows, ids=ids, weights=weights, has_local_ids=True))

    def _before_low_latency_dispatch(self, call: ForeignCall, given: Arguments) -> None:
        call.begin(self._site(), given["x"].device)
        call.sent(given["x"], given["topk_idx"], None, given["num_experts"], None)

    def _after_low_latency_dispatch(self, call: ForeignCall, given: Arguments, result: Any) -> tuple[Any, ...]:
        rows, counts, handle = result[:3]
        self._leave_open(handle, call)
        return _once_received(call, result, lambda: call.arrived(_arrival(rows, counts=counts)))

    def _before_low_latency_combine(self, call: ForeignCall, given: Arguments) -> None:
        call.computed(given["x"], is_weighted=False, picks=(given["topk_idx"], given["topk_weights"]))

    def _after_low_latency_combine(self, call: ForeignCall, given: Arguments, result: Any) -> tuple[Any, ...]:
        lossy = "the results travel in LogFMT" if given.get("use_logfmt") else None
        return _once_received(call, result, lambda: call.returned(result[0], lossy))


class ElasticTap(_BufferTap):
    def _before_dispatch(self, call: ForeignCall, given: Arguments) -> None:
        self._send(call, given, lambda: given["num_experts"])

    def _after_dispatch(self, call: ForeignCall, given: Arguments, result: Any) -> None:
        rows, ids, weights, handle, event = result
        if given["handle"] is not None:
            return
        self._leave_open(handle, call)
        _wait(call, event)
        if given["do_expand"]:
            counts = counts_from_ends(handle.psum_num_recv_tokens_per_expert, handle.expert_alignment)
            call.arrived(_arrival(rows, weights=weights, counts=counts, alignment=handle.expert_alignment))
        else:
            count = handle.psum_num_recv_tokens_per_scaleup_rank[-1:]
            call.arrived(_arrival(rows, ids=ids, weights=weights, has_local_ids=True, live_count=count))


class FlashInferTap(_BufferTap):
    """It has no handles: one dispatch is open at a time."""

    def _before_dispatch(self, call: ForeignCall, given: Arguments) -> None:
        tokens = {"x": (given["hidden_states"], given["hidden_states_scale"]), "topk_idx": given["topk_ids"]}
        self._send(call, given | tokens, lambda: self._inner.params.num_experts)

    def _after_dispatch(self, call: ForeignCall, given: Arguments, result: Any) -> None:
        self._leave_open(None, call)
        rows = result.hidden_states, result.hidden_states_scale
        call.arrived(_arrival(rows, ids=result.topk_ids, weights=result.topk_weights))

    def _before_combine(self, call: ForeignCall, given: Arguments) -> None:
        call.computed(given["expert_output"].flatten(0, -2), is_weighted=True)

    def _after_combine(self, call: ForeignCall, given: Arguments, result: Any) -> None:
        is_lossy = getattr(getattr(self._inner, "config", None), "use_low_precision_combine", False)
        call.returned(result, "the results travel in fp8" if is_lossy else None)


def tap_for(inner: Any) -> tuple[type[_BufferTap], Any] | None:
    """The class that records `inner`, and the process group that `inner` says it uses."""
    if not all(callable(getattr(inner, name, None)) for name in ("dispatch", "combine")):
        return None
    parameters = inspect.signature(inner.dispatch).parameters
    if "hidden_states_scale" in parameters and hasattr(inner, "params"):
        return FlashInferTap, getattr(getattr(inner, "bootstrap", None), "process_group", None)
    if "do_expand" in parameters:
        return ElasticTap, getattr(inner, "group", None)
    return (DeepEpTap, getattr(inner, "group", None)) if hasattr(inner, "low_latency_dispatch") else None
