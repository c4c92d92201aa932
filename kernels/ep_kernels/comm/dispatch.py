"""One-sided dispatch: quantize tokens straight into the receivers' inboxes, raise a flag, wait, and unpack.

An inbox is free to overwrite because its owner raised `ready` for the previous step after its experts had read it,
and this rank's previous combine waited for every `ready`.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from ep_kernels.comm.arguments import Header, Inputs, Lane, Unpack
from ep_kernels.comm.arrange import Arrangement, Fields, InboxFields, Order, Shares, arrange
from ep_kernels.comm.faults import peer_bases, wait_for_all_ranks
from ep_kernels.comm.header import check_headers, post_header, read_global_scale
from ep_kernels.comm.layout import ARRIVALS, GLOBAL_SCALE, HALTED, SENDING_STEP
from ep_kernels.comm.pack import (
    encode_tokens,
    keep_routes,
    load_tokens,
    load_weights,
    store_picks,
    store_scales,
    store_values,
)
from ep_kernels.comm.routing import (
    base_of,
    check_picks,
    is_on_route,
    load_ids,
    load_picks,
    load_row_mask,
    look_up,
    next_destination,
    prefetch_bases,
    route_bits,
    route_pointers,
    row_addresses,
    rows_everywhere,
    segment,
)
from ep_kernels.comm.stats import count_sent
from ep_kernels.comm.unpack import Inbox, unpack
from ep_kernels.runtime.signals import raise_flags, rank_threads
from ep_kernels.runtime.target import follow_previous_kernel, pointer


class Senders(NamedTuple):
    programs: tl.int32
    share: tl.int32
    """How many tiles of values each takes."""
    pick_share: tl.int32
    """The same of picks, among which the header counts as the first."""
    first_value: tl.int32
    """The shares of values begin this late, so that the programs with picks get fewer or none."""


@triton.jit
def _fetch(
    inputs: Inputs, header: Header, item: tl.tensor, end: tl.tensor, LANE: tl.constexpr, JOB: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """An item's tile of `x` and its scales, and the two halves of its ids."""
    ENCODING: tl.constexpr = JOB.encoding
    TILES: tl.constexpr = (LANE.rows.padded + JOB.columns - 1) // JOB.columns
    tokens = item // TILES * JOB.rows + tl.arange(0, JOB.rows)
    present = (tokens < header.token_count) & (item < end)
    low, high = load_ids(inputs, tokens, present, LANE)
    x, scales = load_tokens(inputs, tokens, present, item % TILES, LANE, ENCODING, JOB.quantized, JOB.columns)
    return x, scales, low, high


