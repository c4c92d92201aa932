"""Tile sizes for the transport kernels. None depends on a token count, so a new count never compiles.

Some kernels come twice: with small tiles that finish a short batch soon, and with large ones for a *long* batch.
"""

import dataclasses

from ep_kernels.comm.layout import Layout, Rows
from ep_kernels.numerics.encoding import Encoding, ceil_div, power_of_two_above, round_up
from ep_kernels.runtime.launch import INTERPRETER

# The interpreter pays for each operation and hardly for its size, so it gets few, large tiles.
_INTERPRETER_ELEMENTS = 2**16

MOST_SHORT_ROWS = 2048


@dataclasses.dataclass(frozen=True)
class Tile:
    rows: int
    columns: int
    warps: int = 4
    registers: int | None = None
    """A thread's allowance. Without one, the assembler saves registers by making loads wait for each other."""

    def count(self, rows: int, width: int) -> int:
        return ceil_div(rows, self.rows) * ceil_div(width, self.columns)


def row_tile(encoding: Encoding, width: int, sm: int, stores_per_thread: int = 1) -> Tile:
    """For kernels that move rows in `encoding`. On a GPU, rows are split so that one token fills several programs."""
    if sm == INTERPRETER:
        columns = encoding.tile_columns(width, 8192)
        return Tile(min(64, max(1, _INTERPRETER_ELEMENTS // columns)), columns)
    warps = 4 if encoding.is_plain else 2
    elements_per_store = 16 * encoding.packing // encoding.value_dtype.itemsize
    columns = encoding.tile_columns(width, 32 * warps * elements_per_store * stores_per_thread)
    return Tile(1, columns, min(16, max(warps, columns // (32 * 32 * stores_per_thread))))


def dispatch_tile(encoding: Encoding, rows: Rows, sm: int, is_long: bool) -> Tile:
    if sm == INTERPRETER or not (encoding.block > 0 or (encoding.is_plain and is_long)):
        return row_tile(encoding, rows.padded, sm)
    if encoding.is_plain:
        return dataclasses.replace(row_tile(encoding, rows.padded, sm, stores_per_thread=2), registers=72)
    # A lone warp passes its scales between threads without waiting for another. Many ranks' picks would overflow it.
    warps = 1 if rows.rank_lanes * rows.pick_lanes <= 256 else 2
    return Tile(1, encoding.tile_columns(rows.padded, 1024 * warps), warps, registers=128)


def pick_rows(rank_lanes: int, sm: int) -> int:
    """How many tokens' picks one program sends to all ranks at a time."""
    return 64 if sm == INTERPRETER else max(1, 32 // rank_lanes)


def combine_tile(encoding: Encoding, width: int, sm: int, is_long: bool) -> Tile:
    """With room for a token's partial sums from eight ranks to be on their way at once."""
    tile = row_tile(encoding, width, sm)
    if is_long and encoding.is_plain:
        # Half the threads halve the address arithmetic, which sets the pace when tokens go to few ranks.
        return dataclasses.replace(tile, warps=2, registers=128)
    return dataclasses.replace(tile, registers=64 if encoding.is_plain else 96)


@dataclasses.dataclass(frozen=True)
class Unpacking:
    """The receiver's tiles. A *unit* is one scale, or a word of four where their layout keeps those together."""

    pick_rows: int
    scale_rows: int
    scale_units: int
    scale_tiles: int
    """How many tiles a row's scales take."""
    tallies: bool
    """A tile counts its picks before it adds them to the expert load, where additions to one counter take turns."""

    def count(self, encoding: Encoding, rows: int) -> int:
        covered = round_up(rows, encoding.scale_layout.row_multiple)
        return ceil_div(rows, self.pick_rows) + ceil_div(covered, self.scale_rows) * self.scale_tiles


def unpacking(encoding: Encoding, rows: Rows, sm: int, warps: int, is_long: bool) -> Unpacking:
    units = ceil_div(encoding.scale_columns(rows.padded), encoding.scale_layout.group)
    threads = min(32 * warps, 128)
    picks, scale_bytes = (max(256, 4 * threads), 128) if is_long else (max(64, threads), threads)
    widest = 1024 if sm == INTERPRETER else scale_bytes // (encoding.scale_layout.group * encoding.scale_dtype.itemsize)
    width = min(power_of_two_above(max(units, 4)), widest)
    heights = (128, 128) if sm == INTERPRETER else (max(4, picks // rows.pick_lanes), 32)
    return Unpacking(*heights, width, ceil_div(units, width), tallies=is_long)


def ring_channels(ranks: int, sm: int) -> int:
    """The most channels worth having: about one pair per multiprocessor."""
    return 1 if sm == INTERPRETER else max(1, 128 // ranks)


@dataclasses.dataclass(frozen=True)
class RingJob:
    """The constants of one ring kernel."""

    layout: Layout
    encoding: Encoding
    returning: int
    row_bytes: int
    rows: int
    columns: int
    copy_bytes: int


def ring_job(layout: Layout, encoding: Encoding | None, sm: int) -> tuple[RingJob, int]:
    """The job and its warps: a dispatch in `encoding`, or the return if that is None."""
    rows = layout.rows
    if encoding is None:
        encoding, returning, row_bytes, width = rows.returned, 1, rows.return_stride, rows.output
    else:
        returning, row_bytes, width = 0, rows.value_stride(encoding) + rows.side_stride, rows.padded
    tile = row_tile(encoding, width, sm, stores_per_thread=8 if encoding.is_plain else 4 // encoding.packing)
    return RingJob(layout, encoding, returning, row_bytes, tile.rows, tile.columns, 16384), max(4, tile.warps)
