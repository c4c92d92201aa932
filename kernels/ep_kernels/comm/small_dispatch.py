"""The dispatch of a small step. Its wait half polls the landings, and then unpacks or arranges as a larger step does.

A landing is free to overwrite when an inbox would be. Whoever takes a row's values out of it also empties it.
In this file, `LANDING` is the lane's `landing`.
"""

import triton
import triton.language as tl

from ep_kernels.comm import landing
from ep_kernels.comm.arguments import Header, Inputs, Lane, Unpack
from ep_kernels.comm.arrange import Arrangement, Fields, LandedFields, Order, Shares, arrange
from ep_kernels.comm.faults import wait_for
from ep_kernels.comm.header import check_headers
from ep_kernels.comm.landed import Landed, await_scales, records_of, take_values
from ep_kernels.comm.landing import await_words, start_polling
from ep_kernels.comm.layout import EMPTY, GLOBAL_SCALE, HALTED, HEADER_WORDS, LAST_RECORDS, SENDING_STEP
from ep_kernels.comm.routing import segment
from ep_kernels.comm.small_send import next_copy, send_half
from ep_kernels.comm.unpack import Inbox, unpack, unpack_items
from ep_kernels.runtime.signals import rank_threads
from ep_kernels.runtime.target import follow_previous_kernel, padded, pointer


@triton.jit
def _inbox(landed: Landed, values: tl.tensor, healthy: tl.tensor, LANDING: tl.constexpr) -> Inbox:
    """For a program that has awaited all that it will read there."""
    tl.debug_barrier()
    lane, side, scale_rows = landed.polling.lane, landed.base + LANDING.side, landed.base + LANDING.scale_rows
    return Inbox(landed.base, lane.local, lane.rank, side, scale_rows, values, landed.max_tokens, healthy)


