"""`record`: the observer that saves each rank's stages."""

import contextlib
import copy
import dataclasses
import os
import threading
import warnings
import weakref
from collections.abc import Hashable, Iterable, Iterator
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from ep_comm.comm.observers import PROCESS_OBSERVERS, Watched
from ep_comm.data.batch import Batch
from ep_comm.data.errors import ArgumentError
from ep_comm.data.placement import fingerprint
from ep_comm.data.printable import printable
from ep_comm.data.quantized import global_scale_tensor
from ep_comm.diff import batches, files, layouts
from ep_comm.diff.numbering import Numbering
from ep_comm.diff.settings import DEFAULT_MAX_BYTES, Expects, Settings
from ep_comm.diff.writing import OWNER_ONLY, write_new
from ep_comm.experts import Experts
from ep_comm.protocol.step import Step, Tag, as_bytes

_LOCK = threading.RLock()
_thread = threading.local()
_TAKEN = "it already holds a recording of rank {}; choose a new folder"


def _refusal(folder: Path, reason: object) -> ArgumentError:
    return ArgumentError(f"can't record into {folder}: {reason}")


def _check_folder(folder: Path) -> None:
    """Refuse what can be known before a communicator has shown its group, which is usually the default one."""
    group, rank = (group_name(dist.group.WORLD), dist.get_rank()) if dist.group.WORLD else ("local0", 0)
    status = files.status_path(folder, group, rank)
    try:
        files.make_folders_of(status)
    except OSError as error:
        raise _refusal(folder, error) from None
    if status.exists():
        raise _refusal(folder, _TAKEN.format(rank))


class Stream:
    """Everything that one rank of one group writes into one folder."""

    def __init__(self, settings: Settings, group: str, rank: int, size: int, store: dist.Store) -> None:
        self.settings, self.group, self.rank, self.size = settings, group, rank, size
        self.numbering = Numbering(settings, store, group)
        self.stopped = False
        self._bytes = 0
        self._status = files.status_path(settings.folder, group, rank)

    def claim(self) -> None:
        """Files of two runs in one folder would look like faults."""
        self.stopped = True
        try:
            files.make_folders_of(self._status)
            write_new(self._status, files.encode_status(size=self.size), OWNER_ONLY)
        except OSError as error:
            taken = isinstance(error, FileExistsError) and self._status.exists()
            raise _refusal(self.settings.folder, _TAKEN.format(self.rank) if taken else error) from None
        self.stopped = False

    def write(self, address: files.Address, stage: str, tensors: dict[str, torch.Tensor], info: dict[str, Any]) -> None:
        if self.stopped:
            return
        content, cap = files.encode_stage(tensors, info), self.settings.max_bytes
        self._bytes += len(content)
        if cap is not None and self._bytes > cap:
            return self._stop(info["call"], address, f"it reached the size cap of {cap:,} bytes")
        try:
            files.write_atomically(address.path(self.settings.folder, stage), content)
        except OSError as error:
            self._stop(info["call"], address, f"writing failed ({error})")

    def _stop(self, call: int, address: files.Address, reason: str) -> None:
        self.stopped = True
        warn(f"rank {self.rank} stopped recording at step {address.step}, layer {address.layer}: {reason}")
        with contextlib.suppress(OSError):
            files.write_atomically(self._status, files.encode_status(size=self.size, stopped=reason, call=call))


@dataclasses.dataclass
class Take:
    """One call on one rank, while it is being recorded."""

    stream: Stream
    address: files.Address
    info: dict[str, Any]
    live_rows: torch.Tensor = dataclasses.field(init=False)

    def save(self, stage: str, **tensors: torch.Tensor | None) -> None:
        present = {name: tensor.detach() for name, tensor in tensors.items() if tensor is not None}
        copies = {name: t.to("cpu", memory_format=torch.contiguous_format, copy=True) for name, t in present.items()}
        self.stream.write(self.address, stage, copies, self.info)

    def save_received(self, live: torch.Tensor, by_row: dict[str, torch.Tensor], **whole: torch.Tensor | None) -> None:
        """Dead rows are left out, except from the scales: how that buffer is laid out is one of the questions."""
        self.live_rows = live.cpu().nonzero()[:, 0].to(live.device)
        self.info["row_count"] = len(live)
        self.save("received", rows=self.live_rows, **{name: self.live(rows) for name, rows in by_row.items()}, **whole)

    def live(self, tensor: torch.Tensor) -> torch.Tensor:
        # As bytes, since not every device can index every narrow type.
        if not len(self.live_rows):
            return tensor[:0]
        return as_bytes(tensor)[self.live_rows].view(tensor.dtype).view(len(self.live_rows), *tensor.shape[1:])


