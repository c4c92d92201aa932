"""Peer memory for GPU processes, from the CUDA driver's virtual memory calls.

Where the machine has an NVLink fabric that spans hosts, a buffer is shared by a fabric handle. Elsewhere it is shared
by a file descriptor, which reaches the processes of one host. Unlike PyTorch's symmetric memory, no call here waits for
another rank, so a pair that can't map fails by itself.
"""

import contextlib
import ctypes
import functools
import os
import threading
import weakref
from collections.abc import Iterator
from typing import Any

import torch

from ep_comm.transports.peer.memory.base import PeerMemory
from ep_comm.transports.peer.memory.descriptors import Offer, fetch
from ep_kernels.numerics.sizes import round_up
from ep_kernels.runtime.driver import call, driver

_FABRIC_HANDLE_BYTES = 64
_unused: list[tuple[torch.device, int, int]] = []
"""Mappings that were dropped during a graph capture, when nothing may wait for the device."""
_unused_lock = threading.RLock()


def _handle_type(fabric: bool) -> Any:
    types = driver().CUmemAllocationHandleType
    return types.CU_MEM_HANDLE_TYPE_FABRIC if fabric else types.CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR


def _locate(description: Any, device: torch.device) -> Any:
    description.location.type = driver().CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
    description.location.id = device.index
    return description


@contextlib.contextmanager
def _released(allocation: Any) -> Iterator[Any]:
    """The driver keeps the memory for as long as any process maps it."""
    try:
        yield allocation
    finally:
        call("cuMemRelease", allocation)


def _create(size: int, device: torch.device, fabric: bool, is_shared: bool = True) -> tuple[Any, int]:
    """An allocation, and its size after rounding."""
    wanted = _locate(driver().CUmemAllocationProp(), device)
    wanted.type = driver().CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
    if is_shared:
        wanted.requestedHandleTypes = _handle_type(fabric)
    recommended = driver().CUmemAllocationGranularity_flags.CU_MEM_ALLOC_GRANULARITY_RECOMMENDED
    size = round_up(size, int(call("cuMemGetAllocationGranularity", wanted, recommended)))
    return call("cuMemCreate", size, wanted, 0), size


def _export_to_fabric(allocation: Any) -> str:
    handle = call("cuMemExportToShareableHandle", allocation, _handle_type(fabric=True), 0)
    return ctypes.string_at(handle.getPtr(), _FABRIC_HANDLE_BYTES).hex()


def _import_from_fabric(handle: str) -> Any:
    return call("cuMemImportFromShareableHandle", bytes.fromhex(handle), _handle_type(fabric=True))


@functools.cache
def _has_fabric(device: torch.device) -> bool:
    """GPUs that support fabric handles still refuse them unless the IMEX service runs, so try one."""
    try:
        with _released(_create(1, device, fabric=True)[0]) as allocation:
            call("cuMemRelease", _import_from_fabric(_export_to_fabric(allocation)))
    except RuntimeError:
        return False
    return True


def _unmap(process: int, device: torch.device, address: int, size: int) -> None:
    if os.getpid() != process:
        return
    # After a fatal CUDA error every call fails, and the memory goes with the process.
    with _unused_lock, contextlib.suppress(RuntimeError):
        _unused.append((device, address, size))
        while _unused and not torch.cuda.is_current_stream_capturing():
            device, address, size = _unused.pop()
            # Unlike PyTorch's allocator, the driver doesn't wait for the kernels that use the memory.
            torch.cuda.synchronize(device)
            driver().cuMemUnmap(address, size)
            call("cuMemAddressFree", address, size)


class _Mapping:
    """A range of this process's addresses, until the last reference goes. A tensor made from it holds one."""

    def __init__(self, allocation: Any, size: int, device: torch.device) -> None:
        self.address, self._size, self._device = int(call("cuMemAddressReserve", size, 0, 0, 0)), size, device
        weakref.finalize(self, _unmap, os.getpid(), device, self.address, size).atexit = False
        self._is_filled = False
        self.fill(allocation)
        self.__cuda_array_interface__ = {
            "shape": (size,),
            "typestr": "|u1",
            "data": (self.address, False),
            "version": 2,
        }

    def fill(self, allocation: Any) -> None:
        call("cuMemMap", self.address, self._size, 0, allocation, 0)
        self._is_filled = True
        access = _locate(driver().CUmemAccessDesc(), self._device)
        access.flags = driver().CUmemAccess_flags.CU_MEM_ACCESS_FLAGS_PROT_READWRITE
        call("cuMemSetAccess", self.address, self._size, [access], 1)

    def empty(self) -> None:
        if self._is_filled:
            torch.cuda.synchronize(self._device)
            call("cuMemUnmap", self.address, self._size)
            self._is_filled = False


class CudaMemory(PeerMemory):
    _offer: Offer | None = None
    _own: _Mapping | None = None
    _peers: tuple[_Mapping, ...] = ()

    @contextlib.contextmanager
    def _current(self) -> Iterator[None]:
        with torch.cuda.device(self.device):
            # A runtime call gives this thread the context that the driver's calls need.
            torch.cuda.mem_get_info()
            yield

    def allocate(self, size: int) -> dict[str, Any] | None:
        # First, since a server leaves no room for both.
        self.release()
        with self._current():
            fabric = not self.is_alone and _has_fabric(self.device)
            allocation, rounded = _create(size, self.device, fabric, is_shared=not self.is_alone)
            with _released(allocation):
                if self._own is None:
                    self._own = _Mapping(allocation, rounded, self.device)
                    self.buffer = torch.as_tensor(self._own, device=self.device)[:size]
                else:
                    self._own.fill(allocation)
                if self.is_alone:
                    return None
                if fabric:
                    return {"size": rounded, "fabric": _export_to_fabric(allocation)}
                self._offer = Offer(int(call("cuMemExportToShareableHandle", allocation, _handle_type(fabric), 0)))
                return {"size": rounded, "socket": self._offer.name}

    def release(self) -> None:
        if self._own is not None:
            with self._current():
                self._own.empty()

    def map_peer(self, handle: dict[str, Any]) -> int:
        with self._current():
            if "fabric" in handle:
                allocation = _import_from_fabric(handle["fabric"])
            else:
                with fetch(handle["socket"], self.group.setup_timeout.total_seconds()) as descriptor:
                    allocation = call("cuMemImportFromShareableHandle", descriptor, _handle_type(fabric=False))
            with _released(allocation):
                self._peers += (_Mapping(allocation, handle["size"], self.device),)
        return self._peers[-1].address

    def unmap_peers(self) -> None:
        self._peers = ()

    def end_setup(self) -> None:
        if self._offer is not None:
            self._offer.close()
            self._offer = None
