"""Where everything lives in one lane: the buffers of one batch in flight. All offsets are in bytes."""

import dataclasses

import torch
import triton.language as tl

from ep_kernels.numerics.encoding import PLAIN_ELEMENTS, Encoding
from ep_kernels.numerics.sizes import ceil_div, power_of_two_above, round_up

# The int64 words that open a lane's local memory. A launch never reads a step word that it also writes.
SENDING_STEP = tl.constexpr(0)
RETURNING_STEP = tl.constexpr(1)
HALTED = tl.constexpr(2)
TIMEOUT_NS = tl.constexpr(3)
FAULT_RECORD = tl.constexpr(4)
LAST_RECORDS = tl.constexpr(5)
GLOBAL_SCALE = tl.constexpr(6)
THIS_RECORDS = tl.constexpr(7)
FAULT = tl.constexpr(16)
ARRIVALS = tl.constexpr(32)
MET = tl.constexpr(48)
STATE_WORDS = 64

# A header is these int64 fields. Ranks must agree on all but the last.
HEADER_FIELDS = ("step", "format", "global_scale", "max_tokens", "tag", "extras", "placement", "tokens")
HEADER_WORDS = tl.constexpr(len(HEADER_FIELDS))
MAX_TOKENS_FIELD = tl.constexpr(HEADER_FIELDS.index("max_tokens"))
TAG_FIELD = tl.constexpr(HEADER_FIELDS.index("tag"))
PLACEMENT_FIELD = tl.constexpr(HEADER_FIELDS.index("placement"))
TOKENS_FIELD = tl.constexpr(HEADER_FIELDS.index("tokens"))
GONE = tl.constexpr(2**62)
"""The flags of a rank that is lost, which end every wait for it, and its header but for the count of 0 tokens."""

# A placement table is two int64, its fingerprint and a mask, then rows of one int32 *place* per expert: rank, slot
# and id, or -1. A token reads the row of its index under the mask, so that an expert's copies take turns.
TABLE_START = tl.constexpr(16)
TABLE_ROWS = 64
STALE_TABLE = tl.constexpr(-1)
"""In place of the fingerprint, it faults every step that reads the table."""
NO_COPY_LEFT = tl.constexpr(-2)
"""The place of an expert that was lost with its rank. A pick of it faults the step."""
ID_MASK = tl.constexpr(0xFFF)
SLOT_SHIFT = tl.constexpr(12)
RANK_BITS, RANK_MASK = tl.constexpr(10), tl.constexpr(2**10 - 1)
"""Room for a rank wherever one is packed beside other numbers, but in a place."""

RING_DEPTH = tl.constexpr(2)

MOST_SMALL_TOKENS, MOST_SMALL_RANKS = 16, 64
MOST_LANDED_BYTES = 28 * 1024
"""For each multiprocessor. With more, polling, copying and emptying them takes longer than two fences."""
EMPTY = tl.constexpr(0xFFA5FFD3 - 2**32)
"""An int32 of a landing that nothing has arrived in. It is no place, and it is NaN in bf16, fp16 and fp32."""

MOST_KEPT_ROWS = 256
"""A step through rings with no more rows than this has buffers of its own, since allocating them would take longest."""

MOST_GROUPED_ROWS, MOST_GROUPED_SLOTS = 1024, 512
"""Of a batch whose picks are listed by slot as it arrives."""
SPARE_ZEROS = 8192


def rank_shift(ranks: int) -> int:
    """Where a place holds its rank. Past 128 ranks, the slot gives up bits."""
    return 31 - max(7, (ranks - 1).bit_length())


