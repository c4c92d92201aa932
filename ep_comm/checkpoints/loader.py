"""`load_experts`: one window of one expert at a time, from the file into its place in the record."""

import dataclasses
import math
import operator
from collections.abc import Callable, Iterable, Sequence

import torch

from ep_comm.checkpoints.awq import Awq
from ep_comm.checkpoints.compressed_tensors import CompressedTensors
from ep_comm.checkpoints.convention import Convention
from ep_comm.checkpoints.fp8 import Fp8
from ep_comm.checkpoints.gptq import Gptq
from ep_comm.checkpoints.linear import FLOATS, Linear
from ep_comm.checkpoints.modelopt import ModelOpt
from ep_comm.checkpoints.mxfp4 import GptOssMxfp4
from ep_comm.checkpoints.names import find_linears
from ep_comm.checkpoints.sharding import (
    ALIGNMENT,
    INPUTS,
    OUTPUTS,
    Cut,
    check_tensor_parallel,
    finish_shard,
    narrow,
    relative,
    widen,
)
from ep_comm.checkpoints.store import Store
from ep_comm.checkpoints.unquantized import Unquantized, is_unquantized
from ep_comm.data.errors import ArgumentError, CheckpointError, UnavailableError
from ep_comm.data.formats import encoding_of
from ep_comm.data.model.folder import Folder, Model
from ep_comm.data.model.model_config import ModelConfig
from ep_comm.data.model.settings import Settings
from ep_comm.data.weights import ExpertWeights, Projection

_METHODS: dict[str, Callable[[Settings, Linear], Convention]] = {
    "awq": Awq,
    "compressed-tensors": CompressedTensors,
    "fp8": Fp8,
    "gptq": Gptq,
    "modelopt": ModelOpt,
    "modelopt_fp4": ModelOpt,
    "mxfp4": GptOssMxfp4,
}


def load_experts(
    model: Model,
    layer: int = 0,
    experts: Iterable[int] | None = None,
    tp_rank: int = 0,
    tp_size: int = 1,
    *,
    device: torch.device | str | None = None,
    dtype: torch.dtype | None = None,
) -> ExpertWeights:
    """Read one rank's part of one MoE layer from a safetensors checkpoint. Quantized weights stay packed.

    `model` is a folder or a hub id. `experts` are global ids in slot order, all of them by default. `device` defaults
    to the current CUDA device, or else the CPU. `dtype` is what the experts take and return, by default the model's.
    """
    check_tensor_parallel(tp_rank, tp_size)
    if type(layer) is not int or layer < 0:
        raise ArgumentError(f"layer must be an int that is not negative, not {layer!r}")
    if dtype is not None and dtype not in FLOATS:
        raise ArgumentError(f"dtype must be torch.bfloat16, torch.float16 or torch.float32, not {dtype!r}")
    target = _device(device)
    folder = Folder(model)
    config = ModelConfig(folder)
    activation, settings = config.activation, config.quantization()
    ids = _expert_ids(experts, config.num_experts)
    linears = find_linears(Store(folder), config, layer)

    # A rank with no expert still needs the layer's types and shapes, and takes them from expert 0.
    samples = {role: of_role[ids[0] if ids else 0] for role, of_role in linears.items()}
    conventions = {role: _convention(settings, sample) for role, sample in samples.items()}
    quantized = not all(isinstance(convention, Unquantized) for convention in conventions.values())
    dtype = dtype or config.dtype or (torch.bfloat16 if quantized else samples["up"].tensor("weight", FLOATS).dtype)
    cut = Cut.of(config.intermediate_size, tp_rank, tp_size, quantized)
    projections = {
        role: _stack(conventions[role], of_role, ids, INPUTS if role == "down" else OUTPUTS, cut, target, dtype)
        for role, of_role in linears.items()
    }
    if all(map(_is_symmetric, projections.values())):
        projections = {role: dataclasses.replace(p, zeros=None) for role, p in projections.items()}

    format = conventions["up"].format
    weights = ExpertWeights(
        ids,
        projections.get("gate"),
        projections["up"],
        projections["down"],
        activation,
        dtype,
        cut.stored,
        format,
        _global_scale(conventions["up"], [*linears.get("gate", ()), *linears["up"]]),
        _hidden_global_scale=_hidden_global_scale(conventions["down"], linears["down"]),
    )
    return finish_shard(weights, cut)


def _device(device: torch.device | str | None) -> torch.device:
    try:
        chosen = torch.device(device if device is not None else "cuda" if torch.cuda.is_available() else "cpu")
    except (RuntimeError, TypeError) as error:
        raise ArgumentError(f"device must name a CPU or a CUDA device, not {device!r}") from error
    if chosen.type not in ("cpu", "cuda"):
        raise ArgumentError(f"device must name a CPU or a CUDA device, not {device!r}")
    if chosen.type == "cuda" and (chosen.index or 0) >= torch.cuda.device_count():
        raise UnavailableError(f"can't load onto {chosen}: this process sees {torch.cuda.device_count()} GPUs")
    return chosen


