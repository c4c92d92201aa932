"""Stored values and scales back to fp32."""

import torch
import triton
import triton.language as tl

from ep_kernels.numerics import narrow
from ep_kernels.numerics.encoding import WHOLE_ROW, Encoding

FP32_MAX = tl.constexpr(torch.finfo(torch.float32).max)
SCALE_OF_INF = tl.constexpr(2.0**127)
"""Only an Inf gets a scale this large. Under any other, a product that overflows is a finite value rounded up."""


@triton.jit
def decode_values(values: tl.tensor, ENCODING: tl.constexpr) -> tl.tensor:
    """[rows, columns / packing] of `ENCODING.value_type` to unscaled fp32 [rows, columns]."""
    if ENCODING.element == "e2m1":
        pairs = tl.join(narrow.decode_e2m1(values), narrow.decode_e2m1(values >> 4))
        x = tl.reshape(pairs, (values.shape[0], 2 * values.shape[1]))
    elif ENCODING.element == "e4m3":
        x = narrow.decode_e4m3(values)
    elif ENCODING.element == "int8":
        x = values.to(tl.int8, bitcast=True).to(tl.float32)
    else:
        x = narrow.widen(values)
    return x


@triton.jit
def decode_scales(scales: tl.tensor, ENCODING: tl.constexpr) -> tl.tensor:
    if ENCODING.has_exponent_scales:
        decoded = narrow.decode_e8m0(scales)
    elif ENCODING.scale == "e4m3":
        decoded = narrow.decode_e4m3(scales)
    else:
        decoded = scales
    return decoded


@triton.jit
def dequantize_tile(values: tl.tensor, scales: tl.tensor, ENCODING: tl.constexpr) -> tl.tensor:
    """value * scale in fp32, where `scales` [rows, n] cover equal spans of the tile. No global scale is applied."""
    x = decode_values(values, ENCODING)
    if ENCODING.has_scales:
        blocks = tl.reshape(x, (x.shape[0], scales.shape[1], x.shape[1] // scales.shape[1]))
        x = tl.reshape(blocks * decode_scales(scales, ENCODING)[:, :, None], x.shape)
    return x


def decode_e2m1_torch(packed: torch.Tensor) -> torch.Tensor:
    """uint8 [..., n] to fp32 [..., 2n], low nibble first."""
    codes = torch.stack((packed & 15, packed >> 4), dim=-1).flatten(-2)
    level = (codes & 7).float()
    magnitude = torch.where(level <= 4, level / 2, torch.where(level == 7, 6.0, level - 2))
    return torch.where(codes > 7, -magnitude, magnitude)


def decode_e8m0_torch(codes: torch.Tensor) -> torch.Tensor:
    return codes.view(torch.float8_e8m0fnu).float()


def dequantize_torch(
    values: torch.Tensor, scales: torch.Tensor | None, global_scale: torch.Tensor | None, encoding: Encoding
) -> torch.Tensor:
    x = decode_e2m1_torch(values) if encoding.element == "e2m1" else values.to(torch.float32, copy=True)
    rows, width = x.shape
    if scales is not None:
        scales = encoding.scale_layout.restore(scales, rows, encoding.scale_columns(width))
        factors = (
            decode_e8m0_torch(scales) if encoding.has_exponent_scales else scales.view(encoding.scale_dtype).float()
        )
        if encoding.block != WHOLE_ROW:
            factors = factors.repeat_interleave(encoding.block, dim=1)[:, :width]
        x = x * factors
        x = torch.where(factors < SCALE_OF_INF.value, x.clamp(-FP32_MAX.value, FP32_MAX.value), x)
    # Values under a global scale saturate when they are quantized, so none stands for an Inf.
    return x if global_scale is None else (x / global_scale).clamp(-FP32_MAX.value, FP32_MAX.value)
