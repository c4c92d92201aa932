"""A layer as the model sees it, whichever ranks and groups computed it."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch

from ep_comm.diff import measure
from ep_comm.diff.assignment import NOBODY
from ep_comm.diff.check_experts import expert_noise
from ep_comm.diff.check_output import Shares
from ep_comm.diff.recording import Rank
from ep_comm.diff.report import Cause, Verdict


class Contribution(NamedTuple):
    """The tensors have a row for each token."""

    shares: Shares
    rank: Rank
    rows: torch.Tensor
    """The token's first row in the rank's batch, or -1."""
    share: torch.Tensor
    picks: torch.Tensor
    """The ids that the rank serves, and -1."""


class TokenTable:
    """What two runs are compared on. The tensors have a row for each token."""

    x: torch.Tensor
    ids: torch.Tensor
    weights: torch.Tensor
    y: torch.Tensor
    seen: torch.Tensor
    """The input as the experts read it."""
    size: torch.Tensor
    has_output: torch.Tensor
    ranks: list[Rank]

    def noise_of(self, format_of: Callable[[Rank], str]) -> float:
        return max(measure.noise(format_of(rank), rank.dtype) for rank in self.ranks)

    @property
    def rounding(self) -> float:
        """The noise that the experts and the way back add."""
        return max(self.noise_of(lambda rank: rank.info.combine_format), *map(expert_noise, self.ranks))

    def routing(self, chosen: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Ids and weights, in the order of the ids."""
        ids, order = self.ids[chosen].clamp(min=-1).sort(dim=1, stable=True)
        return ids, self.weights[chosen].gather(1, order).masked_fill(ids < 0, 0)


class Layer(TokenTable):
    """One layer of one step of one run, as one list of tokens.

    Groups that were given the very same tokens are the tensor-parallel parts of one layer, and their outputs add up,
    unless they hold the same shard of the same experts.
    """

    def __init__(self, groups: list[Shares]) -> None:
        self.parts: list[tuple[Shares, int]] = []
        """Each group, and the place of its first token."""
        leaders: list[tuple[Shares, int]] = []
        count = 0
        for shares in groups:
            start = next((start for leader, start in leaders if self._completes(shares, leader, start)), None)
            if start is None:
                start, count = count, count + len(shares.tokens.x)
                leaders.append((shares, start))
            self.parts.append((shares, start))
        self.x, self.ids, self.weights, self.owner, self.number = (
            torch.cat([getattr(shares.tokens, name) for shares, _ in leaders])
            for name in ("x", "ids", "weights", "owner", "number")
        )
        self.x = self.x.float()
        self.group = torch.cat([torch.full((len(s.tokens.x),), groups.index(s)) for s, _ in leaders])
        self.ranks = [rank for shares in groups for rank in shares.tokens.call.ranks.values()]
        self.width = width = self.x.shape[1]
        # Adding to -0 keeps the bits of every number.
        self.y, self.seen = torch.full((count, width), -0.0), self.x.clone()
        self.is_routed = (self.ids >= 0).any(dim=1)
        self.size, self.has_output = torch.zeros(count, dtype=torch.float64), torch.ones(count, dtype=torch.bool)
        for shares, start in self.parts:
            tokens = shares.tokens
            every = torch.arange(len(tokens.x))
            self.size[start + every] = torch.hypot(self.size[start + every], shares.size(every, width))
            for rank in tokens.call.ranks.values():
                own = start + every[tokens.owner == rank.rank]
                self.has_output[own] &= bool(rank.output)
                if rank.input and rank.output:
                    self.y[own] += measure.fit_width(rank.output["y"], width)
                if rank.is_decodable:
                    token = tokens.of_rows[rank.rank]
                    self.seen[start + token[token != NOBODY]] = measure.fit_width(rank.decoded, width)[token != NOBODY]
        # Only ep_comm promises anything about the padding.
        if not self.ranks[0].info.placement:
            self.x[~self.is_routed] = self.y[~self.is_routed] = self.seen[~self.is_routed] = 0
        self.is_whole = all(shares.tokens.call.has_all("input") for shares in groups)
        if (self.ranks[0].info.tp_size or 1) > min(self._shards_at(start) for _, start in leaders):
            self.has_output[:] = False

    def _shards_at(self, start: int) -> int:
        calls = [shares.tokens.call for shares, place in self.parts if place == start]
        return len({rank.info.tp_rank for call in calls for rank in call.ranks.values()})

    def _completes(self, shares: Shares, leader: Shares, start: int) -> bool:
        def holding(group: Shares) -> tuple[int | None, set[int]]:
            call = group.tokens.call
            return call.info.tp_rank, {expert for rank in call.ranks.values() for expert in rank.info.experts}

        ours, others = holding(shares), [holding(part) for part, place in self.parts if place == start]
        same_input = torch.equal(shares.tokens.x.float().nan_to_num(), leader.tokens.x.float().nan_to_num())
        return same_input and (ours[0] is None or ours not in others)

    def contributions(self, chosen: torch.Tensor) -> Iterator[Contribution]:
        """What each rank with partials does for the `chosen` tokens."""
        for shares, start in self.parts:
            tokens = shares.tokens
            inside = (chosen >= start) & (chosen < start + len(tokens.x))
            for number in shares.by_rank:
                rank, token = tokens.call.ranks[number], tokens.of_rows[number]
                known, rows = token != NOBODY, torch.full((len(self.x),), -1)
                rows.scatter_reduce_(0, start + token[known], rank.received["rows"][known], "amin", include_self=False)
                share, picks = torch.zeros(len(chosen), self.width), torch.full_like(self.ids[chosen], -1)
                share[inside] = shares.of(number, chosen[inside] - start, self.width)
                picks[inside] = tokens.picks_for(rank)[0][chosen[inside] - start]
                yield Contribution(shares, rank, rows[chosen], share, picks)

    def by_owner(
        self,
        chosen: torch.Tensor,
        stage: str,
        parts: tuple[torch.Tensor, ...],
        symptom: str,
        explain: Callable[[], Cause | None],
    ) -> Iterator[tuple[Shares, Verdict]]:
        """Split the (actual, expected, errors, bad, tolerances) of the `chosen` tokens into a verdict for each rank."""
        groups, owners = self.group[chosen], self.owner[chosen]
        for group, owner in sorted(set(zip(groups.tolist(), owners.tolist(), strict=True))):
            own = (groups == group) & (owners == owner)
            actual, expected, errors, bad, tolerances = (part[own] for part in parts)
            rows = self.number[chosen][own]
            verdict = Verdict(stage, owner, rows, actual, expected, errors, bad, symptom, explain, tolerance=tolerances)
            yield self.parts[group][0], verdict
