"""The whole of a small step on one of several ranks, in one launch. Its peers may run theirs in three.

Its items are, in order: the senders, the unpackers of the picks, the takers of the rows, the two GEMMs, `ready`, the
pushers of the sums, a watcher, and the adders. An item waits only for earlier kinds of items, here and on the peers.
A tile starts when its own rows have been taken, and a row's sum goes home when its own experts have ended.
"""

import dataclasses
from typing import NamedTuple

import triton
import triton.language as tl

from ep_kernels.comm.arguments import Header, Inputs, Lane, Unpack
from ep_kernels.comm.faults import raise_on_all_ranks, wait_for_all_ranks
from ep_kernels.comm.landed import Landed
from ep_kernels.comm.landing import start_polling
from ep_kernels.comm.layout import FAULT, HALTED, LAST_RECORDS, SENDING_STEP, THIS_RECORDS, TIMEOUT_NS
from ep_kernels.comm.small_dispatch import fill_inbox, read_state, unpack_landed
from ep_kernels.comm.small_return import fill_output, push
from ep_kernels.comm.small_send import next_copy, send_half
from ep_kernels.comm.small_tiles import SmallDispatchJob, SmallReturnJob
from ep_kernels.experts import progress, scheduler
from ep_kernels.experts.arguments import Groups, Operands
from ep_kernels.experts.fused import Half, Sharing, run_gemms
from ep_kernels.experts.scheduler import GemmTile
from ep_kernels.picks.sums import Partials
from ep_kernels.runtime.signals import rank_threads
from ep_kernels.runtime.target import follow_previous_kernel, padded, pointer

_UNPACKED = progress.ROWS_READY
"""Counts the senders and the unpackers."""
# The counters from `Items.own_counters` on. They lie as those of `progress` do, so that its `clear` serves them too.
_TAKERS_ENDED = tl.constexpr(0)
_VERDICT = tl.constexpr(32)
"""Whether the dispatch went well. One item decides, since a rank that raises `ready` owes all its sums."""
_INFORMED = tl.constexpr(64)
"""The programs that know where the items end, and the watcher once it has seen every other count end."""
_ROW_TILES = progress.SLOT_READY
"""One for each row: its tiles that are in the inbox."""
_FAULTED, _HEALTHY = tl.constexpr(1), tl.constexpr(2)


@dataclasses.dataclass(frozen=True)
class SmallJob:
    dispatch: SmallDispatchJob
    up: Half
    down: Half
    back: SmallReturnJob
    sum_applies_router_weights: bool


class Items(NamedTuple):
    """How many of each kind there are. All but a sender loop over their share of the work."""

    senders: tl.int32
    unpackers: tl.int32
    takers: tl.int32
    pushers: tl.int32
    adders: tl.int32
    row_tiles: tl.int32
    own_counters: tl.int32
    """Where they start among the GEMMs' counters."""


@triton.jit
def _dispatch(
    lane: Lane,
    inputs: Inputs,
    header: Header,
    options: Unpack,
    items: Items,
    counters: tl.tensor,
    LANE: tl.constexpr,
    JOB: tl.constexpr,
) -> tl.tensor:
    """Returns the first number drawn past the takers."""
    LANDING: tl.constexpr = LANE.landing
    ENCODING: tl.constexpr = JOB.encoding
    step, healthy, last_records = read_state(lane)
    number = progress.draw(counters)
    while number < items.senders:
        send_half(lane, step, healthy, last_records, inputs, header, number, items.senders, LANDING, JOB)
        if number == 0:
            # The wait for a peer's flag and that for its words can each take a timeout.
            progress.allow_for_peers(counters, 2 * tl.load(pointer(lane.local, tl.int64) + TIMEOUT_NS))
        progress.announce(counters, _UNPACKED)
        number = progress.draw(counters)
    landed = Landed(start_polling(lane, step), lane.own + next_copy(last_records, LANE), header.max_tokens)
    first_taker = items.senders + items.unpackers
    while number < first_taker:
        unpack_landed(landed, healthy, options, number - items.senders, items.unpackers, LANE, ENCODING, JOB)
        progress.announce(counters, _UNPACKED)
        number = progress.draw(counters)
    while number < first_taker + items.takers:
        tallies = counters + 4 * (items.own_counters + _ROW_TILES)
        fill_inbox(landed, healthy, number - first_taker, items.takers, tallies, LANE, JOB)
        progress.announce(counters, items.own_counters + _TAKERS_ENDED)
        number = progress.draw(counters)
    return number


