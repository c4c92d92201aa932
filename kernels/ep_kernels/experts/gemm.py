"""The grouped GEMM that both projections of every weight format share.

Programs are persistent: each reads the experts' pick counts and takes every n-th tile, so the time follows the live
picks and the host never learns them. Tiles of one expert's weights are neighbours, so they meet in the L2 cache.
"""

import dataclasses

import triton
import triton.language as tl

from ep_kernels.experts.decoders import decode_rows, load_values, scale_index
from ep_kernels.experts.fragments import decode_fragments
from ep_kernels.numerics import narrow
from ep_kernels.numerics.dequantize import decode_scales
from ep_kernels.numerics.encoding import Encoding
from ep_kernels.numerics.scale_layout import scale_offsets
from ep_kernels.runtime.target import follow_previous_kernel, pointer, sm


@dataclasses.dataclass(frozen=True)
class Source:
    """The rows that a GEMM reads: in the weights' dtype, or e4m3 for fp8 tensor cores."""

    encoding: Encoding
    width: int

    @property
    def is_fp8(self) -> bool:
        return not self.encoding.is_plain

    @property
    def scale_columns(self) -> int:
        return self.encoding.scale_columns(self.width)


@triton.jit
def _dot(x: tl.tensor, w: tl.tensor, total: tl.tensor, SWAP: tl.constexpr) -> tl.tensor:
    """total + x @ w.T, or with `SWAP` its transpose, in which few rows waste little and `w` may stay in registers."""
    if sm() == 0:
        if x.dtype == tl.uint8:
            x, w = narrow.decode_e4m3(x), narrow.decode_e4m3(w)
        else:
            x, w = narrow.widen(x), narrow.widen(w)
    PRECISION: tl.constexpr = "tf32x3" if x.dtype == tl.float32 else None
    if SWAP:
        total = tl.dot(w, tl.trans(x), total, input_precision=PRECISION)
    else:
        total = tl.dot(x, tl.trans(w), total, input_precision=PRECISION)
    return total


@triton.jit
def _finish_products() -> None:
    """Wait for Hopper's asynchronous products, which read decoded weights from registers.

    Triton leaves them running into the next iteration, where ptxas before 13.3 reuses those registers:
    https://github.com/triton-lang/triton/issues/9433
    """
    if sm() == 90:
        tl.inline_asm_elementwise("wgmma.wait_group.sync.aligned 0; // $0", "=r", [], tl.int32, is_pure=False, pack=1)


@triton.jit
def _load_inputs(
    origins: tl.tensor, live: tl.tensor, first: tl.tensor, STEP: tl.constexpr, DEPTH: tl.constexpr, W: tl.constexpr
) -> tl.tensor:
    inputs = tl.arange(0, STEP)[None, :]
    pointers = (origins + first)[:, None] + inputs
    # In a tall tile, masking the spare rows costs more than reading the last live row again.
    if live.shape[0] < 64 and W.inputs % DEPTH != 0:
        x = tl.load(pointers, live[:, None] & (inputs < W.inputs - first), other=0.0)
    elif live.shape[0] < 64:
        x = tl.load(pointers, live[:, None], other=0.0)
    elif W.inputs % DEPTH != 0:
        x = tl.load(pointers, inputs < W.inputs - first, other=0.0)
    else:
        x = tl.load(pointers)
    return x


@triton.jit
def _per_row(values: tl.tensor, SWAP: tl.constexpr) -> tl.tensor:
    return tl.expand_dims(values, 0 if SWAP else 1)


@triton.jit
def _block_factors(
    row_scales: tl.tensor,
    scales: tl.tensor,
    first_output: tl.tensor,
    outputs: tl.tensor,
    first_input: tl.tensor,
    SWAP: tl.constexpr,
    W: tl.constexpr,
) -> tl.tensor:
    """What the products of one step on fp8 tensor cores are multiplied by."""
    factors = _per_row(row_scales, SWAP)
    if W.scale != "none":
        table = pointer(scales, tl.float32)
        # A tile inside one block has one scale, or one each for gate and up, which saves a product per element.
        if outputs.shape[0] > W.block_rows * (2 if W.gated else 1) or W.scale_rows == 1:
            factors = factors * _per_row(tl.load(table + scale_index(outputs, first_input, W)), not SWAP)
        elif W.gated:
            gate = tl.load(table + scale_index(first_output, first_input, W))
            up = tl.load(table + scale_index(first_output + 8, first_input, W))
            is_up = _per_row(tl.arange(0, outputs.shape[0]) & 8, not SWAP) != 0
            factors = tl.where(is_up, factors * up, factors * gate)
        else:
            factors = factors * tl.load(table + scale_index(first_output, first_input, W))
    return factors