@dataclasses.dataclass(frozen=True)
class Rows:
    """The shapes that a lane carries.

    A token crosses as its values and a *side row*: places, weights, extras and row-major scales. A partial sum
    returns as its values, then its scales. Every part is padded to 16 bytes.
    """

    ranks: int
    experts: int
    top_k: int
    hidden: int
    padded: int
    output: int
    plain: Encoding
    returned: Encoding
    padded_ranks: int
    padded_picks: int
    rank_words: int
    fanout: int
    side_weights: int
    side_extras: int
    side_scales: int
    side_stride: int
    return_scales: int
    return_stride: int
    by_pick: bool
    """What returns is each pick's result, and not each rank's partial sum."""

    @classmethod
    def plan(
        cls,
        *,
        ranks: int,
        experts: int,
        top_k: int,
        hidden: int,
        padded: int,
        output: int,
        dtype: torch.dtype,
        returned: Encoding,
        extra_bytes: int,
        scale_bytes: int,
        by_pick: bool,
    ) -> "Rows":
        padded_picks = max(4, power_of_two_above(top_k))
        side_scales = 8 * padded_picks + round_up(extra_bytes, 16)
        return_scales = round_up(returned.value_bytes(output), 16)
        return cls(
            *(ranks, experts, top_k, hidden, padded, output, Encoding(PLAIN_ELEMENTS[dtype]), returned),
            padded_ranks=power_of_two_above(ranks),
            padded_picks=padded_picks,
            rank_words=power_of_two_above(ceil_div(ranks, 32)),
            fanout=ranks if ranks <= 8 else min(ranks, top_k, 32),
            side_weights=4 * padded_picks,
            side_extras=8 * padded_picks,
            side_scales=side_scales,
            side_stride=round_up(side_scales + scale_bytes, 32),
            return_scales=return_scales,
            return_stride=return_scales + round_up(returned.scale_bytes(output), 16),
            by_pick=by_pick,
        )

    @property
    def result_stride(self) -> int:
        """Of a row that returns. A pick's result has its router weight behind it, in a sector of its own."""
        return self.return_stride + 32 * self.by_pick

    @property
    def rank_shift(self) -> int:
        return rank_shift(self.ranks)

    @property
    def slot_mask(self) -> int:
        return (1 << self.rank_shift - SLOT_SHIFT.value) - 1

    def wire_bytes(self, encoding: Encoding) -> int:
        """Of one token on its way to one rank."""
        return self.value_stride(encoding) + self.side_bytes(encoding)

    def value_stride(self, encoding: Encoding) -> int:
        return round_up(encoding.value_bytes(self.padded), 16)

    def side_bytes(self, encoding: Encoding) -> int:
        """The part of a side row that `encoding` uses."""
        return self.side_scales + round_up(encoding.scale_bytes(self.padded), 16)

    @property
    def widest_row(self) -> int:
        return max(self.value_stride(self.plain) + self.side_stride, self.result_stride)


