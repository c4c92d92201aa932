"""Records SGLang's MoE layers at their dispatchers."""

import functools
import logging
import os
import pkgutil
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from ep_comm.diff.foreign import formats
from ep_comm.diff.foreign.call import Arrival, ForeignCall, Site, counts_from_ends, is_watched
from ep_comm.diff.foreign.modular import named
from ep_comm.diff.recorder import muted
from ep_comm.integrations.recording import _server

CREATE_DISPATCHER = "sglang.srt.layers.moe.fused_moe_triton.layer.create_moe_dispatcher"
SCHEDULER = "sglang.srt.managers.scheduler.Scheduler"
_WHOLE_LAYERS = ("megamoe", "flashinfer_megamoe", "ascend_fuseep")

_log = logging.getLogger("ep_comm.recording")
_layers: list[str] = []
"""The dispatcher of each."""


def install() -> None:
    from sglang.srt.plugins.hook_registry import HookRegistry, HookType

    HookRegistry.register(CREATE_DISPATCHER, watch, HookType.AFTER)
    HookRegistry.register(f"{SCHEDULER}.__init__", lambda *_, **__: _server.pause(), HookType.BEFORE)
    HookRegistry.register(f"{SCHEDULER}.run_event_loop", start, HookType.BEFORE)


def _context(name: str) -> Any:
    return pkgutil.resolve_name(f"sglang.srt.runtime_context:{name}")()


def _is_on(variable: str) -> bool:
    return os.environ.get(variable, "").lower() in ("1", "true", "yes", "y")


def watch(dispatcher: Any, moe_runner_config: Any, *_: Any, **__: Any) -> None:
    # Under two-batch overlap, each half of a batch has a dispatcher of its own.
    inners = getattr(dispatcher, "_inners", None) or [dispatcher]
    for inner in inners:
        _Tap(inner, moe_runner_config)
    _layers.append(type(inners[0]).__name__)


def start(*_: Any, **__: Any) -> None:
    limits = []
    try:
        if (backend := _context("get_exec").moe.moe_a2a_backend) in _WHOLE_LAYERS:
            limits.append(f"the steps of --moe-a2a-backend {backend} that pass by SGLang's dispatcher")
        if _context("get_exec").graph.enable_torch_compile:
            limits.append("the steps that --enable-torch-compile compiles")
    except AttributeError:
        _log.exception("ep_comm can't tell what this SGLang lets it record. It supports 1.0")
    if _is_on("SGLANG_ENABLE_CUDA_GRAPH_DEDUP"):
        limits.append("the replays of the CUDA graphs that SGLANG_ENABLE_CUDA_GRAPH_DEDUP merges")
    _server.start(_log, len(_layers), _layers, limits)


