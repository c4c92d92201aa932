"""The families of main loops, and which of them runs a batch."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import NamedTuple

from ep_kernels.experts import plain
from ep_kernels.experts.arguments import Rows
from ep_kernels.experts.block_scaled import gemms as block_scaled
from ep_kernels.experts.folding import FOLDED_ROWS
from ep_kernels.experts.hopper import gemms as hopper
from ep_kernels.experts.plans import LoadedGemm
from ep_kernels.experts.problem import Problem
from ep_kernels.experts.tile_model import Demand
from ep_kernels.numerics.sizes import round_up
from ep_kernels.runtime.launch import INTERPRETER


class Family(NamedTuple):
    name: str
    takes: Callable[[Problem], bool]
    least_picks: float
    """What it costs: with fewer picks for each slot, the families before it are faster."""
    load: Callable[[Problem, Demand | None], Sequence[LoadedGemm]]
    """With no demand, a row's sums must be made in one way whatever else is in the batch."""
    is_variant: bool = False
    """It is the loop before it on other operands, for large batches only. So batch invariance does without it."""
    loop: str | None = None
    """What a caller names to get it. With none, it is only chosen automatically."""


def folded(problem: Problem) -> Problem:
    return dataclasses.replace(problem, source=Rows(FOLDED_ROWS, round_up(problem.gemms[0].weights.inputs, 128)))


def _can_fold(problem: Problem) -> bool:
    """Bringing the rows under one scale must change no mantissa. The interpreter follows Hopper, to test the same."""
    encoding, sm = problem.arrived.encoding, 90 if problem.sm == INTERPRETER else problem.sm
    rows_fit = encoding.element == "e4m3" and (encoding.block <= 0 or encoding.scale != "fp32")
    return rows_fit and problem.gemms[0].weights.folds and hopper.takes(dataclasses.replace(folded(problem), sm=sm))


def _load_folded(problem: Problem, demand: Demand | None) -> Sequence[LoadedGemm]:
    return (PLAIN if problem.sm == INTERPRETER else HOPPER).load(folded(problem), demand)


def _is_plain(problem: Problem) -> bool:
    return not problem.projections[0].layout.is_swizzled


def _must_widen(problem: Problem) -> bool:
    return not _is_plain(problem) and not block_scaled.takes(problem)


def _requantizes(problem: Problem) -> bool:
    return block_scaled.requantizes(problem.projections, problem.arrived.encoding)


PLAIN = Family("the plain Triton loop", _is_plain, 0, plain.load_gemms, loop="plain")
# With fewer picks, reading the weights takes all the time, and the plain loop's tiles read faster.
HOPPER = Family("the Hopper loop", hopper.takes, 16, hopper.load_gemms, loop="hopper")
# A folded tile costs the same however few rows it has, so it pays only if most tiles are full.
FOLDED = Family("MXFP4 on fp8 tensor cores", _can_fold, 1024, _load_folded, is_variant=True, loop="hopper")
WIDENED = Family("the loop that widens block-scaled weights", _must_widen, 0, block_scaled.load_gemms)
BLOCK_SCALED = Family("the block-scaled loop", _requantizes, 0, block_scaled.load_gemms, loop="block_scaled")
UNCALIBRATED = BLOCK_SCALED._replace(
    name="the block-scaled loop for the first GEMM alone, since the weights have no intermediate_global_scale",
    takes=lambda problem: block_scaled.takes(problem) and not _requantizes(problem),
)
FAMILIES = (PLAIN, HOPPER, FOLDED, WIDENED, UNCALIBRATED, BLOCK_SCALED)
"""A batch runs on the last one that takes the problem, and whose `least_picks` it is expected to reach."""


def families_for(problem: Problem, batch_invariant: bool) -> list[Family]:
    """The first has no least number of picks. With `batch_invariant`, it is the only one.

    There are none if the family that the caller named can't take the problem.
    """
    allowed = (family for family in FAMILIES if problem.loop in ("auto", family.loop))
    able = [family for family in allowed if family.takes(problem) and not (batch_invariant and family.is_variant)]
    if not able or able[0].is_variant:
        return []
    able = able[-1:] if batch_invariant else able
    return [able[0]._replace(least_picks=0), *able[1:]]


def describe(families: Sequence[Family]) -> str:
    text = families[0].name
    for family in families[1:]:
        own = f"{family.name} from {family.least_picks:g} picks an expert on"
        text = f"{text}, with {own}" if family.is_variant else f"{own}, and on {text} below"
    return text
