"""Compares two runs token by token, whatever their batches, transports, formats, placements and rank counts."""

import dataclasses
import math
from collections.abc import Iterator

import torch

from ep_comm.diff import measure
from ep_comm.diff.check_output import Shares
from ep_comm.diff.compare_outputs import Outputs
from ep_comm.diff.counterpart import Counterpart
from ep_comm.diff.coverage import Tally
from ep_comm.diff.layer import Layer, TokenTable
from ep_comm.diff.pairing import Pairing, Pairs
from ep_comm.diff.report import Diagnosis, Verdict
from ep_comm.diff.run import Run


@dataclasses.dataclass
class _StepState:
    """Of a step of the second run. Its first layer pairs the tokens, for as long as they keep their places."""

    step: int
    paired_at: int | None = None
    owners: torch.Tensor = dataclasses.field(init=False)
    drift: float = 0.0
    """How far the runs have rightly moved apart in the earlier layers. Attention spreads it to every token."""
    parted: torch.Tensor = dataclasses.field(init=False)
    """By token: its inputs have drifted so far that a fault can no longer be told from noise."""


class Comparison:
    """The first run is the reference, so findings name the steps, ranks and rows of the second."""

    def __init__(self, diagnosis: Diagnosis, a: Run, b: Run, least_tolerance: float) -> None:
        self._diagnosis, self._a, self._b, self._least = diagnosis, a, b, least_tolerance
        self._state, self._last_call = _StepState(-1), -1
        self._pairings: dict[int, Pairing] = {}
        self._tallies = Tally(), Tally()

    def add(self, step: int, layer: int) -> None:
        if (step, layer) not in self._a.is_faulty:
            self._a.checked(step, layer)
        if (b := self._b.checked(step, layer)) is None or layer not in self._a.steps_with:
            return
        if step != self._state.step:
            self._state = _StepState(step)
        # What the calls that a filter left out did to the input can't be measured, so the formats must say.
        call = b.ranks[0].info.call
        if layer and call > self._last_call + 1:
            a = self._sample(layer) or b
            formats = [run.noise_of(lambda rank: rank.info.format) for run in (a, b)]
            self._state.drift = max(self._state.drift, math.hypot(*formats, a.rounding, b.rounding))
        self._last_call = call
        pairs, layers = self._pair(b, layer)
        routed = pairs.where(b.is_routed[pairs.theirs])
        for their_step, count in zip(routed.steps.tolist(), routed.stands_for.tolist(), strict=True):
            self._tallies[0].paired[their_step] += count
            self._tallies[1].paired[step] += 1
        # A run's own finding already explains any difference.
        sound = [each for each in layers if not self._a.is_faulty[each, layer] and not self._b.is_faulty[step, layer]]
        pairs = pairs.where(torch.isin(pairs.steps, torch.tensor(sound, dtype=torch.int64)))
        if len(pairs.theirs):
            compare = self._compare_bits if self._diagnosis.is_exact else self._compare
            compared = (
                compare(Counterpart(layers, pairs.steps, pairs.ours), b, pairs.theirs) & b.is_routed[pairs.theirs]
            )
            self._tallies[0].compared += pairs.stands_for[compared].sum().item()
            self._tallies[1].compared += int(compared.sum())

    def finish(self) -> None:
        remarks, sides = self._diagnosis.remarks, list(zip((self._a, self._b), self._tallies, strict=True))
        if not self._tallies[1].paired:
            remarks.damage(
                "apart", "the two runs have no token in common at any step and layer, so nothing was compared"
            )
        # First steps that both runs have, and that differ, may be what went wrong.
        starts = [tally.unpaired_start(run.tokens) * bool(tally.paired) for run, tally in sides]
        for (run, tally), start in zip(sides, starts, strict=True):
            covered = tally.coverage(run.recording.name, run.tokens, start - min(starts))
            self._diagnosis.coverage.append(covered)
            if unpaired := covered.tokens - covered.paired:
                remarks.note(("unpaired", covered.run), f"{unpaired:,} tokens are only in {covered.run}")

    def _sample(self, layer: int) -> Layer | None:
        """For the first run's formats, before it is known which of its steps are wanted."""
        return next(filter(None, (self._a.read(step, layer) for step in self._a.steps_with[layer])), None)

    def _input_tolerance(self, a: TokenTable, b: Layer) -> float:
        plain = max(run.noise_of(lambda rank: rank.info.input_format) for run in (a, b))
        return max(min(measure.MARGIN * (plain + self._state.drift), measure.LOOSEST), self._least)

    def _pair(self, b: Layer, layer: int) -> tuple[Pairs, dict[int, Layer]]:
        """The pairs, and this layer in the steps of the first run that they name."""
        state = self._state
        if state.paired_at is not None and torch.equal(state.owners, b.owner):
            pairs, layers = self._look_up(b, layer, state.paired_at)
            if self._still_hold(pairs, layers, b, layer, state.paired_at):
                return pairs, layers
        if layer not in self._pairings:
            tolerance = self._input_tolerance(self._sample(layer) or b, b)
            self._pairings[layer] = Pairing(self._a, self._b, layer, b.width, tolerance)
        state.paired_at, state.owners, state.parted = layer, b.owner, torch.zeros(len(b.x), dtype=torch.bool)
        return self._look_up(b, layer, layer)

    def _look_up(self, b: Layer, layer: int, paired_at: int) -> tuple[Pairs, dict[int, Layer]]:
        pairs, layers = self._pairings[paired_at].of(self._state.step), {}
        for step in pairs.steps.unique().tolist():
            if (a := self._a.checked(step, layer)) and (a.width, a.ids.shape[1]) == (b.width, b.ids.shape[1]):
                layers[step] = a
            elif a:
                message = f"the hidden sizes or the top-k differ at layer {layer}, which was not compared"
                self._diagnosis.remarks.damage("shapes", message)
        return pairs.where(torch.isin(pairs.steps, torch.tensor(list(layers), dtype=torch.int64))), layers

    def _still_hold(self, pairs: Pairs, layers: dict[int, Layer], b: Layer, layer: int, paired_at: int) -> bool:
        if not all(torch.equal(a.owner, self._pairings[paired_at].owners[step]) for step, a in layers.items()):
            return False
        if all(run.steps_with[layer] == run.steps_with[paired_at] for run in (self._a, self._b)):
            return True
        # Each layer counts its own steps, so one that is called more often may be at other tokens.
        if not layers:
            return False
        a = Counterpart(layers, pairs.steps, pairs.ours)
        return bool(measure.row_errors(b.x[pairs.theirs], a.x).median() <= self._input_tolerance(a, b))

    def _compare_bits(self, a: Counterpart, b: Layer, theirs: torch.Tensor) -> torch.Tensor:
        ours = torch.arange(len(theirs))
        (our_ids, our_weights), (their_ids, their_weights) = a.routing(ours), b.routing(theirs)
        routed = (our_ids >= 0).any(dim=1) | (their_ids >= 0).any(dim=1)
        errors = torch.maximum(measure.bit_errors(b.x[theirs], a.x), measure.bit_errors(their_weights, our_weights))
        errors = torch.where((our_ids != their_ids).any(dim=1), 1.0, errors) * routed
        if (errors > 0).any():
            symptom = "differ in their bits between the runs, or are routed differently"
            parts = b.x[theirs], a.x, errors, errors > 0, torch.zeros_like(errors)
            self._report(b.by_owner(theirs, "input", parts, symptom, lambda: None))
            return errors > 0
        keep = a.has_output & b.has_output[theirs]
        zeros = torch.zeros(int(keep.sum()), dtype=torch.float64)
        self._report(Outputs(a, b, ours[keep], theirs[keep], zeros, zeros, is_exact=True).verdicts())
        return keep

    def _compare(self, a: Counterpart, b: Layer, theirs: torch.Tensor) -> torch.Tensor:
        """Says which of the pairs could be judged."""
        ours = torch.arange(len(theirs))
        (our_ids, our_weights), (their_ids, their_weights) = a.routing(ours), b.routing(theirs)
        routed = (our_ids >= 0).any(dim=1) | (their_ids >= 0).any(dim=1)
        moved, tolerance = measure.row_errors(b.x[theirs], a.x[ours]) * routed, self._input_tolerance(a, b)
        rerouted, reweighted = (our_ids != their_ids).any(dim=1), measure.row_errors(their_weights, our_weights)
        # A different input may tip a near-tie in the router. The same input may not.
        misrouted = (moved == 0) & (rerouted | (reweighted > tolerance))
        bad = ((moved > tolerance) & ~self._state.parted[theirs]) | misrouted
        if bad.any():
            symptom = f"differ between the runs by more than {tolerance:.2g}, or are routed differently"
            parts = b.x[theirs], a.x[ours], torch.where(misrouted, 1.0, moved), bad, torch.full_like(moved, tolerance)
            self._report(b.by_owner(theirs, "input", parts, symptom, lambda: None))
            return bad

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
        if any(rank.info.hides_picks for rank in a.ranks + b.ranks):
            rerouted |= (moved > 0) & (errors > tolerances)
        if rerouted.any():
            message = "some tokens whose inputs differ slightly picked other experts, and were not compared"
            self._diagnosis.remarks.note("rerouted", message)
        if (parted := noise.sqrt() > measure.LOOSEST / 2).any():
            self._state.parted[theirs] |= parted
            self._diagnosis.remarks.note("parted", "noise moved some tokens too far apart to be compared")
        left_out = rerouted | parted
        rightly = errors[known & (left_out | (errors <= tolerances))].nan_to_num(0, 0, 0)
        drift = moved.max().item() + (rightly.max().item() if len(rightly) else 0.0)
        self._state.drift = max(self._state.drift, drift)
        keep = known & ~left_out
        self._report(Outputs(a, b, ours[keep], theirs[keep], floor[keep], tolerances[keep]).verdicts())
        return keep

    def _report(self, verdicts: Iterator[tuple[Shares, Verdict]]) -> None:
        for shares, verdict in verdicts:
            call = shares.tokens.call
            place = call.recording.name, call.step, call.layer, call.group
            self._diagnosis.add("compared", place, call.info.tag, verdict)
