"""AMD Quark: fp8, MXFP4, MXFP6, NVFP4 and integers. A tensor's settings are one stage of rounding, or a list of two."""

import dataclasses
import math
from fractions import Fraction

import torch

from ep_comm.checkpoints.awq import NIBBLE_OF_OUTPUT
from ep_comm.checkpoints.convention import Convention, multiplier
from ep_comm.checkpoints.fp8 import read_fp8
from ep_comm.checkpoints.integers import element_of, pack_pairs, unpack
from ep_comm.checkpoints.linear import E8M0, FLOATS, Linear
from ep_comm.checkpoints.mxfp4 import read_mxfp4
from ep_comm.checkpoints.nvfp4 import read_nvfp4
from ep_comm.data.model.settings import LARGEST_BLOCK, Settings
from ep_comm.data.weights import Projection

_MX_BLOCK = (1, 32)
_INTEGERS = ("int4", "uint4", "int8", "uint8")
_FP6_MANTISSA_BITS = {"fp6_e2m3": 3, "fp6_e3m2": 2}
_BITS = {"fp8_e4m3": 8, "fp4": 4, "fp6_e2m3": 6, "fp6_e3m2": 6, "int4": 4, "uint4": 4, "int8": 8, "uint8": 8}
_SCHEMES = ("per_tensor", "per_channel", "per_group", "per_block")
_NVFP4, _INT4_OF_FP8 = ("fp4", "fp8_e4m3"), ("fp8_e4m3", "int4")
# By the stages' types and the group size. No format has 6 bits, and MXFP8 holds every value of MXFP6.
_FORMATS = {
    (("fp8_e4m3",), 0): "fp8_token",
    (("fp8_e4m3",), 128): "fp8_block",
    (("fp8_e4m3",), 32): "mxfp8_swizzled",
    (("fp6_e2m3",), 32): "mxfp8_swizzled",
    (("fp6_e3m2",), 32): "mxfp8_swizzled",
    (("fp4",), 32): "mxfp4_swizzled",
    (_NVFP4, 16): "nvfp4_swizzled",
    (("int8",), 0): "int8_token",
}


