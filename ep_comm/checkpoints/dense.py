"""The tensors outside the routed experts, with quantized linear layers as floats."""

import math
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open

from ep_comm.checkpoints.cut_files import CutTensor
from ep_comm.checkpoints.linear import Linear
from ep_comm.checkpoints.loader import Checkpoint
from ep_comm.checkpoints.names import is_routed_expert, locate
from ep_comm.checkpoints.schemes import read_projection
from ep_comm.data.errors import CheckpointError

_FROM_THE_LAYER_ON = re.compile(r"(?:^|(?<=\.))layers\.\d+\..*")


def _dense_names(checkpoint: Checkpoint) -> list[str]:
    """Without a draft head, which transformers doesn't run."""
    depth, names, drafts = checkpoint.config.num_layers, [], set()
    for name in checkpoint.store.names:
        if not is_routed_expert(name):
            names.append(name)
        elif depth and (place := locate(name)) and place[0].layer >= depth:
            drafts.add(name.removesuffix(place[1]))
    return [name for name in names if not name.startswith(("mtp.", "model.mtp.", *drafts))]


def dense_bytes(checkpoint: Checkpoint, dtype: torch.dtype) -> int:
    """About what `read_dense` gives, once it is in `dtype`."""
    store, weights = checkpoint.store, 0
    for tensor in map(store.tensor, _dense_names(checkpoint)):
        stem, _, suffix = tensor.name.rpartition(".")
        if suffix in ("qweight", "weight_packed") or (
            suffix == "weight" and tensor.dtype in (torch.uint8, torch.int32)
        ):
            weights += tensor.nbytes * 8 // checkpoint.schemes.presumed(Linear(store, stem, 0, (1, 1))).bits
        elif not re.search("scale|zero|g_idx|shape", suffix):
            weights += math.prod(tensor.shape)
    return weights * dtype.itemsize


def read_dense(
    checkpoint: Checkpoint, shapes: Mapping[str, Sequence[int]], dtype: torch.dtype
) -> dict[str, torch.Tensor]:
    """`shapes` are those of the model's parameters, since packed weights don't tell theirs."""
    checkpoint.schemes.transforms.refuse_any()
    store, modules = checkpoint.store, dict[str, list[str]]()
    for name in _dense_names(checkpoint):
        modules.setdefault(name.rpartition(".")[0], []).append(name)
    # A checkpoint and its model may put different towers' names in front of the layers.
    shapes = {_short(name): shape for name, shape in shapes.items()} | dict(shapes)
    tensors, files = {}, {}
    for stem, names in modules.items():
        stored = [store.tensor(name) for name in names]
        if f"{stem}.qweight" in names or f"{stem}.weight_packed" in names or _has_narrow_weight(checkpoint, stem):
            weight = f"{stem}.weight"
            linear = _linear(checkpoint, stem, names, shapes.get(weight) or shapes.get(_short(weight)))
            tensors[weight] = read_projection(checkpoint.schemes.convention(linear), linear).dequantize()[0].to(dtype)
            stored = [tensor for tensor in stored if tensor.name == f"{stem}.bias"]
        for tensor in stored:
            if tensor.dtype.is_floating_point and tensor.dtype.itemsize == 1:
                raise tensor.error(f"is {tensor.dtype}, and only linear layers can be dequantized")
            if isinstance(tensor, CutTensor):
                raise tensor.error("is cut for tensor parallelism, and only experts and quantized layers are joined")
            if tensor.file not in files:
                files[tensor.file] = _open(tensor.file)
            tensors[tensor.name] = files[tensor.file].get_tensor(tensor.name)  # mapped, not copied
    return tensors


def _short(name: str) -> str:
    return match[0] if (match := _FROM_THE_LAYER_ON.search(name)) else name


def _has_narrow_weight(checkpoint: Checkpoint, stem: str) -> bool:
    if (name := f"{stem}.weight") not in checkpoint.store.names:
        return False
    dtype = checkpoint.store.tensor(name).dtype
    return dtype.itemsize == 1 or (dtype == torch.int32 and f"{name}_scale" in checkpoint.store.names)


def _linear(checkpoint: Checkpoint, stem: str, names: list[str], shape: Sequence[int] | None) -> Linear:
    store = checkpoint.store
    if f"{stem}.weight" in names and (weight := store.tensor(f"{stem}.weight")).dtype == torch.float8_e4m3fn:
        shape = weight.shape
    if shape is None or len(shape) != 2:
        raise CheckpointError(f"{store.path}: {stem} is quantized, and is no linear layer that the model has")
    endings = tuple(name.removeprefix(stem) for name in names)
    return Linear(store, stem, 0, (shape[0], shape[1]), endings=endings, layer_endings=endings)


def _open(file: Path) -> Any:
    try:
        return safe_open(file, "pt")
    except SafetensorError as error:
        raise CheckpointError(f"{file} can't be read: {error}") from None
