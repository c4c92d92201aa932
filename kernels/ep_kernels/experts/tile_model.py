"""Estimates a GEMM's time on Hopper from its bytes and its waves of tiles. Only the ratios of its results matter."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from ep_kernels.experts.tilings import Tiling
from ep_kernels.experts.weight_layout import WeightLayout

_BYTES_PER_US = 4.5e6
_TILE_OVERHEAD_INPUTS = 300
"""Starting and finishing a tile take as long as this many more inputs would."""
_PIECES_US_PER_SUM = 1.5 / 2048


class Candidate(NamedTuple):
    """A tiling, and what benchmarks/tune_experts.py measured of it."""

    tiling: Tiling
    resident: int
    """Its programs on one multiprocessor."""
    pace: float
    """The microseconds that a full multiprocessor takes for 2^20 weights of a tile."""
    few_rows_pace: float = 0


class Demand(NamedTuple):
    slots: int
    picks: float
    """Expected, for each slot."""
    multiprocessors: int
    wants_few_launches: bool = False


Load = Sequence[tuple[int, float]]
"""Pick counts, and how many slots have each."""


def likely_load(demand: Demand) -> Load:
    """If tokens choose their experts independently, the counts are Poisson's."""
    mean, spread = demand.picks, 5 * math.sqrt(demand.picks) + 3
    counts = range(max(1, int(mean - spread)), int(mean + spread))
    return [(n, demand.slots * math.exp(n * math.log(mean) - mean - math.lgamma(n + 1))) for n in counts]


def row_tiles(load: Load, rows: int) -> float:
    return sum(slots * math.ceil(count / rows) for count, slots in load)


def estimate_us(candidate: Candidate, weights: WeightLayout, load: Load, multiprocessors: int) -> float:
    tiling, resident, pace, few_rows_pace = candidate
    few = sum(slots for count, slots in load if 0 < count % tiling.rows <= tiling.few_rows)
    tall, blocks = row_tiles(load, tiling.rows) - few, math.ceil(weights.outputs / tiling.outputs)
    per_row_tile = blocks * tiling.outputs * (weights.inputs + _TILE_OVERHEAD_INPUTS) / 2**20
    working = (tall * pace + few * few_rows_pace) * per_row_tile / multiprocessors
    if tiling.least_saving:
        working += _PIECES_US_PER_SUM * tiling.rows * tiling.outputs
    else:
        # The last wave takes as long as a full one, and a multiprocessor with few programs hides less latency.
        waves = (tall + few) * blocks / multiprocessors
        working *= math.ceil(waves) / waves * math.sqrt(max(1, resident / waves))
    weight_bytes = weights.dtype.itemsize if weights.element == "float" else 1 / weights.packing
    reading = sum(slots for _, slots in load) * weights.outputs * weights.inputs * weight_bytes / _BYTES_PER_US
    # The two overlap, but not fully.
    return math.hypot(working, reading)
