"""The dispatch of a *small step*, in flagged words. The receiver copies them into its inbox, and unpacks as usual.

A token has a *record* on every rank, which is free to overwrite when an inbox would be. Where the token goes, the
record gets its values and scales. Elsewhere it gets an *excuse* in their place.
"""

import triton
import triton.language as tl

from ep_kernels.comm import flagged
from ep_kernels.comm.arguments import Header, Inputs, Lane, Unpack
from ep_kernels.comm.copy import load_rows
from ep_kernels.comm.faults import peer_bases, wait_for
from ep_kernels.comm.flagged import Polling, as_words, post
from ep_kernels.comm.header import check_headers, header_words, open_step, read_global_scale
from ep_kernels.comm.layout import GONE, HALTED, HEADER_WORDS, LAST_FLAG, RETURNING_FLAG, SENDING_STEP
from ep_kernels.comm.pack import encode_tokens, keep_routes, load_tokens, load_weights, repeat_rows
from ep_kernels.comm.routing import base_of, check_picks, load_picks, prefetch_bases, route_bits, segment
from ep_kernels.comm.stats import count_sent
from ep_kernels.comm.unpack import Inbox, unpack, unpack_items
from ep_kernels.runtime.signals import raise_flags, rank_threads, set_flags
from ep_kernels.runtime.target import follow_previous_kernel, padded, pointer

FRONT_SENDERS = tl.constexpr(2)
"""One for the header and one for the picks. Each further one sends a tile of a token."""


@triton.jit
def _records(base: tl.tensor, runs: tl.tensor, tokens: tl.tensor, LANE: tl.constexpr) -> tl.tensor:
    return base + LANE.records + (runs * LANE.small_tokens + tokens) * LANE.record_bytes


@triton.jit
def _send_header(
    polling: Polling, healthy: tl.tensor, inputs: Inputs, header: Header, scale: tl.tensor, LANE: tl.constexpr
) -> None:
    lane, peers = polling.lane, rank_threads(LANE.rows.padded_ranks)
    flags, awake = (
        peer_bases(lane.local, peers, LANE) + LANE.started + 8 * lane.rank,
        (peers < LANE.rows.ranks) & healthy,
    )
    ranks = tl.arange(0, LANE.rows.padded_ranks)
    starts = peer_bases(lane.local, ranks, LANE) + LANE.small_headers + lane.rank * (16 * HEADER_WORDS)
    placement = tl.load(pointer(inputs.table, tl.int64))
    fields = header_words(polling.step, header, scale, placement, LANE)
    if polling.flag == 1:
        # Peers return sums only after they have seen `started`.
        flagged.clear(lane.own + LANE.small_sums, LANE.small_sum_bytes)
        raise_flags(flags, polling.step, awake)
    else:
        set_flags(flags, polling.step, awake)
    halves = tl.reshape(tl.join(fields.to(tl.uint32), (fields >> 32).to(tl.uint32)), (ranks.shape[0], 2 * HEADER_WORDS))
    post(starts, (ranks < LANE.rows.ranks) & healthy, halves, 0, polling.flag, 2 * HEADER_WORDS)
    tl.store(pointer(lane.local, tl.int64) + RETURNING_FLAG, polling.flag)
    open_step(lane, polling.step, scale, placement, LANE)


@triton.jit
def _send_picks(
    polling: Polling, healthy: tl.tensor, inputs: Inputs, header: Header, ENCODING: tl.constexpr, LANE: tl.constexpr
) -> None:
    """Of all `max_tokens` tokens. Those that this rank lacks pick nothing."""
    PICKS: tl.constexpr = LANE.rows.padded_picks
    RANKS: tl.constexpr = LANE.rows.padded_ranks
    local, rank, flag = polling.lane.local, polling.lane.rank, polling.flag
    tokens, ranks = tl.arange(0, LANE.small_tokens), tl.arange(0, RANKS)
    present, bases = tokens < header.token_count, peer_bases(local, ranks, LANE)
    weights = load_weights(inputs.weights, tokens, present, LANE)
    experts, places = load_picks(inputs, tokens, present, LANE)
    records = tl.ravel(_records(bases[None, :], segment(rank, ranks, LANE)[None, :], tokens[:, None], LANE))
    sent = tl.ravel((tokens < header.max_tokens)[:, None] & (ranks < LANE.rows.ranks)[None, :] & healthy)
    hits = (route_bits(places, 0, LANE)[:, None] >> ranks[None, :]) & 1
    post(records, sent & (tl.ravel(hits) == 0), tl.zeros((sent.shape[0], 2), tl.uint32), 0, flag, 2)
    sides = records + LANE.record_side
    post(sides, sent, repeat_rows(as_words(places), RANKS), 0, flag, PICKS)
    post(sides + 2 * LANE.rows.side_weights, sent, repeat_rows(as_words(weights), RANKS), 0, flag, PICKS)
    WORDS: tl.constexpr = (LANE.rows.side_scales - LANE.rows.side_extras) // 4
    if WORDS > 0:
        rows, given = inputs.extras + tokens * (4 * WORDS), present & (inputs.extras != 0)
        extras = load_rows(rows, given, tl.uint32, 0, padded(WORDS), WORDS)
        post(sides + 2 * LANE.rows.side_extras, sent, repeat_rows(extras, RANKS), 0, flag, WORDS)
    keep_routes(local, inputs, places, tokens, present, LANE)
    count_sent(local, ranks, tl.sum(hits, axis=0), ENCODING, LANE)
    check_picks(local, rank, polling.step, experts, places, LANE)


