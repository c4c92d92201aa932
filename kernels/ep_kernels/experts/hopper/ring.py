"""The stages in shared memory, and the warpgroup that fills them.

Weights and the intermediate arrive by TMA. A batch's rows are gathered by `cp.async`, so it is never copied first.
"""

from typing import NamedTuple

from triton import language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import async_copy, mbarrier, tma

from ep_kernels.experts import scheduler
from ep_kernels.experts.arguments import Groups, RowMemory
from ep_kernels.experts.scheduler import GemmTile, Piece
from ep_kernels.experts.sources import scale_pointers, scale_steps
from ep_kernels.runtime.async_loads import gather, load_box
from ep_kernels.runtime.target import pointer, uniform

SIDE = gl.constexpr(128)
"""A tile's rows, half its outputs, and the bytes of a row in one stage: the side of a block of fp8 scales."""
HALF_ROWS = gl.constexpr(64)
STAGES = gl.constexpr(4)


class Ring(NamedTuple):
    """A stage has rows, weights and words of scales, and is `full` or `free` in turns."""

    rows: gl.shared_memory_descriptor
    weights: gl.shared_memory_descriptor
    scales: gl.shared_memory_descriptor
    full: gl.shared_memory_descriptor
    free: gl.shared_memory_descriptor


@gluon.jit
def new_words(COUNT: gl.constexpr) -> gl.shared_memory_descriptor:
    return gl.allocate_shared_memory(gl.int32, (STAGES, COUNT), gl.SwizzledSharedLayout(1, 1, 1, [0]))


@gluon.jit
def ring_of(
    rows: gl.shared_memory_descriptor, weights: gl.shared_memory_descriptor, scales: gl.shared_memory_descriptor
) -> Ring:
    ring = Ring(
        rows,
        weights,
        scales,
        gl.allocate_shared_memory(gl.int64, (STAGES, 1), mbarrier.MBarrierLayout()),
        gl.allocate_shared_memory(gl.int64, (STAGES, 1), mbarrier.MBarrierLayout()),
    )
    for stage in gl.static_range(STAGES):
        # The weights' bytes are announced once, and each loading thread arrives when its part of the rows has.
        mbarrier.init(ring.full.index(stage), count=1 + 128)
        mbarrier.init(ring.free.index(stage), count=2)
    hopper.fence_async_shared()
    return ring


@gluon.jit
def claim(ring: Ring, used: gl.tensor) -> gl.tensor:
    """Wait until the stage that follows `used` others is free, and return it."""
    stage = used & (STAGES - 1)
    mbarrier.wait(ring.free.index(stage), (used & STAGES == 0).to(gl.int32))
    return stage


@gluon.jit
def take(ring: Ring, used: gl.tensor, is_wanted: gl.tensor = True) -> gl.tensor:
    """The same, until it is full."""
    stage = used & (STAGES - 1)
    mbarrier.wait(ring.full.index(stage), (used & STAGES != 0).to(gl.int32), is_wanted)
    return stage


@gluon.jit
def release(ring: Ring, stage: gl.tensor, is_wanted: gl.tensor = True) -> None:
    tl.debug_barrier()  # One thread arrives for all four warps.
    mbarrier.arrive(ring.free.index(stage), pred=is_wanted)


