"""Float weights rounded to nearest in each weight format, for checks and benchmarks that have no checkpoint."""

import dataclasses
import functools
from collections.abc import Callable

import torch
import torch.nn.functional as F

from ep_comm.data.errors import ArgumentError
from ep_comm.data.formats import encoding_of
from ep_comm.data.weights import ExpertWeights, Projection
from ep_kernels.numerics.quantize import quantize_torch
from ep_kernels.numerics.sizes import ceil_div

_E4M3_MAX, _E2M1_MAX = 448.0, 6.0
_SMALLEST_SCALE = 2.0**-100
_GROUP = 128


def _block_maxima(weight: torch.Tensor, block: tuple[int, int]) -> torch.Tensor:
    """The largest value of each block, and at least 0."""
    height, width = block[0], block[1] or weight.shape[1]
    rows, columns = ceil_div(weight.shape[0], height), ceil_div(weight.shape[1], width)
    padded = F.pad(weight, (0, columns * width - weight.shape[1], 0, rows * height - weight.shape[0]))
    return padded.reshape(rows, height, columns, width).amax(dim=(1, 3)).clamp(min=0)


def _spread(per_block: torch.Tensor, block: tuple[int, int], like: torch.Tensor) -> torch.Tensor:
    spread = per_block.repeat_interleave(block[0], dim=0).repeat_interleave(block[1] or 1, dim=1)
    return spread[: like.shape[0], : like.shape[1]]


def _fp8(weight: torch.Tensor, dtype: torch.dtype, block: tuple[int, int] | None) -> Projection:
    amax = weight.abs().max() if block is None else _block_maxima(weight.abs(), block)
    scales = (amax / _E4M3_MAX).clamp(min=_SMALLEST_SCALE)
    scaled = weight / (scales if block is None else _spread(scales, block, weight))
    values = scaled.clamp(-_E4M3_MAX, _E4M3_MAX).to(torch.float8_e4m3fn)
    return Projection("e4m3", values, multiplier=scales) if block is None else Projection("e4m3", values, scales, block)


def _integers(
    weight: torch.Tensor, dtype: torch.dtype, bits: int, zero_points: bool = False, act_order: bool = False
) -> Projection:
    block, top, group_index = (1, _GROUP), 2**bits - 1, None
    if act_order:
        order = weight.abs().amax(dim=0).argsort(descending=True, stable=True)
        weight = weight[:, order]
    high, low = _block_maxima(weight, block), _block_maxima(-weight, block)
    span = high + low if zero_points else 2 * torch.maximum(high, low)
    scales = (span / top).clamp(min=torch.finfo(dtype).tiny).to(dtype)
    zeros = (low / scales).round().clamp(0, top) if zero_points else torch.full_like(low, 2 ** (bits - 1))
    codes = (weight / _spread(scales, block, weight)).round() + _spread(zeros, block, weight)
    codes = codes.clamp(0, top).to(torch.uint8)
    if act_order:
        position = order.argsort()
        codes, group_index = codes[:, position], (position // _GROUP).int()
    values = codes[:, 0::2] | codes[:, 1::2] << 4 if bits == 4 else codes
    stored_zeros = zeros.to(torch.uint8) if zero_points else None
    return Projection("int4" if bits == 4 else "int8", values, scales, block, stored_zeros, group_index=group_index)


def _mxfp4(weight: torch.Tensor, dtype: torch.dtype) -> Projection:
    values, scales = quantize_torch(weight, None, encoding_of("mxfp4"))
    return Projection("e2m1", values, scales, (1, 32))


def _nvfp4(weight: torch.Tensor, dtype: torch.dtype) -> Projection:
    multiplier = (weight.abs().max() / (_E4M3_MAX * _E2M1_MAX)).clamp(min=_SMALLEST_SCALE)
    values, scales = quantize_torch(weight, 1 / multiplier[None], encoding_of("nvfp4"))
    return Projection("e2m1", values, scales, (1, 16), multiplier=multiplier)


# Each takes one expert's fp32 [outputs, inputs], and the model's dtype.
_QUANTIZERS: dict[str, Callable[[torch.Tensor, torch.dtype], Projection]] = {
    "fp8_tensor": functools.partial(_fp8, block=None),
    "fp8_channel": functools.partial(_fp8, block=(1, 0)),
    "fp8_block": functools.partial(_fp8, block=(128, 128)),
    "int4": functools.partial(_integers, bits=4),
    "int4_zero_point": functools.partial(_integers, bits=4, zero_points=True),
    "int4_act_order": functools.partial(_integers, bits=4, zero_points=True, act_order=True),
    "int8": functools.partial(_integers, bits=8),
    "mxfp4": _mxfp4,
    "nvfp4": _nvfp4,
}
WEIGHT_FORMATS: tuple[str, ...] = ("none", *_QUANTIZERS)


def quantize_weights(weights: ExpertWeights, weight_format: str) -> ExpertWeights:
    """Unsharded float weights in one of `WEIGHT_FORMATS`, on the same device. They call for 16-bit activations."""
    if weight_format not in WEIGHT_FORMATS:
        raise ArgumentError(f"unknown weight format {weight_format!r}; the choices are {', '.join(WEIGHT_FORMATS)}")
    if weight_format == "none":
        return weights
    if weights.tp_size != 1 or weights.parts or weights.up.element != "float" or weights.down.element != "float":
        raise ArgumentError(f"only unsharded float weights can be quantized to {weight_format}")
    if any(size % 2 for size in weights.up.shape[1:]):
        raise ArgumentError(f"quantized weights need even sizes, not {list(weights.up.shape[1:])}")

    def quantize(projection: Projection) -> Projection:
        count, *shape = projection.shape
        matrices = projection.values if count else projection.values.new_zeros(1, *shape)
        pieces = [_QUANTIZERS[weight_format](matrix.float(), weights.dtype) for matrix in matrices]
        stack = pieces[0].map(lambda tensor: tensor.new_empty(count, *tensor.shape))
        for slot in range(count):
            for name, tensor in stack.tensors().items():
                tensor[slot] = getattr(pieces[slot], name)
        return dataclasses.replace(stack, bias=projection.bias, output_gain=projection.output_gain)

    gate = None if weights.gate is None else quantize(weights.gate)
    up, down = quantize(weights.up), quantize(weights.down)
    # The checks' random experts have an intermediate of about 1.
    return dataclasses.replace(weights, gate=gate, up=up, down=down, hidden_global_scale=1.0)
