"""Is what the experts returned finite and, given their weights, what fp32 gives for the rows that they received?"""

import dataclasses
import math
from collections.abc import Callable, Iterator
from typing import Any

import torch

from ep_comm.data.weights import ExpertWeights, Projection
from ep_comm.diff import causes, layouts, measure
from ep_comm.diff.culprit import one_expert, suspects
from ep_comm.diff.recording import Call, Rank
from ep_comm.diff.reference import reference_layer
from ep_comm.diff.report import Cause, Verdict

_NAN_HERE = "in the experts: they received finite rows"


def check_finite(rank: Rank) -> Verdict:
    partial = rank.experts["partial"].float()
    finite = partial.nan_to_num(0, 0, 0)
    errors = measure.row_errors(partial, finite)
    parts = rank.received["rows"], partial, finite, errors, errors > 0, "are not finite"
    picks = rank.received["topk_ids"]
    return Verdict(
        "experts", rank.rank, *parts, lambda: causes.nan_began(partial[errors > 0], _NAN_HERE), picks, tolerance=0.0
    )


def expert_noise(rank: Rank) -> float:
    """Experts that haven't said how they round between their GEMMs are assumed to do it as for their input."""
    intermediate = rank.info.intermediate_format or rank.info.expects
    return max(measure.noise(intermediate, rank.dtype), measure.noise("none", rank.dtype))


