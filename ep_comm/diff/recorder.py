"""`record`: decides which calls are recorded, and is the observer of ep_comm's own."""

import contextlib
import copy
import functools
import os
import threading
import weakref
from collections.abc import Hashable, Iterable, Iterator
from typing import Any

import torch
import torch.distributed as dist

from ep_comm.comm.observers import PROCESS_OBSERVERS, Watched
from ep_comm.data.batch import Batch
from ep_comm.data.errors import ArgumentError
from ep_comm.diff import files, graphs
from ep_comm.diff.own_calls import OwnCall
from ep_comm.diff.settings import DEFAULT_GRAPH_BYTES, DEFAULT_MAX_BYTES, Expects, Settings
from ep_comm.diff.stream import Place, Stream, check_folder, group_name, warn
from ep_comm.diff.take import Keeper, Take
from ep_comm.experts import Experts
from ep_comm.protocol.step import Step, Tag

_LOCK = threading.RLock()
_thread = threading.local()


class Recorder:
    def __init__(self, settings: Settings, may_raise: bool) -> None:
        self.settings, self.users, self._may_raise = settings, 0, may_raise
        self.refusal: ArgumentError | None = None
        """Raised when `record` ends. Raised in a step, it would leave the communicator with an open batch."""
        self.is_paused = False
        """Calls are not counted, as while a server warms up. Graphs are still made ready to be recorded."""
        self._streams: dict[tuple[str, int], Stream] = {}
        self._local_groups: list[object] = []
        self._callers: weakref.WeakKeyDictionary[Watched, tuple[Hashable, object]] = weakref.WeakKeyDictionary()
        self._calls: dict[Step, OwnCall] = {}
        self._inherited: list[object] = []
        graphs.watch(_graph_bytes)

    def forget_the_parent(self) -> None:
        """A forked child claims files of its own, or is refused. It never writes over those of its parent."""
        # Kept alive: the destructor of a store would wait for a thread that the child doesn't have.
        self._inherited.append((self._streams, self._local_groups, self._calls))
        self.refusal, self._streams, self._local_groups, self._calls = None, {}, [], {}

    def stream(self, place: Place) -> Stream:
        with _LOCK:
            if (place.group, place.rank) not in self._streams:
                stream = self._streams[place.group, place.rank] = Stream(self.settings, place)
                try:
                    stream.claim()
                except ArgumentError as error:
                    self.refusal = error
                    if not self._may_raise:
                        warn(str(error))
            return self._streams[place.group, place.rank]

    def begin(self, stream: Stream, device: torch.device, tag: Tag, caller: Hashable = None) -> Keeper | None:
        """Count a call, and return its keeper if it is to be recorded. A captured call is counted by its replays."""
        tag = tag if tag is None or isinstance(tag, str) else int(tag)
        if stream.stopped:
            return None
        if not graphs.Gpu.is_capturing(device):
            return self._count(stream, tag, caller)
        call = graphs.CapturedCall(stream, functools.partial(self._count, stream, tag, caller))
        return call if self.settings.wants_layer(stream.numbering.layer_of(tag, caller)) else None

    def _count(self, stream: Stream, tag: Tag, caller: Hashable) -> Take | None:
        if not self.users:
            stream.say("a CUDA graph was captured during an earlier recording, so its replays can't be recorded")
        if self.is_paused or stream.stopped or not self.users:
            return None
        position, place = stream.numbering.next(tag, caller), stream.place
        if position is None or not self.settings.wants(position.step, position.layer):
            return None
        info = {"size": place.size, "tag": tag, "layer_from": position.layer_from, "call": position.call}
        return Take(stream, files.Address(position.step, position.layer, place.group, place.rank), info)

    def _expectation(self, format: str, experts: object, layer: int) -> dict[str, Any]:
        """What is known about the experts that will read a batch labelled `format`."""
        expected = self.settings.expected_at(layer)
        known = expected if isinstance(expected, Experts) else experts
        expects = expected if isinstance(expected, str) else format
        if not isinstance(known, Experts):
            return {"expects": expects}
        expects = expects if isinstance(expected, str) or expects in known.formats else known.formats[0]
        shard = {"tp_rank": known.tp_rank, "tp_size": known.tp_size}
        return {"expects": expects, "intermediate_format": known.link.intermediate_format(expects), **shard}

    def serving(self, comm: Watched, layer: Hashable, experts: object) -> None:
        self._callers[comm] = layer, experts

    def prepared(self, comm: Watched, step: Step, batch: Batch) -> None:
        caller, experts = self._callers.pop(comm, (None, None))
        if is_muted() or step.x is None:
            return
        stream = self.stream(Place(self._group_of(comm), comm.rank, comm.size, comm.group.store))
        if (keeper := self.begin(stream, comm.device, step.tag, caller)) is None:
            return
        if keeper.is_captured and comm.size > 1 and comm.group.process_group is None:
            # Waiting for one rank's replay would keep the thread from launching the others'.
            return keeper.leave_out("the CUDA graphs of virtual ranks can't be recorded; run them eagerly")
        expectation = functools.partial(self._expectation, step.plan.format, experts)
        self._calls[step] = OwnCall(keeper, comm, step, batch, expectation)

    def finalizing(self, comm: Watched, step: Step, batch: Batch, partial: torch.Tensor) -> None:
        if call := self._calls.get(step):
            call.computed(step, batch, partial)

    def finalized(self, comm: Watched, step: Step, output: torch.Tensor) -> None:
        if call := self._calls.pop(step, None):
            call.returned(step, output)

    def recovering(self, comm: Watched) -> None:
        """The ranks may have got differently far, so later steps would be paired wrongly."""
        self._calls = {step: call for step, call in self._calls.items() if call.comm is not comm}
        if stream := self._streams.get((self._group_of(comm), comm.rank)):
            stream.end("the ranks called recover")

    def _group_of(self, comm: Watched) -> str:
        group = comm.group
        if group.process_group is not None:
            return group_name(group.process_group)
        # The ranks of a group inside this process share one `neighbours`. Holding it keeps its identity unique.
        with _LOCK:
            if not any(known is group.neighbours for known in self._local_groups):
                self._local_groups.append(group.neighbours)
            number = [known is group.neighbours for known in self._local_groups].index(True)
        return f"local{number}" + (f"-of{dist.get_rank()}" if dist.is_initialized() else "")


