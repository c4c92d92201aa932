"""Hand-built batches."""

import torch

from ep_comm import Batch, quantize
from ep_comm.data.formats import encoding_of


def make_batch(x, local_ids, topk_weights, format="none", global_scale=16.0, output_size=None):
    """Rows with only -1 ids are dead: their values are 0xFF and their scales zero. The output starts as NaN."""
    local_ids = torch.as_tensor(local_ids, dtype=torch.int32, device=x.device)
    topk_weights = torch.as_tensor(topk_weights, dtype=torch.float32, device=x.device) * (local_ids >= 0)
    dead = (local_ids < 0).all(dim=1)
    scale = global_scale if encoding_of(format).has_global_scale else None
    activations = quantize(x.masked_fill(dead[:, None], 0), format, scale)
    activations.values.view(torch.uint8)[dead] = 0xFF
    if activations.scales is not None and activations.scales.dtype == torch.float32:
        activations.scales[dead] = 0
    tokens = torch.arange(len(x), dtype=torch.int32, device=x.device)
    source = torch.stack((torch.zeros_like(tokens), tokens), dim=1).masked_fill(dead[:, None], -1)
    output = x.new_full((len(x), output_size or x.shape[1]), torch.nan)
    return Batch(activations, local_ids, topk_weights, local_ids, source, output)


def random_batch(weights, rows=9, top_k=2, format="none", *, served=0.75, width=None, output_size=None, seed=0):
    """Each pick is this rank's with probability `served`. Unless that is 1, every fourth row is dead too."""
    on = {"generator": torch.Generator(weights.device).manual_seed(seed), "device": weights.device}
    x = torch.randn(rows, width or weights.hidden_size, **on) * (0.5 + torch.rand(rows, 1, **on))
    ids = torch.randint(max(len(weights.expert_ids), 1), (rows, top_k), **on)
    ids[torch.rand(rows, top_k, **on) >= served] = -1
    if served < 1:
        ids[3::4] = -1
    shares = 0.1 + torch.rand(rows, top_k, **on)
    return make_batch(x.to(weights.dtype), ids, shares, format, output_size=output_size or weights.hidden_size)
