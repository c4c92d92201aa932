"""Loads one turn's scales, as [rows or outputs, blocks].

Four scales of a row are one word, also when they are swizzled. So a tile gathers its scales from any rows of a batch,
as it does its values, and needs no pass before it and no aligned groups.

Tensor memory is filled from shared memory, in swizzled tiles of 128 rows by 4 columns. So for it, scales are loaded in
that order, and only the shape that `tl.dot_scaled` is shown has rows and columns. No byte moves for that.
Other scales are loaded as int32, since Triton loads nothing ahead that leaves a thread less than four bytes.
"""

from typing import Any

import triton
import triton.language as tl

from ep_kernels.experts.arguments import Groups, RowMemory, WeightMemory
from ep_kernels.experts.block_scaled.values import byte_pointer, source_rows
from ep_kernels.experts.scheduler import GemmTile, Span
from ep_kernels.experts.sources import scale_pointers, scale_steps
from ep_kernels.numerics.sizes import round_up
from ep_kernels.runtime.target import pointer, python_function, sm


@python_function
def _columns_to_read(gemm: Any, _semantic: Any = None) -> tl.constexpr:
    """Padding is zero. But any other scale past the last may be a NaN, which a zero value doesn't hide."""
    gemm = getattr(gemm, "value", gemm)
    source = gemm.source
    needed = source.encoding.scale_columns(gemm.weights.inputs)
    is_padded = source.encoding.scale_layout.group == 4 and (gemm.role == "down" or source.scale_columns == needed)
    return tl.constexpr(round_up(needed, 4) if is_padded else needed)


@python_function
def _row_order(gemm: Any, tiling: Any, _semantic: Any = None) -> tl.constexpr:
    """How the rows' scales are loaded: "swizzled", as "words", or as "bytes" if a row doesn't start a word."""
    gemm, tiling = getattr(gemm, "value", gemm), getattr(tiling, "value", tiling)
    if gemm.source.encoding.scale_layout.group != 4 and gemm.source.scale_columns % 4:
        return tl.constexpr("bytes")
    is_copied = tiling.in_tensor_memory and tiling.rows == 128 and _columns_to_read(gemm).value % 4 == 0
    return tl.constexpr("swizzled" if is_copied else "words")


