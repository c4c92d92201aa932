"""A number format as kernels see it: fields, never a name."""

import dataclasses
from typing import Literal

import torch
import triton.language as tl

from ep_kernels.numerics.scale_layout import ROW_MAJOR, ScaleLayout
from ep_kernels.numerics.sizes import ceil_div, power_of_two_above

Element = Literal["bf16", "fp16", "fp32", "e4m3", "int8", "e2m1"]
Scale = Literal["none", "fp32", "fp32_pow2", "exponent", "e8m0", "e4m3"]
""""exponent" is the exponent byte of an "fp32_pow2". It reads as an "e8m0", which treats an Inf differently."""

WHOLE_ROW = -1
"""The `block` of an encoding with one scale per row."""

PLAIN_ELEMENTS: dict[torch.dtype, Element] = {torch.bfloat16: "bf16", torch.float16: "fp16", torch.float32: "fp32"}
TRITON_TYPES = {torch.bfloat16: tl.bfloat16, torch.float16: tl.float16, torch.float32: tl.float32}

_VALUE_DTYPES = {element: dtype for dtype, element in PLAIN_ELEMENTS.items()} | {
    "e4m3": torch.float8_e4m3fn,
    "int8": torch.int8,
    "e2m1": torch.uint8,
}
_SCALE_DTYPES = {"exponent": torch.uint8, "e8m0": torch.uint8, "e4m3": torch.float8_e4m3fn}
_LARGEST = {"e4m3": 448.0, "int8": 127.0, "e2m1": 6.0}


@dataclasses.dataclass(frozen=True)
class Encoding:
    """Passed to kernels as one constexpr. Real value = value * scale / global scale."""

    element: Element
    block: int = 0
    scale: Scale = "none"
    scale_layout: ScaleLayout = ROW_MAJOR
    has_global_scale: bool = False
    amax_floor: float = 0.0

    @property
    def is_plain(self) -> bool:
        return self.element not in _LARGEST

    @property
    def has_scales(self) -> bool:
        return self.scale != "none"

    @property
    def has_exponent_scales(self) -> bool:
        return self.scale in ("exponent", "e8m0")

    @property
    def largest(self) -> float:
        return _LARGEST[self.element]

    @property
    def packing(self) -> int:
        """Elements per stored value."""
        return 2 if self.element == "e2m1" else 1

    @property
    def value_dtype(self) -> torch.dtype:
        return _VALUE_DTYPES[self.element]

    @property
    def scale_dtype(self) -> torch.dtype:
        return _SCALE_DTYPES.get(self.scale, torch.float32)

    @property
    def value_type(self) -> tl.dtype:
        """The type that kernels load and store values as."""
        return TRITON_TYPES.get(self.value_dtype, tl.uint8)

    @property
    def scale_type(self) -> tl.dtype:
        return TRITON_TYPES.get(self.scale_dtype, tl.uint8)

    @property
    def row_major(self) -> "Encoding":
        return dataclasses.replace(self, scale_layout=ROW_MAJOR)

    def value_bytes(self, width: int) -> int:
        """The bytes of one row's values."""
        return width // self.packing * self.value_dtype.itemsize

    def scale_columns(self, width: int) -> int:
        if not self.has_scales:
            return 0
        return 1 if self.block == WHOLE_ROW else ceil_div(width, self.block)

    def scale_bytes(self, width: int) -> int:
        """The bytes of one row's scales."""
        return self.scale_columns(width) * self.scale_dtype.itemsize

    def empty_scales(
        self, rows: int, width: int, device: torch.device, slots: tuple[int, ...] = ()
    ) -> torch.Tensor | None:
        if not self.has_scales:
            return None
        return self.scale_layout.empty(slots, rows, self.scale_columns(width), self.scale_dtype, device)

    def tile_columns(self, width: int, wanted: int) -> int:
        """A tile width near `wanted` that holds whole blocks, with at least 16 bytes of values and of scales."""
        if self.block == WHOLE_ROW:
            return max(power_of_two_above(width), 32)
        smallest = max(32, self.block * 16 // self.scale_dtype.itemsize)
        return max(min(wanted, power_of_two_above(width)), smallest)
