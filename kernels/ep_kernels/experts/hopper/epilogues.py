"""What a warpgroup makes of its 64 rows of a tile, whose outputs come in two halves."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ep_kernels.experts.activations import activate_gated
from ep_kernels.experts.arguments import Groups, RowMemory, WeightMemory
from ep_kernels.experts.epilogues import router_weights_of
from ep_kernels.experts.hopper.main_loops import PRODUCTS
from ep_kernels.experts.hopper.ring import HALF_ROWS, SIDE
from ep_kernels.experts.scheduler import GemmTile, picks_of
from ep_kernels.experts.sources import scale_pointers, scale_steps
from ep_kernels.runtime.target import pointer

_LINES = gl.constexpr(gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0]))


@gluon.jit
def _steps(HALF: gl.constexpr, LAYOUT: gl.constexpr) -> gl.tensor:
    return HALF * HALF_ROWS + gl.arange(0, HALF_ROWS, gl.SliceLayout(1, LAYOUT))


@gluon.jit
def _picks(groups: Groups, tile: GemmTile, steps: gl.tensor, GEMM: gl.constexpr) -> gl.tensor:
    return picks_of(groups, tile, gl.minimum(steps, tile.left - 1), GEMM)


@gluon.jit
def _weighted(
    left: gl.tensor, right: gl.tensor, groups: Groups, tile: GemmTile, HALF: gl.constexpr, GEMM: gl.constexpr
) -> tuple[gl.tensor, gl.tensor]:
    if GEMM.applies_router_weights:
        shares = router_weights_of(groups, _picks(groups, tile, _steps(HALF, PRODUCTS), GEMM))[:, None]
        left, right = left * shares, right * shares
    return left, right


@gluon.jit
def _biased(
    left: gl.tensor, right: gl.tensor, weights: WeightMemory, tile: GemmTile, GEMM: gl.constexpr
) -> tuple[gl.tensor, gl.tensor]:
    if GEMM.weights.has_bias:
        RUN: gl.constexpr = 8 if GEMM.weights.gated else SIDE
        steps = gl.arange(0, SIDE, gl.SliceLayout(0, PRODUCTS))
        outputs = tile.block * (2 * SIDE) + steps // RUN * (2 * RUN) + steps % RUN
        biases = pointer(weights.biases, gl.float32) + tile.slot * GEMM.weights.outputs + outputs
        left += gl.load(biases, outputs < GEMM.weights.outputs, other=0.0)[None, :]
        right += gl.load(biases + RUN, outputs + RUN < GEMM.weights.outputs, other=0.0)[None, :]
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
def _store_requantized(
    hidden: gl.tensor, result: RowMemory, tile: GemmTile, HALF: gl.constexpr, GEMM: gl.constexpr
) -> None:
    """The tile's channels are one block of scales."""
    RESULT: gl.constexpr = GEMM.requantized
    LINES: gl.constexpr = gl.BlockedLayout([1, 16], [4, 8], [4, 1], [1, 0])
    # Rounded first like the plain loop's, which may pass through memory.
    hidden = _rounded(hidden, GEMM.result_type)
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
def _store(
    x: gl.tensor, result: RowMemory, rows: gl.tensor, live: gl.tensor, first: gl.tensor, GEMM: gl.constexpr
) -> None:
    channels = first + gl.arange(0, SIDE, gl.SliceLayout(0, _LINES))[None, :]
    pointers = (pointer(result.elements, GEMM.result_type) + rows.to(gl.int64) * GEMM.result_width)[:, None] + channels
    mask = live[:, None]
    if GEMM.stored_channels % (2 * SIDE) != 0:
        mask = mask & (channels < GEMM.stored_channels)
    gl.store(pointers, gl.convert_layout(x, _LINES), mask)


@gluon.jit
def finish(
    left: gl.tensor,
    right: gl.tensor,
    result: RowMemory,
    weights: WeightMemory,
    groups: Groups,
    tile: GemmTile,
    HALF: gl.constexpr,
    GEMM: gl.constexpr,
) -> None:
    ACTIVATION: gl.constexpr = GEMM.activation
    steps = _steps(HALF, _LINES)
    if GEMM.role == "down":
        picks = _picks(groups, tile, steps, GEMM)
        left, right = _biased(left, right, weights, tile, GEMM)
        left, right = _weighted(left, right, groups, tile, HALF, GEMM)
        left, right = left.to(GEMM.result_type), right.to(GEMM.result_type)
        _store(left, result, picks, steps < tile.left, tile.block * (2 * SIDE), GEMM)
        _store(right, result, picks, steps < tile.left, tile.block * (2 * SIDE) + SIDE, GEMM)
    else:
        gate, up = _weighted(left, right, groups, tile, HALF, GEMM)
        gate, up = _biased(gate, up, weights, tile, GEMM)
        hidden = activate_gated(gate, up, ACTIVATION)
        if GEMM.on_fp8_cores:
            _store_requantized(hidden, result, tile, HALF, GEMM)
        else:
            positions = tile.first_position + steps
            _store(hidden.to(GEMM.result_type), result, positions, steps < tile.left, tile.block * SIDE, GEMM)
