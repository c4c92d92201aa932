"""Chooses each GEMM's tiles from the picks that are expected. Nothing is timed or tuned in a step."""

import dataclasses
import functools

import torch

from ep_kernels.experts.arguments import Gemm, Rows
from ep_kernels.experts.tile_model import Candidate, Demand, estimate_us, likely_load
from ep_kernels.experts.tilings import Tiling
from ep_kernels.runtime.launch import INTERPRETER

CANDIDATES = {
    "float": (
        Candidate(Tiling(16, 64, 128, 4, 4), 2, 20),
        Candidate(Tiling(64, 128, 64, 4, 4, 32, least_saving=8), 2, 40, 22),
        Candidate(Tiling(128, 256, 64, 8, 4, 32, swap=False), 1, 45, 25),
    ),
    "fp8": (
        Candidate(Tiling(16, 128, 128, 4, 3), 4, 12),
        Candidate(Tiling(16, 128, 128, 4, 4), 3, 12),
        Candidate(Tiling(16, 256, 128, 4, 3), 2, 13),
        Candidate(Tiling(32, 128, 128, 4, 3, 16), 3, 17, 14),
        Candidate(Tiling(64, 128, 128, 4, 4, 32, swap=False), 2, 21, 17),
    ),
    "fragments": (
        Candidate(Tiling(16, 128, 128, 4, 4, registers=168), 3, 18),
        Candidate(Tiling(16, 128, 128, 4, 4, registers=168, least_saving=4), 3, 20),
        Candidate(Tiling(32, 128, 128, 4, 4, 16, registers=168, least_saving=4), 3, 29, 21),
        Candidate(Tiling(64, 128, 64, 4, 4, 32, registers=168, least_saving=8), 3, 38, 27),
        Candidate(Tiling(128, 128, 64, 4, 4, 32), 2, 60, 34),
    ),
}
"""For Hopper."""

# Where nothing has been measured: for up to 20 picks a slot, for up to 96, and for more.
BY_SIZE = {
    "decoded": (Tiling(16, 64, 128, 4, 4), Tiling(64, 128, 64, 4, 4), Tiling(128, 128, 64, 8, 4)),
    # These fit the 99 KB of shared memory of sm_86.
    "portable": (Tiling(16, 64, 128), Tiling(64, 128, 64), Tiling(128, 128, 64, 8)),
    "portable fp8": (Tiling(16, 64, 128), Tiling(64, 128, 128), Tiling(64, 128, 128)),
    "narrow": (Tiling(16, 64, 32, 4, 2), Tiling(64, 64, 32, 4, 2), Tiling(64, 64, 32, 4, 2)),
    # The interpreter's cost is per operation, hardly per element.
    "interpreted": (Tiling(16, 512, 512), Tiling(64, 512, 512), Tiling(256, 512, 512)),
}

_INVARIANT_DEMAND = Demand(32, 32, 132)
_MOST_DECODE_PICKS = 12


def kind_of(gemm: Gemm, sm: int = 90) -> str:
    """A key of `CANDIDATES` or of `BY_SIZE`."""
    weights = gemm.weights
    if sm == INTERPRETER:
        return "interpreted"
    if not gemm.on_fp8_cores and (weights.dtype == torch.float32 or weights.has_group_index):
        return "narrow"
    if sm != 90 or gemm.is_folded:
        return "portable fp8" if gemm.on_fp8_cores else "portable"
    return (
        "fp8" if gemm.on_fp8_cores else "fragments" if weights.fragments else "float" if weights.is_plain else "decoded"
    )


def requantizing(gemm: Gemm, tiling: Tiling, hidden: Rows) -> Gemm:
    """`hidden` is the intermediate's form. "up" requantizes to it, if it must be and the tiles are wide enough."""
    channels = tiling.outputs // (2 if gemm.weights.gated else 1)
    if gemm.role == "up" and not hidden.encoding.is_plain and channels % hidden.encoding.block == 0:
        return dataclasses.replace(gemm, requantized=hidden)
    return gemm


@functools.cache
def choose(gemm: Gemm, demand: Demand | None, sm: int) -> Tiling:
    """With no `demand`, a row's sums are made in one way whatever else is in the batch."""
    if demand is None:
        return dataclasses.replace(choose(gemm, _INVARIANT_DEMAND, sm), few_rows=0, least_saving=0)
    if (kind := kind_of(gemm, sm)) in BY_SIZE:
        return BY_SIZE[kind][(demand.picks > 20) + (demand.picks > 96)]
    candidates, load = CANDIDATES[kind], likely_load(demand)
    if kind == "fp8" and gemm.weights.gated and demand.wants_few_launches and demand.picks <= _MOST_DECODE_PICKS:
        # A tile with a whole block of the intermediate requantizes it.
        candidates = tuple(candidate for candidate in candidates if candidate.tiling.outputs == 256)
    return min(candidates, key=lambda each: estimate_us(each, gemm.weights, load, demand.multiprocessors)).tiling
