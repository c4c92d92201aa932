"""`EPHandle`: a dispatch of the V2 API, with the counts that its callers read."""

from collections.abc import Callable
from typing import Any

import torch

from ep_comm.data.batch import Batch
from ep_comm.integrations.deep_ep._events import EventHandle
from ep_comm.integrations.deep_ep._passage import Passage
from ep_kernels.numerics.sizes import round_up

_LAST = 2**31 - 1


class _Derived:
    """A field that no server or trainer reads, so it costs launches only when it is read. It may be assigned to."""

    def __init__(self, derive: Callable[[Any], torch.Tensor]) -> None:
        self._derive = derive

    def __get__(self, handle: "EPHandle | None", owner: type) -> Any:
        if handle is None:
            return self
        handle.wait()
        return self._derive(handle)


class EPHandle:
    """Made by `ElasticBuffer.dispatch`. It holds no rows, and can be dispatched along or combined again and again."""

    def __init__(self, passage: Passage, batch: Batch, alignment: int, num_sms: int) -> None:
        self.passage = passage
        self.ready: EventHandle | None = None
        self.do_expand, self.expert_alignment, self.num_sms = batch.layout == "sorted", alignment, num_sms
        self.num_experts, self.num_max_tokens_per_rank = passage.shape.experts, passage.shape.capacity
        self._ranks, sizes = passage.trip.channel.rank_numbers, passage.route.sizes
        self.num_recv_tokens = sizes.live_rows if sizes else len(self._ranks) * self.num_max_tokens_per_rank
        self.num_recv_tokens_per_expert_list = [round_up(count, alignment) for count in batch.host_counts or ()]
        assert batch.route is not None
        self._source, self._counts, self._positions = batch.source, batch.counts, batch.route.pick_positions
        self._local_ids = batch.local_ids if batch.counts is None else None
        # What callers read is made now, so that a graph's replay renews it.
        if batch.offsets is not None and batch.counts is not None:
            self.psum_num_recv_tokens_per_expert = batch.offsets[:-1] + batch.counts
        else:
            self.psum_num_recv_tokens_per_scaleup_rank = self._ends_of_ranks(batch.source)

    @property
    def tensors(self) -> tuple[Any, ...]:
        return self.passage.route.picks, *vars(self).values()

    def wait(self) -> None:
        """Make the current stream wait for the dispatch. CUDA forbids that across the edge of a graph."""
        if self.ready and self.passage.route.was_captured == self.passage.trip.channel.link.transport.capturing():
            self.ready.current_stream_wait()

    def counts(self) -> torch.Tensor:
        """int32 [local experts]: the picks of each."""
        if self._counts is not None:
            return self._counts
        assert self._local_ids is not None
        ids = self._local_ids.view(-1) + 1
        counts = ids.new_zeros(self.num_experts // len(self._ranks) + 1)
        return counts.index_add_(0, ids, torch.ones_like(ids))[1:]

    def _ends_of_ranks(self, source: torch.Tensor) -> torch.Tensor:
        # This moves the -1 of the dead rows, which come last, past every rank.
        return torch.searchsorted(source[:, 0] & _LAST, self._ranks, right=True, out_int32=True)

    def _tokens(self) -> tuple[torch.Tensor, torch.Tensor]:
        """For each token that arrived, in order: its rank and number, and the expanded row of each pick. Else -1."""
        if self._positions is None:
            return self._source, self._source.new_full((len(self._source), self.passage.shape.top_k), -1)
        missing = max(0, self.num_recv_tokens - len(self._positions))
        positions = torch.nn.functional.pad(self._positions, (0, 0, 0, missing), value=-1)
        source = torch.nn.functional.pad(self._source, (0, 0, 0, 1), value=-1)[positions.amax(dim=1)]
        order = self._numbered(source).bitwise_and(_LAST).argsort()[: self.num_recv_tokens]
        return source[order], positions[order]

    def _numbered(self, source: torch.Tensor) -> torch.Tensor:
        return (source[:, 0] * self.num_max_tokens_per_rank + source[:, 1]).clamp(min=-1)

    @_Derived
    def topk_idx(self) -> torch.Tensor:
        return self.passage.route.topk_ids().long()

    @_Derived
    def num_unaligned_recv_tokens_per_expert(self) -> torch.Tensor:
        return self.counts().clone()

    @_Derived
    def psum_num_recv_tokens_per_expert(self) -> torch.Tensor:
        aligned = (self.counts() + (self.expert_alignment - 1)) // self.expert_alignment * self.expert_alignment
        return aligned.cumsum(0, dtype=torch.int32)

    @_Derived
    def psum_num_recv_tokens_per_scaleup_rank(self) -> torch.Tensor:
        return self._ends_of_ranks(self._tokens()[0])

    @_Derived
    def recv_src_metadata(self) -> torch.Tensor:
        """int32 [tokens that arrived, 2 + top_k]: rank x capacity + token, the rank, and each pick's expanded row."""
        source, positions = self._tokens()
        return torch.cat((self._numbered(source)[:, None], source[:, :1], positions), dim=1)
