"""V1's low-latency mode: a masked batch, whose router weights are given only at its combine."""

import dataclasses
import sys
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from ep_comm.comm.pending import Pending
from ep_comm.comm.planning import Options, Request
from ep_comm.data.batch import Batch
from ep_comm.data.errors import ArgumentError
from ep_comm.data.quantized import Quantized, describe
from ep_comm.data.route import KeptRoute
from ep_comm.diff.foreign.buffers import DeepEpTap
from ep_comm.diff.foreign.call import Site, place_in
from ep_comm.integrations.deep_ep._arguments import check_shape
from ep_comm.integrations.deep_ep._channels import OPEN_BATCHES, Channels, Mode, Shape, is_capturing
from ep_comm.integrations.deep_ep._events import EventOverlap, event_if
from ep_comm.integrations.deep_ep._trips import Trip
from ep_comm.protocol.step import WEIGHT_DTYPES, check_tensor
from ep_kernels.numerics.sizes import ceil_div

Hook = Callable[[], None]

_MODE = Mode("low-latency mode", OPEN_BATCHES, weighs_at_combine=True)
_NVFP4 = "nvfp4_swizzled"
_GEMM_ROWS = 128


@dataclasses.dataclass(eq=False)
class LowLatencyHandle:
    """Unpacks like DeepEP's. vLLM keeps every layer's last handle, so after its combine it holds nothing large."""

    shape: Shape
    trip: Trip
    route: KeptRoute | None
    """None if the dispatch faulted."""
    source: torch.Tensor
    counts: torch.Tensor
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
        live = torch.arange(self.source.shape[1], device=self.shape.device) < self.counts[:, None]
        sent_by = self.source[..., :1] == self.trip.channel.rank_numbers
        counts = (sent_by & live[..., None]).sum(1)
        return (counts.cumsum(1) - counts) << 32 | counts


def format_of(use_fp8: bool, round_scale: bool, use_ue8m0: bool, use_nvfp4: bool) -> str:
    if use_nvfp4 and use_fp8:
        raise ArgumentError("use_nvfp4 needs use_fp8=False")
    if not use_fp8:
        return _NVFP4 if use_nvfp4 else "none"
    if use_ue8m0 and not round_scale:
        raise ArgumentError("use_ue8m0 stores only exponents, so it needs round_scale=True")
    if use_ue8m0:
        return "fp8_block_ue8m0_packed"
    return "fp8_block_ue8m0_column_major" if round_scale else "fp8_block_column_major"


class _Tap(DeepEpTap):
    METHODS = ("low_latency_dispatch", "low_latency_combine")