@triton.jit
def _send_values(
    polling: Polling,
    healthy: tl.tensor,
    inputs: Inputs,
    scale: tl.tensor,
    item: tl.tensor,
    LANE: tl.constexpr,
    JOB: tl.constexpr,
) -> None:
    ENCODING: tl.constexpr = JOB.encoding
    TILES: tl.constexpr = (LANE.rows.padded + JOB.columns - 1) // JOB.columns
    local, rank, flag = polling.lane.local, polling.lane.rank, polling.flag
    tile, tokens = item % TILES, item // TILES + tl.arange(0, 1)
    x, x_scales = load_tokens(inputs, tokens, tokens >= 0, tile, LANE, ENCODING, JOB.quantized, JOB.columns)
    known_bases = prefetch_bases(local, LANE)
    _, places = load_picks(inputs, tokens, tokens >= 0, LANE)
    values, scales = encode_tokens(x, x_scales, scale, ENCODING, JOB.quantized)
    if ENCODING.block < 0:
        scales = tl.broadcast_to(scales, (1, 4))
    words, bits = as_words(values), tl.where(healthy, route_bits(places, 0, LANE), 0)
    for peer in tl.static_range(tl.constexpr(LANE.rows.ranks)):
        record = _records(base_of(local, known_bases, peer, peer, LANE), segment(rank, peer, LANE), tokens, LANE)
        hit = ((bits >> peer) & 1) != 0
        post(
            record + LANE.record_values, hit, words, tile * words.shape[1], flag, LANE.rows.value_stride(ENCODING) // 4
        )
        if ENCODING.has_scales:
            few = as_words(scales)
            post(record + LANE.record_scales, hit, few, tile * few.shape[1], flag, LANE.scale_stride(ENCODING) // 4)


@triton.jit
def _receive(
    polling: Polling,
    healthy: tl.tensor,
    sources: tl.tensor,
    starts: tl.tensor,
    targets: tl.tensor,
    exists: tl.tensor,
    excuses: tl.tensor,
    excuse: tl.tensor,
    first: tl.tensor,
    N: tl.constexpr,
    LIMIT: tl.constexpr,
    LANE: tl.constexpr,
) -> tl.tensor:
    """Copy `N` words of each row to `targets`, unless its word at `excuses` is `excuse`. True if all is well."""
    deadline, state = flagged.deadline_of(polling.lane), flagged.WAITING + 0 * polling.lane.rank
    columns = (tl.arange(0, N) + first)[None, :]
    is_live = tl.load(pointer(polling.lane.own + LANE.arrived, tl.int64) + sources, exists, other=0) != GONE
    while state == flagged.WAITING:
        words = flagged.look(starts, exists & healthy, first, polling.flag, N, LIMIT)
        is_due = tl.load(excuses.to(tl.pointer_type(tl.int64)), exists, other=excuse, volatile=True) != excuse
        has_come = words >> 32 == polling.flag
        wanted = (exists & healthy)[:, None] & (columns < LIMIT) & has_come
        tl.store(pointer(targets, tl.int32)[:, None] + columns, words.to(tl.int32), wanted)
        awaited = tl.where((is_due & is_live)[:, None] & ~has_come, sources[:, None], -1)
        state = flagged.judge(polling, awaited, deadline, 0, LANE)
    return healthy & (state == 0)


@triton.jit
def _receive_headers(polling: Polling, healthy: tl.tensor, LANE: tl.constexpr) -> tl.tensor:
    """A peer that has raised `arrived` is in a larger step. Its header is in place already, and will differ."""
    WORDS: tl.constexpr = 2 * HEADER_WORDS
    own, ranks = polling.lane.own, tl.arange(0, LANE.rows.padded_ranks)
    starts, targets = own + LANE.small_headers + ranks * (8 * WORDS), own + LANE.headers + ranks * (4 * WORDS)
    exists, flags = ranks < LANE.rows.ranks, own + LANE.arrived + 8 * ranks
    return _receive(polling, healthy, ranks, starts, targets, exists, flags, polling.step, 0, WORDS, WORDS, LANE)


@triton.jit
def _receive_part(
    polling: Polling,
    healthy: tl.tensor,
    max_tokens: tl.tensor,
    rows: tl.tensor,
    first: tl.tensor,
    PART: tl.constexpr,
    TARGET: tl.constexpr,
    STRIDE: tl.constexpr,
    N: tl.constexpr,
    LANE: tl.constexpr,
) -> tl.tensor:
    """From `PART` of the records of `rows`, into the inbox's rows at `TARGET`."""
    own, runs = polling.lane.own, rows // max_tokens
    records, sources = _records(own, runs, rows - runs * max_tokens, LANE), (runs + polling.lane.rank) % LANE.rows.ranks
    # Picks come for every token, so nothing excuses them.
    excuse = polling.flag * 0 - 1 if PART == LANE.record_side else polling.flag << 32
    starts, targets, exists = records + PART, own + TARGET + rows * STRIDE, runs < LANE.rows.ranks
    return _receive(polling, healthy, sources, starts, targets, exists, records, excuse, first, N, STRIDE // 4, LANE)


@triton.jit
def _wait_half(
    polling: Polling,
    healthy: tl.tensor,
    max_tokens: tl.tensor,
    options: Unpack,
    item: tl.tensor,
    waiters: tl.tensor,
    LANE: tl.constexpr,
    JOB: tl.constexpr,
) -> None:
    """The items are the watching of flags and headers, those of `unpack`, and each row's tiles of values."""
    ENCODING: tl.constexpr = JOB.encoding
    UNPACKING: tl.constexpr = JOB.unpacking
    lane, peers = polling.lane, rank_threads(LANE.rows.padded_ranks)
    own, row_count, flags = lane.own, LANE.rows.ranks * max_tokens, lane.own + LANE.started + 8 * peers
    pick_items, scale_items = unpack_items(row_count, ENCODING, UNPACKING)
    front = 1 + pick_items + scale_items + options.grouped_slots
    if item == 0:
        healthy = wait_for(lane, polling.step, flags, polling.step, peers < LANE.rows.ranks, healthy, True, 0, LANE)
    if item < front:
        healthy = _receive_headers(polling, healthy, LANE)
    if item == 0:
        tl.debug_barrier()
        if healthy:
            # Before any wait for rows, which ranks that disagree may never send.
            healthy = check_headers(own, lane.local, lane.rank, polling.step, LANE)
        item += waiters
    if item < front:
        # Each of these programs copies all that it reads, so none waits for another.
        rows = tl.arange(0, LANE.rows.padded_ranks * LANE.small_tokens)
        SIDE: tl.constexpr = LANE.pick_stride
        healthy = _receive_part(
            polling, healthy, max_tokens, rows, 0, LANE.record_side, LANE.side, SIDE, padded(SIDE // 4), LANE
        )
        if ENCODING.has_scales:
            SCALES: tl.constexpr = LANE.scale_stride(ENCODING)
            TILE: tl.constexpr = (
                UNPACKING.scale_units * ENCODING.scale_layout.group * ENCODING.scale_dtype.itemsize // 4
            )
            # Its own tile's words, if it has one item, and otherwise all.
            first = tl.where(waiters < front, 0, (item - 1 - pick_items) % UNPACKING.scale_tiles * TILE)
            end = tl.where((item > pick_items) & (item <= pick_items + scale_items), first + TILE, first)
            WORDS: tl.constexpr = TILE if TILE > 4 else 4
            for word in range(first, tl.where(waiters < front, SCALES // 4, end), WORDS):
                healthy = _receive_part(
                    polling, healthy, max_tokens, rows, word, LANE.record_scales, LANE.scale_rows, SCALES, WORDS, LANE
                )
        tl.debug_barrier()
        side, scale_rows, value_rows = own + LANE.side, own + LANE.scale_rows, own + LANE.values
        inbox = Inbox(own, lane.local, lane.rank, side, scale_rows, value_rows, max_tokens, healthy)
        item = 1 + unpack(inbox, options, item - 1, waiters, LANE, ENCODING, UNPACKING)

    STRIDE: tl.constexpr = LANE.rows.value_stride(ENCODING)
    TILES: tl.constexpr = (STRIDE // 4 + JOB.taken_words - 1) // JOB.taken_words
    item -= front
    while item // TILES * JOB.taken_rows < row_count:
        taken, word = item // TILES * JOB.taken_rows + tl.arange(0, JOB.taken_rows), item % TILES * JOB.taken_words
        healthy = _receive_part(
            polling, healthy, max_tokens, taken, word, LANE.record_values, LANE.values, STRIDE, JOB.taken_words, LANE
        )
        item += waiters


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
    ENCODING: tl.constexpr = JOB.encoding
    follow_previous_kernel(LANE.is_only_lane)
    state, program = pointer(lane.local, tl.int64), tl.program_id(0)
    polling = Polling(lane, tl.load(state + SENDING_STEP), tl.load(state + LAST_FLAG) + 1)
    healthy = tl.load(state + HALTED) == 0
    if program >= senders:
        waiters = tl.num_programs(0) - senders
        _wait_half(polling, healthy, header.max_tokens, options, program - senders, waiters, LANE, JOB)
    elif program == 0:
        _send_header(polling, healthy, inputs, header, read_global_scale(inputs, ENCODING), LANE)
    elif program == 1:
        _send_picks(polling, healthy, inputs, header, ENCODING, LANE)
    else:
        _send_values(polling, healthy, inputs, read_global_scale(inputs, ENCODING), program - FRONT_SENDERS, LANE, JOB)
