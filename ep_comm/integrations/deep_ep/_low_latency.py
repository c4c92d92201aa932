"""Low-latency mode: a masked batch, with the router weights sent only at combine."""

import dataclasses
from collections.abc import Callable
from typing import Any

import torch

from ep_comm.data.errors import ArgumentError
from ep_comm.data.quantized import describe
from ep_comm.diff.recorder import muted
from ep_comm.integrations.deep_ep._arguments import check_shape
from ep_comm.integrations.deep_ep._channel import Channel, Channels, Shape, Trip
from ep_kernels.runtime.torch_private import write_count

Hook = Callable[[], None]

# The narrowest row that needs no padding on the wire.
_NARROW = 16
# DeepEP's shape has exactly ranks x capacity rows a slot, and servers size their own buffers by that.
_MASKED: dict[str, Any] = {"layout": "masked", "alignment": 1}


@dataclasses.dataclass(eq=False)
class LowLatencyHandle:
    """Unpacks like DeepEP's. vLLM keeps every layer's last handle, so after its combine it holds nothing large."""

    shape: Shape
    trip: Trip
    topk_idx: torch.Tensor
    source: torch.Tensor
    counts: torch.Tensor
    callers_ids: tuple[torch.Tensor, int | None]
    """The tensor of which `topk_idx` is a copy, and its count of writes then."""
    combine_buffer: torch.Tensor | None = None

    @property
    def rows_shape(self) -> tuple[int, int, int]:
        return (self.source.shape[0], self.source.shape[1], self.shape.hidden)

    def __len__(self) -> int:
        return 5

    def __getitem__(self, index: int) -> Any:
        """Source tokens, row ranges, capacity, hidden size and experts. Servers read none, so all are made late."""
        if range(len(self))[index] == 1:
            return self._ranges()
        return (self.source[..., 1], None, self.shape.capacity, self.shape.hidden, self.shape.experts)[index]

    def _ranges(self) -> torch.Tensor:
        """int64 [slots, ranks]: the first of a rank's rows in the high half, and their number in the low."""
        ranks, device = self.trip.channel.comm.size, self.shape.device
        live = torch.arange(self.source.shape[1], device=device) < self.counts[:, None]
        sent_by = self.source[..., :1] == torch.arange(ranks, device=device)
        counts = (sent_by & live[..., None]).sum(1)
        return (counts.cumsum(1) - counts) << 32 | counts


def format_of(use_fp8: bool, round_scale: bool, use_ue8m0: bool) -> str:
    if not use_fp8:
        return "none"
    if use_ue8m0 and not round_scale:
        raise ArgumentError("use_ue8m0 stores only exponents, so it needs round_scale=True")
    if use_ue8m0:
        return "fp8_block_ue8m0_packed"
    return "fp8_block_ue8m0_column_major" if round_scale else "fp8_block_column_major"


def _rows_channel(channels: Channels, shape: Shape) -> Channel:
    return channels.get("low-latency mode", shape)


def _weights_channel(channels: Channels, shape: Shape) -> Channel:
    return channels.get("low-latency weights", shape._replace(hidden=_NARROW, dtype=torch.bfloat16), lanes=1)


def _unset_weights(topk_idx: torch.Tensor) -> torch.Tensor:
    """`combine` overwrites them where they arrive, so they aren't worth a launch to fill."""
    return torch.empty_like(topk_idx, dtype=torch.float32)


