"""Files that were cut for tensor parallelism, as Grok-2's: each rank's hold its slices, under the whole's names."""

import dataclasses
import re
from bisect import bisect_left
from collections.abc import Callable, Sequence

import torch

from ep_comm.checkpoints.stored_tensor import StoredTensor

_CUT_FILE = re.compile(r".*-TP-(?:([0-9]{3})|common)\.safetensors")


def is_cut_file(file: str) -> bool:
    return _CUT_FILE.fullmatch(file) is not None


def rank_of(file: str) -> int | None:
    """None for a file that all ranks share."""
    match = _CUT_FILE.fullmatch(file)
    return int(match[1]) if match and match[1] else None


@dataclasses.dataclass(frozen=True, kw_only=True)
class CutTensor(StoredTensor):
    """Until it is `joined`, it has the shape of one slice, and stands for a tensor that every rank holds whole."""

    shapes: Sequence[tuple[int, ...]]
    """Of the slices, by rank."""
    slice_of: Callable[[int], StoredTensor]
    """May download the rank's file."""
    axis: int | None = None

    def joined(self, shape: tuple[int, ...]) -> "CutTensor | None":
        """The slices side by side, if they make up `shape`."""
        for axis, size in enumerate(shape):
            fits = all(len(own) == len(shape) and (*own[:axis], size, *own[axis + 1 :]) == shape for own in self.shapes)
            if fits and sum(own[axis] for own in self.shapes) == size:
                return dataclasses.replace(self, shape=shape, axis=axis)
        return None

    def entry(self, index: int) -> StoredTensor:
        raise self.error("is cut for tensor parallelism, which is not supported for stacked experts")

    def read_flat(self) -> torch.Tensor:
        if self.axis is not None:
            slices = [self.slice_of(rank).read_flat().view(shape) for rank, shape in enumerate(self.shapes)]
            return torch.cat(slices, self.axis).flatten()
        return self._agreed(StoredTensor.read_flat)

    def read(self, rows: range, columns: range) -> torch.Tensor:
        if self.axis is None:
            return self._agreed(lambda copy: copy.read(rows, columns))
        window = torch.empty(len(rows), len(columns), dtype=self.dtype, device=self.device)
        wanted, start = (rows, columns)[self.axis], 0
        for rank, shape in enumerate(self.shapes):
            first, stop = bisect_left(wanted, start), bisect_left(wanted, start + shape[self.axis])
            if some := wanted[first:stop]:
                own = range(some.start - start, some.stop - start, some.step)
                piece = self.slice_of(rank).read(*((rows, own) if self.axis else (own, columns)))
                window.narrow(self.axis, first, len(some)).copy_(piece)
            start += shape[self.axis]
        return window

    def _agreed(self, read: Callable[[StoredTensor], torch.Tensor]) -> torch.Tensor:
        first = read(self.slice_of(0))
        for rank, shape in list(enumerate(self.shapes))[1:]:
            if shape != self.shape or not (first.is_meta or _same_bytes(first, read(self.slice_of(rank)))):
                raise self.error(f"can't be joined, and differs between the files of ranks 0 and {rank}")
        return first


def _same_bytes(one: torch.Tensor, other: torch.Tensor) -> bool:
    return torch.equal(one.view(torch.uint8), other.view(torch.uint8))
