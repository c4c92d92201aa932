"""Compares two runs token by token, whatever their transports, formats, placements and rank counts."""

import dataclasses
import math
from collections.abc import Callable, Iterator

import torch

from ep_comm.diff import causes, measure
from ep_comm.diff.check_experts import expert_noise
from ep_comm.diff.check_output import Shares
from ep_comm.diff.matching import NOBODY
from ep_comm.diff.recording import Rank
from ep_comm.diff.report import Cause, Diagnosis, Verdict


class _Layer:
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
        self.y, self.seen = torch.zeros(count, width), self.x.clone()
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
        self.is_whole = all(shares.tokens.call.has_all("input") for shares in groups)
        if (self.ranks[0].info.tp_size or 1) > min(sum(s == start for _, s in self.parts) for _, start in leaders):
            self.has_output[:] = False

    def _completes(self, shares: Shares, leader: Shares, start: int) -> bool:
        def holding(group: Shares) -> tuple[int | None, set[int]]:
            call = group.tokens.call
            return call.info.tp_rank, {expert for rank in call.ranks.values() for expert in rank.info.experts}

        ours, others = holding(shares), [holding(part) for part, place in self.parts if place == start]
        same_input = torch.equal(shares.tokens.x.float().nan_to_num(), leader.tokens.x.float().nan_to_num())
        return same_input and (ours[0] is None or ours not in others)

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

    def contributions(self, chosen: torch.Tensor) -> Iterator[tuple[Shares, Rank, torch.Tensor, torch.Tensor]]:
        """For each rank with partials: its batch row for each `chosen` token or else -1, and what it adds to them."""
        for shares, start in self.parts:
            tokens = shares.tokens
            inside = (chosen >= start) & (chosen < start + len(tokens.x))
            for number in shares.by_rank:
                rank, token = tokens.call.ranks[number], tokens.of_rows[number]
                row_of = torch.full((len(self.x),), -1)
                row_of[start + token[token != NOBODY]] = rank.received["rows"][token != NOBODY]
                share = torch.zeros(len(chosen), self.width)
                share[inside] = shares.of(number, chosen[inside] - start, self.width)
                yield shares, rank, row_of[chosen], share


@dataclasses.dataclass
class _StepState:
    step: int
    pairs: tuple[torch.Tensor, torch.Tensor] | None = None
    owners: tuple[list[int], ...] = ()
    drift: float = 0.0
    """How far the runs have rightly moved apart in the earlier layers. Attention spreads it to every token."""


