"""Plain torch in fp32, one expert at a time. It reads the routing on the host, so it can't be captured in a graph."""

import operator

import torch
from torch.nn import functional

from ep_comm.data.batch import Batch
from ep_comm.data.weights import Activation, ExpertWeights, Projection
from ep_comm.experts.backend import Backend


def _capped(x: torch.Tensor, cap: float | None) -> torch.Tensor:
    return x if cap is None else cap * torch.tanh(x / cap)


def _function(x: torch.Tensor, activation: Activation) -> torch.Tensor:
    if activation.function == "silu":
        return _capped(x, activation.gate_cap) * torch.sigmoid(activation.alpha * x)
    if activation.function == "relu2":
        return x.relu().square()
    return functional.gelu(x, approximate="tanh" if activation.function == "gelu_tanh" else "none")


def activate(gate: torch.Tensor | None, up: torch.Tensor, activation: Activation) -> torch.Tensor:
    if gate is None:
        return _function(_capped(up, activation.up_cap), activation)
    if (limit := activation.limit) is None:
        return _function(gate, activation) * (_capped(up, activation.up_cap) + activation.up_offset)
    if activation.limit_after_function:
        gate = _function(gate, activation).clamp(max=limit)
    else:
        gate = _function(gate.clamp(max=limit), activation)
    return gate * (_capped(up.clamp(-limit, limit), activation.up_cap) + activation.up_offset)


def _normalize(y: torch.Tensor, gain: torch.Tensor, activation: Activation) -> torch.Tensor:
    if activation.gain_after_norm:
        return functional.rms_norm(y, y.shape[1:], eps=activation.output_norm_eps) * gain
    return functional.rms_norm(y * gain, y.shape[1:], eps=activation.output_norm_eps)


def _blocks(projection: Projection) -> list[int]:
    """The sides of a scale's block, but 0 where there is only one, since any large enough number then does."""
    counts = (1, 1) if projection.scales is None else projection.scales.shape[1:]
    return [side * (count > 1) for side, count in zip(projection.block, counts, strict=True)]


class Implementation(Backend):
    can_be_batch_invariant = True

    def __init__(self, weights: ExpertWeights) -> None:
        own = weights.map(lambda tensor: tensor.clone(memory_format=torch.contiguous_format))
        roles = {"gate": own.gate, "up": own.up, "down": own.down}
        self._projections = {role: projection for role, projection in roles.items() if projection is not None}
        self._activation = weights.activation

    def tensors(self) -> dict[str, torch.Tensor]:
        return {f"{role} {name}": t for role, p in self._projections.items() for name, t in p.tensors().items()}

    @property
    def storage(self) -> str:
        kinds = (f"{role} {p.element} in blocks of {_blocks(p)}" for role, p in self._projections.items())
        return ", ".join((*kinds, super().storage))

    def run(self, batch: Batch) -> None:
        slots, _, hidden_size = self._projections["up"].shape
        x = batch.activations.dequantize()[:, :hidden_size]
        total = torch.zeros_like(batch.expert_output, dtype=torch.float32)
        for slot in batch.local_ids.unique().tolist():
            if 0 <= slot < slots:
                rows, picks = (batch.local_ids == slot).nonzero(as_tuple=True)
                results = self._apply_expert(slot, x[rows], batch.topk_weights[rows, picks, None])
                # A row that names the expert again is added to in a later turn, so that the order of sums is fixed.
                for own in (picks == pick for pick in picks.unique()):
                    total[rows[own], :hidden_size] += results[own]
        batch.expert_output.copy_(total)

    def _apply_expert(self, slot: int, x: torch.Tensor, shares: torch.Tensor) -> torch.Tensor:
        own = {role: p.map(operator.itemgetter(slice(slot, slot + 1))) for role, p in self._projections.items()}
        linears = {role: (p.dequantize()[0], None if p.bias is None else p.bias[0]) for role, p in own.items()}

        def expert(x: torch.Tensor) -> torch.Tensor:
            gate = functional.linear(x, *linears["gate"]) if "gate" in linears else None
            hidden = activate(gate, functional.linear(x, *linears["up"]), self._activation)
            y, gain = functional.linear(hidden, *linears["down"]), own["down"].output_gain
            return y if gain is None else _normalize(y, gain, self._activation)

        on_input = self._activation.router_weight_on_input
        x = shares * x if on_input else x
        # BLAS chooses its order of sums by the number of rows, and by their alignment.
        y = torch.cat([expert(row.clone()) for row in x.split(1)]) if self.batch_invariant else expert(x)
        return y if on_input else shares * y
