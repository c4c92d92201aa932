"""The return of a small step: each rank pushes its partial sums into landings on the ranks of their tokens.

Those are free to overwrite because their owner raised `started` for this step after its previous one had emptied them.
"""

import triton
import triton.language as tl

from ep_kernels.comm import landing
from ep_kernels.comm.arguments import Lane
from ep_kernels.comm.combine import store_totals
from ep_kernels.comm.faults import peer_bases, wait_for_all_ranks
from ep_kernels.comm.landing import Polling, start_polling
from ep_kernels.comm.layout import EMPTY, FAULT, HALTED, LAST_RECORDS, RETURNING_STEP, SENDING_STEP, THIS_RECORDS
from ep_kernels.comm.partials import load_sums
from ep_kernels.comm.routing import next_destination, route_pointers
from ep_kernels.numerics import narrow
from ep_kernels.numerics.quantize import quantize_tile
from ep_kernels.picks.sums import Partials
from ep_kernels.runtime.signals import rank_threads, set_flags
from ep_kernels.runtime.target import follow_previous_kernel, pointer


@triton.jit
def _rooms(base: tl.tensor, holder: tl.tensor, tokens: tl.tensor, LANE: tl.constexpr) -> tl.tensor:
    return base + LANE.landed_sums + (tokens + holder * LANE.small_tokens) * LANE.rows.return_stride


@triton.jit
def _signal(lane: Lane, step: tl.tensor, healthy: tl.tensor, LANE: tl.constexpr) -> None:
    """Here `ready` publishes nothing. It says that earlier kernels have read the inbox and emptied the landings."""
    peers = rank_threads(LANE.rows.padded_ranks)
    flags = peer_bases(lane.local, peers, LANE) + LANE.ready + 8 * lane.rank
    set_flags(flags, step, (peers < LANE.rows.ranks) & healthy)


@triton.jit
def push(
    lane: Lane,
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
    tile, rows = item % TILES, item // TILES * JOB.rows + tl.arange(0, JOB.rows)
    runs = rows // max_tokens
    exists, bases = runs < SHAPES.ranks, peer_bases(lane.local, (runs + lane.rank) % SHAPES.ranks, LANE)
    live = tl.load(pointer(lane.local + LANE.live, tl.int8) + rows, exists, other=0) != 0
    # With few ranks most rows are live. The dead ones are then read too, so that no load waits for another.
    read = exists if KIND.picks > 0 or SHAPES.ranks <= 8 else live
    values, _ = quantize_tile(
        load_sums(partials, rows.to(tl.int64), read, tile, KIND, SHAPES, JOB.pushed_columns), 1.0, WIRE
    )
    words, rooms = landing.as_words(values), _rooms(bases, lane.rank, rows - runs * max_tokens, LANE)
    # `EMPTY` is NaN in every float type, and so is its neighbour. Either makes the same sum.
    words = tl.where(words == EMPTY, EMPTY ^ 1, words)
    landing.post(rooms, live & healthy, words, tile * words.shape[1], SHAPES.return_stride // 4)


@triton.jit
def _routes(lane: Lane, tokens: tl.tensor, exists: tl.tensor, LANE: tl.constexpr) -> tuple[tl.tensor, ...]:
    words = ()
    for word in tl.static_range(tl.constexpr(LANE.rows.rank_words)):
        words = words + (tl.load(route_pointers(lane.local, tokens, word, LANE), exists, other=0),)  # type: ignore[assignment]
    return words


@triton.jit
def _add_up(
    polling: Polling,
    healthy: tl.tensor,
    tokens: tl.tensor,
    routes: tl.tuple,
    tile: tl.tensor,
    LANE: tl.constexpr,
    JOB: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """One tile's sums, in rank order, and whether all is still well. It isn't unless every rank is `ready`."""
    DTYPE: tl.constexpr = LANE.rows.returned.value_type
    COLUMNS: tl.constexpr = JOB.added_columns
    WORDS: tl.constexpr = COLUMNS * DTYPE.primitive_bitwidth // 32
    LIMIT: tl.constexpr = LANE.rows.return_stride // 4
    own, state = polling.lane.own, landing.WAITING + 0 * tile
    total = tl.zeros((tokens.shape[0], COLUMNS), tl.float32)
    while state == landing.WAITING:
        ranks = tl.arange(0, WORDS)[None, :]
        flags, wanted = pointer(own + LANE.ready, tl.int64) + ranks, (ranks < LANE.rows.ranks) & healthy
        ready = tl.load(flags, wanted, other=polling.step, volatile=True)
        total, awaited = tl.zeros(total.shape, tl.float32), tl.where(ready < polling.step, ranks, landing.NOBODY)
        for word in tl.static_range(tl.constexpr(LANE.rows.rank_words)):
            bits = routes[word]
            for index in tl.static_range(tl.constexpr(LANE.rows.fanout)):
                holder, hit, bits = next_destination(bits, word, index, LANE)
                words = landing.look(_rooms(own, holder, tokens, LANE), hit & healthy, tile * WORDS, WORDS, LIMIT)
                awaited = tl.where(words == EMPTY, (holder + 0 * tokens)[:, None], awaited)
                total += narrow.widen(landing.from_words(words, DTYPE))
        state = landing.judge(polling, awaited, 1, LANE)
    for word in tl.static_range(tl.constexpr(LANE.rows.rank_words)):
        left = routes[word]
        for index in tl.static_range(tl.constexpr(LANE.rows.fanout)):
            sender, has_sent, left = next_destination(left, word, index, LANE)
            landing.empty(_rooms(own, sender, tokens, LANE), has_sent, tile * WORDS, WORDS, LIMIT)
    return total, healthy & (state == landing.COMPLETE)


@triton.jit
def fill_output(
    polling: Polling,
    healthy: tl.tensor,
    out: tl.tensor,
    token_count: tl.tensor,
    item: tl.tensor,
    programs: tl.tensor,
    LANE: tl.constexpr,
    JOB: tl.constexpr,
) -> tl.tensor:
    """One program's share. Returns whether all is still well."""
    SHAPES: tl.constexpr = LANE.rows
    TILES: tl.constexpr = (LANE.rows.output + JOB.added_columns - 1) // JOB.added_columns
    while item // TILES * JOB.rows < token_count:
        tokens = item // TILES * JOB.rows + tl.arange(0, JOB.rows)
        routes = _routes(polling.lane, tokens, tokens < token_count, LANE)
        total, healthy = _add_up(polling, healthy, tokens, routes, item % TILES, LANE, JOB)
        store_totals(out, tokens, token_count, item % TILES, tl.where(healthy, total, float("nan")), SHAPES)
        item += programs
    return healthy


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
    step, healthy = tl.load(state + RETURNING_STEP), tl.load(state + FAULT) == 0
    if program >= senders:
        polling, waiters, item = start_polling(lane, step), tl.num_programs(0) - senders, program - senders - 1
        if item < 0:
            tl.store(state + LAST_RECORDS, tl.load(state + THIS_RECORDS))
            healthy = wait_for_all_ranks(lane, step, healthy, True, 1, LANE)
            tl.store(state + SENDING_STEP, step + 1)
            item += waiters
        healthy = fill_output(polling, healthy, out, token_count, item, waiters, LANE, JOB)
        tl.store(state + HALTED, 1, ~healthy)
    elif program == 0:
        _signal(lane, step, healthy, LANE)
    else:
        push(lane, healthy, partials, max_tokens, program - 1, LANE, JOB)
