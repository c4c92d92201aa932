"""Adds up the results of each row's picks: in fp32, times their weights, and in the order that the router gave them."""

import dataclasses
from typing import NamedTuple

import triton
import triton.language as tl

from ep_kernels.numerics import narrow
from ep_kernels.numerics.encoding import Encoding
from ep_kernels.numerics.quantize import load_tile
from ep_kernels.runtime.target import lowest_bit

ANY_SLOT = tl.constexpr(2**31 - 1)
SUM_TILES: tuple[tuple[int, int, int | None], ...] = ((2, 2048, None), (8, 1024, 128))
"""For a kernel that only adds: the results that are read together, a program's columns, and a thread's registers.

With few picks a row, narrow programs would end faster than the GPU can start them. With many, the assembler
needs an allowance of registers, or it makes the loads wait for each other."""


def has_many_picks(picks_per_row: float) -> bool:
    """An index into `SUM_TILES`."""
    return picks_per_row > SUM_TILES[0][0]


class Partials(NamedTuple):
    """The experts' results. There may be several for each row that arrived."""

    rows: tl.int64
    positions: tl.int64
    """int32 [rows that arrived, picks]: where each row's results are, and then -1.

    In a return by pick, each pick has its own column. If the results are listed, these are the picks' slots.
    """
    weights: tl.int64
    """fp32: a factor for each result."""


@dataclasses.dataclass(frozen=True)
class Adding:
    """The constants of one sum."""

    dtype: tl.dtype
    width: int
    """Of the results."""
    encoding: Encoding
    """That the sums are on their way to."""
    columns: int
    scanned: int
    """How many of a row's listed picks are looked at together."""
    few: int
    many: int
    """How many listed results are read together. A masked read costs as much arithmetic as any."""


@triton.jit
def _entries(partials: Partials, rows: tl.tensor, mask: tl.tensor, top_k: tl.tensor, pick: tl.tensor) -> tl.tensor:
    pointers = partials.positions.to(tl.pointer_type(tl.int32)) + rows * top_k + pick
    return tl.load(pointers, mask & (pick < top_k), other=-1)


@triton.jit
def _add(
    total: tl.tensor, partials: Partials, positions: tl.tensor, served: tl.tensor, tile: tl.tensor, JOB: tl.constexpr
) -> tl.tensor:
    DTYPE: tl.constexpr = JOB.dtype
    WIDTH: tl.constexpr = JOB.width
    COLUMNS: tl.constexpr = JOB.columns
    ENCODING: tl.constexpr = JOB.encoding
    results = narrow.widen(load_tile(partials.rows, positions, served, tile, DTYPE, WIDTH, COLUMNS, ENCODING))
    weights = partials.weights.to(tl.pointer_type(tl.float32)) + positions
    weights = tl.load(weights, served & (partials.weights != 0), other=1.0)
    return tl.fma(results, tl.broadcast_to(weights[:, None], results.shape), total)


@triton.jit
def add_placed(
    partials: Partials, rows: tl.tensor, mask: tl.tensor, top_k: tl.tensor, tile: tl.tensor, JOB: tl.constexpr
) -> tl.tensor:
    """One tile of the masked rows' sums. A row's positions come first, so its first -1 ends it.

    Most rows have one or two picks on a rank, so two at a time wastes little and seldom takes another turn.
    """
    COLUMNS: tl.constexpr = JOB.columns
    first, second = _entries(partials, rows, mask, top_k, 0), _entries(partials, rows, mask, top_k, 1)
    total, pick = tl.zeros((rows.shape[0], COLUMNS), tl.float32), 2
    while tl.max(first, axis=0) >= 0:
        one, other = first, second
        first, second = _entries(partials, rows, mask, top_k, pick), _entries(partials, rows, mask, top_k, pick + 1)
        total = _add(_add(total, partials, one, one >= 0, tile, JOB), partials, other, other >= 0, tile, JOB)
        pick += 2
    return total


@triton.jit
def _add_next(
    total: tl.tensor,
    left: tl.tensor,
    partials: Partials,
    firsts: tl.tensor,
    tile: tl.tensor,
    COUNT: tl.constexpr,
    JOB: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Add the picks of the lowest `COUNT` bits of `left`, and return the other bits too."""
    for _ in tl.static_range(COUNT):
        served = left != 0
        pick, left = lowest_bit(left)
        total = _add(total, partials, firsts + pick, served, tile, JOB)
    return total, left


@triton.jit
def add_listed(
    partials: Partials,
    rows: tl.tensor,
    mask: tl.tensor,
    top_k: tl.tensor,
    end: tl.tensor,
    tile: tl.tensor,
    JOB: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """The same where every pick has a result, which counts if 0 <= its slot < `end`. Also, the live rows."""
    FEW: tl.constexpr = JOB.few
    MANY: tl.constexpr = JOB.many
    COLUMNS: tl.constexpr = JOB.columns
    total, live = tl.zeros((rows.shape[0], COLUMNS), tl.float32), rows < 0
    first, row_picks = 0, tl.where(mask, top_k, 0)
    while first < top_k:
        firsts, left, count = rows * top_k + first, tl.zeros(rows.shape, tl.int32), tl.zeros(rows.shape, tl.int32)
        entries = partials.positions.to(tl.pointer_type(tl.int32)) + firsts
        for pick in tl.static_range(tl.constexpr(JOB.scanned)):
            entry = tl.load(entries + pick, first + pick < row_picks, other=-1)
            served = (entry.to(tl.uint32, bitcast=True) < end).to(tl.int32)
            left, count = left | (served << pick), count + served
        live |= left != 0
        if MANY > FEW:
            if tl.max(count, 0) > FEW:
                total, left = _add_next(total, left, partials, firsts, tile, MANY, JOB)
        while tl.max(left, 0) != 0:
            total, left = _add_next(total, left, partials, firsts, tile, FEW, JOB)
        first += JOB.scanned
    return total, live
