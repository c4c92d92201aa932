"""compressed-tensors, which llm-compressor writes: int4, int8, fp8, MXFP4 and NVFP4, whose global scale divides."""

import math
import re

import torch

from ep_comm.checkpoints.convention import INTEGER_ELEMENTS, Convention, unpack_outputs, words_as_bytes
from ep_comm.checkpoints.fp8 import read_fp8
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
    def __init__(self, settings: Settings, sample: Linear) -> None:
        if settings.section("transform_config").values:
            raise settings.error("transform_config", "is set, and rotated weights are not supported")
        if settings.section("moe_sparsity_config").values:
            raise settings.error("moe_sparsity_config", "is set, and pruned layers are not supported")
        settings.section("sparsity_config").word("format", among=("dense",), default="dense")
        settings.word("format", among=_STORAGE, default="mixed-precision")
        scheme = _scheme_of(sample.stem, settings)
        weights = scheme.section("weights")
        self._is_integer = weights.word("type", among=("int", "float"), default="int") == "int"
        self._bits = weights.integer("num_bits", default=8)
        if self._bits not in (4, 8):
            raise weights.error("num_bits", f"is {self._bits}, but only 4 and 8 are supported")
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
        if not self._is_integer and self._bits == 4 and group not in (16, 32):
            raise weights.error("group_size", f"is {group}, but 4-bit floats need 16 (NVFP4) or 32 (MXFP4)")
        if self._is_integer and self._strategy == "block":
            raise weights.error("strategy", "is 'block', which is supported for fp8 only")
        self._act_order = weights.values.get("actorder") in (True, "group", "dynamic")
        self.granule = math.lcm(self._block[0], self._block[1] or 1)
        self.format = _format_of(scheme.section("input_activations"))

    def read(self, linear: Linear) -> Projection:
        if self._is_integer:
            return self._read_integers(linear)
        if self._bits == 8:
            return read_fp8(linear, "weight_scale", None if self._strategy == "tensor" else self._block)
        if self._is_nvfp4:
            return read_nvfp4(linear, "weight_packed", 1 / linear.scalar("weight_global_scale"))
        return read_mxfp4(linear, "weight_packed", "weight_scale")

    def input_global_scale(self, linear: Linear) -> float:
        if self.format == "nvfp4_swizzled":
            return linear.scalar("input_global_scale")
        return super().input_global_scale(linear)

    def _read_integers(self, linear: Linear) -> Projection:
        bits, group, per_word = self._bits, self._block[1], 32 // self._bits
        packed = bits == 4 or not linear.has("weight")
        if packed:
            values = words_as_bytes(linear.matrix("weight_packed", [torch.int32], (1, per_word)), linear, bits)
            _check_recorded_shape(linear)
        else:
            values = _unsigned(linear.matrix("weight", [torch.int8]))
        if self._strategy == "tensor":
            if not self._symmetric:
                raise linear.tensor("weight_zero_point").error("is one for the whole tensor, which is not supported")
            scales = torch.full((len(values), 1), linear.scalar("weight_scale"), dtype=torch.float32, device="cpu")
            return Projection(INTEGER_ELEMENTS[bits], values, scales)
        reordered = group and (self._act_order or linear.has("weight_g_idx"))
        group_index = linear.group_index("weight_g_idx", group) if reordered else None
        groups = linear.with_all_inputs() if reordered else linear
        scales, zeros = groups.scales("weight_scale", FLOATS, self._block), None
        if not self._symmetric and packed:
            zeros = unpack_outputs(groups.matrix("weight_zero_point", [torch.int32], (per_word, group)), linear, bits)
        elif not self._symmetric:
            zeros = _unsigned(groups.matrix("weight_zero_point", [torch.int8], self._block))
        return Projection(INTEGER_ELEMENTS[bits], values, scales, self._block, zeros, group_index=group_index)


def _unsigned(signed: torch.Tensor) -> torch.Tensor:
    return signed.view(torch.uint8).bitwise_xor_(0x80)


def _check_recorded_shape(linear: Linear) -> None:
    """Packing pads the last word, so the packed tensor's shape alone doesn't pin the number of inputs."""
    if linear.has("weight_shape") and not linear.stacked:
        tensor = linear.tensor("weight_shape", (torch.int32, torch.int64))
        if (recorded := tensor.read_flat().tolist()) != list(linear.shape):
            raise tensor.error(f"is {recorded}, but config.json calls for {list(linear.shape)}")


def _scheme_of(module: str, settings: Settings) -> Settings:
    """The config group that targets `module`: by name or pattern first, then by class."""
    groups = settings.section("config_groups")
    schemes = [groups.section(name) for name in groups.values]
    named = [scheme for scheme in schemes if any(_matches(module, target, scheme) for target in _targets(scheme))]
    by_class = [scheme for scheme in schemes if "Linear" in _targets(scheme)]
    # Saving can rename modules after their targets were recorded, so a lone group needn't match.
    candidates = named or by_class or schemes
    recipes = [(scheme.values.get("weights"), scheme.values.get("input_activations")) for scheme in candidates]
    if not candidates or any(recipe != recipes[0] for recipe in recipes):
        raise settings.error("config_groups", f"must have one group that targets {module}")
    return candidates[0]


def _targets(scheme: Settings) -> list[str]:
    targets = scheme.values.get("targets") or []
    if not isinstance(targets, list) or not all(isinstance(target, str) for target in targets):
        raise scheme.error("targets", f"must be a list of strings, not {targets!r}")
    return targets


def _matches(module: str, target: str, scheme: Settings) -> bool:
    if not target.startswith("re:"):
        return module == target
    try:
        return re.match(target.removeprefix("re:"), module) is not None
    except re.error as error:
        raise scheme.error("targets", f"holds the invalid pattern {target!r}: {error}") from error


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
