"""The files of a model, in a local folder or on the Hugging Face hub."""

import contextlib
import json
import os
import re
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import Any, TypedDict, Unpack

from ep_comm.data.errors import ArgumentError, CheckpointError

Model = str | os.PathLike[str]

_TIMEOUT_S = 60
_HUB_ID = re.compile(r"(\w[\w.-]*(?:/\w[\w.-]*)?)(?:@(.+))?")


class HubOptions(TypedDict, total=False):
    """As in `huggingface_hub.hf_hub_download`. Only `subfolder` matters to a local folder."""

    revision: str | None
    token: str | bool | None
    cache_dir: str | os.PathLike[str] | None
    local_files_only: bool
    force_download: bool
    subfolder: str | None


HUB_OPTIONS = tuple(HubOptions.__annotations__)


class Folder:
    """A hub model's files are downloaded one at a time, when they are first asked for."""

    def __init__(self, model: Model, **hub: Unpack[HubOptions]) -> None:
        if not isinstance(model, str | os.PathLike):
            raise ArgumentError(f"model must be a folder or a hub id, not a {type(model).__name__}")
        if unknown := hub.keys() - set(HUB_OPTIONS):
            raise TypeError(f"unexpected keyword argument {min(unknown)!r}; the hub's are {', '.join(HUB_OPTIONS)}")
        self.name = self._repository = os.fspath(model)
        self._options: dict[str, Any] = {"revision": None, **hub}
        self._subfolder = PurePosixPath(self._options.pop("subfolder", None) or "")
        self._found: dict[str, Path | None] = {}
        path = Path(self.name).expanduser()
        self._local = path / self._subfolder if self.name and path.is_dir() else None
        if path.is_file():
            raise CheckpointError(f"{self.name} is a file; pass the folder that holds config.json and the weights")
        if self._local is not None:
            return
        if not isinstance(model, str) or not (match := _HUB_ID.fullmatch(model)):
            raise CheckpointError(f"{self.name!r} is neither a folder nor a hub id")
        self._repository, written, passed = match[1], match[2], self._options["revision"]
        if written and passed and written != passed:
            raise ArgumentError(f"{self.name!r} names a revision, but revision={passed!r} names another")
        self._options["revision"] = written or passed

    def find(self, file: str, *, optional: bool = False) -> Path | None:
        """None if the model has no such file. Offline, an `optional` one that isn't cached counts as absent."""
        if self._local is not None:
            return self._local / file if (self._local / file).is_file() else None
        if file not in self._found:
            self._found[file] = self._download(file, optional)
        return self._found[file]

    def has(self, file: str) -> bool:
        """Downloads nothing. Offline, a file that isn't cached counts as absent."""
        return (self.find(file, optional=True) if self.is_at_hand(file) else self.fetch_size(file)) is not None

    def for_transformers(self) -> tuple[str, dict[str, Any]]:
        """The name and the keywords with which `from_pretrained` finds the same files."""
        if self._local is not None:
            return str(self._local), {}
        return self._repository, self._options | {"subfolder": "/".join(self._subfolder.parts)}

    def is_at_hand(self, file: str) -> bool:
        """Whether `find` can answer without downloading."""
        from huggingface_hub import try_to_load_from_cache

        if self._local is not None or self._is_offline():
            return True
        where = self._repository, str(self._subfolder / file), self._options.get("cache_dir"), self._options["revision"]
        return try_to_load_from_cache(*where) is not None

    def list_files(self) -> list[str]:
        """The names in the model's folder. Offline, those that are cached."""
        import huggingface_hub

        if self._local is not None or self._is_offline():
            config = self.find("config.json", optional=True)
            return [] if config is None else [path.name for path in config.parent.iterdir()]
        with self._asking_the_hub("the list of files"):
            options = {name: self._options.get(name) for name in ("revision", "token")}
            paths = map(PurePosixPath, huggingface_hub.list_repo_files(self._repository, **options))
        return [path.name for path in paths if path.parent == self._subfolder]

    def fetch_size(self, file: str) -> int | None:
        """Of a file on the hub. None if there is no such file."""
        from huggingface_hub import errors, get_hf_file_metadata

        with self._asking_the_hub(f"the size of {file}"), contextlib.suppress(errors.EntryNotFoundError):
            return get_hf_file_metadata(self._url(file), token=self._options.get("token")).size
        return None

    def fetch_start(self, file: str, count: int) -> bytes:
        """The first bytes of a file on the hub."""
        from huggingface_hub import utils

        if not count:
            return b""
        with self._asking_the_hub(f"the header of {file}"):
            headers = utils.build_hf_headers(token=self._options.get("token")) | {"Range": f"bytes=0-{count - 1}"}
            response = utils.get_session().get(self._url(file), headers=headers, timeout=_TIMEOUT_S)
            utils.hf_raise_for_status(response)
            return response.content[:count]

    def _url(self, file: str) -> str:
        from huggingface_hub import hf_hub_url

        return hf_hub_url(self._repository, str(self._subfolder / file), revision=self._options["revision"])

    def _is_offline(self) -> bool:
        from huggingface_hub import constants

        return bool(constants.HF_HUB_OFFLINE or self._options.get("local_files_only"))

    @contextlib.contextmanager
    def _asking_the_hub(self, wanted: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # its HTTP client's errors share no base class with its own
            raise CheckpointError(f"{self.name}: can't fetch {wanted}: {error}") from error

    def _download(self, file: str, optional: bool) -> Path | None:
        import huggingface_hub
        from huggingface_hub import errors

        inside = self._subfolder / file
        try:
            path = Path(huggingface_hub.hf_hub_download(self._repository, str(inside), **self._options))
        except errors.LocalEntryNotFoundError as error:
            if optional:
                return None
            raise CheckpointError(
                f"{self.name!r} is not a folder, and its {inside} is not cached and can't be fetched from the hub"
            ) from error
        except errors.EntryNotFoundError:
            return None
        except (OSError, ValueError) as error:
            raise CheckpointError(
                f"{self.name!r} is not a folder, and the hub refused its {inside}: {error}"
            ) from error
        # The cache keeps files under their commit. Staying on it keeps an upload from mixing two versions.
        self._options["revision"] = path.parents[len(inside.parts) - 1].name
        return path


def read_json(path: Path) -> dict[str, Any]:
    try:
        return parse_json(path.read_bytes())
    except (OSError, ValueError) as error:
        raise CheckpointError(f"{path} can't be read as JSON: {error}") from None


def parse_json(text: bytes) -> dict[str, Any]:
    """A JSON object in UTF-8, -16 or -32, with or without a byte order mark. Raises ValueError."""
    try:
        parsed = json.loads(text, object_pairs_hook=_without_conflicts)
    except json.JSONDecodeError as error:
        raise error if error.doc.strip() else ValueError("it is empty") from None
    except RecursionError:
        raise ValueError("it is nested too deeply") from None
    if not isinstance(parsed, dict):
        raise ValueError(f"it holds a {type(parsed).__name__}, not an object")
    return parsed


def _without_conflicts(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    merged = dict(pairs)
    if len(merged) < len(pairs):
        for key, value in pairs:
            if merged[key] != value and merged[key] is not value:
                raise ValueError(f"{key!r} appears twice, as {value!r} and as {merged[key]!r}")
    return merged
