"""What the peers that come from vLLM 0.36 have in common. vLLM is imported on first use, so it may be missing."""

import os
from typing import Any

import torch

from benchmarks.experts_problem import Case, Model
from ep_comm.data.weights import ExpertWeights, Projection
from ep_comm.experts.padding import fit, stack_outputs

os.environ.setdefault("VLLM_LOGGING_LEVEL", "ERROR")
# Where DeepGEMM is present, vLLM's Triton experts give up their fused activation and quantizer.
os.environ.setdefault("VLLM_USE_DEEP_GEMM", "0")


def vllm_version() -> dict[str, str]:
    import vllm

    return {"vLLM": vllm.__version__}


def activation_kind(model: Model) -> Any:
    from vllm.model_executor.layers.fused_moe.activation import MoEActivation

    is_silu = model.activation.alpha == 1 and not model.activation.up_offset
    return MoEActivation.SILU if is_silu else MoEActivation.SWIGLUOAI_UNINTERLEAVE


def activation_config(model: Model) -> Any:
    from vllm.model_executor.layers.fused_moe.activation import ApplyMoEActivationConfig

    activation = model.activation
    return ApplyMoEActivationConfig(clamp_limit=activation.limit, alpha=activation.alpha, beta=activation.up_offset)


def layer_config(model: Model, weights: ExpertWeights, hidden: int, intermediate: int) -> Any:
    """What vLLM's modular experts are built from, at these padded sizes."""
    from vllm.model_executor.layers.fused_moe import config

    return config.FusedMoEConfig(
        num_experts=model.experts,
        experts_per_token=model.top_k,
        hidden_dim=hidden,
        intermediate_size=intermediate,
        num_local_experts=model.local_experts,
        num_logical_experts=model.experts,
        activation=activation_kind(model),
        device=weights.device,
        routing_method=config.RoutingMethodType.TopK,
        moe_parallel_config=config.FusedMoEParallelConfig.make_no_parallel(),
        in_dtype=weights.dtype,
        has_bias=model.bias,
        swiglu_limit=model.activation.limit,
        swiglu_alpha=model.activation.alpha,
        swiglu_beta=model.activation.up_offset,
    )


def apply_arguments(
    experts: Any, w1: torch.Tensor, w2: torch.Tensor, slots: torch.Tensor | None, case: Case
) -> dict[str, Any]:
    """For the `apply` of vLLM's modular experts, with new workspaces and a new output."""
    layer, activations = experts.moe_config, case.batch.activations
    sizes = len(case.global_ids), 2 * layer.intermediate_size, layer.hidden_dim, layer.experts_per_token
    shapes = experts.workspace_shapes(*sizes, layer.num_experts, layer.num_local_experts, None, layer.activation)
    workspace13, workspace2, output = (case.batch.expert_output.new_empty(shape) for shape in shapes)
    return {
        "output": output,
        "hidden_states": fit(activations.values, layer.hidden_dim),
        "w1": w1,
        "w2": w2,
        "topk_weights": case.batch.topk_weights,
        "topk_ids": case.global_ids,
        "activation": layer.activation,
        "global_num_experts": layer.num_experts,
        "expert_map": slots,
        "a1q_scale": activations.scales,
        "a2_scale": None,
        "workspace13": workspace13,
        "workspace2": workspace2,
        "expert_tokens_meta": None,
        "apply_router_weight_on_input": False,
    }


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
    return _stack([weights.gate, weights.up], intermediate, hidden), _stack([weights.down], hidden, intermediate)
