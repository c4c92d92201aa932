"""Sender and receiver both run, and rows pass through small rings. Only the rings are peer memory."""

import dataclasses
from typing import NamedTuple

import torch

from ep_comm.protocol.step import Step
from ep_comm.transports.base import Arrival, Site
from ep_comm.transports.peer.base import PeerTransport
from ep_kernels.comm.arguments import Partials, Returned
from ep_kernels.comm.partials import PartialKind
from ep_kernels.comm.ring import Schedule, ring_dispatch_kernel, ring_return_kernel
from ep_kernels.comm.tiles import RingJob, Unpacking, ring_dispatch_job, ring_return_job, unpacking
from ep_kernels.comm.unpack import unpack_kernel
from ep_kernels.numerics.encoding import TRITON_TYPES, Encoding
from ep_kernels.numerics.sizes import ceil_div
from ep_kernels.runtime.launch import Bound

_ALL_ROUNDS = 2**30
WINDOW_BYTES = 2**27
"""Sums that would take over twice this come back in windows of this size, each added up before the next."""


@dataclasses.dataclass(frozen=True)
class _Ring:
    kernel: Bound
    resident: int
    slot_tokens: int


@dataclasses.dataclass(frozen=True)
class _Unpacker:
    kernel: Bound
    resident: int
    tiles: Unpacking


class _Outbound(NamedTuple):
    """A step's sums between the halves of its return."""

    ring: _Ring
    partials: Partials
    memory: torch.Tensor


