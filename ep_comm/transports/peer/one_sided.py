"""The sender stores rows straight into the receiver's memory, and later reads their sums straight out of it."""

from typing import NamedTuple

import torch

from ep_comm.data.errors import ArgumentError
from ep_comm.protocol.step import Step
from ep_comm.transports.base import Arrival, Site
from ep_comm.transports.peer.base import PeerTransport, Tiled, typed_view
from ep_kernels.comm.combine import ready_kernel
from ep_kernels.comm.dispatch import dispatch_kernel
from ep_kernels.comm.tiles import Unpacking, dispatch_tile, pick_rows, unpacking
from ep_kernels.numerics.encoding import Encoding, ceil_div
from ep_kernels.runtime.launch import INTERPRETER, Bound

_MOST_CACHED_SHAPES = 256
# Senders never wait, so a long batch gets many short ones, which the GPU hands to whichever multiprocessor is free.
_LARGEST_SHARE = 8


class _Dispatcher(NamedTuple):
    tiled: Tiled
    unpacking: Unpacking


class _Plan(NamedTuple):
    """What a step's shape decides."""

    kernel: Bound
    senders: int
    share: int
    waiters: int
    arrival: Arrival | None
    """The batch, if it is nothing but views of fixed memory."""


class OneSided(PeerTransport):
    uses_rings = False

    def __init__(self, site: Site) -> None:
        super().__init__(site)
        self._ready, _ = self.bind(ready_kernel, 4, L=self.layout)
        self._pick_rows = pick_rows(self.rows.rank_lanes, self.sm)
        self._dispatchers: dict[Encoding, list[_Dispatcher]] = {}
        self._plans: dict[tuple[int, int, int, int], _Plan] = {}

    def _dispatcher(self, encoding: Encoding, is_long: bool) -> _Dispatcher:
        tile = dispatch_tile(encoding, self.rows, self.sm, is_long)
        tiles = unpacking(encoding, self.rows, self.sm, tile.warps, is_long)
        tiled = self.tiled(dispatch_kernel, tile, ENCODING=encoding, PICK_ROWS=self._pick_rows, U=tiles)
        return _Dispatcher(tiled, tiles)

    def dispatch_kernels(self, encoding: Encoding) -> list[_Dispatcher]:
        if encoding not in self._dispatchers:
            self._dispatchers[encoding] = [self._dispatcher(encoding, is_long) for is_long in self.lengths]
        return self._dispatchers[encoding]

    def _new_plan(self, step: Step) -> _Plan:
        encoding, tokens = step.encoding, step.token_count
        tiled, unpacked = self.dispatch_kernels(encoding)[step.max_tokens > self.most_short_tokens]
        items = 1 + ceil_div(tokens, self._pick_rows) + tiled.tile.count(tokens, self.rows.padded)
        share = min(ceil_div(items, tiled.resident), _LARGEST_SHARE)
        # On a GPU, one more program compares the headers while the others unpack.
        wanted = unpacked.count(encoding, self.size * step.max_tokens) + (self.sm != INTERPRETER)
        # Waiters leave room for senders, whichever of them the GPU starts first.
        waiters = max(1, min(wanted, tiled.resident * 7 // 8))
        is_fixed = self.is_wire_form and encoding.value_bytes(self.rows.padded) % 16 == 0
        return _Plan(tiled.kernel, ceil_div(items, share), share, waiters, self._arrival(step) if is_fixed else None)

    @torch.inference_mode(False)
    def _arrival(self, step: Step) -> Arrival:
        shared, count = self.lanes[step.lane].shared, self.size * step.max_tokens
        values = typed_view(shared, self.layout.values, (count, self.rows.value_stride(step.encoding)), torch.uint8)
        if self.is_wire_form:
            outbox = typed_view(shared, self.layout.outbox, (count, self.rows.output), self.config.dtype)
            return self.arrival(step, values, outbox)
        return self.arrival(step, values, self.new_partial(count))

    def _dispatch(self, step: Step, send: bool, wait: bool) -> Arrival | None:
        key = (step.lane, step.format_code, step.max_tokens, step.token_count)
        if (plan := self._plans.get(key)) is None:
            if len(self._plans) >= _MOST_CACHED_SHAPES:
                self._plans.clear()
            plan = self._plans[key] = self._new_plan(step)
        kernel, senders, share, waiters, arrival = plan
        senders *= send
        arguments = (self._expert_load, int(step.zero_dead_rows), senders, share)
        kernel(senders + waiters * wait, *self.dispatch_arguments(step), *arguments)
        return arrival

    def send(self, step: Step) -> None:
        self._dispatch(step, send=True, wait=False)

    def wait(self, step: Step) -> Arrival:
        return self._dispatch(step, send=False, wait=True) or self._arrival(step)

    def send_and_wait(self, step: Step) -> Arrival:
        return self._dispatch(step, send=True, wait=True) or self._arrival(step)

    def _fill_outbox(self, step: Step, partial: torch.Tensor) -> None:
        outbox = self.lanes[step.lane].addresses[0] + self.layout.outbox
        offset = partial.data_ptr() - outbox
        if offset == 0 and partial.dtype == self.config.dtype and self.is_wire_form:
            return
        overlaps = -partial.nbytes < offset < partial.shape[0] * self.rows.return_stride
        self.stage(step, partial.clone() if overlaps else partial, outbox)

    def send_back(self, step: Step, partial: torch.Tensor) -> None:
        self._fill_outbox(step, partial)
        self._ready(1, *self.lanes[step.lane].addresses[1:])

    def wait_back(self, step: Step, out: torch.Tensor) -> None:
        self.combine(step, 0, out, signal=False)

    def send_back_and_wait(self, step: Step, partial: torch.Tensor, out: torch.Tensor) -> None:
        self._fill_outbox(step, partial)
        self.combine(step, 0, out, signal=True)

    def check_output(self, step: Step, out: torch.Tensor) -> None:
        address, outbox = out.data_ptr(), self.lanes[step.lane].addresses[0] + self.layout.outbox
        shared = 0 <= address - self.lanes[0].addresses[0] < len(self.lanes) * self.layout.peer_bytes
        if shared and out.numel() and not (address == outbox and out.is_contiguous()):
            raise ArgumentError(
                "out lies in memory that other ranks use; of a batch's tensors it may only be the first rows of "
                "expert_output"
            )

    def close(self, healthy: bool) -> None:
        self._plans.clear()
        super().close(healthy)
