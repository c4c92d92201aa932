"""The send half of a *small step*'s dispatch, which stores into the peers' landings.

A token has a *record* on every rank: its side row, and a *notice* that says whether its values are coming.
"""

import triton
import triton.language as tl

from ep_kernels.comm.arguments import Header, Inputs, Lane
from ep_kernels.comm.copy import load_rows
from ep_kernels.comm.faults import peer_bases, raise_on_all_ranks
from ep_kernels.comm.header import header_words, open_step, read_global_scale
from ep_kernels.comm.landing import as_words, empty, has_empty, post
from ep_kernels.comm.layout import ARRIVALS, HEADER_WORDS, THIS_RECORDS
from ep_kernels.comm.pack import encode_tokens, keep_routes, load_tokens, load_weights, repeat_rows
from ep_kernels.comm.routing import (
    base_of,
    check_picks,
    is_on_route,
    load_picks,
    next_destination,
    prefetch_bases,
    route_bits,
    row_addresses,
    rows_everywhere,
    segment,
)
from ep_kernels.comm.stats import count_sent
from ep_kernels.runtime.signals import rank_threads, set_flags
from ep_kernels.runtime.target import padded, pointer, threads


@triton.jit
def next_copy(last_records: tl.tensor, LANE: tl.constexpr) -> tl.tensor:
    """The offset of this step's headers and records. Small steps use two copies of them in turn.

    A word of state says how a step used them: its rows << 32 | the words of a side row << 1 | which copy.
    """
    return (~last_records & 1) * LANE.record_copy_bytes


