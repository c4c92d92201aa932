"""What the ranks of a tensor-parallel group tell each other before a sum, and the verdict on it, all on the device.

A note has a fixed size, so gathering the notes is safe even when the ranks disagree about the size of the sum.
A verdict is kind << 16 | detail. The first one stays, and turns every later sum into NaN.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from ep_kernels.comm.layout import STALE_TABLE, TABLE_START
from ep_kernels.runtime.target import padded, pointer

# A note is int32: these fields, a bit for each expert that is served, and a digest from each program.
_STATUS, _LAYER, _TOKENS, _WIDTH, _SHARE = (tl.constexpr(field) for field in range(5))
_SERVED, _SERVED_WORDS = tl.constexpr(16), tl.constexpr(128)
_DIGESTS, MOST_DIGESTS = tl.constexpr(16 + 128), tl.constexpr(512)
NOTE_WORDS = tl.constexpr(16 + 128 + 512)

# The kinds of verdict, gravest first. The first two are also a status, and so is `_FINE`.
FAILED, STALE, OTHER_SHAPE, OTHER_LAYER, OTHER_TOKENS, MISCOUNTED, _FINE = (tl.constexpr(kind) for kind in range(1, 8))
VERDICT, BUSY = tl.constexpr(0), tl.constexpr(1)
"""The words of the host's record. `BUSY` is set while a sum is under way that has a verdict, or follows one."""


class Call(NamedTuple):
    x: tl.int64
    ids: tl.int64
    id_bytes: tl.int32
    weights: tl.int64
    tokens: tl.int32
    output_size: tl.int32
    layer: tl.int32


class Cover(NamedTuple):
    """What a rank's result covers."""

    table: tl.int64
    experts: tl.int32
    """In that placement table. 0 if there is none."""
    share: tl.int32
    """The shares of all the shards of an expert add up to 1. 0 is unknown."""
    needed: tl.int32
    """The experts below this must be served."""


class Memory(NamedTuple):
    verdict: tl.int64
    record: tl.int64


@triton.jit
def _scrambled(words: tl.tensor, positions: tl.tensor) -> tl.tensor:
    mixed = (words.to(tl.uint32) ^ (positions.to(tl.uint32) * 0x61C88647)) * 0x2C1B3C6D
    mixed = (mixed ^ (mixed >> 15)) * 0x297A2D39
    return (mixed ^ (mixed >> 13)).to(tl.int32, bitcast=True)


@triton.jit
def _digest(
    call: Call, X_WORDS: tl.constexpr, TOP_K: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr
) -> tl.tensor:
    """Of this program's tokens. Padding may hold anything, so it is left out."""
    picks, columns = tl.arange(0, padded(TOP_K))[None, :], tl.arange(0, COLUMNS)[None, :]
    of_picks, of_values = tl.zeros((ROWS, padded(TOP_K)), tl.int32), tl.zeros((ROWS, COLUMNS), tl.int32)
    first = tl.program_id(0) * ROWS
    while first < call.tokens:
        tokens = (first + tl.arange(0, ROWS))[:, None].to(tl.int64)
        at = tokens * TOP_K + picks
        id_words = call.ids.to(tl.pointer_type(tl.int32)) + at * (call.id_bytes >> 2)
        ids = tl.load(id_words, (tokens < call.tokens) & (picks < TOP_K), other=-1)
        weights = tl.load(call.weights.to(tl.pointer_type(tl.int32)) + at, ids != -1, other=0)
        of_picks += _scrambled(_scrambled(ids, at + 1) ^ weights, at)
        is_live = tl.max((ids != -1).to(tl.int32), axis=1)[:, None] != 0
        for start in range(0, X_WORDS, COLUMNS):
            offsets = tokens * X_WORDS + (start + columns)
            values = tl.load(pointer(call.x, tl.uint16) + offsets, is_live & (start + columns < X_WORDS), other=0)
            of_values += _scrambled(values, offsets)
        first += tl.num_programs(0) * ROWS
    return tl.sum(tl.sum(of_picks, axis=1), axis=0) ^ tl.sum(tl.sum(of_values, axis=1), axis=0)


@triton.jit
def _experts() -> tuple[tl.tensor, tl.tensor]:
    """[words, 32]: every id, and its bit."""
    bits = tl.arange(0, 32)[None, :]
    return 32 * tl.arange(0, _SERVED_WORDS)[:, None] + bits, bits


