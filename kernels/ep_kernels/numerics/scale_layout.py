"""Where each scale lives. A layout is one class here, which the quantizer, the transports and the experts all ask.

`columns` counts the scales of one row, and offsets count scales, whatever type the tensor that holds them has.
"""

import abc
import dataclasses
from typing import Any, ClassVar

import torch
import triton
import triton.language as tl

from ep_kernels.numerics.sizes import ceil_div, round_up
from ep_kernels.runtime import torch_private


@dataclasses.dataclass(frozen=True)
class ScaleLayout(abc.ABC):
    name: ClassVar[str]
    group: ClassVar[int] = 1
    """4 if four one-byte scales of a row stay together as a 32-bit word. Columns are padded to it with zeros."""
    row_multiple: ClassVar[int] = 1
    """Memory holds a multiple of this many rows. The padding is zero."""
    runs_down: ClassVar[bool] = False
    """Neighbours in memory are a group's rows, in the order of `row_at`, and not a row's groups."""
    offsets: ClassVar[Any]
    """A kernel function: the offsets at `rows` (int64) and `columns`, which broadcast, among `row_count` rows."""

    @staticmethod
    @triton.jit
    def row_at(positions: tl.tensor) -> tl.tensor:
        """The rows in the order that memory holds them."""
        return positions

    @abc.abstractmethod
    def shape(self, rows: int, columns: int) -> tuple[int, ...]: ...

    @abc.abstractmethod
    def strides(self, rows: int, columns: int) -> tuple[int, ...]: ...

    @abc.abstractmethod
    def arrange(self, scales: torch.Tensor) -> torch.Tensor:
        """The torch twin of `offsets`: row-major [rows, columns] to this layout."""

    @abc.abstractmethod
    def restore(self, scales: torch.Tensor, rows: int, columns: int) -> torch.Tensor:
        """The inverse of `arrange`."""

    def dtype(self, scale_dtype: torch.dtype) -> torch.dtype:
        return scale_dtype

    def size(self, rows: int, columns: int) -> int:
        """The scales in memory, padding included."""
        return round_up(rows, self.row_multiple) * round_up(columns, self.group)

    def start_of(self, row: int, columns: int) -> int:
        """The offset of `row`, a multiple of 128. Later rows follow from there as they would from row 0."""
        return self.size(row, columns)

    def view(self, memory: torch.Tensor, rows: int, columns: int, scale_dtype: torch.dtype) -> torch.Tensor:
        """The scales that lie in `memory`, which is uint8 [..., their bytes]."""
        typed = memory.view(self.dtype(scale_dtype))
        return typed.as_strided(
            (*typed.shape[:-1], *self.shape(rows, columns)), (*typed.stride()[:-1], *self.strides(rows, columns))
        )

    def empty(
        self, slots: tuple[int, ...], rows: int, columns: int, scale_dtype: torch.dtype, device: torch.device
    ) -> torch.Tensor:
        """Room for the scales of `rows`, or for a set of them in each of `slots`."""
        dtype = self.dtype(scale_dtype)
        length = self.size(rows, columns) * scale_dtype.itemsize // dtype.itemsize
        shape, strides = self.shape(rows, columns), self.strides(rows, columns)
        memory = torch_private.empty((*slots, length), dtype, device)
        return memory.as_strided((*slots, *shape), (*memory.stride()[:-1], *strides))


class RowMajor(ScaleLayout):
    name = "row-major"

    @staticmethod
    @triton.jit
    def offsets(rows: tl.tensor, columns: tl.tensor, row_count: tl.tensor, COLUMNS: tl.constexpr) -> tl.tensor:
        return rows * COLUMNS + columns

    def shape(self, rows: int, columns: int) -> tuple[int, ...]:
        return rows, columns

    def strides(self, rows: int, columns: int) -> tuple[int, ...]:
        return columns, 1

    def arrange(self, scales: torch.Tensor) -> torch.Tensor:
        return scales.contiguous()

    def restore(self, scales: torch.Tensor, rows: int, columns: int) -> torch.Tensor:
        return scales.contiguous()


