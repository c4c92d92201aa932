"""Chooses the tiles of two GEMMs that share a launch, from the picks that are expected."""

import dataclasses
import functools
import math
from typing import NamedTuple

from ep_kernels.experts import tile_choice
from ep_kernels.experts.arguments import Gemm
from ep_kernels.experts.problem import Problem
from ep_kernels.experts.tile_model import Demand, likely_load, row_tiles
from ep_kernels.experts.tilings import Tiling
from ep_kernels.numerics.sizes import ceil_div
from ep_kernels.runtime.launch import INTERPRETER

_MOST_PICKS = 12
"""For each slot."""
_LONG_INPUTS = 4096
_SHORT_INTERMEDIATE = 2048
_PREFETCHED_BYTES = 4096


class FusedChoice(NamedTuple):
    up: Tiling
    down: Tiling
    """With the same rows, warps and registers."""
    resident: int
    """Programs for each multiprocessor."""
    prefetched: int = 0
    """As in `Sharing`."""


class _Family(NamedTuple):
    """Narrow tiles give a small step more programs. Wide ones read the rows less often."""

    narrow: Tiling
    wide: Tiling
    resident: int
    least_saving: int
    fewest_long_tiles: float
    """For each multiprocessor. Fewer are cut into pieces."""


def _family(kind: str, picks: float) -> _Family:
    """Measured on an H200."""
    if kind == "fp8":
        return _Family(Tiling(16, 128, 128, 4, 5), Tiling(16, 256, 128, 4, 3), 2, 4, 0.75)
    if kind == "float":
        return _Family(Tiling(16, 64, 64, 4, 5, registers=168), Tiling(16, 128, 64, 4, 4, registers=168), 3, 8, 1.5)
    # Here the tensor cores set the pace, and they take half as long for 8 rows as for 16.
    rows, few_rows = (8, 0) if picks <= 2 else (16, 8)
    narrow, wide = (Tiling(rows, outputs, 16384 // outputs, 4, 4, few_rows, registers=128) for outputs in (64, 128))
    return _Family(narrow, wide, 4, 2, 2)


def _tiling(gemm: Gemm, family: _Family, must_be_wide: bool, demand: Demand) -> tuple[Tiling, float]:
    """Also the programs that it keeps busy, for each multiprocessor."""

    def tiles(tiling: Tiling) -> float:
        blocks = ceil_div(gemm.weights.outputs, tiling.outputs)
        return row_tiles(likely_load(demand), tiling.rows) * blocks / demand.multiprocessors

    tiling = family.wide if must_be_wide or tiles(family.wide) >= family.resident else family.narrow
    # Pieces cost a few microseconds, and slow every turn a little. So tiles must be long, or else very few.
    fewest = family.fewest_long_tiles if gemm.weights.inputs >= _LONG_INPUTS else 0.25
    if tiles(tiling) < fewest:
        return dataclasses.replace(tiling, least_saving=family.least_saving), max(fewest, 2 * tiles(tiling))
    return tiling, tiles(tiling)


@functools.cache
def _choose(up: Gemm, down: Gemm, kind: str, demand: Demand) -> FusedChoice:
    family = _family(kind, demand.picks)
    # Only a wide tile holds a whole block of the intermediate. After narrow ones, the second GEMM requantizes it,
    # a row at a time and in each of its tiles.
    has_little_to_requantize = demand.picks <= 1 and up.weights.channels <= _SHORT_INTERMEDIATE
    first, busy = _tiling(up, family, kind == "fp8" and up.weights.gated and not has_little_to_requantize, demand)
    second, _ = _tiling(down, family, False, demand)
    # With more than one round of tiles, the memory is busy anyway.
    prefetched = _PREFETCHED_BYTES if busy <= family.resident else 0
    return FusedChoice(first, second, min(family.resident, math.ceil(busy)), prefetched)


def choose(problem: Problem, demand: Demand) -> FusedChoice | None:
    """None if the GEMMs are to be launched apart. The interpreter follows Hopper, to test the same."""
    if problem.sm not in (90, INTERPRETER) or len(problem.gemms) != 2 or demand.picks > _MOST_PICKS:
        return None
    up, down = map(tile_choice.kind_of, problem.gemms)
    # Decoded rows lie in the memory of the results, which the second GEMM would write while the first reads them.
    if up != down or up not in tile_choice.CANDIDATES or problem.source != problem.arrived:
        return None
    if problem.sm == INTERPRETER:
        return FusedChoice(Tiling(16, 512, 512), Tiling(16, 512, 512), 2)
    return _choose(*problem.gemms, up, demand)
