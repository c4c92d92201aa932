"""The sender stores rows straight into the receiver's memory, and later reads their sums straight out of it."""

import dataclasses
import functools
from collections.abc import Callable
from typing import NamedTuple

import torch

from ep_comm.protocol.step import Step, StepPlan
from ep_comm.transports.base import MOST_CACHED_SHAPES, Arrival, Site, gathered_picks, partials
from ep_comm.transports.peer.base import PeerTransport, Tiled
from ep_comm.transports.peer.lanes import typed_view
from ep_comm.transports.peer.lone_return import LoneReturn
from ep_comm.transports.peer.small_steps import Launch, SmallSteps
from ep_comm.transports.picks import home
from ep_kernels.comm.arrange import Arranging
from ep_kernels.comm.combine import stage_and_combine_kernel
from ep_kernels.comm.dispatch import dispatch_and_arrange_kernel, dispatch_kernel
from ep_kernels.comm.faults import gate_kernel
from ep_kernels.comm.layout import MOST_GROUPED_SLOTS, SPARE_ZEROS
from ep_kernels.comm.partials import PartialKind, partial_kind
from ep_kernels.comm.pick_return import pick_return_kernel
from ep_kernels.comm.tiles import (
    MOST_DECODE_ROWS,
    DispatchJob,
    Tile,
    arranging_dispatch_job,
    combine_tile,
    dispatch_job,
    most_grouped_tokens,
    pick_return_job,
    wide_dispatch_job,
)
from ep_kernels.experts.arguments import PickLists
from ep_kernels.layer.launches import WholeLaunch
from ep_kernels.numerics.encoding import Encoding
from ep_kernels.numerics.sizes import ceil_div
from ep_kernels.runtime.launch import INTERPRETER, load_together

# Senders never wait, so a long batch gets many short ones, which the GPU hands to whichever multiprocessor is free.
_LARGEST_SHARE = 8
_NO_TARGET = (0,) * 8, (0,) * 8


class _Dispatcher(NamedTuple):
    tiled: Tiled
    job: DispatchJob
    arranging: Arranging | None = None


