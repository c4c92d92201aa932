"""Refuses a batch that a backend would misread. Backends pass addresses, so nothing later would notice."""

import torch

from ep_comm.data.batch import Batch
from ep_comm.data.errors import ArgumentError
from ep_comm.data.quantized import describe
from ep_kernels.numerics.encoding import PLAIN_ELEMENTS


def check_batch(batch: Batch, hidden_size: int, dtype: torch.dtype, device: torch.device) -> None:
    activations, ids, weights, output = batch.activations, batch.local_ids, batch.topk_weights, batch.expert_output
    rows = activations.values.shape[0]
    if activations.format == "none" and activations.values.dtype != dtype:
        raise ArgumentError(f"the activations are {activations.values.dtype}, but the experts take {dtype}")
    if activations._width < hidden_size:
        raise ArgumentError(f"the activations are {activations._width} wide; the experts take {hidden_size}")
    if ids.dtype != torch.int32 or ids.dim() != 2 or ids.shape[0] != rows or not ids.shape[1]:
        raise ArgumentError(f"local_ids must be torch.int32 [{rows}, top_k], not {describe(ids)}")
    if weights.dtype != torch.float32 or weights.shape != ids.shape:
        raise ArgumentError(f"topk_weights must be torch.float32 {list(ids.shape)}, not {describe(weights)}")
    is_float_matrix = output.dtype in PLAIN_ELEMENTS and output.dim() == 2
    if not is_float_matrix or output.shape[0] != rows or output.shape[1] < hidden_size:
        raise ArgumentError(
            f"expert_output must hold {rows} rows of at least {hidden_size} floats, not {describe(output)}"
        )
    # Scales that run down have the strides of their format, which `Quantized` has seen to.
    strided = activations.scales if activations._encoding.scale_layout.runs_down else None
    for tensor in (activations.values, activations.scales, ids, weights, output):
        if tensor is not None and tensor.device != device:
            raise ArgumentError(f"the batch is on {tensor.device}, but the experts are on {device}")
        if tensor is not None and tensor is not strided and not tensor.is_contiguous():
            raise ArgumentError(f"a batch's tensors must be contiguous, and its {describe(tensor)} is not")
