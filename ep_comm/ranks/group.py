"""The ranks of one communicator, and how they talk while setting it up: through a key-value store."""

import contextlib
import datetime
import json
import time
from typing import Any

import torch.distributed as dist

from ep_comm.data.errors import ArgumentError, FaultError

# Ranks reach `connect` seconds apart even when a step's timeout is tight.
SHORTEST_SETUP_TIMEOUT_S = 30.0


class Group:
    def __init__(
        self,
        rank: int,
        size: int,
        store: dist.Store,
        timeout_s: float,
        process_group: dist.ProcessGroup | None = None,
        neighbours: dict[int, Any] | None = None,
    ) -> None:
        """`neighbours` is a dict that all ranks share if they live in one process."""
        self.rank, self.size, self.process_group, self.neighbours = rank, size, process_group, neighbours
        self.setup_timeout = datetime.timedelta(seconds=max(timeout_s, SHORTEST_SETUP_TIMEOUT_S))
        # All ranks connect equally often, so their own counts name the same fresh corner of the store.
        self.store = dist.PrefixStore(f"ep_comm/{store.add(f'ep_comm/connects/{rank}', 1)}", store)
        self._exchanges = 0

    @classmethod
    def of(cls, group: dist.ProcessGroup | None, timeout_s: float) -> "Group":
        """The caller's process group, or the default one, or else a single rank."""
        if group is None and dist.is_initialized():
            group = dist.group.WORLD
        if group is None:
            return cls(0, 1, dist.HashStore(), timeout_s, neighbours={})
        if not isinstance(group, dist.ProcessGroup):
            raise ArgumentError(f"group must be a process group that includes this process, not {group!r}")
        neighbours: dict[int, Any] | None = {} if group.size() == 1 else None
        return cls(group.rank(), group.size(), group.get_group_store(), timeout_s, group, neighbours)

    def post(self, value: Any) -> None:
        """Take part in an exchange without waiting for its result."""
        self._exchanges += 1
        self.store.set(f"{self._exchanges}/{self.rank}", json.dumps(value))

    def exchange(self, value: Any) -> list[Any]:
        """Every rank's `value`, as JSON. Names the ranks that don't show up."""
        self.post(value)
        keys = [f"{self._exchanges}/{rank}" for rank in range(self.size)]
        deadline = time.monotonic() + self.setup_timeout.total_seconds()
        while not self.store.check(keys):
            if time.monotonic() > deadline:
                missing = [rank for rank, key in enumerate(keys) if not self.store.check([key])]
                if missing:
                    names, seconds = ", ".join(f"rank {rank}" for rank in missing), self.setup_timeout.total_seconds()
                    raise FaultError(f"{names} did not join connect within {seconds:g} s", missing[0])
            time.sleep(0.002)
        return [json.loads(self.store.get(key)) for key in keys]

    def leave_note(self, note: str) -> None:
        """Tell the peers in words why this rank gave up. The store may have died with a rank, which is no error."""
        with contextlib.suppress(RuntimeError):
            self.store.set(f"note/{self.rank}", note)

    def read_note(self, rank: int) -> str | None:
        with contextlib.suppress(RuntimeError):
            if self.store.check([f"note/{rank}"]):
                return self.store.get(f"note/{rank}").decode()
        return None
