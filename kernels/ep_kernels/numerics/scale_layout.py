"""Where each scale lives: row-major, or in the 128x4 tiles that CUTLASS block-scaled kernels read."""

import torch
import triton
import triton.language as tl

from ep_kernels.numerics.encoding import ceil_div


@triton.jit
def scale_offsets(rows: tl.tensor, columns: tl.tensor, COLUMNS: tl.constexpr, ENCODING: tl.constexpr) -> tl.tensor:
    """Element offsets of the scales at `rows` (int64) and `columns`, which broadcast, among `COLUMNS` per row."""
    if ENCODING.swizzled:
        by_row = (rows >> 7) * ((COLUMNS + 3) // 4 * 512) + (rows & 31) * 16 + ((rows >> 5) & 3) * 4
        offsets = by_row + (columns // 4 * 512 + columns % 4)
    else:
        offsets = rows * COLUMNS + columns
    return offsets


def swizzle_torch(scales: torch.Tensor) -> torch.Tensor:
    """One-byte scales [rows, columns] to the flat, zero-padded tiles."""
    rows, columns = scales.shape
    padded = torch.nn.functional.pad(scales.view(torch.uint8), (0, -columns % 4, 0, -rows % 128))
    tiles = padded.view(ceil_div(rows, 128), 4, 32, ceil_div(columns, 4), 4)
    return tiles.transpose(1, 3).flatten().view(scales.dtype)


def unswizzle_torch(scales: torch.Tensor, rows: int, columns: int) -> torch.Tensor:
    row_tiles, column_tiles = ceil_div(rows, 128), ceil_div(columns, 4)
    tiles = scales.view(torch.uint8).view(row_tiles, column_tiles, 32, 4, 4).transpose(1, 3)
    return tiles.reshape(row_tiles * 128, column_tiles * 4)[:rows, :columns].contiguous().view(scales.dtype)
