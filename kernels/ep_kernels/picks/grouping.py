"""Lists one slot's picks, after those of the slots before it.

The slot's program reads every pick, a tile at a time. Each element of the tile owns a run of the list, so the order is
fixed, and takes one scan and no atomics. An element marks in one word the tiles in which its pick is the slot's, so the
first 32 tiles are read only once.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from ep_kernels.runtime.target import lowest_bit, pointer

MOST_MARKED_TILES = tl.constexpr(32)


class Tally(NamedTuple):
    """What each element of a tile has seen."""

    earlier: tl.tensor
    own: tl.tensor
    marks: tl.tensor


@triton.jit
def count_tile(tally: Tally, distances: tl.tensor, mark: tl.tensor) -> Tally:
    """`distances` are the picks' slots less this one. `mark` is the tile's bit, or 0 if it has none."""
    is_own = distances == 0
    marks = tl.where(is_own, tally.marks | mark, tally.marks)
    return Tally(tally.earlier - (distances >> 31), tally.own + is_own.to(tl.int32), marks)


@triton.jit
def list_marked(
    tally: Tally, slot: tl.tensor, counts: tl.tensor, order: tl.tensor, picks: tl.tensor, STRIDE: tl.constexpr
) -> tl.tensor:
    """`picks` are those of the first tile, and tiles are `STRIDE` apart. Returns where each element's run goes on."""
    own, marks = tl.ravel(tally.own), tally.marks
    tl.store(pointer(counts, tl.int32) + slot, tl.sum(own, 0))
    positions = tl.reshape(tl.sum(tally.earlier) + tl.cumsum(own, 0) - own, marks.shape)
    for _ in range(tl.minimum(tl.max(own, 0), MOST_MARKED_TILES)):
        tiles, others = lowest_bit(marks)
        tl.store(pointer(order, tl.int32) + positions, picks + tiles * STRIDE, marks != 0)
        positions += (marks != 0).to(tl.int32)
        marks = others
    return positions
