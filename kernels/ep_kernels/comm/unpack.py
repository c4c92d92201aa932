"""The receiver's part: side rows become the batch's ids, weights, sources, extras and laid-out scales."""

import triton
import triton.language as tl

from ep_kernels.comm.copy import load_rows
from ep_kernels.comm.layout import (
    FAULT,
    HEADER_WORDS,
    ID_MASK,
    MAX_TOKENS_FIELD,
    PLACEMENT_FIELD,
    RANK_SHIFT,
    SLOT_SHIFT,
    TOKENS_FIELD,
)
from ep_kernels.scale_layout import scale_offsets
from ep_kernels.target import follow_previous_kernel, pointer


@triton.jit
def _tile_rows(tile: tl.tensor, ENCODING: tl.constexpr, ROWS: tl.constexpr) -> tl.tensor:
    rows = tile * ROWS + tl.arange(0, ROWS)
    if ENCODING.swizzled:
        # Visit rows in the order that their scales are stored, so that neighbouring threads fill whole sectors.
        rows = (rows & -128) + (rows & 3) * 32 + ((rows & 127) >> 2)
    return rows


@triton.jit
def _load_scales(
    side_rows: tl.tensor, mask: tl.tensor, first: tl.tensor, L: tl.constexpr, ENCODING: tl.constexpr, N: tl.constexpr
) -> tl.tensor:
    """Swizzled scales move as words: the four columns of a word stay together."""
    DTYPE: tl.constexpr = tl.int32 if ENCODING.swizzled else ENCODING.scale_type
    LIMIT: tl.constexpr = (L.rows.side_bytes(ENCODING) - L.rows.side_scales) * 8 // DTYPE.primitive_bitwidth
    return load_rows(side_rows + L.rows.side_scales, mask, DTYPE, first, N, LIMIT)


@triton.jit
def _store_scales(
    local: tl.tensor,
    scales: tl.tensor,
    rows: tl.tensor,
    exists: tl.tensor,
    first: tl.tensor,
    L: tl.constexpr,
    ENCODING: tl.constexpr,
) -> None:
    COLUMNS: tl.constexpr = ENCODING.scale_columns(L.rows.padded)
    columns = first + tl.arange(0, scales.shape[1])
    target = pointer(local + L.scales, scales.dtype)
    if ENCODING.swizzled:
        offsets = scale_offsets(rows[None, :], 4 * columns[:, None], COLUMNS, ENCODING) >> 2
        tl.store(target + offsets, tl.trans(scales), 4 * columns[:, None] < COLUMNS)
    else:
        offsets = scale_offsets(rows[:, None], columns[None, :], COLUMNS, ENCODING)
        tl.store(target + offsets, scales, exists[:, None] & (columns[None, :] < COLUMNS))


