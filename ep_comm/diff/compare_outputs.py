"""Traces a difference between two runs' outputs to a rank, and to a cause."""

import dataclasses
import functools
from collections.abc import Iterator
from typing import NamedTuple

import torch

from ep_comm.diff import causes, measure
from ep_comm.diff.check_output import Shares
from ep_comm.diff.counterpart import Counterpart, holding
from ep_comm.diff.culprit import one_expert
from ep_comm.diff.layer import Contribution, Layer
from ep_comm.diff.report import Cause, Culprit, Verdict


class _Suspect(NamedTuple):
    """A rank of the second run. The tensors have a row for each compared token."""

    does: Contribution
    should_be: torch.Tensor
    bad: torch.Tensor


@dataclasses.dataclass
class Outputs:
    """Both runs have passed their own checks and had the same input, so a difference here began in the experts."""

    a: Counterpart
    b: Layer
    ours: torch.Tensor
    theirs: torch.Tensor
    floor: torch.Tensor
    tolerances: torch.Tensor
    is_exact: bool = False

    def verdicts(self) -> Iterator[tuple[Shares, Verdict]]:
        actual, expected = self.b.y[self.theirs], self.a.y[self.ours]
        errors = (
            measure.bit_errors(actual, expected) if self.is_exact else measure.row_errors(actual, expected, self.floor)
        )
        bad = errors > self.tolerances
        suspects = self._suspects(bad, expected - actual) if bad.any() else []
        symptom = f"differ between the runs by more than {self.tolerances[bad].min() if bad.any() else 0:.2g}"
        if self.is_exact:
            symptom = "differ in their bits between the runs"
        if not suspects:
            symptom += ", though their inputs agree" + "; --model shows whose experts are wrong" * (not self.is_exact)
            parts = actual, expected, errors, bad, self.tolerances
            yield from self.b.by_owner(self.theirs, "output", parts, symptom, self._weights_twice_everywhere)
        for suspect in suspects:
            does, explain = suspect.does, functools.partial(self._explain, suspect)
            served = does.rows >= 0
            rows = does.rows[served], does.share[served], suspect.should_be[served], errors[served], suspect.bad[served]
            culprit, allowed = self._culprit(suspect, bad), self.tolerances[served]
            verdict = Verdict("experts", does.rank.rank, *rows, symptom, explain, culprit=culprit, tolerance=allowed)
            yield does.shares, verdict

    def _culprit(self, suspect: _Suspect, bad: torch.Tensor) -> Culprit | None:
        if (culprit := one_expert(suspect.does.picks, suspect.bad)) is None:
            return None
        here, anywhere = ((ids == culprit.expert).any(dim=1) for ids in (suspect.does.picks, self.b.ids[self.theirs]))
        elsewhere = bad[anywhere & ~here]
        return culprit._replace(is_one_copy=bool(len(elsewhere)) and not elsewhere.any())

    def _suspects(self, bad: torch.Tensor, gap: torch.Tensor) -> list[_Suspect]:
        """The ranks at fault: those that differ from a rank with the same experts, or else the only one that can be."""
        twins = self.a.twins(self.ours, len(self.b.parts))
        proven, possible, blamed = [], [], torch.zeros_like(bad)
        for does in self.b.contributions(self.theirs):
            share, picks = twins.get(holding(does.rank), (None, None))
            # Ranks with the same experts may still have got different tokens, if those experts have other copies.
            if share is not None and picks is not None and torch.equal(picks.sort().values, does.picks.sort().values):
                differs = measure.row_errors(does.share, share, self.floor) > self.tolerances / 2
                wrong = bad & differs & (does.rows >= 0)
                proven += [_Suspect(does, share, wrong)] * bool(wrong.any())
                blamed |= wrong
            # The order of a sum changes its bits too, so with no twin they prove nothing about a rank.
            elif not self.is_exact and (does.rows[bad] >= 0).all():
                possible.append(_Suspect(does, does.share + gap, bad))
        if proven and (torch.equal(blamed, bad) or not possible):
            return proven
        if len(possible) > 1:
            possible = [suspect for suspect in possible if self._explain(suspect)]
        return possible if len(possible) == 1 else []

    def _explain(self, suspect: _Suspect) -> Cause | None:
        rank, share, should_be = suspect.does.rank, suspect.does.share, suspect.should_be
        served = suspect.does.rows >= 0
        without = measure.row_errors(share, should_be, self.floor)

        def explains(undone: torch.Tensor, rows: torch.Tensor) -> bool:
            errors = measure.row_errors(undone, should_be, self.floor)
            return measure.explains(errors[rows], without[rows], self.tolerances[rows])

        if not share.any():
            return causes.share(rank.rank, 0, "its experts returned zeros")
        if explains(share / 2, served):
            return causes.share(rank.rank, 2, "its experts returned double")
        unweighted, single = self._unweighted(suspect.does)
        if (single & suspect.bad).sum() >= 2 and explains(unweighted, single & served):
            return causes.weights_twice("the experts' results hold their squares")
        return None

    def _unweighted(self, does: Contribution) -> tuple[torch.Tensor, torch.Tensor]:
        """A share over its router weight, and the tokens for which it has just one. Sums of picks need the model."""
        served = does.picks >= 0
        weight = self.b.weights[self.theirs].masked_fill(~served, 0).sum(dim=1, keepdim=True)
        return torch.where(weight != 0, does.share / weight, 0.0), served.sum(dim=1) <= 1

    def _weights_twice_everywhere(self) -> Cause | None:
        actual, expected = self.b.y[self.theirs], self.a.y[self.ours]
        undone, single = torch.zeros_like(actual), torch.ones(len(actual), dtype=torch.bool)
        for does in self.b.contributions(self.theirs):
            unweighted, has_one_pick = self._unweighted(does)
            undone, single = undone + unweighted, single & has_one_pick
        errors, without = (measure.row_errors(rows, expected, self.floor)[single] for rows in (undone, actual))
        if (without > self.tolerances[single]).sum() >= 2 and measure.explains(
            errors, without, self.tolerances[single]
        ):
            return causes.weights_twice("the experts' results hold their squares")
        return None
