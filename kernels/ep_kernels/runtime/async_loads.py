"""The descriptors with which Gluon kernels copy boxes of e4m3 values by TMA, in rows of 128 swizzled bytes."""

import torch
from triton.experimental.gluon.language import NVMMASharedLayout
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor


def tensor_map(tensor: torch.Tensor, box: tuple[int, ...]) -> TensorDescriptor:
    return TensorDescriptor.from_tensor(tensor, list(box), NVMMASharedLayout(128, 8, rank=len(box)))


def tensor_map_type(box: tuple[int, ...]) -> str:
    """What `load` is given for such a parameter, whose type an annotation can't state."""
    return f"tensordesc<fp8e4nv{list(box)},{NVMMASharedLayout(128, 8, rank=len(box))!r}>"
