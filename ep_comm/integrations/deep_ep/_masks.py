"""`enable_shrink`. DeepEP's mask calls are local, but `recover` is collective. So they only note what is wanted."""

import functools
from collections.abc import Callable, Iterable
from typing import Any

import torch

from ep_comm.comm.link import Link
from ep_comm.data.errors import ArgumentError, FaultError
from ep_comm.data.quantized import describe
from ep_comm.integrations.deep_ep._channels import Channels, Mode, Shape, is_capturing, live_channels, log
from ep_comm.integrations.deep_ep._events import EventOverlap, event_if
from ep_comm.integrations.deep_ep._low_latency import Hook, LowLatency, LowLatencyHandle, checked
from ep_comm.integrations.deep_ep._trips import Channel
from ep_kernels.comm.masks import show_mask_kernel
from ep_kernels.numerics.sizes import power_of_two_above
from ep_kernels.runtime.launch import load


class _Gauge:
    """Reads one communicator's faults. It allocates and loads nothing later, since that could wait for a stuck step."""

    def __init__(self, link: Link) -> None:
        self._link, self._flags = link, link.transport.fault_flags()
        sizes = {"PADDED_RANKS": power_of_two_above(link.size), "PADDED_FLAGS": power_of_two_above(len(self._flags))}
        self._kernel = load(show_mask_kernel, link.device, ARE_FAULT_WORDS=link.transport.needs_peer_memory, **sizes)

    def show(self, out: torch.Tensor, earlier: torch.Tensor, masked: torch.Tensor) -> None:
        link, flags = self._link, self._flags
        suspect = link.suspect()
        # No memory is behind the flags in a sleep, nor at times in a recovery.
        count = len(flags) if suspect is None and link.is_alive else 0
        addresses = out.data_ptr(), earlier.data_ptr(), masked.data_ptr(), flags.data_ptr()
        self._kernel(1, *addresses, flags.stride(0), count, -1 if suspect is None else suspect, link.rank, link.size)


class MaskedChannels(Channels):
    def __init__(self, group: Any) -> None:
        super().__init__(group)
        self.masked: set[int] = set()
        self.awaits_recovery = False
        self._on_device: torch.Tensor | None = None
        self._gauges: list[_Gauge] = []

    def get(self, mode: Mode, shape: Shape) -> Channel:
        if self.has(mode, shape):
            return super().get(mode, shape)
        if self.masked:
            raise ArgumentError(f"the first call with {shape} needs all ranks, but {sorted(self.masked)} are masked")
        if self._on_device is not None and shape.device != self._on_device.device:
            raise ArgumentError(f"the buffer's mask is on {self._on_device.device}, but the call is on {shape.device}")
        channel = super().get(mode, shape)
        if self._on_device is None:
            with torch.inference_mode(False):
                self._on_device = torch.zeros(self.size, dtype=torch.int32, device=shape.device)
        self._gauges.append(_Gauge(channel.link))
        return channel

    def _dropped(self) -> set[int]:
        return {rank for comm in self.communicators() for rank in comm.link.site.lost}

    def update(self, rank: int, is_masked: bool) -> None:
        if isinstance(rank, bool) or not isinstance(rank, int) or not 0 <= rank < self.size:
            raise ArgumentError(f"rank_to_mask must be from 0 to {self.size - 1}, not {rank!r}")
        if is_masked and rank == self.rank:
            raise ArgumentError(f"rank {rank} can't mask itself; only the ranks that stay make this call")
        if not is_masked and rank in self._dropped():
            raise ArgumentError(f"rank {rank} can't be unmasked, since the others have gone on without it")
        self._want(self.masked | {rank} if is_masked else self.masked - {rank})

    def clean(self) -> None:
        self._want(self._dropped())

    def _want(self, masked: set[int]) -> None:
        if self._on_device is not None:
            if is_capturing(self._on_device.device):
                raise ArgumentError("a CUDA graph can't capture a change of the mask; make it between replays")
            for rank in masked ^ self.masked:
                self._on_device[rank : rank + 1].fill_(rank in masked)
        self.masked, self.awaits_recovery = masked, True

    def query(self, out: torch.Tensor) -> None:
        masked = self._on_device
        fits = isinstance(out, torch.Tensor) and (out.shape, out.dtype) == ((self.size,), torch.int32)
        if not fits or not out.is_contiguous() or (masked is not None and out.device != masked.device):
            wanted = f"a contiguous int32 tensor of shape [{self.size}] on the tokens' device"
            raise ArgumentError(f"mask_status must be {wanted}, not {describe(out)}")
        if masked is None or not self._gauges:
            out.zero_()
            for rank in self.masked:
                out[rank : rank + 1].fill_(1)
            return
        for index, gauge in enumerate(self._gauges):
            gauge.show(out, out if index else masked, masked)

    def recover(self, also_without: Iterable[int] = ()) -> None:
        """Collective. After a failure, the next call recovers every communicator again."""
        self._want(self.masked | set(also_without))
        for channel in self._channels.values():
            channel.trips.clear()
            channel.comm.recover(without=self.masked)
        self.awaits_recovery = False
        log.info("ep_comm's DeepEP buffer goes on with %d of %d ranks", self.size - len(self.masked), self.size)

    def close(self) -> None:
        self._gauges = []
        super().close()


