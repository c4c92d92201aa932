"""What a peer-memory provider does."""

import abc
from typing import Any

import torch

from ep_comm.ranks.group import Group


class PeerMemory(abc.ABC):
    """A peer's buffer stays mapped until `unmap_peers`, even if its owner has closed or died."""

    buffer: torch.Tensor
    """This rank's own, as uint8. Its address never changes."""

    def __init__(self, group: Group, device: torch.device, is_alone: bool = False) -> None:
        """One that `is_alone` will never have a peer."""
        self.group, self.device, self.is_alone = group, device, is_alone

    @abc.abstractmethod
    def allocate(self, size: int) -> Any:
        """Put new memory behind `buffer`, and return what peers need to find it, as JSON.

        Whoever mapped the old memory can't reach the new.
        """

    @abc.abstractmethod
    def release(self) -> None:
        """Give up the memory behind `buffer`, which nothing may touch until the next `allocate`."""

    @abc.abstractmethod
    def map_peer(self, handle: Any) -> int:
        """The address of another rank's buffer. Needs no call from that rank, so it can't hang on one."""

    @abc.abstractmethod
    def unmap_peers(self) -> None: ...

    @abc.abstractmethod
    def end_setup(self) -> None:
        """Drop what only the mapping needed."""