@gluon.jit
def slot_range(GEMM: gl.constexpr, WARPS: gl.constexpr) -> gl.tensor:
    """Whole in every warp. Each then plans for itself, which takes no barrier, and anew, which holds no register."""
    SLOTS: gl.constexpr = GEMM.most_slots
    return gl.arange(0, SLOTS, gl.BlockedLayout([SLOTS // 32], [32], [WARPS], [0]))


@gluon.jit
def lane_range() -> gl.tensor:
    return gl.arange(0, 32 * gl.num_warps(), gl.BlockedLayout([1], [32], [gl.num_warps()], [0]))


@gluon.jit
def schedule_of(groups: Groups, GEMM: gl.constexpr) -> scheduler.Schedule:
    return scheduler.schedule_of(groups, slot_range(GEMM, 4), SIDE, (GEMM.weights.outputs + 2 * SIDE - 1) // (2 * SIDE))


@gluon.jit
def source_rows(groups: Groups, tile: GemmTile, steps: gl.tensor, GEMM: gl.constexpr) -> gl.tensor:
    steps = gl.minimum(steps, tile.left - 1)
    if GEMM.role == "down":
        rows = (tile.first_position + steps).to(gl.int64)
    else:
        rows = scheduler.batch_rows_of(groups, tile, steps, GEMM)
    return rows


@gluon.jit
def _load_weights(
    ring: Ring,
    weight_map: tma.tensor_descriptor,
    stage: gl.tensor,
    stripe: gl.tensor,
    turn: gl.tensor,
    GEMM: gl.constexpr,
) -> None:
    full = ring.full.index(stage)
    if not GEMM.on_fp8_cores:
        load_box(weight_map, [stripe, 16 * turn, 0], full, ring.weights.index(stage))
    else:
        for half in gl.static_range(2):
            if GEMM.weights.gated:
                load_box(weight_map, [stripe, 16 * turn + 8 * half, 0], full, ring.weights.index(2 * stage + half))
            else:
                load_box(weight_map, [stripe + 8 * half, 16 * turn, 0], full, ring.weights.index(2 * stage + half))


@gluon.jit
def row_starts(
    source: RowMemory,
    groups: Groups,
    tile: GemmTile,
    FIRST: gl.constexpr,
    COUNT: gl.constexpr,
    TYPE: gl.constexpr,
    GEMM: gl.constexpr,
) -> gl.tensor:
    """Pointers to `COUNT` of the tile's rows, laid out for loads of 16 bytes."""
    LINES: gl.constexpr = gl.BlockedLayout([1, 128 // TYPE.primitive_bitwidth], [4, 8], [4, 1], [1, 0])
    steps = FIRST + gl.arange(0, COUNT, gl.SliceLayout(1, LINES))
    return pointer(source.elements, TYPE) + source_rows(groups, tile, steps, GEMM) * GEMM.source.width


@gluon.jit
def _first_inputs(
    starts: gl.tensor, tile: GemmTile, FIRST: gl.constexpr, DEPTH: gl.constexpr
) -> tuple[gl.tensor, gl.tensor]:
    """Pointers to the first turn's inputs of the rows from `FIRST` on, and which of those rows are live."""
    steps = FIRST + gl.arange(0, starts.shape[0], starts.type.layout)
    inputs = gl.arange(0, DEPTH, gl.SliceLayout(0, starts.type.layout.parent))
    return starts[:, None] + inputs[None, :], (steps < tile.left)[:, None]


@gluon.jit
def _load_piece(
    ring: Ring,
    weight_map: tma.tensor_descriptor,
    row_map: tma.tensor_descriptor,
    source: RowMemory,
    groups: Groups,
    tile: GemmTile,
    piece: Piece,
    used: gl.tensor,
    IS_FULL: gl.constexpr,
    GEMM: gl.constexpr,
) -> None:
    DEPTH: gl.constexpr = GEMM.weights.chunk
    SOURCE: gl.constexpr = GEMM.source
    MASKED: gl.constexpr = GEMM.role != "down" and GEMM.batch_layout == "masked"
    TMA: gl.constexpr = GEMM.role == "down"
    stripe = tile.slot * (GEMM.weights.outputs // 16) + tile.block * 16
    upper = row_starts(source, groups, tile, 0, SIDE if IS_FULL else HALF_ROWS, row_map.dtype, GEMM)
    upper, upper_live = _first_inputs(upper, tile, 0, DEPTH)
    lower = row_starts(source, groups, tile, HALF_ROWS, HALF_ROWS, row_map.dtype, GEMM)
    lower, lower_live = _first_inputs(lower, tile, HALF_ROWS, DEPTH)
    if GEMM.on_fp8_cores:
        rows = source_rows(groups, tile, lane_range(), GEMM)
        scales = scale_pointers(source, tile.slot, rows, SOURCE, MASKED)
    for turn in range(piece.first, piece.end):
        stage = claim(ring, used)
        full, room = ring.full.index(stage), ring.rows.index(stage)
        mbarrier.expect(full, (3 if TMA else 2) * SIDE * SIDE)
        _load_weights(ring, weight_map, stage, stripe, turn, GEMM)
        if TMA:
            load_box(row_map, [tile.first_position, turn * DEPTH], full, room)
        elif IS_FULL:
            gather(room, upper + turn * DEPTH)
        else:
            gather(room.slice(0, HALF_ROWS), upper + turn * DEPTH, upper_live)
            if tile.left > HALF_ROWS:
                gather(room.slice(HALF_ROWS, HALF_ROWS), lower + turn * DEPTH, lower_live)
        if GEMM.on_fp8_cores:
            words = scales + scale_steps(source, turn & -SOURCE.encoding.scale_layout.group, SOURCE)
            gather(ring.scales.index(stage), words.to(gl.pointer_type(gl.int32)))
        async_copy.mbarrier_arrive(full, increment_count=False)
        used += 1


@gluon.jit
def fill(
    ring: Ring,
    weight_map: tma.tensor_descriptor,
    row_map: tma.tensor_descriptor,
    source: RowMemory,
    groups: Groups,
    tiles: gl.tensor,
    GEMM: gl.constexpr,
    LEAST_SAVING: gl.constexpr,
) -> None:
    TURNS: gl.constexpr = GEMM.weights.inputs // GEMM.weights.chunk
    used = 0
    for item in range(scheduler.most_items(tiles, LEAST_SAVING)):
        piece = scheduler.piece_at(item, tiles, TURNS, LEAST_SAVING)
        if piece.first < piece.end:
            tile = scheduler.tile_at(schedule_of(groups, GEMM), piece.index, SIDE)
            # This warpgroup only just keeps up, so full tiles get a loop without masks.
            if GEMM.role == "down" or uniform(tile.left) >= SIDE:
                _load_piece(ring, weight_map, row_map, source, groups, tile, piece, used, True, GEMM)
            else:
                _load_piece(ring, weight_map, row_map, source, groups, tile, piece, used, False, GEMM)
            used += piece.end - piece.first
