"""Which of ep_comm's formats another library's rows are in, and their scales as a recording holds them."""

from typing import Any

import torch

from ep_comm.data.formats import encoding_of
from ep_kernels.numerics.encoding import PLAIN_ELEMENTS
from ep_kernels.numerics.scale_layout import COLUMN_MAJOR, PACKED
from ep_kernels.numerics.sizes import ceil_div

_PACKED = "fp8_block_ue8m0_packed"
_FP8 = torch.float8_e4m3fn


def promised_by(quant_config: Any) -> str | None:
    """The format that vLLM's `FusedMoEQuantConfig` promises to its experts, or None if there is no such format."""
    dtype, block = getattr(quant_config, "quant_dtype", None), getattr(quant_config, "block_shape", None)
    per_token = getattr(quant_config, "per_act_token_quant", False)
    if dtype is None:
        return "none"
    if dtype in ("nvfp4", "mxfp8"):
        return dtype + "_swizzled" * bool(getattr(quant_config, "is_scale_swizzled", True))
    if dtype == _FP8 and block is not None:
        return "fp8_block" if block[1] == 128 else None
    if dtype == _FP8:
        return "fp8_token" if per_token else "fp8_tensor"
    return "mxfp4" if dtype == "mxfp4" else "int8_token" if dtype == torch.int8 and per_token else None


def inferred(values: torch.Tensor, scales: torch.Tensor | None) -> str | None:
    """From types and shapes alone, for scales that have a row for each row of values."""
    if scales is None or scales.shape[:-1] != values.shape[:-1]:
        return "none" if values.dtype in PLAIN_ELEMENTS else None
    width, columns = values.shape[-1], scales.shape[-1]
    if scales.dtype == torch.float32:
        by_columns = {ceil_div(width, 128): "fp8_block", 1: "fp8_token"}
    elif scales.dtype == torch.int32:
        by_columns = {ceil_div(width, 128): "mxfp8", ceil_div(width, 512): "fp8_block"}
    else:
        by_columns = {width // 32: "mxfp8"} if scales.element_size() == 1 else {}
    if values.dtype == _FP8:
        return by_columns.get(columns)
    if values.dtype == torch.int8:
        return "int8_token" if by_columns.get(columns) == "fp8_token" else None
    return "mxfp4" if values.dtype == torch.uint8 and scales.element_size() == 1 and columns == width // 16 else None


def as_delivered(promised: str | None, values: torch.Tensor, scales: torch.Tensor | None) -> str | None:
    """A promise leaves some things open: who quantizes, whether scales are packed, and how many stand for a tensor."""
    if values.dtype in PLAIN_ELEMENTS:
        return "none"
    if promised is None or scales is None:
        return promised
    if scales.dtype == torch.int32:
        return {"fp8_block": _PACKED, "mxfp8": promised, "mxfp8_swizzled": promised}.get(promised)
    if promised in ("fp8_tensor", "fp8_token") and values.dim() == 3:
        return "fp8_token"
    if promised == "fp8_token" and scales.numel() == 1 and len(values) > 1:
        return "fp8_tensor"
    return None if promised.startswith("nvfp4") and values.dim() == 3 else promised


def names_its_memory(format: str) -> bool:
    """Whether a kernel that expects `format` reads its scales by address, whatever their strides say."""
    return encoding_of(format).scale_layout in (COLUMN_MAJOR, PACKED)


def has_powers_of_two(scales: torch.Tensor) -> bool:
    return scales.dtype == torch.float32 and scales.numel() > 0 and bool((torch.frexp(scales).mantissa == 0.5).all())


def stored(
    format: str, batch_shape: tuple[int, ...], scales: torch.Tensor | None, global_scale: torch.Tensor | None
) -> tuple[torch.Tensor | None, torch.Tensor | None]:
    """The scales and the global scale of rows of `batch_shape`, from contiguous copies of what the library gave."""
    encoding = encoding_of(format)
    if not encoding.has_global_scale:
        global_scale = None
    elif not encoding.has_scales and scales is not None:
        global_scale, scales = 1 / scales.float(), None
    global_scale = None if global_scale is None else global_scale.float().reshape(-1)[:1]
    if scales is None:
        return None, global_scale
    if format == _PACKED and scales.dim() > 1:
        scales = torch.nn.functional.pad(scales, (0, 0, 0, -scales.shape[-2] % 4)).mT.flatten()
    elif format == "fp8_token" and len(batch_shape) == 2:
        scales = scales.reshape(-1, *scales.shape[-2:] or (1, 1)).expand(*batch_shape, 1)
    elif format != _PACKED and encoding.scale_dtype.itemsize == 1 and scales.dtype != torch.float32:
        scales = scales.view(torch.uint8).view(encoding.scale_dtype)
    return scales, global_scale


def typed(values: torch.Tensor, format: str) -> torch.Tensor:
    """Libraries hold one-byte values in whatever type their transport takes."""
    wanted = encoding_of(format).value_dtype
    return values.view(wanted) if values.element_size() == wanted.itemsize == 1 else values


def row_major(format: str, width: int, scales: torch.Tensor) -> torch.Tensor:
    """Scales that `inferred` understood, with one element for each."""
    encoding = encoding_of(format)
    if encoding.scale_dtype.itemsize > 1:
        return scales
    return scales.view(torch.uint8)[:, : encoding.scale_columns(width * encoding.packing)].view(encoding.scale_dtype)
