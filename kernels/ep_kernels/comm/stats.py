"""A lane's counters. No kernel reads them or waits for an addition, so they cost a step nearly nothing."""

import triton
import triton.language as tl

from ep_kernels.runtime.signals import now_ns
from ep_kernels.runtime.target import pointer


@triton.jit
def count_sent(local: tl.tensor, peers: tl.tensor, rows: tl.tensor, ENCODING: tl.constexpr, LANE: tl.constexpr) -> None:
    """`rows` more went to each of `peers`."""
    counters, rows = pointer(local + LANE.sent, tl.int64) + peers, rows.to(tl.int64)
    tl.atomic_add(counters, rows, rows > 0, sem="relaxed")
    tl.atomic_add(counters + LANE.rows.ranks, rows * LANE.rows.wire_bytes(ENCODING), rows > 0, sem="relaxed")


@triton.jit
def count_picks(local: tl.tensor, places: tl.tensor, LANE: tl.constexpr) -> None:
    """The picks that each rank serves, for each of which a result returns."""
    BINS: tl.constexpr = LANE.rows.padded_ranks if LANE.rows.padded_ranks > 32 else 32
    ranks = tl.ravel(places) >> LANE.rows.rank_shift
    counts = tl.histogram(ranks & (BINS - 1), BINS, ranks >= 0)
    counters = pointer(local + LANE.sent, tl.int64) + 2 * LANE.rows.ranks + tl.arange(0, BINS)
    tl.atomic_add(counters, counts.to(tl.int64), counts > 0, sem="relaxed")


@triton.jit
def count_waits(local: tl.tensor, peers: tl.tensor, waited_ns: tl.tensor, LANE: tl.constexpr) -> None:
    tl.atomic_add(pointer(local + LANE.waited, tl.int64) + peers, waited_ns, waited_ns > 0, sem="relaxed")


@triton.jit
def clock_kernel(total: tl.int64, sign: tl.int64) -> None:
    """Launched with -1 before a wait and with 1 after it, it adds the wait's nanoseconds to the int64 at `total`."""
    tl.atomic_add(pointer(total, tl.int64), sign * now_ns(), sem="relaxed")