class Comparison:
    """The first run is the reference, so findings name the ranks and rows of the second."""

    def __init__(self, diagnosis: Diagnosis, least_tolerance: float) -> None:
        self._diagnosis, self._least = diagnosis, least_tolerance
        self._state = _StepState(-1)
        self._last_calls = [-1, -1]
        self.has_compared = False

    def add(self, step: int, layer: int, runs: list[list[Shares | None]], is_explained: bool) -> None:
        remarks, where = self._diagnosis.remarks, f"step {step}, layer {layer}"
        groups = [[shares for shares in run if shares] for run in runs]
        if not all(groups):
            name = self._diagnosis.runs[bool(groups[0])]
            return remarks.note(("absent", name), f"{name} has no input for {where}, which was not compared")
        if len({(shares.tokens.x.shape[1], shares.tokens.ids.shape[1]) for run in groups for shares in run}) > 1:
            return remarks.damage("shapes", f"the hidden sizes or the top-k differ at {where}, which was not compared")
        a, b = map(_Layer, groups)
        if step != self._state.step:
            self._state = _StepState(step)
        self._allow_for_unrecorded_layers(a, b, layer)
        ours, theirs = self._pair(a, b)
        if unpaired := len(a.x) + len(b.x) - 2 * len(ours):
            remarks.note("unpaired", f"{unpaired} tokens of {where} are in only one of the runs")
        self.has_compared |= bool(len(ours))
        if len(ours) and not is_explained:
            self._compare(a, b, ours, theirs)

    def _allow_for_unrecorded_layers(self, a: _Layer, b: _Layer, layer: int) -> None:
        """What the calls that a filter left out did to the input can't be measured, so the formats must say."""
        calls = [run.ranks[0].info.call for run in (a, b)]
        if layer and any(call > last + 1 for call, last in zip(calls, self._last_calls, strict=True)):
            formats = [run.noise_of(lambda rank: rank.info.format) for run in (a, b)]
            self._state.drift = max(self._state.drift, math.hypot(*formats, a.rounding, b.rounding))
        self._last_calls = calls

    def _input_tolerance(self, a: _Layer, b: _Layer) -> float:
        plain = max(run.noise_of(lambda rank: "none") for run in (a, b))
        return max(min(measure.MARGIN * (plain + self._state.drift), measure.LOOSEST), self._least)

    def _pair(self, a: _Layer, b: _Layer) -> tuple[torch.Tensor, torch.Tensor]:
        """The tokens of `a` and of `b` that are the same: found at a step's first layer, by position or by content."""
        state, owners = self._state, (a.owner.tolist(), b.owner.tolist())
        if state.pairs is not None and state.owners == owners:
            return state.pairs
        tolerance, partner = self._input_tolerance(a, b), torch.full((len(b.x),), NOBODY)
        if len(a.x) == len(b.x):
            in_place = measure.row_errors(b.x, a.x) <= tolerance / measure.MARGIN
            partner[in_place] = in_place.nonzero()[:, 0]
        # Equal tokens all choose the same partner, so each round settles one of them.
        while len(left := (partner == NOBODY).nonzero()[:, 0]) and len(free := _unused(partner, len(a.x))):
            best = free[measure.nearest(b.x[left], a.x[free])]
            errors = measure.row_errors(b.x[left], a.x[best])
            close = (errors <= tolerance).nonzero()[:, 0]
            if not len(close):
                break
            close = close[errors[close].argsort(descending=True, stable=True)]
            winners = dict(zip(best[close].tolist(), left[close].tolist(), strict=True))
            partner[list(winners.values())] = torch.tensor(list(winners))
        if len(a.x) == len(b.x) and a.is_whole and b.is_whole:
            partner[partner == NOBODY] = _unused(partner, len(a.x))
        state.pairs, state.owners = (partner[partner != NOBODY], (partner != NOBODY).nonzero()[:, 0]), owners
        return state.pairs

    def _compare(self, a: _Layer, b: _Layer, ours: torch.Tensor, theirs: torch.Tensor) -> None:
        (our_ids, our_weights), (their_ids, their_weights) = a.routing(ours), b.routing(theirs)
        routed = (our_ids >= 0).any(dim=1) | (their_ids >= 0).any(dim=1)
        moved, tolerance = measure.row_errors(b.x[theirs], a.x[ours]) * routed, self._input_tolerance(a, b)
        rerouted, reweighted = (our_ids != their_ids).any(dim=1), measure.row_errors(their_weights, our_weights)
        # A different input may tip a near-tie in the router. The same input may not.
        misrouted = (moved == 0) & (rerouted | (reweighted > tolerance))
        bad = (moved > tolerance) | misrouted
        if bad.any():
            symptom = f"differ between the runs by more than {tolerance:.2g}, or are routed differently"
            parts = b.x[theirs], a.x[ours], torch.where(misrouted, 1.0, moved), bad
            return self._by_owner(b, theirs, "input", parts, symptom, lambda: None)

        # Rows that reached the experts with the same bits carry no quantization noise between the runs.
        seen = measure.row_errors(b.seen[theirs], a.seen[ours]).nan_to_num(0, 0, 0)
        formats = math.hypot(*(run.noise_of(lambda rank: rank.info.format) for run in (a, b)))
        if not any(rank.info.ends_only for rank in a.ranks + b.ranks):
            formats *= seen > 0  # type: ignore[assignment]
        noise = seen.clamp(min=formats) ** 2 + reweighted**2 + max(a.rounding, b.rounding) ** 2
        tolerances = measure.output_tolerance(noise.sqrt()).clamp(min=self._least)
        floor = torch.maximum(a.size[ours], b.size[theirs]).clamp(min=measure.underflow(b.ranks[0].dtype, b.width))
        errors = measure.row_errors(b.y[theirs], a.y[ours], floor)
        known = a.has_output[ours] & b.has_output[theirs]
        if rerouted.any():
            message = "some tokens whose inputs differ slightly picked other experts, and were not compared"
            self._diagnosis.remarks.note("rerouted", message)
        rightly = errors[known & (rerouted | (errors <= tolerances))].nan_to_num(0, 0, 0)
        drift = moved.max().item() + (rightly.max().item() if len(rightly) else 0.0)
        self._state.drift = max(self._state.drift, drift)
        keep = known & ~rerouted
        _Outputs(self, a, b, ours[keep], theirs[keep], floor[keep], tolerances[keep]).report()

    def _add(self, shares: Shares, verdict: Verdict) -> None:
        call = shares.tokens.call
        self._diagnosis.add(
            "compared", (call.recording.name, call.step, call.layer, call.group), call.info.tag, verdict
        )

    def _by_owner(
        self,
        b: _Layer,
        theirs: torch.Tensor,
        stage: str,
        parts: tuple[torch.Tensor, ...],
        symptom: str,
        explain: Callable[[], Cause | None],
    ) -> None:
        for group, owner in torch.stack((b.group, b.owner), dim=1)[theirs].unique(dim=0).tolist():
            own = (b.group[theirs] == group) & (b.owner[theirs] == owner)
            actual, expected, errors, bad = (part[own] for part in parts)
            verdict = Verdict(stage, owner, b.number[theirs][own], actual, expected, errors, bad, symptom, explain)
            self._add(b.parts[group][0], verdict)


