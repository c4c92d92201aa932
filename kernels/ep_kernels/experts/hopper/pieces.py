"""The sums of a tile's pieces, as in `experts/pieces.py`. Each group of warps has rooms and a ticket of its own."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ep_kernels.experts.arguments import PieceMemory
from ep_kernels.experts.pieces import draw_ticket
from ep_kernels.experts.scheduler import Piece, rooms_of
from ep_kernels.runtime.target import pointer

TILE_ELEMENTS = gl.constexpr(128 * 256)


@gluon.jit
def _room(waiting: PieceMemory, room: gl.tensor, sums: gl.tensor, QUARTER: gl.constexpr) -> gl.tensor:
    """Laid out so that a warp's registers go there as they are, in whole lines."""
    rows = gl.arange(0, sums.shape[0], gl.SliceLayout(1, sums.type.layout))[:, None]
    columns = gl.arange(0, sums.shape[1], gl.SliceLayout(0, sums.type.layout))[None, :]
    start = pointer(waiting.sums, gl.float32) + (4 * room + QUARTER) * (TILE_ELEMENTS // 4)
    return start + (columns // 8 * (8 * sums.shape[0]) + rows * 8 + columns % 8)


@gluon.jit
def store_piece(
    sums: gl.tensor, waiting: PieceMemory, piece: Piece, QUARTER: gl.constexpr, TURNS: gl.constexpr
) -> None:
    """From that quarter of the piece's room on."""
    own, _first, _last = rooms_of(piece, TURNS)
    gl.store(_room(waiting, own, sums, QUARTER), sums)


@gluon.jit
def is_last_piece(waiting: PieceMemory, piece: Piece, HALF: gl.constexpr, TURNS: gl.constexpr) -> gl.tensor:
    _, first, last = rooms_of(piece, TURNS)
    return draw_ticket(waiting, 2 * piece.place + HALF, last - first + 1)


@gluon.jit
def add_pieces(
    like: gl.tensor, waiting: PieceMemory, piece: Piece, QUARTER: gl.constexpr, TURNS: gl.constexpr
) -> gl.tensor:
    _, first, last = rooms_of(piece, TURNS)
    total = gl.load(_room(waiting, first, like, QUARTER), cache_modifier=".cg")
    for room in range(first + 1, last + 1):
        total += gl.load(_room(waiting, room, like, QUARTER), cache_modifier=".cg")
    return total
