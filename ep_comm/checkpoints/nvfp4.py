"""NVFP4: e2m1 with an e4m3 scale for every 16 inputs, and one more for the whole projection."""

import torch

from ep_comm.checkpoints.convention import multiplier
from ep_comm.checkpoints.linear import Linear
from ep_comm.data.weights import Projection

_BLOCK = (1, 16)


def read_nvfp4(linear: Linear, values: str, factor: float) -> Projection:
    packed = linear.matrix(values, [torch.uint8], (1, 2))
    scales = linear.scales("weight_scale", [torch.float8_e4m3fn], _BLOCK)
    return Projection("e2m1", packed, scales, _BLOCK, multiplier=multiplier(factor))
