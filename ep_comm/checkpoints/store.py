"""The tensors of a model, whichever safetensors files hold them."""

import dataclasses
import functools
import re
from collections.abc import Mapping
from pathlib import Path, PurePosixPath

from ep_comm.checkpoints.cut_files import CutTensor, is_cut_file, rank_of
from ep_comm.checkpoints.shard import Header, Shard
from ep_comm.checkpoints.stored_tensor import StoredTensor
from ep_comm.data.errors import CheckpointError
from ep_comm.data.model.folder import Folder, parse_json

_INDEX, _SINGLE_FILE = "model.safetensors.index.json", "model.safetensors"
_ADAPTER_CONFIG, _ADAPTER = "adapter_config.json", "adapter_model.safetensors"
_OF_EXPERTS = re.compile(r"\.(experts|\w*moe)\.")


@dataclasses.dataclass(frozen=True, eq=False)
class Listing:
    """The file of each tensor. Equal bytes give the same object, so what is derived from it can be cached."""

    files: Mapping[str, str]
    slices: Mapping[str, Mapping[int, str]] = dataclasses.field(default_factory=dict)
    """For a tensor that was cut for tensor parallelism, the file of each rank."""
    ranks: int = 1


class Store:
    """The tensors of a model. A shard is opened, or downloaded, when one of its tensors is first asked for.

    With `headers_only`, no shard is downloaded, and tensors read as meta tensors.
    """

    def __init__(self, folder: Folder, headers_only: bool = False) -> None:
        self._folder, self.headers_only = folder, headers_only
        self._device = "meta" if headers_only else "cpu"
        self._shards: dict[str, Shard] = {}
        self._cut_shards: dict[str, Shard] = {}
        single = self._open(_SINGLE_FILE, "any tensor", headers_only, optional=True)
        index = folder.find(_INDEX, optional=True)
        if single is not None:
            self._shards[_SINGLE_FILE] = single
            indexed = index and _read_index(index)
            for rival in filter(folder.has, _rivals(single.header, indexed)):
                raise CheckpointError(
                    f"{folder.name} has tensors in both {_SINGLE_FILE} and {rival}, where {_INDEX} puts them. "
                    f"One is left from an earlier save: remove {_SINGLE_FILE}, or the index"
                )
            self.path, self.listing = single.path, _list_single(single.header, indexed)
        elif index is not None:
            self.path, self.listing = index, _read_index(index)
        else:
            self.path, self.listing = Path(folder.name), self._list_cut_files()
        self.names = self.listing.files.keys()

    def refuse_adapters(self) -> None:
        """transformers applies an adapter that lies beside the weights, so they alone would be another model."""
        if self._folder.find(_ADAPTER_CONFIG, optional=True) is None:
            return
        adapter = self._open(_ADAPTER, "its adapter", header_only=True, optional=True)
        if adapter is None or any(map(_OF_EXPERTS.search, adapter.header.entries)):
            raise CheckpointError(
                f"{self._folder.name} has an adapter that may change the experts; "
                f"merge it with PEFT's merge_and_unload(), or remove {_ADAPTER_CONFIG}"
            )

    def tensor(self, name: str) -> StoredTensor:
        if name not in self.names:
            raise CheckpointError(f"{self.path}: tensor {name} is missing")
        return self._cut_tensor(name) if name in self.listing.slices else self._tensor(name, self.listing.files[name])

    def unlisted(self) -> dict[str, Path]:
        """The tensors that the shards opened so far hold, and that the index leaves out."""
        shards = self._shards.values()
        return {name: shard.path for shard in shards for name in _unlisted(shard.header, self.listing)}

    def _tensor(self, name: str, file: str) -> StoredTensor:
        if file not in self._shards:
            shard = self._open(file, f"tensor {name}", self.headers_only)
            if shard is None:
                raise CheckpointError(f"{self.path}: tensor {name} is in {file}, and that file is missing")
            self._shards[file] = shard
        return self._shards[file].tensor(name, self._device)

    def _cut_tensor(self, name: str) -> CutTensor:
        files, ranks = self.listing.slices[name], range(self.listing.ranks)
        if lacking := [rank for rank in ranks if rank not in files]:
            raise CheckpointError(f"{self.path}: tensor {name} is missing from the files *-TP-{lacking[0]:03}.*")
        slices = [self._cut_shards[files[rank]].tensor(name, self._device) for rank in ranks]
        if other := next((each for each in slices if each.dtype != slices[0].dtype), None):
            raise other.error(f"is {other.dtype}, but is {slices[0].dtype} in {files[0]}")
        shapes = [each.shape for each in slices]
        return CutTensor(**vars(slices[0]), shapes=shapes, slice_of=lambda rank: self._tensor(name, files[rank]))

    def _list_cut_files(self) -> Listing:
        """They come with no index, so every header is read."""
        for file in sorted(filter(is_cut_file, self._folder.list_files())):
            if shard := self._open(file, "any tensor", header_only=True):
                self._cut_shards[file] = shard
        if not self._cut_shards:
            raise CheckpointError(
                f"{self._folder.name} has neither {_SINGLE_FILE}, {_INDEX} nor *-TP-000.safetensors; "
                "pickled weights (.bin, .pt) are never read"
            )
        return _list_cut(self._folder.name, tuple((file, shard.header) for file, shard in self._cut_shards.items()))

    def _open(self, file: str, wanted: str, header_only: bool, optional: bool = False) -> Shard | None:
        path = Path(self._folder.name, file)
        try:
            if header_only and not self._folder.is_at_hand(file):
                return Shard.peek(self._folder, file)
            if (found := self._folder.find(file, optional=optional)) is None:
                return None
            return Shard.open(path := found)
        except CheckpointError:
            raise
        except (OSError, ValueError) as error:
            raise CheckpointError(f"{path}: can't read {wanted}: {error}") from None


# Keyed by content, like the headers.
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
        raise CheckpointError(f"{index} can't be read as an index: {error}") from None


@functools.lru_cache(maxsize=64)
def _unlisted(header: Header, listing: Listing) -> list[str]:
    return [name for name in header.entries if name not in listing.files]


@functools.lru_cache(maxsize=2)
def _rivals(single: Header, index: Listing | None) -> list[str]:
    """The other files that the index gives for the single file's tensors. transformers and vLLM choose differently."""
    files = {} if index is None else index.files
    return sorted({files[name] for name in single.entries if name in files} - {_SINGLE_FILE})


@functools.lru_cache(maxsize=2)
def _list_single(header: Header, index: Listing | None) -> Listing:
    """An index that doesn't know the single file is left from an earlier save."""
    files = index.files if index is not None and _SINGLE_FILE in index.files.values() else {}
    others = {name: file for name, file in files.items() if file != _SINGLE_FILE}
    return Listing(others | dict.fromkeys(header.entries, _SINGLE_FILE))


@functools.lru_cache(maxsize=2)
def _list_cut(model: str, headers: tuple[tuple[str, Header], ...]) -> Listing:
    files: dict[str, str] = {}
    slices: dict[str, dict[int, str]] = {}
    ranks = 1 + max(rank_of(file) or 0 for file, _ in headers)
    for file, header in headers:
        rank = rank_of(file)
        for name in header.entries:
            if name in files and (rank is None or name not in slices or rank in slices[name]):
                other = files[name] if rank is None else slices.get(name, {}).get(rank, files[name])
                raise CheckpointError(f"{model}: tensor {name} is in both {other} and {file}")
            files[name] = file
            if rank is not None:
                slices.setdefault(name, {})[rank] = file
    return Listing(files, slices if ranks > 1 else {}, ranks)
