"""Windows of the tensors in a model's safetensors files.

The safetensors library maps a whole file, so a column window makes all its rows resident, and its errors name no
tensor. The format is a length, a JSON header and raw bytes, which plain reads handle within a fixed buffer.
"""

import dataclasses
import math
from collections.abc import Collection
from pathlib import Path, PurePosixPath
from typing import Any, BinaryIO

import torch

from ep_comm.data.errors import CheckpointError
from ep_comm.data.model.folder import Folder, parse_json, read_json

_INDEX, _SINGLE_FILE = "model.safetensors.index.json", "model.safetensors"
_LARGEST_HEADER = 100_000_000  # the format's own limit
_BUFFER_BYTES = 1 << 18
_DTYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "F8_E8M0": torch.float8_e8m0fnu,
    "I64": torch.int64,
    "I32": torch.int32,
    "I16": torch.int16,
    "I8": torch.int8,
    "U8": torch.uint8,
}


@dataclasses.dataclass(frozen=True)
class StoredTensor:
    name: str
    file: Path
    dtype: torch.dtype
    shape: tuple[int, ...]
    offset: int

    def error(self, problem: str) -> CheckpointError:
        return CheckpointError(f"{self.file}: tensor {self.name} {problem}")

    def entry(self, index: int) -> "StoredTensor":
        """One index of the first dimension."""
        step = math.prod(self.shape[1:]) * self.dtype.itemsize
        return StoredTensor(f"{self.name}[{index}]", self.file, self.dtype, self.shape[1:], self.offset + index * step)

    def read_flat(self) -> torch.Tensor:
        flat = torch.empty(math.prod(self.shape), dtype=self.dtype, device="cpu")
        with self.file.open("rb") as file:
            self._fill(flat, file, 0)
        return flat

    def read(self, rows: range, columns: range) -> torch.Tensor:
        """A window of the tensor, seen as a matrix with its later dimensions flattened."""
        width = math.prod(self.shape[1:])
        window = torch.empty(len(rows), len(columns), dtype=self.dtype, device="cpu")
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


class Store:
    """The tensors of a model. A shard is opened, or downloaded, when one of its tensors is first asked for."""

    def __init__(self, folder: Folder) -> None:
        self._folder = folder
        self._headers: dict[str, _Header] = {}
        if index := folder.find(_INDEX):
            self.listing, self._files = index, _read_index(index)
        elif single := folder.find(_SINGLE_FILE):
            self._headers[_SINGLE_FILE] = header = _Header(single, "any tensor")
            self.listing, self._files = single, dict.fromkeys(header.entries, _SINGLE_FILE)
        else:
            raise CheckpointError(
                f"{folder.name} has neither {_SINGLE_FILE} nor {_INDEX}; pickled weights (.bin, .pt) are never read"
            )

    @property
    def names(self) -> Collection[str]:
        return self._files.keys()

    def tensor(self, name: str) -> StoredTensor:
        if name not in self._files:
            raise CheckpointError(f"{self.listing}: tensor {name} is missing")
        file = self._files[name]
        if file not in self._headers:
            path = self._folder.find(file)
            if path is None:
                raise CheckpointError(f"{self.listing}: tensor {name} is in {file}, and that file is missing")
            self._headers[file] = _Header(path, f"tensor {name}")
        return self._headers[file].tensor(name)


def _read_index(index: Path) -> dict[str, str]:
    files = read_json(index).get("weight_map")
    if not isinstance(files, dict):
        raise CheckpointError(f"{index} has no weight_map")
    checked = set()
    for name, file in files.items():
        if isinstance(file, str) and file in checked:
            continue
        if not isinstance(file, str) or PurePosixPath(file).is_absolute() or ".." in PurePosixPath(file).parts:
            raise CheckpointError(f"{index}: tensor {name} is in {file!r}, which is not a file of the model's folder")
        checked.add(file)
    return files


class _Header:
    def __init__(self, path: Path, wanted: str) -> None:
        self._path = path
        try:
            with path.open("rb") as file:
                start = file.read(8)
                length, size = int.from_bytes(start, "little"), path.stat().st_size
                if start == b"version ":
                    raise ValueError("it is a Git LFS pointer; run `git lfs pull`")
                if len(start) < 8 or length > min(size - 8, _LARGEST_HEADER):
                    raise ValueError("it is truncated inside its header, or is not a safetensors file")
                self.entries = parse_json(file.read(length))
            self.entries.pop("__metadata__", None)
            self._start = 8 + length
            ends = {name: self._start + _extent(name, entry).stop for name, entry in self.entries.items()}
        except (OSError, ValueError) as error:
            raise CheckpointError(f"{path}: can't read {wanted}: {error}") from error
        self._truncation = ""
        if lost := sorted((end, name) for name, end in ends.items() if end > size):
            self._truncation = f"it has {size} of {lost[-1][0]} bytes, and ends before {lost[0][1]} does"

    def tensor(self, name: str) -> StoredTensor:
        if self._truncation:
            raise CheckpointError(f"{self._path}: can't read tensor {name}: the file is truncated: {self._truncation}")
        if name not in self.entries:
            raise CheckpointError(f"{self._path}: tensor {name} is missing, though the index puts it in this file")
        entry = self.entries[name]
        if entry["dtype"] not in _DTYPES:
            raise CheckpointError(f"{self._path}: tensor {name} has the unsupported type {entry['dtype']}")
        extent = _extent(name, entry)
        tensor = StoredTensor(
            name, self._path, _DTYPES[entry["dtype"]], tuple(entry["shape"]), self._start + extent.start
        )
        if len(extent) != math.prod(tensor.shape) * tensor.dtype.itemsize:
            raise tensor.error(f"has {len(extent)} bytes, which is wrong for {tensor.dtype} {list(tensor.shape)}")
        return tensor


def _extent(name: str, entry: Any) -> range:
    match entry:
        case {"dtype": str(), "shape": list(shape), "data_offsets": [int(begin), int(end)]}:
            if 0 <= begin <= end < 2**63 and all(isinstance(size, int) and size >= 0 for size in shape):
                return range(begin, end)
    raise ValueError(f"the header's entry for {name} is malformed")
