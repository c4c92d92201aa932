"""Rows addressed by int64. Every store of data into a peer's memory goes through `store_wide`."""

import triton
import triton.language as tl

from ep_kernels.runtime.target import padded, row_pointers, threads


@triton.jit
def store_wide(addresses: tl.tensor, mask: tl.tensor, tile: tl.tensor, first: tl.tensor, LIMIT: tl.constexpr) -> None:
    """Store `tile` [rows, n] at columns `first` onwards of the masked rows, 16 bytes a thread, up to column `LIMIT`."""
    columns = (tl.arange(0, tile.shape[1]) + first)[None, :]
    targets, wanted = row_pointers(addresses, tile.dtype) + columns, mask[:, None] & (columns < LIMIT)
    # Triton narrows its stores until every thread has a part, so a small tile gets masked-off copies as ballast.
    COPIES: tl.constexpr = threads() * 128 // (tile.shape[0] * tile.shape[1] * tile.dtype.primitive_bitwidth)
    if COPIES > 1:
        copy = tl.arange(0, COPIES)[:, None, None]
        targets, tile, wanted = targets[None] + copy * 0, tile[None], wanted[None] & (copy == 0)
    tl.store(targets, tile, wanted)


@triton.jit
def load_rows(
    addresses: tl.tensor, mask: tl.tensor, DTYPE: tl.constexpr, first: tl.tensor, N: tl.constexpr, LIMIT: tl.constexpr
) -> tl.tensor:
    """Columns `first` to `first + N` of the masked rows. Zero elsewhere, and from column `LIMIT` on."""
    columns = (tl.arange(0, N) + first)[None, :]
    return tl.load(row_pointers(addresses, DTYPE) + columns, mask[:, None] & (columns < LIMIT), other=0)


@triton.jit
def copy_rows(sources: tl.tensor, targets: tl.tensor, mask: tl.tensor, BYTES: tl.constexpr, TILE: tl.constexpr) -> None:
    """Copy `BYTES` of each masked row, at most `TILE` at a time."""
    WORDS: tl.constexpr = padded(BYTES if BYTES < TILE else TILE) // 4
    for first in range(0, BYTES // 4, WORDS):
        store_wide(targets, mask, load_rows(sources, mask, tl.int32, first, WORDS, BYTES // 4), first, BYTES // 4)
