"""Copies some rows of a matrix to places of their own. PyTorch would have to copy all, or ask the host how many."""

from typing import NamedTuple

import triton
import triton.language as tl

from ep_kernels.runtime.target import pointer


class Scatter(NamedTuple):
    source: tl.int64
    target: tl.int64
    positions: tl.int64
    """int32, for each row of `source`: its row in `target`, or -1 to leave it out."""
    row_count: tl.int32
    row_units: tl.int32


@triton.jit
def scatter_kernel(job: Scatter, UNIT: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr) -> None:
    """A row is `row_units` times `UNIT` bytes. One program takes `ROWS` rows."""
    rows = (tl.program_id(0) * ROWS + tl.arange(0, ROWS)).to(tl.int64)
    positions = tl.load(pointer(job.positions, tl.int32) + rows, rows < job.row_count, other=-1).to(tl.int64)
    width, first = job.row_units * UNIT, 0
    while first * COLUMNS < tl.where(tl.max(positions, axis=0) >= 0, width, 0):
        columns = (first * COLUMNS + tl.arange(0, COLUMNS))[None, :]
        wanted = (positions >= 0)[:, None] & (columns < width)
        tile = tl.load(pointer(job.source, tl.uint8) + rows[:, None] * width + columns, wanted)
        tl.store(pointer(job.target, tl.uint8) + positions[:, None] * width + columns, tile, wanted)
        first += 1
