"""Quantized activations, and the standalone quantizer."""

import dataclasses
import numbers
from typing import Any

import torch

from ep_comm.data.errors import ArgumentError
from ep_comm.data.formats import check_format, encoding_of
from ep_kernels.numerics.dequantize import dequantize_torch
from ep_kernels.numerics.encoding import PLAIN_ELEMENTS, Encoding
from ep_kernels.numerics.quantize import quantize_torch, quantize_triton

GlobalScale = float | torch.Tensor | None

SMALLEST_GLOBAL_SCALE, LARGEST_GLOBAL_SCALE = 2.0**-126, 2.0**126


@dataclasses.dataclass(frozen=True, eq=False)
class Quantized:
    """Rows of activations in one format. Real value = value * scale / global scale.

    In a masked batch, `values` and `scales` have a leading slot dimension, and `activations[slot]` is one slot's.
    """

    format: str
    values: torch.Tensor
    """[rows, width], or uint8 [rows, width / 2] for the 4-bit formats."""
    scales: torch.Tensor | None = None
    """[rows, columns], flat if swizzled, None if the format has none. Column-major ones get the format's strides."""
    global_scale: torch.Tensor | None = None
    """One fp32 element on the values' device, for the formats that need it."""

    def __post_init__(self) -> None:
        values, scales = self.values, self.scales
        if not isinstance(values, torch.Tensor) or not (scales is None or isinstance(scales, torch.Tensor)):
            raise ArgumentError(f"values and scales must be tensors, not {describe(values)} and {describe(scales)}")
        encoding = self.encoding
        if values.dim() not in (2, 3) or values.dtype != encoding.value_dtype:
            raise ArgumentError(
                f"{self.format} values must be a 2-D {encoding.value_dtype}, or one for each slot, "
                f"not {describe(values)}"
            )
        if encoding.has_scales:
            object.__setattr__(self, "scales", self._checked_scales(encoding))
        elif scales is not None:
            raise ArgumentError(f"format {self.format!r} has no scales")
        object.__setattr__(self, "global_scale", global_scale_tensor(self.global_scale, self.format, values.device))

    def _checked_scales(self, encoding: Encoding) -> torch.Tensor:
        scales, layout, (*slots, rows, stored) = self.scales, encoding.scale_layout, self.values.shape
        width = stored * encoding.packing
        columns, dtype = encoding.scale_columns(width), layout.dtype(encoding.scale_dtype)
        shape, strides = (*slots, *layout.shape(rows, columns)), layout.strides(rows, columns)
        if scales is None or scales.shape != shape or scales.dtype != dtype:
            raise ArgumentError(
                f"{self.format} scales are {layout.name}: expected {dtype} {list(shape)} "
                f"for {rows} rows of {width}, not {describe(scales)}"
            )
        # Here the strides are part of the format, and even `clone` loses them.
        if layout.runs_down and scales.stride()[len(slots) :] != strides:
            return layout.empty(tuple(slots), rows, columns, encoding.scale_dtype, scales.device).copy_(scales)
        return scales

    @property
    def encoding(self) -> Encoding:
        return encoding_of(self.format, self.values.dtype)

    @property
    def width(self) -> int:
        return self.values.shape[-1] * self.encoding.packing

    def __getitem__(self, slot: int) -> "Quantized":
        if self.values.dim() != 3:
            raise ArgumentError("only the activations of a masked batch have slots to index")
        scales = None if self.scales is None else self.scales[slot]
        return Quantized(self.format, self.values[slot], scales, self.global_scale)

    def dequantize(self) -> torch.Tensor:
        """The real values, as fp32 [rows, width], or [slots, rows, width]."""
        if self.values.dim() == 2:
            return dequantize_torch(self.values, self.scales, self.global_scale, self.encoding)
        real = self.values.new_empty((*self.values.shape[:2], self.width), dtype=torch.float32)
        for slot in range(len(real)):
            real[slot] = self[slot].dequantize()
        return real


def describe(value: object) -> str:
    """A tensor's type and shape, or else the value's type, for error messages."""
    if isinstance(value, torch.Tensor):
        return f"{value.dtype} {list(value.shape)}"
    return "None" if value is None else f"a {type(value).__name__}"


def check_global_scale(global_scale: GlobalScale, format: str, device: torch.device) -> GlobalScale:
    """The scale as a float or an fp32 tensor of shape [1]. A CUDA tensor isn't read, since that would sync."""
    if not encoding_of(format).has_global_scale:
        if global_scale is not None:
            raise ArgumentError(f"format {format!r} takes no global_scale")
        return None
    if global_scale is None:
        raise ArgumentError(f"format {format!r} needs a global_scale")
    if isinstance(global_scale, torch.Tensor):
        if global_scale.numel() != 1 or global_scale.dtype == torch.bool or global_scale.is_complex():
            raise ArgumentError(f"global_scale must hold one real element, not {describe(global_scale)}")
        if global_scale.device != device:
            raise ArgumentError(f"global_scale is on {global_scale.device}, but the activations are on {device}")
        if global_scale.shape == (1,) and global_scale.dtype == torch.float32 and not global_scale.requires_grad:
            return global_scale
        return global_scale.detach().reshape(1).float()
    if not isinstance(global_scale, numbers.Real) or isinstance(global_scale, bool):
        raise ArgumentError(f"global_scale must be a float or a one-element tensor, not {describe(global_scale)}")
    _check_range(global_scale)
    return float(global_scale)


def _check_range(global_scale: Any) -> None:
    if not SMALLEST_GLOBAL_SCALE <= global_scale <= LARGEST_GLOBAL_SCALE:
        raise ArgumentError(f"global_scale must be positive and finite in fp32, not {global_scale}")


def global_scale_tensor(global_scale: GlobalScale, format: str, device: torch.device) -> torch.Tensor | None:
    checked = check_global_scale(global_scale, format, device)
    if checked is None or isinstance(checked, torch.Tensor):
        return checked
    return torch.full((1,), checked, dtype=torch.float32, device=device)


def encode(
    x: torch.Tensor, global_scale: torch.Tensor | None, encoding: Encoding
) -> tuple[torch.Tensor, torch.Tensor | None]:
    """Values and scales: from the Triton kernel on a GPU, and from its bit-equal torch twin on the CPU."""
    return (quantize_triton if x.is_cuda else quantize_torch)(x, global_scale, encoding)


def quantize(x: torch.Tensor, format: str, global_scale: GlobalScale = None) -> Quantized:
    """Quantize the rows of `x`, which is [rows, width] in bf16, fp16 or fp32."""
    if not isinstance(x, torch.Tensor) or x.dim() != 2 or x.dtype not in PLAIN_ELEMENTS or not x.shape[1]:
        raise ArgumentError(f"x must be [rows, width] in bfloat16, float16 or float32, not {describe(x)}")
    if x.layout != torch.strided:
        raise ArgumentError(f"x must be a dense tensor, not {x.layout}")
    check_format(format, x.shape[1], x.device)
    scale = global_scale_tensor(global_scale, format, x.device)
    if scale is not None and not scale.is_cuda:
        _check_range(scale.item())
    return Quantized(format, *encode(x.detach(), scale, encoding_of(format, x.dtype)), scale)
