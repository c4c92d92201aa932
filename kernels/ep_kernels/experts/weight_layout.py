"""How the GEMM finds the weights of one projection.

Weights are stored in stripes of 16 outputs, each a run of chunks of 64 or 128 inputs, so a tile streams stripes.
With a gate, a stripe holds 8 gate rows and then the same 8 up rows: tensor cores leave both results in one thread.
"""

import dataclasses

import torch
import triton.language as tl

from ep_kernels.numerics.encoding import TRITON_TYPES, Encoding
from ep_kernels.numerics.scale_layout import SWIZZLED
from ep_kernels.numerics.sizes import round_up

STRIPE, CHUNK = 16, 64

# Where the bits of e2m1 pair i lie in each 16-bit half of a word, as (left shift, mask after the shift). They end
# up as the sign, the two lowest exponent bits and the top mantissa bit, which reads as the value * 2^(1 - bias).
# `fold_fragments` reads the bf16 order too.
_E2M1_MOVES = {
    torch.bfloat16: (((6, 0x81C0),), ((0, 0x81C0),), ((3, 0x81C0),), ((1, 0x8000), (-5, 0x0100), (-4, 0x00C0))),
    torch.float16: (((0, 0x8E00),), ((8, 0x8E00),), ((7, 0x8000), (-3, 0x0E00)), ((15, 0x8000), (5, 0x0E00))),
}
_INT4_MOVES = tuple(((-4 * pair, 0x000F),) for pair in range(4))
_SUBNORMAL_MOVES = tuple(((-8 * (pair // 2), 0x00F0 if pair % 2 else 0x000F),) for pair in range(4))


@dataclasses.dataclass(frozen=True)
class WeightLayout:
    """Real weight = (value - zero) * scale * the multiplier of its row * the multiplier of its input."""

    element: str
    dtype: torch.dtype
    """What weights are decoded to."""
    outputs: int
    """Stored rows: padded, and counting both gate and up."""
    inputs: int
    gated: bool
    fragments: bool
    """4-bit values ordered as tensor cores take them from registers, instead of by row within a chunk."""
    group: int
    """The inputs that share a scale and a zero."""
    groups: int
    block_rows: int
    """The outputs that share them."""
    scale: str
    """"none", "fp32", or for fragments "half" (in `dtype`) and the one-byte "e8m0" and "e5m3".

    For block-scaled tensor cores, "swizzled e8m0" or "swizzled e4m3". Each slot's scales are swizzled on their own.
    """
    has_zeros: bool
    has_group_index: bool
    has_multiplier: bool
    has_bias: bool
    has_input_multiplier: bool
    chunk: int = CHUNK
    """The inputs of a row that lie together."""
    has_input_scale: bool = False
    """For NVFP4's down projection: the checkpoint has a global scale to quantize its input with."""

    @property
    def is_swizzled(self) -> bool:
        """Only the loops in `block_scaled` read such weights."""
        return self.scale.startswith("swizzled")

    @property
    def encoding(self) -> Encoding:
        """Of a row of swizzled weights."""
        element, scale = "e2m1" if self.element == "e2m1" else "e4m3", self.scale.removeprefix("swizzled ")
        return Encoding(element, self.group, scale, SWIZZLED)  # type: ignore[arg-type]

    @property
    def padded_inputs(self) -> int:
        return round_up(self.inputs, CHUNK)

    @property
    def stored_inputs(self) -> int:
        return round_up(self.inputs, self.chunk)

    @property
    def stripe_bytes(self) -> int:
        return STRIPE * self.stored_inputs * (self.dtype.itemsize if self.element == "float" else 1) // self.packing

    @property
    def channels(self) -> int:
        """The width of the GEMM's result."""
        return self.outputs // 2 if self.gated else self.outputs

    @property
    def scale_rows(self) -> int:
        """The stored rows that share an fp32 scale."""
        return 8 if self.block_rows >= 8 else 1

    @property
    def packing(self) -> int:
        return 2 if self.element in ("int4", "e2m1") else 1

    @property
    def float_type(self) -> tl.dtype:
        return TRITON_TYPES[self.dtype]

    @property
    def is_plain(self) -> bool:
        return self.element == "float" and self.scale == "none" and not self.has_input_multiplier

    @property
    def fits_fp8_cores(self) -> bool:
        varies_by_input = self.has_group_index or self.has_input_multiplier
        return self.element == "e4m3" and self.group >= 32 and not varies_by_input and not self.is_swizzled

    @property
    def folds(self) -> bool:
        """MXFP4 that can be read as e4m3."""
        return self.scale == "e8m0" and self.dtype == torch.bfloat16 and not self.has_input_multiplier

    @property
    def as_subnormals(self) -> bool:
        """Whether int4 codes are read where they lie in their byte, as multiples of the smallest bf16.

        One fused multiply-add then takes the zero off and scales. That needs zero * scale to be exact, as it is for 8.
        """
        return self.fragments and self.element == "int4" and self.dtype == torch.bfloat16 and not self.has_zeros

    @property
    def moves(self) -> tuple[tuple[tuple[int, int], ...], ...]:
        if self.as_subnormals:
            return _SUBNORMAL_MOVES
        return _INT4_MOVES if self.element == "int4" else _E2M1_MOVES[self.dtype]

    @property
    def integer_base(self) -> int:
        """The bits of the float whose last mantissa bit is worth 1."""
        return 0x4300 if self.dtype == torch.bfloat16 else 0x6400

    @property
    def scale_shift(self) -> int:
        """A one-byte scale is the float with the bits `byte << scale_shift | scale_base`."""
        return 4 if self.scale_base else 7

    @property
    def scale_base(self) -> int:
        return 0x7000 if self.scale == "e5m3" and self.dtype == torch.bfloat16 else 0
