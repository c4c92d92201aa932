"""Do a rank's bad rows all belong to one expert, or to one copy of it?"""

import dataclasses
from collections.abc import Sequence

import torch

from ep_comm.diff.report import Culprit, Verdict


def suspects(picks: torch.Tensor, bad: torch.Tensor) -> list[tuple[int, int]]:
    """Each expert that every bad row picks, after the number of its rows. Those with the fewest come first."""
    found = []
    for expert in picks[bad][:1].unique().tolist():
        rows = (picks == expert).any(dim=1)
        # One bad row among an expert's good ones says nothing about that expert.
        if expert >= 0 and rows[bad].all() and (bad.sum() > 1 or rows.sum() == 1):
            found.append((int(rows.sum()), expert))
    return sorted(found)


def one_expert(picks: torch.Tensor, bad: torch.Tensor) -> Culprit | None:
    """The expert that every bad row picks, and the fewest good rows do. None if two have an equal claim."""
    found = suspects(picks, bad)
    if not found or [rows for rows, _ in found].count(found[0][0]) > 1:
        return None
    return Culprit(found[0][1], found[0][0])


def with_culprits(verdicts: Sequence[Verdict]) -> list[Verdict]:
    """`verdicts` are those of all ranks on one stage of one call, so they show how an expert's other copies fared."""

    def judged(verdict: Verdict) -> Verdict:
        if verdict.picks is None or (culprit := one_expert(verdict.picks, verdict.bad)) is None:
            return verdict
        others = [(other.picks, other.bad) for other in verdicts if other is not verdict and other.picks is not None]
        elsewhere = [bad[(picks == culprit.expert).any(dim=1)] for picks, bad in others]
        is_copy = any(map(len, elsewhere)) and not any(bad.any() for bad in elsewhere)
        return dataclasses.replace(verdict, culprit=culprit._replace(is_one_copy=is_copy))

    return list(map(judged, verdicts))
