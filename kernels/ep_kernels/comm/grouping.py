"""Lists the picks that have arrived by slot, so that the experts need no launch for it.

A slot's program reads every pick, and may be a lone warp. So it reads them only once, several tiles at a time, and
each element of a tile marks in one word the tiles in which its pick is the slot's.
"""

import triton
import triton.language as tl

from ep_kernels.comm.layout import SLOT_SHIFT
from ep_kernels.runtime.target import lowest_bit, pointer


@triton.jit
def tile_rows(LANE: tl.constexpr, UNPACKING: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The run and the token of each row of the first tile. A tile has the same tokens of every run."""
    steps = tl.arange(0, LANE.rows.padded_ranks * UNPACKING.group_tokens)
    return steps // UNPACKING.group_tokens, steps % UNPACKING.group_tokens


@triton.jit
def _load_tiles(
    places: tl.tensor, existing: tl.tensor, first: tl.tensor, LANE: tl.constexpr, UNPACKING: tl.constexpr
) -> tuple[tl.tensor, ...]:
    tiles = ()
    for index in tl.static_range(tl.constexpr(UNPACKING.group_tiles)):
        skipped = (first + index) * UNPACKING.group_tokens
        tile = tl.load(places + skipped * (LANE.pick_stride // 4), skipped < existing)
        tiles = tiles + (tile,)  # type: ignore[assignment]
    return tiles


@triton.jit
def group_picks(
    local: tl.tensor,
    side: tl.tensor,
    rank: tl.tensor,
    slot: tl.tensor,
    max_tokens: tl.tensor,
    token_counts: tl.tensor,
    LANE: tl.constexpr,
    UNPACKING: tl.constexpr,
) -> None:
    """Count a slot's picks, and list them after those of the slots before it.

    `token_counts` is that of the run of each of `tile_rows`. Each element owns a part of the list, so the order is
    fixed and takes one scan.
    """
    TOKENS: tl.constexpr = UNPACKING.group_tokens
    AT_ONCE: tl.constexpr = UNPACKING.group_tiles
    runs, tokens = tile_rows(LANE, UNPACKING)
    rows, picks = (runs * max_tokens + tokens)[:, None], tl.arange(0, LANE.rows.padded_picks)[None, :]
    places = pointer(side, tl.int32) + rows * (LANE.pick_stride // 4) + picks
    existing = (tl.where(runs < LANE.rows.ranks, max_tokens, 0) - tokens)[:, None]
    fresh = (tl.where(runs < LANE.rows.ranks, token_counts, 0) - tokens)[:, None]

    earlier, own = tl.zeros(places.shape, tl.int32), tl.zeros(places.shape, tl.int32)
    marks, first = tl.zeros(places.shape, tl.int32), 0 * max_tokens
    # A turn ahead, or the assembler would make the loads wait for each other.
    upcoming = _load_tiles(places, existing, first, LANE, UNPACKING)
    while first * TOKENS < max_tokens:
        for index in tl.static_range(AT_ONCE):
            tile = first + index
            # Unsigned, so that other ranks' picks and padding come after all of this rank's.
            slots = (upcoming[index] - (rank << LANE.rows.rank_shift)).to(tl.uint32, bitcast=True) >> SLOT_SHIFT
            # A stale row is compared with slot -1, which no pick has or comes before.
            distances = slots.to(tl.int32) - tl.where(tile * TOKENS < fresh, slot, -1)
            earlier -= distances >> 31
            own += (distances == 0).to(tl.int32)
            marks = tl.where(distances == 0, marks | (1 << tile), marks)
        first += AT_ONCE
        upcoming = _load_tiles(places, existing, first, LANE, UNPACKING)

    own = tl.ravel(own)
    tl.store(pointer(local + LANE.group_counts, tl.int32) + slot, tl.sum(own, 0))
    positions = tl.reshape(tl.sum(earlier) + tl.cumsum(own, 0) - own, marks.shape)
    for turn in range(tl.max(own, 0)):
        tiles, others = lowest_bit(marks)
        listed = (rows + tiles * TOKENS) * LANE.rows.top_k + picks
        tl.store(pointer(local + LANE.group_order, tl.int32) + positions + turn, listed, marks != 0)
        marks = others
