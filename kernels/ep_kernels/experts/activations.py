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
def activate(x: tl.tensor, ACTIVATION: tl.constexpr) -> tl.tensor:
    if ACTIVATION.function == "silu":
        y = x * _sigmoid(x, ACTIVATION.alpha)
    elif ACTIVATION.function == "gelu_tanh":
        y = x * _sigmoid(x + 0.044715 * x * x * x, 1.5957691216057308)
    elif ACTIVATION.function == "gelu":
        y = 0.5 * x * (1 + tl.erf(x * 0.7071067811865476))
    else:
        y = tl.where(x < 0, 0.0, x * x)
    return y


@triton.jit
def activate_gated(gate: tl.tensor, up: tl.tensor, ACTIVATION: tl.constexpr) -> tl.tensor:
    if ACTIVATION.limit is None:
        gate = activate(gate, ACTIVATION)
    else:
        if ACTIVATION.limit_after_function:
            gate = tl.minimum(activate(gate, ACTIVATION), ACTIVATION.limit, tl.PropagateNan.ALL)
        else:
            gate = activate(tl.minimum(gate, ACTIVATION.limit, tl.PropagateNan.ALL), ACTIVATION)
        up = tl.minimum(up, ACTIVATION.limit, tl.PropagateNan.ALL)
        up = tl.maximum(up, -ACTIVATION.limit, tl.PropagateNan.ALL)
    if ACTIVATION.up_offset != 0:
        up += ACTIVATION.up_offset
    return gate * up
