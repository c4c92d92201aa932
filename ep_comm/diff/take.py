"""How a call's tensors reach its files.

On the device, recording only copies. Whatever needs a tensor's values happens on the host, in a `Write` function.
So the same code serves an eager call, where that is at once, and a captured one, where it is after each replay.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import torch

from ep_comm.diff import files
from ep_comm.diff.stream import Stream

Write = Callable[..., None]
"""Gets a `Take`, and host copies by name. A graph keeps it, so it must hold no tensor of the captured step."""


class Picked(NamedTuple):
    """Some rows of a tensor, not yet copied."""

    tensor: torch.Tensor
    rows: torch.Tensor


Kept = torch.Tensor | Picked | None


class Keeper(Protocol):
    """One call on one rank, as its caller sees the recording."""

    stream: Stream

    @property
    def is_captured(self) -> bool: ...

    def keep(self, write: Write, **tensors: Kept) -> None:
        """The caller may overwrite the tensors as soon as this returns."""

    def leave_out(self, reason: str) -> None:
        """The rest of this call can't be recorded."""


def plain(tensor: torch.Tensor) -> torch.Tensor:
    """Not every device can copy or index every narrow type."""
    return tensor.detach().view(torch.uint8) if tensor.element_size() == 1 else tensor.detach()


def rows_of(tensor: torch.Tensor, rows: torch.Tensor) -> torch.Tensor:
    return plain(tensor).index_select(0, rows).view(tensor.dtype)


def find_live(live: torch.Tensor, most: int, is_captured: bool) -> tuple[torch.Tensor, torch.Tensor]:
    """Where `live` is true, and how often. A graph's shapes are fixed, so it finds the first `most`, and fills up."""
    if not is_captured:
        return live.nonzero()[:, 0], live.sum()
    ordinals = torch.arange(1, min(most, len(live)) + 1, device=live.device)
    return torch.searchsorted(live.cumsum(0), ordinals).clamp(max=max(len(live) - 1, 0)), live.sum()


def _on_host(kept: Kept) -> torch.Tensor | None:
    if kept is None:
        return None
    tensor = rows_of(*kept) if isinstance(kept, Picked) else kept
    return plain(tensor).to("cpu", memory_format=torch.contiguous_format, copy=True).view(tensor.dtype)


@dataclasses.dataclass(eq=False)
class Take:
    """One call on one rank, while it is being recorded."""

    stream: Stream
    address: files.Address
    info: dict[str, Any]
    held: dict[str, Any] = dataclasses.field(default_factory=dict)
    """What a `Write` leaves for a later one."""
    is_captured = False
    _is_left_out = False

    def keep(self, write: Write, **tensors: Kept) -> None:
        if self._is_left_out or self.stream.stopped:
            return
        try:
            write(self, **{name: _on_host(tensor) for name, tensor in tensors.items()})
        except Exception as error:  # Trouble with the recording never interrupts a step.
            self.leave_out(f"they could not be read ({error!r})")

    def leave_out(self, reason: str) -> None:
        self._is_left_out = True
        self.stream.leave_out(reason, self.address.layer)

    def save(self, stage: str, **tensors: torch.Tensor | None) -> None:
        if not self._is_left_out:
            present = {name: tensor.contiguous() for name, tensor in tensors.items() if tensor is not None}
            self.stream.write(self.address, stage, present, self.info)

    def choose_found(self, rows: torch.Tensor, count: torch.Tensor) -> None:
        """The live rows are those that `find_live` gave."""
        if int(count) > len(rows):
            self.leave_out("more rows arrived than a CUDA graph had room for, since other ranks had more tokens")
        self.choose(torch.arange(min(int(count), len(rows))))

    def choose(self, live: torch.Tensor) -> None:
        """Which of the rows that were copied are live."""
        self.held["live"] = live

    def live(self, tensor: torch.Tensor) -> torch.Tensor:
        return rows_of(tensor, self.held["live"])
