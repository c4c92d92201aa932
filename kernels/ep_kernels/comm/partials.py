"""From the experts' results to one partial sum for each row that arrived, in its wire form."""

import dataclasses
import functools

import torch
import triton
import triton.language as tl

from ep_kernels.comm.arguments import Partials
from ep_kernels.comm.pack import store_quantized
from ep_kernels.numerics import narrow
from ep_kernels.numerics.encoding import TRITON_TYPES
from ep_kernels.numerics.quantize import load_tile, quantize_tile
from ep_kernels.runtime.target import follow_previous_kernel, pointer


@dataclasses.dataclass(frozen=True)
class PartialKind:
    dtype: tl.dtype
    picks: int = 0
    """The columns of `Partials.positions`, or 0 if the results are the partial sums already."""
    is_listed: bool = False
    """There is a result for every pick of every row, of which those with a local id count."""


@functools.cache
def partial_kind(dtype: torch.dtype, picks: int = 0, is_listed: bool = False) -> PartialKind:
    return PartialKind(TRITON_TYPES[dtype], picks, is_listed)


@triton.jit
def _positions(partials: Partials, rows: tl.tensor, mask: tl.tensor, pick: tl.tensor, KIND: tl.constexpr) -> tl.tensor:
    pointers = partials.positions.to(tl.pointer_type(tl.int32)) + rows * KIND.picks + pick
    return tl.load(pointers, mask & (pick < KIND.picks), other=-1)


