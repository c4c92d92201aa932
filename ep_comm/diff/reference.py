"""The MoE layer in plain torch on one process. It shares no code with the kernels or the backends."""

import math
from collections.abc import Callable

import torch

from ep_comm.data.weights import Activation, ExpertWeights, Projection
from ep_comm.diff.reference_weights import real_weight

Rounding = Callable[[torch.Tensor], torch.Tensor]


def reference_layer(
    x: torch.Tensor,
    topk_ids: torch.Tensor,
    topk_weights: torch.Tensor,
    weights: ExpertWeights,
    precision: torch.dtype = torch.float32,
    between: Rounding | None = None,
) -> torch.Tensor:
    """What the experts in `weights` add to each token, [tokens, hidden] in `precision` (fp32 or fp64).

    Ids are global, and picks of other experts add nothing, so the results of all EP and TP shards sum to the layer.
    To judge a quantized format on its own values, pass `quantize(x, format).dequantize()` as `x`.
    `between` rounds the input of the down projection.
    """
    home = x.device
    x, topk_weights = x.to(weights.device, precision), topk_weights.to(weights.device, precision)
    topk_ids = topk_ids.to(weights.device, torch.int64)
    y = torch.zeros_like(x)
    with torch.autocast(weights.device.type, enabled=False):
        for expert in weights.expert_ids:
            tokens, picks = (topk_ids == expert).nonzero(as_tuple=True)
            if not len(tokens):
                continue
            own = next((part for part in weights.parts if expert in part.expert_ids), weights)
            shares, slot = topk_weights[tokens, picks, None], own.expert_ids.index(expert)
            if weights.activation.router_weight_on_input:
                y.index_add_(0, tokens, _expert(shares * x[tokens], own, slot, between))
            else:
                y.index_add_(0, tokens, shares * _expert(x[tokens], own, slot, between))
    return y.to(home)


def _expert(x: torch.Tensor, weights: ExpertWeights, slot: int, between: Rounding | None) -> torch.Tensor:
    own, every, down = slice(weights.channels.start, weights.channels.stop), slice(None), weights.down
    gate = None if weights.gate is None else _linear(x, weights.gate, slot, own, every)
    hidden = _activate(gate, _linear(x, weights.up, slot, own, every), weights.activation)
    y = _linear(hidden if between is None else between(hidden), down, slot, every, own)
    return y if down.output_gain is None else _norm(y, down.output_gain[slot], weights.activation)


def _norm(y: torch.Tensor, gain: torch.Tensor, activation: Activation) -> torch.Tensor:
    assert activation.output_norm_eps is not None
    measured = y if activation.gain_after_norm else y * gain
    return y * gain / (measured.square().mean(dim=1, keepdim=True) + activation.output_norm_eps).sqrt()


def _linear(x: torch.Tensor, stored: Projection, slot: int, outputs: slice, inputs: slice) -> torch.Tensor:
    # In fp32, a process-wide TF32 setting would silently cost the reference 13 bits on a GPU.
    exact = torch.float64 if x.is_cuda else x.dtype
    y = (x.to(exact) @ real_weight(stored, slot)[outputs, inputs].to(exact).T).to(x.dtype)
    return y if stored.bias is None else y + stored.bias[slot, outputs]


def _activate(gate: torch.Tensor | None, up: torch.Tensor, activation: Activation) -> torch.Tensor:
    if gate is None:
        return _function(_soft_cap(up, activation.up_cap), activation)
    limit = math.inf if activation.limit is None else activation.limit
    before, after = (math.inf, limit) if activation.limit_after_function else (limit, math.inf)
    opening = _function(gate.clamp(max=before), activation).clamp(max=after)
    return opening * (_soft_cap(up.clamp(-limit, limit), activation.up_cap) + activation.up_offset)


def _soft_cap(x: torch.Tensor, cap: float | None) -> torch.Tensor:
    return x if cap is None else (x / cap).tanh() * cap


def _function(x: torch.Tensor, activation: Activation) -> torch.Tensor:
    match activation.function:
        case "silu":
            return _soft_cap(x, activation.gate_cap) * torch.sigmoid(activation.alpha * x)
        case "gelu":
            return x * (1 + torch.erf(x / math.sqrt(2))) / 2
        case "gelu_tanh":
            return x * (1 + torch.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))) / 2
        case "relu2":
            return x.clamp(min=0) ** 2
