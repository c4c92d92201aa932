"""How each of vLLM's quantization methods lays out the parameters that its loader fills."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts

from ep_comm.checkpoints.awq import NIBBLE_OF_OUTPUT
from ep_comm.integrations.vllm._whole.refusals import refusal

Parameters = Callable[[str], torch.Tensor]
"""From a name such as "weight_scale" to that parameter of `w13`, or of `w2`."""

_EXPERTS_AT_ONCE = 16


@dataclasses.dataclass(frozen=True)
class Stored:
    """`w13` or `w2`, [experts, outputs, ...], in the terms of `ExpertWeights.from_tensors`."""

    values: torch.Tensor
    scales: torch.Tensor | None = None
    zeros: torch.Tensor | None = None
    multipliers: torch.Tensor | None = None
    """[experts] or, for `w13`, [experts, projections]."""


@dataclasses.dataclass(frozen=True)
class Scheme:
    name: str
    read: Callable[[Parameters], Stored]
    format: str = "none"
    """Never one with a static scale. Scaling each token by itself costs no more, and can't clip."""
    block: tuple[int, ...] = (1,)
    """The sides of what shares a scale."""
    is_integer: bool = False
    is_made_at_load: bool = False

    @property
    def granule(self) -> int:
        """A shard's channels come in multiples of this."""
        return math.lcm(*self.block)


def scheme_of(method: Any, layer: RoutedExperts) -> Scheme:
    kind = type(method)
    if kind.__name__ not in _SCHEMES or not kind.__module__.startswith("vllm.model_executor.layers."):
        raise refusal(layer, f"it doesn't read the weights of {kind.__name__}")
    scheme = _SCHEMES[kind.__name__](method, layer)
    if any(side & (side - 1) for side in scheme.block):
        raise refusal(layer, f"its weights are {scheme.name}, but the sides of a scale's block must be powers of two")
    return scheme


def _unquantized(method: Any, layer: RoutedExperts) -> Scheme:
    return Scheme(str(layer.params_dtype).removeprefix("torch."), lambda get: Stored(get("weight")))


def _fp8_blocks(block: list[int], scales: str) -> Scheme:
    name = f"fp8 in blocks of {block[0]} x {block[1]}"
    return Scheme(name, lambda get: Stored(get("weight"), get(scales)), "fp8_block", tuple(block))


def _fp8_tensors(method: Any, layer: RoutedExperts) -> Scheme:
    return Scheme("fp8 per tensor", lambda get: Stored(get("weight"), multipliers=get("weight_scale")), "fp8_token")


def _fp8_channels(method: Any, layer: RoutedExperts) -> Scheme:
    return Scheme("fp8 per channel", lambda get: Stored(get("weight"), get("weight_scale")), "fp8_token")


def _fp8(method: Any, layer: RoutedExperts) -> Scheme:
    """Where a shard cuts a block, vLLM's loader may have made the blocks smaller."""
    if method.block_quant:
        return _fp8_blocks(method.moe_block_shape, "weight_scale_inv")
    return _fp8_tensors(method, layer)


def _compressed_fp8(method: Any, layer: RoutedExperts) -> Scheme:
    if method.block_quant:
        return _fp8_blocks(method.weight_block_size, "weight_scale")
    if method.weight_quant.strategy == "channel":
        return _fp8_channels(method, layer)
    return _fp8_tensors(method, layer)


def _fp8_at_load(method: Any, layer: RoutedExperts) -> Scheme:
    if method.requantization_source is not None:
        raise refusal(layer, "it doesn't quantize weights that the checkpoint has already quantized")
    if method.block_quant:
        scheme = _fp8_blocks(method.weight_block_size, "weight_scale")
    else:
        scheme = (_fp8_channels if method.per_out_ch_quant else _fp8_tensors)(method, layer)
    return dataclasses.replace(scheme, is_made_at_load=True)


def _mxfp8(method: Any, layer: RoutedExperts) -> Scheme:
    return dataclasses.replace(_fp8_blocks([1, 32], "weight_scale"), name="MXFP8")


def _mxfp4(values: str, method: Any, layer: RoutedExperts) -> Scheme:
    return Scheme("MXFP4", lambda get: Stored(get(values), get("weight_scale")), block=(32,))


def _modelopt_nvfp4(method: Any, layer: RoutedExperts) -> Scheme:
    def read(get: Parameters) -> Stored:
        return Stored(get("weight"), get("weight_scale"), multipliers=get("weight_scale_2"))

    if method.csf_scales:
        raise refusal(layer, "its NVFP4 scales stay compressed")
    return Scheme("NVFP4", read, block=(method.quant_config.group_size,))


def _compressed_nvfp4(method: Any, layer: RoutedExperts) -> Scheme:
    def read(get: Parameters) -> Stored:
        return Stored(get("weight_packed"), get("weight_scale"), multipliers=1 / get("weight_global_scale"))

    return Scheme("NVFP4", read, block=(method.group_size,))


