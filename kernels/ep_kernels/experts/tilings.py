"""How a GEMM is cut into tiles. benchmarks/tune_experts.py measures the candidates; nothing is tuned in a step."""

import bisect
import dataclasses

import torch

from ep_kernels.experts import tuned
from ep_kernels.experts.weight_layout import WeightLayout
from ep_kernels.runtime.launch import INTERPRETER


@dataclasses.dataclass(frozen=True)
class Tiling:
    rows: int
    """Picks of one expert."""
    outputs: int
    """Weight rows, counting both gate and up."""
    depth: int
    """Inputs per iteration."""
    warps: int = 4
    stages: int = 3
    few_rows: int = 0
    """A second, smaller height, which the kernel takes when no more picks than this are left."""
    swap: bool = True
    """Weights are the tensor cores' first operand. Heights below 64 always swap."""
    registers: int | None = None
    """A limit per thread, so that one more program fits on a multiprocessor."""


BUCKETS = (3, 20, 96, 320)
"""A table has a tiling for up to this many expected picks per expert, and a last one for more."""

Table = tuple[Tiling, ...]

_HOPPER: dict[str, Table] = {
    "float": (
        Tiling(16, 64, 128, 4, 4),
        Tiling(32, 64, 128, 4, 4, 16),
        Tiling(128, 128, 64, 4, 3, 64),
        Tiling(128, 256, 64, 8, 4, 32, swap=False),
        Tiling(128, 256, 64, 8, 4, 32, swap=False),
    ),
    "fp8": (
        Tiling(16, 128, 128, 4, 3),
        Tiling(32, 128, 128, 4, 4),
        Tiling(64, 128, 128, 4, 4, 16, swap=False),
        Tiling(128, 128, 128, 8, 4, 32, swap=False),
        Tiling(128, 128, 128, 8, 4, 32, swap=False),
    ),
    "fragments": (
        Tiling(16, 128, 128, 4, 5, registers=168),
        Tiling(32, 128, 128, 4, 4, registers=168),
        Tiling(64, 128, 64, 4, 4, registers=168),
        Tiling(128, 128, 64, 4, 4, 32),
        Tiling(128, 128, 64, 4, 4, 32),
    ),
    "decoded": (
        Tiling(16, 64, 128, 4, 4),
        Tiling(32, 64, 128, 4, 4),
        Tiling(64, 128, 64, 4, 4),
        Tiling(128, 128, 64, 8, 4),
        Tiling(128, 128, 64, 8, 4),
    ),
}


def _repeat(small: Tiling, middle: Tiling, large: Tiling) -> Table:
    return small, small, middle, large, large


# These fit the 99 KB of shared memory of sm_86.
_PORTABLE = _repeat(Tiling(16, 64, 128), Tiling(64, 128, 64), Tiling(128, 128, 64, 8))
_PORTABLE_FP8 = _repeat(Tiling(16, 64, 128), Tiling(64, 128, 128), Tiling(64, 128, 128))
_NARROW = _repeat(Tiling(16, 64, 32, 4, 2), Tiling(64, 64, 32, 4, 2), Tiling(64, 64, 32, 4, 2))
# The interpreter's cost is per operation, hardly per element.
_INTERPRETED = _repeat(Tiling(16, 512, 512), Tiling(64, 512, 512), Tiling(256, 512, 512))


def kind_of(layout: WeightLayout, fp8_cores: bool) -> str:
    if fp8_cores:
        return "fp8"
    return "fragments" if layout.fragments else "float" if layout.is_plain else "decoded"


def tuning_key(layout: WeightLayout, fp8_cores: bool) -> str:
    return f"{kind_of(layout, fp8_cores)} {layout.element} {layout.scale} {layout.outputs}x{layout.inputs}"


def bucket_of(picks_per_expert: float) -> int:
    return bisect.bisect_left(BUCKETS, picks_per_expert)


def table_for(layout: WeightLayout, fp8_cores: bool, sm: int) -> Table:
    if sm == INTERPRETER:
        return _INTERPRETED
    if not fp8_cores and (layout.dtype == torch.float32 or layout.has_group_index):
        return _NARROW
    if sm != 90:
        return _PORTABLE_FP8 if fp8_cores else _PORTABLE
    measured, defaults = tuned.HOPPER.get(tuning_key(layout, fp8_cores), {}), _HOPPER[kind_of(layout, fp8_cores)]
    return tuple(Tiling(*measured[bucket]) if bucket in measured else usual for bucket, usual in enumerate(defaults))


def one_for_all(table: Table) -> Table:
    """A single height and instruction, so that a row's sums are made in one way whatever else is in the batch."""
    return (dataclasses.replace(table[len(table) // 2], few_rows=0),) * len(table)
