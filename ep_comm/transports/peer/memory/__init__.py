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


def provider_for(group: Group, device: torch.device) -> type[PeerMemory]:
    if group.neighbours is not None:
        return InProcessMemory
    return CudaMemory if device.type == "cuda" else SharedMemory


def allocate(group: Group, size: int, device: torch.device) -> PeerMemory:
    """Collective. If it fails on one rank, it raises `UnavailableError` on all."""
    memory = provider_for(group, device)(group, device)
    if isinstance(memory, CudaMemory):
        # The driver can't take what PyTorch's allocator has cached.
        torch.cuda.empty_cache()
    try:
        handles = on_all_ranks(group, lambda: memory.allocate(size))
        on_all_ranks(group, lambda: memory.map_peers(handles))
    finally:
        memory.end_setup()
    return memory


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
