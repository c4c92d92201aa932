"""The grouped GEMM for swizzled weights. Its scheduler and its epilogues are the plain loop's."""

import triton
import triton.language as tl

from ep_kernels.experts import scheduler
from ep_kernels.experts.arguments import Groups, ResultMemory, RowMemory, WeightMemory
from ep_kernels.experts.block_scaled.main_loops import multiply_scaled, multiply_widened
from ep_kernels.experts.epilogues import activated, complete_linear, load_ending, store_by_pick, store_by_position
from ep_kernels.experts.main_loops import weight_span
from ep_kernels.experts.scheduler import GemmTile
from ep_kernels.experts.sources import inverse_global_scale, scale_pointers, scale_steps
from ep_kernels.numerics import narrow
from ep_kernels.numerics.quantize import quantize_tile
from ep_kernels.runtime.target import follow_previous_kernel, pointer, uniform


@triton.jit
def _hidden_scale(hidden_scales: tl.tensor, tile: GemmTile) -> tl.tensor:
    return tl.load(hidden_scales.to(tl.pointer_type(tl.float32)) + tile.slot)


@triton.jit
def _store_quantized(
    x: tl.tensor,
    result: RowMemory,
    global_scale: tl.tensor,
    tile: GemmTile,
    positions: tl.tensor,
    live: tl.tensor,
    GEMM: tl.constexpr,
) -> None:
    """A tile of the intermediate, in the form that the second GEMM multiplies."""
    RESULT: tl.constexpr = GEMM.requantized
    ENCODING: tl.constexpr = RESULT.encoding
    STORED: tl.constexpr = RESULT.width // ENCODING.packing
    BLOCKS: tl.constexpr = RESULT.scale_columns
    values, scales = quantize_tile(narrow.round_to(x, GEMM.result_type), global_scale, ENCODING)
    rows, live = positions.to(tl.int64)[:, None], live[:, None]
    columns = tile.block * values.shape[1] + tl.arange(0, values.shape[1])[None, :]
    tl.store(pointer(result.elements, tl.uint8) + rows * STORED + columns, values, live & (columns < STORED))
    origins = scale_pointers(result, 0, rows, RESULT, False)
    columns = tile.block * scales.shape[1] + tl.arange(0, scales.shape[1])[None, :]
    tl.store(origins + scale_steps(result, columns, RESULT), scales, live & (columns < BLOCKS))
    if BLOCKS % 4 != 0:
        # The second GEMM reads whole words of scales, and scratch memory may hold a NaN.
        padding = BLOCKS // 4 * 4 + tl.arange(0, 4)[None, :]
        tl.store(origins + scale_steps(result, padding, RESULT), 0, live & (padding >= BLOCKS) & (tile.block == 0))


@triton.jit
def _finish(
    total: tl.tensor,
    source: RowMemory,
    weights: WeightMemory,
    groups: Groups,
    result: ResultMemory,
    hidden_scales: tl.tensor,
    tile: GemmTile,
    GEMM: tl.constexpr,
    PART: tl.constexpr,
) -> None:
    """`PART.outputs` at a time: tensor memory holds more sums than the registers do."""
    WEIGHTS: tl.constexpr = GEMM.weights
    if not PART.swap and total.shape[1] > PART.outputs:
        halves = tl.split(tl.permute(tl.reshape(total, (PART.rows, 2, total.shape[1] // 2)), (0, 2, 1)))
        for half in tl.static_range(2):
            own = GemmTile(tile.slot, 2 * tile.block + half, tile.skipped, tile.left, tile.first_position)
            _finish(halves[half], source, weights, groups, result, hidden_scales, own, GEMM, PART)
    else:
        if GEMM.source.encoding.has_global_scale:
            if GEMM.role == "down":
                total *= 1 / _hidden_scale(hidden_scales, tile)
            else:
                total *= inverse_global_scale(source)
        live, steps = tl.arange(0, PART.rows) < tile.left, tl.minimum(tl.arange(0, PART.rows), tile.left - 1)
        # A whole part can lie past the last output. It stores nothing, and reads the last part's biases.
        block = tl.minimum(tile.block, (WEIGHTS.outputs - 1) // PART.outputs)
        outputs = weight_span(
            GemmTile(tile.slot, block, tile.skipped, tile.left, tile.first_position), 1, WEIGHTS, PART
        )
        ending = load_ending(weights, groups, tile, steps, outputs, GEMM)
        linear = complete_linear(total, ending, groups, PART.swap, GEMM)
        if GEMM.role == "down":
            store_by_pick(linear, result, groups, tile, ending.picks, live, GEMM)
        elif GEMM.requantized is None:
            store_by_position(linear, result, tile, steps, live, GEMM)
        else:
            positions = tile.first_position + steps
            global_scale = _hidden_scale(hidden_scales, tile) if GEMM.requantized.encoding.has_global_scale else 1.0
            x = activated(linear, result, tile, positions, live, GEMM)
            _store_quantized(x, result.rows, global_scale, tile, positions, live, GEMM)


@triton.jit
def block_scaled_gemm_kernel(
    source: RowMemory,
    weights: WeightMemory,
    groups: Groups,
    result: ResultMemory,
    hidden_scales: tl.int64,
    GEMM: tl.constexpr,
    TILING: tl.constexpr,
) -> None:
    """`hidden_scales` is fp32 [slots]: the global scale of an NVFP4 intermediate."""
    WEIGHTS: tl.constexpr = GEMM.weights
    ROWS: tl.constexpr = TILING.rows
    PART: tl.constexpr = TILING.part
    BLOCKS: tl.constexpr = (WEIGHTS.outputs + TILING.outputs - 1) // TILING.outputs
    follow_previous_kernel()
    schedule = scheduler.schedule_of(groups, tl.arange(0, GEMM.most_slots), ROWS, BLOCKS)
    index, tiles = tl.program_id(0), uniform(schedule.total)
    while index < tiles:
        tile = scheduler.tile_at(schedule, index, ROWS)
        outputs = weight_span(tile, 1, WEIGHTS, TILING)
        if GEMM.source.encoding.is_plain:
            total = multiply_widened(source, weights, groups, tile, outputs, GEMM, TILING)
        else:
            total = multiply_scaled(source, weights, groups, tile, outputs, GEMM, TILING)
        _finish(total, source, weights, groups, result, hidden_scales, tile, GEMM, PART)
        index += tl.num_programs(0)
