"""One layer's `MoE`, and the communicator that it shares with the layers like it."""

import dataclasses
import logging
from typing import Any

import torch
import torch.distributed as dist
from vllm import distributed
from vllm.model_executor.layers.fused_moe.config import FusedMoEConfig

from ep_comm.comm.communicator import Communicator
from ep_comm.comm.connecting import connect
from ep_comm.data.config import MOST_RETURNED_PICKS, Config
from ep_comm.data.errors import ArgumentError, MismatchError
from ep_comm.experts import Experts
from ep_comm.integrations.vllm import _same_bits, _topology
from ep_comm.integrations.vllm._connected import CONNECTED
from ep_comm.integrations.vllm._log import log_once
from ep_comm.integrations.vllm._settings import SETUP_TIMEOUT_S
from ep_comm.layer.moe import MoE
from ep_comm.ranks.group import Group
from ep_kernels.numerics.sizes import round_up

_MOST_EXACT_TOKENS = 512
"""Nearly every prefill has a new length, and each layer plans once for each `max_tokens`. So past this, there are
only 8 of those in each doubling."""
_COMMUNICATORS: dict[tuple[Any, ...], Communicator] = {}


@dataclasses.dataclass(frozen=True)
class Options:
    transport: str
    timeout_s: float
    batch_invariant: bool


class Steps:
    """It connects in its first step. That is in vLLM's memory profile, for which the ranks have already met."""

    def __init__(self, name: str, moe: FusedMoEConfig, experts: Experts, weights_name: str, options: Options) -> None:
        self.experts = experts
        self._name, self._moe, self._weights_name, self._options = name, moe, weights_name, options
        self._moves_tokens, self._capacity = moe.moe_parallel_config.use_all2all_kernels, _topology.capacity(moe)
        if options.batch_invariant:
            self._capacity = min(self._capacity, MOST_RETURNED_PICKS // moe.experts_per_token)
        self._layer: MoE | None = None
        self._rounds_up = False

    def __call__(self, x: torch.Tensor, topk_ids: torch.Tensor, topk_weights: torch.Tensor) -> torch.Tensor:
        layer, capacity = self.connect(), self._capacity
        most = _topology.largest_token_count(self._moe, len(x)) if self._moves_tokens else len(x)
        if most is not None and _MOST_EXACT_TOKENS < most < capacity and self._rounds_up:
            most = min(round_up(most, 1 << most.bit_length() - 4), capacity)
        if most is None or most <= capacity:
            return layer(x, topk_ids, topk_weights, most)
        # vLLM's limit on a batch doesn't bind an encoder's layers, or a draft model's.
        pieces = [slice(start, min(start + capacity, most)) for start in range(0, most, capacity)]
        return torch.cat([layer(x[own], topk_ids[own], topk_weights[own], own.stop - own.start) for own in pieces])

    def connect(self) -> MoE:
        """Collective the first time, when it also compiles all that any step can need."""
        if self._layer is not None:
            return self._layer
        if self.experts.device.type == "cuda" and torch.cuda.is_current_stream_capturing():
            raise ArgumentError(f"{self._name} must run once before it is captured in a CUDA graph")
        group = _topology.token_group(self._moe) if self._moves_tokens else _this_rank_alone()
        if self._options.batch_invariant:
            _same_bits.check_placement(self._moe, group.size())
        comm = self._communicator(group, self._agree_on_experts(group))
        # Tensor-parallel ranks with experts of their own each serve a part, and vLLM adds the parts.
        layer = MoE(comm, self.experts, tag=self._name, allow_missing_experts=comm.size < self._moe.ep_size)
        layer.warm_up()
        # Or else the rank that is the first to have compiled would time out in the step.
        self._exchange(group, None)
        line = (
            f"ep_comm runs the MoE layers: {self._weights_name} weights on its {self.experts.backend} experts, "
            f"transport {comm.transport}, {comm.size} rank{'s' * (comm.size > 1)}, format {layer.format}"
        )
        log_once(logging.INFO, f"{line}, batch-invariant" if comm.config.batch_invariant else line)
        # Other transports may send the spare rows.
        self._layer, self._rounds_up = layer, comm.transport == "one_sided"
        return layer

    def _exchange(self, group: dist.ProcessGroup, value: Any) -> list[Any]:
        answers = Group.of(group, max(self._options.timeout_s, SETUP_TIMEOUT_S)).exchange([self._name, value])
        for rank, (name, _) in enumerate(answers):
            if name != self._name:
                raise MismatchError(f"rank {rank} came to set up {name}, but this rank {self._name}", rank)
        return [answer for _, answer in answers]

    def _agree_on_experts(self, group: dist.ProcessGroup) -> tuple[tuple[int, ...], ...]:
        storage = self.experts.link.storage
        answers = self._exchange(group, [list(self.experts.expert_ids), storage])
        for rank, (_, theirs) in enumerate(answers):
            if self._moe.moe_parallel_config.enable_eplb and theirs != storage:
                raise MismatchError(
                    f"rank {rank} has packed the experts of {self._name} in another way, so EPLB can't move them", rank
                )
        return tuple(tuple(experts) for experts, _ in answers)

    def _communicator(self, group: dist.ProcessGroup, placement: tuple[tuple[int, ...], ...]) -> Communicator:
        moe, options, device = self._moe, self._options, self.experts.device
        sizes = self.experts.hidden_size, moe.num_experts, moe.experts_per_token, self._capacity
        config = Config(*sizes, moe.in_dtype, options.timeout_s, placement, batch_invariant=options.batch_invariant)
        capturable = device.type == "cuda" and bool(moe.max_capture_size)
        if capturable and options.transport == "all_to_all":
            raise ArgumentError(
                "all_to_all can't be captured in a CUDA graph; use --enforce-eager or another transport"
            )
        key = group, options.transport, device, config, capturable
        if key not in _COMMUNICATORS:
            _COMMUNICATORS[key] = connect(config, group, options.transport, device=device, capturable=capturable)
            CONNECTED.append(_COMMUNICATORS[key])
        return _COMMUNICATORS[key]


def _this_rank_alone() -> dist.ProcessGroup:
    """A communicator of one rank runs a decode step in one launch, which a layer without one can't."""
    for group in (distributed.get_pcp_group(), distributed.get_dp_group(), distributed.get_pp_group()):
        if group.world_size == 1:
            return group.cpu_group
    raise ArgumentError("--moe-backend ep_comm can't combine data, pipeline and prefill-context parallelism here")