@triton.jit
def write_note_kernel(
    note: tl.int64,
    call: Call,
    cover: Cover,
    memory: Memory,
    X_WORDS: tl.constexpr,
    TOP_K: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """A row of `x` is `X_WORDS` words of 16 bits."""
    words = pointer(note, tl.int32)
    tl.store(words + _DIGESTS + tl.program_id(0), _digest(call, X_WORDS, TOP_K, ROWS, COLUMNS))
    if tl.program_id(0) == 0:
        fingerprint = tl.load(cover.table.to(tl.pointer_type(tl.int64)), cover.experts > 0, other=0)
        tl.store(words + _STATUS, tl.where(fingerprint == STALE_TABLE, STALE, _FINE))
        tl.store(words + _LAYER, call.layer)
        tl.store(words + _TOKENS, call.tokens)
        tl.store(words + _WIDTH, call.output_size)
        tl.store(words + _SHARE, cover.share)
        experts, bits = _experts()
        places = tl.load(pointer(cover.table + TABLE_START, tl.int32) + experts, experts < cover.experts, other=-1)
        tl.store(words + _SERVED + tl.arange(0, _SERVED_WORDS), tl.sum((places != -1).to(tl.int32) << bits, axis=1))
        has_verdict = tl.load(pointer(memory.verdict, tl.int32)) != 0
        tl.store(pointer(memory.record, tl.int32) + BUSY, 1, has_verdict)


@triton.jit
def _differs(values: tl.tensor, ranks: tl.tensor) -> tl.tensor:
    """From rank 0's, so that all ranks come to the same verdict."""
    return values != tl.sum(tl.where(ranks == 0, values, 0), axis=0)


@triton.jit
def _first_miscounted(notes: tl.int64, cover: Cover, are_known: tl.tensor, RANKS: tl.constexpr) -> tl.tensor:
    experts, bits = _experts()
    shares, holders = tl.zeros((_SERVED_WORDS, 32), tl.int32), tl.zeros((_SERVED_WORDS, 32), tl.int32)
    for rank in range(RANKS):
        note = pointer(notes, tl.int32) + rank * NOTE_WORDS
        is_served = (tl.load(note + _SERVED + tl.arange(0, _SERVED_WORDS))[:, None] >> bits) & 1
        shares, holders = shares + is_served * tl.load(note + _SHARE), holders + is_served
    is_wrong = tl.where(holders == 0, experts < cover.needed, are_known & (shares != 1))
    return tl.min(tl.min(tl.where(is_wrong, (MISCOUNTED << 16) | experts, _FINE << 16), axis=1), axis=0)


@triton.jit
def judge_kernel(notes: tl.int64, digests: tl.int32, cover: Cover, memory: Memory, RANKS: tl.constexpr) -> None:
    """One program."""
    ranks = tl.arange(0, padded(RANKS))
    starts = pointer(notes, tl.int32) + tl.minimum(ranks, RANKS - 1) * NOTE_WORDS
    programs = tl.arange(0, MOST_DIGESTS)[None, :]
    digest = tl.sum(tl.load(starts[:, None] + _DIGESTS + programs, programs < digests, other=0), axis=1)
    kinds = tl.where(_differs(digest, ranks), OTHER_TOKENS, _FINE)
    kinds = tl.where(_differs(tl.load(starts + _LAYER), ranks), OTHER_LAYER, kinds)
    other_shape = _differs(tl.load(starts + _TOKENS), ranks) | _differs(tl.load(starts + _WIDTH), ranks)
    kinds = tl.where(other_shape, OTHER_SHAPE, kinds)
    status = tl.load(starts + _STATUS)
    kinds = tl.where(status == _FINE, kinds, tl.where(status == STALE, STALE, FAILED))
    verdict = tl.min((kinds << 16) | ranks, axis=0)
    if cover.experts > 0:
        are_known = tl.min((tl.load(starts + _SHARE) != 0).to(tl.int32), axis=0) != 0
        verdict = tl.minimum(verdict, _first_miscounted(notes, cover, are_known, RANKS))
    is_first = (verdict >> 16 != _FINE) & (tl.load(pointer(memory.verdict, tl.int32)) == 0)
    # Every thread has read the old verdict before one writes the new.
    tl.debug_barrier()
    tl.store(pointer(memory.verdict, tl.int32), verdict, is_first)
    tl.store(pointer(memory.record, tl.int32) + BUSY, 1, is_first)
    tl.store(pointer(memory.record, tl.int32) + VERDICT, verdict, is_first)


@triton.jit
def spoil_kernel(total: tl.int64, count: tl.int64, memory: Memory, COLUMNS: tl.constexpr) -> None:
    """After a verdict, fill the fp32 sum with NaN."""
    if tl.load(pointer(memory.verdict, tl.int32)) != 0:
        first = tl.program_id(0).to(tl.int64) * COLUMNS
        while first < count:
            offsets = first + tl.arange(0, COLUMNS)
            tl.store(total.to(tl.pointer_type(tl.int32)) + offsets, 0x7FC00000, offsets < count)
            first += tl.num_programs(0) * COLUMNS
        tl.store(pointer(memory.record, tl.int32) + BUSY, 0, tl.program_id(0) == 0)
