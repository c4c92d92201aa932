"""The RMS norm that some models apply to each pick's result. It needs whole rows, which no GEMM tile has."""

import dataclasses

import torch
import triton
import triton.language as tl

from ep_kernels.experts import scheduler
from ep_kernels.experts.arguments import Gemm, Groups
from ep_kernels.experts.epilogues import router_weights_of
from ep_kernels.numerics import narrow
from ep_kernels.numerics.sizes import power_of_two_above
from ep_kernels.runtime.launch import INTERPRETER, architecture, load, multiprocessors
from ep_kernels.runtime.target import follow_previous_kernel, pointer


@dataclasses.dataclass(frozen=True)
class Norm:
    width: int
    eps: float
    gain_comes_after: bool
    applies_router_weights: bool


@triton.jit
def norm_kernel(
    results: tl.int64,
    gains: tl.int64,
    groups: Groups,
    DOWN: tl.constexpr,
    NORM: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """In place, on the rows that `DOWN` wrote. `gains` is fp32 [slots, width]."""
    follow_previous_kernel()
    schedule = scheduler.schedule_of(groups, tl.arange(0, DOWN.most_slots), ROWS, 1)
    steps, columns = tl.arange(0, ROWS)[:, None], tl.arange(0, COLUMNS)[None, :]
    index = tl.program_id(0)
    while index < schedule.total:
        tile = scheduler.tile_at(schedule, index, ROWS)
        picks = scheduler.picks_of(groups, tile, tl.minimum(steps, tile.left - 1), DOWN)
        pointers = pointer(results, DOWN.result_type) + picks.to(tl.int64) * DOWN.result_width + columns
        mask = (steps < tile.left) & (columns < NORM.width)
        gain = tl.load(pointer(gains, tl.float32) + tile.slot * NORM.width + columns, columns < NORM.width, other=0.0)
        y = narrow.widen(tl.load(pointers, mask, other=0))
        if not NORM.gain_comes_after:
            y *= gain
        factors = tl.rsqrt(tl.sum(y * y, 1, keep_dims=True) * (1 / tl.constexpr(NORM.width)) + NORM.eps)
        if NORM.applies_router_weights:
            factors *= router_weights_of(groups, picks)
        y *= factors
        if NORM.gain_comes_after:
            y *= gain
        tl.store(pointers, narrow.round_to(y, DOWN.result_type), mask)
        index += tl.num_programs(0)


class OutputNorm:
    def __init__(self, down: Gemm, norm: Norm, gains: torch.Tensor) -> None:
        device, columns = gains.device, power_of_two_above(norm.width)
        rows = 64 if architecture(device) == INTERPRETER else max(1, 2048 // columns)
        options = {"ROWS": rows, "COLUMNS": columns, "num_warps": min(max(columns // 1024, 4), 16)}
        self._kernel = load(norm_kernel, device, overlap=True, DOWN=down, NORM=norm, **options)
        self._programs = multiprocessors(device) * self._kernel.programs_per_multiprocessor
        self._gains = gains

    def __call__(self, results: int, groups: Groups) -> None:
        self._kernel(self._programs, results, self._gains.data_ptr(), groups)
