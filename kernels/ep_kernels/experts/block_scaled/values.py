"""Loads one turn's values, of a tile's rows and of its weights."""

import triton
import triton.language as tl

from ep_kernels.experts import scheduler
from ep_kernels.experts.arguments import Groups, WeightMemory
from ep_kernels.experts.scheduler import GemmTile
from ep_kernels.runtime.target import pointer, sm


@triton.jit
def byte_pointer(pointers: tl.tensor, KIND: tl.constexpr) -> tl.tensor:
    """e4m3 is loaded as itself on a GPU: a cast after the load would take the bytes through registers."""
    if sm() != 0 and KIND == "e4m3":
        pointers = pointers.to(tl.pointer_type(tl.float8e4nv))
    return pointers


@triton.jit
def source_rows(groups: Groups, tile: GemmTile, steps: tl.tensor, GEMM: tl.constexpr) -> tl.tensor:
    """The rows that the tile reads, in int64. Spare ones repeat the last."""
    steps = tl.minimum(steps, tile.left - 1)
    if GEMM.role == "down":
        rows = (tile.first_position + steps).to(tl.int64)
    else:
        rows = scheduler.batch_rows_of(groups, tile, steps, GEMM)
    return rows


@triton.jit
def load_rows(origins: tl.tensor, first: tl.tensor, COUNT: tl.constexpr, LENGTH: tl.constexpr) -> tl.tensor:
    """`COUNT` stored values of each row from `first` on, and zeros past `LENGTH`."""
    columns = tl.arange(0, COUNT)[None, :]
    pointers = (origins + first)[:, None] + columns
    if LENGTH % COUNT == 0:
        values = tl.load(pointers)
    else:
        values = tl.load(pointers, columns < LENGTH - first, other=0.0)
    return values


@triton.jit
def load_weights(
    weights: WeightMemory, tile: GemmTile, turn: tl.tensor, WEIGHTS: tl.constexpr, TILING: tl.constexpr
) -> tl.tensor:
    """Of whole chunks. What overhangs is zero: repeating the last output would take a pointer for each load."""
    CHUNK: tl.constexpr = WEIGHTS.chunk // WEIGHTS.packing
    COUNT: tl.constexpr = TILING.depth // WEIGHTS.packing
    LENGTH: tl.constexpr = WEIGHTS.stored_inputs // WEIGHTS.packing
    first = tile.block * TILING.outputs
    origin = byte_pointer(pointer(weights.elements, tl.uint8), tl.constexpr(WEIGHTS.element))
    origin += (tile.slot.to(tl.int64) * WEIGHTS.outputs + first) * LENGTH + turn * (16 * COUNT)
    outputs, columns = tl.arange(0, TILING.outputs)[:, None], tl.arange(0, COUNT)[None, :]
    by_output = outputs // 16 * (16 * LENGTH) + outputs % 16 * CHUNK
    pointers = origin + (by_output + (columns // CHUNK * (16 * CHUNK) + columns % CHUNK))
    if WEIGHTS.outputs % TILING.outputs != 0:
        values = tl.load(pointers, (outputs < WEIGHTS.outputs - first) & (columns < LENGTH - turn * COUNT), other=0.0)
    elif LENGTH % COUNT != 0:
        values = tl.load(pointers, columns < LENGTH - turn * COUNT, other=0.0)
    else:
        values = tl.load(pointers)
    return values
