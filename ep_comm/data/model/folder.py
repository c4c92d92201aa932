"""The files of a model, in a local folder or on the Hugging Face hub."""

import json
import os
import re
from pathlib import Path
from typing import Any

from ep_comm.data.errors import ArgumentError, CheckpointError

Model = str | os.PathLike[str]

_HUB_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")


class Folder:
    """A hub model's files are downloaded one at a time, when they are first asked for."""

    def __init__(self, model: Model) -> None:
        if not isinstance(model, str | os.PathLike):
            raise ArgumentError(f"model must be a folder or a hub id, not a {type(model).__name__}")
        self.name = os.fspath(model)
        path = Path(self.name).expanduser()
        self._local = path if self.name and path.is_dir() else None
        self._revision: str | None = None
        if path.is_file():
            raise CheckpointError(f"{self.name} is a file; pass the folder that holds config.json and the weights")
        if self._local is None and not (isinstance(model, str) and _HUB_ID.fullmatch(model)):
            raise CheckpointError(f"{self.name!r} is neither a folder nor a hub id")

    def find(self, file: str) -> Path | None:
        if self._local is None:
            return self._download(file)
        return self._local / file if (self._local / file).is_file() else None

    def _download(self, file: str) -> Path | None:
        import huggingface_hub
        from huggingface_hub import errors

        try:
            path = Path(huggingface_hub.hf_hub_download(self.name, file, revision=self._revision))
        except errors.LocalEntryNotFoundError as error:
            # Offline, a file that the model lacks looks like one that was never fetched.
            if self._revision is not None and file.endswith(".json"):
                return None
            raise CheckpointError(
                f"{self.name!r} is not a folder, and its {file} is not cached and can't be fetched from the hub"
            ) from error
        except errors.EntryNotFoundError:
            return None
        except (OSError, ValueError) as error:
            raise CheckpointError(f"{self.name!r} is not a folder, and the hub refused its {file}: {error}") from error
        # The cache keeps files under their commit. Staying on it keeps an upload from mixing two versions.
        self._revision = self._revision or path.parent.name
        return path


def read_json(path: Path) -> dict[str, Any]:
    try:
        return parse_json(path.read_bytes())
    except (OSError, ValueError) as error:
        raise CheckpointError(f"{path} can't be read as JSON: {error}") from error


def parse_json(text: bytes) -> dict[str, Any]:
    """A JSON object in UTF-8, -16 or -32, with or without a byte order mark. Raises ValueError."""
    try:
        parsed = json.loads(text, object_pairs_hook=_without_conflicts)
    except RecursionError:
        raise ValueError("it is nested too deeply") from None
    if not isinstance(parsed, dict):
        raise ValueError(f"it holds a {type(parsed).__name__}, not an object")
    return parsed


def _without_conflicts(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    merged: dict[str, Any] = {}
    for key, value in pairs:
        if key in merged and merged[key] != value:
            raise ValueError(f"{key!r} appears twice, as {merged[key]!r} and as {value!r}")
        merged[key] = value
    return merged