class Quark(Convention):
    def __init__(self, scheme: Settings, sample: Linear) -> None:
        """`scheme` is the module's entry, with the checkpoint's settings for its defaults."""
        stages = scheme.sections("weight")
        self._types = _types_of(stages)
        if len(stages) != 1 and self._types not in (_NVFP4, _INT4_OF_FP8):
            raise scheme.error("weight", f"has the stages {list(self._types)}, which are not supported")
        for stage in stages:
            stage.word("scale_format", among=("float32", "e8m0", "e4m3"), default="float32")
            stage.word("zero_point_type", among=("int32",), default="int32")
        weight = stages[-1] if self._types == _INT4_OF_FP8 else stages[0]
        self._type, self._block = weight.word("dtype"), _block_of(weight)
        self._symmetric = weight.flag("symmetric", True) and not self._type.startswith("u")
        # Integers in groups are stored with their inputs first.
        self._transposed = self._type in _INTEGERS and weight.word("qscheme") == "per_group"
        self._check_block(weight)
        if self._transposed:
            self._block = (1, sample.group(weight.integer("group_size")))
        packing = scheme.section("export").word("pack_method", among=("reorder", "order"), default="reorder")
        self._order = NIBBLE_OF_OUTPUT if packing == "reorder" else None
        self.bits = _BITS[self._type]
        self.granule = math.lcm(*filter(None, self._block or ()))
        self.format = _format_of(scheme)
        if self.format == "nvfp4_swizzled":
            self.input_scale = "input_scale_2"

    def _check_block(self, weight: Settings) -> None:
        if self._types == _NVFP4:
            fits = self._block == (1, 16)
        elif self._types == _INT4_OF_FP8:
            fits = self._block == (1, 0)
        elif self._type in _INTEGERS:
            fits = weight.word("qscheme") != "per_block" and (self._block is not None or self._symmetric)
        else:
            fits = self._type == "fp8_e4m3" or self._block == _MX_BLOCK
        if not fits:
            raise weight.error("qscheme", f"and group_size are not supported for {' then '.join(self._types)}")

    def read(self, linear: Linear) -> Projection:
        if self._types == _NVFP4:
            return read_nvfp4(linear, "weight", linear.scalar("weight_scale_2"))
        if self._types == _INT4_OF_FP8:
            piece = self._read_integers(linear, "weight_scale_2")
            return dataclasses.replace(piece, multiplier=multiplier(linear.scalar("weight_scale")))
        if self._type in _INTEGERS:
            return self._read_integers(linear, "weight_scale")
        scale = next(filter(linear.has, ("weight_scale", "weight_scale_inv", "scale")), "weight_scale")
        if self._type == "fp8_e4m3":
            return read_fp8(linear, scale, self._block)
        if self._type == "fp4":
            return read_mxfp4(linear, "weight", scale)
        return Projection("e4m3", self._read_fp6(linear), linear.scales(scale, E8M0, _MX_BLOCK), _MX_BLOCK)

    def _read_fp6(self, linear: Linear) -> torch.Tensor:
        """As e4m3, which holds every value."""
        packed = linear.matrix("weight", [torch.uint8], (1, Fraction(4, 3)))
        if linear.shape[1] % _MX_BLOCK[1]:
            raise linear.tensor("weight").error("has 6 bits, which are supported for whole groups of 32 inputs")
        codes = unpack(packed.contiguous().view(torch.int32).T, len(linear.inputs), 6).T
        return _fp6_values(_FP6_MANTISSA_BITS[self._type]).to(codes.device)[codes.int()].view(torch.float8_e4m3fn)

    def _read_integers(self, linear: Linear, scale: str) -> Projection:
        values, zeros = self._unsigned(linear, "weight", 1), None
        if self.bits == 4:
            values = pack_pairs(values[:, 0::2], values[:, 1::2].clone())
        if self._block is None:
            scales = torch.full((len(values), 1), linear.scalar(scale), dtype=torch.float32, device="cpu")
            return Projection(element_of(self.bits), values, scales)
        if not self._symmetric:
            zeros = self._unsigned(linear, "weight_zero_point", self._block[1])
        scales = linear.scales(scale, FLOATS, self._block, transposed=self._transposed)
        return Projection(element_of(self.bits), values, scales, self._block, zeros)

    def _unsigned(self, linear: Linear, suffix: str, inputs_each: int) -> torch.Tensor:
        """A byte for each value or zero point. Nibbles are packed along the last dimension that is stored."""
        transposed = self._transposed
        if self.bits == 8:
            dtype = torch.int8 if self._type == "int8" else torch.uint8
            fields = linear.matrix(suffix, [dtype], (1, inputs_each), transposed=transposed).view(torch.uint8)
        elif transposed or inputs_each != 1:
            words = linear.matrix(suffix, [torch.int32], (8, inputs_each), transposed=transposed)
            fields = unpack(words, len(linear.outputs), 4, self._order)
        else:
            words = linear.matrix(suffix, [torch.int32], (1, 8))
            fields = unpack(words.T, len(linear.inputs), 4, self._order).T
        return fields if self._type.startswith("u") else fields.bitwise_xor_(2 ** (self.bits - 1))


def _types_of(stages: list[Settings]) -> tuple[str, ...]:
    return tuple(stage.word("dtype", among=_BITS) for stage in stages)


def _block_of(weight: Settings) -> tuple[int, int] | None:
    """None for one scale in all."""
    scheme = weight.word("qscheme", among=_SCHEMES)
    if scheme == "per_tensor":
        return None
    if scheme == "per_block":
        return weight.block("block_size")
    axes = (0, -2) if scheme == "per_channel" else (1, -1)
    if (axis := weight.integer("ch_axis", default=axes[0], least=-2)) not in axes:
        raise weight.error("ch_axis", f"is {axis}, but {scheme} is supported with {axes[0]}")
    return (1, 0) if scheme == "per_channel" else (1, weight.integer("group_size", most=LARGEST_BLOCK))


def _format_of(scheme: Settings) -> str:
    stages = scheme.sections("input_tensors")
    if not stages or stages[0].word("dtype") in ("bfloat16", "float16"):
        return "none"
    types, first = _types_of(stages), stages[0]
    group = first.integer("group_size") if first.word("qscheme", among=_SCHEMES[:3]) == "per_group" else 0
    if (types, group) == (("fp8_e4m3",), 0) and not first.flag("is_dynamic", False):
        return "fp8_tensor"
    if (types, group) not in _FORMATS:
        raise scheme.error("input_tensors", f"calls for {' then '.join(types)} in groups of {group}: no format does")
    return _FORMATS[types, group]


def _fp6_values(mantissa_bits: int) -> torch.Tensor:
    """The e4m3 byte of each of the 64 codes."""
    steps, bias = 2**mantissa_bits, 2 ** (4 - mantissa_bits) - 1
    parts = (divmod(code, steps) for code in range(32))
    sizes = [(fraction / steps + (exponent > 0)) * 2.0 ** (max(exponent, 1) - bias) for exponent, fraction in parts]
    return torch.tensor(sizes + [-size for size in sizes], device="cpu").to(torch.float8_e4m3fn).view(torch.uint8)
