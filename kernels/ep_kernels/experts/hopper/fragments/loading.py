"""The warpgroup that fills the ring: weights by TMA, and their scales and the rows by `cp.async`."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import async_copy, mbarrier, tma

from ep_kernels.experts import scheduler
from ep_kernels.experts.arguments import Groups, RowMemory, WeightMemory
from ep_kernels.experts.hopper.ring import SIDE, Ring, claim, row_starts, slot_range
from ep_kernels.experts.scheduler import GemmTile, Piece
from ep_kernels.runtime.async_loads import gather, load_box
from ep_kernels.runtime.target import pointer


@gluon.jit
def schedule_of(groups: Groups, GEMM: gl.constexpr, SIZES: gl.constexpr) -> scheduler.Schedule:
    return scheduler.schedule_of(groups, slot_range(GEMM, gl.num_warps()), SIZES.rows, SIZES.blocks)


@gluon.jit
def passes_of(weights: WeightMemory, tile: GemmTile, SIZES: gl.constexpr) -> gl.tensor:
    """Over the tile's weights."""
    passes = 1
    if SIZES.is_folded:
        passes = gl.load(pointer(weights.windows, gl.int32) + tile.slot)
    return passes


@gluon.jit
def _gather_rows(
    rows: gl.shared_memory_descriptor,
    starts: gl.tensor,
    tile: GemmTile,
    turn: gl.tensor,
    FIRST: gl.constexpr,
    GEMM: gl.constexpr,
) -> None:
    INPUTS: gl.constexpr = GEMM.source.width if GEMM.is_folded else GEMM.weights.inputs
    inputs = turn * SIDE + gl.arange(0, SIDE, gl.SliceLayout(0, starts.type.layout.parent))[None, :]
    # Spare rows read the last live one again. Masks would cost registers that this warpgroup doesn't have.
    if FIRST == 0 or tile.left > FIRST:
        gather(rows.slice(FIRST, starts.shape[0]), starts[:, None] + inputs, inputs < INPUTS if INPUTS % SIDE else None)


@gluon.jit
def _load_piece(
    ring: Ring,
    zeros: gl.shared_memory_descriptor,
    weight_map: tma.tensor_descriptor,
    source: RowMemory,
    weights: WeightMemory,
    groups: Groups,
    piece: Piece,
    used: gl.tensor,
    GEMM: gl.constexpr,
    SIZES: gl.constexpr,
) -> gl.tensor:
    STRIPES: gl.constexpr = GEMM.weights.outputs // 16
    WORDS: gl.constexpr = SIZES.scale_words
    STORED: gl.constexpr = GEMM.weights.groups * SIZES.words_per_group
    RUN: gl.constexpr = 64 if SIZES.is_folded else 32
    TYPE: gl.constexpr = ring.rows.dtype
    tile = scheduler.tile_at(schedule_of(groups, GEMM, SIZES), piece.index, SIZES.rows)
    stripe = tile.slot * STRIPES + tile.block * (2 * SIZES.warps)
    top = row_starts(source, groups, tile, 0, RUN, TYPE, GEMM)
    middle = row_starts(source, groups, tile, RUN, RUN, TYPE, GEMM)
    bottom = row_starts(source, groups, tile, 2 * RUN, 64, TYPE, GEMM)
    words = gl.arange(0, 2 * SIZES.warps * WORDS, gl.BlockedLayout([1], [32], [4], [0]))
    # Outputs that overhang, and inputs that do, may have any finite scale.
    starts = gl.minimum(stripe + words // WORDS, (tile.slot + 1) * STRIPES - 1).to(gl.int64) * STORED
    for _pass in range(passes_of(weights, tile, SIZES)):
        for turn in range(piece.first, piece.end):
            stage = claim(ring, used)
            full = ring.full.index(stage)
            mbarrier.expect(full, SIZES.outputs * SIDE // 2)
            load_box(weight_map, [stripe, 8 * turn, 0], full, ring.weights.index(stage))
            _gather_rows(ring.rows.index(stage), top, tile, turn, 0, GEMM)
            _gather_rows(ring.rows.index(stage), middle, tile, turn, RUN, GEMM)
            _gather_rows(ring.rows.index(stage), bottom, tile, turn, 2 * RUN, GEMM)
            columns = gl.minimum(turn * SIDE // GEMM.weights.group * SIZES.words_per_group + words % WORDS, STORED - 1)
            gather(ring.scales.index(stage), pointer(weights.scales, gl.int32) + starts + columns)
            if GEMM.weights.has_zeros:
                gather(zeros.index(stage), pointer(weights.zeros, gl.int32) + starts + columns)
            async_copy.mbarrier_arrive(full, increment_count=False)
            used += 1
    return used


@gluon.jit
def fill(
    ring: Ring,
    zeros: gl.shared_memory_descriptor,
    weight_map: tma.tensor_descriptor,
    source: RowMemory,
    weights: WeightMemory,
    groups: Groups,
    tiles: gl.tensor,
    GEMM: gl.constexpr,
    SIZES: gl.constexpr,
) -> None:
    used = 0
    for item in range(scheduler.most_items(tiles, SIZES.least_saving)):
        piece = scheduler.piece_at(item, tiles, SIZES.turns, SIZES.least_saving)
        if piece.first < piece.end:
            used = _load_piece(ring, zeros, weight_map, source, weights, groups, piece, used, GEMM, SIZES)
