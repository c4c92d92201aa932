"""The activation functions. They work element by element, so Gluon kernels call them too."""

import triton
import triton.language as tl

from ep_kernels.runtime.target import sm


@triton.jit
def _sigmoid(x: tl.tensor, FACTOR: tl.constexpr) -> tl.tensor:
    """Of `FACTOR * x`. Triton's own exp and division spend more on subnormals than on the work."""
    power = x * (-1.4426950408889634 * FACTOR)
    if sm() == 0:
        y = 1 / (1 + tl.exp2(power))
    else:
        CODE: tl.constexpr = "ex2.approx.ftz.f32 $0, $1; add.f32 $0, $0, 1.0; rcp.approx.ftz.f32 $0, $0;"
        y = tl.inline_asm_elementwise(CODE, "=f,f", [power], tl.float32, is_pure=True, pack=1)
    return y


@triton.jit
def _capped(x: tl.tensor, CAP: tl.constexpr) -> tl.tensor:
    """CAP * tanh(x / CAP). The hardware's tanh has 11 bits, and one made from the sigmoid cancels near zero."""
    if CAP is not None:
        square = x * x * (1 / (CAP * CAP))
        series = x * (1 + square * (-1 / 3 + square * (2 / 15 - square * (17 / 315))))
        x = tl.where(square < 1 / 16, series, _sigmoid(x, 2 / CAP) * (2 * CAP) - CAP)
    return x


@triton.jit
def _function(x: tl.tensor, ACTIVATION: tl.constexpr) -> tl.tensor:
    if ACTIVATION.function == "silu":
        y = _capped(x, ACTIVATION.gate_cap) * _sigmoid(x, ACTIVATION.alpha)
    elif ACTIVATION.function == "gelu_tanh":
        y = x * _sigmoid(x + 0.044715 * x * x * x, 1.5957691216057308)
    elif ACTIVATION.function == "gelu":
        y = 0.5 * x * (1 + tl.erf(x * 0.7071067811865476))
    else:
        y = tl.where(x < 0, 0.0, x * x)
    return y


@triton.jit
def activate(up: tl.tensor, ACTIVATION: tl.constexpr) -> tl.tensor:
    """For experts with no gate."""
    return _function(_capped(up, ACTIVATION.up_cap), ACTIVATION)


@triton.jit
def activate_gated(gate: tl.tensor, up: tl.tensor, ACTIVATION: tl.constexpr) -> tl.tensor:
    if ACTIVATION.limit is None:
        gate = _function(gate, ACTIVATION)
    else:
        if ACTIVATION.limit_after_function:
            gate = tl.minimum(_function(gate, ACTIVATION), ACTIVATION.limit, tl.PropagateNan.ALL)
        else:
            gate = _function(tl.minimum(gate, ACTIVATION.limit, tl.PropagateNan.ALL), ACTIVATION)
        up = tl.minimum(up, ACTIVATION.limit, tl.PropagateNan.ALL)
        up = tl.maximum(up, -ACTIVATION.limit, tl.PropagateNan.ALL)
    up = _capped(up, ACTIVATION.up_cap)
    if ACTIVATION.up_offset != 0:
        up += ACTIVATION.up_offset
    return gate * up
