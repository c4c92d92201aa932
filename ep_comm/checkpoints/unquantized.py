"""Weights in bf16, fp16 or fp32."""

from ep_comm.checkpoints.convention import Convention
from ep_comm.checkpoints.linear import FLOATS, Linear
from ep_comm.data.weights import Projection


class Unquantized(Convention):
    def read(self, linear: Linear) -> Projection:
        return Projection("float", linear.matrix("weight", FLOATS))


def has_no_scales(linear: Linear) -> bool:
    """Quantizers leave some modules alone, and list them in too many ways to trust anything but the tensors."""
    return linear.has("weight") and not any(map(linear.has, ("weight_scale", "weight_scale_inv", "scale", "scales")))
