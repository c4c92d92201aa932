"""The way back: each token's partial sums are added in fp32, in rank order.

In the one-sided protocol a rank reads them straight from its peers' outboxes. An outbox is free to overwrite
because every peer raises `arrived` for the next step only after its combine has ended, and the owner's experts run
after the wait for those flags. An owner whose wait fails overwrites it all the same, but voids it first, and a
reader looks for that word after its last read.
"""

import triton
import triton.language as tl

from ep_kernels.comm.arguments import Lane, Returned
from ep_kernels.comm.copy import load_rows
from ep_kernels.comm.faults import is_voided, raise_on_all_ranks, report, wait_for_all_ranks
from ep_kernels.comm.layout import ARRIVALS, FAULT, HALTED, RETURNING_STEP, SENDING_STEP
from ep_kernels.comm.partials import stage
from ep_kernels.comm.routing import base_of, next_destination, prefetch_bases, route_pointers, row_addresses, segment
from ep_kernels.numerics import narrow
from ep_kernels.numerics.dequantize import dequantize_tile
from ep_kernels.picks.sums import Partials
from ep_kernels.runtime.target import follow_previous_kernel, pointer


@triton.jit
def load_returned(
    rows: tl.tensor, mask: tl.tensor, tile: tl.tensor, SHAPES: tl.constexpr, COLUMNS: tl.constexpr
) -> tl.tensor:
    """One tile of the masked rows, from their wire form to fp32."""
    WIRE: tl.constexpr = SHAPES.returned
    LIMIT: tl.constexpr = SHAPES.return_scales * 8 // WIRE.value_type.primitive_bitwidth
    values = load_rows(rows, mask, WIRE.value_type, tile * COLUMNS, COLUMNS, LIMIT)
    scales = values
    if WIRE.has_scales:
        N: tl.constexpr = COLUMNS // WIRE.block
        SCALES: tl.constexpr = WIRE.scale_columns(SHAPES.output)
        scales = load_rows(rows + SHAPES.return_scales, mask, WIRE.scale_type, tile * N, N, SCALES)
    return dequantize_tile(values, scales, WIRE)


@triton.jit
def _item_tokens(item: tl.tensor, returned: Returned, TILES: tl.constexpr, ROWS: tl.constexpr) -> tl.tensor:
    return returned.first + item // TILES * ROWS + tl.arange(0, ROWS)


@triton.jit
def store_totals(
    out: tl.tensor, tokens: tl.tensor, end: tl.tensor, tile: tl.tensor, total: tl.tensor, SHAPES: tl.constexpr
) -> None:
    sums = narrow.round_to(total, SHAPES.plain.value_type)
    columns = (tile * total.shape[1] + tl.arange(0, total.shape[1]))[None, :]
    targets = pointer(out, sums.dtype) + tokens[:, None].to(tl.int64) * SHAPES.output + columns
    tl.store(targets, sums, (tokens[:, None] < end) & (columns < SHAPES.output))


