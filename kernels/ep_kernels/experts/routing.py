"""The kernels that take a batch in the layout "rows" to a list of each slot's picks, and back."""

import triton
import triton.language as tl

from ep_kernels.experts.arguments import Groups, Picks
from ep_kernels.numerics import narrow
from ep_kernels.picks.grouping import MOST_MARKED_TILES, Tally, count_tile, list_marked
from ep_kernels.picks.sums import Partials, add_listed
from ep_kernels.runtime.target import follow_previous_kernel, pointer


@triton.jit
def load_ids(picks: Picks, indices: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """Unsigned, so that one comparison rules out both -1 and ids that are too large."""
    return tl.load(picks.ids.to(tl.pointer_type(tl.int32)) + indices, mask, other=-1).to(tl.uint32, bitcast=True)


@triton.jit
def group_kernel(
    picks: Picks, groups: Groups, tickets: tl.int64, ticket_count: tl.int32, AT_ONCE: tl.constexpr
) -> None:
    """Program s lists slot s's picks. The GEMMs' tickets are cleared on the way."""
    follow_previous_kernel()
    slot, pick_count = tl.program_id(0).to(tl.uint32), picks.rows * picks.top_k
    steps = tl.arange(0, AT_ONCE)
    first = tl.program_id(0) * AT_ONCE
    while first < ticket_count:
        tl.store(pointer(tickets, tl.int32) + first + steps, 0, first + steps < ticket_count)
        first += tl.num_programs(0) * AT_ONCE

    zeros = tl.zeros((AT_ONCE,), tl.int32)
    tally, upcoming = Tally(zeros, zeros, zeros), load_ids(picks, steps, steps < pick_count)
    first, mark = 0, tl.full((), 1, tl.int32)
    while first < pick_count:
        first += AT_ONCE
        chosen, upcoming = upcoming, load_ids(picks, first + steps, first + steps < pick_count)
        tally = count_tile(tally, (tl.minimum(chosen, slot + 1) - slot).to(tl.int32, bitcast=True), mark)
        mark <<= 1
    positions = list_marked(tally, tl.program_id(0), groups.counts, groups.order, steps, AT_ONCE)
    first = MOST_MARKED_TILES * AT_ONCE
    while first < pick_count:
        is_own = load_ids(picks, first + steps, first + steps < pick_count) == slot
        tl.store(pointer(groups.order, tl.int32) + positions, first + steps, is_own)
        positions += is_own.to(tl.int32)
        first += AT_ONCE


@triton.jit
def sum_kernel(
    partials: Partials,
    picks: Picks,
    result: tl.int64,
    ADDING: tl.constexpr,
    RESULT: tl.constexpr,
    HIDDEN: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """The sums of the live rows. One program a tile."""
    follow_previous_kernel()
    TILES: tl.constexpr = (RESULT.width + ADDING.columns - 1) // ADDING.columns
    tile, rows = tl.program_id(0) % TILES, (tl.program_id(0) // TILES).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    total, live = add_listed(partials, rows, rows < picks.rows, picks.top_k, picks.slots.to(tl.uint32), tile, ADDING)
    columns = tile * ADDING.columns + tl.arange(0, ADDING.columns)[None, :]
    if RESULT.width > HIDDEN:
        total = tl.where(columns < HIDDEN, total, 0.0)
    DTYPE: tl.constexpr = RESULT.encoding.value_type
    pointers = pointer(result, DTYPE) + rows[:, None] * RESULT.width + columns
    tl.store(pointers, narrow.round_to(total, DTYPE), live[:, None] & (columns < RESULT.width))
