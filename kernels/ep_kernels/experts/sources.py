"""Reads quantized rows, in any scale layout and any batch layout."""

import triton
import triton.language as tl

from ep_kernels.experts.arguments import RowMemory
from ep_kernels.numerics import narrow
from ep_kernels.numerics.dequantize import FP32_MAX, SCALE_OF_INF, decode_scales, decode_values
from ep_kernels.runtime.target import pointer

_BF16_MAX = tl.constexpr(3.3895313892515355e38)


@triton.jit
def scale_pointers(
    source: RowMemory, slot: tl.tensor, rows: tl.tensor, SOURCE: tl.constexpr, MASKED: tl.constexpr
) -> tl.tensor:
    """To the first scale of each of `rows` (int64), which are `slot`'s if the batch is masked."""
    if MASKED:
        origin = (source.scales + slot * source.slot_scale_bytes).to(tl.pointer_type(SOURCE.encoding.scale_type))
        rows = rows - slot * source.scale_rows
    else:
        origin = pointer(source.scales, SOURCE.encoding.scale_type)
    return origin + SOURCE.encoding.scale_layout.offsets(rows, 0, source.scale_rows, SOURCE.scale_columns)


@triton.jit
def scale_steps(source: RowMemory, columns: tl.tensor, SOURCE: tl.constexpr) -> tl.tensor:
    """From a row's first scale to those in `columns`."""
    return SOURCE.encoding.scale_layout.offsets(0, columns, source.scale_rows, SOURCE.scale_columns)


@triton.jit
def inverse_global_scale(source: RowMemory) -> tl.tensor:
    return 1 / tl.load(source.global_scale.to(tl.pointer_type(tl.float32)))


@triton.jit
def load_decoded(
    source: RowMemory,
    slot: tl.tensor,
    rows: tl.tensor,
    live: tl.tensor,
    first: tl.tensor,
    SOURCE: tl.constexpr,
    MASKED: tl.constexpr,
    DTYPE: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> tl.tensor:
    """The real values in `COLUMNS` columns from `first`. `rows` and `live` are [n, 1]."""
    ENCODING: tl.constexpr = SOURCE.encoding
    STORED: tl.constexpr = SOURCE.width // ENCODING.packing
    BLOCKS: tl.constexpr = COLUMNS // ENCODING.block if ENCODING.block > 0 else 1
    columns = first // ENCODING.packing + tl.arange(0, COLUMNS // ENCODING.packing)[None, :]
    stored = tl.load(pointer(source.elements, tl.uint8) + rows * STORED + columns, live & (columns < STORED), other=0)
    x = tl.reshape(decode_values(stored, ENCODING), (rows.shape[0], BLOCKS, COLUMNS // BLOCKS))
    # Quantizing may have rounded a finite value up past the dtype's largest.
    largest = tl.full((rows.shape[0], BLOCKS, 1), _BF16_MAX if DTYPE == tl.bfloat16 else FP32_MAX, tl.float32)
    if ENCODING.has_scales:
        blocks = tl.arange(0, BLOCKS)[None, :]
        if ENCODING.block > 0:
            blocks += first // ENCODING.block
        pointers = scale_pointers(source, slot, rows, SOURCE, MASKED) + scale_steps(source, blocks, SOURCE)
        scales = decode_scales(tl.load(pointers, live & (blocks < SOURCE.scale_columns), other=0), ENCODING)[:, :, None]
        x *= scales
        largest = tl.where(scales < SCALE_OF_INF, largest, float("inf"))
    if ENCODING.has_global_scale:
        x *= inverse_global_scale(source)
    if DTYPE == tl.float16:
        # Anything larger was no fp16 to begin with.
        x = tl.where((tl.abs(x) > 65504) & (tl.abs(x) < 131072), tl.where(x < 0, -65504.0, 65504.0), x)
    else:
        x = tl.maximum(tl.minimum(x, largest, tl.PropagateNan.ALL), -largest, tl.PropagateNan.ALL)
    return narrow.round_to(tl.reshape(x, (rows.shape[0], COLUMNS)), DTYPE)
