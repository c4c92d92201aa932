"""Conversions between fp32 and narrow floats: nearest, ties to even, and saturating below 16 bits.

Kernels must convert through these. Triton's interpreter silently gets bf16 and e4m3 wrong, and GPUs before
Hopper have no exact e4m3 instruction, so both take the integer versions. 8- and 4-bit floats travel as uint8.
"""

import triton
import triton.language as tl

from ep_kernels.runtime.target import sm


@triton.jit
def widen(x: tl.tensor) -> tl.tensor:
    """bf16, fp16 or fp32 to fp32."""
    if x.dtype == tl.bfloat16:
        # On a GPU too, where Triton's own conversion spends two instructions on the upper half of a word.
        wide = (x.to(tl.uint16, bitcast=True).to(tl.uint32) << 16).to(tl.float32, bitcast=True)
    else:
        wide = x.to(tl.float32)
    return wide


@triton.jit
def round_to(x: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """fp32 to bf16, fp16 or fp32."""
    if sm() == 0 and DTYPE == tl.bfloat16:
        bits = x.to(tl.int32, bitcast=True)
        rounded = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16
        narrow = tl.where((bits & 0x7FFFFFFF) > 0x7F800000, 0x7FFF, rounded).to(tl.int16).to(DTYPE, bitcast=True)
    else:
        narrow = x.to(DTYPE)
    return narrow


@triton.jit
def _e4m3_magnitude(x: tl.tensor) -> tl.tensor:
    magnitude = tl.minimum(tl.abs(x), 448.0)
    binade = tl.maximum(magnitude.to(tl.int32, bitcast=True) & 0x7F800000, (127 - 6) << 23)
    # Adding a number whose last bit is worth one step of this binade makes the adder do the rounding.
    rounder = binade + (20 << 23)
    steps = (magnitude + rounder.to(tl.float32, bitcast=True)).to(tl.int32, bitcast=True) - rounder
    return steps + (binade >> 20) - ((127 - 6) << 3)


@triton.jit
def encode_e4m3(x: tl.tensor) -> tl.tensor:
    if sm() >= 90:
        code = x.to(tl.float8e4nv).to(tl.uint8, bitcast=True)
    else:
        sign = (x.to(tl.int32, bitcast=True) >> 24) & 0x80
        is_nan = (x.to(tl.int32, bitcast=True) & 0x7FFFFFFF) > 0x7F800000
        code = tl.where(is_nan, 0x7F, _e4m3_magnitude(x) | sign).to(tl.uint8)
    return code


@triton.jit
def decode_e4m3(code: tl.tensor) -> tl.tensor:
    if sm() >= 89:
        x = code.to(tl.float8e4nv, bitcast=True).to(tl.float32)
    else:
        bits = code.to(tl.int32)
        moved = tl.where((bits & 0x7F) == 0x7F, 0x7FC00000, ((bits & 0x7F) << 20) | ((bits & 0x80) << 24))
        x = moved.to(tl.float32, bitcast=True) * 2.0**120
    return x


@triton.jit
def _e2m1_code(x: tl.tensor) -> tl.tensor:
    """One code in the low byte of each int32."""
    # The code is the lowest of four lines in |x|. Each is computed on top of 2^23, which rounds it to an integer.
    size = tl.abs(x)
    below_4 = tl.minimum(tl.fma(size, 2.0, 2.0**23), size + (2.0**23 + 2))
    code = tl.minimum(below_4, tl.minimum(tl.fma(size, 0.5, 2.0**23 + 4), 2.0**23 + 7))
    return code.to(tl.int32, bitcast=True) | ((x.to(tl.int32, bitcast=True) >> 28) & 8)


def _eight_e2m1() -> str:
    """The code of |x| is 4, 2 and 1 times three ramps that each saturate, which spares the slower integer unit.

    At most one ramp is between its ends, and adding it to a subnormal rounds it to the integer in its bits.
    """
    lines = ["{ .reg .f32 size, ramp, sum; .reg .b32 code, codes, signs, bits;", "mov.b32 codes, 0; mov.b32 signs, 0;"]
    for operand in (8, 4, 7, 3, 6, 2, 5, 1):
        lines += [
            f"abs.f32 size, ${operand}; mov.b32 bits, ${operand}; shf.l.wrap.b32 signs, bits, signs, 4;",
            "mul.rn.sat.f32 ramp, size, 0.5; mul.rn.f32 sum, ramp, 0f00000004;",
            "fma.rn.sat.f32 ramp, size, 0.5, -1.0; fma.rn.f32 sum, ramp, 0f00000002, sum;",
            "fma.rn.sat.f32 ramp, size, 0.5, -2.0; fma.rn.f32 sum, ramp, 0f00000001, sum;",
            "mov.b32 code, sum; mad.lo.u32 codes, codes, 16, code;",
        ]
    return "\n".join([*lines, "and.b32 signs, signs, 0x88888888; or.b32 $0, codes, signs; }"])


_EIGHT_E2M1 = tl.constexpr(_eight_e2m1())


@triton.jit
def pack_e2m1(even: tl.tensor, odd: tl.tensor) -> tl.tensor:
    """Two codes a byte, with `even` in the low half. e2m1 has no NaN, so that gives any code."""
    if sm() == 0:
        pairs = (_e2m1_code(even) | (_e2m1_code(odd) << 4)).to(tl.uint8)
    else:
        pairs = tl.inline_asm_elementwise(_EIGHT_E2M1, "=r,f,f,f,f,f,f,f,f", [even, odd], tl.uint8, True, pack=4)
    return pairs


@triton.jit
def decode_e2m1(code: tl.tensor) -> tl.tensor:
    """Reads the low four bits of each element."""
    bits = code.to(tl.int32)
    return (((bits & 7) << 22) | ((bits & 8) << 28)).to(tl.float32, bitcast=True) * 2.0**126


@triton.jit
def encode_e8m0_up(x: tl.tensor) -> tl.tensor:
    """clamp(ceil(log2(x)) + 127, 0, 254) for x >= 0, and 255 for NaN."""
    bits = x.to(tl.int32, bitcast=True) & 0x7FFFFFFF
    code = tl.where(bits <= 0x00400000, 0, tl.minimum((bits + 0x7FFFFF) >> 23, 254))
    return tl.where(bits > 0x7F800000, 255, code).to(tl.uint8)


@triton.jit
def decode_e8m0(code: tl.tensor) -> tl.tensor:
    bits = code.to(tl.int32) << 23
    # Both ends set the top mantissa bit: 0 is the subnormal 2^-127, and 255 is NaN.
    return tl.where((bits == 0) | (bits == 0x7F800000), bits | 0x00400000, bits).to(tl.float32, bitcast=True)


@triton.jit
def encode_int8(x: tl.tensor) -> tl.tensor:
    """`x` lies within [-127.5, 127.5]."""
    return (x + 1.5 * 2.0**23).to(tl.int32, bitcast=True).to(tl.uint8)
