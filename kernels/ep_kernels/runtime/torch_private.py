"""The private torch API that the project relies on."""

import functools

import torch


@functools.lru_cache(maxsize=4096)
def _dense(shape: tuple[int, ...]) -> tuple[tuple[int, ...], tuple[int, ...]]:
    model = torch.empty(shape, device="meta")
    return tuple(model.shape), model.stride()


def empty(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """`torch.empty`, for the tensors of every step. Inductor's way to the allocator skips torch's dispatcher."""
    if device.type == "cuda" and device.index == torch._C._cuda_getDevice():
        return torch._C._dynamo.guards._empty_strided_cuda(*_dense(shape), dtype)  # type: ignore[attr-defined]
    return torch.empty(shape, dtype=dtype, device=device)


def grouped_mm(x: torch.Tensor, weights: torch.Tensor, ends: torch.Tensor) -> torch.Tensor:
    """Rows `ends[g - 1]` to `ends[g]` of `x`, times `weights[g]`."""
    return torch._grouped_mm(x, weights, ends)


def scaled_grouped_mm(
    x: torch.Tensor, weights: torch.Tensor, row_scales: torch.Tensor, column_scales: torch.Tensor, ends: torch.Tensor
) -> torch.Tensor:
    """`grouped_mm` from fp8 to bf16."""
    return torch._scaled_grouped_mm(x, weights, row_scales, column_scales, ends, out_dtype=torch.bfloat16)


def write_count(tensor: torch.Tensor) -> int | None:
    """Grows with each write in place. None for an inference tensor, which doesn't count them."""
    return None if tensor.is_inference() else tensor._version
