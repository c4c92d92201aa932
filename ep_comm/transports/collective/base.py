"""What the collective transports share: rows as bytes, the header exchange, and faults."""

import abc
import contextlib
import copy
import dataclasses
from collections.abc import Iterator
from typing import Generic, TypeVar

import torch

from ep_comm.data.batch import OnDemand
from ep_comm.data.quantized import encode, global_scale_tensor
from ep_comm.data.stats import Stats
from ep_comm.protocol.faults import Fault, Kind, StepFailed
from ep_comm.protocol.step import Step, as_bytes, from_bytes
from ep_comm.ranks.group import Group
from ep_comm.transports.base import Arrival, Site, Transport, gathered_picks, partials
from ep_comm.transports.collective.counters import Counters
from ep_comm.transports.collective.engine import CollectiveFailed, Engine, Work
from ep_comm.transports.collective.gaps import WithGaps
from ep_comm.transports.collective.headers import WAITED, Headers
from ep_comm.transports.collective.stalls import ReplayTimer
from ep_comm.transports.picks import PickEnds
from ep_kernels.comm.layout import ID_MASK, NO_COPY_LEFT, SLOT_SHIFT
from ep_kernels.comm.partials import PartialKind, sum_picks_kernel
from ep_kernels.comm.tiles import Tile, row_tile
from ep_kernels.numerics.dequantize import dequantize_torch
from ep_kernels.numerics.encoding import TRITON_TYPES, Encoding
from ep_kernels.runtime.launch import Bound, architecture, load

_Traffic = TypeVar("_Traffic")
LAST_WORDS_S = 1.0


@dataclasses.dataclass
class Transit(Generic[_Traffic]):
    """One step on its way."""

    header: torch.Tensor
    global_scale: torch.Tensor | None
    widths: list[int]
    """The bytes of each column of a row: source, places, weights, extras, scales, values."""
    is_blind: bool
    """The host reads none of the step's headers."""
    traffic: _Traffic = dataclasses.field(init=False)
    """The transport's own account of which rows went where."""
    received: torch.Tensor = dataclasses.field(init=False)
    work: Work = dataclasses.field(init=False)
    live: torch.Tensor = dataclasses.field(init=False)
    statuses: torch.Tensor = dataclasses.field(init=False)
    status_work: Work = dataclasses.field(init=False)


