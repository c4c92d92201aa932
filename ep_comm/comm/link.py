"""A rank's link to the others: the halves of each step in order, and what ends them. A transport moves the bytes."""

import copy
import functools
from collections.abc import Callable, Sequence
from typing import Any, NoReturn, TypeVar

import torch

from ep_comm.comm.arranging import Arranger, as_it_arrived
from ep_comm.comm.carrier import Carrier
from ep_comm.comm.observers import Observer
from ep_comm.comm.pending import Pending
from ep_comm.comm.planning import Planner, Request
from ep_comm.comm.streams import LaneStreams
from ep_comm.data.batch import Batch
from ep_comm.data.errors import ArgumentError, Error, FaultError
from ep_comm.data.placement import Placement
from ep_comm.data.stats import Stats
from ep_comm.protocol.faults import Fault, Kind, StepFailed, to_error
from ep_comm.protocol.step import HISTORY_MODULUS, Step
from ep_comm.ranks.group import Group
from ep_comm.transports.base import Arrival, Transport
from ep_kernels.numerics.quantize import aligned
from ep_kernels.runtime.ranges import named_range

_Result = TypeVar("_Result")
_CLOSED = "the communicator is closed"


class Link:
    """`Communicator` is its public face. Layers and integrations use it directly."""

    def __init__(
        self, group: Group, transport: Transport, name: str, placement: Placement, observers: Sequence[Observer]
    ) -> None:
        self.config, self.rank, self.size, self.device = transport.config, group.rank, group.size, transport.device
        self.group, self.transport, self.transport_name, self.observers = group, transport, name, observers
        self.lock = placement.site.lock
        self.planner = Planner(self.config, self.size, self.device, placement)
        self.arranger = Arranger(self.config, self.size, self.device, transport.sm_count)
        self.carrier = Carrier(group, self.device)
        self._streams = LaneStreams(self.config.max_in_flight, self.device, transport.in_transit)
        self._lanes: list[Step | None] = [None] * self.config.max_in_flight
        self._open: dict[Batch, Step] = {}
        self._history = 0
        self._death: Error | None = None
        self.is_closed = self._released = self._in_half = False
        # A replay after `close` must not write to memory that has gone to other tensors.
        self._kept_for_graphs: object = None

    @property
    def is_alive(self) -> bool:
        return self._death is None and not self.is_closed

    @property
    def is_between_steps(self) -> bool:
        return not any(self._lanes)

    @named_range("ep_comm.prepare")
    def prepare(self, request: Request) -> Batch:
        with self.lock:
            step = self._begin(request)
            return self._open_batch(step, self._run(self.transport.send_and_wait, step), None)

    @named_range("ep_comm.prepare")
    def prepare_async(self, request: Request) -> Pending[Batch]:
        with self.lock:
            step = self._begin(request)
            self._run(self.transport.send, step)
            early = self._run(self.arranger.masked_batch, step) if step.plan.layout == "masked" else None
        return Pending(functools.partial(self._finish_prepare, step, early), self.lock, early)

    @named_range("ep_comm.prepare.wait")
    def _finish_prepare(self, step: Step, early: Batch | None) -> Batch:
        self.check_usable()
        self._streams.follow(step)
        return self._open_batch(step, self._run(self.transport.wait, step), early)

    @named_range("ep_comm.finalize")
    def finalize(
        self, partial: torch.Tensor, batch: Batch, out: torch.Tensor | None = None, weighted: bool = True
    ) -> torch.Tensor:
        """If the batch's route has `lists`, `partial` starts with a result for each pick."""
        with self.lock:
            step, partial, target = self._begin_return(partial, batch, out, weighted)
            self._run(self.transport.send_back_and_wait, step, partial, target)
            return self._end(step, target, out)

    @named_range("ep_comm.finalize")
    def finalize_async(
        self, partial: torch.Tensor, batch: Batch, out: torch.Tensor | None = None, weighted: bool = True
    ) -> Pending[torch.Tensor]:
        with self.lock:
            step, partial, target = self._begin_return(partial, batch, out, weighted)
            self._run(self.transport.send_back, step, partial)
        return Pending(functools.partial(self._finish_finalize, step, target, out), self.lock)

    @named_range("ep_comm.finalize.wait")
    def _finish_finalize(self, step: Step, target: torch.Tensor, out: torch.Tensor | None) -> torch.Tensor:
        self.check_usable()
        self._streams.follow(step)
        self._run(self.transport.wait_back, step, target)
        return self._end(step, target, out)

    def _begin(self, request: Request) -> Step:
        self.check_usable()
        if all(self._lanes):
            raise ArgumentError(f"prepare was called before finalize, with max_in_flight={self.config.max_in_flight}")
        if is_capturing := self.transport.capturing():
            self.transport.check_capture()
        try:
            # Every rank takes the lowest free lane, so they agree on it without talking.
            step = self.planner.step(self._lanes.index(None), self._history, request)
        except Exception as error:
            self.refuse(error)
        if is_capturing:
            self._note_capture(step)
        self._lanes[step.plan.lane] = step
        step.placement.open_batches += 1
        self._note_half(step, 0)
        self._streams.follow(step)
        return step

    def _note_capture(self, step: Step) -> None:
        if step.plan.exact:
            raise ArgumentError("exact=True reads its sizes on the host, so a CUDA graph can't capture it")
        step.table.note_capture()
        self._kept_for_graphs = self.transport.buffers()
        if step.plan.is_arranged:
            step.placement.note_capture()

    def _note_half(self, step: Step, half: int) -> None:
        """Hash the halves since all lanes were last free. Ranks that order them differently would mix up their lanes.

        The hash travels in the next header. It restarts at rest, so that a graph's replay agrees with an eager step.
        """
        if len(self._lanes) > 1:
            busy = any(self._lanes)
            self._history = (self._history * 37 + 4 * step.plan.lane + half + 1) % HISTORY_MODULUS if busy else 0

    def _open_batch(self, step: Step, arrival: Arrival, early: Batch | None) -> Batch:
        self._note_half(step, 1)
        if step.plan.is_arranged:
            batch = self._run(self.arranger.arrange, step, arrival, self.transport, early)
        else:
            batch = as_it_arrived(step, arrival)
        self._open[batch] = step
        for observer in self.observers:
            observer.prepared(self, step, batch)
        return batch

    def _begin_return(
        self, partial: torch.Tensor, batch: Batch, out: torch.Tensor | None, weighted: bool
    ) -> tuple[Step, torch.Tensor, torch.Tensor]:
        self.check_usable()
        step = self._open.get(batch) if isinstance(batch, Batch) else None
        if step is None:
            raise ArgumentError("finalize needs an open batch of this communicator; this one is stale or foreign")
        try:
            if step.route.lists is None:
                self.planner.check_results(step, batch, partial, weighted)
            if out is not None:
                self.planner.check_out(step, out, self._open)
                self.transport.check_output(out)
            if out is None or not out.is_contiguous() or out.data_ptr() % 16:
                out = self.transport.new_partial(step.plan.token_count)
            step.result_weights = None if weighted else batch.topk_weights
            self._streams.follow(step)
            partial = aligned(partial)
        except Exception as error:
            self.refuse(error, step)
        del self._open[batch]
        self._note_half(step, 2)
        for observer in self.observers:
            observer.finalizing(self, step, batch, partial if step.route.lists is None else batch.expert_output)
        return step, partial, out

    def _end(self, step: Step, target: torch.Tensor, out: torch.Tensor | None) -> torch.Tensor:
        self._lanes[step.plan.lane] = None
        step.placement.open_batches -= 1
        self._note_half(step, 3)
        output = target if out is None or out is target else out.copy_(target)
        for observer in self.observers:
            observer.finalized(self, step, output)
        return output

    def check(self, wait: bool) -> None:
        if not wait:
            self._check_alive()
            if fault := self.transport.fault():
                raise self._error_of(fault)
            return
        with self.lock:
            self.check_usable()
            self._streams.join()
            self._run(self.transport.synchronize)

    def stats(self) -> Stats:
        with self.lock:
            if self.is_closed:
                raise ArgumentError(_CLOSED)
            self._streams.join()
            return self.transport.stats()

    def close(self) -> None:
        if self.is_closed or self.group.is_inherited:
            return
        self.is_closed = True
        if self._in_half:
            self.transport.interrupt(Fault(Kind.CLOSED, self.rank, self.rank))
        with self.lock:
            # Still set if a signal handler has called this from inside the half, which then releases on its way out.
            if not self._in_half:
                self._release()

    def _release(self) -> None:
        if not self._released:
            self._released = True
            self._open.clear()
            self._streams.join()
            self.carrier.close(healthy=True)
            self.transport.close(self._death is None)

    def _run(self, half: Callable[..., _Result], *args: Any) -> _Result:
        try:
            self._in_half = True
            if self.is_closed:
                raise ArgumentError(_CLOSED)
            result = half(*args)
            if self.is_closed:
                raise ArgumentError(_CLOSED)
        except BaseException as error:
            if self.is_closed:
                self._release()
                raise ArgumentError("the communicator was closed during this call") from None
            if isinstance(error, StepFailed):
                self._die(error.fault)
            # Half a step can't be taken back, whatever interrupted it.
            self.abort(error)
            raise
        finally:
            self._in_half = False
        if fault := self.transport.fault():
            self._die(fault)
        return result

    def _check_alive(self) -> None:
        if self.is_closed:
            raise ArgumentError(_CLOSED)
        if self._death is not None:
            raise copy.copy(self._death)

    def check_usable(self) -> None:
        if self.is_closed or self._death is not None:
            self._check_alive()
        if fault := self.transport.fault():
            self._die(fault)

    def _error_of(self, fault: Fault) -> FaultError:
        note = None
        if fault.kind in (Kind.REFUSED, Kind.CLOSED) and fault.culprit is not None:
            note = self.group.read_note(fault.culprit)
        return to_error(fault, self.rank, self.config, self.planner.tags, note)

    def _die(self, fault: Fault) -> NoReturn:
        error = self._error_of(fault)
        self._death = FaultError(f"the communicator is dead after an earlier fault: {error}", error.rank)
        self.transport.abandon(fault)
        raise error from None

    def refuse(self, error: Exception, step: Step | None = None) -> NoReturn:
        """Raise `error` in place of a `prepare`, or of `step`'s `finalize`. A lone rank stays usable."""
        if self.size > 1:
            self.abort(error, step, between_halves=True)
        raise error

    def give_up(self, batch: Batch, culprit: str, error: BaseException) -> None:
        """Close `batch`, if it is open, so that the peers raise instead of waiting. A lone rank stays usable."""
        if not self.is_alive or batch not in self._open:
            return
        if self.size > 1:
            self.abort(ArgumentError(f"its {culprit} raised {type(error).__name__}: {error}"), self._open[batch])
            return
        # Junk goes home, and is dropped.
        route = self._open[batch].route
        if route.lists is not None:
            route.lists = route.positions = None
        self.finalize(batch.expert_output, batch)

    def abort(self, error: BaseException, step: Step | None = None, between_halves: bool = False) -> None:
        """No step may run again, and the peers' next wait raises."""
        cause = str(error) if isinstance(error, Error) else f"{type(error).__name__}: {error}"
        self._death = FaultError(f"the communicator is dead after this rank aborted a step: {cause}", self.rank)
        self.group.leave_note(cause)
        fault = Fault(Kind.REFUSED, self.rank, self.rank, returning=step is not None)
        if between_halves or isinstance(error, Error):
            self.transport.refuse(fault, step)
        else:
            if not isinstance(error, Exception):
                self.transport.interrupt(fault)  # Ctrl-C must not leave a kernel or a collective waiting
            self.transport.abandon(fault)
