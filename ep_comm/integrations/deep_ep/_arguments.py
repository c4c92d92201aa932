"""Checks of what must be known before a communicator can be chosen. The communicator checks the rest."""

from typing import Any

import torch

from ep_comm.data.errors import ArgumentError
from ep_comm.data.quantized import describe


def check_shape(name: str, value: Any, *sizes: int | str) -> None:
    """A string in `sizes` names a dimension that may have any size."""
    fits = isinstance(value, torch.Tensor) and value.dim() == len(sizes)
    if not fits or any(isinstance(size, int) and size != got for size, got in zip(sizes, value.shape, strict=True)):
        raise ArgumentError(f"{name} must be a tensor of shape [{', '.join(map(str, sizes))}], not {describe(value)}")


def refuse(call: str, **options: Any) -> None:
    """Raise if any of `options`, which ep_comm lacks, is switched on."""
    wanted = [name for name, value in options.items() if value is not None and value is not False]
    if wanted:
        raise ArgumentError(f"ep_comm's DeepEP API does not support {', '.join(wanted)} in {call}")
