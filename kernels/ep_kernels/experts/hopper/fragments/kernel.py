"""The kernel, and what becomes of a group's sums."""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import tma

from ep_kernels.experts import scheduler
from ep_kernels.experts.activations import activate_gated
from ep_kernels.experts.arguments import Groups, PieceMemory, RowMemory, WeightMemory
from ep_kernels.experts.epilogues import router_weights_of
from ep_kernels.experts.hopper.fragments.loading import fill, passes_of, schedule_of
from ep_kernels.experts.hopper.fragments.main_loops import multiply_decoded, multiply_folded
from ep_kernels.experts.hopper.pieces import add_pieces, is_last_piece, store_piece
from ep_kernels.experts.hopper.ring import SIDE, STAGES, Ring, lane_range, new_words, ring_of, slot_range, source_rows
from ep_kernels.experts.prefetching import prefetch_weights
from ep_kernels.experts.scheduler import GemmTile, Piece, picks_of
from ep_kernels.runtime.target import follow_previous_kernel, pointer, uniform


class Memory(NamedTuple):
    source: RowMemory
    weights: WeightMemory
    groups: Groups
    result: RowMemory
    waiting: PieceMemory


@gluon.jit
def _row_factors(memory: Memory, tile: GemmTile, sums: gl.tensor, FIRST: gl.constexpr, GEMM: gl.constexpr) -> gl.tensor:
    """Each thread looks one row up, since a thread's sums belong to many."""
    steps = gl.minimum(
        FIRST + gl.arange(0, sums.shape[1], gl.BlockedLayout([1], [32], [gl.num_warps()], [0])), tile.left - 1
    )
    factors = (steps * 0 + 1).to(gl.float32)
    if GEMM.is_folded:
        factors = gl.load(pointer(memory.source.scales, gl.float32) + source_rows(memory.groups, tile, steps, GEMM))
    if GEMM.applies_router_weights:
        factors *= router_weights_of(memory.groups, picks_of(memory.groups, tile, steps, GEMM))
    return gl.convert_layout(factors, gl.SliceLayout(0, sums.type.layout))[None, :]


