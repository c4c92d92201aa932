"""A rank's link to the others: the halves of each step in order, and what ends them. A transport moves the bytes."""

import contextlib
import copy
import functools
from collections.abc import Callable, Sequence
from typing import Any, NoReturn, TypeVar

import torch

from ep_comm.comm.arranging import Arranger, as_it_arrived, own_the_memory
from ep_comm.comm.blaming import Blame
from ep_comm.comm.carrier import Carrier
from ep_comm.comm.observers import Observer
from ep_comm.comm.pending import Pending
from ep_comm.comm.planning import Options, Planner, Request
from ep_comm.comm.streams import LaneStreams, SideStreams
from ep_comm.data.batch import Batch
from ep_comm.data.errors import ArgumentError, Error, FaultError
from ep_comm.data.placement import Placement
from ep_comm.data.quantized import Quantized
from ep_comm.data.route import KeptRoute, Route
from ep_comm.data.stats import Stats
from ep_comm.protocol.faults import Fault, Kind, StepFailed
from ep_comm.protocol.step import HISTORY_MODULUS, Step, Tag
from ep_comm.ranks.roster import Roster
from ep_comm.transports.base import Arrival, Site, Transport
from ep_kernels.layer.launches import WholeLaunch
from ep_kernels.numerics.quantize import aligned
from ep_kernels.runtime.ranges import named_range

_Result = TypeVar("_Result")
_Picks = tuple[torch.Tensor, torch.Tensor] | None
_CLOSED = "the communicator is closed"


