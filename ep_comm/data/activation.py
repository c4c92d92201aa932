"""What an expert computes, besides its linear layers."""

import dataclasses
import math
import numbers
import typing
from typing import Any, Literal

from ep_comm.data.errors import ArgumentError

Function = Literal["silu", "gelu", "gelu_tanh", "relu2"]
FUNCTIONS: tuple[Function, ...] = typing.get_args(Function)

OPTIONAL_NUMBERS = ("limit", "gate_cap", "up_cap", "output_norm_eps")
FLAGS = ("limit_after_function", "router_weight_on_input", "gain_after_norm")


@dataclasses.dataclass(frozen=True)
class Activation:
    """hidden = f(min(gate, limit)) * (cap(clamp(up, -limit, limit), up_cap) + up_offset).

    With no gate, it is f(cap(up, up_cap)). "silu" is cap(g, gate_cap) * sigmoid(alpha * g). cap(x, c) is
    c * tanh(x / c), or x if c is None.
    """

    function: Function = "silu"
    limit: float | None = None
    alpha: float = 1.0
    up_offset: float = 0.0
    limit_after_function: bool = False
    """The first factor is min(f(gate), limit), as in Ling."""
    router_weight_on_input: bool = False
    """A pick adds expert(w * x), as in Llama-4, and not w * expert(x)."""
    gate_cap: float | None = None
    up_cap: float | None = None
    output_norm_eps: float | None = None
    """If set, an expert returns rms_norm(y * gain) for the down projection's y, as in Muse Spark."""
    gain_after_norm: bool = False
    """It returns rms_norm(y) * gain, as in Ergo."""

    def __repr__(self) -> str:
        changed = (field.name for field in dataclasses.fields(self)[1:] if getattr(self, field.name) != field.default)
        return f"Activation({', '.join([repr(self.function), *(f'{n}={getattr(self, n)}' for n in changed)])})"

    def checked(self, gated: bool) -> "Activation":
        """With its numbers as floats. Raises for a setting that such experts would have to ignore."""
        if self.function not in FUNCTIONS:
            raise ArgumentError(f"activation must be one of {', '.join(FUNCTIONS)}, not {self.function!r}")
        fields: dict[str, Any] = {name: bool(getattr(self, name)) for name in FLAGS}
        for name in (*OPTIONAL_NUMBERS, "alpha", "up_offset"):
            number, is_optional = getattr(self, name), name in OPTIONAL_NUMBERS
            if number is None and is_optional:
                continue
            if not isinstance(number, numbers.Real) or not math.isfinite(number):
                raise ArgumentError(f"{name} must be a finite number, not {number!r}")
            if is_optional and number <= 0:
                raise ArgumentError(f"{name} must be positive or None, not {number!r}")
            fields[name] = float(number)
        if self.function != "silu" and (self.alpha != 1 or self.gate_cap is not None):
            raise ArgumentError(f"{'alpha' if self.alpha != 1 else 'gate_cap'} belongs to silu, not to {self.function}")
        if not gated and (self.limit is not None or self.up_offset or self.gate_cap is not None):
            raise ArgumentError("gate_cap, limit and up_offset need a gate")
        return dataclasses.replace(self, **fields)