def _unused(partner: torch.Tensor, count: int) -> torch.Tensor:
    every = torch.arange(count)
    return every[~torch.isin(every, partner)]


@dataclasses.dataclass
class _Outputs:
    """Both runs have passed their own checks and had the same input, so a difference here began in the experts."""

    comparison: Comparison
    a: _Layer
    b: _Layer
    ours: torch.Tensor
    theirs: torch.Tensor
    floor: torch.Tensor
    tolerances: torch.Tensor

    def _fits(self, actual: torch.Tensor, expected: torch.Tensor) -> torch.Tensor:
        return measure.row_errors(actual, expected, self.floor) <= self.tolerances

    def report(self) -> None:
        actual, expected = self.b.y[self.theirs], self.a.y[self.ours]
        errors = measure.row_errors(actual, expected, self.floor)
        bad = errors > self.tolerances
        suspects = self._suspects(bad) if bad.any() else []
        symptom = f"differ between the runs by more than {self.tolerances[bad].min() if bad.any() else 0:.2g}"
        if not suspects:
            symptom += ", though their inputs agree; --model shows whose experts are wrong"
            parts = actual, expected, errors, bad
            return self.comparison._by_owner(self.b, self.theirs, "output", parts, symptom, self._weights_twice)
        for shares, rank, rows, share, counterpart, wrong in suspects:
            served = rows >= 0
            should_be = share + expected - actual if counterpart is None else counterpart
            verdict = Verdict(
                "experts",
                rank.rank,
                *(part[served] for part in (rows, share, should_be, errors, wrong)),
                symptom,  # type: ignore[call-arg]
                lambda rank=rank, share=share, should_be=should_be, rows=rows: self._explain(
                    rank, rows, share, should_be
                ),  # type: ignore[misc]
            )
            self.comparison._add(shares, verdict)

    def _suspects(self, bad: torch.Tensor) -> list[tuple]:
        """The ranks at fault: those that differ from a rank with the same experts, or else the only one that can be."""

        def holding(rank: Rank) -> tuple[object, ...]:
            return frozenset(rank.info.experts), rank.info.tp_rank or 0, rank.info.tp_size or 1

        suspects, blamed, sole = [], torch.zeros_like(bad), []
        same_parts = len(self.a.parts) == len(self.b.parts)
        for shares, rank, rows, share in self.b.contributions(self.theirs):
            twins = [part for _, other, _, part in self.a.contributions(self.ours) if holding(other) == holding(rank)]
            if len(twins) == 1 and same_parts:
                wrong = bad & ~self._fits(share, twins[0])
                blamed |= wrong
                if wrong.any():
                    suspects.append((shares, rank, rows, share, twins[0], wrong))
            elif (rows[bad] >= 0).all():
                sole.append((shares, rank, rows, share, None, bad))
        if suspects and (torch.equal(blamed, bad) or not sole):
            return suspects
        if len(sole) > 1:
            actual, expected = self.b.y[self.theirs], self.a.y[self.ours]
            sole = [entry for entry in sole if self._explain(*entry[1:4], entry[3] + expected - actual)]
        return sole if len(sole) == 1 else []

    def _explain(self, rank: Rank, rows: torch.Tensor, share: torch.Tensor, should_be: torch.Tensor) -> Cause | None:
        if not share.any():
            return causes.share(rank.rank, 0, "its experts returned zeros")
        if self._fits(share / 2, should_be).all():
            return causes.share(rank.rank, 2, "its experts returned double")
        if not should_be[rows >= 0].any():
            return Cause("share_missing", f"Rank {rank.rank}'s share is missing from the first run.")
        return self._weights_twice()

    def _weights_twice(self) -> Cause | None:
        """The partial of a single pick shows its weight. Sums of several picks on one rank need the model."""
        unweighted = torch.zeros(len(self.theirs), self.b.width)
        single = torch.ones(len(self.theirs), dtype=torch.bool)
        ids, weights = self.b.ids[self.theirs], self.b.weights[self.theirs]
        for _, rank, _, share in self.b.contributions(self.theirs):
            served = rank.serves(ids)
            single &= served.sum(dim=1) <= 1
            weight = weights.masked_fill(~served, 0).sum(dim=1, keepdim=True)
            unweighted += torch.where(weight != 0, share / weight, 0.0)
        expected = self.a.y[self.ours]
        were_wrong = ~self._fits(self.b.y[self.theirs], expected)
        if (were_wrong & single).sum() >= 2 and self._fits(unweighted, expected)[single].all():
            return causes.weights_twice("the experts' results hold their squares")
        return None
