"""`load_experts`: one window of one expert at a time, from the file into its place in the record."""

import dataclasses
import itertools
import math
import operator
from collections.abc import Iterable, Sequence
from typing import Unpack

import torch

from ep_comm.checkpoints import activations
from ep_comm.checkpoints.convention import Convention
from ep_comm.checkpoints.linear import FLOATS, Linear
from ep_comm.checkpoints.names import StoredLayer
from ep_comm.checkpoints.output_gain import read_output_gain
from ep_comm.checkpoints.schemes import Schemes, read_projection
from ep_comm.checkpoints.sharding import (
    ALIGNMENT,
    INPUTS,
    OUTPUTS,
    Cut,
    finish_shard,
    narrow,
    relative,
    widen,
)
from ep_comm.checkpoints.store import Store
from ep_comm.checkpoints.unquantized import Unquantized
from ep_comm.data.errors import ArgumentError, CheckpointError, UnavailableError
from ep_comm.data.in_memory import check_tensor_parallel
from ep_comm.data.model.activation import Arithmetic
from ep_comm.data.model.folder import Folder, HubOptions, Model
from ep_comm.data.model.model_config import ModelConfig, check_layer
from ep_comm.data.weights import ExpertWeights, Projection


def load_experts(
    model: Model,
    layer: int = 0,
    experts: Iterable[int] | None = None,
    tp_rank: int = 0,
    tp_size: int = 1,
    *,
    device: torch.device | str | None = None,
    dtype: torch.dtype | None = None,
    arithmetic: Arithmetic = None,
    **hub: Unpack[HubOptions],
) -> ExpertWeights:
    """Read one rank's part of one MoE layer from a safetensors checkpoint. Quantized weights stay packed.

    `model` is a folder or a hub id. `experts` are global ids in slot order, all of them by default. `device` defaults
    to the current CUDA device, or else the CPU. `dtype` is what the experts take and return, by default the model's.
    For a model whose arithmetic is unknown, `arithmetic` names a family that computes the same, or gives the formula,
    as in `{"activation": "silu", "limit": 7.0}`.
    `hub` may be `revision`, `token`, `cache_dir`, `local_files_only`, `force_download` and `subfolder`.
    """
    check_tensor_parallel(tp_rank, tp_size)
    check_layer(layer)
    if dtype is not None and dtype not in FLOATS:
        raise ArgumentError(f"dtype must be torch.bfloat16, torch.float16 or torch.float32, not {dtype!r}")
    target = _device(device)
    return Checkpoint(Folder(model, **hub), arithmetic=arithmetic).load(layer, experts, tp_rank, tp_size, target, dtype)


