"""Experts with no weights, as in LongCat: a pick of one adds its router weight times the token, and travels nowhere."""

from typing import NamedTuple

import torch
from torch.nn import functional

from ep_comm.protocol.step import ID_DTYPES, WEIGHT_DTYPES


class ZeroExperts(NamedTuple):
    ids: range

    def split(self, topk_ids: torch.Tensor, topk_weights: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor | None]:
        """The ids with these experts' picks as padding, and each token's weight for them as fp32 [tokens, 1].

        Malformed routing comes back as it is, for the step to refuse.
        """
        if not self.ids or not _is_routing(topk_ids, topk_weights):
            return topk_ids, None
        ids = topk_ids.view(torch.int32) if topk_ids.dtype == torch.uint32 else topk_ids
        is_zero = (ids >= self.ids.start) & (ids < self.ids.stop)
        return ids.masked_fill(is_zero, -1), torch.where(is_zero, topk_weights.float(), 0).sum(dim=1, keepdim=True)


def add_identity(total: torch.Tensor, x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    """total + weight * x in fp32. A token with no weight adds nothing, even if it is padding that holds NaN."""
    identity = torch.where(weight != 0, weight * x, 0)
    return functional.pad(identity, (0, total.shape[1] - x.shape[1])) + total


def _is_routing(ids: object, weights: object) -> bool:
    return (
        isinstance(ids, torch.Tensor)
        and isinstance(weights, torch.Tensor)
        and (ids.dim(), ids.layout, weights.layout) == (2, torch.strided, torch.strided)
        and (ids.shape, ids.device) == (weights.shape, weights.device)
        and ids.dtype in ID_DTYPES
        and weights.dtype in WEIGHT_DTYPES
    )
