"""Which ranks exchange tokens, how many tokens they hold, and which experts."""

import torch
import torch.distributed as dist
from vllm import distributed, forward_context
from vllm.model_executor.layers.fused_moe.config import FusedMoEConfig

from ep_comm.data.errors import ArgumentError
from ep_kernels.numerics.sizes import ceil_div


def token_group(moe: FusedMoEConfig) -> dist.ProcessGroup:
    """The ranks that hold different tokens.

    Without sequence parallelism, tensor-parallel ranks hold the same ones. Each of them then exchanges within a
    group of its own, which serves a part of the experts, and vLLM's all-reduce adds the parts.
    """
    if moe.moe_parallel_config.is_sequence_parallel or moe.ep_size == moe.dp_size * moe.pcp_size:
        return distributed.get_ep_group().cpu_group
    if moe.pcp_size == 1:
        return distributed.get_dp_group().cpu_group
    if moe.dp_size == 1:
        return distributed.get_pcp_group().cpu_group
    raise ArgumentError("data, prefill-context and tensor parallelism together need sequence parallelism")


def capacity(moe: FusedMoEConfig) -> int:
    return ceil_div(max(moe.max_num_tokens, moe.max_capture_size or 0), moe.moe_parallel_config.sp_size)


def largest_token_count(moe: FusedMoEConfig, own: int) -> int | None:
    """Of any rank in this step, or None if vLLM doesn't say."""
    available = forward_context.is_forward_context_available()
    metadata = forward_context.get_forward_context().dp_metadata if available else None
    if metadata is None:
        # The ranks of one replica hold equal shares.
        return own if moe.dp_size == 1 else None
    if metadata.local_sizes is not None:
        return max(metadata.local_sizes)
    return ceil_div(int(metadata.num_tokens_across_dp_cpu.max()), moe.moe_parallel_config.sp_size)


def local_experts(expert_map: torch.Tensor | None, num_experts: int) -> tuple[int, ...]:
    """This rank's experts in slot order. `expert_map` holds each expert's slot, or -1."""
    if expert_map is None:
        return tuple(range(num_experts))
    slots = expert_map.tolist()
    if len(slots) != num_experts:
        raise ArgumentError(
            f"expert_map has {len(slots)} entries for {num_experts} experts; "
            "ep_comm supports neither fused shared experts nor expert masks"
        )
    held = sorted((slot, expert) for expert, slot in enumerate(slots) if slot >= 0)
    if [slot for slot, _ in held] != list(range(len(held))):
        raise ArgumentError(f"expert_map must number this rank's experts from 0, each once, but is {slots}")
    return tuple(expert for _, expert in held)
