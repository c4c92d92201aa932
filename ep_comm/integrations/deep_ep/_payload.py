"""Rows that the caller has quantized, or not. DeepEP moves them as bytes, while ep_comm's steps name a format."""

import dataclasses
from typing import Any

import torch

from ep_comm.data.errors import ArgumentError
from ep_comm.data.formats import encoding_of
from ep_comm.data.quantized import Quantized, describe
from ep_comm.integrations.deep_ep._arguments import check_shape
from ep_comm.protocol.step import as_bytes, from_bytes
from ep_kernels.numerics.encoding import PLAIN_ELEMENTS
from ep_kernels.numerics.sizes import ceil_div, round_up

Tokens = torch.Tensor | tuple[torch.Tensor, torch.Tensor]

_FP8 = torch.float8_e4m3fn
_BYTES = "fp8_tensor"
"""One byte an element and no scales, so it carries any bytes unchanged."""


@dataclasses.dataclass(slots=True)
class Payload:
    rows: torch.Tensor | Quantized
    format: str
    """In which the rows are to arrive."""
    values: torch.Tensor
    scales: torch.Tensor | None
    """Both as the caller gave them."""
    wants_columns: bool

    @classmethod
    def of(cls, x: Any, wants_columns: bool = False) -> "Payload":
        """With `wants_columns`, the scales arrive column-major, in columns that start at multiples of 16 bytes."""
        values, scales = x if isinstance(x, tuple) and len(x) == 2 else (x, None)
        check_shape("x", values, "tokens", "hidden")
        values = values.detach()
        if scales is None and values.dtype in PLAIN_ELEMENTS:
            return cls(values, "none", values, None, wants_columns)
        if scales is not None:
            check_shape("the scales in x", scales, len(values), "columns")
            if scales.element_size() != 4 or scales.device != values.device:
                raise ArgumentError(f"the scales in x must have 4 bytes each and be beside it, not {describe(scales)}")
            scales = scales.detach()
        rows = _in_a_format(values, scales)
        format = "fp8_block_column_major" if wants_columns and rows.format == "fp8_block" else rows.format
        return cls(rows, format, values, scales, wants_columns)

    @property
    def hidden(self) -> int:
        return (self.rows.values if isinstance(self.rows, Quantized) else self.rows).shape[1]

    @property
    def dtype(self) -> torch.dtype:
        """Of the results that will probably return."""
        return self.values.dtype if self.format == "none" else torch.bfloat16

    def as_given(self, arrived: Quantized) -> Tokens:
        values, scales = arrived.values, arrived.scales
        if self.scales is None:
            return values if self.format == "none" else _retyped(values, self.values.dtype)
        if scales is None:
            width = self.values.shape[1] * self.values.element_size()
            values, scales = as_bytes(values).tensor_split([width], dim=1)
            values, scales = from_bytes(values, self.values.dtype), from_bytes(scales, self.scales.dtype)
        elif scales.element_size() == 1:
            scales = _retyped(scales, self.scales.dtype)
        strides = (1, round_up(len(scales), 4)) if self.wants_columns else (scales.shape[1], 1)
        if scales.stride() != strides:
            scales = scales.new_empty_strided(scales.shape, strides).copy_(scales)
        return values, scales


def _retyped(rows: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """`view` alone refuses a tensor with no rows."""
    return as_bytes(rows).view(-1).view(dtype).view(len(rows), rows.shape[1] * rows.element_size() // dtype.itemsize)


def _in_a_format(values: torch.Tensor, scales: torch.Tensor | None) -> Quantized:
    """Known scales travel beside their rows, so the step also suits the combine. Others lengthen the rows."""
    hidden = values.shape[1]
    if scales is not None and values.dtype == _FP8:
        kind = scales.dtype, scales.shape[1]
        if kind == (torch.float32, ceil_div(hidden, 128)):
            return Quantized("fp8_block", values, scales)
        if kind == (torch.float32, 1):
            return Quantized("fp8_token", values, scales)
        if kind == (torch.int32, hidden / 128):
            return Quantized("mxfp8", values, _retyped(scales, encoding_of("mxfp8").scale_dtype))
        if kind == (torch.int32, ceil_div(hidden, 512)):
            return Quantized("fp8_block_ue8m0_packed", values, scales)
    stored = as_bytes(values) if scales is None else torch.cat((as_bytes(values), as_bytes(scales)), dim=1)
    return Quantized(_BYTES, stored.view(_FP8), None, stored.new_ones(1, dtype=torch.float32))
