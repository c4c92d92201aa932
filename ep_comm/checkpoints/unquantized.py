"""Weights in bf16, fp16 or fp32."""

from ep_comm.checkpoints.convention import Convention
from ep_comm.checkpoints.linear import FLOATS, Linear
from ep_comm.data.weights import Projection


class Unquantized(Convention):
    def read(self, linear: Linear) -> Projection:
        return Projection("float", linear.matrix("weight", FLOATS))


def is_unquantized(linear: Linear) -> bool:
    """Quantizers leave some layers alone, and list them in too many ways to trust anything but the tensors."""
    has_scale = any(map(linear.has, ("weight_scale", "weight_scale_inv", "scale", "scales")))
    return linear.has("weight") and not has_scale and linear.tensor("weight").dtype in FLOATS