class CollectiveTransport(Transport, Generic[_Traffic]):
    def __init__(self, site: Site, counts_in_header: int = 0) -> None:
        """A header brings each rank so many numbers of its own."""
        super().__init__(site)
        self._headers = Headers(site, counts_in_header)
        self._last_words: list[Work] = []
        self.picks = PickEnds(self.rows, self.device) if self.rows.by_pick else None
        self._transits: dict[int, Transit[_Traffic]] = {}
        self._counters = Counters(site, self._headers)
        # If ranks return different batches, gloo ends the process, and NCCL hangs or mixes them up.
        self._asks_before_sums = self.config.max_in_flight > 1 and self.size > 1
        self._keeps_engine = False
        self._kept_for_graphs: list[object] = []
        self._connect(site)

    def _connect(self, site: Site) -> None:
        if not self._keeps_engine:
            self.engine = Engine(site.group, self.device, self.config.timeout_s)
            self.everyone = WithGaps(self.engine, site) if site.lost else self.engine
            self._replays = ReplayTimer(site, self.engine)
        self._headers.start(site, self.engine, self.everyone)
        self._counters.start()
        self._keeps_engine = False

    def _disconnect(self) -> None:
        self.engine.interrupt()
        self.engine.close(flush=False)

    def join(self, site: Site) -> None:
        if self.engine.was_captured:
            # A replay of an outdated graph must fault, and not write to memory that has gone to other tensors.
            self._kept_for_graphs.append((self._replays, self.everyone, copy.copy(self._headers)))
        if not self._keeps_engine:
            self._disconnect()
        self._connect(site)

    def leave(self) -> None:
        """Hanging up ends the peers' waits on gloo. NCCL could lose its last messages, so it stays if it can."""
        self._keeps_engine = False
        if not self.engine.can_be_captured:
            self._disconnect()
        try:
            self.engine.wait_for_stream(LAST_WORDS_S)
        except CollectiveFailed:
            self._disconnect()
        self._counters.stop()
        self._transits.clear()
        self._last_words.clear()

    def sleep(self, group: Group) -> None:
        """NCCL keeps its buffers if a graph needs them."""
        self._keeps_engine = any(group.exchange(self.engine.was_captured))
        self._counters.stop()
        if not self._keeps_engine:
            self.engine.close(flush=True)

    @property
    def keeps_graphs(self) -> bool:
        return self._keeps_engine

    @property
    def sum_bytes(self) -> int:
        """Of what returns for one token, with room for all its picks in a return by pick."""
        if self.picks:
            return self.rows.top_k * self.rows.result_stride
        return self.rows.returned.value_bytes(self.rows.output) + self.rows.returned.scale_bytes(self.rows.output)

    def transit(self, step: Step) -> Transit[_Traffic]:
        return self._transits[step.plan.lane]

    def in_transit(self, lane: int) -> object:
        return self._transits.get(lane)

    def is_fixed(self, step: Step) -> bool:
        """Whether this rank sizes the step by `max_tokens`. On NCCL it then reads no header on the host."""
        return self.capturing()

    def route(self, picks: torch.Tensor, hits: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """The `hits` for `start_rows`, and the [ranks, counts_in_header] to announce.

        `picks` is bool [ranks, tokens, top_k], and `hits` says whether a token has any on a rank.
        """
        return hits, hits.new_zeros((self.size, 0), dtype=torch.int64)

    @abc.abstractmethod
    def start_rows(self, step: Step, rows: torch.Tensor, hits: torch.Tensor, headers: list[list[int]] | None) -> None:
        """Set the transit's `received` and `work`. There are no `headers` if the host hasn't read them."""

    @abc.abstractmethod
    def start_sums(self, step: Step, partial: torch.Tensor) -> None:
        """Set the transit's `received` and `work` for the way back."""

    @abc.abstractmethod
    def add_sums(self, step: Step) -> torch.Tensor:
        """fp32 [tokens, output_size] from what came back."""

    @abc.abstractmethod
    def start_results(self, step: Step, partial: torch.Tensor, positions: torch.Tensor) -> None:
        """In place of `start_sums`, in a return by pick. `positions` are the route's."""

    def result_rows(self, step: Step, places: torch.Tensor) -> torch.Tensor | None:
        """int32 [tokens, top_k]: each pick's result row in what came back, unless that is its own index."""
        return None

    def warm_up(self, encoding: Encoding, quantized: bool = False, gathered_picks: int = 0) -> None:
        scale = torch.ones(1, device=self.device) if encoding.has_global_scale else None
        self._encode(torch.zeros((1, self.rows.padded), dtype=self.config.dtype, device=self.device), scale, encoding)
        for dtype in (self.config.dtype, torch.float32):
            if self.picks:
                self.picks.packer(dtype)
                continue
            self.to_wire(self.new_partial(1).zero_().to(dtype))
            if gathered_picks:
                self._adder(dtype, gathered_picks)

    def _adder(self, dtype: torch.dtype, picks: int) -> tuple[Bound, Tile, torch.dtype]:
        """The kernel that adds each row's picks, its tile, and the type of its sums, which are rounded only once."""
        result = self.config.dtype if self.rows.returned.is_plain else torch.float32
        tile = row_tile(self.rows.returned, self.rows.output, architecture(self.device), stores_per_thread=2)
        constants = {
            "SHAPES": self.rows,
            "KIND": PartialKind(TRITON_TYPES[dtype], picks),
            "DTYPE": TRITON_TYPES[result],
        }
        constants |= {"ROWS": tile.rows, "COLUMNS": tile.columns}
        return load(sum_picks_kernel, self.device, num_warps=tile.warps, **constants), tile, result

    def row_sums(self, step: Step, partial: torch.Tensor) -> torch.Tensor:
        """One partial sum for each row that arrived."""
        if step.route.positions is None:
            return partial
        kernel, tile, dtype = self._adder(partial.dtype, gathered_picks(step))
        sums = partial.new_empty((len(step.route.positions), self.rows.output), dtype=dtype)
        if len(sums):
            kernel(tile.count(*sums.shape), partials(step, partial), sums.data_ptr(), len(sums))
        return sums

    def count_traffic(self, rows: torch.Tensor | int, row_bytes: int, returned_bytes: torch.Tensor | int) -> None:
        """For each rank: `rows` go there, and so many bytes come back."""
        self._counters.bytes_sent.add_(rows * row_bytes)
        self._counters.bytes_returned.add_(returned_bytes)

    def stats(self) -> Stats:
        return self._counters.stats()

    @contextlib.contextmanager
    def collectives(self, returning: bool) -> Iterator[None]:
        try:
            yield
        except CollectiveFailed as error:
            failure = Fault(Kind.COLLECTIVE_FAILED, None, self.rank, returning, cause=str(error))
            raise StepFailed(self.fault() or failure) from error

    def _encode(self, x: torch.Tensor, scale: torch.Tensor | None, encoding: Encoding) -> list[torch.Tensor]:
        """The byte columns of the row-major scales and of the values."""
        values, scales = (
            (x.to(encoding.value_dtype), None) if encoding.is_plain else encode(x, scale, encoding.row_major)
        )
        return [as_bytes(values[:, :0] if scales is None else scales), as_bytes(values)]

    def _token_bytes(self, step: Step, scale: torch.Tensor | None) -> list[torch.Tensor]:
        if step.x is None:
            return [as_bytes(step.topk_ids[:, :0])] * 2
        if step.plan.is_quantized:
            return [as_bytes(step.x[:, :0] if step.x_scales is None else step.x_scales), as_bytes(step.x)]
        padding = self.rows.padded - self.rows.hidden
        return self._encode(
            torch.nn.functional.pad(step.x, (0, padding)) if padding else step.x, scale, step.plan.encoding
        )

    def _route(self, step: Step) -> tuple[torch.Tensor, torch.Tensor]:
        """The place of each pick, and one bad id or else -1."""
        ids = (step.topk_ids.view(torch.int32) if step.topk_ids.dtype == torch.uint32 else step.topk_ids).long()
        known = (ids >= 0) & (ids < self.rows.experts)
        table_rows = torch.arange(len(ids), device=self.device)[:, None] & step.table.row_mask
        places = torch.where(known, step.table.places[table_rows, ids * known], -1)
        bad = torch.nn.functional.pad(
            ids.masked_fill(known & (places != NO_COPY_LEFT.value), -1).view(-1), (0, 1), value=-1
        )
        return places, torch.where(bad.amax() >= 0, bad.amax(), bad.amin()).view(1)

    def send(self, step: Step) -> None:
        self.engine.was_captured |= self.capturing()
        is_fixed = self.is_fixed(step)
        is_blind = is_fixed and self.engine.can_be_captured
        scale = global_scale_tensor(step.global_scale, step.plan.format, self.device)
        places, bad_id = self._route(step)
        ranks = torch.arange(self.size, device=self.device)
        picks = (places >> self.rows.rank_shift)[None] == ranks[:, None, None]
        hits = picks.any(dim=2)
        if self.picks:
            step.route.places = places
        self._counters.rows_sent.add_(hits.sum(dim=1))
        hits, counts = self.route(picks, hits)
        header = self._headers.build(step, scale, bad_id, counts, is_fixed)
        header[:, WAITED] = self._counters.take_wait(step.plan.lane)
        if self.capturing():
            self._replays.enter(step.plan.lane, self._headers.step_number(header))

        tokens = torch.arange(step.plan.token_count, dtype=torch.int32, device=self.device)
        source = torch.stack((torch.full_like(tokens, self.rank), tokens), dim=1)
        columns = [as_bytes(source), as_bytes(places), as_bytes(step.topk_weights)]
        columns += [columns[0][:, :0] if step.extras is None else step.extras.rows, *self._token_bytes(step, scale)]
        widths = [part.shape[1] for part in columns]
        self._transits[step.plan.lane] = Transit(header, scale if scale is None else scale.clone(), widths, is_blind)
        with self.collectives(returning=False):
            messages, work = self._headers.gather(header)
            rows = torch.cat(columns, dim=1)
            with self._counters.waiting(step.plan.lane):
                work()
            self._counters.lateness_ns.add_(self._headers.lateness(messages))
            if is_blind:
                self._headers.watch(messages, returning=False)
            self.start_rows(step, rows, hits, None if is_blind else self._headers.read(messages))

    def receive(self, step: Step) -> tuple[torch.Tensor, ...]:
        """The bytes that arrived, as three sets of columns: the *front* of the rows, their scales and their values."""
        transit = self.transit(step)
        with self.collectives(returning=False):
            transit.work()
        columns = transit.received.split([sum(transit.widths[:-2]), *transit.widths[-2:]], dim=1)
        del transit.received, transit.work
        return columns

    def unpack(
        self,
        step: Step,
        front: torch.Tensor,
        scale_bytes: torch.Tensor,
        values: torch.Tensor,
        has_dead_rows: bool,
        expert_output: torch.Tensor | OnDemand | None = None,
    ) -> Arrival:
        """`values` becomes the batch's own, so it must be contiguous."""
        transit, encoding = self.transit(step), step.plan.encoding
        widths = transit.widths[:-2]
        source, places, weights, extras = front[:, : sum(widths)].split(widths, dim=1)
        places, source = from_bytes(places, torch.int32), from_bytes(source, torch.int32)
        # An aborted NCCL collective leaves garbage, which nothing may use as an index.
        own_places = step.table.own_places[(places & ID_MASK.value).clamp(max=self.rows.experts - 1)]
        served = (own_places == places) & (places >= 0)
        transit.live = live = served.any(dim=1, keepdim=True)
        if has_dead_rows:
            source, extras, scale_bytes = source.masked_fill(~live, -1), extras * live, scale_bytes * live
            if step.plan.zero_dead_rows and not step.plan.is_arranged:
                values.masked_fill_(~live, 0)
        scales = None
        if encoding.has_scales:
            scales = encoding.scale_layout.arrange(from_bytes(scale_bytes, encoding.scale_dtype))
        ids = (places & ID_MASK.value) * served
        step.load.index_add_(0, ids.view(-1), served.view(-1).long())
        if expert_output is None and not step.plan.is_arranged:
            expert_output = self.new_partial(len(places))
        width = values.shape[1] // encoding.value_dtype.itemsize
        values = values.view(-1).view(encoding.value_dtype).view(len(values), width)
        return Arrival(
            *(step.plan.format, values, scales, transit.global_scale),
            ids.masked_fill(~served, -1),
            from_bytes(weights, torch.float32).masked_fill(~served, 0),
            (places >> SLOT_SHIFT.value & self.rows.slot_mask).masked_fill(~served, -1),
            source,
            extras,
            expert_output,
            is_exact=not has_dead_rows,
        )

    def to_wire(self, partial: torch.Tensor) -> torch.Tensor:
        scales, values = self._encode(partial, None, self.rows.returned)
        return torch.cat((scales, values), dim=1) if scales.shape[1] else values

    def from_wire(self, rows: torch.Tensor) -> torch.Tensor:
        returned = self.rows.returned
        if returned.is_plain:
            return rows.view(returned.value_dtype).float()
        scales, values = rows.tensor_split([returned.scale_bytes(self.rows.output)], dim=1)
        return dequantize_torch(
            values.view(returned.value_dtype), from_bytes(scales, returned.scale_dtype), None, returned
        )

    def add_by_token(self, step: Step, tokens: torch.Tensor, parts: list[int]) -> torch.Tensor:
        """`add_sums` for rows that came back in `parts`, in each of which the `tokens` are distinct."""
        total = torch.zeros((step.plan.token_count, self.rows.output), dtype=torch.float32, device=self.device)
        # Part by part, and with no atomic add, which on a GPU flushes subnormals.
        for some_tokens, rows in zip(tokens.split(parts), self.transit(step).received.split(parts), strict=True):
            if len(some_tokens):
                total[some_tokens] += self.from_wire(rows)
        return total

    def _start_return(self, step: Step, partial: torch.Tensor) -> None:
        if self.picks and step.route.positions is not None:
            self.start_results(step, partial, step.route.positions)
        else:
            self.start_sums(step, self.row_sums(step, partial))

    def send_back(self, step: Step, partial: torch.Tensor) -> None:
        transit = self.transit(step)
        with self.collectives(returning=True):
            if self._asks_before_sums:
                messages, work = self._headers.gather(transit.header)
                with self._counters.waiting(step.plan.lane):
                    work()
                if transit.is_blind:
                    self._headers.watch(messages, returning=True)
                else:
                    self._headers.read(messages, returning=True)
            self._start_return(step, partial)
            # After the sums, so that its arrival vouches for theirs.
            transit.statuses, transit.status_work = self._headers.gather(transit.header)

    def wait_back(self, step: Step, out: torch.Tensor) -> None:
        transit = self.transit(step)
        with self.collectives(returning=True), self._counters.waiting(step.plan.lane):
            transit.work()
            transit.status_work()
        self._replays.leave(step.plan.lane)
        del transit.work  # it holds the sums that were sent
        failed = self._headers.watch(transit.statuses, returning=True)
        if self.picks and (places := step.route.places) is not None:
            self.picks.add(step, transit.received, out, self.result_rows(step, places))
            out.masked_fill_(failed, float("nan"))
        else:
            out.copy_(self.add_sums(step).masked_fill_(failed, float("nan")))
        del self._transits[step.plan.lane]

    def skip_return(self, step: Step) -> None:
        """The statuses still cross, so that a fault in the dispatch ends the step on every rank."""
        transit = self._transits.pop(step.plan.lane)
        with self.collectives(returning=True):
            statuses, work = self._headers.gather(transit.header)
            work()
        self._replays.leave(step.plan.lane)
        self._headers.watch(statuses, returning=True)

    def fault(self) -> Fault | None:
        return self._replays.fault() or self._headers.recorded_fault()

    def fault_flags(self) -> torch.Tensor:
        return self._headers.verdict()

    def synchronize(self) -> None:
        with self.collectives(returning=True):
            self.engine.wait_for_stream()

    def interrupt(self, fault: Fault) -> None:
        self.engine.interrupt()

    def refuse(self, fault: Fault, step: Step | None) -> None:
        if self.capturing():
            return
        with contextlib.suppress(CollectiveFailed):
            # Peers that don't stop to read a header start the sums' collective, which only ends if this rank joins it.
            if step is not None and (self.transit(step).is_blind or not self._asks_before_sums):
                if self._asks_before_sums:
                    self._last_words.append(self._headers.gather(self._headers.abort_message(fault))[1])
                live, step.result_weights = self.transit(step).live, None
                step.route.positions = (
                    live.new_full((len(live), self.rows.top_k), -1, dtype=torch.int32) if self.picks else None
                )
                self._start_return(step, self.new_partial(len(live)).zero_())
                self._last_words.append(self.transit(step).work)
            self._last_words.append(self._headers.gather(self._headers.abort_message(fault))[1])

    def abandon(self, fault: Fault) -> None:
        # Every rank has seen the other faults in the same headers, so no collective is left hanging.
        if fault.kind in (Kind.COLLECTIVE_FAILED, Kind.DROPPED):
            self.engine.close(flush=False)

    def close(self, healthy: bool) -> None:
        flush = False
        with contextlib.suppress(CollectiveFailed):
            for work in self._last_words:
                work()
            self.engine.wait_for_stream()
            flush = True
        self._last_words.clear()
        self.engine.close(flush)
