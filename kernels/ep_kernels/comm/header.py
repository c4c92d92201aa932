"""The header that opens every step: written to every rank, and compared there with that rank's own."""

import triton
import triton.language as tl

from ep_kernels.comm.arguments import Header, Inputs, Lane
from ep_kernels.comm.copy import store_wide
from ep_kernels.comm.faults import BAD_SCALE, MISMATCH, STALE, fault_word, peer_bases, report
from ep_kernels.comm.layout import (
    GLOBAL_SCALE,
    GONE,
    HEADER_WORDS,
    RANK_BITS,
    RANK_MASK,
    RETURNING_STEP,
    STALE_TABLE,
    TOKENS_FIELD,
)
from ep_kernels.runtime.target import pointer


@triton.jit
def read_global_scale(inputs: Inputs, ENCODING: tl.constexpr) -> tl.tensor:
    """The caller's device scalar if there is one, or else its float."""
    address, value = inputs.scale_address, inputs.scale_value
    if ENCODING.has_global_scale:
        value = tl.load(address.to(tl.pointer_type(tl.float32)), address != 0, other=value)
    return value


@triton.jit
def header_words(
    step: tl.tensor, known: Header, global_scale: tl.tensor, placement: tl.tensor, LANE: tl.constexpr
) -> tl.tensor:
    """int64 [padded ranks, fields]: a copy for each rank."""
    fields = (
        step,
        known.format_code,
        global_scale.to(tl.int32, bitcast=True),
        known.max_tokens,
        known.tag,
        known.extras_code,
        placement,
        known.token_count,
    )
    field = tl.arange(0, HEADER_WORDS)[None, :]
    RANKS: tl.constexpr = LANE.rows.padded_ranks
    header = tl.zeros((RANKS, HEADER_WORDS), tl.int64)
    for index in tl.static_range(HEADER_WORDS):
        header = tl.where(field == index, fields[index].to(tl.int64), header)
    return header


@triton.jit
def open_step(lane: Lane, step: tl.tensor, global_scale: tl.tensor, placement: tl.tensor, LANE: tl.constexpr) -> None:
    """Keep what the batch and the return need of this step, and check its global scale and its table."""
    local, rank, scale_bits = lane.local, lane.rank, global_scale.to(tl.int32, bitcast=True)
    tl.store(pointer(local, tl.int64) + RETURNING_STEP, step)
    tl.store(pointer(local + 8 * GLOBAL_SCALE, tl.float32), global_scale)
    is_stale = placement == STALE_TABLE
    if (scale_bits < 1 << 23) | (scale_bits > 253 << 23) | is_stale:
        stale, bad_scale = (
            fault_word(STALE, rank, rank, 0, scale_bits),
            fault_word(BAD_SCALE, rank, rank, 0, scale_bits),
        )
        report(local, rank, tl.where(is_stale, stale, bad_scale), step, 0, 0, LANE)


@triton.jit
def post_header(
    lane: Lane,
    healthy: tl.tensor,
    step: tl.tensor,
    known: Header,
    global_scale: tl.tensor,
    placement: tl.tensor,
    LANE: tl.constexpr,
) -> None:
    """One program of each step calls this, before the `arrived` flags go up."""
    ranks = tl.arange(0, LANE.rows.padded_ranks)
    starts = peer_bases(lane.local, ranks, LANE) + LANE.headers + lane.rank * (8 * HEADER_WORDS)
    header = header_words(step, known, global_scale, placement, LANE)
    store_wide(starts, (ranks < LANE.rows.ranks) & healthy, header, 0, HEADER_WORDS)
    open_step(lane, step, global_scale, placement, LANE)


@triton.jit
def check_headers(own: tl.tensor, local: tl.tensor, rank: tl.tensor, step: tl.tensor, LANE: tl.constexpr) -> tl.tensor:
    """Whether all ranks agree. If not, reports the first field that differs. Call it after the wait."""
    headers = pointer(own + LANE.headers, tl.int64)
    ranks, field = tl.arange(0, LANE.rows.padded_ranks)[:, None], tl.arange(0, HEADER_WORDS)[None, :]
    compared = (ranks < LANE.rows.ranks) & (field != TOKENS_FIELD)
    theirs = tl.load(headers + ranks * HEADER_WORDS + field, compared, other=0)
    ours = tl.load(headers + rank * HEADER_WORDS + field)
    first = tl.min(tl.where(compared & (theirs != ours) & (theirs != GONE), (field << RANK_BITS) + ranks, 0xFFFF))
    if first != 0xFFFF:
        culprit, index = first & RANK_MASK, first >> RANK_BITS
        their_value = tl.load(headers + culprit * HEADER_WORDS + index)
        our_value = tl.load(headers + rank * HEADER_WORDS + index)
        report(local, rank, fault_word(MISMATCH, culprit, rank, 0, index), step, their_value, our_value, LANE)
    return first == 0xFFFF
