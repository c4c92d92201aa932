"""Peer memory for CPU processes: shared-memory files with no name, so nothing is left, however a process ends."""

import ctypes
import mmap
import os

import torch

from ep_comm.transports.peer.memory.base import PeerMemory
from ep_comm.transports.peer.memory.descriptors import Offer, fetch

_MAP_FIXED = 0x10


def _map(descriptor: int) -> torch.Tensor:
    return torch.frombuffer(mmap.mmap(descriptor, 0), dtype=torch.uint8)


def _map_over(buffer: torch.Tensor, flags: int, descriptor: int) -> None:
    """Python's own mmap can't be given an address."""
    place, access = (ctypes.c_void_p(buffer.data_ptr()), ctypes.c_size_t(len(buffer))), mmap.PROT_READ | mmap.PROT_WRITE
    call = ctypes.CDLL(None, use_errno=True).mmap
    call.restype = ctypes.c_ssize_t
    if call(*place, access, flags | _MAP_FIXED, descriptor, ctypes.c_long(0)) == -1:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


class SharedMemory(PeerMemory):
    _offer: Offer | None = None
    _peers: tuple[torch.Tensor, ...] = ()

    def allocate(self, size: int) -> str | None:
        if not hasattr(self, "buffer"):
            self.buffer = torch.frombuffer(mmap.mmap(-1, size, mmap.MAP_PRIVATE), dtype=torch.uint8)
        if self.is_alone:
            return None
        descriptor = os.memfd_create("ep_comm")
        self._offer = Offer(descriptor)
        os.fchmod(descriptor, 0o600)
        os.ftruncate(descriptor, size)
        _map_over(self.buffer, mmap.MAP_SHARED, descriptor)
        return self._offer.name

    def release(self) -> None:
        _map_over(self.buffer, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS, -1)

    def map_peer(self, handle: str) -> int:
        with fetch(handle, self.group.setup_timeout.total_seconds()) as descriptor:
            self._peers += (_map(descriptor),)
        return self._peers[-1].data_ptr()

    def unmap_peers(self) -> None:
        self._peers = ()

    def end_setup(self) -> None:
        if self._offer is not None:
            self._offer.close()
            self._offer = None
