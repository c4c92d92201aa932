"""Deals out the tiles of a grouped GEMM.

Programs are persistent: each reads the slots' counts and takes every n-th tile, so the time follows the live picks
and the host never learns them. Tiles of one expert's weights are neighbours, so they meet in the L2 cache.

The tiles of a last, short round are laid end to end and cut into equal shares of turns, one for each program. Where
the cuts fall follows from the counts and the number of programs, and never from timing.

Nothing here creates a tensor. Callers bring their own ranges, so Gluon kernels, whose tensors need layouts, can too.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from ep_kernels.experts.arguments import Groups
from ep_kernels.runtime.target import pointer

MOST_PIECES = tl.constexpr(8)
"""No share is less than this fraction of a tile, since one program has to add up all its pieces."""
_TURNS_A_PIECE = tl.constexpr(4)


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


class Piece(NamedTuple):
    """Turns `first` to `end` of the tile `index`. A program that has no more work gets an empty one."""

    index: tl.tensor
    first: tl.tensor
    end: tl.tensor
    place: tl.tensor
    """Which of the last round's tiles it is."""
    share: tl.tensor
    """The turns that each program takes in the last round."""
    program: tl.tensor


class Span(NamedTuple):
    """Indices as the first (int64) and the int32 steps from it, which cost fewer registers than 64 bits each."""

    first: tl.tensor
    steps: tl.tensor


@triton.jit
def schedule_of(groups: Groups, slots: tl.tensor, ROWS: tl.constexpr, BLOCKS: tl.constexpr) -> Schedule:
    """For tiles of `ROWS` picks, and `BLOCKS` of them side by side. `slots` is a range that covers all slots."""
    return schedule_for(counts_of(groups, slots), slots, ROWS, BLOCKS)


@triton.jit
def counts_of(groups: Groups, slots: tl.tensor) -> tl.tensor:
    return tl.load(groups.counts.to(tl.pointer_type(tl.int32)) + slots, slots < groups.slots, other=0)


@triton.jit
def schedule_for(counts: tl.tensor, slots: tl.tensor, ROWS: tl.constexpr, BLOCKS: tl.constexpr) -> Schedule:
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
def most_items(tiles: tl.tensor, LEAST_SAVING: tl.constexpr) -> tl.tensor:
    """A share is no longer than a tile, so it lies in two at most."""
    return tiles // tl.num_programs(0) + (2 if LEAST_SAVING > 0 else 1)


@triton.jit
def _share_of(rest: tl.tensor, programs: tl.tensor, TURNS: tl.constexpr, LEAST_SAVING: tl.constexpr) -> tl.tensor:
    """The turns that each program takes of the last round's `rest` tiles."""
    share = tl.maximum((rest * TURNS + programs - 1) // programs, (TURNS + MOST_PIECES - 1) // MOST_PIECES)
    # A piece costs a few turns, and a share that divides a tile evenly is one piece instead of two.
    pieces = programs // tl.maximum(rest, 1)
    even = TURNS // pieces
    share = tl.where((even * pieces == TURNS) & (share < even) & (even <= share + _TURNS_A_PIECE), even, share)
    return tl.where(share + LEAST_SAVING <= TURNS, share, TURNS)


@triton.jit
def share_count(tiles: tl.tensor, programs: tl.tensor, TURNS: tl.constexpr, LEAST_SAVING: tl.constexpr) -> tl.tensor:
    """Of all programs together. Before the last round, each tile is one."""
    if LEAST_SAVING > 0:
        rest = tiles % programs
        tiles += tl.cdiv(rest * TURNS, _share_of(rest, programs, TURNS, LEAST_SAVING)) - rest
    return tiles


@triton.jit
def piece_of(
    program: tl.tensor,
    programs: tl.tensor,
    item: tl.tensor,
    tiles: tl.tensor,
    TURNS: tl.constexpr,
    LEAST_SAVING: tl.constexpr,
) -> Piece:
    """That program's `item`-th. Tiles are cut if that saves `LEAST_SAVING` turns, and never if that is 0."""
    index = item * programs + program
    first, end, place, share = 0 * item, tl.where(index < tiles, TURNS, 0), 0 * item, 0 * item + TURNS
    if LEAST_SAVING > 0:
        rounds = tiles // programs
        if item >= rounds:
            rest = tiles - rounds * programs
            share = _share_of(rest, programs, TURNS, LEAST_SAVING)
            place = program * share // TURNS + (item - rounds)
            index, first = rounds * programs + place, tl.maximum(program * share - place * TURNS, 0)
            end = tl.minimum(tl.minimum((program + 1) * share, rest * TURNS) - place * TURNS, TURNS)
    return Piece(index, first, end, place, share, program)


@triton.jit
def piece_at(item: tl.tensor, tiles: tl.tensor, TURNS: tl.constexpr, LEAST_SAVING: tl.constexpr) -> Piece:
    return piece_of(tl.program_id(0), tl.num_programs(0), item, tiles, TURNS, LEAST_SAVING)


@triton.jit
def rooms_of(piece: Piece, TURNS: tl.constexpr) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Where the sums of this piece wait, and those of its tile's first and last. Rooms follow the order of turns."""
    first_program, last_program = piece.place * TURNS // piece.share, ((piece.place + 1) * TURNS - 1) // piece.share
    return piece.place + piece.program, piece.place + first_program, piece.place + last_program


@triton.jit
def picks_in_run(groups: Groups, tile: GemmTile, steps: tl.tensor, MASKED: tl.constexpr) -> tl.tensor:
    """In "sorted" and "masked", where a pick is a row. A masked batch's rows are counted through all its slots."""
    if MASKED:
        first = tile.slot * groups.slot_rows
    else:
        first = tl.load(groups.offsets.to(tl.pointer_type(tl.int32)) + tile.slot)
    return first + tile.skipped + steps


@triton.jit
def picks_of(groups: Groups, tile: GemmTile, steps: tl.tensor, GEMM: tl.constexpr) -> tl.tensor:
    """The picks that are `steps` into the tile."""
    if GEMM.batch_layout == "rows":
        picks = tl.minimum(tl.load(pointer(groups.order, tl.int32) + (tile.first_position + steps)), groups.last_pick)
    else:
        picks = picks_in_run(groups, tile, steps, GEMM.batch_layout == "masked")
    return picks


@triton.jit
def batch_rows_of(groups: Groups, tile: GemmTile, steps: tl.tensor, GEMM: tl.constexpr) -> tl.tensor:
    """The rows of those picks, in int64."""
    rows = picks_of(groups, tile, steps, GEMM)
    if GEMM.batch_layout == "rows":
        rows = rows // groups.top_k
    return rows.to(tl.int64)
