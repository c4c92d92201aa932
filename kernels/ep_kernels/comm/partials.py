"""From the experts' results to one partial sum for each row that arrived, in its wire form."""

import dataclasses
import functools

import torch
import triton
import triton.language as tl

from ep_kernels.comm.layout import Rows
from ep_kernels.comm.pack import store_quantized
from ep_kernels.numerics import narrow
from ep_kernels.numerics.encoding import TRITON_TYPES
from ep_kernels.numerics.quantize import load_tile, quantize_tile
from ep_kernels.picks.sums import ANY_SLOT, Adding, Partials, add_listed, add_placed
from ep_kernels.runtime.target import follow_previous_kernel, pointer


@dataclasses.dataclass(frozen=True)
class PartialKind:
    dtype: tl.dtype
    picks: int = 0
    """The columns of `Partials.positions`, or 0 if the results are the partial sums already."""
    is_listed: bool = False
    """There is a result for every pick of every row, of which those with a local id count."""

    def adding(self, rows: Rows, columns: int) -> Adding:
        """Most rows have one or two picks on a rank."""
        scanned = min(self.picks, 8)
        return Adding(self.dtype, rows.output, rows.returned, columns, scanned, 2, scanned)


@functools.cache
def partial_kind(dtype: torch.dtype, picks: int = 0, is_listed: bool = False) -> PartialKind:
    return PartialKind(TRITON_TYPES[dtype], picks, is_listed)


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
    """One tile of the masked rows' partial sums."""
    WIRE: tl.constexpr = SHAPES.returned
    ADDING: tl.constexpr = KIND.adding(SHAPES, COLUMNS)
    if KIND.picks == 0:
        total = load_tile(partials.rows, rows, mask, tile, KIND.dtype, SHAPES.output, COLUMNS, WIRE)
    elif KIND.is_listed:
        total, _ = add_listed(partials, rows, mask, KIND.picks, ANY_SLOT, tile, ADDING)
    else:
        total = add_placed(partials, rows, mask, KIND.picks, tile, ADDING)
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