def _integers(layer: RoutedExperts, source: str, bits: int, group: int, read: Callable[[Parameters], Stored]) -> Scheme:
    if bits not in (4, 8):
        raise refusal(layer, f"its integers have {bits} bits, and not 4 or 8")
    name = f"{source} int{bits} " + (f"in groups of {group}" if group > 0 else "per channel")
    return Scheme(name, read, block=(group if group > 0 else 32 // bits,), is_integer=True)


def _fields(words: torch.Tensor, bits: int) -> torch.Tensor:
    """Unpacks the last dimension, from the lowest bits up."""
    as_bytes = words.contiguous().view(torch.uint8)
    return as_bytes if bits == 8 else torch.stack((as_bytes & 15, as_bytes >> 4), dim=-1).flatten(-2)


def _awq_fields(words: torch.Tensor) -> torch.Tensor:
    """[experts, n, outputs / 8] to [experts, outputs, n]."""
    return _fields(words, 4).unflatten(-1, (-1, 8))[..., list(NIBBLE_OF_OUTPUT)].flatten(-2).mT


def _awq(method: Any, layer: RoutedExperts) -> Scheme:
    settings = method.quant_config

    def read(get: Parameters) -> Stored:
        fields = map(_awq_fields, get("qweight").split(_EXPERTS_AT_ONCE))
        values = torch.cat([some[..., 0::2] | some[..., 1::2] << 4 for some in fields])
        return Stored(values, get("scales").mT, _awq_fields(get("qzeros")) if settings.zero_point else None)

    if settings.group_size < 0:
        raise refusal(layer, "vLLM doesn't load AWQ experts that have no groups")
    return _integers(layer, "AWQ", settings.weight_bits, settings.group_size, read)


def _gptq(method: Any, layer: RoutedExperts) -> Scheme:
    """vLLM takes only symmetric ones here, whose zero points say nothing."""

    def read(get: Parameters) -> Stored:
        return Stored(get("qweight").mT.contiguous().view(torch.uint8), get("scales").mT)

    settings = method.quant_config
    if not settings.is_sym or settings.desc_act:
        raise refusal(layer, "its GPTQ weights are asymmetric, or in activation order")
    return _integers(layer, "GPTQ", settings.weight_bits, settings.group_size, read)


def _regrouped(method: Any, layer: RoutedExperts) -> Scheme:
    """AWQ or GPTQ whose shards cut a group. The loader repeats the scales for smaller groups."""
    settings, moe = method.quant_config, layer.moe_config
    bits, source = settings.weight_bits, "GPTQ" if settings.linear_quant_method == "gptq" else "AWQ"

    def read(get: Parameters) -> Stored:
        return Stored(get("qweight"), get("scales"), _fields(get("qzeros").mT, bits).mT if settings.has_zp else None)

    group = math.gcd(settings.group_size, moe.intermediate_size_per_partition, moe.hidden_dim)
    if group < 32:
        raise refusal(
            layer,
            f"vLLM loads {source} in groups of at least 32, but groups of {settings.group_size} in experts of "
            f"{moe.hidden_dim} x {moe.intermediate_size_per_partition} a rank leave only {group}",
        )
    if settings.has_zp and moe.use_ep:
        raise refusal(layer, "with expert parallelism, vLLM's moe_wna16 loads zero points into the wrong experts")
    return _integers(layer, source, bits, group, read)


def _compressed_integers(method: Any, layer: RoutedExperts) -> Scheme:
    def read(get: Parameters) -> Stored:
        zeros = None if method.symmetric else _fields(get("weight_zero_point").mT, method.num_bits).mT
        return Stored(get("weight_packed").view(torch.uint8), get("weight_scale"), zeros)

    return _integers(layer, "compressed-tensors", method.num_bits, method.group_size, read)


_SCHEMES: dict[str, Callable[[Any, Any], Scheme]] = {
    "UnquantizedFusedMoEMethod": _unquantized,
    "Fp8MoEMethod": _fp8,
    "Fp8PerTensorOnlineMoEMethod": _fp8_at_load,
    "Fp8PerBlockOnlineMoEMethod": _fp8_at_load,
    "Fp8PtpcOnlineMoEMethod": _fp8_at_load,
    "ModelOptFp8MoEMethod": _fp8_tensors,
    "CompressedTensorsW8A8Fp8MoEMethod": _compressed_fp8,
    "ModelOptMxFp8FusedMoE": _mxfp8,
    "CompressedTensorsW8A8Mxfp8MoEMethod": _mxfp8,
    "GptOssMxfp4MoEMethod": functools.partial(_mxfp4, "weight"),
    "Mxfp4MoEMethod": functools.partial(_mxfp4, "weight"),
    "PackedMxfp4MoEMethod": functools.partial(_mxfp4, "weight_packed"),
    "CompressedTensorsW4A4Mxfp4MoEMethod": functools.partial(_mxfp4, "weight_packed"),
    "CompressedTensorsW4A8Mxfp4MoEMethod": functools.partial(_mxfp4, "weight_packed"),
    "ModelOptNvFp4FusedMoE": _modelopt_nvfp4,
    "CompressedTensorsW4A4Nvfp4MoEMethod": _compressed_nvfp4,
    "AutoAWQMoEMethod": _awq,
    "AutoGPTQMoEMethod": _gptq,
    "MoeWNA16Method": _regrouped,
    "CompressedTensorsWNA16MoEMethod": _compressed_integers,
}
