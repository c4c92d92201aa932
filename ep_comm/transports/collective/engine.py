"""The collectives under `naive`, `all_to_all` and `two_level`, on a process group of their own.

With its own group a communicator has its own timeout, can abort without harming the caller's groups, and gets
NCCL even if the caller's group is gloo.
"""

import atexit
import contextlib
import datetime
import math
import os
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist

from ep_comm.data.errors import UnavailableError
from ep_comm.ranks.group import Group
from ep_comm.transports.polling import poll
from ep_kernels.runtime import torch_collectives

Work = Callable[[], None]
"""Completes a collective: blocks on gloo, and makes the current stream wait on NCCL."""

# By default NCCL's watchdog ends the process. These make it abort the communicator only.
_WATCHDOG_SETTINGS = {
    "TORCH_NCCL_ASYNC_ERROR_HANDLING": "2",
    "TORCH_NCCL_ENABLE_MONITORING": "0",
    "TORCH_NCCL_DUMP_ON_TIMEOUT": "0",
    "TORCH_NCCL_PROPAGATE_ERROR": "0",
    "TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC": "100",
}
# Like torch's own groups, an NCCL backend lasts until it is closed or the program ends.
_OPEN: set["Engine"] = set()
os.register_at_fork(after_in_child=_OPEN.clear)


class CollectiveFailed(Exception):
    pass


@contextlib.contextmanager
def _environment(settings: dict[str, str]) -> Iterator[None]:
    before = {name: os.environ.get(name) for name in settings}
    os.environ.update(settings)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                del os.environ[name]
            else:
                os.environ[name] = value


@contextlib.contextmanager
def _reported() -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError:
        raise
    except RuntimeError as error:
        raise CollectiveFailed(str(error).partition("\n")[0]) from error


class Engine:
    def __init__(self, group: Group, device: torch.device, timeout_s: float) -> None:
        self._device, self._timeout_s = device, timeout_s
        self._backend: Any = None
        # Ranks inside one process can't use NCCL, and gloo also moves CUDA tensors.
        self._is_nccl = device.type == "cuda" and group.neighbours is None
        self.was_captured = self.is_interrupted = False
        if group.size == 1:
            return
        store = dist.PrefixStore(folder := f"collectives-{group.exchanges}", group.store)
        try:
            group.bounded(lambda: self._connect(store, group))
        except (RuntimeError, CollectiveFailed) as error:
            raise UnavailableError(f"{'NCCL' if self._is_nccl else 'gloo'} could not connect: {error}") from error
        if self._is_nccl:
            _OPEN.add(self)
        group.sweep(folder)

    def _connect(self, store: dist.Store, group: Group) -> None:
        with torch.cuda.device(self._device) if self._device.type == "cuda" else contextlib.nullcontext():
            self._backend = self._new_backend(store, group)
            self._connect_all_pairs(group)
        # `wait_for_stream` gives a better error, so NCCL's own watchdog is only the backstop.
        self._backend.set_timeout(datetime.timedelta(seconds=self._timeout_s + 2 * self._is_nccl))

    def _new_backend(self, store: dist.Store, group: Group) -> Any:
        if not self._is_nccl:
            return dist.ProcessGroupGloo(store, group.rank, group.size, group.setup_timeout)
        with _environment(_WATCHDOG_SETTINGS):
            return torch_collectives.nccl_backend(store, group.rank, group.size, self._device, group.setup_timeout)

    def _connect_all_pairs(self, group: Group) -> None:
        """NCCL connects on first use, with no timeout, so that must not be in a step."""
        one, many = torch.zeros(1, device=self._device), torch.zeros(group.size, device=self._device)
        self.all_gather(many, one)()
        self.reduce_scatter(one, many)()
        self.all_to_all(torch.empty_like(many), many, [1] * group.size, [1] * group.size)()
        self.wait_for_stream(group.setup_timeout.total_seconds())

    @property
    def can_be_captured(self) -> bool:
        return self._is_nccl or self._backend is None

    def _start(self, collective: Callable[..., dist.Work], output: torch.Tensor, source: torch.Tensor) -> Work:
        if self._backend is None:
            output.view(source.shape).copy_(source)
            return lambda: None
        with _reported():
            work = collective(self._backend, output, source)

        def finish() -> None:
            with _reported():
                # Gloo has its own timeout, but neither Ctrl-C nor another thread can end its wait.
                if not self._is_nccl:
                    self._poll(work.is_completed, math.inf, spin_s=0)
                work.wait()

        return finish

    def all_gather(self, output: torch.Tensor, source: torch.Tensor) -> Work:
        if not source.numel():
            return lambda: None
        return self._start(torch_collectives.all_gather, output.view(-1), source.view(-1))

    def reduce_scatter(self, output: torch.Tensor, source: torch.Tensor) -> Work:
        if not source.numel():
            return lambda: None
        if self._is_nccl:
            return self._start(torch_collectives.reduce_scatter, output.view(-1), source.view(-1))
        # Gloo's own does its work inside `wait`.
        parts = source.new_empty((source.numel() // output.numel(), *output.shape))
        arrive = self.all_to_all(parts.view(-1), source.view(-1), [], [])

        def finish() -> None:
            arrive()
            torch.sum(parts, dim=0, out=output)

        return finish

    def all_to_all(self, output: torch.Tensor, source: torch.Tensor, incoming: list[int], outgoing: list[int]) -> Work:
        """With empty lists, the parts are equal."""
        sizes = (incoming, outgoing, dist.AllToAllOptions())
        return self._start(lambda backend, *tensors: backend.alltoall_base(*tensors, *sizes), output, source)

    def _poll(self, is_done: Callable[[], bool], timeout_s: float, spin_s: float) -> None:
        if not poll(lambda: self.is_interrupted or is_done(), timeout_s, spin_s):
            raise CollectiveFailed("timed out")
        if self.is_interrupted:
            raise CollectiveFailed("this rank was closed or interrupted")

    def wait_for_stream(self, timeout_s: float | None = None, unless: Callable[[], object] = bool) -> None:
        if self._device.type == "cuda":
            stream = torch.cuda.current_stream(self._device)
            self._poll(lambda: stream.query() or bool(unless()), timeout_s or self._timeout_s, spin_s=0.01)

    def interrupt(self) -> None:
        self.is_interrupted = True

    def close(self, flush: bool) -> None:
        """Teardown blocks while a graph or an unfinished collective uses the backend, so a thread may be left to it."""
        backend, self._backend = [self._backend], None
        if backend[0] is not None and self._is_nccl:
            _OPEN.discard(self)
            # Collectives that were started point at the backend without keeping it alive.
            self._closed_backend = backend[0]
            teardown = threading.Thread(target=_tear_down, args=(backend[0], flush), daemon=True)
            teardown.start()
            teardown.join(1.0 if self.was_captured else self._timeout_s + 5)
        elif self.is_interrupted:
            threading.Thread(target=backend.clear, daemon=True).start()

    def close_at_exit(self) -> None:
        """No thread can start now, and a graph that is still alive would block the teardown for ever."""
        if not self.was_captured:
            _tear_down(self._backend, flush=True)


def _tear_down(backend: Any, flush: bool) -> None:
    # The step that failed has its own error. Here torch would only repeat it.
    with contextlib.suppress(RuntimeError):
        if flush:
            backend.shutdown()
        else:
            backend.abort()


@atexit.register
def _close_at_exit() -> None:
    """A program need not close its communicators, but torch would warn of each NCCL backend that is left."""
    for engine in _OPEN:
        engine.close_at_exit()
