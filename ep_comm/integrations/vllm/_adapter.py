"""The subclass of `FusedMoEPrepareAndFinalizeModular`."""

import dataclasses
import functools
import logging
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from vllm.distributed import get_ep_group
from vllm.model_executor.layers.fused_moe import modular_kernel as mk
from vllm.model_executor.layers.fused_moe import topk_weight_and_reduce as reducers
from vllm.model_executor.layers.fused_moe.config import FusedMoEConfig, FusedMoEQuantConfig

from ep_comm.comm.communicator import Communicator
from ep_comm.comm.connecting import connect
from ep_comm.data.batch import Batch
from ep_comm.data.config import Config
from ep_comm.data.errors import ArgumentError, MismatchError
from ep_comm.integrations.vllm import _same_bits, _topology
from ep_comm.integrations.vllm._connected import CONNECTED
from ep_comm.integrations.vllm._input_scale import InputScale
from ep_comm.integrations.vllm._log import log_once
from ep_comm.integrations.vllm._quantization import UNQUANTIZED, Wire, choose_wire
from ep_comm.integrations.vllm._rebind import wrap
from ep_comm.integrations.vllm._settings import SETUP_TIMEOUT_S
from ep_comm.ranks.group import Group
from ep_kernels.numerics.sizes import round_up

# vLLM makes one adapter per layer. Layers of one shape share their buffers.
_COMMUNICATORS: dict[tuple[Any, ...], Communicator] = {}


@dataclasses.dataclass(frozen=True)
class _Layer:
    """When vLLM reloads weights, it makes a new kernel and adapter but keeps its graphs. This outlives that."""

    moe: FusedMoEConfig
    number: int
    input_scales: dict[int, torch.Tensor] = dataclasses.field(default_factory=dict)
    communicators: set[Communicator] = dataclasses.field(default_factory=set)


_LAYERS: dict[int, _Layer] = {}
"""By the identity of `moe`."""


@dataclasses.dataclass(frozen=True)
class _Route:
    """What a layer learns in its first step."""

    comm: Communicator
    wire: Wire
    expert_map: torch.Tensor | None
    expert_ids: torch.Tensor
    """The id that the experts take for each global id and, in its last entry, for -1."""


