"""Sender and receiver both run, and rows pass through small rings. Only the rings are peer memory."""

import dataclasses
import functools
from typing import NamedTuple

import torch

from ep_comm.data.batch import OnDemand
from ep_comm.protocol.step import Step, StepPlan
from ep_comm.transports.base import MOST_CACHED_SHAPES, Arrival, Site, kind_of, partials
from ep_comm.transports.peer.base import PeerTransport
from ep_comm.transports.peer.lanes import typed_view
from ep_comm.transports.picks import PickEnds
from ep_kernels.comm.layout import FAULT, MOST_KEPT_ROWS
from ep_kernels.comm.partials import PartialKind, partial_kind
from ep_kernels.comm.ring import ADDED_LATER, Schedule, ring_dispatch_kernel, ring_return_kernel
from ep_kernels.comm.tiles import RingJob, ring_dispatch_job, ring_return_job
from ep_kernels.numerics.encoding import Encoding
from ep_kernels.numerics.sizes import ceil_div
from ep_kernels.runtime.launch import Bound, address

_ALL_ROUNDS = 2**30
WINDOW_BYTES = 2**27
"""Sums that would take over twice this come back in windows of this size, each added up before the next."""


@dataclasses.dataclass(frozen=True, eq=False)
class _Ring:
    kernel: Bound
    resident: int
    slot_tokens: int
    job: RingJob


class _Outbound(NamedTuple):
    """A step's sums between the halves of its return."""

    ring: _Ring
    partials: tuple[int, int, int]
    memory: torch.Tensor


class _Receipt(NamedTuple):
    """What the shape of a step decides of its dispatch."""

    ring: Bound
    programs: int
    chunks: tuple[int, int]
    unpackers: int
    kept: tuple[int, int, Arrival] | None
    """The side rows, the values and the batch, if they are in fixed memory."""


