"""The sender stores rows straight into the receiver's memory, and later reads their sums straight out of it."""

import functools
from typing import NamedTuple

import torch

from ep_comm.protocol.step import Step
from ep_comm.transports.base import Arrival, Site
from ep_comm.transports.peer.base import MOST_CACHED_SHAPES, PeerTransport, Tiled, kind_of, typed_view
from ep_comm.transports.peer.small_steps import SmallSteps
from ep_kernels.comm.arguments import Returned
from ep_kernels.comm.combine import ready_kernel, stage_and_combine_kernel
from ep_kernels.comm.dispatch import dispatch_kernel
from ep_kernels.comm.faults import gate_kernel
from ep_kernels.comm.layout import MOST_GROUPED_SLOTS, SPARE_ZEROS
from ep_kernels.comm.partials import partial_kind
from ep_kernels.comm.tiles import DispatchJob, combine_tile, dispatch_job, most_grouped_tokens
from ep_kernels.numerics.encoding import Encoding
from ep_kernels.numerics.sizes import ceil_div
from ep_kernels.runtime.launch import INTERPRETER, Bound, load_together

# Senders never wait, so a long batch gets many short ones, which the GPU hands to whichever multiprocessor is free.
_LARGEST_SHARE = 8


class _Dispatcher(NamedTuple):
    tiled: Tiled
    job: DispatchJob


class _Plan(NamedTuple):
    """What a step's shape decides."""

    kernel: Bound
    senders: int
    shares: tuple[int, ...]
    """The other fields of `Senders`. A small step has none."""
    waiters: int
    grouped_slots: int
    arrival: Arrival | None
    """The batch, if it is nothing but views of fixed memory."""


