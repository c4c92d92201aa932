"""Peer memory for GPU processes: PyTorch symmetric memory."""

from typing import Any

import torch

from ep_comm.memory.base import PeerMemory


class SymmetricMemory(PeerMemory):
    def allocate(self, size: int) -> None:
        from torch._C._distributed_c10d import _SymmetricMemory

        # Not `_symmetric_memory.empty`: its pool may hand back a block that an earlier group's ranks still write to.
        torch.cuda.empty_cache()
        self.buffer = _SymmetricMemory.empty_strided_p2p((size,), (1,), torch.uint8, self.device)

    def map_peers(self, handles: list[Any]) -> None:
        from torch.distributed import _symmetric_memory

        assert self.group.process_group is not None
        with torch.cuda.device(self.device):
            self._handle = _symmetric_memory.rendezvous(self.buffer, self.group.process_group)
        self.addresses = list(self._handle.buffer_ptrs)
