"""What the two peer-memory transports share: lanes of memory, the batch's tensors, summing, and faults."""

import abc
import dataclasses
import functools
import math
import sys
from typing import Any

import torch

from ep_comm.data.batch import OUT_IN_A_BATCH, OnDemand
from ep_comm.data.config import plan_layout
from ep_comm.data.errors import ArgumentError
from ep_comm.data.stats import Stats
from ep_comm.protocol.faults import Fault, Kind
from ep_comm.protocol.step import Step, StepPlan
from ep_comm.ranks.group import Group
from ep_comm.transports.base import MOST_CACHED_SHAPES, Arrival, Site, Transport, kind_of, partials
from ep_comm.transports.peer import memory
from ep_comm.transports.peer.lanes import Lanes, typed_view
from ep_comm.transports.polling import poll
from ep_kernels.comm import layout as words
from ep_kernels.comm.arguments import Lane
from ep_kernels.comm.combine import combine_kernel, ready_kernel
from ep_kernels.comm.faults import farewell_kernel, gate_kernel
from ep_kernels.comm.partials import PartialKind, stage_kernel
from ep_kernels.comm.tiles import MOST_SHORT_ROWS, Tile, combine_tile, stage_tile
from ep_kernels.numerics.encoding import Encoding
from ep_kernels.runtime.launch import INTERPRETER, Bound, architecture, load


@dataclasses.dataclass(frozen=True)
class Tiled:
    """A kernel whose programs loop over tiles."""

    kernel: Bound
    tile: Tile
    resident: int
    """How many of its programs can run at once."""

    def programs(self, rows: int, width: int) -> int:
        return max(1, min(self.tile.count(rows, width), self.resident))


