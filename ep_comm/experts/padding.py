"""Zero padding for backends whose kernels need aligned shapes. A padded channel's activation is zero."""

from collections.abc import Sequence

import torch
from torch.nn import functional


def fit(tensor: torch.Tensor, *sizes: int) -> torch.Tensor:
    """`tensor`, contiguous, with its last dimensions cut or zero-padded to `sizes`."""
    if tensor.shape[-len(sizes) :] == sizes:
        return tensor.contiguous()
    changes = [change for size, now in zip(sizes[::-1], tensor.shape[::-1], strict=False) for change in (0, size - now)]
    # Not every device pads fp8.
    stored = tensor.view(torch.uint8) if tensor.dtype.itemsize == 1 else tensor
    return functional.pad(stored, changes).contiguous().view(tensor.dtype)


def stack_outputs(tensors: Sequence[torch.Tensor], *sizes: int) -> torch.Tensor:
    """[experts, outputs, ...] tensors, each fitted to `sizes`, as one new tensor with the outputs end to end."""
    parts = [fit(tensor, *sizes) for tensor in tensors]
    return torch.cat([part.view(torch.uint8) for part in parts], dim=1).view(parts[0].dtype)
