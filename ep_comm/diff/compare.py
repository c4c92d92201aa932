"""Compares two runs token by token, whatever their transports, formats, placements and rank counts."""

import dataclasses
import math
from collections.abc import Iterator

import torch

from ep_comm.diff import measure
from ep_comm.diff.assignment import NOBODY
from ep_comm.diff.check_output import Shares
from ep_comm.diff.compare_outputs import Outputs
from ep_comm.diff.layer import Layer
from ep_comm.diff.report import Diagnosis, Verdict


@dataclasses.dataclass
class _StepState:
    step: int
    pairs: tuple[torch.Tensor, torch.Tensor] | None = None
    owners: tuple[list[int], ...] = ()
    drift: float = 0.0
    """How far the runs have rightly moved apart in the earlier layers. Attention spreads it to every token."""
    parted: torch.Tensor = dataclasses.field(init=False)
    """By pair: its inputs have drifted so far that a fault can no longer be told from noise."""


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
        a, b = map(Layer, groups)
        if step != self._state.step:
            self._state = _StepState(step)
        self._allow_for_unrecorded_layers(a, b, layer)
        ours, theirs = self._pair(a, b)
        if unpaired := len(a.x) + len(b.x) - 2 * len(ours):
            remarks.note("unpaired", f"{unpaired} tokens of {where} are in only one of the runs")
        self.has_compared |= bool(len(ours))
        if len(ours) and not is_explained:
            self._compare(a, b, ours, theirs)

    def _allow_for_unrecorded_layers(self, a: Layer, b: Layer, layer: int) -> None:
        """What the calls that a filter left out did to the input can't be measured, so the formats must say."""
        calls = [run.ranks[0].info.call for run in (a, b)]
        if layer and any(call > last + 1 for call, last in zip(calls, self._last_calls, strict=True)):
            formats = [run.noise_of(lambda rank: rank.info.format) for run in (a, b)]
            self._state.drift = max(self._state.drift, math.hypot(*formats, a.rounding, b.rounding))
        self._last_calls = calls

    def _input_tolerance(self, a: Layer, b: Layer) -> float:
        plain = max(run.noise_of(lambda rank: "none") for run in (a, b))
        return max(min(measure.MARGIN * (plain + self._state.drift), measure.LOOSEST), self._least)

    def _pair(self, a: Layer, b: Layer) -> tuple[torch.Tensor, torch.Tensor]:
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
        state.parted = torch.zeros(len(state.pairs[0]), dtype=torch.bool)
        return state.pairs

    def _compare(self, a: Layer, b: Layer, ours: torch.Tensor, theirs: torch.Tensor) -> None:
        (our_ids, our_weights), (their_ids, their_weights) = a.routing(ours), b.routing(theirs)
        routed = (our_ids >= 0).any(dim=1) | (their_ids >= 0).any(dim=1)
        moved, tolerance = measure.row_errors(b.x[theirs], a.x[ours]) * routed, self._input_tolerance(a, b)
        rerouted, reweighted = (our_ids != their_ids).any(dim=1), measure.row_errors(their_weights, our_weights)
        # A different input may tip a near-tie in the router. The same input may not.
        misrouted = (moved == 0) & (rerouted | (reweighted > tolerance))
        bad = ((moved > tolerance) & ~self._state.parted) | misrouted
        if bad.any():
            symptom = f"differ between the runs by more than {tolerance:.2g}, or are routed differently"
            parts = b.x[theirs], a.x[ours], torch.where(misrouted, 1.0, moved), bad
            return self._report(b.by_owner(theirs, "input", parts, symptom, lambda: None))

        # Rows that reached the experts with the same bits carry no quantization noise between the runs.
        seen = measure.row_errors(b.seen[theirs], a.seen[ours]).nan_to_num(0, 0, 0) * measure.peakedness(a.x[ours])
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
        if (parted := noise.sqrt() > measure.LOOSEST / 2).any():
            self._state.parted |= parted
            self._diagnosis.remarks.note("parted", "noise moved some tokens too far apart to be compared")
        left_out = rerouted | parted
        rightly = errors[known & (left_out | (errors <= tolerances))].nan_to_num(0, 0, 0)
        drift = moved.max().item() + (rightly.max().item() if len(rightly) else 0.0)
        self._state.drift = max(self._state.drift, drift)
        keep = known & ~left_out
        self._report(Outputs(a, b, ours[keep], theirs[keep], floor[keep], tolerances[keep]).verdicts())

    def _report(self, verdicts: Iterator[tuple[Shares, Verdict]]) -> None:
        for shares, verdict in verdicts:
            call = shares.tokens.call
            place = call.recording.name, call.step, call.layer, call.group
            self._diagnosis.add("compared", place, call.info.tag, verdict)


def _unused(partner: torch.Tensor, count: int) -> torch.Tensor:
    every = torch.arange(count)
    return every[~torch.isin(every, partner)]
