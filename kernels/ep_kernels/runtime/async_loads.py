"""How Gluon kernels load into shared memory: by a gather, or by TMA as boxes in rows of 128 swizzled bytes."""

import functools
import math
from typing import NamedTuple

import torch
from triton.experimental.gluon.language import NVMMASharedLayout
from triton.experimental.gluon.language.nvidia.hopper import async_copy, tma
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

# Triton 3.8 renamed both.
_NAME = "async_load" if hasattr(tma, "async_load") else "async_copy_global_to_shared"
load_box, gather = getattr(tma, _NAME), getattr(async_copy, _NAME)
_TYPE_NAMES = {torch.float8_e4m3fn: "fp8e4nv", torch.bfloat16: "bf16", torch.float16: "fp16", torch.int32: "i32"}


class _Memory(NamedTuple):
    """All that a descriptor asks of its tensor. This keeps no memory alive."""

    address: int
    dtype: torch.dtype

    def data_ptr(self) -> int:
        return self.address


@functools.cache
def _layout(dtype: torch.dtype, box: tuple[int, ...]) -> NVMMASharedLayout:
    return NVMMASharedLayout(128, 8 * dtype.itemsize, rank=len(box))


def tensor_map(address: int, dtype: torch.dtype, shape: tuple[int, ...], box: tuple[int, ...]) -> TensorDescriptor:
    """Of a contiguous tensor."""
    strides = [math.prod(shape[first:]) for first in range(1, len(shape) + 1)]
    return TensorDescriptor(_Memory(address, dtype), list(shape), strides, list(box), _layout(dtype, box))


@functools.cache
def tensor_map_type(dtype: torch.dtype, box: tuple[int, ...]) -> str:
    """What `load` is given for such a parameter, whose type an annotation can't state."""
    return f"tensordesc<{_TYPE_NAMES[dtype]}{list(box)},{_layout(dtype, box)!r}>"