@gluon.jit
def _finish(
    sums: gl.tensor, memory: Memory, tile: GemmTile, FIRST: gl.constexpr, HALF: gl.constexpr, GEMM: gl.constexpr
) -> None:
    """`sums` are those of the tile's rows from `FIRST` on."""
    ACTIVATION: gl.constexpr = GEMM.activation
    OUTPUTS: gl.constexpr = sums.shape[0]
    HEIGHT: gl.constexpr = sums.shape[1]
    CHANNELS: gl.constexpr = OUTPUTS // 2 if GEMM.weights.gated else OUTPUTS
    LINES: gl.constexpr = gl.BlockedLayout([1, 8], [256 // CHANNELS, CHANNELS // 8], [gl.num_warps(), 1], [1, 0])
    steps = FIRST + gl.arange(0, HEIGHT, gl.SliceLayout(1, LINES))
    if GEMM.role == "down":
        rows = picks_of(memory.groups, tile, gl.minimum(steps, tile.left - 1), GEMM)
    else:
        rows = tile.first_position + steps

    outputs = (2 * tile.block + HALF) * OUTPUTS + gl.arange(0, OUTPUTS, gl.SliceLayout(1, sums.type.layout))
    outputs = tile.slot * GEMM.weights.outputs + gl.minimum(outputs, GEMM.weights.outputs - 1)
    sums *= gl.load(pointer(memory.weights.multipliers, gl.float32) + outputs)[:, None]
    if GEMM.role != "down" and (GEMM.is_folded or GEMM.applies_router_weights):
        sums *= _row_factors(memory, tile, sums, FIRST, GEMM)
    if GEMM.weights.has_bias:
        sums += gl.load(pointer(memory.weights.biases, gl.float32) + outputs)[:, None]
    if GEMM.role == "down":
        if GEMM.applies_router_weights:
            sums *= _row_factors(memory, tile, sums, FIRST, GEMM)
        x = gl.permute(sums, (1, 0))
    else:
        gate, up = gl.split(gl.permute(gl.reshape(sums, (OUTPUTS // 16, 2, 8, HEIGHT)), (3, 0, 2, 1)))
        x = gl.reshape(activate_gated(gate, up, ACTIVATION), (HEIGHT, CHANNELS))

    channels = (2 * tile.block + HALF) * CHANNELS + gl.arange(0, CHANNELS, gl.SliceLayout(0, LINES))[None, :]
    starts = pointer(memory.result.elements, GEMM.result_type) + rows.to(gl.int64) * GEMM.result_width
    mask = (steps < tile.left)[:, None] & (channels < GEMM.stored_channels)
    gl.store(starts[:, None] + channels, gl.convert_layout(x.to(GEMM.result_type), LINES), mask)


@gluon.jit
def _decoded_piece(
    ring: Ring,
    zeros: gl.shared_memory_descriptor,
    memory: Memory,
    tile: GemmTile,
    piece: Piece,
    used: gl.tensor,
    HEIGHT: gl.constexpr,
    HALF: gl.constexpr,
    GEMM: gl.constexpr,
    SIZES: gl.constexpr,
) -> None:
    TURNS: gl.constexpr = SIZES.turns
    sums, is_complete = multiply_decoded(ring, zeros, piece, used, HEIGHT, HALF, SIZES), True
    if SIZES.least_saving > 0 and piece.end - piece.first < TURNS:
        store_piece(sums, memory.waiting, piece, 2 * HALF, TURNS)
        is_complete = is_last_piece(memory.waiting, piece, HALF, TURNS)
        if is_complete:
            sums = add_pieces(sums, memory.waiting, piece, 2 * HALF, TURNS)
    if is_complete:
        _finish(sums, memory, tile, 0, HALF, GEMM)


@gluon.jit
def _multiply(
    ring: Ring,
    zeros: gl.shared_memory_descriptor,
    memory: Memory,
    tiles: gl.tensor,
    HALF: gl.constexpr,
    GEMM: gl.constexpr,
    SIZES: gl.constexpr,
) -> None:
    used, tiles = 0, uniform(tiles)
    for item in range(scheduler.most_items(tiles, SIZES.least_saving)):
        piece = scheduler.piece_at(item, tiles, SIZES.turns, SIZES.least_saving)
        if piece.first < piece.end:
            tile = scheduler.tile_at(schedule_of(memory.groups, GEMM, SIZES), piece.index, SIZES.rows)
            left = uniform(tile.left)
            if SIZES.is_folded:
                windows = uniform(passes_of(memory.weights, tile, SIZES))
                if left > 128:
                    near, far = multiply_folded(ring, windows, used, True, HALF, SIZES)
                    _finish(far, memory, tile, 128, HALF, GEMM)
                else:
                    near, _ = multiply_folded(ring, windows, used, False, HALF, SIZES)
                _finish(near, memory, tile, 0, HALF, GEMM)
                used += windows * SIZES.turns
            else:
                if left > 64:
                    _decoded_piece(ring, zeros, memory, tile, piece, used, 128, HALF, GEMM, SIZES)
                elif left > 32:
                    _decoded_piece(ring, zeros, memory, tile, piece, used, 64, HALF, GEMM, SIZES)
                elif left > 16:
                    _decoded_piece(ring, zeros, memory, tile, piece, used, 32, HALF, GEMM, SIZES)
                else:
                    _decoded_piece(ring, zeros, memory, tile, piece, used, 16, HALF, GEMM, SIZES)
                used += piece.end - piece.first


@gluon.jit
def fragments_gemm_kernel(
    weight_map: tma.tensor_descriptor,
    source: RowMemory,
    weights: WeightMemory,
    groups: Groups,
    result: RowMemory,
    waiting: PieceMemory,
    prefetched: gl.int32,
    GEMM: gl.constexpr,
    SIZES: gl.constexpr,
) -> None:
    WARPS: gl.constexpr = SIZES.warps
    SCALES: gl.constexpr = 2 * WARPS * SIZES.scale_words
    TYPE: gl.constexpr = gl.float8e4nv if SIZES.is_folded else GEMM.weights.float_type
    ROWS: gl.constexpr = 256 if SIZES.is_folded else 128
    ring = ring_of(
        gl.allocate_shared_memory(
            TYPE, (STAGES, ROWS, SIDE), gl.NVMMASharedLayout(128, TYPE.primitive_bitwidth, rank=2)
        ),
        gl.allocate_shared_memory(gl.int32, (STAGES, 2 * WARPS, 8, 32), weight_map.layout),
        new_words(SCALES),
    )
    zeros = new_words(SCALES) if GEMM.weights.has_zeros else ring.scales
    memory = Memory(source, weights, groups, result, waiting)
    slots, lanes = slot_range(GEMM, WARPS), lane_range()
    prefetch_weights(
        weights, groups, prefetched, slots, lanes, SIZES.rows, SIZES.outputs, SIDE, SIZES.least_saving, GEMM
    )
    follow_previous_kernel()
    tiles = schedule_of(groups, GEMM, SIZES).total
    REGISTERS: gl.constexpr = 232 if SIZES.is_folded else 112
    LOADING_REGISTERS: gl.constexpr = 40 if SIZES.is_folded else 32
    gl.warp_specialize(
        [
            (_multiply, (ring, zeros, memory, tiles, 0, GEMM, SIZES)),
            (_multiply, (ring, zeros, memory, tiles, 1, GEMM, SIZES)),
            (fill, (ring, zeros, weight_map, source, weights, groups, tiles, GEMM, SIZES)),
        ],
        [WARPS, 4],
        [REGISTERS, LOADING_REGISTERS],
    )
