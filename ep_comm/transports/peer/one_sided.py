"""The sender stores rows straight into the receiver's memory, and later reads their sums straight out of it."""

from typing import NamedTuple

import torch

from ep_comm.data.errors import ArgumentError
from ep_comm.protocol.step import Step
from ep_comm.transports.base import Arrival, Site
from ep_comm.transports.peer.base import PeerTransport, Tiled, typed_view
from ep_kernels.comm.arguments import Returned
from ep_kernels.comm.combine import ready_kernel
from ep_kernels.comm.dispatch import Senders, dispatch_kernel
from ep_kernels.comm.faults import gate_kernel
from ep_kernels.comm.tiles import DispatchJob, dispatch_job
from ep_kernels.numerics.encoding import Encoding
from ep_kernels.numerics.sizes import ceil_div
from ep_kernels.runtime.launch import INTERPRETER, Bound

_MOST_CACHED_SHAPES = 256
# Senders never wait, so a long batch gets many short ones, which the GPU hands to whichever multiprocessor is free.
_LARGEST_SHARE = 8
_NO_SENDERS = Senders(0, 1)


class _Dispatcher(NamedTuple):
    tiled: Tiled
    job: DispatchJob


class _Plan(NamedTuple):
    """What a step's shape decides."""

    kernel: Bound
    senders: Senders
    waiters: int
    arrival: Arrival | None
    """The batch, if it is nothing but views of fixed memory."""


class OneSided(PeerTransport):
    uses_rings = False

    def __init__(self, site: Site) -> None:
        super().__init__(site)
        self._ready, _ = self.bind(ready_kernel, 4, LANE=self.layout)
        self._gates = []
        if not self.layout.is_only_lane:
            self._gates = [self.bind(gate_kernel, 1, LANE=self.layout, RETURNING=way)[0] for way in (0, 1)]
        self._dispatchers: dict[tuple[Encoding, bool], list[_Dispatcher]] = {}
        self._plans: dict[tuple[int, ...], _Plan] = {}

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
        self.stage_kernel(dtype, gathered_picks)

    def _new_plan(self, step: Step) -> _Plan:
        encoding, tokens = step.encoding, step.token_count
        tiled, job = self.dispatch_kernels(encoding, step.is_quantized)[step.max_tokens > self.most_short_tokens]
        items = 1 + ceil_div(tokens, job.pick_rows) + tiled.tile.count(tokens, self.rows.padded)
        share = min(ceil_div(items, tiled.resident), _LARGEST_SHARE)
        # On a GPU, one more program compares the headers while the others unpack.
        wanted = job.unpacking.count(encoding, self.size * step.max_tokens) + (self.sm != INTERPRETER)
        # Waiters leave room for senders, whichever of them the GPU starts first.
        waiters = max(1, min(wanted, tiled.resident * 7 // 8))
        is_fixed = (self.is_wire_form or step.is_arranged) and encoding.value_bytes(self.rows.padded) % 16 == 0
        senders = Senders(ceil_div(items, share), share)
        return _Plan(tiled.kernel, senders, waiters, self._arrival(step) if is_fixed else None)

    @torch.inference_mode(False)
    def _arrival(self, step: Step) -> Arrival:
        shared, count = self.lanes[step.lane].shared, self.size * step.max_tokens
        values = typed_view(shared, self.layout.values, (count, self.rows.value_stride(step.encoding)), torch.uint8)
        if self.is_wire_form:
            outbox = typed_view(shared, self.layout.outbox, (count, self.rows.output), self.config.dtype)
            return self.arrival(step, values, outbox)
        return self.arrival(step, values, None if step.is_arranged else self.new_partial(count))

    def _dispatch(self, step: Step, send: bool, wait: bool) -> Arrival | None:
        key = (step.lane, step.format_code, step.is_arranged, step.is_quantized, step.max_tokens, step.token_count)
        if (plan := self._plans.get(key)) is None:
            if len(self._plans) >= _MOST_CACHED_SHAPES:
                self._plans.clear()
            plan = self._plans[key] = self._new_plan(step)
        kernel, senders, waiters, arrival = plan
        arguments = (*self.dispatch_arguments(step), self.unpack_options(step))
        if wait and waiters > self.most_waiting:
            if send:
                kernel(senders.programs, *arguments, senders)
            self._gates[0](1, arguments[0], 0)
            send = False
        senders = senders if send else _NO_SENDERS
        kernel(senders.programs + waiters * wait, *arguments, senders)
        return arrival

    def send(self, step: Step) -> None:
        self._dispatch(step, send=True, wait=False)

    def wait(self, step: Step) -> Arrival:
        return self._dispatch(step, send=False, wait=True) or self._arrival(step)

    def send_and_wait(self, step: Step) -> Arrival:
        return self._dispatch(step, send=True, wait=True) or self._arrival(step)

    def _fill_outbox(self, step: Step, partial: torch.Tensor) -> None:
        outbox = self.lanes[step.lane].addresses.own + self.layout.outbox
        offset = partial.data_ptr() - outbox
        if offset == 0 and partial.dtype == self.config.dtype and self.is_wire_form and step.gather is None:
            return
        overlaps = -partial.nbytes < offset < self.size * step.max_tokens * self.rows.return_stride
        self.stage(step, partial.clone() if overlaps else partial, outbox)

    def _pull(self, step: Step, out: torch.Tensor, signal: bool) -> None:
        lane = self.lanes[step.lane].addresses
        kernel, programs = self.combiner(step.token_count)
        if programs > self.most_waiting:
            self._gates[1](1, lane, int(signal))
            signal = False
        kernel(programs, lane, Returned(0, step.max_tokens, 0, step.token_count), out.data_ptr(), int(signal))

    def send_back(self, step: Step, partial: torch.Tensor) -> None:
        self._fill_outbox(step, partial)
        self._ready(1, self.lanes[step.lane].addresses)

    def wait_back(self, step: Step, out: torch.Tensor) -> None:
        self._pull(step, out, signal=False)

    def send_back_and_wait(self, step: Step, partial: torch.Tensor, out: torch.Tensor) -> None:
        self._fill_outbox(step, partial)
        self._pull(step, out, signal=True)

    def check_output(self, step: Step, out: torch.Tensor) -> None:
        address, outbox = out.data_ptr(), self.lanes[step.lane].addresses.own + self.layout.outbox
        shared = 0 <= address - self.lanes[0].addresses.own < len(self.lanes) * self.layout.peer_bytes
        if shared and out.numel() and not (address == outbox and out.is_contiguous()):
            raise ArgumentError(
                "out lies in memory that other ranks use; of a batch's tensors it may only be the first rows of "
                "expert_output"
            )

    def close(self, healthy: bool) -> None:
        self._plans.clear()
        super().close(healthy)
