"""Checks the arguments of `ExpertWeights.from_tensors`, and tells from types and shapes how they are quantized."""

import dataclasses
import math
import numbers
import operator
from collections.abc import Mapping, Sequence

import torch

from ep_comm.data.errors import ArgumentError
from ep_comm.data.formats import encoding_of
from ep_comm.data.projection import Projection, WeightElement
from ep_comm.data.quantized import GlobalScale, check_global_scale, describe
from ep_kernels.numerics.encoding import PLAIN_ELEMENTS
from ep_kernels.numerics.sizes import ceil_div, power_of_two_above

ByProjection = Sequence[torch.Tensor | None] | None

_ROLES = ("gate", "up", "down")
_FLOATS = tuple(PLAIN_ELEMENTS)
_BYTE_SCALES = (torch.uint8, torch.float8_e8m0fnu, torch.float8_e4m3fn)
_PAIRS = (torch.uint8, torch.float4_e2m1fn_x2)
_FP8_BLOCK = 128


def check_tensor_parallel(tp_rank: int, tp_size: int) -> None:
    if type(tp_size) is not int or tp_size < 1:
        raise ArgumentError(f"tp_size must be a positive int, not {tp_size!r}")
    if type(tp_rank) is not int or not 0 <= tp_rank < tp_size:
        raise ArgumentError(
            f"tp_rank must be an int from 0 to {tp_size - 1} when tp_size is {tp_size}, not {tp_rank!r}"
        )


def with_output_gain(down: Projection, gain: torch.Tensor | None, has_norm: bool) -> Projection:
    if not has_norm:
        if gain is not None:
            raise ArgumentError("output_gain belongs to a norm on the experts' output, so it needs output_norm_eps")
        return down
    shape = down.shape[:2]
    gain = torch.ones(shape, device=down.values.device) if gain is None else gain
    if not isinstance(gain, torch.Tensor) or gain.shape not in (shape, shape[1:]) or gain.dtype not in _FLOATS:
        raise ArgumentError(f"output_gain must be {list(shape)} or {list(shape[1:])} in floats, not {describe(gain)}")
    gain = gain.detach().to(down.values.device, torch.float32)
    return dataclasses.replace(down, output_gain=gain.expand(shape).contiguous())


def checked_intermediate_scale(scale: float | torch.Tensor | None) -> float | None:
    number = float(scale) if isinstance(scale, torch.Tensor) and scale.numel() == 1 else scale
    if number is not None and not (isinstance(number, numbers.Real) and 0 < float(number) < math.inf):
        raise ArgumentError(f"intermediate_global_scale must be one positive and finite number, not {describe(scale)}")
    return None if number is None else float(number)


def checked_ids(expert_ids: Sequence[int] | None, count: int) -> tuple[int, ...]:
    try:
        ids = tuple(range(count) if expert_ids is None else map(operator.index, expert_ids))
    except TypeError as error:
        raise ArgumentError(f"expert_ids must be a sequence of ints, not {expert_ids!r}") from error
    if len(ids) != count or len(set(ids)) != count or min(ids, default=0) < 0:
        raise ArgumentError(f"expert_ids must name {count} different experts, not {list(ids)}")
    return ids


def choose_format(up: Projection, format: str | None, global_scale: GlobalScale) -> tuple[str, float | None]:
    """By default, the format that a checkpoint with such weights calls for."""
    if format is None and global_scale is not None:
        format = {"e4m3": "fp8_tensor", "e2m1": "nvfp4"}.get(up.element, "none")
    elif format is None and up.element == "e4m3":
        format = {(1, 0): "fp8_token", (_FP8_BLOCK, _FP8_BLOCK): "fp8_block"}.get(up.block, "none")
    format = "none" if format is None else format
    if global_scale is None:
        encoding_of(format)
        return format, None
    is_scalar = isinstance(global_scale, torch.Tensor) and global_scale.numel() == 1
    checked = check_global_scale(float(global_scale) if is_scalar else global_scale, format, up.values.device)
    assert checked is not None
    return format, float(checked)


def projections(
    gate: torch.Tensor | None,
    up: torch.Tensor,
    down: torch.Tensor,
    extras: Mapping[str, ByProjection],
    dtype: torch.dtype | None,
) -> tuple[dict[str, Projection], torch.dtype]:
    """By role, on `up`'s device, and the dtype that they compute in."""
    weights = {"up": up, "down": down} if gate is None else {"gate": gate, "up": up, "down": down}
    for role, weight in weights.items():
        if not isinstance(weight, torch.Tensor) or weight.dim() != 3 or not all(weight.shape[1:]):
            raise ArgumentError(f"{role} must be a tensor [experts, outputs, inputs], not {describe(weight)}")
    given: dict[str, dict[str, torch.Tensor]] = {role: {} for role in _ROLES}
    for name, three in extras.items():
        if three is not None and (not isinstance(three, tuple | list) or len(three) != 3):
            raise ArgumentError(f"{name} must hold three tensors, for gate, up and down, not be {describe(three)}")
        for role, tensor in zip(_ROLES, three or (), strict=False):
            if tensor is not None and not (isinstance(tensor, torch.Tensor) and role in weights):
                wanted = "a tensor or None" if role in weights else "None, like the gate"
                raise ArgumentError(f"{role}'s {name} must be {wanted}, not {describe(tensor)}")
            if tensor is not None:
                given[role][name] = tensor.detach().to(up.device)
    dtype = dtype or next((weight.dtype for weight in (up, down) if weight.dtype in _FLOATS), torch.bfloat16)
    if dtype not in _FLOATS:
        raise ArgumentError(f"dtype must be torch.bfloat16, torch.float16 or torch.float32, not {dtype!r}")
    count, inner, hidden = len(up), up.shape[1], down.shape[1] if up.dtype in _PAIRS else up.shape[2]
    shapes = {"gate": (count, inner, hidden), "up": (count, inner, hidden), "down": (count, hidden, inner)}
    return {
        role: _projection(role, weight.detach().to(up.device), shapes[role], dtype, **given[role])
        for role, weight in weights.items()
    }, dtype