@triton.jit
def _from_swizzled(swizzled: tl.tensor, ROWS: tl.constexpr) -> tl.tensor:
    """Triton recognizes exactly these steps, after a load of shape [1, n]."""
    COLUMNS: tl.constexpr = swizzled.shape[1] // ROWS
    tiles = tl.reshape(swizzled, (ROWS // 128, COLUMNS // 4, 32, 4, 4))
    return tl.reshape(tl.permute(tiles, (0, 3, 2, 1, 4)), (ROWS, COLUMNS))


@triton.jit
def _from_words(words: tl.tensor, KIND: tl.constexpr) -> tl.tensor:
    codes = (words[:, :, None] >> 8 * tl.arange(0, 4)[None, None, :]).to(tl.uint8)
    scales = tl.reshape(codes, (words.shape[0], 4 * words.shape[1]))
    if sm() != 0 and KIND == "e4m3":
        scales = scales.to(tl.float8e4nv, bitcast=True)
    return scales


@triton.jit
def _row_places(GEMM: tl.constexpr, TILING: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The row and the column of each thing that is loaded."""
    COUNT: tl.constexpr = TILING.depth // GEMM.source.encoding.block
    if _row_order(GEMM, TILING) == "swizzled":
        places = tl.arange(0, 128 * COUNT)[None, :]
        rows, columns = places // 16 % 32 + places // 4 % 4 * 32, places // 512 * 4 + places % 4
    elif _row_order(GEMM, TILING) == "words":
        rows, columns = tl.arange(0, TILING.rows)[:, None], 4 * tl.arange(0, COUNT // 4)[None, :]
    else:
        rows, columns = tl.arange(0, TILING.rows)[:, None], tl.arange(0, COUNT)[None, :]
    return rows, columns


@triton.jit
def row_scale_pointers(
    source: RowMemory, groups: Groups, tile: GemmTile, GEMM: tl.constexpr, TILING: tl.constexpr
) -> tl.tensor:
    """For the first turn."""
    SOURCE: tl.constexpr = GEMM.source
    steps, columns = _row_places(GEMM, TILING)
    MASKED: tl.constexpr = GEMM.role != "down" and GEMM.batch_layout == "masked"
    origins = scale_pointers(source, tile.slot, source_rows(groups, tile, steps, GEMM), SOURCE, MASKED)
    pointers = origins + scale_steps(source, columns, SOURCE)
    if _row_order(GEMM, TILING) == "words":
        pointers = pointers.to(tl.pointer_type(tl.int32))
    else:
        pointers = byte_pointer(pointers, tl.constexpr(SOURCE.encoding.scale))
    return pointers


@triton.jit
def load_row_scales(
    origins: tl.tensor, source: RowMemory, turn: tl.tensor, GEMM: tl.constexpr, TILING: tl.constexpr
) -> tl.tensor:
    SOURCE: tl.constexpr = GEMM.source
    COUNT: tl.constexpr = TILING.depth // SOURCE.encoding.block
    ORDER: tl.constexpr = _row_order(GEMM, TILING)
    READ: tl.constexpr = _columns_to_read(GEMM)
    pointers = origins + scale_steps(source, turn * COUNT, SOURCE) // (4 if ORDER == "words" else 1)
    columns, left = _row_places(GEMM, TILING)[1], READ - turn * COUNT
    mask = columns < left
    if ORDER == "swizzled":
        pointers, mask = tl.max_contiguous(tl.multiple_of(pointers, (1, 4)), (1, 4)), tl.max_constancy(mask, (1, 4))
    if READ % COUNT == 0:
        scales = tl.load(pointers)
    else:
        scales = tl.load(pointers, mask, other=0.0)
    if ORDER == "swizzled":
        scales = _from_swizzled(scales, 128)
    elif ORDER == "words":
        if READ % 4 != 0:
            scales = tl.where(columns + 4 <= left, scales, scales & (tl.constexpr(0xFFFFFF) >> 24 - READ % 4 * 8))
        scales = _from_words(scales, tl.constexpr(SOURCE.encoding.scale))
    return scales


@triton.jit
def _slot_scales(weights: WeightMemory, tile: GemmTile, WEIGHTS: tl.constexpr) -> tl.tensor:
    SIZE: tl.constexpr = (WEIGHTS.outputs + 127) // 128 * 128 * WEIGHTS.groups
    return pointer(weights.scales, tl.uint8) + tile.slot.to(tl.int64) * SIZE


@triton.jit
def weight_scale_pointers(
    weights: WeightMemory, tile: GemmTile, outputs: Span, columns: tl.tensor, WEIGHTS: tl.constexpr
) -> tl.tensor:
    """[outputs, columns], for a tile of any size."""
    rows = (outputs.first - tile.slot.to(tl.int64) * WEIGHTS.outputs).to(tl.int32) + outputs.steps[:, None]
    offsets = WEIGHTS.encoding.scale_layout.offsets(rows, columns[None, :], 0, WEIGHTS.groups)
    return _slot_scales(weights, tile, WEIGHTS) + offsets


@triton.jit
def load_weight_scales(
    weights: WeightMemory, tile: GemmTile, outputs: Span, turn: tl.tensor, WEIGHTS: tl.constexpr, TILING: tl.constexpr
) -> tl.tensor:
    """Words that overhang a row repeat its last, and meet zero values."""
    KIND: tl.constexpr = WEIGHTS.encoding.scale
    ROW_WORDS: tl.constexpr = WEIGHTS.groups // 4
    WORDS: tl.constexpr = TILING.depth // WEIGHTS.group // 4
    if TILING.in_tensor_memory:
        RUNS: tl.constexpr = TILING.outputs // 128
        places = tl.arange(0, RUNS * WORDS * 512)[None, :]
        runs = tl.minimum(tile.block * RUNS + places // (WORDS * 512), (WEIGHTS.outputs - 1) // 128)
        words = turn * WORDS + places // 512 % WORDS
        if ROW_WORDS % WORDS != 0:
            words = tl.minimum(words, ROW_WORDS - 1)
        table = byte_pointer(_slot_scales(weights, tile, WEIGHTS), KIND)
        scales = _from_swizzled(tl.load(table + ((runs * ROW_WORDS + words) * 512 + places % 512)), TILING.outputs)
    else:
        words = tl.minimum(turn * WORDS + tl.arange(0, WORDS), ROW_WORDS - 1)
        origins = weight_scale_pointers(weights, tile, outputs, tl.zeros((1,), tl.int32), WEIGHTS)
        scales = _from_words(tl.load(origins.to(tl.pointer_type(tl.int32)) + 128 * words[None, :]), KIND)
    return scales
