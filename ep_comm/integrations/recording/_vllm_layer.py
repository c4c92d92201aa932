"""Records one of vLLM's MoE layers, at the prepare-finalize that its kernel has when it is called."""

import functools
import os
import threading
from collections.abc import Callable
from typing import Any

import torch
from vllm import distributed
from vllm.model_executor.layers.fused_moe import prepare_finalize as kinds
from vllm.model_executor.layers.fused_moe.moe_output import UnfinalizedMoEOutput
from vllm.model_executor.layers.fused_moe.router.base_router import get_moe_padding_mask

from ep_comm.diff.foreign import formats
from ep_comm.diff.foreign.call import Arrival, ForeignCall, Site, is_watched
from ep_comm.diff.foreign.modular import Finish, ModularTap, arrival_for, named
from ep_comm.diff.recorder import muted
from ep_comm.diff.stream import Place
from ep_comm.integrations.recording._server import place_among

_ENTRIES = {
    "forward_modular": ("x", "topk_weights", "topk_ids"),
    "forward_monolithic": ("x", "router_logits"),
    "forward_monolithic_routed": ("x", "topk_weights", "topk_ids"),
}
_STAYING = kinds.MoEPrepareAndFinalizeNoDPEPModular, kinds.MoEPrepareAndFinalizeNoDPEPMonolithic
_GATHERING = kinds.MoEPrepareAndFinalizeNaiveDPEPModular, kinds.MoEPrepareAndFinalizeNaiveDPEPMonolithic
_running = threading.local()
"""Its `layer` is the one that this thread is in. Layers may share a prepare-finalize."""


class RecordedLayer:
    @classmethod
    def of(cls, runner: Any, config: Any) -> "RecordedLayer":
        return getattr(runner.routed_experts, "ep_comm_recorded", None) or cls(runner, config)

    def __init__(self, runner: Any, config: Any) -> None:
        self.name, self.experts, self._config = runner.layer_name, runner.routed_experts, config
        self.transport: str | None = None
        """What moved its tokens when it last ran."""
        self._site: tuple[object, Site] | None = None
        for entry, names in _ENTRIES.items():
            setattr(self.experts, entry, functools.partial(self._forward, getattr(self.experts, entry), names))
        self.experts.ep_comm_recorded = self

    def _forward(self, forward: Callable[..., Any], names: tuple[str, ...], *args: Any, **kwargs: Any) -> Any:
        if not is_watched():
            return forward(*args, **kwargs)
        # Reloading the weights, or LoRA, gives the layer another kernel.
        kernel = getattr(self.experts.quant_method, "moe_kernel", None)
        between = None if kernel is None else kernel.prepare_finalize
        self.transport = type(between or self.experts.quant_method).__name__
        if self._runs_on_a_communicator(kernel):
            return forward(*args, **kwargs)
        if kernel is None:
            return self._record_around(forward, names, args, kwargs)
        tap = getattr(between, "ep_comm_tap", None) or (_MonolithicTap if kernel.is_monolithic else _Tap)(between)
        _running.layer, _running.between = self, between
        result = None
        try:
            result = forward(*args, **kwargs)
        finally:
            _running.layer = _running.between = None
            if (call := tap.take_open()) is not None:
                _end_without_finalize(call, result)
        return result

    def _runs_on_a_communicator(self, kernel: Any) -> bool:
        """Then the communicator records its own calls, and knows more about them."""
        parts = [self.experts.quant_method] + (
            [] if kernel is None else [kernel.prepare_finalize, kernel.fused_experts]
        )
        is_ours = any(type(part).__module__.startswith("ep_comm.") for part in parts)
        return is_ours and self.experts.moe_config.moe_parallel_config.use_all2all_kernels

    def _record_around(self, forward: Callable[..., Any], names: tuple[str, ...], args: Any, kwargs: Any) -> Any:
        """A quantization method with no modular kernel gets tokens that vLLM has gathered already."""
        given, call = named(names, args, kwargs), ForeignCall()
        with call.guarded():
            x, quantization = given["x"], self.experts.quant_method.moe_quant_config
            self.send(call, None, x, given.get("topk_ids"), given.get("topk_weights"))
            call.arrived(Arrival(x, None, formats.promised_by(quantization)))
        with muted():
            result = forward(*args, **kwargs)
        with call.guarded():
            if isinstance(result, torch.Tensor):
                call.computed(result, is_weighted=True)
                call.returned(result)
            else:
                _end_without_finalize(call, result)
        return result

    def send(self, call: ForeignCall, between: Any, x: torch.Tensor, ids: Any, weights: Any) -> None:
        call.begin(self.site(between), x.device)
        count, expert_map = self.experts.global_num_experts, self.experts.expert_map
        call.sent(x, ids, weights, count, range(count) if expert_map is None else expert_map, padding=_padding(len(x)))

    def site(self, between: Any) -> Site:
        if self._site is None or self._site[0] is not between:
            parallel = self.experts.moe_config.moe_parallel_config
            facts = {"tp_rank": parallel.tp_rank, "tp_size": parallel.tp_size, "unlike_model": self._unlike_model()}
            shard = (parallel.ep_rank, parallel.ep_size) if parallel.use_ep else (parallel.tp_rank, parallel.tp_size)
            moves_unseen = parallel.use_passthrough_all2all
            place = _place(between, parallel, moves_unseen)
            site = Site(place, self.transport or "", self.name, facts=facts, shard=shard, moves_unseen=moves_unseen)
            self._site = between, site
        return self._site[1]

    def _unlike_model(self) -> str | None:
        if self.experts.moe_config.moe_parallel_config.enable_eplb:
            return "--enable-eplb gives the experts other ids than the checkpoint's"
        if self._config.lora_config is not None:
            return "--enable-lora adds to their results"
        if hasattr(self.experts, "expert_substitution"):
            return "the model replaces some of them"
        if getattr(self.experts.expert_map_manager, "num_fused_shared_experts", 0):
            return "the shared expert is one of them"
        return None