class EpCommPrepareAndFinalize(mk.FusedMoEPrepareAndFinalizeModular):
    """Moves the tokens of one `FusedMoEKernel`. All ranks build their kernels, and call them, in the same order.

    `group` holds the ranks that exchange tokens; by default it follows vLLM's parallel settings. `timeout_s` is long
    because vLLM's ranks load and compile at their own pace.
    """

    def __init__(
        self, transport: str = "auto", group: dist.ProcessGroup | None = None, *, timeout_s: float = 600.0
    ) -> None:
        super().__init__()
        self._transport, self._group, self._timeout_s = transport, group, timeout_s
        self._is_invariant = _same_bits.is_asked_for()
        self._experts: Any = None
        # vLLM carries this over to a rebuilt kernel, by this name.
        self._lora_context: Any = None
        self._quantized_wire: Wire | None = None
        self._route: _Route | None = None
        self._open: tuple[Communicator, Batch] | None = None

    @property
    def activation_format(self) -> mk.FusedMoEActivationFormat:
        return mk.FusedMoEActivationFormat.Standard

    def topk_indices_dtype(self) -> torch.dtype | None:
        return None

    def max_num_tokens_per_rank(self) -> int | None:
        return None

    def num_dispatchers(self) -> int:
        return get_ep_group().world_size if self._group is None else self._group.size()

    def output_is_reduced(self) -> bool:
        """False, because vLLM must still add up tensor-parallel ranks that hold the same tokens."""
        return False

    def supports_async(self) -> bool:
        return True

    def supports_dbo(self) -> bool:
        return False

    def set_lora_context(self, context: Any) -> None:
        self._lora_context, self._route = context, None

    def check(self, *, wait: bool = True) -> None:
        """`Communicator.check`, for this layer and those that share its buffers. A graph's replay needs it."""
        for comm in self._layer.communicators if self._experts is not None else ():
            comm.check(wait=wait)

    def post_init_setup(self, fused_experts: mk.FusedMoEExperts) -> None:
        if fused_experts is self._experts:
            return
        self._experts, self._route, moe = fused_experts, None, fused_experts.moe_config
        self._layer = _LAYERS.setdefault(id(moe), _Layer(moe, len(_LAYERS)))
        if self._group is None:
            self._group = _topology.token_group(moe)
        if self._is_invariant:
            _same_bits.check_scales(fused_experts.quant_config)
        self._quantized_wire = None
        if not fused_experts.expects_unquantized_inputs:
            layer, exchange = self._layer, functools.partial(self._exchange, "input scales")
            make_scale = functools.partial(InputScale, fused_experts, exchange, layer.number, layer.input_scales)
            self._quantized_wire = choose_wire(fused_experts.quant_config, exchange, make_scale)
            if scale := self._quantized_wire.input_scale:
                wrap(fused_experts, "process_weights_after_loading", scale.process_weights)
        # What "auto" chooses is known, and logged, in the first step.
        if self._transport != "auto":
            self._announce(self._transport, self._quantized_wire or UNQUANTIZED)

    def prepare(
        self,
        a1: torch.Tensor,
        topk_weights: torch.Tensor,
        topk_ids: torch.Tensor,
        num_experts: int,
        expert_map: torch.Tensor | None,
        apply_router_weight_on_input: bool,
        quant_config: FusedMoEQuantConfig,
        defer_input_quant: bool = False,
    ) -> mk.PrepareResultType:
        route = self._route_for(a1, topk_ids, num_experts, expert_map, quant_config, defer_input_quant)
        arguments = self._arguments(route, a1, topk_weights, topk_ids, apply_router_weight_on_input)
        return self._receive(route, route.comm.prepare(**arguments), quant_config)

    def prepare_async(
        self,
        a1: torch.Tensor,
        topk_weights: torch.Tensor,
        topk_ids: torch.Tensor,
        num_experts: int,
        expert_map: torch.Tensor | None,
        apply_router_weight_on_input: bool,
        quant_config: FusedMoEQuantConfig,
        defer_input_quant: bool = False,
    ) -> Callable[[], mk.PrepareResultType]:
        route = self._route_for(a1, topk_ids, num_experts, expert_map, quant_config, defer_input_quant)
        arguments = self._arguments(route, a1, topk_weights, topk_ids, apply_router_weight_on_input)
        pending = route.comm.prepare_async(**arguments)
        return lambda: self._receive(route, pending.wait(), quant_config)

    def allocate_fused_expert_output(
        self,
        shape: tuple[int, ...],
        dtype: torch.dtype,
        device: torch.device,
        weight_and_reduce_impl: mk.TopKWeightAndReduce,
    ) -> torch.Tensor | None:
        if self._open is None or not isinstance(weight_and_reduce_impl, reducers.TopKWeightAndReduceNoOP):
            return None
        buffer = self._open[1].expert_output
        return buffer if (buffer.shape, buffer.dtype, buffer.device) == (tuple(shape), dtype, device) else None

    def finalize(
        self,
        output: torch.Tensor,
        fused_expert_output: torch.Tensor,
        topk_weights: torch.Tensor,
        topk_ids: torch.Tensor,
        apply_router_weight_on_input: bool,
        weight_and_reduce_impl: mk.TopKWeightAndReduce,
    ) -> None:
        comm, batch = self._take_open_batch()
        picks = (topk_weights, topk_ids, apply_router_weight_on_input)
        comm.finalize(_partial(batch, fused_expert_output, weight_and_reduce_impl, *picks), batch, output)

    def finalize_async(
        self,
        output: torch.Tensor,
        fused_expert_output: torch.Tensor,
        topk_weights: torch.Tensor,
        topk_ids: torch.Tensor,
        apply_router_weight_on_input: bool,
        weight_and_reduce_impl: mk.TopKWeightAndReduce,
    ) -> Callable[[], object]:
        comm, batch = self._take_open_batch()
        picks = (topk_weights, topk_ids, apply_router_weight_on_input)
        partial = _partial(batch, fused_expert_output, weight_and_reduce_impl, *picks)
        return comm.finalize_async(partial, batch, output).wait

    def _exchange(self, topic: str, value: Any) -> list[Any]:
        """Every rank's `value`. Ranks that reload different layers must not take each other's for their own."""
        ours = f"the {topic} of MoE layer {self._layer.number}"
        answers = Group.of(self._group, max(self._timeout_s, SETUP_TIMEOUT_S)).exchange([ours, value])
        for rank, (theirs, _) in enumerate(answers):
            if theirs != ours:
                raise MismatchError(f"rank {rank} came to agree on {theirs}, but this rank on {ours}", rank)
        return [answer for _, answer in answers]

    def _route_for(
        self,
        a1: torch.Tensor,
        topk_ids: torch.Tensor,
        num_experts: int,
        expert_map: torch.Tensor | None,
        quant_config: FusedMoEQuantConfig,
        defer_input_quant: bool,
    ) -> _Route:
        """Connects in the first step, since only a step shows the expert map and the width of the rows."""
        if self._experts is None or quant_config is not self._experts.quant_config:
            raise ArgumentError("prepare needs post_init_setup to have seen the experts that own this quant_config")
        if not defer_input_quant and self._quantized_wire is None:
            raise ArgumentError("the experts expected unquantized inputs when they were set up, but no longer do")
        wire = self._quantized_wire if self._quantized_wire and not defer_input_quant else UNQUANTIZED
        capturing = a1.is_cuda and torch.cuda.is_current_stream_capturing()
        route = self._route
        if route is None or route.wire is not wire or route.expert_map is not expert_map:
            if capturing:
                raise ArgumentError("run each layer once before capturing it in a CUDA graph")
            experts = _topology.local_experts(expert_map, num_experts)
            comm = self._connect(a1, topk_ids.shape[1], num_experts, experts, wire)
            expert_ids = _id_table(tuple(self._expert_ids(experts, num_experts)), a1.device)
            route = self._route = _Route(comm, wire, expert_map, expert_ids)
        if capturing and route.comm.transport == "all_to_all":
            raise ArgumentError(
                "all_to_all can't be captured in a CUDA graph; use --enforce-eager or another transport"
            )
        return route

    def _connect(
        self, a1: torch.Tensor, top_k: int, num_experts: int, experts: tuple[int, ...], wire: Wire
    ) -> Communicator:
        width, has_lora = a1.shape[1], self._lora_context is not None
        if self._is_invariant:
            _same_bits.check_placement(self._layer.moe, self.num_dispatchers(), has_lora)
        # Every rank's experts, and not only ours, say whether a communicator fits, so all ranks decide alike.
        placement = tuple(map(tuple, self._exchange("experts", experts)))
        config = Config(
            width,
            num_experts,
            top_k,
            _topology.capacity(self._experts.moe_config),
            a1.dtype,
            self._timeout_s,
            placement=placement,
            padded_size=round_up(width, wire.alignment),
            output_size=self._experts.output_hidden_dim(width),
            extra_bytes=torch.int32.itemsize * has_lora,
            # LoRA's kernels need all of a token's picks in one row. Its sum is invariant while no expert moves.
            batch_invariant=self._is_invariant and not has_lora,
        )
        capturable = self._transport == "auto" and bool(self._layer.moe.max_capture_size)
        key = (self._group, self._transport, a1.device, config, capturable)
        if key not in _COMMUNICATORS:
            _COMMUNICATORS[key] = connect(config, self._group, self._transport, device=a1.device, capturable=capturable)
            CONNECTED.append(_COMMUNICATORS[key])
        comm = _COMMUNICATORS[key]
        self._layer.communicators.add(comm)
        comm.warm_up([wire.format])
        self._announce(comm.transport + (f" ({comm.transport_reason})" if self._transport == "auto" else ""), wire)
        return comm

    def _announce(self, transport: str, wire: Wire) -> None:
        line = f"ep_comm moves MoE tokens: transport {transport}, {self.num_dispatchers()} ranks, format {wire.format}"
        if self._is_invariant:
            line += ", batch-invariant"
        if wire.quantized_on_arrival:
            line += f", quantized on arrival because {wire.quantized_on_arrival}"
        log_once(logging.INFO, line)

    def _expert_ids(self, experts: tuple[int, ...], num_experts: int) -> list[int]:
        modules = {base.__module__.rpartition(".experts.")[2] for base in type(self._experts).__mro__}
        # TensorRT-LLM's routing expects a token to name an expert once, so it gets -1, as it does from DeepEP V2.
        takes_padding = self._experts.activation_format() == mk.FusedMoEActivationFormat.PaddedStandard
        if takes_padding and any(module.startswith("trtllm_") for module in modules):
            return [*range(num_experts), -1]
        # vLLM's CPU kernels ignore the expert map. They get slots, and compute the other picks with weight 0.
        if "cpu_moe" in modules:
            slots = {expert: slot for slot, expert in enumerate(experts)}
            return [slots.get(expert, 0) for expert in range(num_experts + 1)]
        # Some kernels skip a pick of -1 and then sum its stale row. All of them zero the pick of another rank's expert.
        return [*range(num_experts), min(set(range(num_experts)) - set(experts), default=0)]

    def _arguments(
        self, route: _Route, x: torch.Tensor, topk_weights: torch.Tensor, topk_ids: torch.Tensor, weigh_input: bool
    ) -> dict[str, Any]:
        if weigh_input:
            if topk_ids.shape[1] != 1:
                raise ArgumentError(f"apply_router_weight_on_input needs top_k 1, not {topk_ids.shape[1]}")
            x = x * topk_weights.to(x.dtype)
        extras = None
        if self._lora_context is not None:
            extras = {"lora": self._lora_context.punica_wrapper.token_mapping_meta.token_lora_mapping[: len(x)]}
        return {
            "x": x,
            "topk_ids": topk_ids,
            "topk_weights": topk_weights,
            "format": route.wire.format,
            "global_scale": route.wire.global_scale(),
            "tag": self._layer.number,
            "max_tokens": _topology.largest_token_count(self._experts.moe_config, len(x)),
            # vLLM chose the experts for an all-gather, so they may read every row.
            "zero_dead_rows": True,
            "extras": extras,
        }

    def _receive(self, route: _Route, batch: Batch, quant_config: FusedMoEQuantConfig) -> mk.PrepareResultType:
        self._open = route.comm, batch
        if self._lora_context is not None:
            self._lora_context.local_token_lora_mapping = batch.extras["lora"]
        values, scales = route.wire.unpack(batch.activations, quant_config)
        return values, scales, None, route.expert_ids[batch.topk_ids], batch.topk_weights

    def _take_open_batch(self) -> tuple[Communicator, Batch]:
        if self._open is None:
            raise ArgumentError("finalize was called without a prepare")
        taken, self._open = self._open, None
        return taken


@functools.cache
def _id_table(ids: tuple[int, ...], device: torch.device) -> torch.Tensor:
    """Never freed, since a graph goes on reading it after its adapter is gone."""
    return torch.tensor(ids, dtype=torch.int32, device=device)


def _partial(
    batch: Batch,
    expert_output: torch.Tensor,
    reducer: mk.TopKWeightAndReduce,
    topk_weights: torch.Tensor,
    topk_ids: torch.Tensor,
    input_was_weighted: bool,
) -> torch.Tensor:
    """One weighted sum for each row of `batch`."""
    lent = batch.expert_output
    # With no rows vLLM skips the experts, and its placeholder can have any width.
    if not len(lent):
        return lent
    if isinstance(reducer, reducers.TopKWeightAndReduceDelegate):
        reducer = reducers.TopKWeightAndReduceContiguous()
    fits = (expert_output.shape[-1], expert_output.dtype) == (lent.shape[1], lent.dtype)
    target = lent if fits and not isinstance(reducer, reducers.TopKWeightAndReduceNoOP) else None
    partial = reducer.apply(target, expert_output, topk_weights, topk_ids, input_was_weighted)
    return partial if fits else partial[:, : lent.shape[1]]
