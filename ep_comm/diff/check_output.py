"""Is each token's output the sum of its partials?"""

import functools
from collections.abc import Iterator

import torch

from ep_comm.diff import causes, measure
from ep_comm.diff.assignment import NOBODY
from ep_comm.diff.islands import with_islands
from ep_comm.diff.matching import Tokens
from ep_comm.diff.recording import Call, Rank
from ep_comm.diff.report import Cause, Verdict
from ep_comm.diff.way_back import WayBack, as_returned, on_wire, row_sums, spread


class Shares:
    """Each rank's partials as they go on the wire, with their tokens."""

    def __init__(self, tokens: Tokens) -> None:
        self.tokens, call = tokens, tokens.call
        self.by_rank: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}
        """Tokens, and their partials."""
        self._sums: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}
        for rank in call.ranks.values():
            if rank.received and rank.experts:
                token, rows = self._sums[rank.rank] = row_sums(tokens, rank)
                self.by_rank[rank.rank] = token, as_returned(rows, rank)
        self.are_known = torch.ones(len(tokens.x), dtype=torch.bool)
        """By token: none of its partials is missing from the recording."""
        if len(self.by_rank) < call.info.size:
            served = tokens.ids < 0
            for number in self.by_rank:
                served |= tokens.served[number]
            # In another library's group, the ranks may hold shards of the same experts.
            self.are_known = served.all(dim=1) & bool(call.info.placement or (call.info.tp_size or 1) == 1)

    def of(self, rank: int, chosen: torch.Tensor, width: int) -> torch.Tensor:
        """[chosen, width]: what `rank` adds to each of the `chosen` tokens."""
        return spread(*self.by_rank[rank], chosen, len(self.are_known), width)

    def weighted_again(self, chosen: torch.Tensor, width: int) -> torch.Tensor:
        """[chosen, width]: the outputs, if the router weights were applied once more."""
        total = torch.zeros(len(chosen), width)
        for number in self.by_rank:
            rank, token = self.tokens.call.ranks[number], self.tokens.of_rows[number]
            rows, weights = rank.experts["partial"], rank.applied_weights.sum(dim=1, keepdim=True)
            if rank.info.by_pick:
                rows = on_wire(rank.results, rank).float() * (weights if "unweighted" in rank.experts else 1)
            rows = rows * weights
            total += spread(token[token != NOBODY], rows[token != NOBODY], chosen, len(self.are_known), width)
        return total

    @functools.cached_property
    def way_back(self) -> WayBack:
        """How this call's transport rounds. For `two_level`, the outputs of all ranks must show it."""
        tokens, plain = self.tokens, WayBack(self.tokens, self._sums)
        ranks = [rank for rank in tokens.call.ranks.values() if rank.input and rank.output]
        info = tokens.call.info
        if info.transport != "two_level" or info.combine_format == "none" or info.by_pick or not self._sums:
            return plain
        width = ranks[0].output["y"].shape[1]
        chosen = torch.cat([(tokens.owner == rank.rank).nonzero()[:, 0] for rank in ranks])
        actual = torch.cat([measure.fit_width(rank.output["y"], width).float() for rank in ranks])
        chosen, actual = chosen[self.are_known[chosen]], actual[self.are_known[chosen]]
        floor = self.size(chosen, width).clamp(min=measure.underflow(ranks[0].dtype, width))
        tolerance = _tolerance(ranks[0])
        # With only one island, each rank quantizes its own sums, as in the other transports.
        ways = plain, with_islands(plain, chosen, actual, floor, tolerance)
        return min(
            ways, key=lambda way: measure.row_errors(actual, way.total(chosen, width), floor).clamp(max=1).sum().item()
        )

    def size(self, chosen: torch.Tensor, width: int) -> torch.Tensor:
        """The root of the summed squares of the partials' norms: what rounding errors grow with, if they cancel too."""
        squares = torch.zeros(len(chosen), dtype=torch.float64)
        for rank in self.by_rank:
            squares += measure.norms(self.of(rank, chosen, width)) ** 2
        return squares.sqrt().nan_to_num(0, 0, 0)


def _tolerance(rank: Rank) -> float:
    # Ours add in fp32 and round once. Others may round after every addition.
    additions = 1 if rank.info.own_quantizer else rank.input["topk_ids"].shape[1]
    return 2 * measure.noise("none", rank.dtype) * additions**0.5


def _adds_unsent_picks(rank: Rank) -> torch.Tensor:
    """bool by token."""
    sent = rank.input["topk_ids"]
    if (ids := rank.output.get("topk_ids")) is None:
        return torch.zeros(len(sent), dtype=torch.bool)
    return ((ids >= 0) & (ids[:, :, None] != sent[:, None]).all(dim=2)).any(dim=1)


def check_output(shares: Shares, rank: Rank) -> Verdict:
    tokens = shares.tokens
    # Only ep_comm promises zeros for a token that picks no expert.
    matters = (tokens.ids >= 0).any(dim=1) | bool(rank.info.placement)
    chosen = ((tokens.owner == rank.rank) & shares.are_known & matters).nonzero()[:, 0]
    actual = rank.output["y"][tokens.number[chosen]].float()
    width = actual.shape[1]

    expected = shares.way_back.total(chosen, width)
    floor = shares.size(chosen, width).clamp(min=measure.underflow(rank.dtype, width))
    tolerance = _tolerance(rank)
    errors = measure.row_errors(actual, expected, floor)
    bad = (errors > tolerance) | ~actual.isfinite().all(dim=1)

    def hypotheses() -> Iterator[tuple[Cause, torch.Tensor]]:
        for other in shares.by_rank:
            without, doubled = (shares.way_back.total(chosen, width, {other: gain}) for gain in (0, 2))
            whose = other if rank.info.size > 1 else None
            rest = "is zero" if whose is None else "is the sum of the other ranks' partials"
            yield causes.share(whose, 0, f"the output {rest}"), without
            yield causes.share(whose, 2, "the output holds its partials twice"), doubled
        again = shares.weighted_again(chosen, width)
        yield causes.weights_twice("finalize multiplies partials that already hold them"), again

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
        if _adds_unsent_picks(rank)[tokens.number[chosen]][bad].all():
            return Cause("pick_never_sent", "finalize was asked to add a pick that prepare hadn't sent.")
        if not actual[bad].isfinite().all():
            return causes.nan_began(actual[bad], "in finalize: the partials are finite, but their sum is not")
        for cause, predicted in hypotheses():
            if (measure.row_errors(actual, predicted, floor) <= tolerance).all():
                return cause
        return causes.stale(tokens.call, int(bad.sum()), "results", found_in)

    parts = tokens.number[chosen], actual, expected, errors, bad
    return Verdict("output", rank.rank, *parts, "are not the sum of their partials", explain, tolerance=tolerance)
