"""Tensor parallelism between ranks that hold different tokens.

Shard s of expert e travels as expert s * num_experts + e, and a token picks every shard of its experts. Then
`finalize` sums over the shards too.
"""

import dataclasses
from collections.abc import Iterable, Sequence

import torch
from torch.nn import functional

from ep_comm.checkpoints.sharding import shard
from ep_comm.data.config import Config
from ep_comm.data.errors import ArgumentError
from ep_comm.data.weights import ExpertWeights


@dataclasses.dataclass(frozen=True)
class Shards:
    num_experts: int
    tp_rank: int
    tp_size: int
    device: torch.device

    def config(self, config: Config, table: Sequence[Sequence[int]]) -> Config:
        sizes = {"num_experts": self.num_experts * self.tp_size, "top_k": config.top_k * self.tp_size}
        try:
            return dataclasses.replace(config, **sizes, placement=self.table(table))  # type: ignore[arg-type]
        except ArgumentError as error:
            raise ArgumentError(
                f"tp_size={self.tp_size} is too large, for it multiplies experts and top-k: {error}"
            ) from None

    def table(self, table: Sequence[Sequence[int]]) -> list[list[int]]:
        """A row for each rank, from a row for each set of `tp_size` ranks."""
        return [[part * self.num_experts + expert for expert in row] for row in table for part in range(self.tp_size)]

    def experts_of(self, shard_ids: Iterable[int]) -> list[int]:
        return [shard_id % self.num_experts for shard_id in shard_ids]

    def cut(self, whole: ExpertWeights) -> ExpertWeights:
        return self.rename(shard(whole, self.tp_rank, self.tp_size) if self.tp_size > 1 else whole)

    def rename(self, weights: ExpertWeights) -> ExpertWeights:
        """This rank's shards, as whole experts on its device."""

        def renamed(part: ExpertWeights) -> ExpertWeights:
            ids = tuple(self.tp_rank * self.num_experts + expert for expert in part.expert_ids)
            return dataclasses.replace(part, expert_ids=ids, tp_rank=0, tp_size=1)

        parts = [renamed(part) for part in weights.parts]
        return (ExpertWeights.combine(parts, renamed(weights).expert_ids) if parts else renamed(weights)).to(
            self.device
        )

    def picks(self, ids: torch.Tensor, weights: torch.Tensor, top_k: int) -> tuple[torch.Tensor, torch.Tensor]:
        """Padded to `top_k`, since a layer may pick fewer than others."""
        if self.tp_size > 1:
            count, ids = self.num_experts, ids[:, None]
            offsets = torch.arange(self.tp_size, device=ids.device)[:, None] * count
            # A zero expert is picked once, and its ids follow those of all shards.
            others = torch.where((ids >= count) & (offsets == 0), ids + (self.tp_size - 1) * count, ids.clamp(max=-1))
            ids = torch.where((ids >= 0) & (ids < count), ids + offsets, others).flatten(1)
            weights = weights.repeat(1, self.tp_size)
        if (short := top_k - ids.shape[1]) > 0:
            ids, weights = functional.pad(ids, (0, short), value=-1), functional.pad(weights, (0, short))
        return ids, weights
