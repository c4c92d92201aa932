"""Windows of a tensor in a file.

The safetensors library maps a whole file, so a column window would make all its rows resident. Plain reads stay
within a fixed buffer.
"""

import dataclasses
import math
from pathlib import Path
from typing import BinaryIO

import torch

from ep_comm.data.errors import CheckpointError

_BUFFER_BYTES = 1 << 18


@dataclasses.dataclass(frozen=True)
class StoredTensor:
    name: str
    file: Path
    dtype: torch.dtype
    shape: tuple[int, ...]
    offset: int
    device: str = "cpu"
    """Where it is read to. Nothing is read to "meta"."""

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def error(self, problem: str) -> CheckpointError:
        return CheckpointError(f"{self.file}: tensor {self.name} {problem}")

    def entry(self, index: int) -> "StoredTensor":
        """One index of the first dimension."""
        step = math.prod(self.shape[1:]) * self.dtype.itemsize
        offset = self.offset + index * step
        return StoredTensor(f"{self.name}[{index}]", self.file, self.dtype, self.shape[1:], offset, self.device)

    def read_flat(self) -> torch.Tensor:
        flat = torch.empty(math.prod(self.shape), dtype=self.dtype, device=self.device)
        if not flat.is_meta:
            with self.file.open("rb") as file:
                self._fill(flat, file, 0)
        return flat

    def read(self, rows: range, columns: range) -> torch.Tensor:
        """A window of the tensor, seen as a matrix with its later dimensions flattened."""
        width = math.prod(self.shape[1:])
        window = torch.empty(len(rows), len(columns), dtype=self.dtype, device=self.device)
        if window.is_meta:
            return window
        with self.file.open("rb") as file:
            if len(columns) == width and rows.step == 1:
                self._fill(window, file, rows.start * width)
                return window
            batch = max(1, _BUFFER_BYTES // (width * self.dtype.itemsize * rows.step))
            buffer = window.new_empty(min(batch, len(rows)) * rows.step, width)
            for first in range(0, len(rows), batch):
                some = rows[first : first + batch]
                span = buffer[: some[-1] - some[0] + 1]
                self._fill(span, file, some[0] * width)
                window[first : first + batch] = span[:: rows.step, columns.start : columns.stop : columns.step]
        return window

    def _fill(self, tensor: torch.Tensor, file: BinaryIO, first_element: int) -> None:
        file.seek(self.offset + first_element * self.dtype.itemsize)
        if file.readinto(tensor.view(-1).view(torch.uint8).numpy()) != tensor.nbytes:  # type: ignore[attr-defined]
            raise self.error("ends early: the file was truncated while it was being read")
