"""Typed access to a JSON settings file, with errors that name the file and the key."""

import dataclasses
import sys
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from ep_comm.data.errors import CheckpointError

LARGEST_BLOCK = 4096
_LARGEST_SIZE = 2**20  # far above any model's, so that a wrong one is refused before memory is spent on it


@dataclasses.dataclass(frozen=True, eq=False)
class Settings:
    """One JSON object. Getters take a key's spellings in order of preference, and null counts as absent."""

    file: Path
    values: Mapping[str, Any]
    prefix: str = ""
    defaults: "Settings | None" = None
    """Where the keys that are absent here are looked up."""

    def __contains__(self, key: str) -> bool:
        return self.get(key) is not None

    def get(self, key: str) -> Any:
        return self.source_of(key).values.get(key)

    def over(self, defaults: "Settings") -> "Settings":
        return dataclasses.replace(self, defaults=self.defaults.over(defaults) if self.defaults else defaults)

    def implying(self, **values: Any) -> "Settings":
        """These settings, with keys that follow from them."""
        return Settings(self.file, values, self.prefix, self)

    def error(self, key: str, problem: str) -> CheckpointError:
        source = self.source_of(key)
        return CheckpointError(f"{source.file}: {source.prefix}{key} {problem}")

    def refuse(self, key: str, what: str) -> None:
        """Raise if `key` turns on something that isn't implemented."""
        if self.get(key):
            raise self.error(key, f"is set, and {what} are not supported")

    def source_of(self, key: str) -> "Settings":
        if self.values.get(key) is None and self.defaults is not None and key in self.defaults:
            return self.defaults.source_of(key)
        return self

    def _lookup(self, keys: tuple[str, ...], default: Any) -> tuple[str, Any]:
        for key in keys:
            if key in self:
                return key, self.get(key)
        if default is None:
            raise self.error(keys[0], "is missing" + f", under the names {', '.join(keys[1:])} too" * (len(keys) > 1))
        return keys[0], default

    def integer(self, *keys: str, default: int | None = None, least: int = 1, most: int = _LARGEST_SIZE) -> int:
        key, value = self._lookup(keys, default)
        if not _is_number(value) or value != int(value) or value < least:
            raise self.error(key, f"must be a whole number of at least {least}, not {value!r}")
        if value > most:
            raise self.error(key, f"is {value}, but can be {most} at most")
        return int(value)

    def number(self, key: str, default: float | None = None) -> float:
        _, value = self._lookup((key,), default)
        if not _is_number(value) or value < 0:
            raise self.error(key, f"must be a number that is not negative, not {value!r}")
        return float(value)

    def flag(self, key: str, default: bool) -> bool:
        _, value = self._lookup((key,), default)
        if not isinstance(value, bool):
            raise self.error(key, f"must be true or false, not {value!r}")
        return value

    def word(self, *keys: str, among: Collection[str] | None = None, default: str | None = None) -> str:
        """A string, in lower case."""
        key, value = self._lookup(keys, default)
        if not isinstance(value, str):
            raise self.error(key, f"must be a string, not {value!r}")
        word = value.strip().lower()
        if among is not None and word not in among:
            raise self.error(key, f"is {value!r}, which is not supported; the choices are {', '.join(among)}")
        return word

    def block(self, key: str) -> tuple[int, int]:
        _, value = self._lookup((key,), None)
        if not isinstance(value, list) or len(value) != 2:
            raise self.error(key, f"must be a list of two sizes, not {value!r}")
        sizes = (dataclasses.replace(self, values={key: size}) for size in value)
        outputs, inputs = (size.integer(key, most=LARGEST_BLOCK) for size in sizes)
        return outputs, inputs

    def section(self, key: str) -> "Settings":
        """A nested object, which is empty if absent."""
        _, value = self._lookup((key,), {})
        if not isinstance(value, dict):
            raise self.error(key, f"must be an object, not {value!r}")
        source = self.source_of(key)
        return Settings(source.file, value, f"{source.prefix}{key}.")

    def sections(self, key: str) -> list["Settings"]:
        """A list of objects. A lone one counts as a list of one."""
        entries = self.get(key)
        if not isinstance(entries, list):
            return [self.section(key)] if key in self else []
        return [self.entry(key, index).section(key) for index in range(len(entries))]

    def entry(self, key: str, index: int) -> "Settings":
        """Settings in which `key`, a list, stands for one of its entries. Past the end it is absent."""
        entries, source = self.get(key), self.source_of(key)
        if not isinstance(entries, list):
            raise self.error(key, f"must be a list, not {entries!r}")
        return Settings(source.file, {key: entries[index] if index < len(entries) else None}, source.prefix)


def _is_number(value: object) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool) and abs(value) <= sys.float_info.max