def recover_buffers() -> None:
    """For a server whose buffers all span the same ranks, but which tells only one of them who is masked."""
    buffers = [channels for channels in live_channels() if isinstance(channels, MaskedChannels)]
    masked = {rank for channels in buffers for rank in channels.masked}
    for channels in buffers:
        channels.recover(masked)


class Unfailing:
    """After a fault these calls go on as a replay does: no rows arrive, and the sums are NaN.

    A rank that raised in the middle of its forward pass would leave its tensor-parallel peers in a collective.
    """

    def __init__(self, channels: MaskedChannels, calls: LowLatency) -> None:
        self._channels, self._calls = channels, calls

    def low_latency_dispatch(
        self, *arguments: Any
    ) -> tuple[Any, torch.Tensor, LowLatencyHandle, EventOverlap, Hook | None]:
        *batch, _scale, _totals, async_finish, with_hook = arguments
        if self._channels.awaits_recovery:
            self._channels.recover()
        try:
            rows, counts, handle, event, hook = self._calls.low_latency_dispatch(*arguments)
        except FaultError:
            if (empty := self._calls.empty_dispatch(*batch)) is None:
                raise
            return *empty, event_if(async_finish), _nothing if with_hook else None
        link = handle.trip.channel.link
        if link.transport.capturing() and not link.transport.needs_peer_memory:
            raise ArgumentError(
                f"a CUDA graph of {link.transport_name} can't outlive a recovery, so enable_shrink allows none. "
                "Use ranks that can map each other's memory, or no graphs (in vLLM, --enforce-eager)"
            )
        return rows, counts, handle, event, hook and functools.partial(_or_else, hook, counts, 0)

    def low_latency_combine(
        self,
        x: torch.Tensor,
        topk_idx: torch.Tensor,
        topk_weights: torch.Tensor,
        handle: LowLatencyHandle,
        out: torch.Tensor | None,
        async_finish: bool,
        with_hook: bool,
    ) -> tuple[torch.Tensor, EventOverlap, Hook | None]:
        try:
            sums, event, hook = self._calls.low_latency_combine(
                x, topk_idx, topk_weights, handle, out, async_finish, with_hook
            )
        except FaultError:
            shape = checked(handle).shape
            if is_capturing(shape.device):
                raise
            if out is None:
                out = torch.empty((len(topk_idx), shape.hidden), dtype=shape.dtype, device=shape.device)
            out.detach().fill_(torch.nan)
            return out, event_if(async_finish), _nothing if with_hook else None
        return sums, event, hook and functools.partial(_or_else, hook, sums.detach(), torch.nan)


def _nothing() -> None: ...


def _or_else(hook: Callable[[], None], result: torch.Tensor, value: float) -> None:
    try:
        hook()
    except FaultError:
        if is_capturing(result.device):
            raise
        result.fill_(value)
