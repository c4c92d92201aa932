"""Peer memory for GPU processes: PyTorch symmetric memory."""

from typing import Any

import torch

from ep_comm.transports.peer.memory.base import PeerMemory


class SymmetricMemory(PeerMemory):
    # PyTorch numbers its rendezvous per process, and hangs if the ranks of a group have had different numbers.
    _rendezvous_count = 0

    def allocate(self, size: int) -> int:
        from torch._C._distributed_c10d import _SymmetricMemory

        # Not `_symmetric_memory.empty`: its pool may hand back a block that an earlier group's ranks still write to.
        torch.cuda.empty_cache()
        self.buffer = _SymmetricMemory.empty_strided_p2p((size,), (1,), torch.uint8, self.device)
        return SymmetricMemory._rendezvous_count

    def map_peers(self, handles: list[Any]) -> None:
        from torch.distributed import _symmetric_memory

        assert self.group.process_group is not None
        if len(set(handles)) > 1:
            raise RuntimeError(f"PyTorch needs all ranks to have mapped peer memory equally often, not {handles} times")
        SymmetricMemory._rendezvous_count += 1
        with torch.cuda.device(self.device):
            self._handle = _symmetric_memory.rendezvous(self.buffer, self.group.process_group)
        self.addresses = list(self._handle.buffer_ptrs)
