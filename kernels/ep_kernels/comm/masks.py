"""Shows on the device which ranks are out, so that a fault in a graph's replay is seen with no host sync."""

import triton
import triton.language as tl

from ep_kernels.comm.faults import CLOSED, REFUSED, TIMED_OUT
from ep_kernels.comm.layout import RANK_MASK
from ep_kernels.runtime.target import pointer


@triton.jit
def show_mask_kernel(
    out: tl.int64,
    earlier: tl.int64,
    masked: tl.int64,
    flags: tl.int64,
    flag_stride: tl.int64,
    flag_count: tl.int32,
    suspect: tl.int32,
    rank: tl.int32,
    size: tl.int32,
    PADDED_RANKS: tl.constexpr,
    PADDED_FLAGS: tl.constexpr,
    ARE_FAULT_WORDS: tl.constexpr,
) -> None:
    """`out` is `earlier` and the ranks that `flags` blame, or else `suspect`, which is -1 if the host knows of none.

    A fault always sets an entry that `masked` lacks. If it blames no other such rank, that is this rank's own.
    """
    ranks, lanes = tl.arange(0, PADDED_RANKS), tl.arange(0, PADDED_FLAGS)
    words = tl.load(pointer(flags, tl.int64) + lanes * flag_stride, lanes < flag_count, other=0, volatile=True)
    blamed = rank + 0 * lanes
    if ARE_FAULT_WORDS:
        kinds = words & 0xFF
        is_loss = (kinds == TIMED_OUT) | (kinds == REFUSED) | (kinds == CLOSED)
        blamed = tl.where(is_loss, ((words >> 8) & RANK_MASK).to(tl.int32), blamed)
    blamed = tl.where(suspect >= 0, suspect, blamed)
    blamed = tl.where(tl.load(pointer(masked, tl.int32) + blamed, blamed < size, other=1) != 0, rank, blamed)
    blamed = tl.where((words != 0) | (suspect >= 0), blamed, -1)
    shown = tl.max((blamed[:, None] == ranks[None, :]).to(tl.int32), axis=0)
    shown |= tl.load(pointer(earlier, tl.int32) + ranks, ranks < size, other=0)
    tl.store(pointer(out, tl.int32) + ranks, shown, ranks < size)
