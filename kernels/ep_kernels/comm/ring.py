"""Two-sided transfer: rows pass through small rings in the receiver's memory, paced by credits.

There is a ring for each direction, distance k and channel. Its *pair* sends to rank + k and receives from rank - k,
in one loop. Channel c carries chunks c, c + channels, ... of the tokens. The sender raises `posted` after filling a
slot, and the receiver raises `credits` after emptying it, which is what makes the slot safe to refill.

Both rings are empty when their direction starts: a peer raises `ready` only after its dispatch has drained the one,
and `arrived` only after its previous return has drained the other. So the first `RING_DEPTH` chunks need no
credit, and the counts can restart with each step, above the step number.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from ep_kernels.comm.arguments import Header, Inputs, Lane, Returned, Unpack
from ep_kernels.comm.combine import combine
from ep_kernels.comm.copy import copy_rows, load_rows, store_wide
from ep_kernels.comm.faults import peer_bases, raise_on_all_ranks, wait_for, wait_for_all_ranks
from ep_kernels.comm.header import check_headers, post_header, read_global_scale
from ep_kernels.comm.layout import (
    ARRIVALS,
    FAULT,
    HALTED,
    HEADER_WORDS,
    MET,
    RETURNING_STEP,
    RING_DEPTH,
    SENDING_STEP,
    TOKENS_FIELD,
)
from ep_kernels.comm.pack import encode_tokens, keep_routes, load_tokens, load_weights, store_picks, store_quantized
from ep_kernels.comm.partials import store_sums
from ep_kernels.comm.pick_return import store_results
from ep_kernels.comm.routing import check_picks, goes_to, load_picks, route_pointers, segment
from ep_kernels.comm.stats import count_sent
from ep_kernels.comm.unpack import Inbox, unpack
from ep_kernels.picks.sums import Partials
from ep_kernels.runtime.signals import raise_flags, rank_threads
from ep_kernels.runtime.target import follow_previous_kernel, pointer

COUNT_BITS = tl.constexpr(20)
ADDED_LATER = tl.constexpr(-1)
_PATIENCE = tl.constexpr(4)
"""In timeouts. The other programs' waits are bounded each, and one of them is to name the cause."""


class Schedule(NamedTuple):
    """What one launch does: the send half, the wait half's rounds from `first_round` up to `end_round`, or both."""

    chunk_tokens: tl.int32
    pairs: tl.int32
    send: tl.int32
    first_round: tl.int32
    end_round: tl.int32


class Link(NamedTuple):
    lane: Lane
    step: tl.tensor
    max_tokens: tl.tensor
    schedule: Schedule


class Tokens(NamedTuple):
    """The cargo of a dispatch: where it comes from, and where it goes."""

    inputs: Inputs
    global_scale: tl.tensor
    side: tl.tensor
    value_rows: tl.tensor


class Sums(NamedTuple):
    """The cargo of a return."""

    partials: Partials
    returned: Returned
    places: tl.tensor
    """Of this rank's picks, in a return by pick. The rings then carry picks where they would carry tokens."""


