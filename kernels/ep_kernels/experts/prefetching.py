"""Asks the L2 cache for the start of a program's first weights, while the kernel before is still running."""

import triton
import triton.language as tl

from ep_kernels.experts import scheduler
from ep_kernels.experts.arguments import Groups, WeightMemory
from ep_kernels.runtime.target import sm

_PREFETCH = tl.constexpr(
    "{ .reg .pred p; setp.gt.s32 p, $2, 0; @p cp.async.bulk.prefetch.L2.global [$1], $2; mov.b32 $0, 0; }"
)
_BYTES_PER_MULTIPROCESSOR = 64 * 1024
"""More than this is still on its way when the GEMM starts, and delays it."""


def bytes_ahead(outputs: int, resident: int) -> int:
    """For each stripe of a tile of `outputs`, with so many programs on a multiprocessor."""
    return _BYTES_PER_MULTIPROCESSOR // (resident * outputs // 16) & -256


@triton.jit
def prefetch(starts: tl.tensor, sizes: tl.tensor) -> None:
    """Both are multiples of 16 bytes."""
    if sm() == 90:
        tl.inline_asm_elementwise(_PREFETCH, "=r,l,r", [starts, sizes], tl.int32, False, 1)


@triton.jit
def prefetch_piece(
    weights: WeightMemory,
    slot: tl.tensor,
    block: tl.tensor,
    piece: scheduler.Piece,
    most_bytes: tl.tensor,
    lanes: tl.tensor,
    OUTPUTS: tl.constexpr,
    DEPTH: tl.constexpr,
    WEIGHTS: tl.constexpr,
) -> None:
    """Up to `most_bytes` of each stripe. `lanes` is a range over the threads."""
    TURN_BYTES: tl.constexpr = DEPTH * WEIGHTS.stripe_bytes // WEIGHTS.stored_inputs
    stripes, first = block * (OUTPUTS // 16) + lanes, piece.first * TURN_BYTES
    size = tl.minimum(tl.minimum(piece.end * TURN_BYTES, WEIGHTS.stripe_bytes) - first, most_bytes)
    sizes = tl.where((lanes < OUTPUTS // 16) & (stripes < WEIGHTS.outputs // 16), size, 0)
    starts = (slot * (WEIGHTS.outputs // 16) + stripes).to(tl.int64) * WEIGHTS.stripe_bytes + first
    prefetch(weights.elements + starts, sizes)


@triton.jit
def prefetch_weights(
    weights: WeightMemory,
    groups: Groups,
    most_bytes: tl.tensor,
    slots: tl.tensor,
    lanes: tl.tensor,
    ROWS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    DEPTH: tl.constexpr,
    LEAST_SAVING: tl.constexpr,
    GEMM: tl.constexpr,
) -> None:
    """Those of this program's first piece. `slots` is a range that covers all slots."""
    WEIGHTS: tl.constexpr = GEMM.weights
    BLOCKS: tl.constexpr = (WEIGHTS.outputs + OUTPUTS - 1) // OUTPUTS
    TURNS: tl.constexpr = (WEIGHTS.inputs + DEPTH - 1) // DEPTH
    if sm() == 90:
        if GEMM.role == "down":
            # The first GEMM waited for the counts before it let this one start.
            schedule = scheduler.schedule_of(groups, slots, ROWS, BLOCKS)
            tiles = schedule.total
        else:
            # They may not be written yet, so guess a tile's worth for each slot.
            tiles = groups.slots * BLOCKS
        piece = scheduler.piece_at(0 * tiles, tiles, TURNS, LEAST_SAVING)
        if piece.first < piece.end:
            slot, block = piece.index // BLOCKS, piece.index % BLOCKS
            if GEMM.role == "down":
                tile = scheduler.tile_at(schedule, piece.index, ROWS)
                slot, block = tile.slot, tile.block
            prefetch_piece(weights, slot, block, piece, most_bytes, lanes, OUTPUTS, DEPTH, WEIGHTS)