class OneSided(PeerTransport):
    uses_rings = False

    def __init__(self, site: Site, for_decode: bool = True) -> None:
        """Only one that is `for_decode` has small steps, and lists or arranges the picks that it receives."""
        for_decode &= not site.config.exchange_multiprocessors
        super().__init__(site, has_small_steps=for_decode)
        if self.budget:
            self.most_waiting = 0  # So each half is a launch of its own, and a gate does all the waiting.
        self._arrived_gate = (
            self.bind(gate_kernel, 1, LANE=self.layout, RETURNING=0)[0] if not self.layout.is_only_lane else None
        )
        self._dispatchers: dict[tuple[Encoding, bool], list[_Dispatcher]] = {}
        self._arranging_dispatchers: dict[tuple[Encoding, bool], _Dispatcher] = {}
        self._whole_returns: dict[PartialKind, Tiled] = {}
        self._most_decode_tokens = MOST_DECODE_ROWS // self.size * for_decode
        self._cached_plan_dispatch = functools.lru_cache(maxsize=MOST_CACHED_SHAPES)(self._plan_dispatch)
        self._cached_plan_return = functools.lru_cache(maxsize=MOST_CACHED_SHAPES)(self._plan_return)
        self._small_returns: dict[int, Launch] = {}
        self._small = SmallSteps(self)
        self._lone_return = LoneReturn(self) if self.size == 1 else None
        self._listed = partial_kind(self.config.dtype, self.config.top_k, is_listed=True)
        # Sums that are quantized would have other bits if they skipped being rounded in `expert_output`.
        can_list = for_decode and self.is_wire_form and not self.rows.by_pick
        self._adds_picks_at_once = can_list and self.layout.is_only_lane
        self._pick_returns: dict[torch.dtype, tuple[Tiled, Tile]] = {}
        self._most_listed_tokens = most_grouped_tokens(self.rows) if can_list else 0

    def _dispatcher(self, encoding: Encoding, quantized: bool, is_long: bool) -> _Dispatcher:
        sizes = encoding, quantized, self.rows, self.sm
        job, tile = wide_dispatch_job(*sizes) if self.budget else dispatch_job(*sizes, is_long)
        kernel, resident = self.bind(dispatch_kernel, tile.warps, maxnreg=tile.registers, LANE=self.layout, JOB=job)
        return _Dispatcher(Tiled(kernel, tile, resident), job)

    def dispatch_kernels(self, encoding: Encoding, quantized: bool) -> list[_Dispatcher]:
        key = encoding, quantized
        if key not in self._dispatchers:
            self._dispatchers[key] = [self._dispatcher(*key, is_long) for is_long in self.lengths]
        return self._dispatchers[key]

    def _arranging_dispatcher(self, encoding: Encoding, quantized: bool) -> _Dispatcher:
        if (key := (encoding, quantized)) not in self._arranging_dispatchers:
            job, arranging, tile = arranging_dispatch_job(encoding, quantized, self.layout, self.sm)
            constants = {"LANE": self.layout, "JOB": job, "ARRANGING": arranging}
            kernel, resident = self.bind(dispatch_and_arrange_kernel, tile.warps, maxnreg=tile.registers, **constants)
            self._arranging_dispatchers[key] = _Dispatcher(Tiled(kernel, tile, resident), job, arranging)
        return self._arranging_dispatchers[key]

    def _can_arrange(self, encoding: Encoding) -> bool:
        return self._most_decode_tokens > 0 and encoding.value_bytes(self.rows.padded) % 16 == 0

    def warm_up_arranging(self, encoding: Encoding, quantized: bool) -> None:
        if self._can_arrange(encoding):
            self._arranging_dispatcher(encoding, quantized)
            if self.layout.small_tokens:
                self._small.dispatcher(encoding, quantized, arranges=True)

    def arranges(self, plan: StepPlan) -> bool:
        return self._dispatch_launch(plan)[0].arrangers is not None

    def warm_up_return(self, dtype: torch.dtype, gathered_picks: int) -> None:
        if self.rows.by_pick:
            self._pick_return(dtype)
        else:
            self.stage_kernel(partial_kind(dtype, gathered_picks))
            if gathered_picks and self._adds_picks_at_once:
                self._whole_return(partial_kind(dtype, gathered_picks))

    def _pick_return(self, dtype: torch.dtype) -> tuple[Tiled, Tile]:
        """The kernel with the tile that it pushes, and the tile that it adds."""
        if dtype not in self._pick_returns:
            job = pick_return_job(self.rows, dtype, self.sm)
            if self.budget:
                pushed, added = (
                    dataclasses.replace(own, registers=128).widened(self.sm) for own in (job.pushed, job.added)
                )
                job = dataclasses.replace(job, pushed=pushed, added=added)
            kernel, resident = self.bind(pick_return_kernel, job.added.warps, maxnreg=128, LANE=self.layout, JOB=job)
            self._pick_returns[dtype] = Tiled(kernel, job.pushed, resident), job.added
        return self._pick_returns[dtype]

    def _whole_return(self, kind: PartialKind) -> Tiled:
        """The whole return in one launch, if that can't crowd out another lane, and else its first part."""
        if not self.layout.is_only_lane:
            return self.stage_kernel(kind)
        if kind not in self._whole_returns:
            tile = combine_tile(self.rows.returned, self.rows.output, self.sm, is_long=False)
            self._whole_returns[kind] = self.tiled(stage_and_combine_kernel, tile, KIND=kind)
        return self._whole_returns[kind]

    def _load_listed_return(self) -> object:
        return self._lone_return.kernels() if self._lone_return else self._whole_return(self._listed)

    def _small_returners(self, gathered_picks: int, is_listed: bool) -> list[Callable[[], object]]:
        kinds = [partial_kind(dtype, gathered_picks) for dtype in (self.config.dtype, torch.float32)]
        return [functools.partial(self._small.returner, kind) for kind in kinds + [self._listed] * is_listed]

    def warm_up(self, encoding: Encoding, quantized: bool = False, gathered_picks: int = 0) -> None:
        super().warm_up(encoding, quantized, gathered_picks)
        if is_listed := self._most_listed_tokens > 0 and not gathered_picks:
            self._load_listed_return()
        if self.layout.small_tokens:
            dispatcher = functools.partial(self._small.dispatcher, encoding, quantized)
            load_together([dispatcher, *self._small_returners(gathered_picks, is_listed)])

    def warm_up_step(self, step: Step) -> None:
        plan = step.plan
        picks = 0 if plan.lists_picks else gathered_picks(step)
        self._dispatch_launch(plan)
        if self._is_small(plan):
            load_together(self._small_returners(picks, plan.lists_picks))
            return
        super().warm_up(plan.encoding, plan.is_quantized, picks)
        if plan.lists_picks:
            self._load_listed_return()

    def most_listed_tokens(self, slots: int) -> int:
        return self._most_listed_tokens if slots <= MOST_GROUPED_SLOTS else 0

    def _is_small(self, plan: StepPlan) -> bool:
        """Ranks agree on `max_tokens`, or else the step faults."""
        return 0 < plan.max_tokens <= self.layout.small_tokens and plan.sends_rows and plan.returns

    def _dispatch_launch(self, plan: StepPlan) -> tuple[Launch, Arrival | None]:
        return self._cached_plan_dispatch(plan, plan.is_arranged and self.capturing())

    def _plan_dispatch(self, plan: StepPlan, is_captured: bool) -> tuple[Launch, Arrival | None]:
        """Also the batch, if it is nothing but views of fixed memory."""
        encoding, tokens = plan.encoding, plan.token_count
        is_fixed = (self.is_wire_form or plan.is_arranged) and encoding.value_bytes(self.rows.padded) % 16 == 0
        arrival = self._arrival(plan) if is_fixed else None
        may_arrange = plan.layout != "rows" and plan.sends_rows and not plan.exact and self._can_arrange(encoding)
        arranges = may_arrange and 0 < plan.max_tokens <= self._most_decode_tokens
        if self._is_small(plan):
            # Arranging apart takes the GPU 2 us less, and costs a graph's host nothing. An eager step loads both.
            apart = self._small.plan_dispatch(plan, arranges=False)
            return self._small.plan_dispatch(plan, arranges=True) if arranges and not is_captured else apart, arrival
        dispatcher = self.dispatch_kernels(encoding, plan.is_quantized)[plan.max_tokens > self.most_short_tokens]
        if may_arrange:
            for_decode = self._arranging_dispatcher(plan.batch_encoding, plan.is_quantized)
            dispatcher = for_decode if arranges else dispatcher
        (tiled, job, arranging), rows = dispatcher, self.size * plan.max_tokens
        picks, values = (
            1 + ceil_div(tokens, job.pick_rows),
            tiled.tile.count(tokens, self.rows.padded) * plan.sends_rows,
        )
        share = min(ceil_div(picks + values, tiled.resident), _LARGEST_SHARE)
        pick_share, first_value = (1, picks * share) if job.picks_apart else (share, picks)
        senders = ceil_div(first_value + values, share)
        if self.budget:
            senders = min(tiled.resident, max(picks, values))
            share, pick_share, first_value = ceil_div(values, senders), ceil_div(picks, senders), 0
        wanted = job.unpacking.count(self.rows.plain if arranging else encoding, rows) + plan.slots * plan.lists_picks
        # On a GPU, one more program compares the headers while the others unpack.
        wanted += self.sm != INTERPRETER
        # Waiters leave room for senders, whichever of them the GPU starts first.
        room, sending = tiled.resident * 7 // 8, (share, pick_share, first_value)
        if arranging is None:
            return Launch(tiled.kernel, senders, max(1, min(wanted, room)), sending), arrival
        # Fewer programs cost less than a gate's two more launches, unless they must clear every dead row.
        room = room if plan.zero_dead_rows else min(room, self.most_waiting)
        unpackers = min(wanted, room // 4)
        arrangers, shares = arranging.shares(rows, max(1, room - unpackers), plan.zero_dead_rows, plan.has_gaps)
        return Launch(tiled.kernel, senders, arrangers + unpackers, sending, (shares, arrangers)), arrival

    @torch.inference_mode(False)
    def _arrival(self, plan: StepPlan) -> Arrival:
        layout, lane, count = self.layout, self.lanes[plan.lane], self.size * plan.max_tokens
        values = typed_view(lane.shared, layout.values, (count, self.rows.value_stride(plan.encoding)), torch.uint8)
        if not self.is_wire_form or plan.is_arranged:
            return self.arrival(plan, values, None if plan.is_arranged else self.new_partial(count))
        outbox = typed_view(lane.shared, layout.outbox, (count, self.rows.output), self.config.dtype)
        arrival, local = self.arrival(plan, values, outbox), lane.addresses.local
        if plan.lists_picks:
            lists = local + layout.group_counts, local + layout.group_order
            arrival.lists = PickLists(*lists, local + layout.spare_zeros, SPARE_ZEROS, self.sm_count)
        return arrival

    def _dispatch(self, step: Step, send: bool, wait: bool) -> Arrival | None:
        (kernel, senders, waiters, shares, arrangers), arrival = self._dispatch_launch(step.plan)
        first = *self.dispatch_arguments(step), self.unpack_options(step)
        last = (*(step.target.arguments if step.target else _NO_TARGET), *arrangers) if arrangers else ()
        # With several lanes, one program waits in place of many, which could crowd out another lane.
        if wait and waiters > self.most_waiting and self._arrived_gate:
            if send:
                kernel(senders, *first, (senders, *shares), *last)
            self._arrived_gate(1, first[0], 0)
            send = False
        senders *= send
        kernel(senders + waiters * wait, *first, (senders, *shares) if shares else senders, *last)
        return arrival

    def send(self, step: Step) -> None:
        self._dispatch(step, send=True, wait=False)

    def wait(self, step: Step) -> Arrival:
        return self._dispatch(step, False, True) or self._arrival(step.plan)

    def send_and_wait(self, step: Step) -> Arrival:
        return self._dispatch(step, True, True) or self._arrival(step.plan)

    def whole_step(self, step: Step, launch: WholeLaunch) -> torch.Tensor:
        if self.size > 1:
            # A graph of this step will have separate launches, and its capture must not be the first to load them.
            self._dispatch_launch(step.plan)
            self._small.returner(self._listed)
        out = self.new_partial(step.plan.token_count)
        launch(*self.dispatch_arguments(step), self.unpack_options(step), out.data_ptr())
        return out

    def fill_outbox(self, step: Step, partial: torch.Tensor) -> None:
        outbox = self.lanes[step.plan.lane].addresses.own + self.layout.outbox
        offset = partial.data_ptr() - outbox
        if offset == 0 and partial.dtype == self.config.dtype and self.is_wire_form and step.route.positions is None:
            return
        overlaps = -partial.nbytes < offset < self.size * step.plan.max_tokens * self.rows.return_stride
        self.stage(step, partial.clone() if overlaps else partial, outbox)

    def pull(self, step: Step, out: torch.Tensor, signal: bool = True) -> None:
        """End a step that isn't small, by adding up the peers' outboxes. With `signal`, it raises `ready` too."""
        lane, tokens = self.lanes[step.plan.lane].addresses, step.plan.token_count
        kernel, programs = self.combiner(tokens)
        if programs > self.most_waiting:
            self._ready_gate(1, lane, int(signal))
            signal = False
        kernel(programs, lane, (0, step.plan.max_tokens, 0, tokens), out.data_ptr(), int(signal))

    def _plan_return(self, plan: StepPlan, dtype: torch.dtype, picks: int, is_listed: bool) -> Launch:
        """Of a small step, or of one whose picks are added on the only lane."""
        if self._is_small(plan):
            return self._small.plan_return(plan, partial_kind(dtype, picks, is_listed))
        tiled, width = self._whole_return(partial_kind(dtype, picks, is_listed)), self.rows.output
        adders = max(1, min(tiled.tile.count(plan.token_count, width), tiled.resident * 7 // 8))
        return Launch(tiled.kernel, tiled.programs(self.size * plan.max_tokens, width), adders)

    def _return_small(self, step: Step, partial: torch.Tensor, out: torch.Tensor | None) -> None:
        """The send half, and the wait half too if there is an `out`."""
        plan, lane = step.plan, self.lanes[step.plan.lane].addresses
        # It raises `ready` before it has read `partial`, and that frees the inbox.
        if 0 <= partial.data_ptr() - lane.own < self.layout.outbox:
            partial = partial.clone()
        launch = self._cached_plan_return(plan, partial.dtype, gathered_picks(step), step.route.has_pick_results)
        self._small_returns[plan.lane] = launch
        programs, target = (launch.senders, 0) if out is None else (launch.senders + launch.waiters, out.data_ptr())
        sizes = plan.token_count, plan.max_tokens, launch.senders
        launch.kernel(programs, lane, partials(step, partial), target, *sizes)

    def _return_by_pick(self, step: Step, partial: torch.Tensor | None, out: torch.Tensor | None) -> None:
        """The send half if there is a `partial`, and the wait half for as many tokens as `out` has, if there is one."""
        plan, lane, width = step.plan, self.lanes[step.plan.lane].addresses, self.rows.output
        tiled, added = self._pick_return(self.config.dtype if partial is None else partial.dtype)
        pushers = 0 if partial is None else tiled.programs(self.size * plan.max_tokens * self.rows.top_k, width)
        adders = 0 if out is None else max(1, min(added.count(out.shape[0], width), tiled.resident * 7 // 8))
        sent = (0, 0, 0) if partial is None else partials(step, partial)
        at_home = (0,) * 7 if out is None else home(step, lane.own + self.layout.outbox, out)
        if adders > self.most_waiting:
            if pushers:
                tiled.kernel(pushers, lane, sent, at_home, plan.max_tokens, pushers)
            self._ready_gate(1, lane, 0)
            pushers = 0
        tiled.kernel(pushers + adders, lane, sent, at_home, plan.max_tokens, pushers)

    def room(self, step: Step) -> torch.Tensor:
        """After a return by pick: uint8 [tokens, top_k result rows]. The lane's next step overwrites it."""
        shape = step.plan.token_count, self.rows.top_k * self.rows.result_stride
        return typed_view(self.lanes[step.plan.lane].shared, self.layout.outbox, shape, torch.uint8)

    def send_back(self, step: Step, partial: torch.Tensor) -> None:
        if self.rows.by_pick:
            self._return_by_pick(step, partial, None)
        elif self._is_small(step.plan):
            self._return_small(step, partial, None)
        else:
            self.fill_outbox(step, partial)
            self.raise_ready(step)

    def wait_back(self, step: Step, out: torch.Tensor) -> None:
        if self.rows.by_pick:
            self._return_by_pick(step, None, out)
        elif self._is_small(plan := step.plan):
            (kernel, _, waiters, *_), lane = self._small_returns[plan.lane], self.lanes[plan.lane].addresses
            kernel(waiters, lane, (0, 0, 0), out.data_ptr(), plan.token_count, plan.max_tokens, 0)
        else:
            self.pull(step, out, signal=False)

    def send_back_and_wait(self, step: Step, partial: torch.Tensor, out: torch.Tensor) -> None:
        if self.rows.by_pick:
            self._return_by_pick(step, partial, out)
        elif self._is_small(plan := step.plan):
            if -out.nbytes < out.data_ptr() - partial.data_ptr() < partial.nbytes:
                super().send_back_and_wait(step, partial, out)  # No sum may land on a row that has yet to leave.
            else:
                self._return_small(step, partial, out)
        elif self._lone_return and step.route.has_pick_results:
            self._lone_return(step, partial, out)
        elif self._adds_picks_at_once and (step.route.has_pick_results or self._is_arranged_decode(step, partial)):
            launch = self._cached_plan_return(plan, partial.dtype, gathered_picks(step), step.route.has_pick_results)
            kernel, stagers, adders = launch[:3]
            lane, returned = self.lanes[plan.lane].addresses, (0, plan.max_tokens, 0, plan.token_count)
            kernel(stagers + adders, lane, partials(step, partial), returned, out.data_ptr(), stagers)
        else:
            self.fill_outbox(step, partial)
            self.pull(step, out)

    def _is_arranged_decode(self, step: Step, partial: torch.Tensor) -> bool:
        plan, offset = step.plan, partial.data_ptr() - self.lanes[step.plan.lane].addresses.own
        is_apart = not -partial.nbytes < offset < self.layout.peer_bytes
        return plan.layout != "rows" and plan.max_tokens <= self._most_decode_tokens and is_apart

    def close(self, healthy: bool) -> None:
        self._cached_plan_dispatch.cache_clear()
        super().close(healthy)