@triton.jit
def _send_tokens(
    link: Link,
    cargo: Tokens,
    peer: tl.tensor,
    slots: tl.tensor,
    tokens: tl.tensor,
    present: tl.tensor,
    JOB: tl.constexpr,
) -> tl.tensor:
    """Returns which of them went."""
    local, rank, inputs = link.lane.local, link.lane.rank, cargo.inputs
    LANE: tl.constexpr = JOB.lane
    ENCODING: tl.constexpr = JOB.encoding
    weight_rows = load_weights(inputs.weights, tokens, present, LANE)
    experts, places = load_picks(inputs, tokens, present, LANE)
    hit = goes_to(places, peer, LANE) & (inputs.x != 0)
    side_rows = slots + LANE.rows.value_stride(JOB.encoding)
    for tile in range((LANE.rows.padded + JOB.columns - 1) // JOB.columns):
        x, x_scales = load_tokens(inputs, tokens, hit, tile, LANE, ENCODING, JOB.quantized, JOB.columns)
        values, scales = encode_tokens(x, x_scales, cargo.global_scale, ENCODING, JOB.quantized)
        store_quantized(slots, side_rows + LANE.rows.side_scales, hit, values, scales, tile, LANE.rows.padded, ENCODING)
    store_picks(side_rows, present, places, weight_rows, inputs.extras, tokens, present, LANE)
    if peer == rank:
        keep_routes(local, inputs, places, tokens, present, LANE)
        check_picks(local, rank, link.step, experts, places, LANE)
    return hit


@triton.jit
def _receive_tokens(
    link: Link,
    cargo: Tokens,
    peer: tl.tensor,
    slots: tl.tensor,
    tokens: tl.tensor,
    present: tl.tensor,
    JOB: tl.constexpr,
) -> None:
    rank, max_tokens, side, values = link.lane.rank, link.max_tokens, cargo.side, cargo.value_rows
    LANE: tl.constexpr = JOB.lane
    STRIDE: tl.constexpr = LANE.rows.value_stride(JOB.encoding)
    rows = segment(peer, rank, LANE) * max_tokens + tokens
    side_rows = side + rows * LANE.rows.side_stride
    places = load_rows(slots + STRIDE, present, tl.int32, 0, LANE.rows.padded_picks, LANE.rows.padded_picks)
    store_wide(side_rows, present, places, 0, LANE.rows.padded_picks)
    hit = present & goes_to(places, rank, LANE)
    copy_rows(slots, values + rows * STRIDE, hit & (values != 0), STRIDE, JOB.copy_bytes)
    WEIGHTS: tl.constexpr = LANE.rows.side_weights
    REST: tl.constexpr = LANE.rows.side_bytes(JOB.encoding) - WEIGHTS
    copy_rows(slots + STRIDE + WEIGHTS, side_rows + WEIGHTS, hit, REST, JOB.copy_bytes)


@triton.jit
def _send_sums(
    link: Link, cargo: Sums, peer: tl.tensor, slots: tl.tensor, tokens: tl.tensor, present: tl.tensor, JOB: tl.constexpr
) -> None:
    LANE: tl.constexpr = JOB.lane
    STRIDE: tl.constexpr = LANE.rows.return_stride
    rows = segment(peer, link.lane.rank, LANE) * link.max_tokens + tokens
    live = tl.load(pointer(link.lane.local + LANE.live, tl.int8) + rows, present, other=0) != 0
    if JOB.partials is None:
        copy_rows(cargo.partials.rows + rows * STRIDE, slots, live, STRIDE, JOB.copy_bytes)
    else:
        KIND: tl.constexpr = JOB.partials
        SHAPES: tl.constexpr = LANE.rows
        for tile in range((LANE.rows.output + JOB.columns - 1) // JOB.columns):
            store_sums(slots, cargo.partials, rows, live, tile, KIND, SHAPES, JOB.columns)


@triton.jit
def _receive_sums(
    link: Link, cargo: Sums, peer: tl.tensor, slots: tl.tensor, tokens: tl.tensor, present: tl.tensor, JOB: tl.constexpr
) -> None:
    LANE: tl.constexpr = JOB.lane
    STRIDE: tl.constexpr = LANE.rows.return_stride
    bits = tl.load(route_pointers(link.lane.local, tokens, peer >> 5, LANE), present, other=0)
    targets = cargo.returned.rows + (segment(peer, link.lane.rank, LANE) * cargo.returned.run_rows + tokens) * STRIDE
    copy_rows(slots, targets, ((bits >> (peer & 31)) & 1) != 0, STRIDE, JOB.copy_bytes)


@triton.jit
def _send_results(
    link: Link, cargo: Sums, peer: tl.tensor, slots: tl.tensor, picks: tl.tensor, present: tl.tensor, JOB: tl.constexpr
) -> None:
    LANE: tl.constexpr = JOB.lane
    SHAPES: tl.constexpr = LANE.rows
    DTYPE: tl.constexpr = JOB.partials.dtype
    arrived = segment(peer, link.lane.rank, LANE) * link.max_tokens + picks
    for tile in range((SHAPES.output + JOB.columns - 1) // JOB.columns):
        store_results(slots, cargo.partials, arrived, present, tile, SHAPES, DTYPE, JOB.columns)


@triton.jit
def _receive_results(
    cargo: Sums, peer: tl.tensor, slots: tl.tensor, picks: tl.tensor, present: tl.tensor, JOB: tl.constexpr
) -> None:
    STRIDE: tl.constexpr = JOB.lane.rows.result_stride
    places = tl.load(cargo.places.to(tl.pointer_type(tl.int32)) + picks, present, other=-1)
    served = (places >> JOB.lane.rows.rank_shift) == peer
    copy_rows(slots, cargo.returned.rows + picks * STRIDE, served, STRIDE, JOB.copy_bytes)


@triton.jit
def _first_token(link: Link, pair: tl.tensor, chunk: tl.tensor, JOB: tl.constexpr) -> tl.tensor:
    return (chunk * JOB.lane.channels + pair // JOB.lane.rows.ranks) * link.schedule.chunk_tokens


@triton.jit
def _move_chunk(
    link: Link,
    cargo: tl.tuple,
    pair: tl.tensor,
    chunk: tl.tensor,
    peer: tl.tensor,
    count: tl.tensor,
    healthy: tl.tensor,
    SENDING: tl.constexpr,
    WAIT: tl.constexpr,
    JOB: tl.constexpr,
) -> tl.tensor:
    """Fill one slot of `peer`'s ring, or empty one of our own, and tell `peer`. Returns whether all is still well."""
    own, local, step, chunk_tokens = link.lane.own, link.lane.local, link.step, link.schedule.chunk_tokens
    LANE: tl.constexpr = JOB.lane
    peers = rank_threads(LANE.rows.padded_ranks)
    ring = (JOB.returning * LANE.rows.ranks * LANE.channels + pair).to(tl.int64)
    done = (step << COUNT_BITS) + chunk + 1
    base = peer_bases(local, peer, LANE)
    if WAIT:
        flags = own + (LANE.credits if SENDING else LANE.posted) + 8 * ring + 0 * peers
        want = done - RING_DEPTH if SENDING else done
        healthy = wait_for(link.lane, step, flags, want, peers == peer, healthy, False, JOB.returning, LANE)

    slot = (base if SENDING else own) + LANE.rings + (ring * RING_DEPTH + chunk % RING_DEPTH) * LANE.slot_bytes
    first = _first_token(link, pair, chunk, JOB)
    size = tl.where(healthy, tl.minimum(chunk_tokens, count - first), 0)
    ROWS: tl.constexpr = JOB.rows
    moved, sent = size * 0, tl.zeros((ROWS,), tl.int32)
    while moved < size:
        index = (moved + tl.arange(0, JOB.rows)).to(tl.int64)
        slots, tokens, present = slot + index * JOB.row_bytes, first + index, index < size
        if JOB.returning and LANE.rows.by_pick:
            if SENDING:
                _send_results(link, cargo, peer, slots, tokens, present, JOB)
            else:
                _receive_results(cargo, peer, slots, tokens, present, JOB)
        elif JOB.returning and SENDING:
            _send_sums(link, cargo, peer, slots, tokens, present, JOB)
        elif JOB.returning:
            _receive_sums(link, cargo, peer, slots, tokens, present, JOB)
        elif SENDING:
            sent += _send_tokens(link, cargo, peer, slots, tokens, present, JOB).to(tl.int32)
        else:
            _receive_tokens(link, cargo, peer, slots, tokens, present, JOB)
        moved += JOB.rows

    # A credit that no chunk will use isn't worth a fence.
    if SENDING or _first_token(link, pair, chunk + RING_DEPTH, JOB) < count:
        flags = base + (LANE.posted if SENDING else LANE.credits) + 8 * ring + 0 * peers
        raise_flags(flags, done, (peers == 0) & healthy)
    if SENDING and not JOB.returning:
        ENCODING: tl.constexpr = JOB.encoding
        count_sent(local, peer + 0 * sent, sent, ENCODING, LANE)
    return healthy


@triton.jit
def _token_count(link: Link, owner: tl.tensor, ours: tl.tensor, FROM_US: tl.constexpr, JOB: tl.constexpr) -> tl.tensor:
    """How many tokens a ring carries: ours, or those of their `owner`."""
    if FROM_US:
        count = ours
    elif JOB.returning:
        count = tl.load(pointer(link.lane.local + JOB.lane.counts, tl.int32) + owner)
        if JOB.lane.rows.by_pick:
            count *= JOB.lane.rows.top_k
    else:
        count = tl.load(pointer(link.lane.own + JOB.lane.headers, tl.int64) + owner * HEADER_WORDS + TOKENS_FIELD)
    return count.to(tl.int32)


@triton.jit
def _first_pair() -> tl.tensor:
    """Program 0 raises the step's flag, so it comes last. In a small batch it gets no pair at all."""
    return tl.where(tl.program_id(0) == 0, tl.num_programs(0), tl.program_id(0)) - 1


@triton.jit
def _post_what_fits(link: Link, cargo: tl.tuple, token_count: tl.tensor, healthy: tl.tensor, JOB: tl.constexpr) -> None:
    pair = _first_pair()
    while pair < link.schedule.pairs:
        target = (link.lane.rank + pair) % JOB.lane.rows.ranks
        outgoing = _token_count(link, target, token_count, not JOB.returning, JOB)
        chunk = pair * 0
        while (chunk < RING_DEPTH) & (_first_token(link, pair, chunk, JOB) < outgoing):
            _move_chunk(link, cargo, pair, chunk, target, outgoing, healthy, True, False, JOB)
            chunk += 1
        pair += tl.num_programs(0)


@triton.jit
def _move_the_rest(link: Link, cargo: tl.tuple, token_count: tl.tensor, healthy: tl.tensor, JOB: tl.constexpr) -> None:
    """Round i sends chunk i + RING_DEPTH - 1, whose slot the peer emptied in its round i - 1, then receives chunk i.

    So no round waits for a later one. Programs take their pairs in rising order, so the lowest unfinished pair is
    running on every rank, however many programs each has. Ranks that split the rounds between launches split them
    alike.
    """
    RANKS: tl.constexpr = JOB.lane.rows.ranks
    pair = _first_pair()
    while healthy & (pair < link.schedule.pairs):
        target, source = (link.lane.rank + pair) % RANKS, (link.lane.rank + RANKS - pair % RANKS) % RANKS
        outgoing = _token_count(link, target, token_count, not JOB.returning, JOB)
        incoming = _token_count(link, source, token_count, JOB.returning, JOB)
        chunk, most = link.schedule.first_round, tl.maximum(outgoing, incoming)
        while healthy & (chunk < link.schedule.end_round) & (_first_token(link, pair, chunk, JOB) < most):
            ahead = chunk + RING_DEPTH - 1
            if (chunk > 0) & (_first_token(link, pair, ahead, JOB) < outgoing):
                healthy = _move_chunk(link, cargo, pair, ahead, target, outgoing, healthy, True, True, JOB)
            if _first_token(link, pair, chunk, JOB) < incoming:
                healthy = _move_chunk(link, cargo, pair, chunk, source, incoming, healthy, False, True, JOB)
            chunk += 1
        pair += tl.num_programs(0)


@triton.jit
def _meet(link: Link, healthy: tl.tensor, JOB: tl.constexpr) -> tl.tensor:
    """Wait until all this launch's programs have moved their rows, which saves a launch. They all fit at once."""
    LANE: tl.constexpr = JOB.lane
    lane, peers, count = link.lane, rank_threads(LANE.rows.padded_ranks), 2 * link.step + JOB.returning
    state = pointer(lane.local, tl.int64)
    tl.debug_barrier()
    if tl.atomic_add(state + ARRIVALS, 1, sem="acq_rel", scope="gpu") == tl.num_programs(0) - 1:
        tl.store(state + ARRIVALS, 0)
        tl.atomic_xchg(state + MET, count, sem="release", scope="gpu")
    flags = lane.local + 8 * MET + 0 * peers
    healthy = wait_for(
        lane, link.step, flags, count, peers == lane.rank, healthy, False, JOB.returning, LANE, _PATIENCE
    )
    # Another program may have failed, and then its rows are missing.
    return healthy & (tl.max((tl.load(state + FAULT + 0 * peers, volatile=True) != 0).to(tl.int32), axis=0) == 0)


@triton.jit
def ring_dispatch_kernel(
    lane: Lane,
    inputs: Inputs,
    header: Header,
    side: tl.int64,
    values: tl.int64,
    options: Unpack,
    unpacks: tl.int32,
    schedule: Schedule,
    JOB: tl.constexpr,
) -> None:
    """Move tokens into `side` and `values`, which are local and laid out like a one-sided inbox.

    A launch that `unpacks` goes on to do that, or does nothing else if it has no rounds.
    """
    UNPACKING: tl.constexpr = JOB.unpacking
    ENCODING: tl.constexpr = JOB.encoding
    LANE: tl.constexpr = JOB.lane
    follow_previous_kernel(LANE.is_only_lane)
    own, local, rank = lane.own, lane.local, lane.rank
    state = pointer(local, tl.int64)
    step, healthy = tl.load(state + SENDING_STEP), tl.load(state + HALTED) == 0
    global_scale = read_global_scale(inputs, ENCODING)
    link, cargo = Link(lane, step, header.max_tokens, schedule), Tokens(inputs, global_scale, side, values)
    # Whoever posts the header must not come after a program that waits for it.
    if (schedule.send != 0) & (tl.program_id(0) == 0):
        post_header(lane, healthy, step, header, global_scale, tl.load(pointer(inputs.table, tl.int64)), LANE)
        raise_on_all_ranks(local, rank, LANE.arrived, step, healthy, LANE)
    if schedule.send != 0:
        _post_what_fits(link, cargo, header.token_count, healthy, JOB)
    if schedule.end_round != 0:
        healthy = wait_for_all_ranks(lane, step, healthy, tl.program_id(0) == 0, 0, LANE)
        if healthy:
            healthy = check_headers(own, local, rank, step, LANE)
        _move_the_rest(link, cargo, header.token_count, healthy, JOB)
        if tl.program_id(0) == 0:
            # The headers may be overwritten during the return, which still needs the counts.
            ranks = tl.arange(0, LANE.rows.padded_ranks)
            headers = pointer(own + LANE.headers, tl.int64) + ranks * HEADER_WORDS
            counts = tl.load(headers + TOKENS_FIELD, (ranks < LANE.rows.ranks) & healthy, other=0)
            tl.store(pointer(local + LANE.counts, tl.int32) + ranks, counts.to(tl.int32), ranks < LANE.rows.ranks)
        if unpacks != 0:
            healthy = _meet(link, healthy, JOB)
    elif unpacks != 0:
        healthy = tl.load(state + FAULT) == 0
    if unpacks != 0:
        inbox = Inbox(own, local, rank, side, side + LANE.rows.side_scales, values, header.max_tokens, healthy)
        unpack(inbox, options, tl.program_id(0), tl.num_programs(0), LANE, ENCODING, UNPACKING)


@triton.jit
def ring_return_kernel(
    lane: Lane,
    partials: Partials,
    returned: Returned,
    places: tl.int64,
    out: tl.int64,
    token_count: tl.int32,
    max_tokens: tl.int32,
    schedule: Schedule,
    JOB: tl.constexpr,
) -> None:
    """Move the live rows' partial sums back to their ranks, and this rank's into `returned`.

    Unless `out` is `ADDED_LATER`, those are then added up.
    """
    LANE: tl.constexpr = JOB.lane
    follow_previous_kernel(LANE.is_only_lane)
    state = pointer(lane.local, tl.int64)
    step = tl.load(state + RETURNING_STEP)
    # Another program may be reporting a fault right now, and the threads of this one must take the same branches.
    healthy = tl.max((tl.load(state + FAULT + 0 * rank_threads(1)) != 0).to(tl.int32), axis=0) == 0
    link, cargo = Link(lane, step, max_tokens, schedule), Sums(partials, returned, places)
    if (schedule.send != 0) & (tl.program_id(0) == 0):
        raise_on_all_ranks(lane.local, lane.rank, LANE.ready, step, healthy, LANE)
    if schedule.send != 0:
        _post_what_fits(link, cargo, token_count, healthy, JOB)
    if schedule.end_round != 0:
        healthy = wait_for_all_ranks(lane, step, healthy, tl.program_id(0) == 0, 1, LANE)
        _move_the_rest(link, cargo, token_count, healthy, JOB)
        if not LANE.rows.by_pick and out != ADDED_LATER:
            healthy = _meet(link, healthy, JOB)
            combine(lane, returned, out, step, healthy, 0, LANE, False, JOB.added.rows, JOB.added.columns)