class Link:
    """`Communicator` is its public face. Layers and integrations use it directly."""

    def __init__(
        self,
        site: Site,
        roster: Roster,
        transport: Transport,
        name: str,
        placement: Placement,
        observers: Sequence[Observer],
    ) -> None:
        self.config, self.rank, self.size, self.device = site.config, site.rank, site.size, site.device
        self.site, self.group, self.roster = site, site.group, roster
        self.transport, self.transport_name, self.observers = transport, name, observers
        self.lock = placement.site.lock
        self.planner = Planner(self.config, self.size, self.device, placement)
        self.arranger = Arranger(self.config, self.size, self.device, transport.sm_count)
        self.carrier = Carrier(site.group, self.device)
        self._streams = LaneStreams(self.config.max_in_flight, self.device, transport.in_transit)
        self.side_streams = SideStreams(self.device)
        self._lanes: list[Step | None] = [None] * self.config.max_in_flight
        self._open: dict[Batch, Step] = {}
        self._history = self._earlier_steps = self._numbered_routes = 0
        self._death: Error | None = None
        self._blame = Blame(site, roster, self.planner.tags)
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
            if step.plan.is_arranged:
                self._run(self.arranger.aim, step, self.transport, None)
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
        self._check_not_forgotten(step)
        self._streams.follow(step)
        if step.plan.is_arranged:
            self._run(self.arranger.aim, step, self.transport, early)
        return self._open_batch(step, self._run(self.transport.wait, step), early)

    @named_range("ep_comm.finalize")
    def finalize(
        self,
        partial: torch.Tensor,
        batch: Batch,
        out: torch.Tensor | None = None,
        weighted: bool = True,
        picks: _Picks = None,
    ) -> torch.Tensor:
        """If the batch's route `has_pick_results`, `partial` starts with those. See `Step.picks_at_home`."""
        with self.lock:
            step, partial, target = self._begin_return(partial, batch, out, weighted, picks)
            self._run(self.transport.send_back_and_wait, step, partial, target)
            return self._end(step, target, out)

    @named_range("ep_comm.finalize")
    def finalize_async(
        self,
        partial: torch.Tensor,
        batch: Batch,
        out: torch.Tensor | None = None,
        weighted: bool = True,
        picks: _Picks = None,
    ) -> Pending[torch.Tensor]:
        with self.lock:
            step, partial, target = self._begin_return(partial, batch, out, weighted, picks)
            self._run(self.transport.send_back, step, partial)
        return Pending(functools.partial(self._finish_finalize, step, target, out), self.lock)

    @named_range("ep_comm.finalize.wait")
    def _finish_finalize(self, step: Step, target: torch.Tensor, out: torch.Tensor | None) -> torch.Tensor:
        self._check_not_forgotten(step)
        self._streams.follow(step)
        self._run(self.transport.wait_back, step, target)
        return self._end(step, target, out)

    @named_range("ep_comm.layer")
    def whole_step(
        self, request: Request, by_lane: Sequence[WholeLaunch], check_slots: Callable[[tuple[int, ...], Route], None]
    ) -> torch.Tensor:
        """Both halves and the experts between them, as one launch. Returns the output."""
        with self.lock:
            step = self._begin(request)
            try:
                try:
                    check_slots(step.placement.slot_experts, step.route)
                    for observer in self.observers:
                        observer.prepared(self, step, None)  # type: ignore[arg-type]
                except Exception as error:
                    self.refuse(error)
                return self._run(self.transport.whole_step, step, by_lane[step.plan.lane])
            finally:
                self._free_lane(step)

    def _check_not_forgotten(self, step: Step) -> None:
        self.check_usable()
        if self._lanes[step.plan.lane] is not step:
            raise ArgumentError("this step was under way when recover was called, which ended it; make it again")

    def keep(self, batch: Batch, ids_stay: bool = False, is_numbered: bool = False) -> KeptRoute:
        """The route of a batch that is open or on its way. Call it before the ids that were sent can change.

        With `ids_stay`, the caller promises that they never will, which saves their copy. All ranks must keep the
        same routes that are exact or `is_numbered`.
        """
        with self.lock:
            step = next(step for step in self._lanes if step is not None and step.route is batch.route)
            plan, route, placement = step.plan, step.route, step.placement
            picks = step.topk_ids if route.places is None else route.places
            is_numbered |= plan.exact
            self._numbered_routes += is_numbered
            return KeptRoute(
                picks=picks if ids_stay or picks is route.places else picks.clone(),
                holds_places=route.places is not None,
                layout=plan.layout,
                alignment=plan.alignment,
                max_tokens=plan.max_tokens if plan.is_bounded else None,
                sizes=route.sizes,
                fixed_rows=plan.fixed_rows,
                placement=None if placement is self.planner.placement(None) else placement,
                table=placement.experts_by_rank,
                tag_code=step.tag_code,
                was_captured=self.transport.capturing(),
                number=self._numbered_routes * is_numbered,
            )

    def prepare_along(
        self,
        route: KeptRoute,
        x: torch.Tensor | Quantized | None,
        format: str = "none",
        *,
        topk_weights: torch.Tensor | None = None,
        tag: Tag = None,
        returns: bool = True,
        zero_dead_rows: bool = False,
    ) -> Batch:
        """The same rows as the route's first batch, with other contents. With no `x`, only the picks travel.

        Unless it `returns`, the step ends at once, and the batch owns its memory.
        """
        is_sized_by_the_host = route.layout != "masked" and not self.transport.needs_peer_memory
        if is_sized_by_the_host and route.was_captured != self.transport.capturing():
            cause = f"{self.transport_name} orders a batch's rows in another way in a CUDA graph"
            self.decline(ArgumentError(f"{cause}, so capture both a route's first step and its later ones, or neither"))
        if route.number:
            tag = f"{tag} along route {route.number}"
        ids, exact, sends_rows = route.topk_ids(), route.sizes is not None, x is not None
        weights = torch.zeros_like(ids, dtype=torch.float32) if topk_weights is None else topk_weights
        options = Options(format, route.layout, route.alignment, exact, zero_dead_rows and sends_rows)
        options = options._replace(sends_rows=sends_rows, returns=returns, fixed_rows=route.fixed_rows)
        return self.prepare(
            Request(x, ids, weights, options, route.max_tokens, tag, placement=route.placement, along=route)
        )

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
        if not step.plan.returns:
            self._run(own_the_memory, batch)
            self._run(self.transport.skip_return, step)
            self._free_lane(step)
            return batch
        self._open[batch] = step
        if step.along is None:
            for observer in self.observers:
                observer.prepared(self, step, batch)
        return batch

    def _begin_return(
        self, partial: torch.Tensor, batch: Batch, out: torch.Tensor | None, weighted: bool, picks: _Picks
    ) -> tuple[Step, torch.Tensor, torch.Tensor]:
        self.check_usable()
        step = self._open.get(batch) if isinstance(batch, Batch) else None
        if step is None:
            raise ArgumentError("finalize needs an open batch of this communicator; this one is stale or foreign")
        try:
            if not step.route.has_pick_results:
                self.planner.check_results(step, batch, partial, weighted)
            if out is not None:
                self.planner.check_out(step, out, self._open)
                self.transport.check_output(out)
            if out is None or not out.is_contiguous() or out.data_ptr() % 16:
                out = self.transport.new_partial(step.plan.token_count)
            step.result_weights, step.picks_at_home = None if weighted else batch.topk_weights, picks
            self._streams.follow(step)
            partial = aligned(partial)
        except Exception as error:
            self.refuse(error, step)
        del self._open[batch]
        self._note_half(step, 2)
        if step.along is None:
            for observer in self.observers:
                observer.finalizing(self, step, batch, batch.expert_output if step.route.has_pick_results else partial)
        return step, partial, out

    def _end(self, step: Step, target: torch.Tensor, out: torch.Tensor | None) -> torch.Tensor:
        self._free_lane(step)
        output = target if out is None or out is target else out.copy_(target)
        if step.along is None:
            for observer in self.observers:
                observer.finalized(self, step, output)
        return output

    def _free_lane(self, step: Step) -> None:
        self._lanes[step.plan.lane] = None
        step.placement.open_batches -= 1
        self._note_half(step, 3)

    def check(self, wait: bool) -> None:
        if not wait:
            self._check_alive()
            if fault := self.transport.fault():
                raise self._blame.error(fault, lambda _: None)
            return
        with self.lock:
            self.check_usable()
            self._streams.join()
            self._run(self.transport.synchronize)

    def suspect(self) -> int | None:
        """If the host knows of a fault: the rank that is late or gone, or else this one. Never waits."""
        suspect = self._blame.suspect(self.transport.fault())
        return self.rank if suspect is None and isinstance(self._death, FaultError) else suspect

    def stats(self, wait: bool) -> Stats:
        with self.lock if wait else self.transport.beside_the_steps():
            if self.is_closed:
                raise ArgumentError(_CLOSED)
            if wait:
                self._streams.join()
            return self.transport.stats()

    def stop(self) -> None:
        """End and forget the steps under way. No other runs before `resume`."""
        if self.is_closed:
            raise ArgumentError(_CLOSED)
        if self._death is None:
            with contextlib.suppress(FaultError):
                self.check(wait=True)
        fault = Fault(Kind.RECOVERING, self.rank, self.rank)
        if self._death is None:
            self.transport.abandon(fault)
        elif self.transport.needs_peer_memory:
            self.transport.interrupt(fault)
        self.suspend(FaultError("the communicator is dead until recover has succeeded"))
        self._streams.join()
        self.carrier.close(healthy=False)
        self.transport.leave()
        for step in filter(None, self._lanes):
            self._free_lane(step)
        self._open.clear()

    def suspend(self, error: Error) -> None:
        """Every step raises `error` until `resume`."""
        self._death = error

    def resume(self, site: Site) -> None:
        self.site, self.group, self._death = site, site.group, None
        self._blame = Blame(site, self.roster, self.planner.tags)
        self._earlier_steps, self._numbered_routes = self.transport.stats().steps, 0

    def steps_together(self) -> int:
        """Those since the last start. Ranks may have got differently far before it."""
        return self.stats(wait=True).steps - self._earlier_steps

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
            self.roster.mailbox.close()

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

    def _die(self, fault: Fault) -> NoReturn:
        self._death = FaultError("the communicator is dead after an earlier fault")
        error = self._blame.error(fault, self.transport.abandon)
        self._death = FaultError(f"the communicator is dead after an earlier fault: {error}", error.rank)
        raise error from None

    def refuse(self, error: Exception, step: Step | None = None) -> NoReturn:
        """Raise `error` in place of a `prepare`, or of `step`'s `finalize`. A lone rank stays usable."""
        if self.size > 1:
            self.abort(error, step, between_halves=True)
        raise error

    def decline(self, error: Exception, batch: Batch | None = None) -> NoReturn:
        """`refuse`, for a caller that has found `error` before its call."""
        with self.lock:
            self.check_usable()
            self.refuse(error, None if batch is None else self._open.get(batch))

    def give_up(self, batch: Batch, culprit: str, error: BaseException) -> None:
        """Close `batch`, if it is open, so that the peers raise instead of waiting. A lone rank stays usable."""
        if not self.is_alive or batch not in self._open:
            return
        if self.size > 1:
            self.abort(ArgumentError(f"its {culprit} raised {type(error).__name__}: {error}"), self._open[batch])
            return
        # Junk goes home, and is dropped.
        route = self._open[batch].route
        if route.has_pick_results:
            route.expect_pick_results(None)
        self.finalize(batch.expert_output.detach(), batch)

    def abort(self, error: BaseException, step: Step | None = None, between_halves: bool = False) -> None:
        """No step may run again, and the peers' next wait raises."""
        cause = str(error) if isinstance(error, Error) else f"{type(error).__name__}: {error}"
        self._death = FaultError(f"the communicator is dead after this rank aborted a step: {cause}", self.rank)
        self.group.leave_note(cause)
        self.roster.report(self.rank)
        fault = Fault(Kind.REFUSED, self.rank, self.rank, returning=step is not None)
        if between_halves or isinstance(error, Error):
            self.transport.refuse(fault, step)
        else:
            if not isinstance(error, Exception):
                self.transport.interrupt(fault)  # Ctrl-C must not leave a kernel or a collective waiting
            self.transport.abandon(fault)
