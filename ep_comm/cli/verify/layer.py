"""The layer under test: a model's, or a seeded random one."""

import dataclasses
from collections.abc import Sequence

import torch

from ep_comm.checkpoints import load_experts, synthetic
from ep_comm.checkpoints.sharding import shard
from ep_comm.data.errors import ArgumentError
from ep_comm.data.model.model_config import ModelShape
from ep_comm.data.projection import Projection
from ep_comm.data.quantized import quantize
from ep_comm.data.weights import ExpertWeights

_CPU = torch.device("cpu")
WEIGHT_FORMATS = (*synthetic.WEIGHT_FORMATS, "mxfp8")


def _in_mxfp8(projection: Projection) -> Projection:
    rows, shape = quantize(projection.values.flatten(0, 1), "mxfp8"), projection.shape[:2]
    assert rows.scales is not None
    values, scales = rows.values.unflatten(0, shape), rows.scales.unflatten(0, shape)
    return dataclasses.replace(projection, element="e4m3", values=values, scales=scales, block=(1, 32))


def _rounded(weights: ExpertWeights, weight_format: str) -> ExpertWeights:
    if weight_format != "mxfp8":
        return synthetic.quantize_weights(weights, weight_format)
    if weights.parts or weights.up.element != "float" or weights.down.element != "float":
        raise ArgumentError("only unsharded float weights can be quantized to mxfp8")
    gate = None if weights.gate is None else _in_mxfp8(weights.gate)
    return dataclasses.replace(weights, gate=gate, up=_in_mxfp8(weights.up), down=_in_mxfp8(weights.down))


def random_shape(groups: int) -> ModelShape:
    """Awkward on purpose: rows end in a partial block and a partial swizzle tile, and experts divide unevenly."""
    return ModelShape(hidden_size=416, intermediate_size=256, num_experts=4 * groups + 1, top_k=4, dtype=torch.bfloat16)


@dataclasses.dataclass(frozen=True)
class Layer:
    shape: ModelShape
    model: str | None
    index: int
    weight_format: str
    """What float weights are rounded to. "none" leaves them as they are stored."""
    seed: int

    def load(
        self, experts: Sequence[int], tp_rank: int = 0, tp_size: int = 1, device: torch.device = _CPU
    ) -> ExpertWeights:
        dtype = self.shape.dtype
        if self.model is None:
            whole = self._random(experts)
        elif self.weight_format == "none":
            return load_experts(self.model, self.index, experts, tp_rank, tp_size, device=device, dtype=dtype)
        else:
            whole = load_experts(self.model, self.index, experts, device=_CPU, dtype=dtype)
        return shard(_rounded(whole, self.weight_format), tp_rank, tp_size).to(device)

    def _random(self, experts: Sequence[int]) -> ExpertWeights:
        """An expert's weights depend on its id alone, whichever rank asks."""
        inner, hidden = self.shape.intermediate_size, self.shape.hidden_size
        gate, up, down = torch.empty(3, len(experts), inner, hidden, dtype=self.shape.dtype)
        for slot, expert in enumerate(experts):
            generator = torch.Generator().manual_seed(self.seed * 8192 + expert + 1)
            for weight, inputs in ((gate, hidden), (up, hidden), (down, inner)):
                weight[slot] = torch.randn(inner, hidden, generator=generator) * inputs**-0.5
        return ExpertWeights.from_tensors(gate, up, down.mT, expert_ids=experts)
