"""Lets the threads that call one layer take turns."""

import contextlib
import queue
from collections.abc import Iterator

from ep_comm.data.errors import ArgumentError


class Turns:
    """A semaphore. This one's fast path has no Python lock, which matters beside a step of a few microseconds."""

    def __init__(self, count: int) -> None:
        self._count, self._free = count, queue.SimpleQueue[None]()
        for _ in range(count):
            self._free.put(None)

    def __reduce__(self) -> tuple[type, tuple[int]]:
        return Turns, (self._count,)

    def __enter__(self) -> None:
        self._free.get()

    def __exit__(self, *_: object) -> None:
        self._free.put(None)

    @contextlib.contextmanager
    def alone(self, timeout_s: float) -> Iterator[None]:
        """Wait for the calls under way, and keep new ones out."""
        with contextlib.ExitStack() as taken:
            for _ in range(self._count):
                try:
                    taken.callback(self._free.put, self._free.get(timeout=timeout_s))
                except queue.Empty:
                    raise ArgumentError(f"a call of the layer is still under way after {timeout_s:g} s") from None
            yield
