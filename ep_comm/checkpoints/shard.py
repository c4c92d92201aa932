"""One safetensors file. The library says whether it is sound, and its header says where each tensor is."""

import dataclasses
import functools
import tempfile
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open

from ep_comm.checkpoints.stored_tensor import StoredTensor
from ep_comm.data.errors import CheckpointError
from ep_comm.data.model.folder import Folder, parse_json

_LENGTH_BYTES = 8
_LARGEST_HEADER = 100_000_000  # the format's own limit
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


class Header:
    def __init__(self, text: bytes) -> None:
        self._text, self.data_start = text, _LENGTH_BYTES + len(text)
        self.sound_size: int | None = None
        """The size of a file with this header that the library has accepted. Its verdict depends on nothing else."""

    @functools.cached_property
    def entries(self) -> dict[str, Any]:
        return {name: entry for name, entry in parse_json(self._text).items() if name != "__metadata__"}


# A model is loaded a layer at a time, and parsing its headers for each would take quadratic time. The cache is keyed
# by content, since a trainer may rewrite a file faster than its timestamp ticks.
_header_of = functools.lru_cache(maxsize=64)(Header)


@dataclasses.dataclass(frozen=True)
class Shard:
    path: Path
    header: Header

    @classmethod
    def open(cls, path: Path) -> "Shard":
        """Raises OSError or ValueError."""
        with path.open("rb") as file:
            start, size = file.read(_LENGTH_BYTES), path.stat().st_size
            if not start:
                raise ValueError("it is empty, as after a truncated download")
            if start == b"version ":
                raise ValueError("it is a Git LFS pointer; run `git lfs pull`")
            header = _header_of(file.read(_header_length(start, size)))
        if header.sound_size != size:
            try:
                with safe_open(path, "numpy"):
                    header.sound_size = size if header.entries else None
            except SafetensorError as error:
                raise ValueError(f"it is truncated or damaged, or is no safetensors file ({error})") from None
        return cls(path, header)

    @classmethod
    def peek(cls, folder: Folder, file: str) -> "Shard | None":
        """A file on the hub, whose tensors can't be read. The library sees its header, and a hole for its data."""
        if (size := folder.fetch_size(file)) is None:
            return None
        start = folder.fetch_start(file, min(size, _LENGTH_BYTES))
        with tempfile.NamedTemporaryFile() as copy:
            copy.write(folder.fetch_start(file, len(start) + _header_length(start, size)))
            copy.truncate(size)
            return cls(Path(folder.name, file), cls.open(Path(copy.name)).header)

    def tensor(self, name: str, device: str) -> StoredTensor:
        if (entry := self.header.entries.get(name)) is None:
            raise CheckpointError(f"{self.path}: tensor {name} is missing, though the index puts it in this file")
        if entry["dtype"] not in _DTYPES:
            raise CheckpointError(f"{self.path}: tensor {name} has the unsupported type {entry['dtype']}")
        offset = self.header.data_start + entry["data_offsets"][0]
        return StoredTensor(name, self.path, _DTYPES[entry["dtype"]], tuple(entry["shape"]), offset, device)


def _header_length(start: bytes, size: int) -> int:
    """0 for one that can't be, which the library then refuses."""
    length = int.from_bytes(start, "little")
    return length if length <= min(size - _LENGTH_BYTES, _LARGEST_HEADER) else 0
