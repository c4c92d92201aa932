"""The way back: partial sums are put in their wire form, then each token's are added in fp32, in rank order.

In the one-sided protocol a rank reads them straight from its peers' outboxes. An outbox is free to overwrite
because every peer raises `arrived` for the next step only after its combine has ended, and the owner's experts run
after the wait for those flags.
"""

import triton
import triton.language as tl

from ep_kernels.comm.copy import load_rows
from ep_kernels.comm.faults import raise_on_all_ranks, wait_for_all_ranks
from ep_kernels.comm.layout import FAULT, HALTED, RETURNING_STEP, SENDING_STEP
from ep_kernels.comm.pack import store_quantized
from ep_kernels.comm.routing import base_of, next_destination, prefetch_bases, route_pointers, row_addresses, segment
from ep_kernels.numerics import narrow
from ep_kernels.numerics.dequantize import dequantize_tile
from ep_kernels.numerics.quantize import load_tile, quantize_tile
from ep_kernels.runtime.target import follow_previous_kernel, pointer


@triton.jit
def stage_kernel(
    local: tl.int64,
    partial: tl.int64,
    outbox: tl.int64,
    row_count: tl.int32,
    L: tl.constexpr,
    SOURCE: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Round or quantize the live rows of `partial` into the outbox."""
    follow_previous_kernel()
    WIRE: tl.constexpr = L.rows.returned
    TILES: tl.constexpr = (L.rows.output + COLUMNS - 1) // COLUMNS
    item = tl.program_id(0)
    while item // TILES * ROWS < row_count:
        tile, rows = item % TILES, (item // TILES * ROWS + tl.arange(0, ROWS)).to(tl.int64)
        live = tl.load(pointer(local + L.live, tl.int8) + rows, rows < row_count, other=0) != 0
        sums = load_tile(partial, rows, live, tile, SOURCE, L.rows.output, COLUMNS, WIRE)
        values, scales = quantize_tile(sums, 1.0, WIRE)
        targets = outbox + rows * L.rows.return_stride
        scale_rows = targets + L.rows.return_scales
        store_quantized(targets, scale_rows, live, values, scales, tile, L.rows.output, WIRE)
        item += tl.num_programs(0)


@triton.jit
def _load_partial(
    rows: tl.tensor, mask: tl.tensor, tile: tl.tensor, L: tl.constexpr, COLUMNS: tl.constexpr
) -> tl.tensor:
    WIRE: tl.constexpr = L.rows.returned
    LIMIT: tl.constexpr = L.rows.return_scales * 8 // WIRE.value_type.primitive_bitwidth
    values = load_rows(rows, mask, WIRE.value_type, tile * COLUMNS, COLUMNS, LIMIT)
    scales = values
    if WIRE.has_scales:
        N: tl.constexpr = COLUMNS // WIRE.block
        SCALES: tl.constexpr = WIRE.scale_columns(L.rows.output)
        scales = load_rows(rows + L.rows.return_scales, mask, WIRE.scale_type, tile * N, N, SCALES)
    return dequantize_tile(values, scales, WIRE)


@triton.jit
def _item_tokens(item: tl.tensor, TILES: tl.constexpr, ROWS: tl.constexpr) -> tl.tensor:
    return item // TILES * ROWS + tl.arange(0, ROWS)


@triton.jit
def combine_kernel(
    own: tl.int64,
    local: tl.int64,
    rank: tl.int32,
    returned: tl.int64,
    out: tl.int64,
    token_count: tl.int32,
    max_tokens: tl.int32,
    signal: tl.int32,
    L: tl.constexpr,
    PULL: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Sum into `out`, or fill it with NaN after a fault, and end the step.

    With `PULL` the rows come from the peers' outboxes, after a wait; `signal` first raises this rank's own `ready`.
    Otherwise an earlier launch has gathered them in `returned`.
    """
    follow_previous_kernel()
    state = pointer(local, tl.int64)
    step, healthy = tl.load(state + RETURNING_STEP), tl.load(state + FAULT) == 0
    TILES: tl.constexpr = (L.rows.output + COLUMNS - 1) // COLUMNS
    item = tl.program_id(0)
    if PULL and (item == 0) & (signal != 0):
        raise_on_all_ranks(local, rank, L.ready, step, healthy, L)
    tokens = _item_tokens(item, TILES, ROWS)
    # Each route is fetched one item ahead: the first one during the wait.
    route = tl.load(route_pointers(local, tokens, 0, L), tokens < token_count, other=0)
    if PULL:
        known_bases = prefetch_bases(local, L)
        healthy = wait_for_all_ranks(own, local, rank, step, healthy, 1, L)

    while item // TILES * ROWS < token_count:
        tile, tokens, bits = item % TILES, _item_tokens(item, TILES, ROWS), route
        item += tl.num_programs(0)
        upcoming = _item_tokens(item, TILES, ROWS)
        route = tl.load(route_pointers(local, upcoming, 0, L), upcoming < token_count, other=0)
        total = tl.zeros((ROWS, COLUMNS), tl.float32)
        for word in range(L.rows.rank_words):
            if word > 0:
                bits = tl.load(route_pointers(local, tokens, word, L), tokens < token_count, other=0)
            for index in tl.static_range(tl.constexpr(L.rows.fanout)):
                holder, hit, bits = next_destination(bits, word, index, L)
                if PULL:
                    base, run = base_of(local, known_bases, holder, index, L) + L.outbox, segment(rank, holder, L)
                else:
                    base, run = returned, segment(holder, rank, L)
                rows = row_addresses(base, run, max_tokens, tokens, L.rows.return_stride)
                total += _load_partial(rows, hit & healthy, tile, L, COLUMNS)
        sums = narrow.round_to(tl.where(healthy, total, float("nan")), L.rows.plain.value_type)
        columns = (tile * COLUMNS + tl.arange(0, COLUMNS))[None, :]
        targets = pointer(out, sums.dtype) + tokens[:, None].to(tl.int64) * L.rows.output + columns
        tl.store(targets, sums, (tokens[:, None] < token_count) & (columns < L.rows.output))

    tl.store(state + SENDING_STEP, step + 1, tl.program_id(0) == 0)
    tl.store(state + HALTED, 1, ~healthy)


@triton.jit
def ready_kernel(local: tl.int64, rank: tl.int32, L: tl.constexpr) -> None:
    """The send half of a one-sided return, on its own."""
    follow_previous_kernel()
    state = pointer(local, tl.int64)
    raise_on_all_ranks(local, rank, L.ready, tl.load(state + RETURNING_STEP), tl.load(state + FAULT) == 0, L)
