"""What experts should make of a batch, and how far a result is from that. The tests use this too."""

import functools

import torch
from torch.nn import functional

from ep_comm import Batch, ExpertWeights
from ep_comm.diff.reference import reference_layer


def live_rows(batch: Batch) -> torch.Tensor:
    return (batch.local_ids >= 0).any(dim=1)


def _through_fp8_block(hidden: torch.Tensor, weights: ExpertWeights) -> torch.Tensor:
    """Rounded to the experts' dtype, then to e4m3. The blocks of 128 start at the shard's padding, if it has any."""
    first, stop = weights.channels.start, weights.channels.stop
    blocks = functional.pad(hidden.to(weights.dtype).float(), (first, -stop % 128)).unflatten(1, (-1, 128))
    largest = blocks.abs().amax(dim=2, keepdim=True).clamp(min=1e-10)
    # A tensor divisor, because on CUDA torch multiplies by the reciprocal of a Python one.
    scales = largest / torch.full_like(largest, 448)
    return ((blocks / scales).clamp(-448, 448).to(torch.float8_e4m3fn).float() * scales).flatten(1)[:, first:stop]


def expected_output(weights: ExpertWeights, batch: Batch, intermediate_format: str = "none") -> torch.Tensor:
    """fp32 [rows, hidden], zero in dead rows, from the same quantized values."""
    between = {"none": None, "fp8_block": functools.partial(_through_fp8_block, weights=weights)}[intermediate_format]
    ids = torch.full_like(batch.local_ids, -1)
    for slot, expert in enumerate(weights.expert_ids):
        ids.masked_fill_(batch.local_ids == slot, expert)
    x = batch.activations.dequantize()[:, : weights.hidden_size]
    return reference_layer(x, ids, batch.topk_weights, weights, between=between)


def worst_row_error(output: torch.Tensor, expected: torch.Tensor, batch: Batch) -> float:
    """The largest relative L2 error of a live row. NaN if any of them holds one."""
    live = live_rows(batch)
    error = (output[live, : expected.shape[1]].float() - expected[live]).norm(dim=1)
    return (error / expected[live].norm(dim=1).clamp(min=1e-30)).max().item() if len(error) else 0.0
