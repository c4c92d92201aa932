"""The communicator: validation, step state and errors, above a transport that only moves bytes."""

import copy
import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from types import TracebackType
from typing import Any, NoReturn, TypeVar

import torch

from ep_comm.comm.arranging import Arranger
from ep_comm.comm.carrier import Carrier
from ep_comm.comm.observers import Observer
from ep_comm.comm.pending import Pending
from ep_comm.comm.placing import agree_on_placement
from ep_comm.comm.requests import Request, Requests, check_layout, check_outlasts, names
from ep_comm.comm.streams import LaneStreams
from ep_comm.data.batch import Batch
from ep_comm.data.config import Config
from ep_comm.data.errors import ArgumentError, Error, FaultError
from ep_comm.data.placement import Placement, PlacementSpec
from ep_comm.data.quantized import GlobalScale, Quantized
from ep_comm.data.stats import Stats
from ep_comm.protocol.faults import Fault, Kind, StepFailed, to_error
from ep_comm.protocol.step import HISTORY_MODULUS, Step, Tag
from ep_comm.ranks.group import Group
from ep_comm.transports.base import Arrival, Transport
from ep_kernels.numerics.quantize import aligned
from ep_kernels.runtime.launch import load_together
from ep_kernels.runtime.ranges import named_range

_Result = TypeVar("_Result")


