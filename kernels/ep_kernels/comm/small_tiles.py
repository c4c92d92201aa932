"""Tile sizes for the kernels of a small step."""

import dataclasses
from typing import NamedTuple

from ep_kernels.comm.arrange import Arranging
from ep_kernels.comm.layout import LaneMap, Rows
from ep_kernels.comm.partials import PartialKind
from ep_kernels.comm.tiles import Unpacking, arranging_dispatch_job, most_grouped_tokens, picks_at_once, unpacking
from ep_kernels.numerics.encoding import Encoding
from ep_kernels.numerics.sizes import ceil_div, power_of_two_above
from ep_kernels.runtime.launch import INTERPRETER


class Sizes(NamedTuple):
    warps: int
    registers: int | None
    """As in `Tile`."""
    sent_words: int
    taken_words: int
    rows: int = 1


DISPATCH, RETURN = Sizes(1, 128, 128, 1024), Sizes(1, 72, 512, 128)
_INTERPRETED = Sizes(4, None, 2048, 2048, 32)


@dataclasses.dataclass(frozen=True)
class SmallDispatchJob:
    """A sender takes `columns` of `rows` tokens, and a receiver so many words of so many rows."""

    encoding: Encoding
    quantized: bool
    rows: int
    columns: int
    pick_rows: int
    """As in `DispatchJob`."""
    awaited_rows: int
    """Whose picks a receiver polls at once."""
    taken_rows: int
    taken_words: int
    unpacking: Unpacking
    warps: int
    registers: int | None

    @property
    def scale_words(self) -> int:
        """Of a row, in a tile of `unpacking`."""
        unit = self.encoding.scale_layout.group * self.encoding.scale_dtype.itemsize
        return ceil_div(self.unpacking.scale_units * unit, 4)

    def senders(self, rows: Rows, token_count: int, max_tokens: int) -> int:
        values = ceil_div(token_count, self.rows) * ceil_div(rows.padded, self.columns)
        return 1 + ceil_div(max_tokens, self.pick_rows) + values

    def taken_tiles(self, rows: Rows) -> int:
        """Of a row."""
        return ceil_div(rows.value_stride(self.encoding) // 4, self.taken_words)

    def taken_items(self, rows: Rows, max_tokens: int) -> int:
        return ceil_div(rows.ranks * max_tokens, self.taken_rows) * self.taken_tiles(rows)


def _columns_in(words: int, encoding: Encoding, width: int) -> int:
    return encoding.tile_columns(width, 4 * words * encoding.packing // encoding.value_dtype.itemsize)


def _posted(columns: int, encoding: Encoding, warps: int, sm: int) -> int:
    """At least 16 bytes for each thread, however short the row.

    Threads that shared a word would each store it, and the later store could come after the receiver has emptied it.
    """
    return (
        columns if sm == INTERPRETER else max(columns, 512 * warps * encoding.packing // encoding.value_dtype.itemsize)
    )


def _awaited_rows(lane: LaneMap, warps: int, sm: int) -> int:
    words = 2**16 if sm == INTERPRETER else 512 * warps
    fitting = max(1, words // power_of_two_above(lane.rows.side_scales // 4))
    return min(fitting, power_of_two_above(lane.rows.ranks * lane.small_tokens))


def dispatch_job(
    encoding: Encoding, quantized: bool, lane: LaneMap, sm: int, sizes: Sizes = DISPATCH
) -> SmallDispatchJob:
    rows, sizes = lane.rows, _INTERPRETED if sm == INTERPRETER else sizes
    columns = _columns_in(sizes.sent_words, encoding, rows.padded)
    # Many ranks' picks would overflow a lone warp.
    warps = min(16, max(sizes.warps, columns // 2048, rows.padded_ranks * rows.padded_picks // 256))
    words = min(power_of_two_above(rows.value_stride(encoding) // 4), sizes.taken_words * warps // sizes.warps)
    receiving = unpacking(encoding, rows, sm, warps, False, min(lane.small_tokens, most_grouped_tokens(rows)))
    sending = sizes.rows, _posted(columns, encoding, warps, sm), picks_at_once(rows, sm)
    taking = _awaited_rows(lane, warps, sm), sizes.rows, words
    return SmallDispatchJob(encoding, quantized, *sending, *taking, receiving, warps, sizes.registers)


def arranging_job(encoding: Encoding, quantized: bool, lane: LaneMap, sm: int) -> tuple[SmallDispatchJob, Arranging]:
    """With the tiles of a larger step. `encoding` is the batch's."""
    job, arranging, tile = arranging_dispatch_job(encoding, quantized, lane.landing, sm)
    sending = job.rows, _posted(job.columns, encoding, tile.warps, sm), job.pick_rows
    taking = _awaited_rows(lane, tile.warps, sm), 0, 0
    small = SmallDispatchJob(job.encoding, quantized, *sending, *taking, job.unpacking, tile.warps, tile.registers)
    return small, arranging


@dataclasses.dataclass(frozen=True)
class SmallReturnJob:
    partials: PartialKind
    rows: int
    pushed_columns: int
    added_columns: int
    warps: int
    registers: int | None

    def pushed_items(self, rows: Rows, max_tokens: int) -> int:
        return ceil_div(rows.ranks * max_tokens, self.rows) * ceil_div(rows.output, self.pushed_columns)

    def added_items(self, rows: Rows, token_count: int) -> int:
        return ceil_div(token_count, self.rows) * ceil_div(rows.output, self.added_columns)


def return_job(partials: PartialKind, rows: Rows, sm: int, sizes: Sizes = RETURN) -> SmallReturnJob:
    sizes, wire = _INTERPRETED if sm == INTERPRETER else sizes, rows.returned
    pushed, added = (_columns_in(words, wire, rows.output) for words in (sizes.sent_words, sizes.taken_words))
    # A program polls each rank's flag beside one of its words. With fewer words than threads, Triton may load twice.
    added = max(added, 4 * max(rows.padded_ranks, 32 * sizes.warps) // wire.value_dtype.itemsize)
    return SmallReturnJob(
        partials, sizes.rows, _posted(pushed, wire, sizes.warps, sm), added, sizes.warps, sizes.registers
    )
