"""What a peer-memory provider does."""

import abc
from typing import Any

import torch

from ep_comm.ranks.group import Group


class PeerMemory(abc.ABC):
    """Every rank's buffer stays mapped as long as this object lives, even if its owner has closed or died."""

    buffer: torch.Tensor
    """This rank's own, as uint8."""
    addresses: list[int]

    def __init__(self, group: Group, device: torch.device) -> None:
        self.group, self.device = group, device

    @abc.abstractmethod
    def allocate(self, size: int) -> Any:
        """Set `buffer`, and return what peers need to find it, as JSON."""

    @abc.abstractmethod
    def map_peer(self, handle: Any) -> int:
        """The address of another rank's buffer. Needs no call from that rank, so it can't hang on one."""

    def map_peers(self, handles: list[Any]) -> None:
        """Set `addresses`. Every rank has allocated by now."""
        self.addresses = [
            self.buffer.data_ptr() if rank == self.group.rank else self.map_peer(handle)
            for rank, handle in enumerate(handles)
        ]

    @abc.abstractmethod
    def end_setup(self) -> None:
        """Drop what only the mapping needed."""