@triton.jit
def _send_values(
    lane: Lane,
    healthy: tl.tensor,
    inputs: Inputs,
    header: Header,
    global_scale: tl.tensor,
    item: tl.tensor,
    end: tl.tensor,
    LANE: tl.constexpr,
    JOB: tl.constexpr,
) -> None:
    """Quantize each tile once, and store it to every destination.

    A token's row is its index within its rank's segment, so no program needs a count from another.
    """
    ENCODING: tl.constexpr = JOB.encoding
    ROWS: tl.constexpr = JOB.rows
    TILES: tl.constexpr = (LANE.rows.padded + JOB.columns - 1) // JOB.columns
    STRIDE: tl.constexpr = LANE.rows.value_stride(ENCODING)
    local, rank, max_tokens = lane.local, lane.rank, header.max_tokens
    # Each item is fetched one turn ahead, so that its loads don't wait for each other.
    next_x, next_scales, low, high = _fetch(inputs, header, item, end, LANE, JOB)
    ranks, row_mask = tl.arange(0, LANE.rows.padded_ranks)[None, :], load_row_mask(inputs)
    known_bases, bases = prefetch_bases(local, LANE), peer_bases(local, ranks, LANE)
    while (item < end) & (item // TILES * ROWS < header.token_count):
        tile, tokens = item % TILES, item // TILES * ROWS + tl.arange(0, ROWS)
        _, places = look_up(inputs, tokens & row_mask, low, high, LANE)
        x, x_scales = next_x, next_scales
        item += 1
        next_x, next_scales, low, high = _fetch(inputs, header, item, end, LANE, JOB)
        values, scales = encode_tokens(x, x_scales, global_scale, ENCODING, JOB.quantized)
        hits = tl.zeros((ROWS, ranks.shape[1]), tl.int1)
        for word in range(LANE.rows.rank_words):
            bits = tl.where(healthy, route_bits(places, word, LANE), 0)
            hits |= is_on_route(bits, word, ranks)
            for index in tl.static_range(tl.constexpr(LANE.rows.fanout)):
                destination, hit, bits = next_destination(bits, word, index, LANE)
                start = base_of(local, known_bases, destination, index, LANE) + LANE.values
                value_rows = row_addresses(start, segment(rank, destination, LANE), max_tokens, tokens, STRIDE)
                store_values(value_rows, hit, values, tile, LANE.rows.padded, ENCODING)
        if ENCODING.has_scales:
            # A tile's scales are few, so one store takes them to all destinations.
            starts = bases + LANE.scale_rows
            scale_rows = rows_everywhere(starts, rank, max_tokens, tokens, LANE.scale_stride(ENCODING), LANE)
            store_scales(scale_rows, tl.ravel(hits), scales, tile, LANE.rows.padded, ENCODING)


@triton.jit
def _send_picks(
    lane: Lane,
    healthy: tl.tensor,
    step: tl.tensor,
    inputs: Inputs,
    header: Header,
    item: tl.tensor,
    end: tl.tensor,
    LANE: tl.constexpr,
    JOB: tl.constexpr,
) -> None:
    """Every rank gets every token's picks: that is how it learns which rows are dead."""
    local, rank = lane.local, lane.rank
    while item < end:
        tokens = item * JOB.pick_rows + tl.arange(0, JOB.pick_rows)
        present, ranks = tokens < header.token_count, tl.arange(0, LANE.rows.padded_ranks)[None, :]
        starts = peer_bases(local, ranks, LANE) + LANE.side
        side_rows = rows_everywhere(starts, rank, header.max_tokens, tokens, LANE.pick_stride, LANE)
        weights = load_weights(inputs.weights, tokens, present, LANE)
        experts, places = load_picks(inputs, tokens, present, LANE)
        mask = tl.ravel(present[:, None] & (ranks < LANE.rows.ranks) & healthy)
        store_picks(side_rows, mask, places, weights, inputs.extras, tokens, present, LANE)
        keep_routes(local, inputs, places, tokens, present, LANE)
        check_picks(local, rank, step, experts, places, LANE)
        item += 1


@triton.jit
def _count_rows(
    local: tl.tensor, header: Header, item: tl.tensor, end: tl.tensor, LANE: tl.constexpr, JOB: tl.constexpr
) -> None:
    """Of the tokens whose picks this program has sent, from the routes that it kept."""
    ENCODING: tl.constexpr = JOB.encoding
    ranks = tl.arange(0, LANE.rows.padded_ranks)
    while item < end:
        tokens = (item * JOB.pick_rows + tl.arange(0, JOB.pick_rows))[:, None]
        wanted = (tokens < header.token_count) & (ranks < LANE.rows.ranks)[None, :]
        bits = tl.load(route_pointers(local, tokens, ranks[None, :] >> 5, LANE), wanted, other=0)
        count_sent(local, ranks, tl.sum((bits >> (ranks[None, :] & 31)) & 1, axis=0), ENCODING, LANE)
        item += 1


@triton.jit
def _send_half(
    lane: Lane,
    step: tl.tensor,
    healthy: tl.tensor,
    inputs: Inputs,
    header: Header,
    senders: Senders,
    LANE: tl.constexpr,
    JOB: tl.constexpr,
) -> None:
    ENCODING: tl.constexpr = JOB.encoding
    local, rank, program, state = lane.local, lane.rank, tl.program_id(0), pointer(lane.local, tl.int64)
    global_scale = read_global_scale(inputs, ENCODING)
    placement = tl.load(pointer(inputs.table, tl.int64))
    # `started` goes up too, so that a peer that is in a small step by mistake ends its wait and finds that out.
    KINDS: tl.constexpr = 2 if LANE.small_tokens > 0 else 1
    both = rank_threads(KINDS * LANE.rows.padded_ranks)
    peers = both // KINDS
    flags = peer_bases(local, peers, LANE) + tl.where(both % KINDS == 0, LANE.arrived, LANE.started) + 8 * rank
    first, end = program * senders.share - senders.first_value, (program + 1) * senders.share - senders.first_value
    first_picks = tl.maximum(program * senders.pick_share - 1, 0)
    end_picks = tl.minimum((program + 1) * senders.pick_share - 1, tl.cdiv(header.token_count, JOB.pick_rows))
    if program == 0:
        post_header(lane, healthy, step, header, global_scale, placement, LANE)
    _send_picks(lane, healthy, step, inputs, header, first_picks, end_picks, LANE, JOB)
    if (end > 0) & (inputs.x != 0):
        _send_values(lane, healthy, inputs, header, global_scale, tl.maximum(first, 0), end, LANE, JOB)
    # The last sender to finish has acquired all the others' stores, and its release carries them along.
    tl.debug_barrier()
    if tl.atomic_add(state + ARRIVALS, 1, sem="acq_rel", scope="gpu") == senders.programs - 1:
        raise_flags(flags, step, (peers < LANE.rows.ranks) & healthy)
        tl.store(state + ARRIVALS, 0)
    # Last, so that no flag waits for it.
    if inputs.x != 0:
        _count_rows(local, header, first_picks, end_picks, LANE, JOB)


@triton.jit
def _wait_for_inbox(lane: Lane, step: tl.tensor, healthy: tl.tensor, header: Header, LANE: tl.constexpr) -> Inbox:
    own, is_last = lane.own, tl.program_id(0) == tl.num_programs(0) - 1
    arrived = wait_for_all_ranks(lane, step, healthy, is_last, 0, LANE)
    side, scale_rows, value_rows = own + LANE.side, own + LANE.scale_rows, own + LANE.values
    return Inbox(own, lane.local, lane.rank, side, scale_rows, value_rows, header.max_tokens, arrived)


@triton.jit
def dispatch_kernel(
    lane: Lane, inputs: Inputs, header: Header, options: Unpack, senders: Senders, LANE: tl.constexpr, JOB: tl.constexpr
) -> None:
    """The first programs are the send half and never wait. The rest are the wait half."""
    ENCODING: tl.constexpr = JOB.encoding
    UNPACKING: tl.constexpr = JOB.unpacking
    follow_previous_kernel(LANE.is_only_lane)
    state = pointer(lane.local, tl.int64)
    step, healthy = tl.load(state + SENDING_STEP), tl.load(state + HALTED) == 0
    if tl.program_id(0) < senders.programs:
        _send_half(lane, step, healthy, inputs, header, senders, LANE, JOB)
    else:
        inbox = _wait_for_inbox(lane, step, healthy, header, LANE)
        waiter, waiters = tl.program_id(0) - senders.programs, tl.num_programs(0) - senders.programs
        unpack(inbox, options, waiter, waiters, LANE, ENCODING, UNPACKING)
        if inbox.healthy & (waiter == waiters - 1):
            check_headers(lane.own, lane.local, lane.rank, step, LANE)


@triton.jit
def dispatch_and_arrange_kernel(
    lane: Lane,
    inputs: Inputs,
    header: Header,
    options: Unpack,
    senders: Senders,
    batch: Fields,
    arrangement: Arrangement,
    shares: Shares,
    arrangers: tl.int32,
    LANE: tl.constexpr,
    JOB: tl.constexpr,
    ARRANGING: tl.constexpr,
) -> None:
    """The first `arrangers` of the wait half fill a sorted or masked batch straight from the inbox.

    The others unpack the picks beside them, for the return. So no program waits for another of this rank's waiters.
    """
    PLAIN: tl.constexpr = LANE.rows.plain
    UNPACKING: tl.constexpr = JOB.unpacking
    follow_previous_kernel(LANE.is_only_lane)
    state = pointer(lane.local, tl.int64)
    step, healthy = tl.load(state + SENDING_STEP), tl.load(state + HALTED) == 0
    if tl.program_id(0) < senders.programs:
        _send_half(lane, step, healthy, inputs, header, senders, LANE, JOB)
    else:
        inbox = _wait_for_inbox(lane, step, healthy, header, LANE)
        waiter, waiters = tl.program_id(0) - senders.programs, tl.num_programs(0) - senders.programs
        if waiter < arrangers:
            scale, extras = lane.local + 8 * GLOBAL_SCALE, inbox.side + LANE.rows.side_extras
            arrived = InboxFields(inbox.value_rows, inbox.scale_rows, scale, extras, inbox)
            first_row = segment(0, lane.rank, LANE) * header.max_tokens
            order = Order(0 * lane.own, first_row, LANE.rows.ranks * header.max_tokens)
            arrange(arrived, order, batch, arrangement, shares, waiter, arrangers, ARRANGING)
        # A lone waiter does both.
        first_unpacker = tl.minimum(arrangers, waiters - 1)
        if waiter >= first_unpacker:
            unpack(inbox, options, waiter - first_unpacker, waiters - first_unpacker, LANE, PLAIN, UNPACKING)
            if inbox.healthy & (waiter == waiters - 1):
                check_headers(lane.own, lane.local, lane.rank, step, LANE)
