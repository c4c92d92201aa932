"""What a warpgroup makes of its 64 rows of a tile, whose outputs come in two halves."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ep_kernels.experts.activations import activate_gated
from ep_kernels.experts.arguments import Groups, RowMemory
from ep_kernels.experts.epilogues import router_weights_of
from ep_kernels.experts.scheduler import GemmTile, picks_of
from ep_kernels.experts.sources import scale_pointers, scale_steps
from ep_kernels.runtime.target import pointer

SIDE = gl.constexpr(128)
"""A tile's rows, half its outputs, and the inputs of a stage: the side of a block of scales."""
HALF_ROWS = gl.constexpr(64)
PRODUCTS = gl.constexpr(gl.NVMMADistributedLayout([3, 0], [4, 1], [16, 128, 32]))


@gluon.jit
def _steps(HALF: gl.constexpr, LAYOUT: gl.constexpr) -> gl.tensor:
    return HALF * HALF_ROWS + gl.arange(0, HALF_ROWS, gl.SliceLayout(1, LAYOUT))


@gluon.jit
def _picks(groups: Groups, tile: GemmTile, steps: gl.tensor, GEMM: gl.constexpr) -> gl.tensor:
    GROUPING: gl.constexpr = GEMM.grouping
    return picks_of(groups, tile, gl.minimum(steps, tile.left - 1), GROUPING)


@gluon.jit
def _weighted(
    left: gl.tensor, right: gl.tensor, groups: Groups, tile: GemmTile, HALF: gl.constexpr, GEMM: gl.constexpr
) -> tuple[gl.tensor, gl.tensor]:
    if GEMM.applies_router_weights:
        shares = router_weights_of(groups, _picks(groups, tile, _steps(HALF, PRODUCTS), GEMM))[:, None]
        left, right = left * shares, right * shares
    return left, right


@gluon.jit
def _rounded(x: gl.tensor, DTYPE: gl.constexpr) -> gl.tensor:
    if DTYPE == gl.bfloat16:
        # Converting one at a time would take turns with the exponentials, on the slowest unit.
        CODE: gl.constexpr = "{ .reg .b32 p; cvt.rn.bf16x2.f32 p, $3, $2; shl.b32 $0, p, 16; and.b32 $1, p, -65536; }"
        x = gl.inline_asm_elementwise(CODE, "=r,=r,f,f", [x], gl.int32, True, 2).to(gl.float32, bitcast=True)
    else:
        x = x.to(DTYPE).to(gl.float32)
    return x


@gluon.jit
def store_activated(
    gate: gl.tensor,
    up: gl.tensor,
    result: RowMemory,
    groups: Groups,
    tile: GemmTile,
    HALF: gl.constexpr,
    GEMM: gl.constexpr,
    RESULT: gl.constexpr,
) -> None:
    """The tile's channels are one block of `RESULT`, so its scale is known here."""
    ACTIVATION: gl.constexpr = GEMM.activation
    LINES: gl.constexpr = gl.BlockedLayout([1, 16], [4, 8], [4, 1], [1, 0])
    gate, up = _weighted(gate, up, groups, tile, HALF, GEMM)
    # Rounded first like the plain loop's, which passes through memory.
    hidden = _rounded(activate_gated(gate, up, ACTIVATION), GEMM.result_type)
    # Comparing bits keeps a NaN.
    largest = gl.max(hidden.to(gl.int32, bitcast=True) & 0x7FFFFFFF, 1).to(gl.float32, bitcast=True)
    scales = gl.where(largest < RESULT.encoding.amax_floor, RESULT.encoding.amax_floor, largest) * (1 / 448)
    values = gl.convert_layout((hidden * (1 / scales)[:, None]).to(gl.float8e4nv), LINES)

    steps = _steps(HALF, PRODUCTS)
    table = scale_pointers(result, 0, (tile.first_position + steps).to(gl.int64), RESULT, False)
    gl.store(table + scale_steps(result, tile.block, RESULT), scales, steps < tile.left)
    lines = _steps(HALF, LINES)[:, None]
    channels = tile.block * SIDE + gl.arange(0, SIDE, gl.SliceLayout(0, LINES))[None, :]
    starts = pointer(result.elements, gl.float8e4nv) + (tile.first_position + lines).to(gl.int64) * RESULT.width
    gl.store(starts + channels, values, lines < tile.left)


@gluon.jit
def store_down(
    left: gl.tensor,
    right: gl.tensor,
    result: RowMemory,
    groups: Groups,
    tile: GemmTile,
    HALF: gl.constexpr,
    GEMM: gl.constexpr,
) -> None:
    LINES: gl.constexpr = gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0])
    steps = _steps(HALF, LINES)
    picks = _picks(groups, tile, steps, GEMM)
    left, right = _weighted(left, right, groups, tile, HALF, GEMM)
    left, right = left.to(GEMM.result_type), right.to(GEMM.result_type)
    channels = tile.block * (2 * SIDE) + gl.arange(0, SIDE, gl.SliceLayout(0, LINES))[None, :]
    pointers = (pointer(result.elements, GEMM.result_type) + picks.to(gl.int64) * GEMM.result_width)[:, None] + channels
    gl.store(pointers, gl.convert_layout(left, LINES), (steps < tile.left)[:, None])
    gl.store(pointers + SIDE, gl.convert_layout(right, LINES), (steps < tile.left)[:, None])
