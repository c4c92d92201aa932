"""What the two collective transports share: rows as bytes, the header exchange, and faults."""

import abc
import contextlib
import dataclasses
from collections.abc import Iterator
from typing import Any

import torch

from ep_comm.data.quantized import Quantized, encode, global_scale_tensor
from ep_comm.protocol.faults import Fault, Kind, StepFailed
from ep_comm.protocol.step import Step, as_bytes, from_bytes
from ep_comm.transports.base import Arrival, Site, Transport
from ep_comm.transports.collective.engine import CollectiveFailed, Engine, Work
from ep_comm.transports.collective.headers import Headers
from ep_kernels.comm.layout import ID_MASK, RANK_SHIFT, SLOT_SHIFT
from ep_kernels.numerics.dequantize import dequantize_torch
from ep_kernels.numerics.encoding import Encoding


@dataclasses.dataclass
class Transit:
    """One step on its way."""

    header: torch.Tensor
    global_scale: torch.Tensor | None
    widths: list[int]
    """The bytes of each column of a row: source, places, weights, extras, scales, values."""
    plan: Any = None
    """The transport's own account of which rows went where."""
    received: torch.Tensor = dataclasses.field(init=False)
    work: Work = dataclasses.field(init=False)
    live: torch.Tensor = dataclasses.field(init=False)
    statuses: torch.Tensor = dataclasses.field(init=False)
    status_work: Work = dataclasses.field(init=False)


