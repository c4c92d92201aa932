"""Normal mode has no capacity, so before each dispatch the ranks tell each other how much they will send."""

from typing import NamedTuple

import torch

from ep_comm.diff.recorder import muted
from ep_comm.integrations.deep_ep._channels import Channels, Mode, Shape
from ep_kernels.numerics.sizes import round_up


class Census(NamedTuple):
    max_tokens: int
    """The largest token count of any rank."""
    sent: list[list[int]]
    """How many rows each rank sends to each."""
    picks: list[int]
    """How many picks each of this rank's experts gets."""


@muted()
def take_census(
    channels: Channels, tokens: int, tokens_per_rank: torch.Tensor, picks_per_expert: torch.Tensor
) -> Census:
    """A round trip with one token for each rank, so its wait is bounded and names a late rank. Syncs the host."""
    ranks, device = channels.size, tokens_per_rank.device
    picks = picks_per_expert.view(ranks, -1)
    first_pick, end = 1 + ranks, 1 + ranks + picks.shape[1]
    # fp32 counts exactly up to 2**24, far past a communicator's largest capacity.
    shape = Shape(round_up(end, 32), torch.float32, ranks, 1, ranks, device)
    comm = channels.get(Mode("normal-mode counts", trips=1), shape).comm

    letters = torch.full((ranks, shape.hidden), tokens, dtype=torch.float32, device=device)
    letters[:, 1:first_pick], letters[:, first_pick:end] = tokens_per_rank, picks
    addresses = torch.arange(ranks, device=device)[:, None]
    batch = comm.prepare(letters, addresses, letters.new_zeros((ranks, 1)))
    arrived = torch.cat((batch.source[:, :1], batch.activations.values[:, :end]), dim=1).cpu()
    # This raises if the wait ended in a fault, before anything believes the counts.
    comm.finalize(batch.expert_output, batch)

    senders = arrived[:, 0]
    counts = arrived[senders.argsort()[-ranks:], 1:].long()
    return Census(int(counts[:, 0].max()), counts[:, 1:first_pick].tolist(), counts[:, first_pick:].sum(0).tolist())
