"""Windows of the tensors in a model's safetensors files.

The safetensors library maps a whole file, so a column window makes all its rows resident, and its errors name no
tensor. The format is a length, a JSON header and raw bytes, which plain reads handle within a fixed buffer.
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Mapping
from pathlib import Path, PurePosixPath
from typing import Any, BinaryIO, NamedTuple

import torch

from ep_comm.data.errors import CheckpointError
from ep_comm.data.model.folder import Folder, parse_json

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
    "BOOL": torch.bool,
}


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


@dataclasses.dataclass(frozen=True, eq=False)
class Listing:
    """The file of each tensor. Equal bytes give the same object, so what is derived from it can be cached."""

    files: Mapping[str, str]


class Store:
    """The tensors of a model. A shard is opened, or downloaded, when one of its tensors is first asked for.

    With `headers_only`, no shard is downloaded, and tensors read as meta tensors.
    """

    def __init__(self, folder: Folder, headers_only: bool = False) -> None:
        self._folder, self.headers_only = folder, headers_only
        self._shards: dict[str, _Shard] = {}
        single, index = self._open(_SINGLE_FILE, "any tensor", optional=True), folder.find(_INDEX, optional=True)
        if single is not None:
            self._shards[_SINGLE_FILE] = single
            self.path, self.listing = single.path, _list_single(single.header, index and _read_index(index))
        elif index is not None:
            self.path, self.listing = index, _read_index(index)
        else:
            raise CheckpointError(
                f"{folder.name} has neither {_SINGLE_FILE} nor {_INDEX}; pickled weights (.bin, .pt) are never read"
            )
        self.names = self.listing.files.keys()

    def tensor(self, name: str) -> StoredTensor:
        if name not in self.names:
            raise CheckpointError(f"{self.path}: tensor {name} is missing")
        file = self.listing.files[name]
        if file not in self._shards:
            shard = self._open(file, f"tensor {name}")
            if shard is None:
                raise CheckpointError(f"{self.path}: tensor {name} is in {file}, and that file is missing")
            self._shards[file] = shard
        return self._shards[file].tensor(name, "meta" if self.headers_only else "cpu")

    def unlisted(self) -> dict[str, Path]:
        """The tensors that the shards opened so far hold, and that the index leaves out."""
        shards = self._shards.values()
        return {name: shard.path for shard in shards for name in _unlisted(shard.header, self.listing)}

    def _open(self, file: str, wanted: str, optional: bool = False) -> "_Shard | None":
        path = Path(self._folder.name, file)
        try:
            if self.headers_only and not self._folder.is_at_hand(file):
                entries = self._folder.fetch_header(file)
                return None if entries is None else _Shard(path, _Header(entries), 0, None)
            if (found := self._folder.find(file, optional=optional)) is None:
                return None
            return _Shard.open(path := found)
        except CheckpointError:
            raise
        except (OSError, ValueError) as error:
            raise CheckpointError(f"{path}: can't read {wanted}: {error}") from error


class _Entry(NamedTuple):
    begin: int
    end: int
    dtype: str
    shape: tuple[int, ...]


class _Header:
    def __init__(self, entries: dict[str, Any]) -> None:
        self.entries = {name: _parse_entry(name, entry) for name, entry in entries.items() if name != "__metadata__"}
        self.in_order = sorted(self.entries, key=self.entries.__getitem__)
        for first, second in itertools.pairwise(self.in_order):
            if self.entries[first].end > self.entries[second].begin:
                raise ValueError(f"its header puts {first} and {second} in the same bytes")
        self.data_bytes = self.entries[self.in_order[-1]].end if self.in_order else 0


@dataclasses.dataclass(frozen=True)
class _Shard:
    path: Path
    header: _Header
    data_start: int
    size: int | None

    @classmethod
    def open(cls, path: Path) -> "_Shard":
        with path.open("rb") as file:
            start = file.read(8)
            length, size = int.from_bytes(start, "little"), path.stat().st_size
            if start == b"version ":
                raise ValueError("it is a Git LFS pointer; run `git lfs pull`")
            if len(start) < 8 or length > min(size - 8, _LARGEST_HEADER):
                raise ValueError("it is truncated inside its header, or is not a safetensors file")
            return cls(path, _parse_header(file.read(length)), 8 + length, size)

    def tensor(self, name: str, device: str) -> StoredTensor:
        entries, start = self.header.entries, self.data_start
        if self.size is not None and self.size < start + self.header.data_bytes:
            lost = next(other for other in self.header.in_order if start + entries[other].end > self.size)
            raise CheckpointError(
                f"{self.path}: can't read tensor {name}: the file is truncated: "
                f"it has {self.size} of {start + self.header.data_bytes} bytes, and ends before {lost} does"
            )
        if name not in entries:
            raise CheckpointError(f"{self.path}: tensor {name} is missing, though the index puts it in this file")
        begin, end, dtype, shape = entries[name]
        if dtype not in _DTYPES:
            raise CheckpointError(f"{self.path}: tensor {name} has the unsupported type {dtype}")
        tensor = StoredTensor(name, self.path, _DTYPES[dtype], shape, start + begin, device)
        if end - begin != tensor.nbytes:
            raise tensor.error(f"has {end - begin} bytes, which is wrong for {tensor.dtype} {list(shape)}")
        return tensor


def _parse_entry(name: str, entry: Any) -> _Entry:
    match entry:
        case {"dtype": str(dtype), "shape": list(shape), "data_offsets": [int(begin), int(end)]}:
            if 0 <= begin <= end < 2**63 and all(isinstance(size, int) and size >= 0 for size in shape):
                return _Entry(begin, end, dtype, tuple(shape))
    raise ValueError(f"the header's entry for {name} is malformed")


# A model is loaded a layer at a time, and parsing its listing for each would take quadratic time. The caches are keyed
# by content, since a trainer may rewrite a file faster than its timestamp ticks.
@functools.lru_cache(maxsize=8)
def _parse_header(text: bytes) -> _Header:
    return _Header(parse_json(text))


@functools.lru_cache(maxsize=2)
def _parse_index(text: bytes) -> Listing:
    files = parse_json(text).get("weight_map")
    if not isinstance(files, dict):
        raise ValueError("it has no weight_map")
    checked = set()
    for name, file in files.items():
        if isinstance(file, str) and file in checked:
            continue
        if not isinstance(file, str) or PurePosixPath(file).is_absolute() or ".." in PurePosixPath(file).parts:
            raise ValueError(f"tensor {name} is in {file!r}, which is not a file of the model's folder")
        checked.add(file)
    return Listing(files)


def _read_index(index: Path) -> Listing:
    try:
        return _parse_index(index.read_bytes())
    except (OSError, ValueError) as error:
        raise CheckpointError(f"{index} can't be read as an index: {error}") from error


@functools.lru_cache(maxsize=8)
def _unlisted(header: _Header, listing: Listing) -> list[str]:
    return [name for name in header.entries if name not in listing.files]


@functools.lru_cache(maxsize=2)
def _list_single(header: _Header, index: Listing | None) -> Listing:
    """The single file wins, as in transformers. An index that doesn't know it is left from an earlier save."""
    files = index.files if index is not None and _SINGLE_FILE in index.files.values() else {}
    others = {name: file for name, file in files.items() if file != _SINGLE_FILE}
    return Listing(others | dict.fromkeys(header.entries, _SINGLE_FILE))
