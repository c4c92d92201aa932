"""Memory in which a word shows by itself that it has arrived, so that no fence has to publish it.

A *landing* holds `EMPTY` in every 4-byte word until a peer stores data there. Its owner polls the words, and empties
them again before it lets that peer go on.

Data may be `EMPTY` too. A dispatch that has sent such a word then publishes all its words with a fence and `arrived`,
as a larger step does. So a word has arrived if it isn't `EMPTY`, or if that flag was up before it was read.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from ep_kernels.comm.arguments import Lane
from ep_kernels.comm.faults import TIMED_OUT, fault_word, report
from ep_kernels.comm.layout import EMPTY, RANK_BITS, RANK_MASK, TIMEOUT_NS
from ep_kernels.runtime.signals import acquire, now_ns, pause, rank_threads, store_four_words
from ep_kernels.runtime.target import pointer, row_pointers, threads

# What a look at some words can find. The worst counts.
COMPLETE, _PUBLISHED, WAITING, _LATE, _FAULTED = (tl.constexpr(state) for state in range(5))
NOBODY, _PUBLISHER = tl.constexpr(-1), tl.constexpr(-2)
"""In place of the rank that a word is awaited from."""


class Polling(NamedTuple):
    lane: Lane
    step: tl.tensor
    deadline: tl.tensor


@triton.jit
def start_polling(lane: Lane, step: tl.tensor) -> Polling:
    return Polling(lane, step, now_ns() + tl.load(pointer(lane.local, tl.int64) + TIMEOUT_NS))


@triton.jit
def _halves(tile: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The even columns, and the odd ones."""
    return tl.split(tl.reshape(tile, (tile.shape[0], tile.shape[1] // 2, 2)))


@triton.jit
def as_words(tile: tl.tensor) -> tl.tensor:
    """The bytes of each row as int32."""
    if tile.dtype.primitive_bitwidth == 8:
        low, high = _halves(tile.to(tl.uint8, bitcast=True))
        tile = low.to(tl.uint16) | (high.to(tl.uint16) << 8)
    if tile.dtype.primitive_bitwidth == 16:
        even, odd = _halves(tile.to(tl.uint16, bitcast=True))
        tile = even.to(tl.uint32) | (odd.to(tl.uint32) << 16)
    return tile.to(tl.int32, bitcast=True)


@triton.jit
def from_words(words: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """To a type of 16 or 32 bits."""
    if DTYPE.primitive_bitwidth == 16:
        halves = tl.join(words.to(tl.uint16), (words >> 16).to(tl.uint16))
        tile = tl.reshape(halves, (words.shape[0], 2 * words.shape[1])).to(DTYPE, bitcast=True)
    else:
        tile = words.to(DTYPE, bitcast=True)
    return tile


@triton.jit
def has_empty(words: tl.tensor) -> tl.tensor:
    return tl.max((words == EMPTY).to(tl.int32))


@triton.jit
def post(starts: tl.tensor, mask: tl.tensor, words: tl.tensor, first: tl.tensor, LIMIT: tl.constexpr) -> None:
    """Store `words` [rows, n] as words `first` onwards of the masked rows, up to word `LIMIT`."""
    even, odd = _halves(words)
    a, c = _halves(even)
    b, d = _halves(odd)
    columns = (4 * tl.arange(0, a.shape[1]) + first)[None, :]
    store_four_words(starts[:, None] + 4 * columns, a, b, c, d, mask[:, None] & (columns < LIMIT))


@triton.jit
def look(starts: tl.tensor, mask: tl.tensor, first: tl.tensor, N: tl.constexpr, LIMIT: tl.constexpr) -> tl.tensor:
    """`N` words from `first` of the masked rows. The others, and those from `LIMIT` on, have arrived as zeros."""
    columns = (tl.arange(0, N) + first)[None, :]
    return tl.load(row_pointers(starts, tl.int32) + columns, mask[:, None] & (columns < LIMIT), other=0, volatile=True)


@triton.jit
def fill(starts: tl.tensor, mask: tl.tensor, first: tl.tensor, words: tl.tensor, limit: tl.tensor) -> None:
    """`post`, into this rank's own memory."""
    columns = (tl.arange(0, words.shape[1]) + first)[None, :]
    tl.store(row_pointers(starts, tl.int32) + columns, words, mask[:, None] & (columns < limit))


@triton.jit
def empty(starts: tl.tensor, mask: tl.tensor, first: tl.tensor, N: tl.constexpr, limit: tl.tensor) -> None:
    fill(starts, mask, first, tl.full((starts.shape[0], N), EMPTY, tl.int32), limit)


@triton.jit
def judge(polling: Polling, awaited: tl.tensor, RETURNING: tl.constexpr, LANE: tl.constexpr) -> tl.tensor:
    """The state of a look, from the sender of each word that is missing. It is the same in every thread.

    Farewells and headers are left to the program that watches the flags. Whatever it finds becomes this rank's own
    farewell, which ends this wait too.
    """
    own, local, rank = polling.lane.own, polling.lane.local, polling.lane.rank
    farewell = tl.load(pointer(own + LANE.farewells, tl.int64) + rank, volatile=True)
    state = tl.where(farewell != 0, _FAULTED, tl.where(now_ns() > polling.deadline, _LATE, WAITING))
    settled = tl.where(awaited == _PUBLISHER, _PUBLISHED << RANK_BITS, 0)
    code = tl.max(tl.where(awaited >= 0, (state << RANK_BITS) | (awaited ^ RANK_MASK), settled))
    if threads() > 32:
        # Each warp has read the clock and the farewell for itself, and may hold its own copy of `awaited`.
        code = tl.max(code + 0 * rank_threads(1), axis=0)
    if code >> RANK_BITS > WAITING:
        fault = tl.load(pointer(own + LANE.farewells, tl.int64) + rank, volatile=True)
        fault = tl.where(fault != 0, fault, fault_word(TIMED_OUT, ~code & RANK_MASK, rank, RETURNING, code * 0))
        report(local, rank, fault, polling.step, 0, 0, LANE)
    elif code >> RANK_BITS == WAITING:
        pause()
    return code >> RANK_BITS


@triton.jit
def _read_notices(notices: tl.tensor | None, wanted: tl.tensor) -> tl.tensor:
    """[rows, 1]. Triton can fail on a loop that carries tensors of different ranks."""
    if notices is None:
        notice = wanted.to(tl.int32)[:, None]
    else:
        notice = tl.load(notices.to(tl.pointer_type(tl.int32))[:, None], wanted[:, None], other=0, volatile=True)
    return notice


@triton.jit
def await_words(
    polling: Polling,
    healthy: tl.tensor,
    sources: tl.tensor,
    starts: tl.tensor,
    wanted: tl.tensor,
    notices: tl.tensor | None,
    first: tl.tensor,
    N: tl.constexpr,
    LIMIT: tl.constexpr,
    LANE: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """In a dispatch: wait for what `look` would read of the `wanted` rows, which come from `sources`.

    The word at a row's address in `notices` is 1 if the row is coming, and 0 if not.
    Returns whether all is still well, the words, and the rows that have come.
    """
    wanted &= healthy
    state, is_final = WAITING + 0 * polling.lane.rank, polling.lane.rank < 0
    words, notice = look(starts, wanted, first, N, LIMIT), _read_notices(notices, wanted)
    flags = polling.lane.own + LANE.arrived
    # Warps may hold copies of a word that they read at different times, and a reduction takes any one of them.
    # What one warp has seen, all see after the barrier in `judge`. So they look once more.
    HAS_COPIES: tl.constexpr = threads() > 32
    # A look is judged in the next turn. Within one, Triton may load a small tile again for each of its uses.
    while (state == WAITING) | (state == _PUBLISHED):
        arrived = tl.load(pointer(flags, tl.int64) + sources[:, None], wanted[:, None], other=0, volatile=True)
        is_missing = ((words == EMPTY) & (notice != 0)) | (notice == EMPTY)
        senders = tl.where(arrived >= polling.step, _PUBLISHER, sources[:, None])
        state = judge(polling, tl.where(is_missing & ~is_final, senders, NOBODY), 0, LANE)
        is_final = state == _PUBLISHED
        if is_final:
            peers = rank_threads(LANE.rows.padded_ranks)
            acquire(flags + 8 * peers, peers < LANE.rows.ranks)
        if is_final | (state == WAITING) | HAS_COPIES:
            words, notice = look(starts, wanted, first, N, LIMIT), _read_notices(notices, wanted)
    if HAS_COPIES:
        # The caller may empty the words.
        tl.debug_barrier()
    healthy &= state == COMPLETE
    return healthy, words, (tl.max(notice, axis=1) == 1) & healthy
