"""The fast decoder of 4-bit weights: two at a time in 32-bit registers, already where the tensor cores want them.

A chunk is int32 [8 rows, 4 threads, 4 steps of 16 inputs]. A word holds the four pairs that one thread feeds to one
step: rows r and r + 8 at inputs 2t and 2t + 1, then the same rows 8 inputs on. The reshapes below only rename
registers. A word of scales or zeros holds row r in its low half and row r + 8 in its high half.
"""

import triton
import triton.language as tl

from ep_kernels.experts.arguments import WeightMemory
from ep_kernels.experts.scheduler import Span
from ep_kernels.numerics import narrow
from ep_kernels.runtime.target import pointer, sm


@triton.jit
def _both(HALF: tl.constexpr) -> tl.tensor:
    return tl.full((), HALF * 0x10001, tl.uint32)


@triton.jit
def _halves(pairs: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    if sm() == 0:
        low, high = pairs.to(tl.uint16), (pairs >> 16).to(tl.uint16)
    else:
        low, high = tl.inline_asm_elementwise(
            "mov.b32 {$0, $1}, $2;", "=h,=h,r", [pairs], (tl.uint16, tl.uint16), is_pure=True, pack=1
        )
    return tl.join(low, high).to(DTYPE, bitcast=True)


@triton.jit
def _spread(pairs: tl.tensor, HALF: tl.constexpr) -> tl.tensor:
    """One half in both. The assembler folds this into the instruction that uses it."""
    if sm() == 0:
        spread = ((pairs >> (16 * HALF)) & 0xFFFF) * 0x10001
    else:
        MOVE: tl.constexpr = "mov.b32 $0, {b, b}; }" if HALF else "mov.b32 $0, {a, a}; }"
        spread = tl.inline_asm_elementwise(
            "{ .reg .b16 a, b; mov.b32 {a, b}, $1; " + MOVE, "=r,r", [pairs], tl.uint32, is_pure=True, pack=1
        )
    return spread


@triton.jit
def _fma(a: tl.tensor, b: tl.tensor, c: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """a * b + c in each half."""
    b, c = tl.broadcast_to(b, a.shape), tl.broadcast_to(c, a.shape)
    if sm() == 0:
        exact = narrow.widen(_halves(a, DTYPE)) * narrow.widen(_halves(b, DTYPE)) + narrow.widen(_halves(c, DTYPE))
        low, high = tl.split(narrow.round_to(exact, DTYPE).to(tl.uint16, bitcast=True).to(tl.uint32))
        result = low | (high << 16)
    else:
        NAME: tl.constexpr = "fma.rn.bf16x2" if DTYPE == tl.bfloat16 else "fma.rn.f16x2"
        result = tl.inline_asm_elementwise(
            NAME + " $0, $1, $2, $3;", "=r,r,r,r", [a, b, c], tl.uint32, is_pure=True, pack=1
        )
    return result


@triton.jit
def _insert(words: tl.tensor, MASK: tl.constexpr, others: tl.tensor) -> tl.tensor:
    """words & MASK | others, in each half. Left to itself, the assembler spends two instructions on two constants."""
    if sm() == 0:
        merged = words & _both(MASK) | others
    else:
        operands = [words, _both(MASK), others]
        merged = tl.inline_asm_elementwise(
            "lop3.b32 $0, $1, $2, $3, 0xEA;", "=r,r,r,r", operands, tl.uint32, is_pure=True, pack=1
        )
    return merged


@triton.jit
def _shift_left(words: tl.tensor, BITS: tl.constexpr) -> tl.tensor:
    if BITS >= 0:
        shifted = words << BITS
    else:
        shifted = words >> -BITS
    return shifted


@triton.jit
def _pair(
    words: tl.tensor, scales: tl.tensor, offsets: tl.tensor, PAIR: tl.constexpr, WEIGHTS: tl.constexpr
) -> tl.tensor:
    bits = _both(WEIGHTS.integer_base if WEIGHTS.element == "int4" else 0)
    for move in tl.static_range(len(WEIGHTS.moves[PAIR])):
        bits = _insert(_shift_left(words, WEIGHTS.moves[PAIR][move][0]), WEIGHTS.moves[PAIR][move][1], bits)
    if WEIGHTS.element == "int4":
        one = _both(0x3F80 if WEIGHTS.float_type == tl.bfloat16 else 0x3C00)
        bits = _fma(bits, one, _spread(offsets, PAIR % 2) if WEIGHTS.has_zeros else offsets, WEIGHTS.float_type)
    return _fma(bits, _spread(scales, PAIR % 2), _both(0x8000), WEIGHTS.float_type)


@triton.jit
def _load_words(
    address: tl.tensor, stripes: Span, start: tl.tensor, COUNT: tl.constexpr, LENGTH: tl.constexpr
) -> tl.tensor:
    """[stripes, COUNT] words from `start`, where each stripe has `LENGTH`."""
    columns = tl.arange(0, COUNT)[None, :]
    origin = pointer(address, tl.uint32) + stripes.first * LENGTH + start
    pointers = origin + (stripes.steps[:, None] * LENGTH + columns)
    if LENGTH % COUNT == 0:
        words = tl.load(pointers)
    else:
        words = tl.load(pointers, columns < LENGTH - start, other=0)
    return words


@triton.jit
def decode_fragments(
    weights: WeightMemory, stripes: Span, first_input: tl.tensor, DEPTH: tl.constexpr, WEIGHTS: tl.constexpr
) -> tl.tensor:
    """[16 * stripes, DEPTH] weights."""
    STRIPES: tl.constexpr = stripes.steps.shape[0]
    GROUPS: tl.constexpr = (DEPTH + WEIGHTS.group - 1) // WEIGHTS.group
    words = _load_words(weights.elements, stripes, first_input * 2, DEPTH * 2, WEIGHTS.padded_inputs * 2)
    words = tl.permute(tl.reshape(words, (STRIPES, DEPTH // 64, 32, 4)), (0, 1, 3, 2))
    words = tl.reshape(words, (STRIPES, GROUPS, DEPTH // 16 // GROUPS, 8, 4))

    first_group = first_input // WEIGHTS.group
    if WEIGHTS.scale == "half":
        factors = _load_words(weights.scales, stripes, first_group * 8, GROUPS * 8, WEIGHTS.groups * 8)
    else:
        # Even groups are in bytes 0 and 2, odd ones in bytes 1 and 3.
        codes = _load_words(weights.scales, stripes, first_group // 2 * 8, GROUPS * 4, WEIGHTS.groups * 4)
        codes = tl.reshape(codes, (STRIPES, GROUPS // 2, 8))
        even = _insert(codes << WEIGHTS.scale_shift, 0xFF << WEIGHTS.scale_shift, _both(WEIGHTS.scale_base))
        odd = _insert(codes >> (8 - WEIGHTS.scale_shift), 0xFF << WEIGHTS.scale_shift, _both(WEIGHTS.scale_base))
        factors = tl.permute(tl.join(even, odd), (0, 1, 3, 2))
    factors = tl.reshape(factors, (STRIPES, GROUPS, 1, 8, 1))
    if WEIGHTS.has_zeros:
        offsets = _load_words(weights.zeros, stripes, first_group * 8, GROUPS * 8, WEIGHTS.groups * 8)
        offsets = tl.reshape(offsets, (STRIPES, GROUPS, 1, 8, 1))
    else:
        offsets = _both(0x8000 + WEIGHTS.integer_base + 8)

    near = tl.join(_pair(words, factors, offsets, 0, WEIGHTS), _pair(words, factors, offsets, 1, WEIGHTS))
    far = tl.join(_pair(words, factors, offsets, 2, WEIGHTS), _pair(words, factors, offsets, 3, WEIGHTS))
    pairs = tl.reshape(tl.join(near, far), (STRIPES, DEPTH // 16, 8, 4, 2, 2))
    return tl.reshape(tl.permute(_halves(pairs, WEIGHTS.float_type), (0, 4, 2, 1, 5, 3, 6)), (16 * STRIPES, DEPTH))
