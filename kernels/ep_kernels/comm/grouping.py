"""Lists the picks that have arrived by slot, so that the experts need no launch for it.

A slot's program may be a lone warp, so it reads several tiles at a time.
"""

import triton
import triton.language as tl

from ep_kernels.comm.layout import SLOT_SHIFT
from ep_kernels.picks.grouping import Tally, count_tile, list_marked
from ep_kernels.runtime.target import pointer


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
    """`token_counts` is that of the run of each of `tile_rows`."""
    TOKENS: tl.constexpr = UNPACKING.group_tokens
    AT_ONCE: tl.constexpr = UNPACKING.group_tiles
    runs, tokens = tile_rows(LANE, UNPACKING)
    rows, picks = (runs * max_tokens + tokens)[:, None], tl.arange(0, LANE.rows.padded_picks)[None, :]
    places = pointer(side, tl.int32) + rows * (LANE.pick_stride // 4) + picks
    existing = (tl.where(runs < LANE.rows.ranks, max_tokens, 0) - tokens)[:, None]
    fresh = (tl.where(runs < LANE.rows.ranks, token_counts, 0) - tokens)[:, None]

    zeros = tl.zeros(places.shape, tl.int32)
    tally, first = Tally(zeros, zeros, zeros), 0 * max_tokens
    # A turn ahead, or the assembler would make the loads wait for each other.
    upcoming = _load_tiles(places, existing, first, LANE, UNPACKING)
    while first * TOKENS < max_tokens:
        for index in tl.static_range(AT_ONCE):
            tile = first + index
            # Unsigned, so that other ranks' picks and padding come after all of this rank's.
            slots = (upcoming[index] - (rank << LANE.rows.rank_shift)).to(tl.uint32, bitcast=True) >> SLOT_SHIFT
            # A stale row is compared with slot -1, which no pick has or comes before.
            tally = count_tile(tally, slots.to(tl.int32) - tl.where(tile * TOKENS < fresh, slot, -1), 1 << tile)
        first += AT_ONCE
        upcoming = _load_tiles(places, existing, first, LANE, UNPACKING)
    counts, order = local + LANE.group_counts, local + LANE.group_order
    list_marked(tally, slot, counts, order, rows * LANE.rows.top_k + picks, TOKENS * LANE.rows.top_k)