@triton.jit
def _sigmoid(x: tl.tensor, FACTOR: tl.constexpr) -> tl.tensor:
    """Of `FACTOR * x`. Triton's own exp and division spend more on subnormals than on the work."""
    power = x * (-1.4426950408889634 * FACTOR)
    if sm() == 0:
        y = 1 / (1 + tl.exp2(power))
    else:
        STEPS: tl.constexpr = "ex2.approx.ftz.f32 $0, $1; add.f32 $0, $0, 1.0; rcp.approx.ftz.f32 $0, $0;"
        y = tl.inline_asm_elementwise(STEPS, "=f,f", [power], tl.float32, is_pure=True, pack=1)
    return y


@triton.jit
def _function(x: tl.tensor, ACTIVATION: tl.constexpr) -> tl.tensor:
    if ACTIVATION.function == "silu":
        y = x * _sigmoid(x, ACTIVATION.alpha)
    elif ACTIVATION.function == "gelu_tanh":
        y = x * _sigmoid(x + 0.044715 * x * x * x, 1.5957691216057308)
    elif ACTIVATION.function == "gelu":
        y = 0.5 * x * (1 + tl.erf(x * 0.7071067811865476))
    else:
        y = tl.where(x < 0, 0.0, x * x)
    return y


@triton.jit
def _activate(total: tl.tensor, ACTIVATION: tl.constexpr, W: tl.constexpr) -> tl.tensor:
    if W.gated:
        ROWS: tl.constexpr = total.shape[0]
        OUTPUTS: tl.constexpr = total.shape[1]
        gate, up = tl.split(tl.permute(tl.reshape(total, (ROWS, OUTPUTS // 16, 2, 8)), (0, 1, 3, 2)))
        if ACTIVATION.limit is not None:
            gate = tl.minimum(gate, ACTIVATION.limit, tl.PropagateNan.ALL)
            up = tl.minimum(up, ACTIVATION.limit, tl.PropagateNan.ALL)
            up = tl.maximum(up, -ACTIVATION.limit, tl.PropagateNan.ALL)
        if ACTIVATION.up_offset != 0:
            up += ACTIVATION.up_offset
        hidden = tl.reshape(_function(gate, ACTIVATION) * up, (ROWS, OUTPUTS // 2))
    else:
        hidden = _function(total, ACTIVATION)
    return hidden


@triton.jit
def _multiply_tile(
    source: tl.tuple,
    weights: tl.tuple,
    finish: tl.tuple,
    place: tl.tuple,
    ROWS: tl.constexpr,
    X: tl.constexpr,
    W: tl.constexpr,
    ACTIVATION: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    x_values, x_scales, global_scale, order, top_k = source
    multipliers, biases, result = finish
    expert, block, first_position, count = place
    SWAP: tl.constexpr = TILE.swap or ROWS < 64
    ENCODING: tl.constexpr = X.encoding
    OUTPUTS: tl.constexpr = TILE.outputs
    DEPTH: tl.constexpr = TILE.depth

    live = tl.arange(0, ROWS) < count
    positions = first_position + tl.minimum(tl.arange(0, ROWS), count - 1)
    if ACTIVATION is not None:
        rows = (tl.load(pointer(order, tl.int32) + positions) // top_k).to(tl.int64)
    else:
        rows = positions.to(tl.int64)
    # A last tile that overhangs reads the last stripe again, and stores nothing from it.
    output_steps, stripe_steps = tl.arange(0, OUTPUTS), tl.arange(0, OUTPUTS // 16)
    if W.outputs % OUTPUTS != 0:
        output_steps = tl.minimum(output_steps, W.outputs - block * OUTPUTS - 1)
        stripe_steps = tl.minimum(stripe_steps, (W.outputs - block * OUTPUTS) // 16 - 1)
    first_stripe = expert.to(tl.int64) * (W.outputs // 16) + block * (OUTPUTS // 16)
    first_output = first_stripe * 16
    outputs = first_output + output_steps

    total = tl.zeros((OUTPUTS if SWAP else ROWS, ROWS if SWAP else OUTPUTS), tl.float32)
    if X.is_fp8:
        FP8: tl.constexpr = tl.uint8 if sm() == 0 else tl.float8e4nv
        # No step spans two scales. Nor is it longer than 128, since fp8 tensor cores add with few bits.
        LONGEST: tl.constexpr = W.group if W.group < 128 else 128
        STEP: tl.constexpr = DEPTH if DEPTH < LONGEST else LONGEST
        OVERHANGS: tl.constexpr = W.padded_inputs % DEPTH != 0
        origins = pointer(x_values, FP8) + rows * X.width
        row_scale_pointers = pointer(x_scales, tl.float32) + scale_offsets(rows, 0, X.scale_columns, ENCODING)
        for tile in tl.range(0, (W.inputs + DEPTH - 1) // DEPTH, num_stages=TILE.stages):
            for step in tl.static_range(DEPTH // STEP):
                first = tile * DEPTH + step * STEP
                if ENCODING.block > 0:
                    column = tl.minimum(first, W.inputs - 1) // ENCODING.block
                    row_scales = decode_scales(tl.load(row_scale_pointers + column), ENCODING)
                else:
                    row_scales = tl.full((ROWS,), 1.0, tl.float32)
                factors = _block_factors(row_scales, weights[1], first_output, outputs, first, SWAP, W)
                x = _load_inputs(origins, live, first, STEP, DEPTH, W)
                w = load_values(weights[0], (first_output, output_steps), first, STEP, OVERHANGS, FP8, W)
                products = _dot(x, w, tl.zeros(total.shape, tl.float32), SWAP)
                total = tl.fma(products, tl.broadcast_to(factors, total.shape), total)
        if ENCODING.block < 0:
            total *= _per_row(decode_scales(tl.load(row_scale_pointers), ENCODING), SWAP)
        if ENCODING.has_global_scale:
            total *= 1 / tl.load(global_scale.to(tl.pointer_type(tl.float32)))
    else:
        origins = pointer(x_values, W.float_type) + rows * X.width
        for tile in tl.range(0, (W.inputs + DEPTH - 1) // DEPTH, num_stages=TILE.stages):
            x = _load_inputs(origins, live, tile * DEPTH, DEPTH, DEPTH, W)
            if W.fragments:
                w = decode_fragments(weights, (first_stripe, stripe_steps), tile * DEPTH, DEPTH, W)
            else:
                w = decode_rows(weights, (first_output, output_steps), tile * DEPTH, DEPTH, W)
            total = _dot(x, w, total, SWAP)
            if not W.is_plain:
                _finish_products()

    if W.has_multiplier:
        total *= _per_row(tl.load(pointer(multipliers, tl.float32) + outputs), not SWAP)
    if W.has_bias:
        total += _per_row(tl.load(pointer(biases, tl.float32) + outputs), not SWAP)
    if SWAP:
        total = tl.trans(total)
    if ACTIVATION is not None:
        total, targets = _activate(total, ACTIVATION, W), positions
    else:
        targets = tl.load(pointer(order, tl.int32) + positions)
    channels = block * total.shape[1] + tl.arange(0, total.shape[1])[None, :]
    pointers = pointer(result, W.float_type) + targets.to(tl.int64)[:, None] * W.channels + channels
    tl.store(pointers, narrow.round_to(total, W.float_type), live[:, None] & (channels < W.channels))


@triton.jit
def _select_two(chosen: tl.tensor, first: tl.tensor, second: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The one chosen element of each, which isn't negative, for the barriers of a single reduction."""
    both = tl.sum(tl.where(chosen, first.to(tl.int64) << 32 | second.to(tl.int64), 0), 0)
    return (both >> 32).to(tl.int32), both.to(tl.int32)


@triton.jit
def gemm_kernel(
    x_values: tl.int64,
    x_scales: tl.int64,
    global_scale: tl.int64,
    order: tl.int64,
    counts: tl.int64,
    result: tl.int64,
    values: tl.int64,
    scales: tl.int64,
    zeros: tl.int64,
    group_index: tl.int64,
    multipliers: tl.int64,
    biases: tl.int64,
    experts: tl.int32,
    top_k: tl.int32,
    SLOTS: tl.constexpr,
    X: tl.constexpr,
    W: tl.constexpr,
    ACTIVATION: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """With `ACTIVATION`, from the batch's rows to one row per position in `order`. Without, from those to each pick."""
    follow_previous_kernel()
    BLOCKS: tl.constexpr = (W.outputs + TILE.outputs - 1) // TILE.outputs
    slots = tl.arange(0, SLOTS)
    picks = tl.load(counts.to(tl.pointer_type(tl.int32)) + slots, slots < experts, other=0)
    tiles = (picks + (TILE.rows - 1)) // TILE.rows * BLOCKS
    first_tiles, first_positions = tl.cumsum(tiles, 0) - tiles, tl.cumsum(picks, 0) - picks
    tile_count = tl.sum(tiles, 0)
    source, finish = (x_values, x_scales, global_scale, order, top_k), (multipliers, biases, result)
    weights = (values, scales, zeros, group_index)

    tile = tl.program_id(0)
    while tile < tile_count:
        owner = (first_tiles <= tile) & (tile < first_tiles + tiles)
        expert, own_tile = _select_two(owner, slots, tile - first_tiles)
        first_position, own_picks = _select_two(owner, first_positions, picks)
        row_tiles = (own_picks + (TILE.rows - 1)) // TILE.rows
        skipped = own_tile % row_tiles * TILE.rows
        count = own_picks - skipped
        place = (expert, own_tile // row_tiles, first_position + skipped, count)
        if TILE.few_rows == 0:
            _multiply_tile(source, weights, finish, place, TILE.rows, X, W, ACTIVATION, TILE)
        elif count > TILE.few_rows:
            _multiply_tile(source, weights, finish, place, TILE.rows, X, W, ACTIVATION, TILE)
        else:
            _multiply_tile(source, weights, finish, place, TILE.few_rows, X, W, ACTIVATION, TILE)
        tile += tl.num_programs(0)
