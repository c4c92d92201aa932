"""The rows that arrived, to one row for each pick, grouped by slot.

Every program counts all the picks for itself, so none waits for another and no place depends on timing. It then
gives its own run of rows their *positions* in the batch, and copies them there. A sorted batch is one *group* of
rows, and a masked batch has a group for each slot; a group's scales are laid out on their own.
"""

import dataclasses
from typing import NamedTuple

import triton
import triton.language as tl

from ep_kernels.comm.landed import Landed, await_scales, take_values
from ep_kernels.comm.layout import LaneMap
from ep_kernels.comm.unpack import Inbox, read_picks
from ep_kernels.numerics.encoding import Encoding
from ep_kernels.numerics.sizes import ceil_div, power_of_two_above, round_up
from ep_kernels.runtime.launch import INTERPRETER
from ep_kernels.runtime.target import follow_previous_kernel, or_columns, padded, pointer

SLOTS_AT_ONCE = tl.constexpr(32)
_GAP_PROGRAMS = 32
"""The fewest that clear a sorted batch's gaps, however few rows have arrived."""


class Fields(NamedTuple):
    """The addresses of a batch's tensors, as it arrived (with row-major scales) or as it is arranged.

    With no `value_rows`, only the picks have arrived.
    """

    value_rows: tl.int64
    scales: tl.int64
    global_scale: tl.int64
    topk_ids: tl.int64
    topk_weights: tl.int64
    local_ids: tl.int64
    source: tl.int64
    extras: tl.int64


class InboxFields(NamedTuple):
    """In place of the `Fields` that arrived, where the dispatch arranges rows that it has not unpacked."""

    value_rows: tl.tensor
    scales: tl.tensor
    global_scale: tl.tensor
    extras: tl.tensor
    inbox: Inbox


class LandedFields(NamedTuple):
    """`InboxFields` of a small step, whose values and scales may still be on their way."""

    value_rows: tl.tensor
    scales: tl.tensor
    global_scale: tl.tensor
    extras: tl.tensor
    inbox: Inbox
    landed: Landed


class Order(NamedTuple):
    """The rows that arrived, by source rank and token: a list of them, or else all from `first_row` on, and round."""

    rows: tl.int64
    first_row: tl.int32
    row_count: tl.int32


class Arrangement(NamedTuple):
    positions: tl.int64
    pick_positions: tl.int64
    """If wanted: the same numbers, but each in its pick's column."""
    counts: tl.int64
    offsets: tl.int64
    """None in a masked batch."""
    slots: tl.int32
    alignment: tl.int32
    group_rows: tl.int32
    zero_dead_rows: tl.int32


class Shares(NamedTuple):
    """A program takes a run of `rows`, and one tile of their values in every `parts`."""

    rows: tl.int32
    parts: tl.int32


