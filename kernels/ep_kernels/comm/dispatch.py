"""One-sided dispatch: quantize tokens straight into the receivers' inboxes, raise a flag, wait, and unpack.

An inbox is free to overwrite because its owner raised `ready` for the previous step after its experts had read it,
and this rank's previous combine waited for every `ready`.
"""

import triton
import triton.language as tl

from ep_kernels.comm.faults import peer_bases, wait_for_all_ranks
from ep_kernels.comm.header import check_headers, post_header, read_global_scale
from ep_kernels.comm.layout import ARRIVALS, HALTED, SENDING_STEP
from ep_kernels.comm.pack import keep_routes, load_weights, store_picks, store_quantized
from ep_kernels.comm.routing import (
    Inputs,
    base_of,
    check_picks,
    load_picks,
    next_destination,
    prefetch_bases,
    route_bits,
    segment,
)
from ep_kernels.comm.signals import raise_flags, rank_lanes
from ep_kernels.comm.unpack import unpack
from ep_kernels.quantize import load_tile, quantize_tile
from ep_kernels.target import follow_previous_kernel, pointer


@triton.jit
def _send_values(
    local: tl.tensor,
    rank: tl.tensor,
    healthy: tl.tensor,
    inputs: Inputs,
    token_count: tl.tensor,
    max_tokens: tl.tensor,
    item: tl.tensor,
    programs: tl.tensor,
    L: tl.constexpr,
    ENCODING: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Quantize each tile once, and store it to every destination.

    A token's row is its index within its rank's segment, so no program needs a count from another.
    """
    TILES: tl.constexpr = (L.rows.padded + COLUMNS - 1) // COLUMNS
    known_bases = prefetch_bases(local, L)
    while item // TILES * ROWS < token_count:
        tile, tokens = item % TILES, item // TILES * ROWS + tl.arange(0, ROWS)
        present = tokens < token_count
        rows = load_tile(inputs.x, tokens, present, tile, L.rows.plain.value_type, L.rows.hidden, COLUMNS, ENCODING)
        _, places = load_picks(inputs, tokens, present & healthy, L)
        values, scales = quantize_tile(rows, inputs.global_scale, ENCODING)
        for word in tl.static_range(tl.constexpr(L.rows.rank_words)):
            bits = route_bits(places, word)
            for index in tl.static_range(tl.constexpr(L.rows.fanout)):
                destination, hit, bits = next_destination(bits, word, index, L)
                base = base_of(local, known_bases, destination, index, L)
                row = (segment(rank, destination, L) * max_tokens + tokens).to(tl.int64)
                value_rows = base + L.values + row * L.rows.value_stride(ENCODING)
                scale_rows = base + L.side + row * L.rows.side_stride + L.rows.side_scales
                store_quantized(value_rows, scale_rows, hit, values, scales, tile, L.rows.padded, ENCODING)
        item += programs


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
    programs: tl.tensor,
    L: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """Every rank gets every token's picks: that is how it learns which rows are dead."""
    while item * ROWS < token_count:
        tokens, ranks = item * ROWS + tl.arange(0, ROWS), tl.arange(0, L.rows.rank_lanes)[None, :]
        present = tokens < token_count
        rows = (segment(rank, ranks, L) * max_tokens + tokens[:, None]).to(tl.int64)
        side_rows = tl.ravel(peer_bases(local, ranks, L) + L.side + rows * L.rows.side_stride)
        weights = load_weights(inputs.weights, tokens, present, L)
        experts, places = load_picks(inputs, tokens, present, L)
        mask = tl.ravel(present[:, None] & (ranks < L.rows.ranks) & healthy)
        store_picks(side_rows, mask, places, weights, inputs.extras, tokens, present, L)
        keep_routes(local, places, tokens, present, L)
        check_picks(local, rank, step, experts, L)
        item += programs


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
    L: tl.constexpr,
    ENCODING: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    PICK_ROWS: tl.constexpr,
    UNPACK_ROWS: tl.constexpr,
    SCALE_TILE: tl.constexpr,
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
        # Values start at the first program and picks at the last, so a small batch does both side by side.
        _send_values(
            local, rank, healthy, inputs, token_count, max_tokens, program, senders, L, ENCODING, ROWS, COLUMNS
        )
        _send_picks(
            local, rank, healthy, step, inputs, token_count, max_tokens, senders - 1 - program, senders, L, PICK_ROWS
        )
        if program == senders - 1:
            post_header(
                *(local, rank, healthy, step, format_code, global_scale, max_tokens, tag, extras_code, placement),
                token_count,
                L,
            )
        # The last sender to finish has acquired all the others' stores, and its release carries them along.
        tl.debug_barrier()
        if tl.atomic_add(state + ARRIVALS, 1, sem="acq_rel", scope="gpu") == senders - 1:
            raise_flags(flags, step, (lanes < L.rows.ranks) & healthy)
            tl.store(state + ARRIVALS, 0)
    else:
        arrived = wait_for_all_ranks(own, local, rank, step, healthy, 0, L)
        unpack(
            *(own, local, rank, own + L.side, own + L.values, expert_load, max_tokens, zero_dead_rows, arrived),
            program - senders,
            tl.num_programs(0) - senders,
            L,
            ENCODING,
            UNPACK_ROWS,
            SCALE_TILE,
        )
        if arrived & (program == tl.num_programs(0) - 1):
            check_headers(own, local, rank, step, L)
