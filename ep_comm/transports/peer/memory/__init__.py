"""Peer memory: each rank allocates a buffer, and learns an address for every rank's. Private."""

from collections.abc import Callable
from typing import Any

import torch

from ep_comm.data.errors import UnavailableError
from ep_comm.ranks.group import Group
from ep_comm.transports.peer.memory.base import PeerMemory
from ep_comm.transports.peer.memory.cuda import CudaMemory
from ep_comm.transports.peer.memory.in_process import InProcessMemory
from ep_comm.transports.peer.memory.shared import SharedMemory

__all__: list[str] = []


def provider_for(group: Group, device: torch.device, ranks: int) -> PeerMemory:
    """For so many `ranks`, of which `group` has those that aren't lost."""
    if group.is_virtual:
        return InProcessMemory(group, device)
    return (CudaMemory if device.type == "cuda" else SharedMemory)(group, device, is_alone=ranks == 1)


def share(memory: PeerMemory, group: Group, size: int) -> list[int]:
    """Collective: the address of each rank's new buffer. A failure raises `UnavailableError` on all ranks."""
    memory.group, addresses = group, list[int]()
    if isinstance(memory, CudaMemory):
        # The driver can't take what PyTorch's allocator has cached.
        torch.cuda.empty_cache()

    def map_all() -> None:
        for rank, handle in enumerate(handles):
            addresses.append(memory.buffer.data_ptr() if rank == group.rank else memory.map_peer(handle))

    try:
        handles = on_all_ranks(group, lambda: memory.allocate(size))
        on_all_ranks(group, map_all)
    finally:
        memory.end_setup()
    return addresses


def outcome_of(attempt: Callable[[], Any]) -> dict[str, Any]:
    """Its "result", or its "error" in words."""
    try:
        return {"result": attempt()}
    except (OSError, RuntimeError, ImportError, MemoryError) as error:
        return {"error": str(error).partition("\n")[0] or type(error).__name__}


def on_all_ranks(group: Group, attempt: Callable[[], Any]) -> list[Any]:
    """Every rank's result. Ranks go on together or not at all."""
    outcomes = group.exchange(outcome_of(attempt))
    for rank, reported in zip(group.members, outcomes, strict=True):
        if "error" in reported:
            raise UnavailableError(f"rank {rank} could not set up peer memory: {reported['error']}")
    return [reported["result"] for reported in outcomes]
