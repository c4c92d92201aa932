"""The receiver's part: side rows become the batch's ids, weights, sources, extras and laid-out scales."""

from typing import NamedTuple

import triton
import triton.language as tl

from ep_kernels.comm.arguments import Unpack
from ep_kernels.comm.copy import load_rows
from ep_kernels.comm.grouping import group_picks, tile_rows
from ep_kernels.comm.layout import (
    HEADER_WORDS,
    ID_MASK,
    MAX_TOKENS_FIELD,
    PLACEMENT_FIELD,
    SLOT_SHIFT,
    TAG_FIELD,
    TOKENS_FIELD,
)
from ep_kernels.runtime.target import padded, pointer


class Inbox(NamedTuple):
    """What has arrived, and on which rank."""

    own: tl.tensor
    local: tl.tensor
    rank: tl.tensor
    side: tl.tensor
    scale_rows: tl.tensor
    value_rows: tl.tensor
    max_tokens: tl.tensor
    healthy: tl.tensor


@triton.jit
def _origins(inbox: Inbox, rows: tl.tensor, LANE: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The rank and the token of each row."""
    run = rows.to(tl.uint32) // inbox.max_tokens.to(tl.uint32)
    return ((run + inbox.rank) % LANE.rows.ranks).to(tl.int32), rows - run.to(tl.int32) * inbox.max_tokens


@triton.jit
def _fresh_tokens(inbox: Inbox, sources: tl.tensor, LANE: tl.constexpr) -> tl.tensor:
    """The token count of each of `sources`. A rank that disagrees has none: its picks may not fit the batch."""
    theirs = pointer(inbox.own + LANE.headers, tl.int64) + sources * HEADER_WORDS
    ours = pointer(inbox.own + LANE.headers, tl.int64) + inbox.rank * HEADER_WORDS
    count, their_max = tl.load(theirs + TOKENS_FIELD), tl.load(theirs + MAX_TOKENS_FIELD)
    their_placement, our_placement = tl.load(theirs + PLACEMENT_FIELD), tl.load(ours + PLACEMENT_FIELD)
    agrees = (their_placement == our_placement) & (tl.load(theirs + TAG_FIELD) == tl.load(ours + TAG_FIELD))
    return tl.where((their_max == inbox.max_tokens) & agrees, count.to(tl.int32), 0)


@triton.jit
def _load_places(inbox: Inbox, rows: tl.tensor, exists: tl.tensor, LANE: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The places of `rows`, and which of them this rank serves in this step.

    No load here depends on another, so they share one trip to memory with the caller's.
    """
    PICKS: tl.constexpr = LANE.rows.padded_picks
    sources, tokens = _origins(inbox, rows, LANE)
    places = load_rows(inbox.side + rows.to(tl.int64) * LANE.pick_stride, exists, tl.int32, 0, PICKS, PICKS)
    fresh = inbox.healthy & exists & (tokens < _fresh_tokens(inbox, sources, LANE))
    return places, fresh[:, None] & ((places >> LANE.rows.rank_shift) == inbox.rank)


@triton.jit
def read_picks(inbox: Inbox, rows: tl.tensor, exists: tl.tensor, LANE: tl.constexpr) -> tuple[tl.tensor, ...]:
    """The slots, ids and weights of `rows`, and their sources. A pick of another rank's has -1, -1 and 0."""
    PICKS: tl.constexpr = LANE.rows.padded_picks
    side_rows = inbox.side + rows.to(tl.int64) * LANE.pick_stride
    weights = load_rows(side_rows + LANE.rows.side_weights, exists, tl.float32, 0, PICKS, PICKS)
    places, served = _load_places(inbox, rows, exists, LANE)
    slots = tl.where(served, (places >> SLOT_SHIFT) & LANE.rows.slot_mask, -1)
    sources, tokens = _origins(inbox, rows, LANE)
    origins = sources.to(tl.int64) | (tokens.to(tl.int64) << 32)
    return slots, tl.where(served, places & ID_MASK, -1), tl.where(served, weights, 0.0), origins


@triton.jit
def _zero_rows(values: tl.tensor, rows: tl.tensor, mask: tl.tensor, STRIDE: tl.constexpr) -> None:
    words = tl.arange(0, 128)[None, :]
    for first in range(0, STRIDE // 4, 128):
        targets = pointer(values, tl.int32) + rows[:, None] * (STRIDE // 4) + first + words
        tl.store(targets, 0, mask[:, None] & (first + words < STRIDE // 4))


@triton.jit
def count_load(
    expert_load: tl.tensor, ids: tl.tensor, served: tl.tensor, LANE: tl.constexpr, TALLIES: tl.constexpr
) -> None:
    counters = pointer(expert_load, tl.int64)
    if not TALLIES:
        tl.atomic_add(counters + ids, 1, served, sem="relaxed")
    else:
        BINS: tl.constexpr = 256
        ids = tl.ravel(tl.where(served, ids, -1))
        for first in range(0, LANE.rows.experts, BINS):
            counts = tl.histogram((ids - first) & (BINS - 1), BINS, (ids >= first) & (ids < first + BINS))
            tl.atomic_add(counters + first + tl.arange(0, BINS), counts.to(tl.int64), counts > 0, sem="relaxed")


@triton.jit
def _unpack_picks(
    inbox: Inbox,
    options: Unpack,
    item: tl.tensor,
    LANE: tl.constexpr,
    ENCODING: tl.constexpr,
    UNPACKING: tl.constexpr,
) -> None:
    local, index = inbox.local, item * UNPACKING.pick_rows + tl.arange(0, UNPACKING.pick_rows)
    exists, rows = index < LANE.rows.ranks * inbox.max_tokens, index.to(tl.int64)
    side_rows = inbox.side + rows * LANE.pick_stride
    PICKS: tl.constexpr = LANE.rows.padded_picks
    slots, ids, weights, origins = read_picks(inbox, index, exists, LANE)

    picks = tl.arange(0, PICKS)[None, :]
    offsets, mask = rows[:, None] * LANE.rows.top_k + picks, exists[:, None] & (picks < LANE.rows.top_k)
    tl.store(pointer(local + LANE.topk_ids, tl.int32) + offsets, ids, mask)
    tl.store(pointer(local + LANE.local_ids, tl.int32) + offsets, slots, mask)
    tl.store(pointer(local + LANE.topk_weights, tl.float32) + offsets, weights, mask)
    count_load(options.expert_load, ids, ids >= 0, LANE, UNPACKING.tallies)

    live = tl.max(ids, axis=1) >= 0
    tl.store(pointer(local + LANE.source, tl.int64) + rows, tl.where(live, origins, -1), exists)
    tl.store(pointer(local + LANE.live, tl.int8) + rows, live.to(tl.int8), exists)
    WORDS: tl.constexpr = (LANE.rows.side_scales - LANE.rows.side_extras) // 4
    if WORDS > 0:
        extras = load_rows(side_rows + LANE.rows.side_extras, live, tl.int32, 0, padded(WORDS), WORDS)
        words = tl.arange(0, extras.shape[1])[None, :]
        targets = pointer(local + LANE.extras, tl.int32) + rows[:, None] * WORDS + words
        tl.store(targets, extras, exists[:, None] & (words < WORDS))
    if options.zero_dead_rows != 0:
        _zero_rows(inbox.value_rows, rows, exists & ~live, LANE.rows.value_stride(ENCODING))


@triton.jit
def _unpack_scales(
    inbox: Inbox, item: tl.tensor, LANE: tl.constexpr, ENCODING: tl.constexpr, UNPACKING: tl.constexpr
) -> None:
    """Scales move in units, and rows in the order that the layout stores them, so that a tile fills whole lines."""
    GROUP: tl.constexpr = ENCODING.scale_layout.group
    MULTIPLE: tl.constexpr = ENCODING.scale_layout.row_multiple
    DTYPE: tl.constexpr = tl.int32 if GROUP > 1 else ENCODING.scale_type
    COLUMNS: tl.constexpr = ENCODING.scale_columns(LANE.rows.padded)
    STORED: tl.constexpr = (LANE.rows.side_bytes(ENCODING) - LANE.rows.side_scales) * 8 // DTYPE.primitive_bitwidth
    first_position, first = (
        item // UNPACKING.scale_tiles * UNPACKING.scale_rows,
        item % UNPACKING.scale_tiles * UNPACKING.scale_units,
    )
    positions, row_count = first_position + tl.arange(0, UNPACKING.scale_rows), LANE.rows.ranks * inbox.max_tokens
    rows = ENCODING.scale_layout.row_at(positions)
    exists = rows < row_count
    scale_rows = inbox.scale_rows + rows.to(tl.int64) * LANE.scale_stride(ENCODING)
    scales = load_rows(scale_rows, exists, DTYPE, first, UNPACKING.scale_units, STORED)
    _, served = _load_places(inbox, rows, exists, LANE)
    scales = tl.where(tl.max(served.to(tl.int32), axis=1)[:, None] != 0, scales, 0).to(DTYPE)

    target, units = pointer(inbox.local + LANE.scales, DTYPE), first + tl.arange(0, UNPACKING.scale_units)
    if GROUP > 1 and ENCODING.amax_floor > 0:
        # The sender's scales past the last column are those of zeros, which a floor makes other than zero.
        scales = tl.where(units[None, :] == COLUMNS // GROUP, scales & ((1 << 8 * (COLUMNS % GROUP)) - 1), scales)
    if ENCODING.scale_layout.runs_down:
        first_row = ENCODING.scale_layout.row_at(first_position).to(tl.int64)
        starts = ENCODING.scale_layout.offsets(first_row, GROUP * units, row_count, COLUMNS) >> (GROUP // 2)
        offsets = tl.multiple_of(starts, 4)[:, None] + tl.arange(0, UNPACKING.scale_rows)
        mask = GROUP * units[:, None] < COLUMNS
        if MULTIPLE < UNPACKING.scale_rows:
            mask = mask & (positions[None, :] < (row_count + (MULTIPLE - 1)) // MULTIPLE * MULTIPLE)
        tl.store(target + offsets, tl.trans(scales), mask)
    else:
        offsets = ENCODING.scale_layout.offsets(rows.to(tl.int64)[:, None], units[None, :], row_count, COLUMNS)
        tl.store(target + offsets, scales, exists[:, None] & (units[None, :] < COLUMNS))


@triton.jit
def _group_picks(inbox: Inbox, slot: tl.tensor, LANE: tl.constexpr, UNPACKING: tl.constexpr) -> None:
    runs, _ = tile_rows(LANE, UNPACKING)
    counts = tl.where(inbox.healthy, _fresh_tokens(inbox, (runs + inbox.rank) % LANE.rows.ranks, LANE), 0)
    group_picks(inbox.local, inbox.side, inbox.rank, slot, inbox.max_tokens, counts, LANE, UNPACKING)


@triton.jit
def unpack_items(row_count: tl.tensor, ENCODING: tl.constexpr, UNPACKING: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The tiles of picks, and those of scales."""
    covered = (row_count + (ENCODING.scale_layout.row_multiple - 1)) & -ENCODING.scale_layout.row_multiple
    scale_items = (covered + (UNPACKING.scale_rows - 1)) // UNPACKING.scale_rows * UNPACKING.scale_tiles
    return (row_count + (UNPACKING.pick_rows - 1)) // UNPACKING.pick_rows, scale_items


@triton.jit
def unpack(
    inbox: Inbox,
    options: Unpack,
    item: tl.tensor,
    programs: tl.tensor,
    LANE: tl.constexpr,
    ENCODING: tl.constexpr,
    UNPACKING: tl.constexpr,
) -> tl.tensor:
    """One program's share of the batch: tiles of picks, of scales, and slots to group. After a fault every row is dead.

    Returns the item that would come next.
    """
    pick_items, scale_items = unpack_items(LANE.rows.ranks * inbox.max_tokens, ENCODING, UNPACKING)
    while item < pick_items:
        _unpack_picks(inbox, options, item, LANE, ENCODING, UNPACKING)
        item += programs
    if ENCODING.has_scales:
        while item < pick_items + scale_items:
            _unpack_scales(inbox, item - pick_items, LANE, ENCODING, UNPACKING)
            item += programs
    if UNPACKING.group_tokens > 0:
        while item < pick_items + scale_items + options.grouped_slots:
            _group_picks(inbox, item - pick_items - scale_items, LANE, UNPACKING)
            item += programs
    return item
