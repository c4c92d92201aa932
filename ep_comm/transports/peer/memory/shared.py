"""Peer memory for CPU processes: shared-memory files that have no name.

Peers open a file through its owner's /proc entry, which only the same user may do. With no name to unlink, nothing
is left behind, however a process ends.
"""

import mmap
import os
from typing import Any

import torch

from ep_comm.transports.peer.memory.base import PeerMemory


def _map(descriptor: int) -> torch.Tensor:
    return torch.frombuffer(mmap.mmap(descriptor, 0), dtype=torch.uint8)


class SharedMemory(PeerMemory):
    _descriptor: int | None = None

    def allocate(self, size: int) -> tuple[str, int]:
        self._descriptor = os.memfd_create("ep_comm")
        os.fchmod(self._descriptor, 0o600)
        os.ftruncate(self._descriptor, size)
        self.buffer = _map(self._descriptor)
        return f"/proc/{os.getpid()}/fd/{self._descriptor}", os.fstat(self._descriptor).st_ino

    def map_peers(self, handles: list[Any]) -> None:
        self._buffers = []
        for rank, (path, inode) in enumerate(handles):
            if os.stat(path).st_ino != inode:
                raise OSError(f"{path} is not rank {rank}'s buffer; are the ranks in different PID namespaces?")
            with open(path, "r+b") as file:
                self._buffers.append(self.buffer if rank == self.group.rank else _map(file.fileno()))
        self.addresses = [buffer.data_ptr() for buffer in self._buffers]

    def end_setup(self) -> None:
        if self._descriptor is not None:
            os.close(self._descriptor)
