"""Normal mode: one row per token that picks this rank, in a batch that is sized to what arrives."""

import dataclasses
import numbers
from typing import Any, NamedTuple

import torch

from ep_comm.data.batch import Batch
from ep_comm.data.errors import ArgumentError
from ep_comm.data.quantized import Quantized, describe
from ep_comm.integrations.deep_ep._arguments import check_shape
from ep_comm.integrations.deep_ep._census import take_census
from ep_comm.integrations.deep_ep._channel import Channel, Channels, Shape, Trip, experts_per_rank, is_capturing
from ep_kernels.numerics.sizes import ceil_div, round_up

Tokens = torch.Tensor | tuple[torch.Tensor, torch.Tensor]

_BLOCK = 128


class Layout(NamedTuple):
    """Where one rank's tokens go."""

    tokens_per_rank: torch.Tensor
    picks_per_expert: torch.Tensor
    is_token_in_rank: torch.Tensor


@dataclasses.dataclass(eq=False)
class NormalHandle:
    """A route. The same ids give the same rows, so it can be dispatched along or combined any number of times."""

    rank: int
    topk_idx: torch.Tensor
    experts: int
    max_tokens: int
    rows: int
    sent: list[list[int]] | None
    """How many rows each rank sends to each. None if `num_worst_tokens` kept the host from learning it."""
    trip: Trip | None = None
    order: torch.Tensor | None = None
    """With `num_worst_tokens`, the batch's row for each row that the caller got."""
    source: torch.Tensor | None = None
    """Without it, the rank and the token of each row that arrived."""

    def __getitem__(self, index: int) -> torch.Tensor:
        """Item 0 is DeepEP's prefix matrix: at [i][j], the rows that rank j gets from ranks 0 to i."""
        if index != 0 or self.sent is None or self.source is None:
            raise ArgumentError("of a normal-mode handle only item 0 can be read, and only without num_worst_tokens")
        arrived = self.source[:, 0].bincount(minlength=len(self.sent)).tolist()
        if arrived != (announced := [row[self.rank] for row in self.sent]):
            raise _wrongly_announced(arrived, announced)
        return torch.tensor(self.sent, device=self.topk_idx.device).cumsum(0, dtype=torch.int32)


def _wrongly_announced(arrived: object, announced: object) -> ArgumentError:
    return ArgumentError(
        f"{arrived} rows arrived, but num_tokens_per_rank announced {announced}; on every rank it "
        "must be what get_dispatch_layout gives for topk_idx"
    )