class TwoSided(PeerTransport):
    uses_rings = True

    def __init__(self, site: Site) -> None:
        super().__init__(site)
        self._dispatchers: dict[tuple[Encoding, bool], tuple[_Ring, _Unpacker]] = {}
        self._returns: dict[PartialKind | None, _Ring] = {}
        self._copying_return = self._return_ring(None)

    def _ring(self, job: RingJob) -> _Ring:
        kernel, resident = self.bind(ring_return_kernel if job.returning else ring_dispatch_kernel, job.warps, JOB=job)
        return _Ring(kernel, min(resident, self.most_waiting), self.layout.slot_bytes // job.row_bytes)

    def _return_ring(self, kind: PartialKind | None) -> _Ring:
        if kind not in self._returns:
            self._returns[kind] = self._ring(ring_return_job(self.layout, kind, self.sm))
        return self._returns[kind]

    def dispatch_kernels(self, encoding: Encoding, quantized: bool) -> tuple[_Ring, _Unpacker]:
        key = encoding, quantized
        if key not in self._dispatchers:
            tiles = unpacking(encoding, self.rows, self.sm, warps=4, is_long=False)
            unpack = self.bind(unpack_kernel, 4, LANE=self.layout, ENCODING=encoding, UNPACKING=tiles)
            self._dispatchers[key] = (
                self._ring(ring_dispatch_job(self.layout, *key, self.sm)),
                _Unpacker(*unpack, tiles),
            )
        return self._dispatchers[key]

    def warm_up_return(self, dtype: torch.dtype, gathered_picks: int) -> None:
        if gathered_picks:
            self._return_ring(PartialKind(TRITON_TYPES[dtype], gathered_picks))
        else:
            self.stage_kernel(dtype, 0)

    def _chunks(self, ring: _Ring, step: Step) -> tuple[int, tuple[int, int]]:
        """The programs, a chunk's tokens and the pairs. The last two depend only on what ranks agree on."""
        channels = self.layout.channels
        # A small batch is spread over all channels.
        chunk_tokens = max(1, min(ring.slot_tokens, ceil_div(step.max_tokens, channels)))
        pairs = self.size * max(1, min(channels, ceil_div(step.max_tokens, chunk_tokens)))
        return min(pairs + 1, ring.resident), (chunk_tokens, pairs)

    def _new_rows(self, run_rows: int, stride: int) -> torch.Tensor:
        return torch.empty((self.size * run_rows, stride), dtype=torch.uint8, device=self.device)

    def send(self, step: Step) -> None:
        ring, _ = self.dispatch_kernels(step.encoding, step.is_quantized)
        programs, chunks = self._chunks(ring, step)
        ring.kernel(programs, *self.dispatch_arguments(step), 0, 0, Schedule(*chunks, 1, 0, 0))

    def wait(self, step: Step) -> Arrival:
        return self._receive(step, send=False)

    def send_and_wait(self, step: Step) -> Arrival:
        return self._receive(step, send=True)

    def _receive(self, step: Step, send: bool) -> Arrival:
        ring, unpack = self.dispatch_kernels(step.encoding, step.is_quantized)
        side = self._new_rows(step.max_tokens, self.rows.side_stride)
        values = self._new_rows(step.max_tokens, self.rows.value_stride(step.encoding))
        inbox, (programs, chunks) = (side.data_ptr(), values.data_ptr()), self._chunks(ring, step)
        ring.kernel(programs, *self.dispatch_arguments(step), *inbox, Schedule(*chunks, int(send), 0, _ALL_ROUNDS))
        rows = self.size * step.max_tokens
        programs = max(1, min(unpack.tiles.count(step.encoding, rows), unpack.resident))
        unpack.kernel(programs, self.lanes[step.lane].addresses, *inbox, step.max_tokens, self.unpack_options(step))
        return self.arrival(step, values, None if step.is_arranged else self.new_partial(rows))

    def _take_sums(self, step: Step, partial: torch.Tensor) -> None:
        if step.gather is not None:
            ring = self._return_ring(PartialKind(TRITON_TYPES[partial.dtype], step.gathered_picks))
            step.transit = _Outbound(ring, self.partials(step, partial), partial)
            return
        if partial.dtype != self.config.dtype or not self.is_wire_form:
            staged = self._new_rows(step.max_tokens, self.rows.return_stride)
            self.stage(step, partial, staged.data_ptr())
            partial = staged
        step.transit = _Outbound(self._copying_return, Partials(partial.data_ptr(), 0, 0), partial)

    def _collect(self, step: Step, out: torch.Tensor, send: bool) -> None:
        (ring, partials, memory), lane, stride = step.transit, self.lanes[step.lane].addresses, self.rows.return_stride
        programs, (chunk_tokens, pairs) = self._chunks(ring, step)
        rounds, window, target = _ALL_ROUNDS, step.max_tokens, out
        if self.size * window * stride > 2 * WINDOW_BYTES:
            round_tokens = self.layout.channels * chunk_tokens
            rounds = max(1, WINDOW_BYTES // (self.size * round_tokens * stride))
            window = rounds * round_tokens
            # An early window's sums must not land on rows that a later one has yet to send.
            if -out.nbytes < out.data_ptr() - memory.data_ptr() < memory.nbytes:
                target = torch.empty_like(out)
        rows = self._new_rows(window, stride)
        for index, first in enumerate(range(0, step.max_tokens or 1, window or 1)):
            end = max(first, min(first + window, step.token_count))
            returned = Returned(rows.data_ptr() - first * stride, window, first, end)
            schedule = Schedule(chunk_tokens, pairs, int(send and not index), index * rounds, (index + 1) * rounds)
            ring.kernel(programs, lane, partials, returned, step.token_count, step.max_tokens, schedule)
            combine, adders = self.combiner(end - first)
            combine(adders, lane, returned, target.data_ptr(), 0)
        if target is not out:
            out.copy_(target)

    def send_back(self, step: Step, partial: torch.Tensor) -> None:
        self._take_sums(step, partial)
        (ring, partials, _), lane = step.transit, self.lanes[step.lane].addresses
        programs, chunks = self._chunks(ring, step)
        schedule = Schedule(*chunks, 1, 0, 0)
        ring.kernel(programs, lane, partials, Returned(0, 0, 0, 0), step.token_count, step.max_tokens, schedule)

    def wait_back(self, step: Step, out: torch.Tensor) -> None:
        self._collect(step, out, send=False)

    def send_back_and_wait(self, step: Step, partial: torch.Tensor, out: torch.Tensor) -> None:
        self._take_sums(step, partial)
        self._collect(step, out, send=True)
