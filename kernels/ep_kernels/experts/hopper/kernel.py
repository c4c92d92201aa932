"""A warp-specialized GEMM: one warpgroup loads a ring of stages, and two multiply 64 rows each of a 128 x 256 tile.

The tile's outputs come as two halves of 128, each with one scale for every 128 inputs: gate and up of the same
channels, or two runs of down's. Weights and the intermediate arrive by TMA. A batch's rows are gathered by
`cp.async`, so it is never copied first.
"""

from typing import NamedTuple

from triton import language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import async_copy, mbarrier, tma

from ep_kernels.experts import scheduler
from ep_kernels.experts.arguments import Groups, RowMemory, WeightMemory
from ep_kernels.experts.hopper.epilogues import HALF_ROWS, PRODUCTS, SIDE, store_activated, store_down
from ep_kernels.experts.scheduler import GemmTile
from ep_kernels.experts.sources import scale_pointers, scale_steps
from ep_kernels.numerics.dequantize import decode_scales
from ep_kernels.runtime.async_loads import gather, load_box
from ep_kernels.runtime.target import follow_previous_kernel, pointer

STAGES = gl.constexpr(4)


class Ring(NamedTuple):
    """In shared memory. A stage has two halves of rows and two of weights, and is `full` or `free` in turns."""

    rows: gl.shared_memory_descriptor
    row_scales: gl.shared_memory_descriptor
    weights: gl.shared_memory_descriptor
    full: gl.shared_memory_descriptor
    free: gl.shared_memory_descriptor


