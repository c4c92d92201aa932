"""Peer memory for ranks inside one process: plain tensors."""

import torch

from ep_comm.ranks.group import Group
from ep_comm.transports.peer.memory.base import PeerMemory


class InProcessMemory(PeerMemory):
    def __init__(self, group: Group, device: torch.device) -> None:
        super().__init__(group, device)
        assert group.neighbours is not None
        self._offered, self._key, self._buffers = group.neighbours, group.members[group.rank], list[torch.Tensor]()

    def allocate(self, size: int) -> int:
        """Always the same memory, so a rank that is dropped must be cut off in another way."""
        if not hasattr(self, "buffer"):
            self.buffer = torch.empty(size, dtype=torch.uint8, device=self.device)
        self._offered[self._key] = self.buffer
        return self._key

    def release(self) -> None:
        """A tensor can't come back at the same address."""

    def map_peer(self, handle: int) -> int:
        self._buffers.append(self._offered[handle])
        return self._buffers[-1].data_ptr()

    def unmap_peers(self) -> None:
        self._buffers.clear()

    def end_setup(self) -> None:
        self._offered.pop(self._key, None)
