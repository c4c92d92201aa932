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
    def map_peers(self, handles: list[Any]) -> None:
        """Set `addresses`. Every rank has allocated by now."""

    def end_setup(self) -> None:  # noqa: B027
        """Drop what only the mapping needed."""