@triton.jit
def _zero_rows(values: tl.tensor, rows: tl.tensor, mask: tl.tensor, STRIDE: tl.constexpr) -> None:
    words = tl.arange(0, 128)[None, :]
    for first in range(0, STRIDE // 4, 128):
        targets = pointer(values, tl.int32) + rows[:, None] * (STRIDE // 4) + first + words
        tl.store(targets, 0, mask[:, None] & (first + words < STRIDE // 4))


@triton.jit
def _unpack_tile(
    own: tl.tensor,
    local: tl.tensor,
    rank: tl.tensor,
    side: tl.tensor,
    values: tl.tensor,
    expert_load: tl.tensor,
    max_tokens: tl.tensor,
    zero_dead_rows: tl.tensor,
    healthy: tl.tensor,
    tile: tl.tensor,
    L: tl.constexpr,
    ENCODING: tl.constexpr,
    ROWS: tl.constexpr,
    SCALE_TILE: tl.constexpr,
) -> None:
    index = _tile_rows(tile, ENCODING, ROWS)
    exists = index < L.rows.ranks * max_tokens
    tokens, sources = index % max_tokens, (index // max_tokens + rank) % L.rows.ranks
    rows = index.to(tl.int64)
    side_rows = side + rows * L.rows.side_stride

    # No load here depends on another, so they share one trip to memory. What is stale is dropped below.
    theirs = pointer(own + L.headers, tl.int64) + sources * HEADER_WORDS
    ours = pointer(own + L.headers, tl.int64) + rank * HEADER_WORDS
    count, their_max = tl.load(theirs + TOKENS_FIELD), tl.load(theirs + MAX_TOKENS_FIELD)
    their_placement, our_placement = tl.load(theirs + PLACEMENT_FIELD), tl.load(ours + PLACEMENT_FIELD)
    PICKS: tl.constexpr = L.rows.pick_lanes
    places = load_rows(side_rows, exists, tl.int32, 0, PICKS, PICKS)
    weights = load_rows(side_rows + L.rows.side_weights, exists, tl.float32, 0, PICKS, PICKS)
    if ENCODING.has_scales:
        scales = _load_scales(side_rows, exists, 0, L, ENCODING, SCALE_TILE)

    # Rows from a rank that disagrees are dead, so that the experts never index with its slots.
    fresh = healthy & exists & (tokens < count) & (their_max == max_tokens) & (their_placement == our_placement)
    served = fresh[:, None] & ((places >> RANK_SHIFT) == rank)
    live = tl.max(served.to(tl.int32), axis=1) != 0
    picks = tl.arange(0, PICKS)[None, :]
    offsets, mask = rows[:, None] * L.rows.top_k + picks, exists[:, None] & (picks < L.rows.top_k)
    tl.store(pointer(local + L.topk_ids, tl.int32) + offsets, tl.where(served, places & ID_MASK, -1), mask)
    slots = tl.where(served, (places >> SLOT_SHIFT) & ID_MASK, -1)
    tl.store(pointer(local + L.local_ids, tl.int32) + offsets, slots, mask)
    tl.store(pointer(local + L.topk_weights, tl.float32) + offsets, tl.where(served, weights, 0.0), mask)
    tl.store(pointer(local + L.source, tl.int32) + 2 * rows, tl.where(live, sources, -1), exists)
    tl.store(pointer(local + L.source, tl.int32) + 2 * rows + 1, tl.where(live, tokens, -1), exists)
    tl.store(pointer(local + L.live, tl.int8) + rows, live.to(tl.int8), exists)
    tl.atomic_add(pointer(expert_load, tl.int64) + (places & ID_MASK), 1, served, sem="relaxed")

    if ENCODING.has_scales:
        _store_scales(local, tl.where(live[:, None], scales, 0).to(scales.dtype), rows, exists, 0, L, ENCODING)
        UNITS: tl.constexpr = (ENCODING.scale_columns(L.rows.padded) + 3 * ENCODING.swizzled) >> 2 * ENCODING.swizzled
        for first in range(SCALE_TILE, UNITS, SCALE_TILE):
            more = _load_scales(side_rows, live, first, L, ENCODING, SCALE_TILE)
            _store_scales(local, more, rows, exists, first, L, ENCODING)
    WORDS: tl.constexpr = (L.rows.side_scales - L.rows.side_extras) // 4
    if WORDS > 0:
        extras = load_rows(side_rows + L.rows.side_extras, live, tl.int32, 0, triton.next_power_of_2(WORDS), WORDS)
        words = tl.arange(0, extras.shape[1])[None, :]
        targets = pointer(local + L.extras, tl.int32) + rows[:, None] * WORDS + words
        tl.store(targets, extras, exists[:, None] & (words < WORDS))
    if zero_dead_rows != 0:
        _zero_rows(values, rows, exists & ~live, L.rows.value_stride(ENCODING))


@triton.jit
def unpack(
    own: tl.tensor,
    local: tl.tensor,
    rank: tl.tensor,
    side: tl.tensor,
    values: tl.tensor,
    expert_load: tl.tensor,
    max_tokens: tl.tensor,
    zero_dead_rows: tl.tensor,
    healthy: tl.tensor,
    program: tl.tensor,
    programs: tl.tensor,
    L: tl.constexpr,
    ENCODING: tl.constexpr,
    ROWS: tl.constexpr,
    SCALE_TILE: tl.constexpr,
) -> None:
    """This program's share of the batch. After a fault every row is dead."""
    covered = L.rows.ranks * max_tokens
    if ENCODING.swizzled:
        covered = (covered + 127) & -128
    while program * ROWS < covered:
        _unpack_tile(
            *(own, local, rank, side, values, expert_load, max_tokens, zero_dead_rows, healthy, program),
            L,
            ENCODING,
            ROWS,
            SCALE_TILE,
        )
        program += programs


@triton.jit
def unpack_kernel(
    own: tl.int64,
    local: tl.int64,
    rank: tl.int32,
    side: tl.int64,
    values: tl.int64,
    expert_load: tl.int64,
    max_tokens: tl.int32,
    zero_dead_rows: tl.int32,
    L: tl.constexpr,
    ENCODING: tl.constexpr,
    ROWS: tl.constexpr,
    SCALE_TILE: tl.constexpr,
) -> None:
    """`unpack` for rows that an earlier launch has brought in."""
    follow_previous_kernel()
    healthy = tl.load(pointer(local, tl.int64) + FAULT) == 0
    unpack(
        *(own, local, rank, side, values, expert_load, max_tokens, zero_dead_rows, healthy),
        tl.program_id(0),
        tl.num_programs(0),
        L,
        ENCODING,
        ROWS,
        SCALE_TILE,
    )
