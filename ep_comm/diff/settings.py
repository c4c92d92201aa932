"""What to record, from the arguments of `record` or from the environment."""

import dataclasses
import os
import re
from collections.abc import Container, Iterable, Mapping
from pathlib import Path
from typing import Any

from ep_comm.data.errors import ArgumentError
from ep_comm.data.formats import encoding_of
from ep_comm.experts import Experts

Expects = str | Experts | Mapping[int, str | Experts] | None
DEFAULT_MAX_BYTES, DEFAULT_GRAPH_BYTES = 2**30, 2**28
_UNITS = {"": 1, "K": 2**10, "M": 2**20, "G": 2**30}


@dataclasses.dataclass(frozen=True)
class Settings:
    folder: Path
    steps: Container[int] | None
    layers: Container[int] | None
    expects: Expects
    start_file: Path | None
    max_bytes: int | None
    layers_per_step: int | None
    graph_bytes: int

    @classmethod
    def checked(
        cls,
        folder: str | os.PathLike[str],
        steps: Iterable[int] | None = None,
        layers: Iterable[int] | None = None,
        expects: Expects = None,
        start_file: str | os.PathLike[str] | None = None,
        max_bytes: int | None = DEFAULT_MAX_BYTES,
        layers_per_step: int | None = None,
        graph_bytes: int = DEFAULT_GRAPH_BYTES,
    ) -> "Settings":
        if type(graph_bytes) is not int or not 0 < graph_bytes < 2**63:
            raise ArgumentError(f"graph_bytes must be a positive int, not {graph_bytes!r}")
        for name, count in (("max_bytes", max_bytes), ("layers_per_step", layers_per_step)):
            if count is not None and (type(count) is not int or count < 1):
                raise ArgumentError(f"{name} must be a positive int or None, not {count!r}")
        for expected in expects.values() if isinstance(expects, Mapping) else [expects]:
            if expected is not None and not isinstance(expected, Experts):
                encoding_of(expected)
        start = None if start_file is None else _path("start_file", start_file)
        filters = _numbers("steps", steps), _numbers("layers", layers)
        return cls(_path("folder", folder), *filters, expects, start, max_bytes, layers_per_step, graph_bytes)

    @classmethod
    def from_environment(cls) -> "Settings | None":
        if not (folder := os.environ.get("EP_COMM_RECORD")):
            return None
        parsers = {"steps": _parse_numbers, "layers": _parse_numbers, "layers_per_step": int}
        parsers |= {"max_bytes": _parse_bytes, "graph_bytes": _parse_bytes}
        options: dict[str, Any] = {}
        for name in (*parsers, "expects", "start_file"):
            variable = f"EP_COMM_RECORD_{name.upper()}"
            if text := os.environ.get(variable):
                try:
                    options[name] = parsers.get(name, str)(text)  # type: ignore[operator]
                    cls.checked(folder, **options)
                except ValueError as error:
                    raise ArgumentError(f"{variable} is {text!r}: {error}") from None
        return cls.checked(folder, **options)

    def wants(self, step: int, layer: int) -> bool:
        return (self.steps is None or step in self.steps) and self.wants_layer(layer)

    def wants_layer(self, layer: int | None) -> bool:
        """A layer that isn't known yet may be any."""
        return self.layers is None or layer is None or layer in self.layers

    def expected_at(self, layer: int) -> str | Experts | None:
        return self.expects.get(layer) if isinstance(self.expects, Mapping) else self.expects


def _path(name: str, path: str | os.PathLike[str]) -> Path:
    if not isinstance(path, str | os.PathLike) or not os.fspath(path):
        raise ArgumentError(f"{name} must be a path, not {path!r}")
    return Path(path).resolve()


def _numbers(name: str, numbers: Iterable[int] | None) -> Container[int] | None:
    if numbers is None or isinstance(numbers, range):
        return numbers
    listed = list(numbers) if isinstance(numbers, Iterable) else None
    if listed is None or any(type(number) is not int or number < 0 for number in listed):
        raise ArgumentError(f"{name} must be a range or a list of ints that are not negative, not {numbers!r}")
    return frozenset(listed)


def _parse_numbers(text: str) -> Iterable[int]:
    if match := re.fullmatch(r"([0-9]+)-([0-9]*)", text):
        return range(int(match[1]), int(match[2]) + 1 if match[2] else 2**63 - 1)
    if not re.fullmatch(r"[0-9]+(,[0-9]+)*", text):
        raise ValueError("write a list such as 0,5,9 or a range such as 3-7 or 100-")
    return [int(part) for part in text.split(",")]


def _parse_bytes(text: str) -> int:
    if not (match := re.fullmatch(r"([0-9]+)([KMG]?)", text.upper())):
        raise ValueError("write a number of bytes, with K, M or G after it if you like")
    return int(match[1]) * _UNITS[match[2]]
