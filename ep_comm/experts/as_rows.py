"""A batch in any layout, as one in the layout "rows", for backends that group the picks themselves."""

import torch

from ep_comm.data.batch import Batch, origins, picks_in_rows
from ep_comm.data.quantized import Quantized
from ep_kernels.numerics.scale_layout import ROW_MAJOR


def _end_to_end(activations: Quantized) -> Quantized:
    encoding, scales = activations.encoding, activations.scales
    if scales is not None and encoding.scale_layout == ROW_MAJOR:
        scales = scales.flatten(0, 1)
    elif scales is not None:
        layout, shape = encoding.scale_layout, (activations.values.shape[1], encoding.scale_columns(activations.width))
        scales = layout.arrange(torch.cat([layout.restore(own, *shape) for own in scales]))
    return Quantized(activations.format, activations.values.flatten(0, 1), scales, activations.global_scale)


def as_rows(batch: Batch) -> Batch:
    """It shares `expert_output`. A sorted batch's fillers are dead already; a masked one's spare rows become so."""
    if batch.layout != "masked":
        return batch
    assert batch.counts is not None
    slots, rows = (torch.arange(n, dtype=torch.int32, device=batch.counts.device) for n in batch.local_ids.shape[:2])
    dead = (rows >= batch.counts[:, None])[:, :, None]
    ids, local_ids = batch.topk_ids.masked_fill(dead, -1), torch.where(dead, -1, slots[:, None, None])
    fields = ids, batch.topk_weights.masked_fill(dead, 0), local_ids, batch.source, batch.expert_output
    ids, weights, local_ids, source, output = (field.flatten(0, 1) for field in fields)
    return Batch(_end_to_end(batch.activations), ids, weights, local_ids, source, output, route=batch.route)


def may_hide_repeats(batch: Batch) -> bool:
    return batch.route is not None and batch.route.weights is not None and batch.route.weights.shape[1] > 1


def with_repeats_apart(batch: Batch) -> Batch:
    """In "rows", with a pick for each time that a token named the row's expert.

    A sorted or masked batch adds those picks' weights, which only experts that weigh their output can use.
    """
    rows, route = as_rows(batch), batch.route
    assert route and route.positions is not None and route.weights is not None
    ids, local_ids, weights = rows.topk_ids, rows.local_ids, rows.topk_weights
    if len(route.positions):
        is_named = picks_in_rows(rows)
        apart = torch.where(is_named, route.weights[origins(rows)], 0)
        # The caller may have rescaled the batch's weights.
        total = apart.sum(dim=1, keepdim=True)
        rescaled = torch.where((total == weights) | (total == 0), apart, apart / total * weights)
        weights = torch.where(is_named, torch.where(is_named.sum(dim=1, keepdim=True) == 1, weights, rescaled), 0)
        ids, local_ids = torch.where(is_named, ids, -1), torch.where(is_named, local_ids, -1)
    return Batch(rows.activations, ids, weights, local_ids, rows.source, rows.expert_output, route=route)
