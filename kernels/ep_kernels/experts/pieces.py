"""Puts a tile that was cut into pieces together again. No program waits for another.

Each stores its piece's sums and draws a ticket. Whoever draws the last one adds all the pieces, its own too, in the
order of their turns, so the result doesn't depend on who that is.
"""

import triton
import triton.language as tl

from ep_kernels.experts.arguments import PieceMemory
from ep_kernels.experts.scheduler import Piece, rooms_of
from ep_kernels.runtime.target import pointer, threads, uniform


@triton.jit
def draw_ticket(waiting: PieceMemory, counter: tl.tensor, pieces: tl.tensor) -> tl.tensor:
    """Whether the tile's other pieces have all been stored. Call it after storing this one."""
    tickets = pointer(waiting.tickets, tl.int32) + counter
    tl.debug_barrier()
    is_last = uniform(tl.atomic_add(tickets, 1, sem="acq_rel", scope="gpu")) == pieces - 1
    tl.store(tickets, 0, is_last)
    return is_last


@triton.jit
def _room(
    waiting: PieceMemory, room: tl.tensor, HEIGHT: tl.constexpr, WIDTH: tl.constexpr, ROOM: tl.constexpr
) -> tl.tensor:
    offsets = tl.arange(0, HEIGHT)[:, None] * WIDTH + tl.arange(0, WIDTH)[None, :]
    return pointer(waiting.sums, tl.float32) + room * ROOM + offsets


@triton.jit
def hand_in(sums: tl.tensor, waiting: PieceMemory, piece: Piece, TURNS: tl.constexpr, ROOM: tl.constexpr) -> tl.tensor:
    """Returns whether this program is to complete the tile."""
    own, first, last = rooms_of(piece, TURNS)
    tl.store(_room(waiting, own, sums.shape[0], sums.shape[1], ROOM), sums)
    return draw_ticket(waiting, piece.place, last - first + 1)


@triton.jit
def add_pieces(
    waiting: PieceMemory,
    piece: Piece,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    TURNS: tl.constexpr,
    ROOM: tl.constexpr,
) -> tl.tensor:
    # As many loads at once as there are registers for.
    AT_ONCE: tl.constexpr = 1 if HEIGHT * WIDTH > 32 * threads() else 2 if HEIGHT * WIDTH > 16 * threads() else 4
    _, room, last = rooms_of(piece, TURNS)
    total = tl.zeros((HEIGHT, WIDTH), tl.float32)
    while room <= last:
        for _ahead in tl.static_range(AT_ONCE):
            total += tl.load(_room(waiting, room, HEIGHT, WIDTH, ROOM), room <= last, other=0.0, cache_modifier=".cg")
            room += 1
    return total
