"""Tiles of weights that are stored by row within each chunk: floats, 8-bit values, and the rarer 4-bit kinds."""

import triton
import triton.language as tl

from ep_kernels.experts.arguments import WeightMemory
from ep_kernels.experts.scheduler import Span
from ep_kernels.numerics import narrow
from ep_kernels.runtime.target import pointer


@triton.jit
def load_values(
    address: tl.tensor,
    rows: Span,
    first_input: tl.tensor,
    DEPTH: tl.constexpr,
    OVERHANGS: tl.constexpr,
    TYPE: tl.constexpr,
    WEIGHTS: tl.constexpr,
) -> tl.tensor:
    CHUNK: tl.constexpr = WEIGHTS.chunk // WEIGHTS.packing
    LENGTH: tl.constexpr = WEIGHTS.stored_inputs // WEIGHTS.packing
    start, columns = first_input // WEIGHTS.packing, tl.arange(0, DEPTH // WEIGHTS.packing)[None, :]
    origin = pointer(address, TYPE) + rows.first * LENGTH
    if DEPTH >= WEIGHTS.chunk:
        origin += start * 16
    else:
        origin += start // CHUNK * (16 * CHUNK) + start % CHUNK
    by_row = rows.steps // 16 * (16 * LENGTH) + rows.steps % 16 * CHUNK
    pointers = origin + (by_row[:, None] + (columns // CHUNK * (16 * CHUNK) + columns % CHUNK))
    if OVERHANGS:
        values = tl.load(pointers, columns < WEIGHTS.padded_inputs // WEIGHTS.packing - start, other=0.0)
    else:
        values = tl.load(pointers)
    return values


@triton.jit
def scale_index(rows: tl.tensor, inputs: tl.tensor, WEIGHTS: tl.constexpr) -> tl.tensor:
    """Where the scales and zeros of `rows` and `inputs`, which broadcast, are."""
    return rows // WEIGHTS.scale_rows * WEIGHTS.groups + tl.minimum(inputs // WEIGHTS.group, WEIGHTS.groups - 1)


@triton.jit
def _act_order_index(group_index: tl.tensor, rows: tl.tensor, inputs: tl.tensor, WEIGHTS: tl.constexpr) -> tl.tensor:
    table = rows // WEIGHTS.outputs
    if WEIGHTS.gated:
        table = table * 2 + ((rows >> 3) & 1)
    groups = tl.load(pointer(group_index, tl.int32) + table * WEIGHTS.inputs + inputs, inputs < WEIGHTS.inputs, other=0)
    return rows // WEIGHTS.scale_rows * WEIGHTS.groups + groups


@triton.jit
def decode_rows(
    weights: WeightMemory,
    rows: Span,
    first_input: tl.tensor,
    input_multipliers: tl.tensor,
    DEPTH: tl.constexpr,
    WEIGHTS: tl.constexpr,
) -> tl.tensor:
    """[rows, DEPTH] weights."""
    TYPE: tl.constexpr = WEIGHTS.float_type if WEIGHTS.element == "float" else tl.uint8
    stored = load_values(weights.elements, rows, first_input, DEPTH, WEIGHTS.padded_inputs % DEPTH != 0, TYPE, WEIGHTS)
    if WEIGHTS.is_plain:
        tile = stored
    else:
        if WEIGHTS.element == "float":
            wide = narrow.widen(stored)
        elif WEIGHTS.element == "e4m3":
            wide = narrow.decode_e4m3(stored)
        elif WEIGHTS.element == "e2m1":
            wide = tl.join(narrow.decode_e2m1(stored), narrow.decode_e2m1(stored >> 4))
        elif WEIGHTS.element == "int4":
            wide = tl.join(stored & 15, stored >> 4).to(tl.float32)
        else:
            wide = stored.to(tl.float32)

        SPAN: tl.constexpr = 1 if WEIGHTS.has_group_index else WEIGHTS.group if WEIGHTS.group < DEPTH else DEPTH
        wide = tl.reshape(wide, (stored.shape[0], DEPTH // SPAN, SPAN))
        inputs = first_input + tl.arange(0, DEPTH // SPAN)[None, :] * SPAN
        if WEIGHTS.has_group_index:
            index = _act_order_index(weights.group_index, rows.first + rows.steps[:, None], inputs, WEIGHTS)
        else:
            index = scale_index(rows.first + rows.steps[:, None], inputs, WEIGHTS)
        if WEIGHTS.has_zeros:
            wide -= tl.load(pointer(weights.zeros, tl.uint8) + index).to(tl.float32)[:, :, None]
        elif WEIGHTS.element == "int4" or WEIGHTS.element == "int8":
            wide -= 8.0 if WEIGHTS.element == "int4" else 128.0
        if WEIGHTS.scale != "none":
            wide *= tl.load(pointer(weights.scales, tl.float32) + index)[:, :, None]
        wide = tl.reshape(wide, (stored.shape[0], DEPTH))
        if WEIGHTS.has_input_multiplier:
            wide *= input_multipliers
        tile = narrow.round_to(wide, WEIGHTS.float_type)
    return tile
