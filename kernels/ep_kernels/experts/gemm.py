"""The grouped GEMM that every projection of every weight format shares: a scheduler, a main loop and an epilogue."""

import triton
import triton.language as tl

from ep_kernels.experts import scheduler
from ep_kernels.experts.arguments import Groups, ResultMemory, RowMemory, WeightMemory
from ep_kernels.experts.epilogues import complete_linear, store_by_pick, store_by_position
from ep_kernels.experts.main_loops import multiply_floats, multiply_fp8, weight_span
from ep_kernels.experts.scheduler import GemmTile
from ep_kernels.runtime.target import follow_previous_kernel


@triton.jit
def _compute_tile(
    source: RowMemory,
    weights: WeightMemory,
    groups: Groups,
    result: ResultMemory,
    tile: GemmTile,
    ROWS: tl.constexpr,
    GEMM: tl.constexpr,
    TILING: tl.constexpr,
) -> None:
    GROUPING: tl.constexpr = GEMM.grouping
    WEIGHTS: tl.constexpr = GEMM.weights
    SWAP: tl.constexpr = TILING.swap or ROWS < 64
    live, steps = tl.arange(0, ROWS) < tile.left, tl.minimum(tl.arange(0, ROWS), tile.left - 1)
    if GEMM.role == "down":
        rows = (tile.first_position + steps).to(tl.int64)
    else:
        rows = scheduler.batch_rows_of(groups, tile, steps, GROUPING)

    if GEMM.on_fp8_cores:
        total = multiply_fp8(source, weights, tile, rows, live, SWAP, GEMM, TILING)
    else:
        total = multiply_floats(source, weights, tile, rows, live, SWAP, GEMM, TILING)

    outputs = weight_span(tile, 1, WEIGHTS, TILING)
    total = complete_linear(total, weights, groups, tile, steps, outputs, SWAP, GEMM)
    if GEMM.role == "down":
        store_by_pick(total, result, groups, tile, steps, live, GEMM)
    else:
        store_by_position(total, result, tile, steps, live, GEMM)


@triton.jit
def gemm_kernel(
    source: RowMemory,
    weights: WeightMemory,
    groups: Groups,
    result: ResultMemory,
    GEMM: tl.constexpr,
    TILING: tl.constexpr,
) -> None:
    """Gate and up go from the batch's rows to a row for each position, and down from those to each pick."""
    follow_previous_kernel()
    BLOCKS: tl.constexpr = (GEMM.weights.outputs + TILING.outputs - 1) // TILING.outputs
    schedule = scheduler.plan(groups, tl.arange(0, GEMM.grouping.most_slots), TILING.rows, BLOCKS)
    index = tl.program_id(0)
    while index < schedule.total:
        tile = scheduler.tile_at(schedule, index, TILING.rows)
        if TILING.few_rows == 0:
            _compute_tile(source, weights, groups, result, tile, TILING.rows, GEMM, TILING)
        elif tile.left > TILING.few_rows:
            _compute_tile(source, weights, groups, result, tile, TILING.rows, GEMM, TILING)
        else:
            _compute_tile(source, weights, groups, result, tile, TILING.few_rows, GEMM, TILING)
        index += tl.num_programs(0)
