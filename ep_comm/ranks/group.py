"""The ranks of one communicator, and how they talk while setting it up: through a key-value store."""

import contextlib
import copy
import datetime
import json
import os
import queue
import threading
import time
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch.distributed as dist

from ep_comm.data.errors import ArgumentError, FaultError

_Result = TypeVar("_Result")
# Ranks reach `connect` seconds apart even when a step's timeout is tight.
SHORTEST_SETUP_TIMEOUT_S = 30.0
_NOTE_TIMEOUT_S = 2.0
_ROLL_CALL_S = 1.0
# One counter of an exchange holds the ranks that have come, and in its upper bits those that have gone.
_GONE = 2**20


def _within(seconds: float, call: Callable[[], _Result]) -> _Result:
    """A store whose host has been stopped never answers, so a thread asks it, and may be left behind."""
    outcome: queue.SimpleQueue[tuple[Any, BaseException | None]] = queue.SimpleQueue()

    def work() -> None:
        try:
            outcome.put((call(), None))
        except BaseException as error:
            outcome.put((None, error))

    threading.Thread(target=work, daemon=True).start()
    try:
        result, error = outcome.get(timeout=seconds)
    except queue.Empty:
        raise RuntimeError(f"no answer within {seconds:g} s") from None
    if error is not None:
        raise error
    return result


class Group:
    def __init__(
        self,
        rank: int,
        size: int,
        store: dist.Store,
        timeout_s: float,
        process_group: dist.ProcessGroup | None = None,
        neighbours: dict[Any, Any] | None = None,
    ) -> None:
        """`neighbours` is a dict that all ranks share if they live in one process."""
        self.rank, self.size, self.process_group, self.neighbours = rank, size, process_group, neighbours
        self.members: Sequence[int] = range(size)
        """The number by which users know each rank. It differs from the rank in a `part`."""
        self.setup_timeout = datetime.timedelta(seconds=max(timeout_s, SHORTEST_SETUP_TIMEOUT_S))
        self._process, self._exchanges = os.getpid(), 0
        # All ranks connect equally often, so their own counts name the same fresh corner of the store.
        count = self._ask(lambda: store.add(f"ep_comm/connects/{rank}", 1))
        self.store: dist.Store = dist.PrefixStore(f"ep_comm/{count}", store)

    @classmethod
    def of(cls, group: dist.ProcessGroup | None, timeout_s: float) -> "Group":
        """The caller's process group, or the default one, or else a single rank."""
        if group is None and dist.is_initialized():
            group = dist.group.WORLD
        if group is None:
            return cls(0, 1, dist.HashStore(), timeout_s, neighbours={})
        if not isinstance(group, dist.ProcessGroup):
            raise ArgumentError(f"group must be a process group that includes this process, not {group!r}")
        neighbours: dict[Any, Any] | None = {} if group.size() == 1 else None
        return cls(group.rank(), group.size(), group.get_group_store(), timeout_s, group, neighbours)

    def part(self, members: Sequence[int]) -> "Group":
        """The group of `members`, one of which is this rank. Talks to nobody."""
        part = copy.copy(self)
        part.rank, part.size, part.members = members.index(self.rank), len(members), members
        part.store, part.process_group = dist.PrefixStore(f"part/{self._exchanges}/{members[0]}", self.store), None
        if part.size == 1:
            part.neighbours = {}
        return part

    @property
    def is_inherited(self) -> bool:
        """Whether this is a forked child's copy. It shares the parent's sockets and memory, and must not use them."""
        return os.getpid() != self._process

    def bounded(self, call: Callable[[], _Result]) -> _Result:
        """The result of `call`, which may wait on the store for the setup timeout, or else a RuntimeError."""
        return _within(self.setup_timeout.total_seconds() + _NOTE_TIMEOUT_S, call)

    def _ask(self, call: Callable[[], _Result]) -> _Result:
        try:
            return _within(self.setup_timeout.total_seconds(), call)
        except RuntimeError as error:
            cause = str(error).partition("\n")[0]
            raise FaultError(f"the store through which the ranks meet has died or stalled: {cause}") from error

    def _tell(self, call: Callable[[], _Result]) -> _Result | None:
        """For what may be lost: the store may have died with a rank, which is no error."""
        with contextlib.suppress(RuntimeError):
            return None if self.is_inherited else _within(_NOTE_TIMEOUT_S, call)
        return None

    def _come(self, value: Any) -> dist.Store:
        self._exchanges += 1
        meeting, line = dist.PrefixStore(str(self._exchanges), self.store), json.dumps([self.rank, value]) + "\n"

        def come() -> None:
            meeting.append("values", line)  # type: ignore[attr-defined]
            if meeting.add("count", 1) % _GONE == self.size:
                meeting.set("complete", "yes")

        self._ask(come)
        return meeting

    def _go(self, meeting: dist.Store) -> None:
        def go() -> None:
            if meeting.add("count", _GONE) // _GONE == self.size:
                for key in ("values", "count", "complete"):
                    meeting.delete_key(key)

        self._tell(go)

    def post(self, value: Any) -> None:
        """Take part in an exchange without waiting for its result."""
        self._go(self._come(value))

    def exchange(self, value: Any, occasion: str = "connect") -> list[Any]:
        """Every rank's `value`, as JSON. Names the ranks that don't show up. The last to leave clears the keys."""
        meeting, start, seconds = self._come(value), time.monotonic(), self.setup_timeout.total_seconds()
        while not self._ask(lambda: meeting.check(["complete"])) and (waited := time.monotonic() - start) < seconds:
            time.sleep(min(0.001 + waited / 8, 0.1))
        lines = self._ask(lambda: meeting.get("values")).splitlines()
        self._go(meeting)
        values = dict(json.loads(b"[" + b",".join(lines) + b"]"))
        if missing := [member for rank, member in enumerate(self.members) if rank not in values]:
            names = ", ".join(f"rank {member}" for member in missing)
            raise FaultError(f"{names} did not join {occasion} within {seconds:g} s", missing[0])
        return [values[rank] for rank in range(self.size)]

    def sweep(self, folder: str) -> None:
        """Collective: delete the keys that another library has put under `folder`, once all ranks are done there."""
        self.exchange(None)
        store = dist.PrefixStore(folder, self.store)
        if self.rank == 0:
            self._tell(lambda: [store.delete_key(key) for key in store.list_keys()])

    def leave_note(self, note: str) -> None:
        """Tell the peers in words why this rank gave up."""
        self._tell(lambda: self.store.set(f"note/{self.rank}", note))

    def read_note(self, rank: int) -> str | None:
        key = f"note/{rank}"
        return self._tell(lambda: self.store.get(key).decode() if self.store.check([key]) else None)

    def answer_roll(self) -> None:
        """Say that this rank is alive, after a fault."""
        self._tell(lambda: self.store.append("roll", f"{self.rank} "))  # type: ignore[attr-defined]

    def call_roll(self) -> list[int]:
        """The ranks that don't answer soon. A failed collective doesn't say whom it waited for."""
        self.answer_roll()
        deadline = time.monotonic() + _ROLL_CALL_S
        while answers := self._tell(lambda: self.store.check(["roll"]) and self.store.get("roll")):
            absent = set(range(self.size)) - set(map(int, answers.split()))
            if not absent or time.monotonic() > deadline:
                return sorted(absent)
            time.sleep(_ROLL_CALL_S / 10)
        return []