@dataclasses.dataclass(frozen=True)
class LaneMap:
    """Passed to kernels as one constexpr."""

    rows: Rows
    # Local memory.
    peers: int
    sent: int
    waited: int
    spare_zeros: int
    counts: int
    routes: int
    live: int
    topk_ids: int
    topk_weights: int
    local_ids: int
    source: int
    extras: int
    scales: int
    group_counts: int
    group_order: int
    kept_side: int
    kept_values: int
    kept_returns: int
    local_bytes: int
    # Peer memory: flags and headers, one per source rank, and then data.
    arrived: int
    started: int
    ready: int
    farewells: int
    voided: int
    headers: int
    posted: int
    credits: int
    records: int
    landed_values: int
    landed_sums: int
    side: int
    scale_rows: int
    values: int
    outbox: int
    rings: int
    peer_bytes: int
    channels: int = 0
    slot_bytes: int = 0
    small_tokens: int = 0
    """A step with a `max_tokens` from 1 to this is *small*, and goes through landings."""
    is_landing: bool = False
    is_only_lane: bool = True
    """If not, a kernel that waits lets no other launch early behind it: that one could crowd out another lane."""

    @property
    def pick_stride(self) -> int:
        """Side rows that came through rings are whole. An inbox keeps their scales apart, to read each part densely."""
        return (
            _record_stride(self.rows)
            if self.is_landing
            else self.rows.side_stride
            if self.channels
            else self.rows.side_scales
        )

    def scale_stride(self, encoding: Encoding) -> int:
        is_whole = self.channels or self.is_landing
        return self.pick_stride if is_whole else round_up(encoding.scale_bytes(self.rows.padded), 16)

    def small_tokens_on(self, multiprocessors: int | None) -> int:
        """For ranks that each have so many, or else a whole GPU."""
        token_bytes = min(self.rows.ranks, self.rows.top_k) * self.rows.value_stride(self.rows.plain)
        return min(self.small_tokens, MOST_LANDED_BYTES * (multiprocessors or 128) // token_bytes)

    @property
    def record_copy_bytes(self) -> int:
        return _record_copy_bytes(self.rows, self.small_tokens)

    @property
    def landing(self) -> "LaneMap":
        """With a small step's landings in place of the inbox. The headers and side rows are those of the first copy."""
        side = self.records + _header_bytes(self.rows)
        places = {"side": side, "scale_rows": side + self.rows.side_scales, "values": self.landed_values}
        return dataclasses.replace(self, headers=self.records, is_landing=True, **places)  # type: ignore[arg-type]


def _header_bytes(rows: Rows) -> int:
    return round_up(8 * HEADER_WORDS.value * rows.ranks, 128)


def _record_stride(rows: Rows) -> int:
    """A whole side row, and its notice in a sector of its own."""
    return rows.side_stride + 32


def _record_copy_bytes(rows: Rows, small_tokens: int) -> int:
    return _header_bytes(rows) + round_up(rows.ranks * small_tokens * _record_stride(rows), 128) if small_tokens else 0


def _small_tokens(rows: Rows, capacity: int) -> int:
    """A program polls a row's picks at once, and sums come back unquantized."""
    fits = rows.side_scales <= 512 and rows.returned.is_plain and not rows.by_pick and rows.ranks <= MOST_SMALL_RANKS
    return min(MOST_SMALL_TOKENS, capacity) if fits else 0


def _pack(start: int, **sizes: int) -> tuple[dict[str, int], int]:
    offsets = {}
    for name, size in sizes.items():
        # A batch's rows start where a program's tile does, so that no two programs share a block of memory.
        offsets[name] = start = round_up(start, 2048) if size and name in ("values", "outbox") else start
        start += round_up(size, 128)
    return offsets, start


def _plan(rows: Rows, capacity: int, whole_batch: bool, channels: int = 0, slot_bytes: int = 0) -> LaneMap:
    count, rings = rows.ranks * capacity, 2 * rows.ranks * channels
    picks, small_tokens = 4 * count * rows.top_k, _small_tokens(rows, capacity) if whole_batch else 0
    kept = 0 if whole_batch else min(count, MOST_KEPT_ROWS)
    local, local_bytes = _pack(
        8 * STATE_WORDS,
        peers=8 * rows.ranks,
        sent=8 * (2 + rows.by_pick) * rows.ranks,
        waited=8 * rows.ranks,
        spare_zeros=4 * SPARE_ZEROS * whole_batch,
        counts=4 * rows.ranks,
        routes=4 * capacity * rows.rank_words,
        live=count,
        topk_ids=picks,
        topk_weights=picks,
        local_ids=picks,
        source=8 * count,
        extras=count * (rows.side_scales - rows.side_extras),
        scales=round_up(count, 128) * (rows.side_stride - rows.side_scales),
        group_counts=4 * MOST_GROUPED_SLOTS * whole_batch,
        group_order=4 * min(count, MOST_GROUPED_ROWS) * rows.top_k * whole_batch,
        kept_side=kept * rows.side_stride,
        kept_values=kept * rows.value_stride(rows.plain),
        kept_returns=kept * rows.return_stride,
    )
    shared = count if whole_batch else 0
    peer, peer_bytes = _pack(
        0,
        arrived=8 * rows.ranks,
        started=8 * rows.ranks if small_tokens else 0,
        ready=8 * rows.ranks,
        farewells=8 * rows.ranks,
        voided=8,
        headers=_header_bytes(rows),
        posted=8 * rings,
        credits=8 * rings,
        records=2 * _record_copy_bytes(rows, small_tokens),
        landed_values=rows.ranks * small_tokens * rows.value_stride(rows.plain),
        landed_sums=rows.ranks * small_tokens * rows.return_stride,
        side=shared * rows.side_scales,
        scale_rows=shared * (rows.side_stride - rows.side_scales),
        values=shared * rows.value_stride(rows.plain),
        # In a return by pick, this is the room that the peers fill.
        outbox=(capacity * rows.top_k * whole_batch if rows.by_pick else shared) * rows.result_stride,
        rings=rings * RING_DEPTH.value * slot_bytes,
    )
    sizes = {"local_bytes": local_bytes, "peer_bytes": peer_bytes, "channels": channels, "slot_bytes": slot_bytes}
    return LaneMap(rows, **local, **peer, **sizes, small_tokens=small_tokens)  # type: ignore[arg-type]


def plan_inbox(rows: Rows, capacity: int) -> LaneMap:
    """Peer memory that holds a whole batch."""
    return _plan(rows, capacity, whole_batch=True)


def plan_rings(rows: Rows, capacity: int, budget: int, most_channels: int) -> LaneMap:
    """Peer memory of at most `budget` bytes, unless even one channel of one-row slots needs more."""
    smallest_slot = round_up(rows.widest_row, 128)
    slots_per_channel = 2 * rows.ranks * RING_DEPTH.value
    spare = budget - _plan(rows, capacity, False, most_channels).peer_bytes
    channels = max(1, min(most_channels, spare // (slots_per_channel * smallest_slot)))
    most_rows = capacity * (rows.top_k if rows.by_pick else 1)
    slot_bytes = min(
        spare // (slots_per_channel * channels) // 128 * 128, ceil_div(most_rows, channels) * smallest_slot
    )
    return _plan(rows, capacity, False, channels, max(slot_bytes, smallest_slot))
