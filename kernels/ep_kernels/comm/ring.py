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

from ep_kernels.comm.copy import copy_rows, load_rows, store_wide
from ep_kernels.comm.faults import peer_bases, raise_on_all_ranks, wait_for, wait_for_all_ranks
from ep_kernels.comm.header import check_headers, post_header, read_global_scale
from ep_kernels.comm.layout import FAULT, HALTED, HEADER_WORDS, RETURNING_STEP, RING_DEPTH, SENDING_STEP, TOKENS_FIELD
from ep_kernels.comm.pack import keep_routes, load_weights, store_picks, store_quantized
from ep_kernels.comm.routing import Inputs, check_picks, goes_to, load_picks, route_pointers, segment
from ep_kernels.comm.signals import raise_flags, rank_lanes
from ep_kernels.numerics.quantize import load_tile, quantize_tile
from ep_kernels.runtime.target import follow_previous_kernel, pointer

COUNT_BITS = tl.constexpr(20)


class Link(NamedTuple):
    own: tl.tensor
    local: tl.tensor
    rank: tl.tensor
    step: tl.tensor
    max_tokens: tl.tensor
    chunk_tokens: tl.tensor


class Tokens(NamedTuple):
    """The cargo of a dispatch: where it comes from, and where it goes."""

    inputs: Inputs
    side: tl.tensor
    value_rows: tl.tensor


class Sums(NamedTuple):
    """The cargo of a return."""

    outbox: tl.tensor
    returned: tl.tensor