@dataclasses.dataclass(frozen=True)
class Arranging:
    """The constants of one kernel."""

    encoding: Encoding
    value_bytes: int
    scale_columns: int
    extra_words: int
    top_k: int
    scan_rows: int
    place_rows: int
    copy_rows: int
    copy_bytes: int
    fill_rows: int
    warps: int
    whole_rows: bool
    """Then a row keeps all its picks, and gets one position, as if they were all of one slot."""
    is_long: bool = False
    """Then values leave the cache first, so that scattered scales stay until their lines are whole."""
    lane: LaneMap | None = None
    """Set if the rows are read from its inbox."""

    @classmethod
    def plan(
        cls, encoding: Encoding, width: int, extra_bytes: int, top_k: int, whole_rows: bool, sm: int, is_long: bool
    ) -> "Arranging":
        value_bytes, picks = encoding.value_bytes(width), power_of_two_above(top_k)
        sizes = (encoding, value_bytes, encoding.scale_columns(width), ceil_div(extra_bytes, 16) * 4, top_k)
        widest = power_of_two_above(value_bytes)
        if sm == INTERPRETER:
            return cls(*sizes, 256, max(4, 512 // picks), 64, min(widest, 4096), 256, 4, whole_rows)
        if not is_long:
            return cls(*sizes, max(32, 1024 // picks), max(2, 32 // picks), 2, min(widest, 8192), 32, 4, whole_rows)
        copy_bytes = min(widest, 8192)
        return cls(
            *sizes,
            max(32, 4096 // picks),
            max(1, 256 // picks),
            min(32, 32768 // copy_bytes),
            copy_bytes,
            256,
            8,
            whole_rows,
            True,
        )

    @property
    def is_small(self) -> bool:
        return self.lane is not None and self.lane.is_landing

    @property
    def padded_picks(self) -> int:
        return self.lane.rows.padded_picks if self.lane else power_of_two_above(self.top_k)

    @property
    def arrived_scales(self) -> int:
        """From one row's to the next."""
        if self.lane is None:
            return self.scale_columns
        return self.lane.scale_stride(self.encoding) * 8 // self.encoding.scale_type.primitive_bitwidth

    @property
    def arrived_extras(self) -> int:
        return self.lane.pick_stride // 4 if self.lane else self.extra_words

    def shares(
        self, arrived: int, most_programs: int, zero_dead_rows: bool, has_gaps: bool
    ) -> tuple[int, tuple[int, int]]:
        """The programs, and the fields of `Shares`."""
        share = round_up(max(1, ceil_div(arrived, most_programs)), self.copy_rows)
        runs = max(1, ceil_div(arrived, share))
        parts = max(1, min(self.copy_tiles, most_programs // runs))
        # Every program takes a part in clearing dead rows, of which there may be many more than live ones.
        clearing = most_programs if zero_dead_rows else min(most_programs, _GAP_PROGRAMS * has_gaps)
        return max(runs * parts, clearing), (share, parts)

    @property
    def row_picks(self) -> int:
        return self.top_k if self.whole_rows else 1

    @property
    def stored_columns(self) -> int:
        return round_up(self.scale_columns, self.encoding.scale_layout.group)

    @property
    def scale_tile(self) -> int:
        return min(power_of_two_above(self.stored_columns), 256)

    @property
    def copy_tiles(self) -> int:
        return ceil_div(self.value_bytes, self.copy_bytes)


@triton.jit
def _arrived_rows(order: Order, indices: tl.tensor, exists: tl.tensor) -> tl.tensor:
    turned = indices + order.first_row
    turned = tl.where(turned >= order.row_count, turned - order.row_count, turned)
    listed = tl.load(order.rows.to(tl.pointer_type(tl.int32)) + indices, exists & (order.rows != 0), other=turned)
    return listed.to(tl.int64)


@triton.jit
def _load_picks(
    address: tl.tensor, rows: tl.tensor, exists: tl.tensor, DTYPE: tl.constexpr, OTHER: tl.constexpr, JOB: tl.constexpr
) -> tl.tensor:
    picks = tl.arange(0, JOB.padded_picks)[None, :]
    pointers = pointer(address, DTYPE) + rows[:, None] * JOB.top_k + picks
    return tl.load(pointers, exists[:, None] & (picks < JOB.top_k), other=OTHER)


@triton.jit
def _picks(arrived: Fields, rows: tl.tensor, exists: tl.tensor, JOB: tl.constexpr) -> tuple[tl.tensor, ...]:
    """The slots, ids and weights of `rows`, and their sources. The compiler drops the loads that a caller ignores."""
    if JOB.lane is None:
        slots = _load_picks(arrived.local_ids, rows, exists, tl.int32, -1, JOB)
        ids = _load_picks(arrived.topk_ids, rows, exists, tl.int32, -1, JOB)
        weights = _load_picks(arrived.topk_weights, rows, exists, tl.float32, 0.0, JOB)
        sources = tl.load(pointer(arrived.source, tl.int64) + rows, exists)
    else:
        LANE: tl.constexpr = JOB.lane
        slots, ids, weights, sources = read_picks(arrived.inbox, rows.to(tl.int32), exists, LANE)  # type: ignore[attr-defined]
    return slots, ids, weights, sources


@triton.jit
def _hits(slots: tl.tensor, first_slot: tl.tensor) -> tl.tensor:
    """int32 [rows, SLOTS_AT_ONCE]: whether each row picks each slot, however often."""
    bits = or_columns(tl.where((slots & -SLOTS_AT_ONCE) == first_slot, 1 << (slots & (SLOTS_AT_ONCE - 1)), 0))
    return (bits[:, None] >> tl.arange(0, SLOTS_AT_ONCE)[None, :]) & 1


@triton.jit
def _count(
    arrived: Fields, order: Order, first_slot: tl.tensor, start: tl.tensor, JOB: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """How many rows pick each slot: of those before `start`, and of all."""
    MOST_ROWS: tl.constexpr = 2**15
    SCAN_ROWS: tl.constexpr = JOB.scan_rows
    before, total = tl.zeros((SLOTS_AT_ONCE,), tl.int32), tl.zeros((SLOTS_AT_ONCE,), tl.int32)
    first = 0
    while first < order.row_count:
        # The two counts share a word, and so one reduction, for as many rows as can't overflow a half.
        both, end = tl.zeros((SCAN_ROWS, SLOTS_AT_ONCE), tl.int32), tl.minimum(first + MOST_ROWS, order.row_count)
        while first < end:
            indices = first + tl.arange(0, JOB.scan_rows)
            rows = _arrived_rows(order, indices, indices < end)
            slots, _, _, _ = _picks(arrived, rows, indices < end, JOB)
            hits = _hits(tl.minimum(slots, 0) if JOB.whole_rows else slots, first_slot)
            both += hits * tl.where(indices < start, 0x10001, 1)[:, None]
            first += JOB.scan_rows
        summed = tl.sum(both, axis=0)
        before, total = before + ((summed >> 16) & 0xFFFF), total + (summed & 0xFFFF)
    return before, total


@triton.jit
def _place(
    arrived: Fields,
    batch: Fields,
    arrangement: Arrangement,
    rows: tl.tensor,
    exists: tl.tensor,
    first_slot: tl.tensor,
    cursors: tl.tensor,
    JOB: tl.constexpr,
) -> tl.tensor:
    """Give the rows' picks of these slots their positions, write their small fields, and advance the `cursors`."""
    local_ids, ids, weights, sources = _picks(arrived, rows, exists, JOB)
    slots = tl.minimum(local_ids, 0) if JOB.whole_rows else local_ids
    picks = tl.arange(0, JOB.padded_picks)
    # A row that names a slot again gets no second place: its first pick takes all the weight.
    same, is_earlier = slots[:, :, None] == slots[:, None, :], (picks[None, :] < picks[:, None])[None]
    kept = (slots >= 0) & (tl.max((same & is_earlier).to(tl.int32), axis=2) == 0)
    if not JOB.whole_rows:
        weights = tl.sum(tl.where(same, weights[:, None, :], 0.0), axis=2)

    hits = _hits(slots, first_slot)
    places = cursors[None, :] + tl.cumsum(hits, axis=0) - hits
    is_slot = (slots - first_slot)[:, :, None] == tl.arange(0, SLOTS_AT_ONCE)[None, None, :]
    positions = tl.sum(tl.where(is_slot, places[:, None, :], 0), axis=2)
    now = kept & ((slots & -SLOTS_AT_ONCE) == first_slot)
    cells, stored = positions, now
    if JOB.whole_rows:
        own = tl.max(tl.where(now, positions, -1), axis=1)[:, None]
        cells, stored = own.to(tl.int64) * JOB.top_k + picks[None, :], (own >= 0) & (picks[None, :] < JOB.top_k)
    tl.store(pointer(batch.topk_ids, tl.int32) + cells, ids, stored)
    tl.store(pointer(batch.local_ids, tl.int32) + cells, local_ids, stored)
    tl.store(pointer(batch.topk_weights, tl.float32) + cells, weights, stored)
    tl.store(pointer(batch.source, tl.int64) + positions, sources[:, None], now)

    # A row lists its positions first, and the picks that have none fill its list from the end.
    earlier = tl.cumsum(kept.to(tl.int32), axis=1) - kept.to(tl.int32)
    columns = tl.where(kept, earlier, JOB.top_k - 1 - (picks[None, :] - earlier))
    unplaced = ~kept & exists[:, None] & (picks[None, :] < JOB.top_k) & (first_slot == 0)
    listed = pointer(arrangement.positions, tl.int32) + rows[:, None] * JOB.top_k + columns
    tl.store(listed, tl.where(kept, positions, -1), now | unplaced)
    listed = pointer(arrangement.pick_positions, tl.int32) + rows[:, None] * JOB.top_k + picks[None, :]
    tl.store(listed, tl.where(kept, positions, -1), (now | unplaced) & (arrangement.pick_positions != 0))
    return cursors + tl.sum(hits, axis=0)


@triton.jit
def _scale_pointers(
    batch: Fields, arrangement: Arrangement, group: tl.tensor, rows: tl.tensor, columns: tl.tensor, JOB: tl.constexpr
) -> tl.tensor:
    """Of the scales at `rows` of `group`, which are [n, 1], and `columns`."""
    MULTIPLE: tl.constexpr = JOB.encoding.scale_layout.row_multiple
    size = ((arrangement.group_rows + (MULTIPLE - 1)) // MULTIPLE * MULTIPLE).to(tl.int64) * JOB.stored_columns
    offsets = JOB.encoding.scale_layout.offsets(rows.to(tl.int64), columns, arrangement.group_rows, JOB.scale_columns)
    return pointer(batch.scales, JOB.encoding.scale_type) + group * size + offsets


@triton.jit
def _first_positions(
    order: Order, arrangement: Arrangement, start: tl.tensor, end: tl.tensor, JOB: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The rows from `start` on, and the first position of each, which is -1 for a dead one."""
    indices = start + tl.arange(0, JOB.copy_rows)
    rows = _arrived_rows(order, indices, indices < end)
    return rows, tl.load(pointer(arrangement.positions, tl.int32) + rows * JOB.top_k, indices < end, other=-1)


@triton.jit
def _await_rows(arrived: Fields, rows: tl.tensor, live: tl.tensor, tile: tl.tensor, JOB: tl.constexpr) -> tl.tensor:
    """In a small step: one tile of the values, as words. After tile 0, the scales can be read too."""
    LANDING: tl.constexpr = JOB.lane
    ENCODING: tl.constexpr = JOB.encoding
    WORDS: tl.constexpr = JOB.copy_bytes // 4
    landed, healthy = arrived.landed, arrived.inbox.healthy  # type: ignore[attr-defined]
    _, words, _ = take_values(landed, healthy, rows, live, tile * WORDS, WORDS, LANDING, ENCODING)
    if ENCODING.has_scales:
        SCALES: tl.constexpr = padded((LANDING.rows.side_bytes(ENCODING) - LANDING.rows.side_scales) // 4)
        await_scales(landed, healthy, rows, live & (tile == 0), 0, SCALES, LANDING, ENCODING)
        tl.debug_barrier()
    return words


@triton.jit
def _copy(
    arrived: Fields,
    batch: Fields,
    arrangement: Arrangement,
    rows: tl.tensor,
    positions: tl.tensor,
    tile: tl.tensor,
    JOB: tl.constexpr,
) -> None:
    """Copy one tile of each live row to `positions`, and then to its further ones. Tile 0 takes the rest along."""
    listed, exists = pointer(arrangement.positions, tl.int32) + rows * JOB.top_k, positions >= 0
    live = exists[:, None]
    EVICTION: tl.constexpr = "evict_first" if JOB.is_long else ""
    UNIT: tl.constexpr = 4 if JOB.is_small else 1
    columns = (tile * (JOB.copy_bytes // UNIT) + tl.arange(0, JOB.copy_bytes // UNIT))[None, :]
    if JOB.is_small:
        values = _await_rows(arrived, rows.to(tl.int32), exists, tile, JOB)
    else:
        sources = pointer(arrived.value_rows, tl.uint8) + rows[:, None] * JOB.value_bytes + columns
        values = tl.load(sources, live & (columns < JOB.value_bytes), eviction_policy=EVICTION)
    if JOB.scale_columns > 0:
        scale_rows = pointer(arrived.scales, JOB.encoding.scale_type) + rows[:, None] * JOB.arrived_scales
        scale_columns = tl.arange(0, JOB.scale_tile)[None, :]
        scales = tl.load(scale_rows + scale_columns, live & (scale_columns < JOB.scale_columns) & (tile == 0), other=0)
    pick = 1
    while tl.max(positions, axis=0) >= 0:
        here, wanted = positions[:, None], (positions >= 0)[:, None]
        positions = tl.load(listed + pick, exists & (pick < JOB.top_k), other=-1)
        pick += 1
        targets = pointer(batch.value_rows, values.dtype) + here.to(tl.int64) * (JOB.value_bytes // UNIT) + columns
        tl.store(targets, values, wanted & (columns < JOB.value_bytes // UNIT), eviction_policy=EVICTION)
        wanted = wanted & (tile == 0)
        if JOB.scale_columns > 0:
            group = (here.to(tl.uint32) // arrangement.group_rows.to(tl.uint32)).to(tl.int32)
            row = here - group * arrangement.group_rows
            front = _scale_pointers(batch, arrangement, group, row, scale_columns, JOB)
            tl.store(front, scales, wanted & (scale_columns < JOB.stored_columns))
            for first in range(JOB.scale_tile, JOB.stored_columns, JOB.scale_tile):
                further = first + scale_columns
                rest = tl.load(scale_rows + further, wanted & (further < JOB.scale_columns), other=0)
                back = _scale_pointers(batch, arrangement, group, row, further, JOB)
                tl.store(back, rest, wanted & (further < JOB.stored_columns))
        if JOB.extra_words > 0:
            words = tl.arange(0, padded(JOB.extra_words))[None, :]
            wanted = wanted & (words < JOB.extra_words) & (batch.extras != 0)
            extras = tl.load(pointer(arrived.extras, tl.int32) + rows[:, None] * JOB.arrived_extras + words, wanted)
            tl.store(pointer(batch.extras, tl.int32) + here.to(tl.int64) * JOB.extra_words + words, extras, wanted)


@triton.jit
def _kill(
    batch: Fields,
    arrangement: Arrangement,
    group: tl.tensor,
    first: tl.tensor,
    end: tl.tensor,
    step: tl.tensor,
    JOB: tl.constexpr,
) -> None:
    """Make dead rows of every `step`-th tile from `first` to `end`. Rows past the group's own only have scales."""
    while first < end:
        rows = first + tl.arange(0, JOB.fill_rows)
        positions = group.to(tl.int64) * arrangement.group_rows + rows
        exists = (rows < end) & (rows < arrangement.group_rows)
        for pick in range(JOB.row_picks):
            cells = positions * JOB.row_picks + pick
            tl.store(pointer(batch.topk_ids, tl.int32) + cells, -1, exists)
            tl.store(pointer(batch.local_ids, tl.int32) + cells, -1, exists)
            tl.store(pointer(batch.topk_weights, tl.float32) + cells, 0.0, exists)
        tl.store(pointer(batch.source, tl.int64) + positions, -1, exists)
        columns = tl.arange(0, 4)[None, :]
        for column in range(0, JOB.stored_columns, 4):
            scales = _scale_pointers(batch, arrangement, group, rows[:, None], column + columns, JOB)
            tl.store(scales, 0, (rows < end)[:, None] & (column + columns < JOB.stored_columns))
        for word in range(0, JOB.extra_words, 4):
            extras = pointer(batch.extras, tl.int32) + positions[:, None] * JOB.extra_words + word + columns
            tl.store(extras, 0, exists[:, None] & (batch.extras != 0))
        if arrangement.zero_dead_rows != 0:
            offsets = tl.arange(0, 64)[None, :]
            for byte in range(0, JOB.value_bytes, 64):
                values = pointer(batch.value_rows, tl.uint8) + positions[:, None] * JOB.value_bytes + byte + offsets
                tl.store(values, 0, exists[:, None] & (byte + offsets < JOB.value_bytes))
        first += step * JOB.fill_rows


@triton.jit
def _kill_spare_rows(
    batch: Fields,
    arrangement: Arrangement,
    used: tl.tensor,
    program: tl.tensor,
    programs: tl.tensor,
    gave_up: tl.tensor,
    JOB: tl.constexpr,
) -> None:
    """Each slot's spare rows are one *gap*. A sorted batch has a last one past the `used` rows, for all to share.

    A program that `gave_up` its wait kills every row. Another may have counted on it for rows that it never placed.
    """
    program, programs = tl.where(gave_up, 0, program), tl.where(gave_up, 1, programs)
    MULTIPLE: tl.constexpr = JOB.encoding.scale_layout.row_multiple
    padded_rows, is_sorted = (arrangement.group_rows + (MULTIPLE - 1)) // MULTIPLE * MULTIPLE, arrangement.offsets != 0
    helpers = tl.maximum(programs // tl.maximum(arrangement.slots, 1), 1)
    item = tl.where(is_sorted & (arrangement.alignment == 1), arrangement.slots * helpers + program, program)
    while item < arrangement.slots * helpers + tl.where(is_sorted, programs, 0):
        is_last = item >= arrangement.slots * helpers
        slot, turn = item // helpers, tl.where(is_last, item - arrangement.slots * helpers, item % helpers)
        count = tl.load(pointer(arrangement.counts, tl.int32) + slot, ~is_last & ~gave_up, other=0)
        start = tl.load(pointer(arrangement.offsets, tl.int32) + slot, is_sorted & ~is_last, other=0)
        end = tl.where(
            is_sorted & ~is_last, start + tl.cdiv(count, arrangement.alignment) * arrangement.alignment, padded_rows
        )
        first = tl.where(is_last, used, start + count) + turn * JOB.fill_rows
        _kill(batch, arrangement, tl.where(is_sorted, 0, slot), first, end, tl.where(is_last, programs, helpers), JOB)
        item += programs


@triton.jit
def arrange(
    arrived: Fields,
    order: Order,
    batch: Fields,
    arrangement: Arrangement,
    shares: Shares,
    program: tl.tensor,
    programs: tl.tensor,
    JOB: tl.constexpr,
) -> None:
    """Programs that share a run of rows write the same numbers to the same places, and so do all for the counts."""
    is_sorted = arrangement.offsets != 0
    start = tl.minimum(program // shares.parts * shares.rows, order.row_count)
    end = tl.minimum(start + shares.rows, order.row_count)
    if JOB.encoding.has_global_scale:
        scale = tl.load(arrived.global_scale.to(tl.pointer_type(tl.float32)))
        tl.store(pointer(batch.global_scale, tl.float32), scale, program == 0)

    first_slot, used = 0, 0
    while first_slot < tl.maximum(arrangement.slots, 1):
        slots = first_slot + tl.arange(0, SLOTS_AT_ONCE)
        before, counts = _count(arrived, order, first_slot, start, JOB)
        tl.store(pointer(arrangement.counts, tl.int32) + slots, counts, slots < arrangement.slots)
        starts = slots * arrangement.group_rows
        if is_sorted:
            sizes = tl.cdiv(counts, arrangement.alignment) * arrangement.alignment
            starts = used + tl.cumsum(sizes, axis=0) - sizes
            used += tl.sum(sizes, axis=0)
            tl.store(pointer(arrangement.offsets, tl.int32) + slots, starts, slots < arrangement.slots)
        cursors, first = starts + before, start
        while first < end:
            indices = first + tl.arange(0, JOB.place_rows)
            rows = _arrived_rows(order, indices, indices < end)
            cursors = _place(arrived, batch, arrangement, rows, indices < end, first_slot, cursors, JOB)
            first += JOB.place_rows
        first_slot += SLOTS_AT_ONCE
    tl.store(pointer(arrangement.offsets, tl.int32) + arrangement.slots, used, is_sorted)
    # From here on a thread reads what others of its program have written.
    tl.debug_barrier()

    end = tl.where(arrived.value_rows != 0, end, start)
    # Positions are fetched one turn ahead, so that the values needn't wait for them.
    next_rows, next_positions = _first_positions(order, arrangement, start, end, JOB)
    while start < end:
        copied, positions, tile = next_rows, next_positions, program % shares.parts
        start += JOB.copy_rows
        next_rows, next_positions = _first_positions(order, arrangement, start, end, JOB)
        while tile < JOB.copy_tiles:
            _copy(arrived, batch, arrangement, copied, positions, tile, JOB)
            tile += shares.parts
    gave_up = program < 0 if JOB.lane is None else ~arrived.inbox.healthy  # type: ignore[attr-defined]
    if is_sorted | (arrangement.zero_dead_rows != 0) | gave_up:
        _kill_spare_rows(batch, arrangement, used, program, programs, gave_up, JOB)


@triton.jit
def arrange_kernel(
    arrived: Fields, order: Order, batch: Fields, arrangement: Arrangement, shares: Shares, JOB: tl.constexpr
) -> None:
    follow_previous_kernel()
    arrange(arrived, order, batch, arrangement, shares, tl.program_id(0), tl.num_programs(0), JOB)