class Recorder:
    def __init__(self, settings: Settings, may_raise: bool) -> None:
        self.settings, self.users, self._may_raise = settings, 0, may_raise
        self.refusal: ArgumentError | None = None
        """Raised when `record` ends. Raised in a step, it would leave the communicator with an open batch."""
        self._streams: dict[tuple[str, int], Stream] = {}
        self._local_groups: list[object] = []
        self._callers: weakref.WeakKeyDictionary[Watched, tuple[Hashable, object]] = weakref.WeakKeyDictionary()
        self._takes: dict[Step, Take] = {}
        self._warned_of_capture = False
        self._inherited: list[object] = []

    def forget_the_parent(self) -> None:
        """A forked child claims files of its own, or is refused. It never writes over those of its parent."""
        # Kept alive: the destructor of a store would wait for a thread that the child doesn't have.
        self._inherited.append((self._streams, self._local_groups, self._takes))
        self.refusal, self._streams, self._local_groups, self._takes = None, {}, [], {}

    def stream(self, group: str, rank: int, size: int, store: dist.Store) -> Stream:
        with _LOCK:
            if (group, rank) not in self._streams:
                stream = self._streams[group, rank] = Stream(self.settings, group, rank, size, store)
                try:
                    stream.claim()
                except ArgumentError as error:
                    self.refusal = error
                    if not self._may_raise:
                        warn(str(error))
            return self._streams[group, rank]

    def begin(self, stream: Stream, device: torch.device, tag: Tag, caller: Hashable = None) -> Take | None:
        """Count a call, and return its take if it is to be recorded."""
        if device.type == "cuda" and torch.cuda.is_current_stream_capturing():
            if not self._warned_of_capture:
                self._warned_of_capture = True
                warn("a CUDA graph is being captured, and its replays can't be recorded; run every rank eagerly")
            return None
        tag = tag if tag is None or isinstance(tag, str) else int(tag)
        position = None if stream.stopped else stream.numbering.next(tag, caller)
        if position is None or not self.settings.wants(position.step, position.layer):
            return None
        info = {"size": stream.size, "tag": tag, "layer_from": position.layer_from, "call": position.call}
        return Take(stream, files.Address(position.step, position.layer, stream.group, stream.rank), info)

    def expectation(self, layer: int, format: str, experts: object = None) -> dict[str, Any]:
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
        stream = self.stream(self._group_of(comm), comm.rank, comm.size, comm.group.store)
        if (take := self.begin(stream, comm.device, step.tag, caller)) is None:
            return
        self._takes[step] = take
        take.info |= {
            "transport": comm.transport_name,
            "experts": step.placement.slot_experts,
            "placement": step.placement.table,
        }
        take.info |= {
            "own_quantizer": not step.plan.is_quantized,
            "layout": batch.layout,
            "num_experts": comm.config.num_experts,
        }
        take.info |= {"format": step.plan.format, "combine_format": comm.config.combine_format}
        take.info |= self.expectation(take.address.layer, step.plan.format, experts)
        x, scale = step.x, global_scale_tensor(step.global_scale, step.plan.format, comm.device)
        if step.plan.is_quantized:
            x = layouts.decode(x, step.x_scales, scale, step.plan.encoding)[:, : comm.config.hidden_size].to(
                comm.config.dtype
            )
        take.save("input", x=x, topk_ids=step.topk_ids.cpu().int(), topk_weights=step.topk_weights, global_scale=scale)
        arrived, starts = batch.activations, batches.slot_starts(batch)
        rows = {"values": arrived.values} | {
            name: getattr(batch, name) for name in ("topk_ids", "topk_weights", "source")
        }
        take.save_received(
            batches.live_rows(batch),
            {name: batches.by_row(batch, tensor) for name, tensor in rows.items()},
            scales=None if arrived.scales is None else layouts.memory_of(arrived.scales),
            global_scale=arrived.global_scale,
            starts=starts,
            counts=None if starts is None else batch.counts,
        )

    def finalizing(self, comm: Watched, step: Step, batch: Batch, partial: torch.Tensor) -> None:
        if take := self._takes.get(step):
            is_unweighted = step.plan.layout != "rows" and step.result_weights is not None
            weights = take.live(batches.by_row(batch, batch.topk_weights)) if is_unweighted else None
            take.save("experts", partial=take.live(batches.by_row(batch, partial)), topk_weights=weights)

    def finalized(self, comm: Watched, step: Step, output: torch.Tensor) -> None:
        if take := self._takes.pop(step, None):
            take.save("output", y=output)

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


def _name_of_members(members: tuple[int, ...]) -> str:
    if len(members) <= 4:
        return "ranks" + "_".join(map(str, members))
    if members == tuple(range(members[0], members[-1] + 1)):
        return f"ranks{members[0]}-{members[-1]}"
    return f"ranks{members[0]}_{members[1]}_etc{fingerprint(members) % 16**8:08x}"


def group_name(group: dist.ProcessGroup) -> str:
    """Named after its members, so that a reconnect goes on where the last communicator stopped."""
    try:
        return _name_of_members(tuple(dist.get_process_group_ranks(group)))
    except (KeyError, ValueError):  # a group that was built outside torch.distributed's registry
        return f"group{group.size()}"


def warn(message: str) -> None:
    warnings.warn(f"ep_comm.record: {printable(message)}", RuntimeWarning, stacklevel=2)


def active_recorders() -> list[Recorder]:
    return [observer for observer in PROCESS_OBSERVERS if isinstance(observer, Recorder)]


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
) -> Iterator[None]:
    """Save every stage of this process's MoE calls into `folder`, for `ep-comm diff`. All ranks enter it together.

    `expects` is the format that your own experts read, or the `Experts` that you call without `MoE`, or a dict of
    either by layer. Step 0 is the first step, or the first after `start_file` has appeared. A rank stops, with a
    warning, before it has written `max_bytes`. `layers_per_step` numbers the layers of untagged calls.
    """
    settings = Settings.checked(folder, steps, layers, expects, start_file, max_bytes, layers_per_step)
    with _LOCK:
        # Virtual ranks may each enter the same recording.
        recorder = next((other for other in active_recorders() if other.settings.folder == settings.folder), None)
        if recorder is None:
            _check_folder(settings.folder)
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
