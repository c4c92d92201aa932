"""Sender and receiver both run, and rows pass through small rings. Only the rings are peer memory."""

import dataclasses

import torch

from ep_comm.protocol.step import Step
from ep_comm.transports.base import Arrival, Site
from ep_comm.transports.peer.base import PeerTransport
from ep_kernels.comm.ring import ring_dispatch_kernel, ring_return_kernel
from ep_kernels.comm.tiles import Unpacking, ring_job, unpacking
from ep_kernels.comm.unpack import unpack_kernel
from ep_kernels.numerics.encoding import Encoding, ceil_div
from ep_kernels.runtime.launch import Bound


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


class TwoSided(PeerTransport):
    uses_rings = True

    def __init__(self, site: Site) -> None:
        super().__init__(site)
        self._return = self._ring(None)
        self._dispatchers: dict[Encoding, tuple[_Ring, _Unpacker]] = {}

    def _ring(self, encoding: Encoding | None) -> _Ring:
        job, warps = ring_job(self.layout, encoding, self.sm)
        kernel = ring_return_kernel if encoding is None else ring_dispatch_kernel
        return _Ring(*self.bind(kernel, warps, J=job), self.layout.slot_bytes // job.row_bytes)

    def dispatch_kernels(self, encoding: Encoding) -> tuple[_Ring, _Unpacker]:
        if encoding not in self._dispatchers:
            tiles = unpacking(encoding, self.rows, self.sm, warps=4, is_long=False)
            unpack = _Unpacker(*self.bind(unpack_kernel, 4, L=self.layout, ENCODING=encoding, U=tiles), tiles)
            self._dispatchers[encoding] = self._ring(encoding), unpack
        return self._dispatchers[encoding]

    def _launch(self, ring: _Ring, step: Step, arguments: tuple[int | float, ...], send: bool, wait: bool) -> None:
        """Chunks depend only on what ranks agree on, and spread a small batch over all channels."""
        channels = self.layout.channels
        chunk_tokens = max(1, min(ring.slot_tokens, ceil_div(step.max_tokens, channels)))
        pairs = self.size * max(1, min(channels, ceil_div(step.max_tokens, chunk_tokens)))
        ring.kernel(min(pairs + 1, ring.resident), *arguments, chunk_tokens, pairs, int(send), int(wait))

    def _new_rows(self, step: Step, stride: int) -> torch.Tensor:
        return torch.empty((self.size * step.max_tokens, stride), dtype=torch.uint8, device=self.device)

    def send(self, step: Step) -> None:
        ring, _ = self.dispatch_kernels(step.encoding)
        self._launch(ring, step, (*self.dispatch_arguments(step), 0, 0), send=True, wait=False)

    def wait(self, step: Step) -> Arrival:
        return self._receive(step, send=False)

    def send_and_wait(self, step: Step) -> Arrival:
        return self._receive(step, send=True)

    def _receive(self, step: Step, send: bool) -> Arrival:
        ring, unpack = self.dispatch_kernels(step.encoding)
        side = self._new_rows(step, self.rows.side_stride)
        values = self._new_rows(step, self.rows.value_stride(step.encoding))
        inbox = (side.data_ptr(), values.data_ptr())
        self._launch(ring, step, (*self.dispatch_arguments(step), *inbox), send, wait=True)
        arguments = (*inbox, self._expert_load, step.max_tokens, int(step.zero_dead_rows))
        rows = self.size * step.max_tokens
        programs = max(1, min(unpack.tiles.count(step.encoding, rows), unpack.resident))
        unpack.kernel(programs, *self.lanes[step.lane].addresses, *arguments)
        return self.arrival(step, values, self.new_partial(rows))

    def _fill_outbox(self, step: Step, partial: torch.Tensor) -> None:
        if partial.dtype == self.config.dtype and self.is_wire_form:
            step.transit = partial
        else:
            step.transit = self._new_rows(step, self.rows.return_stride)
            self.stage(step, partial, step.transit.data_ptr())

    def _move_back(self, step: Step, returned: int, send: bool, wait: bool) -> None:
        arguments = (step.transit.data_ptr(), returned, step.token_count, step.max_tokens)
        self._launch(self._return, step, (*self.lanes[step.lane].addresses, *arguments), send, wait)

    def _collect(self, step: Step, out: torch.Tensor, send: bool) -> None:
        returned = self._new_rows(step, self.rows.return_stride)
        self._move_back(step, returned.data_ptr(), send, wait=True)
        self.combine(step, returned.data_ptr(), out, signal=False)

    def send_back(self, step: Step, partial: torch.Tensor) -> None:
        self._fill_outbox(step, partial)
        self._move_back(step, 0, send=True, wait=False)

    def wait_back(self, step: Step, out: torch.Tensor) -> None:
        self._collect(step, out, send=False)

    def send_back_and_wait(self, step: Step, partial: torch.Tensor, out: torch.Tensor) -> None:
        self._fill_outbox(step, partial)
        self._collect(step, out, send=True)