@triton.jit
def _results(
    partials: Partials,
    positions: tl.tensor,
    tile: tl.tensor,
    KIND: tl.constexpr,
    SHAPES: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """In fp32, and their weights in the same shape. Zeros where a position is negative."""
    WIRE: tl.constexpr = SHAPES.returned
    exists = positions >= 0
    results = load_tile(partials.rows, positions, exists, tile, KIND.dtype, SHAPES.output, COLUMNS, WIRE)
    weights = partials.weights.to(tl.pointer_type(tl.float32)) + positions
    weights = tl.load(weights, exists & (partials.weights != 0), other=1.0)
    return narrow.widen(results), tl.broadcast_to(weights[:, None], results.shape)


@triton.jit
def _add_listed(
    partials: Partials,
    rows: tl.tensor,
    mask: tl.tensor,
    tile: tl.tensor,
    KIND: tl.constexpr,
    SHAPES: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> tl.tensor:
    """A pick that is masked costs as much arithmetic as any, so rows with at most two here take a short cut."""
    UNROLLED: tl.constexpr = KIND.picks if KIND.picks < 8 else 8
    total = tl.zeros((rows.shape[0], COLUMNS), tl.float32)
    earlier, last = tl.full(rows.shape, -1, tl.int32), tl.full(rows.shape, -1, tl.int32)
    count = tl.zeros(rows.shape, tl.int32)
    for pick in tl.range(KIND.picks, loop_unroll_factor=UNROLLED):
        is_served = _positions(partials, rows, mask, pick, KIND) >= 0
        earlier, last = tl.where(is_served, last, earlier), tl.where(is_served, pick, last)
        count += is_served.to(tl.int32)
    if tl.max(count, axis=0) <= 2:
        first = tl.where(earlier >= 0, rows * KIND.picks + earlier, -1)
        second = tl.where(last >= 0, rows * KIND.picks + last, -1)
        one, one_weight = _results(partials, first, tile, KIND, SHAPES, COLUMNS)
        other, other_weight = _results(partials, second, tile, KIND, SHAPES, COLUMNS)
        total = tl.fma(other, other_weight, tl.fma(one, one_weight, total))
    elif KIND.picks > 2:
        for pick in tl.range(KIND.picks, loop_unroll_factor=UNROLLED):
            positions = tl.where(_positions(partials, rows, mask, pick, KIND) >= 0, rows * KIND.picks + pick, -1)
            results, weights = _results(partials, positions, tile, KIND, SHAPES, COLUMNS)
            total = tl.fma(results, weights, total)
    return total


@triton.jit
def load_sums(
    partials: Partials,
    rows: tl.tensor,
    mask: tl.tensor,
    tile: tl.tensor,
    KIND: tl.constexpr,
    SHAPES: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> tl.tensor:
    """One tile of the masked rows' partial sums. Picks are added in fp32, in the order that the router gave them."""
    WIRE: tl.constexpr = SHAPES.returned
    if KIND.picks == 0:
        total = load_tile(partials.rows, rows, mask, tile, KIND.dtype, SHAPES.output, COLUMNS, WIRE)
    elif KIND.is_listed:
        total = _add_listed(partials, rows, mask, tile, KIND, SHAPES, COLUMNS)
    else:
        # Most rows have one or two picks on a rank, so two at a time wastes little and seldom takes another turn.
        first, second = _positions(partials, rows, mask, 0, KIND), _positions(partials, rows, mask, 1, KIND)
        total, pick = tl.zeros((rows.shape[0], COLUMNS), tl.float32), 2
        while tl.max(first, axis=0) >= 0:
            one, one_weight = _results(partials, first, tile, KIND, SHAPES, COLUMNS)
            other, other_weight = _results(partials, second, tile, KIND, SHAPES, COLUMNS)
            first, second = (
                _positions(partials, rows, mask, pick, KIND),
                _positions(partials, rows, mask, pick + 1, KIND),
            )
            total, pick = tl.fma(other, other_weight, tl.fma(one, one_weight, total)), pick + 2
    return total


@triton.jit
def store_sums(
    targets: tl.tensor,
    partials: Partials,
    rows: tl.tensor,
    live: tl.tensor,
    tile: tl.tensor,
    KIND: tl.constexpr,
    SHAPES: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Round or quantize one tile of the live rows' partial sums into the rows at `targets`."""
    WIRE: tl.constexpr = SHAPES.returned
    values, scales = quantize_tile(load_sums(partials, rows, live, tile, KIND, SHAPES, COLUMNS), 1.0, WIRE)
    store_quantized(targets, targets + SHAPES.return_scales, live, values, scales, tile, SHAPES.output, WIRE)


@triton.jit
def stage(
    local: tl.tensor,
    partials: Partials,
    outbox: tl.tensor,
    row_count: tl.tensor,
    programs: tl.tensor,
    LANE: tl.constexpr,
    KIND: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Put this program's share of the live rows' partial sums into the outbox."""
    SHAPES: tl.constexpr = LANE.rows
    WIRE: tl.constexpr = SHAPES.returned
    TILES: tl.constexpr = (SHAPES.output + COLUMNS - 1) // COLUMNS
    item = tl.program_id(0)
    while item // TILES * ROWS < row_count:
        tile, rows = item % TILES, (item // TILES * ROWS + tl.arange(0, ROWS)).to(tl.int64)
        exists = rows < row_count
        live = tl.load(pointer(local + LANE.live, tl.int8) + rows, exists, other=0) != 0
        # Positions say which rows are dead themselves, so their loads needn't wait for this one.
        sums = load_sums(partials, rows, exists if KIND.picks else live, tile, KIND, SHAPES, COLUMNS)
        values, scales = quantize_tile(sums, 1.0, WIRE)
        targets = outbox + rows * SHAPES.return_stride
        store_quantized(targets, targets + SHAPES.return_scales, live, values, scales, tile, SHAPES.output, WIRE)
        item += programs


@triton.jit
def stage_kernel(
    local: tl.int64,
    partials: Partials,
    outbox: tl.int64,
    row_count: tl.int32,
    LANE: tl.constexpr,
    KIND: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    follow_previous_kernel()
    stage(local, partials, outbox, row_count, tl.num_programs(0), LANE, KIND, ROWS, COLUMNS)


@triton.jit
def sum_picks_kernel(
    partials: Partials,
    sums: tl.int64,
    row_count: tl.int32,
    SHAPES: tl.constexpr,
    KIND: tl.constexpr,
    DTYPE: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """The partial sums as a plain matrix, zero in dead rows. One program a tile."""
    follow_previous_kernel()
    TILES: tl.constexpr = (SHAPES.output + COLUMNS - 1) // COLUMNS
    tile, rows = tl.program_id(0) % TILES, (tl.program_id(0) // TILES * ROWS + tl.arange(0, ROWS)).to(tl.int64)
    total = load_sums(partials, rows, rows < row_count, tile, KIND, SHAPES, COLUMNS)
    columns = (tile * COLUMNS + tl.arange(0, COLUMNS))[None, :]
    targets = pointer(sums, DTYPE) + rows[:, None] * SHAPES.output + columns
    tl.store(targets, narrow.round_to(total, DTYPE), (rows[:, None] < row_count) & (columns < SHAPES.output))
