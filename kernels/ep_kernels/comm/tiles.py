"""Tile sizes for the transport kernels. None depends on a token count, so a new count never compiles.

Some kernels come twice: with small tiles that finish a short batch soon, and with large ones for a *long* batch.
"""

import dataclasses

import torch
import triton.language as tl

from ep_kernels.comm.arrange import Arranging
from ep_kernels.comm.layout import MOST_GROUPED_ROWS, LaneMap, Rows
from ep_kernels.comm.partials import PartialKind
from ep_kernels.numerics.encoding import TRITON_TYPES, Encoding
from ep_kernels.numerics.sizes import ceil_div, power_of_two_above, round_up
from ep_kernels.picks.grouping import MOST_MARKED_TILES
from ep_kernels.runtime.launch import INTERPRETER

# The interpreter pays for each operation and hardly for its size, so it gets few, large tiles.
_INTERPRETER_ELEMENTS = 2**16

MOST_SHORT_ROWS = 2048
MOST_DECODE_ROWS = 256
"""Up to here, a one-sided dispatch also arranges its batch, and the return adds up the picks, each in one launch."""


@dataclasses.dataclass(frozen=True)
class Tile:
    rows: int
    columns: int
    warps: int = 4
    registers: int | None = None
    """A thread's allowance. Without one, the assembler saves registers by making loads wait for each other."""

    def count(self, rows: int, width: int) -> int:
        return ceil_div(rows, self.rows) * ceil_div(width, self.columns)

    def widened(self, sm: int) -> "Tile":
        """With more rows, for a program that has a multiprocessor to itself."""
        if sm == INTERPRETER:
            return self
        warps = 32 if self.registers and self.registers <= 64 else 16
        return Tile(self.rows * warps // self.warps, self.columns, warps, 2048 // warps)


def row_tile(encoding: Encoding, width: int, sm: int, stores_per_thread: int = 1) -> Tile:
    """For kernels that move rows in `encoding`. On a GPU, rows are split so that one token fills several programs."""
    if sm == INTERPRETER:
        columns = encoding.tile_columns(width, 8192)
        return Tile(min(64, max(1, _INTERPRETER_ELEMENTS // columns)), columns)
    warps = 4 if encoding.is_plain else 2
    elements_per_store = 16 * encoding.packing // encoding.value_dtype.itemsize
    columns = encoding.tile_columns(width, 32 * warps * elements_per_store * stores_per_thread)
    return Tile(1, columns, min(16, max(warps, columns // (32 * 32 * stores_per_thread))))


def _dispatch_tile(encoding: Encoding, rows: Rows, sm: int, is_long: bool) -> Tile:
    if sm == INTERPRETER or not (encoding.block > 0 or encoding.is_plain):
        return row_tile(encoding, rows.padded, sm)
    if encoding.is_plain:
        return dataclasses.replace(row_tile(encoding, rows.padded, sm, 1 + is_long), registers=72 if is_long else 64)
    # A lone warp passes its scales between threads without waiting for another. Many ranks' picks would overflow it.
    warps = 1 if rows.padded_ranks * rows.padded_picks <= 256 else 2
    return Tile(1, encoding.tile_columns(rows.padded, 1024 * warps), warps, registers=128)


def stage_tile(encoding: Encoding, width: int, sm: int, kind: PartialKind) -> Tile:
    tile = row_tile(encoding, width, sm, stores_per_thread=2)
    if kind.picks and encoding.is_plain:
        return dataclasses.replace(tile, registers=64 if kind.dtype.primitive_bitwidth == 16 else 96)
    return tile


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
    group_tokens: int = 0
    """A tile of picks to be grouped has this many tokens of every rank. With 0, the kernel can't group."""
    group_tiles: int = 0
    """How many of them are read at once."""

    def count(self, encoding: Encoding, rows: int) -> int:
        covered = round_up(rows, encoding.scale_layout.row_multiple)
        return ceil_div(rows, self.pick_rows) + ceil_div(covered, self.scale_rows) * self.scale_tiles


def most_grouped_tokens(rows: Rows) -> int:
    """Of a rank. A tile holds a token of every rank, and one of over 4,096 picks would take minutes to compile."""
    return MOST_GROUPED_ROWS // rows.ranks if rows.padded_ranks * rows.padded_picks <= 4096 else 0


def _grouping(rows: Rows, sm: int, warps: int, most_tokens: int) -> tuple[int, int]:
    """`group_tokens` and `group_tiles`, for as many picks at once as the dispatch has registers to spare."""
    if not most_tokens:
        return 0, 0
    picks = 512 if sm == INTERPRETER else max(256, 128 * warps)
    tokens = max(picks // (rows.padded_ranks * rows.padded_picks), ceil_div(most_tokens, MOST_MARKED_TILES.value))
    tokens = power_of_two_above(min(tokens, most_tokens))
    return tokens, power_of_two_above(min(4 if warps == 1 else 2, ceil_div(most_tokens, tokens)))


def unpacking(encoding: Encoding, rows: Rows, sm: int, warps: int, is_long: bool, grouped: int = 0) -> Unpacking:
    """`grouped` is the most tokens of a rank in a step whose picks are grouped."""
    units = ceil_div(encoding.scale_columns(rows.padded), encoding.scale_layout.group)
    threads = min(32 * warps, 128)
    picks, scale_bytes = (max(256, 4 * threads), 128) if is_long else (max(64, threads), threads)
    widest = 1024 if sm == INTERPRETER else scale_bytes // (encoding.scale_layout.group * encoding.scale_dtype.itemsize)
    width = min(power_of_two_above(max(units, 4)), widest)
    heights = (128, 128) if sm == INTERPRETER else (max(4, picks // rows.padded_picks), 32)
    return Unpacking(*heights, width, ceil_div(units, width), is_long, *_grouping(rows, sm, warps, grouped))


@dataclasses.dataclass(frozen=True)
class DispatchJob:
    """The constants of one one-sided dispatch kernel."""

    encoding: Encoding
    quantized: bool
    """The tokens come in `encoding` already."""
    rows: int
    columns: int
    pick_rows: int
    """How many tokens' picks one program sends to all ranks at a time."""
    picks_apart: bool
    """Each such tile has a program to itself. It is a long chain of loads, and a short step would wait for several."""
    unpacking: Unpacking


def picks_at_once(rows: Rows, sm: int) -> int:
    return 64 if sm == INTERPRETER else min(8, max(1, 32 // rows.padded_ranks))


def dispatch_job(encoding: Encoding, quantized: bool, rows: Rows, sm: int, is_long: bool) -> tuple[DispatchJob, Tile]:
    tile = _dispatch_tile(encoding, rows, sm, is_long)
    pick_rows = picks_at_once(rows, sm)
    receiving = unpacking(encoding, rows, sm, tile.warps, is_long, 0 if is_long else most_grouped_tokens(rows))
    picks_apart = not is_long and sm != INTERPRETER
    return DispatchJob(encoding, quantized, tile.rows, tile.columns, pick_rows, picks_apart, receiving), tile


def wide_dispatch_job(encoding: Encoding, quantized: bool, rows: Rows, sm: int) -> tuple[DispatchJob, Tile]:
    """For a budget of multiprocessors."""
    tile = _dispatch_tile(encoding, rows, sm, is_long=True).widened(sm)
    pick_rows, receiving = 8 * picks_at_once(rows, sm), unpacking(encoding, rows, sm, tile.warps, is_long=True)
    return DispatchJob(encoding, quantized, tile.rows, tile.columns, pick_rows, False, receiving), tile


def arranging_dispatch_job(
    encoding: Encoding, quantized: bool, lane: LaneMap, sm: int
) -> tuple[DispatchJob, Arranging, Tile]:
    """`encoding` is the batch's. The senders get the warps that arranging needs, and a tile to match."""
    rows, sent = lane.rows, encoding.row_major
    sizes = rows.padded, rows.side_scales - rows.side_extras, rows.top_k
    arranging = dataclasses.replace(Arranging.plan(encoding, *sizes, False, sm, is_long=False), lane=lane)
    job, tile = dispatch_job(sent, quantized, rows, sm, is_long=False)
    warps = max(tile.warps, arranging.warps)
    columns = sent.tile_columns(rows.padded, tile.columns * warps // tile.warps)
    job = dataclasses.replace(job, columns=columns, unpacking=unpacking(rows.plain, rows, sm, warps, is_long=False))
    return job, arranging, Tile(tile.rows, columns, warps, registers=128)


@dataclasses.dataclass(frozen=True)
class PickReturnJob:
    dtype: tl.dtype
    """Of the experts' results."""
    pushed: Tile
    """Its rows are picks."""
    added: Tile


def pick_return_job(rows: Rows, dtype: torch.dtype, sm: int) -> PickReturnJob:
    """A tile has a chain of small loads before its values, so it is wide, unless quantizing needs the registers."""
    wire, added = rows.returned, combine_tile(rows.returned, rows.output, sm, is_long=False)
    pushed = added
    if sm != INTERPRETER and wire.is_plain:
        pushed, added = (
            dataclasses.replace(added, columns=wire.tile_columns(rows.output, times * added.columns))
            for times in (4, 2)
        )
    return PickReturnJob(TRITON_TYPES[dtype], pushed, added)


def ring_channels(ranks: int, sm: int) -> int:
    """The most channels worth having: about one pair per multiprocessor."""
    return 1 if sm == INTERPRETER else max(1, 128 // ranks)


@dataclasses.dataclass(frozen=True)
class RingJob:
    """The constants of one ring kernel."""

    lane: LaneMap
    encoding: Encoding
    returning: int
    row_bytes: int
    rows: int
    columns: int
    warps: int
    quantized: bool = False
    partials: PartialKind | None = None
    """None if the partial sums are in their wire form already."""
    copy_bytes: int = 16384
    unpacking: Unpacking | None = None
    added: Tile | None = None
    """What a dispatch goes on to unpack in, and a short return to add up in."""


def _ring_tile(encoding: Encoding, width: int, sm: int) -> tuple[int, int, int]:
    """Plain rows get few warps with many registers, so that more pairs fit on a multiprocessor at once."""
    tile = row_tile(encoding, width, sm, stores_per_thread=8 if encoding.is_plain else 4 // encoding.packing)
    return tile.rows, tile.columns, 2 if encoding.is_plain else max(4, tile.warps)


def ring_dispatch_job(lane: LaneMap, encoding: Encoding, quantized: bool, sm: int) -> RingJob:
    row_bytes = lane.rows.value_stride(encoding) + lane.rows.side_stride
    rows, columns, warps = _ring_tile(encoding, lane.rows.padded, sm)
    job = RingJob(lane, encoding, 0, row_bytes, rows, columns, warps, quantized)
    return dataclasses.replace(job, unpacking=unpacking(encoding, lane.rows, sm, warps, is_long=False))


def ring_return_job(lane: LaneMap, partials: PartialKind | None, sm: int) -> RingJob:
    rows = lane.rows
    job = RingJob(lane, rows.returned, 1, rows.result_stride, *_ring_tile(rows.returned, rows.output, sm))
    job = dataclasses.replace(job, added=combine_tile(rows.returned, rows.output, sm, False))
    # Adding picks holds three tiles in fp32.
    return job if partials is None else dataclasses.replace(job, partials=partials, warps=max(8, job.warps))
