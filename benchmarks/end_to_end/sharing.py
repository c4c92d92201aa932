"""Lets engines start side by side, as the GPU's memory allows, and gives each the whole machine while it is timed.

Starting takes several times as long as timing, and mostly needs one core.
"""

import contextlib
import os
import signal
import threading
import time
from collections.abc import Iterator

_DRAIN_S = 0.3
"""For the kernels that a paused engine has launched."""


class Machine:
    def __init__(self, gpu_bytes: int, most_engines: int) -> None:
        self._gpu_bytes, self.most_engines, self._held = gpu_bytes, most_engines, dict[int, int]()
        self._change, self._timing = threading.Condition(), threading.Lock()
        self._groups: set[int] = set()
        self._waiting: dict[int, int] = {}
        self._paused_s, self._paused_since = 0.0, 0.0
        self.is_stopped = False

    def running_s(self) -> float:
        """A clock that stands still during pauses."""
        return (self._paused_since or time.monotonic()) - self._paused_s

    @contextlib.contextmanager
    def process(self, group: int) -> Iterator[None]:
        """A process group that others may pause. It is killed at the end, with the compilers that it has started."""
        with self._timing:
            self._groups.add(group)
        try:
            if self.is_stopped:
                _signal(group, signal.SIGKILL)
            yield
        finally:
            _signal(group, signal.SIGKILL)
            self._groups.discard(group)

    @contextlib.contextmanager
    def memory(self, place: int, size: int) -> Iterator[None]:
        """Of those that fit, the lowest `place` goes first. One that fits nowhere gets the GPU to itself."""

        def fits(wanted: int) -> bool:
            has_room = sum(self._held.values()) + wanted <= self._gpu_bytes and len(self._held) < self.most_engines
            return has_room or not self._held

        with self._change:
            self._waiting[place] = size
            self._change.wait_for(lambda: place == min((p for p, s in self._waiting.items() if fits(s)), default=-1))
            self._held[place] = self._waiting.pop(place)
            self._change.notify_all()
        try:
            yield
        finally:
            with self._change:
                del self._held[place]
                self._change.notify_all()

    @contextlib.contextmanager
    def alone(self, group: int) -> Iterator[None]:
        with self._timing:
            others, self._paused_since = self._groups - {group}, time.monotonic()
            try:
                for other in others:
                    _signal(other, signal.SIGSTOP)
                time.sleep(_DRAIN_S * bool(others))
                yield
            finally:
                for other in others:
                    _signal(other, signal.SIGCONT)
                self._paused_s, self._paused_since = self._paused_s + time.monotonic() - self._paused_since, 0.0

    def stop(self) -> None:
        self.is_stopped = True
        for group in list(self._groups):
            _signal(group, signal.SIGKILL)


def _signal(group: int, number: signal.Signals) -> None:
    with contextlib.suppress(ProcessLookupError):
        os.killpg(group, number)