@triton.jit
def _await_headers(landed: Landed, healthy: tl.tensor, LANDING: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    WORDS: tl.constexpr = 2 * HEADER_WORDS
    ranks = tl.arange(0, LANDING.rows.padded_ranks)
    starts, exists = landed.base + LANDING.headers + ranks * (4 * WORDS), ranks < LANDING.rows.ranks
    healthy, words, _ = await_words(landed.polling, healthy, ranks, starts, exists, None, 0, WORDS, WORDS, LANDING)
    return healthy, words


@triton.jit
def _watch(landed: Landed, healthy: tl.tensor, LANE: tl.constexpr) -> tl.tensor:
    """The flags and the headers. That comes before any wait for rows, which ranks that disagree may never send."""
    LANDING: tl.constexpr = LANE.landing
    lane, step, peers = landed.polling.lane, landed.polling.step, rank_threads(LANE.rows.padded_ranks)
    flags, ranks = lane.own + LANE.started + 8 * peers, tl.arange(0, LANE.rows.padded_ranks)
    healthy = wait_for(lane, step, flags, step, peers < LANE.rows.ranks, healthy, True, 0, LANE)
    healthy, words = _await_headers(landed, healthy, LANDING)
    # A rank that is lost or in a larger step has sent none, and its header is in the usual place already.
    has_come = (ranks < LANE.rows.ranks) & (tl.max((words != EMPTY).to(tl.int32), axis=1) != 0)
    landing.fill(lane.own + LANE.headers + ranks * (8 * HEADER_WORDS), has_come & healthy, 0, words, words.shape[1])
    tl.debug_barrier()
    if healthy:
        healthy = check_headers(lane.own, lane.local, lane.rank, step, LANE)
    return healthy


@triton.jit
def _await_picks(
    landed: Landed, healthy: tl.tensor, first: tl.tensor, end: tl.tensor, LANDING: tl.constexpr, JOB: tl.constexpr
) -> tl.tensor:
    """Of rows `first` to `end`, with their weights and extras."""
    WORDS: tl.constexpr = LANDING.rows.side_scales // 4
    while first < end:
        rows = first + tl.arange(0, JOB.awaited_rows)
        records, sources = records_of(landed, rows, LANDING)
        healthy, _, _ = await_words(
            landed.polling, healthy, sources, records, rows < end, None, 0, padded(WORDS), WORDS, LANDING
        )
        first += JOB.awaited_rows
    return healthy


@triton.jit
def unpack_landed(
    landed: Landed,
    healthy: tl.tensor,
    options: Unpack,
    item: tl.tensor,
    programs: tl.tensor,
    LANE: tl.constexpr,
    ENCODING: tl.constexpr,
    JOB: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Item 0 watches, and the next ones are those of `unpack`. Also returns how far past them `item` has got."""
    LANDING: tl.constexpr = LANE.landing
    UNPACKING: tl.constexpr = JOB.unpacking
    row_count = LANE.rows.ranks * landed.max_tokens
    pick_items, scale_items = unpack_items(row_count, ENCODING, UNPACKING)
    items = pick_items + scale_items + options.grouped_slots
    if item == 0:
        healthy = _watch(landed, healthy, LANE)
        item += programs
    item -= 1
    if item < items:
        healthy, _ = _await_headers(landed, healthy, LANDING)
    while item < items:
        # Each of these programs awaits all that it reads, so none waits for another.
        first = tl.where(item < pick_items, item * UNPACKING.pick_rows, 0)
        end = tl.where(item < pick_items, first + UNPACKING.pick_rows, row_count)
        if ENCODING.has_scales:
            if (item >= pick_items) & (item < pick_items + scale_items):
                tile, column = (item - pick_items) // UNPACKING.scale_tiles, (item - pick_items) % UNPACKING.scale_tiles
                rows = ENCODING.scale_layout.row_at(tile * UNPACKING.scale_rows + tl.arange(0, UNPACKING.scale_rows))
                WORDS: tl.constexpr = JOB.scale_words
                first, end = tl.min(rows, 0), tl.max(rows, 0) + 1
                healthy = await_scales(
                    landed, healthy, rows, rows < row_count, column * WORDS, WORDS, LANDING, ENCODING
                )
        healthy = _await_picks(landed, healthy, first, tl.minimum(end, row_count), LANDING, JOB)
        inbox = _inbox(landed, landed.polling.lane.own + LANE.values, healthy, LANDING)
        unpack(inbox, options, item, items, LANDING, ENCODING, UNPACKING)
        item += programs
    return healthy, item - items


@triton.jit
def _may_come(landed: Landed, rows: tl.tensor, exists: tl.tensor, LANDING: tl.constexpr) -> tl.tensor:
    records, _ = records_of(landed, rows, LANDING)
    notices = (records + LANDING.rows.side_stride).to(tl.pointer_type(tl.int32))
    return tl.load(notices, exists, other=0, volatile=True) != 0


@triton.jit
def fill_inbox(
    landed: Landed,
    healthy: tl.tensor,
    item: tl.tensor,
    programs: tl.tensor,
    tallies: tl.tensor | None,
    LANE: tl.constexpr,
    JOB: tl.constexpr,
) -> None:
    """With the values. An item is a tile of some rows. The int32 at `tallies` count and publish each row's tiles."""
    LANDING: tl.constexpr = LANE.landing
    ENCODING: tl.constexpr = JOB.encoding
    STRIDE: tl.constexpr = LANE.rows.value_stride(ENCODING)
    WORDS: tl.constexpr = JOB.taken_words
    TILES: tl.constexpr = (STRIDE // 4 + WORDS - 1) // WORDS
    own, row_count, steps = landed.polling.lane.own, LANE.rows.ranks * landed.max_tokens, tl.arange(0, JOB.taken_rows)
    wanted = item // TILES * JOB.taken_rows + steps < row_count
    while item // TILES * JOB.taken_rows < row_count:
        rows, first = item // TILES * JOB.taken_rows + steps, item % TILES * WORDS
        item += programs
        # With many ranks, most rows aren't coming. Their notices are read one item ahead, to skip them.
        upcoming = item // TILES * JOB.taken_rows + steps
        will_want = _may_come(landed, upcoming, upcoming < row_count, LANDING)
        healthy, words, has_come = take_values(landed, healthy, rows, wanted, first, WORDS, LANDING, ENCODING)
        landing.fill(own + LANE.values + rows * STRIDE, has_come, first, words, STRIDE // 4)
        if tallies is not None:
            tl.debug_barrier()
            tl.atomic_add(pointer(tallies, tl.int32) + rows, 1, has_come, sem="release", scope="gpu")
        wanted = will_want


@triton.jit
def read_state(lane: Lane) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    state = pointer(lane.local, tl.int64)
    return tl.load(state + SENDING_STEP), tl.load(state + HALTED) == 0, tl.load(state + LAST_RECORDS)


@triton.jit
def small_dispatch_kernel(
    lane: Lane,
    inputs: Inputs,
    header: Header,
    options: Unpack,
    senders: tl.int32,
    LANE: tl.constexpr,
    JOB: tl.constexpr,
) -> None:
    """The first programs are the send half and never wait. The rest are the wait half."""
    LANDING: tl.constexpr = LANE.landing
    ENCODING: tl.constexpr = JOB.encoding
    follow_previous_kernel(LANE.is_only_lane)
    step, healthy, last_records = read_state(lane)
    if tl.program_id(0) < senders:
        send_half(lane, step, healthy, last_records, inputs, header, tl.program_id(0), senders, LANDING, JOB)
    else:
        landed = Landed(start_polling(lane, step), lane.own + next_copy(last_records, LANE), header.max_tokens)
        waiter, waiters = tl.program_id(0) - senders, tl.num_programs(0) - senders
        healthy, item = unpack_landed(landed, healthy, options, waiter, waiters, LANE, ENCODING, JOB)
        fill_inbox(landed, healthy, item, waiters, None, LANE, JOB)


@triton.jit
def small_dispatch_and_arrange_kernel(
    lane: Lane,
    inputs: Inputs,
    header: Header,
    options: Unpack,
    senders: tl.int32,
    batch: Fields,
    arrangement: Arrangement,
    shares: Shares,
    arrangers: tl.int32,
    LANE: tl.constexpr,
    JOB: tl.constexpr,
    ARRANGING: tl.constexpr,
) -> None:
    """The last `arrangers` of the wait half fill a sorted or masked batch straight from the landings."""
    LANDING: tl.constexpr = LANE.landing
    PLAIN: tl.constexpr = LANE.rows.plain
    follow_previous_kernel(LANE.is_only_lane)
    step, healthy, last_records = read_state(lane)
    if tl.program_id(0) < senders:
        send_half(lane, step, healthy, last_records, inputs, header, tl.program_id(0), senders, LANDING, JOB)
    else:
        landed = Landed(start_polling(lane, step), lane.own + next_copy(last_records, LANE), header.max_tokens)
        waiter, waiters = tl.program_id(0) - senders, tl.num_programs(0) - senders
        # A lone waiter does both.
        unpackers, arranger = tl.maximum(waiters - arrangers, 1), waiter - (waiters - arrangers)
        if waiter < unpackers:
            healthy, _ = unpack_landed(landed, healthy, options, waiter, unpackers, LANE, PLAIN, JOB)
        if arranger >= 0:
            first_row = segment(0, lane.rank, LANE) * header.max_tokens
            order = Order(0 * lane.own, first_row, LANE.rows.ranks * header.max_tokens)
            healthy, _words = _await_headers(landed, healthy, LANDING)
            healthy = _await_picks(landed, healthy, 0 * first_row, order.row_count, LANDING, JOB)
            inbox = _inbox(landed, lane.own + LANDING.values, healthy, LANDING)
            scale, extras = lane.local + 8 * GLOBAL_SCALE, inbox.side + LANE.rows.side_extras
            arrived = LandedFields(inbox.value_rows, inbox.scale_rows, scale, extras, inbox, landed)
            arrange(arrived, order, batch, arrangement, shares, arranger, arrangers, ARRANGING)
