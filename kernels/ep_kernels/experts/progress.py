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
"""One for each slot: its tiles of the first GEMM that are complete."""

_MOST_LOOKS = tl.constexpr(2**27)
"""About a minute. Only counters that something else has overwritten can take so long."""


def counter_count(most_slots: int) -> int:
    return SLOT_READY.value + most_slots


@triton.jit
def draw(counters: tl.tensor) -> tl.tensor:
    return uniform(tl.atomic_add(pointer(counters, tl.int32) + DRAWN, 1, sem="relaxed", scope="gpu"))


@triton.jit
def announce(counters: tl.tensor, index: tl.tensor) -> None:
    """Publish this program's stores, and count one more."""
    tl.debug_barrier()
    tl.atomic_add(pointer(counters, tl.int32) + index, 1, sem="release", scope="gpu")


@triton.jit
def wait_until(counters: tl.tensor, index: tl.tensor, count: tl.tensor) -> None:
    """The limit is in looks and not in time, since a GPU that is shared can pause the whole launch."""
    counter, looks = pointer(counters, tl.int32) + index, 0
    while uniform(tl.atomic_add(counter, 0, sem="acquire", scope="gpu")) != count:
        looks += 1
        if sm() == 0:
            tl.static_assert(False, "the interpreter runs the items in order, so none can be missing")
        elif looks == _MOST_LOOKS:
            tl.inline_asm_elementwise("trap; // $0", "=r", [], tl.int32, is_pure=False, pack=1)


@triton.jit
def is_last_to_leave(spare_number: tl.tensor) -> tl.tensor:
    """Every program draws one number past the items. `spare_number` counts from there."""
    return spare_number == tl.num_programs(0) - 1


@triton.jit
def clear(counters: tl.tensor, MOST_SLOTS: tl.constexpr) -> None:
    words = pointer(counters, tl.int32)
    tl.store(words + 32 * tl.arange(0, 4), 0)
    tl.store(words + SLOT_READY + tl.arange(0, MOST_SLOTS), 0)
