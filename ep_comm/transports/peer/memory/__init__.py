"""Peer memory: each rank allocates a buffer, and learns an address for every rank's. Private."""

from collections.abc import Callable
from typing import Any

import torch

from ep_comm.data.errors import UnavailableError
from ep_comm.ranks.group import Group
from ep_comm.transports.peer.memory.base import PeerMemory
from ep_comm.transports.peer.memory.in_process import InProcessMemory
from ep_comm.transports.peer.memory.shared import SharedMemory
from ep_comm.transports.peer.memory.symmetric import SymmetricMemory

__all__: list[str] = []


def provider_for(group: Group, device: torch.device) -> type[PeerMemory]:
    if group.neighbours is not None:
        return InProcessMemory
    return SymmetricMemory if device.type == "cuda" else SharedMemory


def allocate(group: Group, size: int, device: torch.device) -> PeerMemory:
    """Collective. If it fails on one rank, it raises `UnavailableError` on all."""
    memory = provider_for(group, device)(group, device)
    try:
        handles = on_all_ranks(group, lambda: memory.allocate(size))
        on_all_ranks(group, lambda: memory.map_peers(handles))
    finally:
        memory.end_setup()
    return memory


def on_all_ranks(group: Group, attempt: Callable[[], Any]) -> list[Any]:
    """Every rank's result. Ranks go on together or not at all."""
    try:
        outcome = {"result": attempt()}
    except (OSError, RuntimeError, ImportError, MemoryError) as error:
        outcome = {"error": str(error).partition("\n")[0] or type(error).__name__}
    outcomes = group.exchange(outcome)
    for rank, reported in enumerate(outcomes):
        if "error" in reported:
            raise UnavailableError(f"rank {rank} could not set up peer memory: {reported['error']}")
    return [reported["result"] for reported in outcomes]
