"""One-sided dispatch: quantize tokens straight into the receivers' inboxes, raise a flag, wait, and unpack.

An inbox is free to overwrite because its owner raised `ready` for the previous step after its experts had read it,
and this rank's previous combine waited for every `ready`.
"""

import triton
import triton.language as tl

from ep_kernels.comm.faults import peer_bases, wait_for_all_ranks
from ep_kernels.comm.header import check_headers, post_header, read_global_scale
from ep_kernels.comm.layout import ARRIVALS, HALTED, SENDING_STEP
from ep_kernels.comm.pack import keep_routes, load_weights, store_picks, store_scales, store_values
from ep_kernels.comm.routing import (
    Inputs,
    base_of,
    check_picks,
    load_ids,
    load_picks,
    look_up,
    next_destination,
    prefetch_bases,
    route_bits,
    row_addresses,
    segment,
)
from ep_kernels.comm.signals import raise_flags, rank_lanes
from ep_kernels.comm.unpack import Inbox, unpack
from ep_kernels.numerics.quantize import load_tile, quantize_tile
from ep_kernels.runtime.target import follow_previous_kernel, pointer


@triton.jit
def _rows_everywhere(
    starts: tl.tensor, rank: tl.tensor, max_tokens: tl.tensor, tokens: tl.tensor, STRIDE: tl.constexpr, L: tl.constexpr
) -> tl.tensor:
    """For each token in turn, its row in one buffer of every rank. `starts` is [1, rank lanes]."""
    runs = segment(rank, tl.arange(0, L.rows.rank_lanes)[None, :], L)
    return tl.ravel(row_addresses(starts, runs, max_tokens, tokens[:, None], STRIDE))


