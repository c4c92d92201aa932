"""MXFP4 for Hopper's fp8 tensor cores, which have no block scales: the scales are *folded* into e4m3 values.

An e2m1 value times a power of two is exact in e4m3 for twelve powers: a *window*. Counted down from a row's largest
scale, one window nearly always holds all its scales. Each further one takes another pass over the weights.

The words are those of `fragments.py`. They give a thread its four inputs of 16 in another order than the tensor cores
assume, so the rows are brought into that order too.
"""

import triton
import triton.language as tl

from ep_kernels.experts.arguments import RowMemory, WeightMemory
from ep_kernels.experts.fragments import insert_bits, interleave_groups, load_fragments, load_scale_words
from ep_kernels.experts.scheduler import Span
from ep_kernels.experts.sources import inverse_global_scale, load_decoded, scale_pointers
from ep_kernels.numerics import narrow
from ep_kernels.numerics.dequantize import decode_scales
from ep_kernels.numerics.encoding import WHOLE_ROW, Encoding
from ep_kernels.runtime.target import sm

FOLDED_ROWS = Encoding("e4m3", WHOLE_ROW, "fp32")
WINDOW = tl.constexpr(12)
WINDOW_UNIT = tl.constexpr(2.0**-6)
"""What a 1 of the first window is worth."""
LARGEST_CODE = tl.constexpr(253)
"""How a row's largest scale is stored."""
MOST_WINDOWS = 20


@triton.jit
def choose_bytes(low: tl.tensor, high: tl.tensor, choices: tl.tensor) -> tl.tensor:
    """Byte i is that of the eight which nibble i of `choices` names."""
    high, choices = tl.cast(high, tl.uint32), tl.cast(choices, tl.uint32)
    if sm() == 0:
        both, chosen = low.to(tl.uint64) | (high.to(tl.uint64) << 32), (low & 0) | (choices & 0)
        for byte in tl.static_range(4):
            shift = ((choices >> (4 * byte)) & 7).to(tl.uint64) * 8
            chosen |= ((both >> shift) & 0xFF).to(tl.uint32) << (8 * byte)
    else:
        CODE: tl.constexpr = "prmt.b32 $0, $1, $2, $3;"
        chosen = tl.inline_asm_elementwise(CODE, "=r,r,r,r", [low, high, choices], tl.uint32, is_pure=True, pack=1)
    return chosen


@triton.jit
def _four_values(
    levels: tl.tensor, near: tl.tensor, far: tl.tensor, powers: tl.tensor, HALF: tl.constexpr
) -> tl.tensor:
    """Of row r or r + 8. `near` and `far` have the signs at the top of each half, and a table gives the magnitudes."""
    # Outside the window, every level is taken from the zero beside them.
    own = choose_bytes(levels, 0, tl.where(powers < WINDOW, 0x31 if HALF else 0x20, 0x44))
    magnitudes = choose_bytes(powers * 0x08080800 + 0x14100800, powers * 0x08080808 + 0x24201C18, own)
    return insert_bits(choose_bytes(near, far, 0x7351), 0x8080, magnitudes)


@triton.jit
def codes_by_group(words: tl.tensor) -> tl.tensor:
    """[stripes, groups, 8 rows], with the scales of rows r and r + 8 in bytes 0 and 2."""
    return interleave_groups(words, words >> 8)


@triton.jit
def fold_words(words: tl.tensor, codes: tl.tensor, window: tl.tensor) -> tl.tensor:
    """Words of four e4m3, as [stripes, steps, 8 rows, 4 threads, row r or r + 8]. Zeros outside `window`."""
    smallest = ((window + 1) * -WINDOW + (LARGEST_CODE + 1)).to(tl.uint32)
    # Each magnitude into a nibble of its own: row r's in bytes 0 and 2, and row r + 8's in bytes 1 and 3.
    levels = insert_bits(words << 2, 0x3700, insert_bits(words << 1, 0x4070, words & 0x00070007))
    upper = _four_values(levels, words << 6, words << 3, (codes & 0xFF) - smallest, 0)
    lower = _four_values(levels, words, words << 1, ((codes >> 16) & 0xFF) - smallest, 1)
    return tl.reshape(tl.join(upper, lower), (words.shape[0], words.shape[1] * words.shape[2], 8, 4, 2))


@triton.jit
def fold_fragments(
    weights: WeightMemory,
    stripes: Span,
    first_input: tl.tensor,
    window: tl.tensor,
    DEPTH: tl.constexpr,
    WEIGHTS: tl.constexpr,
) -> tl.tensor:
    """[16 * stripes, DEPTH] weights in e4m3."""
    STRIPES: tl.constexpr = stripes.steps.shape[0]
    words = load_fragments(weights, stripes, first_input, DEPTH, WEIGHTS)
    codes = codes_by_group(load_scale_words(weights.scales, stripes, first_input, DEPTH, WEIGHTS))
    both = fold_words(words, tl.reshape(codes, (STRIPES, words.shape[1], 1, 8, 1)), window)
    values = tl.join(tl.join(both, both >> 16), tl.join(both >> 8, both >> 24)).to(tl.uint8)
    values = tl.reshape(tl.permute(values, (0, 4, 2, 1, 3, 5, 6)), (16 * STRIPES, DEPTH))
    if sm() != 0:
        values = values.to(tl.float8e4nv, bitcast=True)
    return values


@triton.jit
def fold_rows(
    source: RowMemory,
    slot: tl.tensor,
    rows: tl.tensor,
    live: tl.tensor,
    SOURCE: tl.constexpr,
    MASKED: tl.constexpr,
    INPUTS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Whole rows, padded to `COLUMNS`, as e4m3 under one scale each, and those scales [n, 1]."""
    ENCODING: tl.constexpr = SOURCE.encoding
    x = load_decoded(source, slot, rows, live, 0, SOURCE, MASKED, tl.float32, COLUMNS)
    x = tl.where(tl.arange(0, COLUMNS)[None, :] < INPUTS, x, 0.0)
    if ENCODING.block > 0:
        # From the values, since a block's scale may be larger than it needs. Comparing bits keeps a NaN.
        amax = tl.max(x.to(tl.int32, bitcast=True) & 0x7FFFFFFF, axis=1)[:, None].to(tl.float32, bitcast=True)
        exact = tl.div_rn(amax, tl.full(amax.shape, ENCODING.largest, tl.float32))
        scales = narrow.decode_e8m0(narrow.encode_e8m0_up(exact))
    elif ENCODING.has_scales:
        scales = decode_scales(tl.load(scale_pointers(source, slot, rows, SOURCE, MASKED), live, other=0), ENCODING)
        scales = tl.abs(scales)
    else:
        scales = tl.full(rows.shape, 1.0, tl.float32) * inverse_global_scale(source)
    scales = tl.where(scales < 2.0**-126, 2.0**-126, scales)
    x = tl.reshape(x * (1 / scales), (rows.shape[0], COLUMNS // 16, 2, 8))
    return narrow.encode_e4m3(tl.reshape(tl.permute(x, (0, 1, 3, 2)), (rows.shape[0], COLUMNS))), scales
