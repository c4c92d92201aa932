"""The grouped GEMM that every projection of every weight format shares: a scheduler, a main loop and an epilogue."""

import triton
import triton.language as tl

from ep_kernels.experts import scheduler
from ep_kernels.experts.arguments import Groups, Operands, PieceMemory, ResultMemory, RowMemory, WeightMemory
from ep_kernels.experts.epilogues import complete_linear, load_ending, store_by_pick, store_by_position
from ep_kernels.experts.main_loops import multiply_floats, multiply_folded, multiply_fp8, weight_span
from ep_kernels.experts.pieces import add_pieces, hand_in
from ep_kernels.experts.prefetching import prefetch_weights
from ep_kernels.experts.scheduler import GemmTile, Piece
from ep_kernels.runtime.target import follow_previous_kernel, threads, uniform


@triton.jit
def _compute_rows(
    operands: Operands, tile: GemmTile, piece: Piece, ROWS: tl.constexpr, GEMM: tl.constexpr, TILING: tl.constexpr
) -> tl.tensor:
    source, weights, groups, result, waiting = operands
    WEIGHTS: tl.constexpr = GEMM.weights
    SWAP: tl.constexpr = TILING.swap or ROWS < 64
    live, steps = tl.arange(0, ROWS) < tile.left, tl.minimum(tl.arange(0, ROWS), tile.left - 1)
    if GEMM.role == "down":
        rows = (tile.first_position + steps).to(tl.int64)
    else:
        rows = scheduler.batch_rows_of(groups, tile, steps, GEMM)

    TURNS: tl.constexpr = (WEIGHTS.inputs + TILING.depth - 1) // TILING.depth
    if TILING.least_saving > 0:
        # The compiler must see that the loop runs. Otherwise ptxas waits for each product before it starts the next.
        first, turns = piece.first, tl.maximum(uniform(piece.end - piece.first), 1)
    else:
        first, turns = 0, TURNS
    outputs = weight_span(tile, 1, WEIGHTS, TILING)
    # A short tile has registers to spare, and would otherwise end with a wait for memory that no cache holds.
    READS_AHEAD: tl.constexpr = TILING.rows <= 16
    if READS_AHEAD:
        ending = load_ending(weights, groups, tile, steps, outputs, GEMM)
    if not GEMM.on_fp8_cores:
        total = multiply_floats(source, weights, tile, rows, live, first, turns, SWAP, GEMM, TILING)
    elif GEMM.is_folded:
        total = multiply_folded(source, weights, tile, rows, live, first, turns, SWAP, GEMM, TILING)
    else:
        total = multiply_fp8(source, weights, tile, rows, live, first, turns, SWAP, GEMM, TILING)

    ROOM: tl.constexpr = TILING.rows * TILING.outputs
    is_complete = tl.full((), 1, tl.int1)
    if TILING.least_saving > 0 and turns < TURNS:
        is_complete = hand_in(total, waiting, piece, TURNS, ROOM)
        if is_complete:
            total = add_pieces(waiting, piece, total.shape[0], total.shape[1], TURNS, ROOM)
    if is_complete:
        if not READS_AHEAD:
            ending = load_ending(weights, groups, tile, steps, outputs, GEMM)
        linear = complete_linear(total, ending, groups, SWAP, GEMM)
        if GEMM.role == "down":
            store_by_pick(linear, result, groups, tile, ending.picks, live, GEMM)
        else:
            store_by_position(linear, result, tile, steps, live, GEMM)
    return is_complete


@triton.jit
def compute_piece(
    operands: Operands, tile: GemmTile, piece: Piece, GEMM: tl.constexpr, TILING: tl.constexpr
) -> tl.tensor:
    """Returns whether that has completed the tile."""
    if TILING.few_rows == 0:
        is_complete = _compute_rows(operands, tile, piece, TILING.rows, GEMM, TILING)
    elif uniform(tile.left) > TILING.few_rows:
        is_complete = _compute_rows(operands, tile, piece, TILING.rows, GEMM, TILING)
    else:
        is_complete = _compute_rows(operands, tile, piece, TILING.few_rows, GEMM, TILING)
    return is_complete


@triton.jit
def gemm_kernel(
    source: RowMemory,
    weights: WeightMemory,
    groups: Groups,
    result: ResultMemory,
    waiting: PieceMemory,
    prefetched: tl.int32,
    GEMM: tl.constexpr,
    TILING: tl.constexpr,
) -> None:
    """Gate and up go from the batch's rows to a row for each position, and down from those to each pick."""
    BLOCKS: tl.constexpr = (GEMM.weights.outputs + TILING.outputs - 1) // TILING.outputs
    TURNS: tl.constexpr = (GEMM.weights.inputs + TILING.depth - 1) // TILING.depth
    SAVING: tl.constexpr = TILING.least_saving
    slots, lanes = tl.arange(0, GEMM.most_slots), tl.arange(0, threads())
    prefetch_weights(weights, groups, prefetched, slots, lanes, TILING.rows, TILING.outputs, TILING.depth, SAVING, GEMM)
    follow_previous_kernel()
    schedule = scheduler.schedule_of(groups, slots, TILING.rows, BLOCKS)
    item, tiles = 0 * schedule.total, uniform(schedule.total)
    piece = scheduler.piece_at(item, tiles, TURNS, SAVING)
    while piece.first < piece.end:
        tile = scheduler.tile_at(schedule, piece.index, TILING.rows)
        compute_piece(Operands(source, weights, groups, result, waiting), tile, piece, GEMM, TILING)
        item += 1
        piece = scheduler.piece_at(item, tiles, TURNS, SAVING)