def _expert_ids(experts: Iterable[int] | None, count: int) -> tuple[int, ...]:
    try:
        ids = tuple(range(count) if experts is None else map(operator.index, experts))
    except TypeError as error:
        raise ArgumentError(f"experts must be a sequence of global expert ids, not {experts!r}") from error
    for slot, expert in enumerate(ids):
        if not 0 <= expert < count:
            raise ArgumentError(f"experts names expert {expert}, but the model has experts 0 to {count - 1}")
        if expert in ids[:slot]:
            raise ArgumentError(f"experts names expert {expert} twice")
    return ids


def _convention(settings: Settings | None, sample: Linear) -> Convention:
    if settings is None:
        return Unquantized()
    try:
        implied = "modelopt" if "quant_algo" in settings else None
        method = settings.word("quant_method", among=_METHODS, default=implied)
        return Unquantized() if is_unquantized(sample) else _METHODS[method](settings, sample)
    except CheckpointError as error:
        if sample.stem in str(error):
            raise
        raise CheckpointError(f"{error} (needed to read {sample.stem})") from None


def _stack(
    convention: Convention,
    linears: Sequence[Linear],
    ids: Sequence[int],
    axis: int,
    cut: Cut,
    device: torch.device,
    dtype: torch.dtype,
) -> Projection:
    stack = None
    for slot, expert in enumerate(ids or [0]):
        linear = linears[expert]
        piece = _read_piece(convention, linear, axis, cut.stored)
        if stack is None:
            stack = _allocate(piece, len(ids), device, dtype)
            expected = _describe(piece)
        if _describe(piece) != expected:
            raise CheckpointError(
                f"{linear.store.listing}: the tensors of {linear.stem} hold {_describe(piece)}, "
                f"but those of {linears[ids[0]].stem} hold {expected}"
            )
        for name, tensor in stack.tensors().items():
            tensor[slot : slot + 1] = getattr(piece, name)
        if piece.element == "float" and dtype == torch.float16 and piece.values.dtype != dtype:
            _check_fits_fp16(piece.values, linear)
        del piece  # before the next one is read
    assert stack is not None
    return stack


def _read_piece(convention: Convention, linear: Linear, axis: int, stored: range) -> Projection:
    """One expert's stored channels. It reads the whole blocks that hold them, and the record is cut to size."""
    window = [range(size) for size in linear.shape]
    if not isinstance(convention, Unquantized):
        if linear.shape[INPUTS] % 2:
            raise CheckpointError(
                f"{linear.store.listing}: {linear.stem} has {linear.shape[INPUTS]} inputs, "
                "but quantized weights need an even number"
            )
        window[axis] = widen(stored, math.lcm(ALIGNMENT, convention.granule), linear.shape[axis])
    else:
        window[axis] = stored
    linear = dataclasses.replace(linear, window=(window[OUTPUTS], window[INPUTS]))
    piece = dataclasses.replace(convention.read(linear), bias=linear.bias()).map(lambda tensor: tensor[None])
    return narrow(narrow(piece, axis, relative(stored, window[axis])), 1 - axis, window[1 - axis])


def _allocate(piece: Projection, count: int, device: torch.device, dtype: torch.dtype) -> Projection:
    if piece.element == "float":
        piece = dataclasses.replace(piece, values=piece.values[:0].to(dtype))
    return piece.map(lambda tensor: tensor.new_empty(count, *tensor.shape[1:], device=device))


def _describe(piece: Projection) -> str:
    tensors = {name: tensor for name, tensor in piece.tensors().items() if name != "values"}
    return ", ".join([f"{piece.element} values", *(f"{name} in {tensor.dtype}" for name, tensor in tensors.items())])


def _check_fits_fp16(values: torch.Tensor, linear: Linear) -> None:
    largest = max(values.max().item(), -values.min().item())
    if largest > torch.finfo(torch.float16).max:
        raise linear.tensor("weight").error(f"holds a weight of size {largest:g}, which doesn't fit in float16")


def _is_symmetric(projection: Projection) -> bool:
    """GPTQ stores zero points even when all are in the middle, and kernels are faster without them."""
    middle = 8 if projection.element == "int4" else 128
    return projection.zeros is None or bool((projection.zeros == middle).all())


def _global_scale(convention: Convention, linears: Sequence[Linear]) -> float | None:
    """The smallest over all experts, not only this rank's: senders and receivers must agree, and none may clip."""
    if not encoding_of(convention.format).has_global_scale:
        return None
    return min(map(convention.input_global_scale, linears))


def _hidden_global_scale(convention: Convention, linears: Sequence[Linear]) -> float | None:
    suffixes = ("input_scale", "input_global_scale", "activation_scale")
    calibrated = any(linear.has(suffix) for linear in linears for suffix in suffixes)
    return _global_scale(convention, linears) if calibrated else None
