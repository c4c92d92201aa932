"""How the programs of one launch share work whose items depend on each other.

Items are numbered so that each depends only on earlier ones, and a program draws its next number when it is free.
Whoever waits therefore waits for programs that are running, however few of them the GPU has room for.

The counters are int32. They are zero before a launch, and again after it.
"""

import triton
import triton.language as tl

from ep_kernels.runtime.target import pointer, sm, uniform

# Each of the first three has a cache line to itself.
DRAWN = tl.constexpr(0)
ROWS_READY = tl.constexpr(32)
RESULTS_READY = tl.constexpr(64)
SLOT_READY = tl.constexpr(96)
"""One for each slot: its tiles of the first GEMM that are complete. A launch may go on to count the second's."""
_PATIENCE = tl.constexpr(1)
"""Further rounds of looks, in a launch whose items wait for other ranks."""

_ROUND_BITS = tl.constexpr(27)
"""A round of looks takes about a minute. Only counters that something else has overwritten can take so long."""
_SHORTEST_ROUND_NS = tl.constexpr(2**33)
_ACQUIRE = tl.constexpr("{ .reg .pred p; setp.gt.s32 p, $2, 0; mov.b32 $0, 0; @p ld.acquire.gpu.global.b32 $0, [$1]; }")


def counter_count(most_slots: int) -> int:
    return SLOT_READY.value + most_slots


@triton.jit
def draw(counters: tl.tensor) -> tl.tensor:
    return uniform(tl.atomic_add(pointer(counters, tl.int32) + DRAWN, 1, sem="relaxed", scope="gpu"))


@triton.jit
def announce(counters: tl.tensor, index: tl.tensor, more: tl.tensor = 1) -> None:
    """Publish this program's stores, and count on."""
    tl.debug_barrier()
    tl.atomic_add(pointer(counters, tl.int32) + index, more, sem="release", scope="gpu")


@triton.jit
def allow_for_peers(counters: tl.tensor, longest_ns: tl.tensor) -> None:
    """Let every wait of this launch last that much longer."""
    rounds = tl.minimum(longest_ns // _SHORTEST_ROUND_NS + 1, 2**30)
    tl.store(pointer(counters, tl.int32) + _PATIENCE, rounds.to(tl.int32))


@triton.jit
def look(counters: tl.tensor, index: tl.tensor) -> tl.tensor:
    return uniform(tl.atomic_add(pointer(counters, tl.int32) + index, 0, sem="acquire", scope="gpu"))


@triton.jit
def any_is_short(counters: tl.tensor, indices: tl.tensor, counts: tl.tensor) -> tl.tensor:
    """Of several counters. There are at least as many `indices` as threads, so that no two threads share one."""
    words = pointer(counters, tl.int32) + indices
    if sm() == 0:
        seen = tl.load(words, counts > 0, other=0)
    else:
        seen = tl.inline_asm_elementwise(_ACQUIRE, "=r,l,r", [words, counts], tl.int32, is_pure=False, pack=1)
    return uniform(tl.max((seen < counts).to(tl.int32), 0)) != 0


@triton.jit
def count_look(counters: tl.tensor, looks: tl.tensor) -> tl.tensor:
    """One that was in vain. The limit is in looks, not in time, since a shared GPU can pause the whole launch."""
    if sm() == 0:
        tl.static_assert(False, "the interpreter runs the items in order, so none can be missing")
    elif looks >> _ROUND_BITS > 0:
        if looks >> _ROUND_BITS > tl.load(pointer(counters, tl.int32) + _PATIENCE, volatile=True):
            tl.inline_asm_elementwise("trap; // $0", "=r", [], tl.int32, is_pure=False, pack=1)
    return looks + 1


@triton.jit
def wait_until(counters: tl.tensor, index: tl.tensor, count: tl.tensor) -> tl.tensor:
    """Until the counter is at least `count`. Returns it."""
    looks, seen = tl.zeros((), tl.int64), look(counters, index)
    while seen < count:
        looks, seen = count_look(counters, looks), look(counters, index)
    return seen


@triton.jit
def wait_until_each(counters: tl.tensor, indices: tl.tensor, counts: tl.tensor) -> None:
    looks = tl.zeros((), tl.int64)
    while any_is_short(counters, indices, counts):
        looks = count_look(counters, looks)


@triton.jit
def is_last_to_leave(spare_number: tl.tensor) -> tl.tensor:
    """Every program draws one number past the items. `spare_number` counts from there."""
    return spare_number == tl.num_programs(0) - 1


@triton.jit
def clear(counters: tl.tensor, MOST_SLOTS: tl.constexpr) -> None:
    words, firsts = pointer(counters, tl.int32), tl.arange(0, 128)
    tl.store(words + firsts, 0, firsts < SLOT_READY)
    tl.store(words + SLOT_READY + tl.arange(0, MOST_SLOTS), 0)
