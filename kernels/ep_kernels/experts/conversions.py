"""The kernels that bring live rows into the form that a GEMM reads: once, rather than in every tile."""

import triton
import triton.language as tl

from ep_kernels.experts import scheduler
from ep_kernels.experts.arguments import Groups, Picks, RowMemory
from ep_kernels.experts.folding import fold_rows
from ep_kernels.experts.routing import load_ids
from ep_kernels.experts.scheduler import GemmTile
from ep_kernels.experts.sources import load_decoded, scale_pointers, scale_steps
from ep_kernels.numerics.quantize import load_tile, quantize_tile
from ep_kernels.runtime.target import follow_previous_kernel, pointer


@triton.jit
def _own_rows(WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """This program's rows [ROWS, 1] and its first column."""
    BLOCKS: tl.constexpr = (WIDTH + COLUMNS - 1) // COLUMNS
    rows = (tl.program_id(0) // BLOCKS).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    return rows[:, None], tl.program_id(0) % BLOCKS * COLUMNS


@triton.jit
def _convert(
    source: RowMemory,
    result: RowMemory,
    slot: tl.tensor,
    rows: tl.tensor,
    live: tl.tensor,
    first: tl.tensor,
    SOURCE: tl.constexpr,
    MASKED: tl.constexpr,
    RESULT: tl.constexpr,
    INPUTS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """To floats, or else to `FOLDED_ROWS`, for which `COLUMNS` covers a row."""
    if RESULT.encoding.is_plain:
        x = load_decoded(source, slot, rows, live, first, SOURCE, MASKED, RESULT.encoding.value_type, COLUMNS)
    else:
        x, scales = fold_rows(source, slot, rows, live, SOURCE, MASKED, INPUTS, COLUMNS)
        tl.store(pointer(result.scales, tl.float32) + rows, scales, live)
    columns = first + tl.arange(0, COLUMNS)[None, :]
    pointers = pointer(result.elements, RESULT.encoding.value_type) + rows * RESULT.width + columns
    tl.store(pointers, x, live & (columns < RESULT.width))


@triton.jit
def decode_rows_kernel(
    source: RowMemory,
    picks: Picks,
    result: RowMemory,
    SOURCE: tl.constexpr,
    RESULT: tl.constexpr,
    INPUTS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """The real values of the live rows, in the layout "rows"."""
    follow_previous_kernel()
    rows, first = _own_rows(RESULT.width, ROWS, COLUMNS)
    live, row_picks = rows < 0, tl.where(rows < picks.rows, picks.top_k, 0)
    first_pick = 0
    while first_pick < picks.top_k:
        for k in tl.static_range(8):
            chosen = load_ids(picks, rows * picks.top_k + first_pick + k, first_pick + k < row_picks)
            live |= chosen.to(tl.int32, bitcast=True) >= 0
        first_pick += 8
    _convert(source, result, 0, rows, live, first, SOURCE, False, RESULT, INPUTS, COLUMNS)


@triton.jit
def decode_groups_kernel(
    source: RowMemory,
    groups: Groups,
    result: RowMemory,
    MASKED: tl.constexpr,
    MOST_SLOTS: tl.constexpr,
    SOURCE: tl.constexpr,
    RESULT: tl.constexpr,
    INPUTS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """The same in "sorted" and "masked", where most rows may be dead and only the counts tell which."""
    follow_previous_kernel()
    schedule = scheduler.schedule_of(groups, tl.arange(0, MOST_SLOTS), ROWS, (RESULT.width + COLUMNS - 1) // COLUMNS)
    index = tl.program_id(0)
    while index < schedule.total:
        tile = scheduler.tile_at(schedule, index, ROWS)
        steps, first = tl.arange(0, ROWS)[:, None], tile.block * COLUMNS
        rows, live = scheduler.picks_in_run(groups, tile, steps, MASKED).to(tl.int64), steps < tile.left
        _convert(source, result, tile.slot, rows, live, first, SOURCE, MASKED, RESULT, INPUTS, COLUMNS)
        index += tl.num_programs(0)


@triton.jit
def store_requantized(
    x: tl.tensor, result: RowMemory, positions: tl.tensor, live: tl.tensor, block: tl.tensor, RESULT: tl.constexpr
) -> None:
    """The `block`-th tile of the intermediate's rows at `positions`, which is of whole blocks of scales."""
    ENCODING: tl.constexpr = RESULT.encoding
    values, scales = quantize_tile(x, 1.0, ENCODING)
    rows, columns = positions.to(tl.int64)[:, None], block * x.shape[1] + tl.arange(0, x.shape[1])[None, :]
    mask = live[:, None] & (columns < RESULT.width)
    tl.store(pointer(result.elements, tl.uint8) + rows * RESULT.width + columns, values, mask)
    columns = block * scales.shape[1] + tl.arange(0, scales.shape[1])[None, :]
    pointers = scale_pointers(result, 0, rows, RESULT, False) + scale_steps(result, columns, RESULT)
    tl.store(pointers, scales, live[:, None] & (columns < RESULT.scale_columns))


@triton.jit
def requantize_picks(
    hidden: tl.tensor, result: RowMemory, tile: GemmTile, count: tl.tensor, DOWN: tl.constexpr
) -> None:
    """The first `count` rows that a tile of the second GEMM reads. Tiles that share them write the same bytes."""
    RESULT: tl.constexpr = DOWN.source
    ENCODING: tl.constexpr = RESULT.encoding
    WIDTH: tl.constexpr = RESULT.width
    DTYPE: tl.constexpr = DOWN.weights.float_type
    COLUMNS: tl.constexpr = 1024
    BLOCKS: tl.constexpr = (WIDTH + COLUMNS - 1) // COLUMNS
    index = 0 * count
    while index < count * BLOCKS:
        positions, block = (tile.first_position + index // BLOCKS + tl.arange(0, 1)).to(tl.int64), index % BLOCKS
        x = load_tile(hidden, positions, positions >= 0, block, DTYPE, WIDTH, COLUMNS, ENCODING)
        store_requantized(x, result, positions, positions >= 0, block, RESULT)
        index += 1
    tl.debug_barrier()


@triton.jit
def requantize_kernel(
    hidden: tl.int64,
    groups: Groups,
    result: RowMemory,
    MOST_SLOTS: tl.constexpr,
    DTYPE: tl.constexpr,
    RESULT: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """The intermediate, which has a row for each position, from `DTYPE` to a format with block scales."""
    follow_previous_kernel()
    ENCODING: tl.constexpr = RESULT.encoding
    WIDTH: tl.constexpr = RESULT.width
    BLOCKS: tl.constexpr = (WIDTH + COLUMNS - 1) // COLUMNS
    slots = tl.arange(0, MOST_SLOTS)
    row_count = tl.sum(tl.load(groups.counts.to(tl.pointer_type(tl.int32)) + slots, slots < groups.slots, other=0), 0)
    index = tl.program_id(0)
    while index // BLOCKS * ROWS < row_count:
        positions, block = (index // BLOCKS * ROWS + tl.arange(0, ROWS)).to(tl.int64), index % BLOCKS
        x = load_tile(hidden, positions, positions < row_count, block, DTYPE, WIDTH, COLUMNS, ENCODING)
        store_requantized(x, result, positions, positions < row_count, block, RESULT)
        index += tl.num_programs(0)
