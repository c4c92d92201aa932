"""vLLM's activations, in the terms of `ExpertWeights.from_tensors`."""

from typing import Any

from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts

from ep_comm.integrations.vllm._whole.refusals import refusal

_FUNCTIONS = ("silu", "gelu", "gelu_tanh", "relu2")
# What vLLM's kernels use where the model gives no number.
_GPT_OSS_ALPHA, _USUAL_LIMIT = 1.702, 7.0


def is_interleaved(layer: RoutedExperts) -> bool:
    """Whether the rows of gate and up alternate in `w13`. Otherwise the gate's come first."""
    return layer.activation.value == "swigluoai"


def arithmetic(layer: RoutedExperts) -> dict[str, Any]:
    return _function(layer) | {"router_weight_on_input": layer.apply_router_weight_on_input}


def _function(layer: RoutedExperts) -> dict[str, Any]:
    name, moe = layer.activation.value, layer.moe_config
    limit, alpha, offset = moe.swiglu_limit, moe.swiglu_alpha, moe.swiglu_beta
    if name == "swigluoai":
        offset = 1.0 if offset is None else offset
        return {"limit": limit or _USUAL_LIMIT, "alpha": alpha or _GPT_OSS_ALPHA, "up_offset": offset}
    if name == "swigluoai_uninterleave":
        return {"limit": limit, "alpha": alpha or 1.0, "up_offset": offset or 0.0}
    # Some of vLLM's kernels would apply such a number and others ignore it, so the model's meaning is unknown.
    if alpha not in (None, 1) or offset or (limit is not None and name not in ("silu", "swiglustep")):
        raise refusal(layer, f"{name} has no swiglu_limit={limit}, swiglu_alpha={alpha} and swiglu_beta={offset}")
    if name == "swiglustep":
        return {"limit": limit or _USUAL_LIMIT, "limit_after_activation": True}
    if name == "situ" and moe.activation_situ_beta is not None:
        return {"gate_cap": moe.activation_situ_beta, "up_cap": moe.activation_situ_linear_beta}
    if (function := name.removesuffix("_no_mul")) in _FUNCTIONS:
        return {"activation": function, "limit": limit}
    raise refusal(layer, f"it doesn't know the activation {name}")