class _Tap:
    """Wraps a dispatcher in place. One that works in halves is wrapped there, since its whole calls use them too."""

    def __init__(self, dispatcher: Any, config: Any) -> None:
        self._dispatcher, self._config, self._call = dispatcher, config, ForeignCall()
        self._is_masked = self._hides_picks = False
        for name, before, after in (("dispatch", self._send, self._receive), ("combine", self._return, self._finish)):
            if hasattr(dispatcher, f"{name}_a"):
                self._wrap(f"{name}_a", before, None)
                self._wrap(f"{name}_b", None, after)
            else:
                self._wrap(name, before, after)

    def _wrap(self, name: str, before: Callable[..., None] | None, after: Callable[[Any], None] | None) -> None:
        method = getattr(self._dispatcher, name)

        @functools.wraps(method)
        def wrapped(*args: Any, **kwargs: Any) -> Any:
            if not is_watched():
                return method(*args, **kwargs)
            if before == self._send:
                self._call = ForeignCall()
            if before is not None:
                with self._call.guarded():
                    before(args, kwargs)
            with muted():
                result = method(*args, **kwargs)
            if after is not None:
                with self._call.guarded():
                    after(result)
            return result

        setattr(self._dispatcher, name, wrapped)

    @property
    def _is_standard(self) -> bool:
        return hasattr(self._dispatcher, "local_expert_mapping")

    @functools.cached_property
    def _site(self) -> Site:
        layer, parallel, rank = self._config.layer, _context("get_parallel"), dist.get_rank()
        stays = self._is_standard and not self._dispatcher.fp4_allgather
        replica = (parallel.dp_rank or 0) // parallel.attn_dp_size
        place = _server.place_among([rank] if stays else parallel.tp_group.ranks, rank, replica)
        gain = self._config.routed_scaling_factor
        facts = {"tp_rank": layer.moe_tp_rank, "tp_size": layer.moe_tp_size, "unlike_model": self._unlike_model()}
        facts |= {"intermediate_format": _rounding_of(layer), "possible_gain": float(gain) if gain else None}
        shard = layer.moe_ep_rank * layer.moe_tp_size + layer.moe_tp_rank, layer.moe_ep_size * layer.moe_tp_size
        tag = f"draft {layer.layer_id}" if layer.is_draft else layer.layer_id
        unseen = _context("get_exec").moe.moe_a2a_backend in _WHOLE_LAYERS
        return Site(place, type(self._dispatcher).__name__, tag, facts=facts, shard=shard, moves_unseen=unseen)

    def _unlike_model(self) -> str | None:
        moe = _context("get_exec").moe
        if moe.enable_eplb or moe.ep_num_redundant_experts or moe.init_expert_location != "trivial":
            return "the server gives the experts other ids than the checkpoint's, as with --enable-eplb"
        if self._config.num_fused_shared_experts:
            return "the shared expert is one of them; pass --disable-shared-experts-fusion"
        if self._config.layer.is_draft:
            return "they are a draft model's"
        return "--enable-lora adds to their results" if _context("get_lora").enable_lora else None

    def _own_experts(self) -> list[int]:
        config, layer = self._config, self._config.layer
        # Either every rank has ids of its own for the shared experts, or the last ids are everybody's.
        is_even = config.num_local_experts * layer.moe_ep_size == config.num_experts
        shared = 0 if is_even else config.num_fused_shared_experts
        routed = config.num_local_experts - shared
        first = layer.moe_ep_rank * routed
        return [*range(first, first + routed), *range(config.num_experts - shared, config.num_experts)]

    def _send(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        given = named(("hidden_states", "topk_output"), args, kwargs)
        x, routing = given["hidden_states"], given["topk_output"]
        self._call.begin(self._site, x.device)
        ids, weights = getattr(routing, "topk_ids", None), getattr(routing, "topk_weights", None)
        if not len(x) and ids is not None and ids.shape[1] != self._config.top_k:
            ids, weights = (torch.empty((0, self._config.top_k), dtype=dtype) for dtype in (torch.int32, torch.float32))
        self._hides_picks = ids is None
        self._call.sent(x, ids, weights, self._config.num_experts, self._own_experts())

    def _receive(self, batch: Any) -> None:
        self._is_masked = hasattr(batch, "masked_m")
        self._call.arrived(self._arrival(batch))

    def _arrival(self, batch: Any) -> Arrival | None:
        kind, values, scales = batch.format.value, batch.hidden_states, batch.hidden_states_scale
        rows = functools.partial(Arrival, values, scales, formats.inferred(values, scales))
        if kind in ("standard", "flashinfer"):
            return self._arrival_by_token(batch, kind)
        if self._is_masked:
            return rows(counts=batch.masked_m)
        if kind == "deepep_v2" and batch.is_expanded:
            counts = counts_from_ends(batch.psum_num_recv_tokens_per_expert, batch.expert_alignment)
            return rows(weights=batch.topk_weights, counts=counts, alignment=batch.expert_alignment)
        if type(batch).__name__ in ("DeepEPNormalDispatchOutput", "DeepEPv2DispatchOutput"):
            return rows(batch.topk_ids, batch.topk_weights, has_local_ids=True)
        return None

    def _arrival_by_token(self, batch: Any, kind: str) -> Arrival | None:
        dispatcher, values, scales = self._dispatcher, batch.hidden_states, batch.hidden_states_scale
        if self._hides_picks and kind == "flashinfer":
            return None
        promised, global_scale = formats.inferred(values, scales), None
        if values.dtype == torch.uint8:
            promised = "nvfp4" + "_swizzled" * dispatcher.runner_backend.is_flashinfer_cutlass()
            global_scale = dispatcher.quant_config["input_global_scale"]
        if self._hides_picks:
            return Arrival(values, scales, promised, global_scale=global_scale)
        # FlashInfer's dispatcher leaves its prefills to a standard one.
        standard = getattr(dispatcher, "prefill_dispatcher", dispatcher)
        is_local = kind == "standard" and standard.local_expert_mapping is not None
        is_local = is_local and not standard.skip_local_expert_mapping and not standard.use_aiter_moe_runner
        if is_local and _is_on("SGLANG_OPT_MASK_DP_PAD_MOE"):  # Its dropped padding would look like lost tokens.
            return None
        picks = batch.topk_output.topk_ids, batch.topk_output.topk_weights
        return Arrival(values, scales, promised, *picks, has_local_ids=is_local, global_scale=global_scale)

    def _return(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        given = named(("combine_input",), args, kwargs)["combine_input"]
        results, dims = given.hidden_states, 3 if self._is_masked else 2
        if (
            not isinstance(results, torch.Tensor)
            or results.dim() != dims
            or getattr(given, "route_index", None) is not None
        ):
            return self._call.leave_out("the model leaves the sum of a token's picks to a later kernel")
        self._call.computed(results, is_weighted=not self._is_masked)

    def _finish(self, y: torch.Tensor) -> None:
        self._call.returned(y)


def _rounding_of(layer: Any) -> str | None:
    """SGLang's experts mostly quantize their own rows, to a format that goes with their weights."""
    dtype = getattr(getattr(layer, "w13_weight", None), "dtype", torch.bfloat16)
    if dtype.itemsize > 1:
        return None
    names = f"{type(layer.quant_method).__name__} {type(getattr(layer, 'scheme', None)).__name__}".lower()
    return "nvfp4" if "nvfp4" in names or "w4a4" in names else "fp8_block"