def _element(role: str, weight: torch.Tensor, shape: tuple[int, ...], scales: torch.Tensor | None) -> WeightElement:
    if weight.shape == shape:
        if weight.dtype in _FLOATS:
            return "float"
        if weight.dtype in (torch.float8_e4m3fn, torch.int8, torch.uint8):
            return "e4m3" if weight.dtype == torch.float8_e4m3fn else "int8"
    elif (*weight.shape[:2], 2 * weight.shape[2]) == shape and weight.dtype in _PAIRS:
        return "int4" if weight.dtype == torch.uint8 and scales is not None and scales.dtype in _FLOATS else "e2m1"
    raise ArgumentError(
        f"{role} must be {list(shape)} in bf16, fp16, fp32, float8_e4m3fn, int8 or uint8, "
        f"or 4-bit pairs in uint8, not {describe(weight)}"
    )


def _floats(label: str, tensor: torch.Tensor | None, shape: tuple[int, ...]) -> torch.Tensor | None:
    if tensor is not None and (tensor.shape != shape or tensor.dtype not in _FLOATS):
        raise ArgumentError(f"{label} must be {list(shape)} in bf16, fp16 or fp32, not {describe(tensor)}")
    return None if tensor is None else tensor.float().contiguous()


def _block(role: str, scales: torch.Tensor, shape: tuple[int, ...]) -> tuple[int, int]:
    """At most one power of two cuts a size into a given number of blocks, if that is more than one."""
    if scales.dim() == 3 and len(scales) == shape[0] and all(scales.shape[1:]):
        sizes, counts = shape[1:], scales.shape[1:]
        rows, columns = (power_of_two_above(ceil_div(size, n)) for size, n in zip(sizes, counts, strict=True))
        if (ceil_div(sizes[0], rows), ceil_div(sizes[1], columns)) == counts:
            if rows == 1:
                return 1, columns if counts[1] > 1 else 0
            return max(rows, _FP8_BLOCK * (counts[0] == 1)), max(columns, _FP8_BLOCK * (counts[1] == 1))
    raise ArgumentError(
        f"{role}'s scales must be [experts], [experts, outputs], or one for each block of {list(shape)}, "
        f"whose sides are powers of two, not {describe(scales)}"
    )


def _check_scales(role: str, scales: torch.Tensor) -> None:
    if scales.dtype not in (*_FLOATS, *_BYTE_SCALES):
        raise ArgumentError(f"{role}'s scales must be floats, or e8m0 bytes, not {describe(scales)}")
    bad = scales == 255 if scales.dtype == torch.uint8 else ~scales.float().isfinite()
    if bad.any():
        raise ArgumentError(f"{role}'s scales must be finite, and those at {bad.nonzero()[0].tolist()} are not")


def _projection(
    role: str,
    weight: torch.Tensor,
    shape: tuple[int, ...],
    dtype: torch.dtype,
    scales: torch.Tensor | None = None,
    zeros: torch.Tensor | None = None,
    multipliers: torch.Tensor | None = None,
    biases: torch.Tensor | None = None,
) -> Projection:
    element, bias = _element(role, weight, shape, scales), _floats(f"{role}'s biases", biases, shape[:2])
    if element == "float":
        if any(tensor is not None for tensor in (scales, zeros, multipliers)):
            raise ArgumentError(f"{role} is {weight.dtype}, so it takes no scales, zeros or multipliers")
        return Projection(element, weight.to(dtype).contiguous(), bias=bias)

    multiplier = _floats(f"{role}'s multipliers", multipliers, shape[:1])
    if scales is None and (multiplier is None or element != "e4m3"):
        raise ArgumentError(f"{role} is quantized ({describe(weight)}), so it needs scales")
    if zeros is not None and (
        element not in ("int4", "int8")
        or weight.dtype != torch.uint8
        or scales is None
        or (zeros.dtype, zeros.shape) != (torch.uint8, scales.shape)
        or zeros.dim() == 1
    ):
        raise ArgumentError(f"{role}'s zeros must be uint8 like its unsigned integers, one for each row or group")
    if scales is not None and scales.shape == shape[:1]:
        whole = _floats(f"{role}'s scales", scales, shape[:1])
        assert whole is not None
        scales, multiplier = None, whole if multiplier is None else multiplier * whole
    if multiplier is not None and not ((multiplier > 0) & multiplier.isfinite()).all():
        raise ArgumentError(f"{role}'s scale for a whole expert must be positive and finite: {multiplier.tolist()}")

    values = weight.contiguous() if element == "e4m3" else weight.view(torch.uint8).contiguous()
    values = values ^ 0x80 if weight.dtype == torch.int8 else values
    projection = Projection(element, values, multiplier=multiplier, bias=bias)
    if scales is None:
        return projection
    _check_scales(role, scales)
    scales = scales.view(torch.uint8) if scales.dtype == torch.float8_e8m0fnu else scales
    scales = (scales[:, :, None] if scales.shape == shape[:2] else scales).contiguous()
    zeros = None if zeros is None else zeros.reshape(scales.shape).contiguous()
    return dataclasses.replace(projection, scales=scales, block=_block(role, scales, shape), zeros=zeros)