def active_recorders() -> list[Recorder]:
    return [observer for observer in PROCESS_OBSERVERS if isinstance(observer, Recorder)]


def _graph_bytes() -> int | None:
    return max((recorder.settings.graph_bytes for recorder in active_recorders()), default=None)


def is_muted() -> bool:
    return getattr(_thread, "muted", False)


@contextlib.contextmanager
def muted() -> Iterator[None]:
    """Leave this thread's communicators unrecorded, while a wrapper around them records the same call."""
    before, _thread.muted = is_muted(), True
    try:
        yield
    finally:
        _thread.muted = before


@contextlib.contextmanager
def record(
    folder: str | os.PathLike[str],
    *,
    steps: Iterable[int] | None = None,
    layers: Iterable[int] | None = None,
    expects: Expects = None,
    start_file: str | os.PathLike[str] | None = None,
    max_bytes: int | None = DEFAULT_MAX_BYTES,
    layers_per_step: int | None = None,
    graph_bytes: int = DEFAULT_GRAPH_BYTES,
) -> Iterator[None]:
    """Save every stage of this process's MoE calls into `folder`, for `ep-comm diff`. All ranks enter it together.

    `expects` is the format that your own experts read, or the `Experts` that you call without `MoE`, or a dict of
    either by layer. Step 0 is the first step, or the first after `start_file` has appeared. A rank stops, with a
    warning, before it has written `max_bytes`. `layers_per_step` numbers the layers of untagged calls.
    CUDA graphs that are captured meanwhile copy their stages into a buffer of `graph_bytes`, which they share.
    """
    settings = Settings.checked(folder, steps, layers, expects, start_file, max_bytes, layers_per_step, graph_bytes)
    with _LOCK:
        # Virtual ranks may each enter the same recording.
        recorder = next((other for other in active_recorders() if other.settings.folder == settings.folder), None)
        if recorder is None:
            check_folder(settings.folder)
            recorder = Recorder(settings, may_raise=True)
            PROCESS_OBSERVERS.append(recorder)
        recorder.users += 1
    try:
        yield
    finally:
        with _LOCK:
            recorder.users -= 1
            if not recorder.users:
                PROCESS_OBSERVERS.remove(recorder)
    if recorder.refusal is not None:
        raise copy.copy(recorder.refusal)


def _after_fork() -> None:
    # Another thread may have held the lock.
    global _LOCK
    _LOCK = threading.RLock()
    for recorder in active_recorders():
        recorder.forget_the_parent()


os.register_at_fork(after_in_child=_after_fork)


def record_if_the_environment_asks() -> None:
    if settings := Settings.from_environment():
        # A server whose code nobody touched must go on serving if its folder is unusable.
        recorder = Recorder(settings, may_raise=False)
        recorder.users = 1
        PROCESS_OBSERVERS.append(recorder)
        for variable in ("VLLM_PLUGINS", "SGLANG_PLUGINS"):
            if (listed := os.environ.get(variable)) and "ep_comm_record" not in listed:
                warn(f"{variable} doesn't list ep_comm_record, so the server's own transports won't be recorded")
