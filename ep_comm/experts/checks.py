"""Refuses a batch that a backend would misread. Backends pass addresses, so nothing later would notice."""

import torch

from ep_comm.data.batch import LAYOUTS, Batch
from ep_comm.data.errors import ArgumentError
from ep_comm.data.quantized import describe
from ep_kernels.numerics.encoding import PLAIN_ELEMENTS


def check_layout(layout: str) -> None:
    if layout not in LAYOUTS:
        raise ArgumentError(f"unknown layout {layout!r}; the layouts are {', '.join(LAYOUTS)}")


def _check_groups(batch: Batch, slots: int) -> list[torch.Tensor | None]:
    """Returns the tensors that say where a sorted or masked batch's groups are."""
    check_layout(batch.layout)
    wanted = {"counts": (batch.counts, slots)}
    if batch.layout == "sorted":
        wanted["offsets"] = batch.offsets, slots + 1
    for name, (tensor, length) in wanted.items():
        if tensor is None or tensor.dtype != torch.int32 or tensor.shape != (length,):
            raise ArgumentError(f"for {slots} experts, {name} must be torch.int32 [{length}], not {describe(tensor)}")
    if batch.local_ids.shape[-1] != 1:
        raise ArgumentError(f"a {batch.layout} batch has one pick a row, but local_ids is {describe(batch.local_ids)}")
    return [tensor for tensor, _ in wanted.values()]


def check_batch(batch: Batch, slots: int, hidden_size: int, dtype: torch.dtype, device: torch.device) -> None:
    activations, ids, weights, output = batch.activations, batch.local_ids, batch.topk_weights, batch.expert_output
    rows = activations.values.shape[:-1]
    if rows[:-1] != ((slots,) if batch.layout == "masked" else ()):
        raise ArgumentError(
            f"the activations are {describe(activations.values)}, "
            f"which doesn't suit {slots} experts and the layout {batch.layout!r}"
        )
    if activations.format == "none" and activations.values.dtype != dtype:
        raise ArgumentError(f"the activations are {activations.values.dtype}, but the experts take {dtype}")
    if activations.width < hidden_size:
        raise ArgumentError(f"the activations are {activations.width} wide; the experts take {hidden_size}")
    if ids.dtype != torch.int32 or ids.shape[:-1] != rows or not ids.shape[-1]:
        raise ArgumentError(f"local_ids must be torch.int32 [{', '.join(map(str, rows))}, top_k], not {describe(ids)}")
    if weights.dtype != torch.float32 or weights.shape != ids.shape:
        raise ArgumentError(f"topk_weights must be torch.float32 {list(ids.shape)}, not {describe(weights)}")
    if output.dtype not in PLAIN_ELEMENTS or output.shape[:-1] != rows or output.shape[-1] < hidden_size:
        raise ArgumentError(
            f"expert_output must hold {' x '.join(map(str, rows))} rows of at least {hidden_size} floats, "
            f"not {describe(output)}"
        )
    groups = [] if batch.layout == "rows" else _check_groups(batch, slots)
    # Scales that run down have the strides of their format, which `Quantized` has seen to.
    strided = activations.scales if activations.encoding.scale_layout.runs_down else None
    for tensor in (activations.values, activations.scales, ids, weights, output, *groups):
        if tensor is not None and tensor.device != device:
            raise ArgumentError(f"the batch is on {tensor.device}, but the experts are on {device}")
        if tensor is not None and tensor is not strided and not tensor.is_contiguous():
            raise ArgumentError(f"a batch's tensors must be contiguous, and its {describe(tensor)} is not")
