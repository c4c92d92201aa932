"""Peer memory for CPU processes: shared-memory files with no name, so nothing is left, however a process ends."""

import mmap
import os

import torch

from ep_comm.transports.peer.memory.base import PeerMemory
from ep_comm.transports.peer.memory.descriptors import Offer, fetch


def _map(descriptor: int) -> torch.Tensor:
    return torch.frombuffer(mmap.mmap(descriptor, 0), dtype=torch.uint8)


class SharedMemory(PeerMemory):
    _offer: Offer | None = None

    def allocate(self, size: int) -> str:
        descriptor = os.memfd_create("ep_comm")
        self._offer = Offer(descriptor)
        os.fchmod(descriptor, 0o600)
        os.ftruncate(descriptor, size)
        self.buffer, self._buffers = _map(descriptor), list[torch.Tensor]()
        return self._offer.name

    def map_peer(self, handle: str) -> int:
        with fetch(handle, self.group.setup_timeout.total_seconds()) as descriptor:
            self._buffers.append(_map(descriptor))
        return self._buffers[-1].data_ptr()

    def end_setup(self) -> None:
        if self._offer is not None:
            self._offer.close()
