"""One exchange of values through a store. It has one verdict, so it succeeds on all ranks or on none."""

import json
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch.distributed as dist

from ep_comm.data.errors import FaultError, MismatchError
from ep_comm.ranks.asking import ask, tell

# One counter holds the ranks that have come, and in its upper bits those that have gone.
_GONE = 2**20


class Meeting:
    """The verdict lists the ranks that were missing. Whoever first finds all there, or gives up, writes it."""

    def __init__(self, store: dist.Store, name: str, rank: int, size: int, store_timeout_s: float) -> None:
        self._store, self._rank, self._size = dist.PrefixStore(name, store), rank, size
        self._store_timeout_s = store_timeout_s

    def _settle(self, missing: list[int]) -> list[int]:
        return json.loads(self._store.compare_set("verdict", "", json.dumps(missing)))

    def _values(self) -> dict[int, Any]:
        lines = self._store.get("values").splitlines() if self._store.check(["values"]) else []
        return dict(json.loads(b"[" + b",".join(lines) + b"]"))

    def values(self) -> dict[int, Any]:
        """Of the ranks that have come."""
        return ask(self._store_timeout_s, self._values)

    def come(self, value: Any) -> None:
        line = json.dumps([self._rank, value]) + "\n"

        def come() -> None:
            self._store.append("values", line)  # type: ignore[attr-defined]
            if self._store.add("count", 1) % _GONE == self._size:
                self._settle([])

        ask(self._store_timeout_s, come)

    def verdict(self, deadline: float, is_hopeless: Callable[[], bool] = bool) -> list[int]:
        start = time.monotonic()
        while not ask(self._store_timeout_s, lambda: self._store.check(["verdict"])):
            if (now := time.monotonic()) >= deadline or is_hopeless():
                missing = sorted(set(range(self._size)) - self.values().keys())
                return ask(self._store_timeout_s, lambda: self._settle(missing))  # noqa: B023
            time.sleep(min(0.001 + (now - start) / 8, 0.1))
        return json.loads(ask(self._store_timeout_s, lambda: self._store.get("verdict")))

    def call_off(self, missing: list[int]) -> None:
        """End it for the want of those ranks, unless it has ended already."""
        tell(lambda: self._settle(missing))

    def go(self) -> None:
        """The last to leave clears the keys."""

        def go() -> None:
            if self._store.add("count", _GONE) // _GONE == self._size:
                for key in ("values", "count", "verdict"):
                    self._store.delete_key(key)

        tell(go)


def absence(missing: Sequence[int], subject: str, seconds: float) -> FaultError:
    names = ", ".join(f"rank {rank}" for rank in missing)
    return FaultError(f"{names} did not join {subject} within {seconds:g} s", missing[0])


def check_subjects(subjects: dict[int, str], own: str) -> None:
    for rank, subject in subjects.items():
        if subject != own:
            raise MismatchError(f"the ranks are in different calls: rank {rank} in {subject}, this one in {own}", rank)