class PeerTransport(Transport):
    needs_peer_memory = True
    uses_rings: bool

    def __init__(self, site: Site, has_small_steps: bool = False) -> None:
        super().__init__(site)
        self.sm = architecture(self.device)
        lanes, layout = self.config.max_in_flight, plan_layout(self.config, self.size, self.uses_rings, self.sm)
        self.budget = self.config.exchange_multiprocessors
        """If not 0, no launch has more programs, and those that move rows are wide enough to fill a multiprocessor."""
        # All ranks must come to the same limit. Only virtual ones are sure to have the same multiprocessors.
        is_partition = site.group.is_virtual and self.sm != INTERPRETER
        small_tokens = layout.small_tokens_on(self.sm_count if is_partition else None) * has_small_steps
        self.layout = dataclasses.replace(
            layout, is_only_lane=lanes == 1 and not self.budget, small_tokens=small_tokens
        )
        # Lanes may run on different streams. Together their waiting programs must leave one multiprocessor empty,
        # or one lane's experts could find no room while another lane waits for a peer that is stuck likewise.
        self.most_waiting = sys.maxsize if lanes == 1 else max(1, (self.sm_count - 1) // lanes)
        self._lanes = Lanes(site, self.layout)
        self.lanes, self._record = self._lanes.each, self._lanes.record
        self._fault_words = self._record.numpy()[:, 0].data
        self.batch_views = functools.lru_cache(maxsize=MOST_CACHED_SHAPES)(self._batch_views)
        self.combiner = functools.lru_cache(maxsize=MOST_CACHED_SHAPES)(self._combiner)
        self.is_wire_form = self.rows.return_stride == self.rows.plain.value_bytes(self.rows.output)
        self.is_wire_form &= self.rows.returned.is_plain
        self.most_short_tokens = self.config.max_tokens_per_rank if self.budget else MOST_SHORT_ROWS // self.size
        # The values of "is long" that a batch can have.
        self.lengths = (False, True) if self.config.max_tokens_per_rank > self.most_short_tokens else (False,)
        self._stages: dict[PartialKind, Tiled] = {}
        self._is_loaded, self._last_fault = False, Fault(Kind.CLOSED, self.rank, self.rank)
        self.join(site)

    def join(self, site: Site) -> None:
        addresses = self._lanes.share(site)

        def start() -> None:
            self._lanes.start(site, addresses)
            if not self._is_loaded:
                self._load_kernels()
            self.synchronize()

        memory.on_all_ranks(site.group, start)

    def leave(self) -> None:
        self.synchronize()
        self._lanes.leave()

    def sleep(self, group: Group) -> None:
        self._lanes.release()

    def _load_kernels(self) -> None:
        self._ready_gate = self.bind(gate_kernel, 1, LANE=self.layout, RETURNING=1)[0]
        self._ready = self.bind(ready_kernel, 4, LANE=self.layout)[0]
        self._farewell = load(farewell_kernel, self.device, LANE=self.layout)
        tiles = [combine_tile(self.rows.returned, self.rows.output, self.sm, is_long) for is_long in self.lengths]
        self._combiners = [self.tiled(combine_kernel, tile, PULL=not self.uses_rings) for tile in tiles]
        self._is_loaded = True

    def bind(self, kernel: Any, warps: int, **constants: Any) -> tuple[Bound, int]:
        """The loaded kernel, and how many of its programs this rank can have resident."""
        bound = load(kernel, self.device, num_warps=warps, overlap=True, **constants)
        resident = max(1, bound.programs_per_multiprocessor * self.sm_count)
        return bound, min(resident, self.budget or resident)

    def tiled(self, kernel: Any, tile: Tile, **constants: Any) -> Tiled:
        tile = tile.widened(self.sm) if self.budget else tile
        bound, resident = self.bind(
            kernel,
            tile.warps,
            maxnreg=tile.registers,
            LANE=self.layout,
            ROWS=tile.rows,
            COLUMNS=tile.columns,
            **constants,
        )
        return Tiled(bound, tile, resident)

    def dispatch_arguments(self, step: Step) -> tuple[Lane, tuple[Any, ...], tuple[int, ...]]:
        """The leading arguments of the dispatch kernels: the lane, and the fields of `Inputs` and of `Header`."""
        plan, x, x_scales, ids, extras = step.plan, step.x, step.x_scales, step.topk_ids, step.extras
        scale, places = step.global_scale, step.route.places
        inputs = (
            0 if x is None else x.data_ptr(),
            0 if x_scales is None else x_scales.data_ptr(),
            ids.data_ptr(),
            ids.itemsize,
            step.topk_weights.data_ptr(),
            0 if extras is None else extras.rows.data_ptr(),
            step.table.address,
            0 if places is None else places.data_ptr(),
            *((0, 1.0) if scale is None else (0, scale) if isinstance(scale, float) else (scale.data_ptr(), 1.0)),
        )
        header = step.format_field, step.tag_code, extras.code if extras else 0, plan.token_count, plan.max_tokens
        return self.lanes[plan.lane].addresses, inputs, header

    def unpack_options(self, step: Step) -> tuple[int, int, int]:
        """The fields of `Unpack`. An arranged batch has dead rows of its own."""
        plan = step.plan
        return (
            step.load.data_ptr(),
            int(plan.zero_dead_rows and not plan.is_arranged),
            plan.slots * plan.lists_picks,
        )

    @torch.inference_mode(False)
    def _batch_views(self, lane: int, encoding: Encoding, count: int) -> tuple[Any, ...]:
        """What `unpack` writes, as tensors. Cached, because making a view costs more than a small kernel."""
        layout, private, picks = self.layout, self.lanes[lane].private, (count, self.rows.top_k)
        scale_memory, columns = private[layout.scales :], encoding.scale_columns(self.rows.padded)
        return (
            encoding.scale_layout.view(scale_memory, count, columns, encoding.scale_dtype)
            if encoding.has_scales
            else None,
            typed_view(private, 8 * words.GLOBAL_SCALE.value, (1,), torch.float32)
            if encoding.has_global_scale
            else None,
            typed_view(private, layout.topk_ids, picks, torch.int32),
            typed_view(private, layout.topk_weights, picks, torch.float32),
            typed_view(private, layout.local_ids, picks, torch.int32),
            typed_view(private, layout.source, (count, 2), torch.int32),
            typed_view(private, layout.extras, (count, self.rows.side_scales - self.rows.side_extras), torch.uint8),
        )

    def arrival(self, plan: StepPlan, value_rows: torch.Tensor, output: torch.Tensor | OnDemand | None) -> Arrival:
        """`value_rows` is the received values as uint8 [rows, stride]. They are copied only if rows are padded."""
        encoding = plan.encoding
        scales, global_scale, ids, weights, slots, source, extras = self.batch_views(
            plan.lane, encoding, value_rows.shape[0]
        )
        values, width = value_rows.view(encoding.value_dtype), self.rows.padded // encoding.packing
        if values.shape[1] != width:
            values = values[:, :width].contiguous()
        # A rank's own tokens come first, so rank 0's are as many runs from the end as this rank's number.
        first_row = -self.rank % self.size * plan.max_tokens
        return Arrival(
            plan.format, values, scales, global_scale, ids, weights, slots, source, extras, output, first_row
        )

    def stage_kernel(self, kind: PartialKind) -> Tiled:
        if kind not in self._stages:
            tile = stage_tile(self.rows.returned, self.rows.output, self.sm, kind)
            self._stages[kind] = self.tiled(stage_kernel, tile, KIND=kind)
        return self._stages[kind]

    def stage(self, step: Step, partial: torch.Tensor, outbox: int) -> None:
        """Put the live rows' partial sums at `outbox`, in their wire form."""
        stage, rows = self.stage_kernel(kind_of(step, partial)), self.size * step.plan.max_tokens
        local = self.lanes[step.plan.lane].addresses.local
        stage.kernel(stage.programs(rows, self.rows.output), local, partials(step, partial), outbox, rows)

    def _combiner(self, tokens: int) -> tuple[Bound, int]:
        """The kernel that sums `tokens`, and its programs."""
        combiner = self._combiners[tokens > self.most_short_tokens]
        return combiner.kernel, combiner.programs(tokens, self.rows.output)

    @abc.abstractmethod
    def dispatch_kernels(self, encoding: Encoding, quantized: bool) -> Any:
        """Compile the kernels of `encoding`, or return them if that has been done."""

    @abc.abstractmethod
    def warm_up_return(self, dtype: torch.dtype, gathered_picks: int) -> None: ...

    def warm_up(self, encoding: Encoding, quantized: bool = False, gathered_picks: int = 0) -> None:
        self.dispatch_kernels(encoding, quantized)
        self.warm_up_return(self.config.dtype, gathered_picks)
        self.warm_up_return(torch.float32, gathered_picks)

    def raise_ready(self, step: Step) -> None:
        self._ready(1, self.lanes[step.plan.lane].addresses)

    def wait_for_ready(self, step: Step) -> None:
        lane = self.lanes[step.plan.lane].addresses
        if self.uses_rings:
            self._ready_gate(1, lane, 0)
        self.end_step(lane)

    def end_step(self, lane: Lane) -> None:
        """With no tokens to add up, that is all that the kernel does."""
        self.combiner(0)[0](1, lane, (0, 0, 0, 0), 0, 0)

    def skip_return(self, step: Step) -> None:
        self.raise_ready(step)
        self.wait_for_ready(step)

    def check_output(self, out: torch.Tensor) -> None:
        address, layout = out.data_ptr(), self.layout
        for own, local, _ in (lane.addresses for lane in self.lanes):
            if (0 <= address - own < layout.peer_bytes or 0 <= address - local < layout.local_bytes) and out.numel():
                raise ArgumentError(OUT_IN_A_BATCH)

    def buffers(self) -> object:
        return self._lanes

    def stats(self) -> Stats:
        layout, size = self.layout, self.size
        totals = self._lanes.counters().tolist()
        sent, waited = totals[layout.sent // 8 :], totals[layout.waited // 8 :]
        returned = sent[2 * size :] if self.rows.by_pick else sent
        return Stats(
            steps=totals[words.SENDING_STEP.value],
            rows_sent=sent[:size],
            bytes_sent=sent[size : 2 * size],
            bytes_returned=[rows * self.rows.result_stride for rows in returned[:size]],
            wait_s=[nanoseconds / 1e9 for nanoseconds in waited[:size]],
        )

    def fault(self) -> Fault | None:
        if not any(self._fault_words):
            return None
        lane = next(lane for lane, word in enumerate(self._fault_words) if word)
        return Fault.decode(*self._record[lane].tolist())

    def fault_word(self, lane: int) -> torch.Tensor:
        """int64 [1] on the device: the lane's first fault, or 0."""
        return typed_view(self.lanes[lane].private, 8 * words.FAULT.value, (1,), torch.int64)

    def fault_flags(self) -> torch.Tensor:
        return self.fault_word(0).as_strided((len(self.lanes),), (self.layout.local_bytes // 8,))

    def synchronize(self) -> None:
        if self.device.type == "cuda":
            poll(torch.cuda.current_stream(self.device).query, math.inf, spin_s=0.05)

    def interrupt(self, fault: Fault) -> None:
        # Another thread may have closed it.
        if lanes := getattr(self, "_lanes", None):
            with self.beside_the_steps():
                lanes.forge_farewells(fault)

    def refuse(self, fault: Fault, step: Step | None) -> None:
        self.abandon(fault)

    def abandon(self, fault: Fault) -> None:
        self._last_fault = fault
        # A captured launch wouldn't run. Then `close` delivers the farewell.
        if self._lanes.is_started and not self.capturing():
            for lane in self.lanes:
                self._farewell(1, lane.addresses, fault.word)

    def close(self, healthy: bool) -> None:
        self.abandon(Fault(Kind.CLOSED, self.rank, self.rank) if healthy else self._last_fault)
        # A graph may keep this rank's buffers, but it must not keep the peers' from being freed.
        self.leave()
        self.batch_views.cache_clear()
        self.lanes = []
        del self._lanes
