"""What the way back makes of the partials, rounding by rounding.

A `combine_format` turns a last-bit difference into a whole step of fp8, so the order of the roundings matters.
"""

import dataclasses
from collections.abc import Mapping, Sequence

import torch

from ep_comm.data.formats import encoding_of
from ep_comm.diff import layouts, measure
from ep_comm.diff.assignment import NOBODY
from ep_comm.diff.matching import Tokens
from ep_comm.diff.recording import Rank
from ep_kernels.numerics.quantize import quantize_torch

Partition = Sequence[Sequence[int]]


def on_wire(rows: torch.Tensor, rank: Rank) -> torch.Tensor:
    wire = encoding_of(rank.info.combine_format, rank.dtype)
    return layouts.decode(*quantize_torch(rows, None, wire), None, wire)


def as_returned(sums: torch.Tensor, rank: Rank) -> torch.Tensor:
    """In a return by pick no sum travels, so none is rounded."""
    return sums if rank.info.by_pick else on_wire(sums, rank)


def row_sums(tokens: Tokens, rank: Rank) -> tuple[torch.Tensor, torch.Tensor]:
    """The token of each row that `rank` returns, and the row. Picks are added in fp32, in the router's order."""
    known = tokens.of_rows[rank.rank] != NOBODY
    token, rows = tokens.of_rows[rank.rank][known], rank.experts["partial"][known]
    if not rank.has_one_pick:
        return token, rows
    rows = on_wire(rank.results, rank)[known] if rank.info.by_pick else rank.results[known]
    if "unweighted" in rank.experts:
        # The kernel weighs and adds a pick in one rounding.
        rows = rows.double() * rank.applied_weights[known]
    pick = (tokens.ids[token] == rank.received["topk_ids"][known]).int().argmax(dim=1)
    token, place = token.unique(return_inverse=True)
    sums = torch.zeros(len(token), rows.shape[1])
    for now in (pick == each for each in pick.unique()):
        sums[place[now]] = (sums[place[now]].double() + rows[now]).float()
    return token, sums


@dataclasses.dataclass(frozen=True)
class WayBack:
    tokens: Tokens
    sums: Mapping[int, tuple[torch.Tensor, torch.Tensor]]
    """By rank, from `row_sums`."""
    islands: Partition | None = None
    """The ranks whose sums are added before they are quantized. None if each rank quantizes its own."""

    def share(self, number: int, chosen: torch.Tensor, width: int) -> torch.Tensor:
        token, rows = self.sums[number]
        return spread(token, rows, chosen, len(self.tokens.x), width)

    def of_island(self, members: Sequence[int], shares: Mapping[int, torch.Tensor]) -> torch.Tensor:
        """Sums cross an island in the model's dtype, and its gateway rounds their total before it quantizes it."""
        rank = self.tokens.call.ranks[members[0]]
        total = sum(shares[number].to(rank.dtype).float() for number in sorted(members))
        return on_wire(torch.as_tensor(total).to(rank.dtype), rank)

    def total(self, chosen: torch.Tensor, width: int, gains: Mapping[int, float] | None = None) -> torch.Tensor:
        """[chosen, width]: the outputs before their last rounding, if some ranks' sums are multiplied by `gains`."""
        total, gains = torch.zeros(len(chosen), width), gains or {}
        for members in self.islands or [[number] for number in self.sums]:
            shares = {number: self.share(number, chosen, width) * gains.get(number, 1) for number in members}
            if self.islands:
                total += self.of_island(members, shares)
            else:
                total += as_returned(shares[members[0]], self.tokens.call.ranks[members[0]])
        return total


def spread(token: torch.Tensor, rows: torch.Tensor, chosen: torch.Tensor, count: int, width: int) -> torch.Tensor:
    """[chosen, width]: the sum of the `rows` of each of the `chosen` among `count` tokens."""
    place = torch.full((count,), -1).index_put((chosen,), torch.arange(len(chosen)))[token]
    rows = measure.fit_width(rows[place >= 0], width).float()
    return torch.zeros(len(chosen), width).index_add(0, place[place >= 0], rows)
