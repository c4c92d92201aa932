"""compressed-tensors, which llm-compressor writes: integers, fp8, MXFP4 and NVFP4, whose global scale divides."""

import math

import torch

from ep_comm.checkpoints.convention import Convention
from ep_comm.checkpoints.fp8 import read_fp8
from ep_comm.checkpoints.integers import element_of, per_word, recentre, unpack, values_of
from ep_comm.checkpoints.linear import FLOATS, Linear
from ep_comm.checkpoints.mxfp4 import read_mxfp4
from ep_comm.checkpoints.nvfp4 import read_nvfp4
from ep_comm.data.model.settings import Settings
from ep_comm.data.weights import Projection

_STRATEGIES = ("tensor", "channel", "group", "tensor_group", "block")
_STORAGE = (
    "pack-quantized",
    "int-quantized",
    "float-quantized",
    "naive-quantized",
    "nvfp4-pack-quantized",
    "mxfp4-pack-quantized",
    "mxfp8-quantized",
    "mixed-precision",
)
# By type, bits and group size; 0 is one scale for each token.
_DYNAMIC_FORMATS = {
    ("float", 8, 0): "fp8_token",
    ("float", 8, 128): "fp8_block",
    ("float", 8, 32): "mxfp8_swizzled",
    ("float", 4, 32): "mxfp4_swizzled",
    ("float", 4, 16): "nvfp4_swizzled",
    ("int", 8, 0): "int8_token",
}


class CompressedTensors(Convention):
    def __init__(self, scheme: Settings, sample: Linear) -> None:
        """`scheme` is the module's config group, with the checkpoint's settings for its defaults."""
        scheme.refuse("moe_sparsity_config", "pruned layers")
        scheme.section("sparsity_config").word("format", among=("dense",), default="dense")
        scheme.word("format", among=_STORAGE, default="mixed-precision")
        weights = scheme.section("weights")
        self._is_integer = weights.word("type", among=("int", "float"), default="int") == "int"
        self.bits = weights.integer("num_bits", default=8)
        if self.bits not in (range(2, 9) if self._is_integer else (4, 8)):
            raise weights.error("num_bits", f"is {self.bits}, but integers may have 2 to 8, and floats 4 or 8")
        group = weights.integer("group_size", default=0, least=-1)
        implied = "group" if group > 0 else "channel" if group else "tensor"
        self._strategy = weights.word("strategy", among=_STRATEGIES, default=implied)
        self._block = (1, 0)
        if self._strategy == "block":
            self._block = weights.block("block_structure")
        elif self._strategy.endswith("group"):
            self._block = (1, sample.group(weights.integer("group_size", least=-1)))
        self._symmetric = weights.flag("symmetric", True)
        self._is_nvfp4 = group == 16
        if not self._is_integer and not self._symmetric:
            raise weights.error("symmetric", "is false, and float weights with zero points are not supported")
        if not self._is_integer and self.bits == 4 and group not in (16, 32):
            raise weights.error("group_size", f"is {group}, but 4-bit floats need 16 (NVFP4) or 32 (MXFP4)")
        if self._is_integer and self._strategy == "block":
            raise weights.error("strategy", "is 'block', which is supported for fp8 only")
        self._act_order = weights.values.get("actorder") in (True, "group", "dynamic")
        self.granule = math.lcm(self._block[0], self._block[1] or 1)
        self.needless = () if self._block[1] else ("weight_g_idx",)
        self.format = _format_of(scheme.section("input_activations"))
        if self.format == "nvfp4_swizzled":
            self.input_scale, self.input_scale_divides = "input_global_scale", False

    def read(self, linear: Linear) -> Projection:
        if self._is_integer:
            return self._read_integers(linear)
        if self.bits == 8:
            return read_fp8(linear, "weight_scale", None if self._strategy == "tensor" else self._block)
        if self._is_nvfp4:
            return read_nvfp4(linear, "weight_packed", 1 / linear.scalar("weight_global_scale"))
        return read_mxfp4(linear, "weight_packed", "weight_scale")

    def _read_integers(self, linear: Linear) -> Projection:
        bits, group = self.bits, self._block[1]
        packed = bits < 8 or not linear.has("weight")
        if packed:
            values = values_of(linear.matrix("weight_packed", [torch.int32], (1, per_word(bits))), linear, bits)
            _check_recorded_shape(linear)
        else:
            values = _unsigned(linear.matrix("weight", [torch.int8]))
        if self._strategy == "tensor":
            if not self._symmetric:
                raise linear.tensor("weight_zero_point").error("is one for the whole tensor, which is not supported")
            scales = torch.full((len(values), 1), linear.scalar("weight_scale"), dtype=torch.float32, device="cpu")
            return Projection(element_of(bits), values, scales)
        reordered = group and (self._act_order or linear.has("weight_g_idx"))
        group_index = linear.group_index("weight_g_idx", group) if reordered else None
        groups = linear.with_all_inputs() if reordered else linear
        scales, zeros = groups.scales("weight_scale", FLOATS, self._block), None
        if not self._symmetric and packed:
            words = groups.matrix("weight_zero_point", [torch.int32], (per_word(bits), group))
            zeros = recentre(unpack(words, len(linear.outputs), bits), bits)
        elif not self._symmetric:
            zeros = _unsigned(groups.matrix("weight_zero_point", [torch.int8], self._block))
        return Projection(element_of(bits), values, scales, self._block, zeros, group_index=group_index)


def _unsigned(signed: torch.Tensor) -> torch.Tensor:
    return signed.view(torch.uint8).bitwise_xor_(0x80)


def _check_recorded_shape(linear: Linear) -> None:
    """Packing pads the last word, so the packed tensor's shape alone doesn't pin the number of inputs."""
    if linear.has("weight_shape") and not linear.stacked and linear.half is None and not linear.store.headers_only:
        tensor = linear.tensor("weight_shape", (torch.int32, torch.int64))
        if (recorded := tensor.read_flat().tolist()) != list(linear.shape):
            raise tensor.error(f"is {recorded}, but config.json calls for {list(linear.shape)}")


def _format_of(inputs: Settings) -> str:
    bits = inputs.integer("num_bits", default=8) if inputs.values else 16
    if bits >= 16:
        return "none"
    kind = inputs.word("type", among=("int", "float"), default="int")
    group = max(inputs.integer("group_size", default=0, least=-1), 0)
    if (kind, bits, group) == ("float", 8, 0) and not inputs.flag("dynamic", False):
        return "fp8_tensor"
    if (kind, bits, group) not in _DYNAMIC_FORMATS:
        raise inputs.error("num_bits", f"and type call for {kind}{bits} in groups of {group}, which no format provides")
    return _DYNAMIC_FORMATS[kind, bits, group]