class Checkpoint:
    """A model's settings and tensors, opened once for any number of layers. A hub model stays on one commit."""

    def __init__(self, folder: Folder, headers_only: bool = False, arithmetic: Arithmetic = None) -> None:
        self.config = ModelConfig(folder, arithmetic)
        quantization, self.store = self.config.quantization(), Store(folder, headers_only)
        self.store.refuse_adapters()
        self.schemes = Schemes(quantization, self.store)

    def load(
        self,
        layer: int,
        experts: Iterable[int] | None,
        tp_rank: int,
        tp_size: int,
        device: torch.device,
        dtype: torch.dtype | None,
    ) -> ExpertWeights:
        config, schemes = self.config, self.schemes
        config.activation(layer)  # an unknown model is named as such, before its tensors can be misread
        stored = StoredLayer(self.store, config, layer)
        activation, ids = config.activation(layer, "gate" in stored.roles), _expert_ids(experts, stored.num_experts)
        gains = None if config.family.gain is None else read_output_gain(stored, config.family.gain)

        # A rank with no expert still needs the layer's types and shapes, and takes them from expert 0.
        kinds: dict[tuple[Convention, ...], list[int]] = {}
        for expert in ids or [0]:
            kind = tuple(schemes.convention(stored.linear(role, expert)) for role in stored.roles)
            kinds.setdefault(kind, []).append(expert)
        activations.check_smoothing(stored)
        format = activations.shared_format(schemes, stored.linears("gate", "up"))
        if activation.router_weight_on_input:
            format = activations.unweighted_format(format)
        global_scale = activations.global_scale(schemes, stored, format, lambda: config.top_k(layer))
        hidden_global_scale = activations.hidden_global_scale(schemes, stored)
        dtype = dtype or config.dtype or self._stored_dtype(stored, ids[0] if ids else 0)

        parts = []
        for kind, members in kinds.items():
            quantized = not all(isinstance(convention, Unquantized) for convention in kind)
            cut, projections = Cut.of(config.intermediate_size(layer), tp_rank, tp_size, quantized), {}
            for role, convention in zip(stored.roles, kind, strict=True):
                linears, axis = [stored.linear(role, e) for e in members], INPUTS if role == "down" else OUTPUTS
                projections[role] = _stack(convention, linears, len(members) if ids else 0, axis, cut, device, dtype)
            if all(map(_is_symmetric, projections.values(), kind)):
                projections = {role: dataclasses.replace(p, zeros=None) for role, p in projections.items()}
            if gains is not None:
                own = gains[members if ids else []].to(device)
                projections["down"] = dataclasses.replace(projections["down"], output_gain=own)
            part = ExpertWeights(
                tuple(members) if ids else (),
                projections.get("gate"),
                projections["up"],
                projections["down"],
                activation,
                dtype,
                cut.stored,
                format,
                global_scale,
                hidden_global_scale=hidden_global_scale,
            )
            parts.append(finish_shard(part, cut))
        stored.refuse_unread()
        return parts[0] if len(parts) == 1 else ExpertWeights.combine(parts, ids)

    def _stored_dtype(self, stored: StoredLayer, expert: int) -> torch.dtype:
        if all(isinstance(self.schemes.presumed(linear), Unquantized) for linear in stored.linears(*stored.roles)):
            return stored.linear("up", expert).tensor("weight", FLOATS).dtype
        return torch.bfloat16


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
        ids = tuple(range(count) if experts is None else map(operator.index, itertools.islice(experts, count + 1)))
    except TypeError as error:
        raise ArgumentError(f"experts must be a sequence of global expert ids, not {experts!r}") from error
    seen = set()
    for expert in ids:
        if not 0 <= expert < count:
            raise ArgumentError(f"experts names expert {expert}, but the model has experts 0 to {count - 1}")
        if expert in seen:
            raise ArgumentError(f"experts names expert {expert} twice")
        seen.add(expert)
    return ids


def _stack(
    convention: Convention,
    linears: Sequence[Linear],
    count: int,
    axis: int,
    cut: Cut,
    device: torch.device,
    dtype: torch.dtype,
) -> Projection:
    stack = None
    for slot, linear in enumerate(linears):
        piece = _read_piece(convention, linear, axis, cut.stored)
        if stack is None:
            stack = _allocate(piece, count, device, dtype)
            expected = _describe(piece)
        if _describe(piece) != expected:
            raise CheckpointError(
                f"{linear.store.path}: the tensors of {linear.stem} hold {_describe(piece)}, "
                f"but those of {linears[0].stem} hold {expected}"
            )
        for name, tensor in stack.tensors().items():
            tensor[slot : slot + 1] = getattr(piece, name)
        if (
            piece.element == "float"
            and dtype == torch.float16
            and piece.values.dtype != dtype
            and not stack.values.is_meta
        ):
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
                f"{linear.store.path}: {linear.stem} has {linear.shape[INPUTS]} inputs, "
                "but quantized weights need an even number"
            )
        window[axis] = widen(stored, math.lcm(ALIGNMENT, convention.granule), linear.shape[axis])
    else:
        window[axis] = stored
    piece = read_projection(convention, dataclasses.replace(linear, window=(window[OUTPUTS], window[INPUTS])))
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


def _is_symmetric(projection: Projection, convention: Convention) -> bool:
    """GPTQ stores zero points even when all are in the middle, and kernels are faster without them."""
    middle = 8 if projection.element == "int4" else 128
    zeros = projection.zeros
    return zeros is None or (convention.symmetric if zeros.is_meta else bool((zeros == middle).all()))
