"""One tile's products, summed over a run of turns in fp32: a loop for each kind of operand.

`rows` are the source's, and `live` says which of them aren't spare. With `SWAP` the result is [outputs, rows], in
which few rows waste little and decoded weights may stay in registers.
"""

import triton
import triton.language as tl

from ep_kernels.experts.arguments import RowMemory, WeightMemory
from ep_kernels.experts.decoders import decode_rows, load_values, scale_index
from ep_kernels.experts.folding import WINDOW, WINDOW_UNIT, fold_fragments
from ep_kernels.experts.fragments import decode_fragments
from ep_kernels.experts.scheduler import GemmTile, Span
from ep_kernels.experts.sources import inverse_global_scale, scale_pointers, scale_steps
from ep_kernels.numerics import narrow
from ep_kernels.numerics.dequantize import decode_scales
from ep_kernels.runtime.target import pointer, sm


@triton.jit
def per_row(values: tl.tensor, SWAP: tl.constexpr) -> tl.tensor:
    return tl.expand_dims(values, 0 if SWAP else 1)


@triton.jit
def per_output(values: tl.tensor, SWAP: tl.constexpr) -> tl.tensor:
    return tl.expand_dims(values, 1 if SWAP else 0)


@triton.jit
def weight_span(tile: GemmTile, UNIT: tl.constexpr, WEIGHTS: tl.constexpr, TILING: tl.constexpr) -> Span:
    """The tile's outputs among those of all slots, in runs of `UNIT`. Any that overhang repeat the last one."""
    steps = tl.arange(0, TILING.outputs // UNIT)
    if WEIGHTS.outputs % TILING.outputs != 0:
        steps = tl.minimum(steps, (WEIGHTS.outputs - tile.block * TILING.outputs) // UNIT - 1)
    first_stripe = tile.slot.to(tl.int64) * (WEIGHTS.outputs // 16) + tile.block * (TILING.outputs // 16)
    return Span(first_stripe * (16 // UNIT), steps)


@triton.jit
def _zeros(ROWS: tl.constexpr, OUTPUTS: tl.constexpr, SWAP: tl.constexpr) -> tl.tensor:
    return tl.zeros((OUTPUTS if SWAP else ROWS, ROWS if SWAP else OUTPUTS), tl.float32)


@triton.jit
def _dot(x: tl.tensor, w: tl.tensor, total: tl.tensor, SWAP: tl.constexpr) -> tl.tensor:
    """total + x @ w.T, or with `SWAP` its transpose."""
    if sm() == 0:
        if x.dtype == tl.uint8:
            x, w = narrow.decode_e4m3(x), narrow.decode_e4m3(w)
        else:
            x, w = narrow.widen(x), narrow.widen(w)
        # In fp32, the CPU's BLAS would round a row's sums by its place in the tile.
        x, w, total = x.to(tl.float64), w.to(tl.float64), total.to(tl.float64)
    elif x.dtype == tl.float32:
        # The largest floats would round to infinity on their way to tf32.
        bits = x.to(tl.int32, bitcast=True)
        x = tl.where((bits & 0x7FFFF000) == 0x7F7FF000, bits ^ 0x1000, bits).to(tl.float32, bitcast=True)
    PRECISION: tl.constexpr = "tf32x3" if x.dtype == tl.float32 else None
    if SWAP:
        total = tl.dot(w, tl.trans(x), total, input_precision=PRECISION, out_dtype=total.dtype)
    else:
        total = tl.dot(x, tl.trans(w), total, input_precision=PRECISION, out_dtype=total.dtype)
    return total.to(tl.float32)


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
    origins: tl.tensor,
    live: tl.tensor,
    first: tl.tensor,
    COUNT: tl.constexpr,
    INPUTS: tl.constexpr,
    OVERHANGS: tl.constexpr,
) -> tl.tensor:
    inputs = tl.arange(0, COUNT)[None, :]
    pointers = (origins + first)[:, None] + inputs
    # In a tall tile, masking the spare rows costs more than reading the last live row again.
    if live.shape[0] < 64 and OVERHANGS:
        x = tl.load(pointers, live[:, None] & (inputs < INPUTS - first), other=0.0)
    elif live.shape[0] < 64:
        x = tl.load(pointers, live[:, None], other=0.0)
    elif OVERHANGS:
        x = tl.load(pointers, inputs < INPUTS - first, other=0.0)
    else:
        x = tl.load(pointers)
    return x


@triton.jit
def multiply_floats(
    source: RowMemory,
    weights: WeightMemory,
    tile: GemmTile,
    rows: tl.tensor,
    live: tl.tensor,
    first_turn: tl.tensor,
    turns: tl.tensor,
    SWAP: tl.constexpr,
    GEMM: tl.constexpr,
    TILING: tl.constexpr,
) -> tl.tensor:
    """Rows of floats by weights that are, or are decoded to, the same floats."""
    WEIGHTS: tl.constexpr = GEMM.weights
    DEPTH: tl.constexpr = TILING.depth
    span = weight_span(tile, 16 if WEIGHTS.fragments else 1, WEIGHTS, TILING)
    total = _zeros(rows.shape[0], TILING.outputs, SWAP)
    origins = pointer(source.elements, WEIGHTS.float_type) + rows * GEMM.source.width
    for taken in tl.range(0, turns, num_stages=TILING.stages):
        turn = first_turn + taken
        first = turn * DEPTH
        x = _load_inputs(origins, live, first, DEPTH, WEIGHTS.inputs, WEIGHTS.inputs % DEPTH != 0)
        factors = 1.0
        if WEIGHTS.has_input_multiplier:
            inputs = first + tl.arange(0, DEPTH)[None, :]
            table = pointer(weights.input_multipliers, tl.float32) + tile.slot * WEIGHTS.inputs
            factors = tl.load(table + inputs, inputs < WEIGHTS.inputs, other=0.0)
        if WEIGHTS.fragments:
            if WEIGHTS.has_input_multiplier:
                x = narrow.round_to(narrow.widen(x) * factors, WEIGHTS.float_type)
            w = decode_fragments(weights, span, first, DEPTH, WEIGHTS)
        else:
            w = decode_rows(weights, span, first, factors, DEPTH, WEIGHTS)
        total = _dot(x, w, total, SWAP)
        if not WEIGHTS.is_plain:
            _finish_products()
    return total


@triton.jit
def _block_factors(
    row_scales: tl.tensor,
    weights: WeightMemory,
    outputs: Span,
    first_input: tl.tensor,
    SWAP: tl.constexpr,
    WEIGHTS: tl.constexpr,
) -> tl.tensor:
    """What the products of one run of inputs are multiplied by."""
    OUTPUTS: tl.constexpr = outputs.steps.shape[0]
    factors = per_row(row_scales, SWAP)
    if WEIGHTS.scale != "none":
        table = pointer(weights.scales, tl.float32)
        # A tile inside one block has one scale, or one each for gate and up, which saves a product per element.
        if OUTPUTS > WEIGHTS.block_rows * (2 if WEIGHTS.gated else 1) or WEIGHTS.scale_rows == 1:
            index = scale_index(outputs.first + outputs.steps, first_input, WEIGHTS)
            factors = factors * per_output(tl.load(table + index), SWAP)
        elif WEIGHTS.gated:
            gate = tl.load(table + scale_index(outputs.first, first_input, WEIGHTS))
            up = tl.load(table + scale_index(outputs.first + 8, first_input, WEIGHTS))
            is_up = per_output(tl.arange(0, OUTPUTS) & 8, SWAP) != 0
            factors = tl.where(is_up, factors * up, factors * gate)
        else:
            factors = factors * tl.load(table + scale_index(outputs.first, first_input, WEIGHTS))
    return factors


@triton.jit
def multiply_fp8(
    source: RowMemory,
    weights: WeightMemory,
    tile: GemmTile,
    rows: tl.tensor,
    live: tl.tensor,
    first_turn: tl.tensor,
    turns: tl.tensor,
    SWAP: tl.constexpr,
    GEMM: tl.constexpr,
    TILING: tl.constexpr,
) -> tl.tensor:
    """e4m3 by e4m3, with the scales of both applied to the products."""
    WEIGHTS: tl.constexpr = GEMM.weights
    SOURCE: tl.constexpr = GEMM.source
    ENCODING: tl.constexpr = SOURCE.encoding
    DEPTH: tl.constexpr = TILING.depth
    FP8: tl.constexpr = tl.uint8 if sm() == 0 else tl.float8e4nv
    # No run spans two scales. Nor is it longer than 128, since fp8 tensor cores add with few bits.
    LONGEST: tl.constexpr = WEIGHTS.group if WEIGHTS.group < 128 else 128
    RUN: tl.constexpr = DEPTH if DEPTH < LONGEST else LONGEST
    MASKED: tl.constexpr = GEMM.role != "down" and GEMM.batch_layout == "masked"
    outputs = weight_span(tile, 1, WEIGHTS, TILING)
    total = _zeros(rows.shape[0], TILING.outputs, SWAP)
    origins = pointer(source.elements, FP8) + rows * SOURCE.width
    first_scales = scale_pointers(source, tile.slot, rows, SOURCE, MASKED)
    for taken in tl.range(0, turns, num_stages=TILING.stages):
        turn = first_turn + taken
        for run in tl.static_range(DEPTH // RUN):
            first = turn * DEPTH + run * RUN
            if ENCODING.block > 0:
                steps = scale_steps(source, tl.minimum(first, WEIGHTS.inputs - 1) // ENCODING.block, SOURCE)
                row_scales = decode_scales(tl.load(first_scales + steps), ENCODING)
            else:
                row_scales = tl.full(rows.shape, 1.0, tl.float32)
            factors = _block_factors(row_scales, weights, outputs, first, SWAP, WEIGHTS)
            x = _load_inputs(origins, live, first, RUN, WEIGHTS.inputs, WEIGHTS.inputs % DEPTH != 0)
            w = load_values(weights.elements, outputs, first, RUN, WEIGHTS.padded_inputs % DEPTH != 0, FP8, WEIGHTS)
            products = _dot(x, w, tl.zeros(total.shape, tl.float32), SWAP)
            total = tl.fma(products, tl.broadcast_to(factors, total.shape), total)
    if ENCODING.block < 0:
        total *= per_row(decode_scales(tl.load(first_scales), ENCODING), SWAP)
    if ENCODING.has_global_scale:
        total *= inverse_global_scale(source)
    return total


@triton.jit
def multiply_folded(
    source: RowMemory,
    weights: WeightMemory,
    tile: GemmTile,
    rows: tl.tensor,
    live: tl.tensor,
    first_turn: tl.tensor,
    turns: tl.tensor,
    SWAP: tl.constexpr,
    GEMM: tl.constexpr,
    TILING: tl.constexpr,
) -> tl.tensor:
    """e4m3 with one scale a row, by MXFP4 whose scales are folded into e4m3 values: one window of them at a time."""
    WEIGHTS: tl.constexpr = GEMM.weights
    WIDTH: tl.constexpr = GEMM.source.width
    DEPTH: tl.constexpr = TILING.depth
    stripes = weight_span(tile, 16, WEIGHTS, TILING)
    total = _zeros(rows.shape[0], TILING.outputs, SWAP)
    origins = pointer(source.elements, tl.uint8 if sm() == 0 else tl.float8e4nv) + rows * WIDTH
    window = tl.load(pointer(weights.windows, tl.int32) + tile.slot)
    while window > 0:
        window -= 1
        total *= 2.0**-WINDOW
        for taken in tl.range(0, turns, num_stages=TILING.stages):
            turn = first_turn + taken
            x = _load_inputs(origins, live, turn * DEPTH, DEPTH, WIDTH, WIDTH % DEPTH != 0)
            w = fold_fragments(weights, stripes, turn * DEPTH, window, DEPTH, WEIGHTS)
            # Not a plain sum, which Triton would hand to the tensor cores: they add with few bits.
            total = tl.fma(
                _dot(x, w, tl.zeros(total.shape, tl.float32), SWAP), tl.full(total.shape, 1, tl.float32), total
            )
    return total * WINDOW_UNIT * per_row(tl.load(pointer(source.scales, tl.float32) + rows), SWAP)