@triton.jit
def _await_rows(counters: tl.tensor, groups: Groups, tile: GemmTile, items: Items, UP: tl.constexpr) -> None:
    """After a fault they may never come, so the end of all takers ends this wait too."""
    ROWS: tl.constexpr = UP.tiling.rows
    GEMM: tl.constexpr = UP.gemm
    ended, looks = items.own_counters + _TAKERS_ENDED, tl.zeros((), tl.int64)
    is_waiting = progress.look(counters, ended) < items.takers
    if is_waiting:
        steps = rank_threads(ROWS)
        rows = scheduler.batch_rows_of(groups, tile, tl.minimum(steps, tile.left - 1), GEMM).to(tl.int32)
        wanted = tl.where(steps < tl.minimum(tile.left, ROWS), items.row_tiles, 0)
        while is_waiting:
            is_waiting = progress.any_is_short(counters, items.own_counters + _ROW_TILES + rows, wanted)
            if is_waiting:
                looks, is_waiting = progress.count_look(counters, looks), progress.look(counters, ended) < items.takers


@triton.jit
def _announce_results(counters: tl.tensor, tile: GemmTile) -> None:
    progress.announce(counters, progress.SLOT_READY + tile.slot)


@triton.jit
def _await_slots(
    counters: tl.tensor, groups: Groups, slots: tl.tensor, BOTH_GEMMS: tl.constexpr, JOB: tl.constexpr
) -> None:
    """All tiles of those `slots` that exist."""
    BLOCKS: tl.constexpr = JOB.up.blocks + BOTH_GEMMS * JOB.down.blocks
    counts = scheduler.counts_of(groups, tl.where(slots < 0, groups.slots, slots))
    progress.wait_until_each(counters, progress.SLOT_READY + slots, tl.cdiv(counts, JOB.up.tiling.rows) * BLOCKS)


@triton.jit
def _raise_ready(
    lane: Lane, groups: Groups, items: Items, counters: tl.tensor, LANE: tl.constexpr, JOB: tl.constexpr
) -> None:
    """With a release, since no kernel has ended since the landings were emptied and the inbox was read."""
    SLOTS: tl.constexpr = JOB.up.gemm.most_slots
    state = pointer(lane.local, tl.int64)
    step = tl.load(state + SENDING_STEP)
    progress.wait_until(counters, items.own_counters + _TAKERS_ENDED, items.takers)
    # An atomic, so that all threads get the same answer.
    healthy = tl.atomic_add(state + FAULT, 0, sem="relaxed", scope="gpu") == 0
    progress.announce(counters, items.own_counters + _VERDICT, tl.where(healthy, _HEALTHY, _FAULTED))
    _await_slots(counters, groups, rank_threads(SLOTS), False, JOB)
    raise_on_all_ranks(lane.local, lane.rank, LANE.ready, step, healthy, LANE)


@triton.jit
def _went_well(items: Items, counters: tl.tensor) -> tl.tensor:
    return progress.wait_until(counters, items.own_counters + _VERDICT, _FAULTED) == _HEALTHY


@triton.jit
def _push_sums(
    lane: Lane,
    down: Operands,
    max_tokens: tl.tensor,
    item: tl.tensor,
    items: Items,
    counters: tl.tensor,
    LANE: tl.constexpr,
    JOB: tl.constexpr,
) -> None:
    BACK: tl.constexpr = JOB.back
    TILES: tl.constexpr = (LANE.rows.output + BACK.pushed_columns - 1) // BACK.pushed_columns
    PICKS: tl.constexpr = BACK.rows * LANE.rows.top_k
    weights = down.groups.router_weights if JOB.sum_applies_router_weights else 0 * lane.local
    partials, row_count = Partials(down.result.rows.elements, lane.local + LANE.local_ids, weights), LANE.rows.ranks
    row_count *= max_tokens
    healthy, steps = _went_well(items, counters), rank_threads(padded(PICKS))
    while item // TILES * BACK.rows < row_count:
        picks = item // TILES * PICKS + steps
        exists = (steps < PICKS) & (picks < row_count * LANE.rows.top_k)
        slots = tl.load(pointer(partials.positions, tl.int32) + picks, exists, other=-1)
        if tl.max(slots, 0) >= 0:
            _await_slots(counters, down.groups, slots, True, JOB)
            push(lane, healthy, partials, max_tokens, item, LANE, BACK)
        item += items.pushers


