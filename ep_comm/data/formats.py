"""The registry of activation formats. A name fixes the element type, block size, scale type and scale layout."""

import dataclasses
import functools

import torch

from ep_comm.data.errors import ArgumentError, UnavailableError
from ep_kernels.numerics.encoding import PLAIN_ELEMENTS, WHOLE_ROW, Encoding
from ep_kernels.numerics.scale_layout import COLUMN_MAJOR, PACKED, SWIZZLED
from ep_kernels.runtime.launch import INTERPRETER, architecture

_FP8_BLOCK = Encoding("e4m3", 128, "fp32", amax_floor=1e-10)
_UE8M0 = dataclasses.replace(_FP8_BLOCK, scale="fp32_pow2")
_MXFP8 = Encoding("e4m3", 32, "e8m0")
_MXFP4 = Encoding("e2m1", 32, "e8m0")
_NVFP4 = Encoding("e2m1", 16, "e4m3", has_global_scale=True)

# None stands for the caller's own dtype. Append only: a format's position is its code in step headers.
_REGISTRY: dict[str, Encoding | None] = {
    "none": None,
    "fp8_tensor": Encoding("e4m3", has_global_scale=True),
    "fp8_token": Encoding("e4m3", WHOLE_ROW, "fp32", amax_floor=1 / 512),
    "fp8_block": _FP8_BLOCK,
    "fp8_block_ue8m0": _UE8M0,
    "int8_token": Encoding("int8", WHOLE_ROW, "fp32", amax_floor=1e-10),
    "mxfp8": _MXFP8,
    "mxfp8_swizzled": dataclasses.replace(_MXFP8, scale_layout=SWIZZLED),
    "mxfp4": _MXFP4,
    "mxfp4_swizzled": dataclasses.replace(_MXFP4, scale_layout=SWIZZLED),
    "nvfp4": _NVFP4,
    "nvfp4_swizzled": dataclasses.replace(_NVFP4, scale_layout=SWIZZLED),
    "fp8_block_column_major": dataclasses.replace(_FP8_BLOCK, scale_layout=COLUMN_MAJOR),
    "fp8_block_ue8m0_column_major": dataclasses.replace(_UE8M0, scale_layout=COLUMN_MAJOR),
    "fp8_block_ue8m0_packed": dataclasses.replace(_UE8M0, scale="exponent", scale_layout=PACKED),
}

FORMATS: tuple[str, ...] = tuple(_REGISTRY)
OLDEST_ARCHITECTURE = 80


def encoding_of(format: str, dtype: torch.dtype = torch.bfloat16) -> Encoding:
    """The fields of `format`. `dtype` matters to the unquantized format alone."""
    if not isinstance(format, str) or format not in _REGISTRY:
        raise ArgumentError(f"unknown format {format!r}; the formats are {', '.join(FORMATS)}")
    return _REGISTRY[format] or _plain_encoding(dtype)


@functools.cache
def _plain_encoding(dtype: torch.dtype) -> Encoding:
    if dtype not in PLAIN_ELEMENTS:
        raise ArgumentError(f"unquantized activations must be bfloat16, float16 or float32, not {dtype}")
    return Encoding(PLAIN_ELEMENTS[dtype])


def check_format(format: str, width: int, device: torch.device) -> None:
    """Refuse a format that can't hold rows of `width` elements, or can't run on `device`."""
    if width % encoding_of(format).packing:
        raise ArgumentError(f"format {format!r} packs two elements in a byte, so the width must be even, not {width}")
    sm = architecture(device)
    if sm != INTERPRETER and sm < OLDEST_ARCHITECTURE:
        raise UnavailableError(f"format {format!r} needs a GPU of sm_{OLDEST_ARCHITECTURE} or later, not sm_{sm}")
