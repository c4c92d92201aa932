"""Deals out the tiles of a grouped GEMM.

Programs are persistent: each reads the slots' counts and takes every n-th tile, so the time follows the live picks
and the host never learns them. Tiles of one expert's weights are neighbours, so they meet in the L2 cache.

Nothing here creates a tensor. Callers bring their own ranges, so Gluon kernels, whose tensors need layouts, can too.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from ep_kernels.experts.arguments import Groups
from ep_kernels.runtime.target import pointer


class Schedule(NamedTuple):
    """All but `total` have an element for each slot."""

    slots: tl.tensor
    counts: tl.tensor
    first_positions: tl.tensor
    tiles: tl.tensor
    first_tiles: tl.tensor
    total: tl.tensor


class GemmTile(NamedTuple):
    slot: tl.tensor
    block: tl.tensor
    """Which run of outputs."""
    skipped: tl.tensor
    """The slot's picks that come before this tile."""
    left: tl.tensor
    """The others, which may be more than the tile holds."""
    first_position: tl.tensor


class Span(NamedTuple):
    """Indices as the first (int64) and the int32 steps from it, which cost fewer registers than 64 bits each."""

    first: tl.tensor
    steps: tl.tensor


@triton.jit
def plan(groups: Groups, slots: tl.tensor, ROWS: tl.constexpr, BLOCKS: tl.constexpr) -> Schedule:
    """For tiles of `ROWS` picks, and `BLOCKS` of them side by side. `slots` is a range that covers all slots."""
    counts = tl.load(groups.counts.to(tl.pointer_type(tl.int32)) + slots, slots < groups.slots, other=0)
    tiles = (counts + (ROWS - 1)) // ROWS * BLOCKS
    first_tiles, first_positions = tl.cumsum(tiles, 0) - tiles, tl.cumsum(counts, 0) - counts
    return Schedule(slots, counts, first_positions, tiles, first_tiles, tl.sum(tiles, 0))


@triton.jit
def _select_two(chosen: tl.tensor, first: tl.tensor, second: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The one chosen element of each, which isn't negative, for the barriers of a single reduction."""
    both = tl.sum(tl.where(chosen, first.to(tl.int64) << 32 | second.to(tl.int64), 0), 0)
    return (both >> 32).to(tl.int32), both.to(tl.int32)


@triton.jit
def tile_at(schedule: Schedule, index: tl.tensor, ROWS: tl.constexpr) -> GemmTile:
    owner = (schedule.first_tiles <= index) & (index < schedule.first_tiles + schedule.tiles)
    slot, within_slot = _select_two(owner, schedule.slots, index - schedule.first_tiles)
    first_position, count = _select_two(owner, schedule.first_positions, schedule.counts)
    row_tiles = (count + (ROWS - 1)) // ROWS
    skipped = within_slot % row_tiles * ROWS
    return GemmTile(slot, within_slot // row_tiles, skipped, count - skipped, first_position + skipped)


@triton.jit
def picks_of(groups: Groups, tile: GemmTile, steps: tl.tensor, GROUPING: tl.constexpr) -> tl.tensor:
    """The picks that are `steps` into the tile."""
    if GROUPING.batch_layout == "rows":
        picks = tl.load(pointer(groups.order, tl.int32) + (tile.first_position + steps))
    elif GROUPING.batch_layout == "sorted":
        picks = tl.load(groups.offsets.to(tl.pointer_type(tl.int32)) + tile.slot) + tile.skipped + steps
    else:
        picks = tile.slot * groups.slot_rows + tile.skipped + steps
    return picks


@triton.jit
def batch_rows_of(groups: Groups, tile: GemmTile, steps: tl.tensor, GROUPING: tl.constexpr) -> tl.tensor:
    """The rows of those picks, in int64. A masked batch's rows are counted through all its slots."""
    rows = picks_of(groups, tile, steps, GROUPING)
    if GROUPING.batch_layout == "rows":
        rows = rows // groups.top_k
    return rows.to(tl.int64)
