"""The weight record of float tensors that are already in memory."""

from collections.abc import Sequence

import torch

from ep_comm.checkpoints.linear import FLOATS
from ep_comm.data.errors import ArgumentError
from ep_comm.data.quantized import describe
from ep_comm.data.weights import Activation, ExpertWeights, Projection

_SILU = Activation()


def from_tensors(
    gate: torch.Tensor | None,
    up: torch.Tensor,
    down: torch.Tensor,
    *,
    gate_bias: torch.Tensor | None = None,
    up_bias: torch.Tensor | None = None,
    down_bias: torch.Tensor | None = None,
    activation: Activation = _SILU,
    expert_ids: Sequence[int] | None = None,
    dtype: torch.dtype | None = None,
) -> ExpertWeights:
    """`gate` and `up` are [E, I, H], `down` is [E, H, I], and a bias is [E, outputs].

    `expert_ids` names the E experts, 0 to E - 1 by default. Contiguous tensors of `dtype` are shared, not copied.
    """
    dtype = dtype or up.dtype
    if up.dim() != 3 or dtype not in FLOATS:
        raise ArgumentError(f"up must be [experts, intermediate, hidden] in bf16, fp16 or fp32, not {describe(up)}")
    count, inner, hidden = up.shape
    ids = tuple(range(count) if expert_ids is None else expert_ids)
    if len(ids) != count or len(set(ids)) != count:
        raise ArgumentError(f"expert_ids must name {count} different experts, not {list(ids)}")

    def projection(name: str, weight: torch.Tensor, bias: torch.Tensor | None, *shape: int) -> Projection:
        for label, tensor, expected in ((name, weight, shape), (f"{name}_bias", bias, shape[:2])):
            if tensor is not None and (tensor.shape != expected or tensor.dtype not in FLOATS):
                raise ArgumentError(f"{label} must be {list(expected)} in bf16, fp16 or fp32, not {describe(tensor)}")
        bias = None if bias is None else bias.detach().to(up.device, torch.float32).contiguous()
        return Projection("float", weight.detach().to(up.device, dtype).contiguous(), bias=bias)

    return ExpertWeights(
        ids,
        None if gate is None else projection("gate", gate, gate_bias, count, inner, hidden),
        projection("up", up, up_bias, count, inner, hidden),
        projection("down", down, down_bias, count, hidden, inner),
        activation,
        dtype,
        range(inner),
    )
