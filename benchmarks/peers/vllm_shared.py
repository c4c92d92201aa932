"""What the peers that come from vLLM 0.26 have in common. vLLM is imported on first use, so it may be missing."""

import os
from typing import Any

import torch

from benchmarks.experts_problem import Model
from ep_comm.data.weights import ExpertWeights, Projection
from ep_comm.experts.padding import stack_outputs

os.environ.setdefault("VLLM_LOGGING_LEVEL", "ERROR")
# Where DeepGEMM is present, vLLM's Triton experts give up their fused activation and quantizer.
os.environ.setdefault("VLLM_USE_DEEP_GEMM", "0")


def activation_kind(model: Model) -> Any:
    from vllm.model_executor.layers.fused_moe.activation import MoEActivation

    return MoEActivation.SILU if model.activation.limit is None else MoEActivation.SWIGLUOAI_UNINTERLEAVE


def expert_map(model: Model, device: torch.device) -> torch.Tensor | None:
    """Each global expert's slot or -1, which is how vLLM runs one rank of several."""
    if model.local_experts == model.experts:
        return None
    slots = torch.arange(model.experts, dtype=torch.int32, device=device)
    return slots.masked_fill(slots >= model.local_experts, -1)


def _stack(projections: list[Projection], outputs: int, inputs: int) -> Projection:
    """The projections end to end, each zero-padded to `outputs` by `inputs`, with a bf16 bias."""
    like = projections[0]
    stored = inputs // 2 if like.element in ("int4", "e2m1") else inputs
    values = stack_outputs([p.values for p in projections], outputs, stored)
    scales = bias = None
    if like.scales is not None:
        scales = stack_outputs([p.scales for p in projections], outputs // like.block[0], inputs // like.block[1])
    if like.bias is not None:
        bias = stack_outputs([p.bias for p in projections], outputs).bfloat16()
    return Projection(like.element, values, scales, like.block, multiplier=like.multiplier, bias=bias)


def fused_projections(weights: ExpertWeights, hidden: int, intermediate: int) -> tuple[Projection, Projection]:
    """Gate and up as one projection, and down, at these padded sizes."""
    return _stack([weights._gate, weights._up], intermediate, hidden), _stack([weights._down], hidden, intermediate)