@triton.jit
def _send_tokens(
    link: Link, cargo: Tokens, peer: tl.tensor, slots: tl.tensor, tokens: tl.tensor, present: tl.tensor, J: tl.constexpr
) -> None:
    local, rank, inputs = link.local, link.rank, cargo.inputs
    L: tl.constexpr = J.layout
    ENCODING: tl.constexpr = J.encoding
    weight_rows = load_weights(inputs.weights, tokens, present, L)
    experts, places = load_picks(inputs, tokens, present, L)
    hit = goes_to(places, peer)
    side_rows = slots + L.rows.value_stride(J.encoding)
    for tile in range((L.rows.padded + J.columns - 1) // J.columns):
        rows = load_tile(inputs.x, tokens, hit, tile, L.rows.plain.value_type, L.rows.hidden, J.columns, ENCODING)
        values, scales = quantize_tile(rows, inputs.global_scale, ENCODING)
        store_quantized(slots, side_rows + L.rows.side_scales, hit, values, scales, tile, L.rows.padded, ENCODING)
    store_picks(side_rows, present, places, weight_rows, inputs.extras, tokens, present, L)
    if peer == rank:
        keep_routes(local, places, tokens, present, L)
        check_picks(local, rank, link.step, experts, L)


@triton.jit
def _receive_tokens(
    link: Link, cargo: Tokens, peer: tl.tensor, slots: tl.tensor, tokens: tl.tensor, present: tl.tensor, J: tl.constexpr
) -> None:
    rank, max_tokens, side, values = link.rank, link.max_tokens, cargo.side, cargo.value_rows
    L: tl.constexpr = J.layout
    STRIDE: tl.constexpr = L.rows.value_stride(J.encoding)
    rows = segment(peer, rank, L) * max_tokens + tokens
    side_rows = side + rows * L.rows.side_stride
    places = load_rows(slots + STRIDE, present, tl.int32, 0, L.rows.pick_lanes, L.rows.pick_lanes)
    store_wide(side_rows, present, places, 0, L.rows.pick_lanes)
    hit = present & goes_to(places, rank)
    copy_rows(slots, values + rows * STRIDE, hit, STRIDE, J.copy_bytes)
    REST: tl.constexpr = L.rows.side_bytes(J.encoding) - L.rows.side_weights
    copy_rows(slots + STRIDE + L.rows.side_weights, side_rows + L.rows.side_weights, hit, REST, J.copy_bytes)


@triton.jit
def _send_sums(
    link: Link, cargo: Sums, peer: tl.tensor, slots: tl.tensor, tokens: tl.tensor, present: tl.tensor, J: tl.constexpr
) -> None:
    L: tl.constexpr = J.layout
    local, rank, max_tokens, outbox = link.local, link.rank, link.max_tokens, cargo.outbox
    rows = segment(peer, rank, L) * max_tokens + tokens
    live = tl.load(pointer(local + L.live, tl.int8) + rows, present, other=0) != 0
    copy_rows(outbox + rows * L.rows.return_stride, slots, live, L.rows.return_stride, J.copy_bytes)


@triton.jit
def _receive_sums(
    link: Link, cargo: Sums, peer: tl.tensor, slots: tl.tensor, tokens: tl.tensor, present: tl.tensor, J: tl.constexpr
) -> None:
    L: tl.constexpr = J.layout
    local, rank, max_tokens, returned = link.local, link.rank, link.max_tokens, cargo.returned
    bits = tl.load(route_pointers(local, tokens, peer >> 5, L), present, other=0)
    targets = returned + (segment(peer, rank, L) * max_tokens + tokens) * L.rows.return_stride
    copy_rows(slots, targets, ((bits >> (peer & 31)) & 1) != 0, L.rows.return_stride, J.copy_bytes)


@triton.jit
def _first_token(link: Link, pair: tl.tensor, chunk: tl.tensor, J: tl.constexpr) -> tl.tensor:
    return (chunk * J.layout.channels + pair // J.layout.rows.ranks) * link.chunk_tokens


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
    J: tl.constexpr,
) -> tl.tensor:
    """Fill one slot of `peer`'s ring, or empty one of our own, and tell `peer`. Returns whether all is still well."""
    own, local, rank, step, chunk_tokens = link.own, link.local, link.rank, link.step, link.chunk_tokens
    L: tl.constexpr = J.layout
    lanes = rank_lanes(L.rows.rank_lanes)
    ring = (J.returning * L.rows.ranks * L.channels + pair).to(tl.int64)
    done = (step << COUNT_BITS) + chunk + 1
    base = peer_bases(local, peer, L)
    if WAIT:
        flags = own + (L.credits if SENDING else L.posted) + 8 * ring + 0 * lanes
        want = done - RING_DEPTH if SENDING else done
        healthy = wait_for(own, local, rank, step, flags, want, lanes == peer, healthy, J.returning, L)

    slot = (base if SENDING else own) + L.rings + (ring * RING_DEPTH + chunk % RING_DEPTH) * L.slot_bytes
    first = _first_token(link, pair, chunk, J)
    size = tl.where(healthy, tl.minimum(chunk_tokens, count - first), 0)
    moved = size * 0
    while moved < size:
        index = (moved + tl.arange(0, J.rows)).to(tl.int64)
        slots, tokens, present = slot + index * J.row_bytes, first + index, index < size
        if J.returning and SENDING:
            _send_sums(link, cargo, peer, slots, tokens, present, J)
        elif J.returning:
            _receive_sums(link, cargo, peer, slots, tokens, present, J)
        elif SENDING:
            _send_tokens(link, cargo, peer, slots, tokens, present, J)
        else:
            _receive_tokens(link, cargo, peer, slots, tokens, present, J)
        moved += J.rows

    # A credit that no chunk will use isn't worth a fence.
    if SENDING or _first_token(link, pair, chunk + RING_DEPTH, J) < count:
        flags = base + (L.posted if SENDING else L.credits) + 8 * ring + 0 * lanes
        raise_flags(flags, done, (lanes == 0) & healthy)
    return healthy


@triton.jit
def _token_count(link: Link, owner: tl.tensor, ours: tl.tensor, FROM_US: tl.constexpr, J: tl.constexpr) -> tl.tensor:
    """How many tokens a ring carries: ours, or those of their `owner`."""
    if FROM_US:
        count = ours
    elif J.returning:
        count = tl.load(pointer(link.local + J.layout.counts, tl.int32) + owner)
    else:
        count = tl.load(pointer(link.own + J.layout.headers, tl.int64) + owner * HEADER_WORDS + TOKENS_FIELD)
    return count.to(tl.int32)


@triton.jit
def _first_pair() -> tl.tensor:
    """Program 0 raises the step's flag, so it comes last. In a small batch it gets no pair at all."""
    return tl.where(tl.program_id(0) == 0, tl.num_programs(0), tl.program_id(0)) - 1


@triton.jit
def _post_what_fits(
    link: Link, cargo: tl.tuple, token_count: tl.tensor, pairs: tl.tensor, healthy: tl.tensor, J: tl.constexpr
) -> None:
    pair = _first_pair()
    while pair < pairs:
        target = (link.rank + pair) % J.layout.rows.ranks
        outgoing = _token_count(link, target, token_count, not J.returning, J)
        chunk = pair * 0
        while (chunk < RING_DEPTH) & (_first_token(link, pair, chunk, J) < outgoing):
            _move_chunk(link, cargo, pair, chunk, target, outgoing, healthy, True, False, J)
            chunk += 1
        pair += tl.num_programs(0)


@triton.jit
def _move_the_rest(
    link: Link, cargo: tl.tuple, token_count: tl.tensor, pairs: tl.tensor, healthy: tl.tensor, J: tl.constexpr
) -> None:
    """Round i sends chunk i + RING_DEPTH - 1, whose slot the peer emptied in its round i - 1, then receives chunk i.

    So no round waits for a later one. Programs take their pairs in rising order, so the lowest unfinished pair is
    running on every rank, however many programs each has.
    """
    RANKS: tl.constexpr = J.layout.rows.ranks
    pair = _first_pair()
    while healthy & (pair < pairs):
        target, source = (link.rank + pair) % RANKS, (link.rank + RANKS - pair % RANKS) % RANKS
        outgoing = _token_count(link, target, token_count, not J.returning, J)
        incoming = _token_count(link, source, token_count, J.returning, J)
        chunk = pair * 0
        while healthy & (_first_token(link, pair, chunk, J) < tl.maximum(outgoing, incoming)):
            ahead = chunk + RING_DEPTH - 1
            if (chunk > 0) & (_first_token(link, pair, ahead, J) < outgoing):
                healthy = _move_chunk(link, cargo, pair, ahead, target, outgoing, healthy, True, True, J)
            if _first_token(link, pair, chunk, J) < incoming:
                healthy = _move_chunk(link, cargo, pair, chunk, source, incoming, healthy, False, True, J)
            chunk += 1
        pair += tl.num_programs(0)


@triton.jit
def ring_dispatch_kernel(
    own: tl.int64,
    local: tl.int64,
    rank: tl.int32,
    x: tl.int64,
    ids: tl.int64,
    id_bytes: tl.int32,
    weights: tl.int64,
    extras: tl.int64,
    table: tl.int64,
    scale_address: tl.int64,
    scale_value: tl.float32,
    format_code: tl.int32,
    tag: tl.int64,
    extras_code: tl.int64,
    token_count: tl.int32,
    max_tokens: tl.int32,
    side: tl.int64,
    values: tl.int64,
    chunk_tokens: tl.int32,
    pairs: tl.int32,
    send: tl.int32,
    wait: tl.int32,
    J: tl.constexpr,
) -> None:
    """Move tokens into `side` and `values`, which are local and laid out like a one-sided inbox."""
    follow_previous_kernel()
    L: tl.constexpr = J.layout
    state = pointer(local, tl.int64)
    step, healthy = tl.load(state + SENDING_STEP), tl.load(state + HALTED) == 0
    ENCODING: tl.constexpr = J.encoding
    global_scale = read_global_scale(scale_address, scale_value, ENCODING)
    link = Link(own, local, rank, step, max_tokens, chunk_tokens)
    cargo = Tokens(Inputs(x, ids, id_bytes, weights, extras, table, global_scale), side, values)
    # Whoever posts the header must not come after a program that waits for it.
    if (send != 0) & (tl.program_id(0) == 0):
        placement = tl.load(pointer(table, tl.int64))
        post_header(
            local,
            rank,
            healthy,
            step,
            format_code,
            global_scale,
            max_tokens,
            tag,
            extras_code,
            placement,
            token_count,
            L,
        )
        raise_on_all_ranks(local, rank, L.arrived, step, healthy, L)
    if send != 0:
        _post_what_fits(link, cargo, token_count, pairs, healthy, J)
    if wait != 0:
        healthy = wait_for_all_ranks(own, local, rank, step, healthy, 0, L)
        if healthy:
            healthy = check_headers(own, local, rank, step, L)
        _move_the_rest(link, cargo, token_count, pairs, healthy, J)
        if tl.program_id(0) == 0:
            # The headers may be overwritten during the return, which still needs the counts.
            ranks = tl.arange(0, L.rows.rank_lanes)
            headers = pointer(own + L.headers, tl.int64) + ranks * HEADER_WORDS
            counts = tl.load(headers + TOKENS_FIELD, (ranks < L.rows.ranks) & healthy, other=0)
            tl.store(pointer(local + L.counts, tl.int32) + ranks, counts.to(tl.int32), ranks < L.rows.ranks)


@triton.jit
def ring_return_kernel(
    own: tl.int64,
    local: tl.int64,
    rank: tl.int32,
    outbox: tl.int64,
    returned: tl.int64,
    token_count: tl.int32,
    max_tokens: tl.int32,
    chunk_tokens: tl.int32,
    pairs: tl.int32,
    send: tl.int32,
    wait: tl.int32,
    J: tl.constexpr,
) -> None:
    """Move the live rows of the local `outbox` back to their ranks, and this rank's into `returned`."""
    follow_previous_kernel()
    L: tl.constexpr = J.layout
    state = pointer(local, tl.int64)
    step = tl.load(state + RETURNING_STEP)
    # Another program may be reporting a fault right now, and the threads of this one must take the same branches.
    healthy = tl.max((tl.load(state + FAULT + 0 * rank_lanes(1)) != 0).to(tl.int32), axis=0) == 0
    link, cargo = Link(own, local, rank, step, max_tokens, chunk_tokens), Sums(outbox, returned)
    if (send != 0) & (tl.program_id(0) == 0):
        raise_on_all_ranks(local, rank, L.ready, step, healthy, L)
    if send != 0:
        _post_what_fits(link, cargo, token_count, pairs, healthy, J)
    if wait != 0:
        _move_the_rest(link, cargo, token_count, pairs, wait_for_all_ranks(own, local, rank, step, healthy, 1, L), J)
