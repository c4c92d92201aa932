"""Chooses the tiles of two GEMMs that share a launch."""

from typing import NamedTuple

from ep_kernels.experts import tile_choice
from ep_kernels.experts.problem import Problem
from ep_kernels.experts.tile_model import Demand
from ep_kernels.experts.tilings import Tiling
from ep_kernels.runtime.launch import INTERPRETER

MOST_PICKS = 12
"""For each slot."""


class FusedChoice(NamedTuple):
    up: Tiling
    down: Tiling
    """With the same rows and warps."""
    resident: int
    """Programs for each multiprocessor."""
    up_bytes: int = 0
    down_bytes: int = 0
    """As in `Sharing`."""


def choose(problem: Problem, demand: Demand) -> FusedChoice | None:
    """The interpreter follows Hopper, to test the same."""
    if problem.sm not in (90, INTERPRETER) or len(problem.gemms) != 2 or demand.picks > MOST_PICKS:
        return None
    up, down = map(tile_choice.kind_of, problem.gemms)
    # Decoded rows lie in the memory of the results, which the second GEMM would write while the first reads them.
    if up != down or up not in tile_choice.CANDIDATES or problem.source != problem.arrived:
        return None
    if problem.sm == INTERPRETER:
        return FusedChoice(Tiling(16, 512, 512), Tiling(16, 512, 512), 2)
    first = tile_choice.CANDIDATES[up][2 if up == "fp8" else 0]
    return FusedChoice(first.tiling, first.tiling, first.resident)
