"""Writes a weight as each kind of checkpoint stores it, and says what the stored weight is worth.

It shares no code with ep_comm or vLLM.
"""

import dataclasses
import functools
from collections.abc import Callable

import torch

FP8 = torch.float8_e4m3fn
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
DENSE = ["re:.*self_attn.*", "re:.*mlp.gate$", "lm_head"]


@dataclasses.dataclass(frozen=True)
class Quantizer:
    store: Callable
    """From [outputs, inputs] to the tensors by their last name, and the real weight in fp32."""
    settings: dict | None
    rounds_rows: int | None = None
    """If the activations are in fp8, how many share a scale. 0 is a whole row."""


def _largest(weight, rows, columns):
    rows, columns = rows or weight.shape[0], columns or weight.shape[1]
    return weight.unflatten(1, (-1, columns)).unflatten(0, (-1, rows)).abs().amax(dim=(1, 3))


def _spread(per_block, weight):
    rows, columns = (size // count for size, count in zip(weight.shape, per_block.shape, strict=True))
    return per_block.float().repeat_interleave(rows, 0).repeat_interleave(columns, 1)


def plain(weight):
    return {"weight": weight.bfloat16()}, weight.bfloat16().float()


def fp8(weight, rows, columns, name="weight_scale", static=False):
    scales = _largest(weight, rows, columns) / 448
    values = (weight / _spread(scales, weight)).to(FP8)
    tensors = {"weight": values, name: scales if rows else scales.reshape(())}
    return tensors | {"input_scale": torch.tensor(0.05)} if static else tensors, values.float() * _spread(
        scales, weight
    )


def mxfp8(weight):
    exponents = (_largest(weight, 1, 32) / 448).log2().ceil()
    scales = _spread(exponents.exp2(), weight)
    values = (weight / scales).to(FP8)
    return {"weight": values, "weight_scale": (exponents + 127).to(torch.uint8)}, values.float() * scales


def _e2m1(weight, scales):
    sizes = torch.bucketize((weight / scales).abs(), (E2M1[1:] + E2M1[:-1]) / 2)
    codes = (sizes + 8 * (weight < 0)).to(torch.uint8)
    return codes[:, 0::2] + 16 * codes[:, 1::2], E2M1[sizes] * weight.sign() * scales


def mxfp4(weight, name="weight_packed"):
    exponents = (_largest(weight, 1, 32) / 6).log2().ceil()
    values, real = _e2m1(weight, _spread(exponents.exp2(), weight))
    return {name: values, "weight_scale": (exponents + 127).to(torch.uint8)}, real


def nvfp4(weight, modelopt):
    factor = weight.abs().max() / (6 * 448)
    scales = (_largest(weight, 1, 16) / (6 * factor)).to(FP8)
    values, real = _e2m1(weight, _spread(scales, weight) * factor)
    if modelopt:
        inputs = torch.tensor(0.002)
        return {"weight": values, "weight_scale": scales, "weight_scale_2": factor, "input_scale": inputs}, real
    return {"weight_packed": values, "weight_scale": scales, "weight_global_scale": 1 / factor.reshape(1)}, real


def _integers(weight, bits, group, symmetric):
    """Unsigned values and zero points, scales that bf16 and fp16 both hold, and the real weight."""
    middle = 2 ** (bits - 1)
    scales = (_largest(weight, 1, group) / (middle - 1)).bfloat16().half()
    zeros = torch.full(scales.shape, middle)
    if not symmetric:
        zeros += torch.arange(scales.numel()).view(scales.shape) * 7 % 5 - 2
    values = ((weight / _spread(scales, weight)).round() + _spread(zeros, weight)).clamp(0, 2 * middle - 1)
    return values.long(), zeros, scales, (values - _spread(zeros, weight)) * _spread(scales, weight)


def _words(fields, bits, order=None):
    """Packs the last dimension into int32. Field `order[i]` takes place i, counted from the lowest bits."""
    fields = fields.unflatten(-1, (-1, 32 // bits))
    fields = fields if order is None else fields[..., order]
    return (fields << torch.arange(0, 32, bits)).sum(dim=-1).to(torch.int32)


def awq(weight, group):
    values, zeros, scales, real = _integers(weight, 4, group, symmetric=False)
    order = [0, 2, 4, 6, 1, 3, 5, 7]
    return {"qweight": _words(values.T, 4, order), "qzeros": _words(zeros.T, 4, order), "scales": scales.T}, real


def gptq(weight, bits, group):
    values, zeros, scales, real = _integers(weight, bits, group, symmetric=True)
    tensors = {"qweight": _words(values, bits).T, "qzeros": _words(zeros.T - 1, bits), "scales": scales.T}
    return tensors | {"g_idx": (torch.arange(weight.shape[1]) // (group or weight.shape[1])).int()}, real


def compressed_integers(weight, bits, group, symmetric):
    values, zeros, scales, real = _integers(weight, bits, group, symmetric)
    tensors = {"weight_packed": _words(values, bits), "weight_scale": scales.bfloat16()}
    tensors["weight_shape"] = torch.tensor(weight.shape)
    return tensors if symmetric else tensors | {"weight_zero_point": _words(zeros.T, bits).T}, real


def _fp8(activations="dynamic", **more):
    dense = [
        f"model.layers.{n}.{name}" for n in range(4) for name in ("mlp.gate", *(f"self_attn.{x}_proj" for x in "qkvo"))
    ]
    return {"quant_method": "fp8", "activation_scheme": activations, "modules_to_not_convert": dense, **more}


def _modelopt(algorithm, **more):
    return {
        "quant_method": "modelopt",
        "quant_algo": algorithm,
        "ignore": ["*self_attn*", "*mlp.gate", "lm_head"],
        **more,
    }


def compressed(format, weights, inputs=None):
    group = {"targets": ["Linear"], "weights": {"symmetric": True, **weights}, "input_activations": inputs}
    settings = {"quant_method": "compressed-tensors", "format": format, "quantization_status": "compressed"}
    return settings | {"config_groups": {"group_0": group}, "ignore": DENSE}


def _floats(bits, strategy, **more):
    return {"type": "float", "num_bits": bits, "strategy": strategy, "symmetric": True, "dynamic": False, **more}


def _awq(group):
    settings = {"quant_method": "awq", "bits": 4, "group_size": group, "zero_point": True, "version": "gemm"}
    settings["modules_to_not_convert"] = ["self_attn", "mlp.gate"]
    return Quantizer(functools.partial(awq, group=group), settings)


def _gptq(bits, group):
    settings = {"quant_method": "gptq", "bits": bits, "group_size": group or -1, "sym": True, "desc_act": False}
    settings["dynamic"] = {"-:.*self_attn.*": {}, "-:.*mlp.gate$": {}}
    return Quantizer(functools.partial(gptq, bits=bits, group=group), settings)


def _compressed_integers(bits, group, symmetric=True):
    weights = {"type": "int", "num_bits": bits, "symmetric": symmetric, "strategy": "group" if group else "channel"}
    settings = compressed("pack-quantized", weights | {"group_size": group or None})
    return Quantizer(functools.partial(compressed_integers, bits=bits, group=group, symmetric=symmetric), settings)


_STATIC_FP8 = functools.partial(fp8, rows=0, columns=0, static=True)
_MX = {"group_size": 32, "scale_dtype": "torch.uint8"}
QUANTIZERS = {
    "bf16": Quantizer(plain, None),
    "fp8_block": Quantizer(
        functools.partial(fp8, rows=128, columns=128, name="weight_scale_inv"), _fp8(weight_block_size=[128, 128]), 128
    ),
    "fp8_tensor": Quantizer(functools.partial(fp8, rows=0, columns=0), _fp8(), 0),
    "fp8_static": Quantizer(_STATIC_FP8, _fp8("static"), 0),
    "modelopt_fp8": Quantizer(_STATIC_FP8, _modelopt("FP8"), 0),
    "modelopt_mxfp8": Quantizer(mxfp8, _modelopt("MXFP8"), 128),
    "modelopt_nvfp4": Quantizer(functools.partial(nvfp4, modelopt=True), _modelopt("NVFP4", group_size=16)),
    "awq": _awq(128),
    "awq_64": _awq(64),
    "gptq": _gptq(4, 128),
    "gptq_int8": _gptq(8, 32),
    "gptq_channel": _gptq(4, 0),
    "compressed_int4": _compressed_integers(4, 128),
    "compressed_int4_zeros": _compressed_integers(4, 64, symmetric=False),
    "compressed_int8_channel": _compressed_integers(8, 0),
    "compressed_fp8_tensor": Quantizer(
        _STATIC_FP8, compressed("float-quantized", _floats(8, "tensor"), _floats(8, "tensor")), 0
    ),
    "compressed_fp8_channel": Quantizer(
        functools.partial(fp8, rows=1, columns=0),
        compressed("float-quantized", _floats(8, "channel"), _floats(8, "token", dynamic=True)),
        0,
    ),
    "compressed_fp8_block": Quantizer(
        functools.partial(fp8, rows=128, columns=128),
        compressed(
            "float-quantized",
            _floats(8, "block", block_structure=[128, 128]),
            _floats(8, "group", group_size=128, dynamic=True),
        ),
        128,
    ),
    "compressed_mxfp8": Quantizer(
        mxfp8, compressed("mxfp8-quantized", _floats(8, "group", **_MX), _floats(8, "group", dynamic=True, **_MX)), 128
    ),
    "compressed_mxfp4": Quantizer(mxfp4, compressed("mxfp4-pack-quantized", _floats(4, "group", **_MX))),
    "compressed_nvfp4": Quantizer(
        functools.partial(nvfp4, modelopt=False),
        compressed("nvfp4-pack-quantized", _floats(4, "tensor_group", group_size=16)),
    ),
}
