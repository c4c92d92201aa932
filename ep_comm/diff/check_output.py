"""Is each token's output the sum of its partials?"""

from collections.abc import Iterator

import torch

from ep_comm.data.formats import encoding_of
from ep_comm.diff import causes, layouts, measure
from ep_comm.diff.matching import NOBODY, Tokens
from ep_comm.diff.recording import Call, Rank
from ep_comm.diff.report import Cause, Verdict
from ep_kernels.numerics.quantize import quantize_torch


class Shares:
    """Each rank's partials as they go on the wire, with their tokens."""

    def __init__(self, tokens: Tokens) -> None:
        self.tokens, call = tokens, tokens.call
        self.by_rank: dict[int, tuple[torch.Tensor, torch.Tensor, torch.Tensor]] = {}
        """Tokens, their partials, and those partials with the router weights applied once more."""
        for rank in call.ranks.values():
            if rank.received and rank.experts:
                known, wire = tokens.of_rows[rank.rank] != NOBODY, encoding_of(rank.info.combine_format, rank.dtype)
                token, rows = tokens.of_rows[rank.rank][known], rank.experts["partial"][known]
                again = rows * rank.applied_weights[known].sum(dim=1, keepdim=True)
                if rank.has_one_pick:
                    # A token's picks are added on their rank, and return as one row.
                    token, place = token.unique(return_inverse=True)
                    zeros = torch.zeros(len(token), rows.shape[1])
                    rows, again = (zeros.index_add(0, place, picks.float()) for picks in (rows, again))
                self.by_rank[rank.rank] = token, layouts.decode(*quantize_torch(rows, None, wire), None, wire), again
        self.are_known = torch.ones(len(tokens.x), dtype=torch.bool)
        """By token: none of its partials is missing from the recording."""
        if len(self.by_rank) < call.info.size:
            served = tokens.ids < 0
            for number in self.by_rank:
                served |= tokens.served[number]
            self.are_known = served.all(dim=1)

    def of(self, rank: int, chosen: torch.Tensor, width: int, weighted: bool = False) -> torch.Tensor:
        """[chosen, width]: what `rank` adds to each of the `chosen` tokens."""
        token, rows, again = self.by_rank[rank]
        place = torch.full((len(self.are_known),), -1).index_put((chosen,), torch.arange(len(chosen)))[token]
        rows = measure.fit_width(again if weighted else rows, width)[place >= 0]
        return torch.zeros(len(chosen), width).index_add(0, place[place >= 0], rows)

    def size(self, chosen: torch.Tensor, width: int) -> torch.Tensor:
        """The root of the summed squares of the partials' norms: what rounding errors grow with, if they cancel too."""
        squares = torch.zeros(len(chosen), dtype=torch.float64)
        for rank in self.by_rank:
            squares += measure.norms(self.of(rank, chosen, width)) ** 2
        return squares.sqrt().nan_to_num(0, 0, 0)


def check_output(shares: Shares, rank: Rank) -> Verdict:
    tokens = shares.tokens
    chosen = ((tokens.owner == rank.rank) & shares.are_known).nonzero()[:, 0]
    actual = rank.output["y"][tokens.number[chosen]].float()
    width = actual.shape[1]

    def total(weighted: bool = False) -> torch.Tensor:
        return sum((shares.of(other, chosen, width, weighted) for other in shares.by_rank), torch.zeros_like(actual))

    expected = total()
    floor = shares.size(chosen, width).clamp(min=measure.underflow(rank.dtype, width))
    # Ours add in fp32 and round once. Others may round after every addition.
    additions = 1 if rank.info.own_quantizer else rank.input["topk_ids"].shape[1]
    tolerance = 2 * measure.noise("none", rank.dtype) * additions**0.5
    errors = measure.row_errors(actual, expected, floor)
    bad = (errors > tolerance) | ~actual.isfinite().all(dim=1)

    def hypotheses() -> Iterator[tuple[Cause, torch.Tensor]]:
        for other in shares.by_rank:
            share = shares.of(other, chosen, width)
            yield causes.share(other, 0, "the output is the sum of the other ranks' partials"), expected - share
            yield causes.share(other, 2, "the output holds its partials twice"), expected + share
        yield causes.weights_twice("finalize multiplies partials that already hold them"), total(weighted=True)

    def found_in(earlier: Call) -> torch.Tensor | None:
        before = earlier.ranks.get(rank.rank)
        hits = measure.found_among(actual[bad], before.output["y"], 0) if before and before.output else None
        for other in set(shares.by_rank) & set(earlier.ranks):
            old, rest = earlier.ranks[other].experts.get("partial"), (expected - shares.of(other, chosen, width))[bad]
            if old is not None and len(old) and old.shape[1] == width:
                guess = old[measure.nearest(actual[bad] - rest, old)]
                fits = measure.row_errors(actual[bad], rest + guess, floor[bad]) <= tolerance
                fits &= measure.norms(guess) > measure.MARGIN * tolerance * floor[bad]
                hits = fits if hits is None else hits | fits
        return hits

    def explain() -> Cause | None:
        if not actual[bad].isfinite().all():
            return causes.nan_began(actual[bad], "in finalize: the partials are finite, but their sum is not")
        for cause, predicted in hypotheses():
            if (measure.row_errors(actual, predicted, floor) <= tolerance).all():
                return cause
        return causes.stale(tokens.call, int(bad.sum()), "results", found_in)

    parts = tokens.number[chosen], actual, expected, errors, bad
    return Verdict("output", rank.rank, *parts, "are not the sum of their partials", explain)