class Communicator:
    """Moves tokens to their experts and sums back. Made by `connect`. All ranks make the same calls in order.

    Threads may share it: their calls take turns.
    """

    def __init__(
        self,
        config: Config,
        group: Group,
        transport: Transport,
        placement: Placement,
        transport_name: str,
        transport_reason: str,
        observers: Sequence[Observer],
    ) -> None:
        self.config, self.rank, self.size, self.device = config, group.rank, group.size, transport.device
        self.transport, self.transport_reason = transport_name, transport_reason
        self._group, self._transport, self._observers = group, transport, observers
        self._placement, self._lock = placement, placement.site.lock
        self._requests = Requests(config, self.device, placement)
        self._arranger = Arranger(config, self.size, self.device, transport.sm_count)
        self._streams = LaneStreams(config.max_in_flight, self.device)
        self._carrier = Carrier(group, self.device)
        self._lanes: list[Step | None] = [None] * config.max_in_flight
        self._open: dict[Batch, Step] = {}
        self._history = 0
        self._death: Error | None = None
        self._closed = self._released = self._in_half = False
        # A replay after `close` must not write to memory that has gone to other tensors.
        self._kept_for_graphs: object = None

    @property
    def local_experts(self) -> list[int]:
        """The global ids of this rank's experts, in slot order."""
        return self._placement.local_experts

    @property
    def placement(self) -> list[list[int]]:
        """Every rank's experts."""
        return self._placement.table

    @property
    def islands(self) -> list[list[int]]:
        """The sets of ranks that can map each other's memory, ordered by their first rank."""
        return [list(members) for members in self._transport.islands.members]

    @property
    def expert_load(self) -> torch.Tensor:
        """int64 [num_experts] on the device: the picks that this rank has served. Steps add to it; zero it at will."""
        return self._placement.load

    def set_placement(self, placement: PlacementSpec) -> None:
        """`Placement.update`, of the default placement."""
        self._check_usable()
        self._placement.update(placement)

    def place(self, table: PlacementSpec = None) -> Placement:
        """A placement of its own for one layer, with its own load. Collective. An expert may be on several ranks."""
        with self._lock:
            self._check_usable()
            return agree_on_placement(self._group, self._placement.site, table)

    def warm_up(
        self,
        formats: Iterable[str] = ("none",),
        *,
        layouts: Iterable[str] = ("rows",),
        exact: bool = False,
        quantized: bool = False,
    ) -> None:
        """Compile and load the kernels of `formats`, so that no step has to. Talks to no other rank.

        The keywords say how `prepare` will be called; `quantized` is for an `x` that is a `Quantized`.
        """
        with self._lock:
            self._check_usable()
            layouts, tasks = names("layouts", layouts), list[Callable[[], object]]()
            for _, encoding, row_major in map(self._requests.format, names("formats", formats)):
                for layout in layouts:
                    check_layout(layout)
                    picks = int(exact) if layout == "rows" else self.config.top_k
                    fields = row_major if picks else encoding, quantized and not encoding.is_plain, picks
                    tasks.append(functools.partial(self._transport.warm_up, *fields))
                    if layout != "rows":
                        tasks.append(functools.partial(self._arranger.kernels, encoding))
            load_together(tasks, self.device)

    @named_range("ep_comm.prepare")
    def prepare(
        self,
        x: torch.Tensor | Quantized,
        topk_ids: torch.Tensor,
        topk_weights: torch.Tensor,
        format: str = "none",
        global_scale: GlobalScale = None,
        tag: Tag = None,
        *,
        max_tokens: int | None = None,
        zero_dead_rows: bool = False,
        extras: Mapping[str, torch.Tensor] | None = None,
        placement: Placement | None = None,
        layout: str = "rows",
        alignment: int | None = None,
        exact: bool = False,
    ) -> Batch:
        """Quantize this rank's tokens, send each once to every rank that serves a pick, and return what arrives.

        `tag` names the call (a layer, say), so that ranks that are out of step fault. `max_tokens` is the largest
        token count of any rank in this step, and bounds the rows of the batch. `layout` is "rows", "sorted" or
        "masked". `alignment` is 128 in "masked" and otherwise 1, unless given. `exact` spends a host sync to size
        the batch to what arrives.
        """
        options = (max_tokens, zero_dead_rows, extras, placement, layout, alignment, exact)
        return self._prepare(Request(x, topk_ids, topk_weights, format, global_scale, tag, *options))

    @named_range("ep_comm.prepare")
    def prepare_async(
        self,
        x: torch.Tensor | Quantized,
        topk_ids: torch.Tensor,
        topk_weights: torch.Tensor,
        format: str = "none",
        global_scale: GlobalScale = None,
        tag: Tag = None,
        *,
        max_tokens: int | None = None,
        zero_dead_rows: bool = False,
        extras: Mapping[str, torch.Tensor] | None = None,
        placement: Placement | None = None,
        layout: str = "rows",
        alignment: int | None = None,
        exact: bool = False,
    ) -> Pending[Batch]:
        """Start `prepare`. The inputs must stay unchanged until `wait()`."""
        options = (max_tokens, zero_dead_rows, extras, placement, layout, alignment, exact)
        return self._start_prepare(Request(x, topk_ids, topk_weights, format, global_scale, tag, *options))

    @named_range("ep_comm.finalize")
    def finalize(
        self, partial: torch.Tensor, batch: Batch, out: torch.Tensor | None = None, *, weighted: bool = True
    ) -> torch.Tensor:
        """Return each row of `partial` to its token's rank, and sum there: [tokens, output_size].

        `weighted=False` says that `partial` lacks the router weights, so `batch.topk_weights` are applied in fp32.
        """
        with self._lock:
            step, partial, target = self._begin_return(partial, batch, out, weighted)
            self._run(self._transport.send_back_and_wait, step, partial, target)
            return self._end(step, target, out)

    @named_range("ep_comm.finalize")
    def finalize_async(
        self, partial: torch.Tensor, batch: Batch, out: torch.Tensor | None = None, *, weighted: bool = True
    ) -> Pending[torch.Tensor]:
        """Start `finalize`. `partial` must stay unchanged until `wait()`."""
        with self._lock:
            step, partial, target = self._begin_return(partial, batch, out, weighted)
            self._run(self._transport.send_back, step, partial)
        return Pending(functools.partial(self._finish_finalize, step, target, out), self._lock)

    def check(self, *, wait: bool = True) -> None:
        """Wait for the steps so far, and raise any fault now. This is also how a graph replay is checked.

        `wait=False` only reads host memory, and raises the faults of the steps that the device has finished, or of a
        replay that has waited in NCCL for too long. Any thread may call it at any time.
        """
        if not wait:
            self._check_alive()
            if fault := self._transport.fault():
                raise self._error_of(fault)
            return
        with self._lock:
            self._check_usable()
            self._streams.join()
            self._run(self._transport.synchronize)

    def stats(self) -> Stats:
        """This rank's counters, once its steps so far have ended. They can still be read after a fault."""
        with self._lock:
            if self._closed:
                raise ArgumentError("the communicator is closed")
            self._streams.join()
            return self._transport.stats()

    def close(self) -> None:
        """Release the buffers. Raises no fault: call `check` first for that. A step in another thread raises.

        Waits for no other rank, except that a collective transport gives its last messages `timeout_s` to arrive.
        """
        if self._closed or self._group.is_inherited:
            return
        self._closed = True
        if self._in_half:
            self._transport.interrupt(Fault(Kind.CLOSED, self.rank, self.rank))
        with self._lock:
            # Still set if a signal handler has called this from inside the half, which then releases on its way out.
            if not self._in_half:
                self._release()

    def _release(self) -> None:
        if not self._released:
            self._released = True
            self._open.clear()
            self._streams.join()
            self._carrier.close(healthy=True)
            self._transport.close(self._death is None)

    def __enter__(self) -> "Communicator":
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        """Closes. A fault that no call has raised yet is raised here, so that the last step's can't be missed."""
        try:
            if self._death is None and not self._closed and not self._group.is_inherited:
                if error is None:
                    self.check()
                else:
                    self._group.leave_note(f"{type(error).__name__}: {error}")
        finally:
            self.close()

    def __repr__(self) -> str:
        return f"<Communicator rank {self.rank} of {self.size} on {self.device}, {self.transport}>"

    def _prepare(self, request: Request) -> Batch:
        with self._lock:
            step = self._begin(request)
            return self._open_batch(step, self._run(self._transport.send_and_wait, step), None)

    def _start_prepare(self, request: Request) -> Pending[Batch]:
        with self._lock:
            step = self._begin(request)
            self._run(self._transport.send, step)
            early = self._run(self._arranger.masked_batch, step) if step.layout == "masked" else None
        return Pending(functools.partial(self._finish_prepare, step, early), self._lock, early)

    def _begin(self, request: Request) -> Step:
        self._check_usable()
        if all(self._lanes):
            raise ArgumentError(f"prepare was called before finalize, with max_in_flight={self.config.max_in_flight}")
        self._transport.check_capture()
        try:
            # Every rank takes the lowest free lane, so they agree on it without talking.
            step = self._requests.step(request, self._lanes.index(None), self._history)
        except Exception as error:
            self._refuse(error, None)
        if self._transport.capturing():
            if step.exact:
                raise ArgumentError("exact=True reads its sizes on the host, so a CUDA graph can't capture it")
            step.table.note_capture()
            self._kept_for_graphs = self._transport.buffers()
            if step.is_arranged:
                step.placement.note_capture()
        self._lanes[step.lane] = step
        step.placement.open_batches += 1
        self._note_half(step, 0)
        self._streams.follow(step)
        return step

    def _note_half(self, step: Step, half: int) -> None:
        """Hash the halves since all lanes were last free. Ranks that order them differently would mix up their lanes.

        The hash travels in the next header. It restarts at rest, so that a graph's replay agrees with an eager step.
        """
        busy = any(self._lanes)
        self._history = (self._history * 37 + 4 * step.lane + half + 1) % HISTORY_MODULUS if busy else 0

    @named_range("ep_comm.prepare.wait")
    def _finish_prepare(self, step: Step, early: Batch | None) -> Batch:
        self._check_usable()
        self._streams.follow(step)
        return self._open_batch(step, self._run(self._transport.wait, step), early)

    def _open_batch(self, step: Step, arrival: Arrival, early: Batch | None) -> Batch:
        self._note_half(step, 1)
        batch = self._run(self._arranger.batch_for, step, arrival, self._transport, early)
        self._open[batch] = step
        for observer in self._observers:
            observer.prepared(self, step, batch)
        return batch

    def _begin_return(
        self, partial: torch.Tensor, batch: Batch, out: torch.Tensor | None, weighted: bool
    ) -> tuple[Step, torch.Tensor, torch.Tensor]:
        self._check_usable()
        step = self._open.get(batch) if isinstance(batch, Batch) else None
        if step is None:
            raise ArgumentError("finalize needs an open batch of this communicator; this one is stale or foreign")
        try:
            self._requests.check_return(step, batch, partial, out, weighted)
            if out is not None:
                check_outlasts(out, self._open)
                self._transport.check_output(out)
            if out is None or not out.is_contiguous() or out.data_ptr() % 16:
                shape = (step.token_count, self.config.output_size)
                out = torch.empty(shape, dtype=self.config.dtype, device=self.device)
            if not weighted and step.gather is not None:
                step.gather = step.gather._replace(weights=batch.topk_weights)
            self._streams.follow(step)
            partial = aligned(partial)
        except Exception as error:
            self._refuse(error, step)
        del self._open[batch]
        self._note_half(step, 2)
        for observer in self._observers:
            observer.finalizing(self, step, batch, partial)
        return step, partial, out

    @named_range("ep_comm.finalize.wait")
    def _finish_finalize(self, step: Step, target: torch.Tensor, out: torch.Tensor | None) -> torch.Tensor:
        self._check_usable()
        self._streams.follow(step)
        self._run(self._transport.wait_back, step, target)
        return self._end(step, target, out)

    def _end(self, step: Step, target: torch.Tensor, out: torch.Tensor | None) -> torch.Tensor:
        self._lanes[step.lane] = step.transit = step.gather = None
        step.placement.open_batches -= 1
        self._note_half(step, 3)
        output = target if out is None or out is target else out.copy_(target)
        for observer in self._observers:
            observer.finalized(self, step, output)
        return output

    def _run(self, half: Callable[..., _Result], *args: Any) -> _Result:
        try:
            self._in_half = True
            self._check_open()
            result = half(*args)
            self._check_open()
        except BaseException as error:
            if self._closed:
                self._release()
                raise ArgumentError("the communicator was closed during this call") from None
            if isinstance(error, StepFailed):
                self._die(error.fault)
            # Half a step can't be taken back, whatever interrupted it.
            self._abort(error, None)
            raise
        finally:
            self._in_half = False
        if fault := self._transport.fault():
            self._die(fault)
        return result

    def _check_open(self) -> None:
        if self._closed:
            raise ArgumentError("the communicator is closed")

    def _check_alive(self) -> None:
        self._check_open()
        if self._death is not None:
            raise copy.copy(self._death)

    def _check_usable(self) -> None:
        if self._closed or self._death is not None:
            self._check_alive()
        if fault := self._transport.fault():
            self._die(fault)

    def _error_of(self, fault: Fault) -> FaultError:
        note = None
        if fault.kind in (Kind.REFUSED, Kind.CLOSED) and fault.culprit is not None:
            note = self._group.read_note(fault.culprit)
        return to_error(fault, self.rank, self.config, self._requests.tags, note)

    def _die(self, fault: Fault) -> NoReturn:
        error = self._error_of(fault)
        self._death = FaultError(f"the communicator is dead after an earlier fault: {error}", error.rank)
        self._transport.abandon(fault)
        raise error from None

    def _refuse(self, error: Exception, step: Step | None = None) -> NoReturn:
        """Raise `error` in place of a `prepare`, or of `step`'s `finalize`. A lone rank stays usable."""
        if self.size > 1:
            self._abort(error, step, between_halves=True)
        raise error

    def _abort(self, error: BaseException, step: Step | None, between_halves: bool = False) -> None:
        cause = str(error) if isinstance(error, Error) else f"{type(error).__name__}: {error}"
        self._death = FaultError(f"the communicator is dead after this rank aborted a step: {cause}", self.rank)
        self._group.leave_note(cause)
        fault = Fault(Kind.REFUSED, self.rank, self.rank, returning=step is not None)
        if between_halves or isinstance(error, Error):
            self._transport.refuse(fault, step)
        else:
            if not isinstance(error, Exception):
                self._transport.interrupt(fault)  # Ctrl-C must not leave a kernel or a collective waiting
            self._transport.abandon(fault)
