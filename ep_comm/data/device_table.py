"""A placement's table as steps read it on the device, which is also where a stale CUDA graph is caught.

A replay runs no Python, so it can't be refused. But every step reads a table, and each layer has a copy of its own.
While what a graph was captured for no longer holds, its copy routes no pick and has a fingerprint that faults the step.
"""

from collections.abc import Callable, Hashable

import torch

from ep_kernels.comm.layout import STALE_TABLE, TABLE_ROWS, TABLE_START


def is_capturing(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


class DeviceTable:
    """Its memory never moves, so captured graphs follow."""

    def __init__(self, experts: int, device: torch.device, keep: Callable[["DeviceTable"], None]) -> None:
        """`keep` is to keep the table alive, and to go on calling `follow`."""
        start = TABLE_START.value // 4
        with torch.inference_mode(False):
            self._memory = torch.empty(start + (TABLE_ROWS + 1) * experts, dtype=torch.int32, device=device)
            self.fingerprint, self.row_mask = self._memory[:2].view(torch.int64), self._memory[2:3]
            self.places = self._memory[start:-experts].view(TABLE_ROWS, experts)
            self.own_places = self._memory[-experts:]
        self.address, self._keep = self._memory.data_ptr(), keep
        self.on_stale: Callable[[], None] | None = None
        self.is_captured = self._is_stale = self._is_retired = False
        self._slots: dict[Hashable, tuple[int, ...]] = {}
        self._needed: frozenset[int] = frozenset()

    def __deepcopy__(self, memo: object) -> "DeviceTable":
        """A batch points here, and its copy must not take the communicator along."""
        return self

    def __reduce__(self) -> tuple[type[None], tuple[()]]:
        """A batch that is saved has no table."""
        return type(None), ()

    def note_capture(self) -> None:
        self.is_captured = True
        self._keep(self)

    def follow(self, words: torch.Tensor, own: tuple[int, ...], served: frozenset[int]) -> None:
        """Take a new table, in which this rank has the experts `own`, and all ranks together have `served`."""
        self._words, self._own, self._served = words, own, served
        self._review(has_changed=True)

    def write_again(self) -> None:
        """For memory whose contents a server has discarded."""
        self._review(has_changed=True)

    def expect_slots(self, weights: Hashable, experts: tuple[int, ...]) -> None:
        """A graph runs `weights` on the batches of this table, and their slots hold `experts`."""
        self._slots[weights] = experts
        self._review()

    def expect_served(self, experts: frozenset[int]) -> None:
        """A graph counts on some rank to serve each of `experts`."""
        self._needed |= experts
        self._review()

    def retire(self) -> None:
        self._is_retired = self.is_captured
        self._review()

    def _review(self, has_changed: bool = False) -> None:
        is_stale = self._is_retired or not self._needed <= self._served
        is_stale |= any(slots != self._own for slots in self._slots.values())
        if not has_changed and is_stale == self._is_stale:
            return
        self._is_stale = is_stale
        if not is_stale:
            self._memory.copy_(self._words)
            return
        words = torch.full_like(self._words, -1)
        words[: TABLE_START.value // 4].view(torch.int64).copy_(torch.tensor([STALE_TABLE.value, 0], device="cpu"))
        self._memory.copy_(words)
        if self.on_stale is not None:
            self.on_stale()


class TableHolder:
    """The table for a caller's next steps. One that goes stale is left to its graphs, and another takes its place."""

    def __init__(self, new_table: Callable[[], DeviceTable]) -> None:
        self._new_table, self._earlier = new_table, list[DeviceTable]()
        self._take_new()

    def retire(self) -> None:
        """The graphs that have captured the caller's steps so far are stale for good."""
        for table in (*self._earlier, self.table):
            table.retire()
        self._earlier.clear()

    def write_again(self) -> None:
        for table in (*self._earlier, self.table):
            table.write_again()

    def _take_new(self) -> None:
        self.table = self._new_table()
        self.table.on_stale = self._replace

    def _replace(self) -> None:
        self.table.on_stale = None
        self._earlier.append(self.table)
        self._take_new()
