"""How Gluon kernels load into shared memory: by a gather, or by TMA as boxes of e4m3 in rows of 128 swizzled bytes."""

import torch
from triton.experimental.gluon.language import NVMMASharedLayout
from triton.experimental.gluon.language.nvidia.hopper import async_copy, tma
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

# Triton 3.8 renamed both.
_NAME = "async_load" if hasattr(tma, "async_load") else "async_copy_global_to_shared"
load_box, gather = getattr(tma, _NAME), getattr(async_copy, _NAME)


def tensor_map(tensor: torch.Tensor, box: tuple[int, ...]) -> TensorDescriptor:
    return TensorDescriptor.from_tensor(tensor, list(box), NVMMASharedLayout(128, 8, rank=len(box)))


def tensor_map_type(box: tuple[int, ...]) -> str:
    """What `load` is given for such a parameter, whose type an annotation can't state."""
    return f"tensordesc<fp8e4nv{list(box)},{NVMMASharedLayout(128, 8, rank=len(box))!r}>"