def dispatch(
    channels: Channels,
    x: torch.Tensor,
    topk_idx: torch.Tensor,
    capacity: int,
    experts: int,
    format: str,
    totals: torch.Tensor | None,
    with_hook: bool,
) -> tuple[Any, torch.Tensor, LowLatencyHandle, Hook | None]:
    check_shape("x", x, "tokens", "hidden")
    check_shape("topk_idx", topk_idx, "tokens", "top_k")
    if totals is not None:
        check_shape("cumulative_local_expert_recv_stats", totals, experts // channels.size)
    shape = Shape(x.shape[1], x.dtype, experts, topk_idx.shape[1], capacity, x.device)
    channel = _rows_channel(channels, shape)
    _weights_channel(channels, shape)
    # SGLang empties tensors in place, and the caller may reuse its ids before the combine.
    callers_ids = topk_idx, write_count(topk_idx)
    x, topk_idx = x.detach(), topk_idx.clone(memory_format=torch.contiguous_format)
    if with_hook:
        trip, arriving = channel.start(x, topk_idx, _unset_weights(topk_idx), format, **_MASKED)
        batch = arriving.early
        assert batch is not None
    else:
        trip = channel.prepare(x, topk_idx, _unset_weights(topk_idx), format, **_MASKED)
        batch = trip.batch()
    counts = batch.counts
    assert counts is not None

    def receive() -> None:
        nonlocal totals
        trip.arrive()
        if totals is not None:
            totals.add_(counts)
            totals = None

    if not with_hook:
        receive()
    values, scales = batch.activations.values, batch.activations.scales
    handle = LowLatencyHandle(shape, trip, topk_idx, batch.source, counts, callers_ids)
    return values if scales is None else (values, scales), counts.detach(), handle, receive if with_hook else None


def check_handle(handle: Any) -> None:
    if not isinstance(handle, LowLatencyHandle):
        raise ArgumentError(f"handle must come from low_latency_dispatch, not be {describe(handle)}")


def combine_buffer(handle: LowLatencyHandle) -> torch.Tensor:
    check_handle(handle)
    if handle.combine_buffer is None:
        handle.combine_buffer = torch.empty(handle.rows_shape, dtype=handle.shape.dtype, device=handle.shape.device)
    return handle.combine_buffer.detach()


def _as_dispatched(handle: LowLatencyHandle, topk_idx: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
    """The weight of each pick of the dispatch. A combine may reorder or drop picks. One that it adds gives NaN."""
    ids, (callers, writes) = handle.topk_idx, handle.callers_ids
    if topk_idx is callers and write_count(topk_idx) == writes:
        # As servers call it, in the fewest launches. Inference tensors count no writes, so the ids are still compared.
        return torch.where(topk_idx == ids, weights, torch.nan).masked_fill_(topk_idx < 0, 0)
    same = topk_idx[:, :, None] == ids[:, None, :]
    # A token has one row for an expert that it named twice, so only the first of those picks carries a weight.
    first = same & (same.cumsum(2) == 1)
    weights = torch.where(same.any(2), weights, torch.nan).masked_fill_(topk_idx < 0, 0)
    return (first * weights[:, :, None]).sum(1)


def combine(
    channels: Channels,
    x: torch.Tensor,
    topk_idx: torch.Tensor,
    topk_weights: torch.Tensor,
    handle: LowLatencyHandle,
    zero_copy: bool,
    out: torch.Tensor | None,
    with_hook: bool,
) -> tuple[torch.Tensor, Hook | None]:
    check_handle(handle)
    shape, ids = handle.shape, handle.topk_idx
    if zero_copy:
        if handle.combine_buffer is None:
            raise ArgumentError("zero_copy needs the rows in get_next_low_latency_combine_buffer(handle)")
        x = handle.combine_buffer
    check_shape("x", x, *handle.rows_shape)
    check_shape("topk_idx", topk_idx, *ids.shape)
    check_shape("topk_weights", topk_weights, *ids.shape)
    handle.combine_buffer = None
    if out is None:
        out = torch.empty((len(ids), shape.hidden), dtype=shape.dtype, device=shape.device)

    channel, trip = _rows_channel(channels, shape), handle.trip
    if not trip.is_open or trip.channel is not channel:
        # The same ids give the same rows, so any payload opens the way back.
        blank = torch.zeros((len(ids), shape.hidden), dtype=shape.dtype, device=shape.device)
        trip = channel.prepare(blank, ids, _unset_weights(ids), **_MASKED)

    # A token's picks are summed before they travel, so its weights must first reach the ranks that serve it.
    courier = _weights_channel(channels, shape).comm
    nothing = torch.empty((len(ids), _NARROW), dtype=torch.bfloat16, device=shape.device)
    batch = trip.batch()
    with muted():
        delivered = courier.prepare(nothing, ids, _as_dispatched(handle, topk_idx, topk_weights), **_MASKED)
    batch.topk_weights.copy_(delivered.topk_weights)
    if with_hook:
        trip.send_back(x.detach(), out.detach(), weighted=False)
    else:
        trip.finalize(x, out, weighted=False)
    courier.finalize(delivered.expert_output, delivered)
    return out, trip.finish if with_hook else None
