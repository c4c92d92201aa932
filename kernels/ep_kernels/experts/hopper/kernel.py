"""A warp-specialized GEMM: one warpgroup loads a ring of stages, and two multiply 64 rows each of a 128 x 256 tile."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import tma

from ep_kernels.experts import scheduler
from ep_kernels.experts.arguments import Groups, PieceMemory, RowMemory, WeightMemory
from ep_kernels.experts.hopper.epilogues import finish
from ep_kernels.experts.hopper.main_loops import multiply_blocks, multiply_floats
from ep_kernels.experts.hopper.pieces import add_pieces, is_last_piece, store_piece
from ep_kernels.experts.hopper.ring import (
    HALF_ROWS,
    SIDE,
    STAGES,
    Ring,
    fill,
    lane_range,
    new_words,
    release,
    ring_of,
    schedule_of,
    slot_range,
    take,
)
from ep_kernels.experts.prefetching import prefetch_weights
from ep_kernels.runtime.target import follow_previous_kernel, uniform


@gluon.jit
def _multiply(
    ring: Ring,
    weights: WeightMemory,
    groups: Groups,
    result: RowMemory,
    waiting: PieceMemory,
    tiles: gl.tensor,
    HALF: gl.constexpr,
    GEMM: gl.constexpr,
    LEAST_SAVING: gl.constexpr,
) -> None:
    TURNS: gl.constexpr = GEMM.weights.inputs // GEMM.weights.chunk
    used, tiles = 0, uniform(tiles)
    for item in range(scheduler.most_items(tiles, LEAST_SAVING)):
        piece = scheduler.piece_at(item, tiles, TURNS, LEAST_SAVING)
        if piece.first < piece.end:
            tile = scheduler.tile_at(schedule_of(groups, GEMM), piece.index, SIDE)
            if uniform(tile.left) > HALF * HALF_ROWS:
                if GEMM.on_fp8_cores:
                    left, right = multiply_blocks(ring, weights, tile, piece, used, HALF, GEMM)
                else:
                    left, right = multiply_floats(ring, piece, used, HALF, GEMM)
                is_complete = True
                if LEAST_SAVING > 0 and piece.end - piece.first < TURNS:
                    store_piece(left, waiting, piece, 2 * HALF, TURNS)
                    store_piece(right, waiting, piece, 2 * HALF + 1, TURNS)
                    is_complete = is_last_piece(waiting, piece, HALF, TURNS)
                    if is_complete:
                        left = add_pieces(left, waiting, piece, 2 * HALF, TURNS)
                        right = add_pieces(right, waiting, piece, 2 * HALF + 1, TURNS)
                if is_complete:
                    finish(left, right, result, weights, groups, tile, HALF, GEMM)
            else:
                for count in range(used, used + (piece.end - piece.first)):
                    release(ring, take(ring, count))
            used += piece.end - piece.first


@gluon.jit
def hopper_gemm_kernel(
    weight_map: tma.tensor_descriptor,
    row_map: tma.tensor_descriptor,
    source: RowMemory,
    weights: WeightMemory,
    groups: Groups,
    result: RowMemory,
    waiting: PieceMemory,
    prefetched: gl.int32,
    GEMM: gl.constexpr,
    LEAST_SAVING: gl.constexpr,
) -> None:
    BOX: gl.constexpr = weight_map.block_shape
    BOXES: gl.constexpr = STAGES * 2 * SIDE // (BOX[0] * BOX[1])
    ring = ring_of(
        gl.allocate_shared_memory(row_map.dtype, (STAGES, SIDE, BOX[2]), row_map.layout),
        gl.allocate_shared_memory(weight_map.dtype, (BOXES, BOX[0], BOX[1], BOX[2]), weight_map.layout),
        new_words(SIDE),
    )
    slots, lanes = slot_range(GEMM, 4), lane_range()
    prefetch_weights(weights, groups, prefetched, slots, lanes, SIDE, 2 * SIDE, BOX[2], LEAST_SAVING, GEMM)
    follow_previous_kernel()
    tiles = schedule_of(groups, GEMM).total
    gl.warp_specialize(
        [
            (_multiply, (ring, weights, groups, result, waiting, tiles, 0, GEMM, LEAST_SAVING)),
            (_multiply, (ring, weights, groups, result, waiting, tiles, 1, GEMM, LEAST_SAVING)),
            (fill, (ring, weight_map, row_map, source, groups, tiles, GEMM, LEAST_SAVING)),
        ],
        [4, 4],
        [232, 40],
    )
