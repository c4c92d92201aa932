"""A batch of any layout as one list of rows."""

import torch

from ep_comm.data.batch import Batch


def by_row(batch: Batch, tensor: torch.Tensor) -> torch.Tensor:
    """One of the batch's tensors, or its partial. A masked batch's slots follow one another."""
    return tensor.flatten(0, 1) if batch.layout == "masked" else tensor


def live_rows(batch: Batch) -> torch.Tensor:
    """bool by row. In a masked batch only the counts can tell, since the ids past them may be anything."""
    if batch.layout == "masked":
        assert batch.counts is not None
        return (torch.arange(batch.source.shape[1], device=batch.counts.device) < batch.counts[:, None]).flatten()
    return (batch.topk_ids >= 0).any(dim=1)


def slot_starts(batch: Batch) -> torch.Tensor | None:
    """The first row of each slot, in the layouts that group rows by slot."""
    if batch.layout == "masked":
        return torch.arange(len(batch.source), dtype=torch.int32) * batch.source.shape[1]
    return None if batch.offsets is None else batch.offsets[:-1]