@gluon.jit
def _plan(groups: Groups, GEMM: gl.constexpr) -> scheduler.Schedule:
    """Every warp works it out for itself, which takes no barrier, and anew for each tile, which holds no register."""
    SLOTS: gl.constexpr = GEMM.grouping.most_slots
    slots = gl.arange(0, SLOTS, gl.BlockedLayout([SLOTS // 32], [32], [4], [0]))
    return scheduler.plan(groups, slots, SIDE, GEMM.weights.outputs // (2 * SIDE))


@gluon.jit
def _uniform(x: gl.tensor) -> gl.tensor:
    """Shows ptxas that a warp agrees on `x`. Under a branch on it, the products' descriptors then stay cheap."""
    return gl.inline_asm_elementwise("shfl.sync.idx.b32 $0, $1, 0, 31, -1;", "=r,r", [x], gl.int32, False, 1)


@gluon.jit
def _source_rows(groups: Groups, tile: GemmTile, steps: gl.tensor, GEMM: gl.constexpr) -> gl.tensor:
    GROUPING: gl.constexpr = GEMM.grouping
    steps = gl.minimum(steps, tile.left - 1)
    if GEMM.role == "down":
        rows = (tile.first_position + steps).to(gl.int64)
    else:
        rows = scheduler.batch_rows_of(groups, tile, steps, GROUPING)
    return rows


@gluon.jit
def _load(
    ring: Ring,
    weight_map: tma.tensor_descriptor,
    row_map: tma.tensor_descriptor,
    source: RowMemory,
    groups: Groups,
    tiles: gl.tensor,
    GEMM: gl.constexpr,
) -> None:
    LINES: gl.constexpr = gl.BlockedLayout([1, 16], [4, 8], [4, 1], [1, 0])
    SOURCE: gl.constexpr = GEMM.source
    MASKED: gl.constexpr = GEMM.role != "down" and GEMM.grouping.batch_layout == "masked"
    TMA: gl.constexpr = GEMM.role == "down"
    turn = 0
    for index in range(gl.program_id(0), tiles, gl.num_programs(0)):
        tile = scheduler.tile_at(_plan(groups, GEMM), index, SIDE)
        stripe = tile.slot * (GEMM.weights.outputs // 16) + tile.block * 16
        steps, inputs = gl.arange(0, HALF_ROWS, gl.SliceLayout(1, LINES)), gl.arange(0, SIDE, gl.SliceLayout(0, LINES))
        origin = pointer(source.elements, gl.float8e4nv)
        upper = origin + _source_rows(groups, tile, steps, GEMM) * GEMM.source.width
        lower = origin + _source_rows(groups, tile, steps + HALF_ROWS, GEMM) * GEMM.source.width
        upper, lower = upper[:, None] + inputs[None, :], lower[:, None] + inputs[None, :]
        rows = _source_rows(groups, tile, gl.arange(0, SIDE, gl.BlockedLayout([1], [32], [4], [0])), GEMM)
        scales = scale_pointers(source, tile.slot, rows, SOURCE, MASKED)
        for chunk in range(GEMM.weights.inputs // SIDE):
            stage = turn & (STAGES - 1)
            full = ring.full.index(stage)
            mbarrier.wait(ring.free.index(stage), (turn & STAGES == 0).to(gl.int32))
            mbarrier.expect(full, (3 if TMA else 2) * SIDE * SIDE)
            for half in gl.static_range(2):
                target = ring.weights.index(2 * stage + half)
                if GEMM.weights.gated:
                    load_box(weight_map, [stripe, 16 * chunk + 8 * half, 0], full, target)
                else:
                    load_box(weight_map, [stripe + 8 * half, 16 * chunk, 0], full, target)
            if TMA:
                for half in gl.static_range(2):
                    room = ring.rows.index(2 * stage + half)
                    load_box(row_map, [tile.first_position + HALF_ROWS * half, chunk * SIDE], full, room)
            else:
                gather(ring.rows.index(2 * stage), upper + chunk * SIDE, (steps < tile.left)[:, None])
                if tile.left > HALF_ROWS:
                    gather(
                        ring.rows.index(2 * stage + 1), lower + chunk * SIDE, (steps + HALF_ROWS < tile.left)[:, None]
                    )
            words = scales + scale_steps(source, chunk & -SOURCE.encoding.scale_layout.group, SOURCE)
            gather(ring.row_scales.index(stage), words.to(gl.pointer_type(gl.int32)))
            async_copy.mbarrier_arrive(full, increment_count=False)
            turn += 1


@gluon.jit
def _pinned(x: gl.tensor) -> gl.tensor:
    """Keeps the compiler from sinking the sum `x` below the next product, which would need more registers."""
    return gl.inline_asm_elementwise("", "=f,0", [x], gl.float32, False, 1)


@gluon.jit
def _start_product(x: gl.shared_memory_descriptor, w: gl.shared_memory_descriptor, room: gl.tensor) -> gl.base_value:
    return hopper.warpgroup_mma(x, w.reshape((SIDE, SIDE)).permute((1, 0)), room, use_acc=False, is_async=True)


@gluon.jit
def _release(ring: Ring, stage: gl.tensor) -> None:
    tl.debug_barrier()  # One thread arrives for all four warps.
    mbarrier.arrive(ring.free.index(stage))


@gluon.jit
def _main_loop(
    ring: Ring,
    weights: WeightMemory,
    tile: GemmTile,
    first_turn: gl.tensor,
    HALF: gl.constexpr,
    GEMM: gl.constexpr,
) -> tuple[gl.tensor, gl.tensor]:
    ENCODING: gl.constexpr = GEMM.source.encoding
    CHUNKS: gl.constexpr = GEMM.weights.inputs // SIDE
    APART: gl.constexpr = 8 if GEMM.weights.gated else SIDE
    first_output = tile.slot * GEMM.weights.outputs + tile.block * (2 * SIDE)
    table = pointer(weights.scales, gl.float32) + (first_output // 8).to(gl.int64) * CHUNKS
    left_scale, right_scale = gl.load(table), gl.load(table + APART // 8 * CHUNKS)
    # The outputs of a block share their multiplier too.
    multipliers = pointer(weights.multipliers, gl.float32) + first_output
    left_unit, right_unit = gl.load(multipliers), gl.load(multipliers + APART)

    left, right = gl.zeros((HALF_ROWS, SIDE), gl.float32, PRODUCTS), gl.zeros((HALF_ROWS, SIDE), gl.float32, PRODUCTS)
    products = gl.zeros((HALF_ROWS, SIDE), gl.float32, PRODUCTS)
    for chunk in range(CHUNKS):
        turn = first_turn + chunk
        stage = turn & (STAGES - 1)
        mbarrier.wait(ring.full.index(stage), (turn & STAGES != 0).to(gl.int32))
        hopper.fence_async_shared()
        x = ring.rows.index(2 * stage + HALF)
        pending = _start_product(x, ring.weights.index(2 * stage), products)

        words = ring.row_scales.index(stage).slice(HALF * HALF_ROWS, HALF_ROWS).load(gl.SliceLayout(1, PRODUCTS))
        if ENCODING.has_exponent_scales:
            decoded = decode_scales(words >> (chunk % 4 * 8) & 255, ENCODING)
        else:
            decoded = words.to(gl.float32, bitcast=True)
        left_factors, right_factors = decoded * (left_scale * left_unit), decoded * (right_scale * right_unit)
        # A turn ahead, since a load takes longer than a product.
        ahead = gl.minimum(chunk + 1, CHUNKS - 1)
        left_scale, right_scale = gl.load(table + ahead), gl.load(table + APART // 8 * CHUNKS + ahead)

        products = hopper.warpgroup_mma_wait(0, (pending,))
        left = _pinned(gl.fma(products, left_factors[:, None], left))
        products = hopper.warpgroup_mma_wait(0, (_start_product(x, ring.weights.index(2 * stage + 1), products),))
        _release(ring, stage)
        right = gl.fma(products, right_factors[:, None], right)
    return left, right


@gluon.jit
def _multiply(
    ring: Ring,
    weights: WeightMemory,
    groups: Groups,
    result: RowMemory,
    tiles: gl.tensor,
    HALF: gl.constexpr,
    GEMM: gl.constexpr,
    RESULT: gl.constexpr,
) -> None:
    CHUNKS: gl.constexpr = GEMM.weights.inputs // SIDE
    first_turn = 0
    for index in range(gl.program_id(0), _uniform(tiles), gl.num_programs(0)):
        tile = scheduler.tile_at(_plan(groups, GEMM), index, SIDE)
        if _uniform(tile.left) > HALF * HALF_ROWS:
            left, right = _main_loop(ring, weights, tile, first_turn, HALF, GEMM)
            if GEMM.role == "down":
                store_down(left, right, result, groups, tile, HALF, GEMM)
            else:
                store_activated(left, right, result, groups, tile, HALF, GEMM, RESULT)
        else:
            for turn in range(first_turn, first_turn + CHUNKS):
                mbarrier.wait(ring.full.index(turn & (STAGES - 1)), (turn & STAGES != 0).to(gl.int32))
                _release(ring, turn & (STAGES - 1))
        first_turn += CHUNKS


@gluon.jit
def hopper_gemm_kernel(
    weight_map: tma.tensor_descriptor,
    row_map: tma.tensor_descriptor,
    source: RowMemory,
    weights: WeightMemory,
    groups: Groups,
    result: RowMemory,
    GEMM: gl.constexpr,
    RESULT: gl.constexpr,
) -> None:
    """Up writes the intermediate already quantized, as `RESULT` says."""
    BOX: gl.constexpr = weight_map.block_shape
    ring = Ring(
        gl.allocate_shared_memory(gl.float8e4nv, (2 * STAGES, HALF_ROWS, SIDE), gl.NVMMASharedLayout(128, 8, rank=2)),
        gl.allocate_shared_memory(gl.int32, (STAGES, SIDE), gl.SwizzledSharedLayout(1, 1, 1, [0])),
        gl.allocate_shared_memory(gl.float8e4nv, (2 * STAGES, BOX[0], BOX[1], SIDE), weight_map.layout),
        gl.allocate_shared_memory(gl.int64, (STAGES, 1), mbarrier.MBarrierLayout()),
        gl.allocate_shared_memory(gl.int64, (STAGES, 1), mbarrier.MBarrierLayout()),
    )
    for stage in gl.static_range(STAGES):
        # The weights' bytes are announced once, and each loading thread arrives when its part of the rows has.
        mbarrier.init(ring.full.index(stage), count=1 + 128)
        mbarrier.init(ring.free.index(stage), count=2)
    hopper.fence_async_shared()
    follow_previous_kernel()
    tiles = _plan(groups, GEMM).total
    gl.warp_specialize(
        [
            (_multiply, (ring, weights, groups, result, tiles, 0, GEMM, RESULT)),
            (_multiply, (ring, weights, groups, result, tiles, 1, GEMM, RESULT)),
            (_load, (ring, weight_map, row_map, source, groups, tiles, GEMM)),
        ],
        [4, 4],
        [232, 40],
    )
