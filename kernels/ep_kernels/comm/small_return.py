"""The return of a small step: each rank pushes its partial sums, in flagged words, to the ranks of their tokens.

Their room is free to overwrite because its owner raised `started` for this step after its previous one had ended.
"""

import triton
import triton.language as tl

from ep_kernels.comm import flagged
from ep_kernels.comm.arguments import Lane
from ep_kernels.comm.combine import store_totals
from ep_kernels.comm.faults import peer_bases, wait_for_all_ranks
from ep_kernels.comm.flagged import Polling
from ep_kernels.comm.layout import FAULT, HALTED, LAST_FLAG, RETURNING_FLAG, RETURNING_STEP, SENDING_STEP
from ep_kernels.comm.partials import load_sums
from ep_kernels.comm.routing import route_pointers
from ep_kernels.numerics import narrow
from ep_kernels.numerics.quantize import quantize_tile
from ep_kernels.picks.sums import Partials
from ep_kernels.runtime.signals import raise_flags, rank_threads, set_flags
from ep_kernels.runtime.target import follow_previous_kernel, pointer


@triton.jit
def _rooms(base: tl.tensor, holder: tl.tensor, tokens: tl.tensor, LANE: tl.constexpr) -> tl.tensor:
    return base + LANE.small_sums + (tokens + holder * LANE.small_tokens) * (2 * LANE.rows.return_stride)


@triton.jit
def _signal(polling: Polling, healthy: tl.tensor, LANE: tl.constexpr) -> None:
    """Here `ready` publishes nothing. It says that earlier kernels have finished with the inbox and the records."""
    lane, peers = polling.lane, rank_threads(LANE.rows.padded_ranks)
    flags, awake = peer_bases(lane.local, peers, LANE) + LANE.ready + 8 * lane.rank, (peers < LANE.rows.ranks) & healthy
    if polling.flag == LANE.flag_period:
        flagged.clear(lane.own + LANE.small_headers, LANE.small_sums - LANE.small_headers)
        raise_flags(flags, polling.step, awake)
    else:
        set_flags(flags, polling.step, awake)


@triton.jit
def _push(
    polling: Polling,
    healthy: tl.tensor,
    partials: Partials,
    max_tokens: tl.tensor,
    item: tl.tensor,
    LANE: tl.constexpr,
    JOB: tl.constexpr,
) -> None:
    SHAPES: tl.constexpr = LANE.rows
    KIND: tl.constexpr = JOB.partials
    WIRE: tl.constexpr = SHAPES.returned
    TILES: tl.constexpr = (SHAPES.output + JOB.pushed_columns - 1) // JOB.pushed_columns
    local, rank = polling.lane.local, polling.lane.rank
    tile, rows = item % TILES, item // TILES * JOB.rows + tl.arange(0, JOB.rows)
    runs = rows // max_tokens
    exists, bases = runs < SHAPES.ranks, peer_bases(local, (runs + rank) % SHAPES.ranks, LANE)
    live = tl.load(pointer(local + LANE.live, tl.int8) + rows, exists, other=0) != 0
    # Dead rows are read too, so that the loads needn't wait for each other.
    sums = load_sums(partials, rows.to(tl.int64), exists, tile, KIND, SHAPES, JOB.pushed_columns)
    values, _ = quantize_tile(sums, 1.0, WIRE)
    words, rooms = flagged.as_words(values), _rooms(bases, rank, rows - runs * max_tokens, LANE)
    flagged.post(rooms, live & healthy, words, tile * words.shape[1], polling.flag, SHAPES.return_stride // 4)


@triton.jit
def _add_up(
    polling: Polling,
    healthy: tl.tensor,
    tokens: tl.tensor,
    bits: tl.tensor,
    tile: tl.tensor,
    LANE: tl.constexpr,
    JOB: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """One tile's sums, in rank order, and whether all is still well. It isn't unless every rank is `ready`."""
    DTYPE: tl.constexpr = LANE.rows.returned.value_type
    COLUMNS: tl.constexpr = JOB.added_columns
    WORDS: tl.constexpr = COLUMNS * DTYPE.primitive_bitwidth // 32
    deadline, state = flagged.deadline_of(polling.lane), flagged.WAITING + 0 * tile
    total = tl.zeros((tokens.shape[0], COLUMNS), tl.float32)
    while state == flagged.WAITING:
        ranks = tl.arange(0, WORDS)[None, :]
        flags, wanted = pointer(polling.lane.own + LANE.ready, tl.int64) + ranks, (ranks < LANE.rows.ranks) & healthy
        ready = tl.load(flags, wanted, other=polling.step, volatile=True)
        total, awaited = tl.zeros(total.shape, tl.float32), tl.where(ready < polling.step, ranks, -1)
        for holder in tl.static_range(tl.constexpr(LANE.rows.ranks)):
            rooms, hit = _rooms(polling.lane.own, holder, tokens, LANE), (((bits >> holder) & 1) != 0) & healthy
            words = flagged.look(rooms, hit, tile * WORDS, polling.flag, WORDS, LANE.rows.return_stride // 4)
            awaited = tl.where(words >> 32 == polling.flag, awaited, holder)
            total += narrow.widen(flagged.from_words(words, DTYPE))
        state = flagged.judge(polling, awaited, deadline, 1, LANE)
    return total, healthy & (state == 0)


@triton.jit
def small_return_kernel(
    lane: Lane,
    partials: Partials,
    out: tl.int64,
    token_count: tl.int32,
    max_tokens: tl.int32,
    senders: tl.int32,
    LANE: tl.constexpr,
    JOB: tl.constexpr,
) -> None:
    """The first programs are the send half and never wait. One watches the flags, and the rest fill `out`."""
    follow_previous_kernel(LANE.is_only_lane)
    state, program = pointer(lane.local, tl.int64), tl.program_id(0)
    polling = Polling(lane, tl.load(state + RETURNING_STEP), tl.load(state + RETURNING_FLAG))
    healthy = tl.load(state + FAULT) == 0
    if program >= senders:
        SHAPES: tl.constexpr = LANE.rows
        TILES: tl.constexpr = (LANE.rows.output + JOB.added_columns - 1) // JOB.added_columns
        waiters, item = tl.num_programs(0) - senders, program - senders - 1
        if item < 0:
            healthy = wait_for_all_ranks(lane, polling.step, healthy, True, 1, LANE)
            tl.store(state + SENDING_STEP, polling.step + 1)
            tl.store(state + LAST_FLAG, tl.where(polling.flag == LANE.flag_period, 0, polling.flag))
            item += waiters
        while item // TILES < token_count:
            tokens = item // TILES + tl.arange(0, 1)
            bits = tl.load(route_pointers(lane.local, tokens, 0, LANE))
            total, healthy = _add_up(polling, healthy, tokens, bits, item % TILES, LANE, JOB)
            store_totals(out, tokens, token_count, item % TILES, tl.where(healthy, total, float("nan")), SHAPES)
            item += waiters
        tl.store(state + HALTED, 1, ~healthy)
    elif program == 0:
        _signal(polling, healthy, LANE)
    else:
        _push(polling, healthy, partials, max_tokens, program - 1, LANE, JOB)
