"""Reading a buffer of scales in any layout, right or wrong. Independent of the kernels' own swizzle."""

from collections.abc import Iterator

import torch

from ep_kernels.numerics.dequantize import dequantize_torch
from ep_kernels.numerics.encoding import Encoding, ceil_div, round_up

OTHER_BLOCK = {16: 32, 32: 16}
_LOST = 2**62


def can_be_swizzled(encoding: Encoding) -> bool:
    return encoding.block in OTHER_BLOCK


def _tiled(row: torch.Tensor, column: torch.Tensor, columns: int) -> torch.Tensor:
    tile = row // 128 * ceil_div(columns, 4) + column // 4
    return tile * 512 + row % 32 * 16 + row % 128 // 32 * 4 + column % 4


def _tiled_as_matrix(offsets: torch.Tensor, columns: int) -> torch.Tensor:
    """Where the elements at `offsets` land when their buffer is taken for a matrix of `columns`, and swizzled."""
    return _tiled(offsets // columns, offsets % columns, columns)


def offsets(rows: torch.Tensor, columns: int, swizzled: bool) -> torch.Tensor:
    """[rows, columns]: where each scale of these rows lives."""
    row, column = rows[:, None], torch.arange(columns)
    return _tiled(row, column, columns) if swizzled else row * columns + column


def wrong_layouts(
    rows: torch.Tensor, row_count: int, width: int, encoding: Encoding
) -> Iterator[tuple[str, torch.Tensor]]:
    """Mistakes in laying out scales for a reader of `encoding`: each one's cause, and where it puts the scales."""
    columns = encoding.scale_columns(width)
    flat, tiled = offsets(rows, columns, False), offsets(rows, columns, True)
    if not encoding.swizzled:
        yield "scales_swizzled", tiled
        return
    yield "scales_row_major", flat
    yield "scales_swizzled_twice", _tiled_as_matrix(tiled, round_up(columns, 4))
    yield "scales_swizzled_twice", _tiled_as_matrix(tiled, columns).masked_fill(tiled >= row_count * columns, _LOST)
    other, column = ceil_div(width, OTHER_BLOCK[encoding.block]), torch.arange(columns)
    yield "scales_swizzled_for_other_block", _tiled_as_matrix(flat, other)
    yield "scales_swizzled_for_other_block", _tiled_as_matrix(flat, other).masked_fill(flat >= row_count * other, _LOST)
    yield "scales_swizzled_for_other_block", _tiled(rows[:, None], column, other).masked_fill(column >= other, _LOST)


def gather(buffer: torch.Tensor, where: torch.Tensor, fill: torch.Tensor | None = None) -> torch.Tensor:
    """The scales at `where`. Those past the buffer's end come from `fill`, or else are zero bytes."""
    raw = torch.uint8 if buffer.element_size() == 1 else buffer.dtype
    flat = torch.nn.functional.pad(buffer.reshape(-1).view(raw), (0, 1))
    found = flat[where.clamp(max=buffer.numel())]
    return (found if fill is None else torch.where(where < buffer.numel(), found, fill.view(raw))).view(buffer.dtype)


def decode(
    values: torch.Tensor, scales: torch.Tensor | None, global_scale: torch.Tensor | None, encoding: Encoding
) -> torch.Tensor:
    """fp32 rows from their values and their gathered scales."""
    return dequantize_torch(values, scales, global_scale, encoding.row_major)


def swap_nibbles(packed: torch.Tensor) -> torch.Tensor:
    return packed << 4 | packed >> 4