@triton.jit
def _return(
    number: tl.tensor,
    lane: Lane,
    header: Header,
    down: Operands,
    out: tl.tensor,
    items: Items,
    first: tl.tensor,
    counters: tl.tensor,
    LANE: tl.constexpr,
    JOB: tl.constexpr,
) -> tl.tensor:
    """Its items start at `first`. Returns how far past them this program's last number is."""
    SLOTS: tl.constexpr = JOB.up.gemm.most_slots
    BACK: tl.constexpr = JOB.back
    if number == first:
        _raise_ready(lane, down.groups, items, counters, LANE, JOB)
        number = progress.draw(counters)
    watcher = first + 1 + items.pushers
    while number < watcher:
        _push_sums(lane, down, header.max_tokens, number - first - 1, items, counters, LANE, JOB)
        number = progress.draw(counters)
    while number <= watcher + items.adders:
        step, healthy = tl.load(pointer(lane.local, tl.int64) + SENDING_STEP), _went_well(items, counters)
        if number == watcher:
            # Or else this rank's own GEMMs would go into the counters as time spent waiting.
            _await_slots(counters, down.groups, rank_threads(SLOTS), True, JOB)
            progress.announce(counters, items.own_counters + _INFORMED)
            healthy = wait_for_all_ranks(lane, step, healthy, True, 1, LANE)
        else:
            polling, adder = start_polling(lane, step), number - watcher - 1
            healthy = fill_output(polling, healthy, out, header.token_count, adder, items.adders, LANE, BACK)
        tl.store(pointer(lane.local, tl.int64) + HALTED, 1, ~healthy)
        number = progress.draw(counters)
    return number - (watcher + items.adders + 1)


@triton.jit
def _end_step(lane: Lane, items: Items, counters: tl.tensor, LANE: tl.constexpr, JOB: tl.constexpr) -> None:
    """Only when all items have ended, since they read this state."""
    SLOTS: tl.constexpr = JOB.up.gemm.most_slots
    state = pointer(lane.local, tl.int64)
    step, records = tl.load(state + SENDING_STEP), tl.load(state + THIS_RECORDS)
    progress.wait_until(counters, items.own_counters + _INFORMED, tl.num_programs(0) + 1)
    tl.debug_barrier()
    tl.store(state + SENDING_STEP, step + 1)
    tl.store(state + LAST_RECORDS, records)
    progress.clear(counters, SLOTS)
    progress.clear(counters + 4 * items.own_counters, padded(LANE.rows.ranks * LANE.small_tokens))


@triton.jit
def small_layer_kernel(
    lane: Lane,
    inputs: Inputs,
    header: Header,
    options: Unpack,
    out: tl.int64,
    items: Items,
    up: Operands,
    down: Operands,
    sharing: Sharing,
    LANE: tl.constexpr,
    JOB: tl.constexpr,
) -> None:
    DISPATCH: tl.constexpr = JOB.dispatch
    UP: tl.constexpr = JOB.up
    DOWN: tl.constexpr = JOB.down
    follow_previous_kernel()
    counters = sharing.counters
    number = _dispatch(lane, inputs, header, options, items, counters, LANE, DISPATCH)
    # Programs that polled the picks for themselves could disagree after a fault, and would count different items.
    progress.wait_until(counters, _UNPACKED, items.senders + items.unpackers)
    counts = scheduler.counts_of(up.groups, tl.arange(0, UP.gemm.most_slots))
    tl.atomic_add(pointer(counters, tl.int32) + items.own_counters + _INFORMED, 1, sem="relaxed", scope="gpu")
    first = items.senders + items.unpackers + items.takers
    number, first, _ = run_gemms(
        number, first, up, down, counts, items, sharing, UP, DOWN, _await_rows, _announce_results
    )
    spare_number = _return(number, lane, header, down, out, items, first, counters, LANE, JOB)
    if progress.is_last_to_leave(spare_number):
        _end_step(lane, items, counters, LANE, JOB)
