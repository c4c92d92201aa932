"""`quant_method: fp8` and `mxfp8`: scales for blocks, as in DeepSeek, or one per tensor or per output channel."""

import math

import torch

from ep_comm.checkpoints.convention import Convention, multiplier
from ep_comm.checkpoints.linear import E8M0, FLOATS, Linear, anywhere
from ep_comm.checkpoints.mxfp4 import read_mxfp4
from ep_comm.data.model.settings import Settings
from ep_comm.data.weights import Projection
from ep_kernels.numerics.dequantize import decode_e8m0_torch

_MX_BLOCK = (1, 32)


class Fp8(Convention):
    def __init__(self, settings: Settings, sample: Linear) -> None:
        self._block = settings.block("weight_block_size") if "weight_block_size" in settings else None
        if settings.word("quant_method") == "mxfp8":
            self._block = _MX_BLOCK
        # All three multiply, weight_scale_inv too.
        usual = "weight_scale_inv" if self._block else "weight_scale"
        self._scale = next(filter(sample.has, ("weight_scale_inv", "weight_scale", "scale")), usual)
        # DeepSeek V4, MiMo and Ling keep their experts in MXFP4 under this method. The block size is for other layers.
        settings.word("store_dtype", "routed_experts_quant_method", among=("fp8", "fp4", "mxfp4"), default="fp8")
        self._is_mxfp4 = sample.tensor("weight").dtype in (torch.int8, torch.uint8)
        static = settings.word("activation_scheme", among=("dynamic", "static"), default="dynamic") == "static"
        self.input_scale = "activation_scale" if sample.has("activation_scale") else "input_scale"
        self.granule = math.lcm(*self._block or (1,))
        if self._is_mxfp4:
            self.format, self.granule = "none", 1
        elif self._block == _MX_BLOCK:
            self.format = "mxfp8_swizzled"
        elif static:
            self.format = "fp8_tensor"
        elif self._block:
            self.format = "fp8_block_ue8m0" if settings.word("scale_fmt", default="") == "ue8m0" else "fp8_block"
        else:
            self.format = "fp8_token"

    def read(self, linear: Linear) -> Projection:
        if self._is_mxfp4:
            return read_mxfp4(linear, "weight", self._scale)
        return read_fp8(linear, self._scale, self._block)


def read_fp8(linear: Linear, scale: str, block: tuple[int, int] | None) -> Projection:
    """With no `block`, the scale's shape says whether it is per tensor or per output channel."""
    values = linear.matrix("weight", [torch.float8_e4m3fn])
    if block is None and linear.is_scalar(scale):
        return Projection("e4m3", values, multiplier=multiplier(linear.scalar(scale)))
    block = block or (1, 0)
    scales = linear.scales(scale, (*FLOATS, *E8M0), block)
    if scales.dtype == torch.uint8 and block == _MX_BLOCK:
        return Projection("e4m3", values, scales, block)  # in fp32 they would add an eighth to the weights
    scales = decode_e8m0_torch(scales) if scales.dtype == torch.uint8 else scales.float()
    height, width = block[0], block[1] or values.shape[1]
    for row, column in (scales <= 0).nonzero().tolist() if anywhere(scales <= 0) else ():
        if values[row * height : (row + 1) * height, column * width : (column + 1) * width].float().any():
            value = scales[row, column].item()
            raise linear.tensor(scale).error(f"holds a scale of {value} for nonzero weights of expert {linear.expert}")
    return Projection("e4m3", values, scales, block)
