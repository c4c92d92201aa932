"""One tile's products, summed in fp32. With `TILING.swap` the result is [outputs, rows]."""

import triton
import triton.language as tl

from ep_kernels.experts.arguments import Groups, RowMemory, WeightMemory
from ep_kernels.experts.block_scaled.scales import (
    load_row_scales,
    load_weight_scales,
    row_scale_pointers,
    weight_scale_pointers,
)
from ep_kernels.experts.block_scaled.values import byte_pointer, load_rows, load_weights, source_rows
from ep_kernels.experts.decoders import load_values
from ep_kernels.experts.scheduler import GemmTile, Span
from ep_kernels.numerics import narrow
from ep_kernels.numerics.dequantize import dequantize_tile
from ep_kernels.runtime.target import pointer, sm


@triton.jit
def _zeros(TILING: tl.constexpr) -> tl.tensor:
    HEIGHT: tl.constexpr = TILING.outputs if TILING.swap else TILING.rows
    WIDTH: tl.constexpr = TILING.rows if TILING.swap else TILING.outputs
    return tl.zeros((HEIGHT, WIDTH), tl.float32)


@triton.jit
def _finish_products() -> None:
    """Hopper reads widened values from registers, which ptxas may reuse too early: see the plain loop's own wait."""
    if sm() == 90:
        tl.inline_asm_elementwise("wgmma.wait_group.sync.aligned 0; // $0", "=r", [], tl.int32, is_pure=False, pack=1)


@triton.jit
def _float_product(a: tl.tensor, b: tl.tensor, total: tl.tensor) -> tl.tensor:
    """total + a @ b.T"""
    if sm() == 0:
        # In fp32, the CPU's BLAS would round a row's sums by its place in the tile.
        a, b, total = narrow.widen(a).to(tl.float64), narrow.widen(b).to(tl.float64), total.to(tl.float64)
    PRECISION: tl.constexpr = "tf32x3" if a.dtype == tl.float32 else None
    return tl.dot(a, tl.trans(b), total, input_precision=PRECISION, out_dtype=total.dtype).to(tl.float32)


@triton.jit
def _scaled_product(
    a: tl.tensor,
    a_scales: tl.tensor,
    A: tl.constexpr,
    b: tl.tensor,
    b_scales: tl.tensor,
    B: tl.constexpr,
    total: tl.tensor,
    TILING: tl.constexpr,
) -> tl.tensor:
    """The same, of values times their scales. The interpreter's own `dot_scaled` is silently wrong for NVFP4."""
    if sm() == 0:
        total = _float_product(dequantize_tile(a, a_scales, A), dequantize_tile(b, b_scales, B), total)
    elif TILING.widens:
        a, b = dequantize_tile(a, a_scales, A), dequantize_tile(b, b_scales, B)
        total = _float_product(narrow.round_to(a, tl.bfloat16), narrow.round_to(b, tl.bfloat16), total)
    else:
        total = tl.dot_scaled(
            a, a_scales, tl.constexpr(A.element), tl.trans(b), b_scales, tl.constexpr(B.element), total
        )
    return total


@triton.jit
def _as_e4m3(pairs: tl.tensor) -> tl.tensor:
    """e2m1 over 64, exactly: its bits become the sign, the lowest exponent bits and the top mantissa bit."""
    even, odd = (pairs & 7) << 2 | (pairs & 8) << 4, (pairs & 0x70) >> 2 | pairs & 0x80
    return tl.reshape(tl.join(even, odd), (pairs.shape[0], 2 * pairs.shape[1]))


@triton.jit
def multiply_scaled(
    source: RowMemory,
    weights: WeightMemory,
    groups: Groups,
    tile: GemmTile,
    outputs: Span,
    GEMM: tl.constexpr,
    TILING: tl.constexpr,
) -> tl.tensor:
    """Quantized rows by quantized weights. No global scale is applied."""
    WEIGHTS: tl.constexpr = GEMM.weights
    DEPTH: tl.constexpr = TILING.depth
    X: tl.constexpr = GEMM.source.encoding
    AS_E4M3: tl.constexpr = X.element != WEIGHTS.element and not TILING.mixes_elements
    W: tl.constexpr = X if AS_E4M3 else WEIGHTS.encoding
    STORED: tl.constexpr = DEPTH // X.packing
    # The intermediate's padding is zero, and reading it keeps the loads wide.
    LENGTH: tl.constexpr = (GEMM.source.width if GEMM.role == "down" else WEIGHTS.inputs) // X.packing
    rows = source_rows(groups, tile, tl.arange(0, TILING.rows), GEMM)
    origins = byte_pointer(pointer(source.elements, tl.uint8), tl.constexpr(X.element))
    origins += rows * (GEMM.source.width // X.packing)
    scale_origins = row_scale_pointers(source, groups, tile, GEMM, TILING)
    total = _zeros(TILING)
    for turn in tl.range(0, (WEIGHTS.inputs + DEPTH - 1) // DEPTH, num_stages=TILING.stages):
        x = load_rows(origins, turn * STORED, STORED, LENGTH)
        x_scales = load_row_scales(scale_origins, source, turn, GEMM, TILING)
        w = load_weights(weights, tile, turn, WEIGHTS, TILING)
        w_scales = load_weight_scales(weights, tile, outputs, turn, WEIGHTS, TILING)
        if AS_E4M3:
            w = _as_e4m3(w)
        if TILING.swap:
            total = _scaled_product(w, w_scales, W, x, x_scales, X, total, TILING)
        else:
            total = _scaled_product(x, x_scales, X, w, w_scales, W, total, TILING)
        _finish_products()
    if AS_E4M3:
        total *= 64.0
    return total


@triton.jit
def multiply_widened(
    source: RowMemory,
    weights: WeightMemory,
    groups: Groups,
    tile: GemmTile,
    outputs: Span,
    GEMM: tl.constexpr,
    TILING: tl.constexpr,
) -> tl.tensor:
    """Rows of floats by the same weights, decoded to those floats. So one copy of the weights serves every format."""
    WEIGHTS: tl.constexpr = GEMM.weights
    DEPTH: tl.constexpr = TILING.depth
    W: tl.constexpr = WEIGHTS.encoding
    rows = source_rows(groups, tile, tl.arange(0, TILING.rows), GEMM)
    origins = pointer(source.elements, WEIGHTS.float_type) + rows * GEMM.source.width
    total = _zeros(TILING)
    for turn in tl.range(0, (WEIGHTS.inputs + DEPTH - 1) // DEPTH, num_stages=TILING.stages):
        first = turn * DEPTH
        x = load_rows(origins, first, DEPTH, WEIGHTS.inputs)
        values = load_values(
            weights.elements, outputs, first, DEPTH, WEIGHTS.stored_inputs % DEPTH != 0, tl.uint8, WEIGHTS
        )
        columns = tl.minimum(first // WEIGHTS.group + tl.arange(0, DEPTH // WEIGHTS.group), WEIGHTS.groups - 1)
        scales = tl.load(weight_scale_pointers(weights, tile, outputs, columns, WEIGHTS))
        w = narrow.round_to(dequantize_tile(values, scales, W), WEIGHTS.float_type)
        if TILING.swap:
            total = _float_product(w, x, total)
        else:
            total = _float_product(x, w, total)
        _finish_products()
    return total
