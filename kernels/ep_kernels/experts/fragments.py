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
    return tl.cast(HALF * 0x10001, tl.uint32)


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
    if sm() == 0:
        b, c = tl.broadcast_to(b, a.shape), tl.broadcast_to(c, a.shape)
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
def insert_bits(words: tl.tensor, MASK: tl.constexpr, others: tl.tensor) -> tl.tensor:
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
    IS_INTEGER: tl.constexpr = WEIGHTS.element == "int4" and not WEIGHTS.as_subnormals
    bits = _both(WEIGHTS.integer_base if IS_INTEGER else 0)
    for move in tl.static_range(len(WEIGHTS.moves[PAIR])):
        bits = insert_bits(_shift_left(words, WEIGHTS.moves[PAIR][move][0]), WEIGHTS.moves[PAIR][move][1], bits)
    if IS_INTEGER:
        one = _both(0x3F80 if WEIGHTS.float_type == tl.bfloat16 else 0x3C00)
        bits = _fma(bits, one, _spread(offsets, PAIR % 2) if WEIGHTS.has_zeros else offsets, WEIGHTS.float_type)
    addend = _spread(offsets, PAIR % 2) if WEIGHTS.as_subnormals else _both(0x8000)
    return _fma(bits, _spread(scales, PAIR % 2), addend, WEIGHTS.float_type)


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
def by_group(words: tl.tensor, DEPTH: tl.constexpr, GROUPS: tl.constexpr) -> tl.tensor:
    """Each stripe's words, as [stripes, groups, steps of a group, 8 rows, 4 threads]."""
    words = tl.permute(tl.reshape(words, (words.shape[0], DEPTH // 64, 32, 4)), (0, 1, 3, 2))
    return tl.reshape(words, (words.shape[0], GROUPS, DEPTH // 16 // GROUPS, 8, 4))


@triton.jit
def load_fragments(
    weights: WeightMemory, stripes: Span, first_input: tl.tensor, DEPTH: tl.constexpr, WEIGHTS: tl.constexpr
) -> tl.tensor:
    words = _load_words(weights.elements, stripes, first_input * 2, DEPTH * 2, WEIGHTS.padded_inputs * 2)
    return by_group(words, DEPTH, (DEPTH + WEIGHTS.group - 1) // WEIGHTS.group)


@triton.jit
def load_scale_words(
    address: tl.tensor, stripes: Span, first_input: tl.tensor, DEPTH: tl.constexpr, WEIGHTS: tl.constexpr
) -> tl.tensor:
    """[stripes, n, 8 rows]. One-byte scales have even groups in bytes 0 and 2 of a word, and odd ones in 1 and 3."""
    WORDS: tl.constexpr = 8 if WEIGHTS.scale == "half" else 4
    COUNT: tl.constexpr = (DEPTH + WEIGHTS.group - 1) // WEIGHTS.group * WORDS
    start = first_input // WEIGHTS.group // (8 // WORDS) * 8
    words = _load_words(address, stripes, start, COUNT, WEIGHTS.groups * WORDS)
    return tl.reshape(words, (stripes.steps.shape[0], COUNT // 8, 8))


@triton.jit
def interleave_groups(even: tl.tensor, odd: tl.tensor) -> tl.tensor:
    return tl.reshape(tl.permute(tl.join(even, odd), (0, 1, 3, 2)), (even.shape[0], 2 * even.shape[1], 8))


@triton.jit
def scale_pairs(words: tl.tensor, WEIGHTS: tl.constexpr) -> tl.tensor:
    """[stripes, groups, 8 rows] of two floats each."""
    if WEIGHTS.scale == "half":
        pairs = words
    else:
        even = insert_bits(words << WEIGHTS.scale_shift, 0xFF << WEIGHTS.scale_shift, _both(WEIGHTS.scale_base))
        odd = insert_bits(words >> (8 - WEIGHTS.scale_shift), 0xFF << WEIGHTS.scale_shift, _both(WEIGHTS.scale_base))
        pairs = interleave_groups(even, odd)
    return pairs


@triton.jit
def decode_words(words: tl.tensor, factors: tl.tensor, zeros: tl.tensor, WEIGHTS: tl.constexpr) -> tl.tensor:
    """[16 * stripes, inputs] weights. The others broadcast with `words`, and `zeros` is read only if there are any."""
    STRIPES: tl.constexpr = words.shape[0]
    STEPS: tl.constexpr = words.shape[1] * words.shape[2]
    if WEIGHTS.as_subnormals:
        # Minus the code 8, in the low nibble of one half and the high nibble of the other.
        offsets = _fma(factors, tl.cast(0x80808008, tl.uint32), _both(0x8000), WEIGHTS.float_type)
    else:
        offsets = zeros if WEIGHTS.has_zeros else _both(0x8000 + WEIGHTS.integer_base + 8)
    near = tl.join(_pair(words, factors, offsets, 0, WEIGHTS), _pair(words, factors, offsets, 1, WEIGHTS))
    far = tl.join(_pair(words, factors, offsets, 2, WEIGHTS), _pair(words, factors, offsets, 3, WEIGHTS))
    pairs = tl.reshape(tl.join(near, far), (STRIPES, STEPS, 8, 4, 2, 2))
    return tl.reshape(tl.permute(_halves(pairs, WEIGHTS.float_type), (0, 4, 2, 1, 5, 3, 6)), (16 * STRIPES, 16 * STEPS))


@triton.jit
def decode_fragments(
    weights: WeightMemory, stripes: Span, first_input: tl.tensor, DEPTH: tl.constexpr, WEIGHTS: tl.constexpr
) -> tl.tensor:
    """[16 * stripes, DEPTH] weights."""
    words = load_fragments(weights, stripes, first_input, DEPTH, WEIGHTS)
    SHAPE: tl.constexpr = (words.shape[0], words.shape[1], 1, 8, 1)
    factors = tl.reshape(
        scale_pairs(load_scale_words(weights.scales, stripes, first_input, DEPTH, WEIGHTS), WEIGHTS), SHAPE
    )
    zeros = factors
    if WEIGHTS.has_zeros:
        zeros = tl.reshape(load_scale_words(weights.zeros, stripes, first_input, DEPTH, WEIGHTS), SHAPE)
    return decode_words(words, factors, zeros, WEIGHTS)