@triton.jit
def _send_header(
    lane: Lane,
    step: tl.tensor,
    healthy: tl.tensor,
    copy: tl.tensor,
    inputs: Inputs,
    header: Header,
    LANE: tl.constexpr,
    ENCODING: tl.constexpr,
) -> tl.tensor:
    peers, ranks = rank_threads(LANE.rows.padded_ranks), tl.arange(0, LANE.rows.padded_ranks)
    flags = peer_bases(lane.local, peers, LANE) + LANE.started + 8 * lane.rank
    starts = peer_bases(lane.local, ranks, LANE) + copy + LANE.headers + lane.rank * (8 * HEADER_WORDS)
    scale, placement = read_global_scale(inputs, ENCODING), tl.load(pointer(inputs.table, tl.int64))
    fields = header_words(step, header, scale, placement, LANE)
    set_flags(flags, step, (peers < LANE.rows.ranks) & healthy)
    words = tl.reshape(tl.join(fields.to(tl.int32), (fields >> 32).to(tl.int32)), (ranks.shape[0], 2 * HEADER_WORDS))
    post(starts, (ranks < LANE.rows.ranks) & healthy, words, 0, 2 * HEADER_WORDS)
    rows = (header.max_tokens * LANE.rows.ranks).to(tl.int64)
    used = (rows << 32) | (LANE.rows.side_bytes(ENCODING) // 2) | (copy != 0).to(tl.int64)
    tl.store(pointer(lane.local, tl.int64) + THIS_RECORDS, used)
    open_step(lane, step, scale, placement, LANE)
    return has_empty(words)


@triton.jit
def _hits(places: tl.tensor, LANE: tl.constexpr) -> tl.tensor:
    """[tokens, padded ranks]: where each token goes."""
    ranks = tl.arange(0, LANE.rows.padded_ranks)[None, :]
    hits = is_on_route(route_bits(places, 0, LANE), 0, ranks)
    for word in tl.static_range(1, tl.constexpr(LANE.rows.rank_words)):
        hits |= is_on_route(route_bits(places, word, LANE), word, ranks)
    return hits


@triton.jit
def _send_picks(
    lane: Lane,
    step: tl.tensor,
    healthy: tl.tensor,
    copy: tl.tensor,
    inputs: Inputs,
    header: Header,
    item: tl.tensor,
    LANE: tl.constexpr,
    JOB: tl.constexpr,
) -> tl.tensor:
    """Of a tile of the `max_tokens` tokens. Those that this rank lacks pick nothing."""
    ENCODING: tl.constexpr = JOB.encoding
    PICKS: tl.constexpr = LANE.rows.padded_picks
    RANKS: tl.constexpr = LANE.rows.padded_ranks
    local, ranks = lane.local, tl.arange(0, RANKS)
    tokens = item * JOB.pick_rows + tl.arange(0, JOB.pick_rows)
    present, starts = tokens < header.token_count, peer_bases(local, ranks[None, :], LANE) + copy + LANE.side
    weights = as_words(load_weights(inputs.weights, tokens, present, LANE))
    experts, places = load_picks(inputs, tokens, present, LANE)
    records = rows_everywhere(starts, lane.rank, header.max_tokens, tokens, LANE.pick_stride, LANE)
    sent = tl.ravel((tokens < header.max_tokens)[:, None] & (ranks < LANE.rows.ranks)[None, :] & healthy)
    hits = _hits(places, LANE).to(tl.int32)
    post(records + LANE.rows.side_stride, sent, tl.broadcast_to(tl.ravel(hits)[:, None], (sent.shape[0], 4)), 0, 4)
    post(records, sent, repeat_rows(places, RANKS), 0, PICKS)
    post(records + LANE.rows.side_weights, sent, repeat_rows(weights, RANKS), 0, PICKS)
    found = has_empty(weights)
    WORDS: tl.constexpr = (LANE.rows.side_scales - LANE.rows.side_extras) // 4
    if WORDS > 0:
        rows, given = inputs.extras + tokens * (4 * WORDS), present & (inputs.extras != 0)
        extras = load_rows(rows, given, tl.int32, 0, padded(WORDS), WORDS)
        post(records + LANE.rows.side_extras, sent, repeat_rows(extras, RANKS), 0, WORDS)
        found |= has_empty(extras)
    keep_routes(local, inputs, places, tokens, present, LANE)
    count_sent(local, ranks, tl.sum(hits, axis=0), ENCODING, LANE)
    check_picks(local, lane.rank, step, experts, places, LANE)
    return found


@triton.jit
def _send_values(
    lane: Lane,
    healthy: tl.tensor,
    copy: tl.tensor,
    inputs: Inputs,
    header: Header,
    item: tl.tensor,
    LANE: tl.constexpr,
    JOB: tl.constexpr,
) -> tl.tensor:
    ENCODING: tl.constexpr = JOB.encoding
    TILES: tl.constexpr = (LANE.rows.padded + JOB.columns - 1) // JOB.columns
    STRIDE: tl.constexpr = LANE.rows.value_stride(ENCODING)
    local, rank, max_tokens = lane.local, lane.rank, header.max_tokens
    tile, tokens = item % TILES, item // TILES * JOB.rows + tl.arange(0, JOB.rows)
    present, scale = tokens < header.token_count, read_global_scale(inputs, ENCODING)
    x, x_scales = load_tokens(inputs, tokens, present, tile, LANE, ENCODING, JOB.quantized, JOB.columns)
    known_bases, bases = prefetch_bases(local, LANE), peer_bases(local, tl.arange(0, LANE.rows.padded_ranks), LANE)
    _, places = load_picks(inputs, tokens, present, LANE)
    values, scales = encode_tokens(x, x_scales, scale, ENCODING, JOB.quantized)
    words = as_words(values)
    for word in range(LANE.rows.rank_words):
        bits = tl.where(healthy, route_bits(places, word, LANE), 0)
        for index in tl.static_range(tl.constexpr(LANE.rows.fanout)):
            peer, hit, bits = next_destination(bits, word, index, LANE)
            start = base_of(local, known_bases, peer, index, LANE) + LANE.values
            rows = row_addresses(start, segment(rank, peer, LANE), max_tokens, tokens, STRIDE)
            post(rows, hit, words, tile * words.shape[1], STRIDE // 4)
    found = has_empty(words)
    if ENCODING.has_scales:
        few = as_words(tl.broadcast_to(scales, (scales.shape[0], 4)) if ENCODING.block < 0 else scales)
        starts = bases[None, :] + copy + LANE.scale_rows
        records = rows_everywhere(starts, rank, max_tokens, tokens, LANE.pick_stride, LANE)
        LIMIT: tl.constexpr = (LANE.rows.side_bytes(ENCODING) - LANE.rows.side_scales) // 4
        sent = tl.ravel(_hits(places, LANE)) & healthy
        post(records, sent, repeat_rows(few, LANE.rows.padded_ranks), tile * few.shape[1], LIMIT)
        found |= has_empty(few)
    return found


@triton.jit
def _empty_last_copy(
    own: tl.tensor, last_records: tl.tensor, sender: tl.tensor, senders: tl.tensor, LANE: tl.constexpr
) -> None:
    """Several programs read each of its words, so none of them could. Peers write here after this step's `ready`."""
    start, count = own + (last_records & 1) * LANE.record_copy_bytes, (last_records >> 32).to(tl.int32)
    ROWS: tl.constexpr = 1024 if threads() == 1 else threads() // 2
    first, words = sender * ROWS, (last_records.to(tl.int32) >> 3) * 4
    while first < count:
        rows = first + tl.arange(0, ROWS)
        records = start + LANE.side + rows * LANE.pick_stride
        empty(
            start + LANE.headers + rows * (8 * HEADER_WORDS),
            rows < LANE.rows.ranks,
            0,
            2 * HEADER_WORDS,
            2 * HEADER_WORDS,
        )
        empty(records + LANE.rows.side_stride, rows < count, 0, 4, 4)
        for word in range(0, words, 32):
            empty(records, rows < count, word, 32, words)
        first += senders * ROWS


@triton.jit
def send_half(
    lane: Lane,
    step: tl.tensor,
    healthy: tl.tensor,
    last_records: tl.tensor,
    inputs: Inputs,
    header: Header,
    sender: tl.tensor,
    senders: tl.tensor,
    LANE: tl.constexpr,
    JOB: tl.constexpr,
) -> None:
    """The first sender sends the header, the next ones a tile of picks each, and the rest a tile of values.

    `LANE` is a lane's `landing`.
    """
    ENCODING: tl.constexpr = JOB.encoding
    copy, pick_items = next_copy(last_records, LANE), tl.cdiv(header.max_tokens, JOB.pick_rows)
    if sender == 0:
        found = _send_header(lane, step, healthy, copy, inputs, header, LANE, ENCODING)
    elif sender <= pick_items:
        found = _send_picks(lane, step, healthy, copy, inputs, header, sender - 1, LANE, JOB)
    else:
        found = _send_values(lane, healthy, copy, inputs, header, sender - 1 - pick_items, LANE, JOB)
    _empty_last_copy(lane.own, last_records, sender, senders, LANE)
    # The last sender to finish has acquired all the others' stores, and learns whether any of them was `EMPTY`.
    arrivals, own = pointer(lane.local, tl.int64) + ARRIVALS, 1 + (found.to(tl.int64) << 32)
    tl.debug_barrier()
    total = tl.atomic_add(arrivals, own, sem="acq_rel", scope="gpu") + own
    if total.to(tl.int32) == senders:
        if total >> 32 != 0:
            raise_on_all_ranks(lane.local, lane.rank, LANE.arrived, step, healthy, LANE)
        tl.store(arrivals, 0)