def _place(between: Any, parallel: Any, moves_unseen: bool) -> Place:
    rank = distributed.get_world_group().rank
    if between is None or (isinstance(between, _STAYING) and not moves_unseen):
        return place_among([rank], rank)
    group = distributed.get_ep_group
    # The all-gather runs among the ranks whose tokens differ.
    if isinstance(between, _GATHERING) and not between.is_sequence_parallel:
        if parallel.dp_size == 1:
            group = distributed.get_pcp_group
        elif not (parallel.use_ep and parallel.pcp_size > 1):
            group = distributed.get_dp_group
    return place_among(group().ranks, rank)


def _padding(tokens: int) -> torch.Tensor | None:
    """vLLM's mask is of the rank's whole batch, and its routers trust it for any that is no longer."""
    return get_moe_padding_mask(tokens)


def _end_without_finalize(call: ForeignCall, result: Any) -> None:
    with call.guarded():
        if isinstance(result, UnfinalizedMoEOutput):
            call.returned_unsummed(result.gemm2_permuted, result.expanded_idx_to_permuted_idx, result.expert_weights)
        else:
            call.leave_out("the layer ended without a finalize")


def _current_site() -> Site:
    if getattr(_running, "layer", None) is None:
        raise LookupError("a kernel was called outside its layer")
    return _running.layer.site(_running.between)


class _Tap(ModularTap):
    def __init__(self, between: Any) -> None:
        super().__init__(between, _current_site)
        is_one_sided = type(between).__name__ == "FlashInferNVLinkOneSidedPrepareAndFinalize"
        self._is_lossy = is_one_sided and os.environ.get("VLLM_FLASHINFER_MOE_A2A_LOW_PRECISION_COMBINE", "0") != "0"

    def padding(self, tokens: int) -> torch.Tensor | None:
        return _padding(tokens)

    def unchecked_sums(self) -> str | None:
        return "the results travel in fp8" if self._is_lossy else None


class _MonolithicTap(_Tap):
    """Such a kernel gets the router's logits, unless vLLM has had to route first."""

    def beginnings(self) -> dict[str, Callable[..., Finish]]:
        return {"prepare": self._begin_logits, "prepare_routed": self._begin_routed, "finalize": self._begin_sum}

    def _begin_logits(self, call: ForeignCall, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Finish:
        given = named(("a1", "router_logits", "quant_config"), args, kwargs)
        _running.layer.send(call, _running.between, given["a1"], None, None)
        return lambda result: call.arrived(arrival_for(given["quant_config"], *result[:2]))

    def _begin_routed(self, call: ForeignCall, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Finish:
        given = named(("a1", "topk_weights", "topk_ids", "quant_config"), args, kwargs)
        _running.layer.send(call, _running.between, given["a1"], given["topk_ids"], given["topk_weights"])
        return lambda got: call.arrived(arrival_for(given["quant_config"], *got[:2], weights=got[2], ids=got[3]))

    def _begin_sum(self, call: ForeignCall, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Finish:
        call.computed(named(("fused_expert_output",), args, kwargs)["fused_expert_output"], is_weighted=True)
        return call.returned
