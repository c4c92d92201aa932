"""`quant_method: w4afp8`: experts in signed int4, two to a byte, and everything else in fp8 blocks."""

import math

import torch

from ep_comm.checkpoints.convention import Convention
from ep_comm.checkpoints.fp8 import read_fp8
from ep_comm.checkpoints.linear import FLOATS, Linear
from ep_comm.data.model.settings import Settings
from ep_comm.data.weights import Projection

_SCALE = "weight_scale_inv"
_BOTH_SIGN_BITS = 0x88


class W4AFp8(Convention):
    # As in vLLM. The static input scales that SGLang uses instead can clip, and are left unread.
    format = "fp8_token"

    def __init__(self, settings: Settings, sample: Linear) -> None:
        self._group = sample.group(settings.integer("group_size", default=128))
        self._fp8_block = settings.block("weight_block_size") if "weight_block_size" in settings else (128, 128)
        self.granule = math.lcm(self._group or 1, *self._fp8_block)

    def read(self, linear: Linear) -> Projection:
        if linear.tensor("weight").dtype == torch.float8_e4m3fn:
            return read_fp8(linear, _SCALE, self._fp8_block)
        pairs = linear.matrix("weight", [torch.int8], (1, 2)).view(torch.uint8)
        block = (1, self._group)
        return Projection("int4", pairs.bitwise_xor_(_BOTH_SIGN_BITS), linear.scales(_SCALE, FLOATS, block), block)
