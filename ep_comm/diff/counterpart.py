"""The first run's side of a comparison, gathered from whichever of its steps hold the tokens."""

import torch

from ep_comm.diff.layer import Layer, TokenTable
from ep_comm.diff.recording import Rank

Holding = tuple[frozenset[int], int, int]


def holding(rank: Rank) -> Holding:
    return frozenset(rank.info.experts), rank.info.tp_rank or 0, rank.info.tp_size or 1


class Counterpart(TokenTable):
    """Row i is the token `tokens[i]` of `layers[steps[i]]`."""

    def __init__(self, layers: dict[int, Layer], steps: torch.Tensor, tokens: torch.Tensor) -> None:
        self._pieces = [(layers[step], tokens[steps == step]) for step in steps.unique().tolist()]
        self._order = steps.argsort(stable=True).argsort()
        self.ranks = [rank for layer, _ in self._pieces for rank in layer.ranks]
        for name in ("x", "ids", "weights", "y", "seen", "size", "has_output"):
            setattr(self, name, self._joined([getattr(layer, name)[chosen] for layer, chosen in self._pieces]))

    def _joined(self, pieces: list[torch.Tensor]) -> torch.Tensor:
        return torch.cat(pieces)[self._order]

    def twins(self, chosen: torch.Tensor, groups: int) -> dict[Holding, tuple[torch.Tensor, torch.Tensor]]:
        """The shares and picks of the `chosen` tokens on each rank, if the layer has that many groups."""
        found = []
        for layer, tokens in self._pieces:
            # Equal tokens of the second run may share a partner.
            distinct, place = tokens.unique(return_inverse=True)
            found.append(
                {holding(does.rank): (does.share[place], does.picks[place]) for does in layer.contributions(distinct)}
            )
            if len(layer.parts) != groups or len(found[-1]) != len(layer.ranks):
                return {}
        return {
            held: (
                self._joined([each[held][0] for each in found])[chosen],
                self._joined([each[held][1] for each in found])[chosen],
            )
            for held in found[0]
            if all(held in each for each in found)
        }