class TwoSided(PeerTransport):
    uses_rings = reads_inputs_until_wait = True

    def __init__(self, site: Site) -> None:
        super().__init__(site)
        self._dispatchers: dict[tuple[Encoding, bool], _Ring] = {}
        self._returns: dict[PartialKind | None, _Ring] = {}
        self._picks = PickEnds(self.rows, self.device) if self.rows.by_pick else None
        # What a ring carries back for each token.
        self._results = self.rows.top_k if self.rows.by_pick else 1
        if not self.rows.by_pick:
            self._copying_return = self._return_ring(None)
        self._outbound: dict[int, _Outbound] = {}
        self._receipt = functools.lru_cache(maxsize=MOST_CACHED_SHAPES)(self._plan_receipt)
        self._chunks = functools.lru_cache(maxsize=MOST_CACHED_SHAPES)(self._plan_chunks)

    def _ring(self, job: RingJob) -> _Ring:
        function = ring_return_kernel if job.returning else ring_dispatch_kernel
        kernel, resident = self.bind(function, job.warps, maxnreg=128 if job.warps == 2 else None, JOB=job)
        return _Ring(kernel, min(resident, self.most_waiting), self.layout.slot_bytes // job.row_bytes, job)

    def _return_ring(self, kind: PartialKind | None) -> _Ring:
        if kind not in self._returns:
            self._returns[kind] = self._ring(ring_return_job(self.layout, kind, self.sm))
        return self._returns[kind]

    def dispatch_kernels(self, encoding: Encoding, quantized: bool) -> _Ring:
        key = encoding, quantized
        if key not in self._dispatchers:
            self._dispatchers[key] = self._ring(ring_dispatch_job(self.layout, *key, self.sm))
        return self._dispatchers[key]

    def warm_up_return(self, dtype: torch.dtype, gathered_picks: int) -> None:
        if gathered_picks:
            self._return_ring(partial_kind(dtype, gathered_picks))
        else:
            self.stage_kernel(partial_kind(dtype))

    def _plan_chunks(self, ring: _Ring, max_tokens: int) -> tuple[int, tuple[int, int]]:
        """The programs, a chunk's tokens and the pairs. The last two depend only on what ranks agree on."""
        channels = self.layout.channels
        # A small batch is spread over all channels.
        chunk_tokens = max(1, min(ring.slot_tokens, ceil_div(max_tokens, channels)))
        pairs = self.size * max(1, min(channels, ceil_div(max_tokens, chunk_tokens)))
        return min(pairs + 1, ring.resident), (chunk_tokens, pairs)

    def _saves_launches(self, step: Step) -> bool:
        """Programs that wait for each other cost the GPU a microsecond more than a launch, and the host far less."""
        return self.size * step.plan.max_tokens <= MOST_KEPT_ROWS and not self.capturing()

    def _new_rows(self, run_rows: int, stride: int) -> torch.Tensor:
        return torch.empty((self.size * run_rows, stride), dtype=torch.uint8, device=self.device)

    def send(self, step: Step) -> None:
        ring = self.dispatch_kernels(step.plan.encoding, step.plan.is_quantized)
        programs, chunks = self._chunks(ring, step.plan.max_tokens)
        ring.kernel(
            programs, *self.dispatch_arguments(step), 0, 0, self.unpack_options(step), 0, Schedule(*chunks, 1, 0, 0)
        )

    def wait(self, step: Step) -> Arrival:
        return self._receive(step, send=False)

    def send_and_wait(self, step: Step) -> Arrival:
        return self._receive(step, send=True)

    @torch.inference_mode(False)
    def _plan_receipt(self, plan: StepPlan) -> _Receipt:
        ring, layout = self.dispatch_kernels(plan.encoding, plan.is_quantized), self.layout
        rows, stride, kept = self.size * plan.max_tokens, self.rows.value_stride(plan.encoding), None
        if rows <= MOST_KEPT_ROWS and stride == plan.encoding.value_bytes(self.rows.padded):
            lane = self.lanes[plan.lane]
            values = typed_view(lane.private, layout.kept_values, (rows, stride), torch.uint8)
            local, arrival = lane.addresses.local, self.arrival(plan, values, OnDemand(self.new_partial, rows))
            kept = local + layout.kept_side, local + layout.kept_values, arrival
        assert ring.job.unpacking is not None
        unpackers = max(1, min(ring.job.unpacking.count(plan.encoding, rows), ring.resident))
        return _Receipt(ring.kernel, *self._chunks(ring, plan.max_tokens), unpackers, kept)

    def _receive(self, step: Step, send: bool) -> Arrival:
        ring, programs, chunks, unpackers, kept = self._receipt(plan := step.plan)
        if not (at_once := self._saves_launches(step)):
            kept = None
        if kept:
            side_address, values_address, arrival = kept
        else:
            side = self._new_rows(plan.max_tokens, self.rows.side_stride)
            values = self._new_rows(plan.max_tokens, self.rows.value_stride(plan.encoding))
            side_address, values_address = side.data_ptr(), values.data_ptr()
        values_address *= plan.sends_rows
        arguments = *self.dispatch_arguments(step), side_address, values_address, self.unpack_options(step)
        ring(programs, *arguments, int(at_once), (*chunks, int(send), 0, _ALL_ROUNDS))
        if not at_once:
            ring(unpackers, *arguments, 1, (*chunks, 0, 0, 0))
        if kept:
            return arrival
        return self.arrival(plan, values, None if plan.is_arranged else self.new_partial(len(values)))

    def _take_sums(self, step: Step, partial: torch.Tensor) -> None:
        if step.route.positions is not None:
            ring = self._return_ring(kind_of(step, partial))
            self._outbound[step.plan.lane] = _Outbound(ring, partials(step, partial), partial)
            return
        if partial.dtype != self.config.dtype or not self.is_wire_form:
            staged = self._new_rows(step.plan.max_tokens, self.rows.return_stride)
            self.stage(step, partial, staged.data_ptr())
            partial = staged
        self._outbound[step.plan.lane] = _Outbound(self._copying_return, (partial.data_ptr(), 0, 0), partial)

    def _collect(self, step: Step, out: torch.Tensor, send: bool) -> None:
        if self._picks:
            return self._collect_picks(self._picks, step, out, send)
        plan, stride = step.plan, self.rows.return_stride
        (ring, sent, memory), lane = self._outbound.pop(plan.lane), self.lanes[plan.lane].addresses
        programs, (chunk_tokens, pairs) = self._chunks(ring, plan.max_tokens)
        rounds, window, target = _ALL_ROUNDS, plan.max_tokens, out
        if self.size * window * stride > 2 * WINDOW_BYTES:
            round_tokens = self.layout.channels * chunk_tokens
            rounds = max(1, WINDOW_BYTES // (self.size * round_tokens * stride))
            window = rounds * round_tokens
            # An early window's sums must not land on rows that a later one has yet to send.
            if -out.nbytes < out.data_ptr() - memory.data_ptr() < memory.nbytes:
                target = torch.empty_like(out)
        at_once = self._saves_launches(step) and window == plan.max_tokens
        if self.size * window <= MOST_KEPT_ROWS:
            start = lane.local + self.layout.kept_returns
        else:
            rows = self._new_rows(window, stride)
            start = rows.data_ptr()
        for index, first in enumerate(range(0, plan.max_tokens or 1, window or 1)):
            end = max(first, min(first + window, plan.token_count))
            returned = start - first * stride, window, first, end
            schedule = chunk_tokens, pairs, int(send and not index), index * rounds, (index + 1) * rounds
            sums = target.data_ptr() if at_once else ADDED_LATER.value
            ring.kernel(programs, lane, sent, returned, 0, sums, plan.token_count, plan.max_tokens, schedule)
            if not at_once:
                combine, adders = self.combiner(end - first)
                combine(adders, lane, returned, target.data_ptr(), 0)
        if target is not out:
            out.copy_(target)

    def _collect_picks(self, picks: PickEnds, step: Step, out: torch.Tensor, send: bool) -> None:
        plan, lane = step.plan, self.lanes[step.plan.lane].addresses
        (ring, sent, _), sizes = self._outbound.pop(plan.lane), self._returned_sizes(plan)
        programs, chunks = self._chunks(ring, sizes[1])
        room = torch.empty((sizes[0], self.rows.result_stride), dtype=torch.uint8, device=self.device)
        targets = (room.data_ptr(), 0, 0, 0), address(step.route.places), ADDED_LATER.value
        ring.kernel(programs, lane, sent, *targets, *sizes, Schedule(*chunks, int(send), 0, _ALL_ROUNDS))
        picks.add(step, room, out, fault=lane.local + 8 * FAULT.value)
        self.end_step(lane)

    def _returned_sizes(self, plan: StepPlan) -> tuple[int, int]:
        return plan.token_count * self._results, plan.max_tokens * self._results

    def send_back(self, step: Step, partial: torch.Tensor) -> None:
        self._take_sums(step, partial)
        plan = step.plan
        (ring, sent, _), lane = self._outbound[plan.lane], self.lanes[plan.lane].addresses
        sizes, nowhere = self._returned_sizes(plan), ((0, 0, 0, 0), 0, ADDED_LATER.value)
        programs, chunks = self._chunks(ring, sizes[1])
        ring.kernel(programs, lane, sent, *nowhere, *sizes, Schedule(*chunks, 1, 0, 0))

    def wait_back(self, step: Step, out: torch.Tensor) -> None:
        self._collect(step, out, send=False)

    def send_back_and_wait(self, step: Step, partial: torch.Tensor, out: torch.Tensor) -> None:
        self._take_sums(step, partial)
        self._collect(step, out, send=True)

    def in_transit(self, lane: int) -> object:
        return self._outbound.get(lane)

    def leave(self) -> None:
        super().leave()
        self._outbound.clear()

    def close(self, healthy: bool) -> None:
        self._receipt.cache_clear()
        self._outbound.clear()
        super().close(healthy)