class ExpertsCheck:
    def __init__(self, call: Call, rank: Rank, weights: ExpertWeights, least_tolerance: float) -> None:
        self.call, self.rank, self.weights = call, rank, weights
        self.actual = rank.experts["partial"].float()
        self.tolerance = max(measure.MARGIN * expert_noise(rank), least_tolerance)
        self.gain = 1.0

    def verdict(self) -> Verdict:
        expected = self._run()
        # Whether the experts or the model apply a routed scaling factor depends on the server's kernel.
        gain = self.rank.info.possible_gain
        if gain and self._errors(gain * expected).sum() < self._errors(expected).sum():
            self.gain, expected = gain, gain * expected
        errors = self._errors(expected)
        bad, symptom = errors > self.tolerance, f"differ from the fp32 experts by more than {self.tolerance:.2g}"
        parts = self.rank.received["rows"], self.actual, expected, errors, bad
        plausible = self._plausible_picks(expected, errors)
        return Verdict(
            "experts",
            self.rank.rank,
            *parts,
            symptom,
            lambda: self._explain(expected, bad) or _one_expert_wrong(plausible, bad),
            self.rank.received["topk_ids"] if plausible is None else plausible,
            tolerance=self.tolerance,
        )

    def _run(
        self,
        x: torch.Tensor | None = None,
        weights: ExpertWeights | None = None,
        power: int = 1,
        picks: torch.Tensor | None = None,
    ) -> torch.Tensor:
        received, weights = self.rank.received, weights or self.weights
        x = measure.fit_width(self.rank.decoded if x is None else x, weights.hidden_size)
        y = reference_layer(
            x, received["topk_ids"] if picks is None else picks, self.rank.applied_weights**power, weights
        )
        return self.gain * measure.fit_width(y, self.actual.shape[1])

    def _errors(self, expected: torch.Tensor) -> torch.Tensor:
        rounded = expected.to(self.rank.experts["partial"].dtype).float()
        return measure.row_errors(self.actual, rounded, measure.underflow(self.rank.dtype, expected.shape[1]))

    def _explain(self, expected: torch.Tensor, bad: torch.Tensor) -> Cause | None:
        # Any overflow equals any other, so only finite rows are evidence.
        evidence = bad & self.actual.isfinite().all(dim=1)
        without = self._errors(expected)
        fitting: list[tuple[float, int, Cause]] = []
        for cause, predicted, rows in self._hypotheses(expected) if evidence.any() else ():
            errors = self._errors(predicted)
            if measure.explains(errors[rows], without[rows], self.tolerance) and evidence[rows].any():
                fitting.append((errors[rows].mean().item(), len(fitting), cause))
        if fitting:
            return min(fitting)[2]

        def found_in(earlier: Call) -> torch.Tensor | None:
            before = earlier.ranks.get(self.rank.rank)
            return measure.found_among(self.rank.results[bad], before.results, 0) if before and before.experts else None

        stale = causes.stale(self.call, int(bad.sum()), "the experts' results", found_in)
        return stale or causes.nan_began(self.actual[bad], _NAN_HERE)

    def _plausible_picks(self, expected: torch.Tensor, errors: torch.Tensor) -> torch.Tensor | None:
        """The picks, less the experts that all bad rows share by chance. None unless that leaves one to blame.

        A small router weight hides an expert's fault. So a row must be off in proportion to the expert's part in it.
        """
        picks, bad = self.rank.received["topk_ids"], errors > self.tolerance
        if bad.sum() < 2 or bad.all():
            return None
        plausible = picks
        for _, expert in suspects(picks, bad):
            alone = self._run(picks=picks.masked_fill(picks != expert, -1))
            part = measure.norms(alone) / measure.norms(expected).clamp(min=1e-300)
            predicted = part * (errors / part)[bad].median()
            if (predicted[~bad] > 3 * self.tolerance).any() or (errors > 3 * predicted + self.tolerance).any():
                plausible = plausible.masked_fill(picks == expert, -1)
        culprit = one_expert(plausible, bad)
        return None if culprit is None or culprit.rows == len(bad) else plausible

    def _hypotheses(self, expected: torch.Tensor) -> Iterator[tuple[Cause, torch.Tensor, torch.Tensor | slice]]:
        """Each mistake, what it would give, and the rows for which that can be known."""
        rank, weights, encoding, every = self.rank, self.weights, self.rank.encoding, slice(None)
        values, scale = rank.received["values"], rank.global_scale
        yield causes.share(rank.rank, 0, "its experts returned zeros"), 0 * expected, every
        yield causes.share(rank.rank, 2, "its experts returned double"), 2 * expected, every
        how = "the experts' results hold their squares"
        if "topk_weights" in rank.experts:
            how = "the experts' results hold them, but finalize was given weighted=False"
        yield causes.weights_twice(how), self._run(power=2), every
        text = "The router weights are never applied: the experts' results lack them, and finalize wasn't told."
        yield Cause("router_weights_missing", text), self._run(power=0), every
        if weights.gate is not None:
            swapped = dataclasses.replace(weights, gate=weights.up, up=weights.gate)
            yield (
                Cause("gate_up_swapped", "The gate and up projections are swapped."),
                self._run(weights=swapped),
                every,
            )
        yield from self._misread_scales()
        if encoding.packing == 2:
            cause = Cause("nibbles_swapped", "The experts read the activations with their nibbles swapped.")
            yield cause, self._run(layouts.decode(layouts.swap_nibbles(values), rank.scales(), scale, encoding)), every
        if weights.up.element in ("int4", "e2m1"):
            cause = Cause("nibbles_swapped", "The experts read their weights with the nibbles swapped.")
            yield cause, self._run(weights=self._changed_weights("values", layouts.swap_nibbles)), every
        if weights.up.multiplier is not None:
            cause = Cause("global_scale_inverted", "The global scales of the experts' weights are inverted.")
            yield cause, self._run(weights=self._changed_weights("multiplier", torch.reciprocal)), every
        if scale is not None:
            text = f"The global scale is inverted: the experts multiply by {scale.item():.6g} instead of dividing."
            yield Cause("global_scale_inverted", text), self._run(rank.decoded * scale * scale), every
            yield from self._other_global_scale(expected, scale.item())

    def _misread_scales(self) -> Iterator[tuple[Cause, torch.Tensor, torch.Tensor | slice]]:
        rank, encoding, buffer = self.rank, self.rank.encoding, self.rank.scale_buffer
        if buffer is None:
            return
        right = rank.places().in_layout(encoding.scale_layout)
        for wrong in layouts.others(encoding):
            if torch.equal(where := rank.places().in_layout(wrong), right):
                continue
            text = f"The scales are {encoding.scale_layout.name}, as {rank.info.expects} says, but the experts read"
            cause = Cause(f"scales_misread_as_{layouts.identifier(wrong)}", f"{text} them as {wrong.name}.")
            scales = layouts.gather(buffer, where)
            predicted = self._run(layouts.decode(rank.received["values"], scales, rank.global_scale, encoding))
            yield cause, predicted, slice(None)
            # What a kernel finds past the end of the buffer is anyone's guess.
            inside = (where < buffer.numel()).all(dim=1)
            if (measure.norms(predicted[inside]) > 0).any():
                yield cause, predicted, inside

    def _changed_weights(self, field: str, change: Callable[[torch.Tensor], Any]) -> ExpertWeights:
        def changed(projection: Projection) -> Projection:
            tensor = getattr(projection, field)
            return projection if tensor is None else dataclasses.replace(projection, **{field: change(tensor)})

        weights = self.weights
        gate = None if weights.gate is None else changed(weights.gate)
        return dataclasses.replace(weights, gate=gate, up=changed(weights.up), down=changed(weights.down))

    def _other_global_scale(self, expected: torch.Tensor, scale: float) -> Iterator[tuple[Cause, torch.Tensor, slice]]:
        """Search for the factor on the input that gives the output's size, which grows about as its square."""
        factor, predicted = 1.0, expected
        for _ in range(6):
            ratio = (measure.norms(self.actual) / measure.norms(predicted)).nanmedian().item()
            if not 0 < ratio < math.inf:
                return
            factor *= ratio**0.45
            predicted = self._run(self.rank.decoded * factor)
        # Only the activation function tells this from a factor on the output, and the inverse has its own name.
        rescaled = expected * (measure.norms(self.actual) / measure.norms(expected)).nanmedian()
        is_inverse = abs(math.log(factor / scale**2)) < 0.1
        if self._errors(predicted).mean() < 0.7 * self._errors(rescaled).mean() and not is_inverse:
            text = f"the rows were quantized with {scale:.6g}, but this rank's experts use about {scale / factor:.3g}"
            yield Cause("global_scale_differs", f"The global scale differs: {text}."), predicted, slice(None)


def _one_expert_wrong(picks: torch.Tensor | None, bad: torch.Tensor) -> Cause | None:
    if picks is None or (culprit := one_expert(picks, bad)) is None:
        return None
    text = f"Expert {culprit.expert} differs from the model's, and this rank's other experts are right."
    return Cause("one_expert_wrong", f"{text} Its weights or scales on this rank are damaged, or are another's.")
