"""What a warpgroup makes of the stages of one piece: its 64 rows by two halves of 128 outputs.

The halves are gate and up of the same channels, or two runs of down's.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper

from ep_kernels.experts.arguments import WeightMemory
from ep_kernels.experts.hopper.ring import HALF_ROWS, SIDE, STAGES, Ring, release, take
from ep_kernels.experts.scheduler import GemmTile, Piece
from ep_kernels.numerics.dequantize import decode_scales
from ep_kernels.runtime.target import pointer

PRODUCTS = gl.constexpr(gl.NVMMADistributedLayout([3, 0], [4, 1], [16, 128, 32]))
_WIDE_PRODUCTS = gl.constexpr(gl.NVMMADistributedLayout([3, 0], [4, 1], [16, 256, 16]))


@gluon.jit
def _pinned(x: gl.tensor) -> gl.tensor:
    """Keeps the compiler from sinking the sum `x` below the next product, which would need more registers."""
    return gl.inline_asm_elementwise("", "=f,0", [x], gl.float32, False, 1)


@gluon.jit
def _start_product(x: gl.shared_memory_descriptor, w: gl.shared_memory_descriptor, room: gl.tensor) -> gl.base_value:
    return hopper.warpgroup_mma(x, w.reshape((SIDE, SIDE)).permute((1, 0)), room, use_acc=False, is_async=True)


@gluon.jit
def _await_operands(ring: Ring, used: gl.tensor, is_wanted: gl.tensor, GEMM: gl.constexpr) -> None:
    take(ring, used, is_wanted)
    if GEMM.role != "down":  # What TMA wrote needs no fence.
        hopper.fence_async_shared()


@gluon.jit
def multiply_blocks(
    ring: Ring,
    weights: WeightMemory,
    tile: GemmTile,
    piece: Piece,
    used: gl.tensor,
    HALF: gl.constexpr,
    GEMM: gl.constexpr,
) -> tuple[gl.tensor, gl.tensor]:
    """Block fp8. Each half has one scale for each turn.

    The other warpgroup's product lasts about as long as this one takes to add its own up. So all else, which is
    releasing the stage before and waiting for the next, happens while its own products run.
    """
    ENCODING: gl.constexpr = GEMM.source.encoding
    TURNS: gl.constexpr = GEMM.weights.inputs // SIDE
    APART: gl.constexpr = 8 if GEMM.weights.gated else SIDE
    first_output = tile.slot * GEMM.weights.outputs + tile.block * (2 * SIDE)
    table = pointer(weights.scales, gl.float32) + (first_output // 8).to(gl.int64) * TURNS
    left_scale, right_scale = gl.load(table + piece.first), gl.load(table + APART // 8 * TURNS + piece.first)
    # The outputs of a block share their multiplier too.
    multipliers = pointer(weights.multipliers, gl.float32) + first_output
    left_unit, right_unit = gl.load(multipliers), gl.load(multipliers + APART)

    left, right = gl.zeros((HALF_ROWS, SIDE), gl.float32, PRODUCTS), gl.zeros((HALF_ROWS, SIDE), gl.float32, PRODUCTS)
    products = gl.zeros((HALF_ROWS, SIDE), gl.float32, PRODUCTS)
    _await_operands(ring, used, True, GEMM)
    for turn in range(piece.first, piece.end):
        count = used + (turn - piece.first)
        stage = count & (STAGES - 1)
        x = ring.rows.index(stage).slice(HALF * HALF_ROWS, HALF_ROWS)
        pending = _start_product(x, ring.weights.index(2 * stage), products)
        release(ring, (count - 1) & (STAGES - 1), turn > piece.first)

        words = ring.scales.index(stage).slice(HALF * HALF_ROWS, HALF_ROWS).load(gl.SliceLayout(1, PRODUCTS))
        if ENCODING.has_exponent_scales:
            decoded = decode_scales(words >> (turn % 4 * 8) & 255, ENCODING)
        else:
            decoded = words.to(gl.float32, bitcast=True)
        left_factors, right_factors = decoded * (left_scale * left_unit), decoded * (right_scale * right_unit)
        # A turn ahead, since a load takes longer than a product.
        ahead = gl.minimum(turn + 1, TURNS - 1)
        left_scale, right_scale = gl.load(table + ahead), gl.load(table + APART // 8 * TURNS + ahead)

        products = hopper.warpgroup_mma_wait(0, (pending,))
        left = _pinned(gl.fma(products, left_factors[:, None], left))
        pending = _start_product(x, ring.weights.index(2 * stage + 1), products)
        _await_operands(ring, count + 1, turn + 1 < piece.end, GEMM)
        products = hopper.warpgroup_mma_wait(0, (pending,))
        right = gl.fma(products, right_factors[:, None], right)
    release(ring, (used + (piece.end - piece.first) - 1) & (STAGES - 1))
    return left, right


@gluon.jit
def multiply_floats(
    ring: Ring, piece: Piece, used: gl.tensor, HALF: gl.constexpr, GEMM: gl.constexpr
) -> tuple[gl.tensor, gl.tensor]:
    """16-bit floats. Each product runs while the stage before it is released."""
    total, end = gl.zeros((HALF_ROWS, 2 * SIDE), gl.float32, _WIDE_PRODUCTS), used + (piece.end - piece.first)
    for count in range(used, end):
        stage = take(ring, count)
        hopper.fence_async_shared()
        w = ring.weights.index(stage).reshape((2 * SIDE, GEMM.weights.chunk)).permute((1, 0))
        x = ring.rows.index(stage).slice(HALF * HALF_ROWS, HALF_ROWS)
        pending = hopper.warpgroup_mma(x, w, total, is_async=True)
        total = hopper.warpgroup_mma_wait(1, (pending,))
        if count > used:
            release(ring, (count - 1) & (STAGES - 1))
    total = hopper.warpgroup_mma_wait(0, (total,))
    release(ring, (end - 1) & (STAGES - 1))

    RUN: gl.constexpr = 8 if GEMM.weights.gated else SIDE
    left, right = gl.split(gl.permute(gl.reshape(total, (HALF_ROWS, SIDE // RUN, 2, RUN)), (0, 1, 3, 2)))
    left = gl.convert_layout(gl.reshape(left, (HALF_ROWS, SIDE)), PRODUCTS, assert_trivial=True)
    return left, gl.convert_layout(gl.reshape(right, (HALF_ROWS, SIDE)), PRODUCTS, assert_trivial=True)
