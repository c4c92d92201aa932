"""What a kernel may ask about where it runs, and the operations that differ under the interpreter."""

from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np
import triton
import triton.language as tl

from ep_kernels.runtime import interpreter

_Function = TypeVar("_Function", bound=Callable[..., Any])


def python_function(function: _Function) -> _Function:
    """Let kernels call plain Python: at compile time on a GPU, at run time under the interpreter."""
    function.__triton_builtin__ = True  # type: ignore[attr-defined]
    return function


@python_function
def sm(_semantic: Any = None) -> tl.constexpr:
    """The compute capability being compiled for, or 0 under the interpreter."""
    return tl.constexpr(int(_semantic.builder.options.arch.removeprefix("sm")) if _semantic else 0)


@python_function
def threads(_semantic: Any = None) -> tl.constexpr:
    """The threads of one program."""
    return tl.constexpr(32 * _semantic.builder.options.num_warps if _semantic else 1)


@python_function
def padded(count: Any, _semantic: Any = None) -> tl.constexpr:
    """A constant, rounded up to a power of two. Not Triton's own function: SGLang replaces that with plain Python."""
    return tl.constexpr(1 << max(int(getattr(count, "value", count)) - 1, 0).bit_length())


@triton.jit
def pointer(address: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """A pointer from an address that is a multiple of 16. Without the hint every access would be narrow."""
    # The hint goes on a second cast, since Triton 3.9 drops one on the first when the address is a sum.
    return tl.multiple_of(address.to(tl.pointer_type(tl.float64)).to(tl.pointer_type(DTYPE)), 16)


@triton.jit
def row_pointers(addresses: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """[rows, 1] pointers from [rows] addresses that are multiples of 16."""
    return pointer(addresses, DTYPE)[:, None]


@triton.jit
def follow_previous_kernel(LETS_NEXT_START: tl.constexpr = True) -> None:
    """Wait until the stream's previous kernel has finished, then let the next one start launching."""
    if sm() >= 90:
        tl.extra.cuda.gdc_wait()
        if LETS_NEXT_START:
            tl.extra.cuda.gdc_launch_dependents()


@triton.jit
def hold_back_kernel() -> None:
    """Between two kernels, it keeps the second from launching before the first has ended."""
    follow_previous_kernel(False)


@triton.jit
def uniform(x: tl.tensor) -> tl.tensor:
    """Shows ptxas that a warp agrees on the int32 `x`. Under a branch on it, Hopper's products then still overlap."""
    if sm() == 90:
        x = tl.inline_asm_elementwise("shfl.sync.idx.b32 $0, $1, 0, 31, -1;", "=r,r", [x], tl.int32, False, 1)
    return x


@triton.jit
def lowest_bit(bits: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The index of each int32's lowest set bit, or 0 if it has none, and its other bits."""
    lowest = bits & -bits
    exponent = (lowest.to(tl.float32).to(tl.int32, bitcast=True) >> 23) & 0xFF
    return tl.maximum(exponent - 127, 0), bits ^ lowest


@python_function
def _interpreted_or(bits: tl.tensor) -> tl.tensor:
    merged = np.bitwise_or.reduce(interpreter.to_array(bits), axis=1)
    return interpreter.from_array(merged, bits.dtype, [len(merged)])


@triton.jit
def or_columns(bits: tl.tensor) -> tl.tensor:
    """The bitwise or along each row. The interpreter would call Python once per element."""
    if sm() == 0:
        merged = _interpreted_or(bits)
    elif bits.shape[0] == 1:
        # Through a scalar, or Triton would redo the loads behind `bits` in every layout that uses the result.
        merged = tl.full((1,), tl.reduce_or(tl.ravel(bits), 0), bits.dtype)
    else:
        merged = tl.reduce_or(bits, 1)
    return merged
