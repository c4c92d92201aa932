"""Router weights that only the way back is given, with ids that may reorder or drop the picks that were sent."""

import torch


def weights_of_sent_picks(sent: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
    """All are [tokens, top_k]. The first pick of an expert that a token sent twice gets all its weight."""
    added = torch.where(sent[:, :, None] == ids[:, None], weights[:, None], 0).sum(dim=2)
    is_repeat = (sent[:, :, None] == sent[:, None]).tril(-1).any(dim=2)
    return torch.where((sent == ids).all(dim=1, keepdim=True), weights, added.masked_fill(is_repeat, 0))
