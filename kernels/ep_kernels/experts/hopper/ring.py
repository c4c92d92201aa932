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
from ep_kernels.runtime.target import pointer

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
def take(ring: Ring, used: gl.tensor) -> gl.tensor:
    """The same, until it is full."""
    stage = used & (STAGES - 1)
    mbarrier.wait(ring.full.index(stage), (used & STAGES != 0).to(gl.int32))
    return stage


@gluon.jit
def release(ring: Ring, stage: gl.tensor) -> None:
    tl.debug_barrier()  # One thread arrives for all four warps.
    mbarrier.arrive(ring.free.index(stage))


@gluon.jit
def slot_range(GEMM: gl.constexpr, WARPS: gl.constexpr) -> gl.tensor:
    """Whole in every warp. Each then plans for itself, which takes no barrier, and anew, which holds no register."""
    SLOTS: gl.constexpr = GEMM.grouping.most_slots
    return gl.arange(0, SLOTS, gl.BlockedLayout([SLOTS // 32], [32], [WARPS], [0]))


@gluon.jit
def plan(groups: Groups, GEMM: gl.constexpr) -> scheduler.Schedule:
    return scheduler.plan(groups, slot_range(GEMM, 4), SIDE, (GEMM.weights.outputs + 2 * SIDE - 1) // (2 * SIDE))


@gluon.jit
def source_rows(groups: Groups, tile: GemmTile, steps: gl.tensor, GEMM: gl.constexpr) -> gl.tensor:
    GROUPING: gl.constexpr = GEMM.grouping
    steps = gl.minimum(steps, tile.left - 1)
    if GEMM.role == "down":
        rows = (tile.first_position + steps).to(gl.int64)
    else:
        rows = scheduler.batch_rows_of(groups, tile, steps, GROUPING)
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
def _load_piece(
    ring: Ring,
    weight_map: tma.tensor_descriptor,
    row_map: tma.tensor_descriptor,
    source: RowMemory,
    groups: Groups,
    piece: Piece,
    used: gl.tensor,
    GEMM: gl.constexpr,
) -> gl.tensor:
    DEPTH: gl.constexpr = GEMM.weights.chunk
    LINES: gl.constexpr = gl.BlockedLayout([1, DEPTH // 8], [4, 8], [4, 1], [1, 0])
    SOURCE: gl.constexpr = GEMM.source
    MASKED: gl.constexpr = GEMM.role != "down" and GEMM.grouping.batch_layout == "masked"
    TMA: gl.constexpr = GEMM.role == "down"
    tile = scheduler.tile_at(plan(groups, GEMM), piece.index, SIDE)
    stripe = tile.slot * (GEMM.weights.outputs // 16) + tile.block * 16
    steps, inputs = gl.arange(0, HALF_ROWS, gl.SliceLayout(1, LINES)), gl.arange(0, DEPTH, gl.SliceLayout(0, LINES))
    origin = pointer(source.elements, weight_map.dtype)
    upper = origin + source_rows(groups, tile, steps, GEMM) * GEMM.source.width
    lower = origin + source_rows(groups, tile, steps + HALF_ROWS, GEMM) * GEMM.source.width
    upper, lower = upper[:, None] + inputs[None, :], lower[:, None] + inputs[None, :]
    if GEMM.on_fp8_cores:
        rows = source_rows(groups, tile, gl.arange(0, SIDE, gl.BlockedLayout([1], [32], [4], [0])), GEMM)
        scales = scale_pointers(source, tile.slot, rows, SOURCE, MASKED)
    for turn in range(piece.first, piece.end):
        stage = claim(ring, used)
        full = ring.full.index(stage)
        mbarrier.expect(full, (3 if TMA else 2) * SIDE * SIDE)
        _load_weights(ring, weight_map, stage, stripe, turn, GEMM)
        if TMA:
            for half in gl.static_range(2):
                room = ring.rows.index(2 * stage + half)
                load_box(row_map, [tile.first_position + HALF_ROWS * half, turn * DEPTH], full, room)
        else:
            gather(ring.rows.index(2 * stage), upper + turn * DEPTH, (steps < tile.left)[:, None])
            if tile.left > HALF_ROWS:
                gather(ring.rows.index(2 * stage + 1), lower + turn * DEPTH, (steps + HALF_ROWS < tile.left)[:, None])
        if GEMM.on_fp8_cores:
            words = scales + scale_steps(source, turn & -SOURCE.encoding.scale_layout.group, SOURCE)
            gather(ring.scales.index(stage), words.to(gl.pointer_type(gl.int32)))
        async_copy.mbarrier_arrive(full, increment_count=False)
        used += 1
    return used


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
            used = _load_piece(ring, weight_map, row_map, source, groups, piece, used, GEMM)
