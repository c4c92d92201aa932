"""The launch that lays out block scales after a peer's all-to-all, which delivers them row-major."""

import functools

import torch
import triton
import triton.language as tl

from ep_kernels.numerics.sizes import ceil_div, round_up
from ep_kernels.runtime.launch import Bound, architecture
from ep_kernels.runtime.target import follow_previous_kernel, pointer

_TILE_COLUMNS = 32


@triton.jit
def _swizzle_kernel(
    source: tl.int64, target: tl.int64, count: tl.int64, COLUMNS: tl.constexpr, TILE: tl.constexpr
) -> None:
    """A program turns 128 rows of `TILE` scales into one contiguous stretch of the output."""
    follow_previous_kernel()
    ACROSS: tl.constexpr = (COLUMNS + TILE - 1) // TILE
    BAND_BYTES: tl.constexpr = (COLUMNS + 3) // 4 * 512
    band, across = tl.program_id(0) // ACROSS, tl.program_id(0) % ACROSS
    rows, columns = band * 128 + tl.arange(0, 128)[:, None], across * TILE + tl.arange(0, TILE)[None, :]
    tile = tl.load(pointer(source, tl.uint8) + rows * COLUMNS + columns, (rows < count) & (columns < COLUMNS), 0)
    tile = tl.reshape(tl.permute(tl.reshape(tile, (4, 32, TILE // 4, 4)), (2, 1, 0, 3)), (128 * TILE,))
    offsets = across * (128 * TILE) + tl.arange(0, 128 * TILE)
    tl.store(pointer(target, tl.uint8) + band * BAND_BYTES + offsets, tile, offsets < BAND_BYTES)


@functools.cache
def load_swizzle(columns: int, device: torch.device, sm: int) -> Bound:
    return Bound(_swizzle_kernel, device, overlap=True, COLUMNS=columns, TILE=_TILE_COLUMNS)


def swizzle(scales: torch.Tensor) -> torch.Tensor:
    """Contiguous one-byte scales [rows, columns] to the flat 128x4 layout."""
    rows, columns = scales.shape
    out = scales.new_empty(round_up(rows, 128) * round_up(columns, 4))
    kernel = load_swizzle(columns, scales.device, architecture(scales.device))
    kernel(ceil_div(rows, 128) * ceil_div(columns, _TILE_COLUMNS), scales.data_ptr(), out.data_ptr(), rows)
    return out
