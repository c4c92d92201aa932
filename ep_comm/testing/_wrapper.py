"""The recorder, around any object with the `prepare` and `finalize` of vLLM's modular kernels. Imports no vLLM."""

import collections
import threading
from collections.abc import Callable
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from ep_comm.data.errors import ArgumentError
from ep_comm.data.formats import encoding_of
from ep_comm.diff import layouts
from ep_comm.diff.recorder import Take, active_recorders, group_name, is_muted, muted, warn
from ep_comm.protocol.step import Tag, encode_tag
from ep_kernels.numerics.scale_layout import COLUMN_MAJOR, PACKED

_Inner = TypeVar("_Inner")
_PREPARE = ("a1", "topk_weights", "topk_ids", "num_experts", "expert_map", "on_input", "quant_config", "deferred")
_FINALIZE = ("output", "fused_expert_output", "topk_weights", "topk_ids", "on_input", "reducer")
_PACKED = "fp8_block_ue8m0_packed"
_PACKABLE = ("fp8_block", _PACKED)
_KEYWORDS = {"apply_router_weight_on_input": "on_input", "defer_input_quant": "deferred"}


def recorded(
    prepare_finalize: _Inner, tag: Tag = None, *, group: dist.ProcessGroup | None = None, expects: str | None = None
) -> _Inner:
    """Make a vLLM-style prepare-finalize object record its calls while `ep_comm.record` or EP_COMM_RECORD is on.

    The object's own methods are wrapped in place, so it keeps its class, and it is returned. `tag` is its layer.
    `group` is the process group that it dispatches over, by default the default one. `expects` is the format that the
    experts read, by default the one that `quant_config` describes.
    """
    if not all(callable(getattr(prepare_finalize, name, None)) for name in ("prepare", "finalize")):
        raise ArgumentError(f"a {type(prepare_finalize).__name__} has no prepare and finalize to record")
    if isinstance(getattr(prepare_finalize.prepare, "__self__", None), _Tap):  # type: ignore[attr-defined]
        raise ArgumentError(f"this {type(prepare_finalize).__name__} is already recorded")
    encode_tag(tag)
    if expects is not None:
        encoding_of(expects)
    tap = _Tap(prepare_finalize, tag, group, expects)
    for name in tap.methods:
        setattr(prepare_finalize, name, getattr(tap, name))
    return prepare_finalize


def format_of(quant_config: Any) -> str | None:
    """The format that a `FusedMoEQuantConfig` promises to its experts, or None if there is no such format."""
    dtype, block = getattr(quant_config, "quant_dtype", None), getattr(quant_config, "block_shape", None)
    per_token = getattr(quant_config, "per_act_token_quant", False)
    if dtype is None:
        return "none"
    if dtype in ("nvfp4", "mxfp8"):
        return dtype + "_swizzled" * bool(getattr(quant_config, "is_scale_swizzled", True))
    if dtype == torch.float8_e4m3fn and block is not None:
        return "fp8_block" if block[1] == 128 else None
    if dtype == torch.float8_e4m3fn:
        return "fp8_token" if per_token else "fp8_tensor"
    return "mxfp4" if dtype == "mxfp4" else "int8_token" if dtype == torch.int8 and per_token else None


