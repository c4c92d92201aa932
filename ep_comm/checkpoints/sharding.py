"""Tensor parallelism: each rank keeps a range of every expert's intermediate channels.

Packed weights can't be cut just anywhere, so a quantized shard is widened to multiples of 32 channels. The channels
that belong to a neighbour get zero gate and up weights, which makes their activation exactly zero.
"""

import dataclasses
import math

import torch

from ep_comm.data.errors import ArgumentError
from ep_comm.data.in_memory import check_tensor_parallel
from ep_comm.data.weights import ExpertWeights, Projection
from ep_kernels.numerics.sizes import ceil_div

ALIGNMENT = 32
OUTPUTS, INPUTS = 0, 1

_MIDDLE = {"int4": 8, "int8": 128}
_ZERO_BYTE = {"int4": 0x88, "int8": 0x80}


@dataclasses.dataclass(frozen=True)
class Cut:
    """One rank's part of the intermediate channels."""

    tp_rank: int
    tp_size: int
    own: range
    stored: range

    @classmethod
    def of(cls, channels: int, tp_rank: int, tp_size: int, quantized: bool) -> "Cut":
        """The first ranks hold the remainder. A rank with no channel stores silent ones, so no tensor is empty."""
        share, remainder = divmod(channels, tp_size)
        start = tp_rank * share + min(tp_rank, remainder)
        own = range(start, start + share + (tp_rank < remainder))
        if not own:
            return cls(tp_rank, tp_size, range(0), range(min(ALIGNMENT, channels)))
        return cls(tp_rank, tp_size, own, widen(own, ALIGNMENT, channels) if quantized else own)


def widen(channels: range, unit: int, limit: int) -> range:
    return range(channels.start // unit * unit, min(ceil_div(channels.stop, unit) * unit, limit))


def relative(channels: range, to: range) -> range:
    return range(channels.start - to.start, channels.stop - to.start)


def shard(weights: ExpertWeights, tp_rank: int, tp_size: int) -> ExpertWeights:
    """A copy of one rank's part of unsharded weights. The outputs of all parts sum to the output of the whole."""
    check_tensor_parallel(tp_rank, tp_size)
    if weights.tp_size != 1:
        raise ArgumentError(f"these weights are already shard {weights.tp_rank} of {weights.tp_size}")
    return weights.each_part(lambda part: _shard_part(part, tp_rank, tp_size))


def _shard_part(weights: ExpertWeights, tp_rank: int, tp_size: int) -> ExpertWeights:
    quantized = any(p is not None and p.element != "float" for p in (weights.gate, weights.up, weights.down))
    cut = Cut.of(weights.up.shape[1], tp_rank, tp_size, quantized)

    def part(projection: Projection, axis: int) -> Projection:
        return narrow(projection, axis, cut.stored).map(lambda t: t.clone(memory_format=torch.contiguous_format))

    gate = None if weights.gate is None else part(weights.gate, OUTPUTS)
    narrowed = dataclasses.replace(weights, gate=gate, up=part(weights.up, OUTPUTS), down=part(weights.down, INPUTS))
    return finish_shard(narrowed, cut)


def narrow(projection: Projection, axis: int, kept: range) -> Projection:
    """Some outputs or inputs, as views where possible. Blocks shrink to a power of two that divides the cut."""
    size, dim = projection.shape[1 + axis], 1 + axis
    packing = size // projection.values.shape[dim]
    block = list(projection.block)
    values = projection.values.narrow(dim, kept.start // packing, len(kept) // packing)
    scales, zeros, group_index, bias = projection.scales, projection.zeros, projection.group_index, projection.bias
    factors = projection.input_multiplier
    if axis == OUTPUTS and bias is not None:
        bias = bias[:, kept.start : kept.stop]
    if axis == INPUTS and factors is not None:
        factors = factors[:, kept.start : kept.stop]
    if axis == INPUTS and group_index is not None:
        group_index = group_index[:, kept.start : kept.stop]
        block[axis] &= -block[axis]
    elif scales is not None and (old := block[axis]):
        # Silencing a row sets its zero point, so rows must not share one.
        finest = 1 if axis == OUTPUTS and zeros is not None else old & -old
        block[axis] = new = math.gcd(finest, kept.start, kept.stop if kept.stop < size else 0)
        scales = _regroup(scales, dim, kept, old, new)
        zeros = None if zeros is None else _regroup(zeros, dim, kept, old, new)
    return dataclasses.replace(
        projection,
        values=values,
        scales=scales,
        block=(block[0], block[1]),
        zeros=zeros,
        group_index=group_index,
        bias=bias,
        input_multiplier=factors,
    )


def _regroup(per_block: torch.Tensor, dim: int, kept: range, old: int, new: int) -> torch.Tensor:
    if new == old:
        return per_block.narrow(dim, kept.start // old, ceil_div(len(kept), old))
    sources = torch.arange(kept.start, kept.stop, new, device=per_block.device) // old
    bits = per_block.view(torch.uint8) if per_block.dtype.itemsize == 1 else per_block
    return bits.index_select(dim, sources).view(per_block.dtype)


def finish_shard(narrowed: ExpertWeights, cut: Cut) -> ExpertWeights:
    """Silence, in place, the stored channels that are another rank's, and leave the down bias to rank 0."""
    own = relative(cut.own, cut.stored)
    for projection in (narrowed.gate, narrowed.up):
        if projection is not None:
            _silence(projection, slice(0, own.start))
            _silence(projection, slice(own.stop, None))
    down = narrowed.down if cut.tp_rank == 0 else dataclasses.replace(narrowed.down, bias=None)
    return dataclasses.replace(narrowed, down=down, channels=own, tp_rank=cut.tp_rank, tp_size=cut.tp_size)


def _silence(projection: Projection, outputs: slice) -> None:
    projection.values.view(torch.uint8)[:, outputs] = _ZERO_BYTE.get(projection.element, 0)
    if projection.zeros is not None:
        projection.zeros[:, outputs] = _MIDDLE[projection.element]
    if projection.bias is not None:
        projection.bias[:, outputs] = 0
