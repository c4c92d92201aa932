"""Which token each received row belongs to."""

import collections

import torch

from ep_comm.diff import layouts, measure
from ep_comm.diff.recording import Call, Rank
from ep_kernels.numerics.quantize import quantize_torch

NOBODY = -1


class Tokens:
    """The inputs of all the ranks that recorded one, in rank order, and the token of each rank's live rows."""

    def __init__(self, call: Call) -> None:
        self.call = call
        senders = [rank for rank in call.ranks.values() if rank.input]
        self.x, self.ids, self.weights = (
            torch.cat([rank.input[name] for rank in senders]) for name in ("x", "topk_ids", "topk_weights")
        )
        counts = [len(rank.input["x"]) for rank in senders]
        self.owner = torch.tensor([rank.rank for rank in senders]).repeat_interleave(torch.tensor(counts))
        self.number = torch.cat([torch.arange(count) for count in counts])
        self.of_rows = {rank.rank: self._match(rank) for rank in call.ranks.values() if rank.received}

    @classmethod
    def of(cls, call: Call) -> "Tokens | None":
        shapes = {
            (rank.input["x"].shape[1], rank.input["topk_ids"].shape[1]) for rank in call.ranks.values() if rank.input
        }
        return cls(call) if len(shapes) == 1 else None

    def picks_for(self, rank: Rank) -> tuple[torch.Tensor, torch.Tensor]:
        """Every token's ids and weights as `rank` should receive them."""
        served = rank.serves(self.ids)
        return self.ids.masked_fill(~served, -1), self.weights.masked_fill(~served, 0)

    def encoded_for(
        self, rank: Rank, tokens: torch.Tensor | slice, global_scale: torch.Tensor | None
    ) -> tuple[torch.Tensor, torch.Tensor | None]:
        """The values and row-major scales that these tokens should have on `rank`."""
        return quantize_torch(measure.fit_width(self.x[tokens], rank.width), global_scale, rank.encoding.row_major)

    def _match(self, rank: Rank) -> torch.Tensor:
        if "source" not in rank.received:
            return self._match_by_routing(rank)
        index = {key: token for token, key in enumerate(zip(self.owner.tolist(), self.number.tolist(), strict=True))}
        return torch.tensor(
            [index.get(tuple(key), NOBODY) for key in rank.received["source"].tolist()], dtype=torch.int64
        )

    def _match_by_routing(self, rank: Rank) -> torch.Tensor:
        """For other people's transports. Ties go to the values, without the scales that may be wrong, then to order."""
        ids, weights = self.picks_for(rank)
        kinds: dict[tuple[int, ...], tuple[list[int], list[int]]] = collections.defaultdict(lambda: ([], []))
        for side, picks in enumerate((rank.received["topk_ids"], ids)):
            for index, row in enumerate(picks.tolist()):
                kinds[tuple(row)][side].append(index)
        ours, theirs = torch.zeros(len(rank.received["rows"]), 1), torch.zeros(len(ids), 1)
        if rank.is_decodable:
            stored = rank.received["values"], self.encoded_for(rank, slice(None), rank.global_scale)[0]
            unscaled = (layouts.decode(values, None, None, rank.encoding).nan_to_num(0, 0, 0) for values in stored)
            ours, theirs = (torch.nn.functional.normalize(rows) for rows in unscaled)
        matched = torch.full((len(ours),), NOBODY)
        for rows, tokens in kinds.values():
            if not rows or not tokens:
                continue
            gaps = torch.cdist(rank.received["topk_weights"][rows], weights[tokens], p=1).nan_to_num(1).clamp(max=1)
            likeness = (ours[rows] @ theirs[tokens].T).double()
            scores = torch.where(likeness > 0.8, likeness, 0.0) - 4 * gaps
            taken = torch.zeros(len(tokens), dtype=torch.bool)
            for position in scores.amax(dim=1).argsort(descending=True, stable=True).tolist():
                # A row that clearly is a token's may be its second copy. Any other takes a token that is left.
                is_clear = scores[position].max() > 0.8
                if is_clear or not taken.all():
                    best = int((scores[position] - (0.002 if is_clear else 10) * taken).argmax())
                    matched[rows[position]], taken[best] = tokens[best], True
        return matched
