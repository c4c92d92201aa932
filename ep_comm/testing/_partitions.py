"""Splits one GPU's multiprocessors between virtual ranks, so that a waiting rank can't starve another."""

import functools
from typing import Any

import torch

from ep_comm.data.errors import UnavailableError
from ep_kernels.runtime.launch import multiprocessors

# Hopper hands out multiprocessors in eights.
_GRANULE = 8
# The driver's flag, whose enum has changed its name between releases of cuda-bindings.
_IGNORE_COSCHEDULING = 1


def _checked(result: tuple[Any, ...]) -> Any:
    status, *values = result
    if int(status):
        raise UnavailableError(f"could not split the GPU between virtual ranks: {status!r}")
    return values[0] if len(values) == 1 else values


@functools.cache
def partition(device: torch.device, count: int) -> tuple[list[torch.cuda.Stream], int]:
    """A stream for each of `count` ranks, each in a green context, and the multiprocessors of each."""
    from cuda.bindings import driver

    total = multiprocessors(device)
    if count > total // _GRANULE:
        raise UnavailableError(f"a GPU with {total} multiprocessors holds at most {total // _GRANULE} virtual ranks")
    torch.zeros(1, device=device)
    handle = _checked(driver.cuDeviceGet(device.index))
    whole = _checked(driver.cuDeviceGetDevResource(handle, driver.CUdevResourceType.CU_DEV_RESOURCE_TYPE_SM))
    # A split that respects thread-block clusters is preferred, but may not find enough parts.
    share = total // count // _GRANULE * _GRANULE
    for flags in (0, _IGNORE_COSCHEDULING):
        parts, found, _ = _checked(driver.cuDevSmResourceSplitByCount(count, whole, flags, share))
        if found >= count:
            break
    else:
        raise UnavailableError(f"the GPU splits into {found} parts of {share} multiprocessors, not {count}")
    streams: list[torch.cuda.Stream] = []
    for part in parts[:count]:
        description = _checked(driver.cuDevResourceGenerateDesc([part], 1))
        default_stream = driver.CUgreenCtxCreate_flags.CU_GREEN_CTX_DEFAULT_STREAM
        context = _checked(driver.cuGreenCtxCreate(description, handle, default_stream))
        stream = _checked(driver.cuGreenCtxStreamCreate(context, driver.CUstream_flags.CU_STREAM_NON_BLOCKING, 0))
        streams.append(torch.cuda.ExternalStream(int(stream), device))
    return streams, share
