"""The kernels that take a batch in the layout "rows" to a list of each slot's picks, and back."""

import triton
import triton.language as tl

from ep_kernels.experts.arguments import Groups, Picks
from ep_kernels.numerics import narrow
from ep_kernels.runtime.target import follow_previous_kernel, lowest_bit, pointer


@triton.jit
def load_ids(picks: Picks, indices: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """Unsigned, so that one comparison rules out both -1 and ids that are too large."""
    return tl.load(picks.ids.to(tl.pointer_type(tl.int32)) + indices, mask, other=-1).to(tl.uint32, bitcast=True)


@triton.jit
def own_rows(WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """This program's rows [ROWS, 1] and its first column."""
    BLOCKS: tl.constexpr = (WIDTH + COLUMNS - 1) // COLUMNS
    rows = (tl.program_id(0) // BLOCKS).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    return rows[:, None], tl.program_id(0) % BLOCKS * COLUMNS


@triton.jit
def group_kernel(
    picks: Picks, groups: Groups, tickets: tl.int64, ticket_count: tl.int32, AT_ONCE: tl.constexpr
) -> None:
    """Program s counts slot s's picks, and lists them in `order` after those of the slots before it.

    Each element of a tile owns a run of the list, so there are no atomics and only one scan. It marks in one word the
    tiles in which its pick is the slot's, so only those past the 32nd are read twice. The GEMMs' tickets are cleared
    on the way.
    """
    follow_previous_kernel()
    slot, pick_count = tl.program_id(0).to(tl.uint32), picks.rows * picks.top_k
    steps = tl.arange(0, AT_ONCE)
    first = tl.program_id(0) * AT_ONCE
    while first < ticket_count:
        tl.store(pointer(tickets, tl.int32) + first + steps, 0, first + steps < ticket_count)
        first += tl.num_programs(0) * AT_ONCE

    earlier, own = tl.zeros((AT_ONCE,), tl.int32), tl.zeros((AT_ONCE,), tl.int32)
    marks, upcoming = tl.zeros((AT_ONCE,), tl.int32), load_ids(picks, steps, steps < pick_count)
    first, mark = 0, tl.full((), 1, tl.int32)
    while first < pick_count:
        first += AT_ONCE
        chosen, upcoming = upcoming, load_ids(picks, first + steps, first + steps < pick_count)
        earlier += (chosen < slot).to(tl.int32)
        own += (chosen == slot).to(tl.int32)
        marks = tl.where(chosen == slot, marks | mark, marks)
        mark <<= 1
    tl.store(pointer(groups.counts, tl.int32) + tl.program_id(0), tl.sum(own, 0))

    positions = tl.sum(earlier, 0) + tl.cumsum(own, 0) - own
    for _ in range(tl.minimum(tl.max(own, 0), 32)):
        tiles, others = lowest_bit(marks)
        tl.store(pointer(groups.order, tl.int32) + positions, tiles * AT_ONCE + steps, marks != 0)
        positions += (marks != 0).to(tl.int32)
        marks = others
    first = 32 * AT_ONCE
    while first < pick_count:
        is_own = load_ids(picks, first + steps, first + steps < pick_count) == slot
        tl.store(pointer(groups.order, tl.int32) + positions, first + steps, is_own)
        positions += is_own.to(tl.int32)
        first += AT_ONCE


@triton.jit
def sum_kernel(
    partials: tl.int64,
    picks: Picks,
    result: tl.int64,
    PARTIALS: tl.constexpr,
    RESULT: tl.constexpr,
    HIDDEN: tl.constexpr,
    APPLIES_ROUTER_WEIGHTS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    AT_ONCE: tl.constexpr,
) -> None:
    """Each live row's picks, added in fp32 in the order that the router gave them. `AT_ONCE` are read together."""
    follow_previous_kernel()
    rows, first = own_rows(RESULT.width, ROWS, COLUMNS)
    columns = first + tl.arange(0, COLUMNS)[None, :]
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    live, row_picks = rows < 0, tl.where(rows < picks.rows, picks.top_k, 0)
    first_pick = 0
    while first_pick < picks.top_k:
        indices, left = rows * picks.top_k + first_pick, tl.zeros(rows.shape, tl.int32)
        for k in tl.static_range(8):
            served = load_ids(picks, indices + k, first_pick + k < row_picks) < picks.slots.to(tl.uint32)
            left |= served.to(tl.int32) << k
        live |= left != 0
        while tl.max(left) != 0:
            for _ in tl.static_range(AT_ONCE):
                served = left != 0
                pick, left = lowest_bit(left)
                share = 1.0
                if APPLIES_ROUTER_WEIGHTS:
                    shares = picks.router_weights.to(tl.pointer_type(tl.float32))
                    share = tl.load(shares + indices + pick, served, other=0)
                pointers = pointer(partials, PARTIALS.encoding.value_type) + (indices + pick) * PARTIALS.width + columns
                partial = narrow.widen(tl.load(pointers, served & (columns < PARTIALS.width), other=0))
                total = tl.fma(partial, tl.broadcast_to(tl.where(served, share, 0.0), total.shape), total)
        first_pick += 8
    if RESULT.width > HIDDEN:
        total = tl.where(columns < HIDDEN, total, 0.0)
    DTYPE: tl.constexpr = RESULT.encoding.value_type
    pointers = pointer(result, DTYPE) + rows * RESULT.width + columns
    tl.store(pointers, narrow.round_to(total, DTYPE), live & (columns < RESULT.width))
