"""vLLM's batch-invariant mode, and the settings under which a token's bits would still depend on other requests."""

import torch
from vllm import envs
from vllm.model_executor.layers.fused_moe.config import FusedMoEConfig, FusedMoEQuantConfig

from ep_comm.data.errors import ArgumentError


def is_asked_for() -> bool:
    return bool(envs.VLLM_BATCH_INVARIANT)


def check_placement(moe: FusedMoEConfig, ranks: int, has_lora: bool = False) -> None:
    """EPLB decides which picks share a rank. That shows in the bits wherever a rank's picks are added first."""
    if not moe.moe_parallel_config.enable_eplb:
        return
    if ranks < moe.ep_size:
        raise _refusal("--enable-eplb moves experts between tensor-parallel ranks, whose sums vLLM adds")
    if has_lora:
        raise _refusal("--enable-eplb moves experts between ranks, and with LoRA a rank adds its picks")


def check_scales(quantization: FusedMoEQuantConfig) -> None:
    """For vLLM's experts. Ours never share a scale between tokens."""
    is_8_bit = quantization.quant_dtype in (torch.float8_e4m3fn, torch.int8)
    is_per_tensor = is_8_bit and quantization.block_shape is None and not quantization.per_act_token_quant
    if is_per_tensor and (quantization.a1_scale is None or quantization.a2_scale is None):
        raise _refusal("the experts take one dynamic scale for all the tokens of a step")


def _refusal(reason: str) -> ArgumentError:
    return ArgumentError(f"ep_comm can't keep the promise of VLLM_BATCH_INVARIANT: {reason}")