class Swizzled(ScaleLayout):
    """One-byte scales in the flat tiles of 128 rows by 4 columns that CUTLASS's block-scaled kernels read."""

    name = "swizzled"
    group, row_multiple, runs_down = 4, 128, True

    @staticmethod
    @triton.jit
    def offsets(rows: tl.tensor, columns: tl.tensor, row_count: tl.tensor, COLUMNS: tl.constexpr) -> tl.tensor:
        by_row = (rows >> 7) * ((COLUMNS + 3) // 4 * 512) + (rows & 31) * 16 + ((rows >> 5) & 3) * 4
        return by_row + (columns // 4 * 512 + columns % 4)

    @staticmethod
    @triton.jit
    def row_at(positions: tl.tensor) -> tl.tensor:
        return (positions & -128) + (positions & 3) * 32 + ((positions & 127) >> 2)

    def shape(self, rows: int, columns: int) -> tuple[int, ...]:
        return (self.size(rows, columns),)

    def strides(self, rows: int, columns: int) -> tuple[int, ...]:
        return (1,)

    def arrange(self, scales: torch.Tensor) -> torch.Tensor:
        rows, columns = scales.shape
        padded = torch.nn.functional.pad(scales.view(torch.uint8), (0, -columns % 4, 0, -rows % 128))
        tiles = padded.view(ceil_div(rows, 128), 4, 32, ceil_div(columns, 4), 4)
        return tiles.transpose(1, 3).flatten().view(scales.dtype)

    def restore(self, scales: torch.Tensor, rows: int, columns: int) -> torch.Tensor:
        row_tiles, column_tiles = ceil_div(rows, 128), ceil_div(columns, 4)
        tiles = scales.view(torch.uint8).view(row_tiles, column_tiles, 32, 4, 4).transpose(1, 3)
        return tiles.reshape(row_tiles * 128, column_tiles * 4)[:rows, :columns].contiguous().view(scales.dtype)


class ColumnMajor(ScaleLayout):
    """fp32 scales in columns that start 16 bytes apart or a multiple of that, as DeepGEMM's TMA loads need."""

    name = "column-major"
    row_multiple, runs_down = 4, True

    @staticmethod
    @triton.jit
    def offsets(rows: tl.tensor, columns: tl.tensor, row_count: tl.tensor, COLUMNS: tl.constexpr) -> tl.tensor:
        return rows + columns * ((row_count.to(tl.int64) + 3) // 4 * 4)

    def shape(self, rows: int, columns: int) -> tuple[int, ...]:
        return rows, ceil_div(columns, self.group)

    def strides(self, rows: int, columns: int) -> tuple[int, ...]:
        return 1, round_up(rows, 4)

    def start_of(self, row: int, columns: int) -> int:
        return row * self.group

    def arrange(self, scales: torch.Tensor) -> torch.Tensor:
        rows, columns = scales.shape
        memory = scales.new_zeros((columns, round_up(rows, 4)))
        return memory.as_strided((rows, columns), self.strides(rows, columns)).copy_(scales)

    def restore(self, scales: torch.Tensor, rows: int, columns: int) -> torch.Tensor:
        return scales.new_empty(scales.shape).copy_(scales)


class Packed(ColumnMajor):
    """One-byte scales, four to an int32 with the first in the low byte, and those words column-major."""

    name = "packed column-major"
    group = 4

    @staticmethod
    @triton.jit
    def offsets(rows: tl.tensor, columns: tl.tensor, row_count: tl.tensor, COLUMNS: tl.constexpr) -> tl.tensor:
        return rows * 4 + (columns // 4 * ((row_count.to(tl.int64) + 3) // 4 * 16) + columns % 4)

    def dtype(self, scale_dtype: torch.dtype) -> torch.dtype:
        return torch.int32

    def arrange(self, scales: torch.Tensor) -> torch.Tensor:
        rows, columns = scales.shape
        padded = scales.new_zeros((rows, round_up(columns, 4)))
        padded[:, :columns] = scales
        return super().arrange(padded.view(torch.int32))

    def restore(self, scales: torch.Tensor, rows: int, columns: int) -> torch.Tensor:
        return super().restore(scales, rows, columns).view(torch.uint8)[:, :columns].contiguous()


ROW_MAJOR, SWIZZLED, COLUMN_MAJOR, PACKED = RowMajor(), Swizzled(), ColumnMajor(), Packed()
SCALE_LAYOUTS = (ROW_MAJOR, SWIZZLED, COLUMN_MAJOR, PACKED)
