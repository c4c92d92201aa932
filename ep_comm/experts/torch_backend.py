"""Plain torch in fp32, one expert at a time. It reads the routing on the host, so it can't be captured in a graph."""

import torch
from torch.nn import functional

from ep_comm.data.batch import Batch
from ep_comm.data.weights import Activation, ExpertWeights, Projection
from ep_comm.experts.backend import Backend


def _project(x: torch.Tensor, projection: Projection, slot: int) -> torch.Tensor:
    weight = projection.map(lambda tensor: tensor[slot : slot + 1]).dequantize()[0]
    return functional.linear(x, weight, None if projection.bias is None else projection.bias[slot])


def _function(x: torch.Tensor, activation: Activation) -> torch.Tensor:
    if activation.function == "silu":
        return x * torch.sigmoid(activation.alpha * x)
    if activation.function == "relu2":
        return x.relu().square()
    return functional.gelu(x, approximate="tanh" if activation.function == "gelu_tanh" else "none")


def activate(gate: torch.Tensor | None, up: torch.Tensor, activation: Activation) -> torch.Tensor:
    if gate is None:
        return _function(up, activation)
    if activation.limit is not None:
        gate, up = gate.clamp(max=activation.limit), up.clamp(-activation.limit, activation.limit)
    return _function(gate, activation) * (up + activation.up_offset)


class Implementation(Backend):
    def __init__(self, weights: ExpertWeights) -> None:
        self._weights = weights

    def run(self, batch: Batch) -> None:
        weights, hidden_size = self._weights, self._weights.hidden_size
        x = batch.activations.dequantize()[:, :hidden_size]
        total = torch.zeros_like(batch.expert_output, dtype=torch.float32)
        for slot in batch.local_ids.unique().tolist():
            if not 0 <= slot < len(weights.expert_ids):
                continue
            picked = batch.local_ids == slot
            rows = picked.any(dim=1).nonzero()[:, 0]
            share = torch.where(picked, batch.topk_weights, 0).sum(dim=1)[rows, None]
            gate = None if weights._gate is None else _project(x[rows], weights._gate, slot)
            hidden = activate(gate, _project(x[rows], weights._up, slot), weights._activation)
            total[rows, :hidden_size] += share * _project(hidden, weights._down, slot)
        batch.expert_output.copy_(total)