def _named(names: tuple[str, ...], args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    given = dict(zip(names, args, strict=False)) | {_KEYWORDS.get(key, key): value for key, value in kwargs.items()}
    return dict.fromkeys(names) | given


def _then(result: Any, finish: Callable[[Any], None]) -> Any:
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


class _Tap:
    def __init__(self, inner: Any, tag: Tag, group: dist.ProcessGroup | None, expects: str | None) -> None:
        self._tag, self._group, self._expects, self._name = tag, group, expects, type(inner).__name__
        names = ("prepare", "prepare_async", "finalize", "finalize_async")
        self.methods = {name: getattr(inner, name) for name in names if hasattr(inner, name)}
        # Micro-batches run a thread each. Within a thread, batches are finalized in the order of their prepares.
        self._open: dict[int, collections.deque[list[Take]]] = collections.defaultdict(collections.deque)

    def prepare(self, *args: Any, **kwargs: Any) -> Any:
        return self._call("prepare", self._begin, args, kwargs)

    def prepare_async(self, *args: Any, **kwargs: Any) -> Any:
        return self._call("prepare_async", self._begin, args, kwargs)

    def finalize(self, *args: Any, **kwargs: Any) -> Any:
        return self._call("finalize", self._begin_return, args, kwargs)

    def finalize_async(self, *args: Any, **kwargs: Any) -> Any:
        return self._call("finalize_async", self._begin_return, args, kwargs)

    def _call(
        self, name: str, begin: Callable[..., Callable[[Any], None]], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        # One method may be written in terms of another.
        if is_muted() or not (active_recorders() or any(self._open.values())):
            return self.methods[name](*args, **kwargs)
        finish = begin(args, kwargs)
        with muted():
            result = self.methods[name](*args, **kwargs)
        if name.endswith("_async"):
            return _then(result, finish)
        finish(result)
        return result

    def _begin(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Callable[[Any], None]:
        call = _named(_PREPARE, args, kwargs)
        x, ids, weights = call["a1"], call["topk_ids"], call["topk_weights"]
        group = self._group or (dist.group.WORLD if dist.is_initialized() else None)
        place: tuple[str, int, int, dist.Store]
        if group is None:
            place = "wrapped", 0, 1, dist.HashStore()
        else:
            place = f"wrapped-{group_name(group)}", group.rank(), group.size(), group.get_group_store()
        takes, configured = [], format_of(call["quant_config"])
        for recorder in active_recorders():
            if take := recorder.begin(recorder.stream(*place), x.device, self._tag, self):
                expected = recorder.settings.expected_at(take.address.layer)
                promised = "none" if call["deferred"] else configured
                format = self._expects or (expected if isinstance(expected, str) else promised)
                takes.append(take)
                take.info |= {"transport": self._name, "own_quantizer": False, "combine_format": "none"}
                take.info |= {"format": format or "none", "expects": format or "none", "ends_only": format is None}
                take.info |= {"intermediate_format": configured if call["deferred"] else None}
        waiting = self._open[threading.get_ident()]
        if not takes:
            return lambda result: waiting.append(takes)
        slots = torch.arange(call["num_experts"]) if call["expert_map"] is None else call["expert_map"].cpu()
        experts = (slots[: call["num_experts"]] >= 0).nonzero()[:, 0]
        if call["on_input"]:
            x, weights = x * weights.to(x.dtype), torch.ones_like(weights)
        inputs = {
            "x": x.cpu().clone(),
            "topk_ids": ids.cpu().int().clone(),
            "topk_weights": weights.cpu().float().clone(),
        }

        def finish(result: Any) -> None:
            waiting.append(takes)
            is_packed = getattr(result[1], "dtype", None) == torch.int32
            for take in takes:
                take.info |= {"experts": experts.tolist(), "num_experts": int(call["num_experts"])}
                # Batched rows have no picks to check, and int32 holds the scales of one format only.
                take.info["ends_only"] |= result[0].dim() != 2 or (is_packed and take.info["format"] not in _PACKABLE)
                take.save("input", **inputs)
                if take.info["ends_only"]:
                    warn(f"can't read what {self._name}.prepare returns, so only inputs and outputs are recorded")
                else:
                    _save_received(take, call, experts, result)

        return finish

    def _begin_return(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Callable[[Any], None]:
        call, waiting = _named(_FINALIZE, args, kwargs), self._open[threading.get_ident()]
        takes = waiting.popleft() if waiting else []
        for take in takes:
            if not take.info["ends_only"]:
                take.save("experts", partial=_partial(take, call))

        def finish(result: Any) -> None:
            for take in takes:
                take.save("output", y=call["output"])

        return finish


def _served(ids: torch.Tensor, experts: torch.Tensor) -> torch.Tensor:
    return torch.isin(ids.cpu().long(), experts).to(ids.device)


def _save_received(take: Take, call: dict[str, Any], experts: torch.Tensor, result: Any) -> None:
    values, scales, _, ids, weights = result
    ids, weights = call["topk_ids"] if ids is None else ids, call["topk_weights"] if weights is None else weights
    if take.info["format"] == "fp8_block" and getattr(scales, "dtype", None) == torch.int32:
        # A quant_config doesn't say that scales are packed, nor promise their strides.
        take.info |= {"format": _PACKED, "expects": _PACKED}
        scales = COLUMN_MAJOR.arrange(scales)
    encoding, global_scale = encoding_of(take.info["expects"], call["a1"].dtype), None
    if encoding.has_global_scale and encoding.has_scales:
        global_scale = getattr(call["quant_config"], "a1_gscale", None)
    elif encoding.has_global_scale:
        scale = getattr(call["quant_config"], "a1_scale", None) if scales is None else scales
        global_scale, scales = None if scale is None else 1 / scale.float(), None
    if scales is not None and encoding.scale_layout in (COLUMN_MAJOR, PACKED):
        scales = layouts.memory_of(scales)
    elif scales is not None and encoding.scale_dtype.itemsize == 1 and scales.dtype != torch.float32:
        scales = scales.contiguous().view(torch.uint8).view(encoding.scale_dtype)
    if values.element_size() == encoding.value_dtype.itemsize == 1:
        values = values.view(encoding.value_dtype)
    served = _served(ids, experts)
    weights = torch.ones_like(weights) if call["on_input"] else weights
    picks = ids.cpu().int().to(served.device).masked_fill(~served, -1)
    take.save_received(
        served.any(dim=1),
        {"values": values, "topk_ids": picks, "topk_weights": weights.float().masked_fill(~served, 0)},
        scales=scales,
        global_scale=None if global_scale is None else global_scale.float().reshape(-1)[:1],
    )


def _partial(take: Take, call: dict[str, Any]) -> torch.Tensor:
    """Experts return either their weighted sum, or [rows, top_k, hidden] for `finalize` to weigh and add."""
    results = take.live(call["fused_expert_output"])
    if results.dim() == 2:
        return results
    weights = take.live(call["topk_weights"]).float()[:, :, None]
    served = _served(take.live(call["topk_ids"]), torch.tensor(take.info["experts"]))[:, :, None]
    return torch.where(served, results.float() * (1 if call["on_input"] else weights), 0).sum(dim=1)