@triton.jit
def _fetch(
    inputs: Inputs,
    token_count: tl.tensor,
    item: tl.tensor,
    end: tl.tensor,
    L: tl.constexpr,
    ENCODING: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """An item's tile of `x`, and the two halves of its ids."""
    TILES: tl.constexpr = (L.rows.padded + COLUMNS - 1) // COLUMNS
    tokens = item // TILES * ROWS + tl.arange(0, ROWS)
    present = (tokens < token_count) & (item < end)
    low, high = load_ids(inputs, tokens, present, L)
    x = load_tile(inputs.x, tokens, present, item % TILES, L.rows.plain.value_type, L.rows.hidden, COLUMNS, ENCODING)
    return x, low, high


@triton.jit
def _send_values(
    local: tl.tensor,
    rank: tl.tensor,
    healthy: tl.tensor,
    inputs: Inputs,
    token_count: tl.tensor,
    max_tokens: tl.tensor,
    item: tl.tensor,
    end: tl.tensor,
    L: tl.constexpr,
    ENCODING: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Quantize each tile once, and store it to every destination.

    A token's row is its index within its rank's segment, so no program needs a count from another.
    """
    TILES: tl.constexpr = (L.rows.padded + COLUMNS - 1) // COLUMNS
    STRIDE: tl.constexpr = L.rows.value_stride(ENCODING)
    # Each item is fetched one turn ahead, so that its loads don't wait for each other.
    next_x, low, high = _fetch(inputs, token_count, item, end, L, ENCODING, ROWS, COLUMNS)
    ranks = tl.arange(0, L.rows.rank_lanes)[None, :]
    known_bases, bases = prefetch_bases(local, L), peer_bases(local, ranks, L)
    while (item < end) & (item // TILES * ROWS < token_count):
        tile, tokens = item % TILES, item // TILES * ROWS + tl.arange(0, ROWS)
        _, places = look_up(inputs, low, high, L)
        x = next_x
        item += 1
        next_x, low, high = _fetch(inputs, token_count, item, end, L, ENCODING, ROWS, COLUMNS)
        values, scales = quantize_tile(x, inputs.global_scale, ENCODING)
        hits = tl.zeros((ROWS, ranks.shape[1]), tl.int1)
        for word in range(L.rows.rank_words):
            bits = tl.where(healthy, route_bits(places, word), 0)
            hits |= ((ranks >> 5) == word) & (((bits[:, None] >> (ranks & 31)) & 1) != 0)
            for index in tl.static_range(tl.constexpr(L.rows.fanout)):
                destination, hit, bits = next_destination(bits, word, index, L)
                start = base_of(local, known_bases, destination, index, L) + L.values
                value_rows = row_addresses(start, segment(rank, destination, L), max_tokens, tokens, STRIDE)
                store_values(value_rows, hit, values, tile, L.rows.padded, ENCODING)
        if ENCODING.has_scales:
            # A tile's scales are few, so one store takes them to all destinations.
            scale_rows = _rows_everywhere(bases + L.scale_rows, rank, max_tokens, tokens, L.scale_stride(ENCODING), L)
            store_scales(scale_rows, tl.ravel(hits), scales, tile, L.rows.padded, ENCODING)


@triton.jit
def _send_picks(
    local: tl.tensor,
    rank: tl.tensor,
    healthy: tl.tensor,
    step: tl.tensor,
    inputs: Inputs,
    token_count: tl.tensor,
    max_tokens: tl.tensor,
    item: tl.tensor,
    end: tl.tensor,
    L: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """Every rank gets every token's picks: that is how it learns which rows are dead."""
    while item < end:
        tokens, ranks = item * ROWS + tl.arange(0, ROWS), tl.arange(0, L.rows.rank_lanes)[None, :]
        present = tokens < token_count
        side_rows = _rows_everywhere(peer_bases(local, ranks, L) + L.side, rank, max_tokens, tokens, L.pick_stride, L)
        weights = load_weights(inputs.weights, tokens, present, L)
        experts, places = load_picks(inputs, tokens, present, L)
        mask = tl.ravel(present[:, None] & (ranks < L.rows.ranks) & healthy)
        store_picks(side_rows, mask, places, weights, inputs.extras, tokens, present, L)
        keep_routes(local, places, tokens, present, L)
        check_picks(local, rank, step, experts, L)
        item += 1


@triton.jit
def dispatch_kernel(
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
    expert_load: tl.int64,
    zero_dead_rows: tl.int32,
    senders: tl.int32,
    share: tl.int32,
    L: tl.constexpr,
    ENCODING: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    PICK_ROWS: tl.constexpr,
    U: tl.constexpr,
) -> None:
    """The first `senders` programs are the send half and never wait. The rest are the wait half."""
    follow_previous_kernel()
    state = pointer(local, tl.int64)
    step, healthy = tl.load(state + SENDING_STEP), tl.load(state + HALTED) == 0
    program = tl.program_id(0)
    if program < senders:
        global_scale = read_global_scale(scale_address, scale_value, ENCODING)
        placement = tl.load(pointer(table, tl.int64))
        lanes = rank_lanes(L.rows.rank_lanes)
        flags = peer_bases(local, lanes, L) + L.arrived + 8 * rank
        inputs = Inputs(x, ids, id_bytes, weights, extras, table, global_scale)
        # Each sender takes `share` items in a row from one list: the header, tiles of picks, and tiles of values.
        first, end, values_start = program * share, (program + 1) * share, 1 + tl.cdiv(token_count, PICK_ROWS)
        if program == 0:
            post_header(
                *(local, rank, healthy, step, format_code, global_scale, max_tokens, tag, extras_code, placement),
                token_count,
                L,
            )
        item, last = tl.maximum(first, 1) - 1, tl.minimum(end, values_start) - 1
        _send_picks(local, rank, healthy, step, inputs, token_count, max_tokens, item, last, L, PICK_ROWS)
        if end > values_start:
            item, last = tl.maximum(first - values_start, 0), end - values_start
            _send_values(local, rank, healthy, inputs, token_count, max_tokens, item, last, L, ENCODING, ROWS, COLUMNS)
        # The last sender to finish has acquired all the others' stores, and its release carries them along.
        tl.debug_barrier()
        if tl.atomic_add(state + ARRIVALS, 1, sem="acq_rel", scope="gpu") == senders - 1:
            raise_flags(flags, step, (lanes < L.rows.ranks) & healthy)
            tl.store(state + ARRIVALS, 0)
    else:
        arrived = wait_for_all_ranks(own, local, rank, step, healthy, 0, L)
        inbox = Inbox(own, local, rank, own + L.side, own + L.scale_rows, own + L.values, max_tokens, arrived)
        unpack(inbox, expert_load, zero_dead_rows, program - senders, tl.num_programs(0) - senders, L, ENCODING, U)
        if arrived & (program == tl.num_programs(0) - 1):
            check_headers(own, local, rank, step, L)
