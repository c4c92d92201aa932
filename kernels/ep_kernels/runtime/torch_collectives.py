"""What a gloo or NCCL backend outside torch's registry of groups offers only under private names."""

import datetime
from typing import Any

import torch
import torch.distributed as dist


def nccl_options(timeout: datetime.timedelta) -> Any:
    options = dist.ProcessGroupNCCL.Options()
    options._timeout = timeout
    return options


def set_timeout(backend: Any, timeout: datetime.timedelta) -> None:
    backend._set_default_timeout(timeout)


def all_gather(backend: Any, output: torch.Tensor, source: torch.Tensor) -> dist.Work:
    return backend._allgather_base(output, source)


def reduce_scatter(backend: Any, output: torch.Tensor, source: torch.Tensor) -> dist.Work:
    return backend._reduce_scatter_base(output, source)
