"""Reading a buffer of scales in any layout, right or wrong. The layouts themselves say where each scale lives."""

import dataclasses
from collections.abc import Iterator

import torch

from ep_comm.diff.report import Cause
from ep_kernels.numerics.dequantize import dequantize_torch
from ep_kernels.numerics.encoding import Encoding
from ep_kernels.numerics.scale_layout import COLUMN_MAJOR, PACKED, ROW_MAJOR, SCALE_LAYOUTS, SWIZZLED, ScaleLayout
from ep_kernels.numerics.sizes import ceil_div, round_up

_OTHER_BLOCK = {16: 32, 32: 16}
_LOST = 2**62


def others(encoding: Encoding) -> list[ScaleLayout]:
    """The layouts that the scales of `encoding` could be mistaken for. Only one-byte scales come in groups."""
    possible = (layout for layout in SCALE_LAYOUTS if layout.group == 1 or encoding.scale_dtype.itemsize == 1)
    return [layout for layout in possible if encoding.has_scales and layout != encoding.scale_layout]


def identifier(layout: ScaleLayout) -> str:
    return layout.name.replace("-", "_").replace(" ", "_")


def memory_of(scales: torch.Tensor) -> torch.Tensor:
    """What a kernel finds at the address of `scales`, whatever their strides, up to the end of the last one."""
    if scales.is_contiguous():
        return scales
    last = sum((size - 1) * stride for size, stride in zip(scales.shape, scales.stride(), strict=True))
    return scales.as_strided((last + 1,), (1,))


def offsets(layout: ScaleLayout, rows: int, columns: int) -> torch.Tensor:
    """[rows, columns]: where each scale lives. The layout is given numbered memory to read, one byte at a time."""
    numbers, found = torch.arange(layout.size(rows, columns)), torch.zeros((rows, columns), dtype=torch.int64)
    for shift in range(0, len(numbers).bit_length(), 8):
        digits = layout.view((numbers >> shift & 255).to(torch.uint8), rows, columns, torch.uint8)
        found |= layout.restore(digits, rows, columns).long() << shift
    return found


@dataclasses.dataclass(frozen=True)
class Places:
    """Finds the scales of some rows of a batch, which has `slots` sets of `slot_rows` rows. Most have one set."""

    rows: torch.Tensor
    slots: int
    slot_rows: int
    width: int
    encoding: Encoding
    stored: ScaleLayout
    """The layout that the buffer was sized for, which sets the distance between slots."""

    @property
    def _columns(self) -> int:
        return self.encoding.scale_columns(self.width)

    def _in_batch(self, in_slot: torch.Tensor) -> torch.Tensor:
        """From the offsets of all rows of one slot, to those of `rows` in the whole buffer."""
        starts = self.rows // self.slot_rows * self.stored.size(self.slot_rows, self._columns)
        return starts[:, None] + in_slot[self.rows % self.slot_rows]

    def in_layout(self, layout: ScaleLayout) -> torch.Tensor:
        """[rows, columns]: where a reader of `layout` looks."""
        return self._in_batch(offsets(layout, self.slot_rows, self._columns))

    def mistakes(self, expects: str) -> Iterator[tuple[Cause, torch.Tensor]]:
        """The ways to lay scales out wrongly for a reader of the format `expects`, and where each puts them."""
        right, rows, columns = self.encoding.scale_layout, self.slot_rows, self._columns
        for wrong in others(self.encoding):
            text = f"The scales were {'left ' * (wrong == ROW_MAJOR)}{wrong.name}, but the experts expect them"
            yield Cause(f"scales_{identifier(wrong)}", f"{text} {right.name} ({expects})."), self.in_layout(wrong)
        slips = {SWIZZLED: self._swizzling_slips, COLUMN_MAJOR: self._column_slips, PACKED: self._column_slips}
        for cause, in_slot in slips[right]() if right in slips else ():
            yield cause, self._in_batch(in_slot)
        if self.slots > 1:
            text = "The scales of all slots were laid out as one matrix, but each slot's are read on their own."
            yield Cause("scales_across_slots", text), offsets(right, self.slots * rows, columns)[self.rows]

    def _swizzling_slips(self) -> Iterator[tuple[Cause, torch.Tensor]]:
        def swizzled_as_matrix(positions: torch.Tensor, width: int) -> torch.Tensor:
            """Where `positions` land when their buffer is taken for a matrix of `width` columns, and swizzled."""
            return offsets(SWIZZLED, int(positions.max()) // width + 1, width).flatten()[positions]

        rows, columns, block = self.slot_rows, self._columns, self.encoding.block
        flat, tiled = offsets(ROW_MAJOR, rows, columns), offsets(SWIZZLED, rows, columns)
        cause = Cause("scales_swizzled_twice", "The scales were swizzled twice.")
        yield cause, swizzled_as_matrix(tiled, round_up(columns, 4))
        yield cause, swizzled_as_matrix(tiled, columns).masked_fill(tiled >= rows * columns, _LOST)
        if block in _OTHER_BLOCK:
            other = ceil_div(self.width, _OTHER_BLOCK[block])
            text = f"The scales were swizzled for blocks of {_OTHER_BLOCK[block]}, not of {block}."
            cause = Cause("scales_swizzled_for_other_block", text)
            yield cause, swizzled_as_matrix(flat, other)
            yield cause, swizzled_as_matrix(flat, other).masked_fill(flat >= rows * other, _LOST)
            yield cause, torch.nn.functional.pad(offsets(SWIZZLED, rows, other), (0, columns - other), value=_LOST)

    def _column_slips(self) -> Iterator[tuple[Cause, torch.Tensor]]:
        layout, rows = self.encoding.scale_layout, self.slot_rows
        right, padded = offsets(layout, rows, self._columns), round_up(rows, layout.row_multiple)
        text = f"The columns of scales start {rows} rows apart, but the experts expect them padded to {padded}."
        column = right // (padded * layout.group)
        yield Cause("scales_columns_not_padded", text), right - column * (padded - rows) * layout.group
        if layout.group > 1:
            text = "The scales in each int32 are reversed: the first must be its low byte."
            yield Cause("scales_bytes_reversed", text), right ^ (layout.group - 1)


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