class LowLatency:
    """A step's recording would lack the weights, so these calls are recorded as DeepEP's own are, by their names."""

    def __init__(self, channels: Channels, group: dist.ProcessGroup | None) -> None:
        self._channels = channels
        _Tap(self, lambda: Site(place_in(group), "Buffer"))

    def low_latency_dispatch(
        self,
        x: torch.Tensor,
        topk_idx: torch.Tensor,
        capacity: int,
        num_experts: int,
        format: str,
        global_scale: torch.Tensor | None,
        totals: torch.Tensor | None,
        async_finish: bool,
        with_hook: bool,
    ) -> tuple[Any, torch.Tensor, LowLatencyHandle, EventOverlap, Hook | None]:
        channels = self._channels
        channels.check()
        check_shape("x", x, "tokens", "hidden")
        check_shape("topk_idx", topk_idx, "tokens", "top_k")
        if totals is not None:
            check_shape("cumulative_local_expert_recv_stats", totals, num_experts // channels.size)
        if format == _NVFP4 and not (isinstance(global_scale, torch.Tensor) and global_scale.numel()):
            raise ArgumentError(f"use_nvfp4 needs a tensor as x_global_scale, not {describe(global_scale)}")
        # Servers pass a scale for each expert, of which DeepEP reads the first.
        scale = global_scale.flatten()[:1] if format == _NVFP4 and global_scale is not None else None
        shape = Shape(x.shape[1], x.dtype, num_experts, topk_idx.shape[1], capacity, x.device)
        channel = channels.get(_MODE, shape)
        _check_slot_rows(channels.size, capacity)

        # SGLang empties tensors in place. Nothing reads these weights, so they aren't worth a launch to fill.
        x, ids, weights = x.detach(), topk_idx.detach(), torch.empty_like(topk_idx, dtype=torch.float32)
        if with_hook and channel.link.transport.reads_inputs_until_wait:
            x, ids = x.clone(), ids.clone()
        # DeepEP's shape has exactly ranks x capacity rows a slot, and servers size their own buffers by that.
        request = Request(x, ids, weights, Options(format, "masked", 1), global_scale=scale)
        if with_hook:
            trip, batch = channel.start(request)
        else:
            trip = channel.prepare(request)
            batch = trip.batch()
        counts = batch.counts
        assert counts is not None
        handle = LowLatencyHandle(shape, trip, channel.link.keep(batch), batch.source, counts)

        def receive() -> None:
            nonlocal totals
            trip.arrive()
            if totals is not None:
                totals.add_(counts)
                totals = None

        if not with_hook:
            receive()
        rows = _as_deep_ep_gives(batch.activations)
        return rows, counts.detach(), handle, event_if(async_finish), receive if with_hook else None

    def empty_dispatch(
        self, x: torch.Tensor, topk_idx: torch.Tensor, capacity: int, num_experts: int, format: str
    ) -> tuple[Any, torch.Tensor, LowLatencyHandle] | None:
        """The results of a dispatch in which no row arrives. None in a capture, and for a shape that is new."""
        shape = Shape(x.shape[1], x.dtype, num_experts, topk_idx.shape[1], capacity, x.device)
        if is_capturing(x.device) or not self._channels.has(_MODE, shape):
            return None
        channel, weights = self._channels.get(_MODE, shape), torch.empty_like(topk_idx, dtype=torch.float32)
        scale = 1.0 if format == _NVFP4 else None
        request = Request(x.detach(), topk_idx, weights, Options(format, "masked", 1), global_scale=scale)
        batch = channel.link.arranger.masked_batch(channel.link.planner.step(0, 0, request))
        assert batch.counts is not None
        handle = LowLatencyHandle(shape, Trip(channel, Pending(lambda: batch)), None, batch.source, batch.counts)
        return _as_deep_ep_gives(batch.activations), batch.counts.zero_().detach(), handle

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
        self._channels.check()
        shape, route = checked(handle).shape, handle.route
        if route is None:
            raise ArgumentError("the dispatch of this handle faulted; make it again")
        check_shape("x", x, *handle.rows_shape)
        check_tensor("topk_idx", topk_idx, route.picks.shape, (torch.int64, torch.int32), shape.device)
        check_tensor("topk_weights", topk_weights, route.picks.shape, WEIGHT_DTYPES, shape.device)
        ids, weights = topk_idx.detach().long().contiguous(), topk_weights.detach().float().contiguous()
        handle.combine_buffer = None
        if out is None:
            out = torch.empty((len(ids), shape.hidden), dtype=shape.dtype, device=shape.device)

        trip = self._channels.get(_MODE, shape).way_back(route, handle.trip)
        options: dict[str, Any] = {"picks": (ids, weights)}
        if not trip.channel.comm.config.batch_invariant:
            options = {"weighted": False}
            _send_weights_ahead(trip, route, ids, weights)
        (trip.send_back if with_hook else trip.finalize)(x, out.detach(), **options)
        return out, event_if(async_finish), trip.finish if with_hook else None


def combine_buffer(handle: LowLatencyHandle) -> torch.Tensor:
    if checked(handle).combine_buffer is None:
        handle.combine_buffer = torch.empty(handle.rows_shape, dtype=handle.shape.dtype, device=handle.shape.device)
    return filled_buffer(handle).detach()


def filled_buffer(handle: LowLatencyHandle) -> torch.Tensor:
    if (buffer := checked(handle).combine_buffer) is None:
        raise ArgumentError("zero_copy needs the rows in get_next_low_latency_combine_buffer(handle)")
    return buffer


def checked(handle: Any) -> LowLatencyHandle:
    if not isinstance(handle, LowLatencyHandle):
        raise ArgumentError(f"handle must come from low_latency_dispatch, not be {describe(handle)}")
    return handle


def _check_slot_rows(ranks: int, capacity: int) -> None:
    """The API fixes a slot's rows, and the caller allocates the results, so no padding of ours could help."""
    if ranks * capacity % _GEMM_ROWS and {"deep_gemm", "vllm.third_party.deep_gemm"} & sys.modules.keys():
        raise ArgumentError(
            f"an expert would have {ranks * capacity} rows, but this process has loaded DeepGEMM, whose tiles of up to "
            f"{_GEMM_ROWS} rows would overwrite the next expert's results. "
            f"Make ranks times num_max_dispatch_tokens_per_rank a multiple of {_GEMM_ROWS}"
        )


def _as_deep_ep_gives(rows: Quantized) -> Any:
    values, scales = rows.values, rows.scales
    if scales is None:
        return values
    if rows.format != _NVFP4:
        return values, scales
    # The same memory, with the dimensions in the order that FlashInfer's grouped GEMM takes.
    tiles = scales.view(len(values), ceil_div(values.shape[1], 128), ceil_div(rows.width, 64), 32, 4, 4)
    return values.permute(1, 2, 0), tiles.view(torch.float8_e4m3fn).permute(3, 4, 1, 5, 2, 0)


def _send_weights_ahead(trip: Trip, route: KeptRoute, ids: torch.Tensor, weights: torch.Tensor) -> None:
    """For a return of sums. A combine may reorder or drop the dispatch's picks. One that it adds gives NaN."""
    same = (ids[:, :, None] == route.topk_ids()[:, None, :]) & (ids >= 0)[:, :, None]
    # A token has one row for an expert that it named twice, so only the first of those picks carries a weight.
    weights = torch.where(same & (same.cumsum(2) == 1), weights[:, :, None], 0).sum(1)
    weights.masked_fill_(((ids >= 0) & ~same.any(2)).any(1, keepdim=True), torch.nan)
    batch = trip.batch()
    delivered = trip.channel.link.prepare_along(route, None, topk_weights=weights, returns=False)
    batch.topk_weights = delivered.topk_weights
    _skip_weightless_results(batch)


def _skip_weightless_results(batch: Batch) -> None:
    """The row of a dropped pick may hold NaN, which a weight of zero wouldn't cancel."""
    assert batch.route is not None and batch.route.positions is not None
    positions = batch.route.positions
    is_skipped = (positions < 0) | (batch.topk_weights.view(-1)[positions] == 0)
    # A row's list ends at its first -1.
    order = is_skipped.to(torch.uint8).argsort(dim=1, stable=True)
    batch.route.positions = positions.masked_fill(is_skipped, -1).gather(1, order)
