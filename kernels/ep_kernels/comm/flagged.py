"""Words that carry their own flag, so that no fence has to publish them: 4 bytes of data below 4 of flag.

A word is written and read by one aligned 8-byte access, so whoever sees the flag sees the data, whatever its bits.
The flag counts a lane's small steps from 1 to `LaneMap.flag_period`, and every word is cleared once in each period.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from ep_kernels.comm.arguments import Lane
from ep_kernels.comm.faults import TIMED_OUT, fault_word, report
from ep_kernels.comm.layout import RANK_BITS, RANK_MASK, TIMEOUT_NS
from ep_kernels.runtime.signals import now_ns, pause, rank_threads, store_two_words
from ep_kernels.runtime.target import pointer, row_pointers, threads

WAITING = tl.constexpr(1)
_LATE, _FAULTED = tl.constexpr(2), tl.constexpr(3)


class Polling(NamedTuple):
    lane: Lane
    step: tl.tensor
    flag: tl.tensor


@triton.jit
def as_words(tile: tl.tensor) -> tl.tensor:
    """The bytes of each row as uint32."""
    if tile.dtype.primitive_bitwidth == 8:
        low, high = tl.split(tl.reshape(tile.to(tl.uint8, bitcast=True), (tile.shape[0], tile.shape[1] // 2, 2)))
        tile = low.to(tl.uint16) | (high.to(tl.uint16) << 8)
    if tile.dtype.primitive_bitwidth == 16:
        even, odd = tl.split(tl.reshape(tile.to(tl.uint16, bitcast=True), (tile.shape[0], tile.shape[1] // 2, 2)))
        tile = even.to(tl.uint32) | (odd.to(tl.uint32) << 16)
    return tile.to(tl.uint32, bitcast=True)


@triton.jit
def from_words(words: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """To a type of 16 or 32 bits."""
    if DTYPE.primitive_bitwidth == 16:
        halves = tl.join(words.to(tl.uint16), (words >> 16).to(tl.uint16))
        tile = tl.reshape(halves, (words.shape[0], 2 * words.shape[1])).to(DTYPE, bitcast=True)
    else:
        tile = words.to(tl.uint32).to(DTYPE, bitcast=True)
    return tile


@triton.jit
def post(
    starts: tl.tensor, mask: tl.tensor, words: tl.tensor, first: tl.tensor, flag: tl.tensor, LIMIT: tl.constexpr
) -> None:
    """Store `words` [rows, n] as words `first` onwards of the masked rows, up to word `LIMIT`."""
    even, odd = tl.split(tl.reshape(words, (words.shape[0], words.shape[1] // 2, 2)))
    columns, flags = (2 * tl.arange(0, even.shape[1]) + first)[None, :], flag << 32
    wanted = mask[:, None] & (columns < LIMIT)
    store_two_words(starts[:, None] + 8 * columns, flags | even.to(tl.int64), flags | odd.to(tl.int64), wanted)


@triton.jit
def look(
    starts: tl.tensor, mask: tl.tensor, first: tl.tensor, flag: tl.tensor, N: tl.constexpr, LIMIT: tl.constexpr
) -> tl.tensor:
    """`N` words from `first` of the masked rows. The others, and those from `LIMIT` on, have arrived as zeros."""
    columns = (tl.arange(0, N) + first)[None, :]
    pointers = row_pointers(starts, tl.int64) + columns
    return tl.load(pointers, mask[:, None] & (columns < LIMIT), other=flag << 32, volatile=True)


@triton.jit
def deadline_of(lane: Lane) -> tl.tensor:
    return now_ns() + tl.load(pointer(lane.local, tl.int64) + TIMEOUT_NS)


@triton.jit
def judge(
    polling: Polling, awaited: tl.tensor, deadline: tl.tensor, RETURNING: tl.constexpr, LANE: tl.constexpr
) -> tl.tensor:
    """0 if no word is missing, `WAITING` to look again, and more after a fault. It is the same in every thread.

    `awaited` is the sender of each word that is missing, and -1 elsewhere. Farewells and headers are left to the
    program that watches the flags. Whatever it finds becomes this rank's own farewell, which ends this wait too.
    """
    own, local, rank = polling.lane.own, polling.lane.local, polling.lane.rank
    farewell = tl.load(pointer(own + LANE.farewells, tl.int64) + rank, volatile=True)
    state = tl.where(farewell != 0, _FAULTED, tl.where(now_ns() > deadline, _LATE, WAITING))
    code = tl.max(tl.where(awaited >= 0, (state << RANK_BITS) | (awaited ^ RANK_MASK), 0))
    if threads() > 32:
        # Each warp has read the clock and the farewell for itself, and may hold its own copy of `awaited`.
        code = tl.max(code + 0 * rank_threads(1), axis=0)
    if code >> RANK_BITS > WAITING:
        fault = tl.load(pointer(own + LANE.farewells, tl.int64) + rank, volatile=True)
        fault = tl.where(fault != 0, fault, fault_word(TIMED_OUT, ~code & RANK_MASK, rank, RETURNING, code * 0))
        report(local, rank, fault, polling.step, 0, 0, LANE)
    elif code != 0:
        pause()
    return code >> RANK_BITS


@triton.jit
def clear(start: tl.tensor, BYTES: tl.constexpr) -> None:
    words = tl.arange(0, 2048)
    for first in range(0, BYTES // 4, 2048):
        tl.store(pointer(start, tl.int32) + first + words, 0, first + words < BYTES // 4)
