"""Bounded waits, and what a rank does when one fails: record the fault for its host and bid its peers farewell.

A fault is one int64: kind, culprit << 8, reporter << 18, returning << 28, detail << 32. The same word is the
*farewell* that a rank leaves in each peer's memory, which ends the peer's waits on it at once.
"""

import triton
import triton.language as tl

from ep_kernels.comm.arguments import Lane
from ep_kernels.comm.layout import (
    FAULT,
    FAULT_RECORD,
    HALTED,
    RANK_BITS,
    RANK_MASK,
    RETURNING_STEP,
    SENDING_STEP,
    TIMEOUT_NS,
)
from ep_kernels.comm.stats import count_waits
from ep_kernels.runtime.signals import raise_flags, rank_threads, spin
from ep_kernels.runtime.target import follow_previous_kernel, pointer

TIMED_OUT = tl.constexpr(1)
MISMATCH = tl.constexpr(2)
BAD_ID = tl.constexpr(3)
BAD_SCALE = tl.constexpr(4)
REFUSED = tl.constexpr(5)
CLOSED = tl.constexpr(6)
STALE = tl.constexpr(7)
RECOVERING = tl.constexpr(8)
RECORD_WORDS = 4


@triton.jit
def peer_bases(local: tl.tensor, ranks: tl.tensor, LANE: tl.constexpr) -> tl.tensor:
    """The address of this lane in the peer memory of each of `ranks`."""
    return tl.load(pointer(local + LANE.peers, tl.int64) + ranks, ranks < LANE.rows.ranks, other=0)


@triton.jit
def fault_word(
    KIND: tl.constexpr, culprit: tl.tensor, reporter: tl.tensor, RETURNING: tl.constexpr, detail: tl.tensor
) -> tl.tensor:
    ranks = culprit | (reporter << RANK_BITS) | RETURNING * 2**20
    return ((ranks << 8) | KIND).to(tl.int64) | (detail.to(tl.int64) << 32)


@triton.jit
def report(
    local: tl.tensor,
    rank: tl.tensor,
    fault: tl.tensor,
    step: tl.tensor,
    theirs: tl.tensor,
    ours: tl.tensor,
    LANE: tl.constexpr,
) -> None:
    """The lane's first fault goes to the host's record (fault, step, theirs, ours) and to every peer."""
    state = pointer(local, tl.int64)
    if tl.atomic_cas(state + FAULT, tl.zeros((), tl.int64), fault) == 0:
        record = tl.load(state + FAULT_RECORD)
        tl.store(pointer(record, tl.int64) + 1, step)
        tl.store(pointer(record, tl.int64) + 2, theirs)
        tl.store(pointer(record, tl.int64) + 3, ours)
        peers = rank_threads(LANE.rows.padded_ranks)
        raise_flags(record + peers, fault, peers == 0)
        raise_flags(peer_bases(local, peers, LANE) + LANE.farewells + 8 * rank, fault, peers < LANE.rows.ranks)