def layout_of(topk_idx: torch.Tensor, experts: int, ranks: int) -> Layout:
    check_shape("topk_idx", topk_idx, "tokens", "top_k")
    local = experts_per_rank(experts, ranks)
    # Padding goes to a spare column. So does a bad id, which `dispatch` then reports on every rank.
    ids = topk_idx.long().masked_fill((topk_idx < 0) | (topk_idx >= experts), experts)
    picks = ids.new_zeros(experts + 1, dtype=torch.int32)
    picks.index_add_(0, ids.flatten(), picks.new_ones(ids.numel()))
    hits = ids.new_zeros((len(ids), ranks + 1), dtype=torch.bool).scatter_(1, ids // local, True)
    hits = hits[:, :ranks].contiguous()
    return Layout(hits.sum(0, dtype=torch.int32), picks[:experts], hits)


def dispatch(
    channels: Channels,
    x: Tokens,
    layout: Layout,
    topk_idx: torch.Tensor | None,
    topk_weights: torch.Tensor | None,
    alignment: int,
    worst_rows: int,
) -> tuple[Tokens, torch.Tensor | None, torch.Tensor | None, list[int], NormalHandle]:
    payload, ranks = _payload(x), channels.size
    values = _values(payload)
    check_shape("num_tokens_per_rank", layout.tokens_per_rank, ranks)
    check_shape("num_tokens_per_expert", layout.picks_per_expert, "experts")
    check_shape("is_token_in_rank", layout.is_token_in_rank, len(values), ranks)
    if (topk_idx is None) != (topk_weights is None):
        raise ArgumentError("dispatch needs both topk_idx and topk_weights, or neither")
    if not isinstance(alignment, int) or alignment < 1:
        raise ArgumentError(f"expert_alignment must be a positive integer, not {alignment!r}")
    if not isinstance(worst_rows, numbers.Integral | None):
        raise ArgumentError(f"num_worst_tokens must be an integer, not {worst_rows!r}")
    experts = len(layout.picks_per_expert)
    local = experts_per_rank(experts, ranks)
    if topk_idx is None:
        # A token picks the first expert of each rank that it goes to.
        ids = torch.where(layout.is_token_in_rank, torch.arange(0, experts, local, device=values.device), -1)
    else:
        check_shape("topk_idx", topk_idx, len(values), "top_k")
        check_shape("topk_weights", topk_weights, *topk_idx.shape)
        ids = topk_idx.clone(memory_format=torch.contiguous_format)

    if worst_rows:
        if len(values) * ranks > worst_rows:
            raise ArgumentError(f"num_worst_tokens is {worst_rows}, less than {ranks} ranks times {len(values)} tokens")
        max_tokens, rows, sent, picks = int(worst_rows) // ranks, int(worst_rows), None, []
    else:
        if is_capturing(values.device):
            raise ArgumentError("dispatch waits on the host for its row count, so a CUDA graph needs num_worst_tokens")
        census = take_census(channels, len(values), layout.tokens_per_rank, layout.picks_per_expert)
        max_tokens, rows, sent = census.max_tokens, sum(row[channels.rank] for row in census.sent), census.sent
        picks = census.picks
    handle = NormalHandle(channels.rank, ids, experts, max(max_tokens, 1), rows, sent)

    batch = _send(channels, payload, handle, topk_weights)
    if topk_idx is not None and batch.host_counts is not None:
        # The caller's counts may be those of other ids.
        picks = batch.host_counts
    counts = [round_up(count, alignment) for count in picks]
    if topk_idx is None:
        return _received(batch, handle), None, None, counts, handle
    local_ids = _as_given_out(batch.local_ids, handle, -1).long()
    return _received(batch, handle), local_ids, _as_given_out(batch.topk_weights, handle, 0), counts, handle


def dispatch_again(channels: Channels, x: Tokens, handle: NormalHandle) -> Tokens:
    _check_handle(handle)
    return _received(_send(channels, _payload(x), handle, None), handle)


def combine(
    channels: Channels, x: torch.Tensor, handle: NormalHandle, topk_weights: torch.Tensor | None, bias: Any
) -> tuple[torch.Tensor, torch.Tensor | None]:
    _check_handle(handle)
    check_shape("x", x, handle.rows, "hidden")
    if topk_weights is not None:
        check_shape("topk_weights", topk_weights, handle.rows, "top_k")
    biases = [term for term in (bias if isinstance(bias, tuple) else (bias,)) if term is not None]
    for term in biases:
        check_shape("bias", term, len(handle.topk_idx), x.shape[1])
    sums = _send_back(channels, x, handle)
    if biases:
        sums = sum(biases, sums.float()).to(x.dtype)
    return sums, None if topk_weights is None else _send_back(channels, topk_weights, handle)


def _check_handle(handle: Any) -> None:
    if not isinstance(handle, NormalHandle):
        raise ArgumentError(f"handle must come from dispatch, not be {describe(handle)}")


def _payload(x: Tokens) -> torch.Tensor | Quantized:
    if not isinstance(x, tuple):
        check_shape("x", x, "tokens", "hidden")
        return x.detach()
    values, scales = x
    check_shape("x[0]", values, "tokens", "hidden")
    blocks = ceil_div(values.shape[1], _BLOCK)
    if getattr(scales, "dtype", None) != torch.int32:
        check_shape("x[1], with one scale for 128 values,", scales, len(values), blocks)
        return Quantized("fp8_block", values.detach(), scales.contiguous().detach())
    words = ceil_div(blocks, 4)
    check_shape("x[1], with four UE8M0 scales in a word,", scales, len(values), words)
    column_major = scales.new_empty_strided(scales.shape, (1, round_up(len(values), 4))).copy_(scales)
    return Quantized("fp8_block_ue8m0_packed", values.detach(), column_major)


def _values(payload: torch.Tensor | Quantized) -> torch.Tensor:
    return payload.values if isinstance(payload, Quantized) else payload


def _channel(channels: Channels, handle: NormalHandle, hidden: int, dtype: torch.dtype) -> Channel:
    shape = Shape(hidden, dtype, handle.experts, handle.topk_idx.shape[1], handle.max_tokens, handle.topk_idx.device)
    return channels.with_room("normal mode", shape)


def _send(
    channels: Channels, payload: torch.Tensor | Quantized, handle: NormalHandle, weights: torch.Tensor | None
) -> Batch:
    """Open a batch along the handle's route, as the one that its next combine closes."""
    format, dtype = (payload.format, torch.bfloat16) if isinstance(payload, Quantized) else ("none", payload.dtype)
    if weights is None:
        weights = torch.zeros_like(handle.topk_idx, dtype=torch.float32)
    exact = handle.sent is not None
    channel = _channel(channels, handle, _values(payload).shape[1], dtype)
    handle.trip = channel.prepare(payload, handle.topk_idx, weights, format, max_tokens=handle.max_tokens, exact=exact)
    batch = handle.trip.batch()
    if not exact:
        rank, token = batch.source.long().unbind(1)
        handle.order = (rank.masked_fill(rank < 0, channels.size) * handle.max_tokens + token.clamp(min=0)).argsort()
    elif len(batch.source) != handle.rows:
        raise _wrongly_announced(len(batch.source), handle.rows)
    else:
        handle.source = batch.source
    return batch


def _received(batch: Batch, handle: NormalHandle) -> Tokens:
    values, scales = batch.activations.values, batch.activations.scales
    if handle.order is not None:
        values = _as_given_out(values.view(torch.uint8), handle, 0).view(values.dtype)
    return values if scales is None else (values, _as_given_out(scales, handle, 0))


def _as_given_out(field: torch.Tensor, handle: NormalHandle, filler: int) -> torch.Tensor:
    """A contiguous copy of a batch's field, with the live rows first."""
    if handle.order is None:
        return field.new_empty(field.shape).copy_(field)
    rows = field.new_full((handle.rows, field.shape[1]), filler)
    rows[: len(handle.order)] = field[handle.order]
    return rows


def _send_back(channels: Channels, partial: torch.Tensor, handle: NormalHandle) -> torch.Tensor:
    channel = _channel(channels, handle, partial.shape[1], partial.dtype)
    if handle.trip is None or not handle.trip.is_open or handle.trip.channel is not channel:
        _send(channels, partial.new_zeros((len(handle.topk_idx), partial.shape[1])), handle, None)
    assert handle.trip is not None
    if handle.order is not None:
        partial = handle.trip.batch().expert_output.index_copy_(0, handle.order, partial[: len(handle.order)])
    return handle.trip.finalize(partial)
