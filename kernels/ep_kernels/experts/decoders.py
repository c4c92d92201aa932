"""Tiles of weights that are stored by row within each chunk: floats, 8-bit values, and the rarer 4-bit kinds.

`weights` is the addresses (values, scales, zeros, group_index). A tile's `rows` are its first one (int64, among all
experts) and the int32 steps from it, which cost fewer registers than a 64-bit number each.
"""

import triton
import triton.language as tl

from ep_kernels.numerics import narrow
from ep_kernels.runtime.target import pointer


@triton.jit
def load_values(
    address: tl.tensor,
    rows: tl.tuple,
    first_input: tl.tensor,
    DEPTH: tl.constexpr,
    OVERHANGS: tl.constexpr,
    TYPE: tl.constexpr,
    W: tl.constexpr,
) -> tl.tensor:
    CHUNK: tl.constexpr = W.chunk // W.packing
    LENGTH: tl.constexpr = W.stored_inputs // W.packing
    start, columns = first_input // W.packing, tl.arange(0, DEPTH // W.packing)[None, :]
    origin = pointer(address, TYPE) + rows[0] * LENGTH
    if DEPTH >= W.chunk:
        origin += start * 16
    else:
        origin += start // CHUNK * (16 * CHUNK) + start % CHUNK
    by_row = rows[1] // 16 * (16 * LENGTH) + rows[1] % 16 * CHUNK
    pointers = origin + (by_row[:, None] + (columns // CHUNK * (16 * CHUNK) + columns % CHUNK))
    if OVERHANGS:
        values = tl.load(pointers, columns < W.padded_inputs // W.packing - start, other=0.0)
    else:
        values = tl.load(pointers)
    return values


@triton.jit
def scale_index(rows: tl.tensor, inputs: tl.tensor, W: tl.constexpr) -> tl.tensor:
    """Where the scales and zeros of `rows` and `inputs`, which broadcast, are."""
    return rows // W.scale_rows * W.groups + tl.minimum(inputs // W.group, W.groups - 1)


@triton.jit
def _act_order_index(group_index: tl.tensor, rows: tl.tensor, inputs: tl.tensor, W: tl.constexpr) -> tl.tensor:
    table = rows // W.outputs
    if W.gated:
        table = table * 2 + ((rows >> 3) & 1)
    groups = tl.load(pointer(group_index, tl.int32) + table * W.inputs + inputs, inputs < W.inputs, other=0)
    return rows // W.scale_rows * W.groups + groups


@triton.jit
def decode_rows(
    weights: tl.tuple, rows: tl.tuple, first_input: tl.tensor, DEPTH: tl.constexpr, W: tl.constexpr
) -> tl.tensor:
    """[rows, DEPTH] weights."""
    values, scales, zeros, group_index = weights
    TYPE: tl.constexpr = W.float_type if W.element == "float" else tl.uint8
    stored = load_values(values, rows, first_input, DEPTH, W.padded_inputs % DEPTH != 0, TYPE, W)
    if W.is_plain:
        tile = stored
    else:
        if W.element == "float":
            wide = narrow.widen(stored)
        elif W.element == "e4m3":
            wide = narrow.decode_e4m3(stored)
        elif W.element == "e2m1":
            wide = tl.join(narrow.decode_e2m1(stored), narrow.decode_e2m1(stored >> 4))
        elif W.element == "int4":
            wide = tl.join(stored & 15, stored >> 4).to(tl.float32)
        else:
            wide = stored.to(tl.float32)

        SPAN: tl.constexpr = 1 if W.has_group_index else W.group if W.group < DEPTH else DEPTH
        wide = tl.reshape(wide, (stored.shape[0], DEPTH // SPAN, SPAN))
        inputs = first_input + tl.arange(0, DEPTH // SPAN)[None, :] * SPAN
        if W.has_group_index:
            index = _act_order_index(group_index, rows[0] + rows[1][:, None], inputs, W)
        else:
            index = scale_index(rows[0] + rows[1][:, None], inputs, W)
        if W.has_zeros:
            wide -= tl.load(pointer(zeros, tl.uint8) + index).to(tl.float32)[:, :, None]
        elif W.element == "int4" or W.element == "int8":
            wide -= 8.0 if W.element == "int4" else 128.0
        if W.scale != "none":
            wide *= tl.load(pointer(scales, tl.float32) + index)[:, :, None]
        tile = narrow.round_to(tl.reshape(wide, (stored.shape[0], DEPTH)), W.float_type)
    return tile