@triton.jit
def wait_for(
    lane: Lane,
    step: tl.tensor,
    flags: tl.tensor,
    want: tl.tensor,
    awaited: tl.tensor,
    healthy: tl.tensor,
    timed: tl.tensor,
    RETURNING: tl.constexpr,
    LANE: tl.constexpr,
    TIMEOUTS: tl.constexpr = 1,
) -> tl.tensor:
    """Wait until the `awaited` ranks have raised their `flags` (in this rank's memory) to `want`.

    Returns, the same in every thread, whether they did. If not, the fault is reported. An unhealthy lane has
    reported already, and doesn't wait. A `timed` wait goes into the counters.
    """
    own, local, rank = lane.own, lane.local, lane.rank
    peers = rank_threads(LANE.rows.padded_ranks)
    timeout_ns = tl.load(pointer(local, tl.int64) + TIMEOUT_NS)
    limit_ns = timeout_ns * TIMEOUTS
    arrived, farewells, waited = spin(flags, own + LANE.farewells + 8 * peers, want, limit_ns, awaited & healthy)
    # A rank that timed out stops keeping its buffers for slow peers, so even its earlier flags are void.
    left = (farewells != 0) & (~arrived | ((farewells & 0xFF) == TIMED_OUT))
    # The highest code wins: a farewell explains more than a silence, and the lowest rank is named.
    codes = tl.where(left, 2, (~arrived).to(tl.int32))
    codes = tl.where(codes > 0, (codes << RANK_BITS) | (peers ^ RANK_MASK), 0)
    code = tl.max(tl.where(healthy, codes, 1), axis=0)
    tl.debug_barrier()
    if code > 1:
        culprit = ~code & RANK_MASK
        if code >> RANK_BITS == 2:
            fault = tl.load(pointer(own + LANE.farewells, tl.int64) + culprit, volatile=True)
        else:
            fault = fault_word(TIMED_OUT, culprit, rank, RETURNING, code * 0)
        # A slow peer may still be reading our outbox, which the next step's experts will overwrite.
        raise_flags(peer_bases(local, peers, LANE) + LANE.voided, fault, peers < LANE.rows.ranks)
        report(local, rank, fault, step, 0, 0, LANE)
        # A release of nothing new, so that the words above have landed before this kernel ends.
        raise_flags(local + 8 * TIMEOUT_NS + 0 * peers, timeout_ns, peers == 0)
    count_waits(local, peers, tl.where(timed, waited, 0), LANE)
    return code == 0


@triton.jit
def is_voided(lane: Lane, LANE: tl.constexpr) -> tl.tensor:
    """Whether some rank has given up its outbox. Call it when this program's reads from outboxes have ended."""
    tl.debug_barrier()
    # Each thread reads for itself, and they must all take one branch.
    words = tl.load(pointer(lane.own + LANE.voided, tl.int32) + 0 * rank_threads(1), volatile=True)
    return tl.max(words, axis=0) != 0


@triton.jit
def raise_on_all_ranks(
    local: tl.tensor, rank: tl.tensor, FLAGS: tl.constexpr, step: tl.tensor, healthy: tl.tensor, LANE: tl.constexpr
) -> None:
    peers = rank_threads(LANE.rows.padded_ranks)
    raise_flags(peer_bases(local, peers, LANE) + FLAGS + 8 * rank, step, (peers < LANE.rows.ranks) & healthy)


@triton.jit
def wait_for_all_ranks(
    lane: Lane, step: tl.tensor, healthy: tl.tensor, timed: tl.tensor, RETURNING: tl.constexpr, LANE: tl.constexpr
) -> tl.tensor:
    peers = rank_threads(LANE.rows.padded_ranks)
    flags = lane.own + (LANE.ready if RETURNING else LANE.arrived) + 8 * peers
    return wait_for(lane, step, flags, step, peers < LANE.rows.ranks, healthy, timed, RETURNING, LANE)


@triton.jit
def gate_kernel(lane: Lane, signal: tl.int32, LANE: tl.constexpr, RETURNING: tl.constexpr) -> None:
    """One program that waits in place of the next kernel's many, which leaves the GPU to other lanes meanwhile."""
    follow_previous_kernel(LANE.is_only_lane)
    state = pointer(lane.local, tl.int64)
    step = tl.load(state + (RETURNING_STEP if RETURNING else SENDING_STEP))
    healthy = tl.load(state + (FAULT if RETURNING else HALTED)) == 0
    if signal != 0:
        raise_on_all_ranks(lane.local, lane.rank, LANE.ready, step, healthy, LANE)
    healthy = wait_for_all_ranks(lane, step, healthy, True, RETURNING, LANE)
    tl.store(state + HALTED, 1, ~healthy)


@triton.jit
def farewell_kernel(lane: Lane, fault: tl.int64, LANE: tl.constexpr) -> None:
    """The abort header: tells the peers that this rank will send nothing more, and why."""
    report(lane.local, lane.rank, fault, 0, 0, 0, LANE)
