"""Gloo and NCCL backends outside torch's registry of groups, whose API differs between releases of torch."""

import datetime
from typing import Any

import torch
import torch.distributed as dist


def lazy_nccl_options(timeout: datetime.timedelta) -> Any:
    """For a backend that connects in its first collective. From torch 2.15 the default is to connect at once."""
    options = dist.ProcessGroupNCCL.Options()
    options._timeout = timeout
    if hasattr(options, "lazy_init"):
        options.lazy_init = True
    return options


def nccl_backend(store: dist.Store, rank: int, size: int, device: torch.device, timeout: datetime.timedelta) -> Any:
    """Not yet connected."""
    backend: Any = dist.ProcessGroupNCCL
    # Without a device, the class of torch 2.16 would guess one from the rank. The older class takes its tensors'.
    where = (device,) if backend is getattr(dist, "ProcessGroupNCCL2", None) else ()
    return backend(store, rank, size, lazy_nccl_options(timeout), *where)


def all_gather(backend: Any, output: torch.Tensor, source: torch.Tensor) -> dist.Work:
    return _public_or_private(backend, "all_gather_single", "_allgather_base")(output, source)


def gather_in_group(group: dist.ProcessGroup, output: torch.Tensor, source: torch.Tensor, waits: bool) -> None:
    """On a group of the caller's. With `waits`, the current stream waits for it."""
    gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
    gather(output, source, group=group, async_op=not waits)


def reduce_scatter(backend: Any, output: torch.Tensor, source: torch.Tensor) -> dist.Work:
    return _public_or_private(backend, "reduce_scatter_single", "_reduce_scatter_base")(output, source)


def _public_or_private(backend: Any, public: str, private: str) -> Any:
    return getattr(backend, public, None) or getattr(backend, private)
