"""Both GEMMs of a decode step in one launch. A slot's second one starts when its first has ended.

The items are the scheduler's shares: all those of the first GEMM, and then those of the second. So the second fills
the programs that the first one's last round leaves idle. Who takes a share depends on timing, but no result does.
"""

import dataclasses
from typing import NamedTuple

import triton
import triton.language as tl

from ep_kernels.experts import progress, scheduler
from ep_kernels.experts.arguments import Gemm, Operands
from ep_kernels.experts.conversions import requantize_picks
from ep_kernels.experts.gemm import compute_piece
from ep_kernels.experts.prefetching import prefetch_piece
from ep_kernels.experts.scheduler import Schedule
from ep_kernels.experts.tilings import Tiling
from ep_kernels.numerics.sizes import ceil_div
from ep_kernels.runtime.target import follow_previous_kernel, threads, uniform


@dataclasses.dataclass(frozen=True)
class Half:
    """One of the two GEMMs."""

    gemm: Gemm
    tiling: Tiling

    @property
    def blocks(self) -> int:
        return ceil_div(self.gemm.weights.outputs, self.tiling.outputs)

    @property
    def turns(self) -> int:
        return ceil_div(self.gemm.weights.inputs, self.tiling.depth)


class Sharing(NamedTuple):
    counters: tl.int64
    programs: tl.int32
    """Tiles are cut as for so many, whatever the launch has."""
    prefetched: tl.int32
    """The bytes of each stripe to prefetch before a share's wait."""


@triton.jit
def _run_piece(
    operands: Operands,
    schedule: Schedule,
    piece: scheduler.Piece,
    awaited: tl.tuple | None,
    sharing: Sharing,
    HALF: tl.constexpr,
    UP: tl.constexpr,
    HOOK: tl.constexpr,
) -> None:
    """For the second GEMM, `awaited` is where the first one leaves its result."""
    UP_BLOCKS: tl.constexpr = UP.blocks
    GEMM: tl.constexpr = HALF.gemm
    TILING: tl.constexpr = HALF.tiling
    WEIGHTS: tl.constexpr = GEMM.weights
    tile, lanes = scheduler.tile_at(schedule, piece.index, TILING.rows), tl.arange(0, threads())
    ahead, weights = sharing.prefetched, operands.weights
    prefetch_piece(weights, tile.slot, tile.block, piece, ahead, lanes, TILING.outputs, TILING.depth, WEIGHTS)
    if GEMM.role == "down":
        up_tiles = tl.cdiv(tile.skipped + tile.left, TILING.rows) * UP_BLOCKS
        progress.wait_until(sharing.counters, progress.SLOT_READY + tile.slot, up_tiles)
        if GEMM.on_fp8_cores and UP.gemm.requantized is None:
            requantize_picks(awaited.elements, operands.source, tile, tl.minimum(tile.left, TILING.rows), GEMM)  # type: ignore[union-attr]
    elif HOOK is not None:
        HOOK(sharing.counters, operands.groups, tile, awaited, HALF)
    if compute_piece(operands, tile, piece, GEMM, TILING):
        if GEMM.role == "up":
            progress.announce(sharing.counters, progress.SLOT_READY + tile.slot)
        elif HOOK is not None:
            HOOK(sharing.counters, tile)


@triton.jit
def _run_shares(
    number: tl.tensor,
    first: tl.tensor,
    operands: Operands,
    by_row: Schedule,
    awaited: tl.tuple | None,
    sharing: Sharing,
    HALF: tl.constexpr,
    UP: tl.constexpr,
    HOOK: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """One GEMM, whose items start at `first`. Returns the first number drawn past them, and their end."""
    BLOCKS: tl.constexpr = HALF.blocks
    TURNS: tl.constexpr = HALF.turns
    SAVING: tl.constexpr = HALF.tiling.least_saving
    slots, counts, positions, row_tiles, first_tiles, total = by_row
    tiles, programs = uniform(total * BLOCKS), sharing.programs
    schedule = Schedule(slots, counts, positions, row_tiles * BLOCKS, first_tiles * BLOCKS, tiles)
    end = first + scheduler.share_count(tiles, programs, TURNS, SAVING)
    while number < end:
        if SAVING == 0:
            piece = scheduler.piece_of(number - first, programs, 0 * number, tiles, TURNS, SAVING)
            _run_piece(operands, schedule, piece, awaited, sharing, HALF, UP, HOOK)
        else:
            item, program = (number - first) // programs, (number - first) % programs
            piece = scheduler.piece_of(program, programs, item, tiles, TURNS, SAVING)
            while piece.first < piece.end:
                _run_piece(operands, schedule, piece, awaited, sharing, HALF, UP, HOOK)
                item += 1
                # Only a share of the last round goes on into another tile.
                is_last_round = item * programs > tiles
                piece = scheduler.piece_of(program, programs, item, tl.where(is_last_round, tiles, 0), TURNS, SAVING)
        number = progress.draw(sharing.counters)
    return number, end


@triton.jit
def run_gemms(
    number: tl.tensor,
    first: tl.tensor,
    up: Operands,
    down: Operands,
    counts: tl.tensor,
    awaited: tl.tuple | None,
    sharing: Sharing,
    UP: tl.constexpr,
    DOWN: tl.constexpr,
    AWAIT_ROWS: tl.constexpr,
    ANNOUNCE_RESULTS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """As `_run_shares`, of both. Also returns the second one's tiles.

    A launch that has other work brings two functions. `AWAIT_ROWS` gets `awaited` before each piece of the first GEMM,
    and `ANNOUNCE_RESULTS` follows each tile of the second.
    """
    by_row = scheduler.schedule_for(counts, tl.arange(0, counts.shape[0]), UP.tiling.rows, 1)
    number, first = _run_shares(number, first, up, by_row, awaited, sharing, UP, UP, AWAIT_ROWS)
    number, end = _run_shares(number, first, down, by_row, up.result.rows, sharing, DOWN, UP, ANNOUNCE_RESULTS)
    return number, end, by_row.total * DOWN.blocks


@triton.jit
def fused_gemms_kernel(up: Operands, down: Operands, sharing: Sharing, UP: tl.constexpr, DOWN: tl.constexpr) -> None:
    """For picks that are listed already."""
    follow_previous_kernel()
    counts = scheduler.counts_of(up.groups, tl.arange(0, UP.gemm.most_slots))
    number = progress.draw(sharing.counters)
    number, end, _ = run_gemms(number, 0 * number, up, down, counts, None, sharing, UP, DOWN, None, None)
    if progress.is_last_to_leave(number - end):
        progress.clear(sharing.counters, UP.gemm.most_slots)