@triton.jit
def combine(
    lane: Lane,
    returned: Returned,
    out: tl.tensor,
    step: tl.tensor,
    healthy: tl.tensor,
    first_program: tl.tensor,
    LANE: tl.constexpr,
    PULL: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Sum into `out`, or fill it with NaN after a fault, and end the step. The programs from `first_program` on do."""
    SHAPES: tl.constexpr = LANE.rows
    TILES: tl.constexpr = (LANE.rows.output + COLUMNS - 1) // COLUMNS
    program, programs = tl.program_id(0) - first_program, tl.num_programs(0) - first_program
    local, rank, end, item = lane.local, lane.rank, returned.end, program
    state = pointer(local, tl.int64)
    tokens = _item_tokens(item, returned, TILES, ROWS)
    # Each route is fetched one item ahead: the first one during the wait.
    route = tl.load(route_pointers(local, tokens, 0, LANE), tokens < end, other=0)
    if PULL:
        known_bases = prefetch_bases(local, LANE)
        healthy = wait_for_all_ranks(lane, step, healthy, item == 0, 1, LANE)

    while returned.first + item // TILES * ROWS < end:
        tile, tokens, bits = item % TILES, _item_tokens(item, returned, TILES, ROWS), route
        item += programs
        upcoming = _item_tokens(item, returned, TILES, ROWS)
        route = tl.load(route_pointers(local, upcoming, 0, LANE), upcoming < end, other=0)
        total = tl.zeros((ROWS, COLUMNS), tl.float32)
        for word in range(LANE.rows.rank_words):
            if word > 0:
                bits = tl.load(route_pointers(local, tokens, word, LANE), tokens < end, other=0)
            for index in tl.static_range(tl.constexpr(LANE.rows.fanout)):
                holder, hit, bits = next_destination(bits, word, index, LANE)
                if PULL:
                    base = base_of(local, known_bases, holder, index, LANE) + LANE.outbox
                    run = segment(rank, holder, LANE)
                else:
                    base, run = returned.rows, segment(holder, rank, LANE)
                rows = row_addresses(base, run, returned.run_rows, tokens, LANE.rows.return_stride)
                total += load_returned(rows, hit & healthy, tile, SHAPES, COLUMNS)
        store_totals(out, tokens, end, tile, tl.where(healthy, total, float("nan")), SHAPES)

    if PULL:
        voided = is_voided(lane, LANE)
        if voided:
            report(local, rank, tl.load(pointer(lane.own + LANE.voided, tl.int64), volatile=True), step, 0, 0, LANE)
            healthy, item = ~voided, program
            while returned.first + item // TILES * ROWS < end:
                spoilt = tl.full((ROWS, COLUMNS), float("nan"), tl.float32)
                store_totals(out, _item_tokens(item, returned, TILES, ROWS), end, item % TILES, spoilt, SHAPES)
                item += programs
    tl.store(state + SENDING_STEP, step + 1, program == 0)
    tl.store(state + HALTED, 1, ~healthy)


@triton.jit
def combine_kernel(
    lane: Lane,
    returned: Returned,
    out: tl.int64,
    signal: tl.int32,
    LANE: tl.constexpr,
    PULL: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """With `PULL` the rows come from the peers' outboxes, after a wait; `signal` first raises this rank's `ready`.

    Otherwise an earlier launch has gathered them.
    """
    follow_previous_kernel(LANE.is_only_lane or not PULL)
    state = pointer(lane.local, tl.int64)
    step, healthy = tl.load(state + RETURNING_STEP), tl.load(state + FAULT) == 0
    if PULL and (tl.program_id(0) == 0) & (signal != 0):
        raise_on_all_ranks(lane.local, lane.rank, LANE.ready, step, healthy, LANE)
    combine(lane, returned, out, step, healthy, 0, LANE, PULL, ROWS, COLUMNS)


@triton.jit
def stage_and_combine_kernel(
    lane: Lane,
    partials: Partials,
    returned: Returned,
    out: tl.int64,
    stagers: tl.int32,
    LANE: tl.constexpr,
    KIND: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """A whole one-sided return: the first `stagers` programs fill the outbox, and the others wait and add."""
    follow_previous_kernel(LANE.is_only_lane)
    state = pointer(lane.local, tl.int64)
    step, healthy = tl.load(state + RETURNING_STEP), tl.load(state + FAULT) == 0
    if tl.program_id(0) < stagers:
        row_count = LANE.rows.ranks * returned.run_rows
        stage(lane.local, partials, lane.own + LANE.outbox, row_count, stagers, LANE, KIND, ROWS, COLUMNS)
        # As in the dispatch, the last to finish has acquired all the others' stores.
        tl.debug_barrier()
        if tl.atomic_add(state + ARRIVALS, 1, sem="acq_rel", scope="gpu") == stagers - 1:
            raise_on_all_ranks(lane.local, lane.rank, LANE.ready, step, healthy, LANE)
            tl.store(state + ARRIVALS, 0)
    else:
        combine(lane, returned, out, step, healthy, stagers, LANE, True, ROWS, COLUMNS)


@triton.jit
def ready_kernel(lane: Lane, LANE: tl.constexpr) -> None:
    """The send half of a one-sided return, on its own."""
    follow_previous_kernel()
    state = pointer(lane.local, tl.int64)
    step, healthy = tl.load(state + RETURNING_STEP), tl.load(state + FAULT) == 0
    raise_on_all_ranks(lane.local, lane.rank, LANE.ready, step, healthy, LANE)
