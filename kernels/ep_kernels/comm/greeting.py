"""Tests freshly mapped peer memory the way that steps will use it: with a kernel's own loads and stores."""

import triton
import triton.language as tl

from ep_kernels.runtime.target import pointer

LANES = tl.constexpr(128)


@triton.jit
def greeting_kernel(buffers: tl.int64, seen: tl.int64, ranks: tl.int32, rank: tl.int32, greeting: tl.int64) -> None:
    """In a rank's buffer, int64 word r is rank r's to write. Write `greeting` to each, and read its owner's word.

    `buffers` holds an address for each rank, or 0 to leave that rank out.
    """
    peers = tl.program_id(0) * LANES + tl.arange(0, LANES)
    addresses = tl.load(pointer(buffers, tl.int64) + peers, peers < ranks, other=0)
    words, mapped = addresses.to(tl.pointer_type(tl.int64)), addresses != 0
    tl.store(words + rank, greeting, mapped)
    tl.store(pointer(seen, tl.int64) + peers, tl.load(words + peers, mapped, other=0), peers < ranks)
