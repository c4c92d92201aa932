"""Which token of the first run each token of the second is, in whatever step, batch and rank either has it."""

import itertools
from typing import NamedTuple

import torch

from ep_comm.diff import measure
from ep_comm.diff.assignment import NOBODY, clear_partners
from ep_comm.diff.run import Run

_SKETCH_WIDTH = 64


class Pairs(NamedTuple):
    """Of one step of the second run. The tensors have an entry for each pair."""

    theirs: torch.Tensor
    steps: torch.Tensor
    ours: torch.Tensor
    """The token within that step of the first run."""
    stands_for: torch.Tensor
    """How many tokens of the first run the pair covers. One pair may cover equal tokens, or share one."""

    def where(self, keep: torch.Tensor) -> "Pairs":
        return Pairs(*(column[keep] for column in self))


class _Index:
    """One layer of a run over all its steps. A token is a short random projection, which keeps distances."""

    def __init__(self, run: Run, layer: int, width: int) -> None:
        self._run, generator = run, torch.Generator().manual_seed(0)
        self._projection = torch.randn(width, _SKETCH_WIDTH, generator=generator, dtype=torch.float64)
        self.spans: dict[int, slice] = {}
        self.owners: dict[int, torch.Tensor] = {}
        self.whole_steps: set[int] = set()
        sketches, count = [torch.zeros(0, _SKETCH_WIDTH, dtype=torch.float64)], 0
        for step in run.steps_with[layer]:
            if (tokens := run.read(step, layer)) and tokens.width == width and len(tokens.x):
                sketches.append(self._sketch(tokens.x))
                self.spans[step], self.owners[step] = slice(count, count + len(tokens.x)), tokens.owner
                self.whole_steps |= {step} if tokens.is_whole else set()
                count += len(tokens.x)
        self.sketches = torch.cat(sketches)
        self.step, self.number = torch.zeros(2, count, dtype=torch.int64)
        for step, span in self.spans.items():
            self.step[span], self.number[span] = step, torch.arange(span.stop - span.start)
        size = measure.norms(self.sketches).clamp(min=1e-300)[:, None]
        self.features = (
            torch.cat((self.sketches / size * 1024, size.log2().clamp(min=-200) * 64), dim=1).round().short()
        )

    def _sketch(self, x: torch.Tensor) -> torch.Tensor:
        return x.nan_to_num(0, 0, 0).double() @ self._projection

    def at(self, layer: int) -> torch.Tensor:
        """The same tokens' sketches in another layer, or zeros."""
        sketches = torch.zeros_like(self.sketches)
        for step, span in self.spans.items():
            tokens = self._run.read(step, layer)
            if tokens and tokens.x.shape == (span.stop - span.start, len(self._projection)):
                sketches[span] = self._sketch(tokens.x)
        return sketches


class Pairing:
    """By the inputs of one layer, which may differ by `tolerance`."""

    def __init__(self, a: Run, b: Run, layer: int, width: int, tolerance: float) -> None:
        ours, theirs = _Index(a, layer, width), _Index(b, layer, width)
        self.owners = ours.owners
        """By step of the first run: the rank of each token."""
        kind = ours.features.unique(dim=0, return_inverse=True)[1] if ours.spans else ours.step
        later = min((each for each in a.steps_with.keys() & b.steps_with.keys() if each > layer), default=None)
        # Tokens that are equal here may part in the next layer.
        ahead = (theirs.at(later), ours.at(later)) if later and len(kind.unique()) < len(kind) else None

        def score(rows: torch.Tensor, candidates: torch.Tensor) -> torch.Tensor:
            errors = _errors(theirs.sketches[rows], ours.sketches[candidates]) / tolerance
            cost = errors + 1e-7 * (rows[:, None] - candidates).abs().double() / len(kind)
            if ahead:
                cost += _errors(ahead[0][rows], ahead[1][candidates]).clamp(max=1) / 2
            return torch.where(errors <= 1, -cost, -4.0)

        features = theirs.features, ours.features
        partner = clear_partners(score, features, features, clear=-2, perfect=-1e-4, penalty=1 / 8)
        _pair_the_changed(partner, ours, theirs)
        copies, claims = kind.bincount(), kind[partner[partner != NOBODY]].bincount()
        self._pairs = {}
        for step, span in theirs.spans.items():
            paired = (partner[span] != NOBODY).nonzero()[:, 0]
            found = partner[span][paired]
            stands_for = copies[kind[found]].double() / claims[kind[found]]
            self._pairs[step] = Pairs(paired, ours.step[found], ours.number[found], stands_for)

    def of(self, step: int) -> Pairs:
        return self._pairs.get(step) or Pairs(*torch.zeros(4, 0, dtype=torch.int64))


def _errors(rows: torch.Tensor, candidates: torch.Tensor) -> torch.Tensor:
    sizes = torch.maximum(measure.norms(rows)[:, None], measure.norms(candidates))
    return torch.cdist(rows, candidates) / sizes.clamp(min=1e-300)


def _pair_the_changed(partner: torch.Tensor, ours: _Index, theirs: _Index) -> None:
    """Where two steps are plainly the same batch, pair what is left of them, so that a wrong input is a finding.

    That is where they have the same size, and either share tokens with no other step, or follow two such steps.
    """
    is_free = ~torch.isin(torch.arange(len(ours.step)), partner)
    following, twin = dict(itertools.pairwise(ours.spans)), None
    for step, span in theirs.spans.items():
        own = partner[span]
        steps = ours.step[own[own != NOBODY]].unique().tolist()
        twin = following.get(twin) if not steps and twin is not None else steps[0] if len(steps) == 1 else None
        if twin is None:
            continue
        other = ours.spans[twin]
        free = other.start + is_free[other].nonzero()[:, 0]
        if len(own) != other.stop - other.start or len(free) != (own == NOBODY).sum():
            twin = None
        elif step in theirs.whole_steps and twin in ours.whole_steps:
            own[own == NOBODY], is_free[free] = free, False
