"""Bounded waits, and what a rank does when one fails: record the fault for its host and bid its peers farewell.

A fault is one int64: kind, culprit << 8, reporter << 16, returning << 24, detail << 32. The same word is the
*farewell* that a rank leaves in each peer's memory, which ends the peer's waits on it at once.
"""

import triton
import triton.language as tl

from ep_kernels.comm.layout import FAULT, FAULT_RECORD, TIMEOUT_NS
from ep_kernels.comm.signals import raise_flags, rank_lanes, spin
from ep_kernels.runtime.target import pointer

TIMED_OUT = tl.constexpr(1)
MISMATCH = tl.constexpr(2)
BAD_ID = tl.constexpr(3)
BAD_SCALE = tl.constexpr(4)
REFUSED = tl.constexpr(5)
CLOSED = tl.constexpr(6)
RECORD_WORDS = 4


@triton.jit
def peer_bases(local: tl.tensor, ranks: tl.tensor, L: tl.constexpr) -> tl.tensor:
    """The address of this lane in the peer memory of each of `ranks`."""
    return tl.load(pointer(local + L.peers, tl.int64) + ranks, ranks < L.rows.ranks, other=0)


@triton.jit
def fault_word(
    KIND: tl.constexpr, culprit: tl.tensor, reporter: tl.tensor, RETURNING: tl.constexpr, detail: tl.tensor
) -> tl.tensor:
    return ((culprit << 8) | (reporter << 16) | (RETURNING << 24) | KIND).to(tl.int64) | (detail.to(tl.int64) << 32)


@triton.jit
def report(
    local: tl.tensor,
    rank: tl.tensor,
    fault: tl.tensor,
    step: tl.tensor,
    theirs: tl.tensor,
    ours: tl.tensor,
    L: tl.constexpr,
) -> None:
    """The lane's first fault goes to the host's record (fault, step, theirs, ours) and to every peer."""
    state = pointer(local, tl.int64)
    if tl.atomic_cas(state + FAULT, tl.zeros((), tl.int64), fault) == 0:
        record = tl.load(state + FAULT_RECORD)
        tl.store(pointer(record, tl.int64) + 1, step)
        tl.store(pointer(record, tl.int64) + 2, theirs)
        tl.store(pointer(record, tl.int64) + 3, ours)
        lanes = rank_lanes(L.rows.rank_lanes)
        raise_flags(record + lanes, fault, lanes == 0)
        raise_flags(peer_bases(local, lanes, L) + L.farewells + 8 * rank, fault, lanes < L.rows.ranks)


@triton.jit
def wait_for(
    own: tl.tensor,
    local: tl.tensor,
    rank: tl.tensor,
    step: tl.tensor,
    flags: tl.tensor,
    want: tl.tensor,
    awaited: tl.tensor,
    healthy: tl.tensor,
    RETURNING: tl.constexpr,
    L: tl.constexpr,
) -> tl.tensor:
    """Wait until the `awaited` ranks have raised their `flags` (in this rank's memory) to `want`.

    Returns, the same in every thread, whether they did. If not, the fault is reported. An unhealthy lane has
    reported already, and doesn't wait.
    """
    lanes = rank_lanes(L.rows.rank_lanes)
    timeout_ns = tl.load(pointer(local, tl.int64) + TIMEOUT_NS)
    arrived, farewells = spin(flags, own + L.farewells + 8 * lanes, want, timeout_ns, awaited & healthy)
    # A rank that timed out stops keeping its buffers for slow peers, so even its earlier flags are void.
    left = (farewells != 0) & (~arrived | ((farewells & 0xFF) == TIMED_OUT))
    # The highest code wins: a farewell explains more than a silence, and the lowest rank is named.
    codes = tl.where(left, 0x2FF - lanes, tl.where(arrived, 0, 0x1FF - lanes))
    code = tl.max(tl.where(healthy, codes, 1), axis=0)
    tl.debug_barrier()
    if code > 1:
        culprit = 0xFF - (code & 0xFF)
        if code >= 0x200:
            fault = tl.load(pointer(own + L.farewells, tl.int64) + culprit, volatile=True)
        else:
            fault = fault_word(TIMED_OUT, culprit, rank, RETURNING, code * 0)
        report(local, rank, fault, step, 0, 0, L)
    return code == 0


@triton.jit
def raise_on_all_ranks(
    local: tl.tensor, rank: tl.tensor, FLAGS: tl.constexpr, step: tl.tensor, healthy: tl.tensor, L: tl.constexpr
) -> None:
    lanes = rank_lanes(L.rows.rank_lanes)
    raise_flags(peer_bases(local, lanes, L) + FLAGS + 8 * rank, step, (lanes < L.rows.ranks) & healthy)


@triton.jit
def wait_for_all_ranks(
    own: tl.tensor,
    local: tl.tensor,
    rank: tl.tensor,
    step: tl.tensor,
    healthy: tl.tensor,
    RETURNING: tl.constexpr,
    L: tl.constexpr,
) -> tl.tensor:
    lanes = rank_lanes(L.rows.rank_lanes)
    flags = own + (L.ready if RETURNING else L.arrived) + 8 * lanes
    return wait_for(own, local, rank, step, flags, step, lanes < L.rows.ranks, healthy, RETURNING, L)


@triton.jit
def farewell_kernel(local: tl.int64, rank: tl.int32, fault: tl.int64, L: tl.constexpr) -> None:
    """The abort header: tells the peers that this rank will send nothing more, and why."""
    report(local, rank, fault, 0, 0, 0, L)
