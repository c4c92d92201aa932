"""What `prepare` hands to the experts."""

import dataclasses
from collections.abc import Mapping

import torch

from ep_comm.data.quantized import Quantized


@dataclasses.dataclass(frozen=True, eq=False)
class Batch:
    """The rows that arrived on this rank, valid until their `finalize`. All tensors are contiguous.

    A dead row has only -1 ids. Its scales are zero and its values unspecified (they may be NaN), so select
    rather than multiply by zero. What experts return for a dead row is never read.
    """

    activations: Quantized
    topk_ids: torch.Tensor
    """int32 [rows, top_k]: global expert ids, -1 where this rank doesn't serve the pick."""
    topk_weights: torch.Tensor
    """fp32 [rows, top_k], 0 where the id is -1."""
    local_ids: torch.Tensor
    """int32 [rows, top_k]: the same picks as slots of this rank."""
    source: torch.Tensor
    """int32 [rows, 2]: each row's rank and token, -1 for a dead row."""
    expert_output: torch.Tensor
    """[rows, output_size]: where experts may write their result, which saves `finalize` a copy."""
    extras: Mapping[str, torch.Tensor] = dataclasses.field(default_factory=dict)
    """The tensors given to `prepare(extras=...)`, by row, and zero for a dead row."""
