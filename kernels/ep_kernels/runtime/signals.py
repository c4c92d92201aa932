"""Flags between ranks: the inline PTX, and its twin for the interpreter.

A flag is an int64 in the *reader's* memory that only grows. The writer's block takes a barrier and then stores it
with release at system scope, which publishes the stores of all its threads. A reader thread loads it with
acquire at system scope, and its block takes a barrier before anyone reads the data.
"""

import ctypes
import time
from typing import Any

import numpy as np
import triton
import triton.language as tl

from ep_kernels.runtime import interpreter
from ep_kernels.runtime.target import python_function, sm, threads

_RELEASE = tl.constexpr("""{
    .reg .pred wanted;
    setp.ne.s32 wanted, $3, 0;
    @wanted st.release.sys.global.b64 [$1], $2;
    mov.b32 $0, 0;
}""")

_RELAXED = tl.constexpr(_RELEASE.value.replace("release", "relaxed"))

_FOUR_WORDS = tl.constexpr("""{
    .reg .pred wanted;
    setp.ne.s32 wanted, $6, 0;
    @wanted st.relaxed.sys.global.v4.b32 [$1], {$2, $3, $4, $5};
    mov.b32 $0, 0;
}""")

# No barrier inside, so threads may disagree about the deadline without hanging their block.
_SPIN = tl.constexpr("""{
    .reg .pred stop;
    .reg .b64 flag, now, start;
    mov.b64 $0, 0;
    mov.b64 $1, 0;
    mov.b64 $2, 0;
    setp.eq.s32 stop, $7, 0;
    @stop bra DONE;
    mov.b64 start, 0;
POLL:
    ld.relaxed.sys.global.b64 $1, [$4];
    ld.acquire.sys.global.b64 flag, [$3];
    sub.s64 $0, flag, $5;
    setp.ge.s64 stop, $0, 0;
    @stop bra DONE;
    mov.u64 now, %globaltimer;
    setp.eq.s64 stop, start, 0;
    @stop mov.b64 start, now;
    sub.s64 $2, now, start;
    setp.lt.s64 stop, $2, $6;
    setp.eq.and.s64 stop, $1, 0, stop;
    @stop bra POLL;
    fence.acq_rel.sys;
    ld.acquire.sys.global.b64 flag, [$3];
    sub.s64 $0, flag, $5;
DONE:
}""")


@triton.jit
def rank_threads(RANKS: tl.constexpr) -> tl.tensor:
    """Element r stands for rank r. There are at least as many as threads, so that no two threads share one."""
    return tl.arange(0, RANKS if RANKS > threads() else threads())


@triton.jit
def raise_flags(addresses: tl.tensor, value: tl.tensor, mask: tl.tensor) -> None:
    """Publish this block's earlier stores, then write `value` to each masked address."""
    tl.debug_barrier()
    if sm() == 0:
        tl.atomic_xchg(addresses.to(tl.pointer_type(tl.int64)), value, mask, sem="release", scope="sys")
    else:
        arguments = [addresses, value.to(tl.int64), mask.to(tl.int32)]
        tl.inline_asm_elementwise(_RELEASE, "=r,l,l,r", arguments, tl.int32, is_pure=False, pack=1)


@triton.jit
def set_flags(addresses: tl.tensor, value: tl.tensor, mask: tl.tensor) -> None:
    """Write `value` to each masked address, and publish nothing."""
    if sm() == 0:
        tl.atomic_xchg(addresses.to(tl.pointer_type(tl.int64)), value, mask, sem="relaxed", scope="sys")
    else:
        arguments = [addresses, value.to(tl.int64), mask.to(tl.int32)]
        tl.inline_asm_elementwise(_RELAXED, "=r,l,l,r", arguments, tl.int32, is_pure=False, pack=1)


@triton.jit
def store_four_words(
    addresses: tl.tensor, first: tl.tensor, second: tl.tensor, third: tl.tensor, fourth: tl.tensor, mask: tl.tensor
) -> None:
    """16 bytes at once, of which a reader sees each 4 whole or not at all."""
    if sm() == 0:
        words = addresses.to(tl.pointer_type(tl.int32))[:, :, None, None] + tl.reshape(tl.arange(0, 4), (2, 2))
        tl.store(words, tl.join(tl.join(first, third), tl.join(second, fourth)), mask[:, :, None, None])
    else:
        arguments = [addresses, first, second, third, fourth, mask.to(tl.int32)]
        tl.inline_asm_elementwise(_FOUR_WORDS, "=r,l,r,r,r,r,r", arguments, tl.int32, is_pure=False, pack=1)


@python_function
def _interpreted_clock() -> tl.tensor:
    return interpreter.from_array(np.array([time.monotonic_ns()]), tl.int64, [])


@triton.jit
def now_ns() -> tl.tensor:
    """Each thread's own reading, so no branch may depend on it before a reduction."""
    if sm() == 0:
        now = _interpreted_clock()
    else:
        now = tl.extra.cuda.globaltimer()
    return now


@python_function
def pause(_semantic: Any = None) -> None:
    """Under the interpreter, let the kernels of other threads run."""
    if _semantic is None:
        interpreter.pause(2e-3)


@python_function
def _interpreted_spin(*arguments: tl.tensor) -> tuple[tl.tensor, ...]:
    flags, farewells, want, timeout_ns, mask = np.broadcast_arrays(*map(interpreter.to_array, arguments))
    lead, farewell, waited = np.zeros((3, len(mask)), np.int64)
    start, pending, elapsed = time.monotonic_ns(), np.flatnonzero(mask), 0
    while len(pending):
        for peer in pending:
            farewell[peer] = ctypes.c_int64.from_address(int(farewells[peer])).value
            lead[peer] = ctypes.c_int64.from_address(int(flags[peer])).value - want[peer]
        waited[pending] = elapsed
        pending = pending[((lead < 0) & (farewell == 0) & (elapsed < timeout_ns))[pending]]
        if len(pending):
            interpreter.pause(min(2e-4 + elapsed * 1e-10, 5e-3))
            elapsed = time.monotonic_ns() - start
    return tuple(interpreter.from_array(array, tl.int64, [len(mask)]) for array in (lead, farewell, waited))


@triton.jit
def spin(
    flags: tl.tensor, farewells: tl.tensor, want: tl.tensor, timeout_ns: tl.tensor, mask: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Each masked thread waits until its flag reaches `want`, its farewell word is set, or time runs out.

    Returns whether each flag arrived, each farewell, and the nanoseconds waited. The flag is read once more after a
    farewell is seen, so a flag that was raised before it still counts.
    """
    if sm() == 0:
        lead, farewell, waited = _interpreted_spin(flags, farewells, want, timeout_ns, mask)
        # An atomic read, for the acquire that plain loads lack on weakly ordered CPUs.
        tl.atomic_add(flags.to(tl.pointer_type(tl.int64)), 0, mask, sem="acquire", scope="sys")
    else:
        arguments = [flags, farewells, want, timeout_ns, mask.to(tl.int32)]
        lead, farewell, waited = tl.inline_asm_elementwise(
            _SPIN, "=l,=l,=l,l,l,l,l,r", arguments, (tl.int64, tl.int64, tl.int64), is_pure=False, pack=1
        )
    return lead >= 0, farewell, waited


@triton.jit
def acquire(flags: tl.tensor, mask: tl.tensor) -> None:
    """From here on, the block sees all that was published with the masked flags as they are now."""
    nothing = tl.zeros((), tl.int64)
    spin(flags, flags, nothing, nothing, mask)
    tl.debug_barrier()