class OneSided(PeerTransport):
    uses_rings = False

    def __init__(self, site: Site, for_decode: bool = True) -> None:
        """Only one that is `for_decode` has small steps, and groups the picks that it receives."""
        super().__init__(site, has_small_steps=for_decode)
        self._ready, _ = self.bind(ready_kernel, 4, LANE=self.layout)
        self._gates = []
        if not self.layout.is_only_lane:
            self._gates = [self.bind(gate_kernel, 1, LANE=self.layout, RETURNING=way)[0] for way in (0, 1)]
        self._dispatchers: dict[tuple[Encoding, bool], list[_Dispatcher]] = {}
        self._plans: dict[tuple[int, ...], _Plan] = {}
        self._small = SmallSteps(self)
        self._by_pick = partial_kind(self.config.dtype, self.config.top_k, by_pick=True)
        # Sums that are quantized would have other bits if they skipped being rounded in `expert_output`.
        self._most_grouped_tokens = most_grouped_tokens(self.rows) if for_decode and self.is_wire_form else 0

    def _dispatcher(self, encoding: Encoding, quantized: bool, is_long: bool) -> _Dispatcher:
        job, tile = dispatch_job(encoding, quantized, self.rows, self.sm, is_long)
        kernel, resident = self.bind(dispatch_kernel, tile.warps, maxnreg=tile.registers, LANE=self.layout, JOB=job)
        return _Dispatcher(Tiled(kernel, tile, resident), job)

    def dispatch_kernels(self, encoding: Encoding, quantized: bool) -> list[_Dispatcher]:
        key = encoding, quantized
        if key not in self._dispatchers:
            self._dispatchers[key] = [self._dispatcher(*key, is_long) for is_long in self.lengths]
        return self._dispatchers[key]

    def warm_up_return(self, dtype: torch.dtype, gathered_picks: int) -> None:
        self.stage_kernel(partial_kind(dtype, gathered_picks))

    @functools.cached_property
    def _return_by_pick(self) -> Tiled:
        """The whole return in one launch, if that can't crowd out another lane, and else its first part."""
        if not self.layout.is_only_lane:
            return self.stage_kernel(self._by_pick)
        tile = combine_tile(self.rows.returned, self.rows.output, self.sm, is_long=False)
        return self.tiled(stage_and_combine_kernel, tile, KIND=self._by_pick)

    def _warm_up_small(self, encoding: Encoding, quantized: bool, gathered_picks: int, by_pick: bool) -> None:
        kinds = [partial_kind(dtype, gathered_picks) for dtype in (self.config.dtype, torch.float32)]
        tasks = [functools.partial(self._small.returner, kind) for kind in kinds + [self._by_pick] * by_pick]
        load_together([functools.partial(self._small.dispatcher, encoding, quantized), *tasks], self.device)

    def warm_up(self, encoding: Encoding, quantized: bool = False, gathered_picks: int = 0) -> None:
        super().warm_up(encoding, quantized, gathered_picks)
        if by_pick := self._most_grouped_tokens > 0 and not gathered_picks:
            _ = self._return_by_pick
        if self.layout.small_tokens:
            self._warm_up_small(encoding, quantized, gathered_picks, by_pick)

    def warm_up_step(self, step: Step) -> None:
        by_pick = self._grouped_slots(step) > 0
        fields = step.encoding, step.is_quantized, 0 if by_pick else step.gathered_picks
        if self._is_small(step):
            self._warm_up_small(*fields, by_pick)
            return
        super().warm_up(*fields)
        if by_pick:
            _ = self._return_by_pick

    def _is_small(self, step: Step) -> bool:
        """Ranks agree on `max_tokens`, or else the step faults."""
        return 0 < step.max_tokens <= self.layout.small_tokens

    def _grouped_slots(self, step: Step) -> int:
        slots = len(step.slot_experts) if step.wants_groups and not step.is_arranged else 0
        return slots if 0 < step.max_tokens <= self._most_grouped_tokens and slots <= MOST_GROUPED_SLOTS else 0

    def _new_plan(self, step: Step) -> _Plan:
        encoding, tokens, slots = step.encoding, step.token_count, self._grouped_slots(step)
        is_fixed = (self.is_wire_form or step.is_arranged) and encoding.value_bytes(self.rows.padded) % 16 == 0
        arrival = self._arrival(step) if is_fixed else None
        if self._is_small(step):
            kernel, senders, waiters = self._small.dispatch_programs(step, slots)
            return _Plan(kernel, senders, (), waiters, slots, arrival)
        tiled, job = self.dispatch_kernels(encoding, step.is_quantized)[step.max_tokens > self.most_short_tokens]
        picks, values = 1 + ceil_div(tokens, job.pick_rows), tiled.tile.count(tokens, self.rows.padded)
        share = min(ceil_div(picks + values, tiled.resident), _LARGEST_SHARE)
        pick_share, first_value = (1, picks * share) if job.picks_apart else (share, picks)
        senders = ceil_div(first_value + values, share)
        # On a GPU, one more program compares the headers while the others unpack.
        wanted = job.unpacking.count(encoding, self.size * step.max_tokens) + slots + (self.sm != INTERPRETER)
        # Waiters leave room for senders, whichever of them the GPU starts first.
        waiters = max(1, min(wanted, tiled.resident * 7 // 8))
        return _Plan(tiled.kernel, senders, (share, pick_share, first_value), waiters, slots, arrival)

    @torch.inference_mode(False)
    def _arrival(self, step: Step) -> Arrival:
        shared, count = self.lanes[step.lane].shared, self.size * step.max_tokens
        values = typed_view(shared, self.layout.values, (count, self.rows.value_stride(step.encoding)), torch.uint8)
        if not self.is_wire_form:
            return self.arrival(step, values, None if step.is_arranged else self.new_partial(count))
        outbox = typed_view(shared, self.layout.outbox, (count, self.rows.output), self.config.dtype)
        arrival, local = self.arrival(step, values, outbox), self.lanes[step.lane].addresses.local
        if self._grouped_slots(step):
            lists = local + self.layout.group_counts, local + self.layout.group_order
            arrival.grouped = *lists, local + self.layout.spare_zeros, SPARE_ZEROS
        return arrival

    def _dispatch(self, step: Step, send: bool, wait: bool) -> Arrival | None:
        slots = step.wants_groups and len(step.slot_experts)
        key = step.lane, step.format_code, step.is_arranged, step.is_quantized, step.max_tokens, step.token_count, slots
        if (plan := self._plans.get(key)) is None:
            if len(self._plans) >= MOST_CACHED_SHAPES:
                self._plans.clear()
            plan = self._plans[key] = self._new_plan(step)
        kernel, senders, shares, waiters, grouped_slots, arrival = plan
        arguments = (*self.dispatch_arguments(step), self.unpack_options(step, grouped_slots))
        if wait and waiters > self.most_waiting:
            if send:
                kernel(senders, *arguments, (senders, *shares))
            self._gates[0](1, arguments[0], 0)
            send = False
        senders *= send
        kernel(senders + waiters * wait, *arguments, (senders, *shares) if shares else senders)
        return arrival

    def send(self, step: Step) -> None:
        self._dispatch(step, send=True, wait=False)

    def wait(self, step: Step) -> Arrival:
        return self._dispatch(step, send=False, wait=True) or self._arrival(step)

    def send_and_wait(self, step: Step) -> Arrival:
        return self._dispatch(step, send=True, wait=True) or self._arrival(step)

    def fill_outbox(self, step: Step, partial: torch.Tensor) -> None:
        outbox = self.lanes[step.lane].addresses.own + self.layout.outbox
        offset = partial.data_ptr() - outbox
        if offset == 0 and partial.dtype == self.config.dtype and self.is_wire_form and step.gather is None:
            return
        overlaps = -partial.nbytes < offset < self.size * step.max_tokens * self.rows.return_stride
        self.stage(step, partial.clone() if overlaps else partial, outbox)

    def raise_ready(self, step: Step) -> None:
        self._ready(1, self.lanes[step.lane].addresses)

    def pull(self, step: Step, out: torch.Tensor, signal: bool = True) -> None:
        """End a step that isn't small, by adding up the peers' outboxes. With `signal`, it raises `ready` too."""
        lane = self.lanes[step.lane].addresses
        kernel, programs = self.combiner(step.token_count)
        if programs > self.most_waiting:
            self._gates[1](1, lane, int(signal))
            signal = False
        kernel(programs, lane, (0, step.max_tokens, 0, step.token_count), out.data_ptr(), int(signal))

    def _readable_after_ready(self, step: Step, partial: torch.Tensor) -> torch.Tensor:
        """A small step raises `ready` before it has read `partial`, and that frees the inbox."""
        offset = partial.data_ptr() - self.lanes[step.lane].addresses.own
        return partial.clone() if 0 <= offset < self.layout.outbox else partial

    def send_back(self, step: Step, partial: torch.Tensor) -> None:
        lane = self.lanes[step.lane].addresses
        if self._is_small(step):
            partial, step.transit = self._readable_after_ready(step, partial), kind_of(step, partial)
            self._small.give_back(step, lane, step.transit, self.partials(step, partial), None)
        else:
            self.fill_outbox(step, partial)
            self.raise_ready(step)

    def wait_back(self, step: Step, out: torch.Tensor) -> None:
        if self._is_small(step):
            self._small.give_back(step, self.lanes[step.lane].addresses, step.transit, None, out.data_ptr())
        else:
            self.pull(step, out, signal=False)

    def send_back_and_wait(self, step: Step, partial: torch.Tensor, out: torch.Tensor) -> None:
        lane = self.lanes[step.lane].addresses
        if self._is_small(step):
            partial = self._readable_after_ready(step, partial)
            if -out.nbytes < out.data_ptr() - partial.data_ptr() < partial.nbytes:
                super().send_back_and_wait(step, partial, out)  # No sum may land on a row that has yet to leave.
            else:
                self._small.give_back(step, lane, kind_of(step, partial), self.partials(step, partial), out.data_ptr())
        elif step.gather and step.gather.by_pick and self.layout.is_only_lane:
            tiled, returned = self._return_by_pick, Returned(0, step.max_tokens, 0, step.token_count)
            stagers = tiled.programs(self.size * step.max_tokens, self.rows.output)
            adders = max(1, min(tiled.tile.count(step.token_count, self.rows.output), tiled.resident * 7 // 8))
            tiled.kernel(stagers + adders, lane, self.partials(step, partial), returned, out.data_ptr(), stagers)
        else:
            self.fill_outbox(step, partial)
            self.pull(step, out)

    def close(self, healthy: bool) -> None:
        self._plans.clear()
        super().close(healthy)
