"""Peer memory for ranks inside one process: plain tensors."""

from typing import Any

import torch

from ep_comm.transports.peer.memory.base import PeerMemory


class InProcessMemory(PeerMemory):
    def allocate(self, size: int) -> None:
        assert self.group.neighbours is not None
        self.buffer = self.group.neighbours[self.group.rank] = torch.empty(size, dtype=torch.uint8, device=self.device)

    def map_peers(self, handles: list[Any]) -> None:
        assert self.group.neighbours is not None
        self._buffers = [self.group.neighbours[rank] for rank in range(self.group.size)]
        self.addresses = [buffer.data_ptr() for buffer in self._buffers]

    def end_setup(self) -> None:
        assert self.group.neighbours is not None
        self.group.neighbours.pop(self.group.rank, None)
