"""The ranks of one communicator, and how they talk while setting it up: through a key-value store."""

import copy
import datetime
import os
import time
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch.distributed as dist

from ep_comm.data.errors import ArgumentError
from ep_comm.ranks.asking import NOTE_TIMEOUT_S, ask, tell, within
from ep_comm.ranks.meeting import Meeting, absence, check_subjects
from ep_comm.ranks.opening import Opening

_Result = TypeVar("_Result")
# Ranks reach `connect` seconds apart even when a step's timeout is tight.
SHORTEST_SETUP_TIMEOUT_S = 30.0
_MOST_ROUNDS = 10**9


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
        """No other group has used `store`. `neighbours` is a dict that all ranks share if they live in one process."""
        self.rank, self.size, self.process_group, self.neighbours = rank, size, process_group, neighbours
        self.is_virtual = neighbours is not None and size > 1
        self.members: Sequence[int] = range(size)
        """The number by which users know each rank. It differs from the rank in a `part`, and after a loss."""
        self.setup_timeout = datetime.timedelta(seconds=max(timeout_s, SHORTEST_SETUP_TIMEOUT_S))
        self.store, self.subject = store, "connect"
        self.number = 0
        """Tells the call that made this group from the others of the same ranks, alike on all of them."""
        self.generation = 0
        """Counts the stores that these ranks have left behind."""
        self.is_hopeless: Callable[[], bool] = bool
        """Ends a wait early."""
        self._process, self.exchanges = os.getpid(), 0

    @classmethod
    def of(cls, group: dist.ProcessGroup | None, timeout_s: float, subject: str = "set-up") -> "Group":
        """Collective: the caller's process group, or the default one, or else a single rank, met for `subject`."""
        return cls.unmet(group, timeout_s).meet(subject)

    @classmethod
    def unmet(cls, group: dist.ProcessGroup | None, timeout_s: float) -> "Group":
        """The same ranks as `of`, but only good for `meet`. Talks to nobody."""
        if group is None and dist.is_initialized():
            group = dist.group.WORLD
        if group is None:
            return cls(0, 1, dist.HashStore(), timeout_s, neighbours={})
        if not isinstance(group, dist.ProcessGroup):
            raise ArgumentError(f"group must be a process group that includes this process, not {group!r}")
        neighbours: dict[Any, Any] | None = {} if group.size() == 1 else None
        return cls(group.rank(), group.size(), group.get_group_store(), timeout_s, group, neighbours)

    def meet(self, subject: str, after_steps: int | None = None) -> "Group":
        """Collective: these ranks, for the exchanges of one call. No earlier call can disturb them, however it ended.

        `after_steps` counts the steps so far, for a call that steps must outlive. A rank that skips it waits in its
        next step meanwhile, so the others give up before that step would.
        """
        seconds = self._timeout_s
        if after_steps is not None:
            seconds = min(seconds, max(seconds / 2, SHORTEST_SETUP_TIMEOUT_S))
        met, opening = copy.copy(self), Opening(self.store, self.rank, self.size, self._timeout_s)
        number, met.store = opening.join(subject, seconds, after_steps, self.members)
        met.number, met.subject, met.exchanges = self.generation * _MOST_ROUNDS + number, subject, 0
        return met

    def part(self, members: Sequence[int]) -> "Group":
        """The group of `members`, one of which is this rank. Talks to nobody."""
        part = copy.copy(self)
        part.rank, part.size, part.members = members.index(self.members[self.rank]), len(members), members
        part.store, part.process_group = dist.PrefixStore(f"part/{self.exchanges}/{members[0]}", self.store), None
        return part

    def moved(self, store: dist.Store, members: Sequence[int], generation: int) -> "Group":
        """`part`, on a new store."""
        moved = self.part(members)
        moved.store, moved.process_group, moved.generation, moved.exchanges = store, self.process_group, generation, 0
        return moved

    @property
    def is_inherited(self) -> bool:
        """Whether this is a forked child's copy. It shares the parent's sockets and memory, and must not use them."""
        return os.getpid() != self._process

    @property
    def _timeout_s(self) -> float:
        return self.setup_timeout.total_seconds()

    def bounded(self, call: Callable[[], _Result]) -> _Result:
        """The result of `call`, which may wait on the store for the setup timeout, or else a RuntimeError."""
        return within(self._timeout_s + NOTE_TIMEOUT_S, call, self.is_hopeless)

    def _tell(self, call: Callable[[], _Result]) -> _Result | None:
        return None if self.is_inherited else tell(call)

    def _come(self, value: Any, subject: str) -> Meeting:
        self.exchanges += 1
        meeting = Meeting(self.store, str(self.exchanges), self.rank, self.size, self._timeout_s)
        meeting.come([subject, value])
        return meeting

    def post(self, value: Any, subject: str | None = None) -> None:
        """Take part in an exchange without waiting for its result."""
        self._come(value, subject or self.subject).go()

    def exchange(self, value: Any, subject: str | None = None) -> list[Any]:
        """Every rank's `value`, as JSON. Once a rank has given up waiting, it fails on all, the latecomers too."""
        subject = subject or self.subject
        meeting = self._come(value, subject)
        try:
            missing = meeting.verdict(time.monotonic() + self._timeout_s, self.is_hopeless)
        except KeyboardInterrupt:
            meeting.call_off([self.rank])
            raise
        answers = meeting.values()
        meeting.go()
        if missing:
            raise absence([self.members[rank] for rank in missing], subject, self._timeout_s)
        check_subjects({self.members[rank]: theirs for rank, (theirs, _) in answers.items()}, subject)
        return [answers[rank][1] for rank in range(self.size)]

    def decide(self, question: str, wish: bool, voters: int) -> bool:
        """The wish of the first of `voters` to ask this `question`. Waits for none of them."""
        store = dist.PrefixStore(f"ep_comm/decisions/{question}", self.store)
        decision = ask(self._timeout_s, lambda: store.compare_set("decision", "", str(wish)))
        self._tell(lambda: store.add("count", 1) == voters and [store.delete_key(key) for key in ("decision", "count")])
        return decision.decode() == str(True)

    def sweep(self, folder: str) -> None:
        """Collective: delete the keys that another library has put under `folder`, once all ranks are done there."""
        self.exchange(None)
        store = dist.PrefixStore(folder, self.store)
        if self.rank == 0:
            self._tell(lambda: [store.delete_key(key) for key in store.list_keys()])

    def leave_note(self, note: str) -> None:
        """Tell the peers in words why this rank gave up."""
        self._tell(lambda: self.store.set(f"note/{self.members[self.rank]}", note))

    def read_note(self, rank: int) -> str | None:
        key = f"note/{rank}"
        return self._tell(lambda: self.store.get(key).decode() if self.store.check([key]) else None)