class CollectiveTransport(Transport):
    has_dead_rows: bool

    def __init__(self, site: Site) -> None:
        super().__init__(site)
        self.engine = Engine(site.group, self.device, self.config.timeout_s)
        self._headers = Headers(site, self.engine)
        self._last_words: list[Work] = []
        # gloo ends the process if ranks return different batches. On NCCL, asking first would cost a second sync.
        self._asks_before_sums = self.config.max_in_flight > 1 and not self.engine.can_be_captured

    @abc.abstractmethod
    def start_rows(self, step: Step, rows: torch.Tensor, hits: torch.Tensor, headers: list[list[int]] | None) -> None:
        """Set the transit's `received` and `work`. `hits` is bool [ranks, tokens]; a capture has no `headers`."""

    @abc.abstractmethod
    def start_sums(self, step: Step, partial: torch.Tensor) -> None:
        """Set the transit's `received` and `work` for the way back."""

    @abc.abstractmethod
    def add_sums(self, step: Step) -> torch.Tensor:
        """fp32 [tokens, output_size] from what came back."""

    def warm_up(self, encoding: Encoding) -> None:
        scale = torch.ones(1, device=self.device) if encoding.has_global_scale else None
        self._encode(torch.zeros((1, self.rows.padded), dtype=self.config.dtype, device=self.device), scale, encoding)
        for dtype in (self.config.dtype, torch.float32):
            self.to_wire(self.new_partial(1).zero_().to(dtype))

    @contextlib.contextmanager
    def _collectives(self, returning: bool) -> Iterator[None]:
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

    def _route(self, step: Step) -> tuple[torch.Tensor, torch.Tensor]:
        """The place of each pick, and one bad id or else -1."""
        ids = (step.topk_ids.view(torch.int32) if step.topk_ids.dtype == torch.uint32 else step.topk_ids).long()
        known = (ids >= 0) & (ids < self.rows.experts)
        places = torch.where(known, self.placement.places[ids * known], -1)
        bad = torch.nn.functional.pad(ids.masked_fill(known, -1).view(-1), (0, 1), value=-1)
        return places, torch.where(bad.amax() >= 0, bad.amax(), bad.amin()).view(1)

    def send(self, step: Step) -> None:
        capturing = self.capturing()
        self.engine.was_captured |= capturing
        scale = global_scale_tensor(step.global_scale, step.format, self.device)
        places, bad_id = self._route(step)
        ranks = torch.arange(self.size, device=self.device)
        hits = ((places >> RANK_SHIFT.value)[None] == ranks[:, None, None]).any(dim=2)
        header = self._headers.build(step, scale, bad_id, hits.sum(dim=1), capturing)

        tokens = torch.arange(step.token_count, dtype=torch.int32, device=self.device)
        source = torch.stack((torch.full_like(tokens, self.rank), tokens), dim=1)
        padding = self.rows.padded - self.rows.hidden
        x = torch.nn.functional.pad(step.x, (0, padding)) if padding else step.x
        columns = [as_bytes(source), as_bytes(places), as_bytes(step.topk_weights)]
        columns += [columns[0][:, :0] if step.extras is None else step.extras, *self._encode(x, scale, step.encoding)]
        step.transit = Transit(header, scale if scale is None else scale.clone(), [part.shape[1] for part in columns])
        with self._collectives(returning=False):
            messages, work = self._headers.gather(header)
            rows = torch.cat(columns, dim=1)
            work()
            if capturing:
                self._headers.watch(messages, returning=False)
            self.start_rows(step, rows, hits, None if capturing else self._headers.read(messages))

    def wait(self, step: Step) -> Arrival:
        transit, encoding = step.transit, step.encoding
        with self._collectives(returning=False):
            transit.work()
        source, places, weights, extras, scale_bytes, values = transit.received.split(transit.widths, dim=1)
        places, source = from_bytes(places, torch.int32), from_bytes(source, torch.int32)
        # An aborted NCCL collective leaves garbage, which nothing may use as an index.
        genuine = self.placement.places[(places & ID_MASK.value).clamp(max=self.rows.experts - 1)] == places
        served = genuine & ((places >> RANK_SHIFT.value) == self.rank)
        transit.live = live = served.any(dim=1, keepdim=True)
        if self.has_dead_rows:
            source, extras, scale_bytes = source.masked_fill(~live, -1), extras * live, scale_bytes * live
            values = values * live if step.zero_dead_rows else values
        scales = None
        if encoding.has_scales:
            scales = encoding.scale_layout.arrange(from_bytes(scale_bytes, encoding.scale_dtype))
        ids = (places & ID_MASK.value) * served
        self.placement.expert_load.index_add_(0, ids.view(-1), served.view(-1).long())
        arrival = Arrival(
            Quantized(step.format, from_bytes(values, encoding.value_dtype), scales, transit.global_scale),
            ids.masked_fill(~served, -1),
            from_bytes(weights, torch.float32).masked_fill(~served, 0),
            (places >> SLOT_SHIFT.value & ID_MASK.value).masked_fill(~served, -1),
            source,
            self.new_partial(len(places)),
            extras,
        )
        del transit.received, transit.work
        return arrival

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

    def send_back(self, step: Step, partial: torch.Tensor) -> None:
        transit = step.transit
        with self._collectives(returning=True):
            if self._asks_before_sums:
                messages, work = self._headers.gather(transit.header)
                work()
                self._headers.read(messages, returning=True)
            self.start_sums(step, partial)
            # After the sums, so that its arrival vouches for theirs.
            transit.statuses, transit.status_work = self._headers.gather(transit.header)

    def wait_back(self, step: Step, out: torch.Tensor) -> None:
        with self._collectives(returning=True):
            step.transit.work()
            step.transit.status_work()
        failed = self._headers.watch(step.transit.statuses, returning=True)
        out.copy_(self.add_sums(step).masked_fill_(failed, float("nan")))

    def fault(self) -> Fault | None:
        return self._headers.recorded_fault()

    def synchronize(self) -> None:
        with self._collectives(returning=True):
            self.engine.wait_for_stream()

    def refuse(self, fault: Fault, step: Step | None) -> None:
        if self.capturing():
            return
        with contextlib.suppress(CollectiveFailed):
            # The peers have already started the sums' collective, which only ends if this rank joins it.
            if step is not None and not self._asks_before_sums:
                self.start_sums(step, self.new_partial(len(step.transit.live)).zero_())
                self._last_words.append(step.transit.work)
            self._last_words.append(self._headers.gather(self._headers.abort_message(fault))[1])

    def abandon(self, fault: Fault) -> None:
        # Every rank has seen the other faults in the same headers, so no collective is left hanging.
        if fault.kind == Kind.COLLECTIVE_FAILED:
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
