"""Puts a batch of rows in a grouped layout, with plain torch. The tests use this too."""

import math

import torch
from torch.nn import functional

from ep_comm import Batch, Quantized


def regroup(batch: Batch, slots: int, layout: str, alignment: int = 1) -> tuple[Batch, torch.Tensor]:
    """The picks of `batch` in another layout, and the row that each came from, or -1. What is unspecified is poison."""
    x, device = batch.activations, batch.local_ids.device
    tokens, picks = (batch.local_ids >= 0).nonzero(as_tuple=True)
    ids, order = batch.local_ids[tokens, picks].sort(stable=True)
    tokens, picks, counts = tokens[order], picks[order], ids.bincount(minlength=slots)
    masked = layout == "masked"
    sizes = ((counts.max() + 1).expand(slots) if masked else counts).add(alignment - 1) // alignment * alignment
    offsets = functional.pad(sizes.cumsum(0), (1, 0))
    rows = torch.arange(len(ids), device=device) + (offsets[:-1] - counts.cumsum(0) + counts)[ids]
    shape = (slots, int(sizes[0])) if masked else (int(offsets[-1]) + 5,)

    def placed(live: torch.Tensor, filler: float) -> torch.Tensor:
        whole = live.new_full((math.prod(shape), *live.shape[1:]), filler)
        whole[rows] = live
        return whole.unflatten(0, shape)

    def placed_bytes(live: torch.Tensor, filler: float) -> torch.Tensor:
        return placed(live.contiguous().view(torch.uint8)[tokens], filler).view(live.dtype)

    scales, arrangement = x.scales, x.encoding.scale_layout
    if scales is not None:
        scales = arrangement.restore(scales, len(x.values), x.encoding.scale_columns(x.width))
        scales = placed_bytes(scales, 0xFF if masked else 0)
        scales = torch.stack([arrangement.arrange(own) for own in scales]) if masked else arrangement.arrange(scales)
    ids = placed(ids[:, None], 0 if masked else -1)
    return Batch(
        Quantized(x.format, placed_bytes(x.values, 0xFF), scales, x.global_scale),
        ids,
        placed(batch.topk_weights[tokens, picks, None], torch.nan if masked else 0),
        ids,
        placed(batch.source[tokens], -1),
        batch.expert_output.new_full((*shape, batch.expert_output.shape[1]), torch.nan),
        layout=layout,
        alignment=1 if masked else alignment,
        counts=counts.int(),
        offsets=None if masked else offsets.int(),
    ), placed(tokens, -1)


def sum_by_row(output: torch.Tensor, origins: torch.Tensor, rows: int) -> torch.Tensor:
    """The result of a regrouped batch, as that of the batch with `rows` rows that it was made from."""
    live = origins >= 0
    total = torch.zeros(rows, output.shape[-1], device=output.device)
    return total.index_add_(0, origins[live], output[live].float())
