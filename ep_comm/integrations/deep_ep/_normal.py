"""V1's normal mode: one row per token that picks this rank, in a batch that is sized to what arrives."""

import dataclasses
import numbers
from typing import Any, NamedTuple

import torch

from ep_comm.comm.planning import Options
from ep_comm.data.errors import ArgumentError
from ep_comm.data.quantized import describe
from ep_comm.integrations.deep_ep._arguments import check_shape
from ep_comm.integrations.deep_ep._census import take_census
from ep_comm.integrations.deep_ep._channels import OPEN_BATCHES, Channels, Mode, experts_per_rank, is_capturing
from ep_comm.integrations.deep_ep._passage import Passage
from ep_comm.integrations.deep_ep._payload import Payload, Tokens
from ep_kernels.numerics.sizes import round_up

_MODE = Mode("normal mode", OPEN_BATCHES, is_for_prefill=True)


class Layout(NamedTuple):
    """Where one rank's tokens go."""

    tokens_per_rank: torch.Tensor
    picks_per_expert: torch.Tensor
    is_token_in_rank: torch.Tensor


@dataclasses.dataclass(eq=False)
class NormalHandle:
    rank: int
    passage: Passage
    sent: list[list[int]] | None
    """How many rows each rank sends to each. None if `num_worst_tokens` kept the host from learning it."""
    source: torch.Tensor
    """The rank and the token of each row that arrived."""

    @property
    def tensors(self) -> tuple[torch.Tensor, ...]:
        return self.passage.route.picks, self.source

    def __getitem__(self, index: int) -> torch.Tensor:
        """Item 0 is DeepEP's prefix matrix: at [i][j], the rows that rank j gets from ranks 0 to i."""
        if index != 0 or self.sent is None:
            raise ArgumentError("of a normal-mode handle only item 0 can be read, and only without num_worst_tokens")
        arrived = self.source[:, 0].bincount(minlength=len(self.sent)).tolist()
        if arrived != (announced := [row[self.rank] for row in self.sent]):
            raise _wrongly_announced(arrived, announced)
        return torch.tensor(self.sent, device=self.source.device).cumsum(0, dtype=torch.int32)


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
    payload, ranks = Payload.of(x), channels.size
    values = payload.values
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
        if (tokens := max(len(values), 1)) * ranks > worst_rows:
            raise ArgumentError(f"num_worst_tokens is {worst_rows}, less than {ranks} ranks times {tokens} tokens")
        max_tokens, rows, sent, picks = int(worst_rows) // ranks, int(worst_rows), None, []
    else:
        if is_capturing(values.device):
            raise ArgumentError("dispatch waits on the host for its row count, so a CUDA graph needs num_worst_tokens")
        census = take_census(channels, len(values), layout.tokens_per_rank, layout.picks_per_expert)
        max_tokens, rows, sent = census.max_tokens, sum(row[channels.rank] for row in census.sent), census.sent
        picks = census.picks
    options = Options(payload.format, exact=not worst_rows, fixed_rows=rows if worst_rows else 0)
    passage, batch = Passage.open(channels, _MODE, payload, ids, topk_weights, experts, max(max_tokens, 1), options)
    if passage.rows != rows:
        raise _wrongly_announced(passage.rows, rows)
    handle = NormalHandle(channels.rank, passage, sent, batch.source)

    if topk_idx is not None and batch.host_counts is not None:
        # The caller's counts may be those of other ids.
        picks = batch.host_counts
    counts, arrived = [round_up(count, alignment) for count in picks], payload.as_given(batch.activations)
    if topk_idx is None:
        return arrived, None, None, counts, handle
    return arrived, batch.local_ids.long(), batch.topk_weights, counts, handle


def dispatch_again(channels: Channels, x: Tokens, handle: NormalHandle) -> Tokens:
    passage, payload = _passage_of(handle), Payload.of(x)
    return payload.as_given(passage.dispatch(channels, payload).activations)


def combine(
    channels: Channels, x: torch.Tensor, handle: NormalHandle, topk_weights: torch.Tensor | None, bias: Any
) -> tuple[torch.Tensor, torch.Tensor | None]:
    passage = _passage_of(handle)
    if topk_weights is None:
        return passage.combine(channels, x, bias), None
    check_shape("topk_weights", topk_weights, passage.rows, "top_k")
    return passage.combine(channels, x, bias), passage.combine_weights(channels, topk_weights, only_served=False)


def _passage_of(handle: Any) -> Passage:
    if not isinstance(handle, NormalHandle):
        raise ArgumentError(f"handle must come from dispatch, not be {describe(handle)}")
    return handle.passage
