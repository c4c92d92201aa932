"""Which token each received row belongs to."""

import collections
from typing import NamedTuple

import torch

from ep_comm.diff import layouts, measure
from ep_comm.diff.assignment import NOBODY
from ep_comm.diff.late_weights import weights_of_sent_picks
from ep_comm.diff.likeness import match_rows
from ep_comm.diff.recording import Call, Rank
from ep_kernels.numerics.quantize import quantize_torch


class Due(NamedTuple):
    """The rows that should reach a rank."""

    token: torch.Tensor
    ids: torch.Tensor
    weights: torch.Tensor
    of_rows: torch.Tensor
    """Which of these each live row claims to be, or `NOBODY`."""


def _look_up(rows: torch.Tensor, table: torch.Tensor) -> torch.Tensor:
    """Where each of `rows` stands in `table`, or `NOBODY`."""
    index = {tuple(key): position for position, key in enumerate(table.tolist())}
    return torch.tensor([index.get(tuple(key), NOBODY) for key in rows.tolist()], dtype=torch.int64)


class Tokens:
    """The inputs of all the ranks that recorded one, in rank order, and the token of each rank's live rows."""

    def __init__(self, call: Call) -> None:
        self.call = call
        senders = [rank for rank in call.ranks.values() if rank.input]
        weighing_at_home = [rank for rank in senders if "topk_weights" in rank.output]
        for rank in weighing_at_home:
            given = rank.output["topk_ids"], rank.output["topk_weights"]
            rank.input["topk_weights"] = weights_of_sent_picks(rank.input["topk_ids"], *given)
        self.x, self.ids, self.weights = (
            torch.cat([rank.input[name] for rank in senders]) for name in ("x", "topk_ids", "topk_weights")
        )
        counts = [len(rank.input["x"]) for rank in senders]
        self.owner = torch.tensor([rank.rank for rank in senders]).repeat_interleave(torch.tensor(counts))
        self.number = torch.cat([torch.arange(count) for count in counts])
        self.served = {rank.rank: rank.holds(self.ids) for rank in call.ranks.values()}
        """By rank, bool [tokens, top_k]: the picks that are its to serve."""
        self.of_rows = {rank.rank: self._match(rank) for rank in call.ranks.values() if rank.received}
        late = torch.isin(self.owner, torch.tensor([rank.rank for rank in weighing_at_home])).nonzero()[:, 0]
        for rank in (call.ranks[number] for number in self.of_rows):
            if "topk_weights" not in rank.received:
                rank.learn_weights(self._weights_of_rows(rank))
            elif len(late):
                rank.replace_weights(torch.isin(self.of_rows[rank.rank], late), self._weights_of_rows(rank))
        if any("padding" in rank.input for rank in senders):
            self._drop_padding(senders)
        holders = collections.defaultdict(list)
        for number, experts in enumerate(call.info.placement or ()):
            for expert in experts:
                holders[expert].append(number)
        for expert, numbers in holders.items():
            if len(numbers) > 1:
                self._share_between_copies(expert, numbers)

    def _share_between_copies(self, expert: int, holders: list[int]) -> None:
        """Any copy may serve a pick, but just one must. The copy that got the fewest is owed those that none got."""
        claims = {}
        for number in filter(self.of_rows.__contains__, holders):
            token = self.of_rows[number][(self.call.ranks[number].received["topk_ids"] == expert).any(dim=1)]
            claims[number] = torch.isin(torch.arange(len(self.x)), token)
        order = sorted(claims, key=lambda number: int(claims[number].sum()))
        # If a copy's files are missing, it may have had the rest.
        server = torch.full((len(self.x),), order[0] if len(order) == len(holders) else NOBODY)
        for number in reversed(order):
            server[claims[number]] = number
        for number in filter(self.served.__contains__, holders):
            self.served[number] &= (self.ids != expert) | (server == number)[:, None]

    @classmethod
    def of(cls, call: Call) -> "Tokens | None":
        return cls(call) if any(rank.input for rank in call.ranks.values()) else None

    def picks_for(self, rank: Rank) -> tuple[torch.Tensor, torch.Tensor]:
        """Every token's ids and weights as `rank` should receive them."""
        served = self.served[rank.rank]
        return self.ids.masked_fill(~served, -1), self.weights.masked_fill(~served, 0)

    def _rows_for(self, rank: Rank) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        """The token, ids and weights of each row that should reach `rank`, in order of rank and token."""
        ids, weights = self.picks_for(rank)
        if not rank.has_one_pick:
            token = (ids >= 0).any(dim=1).nonzero()[:, 0]
            return token, ids[token], weights[token]
        pairs = torch.stack(((ids >= 0).nonzero()[:, 0], ids[ids >= 0].long()), dim=1)
        pairs, row = pairs.unique(dim=0, return_inverse=True) if len(pairs) else (pairs, pairs[:, 0])
        added = torch.zeros(len(pairs)).index_add(0, row, weights[ids >= 0])
        return pairs[:, 0], pairs[:, 1:].int(), added[:, None]

    def due_at(self, rank: Rank) -> Due:
        token, ids, weights = self._rows_for(rank)
        keys, claims = token[:, None], self.of_rows[rank.rank][:, None]
        if rank.has_one_pick:
            keys, claims = torch.cat((keys, ids), dim=1), torch.cat((claims, rank.received["topk_ids"]), dim=1)
        return Due(token, ids, weights, _look_up(claims, keys))

    def encoded_for(
        self, rank: Rank, tokens: torch.Tensor | slice, global_scale: torch.Tensor | None
    ) -> tuple[torch.Tensor, torch.Tensor | None]:
        """The values and row-major scales that these tokens should have on `rank`."""
        return quantize_torch(measure.fit_width(self.x[tokens], rank.width), global_scale, rank.encoding.row_major)

    def _match(self, rank: Rank) -> torch.Tensor:
        if "source" not in rank.received:
            return self._match_by_routing(rank)
        return _look_up(rank.received["source"], torch.stack((self.owner, self.number), dim=1))

    def _match_by_routing(self, rank: Rank) -> torch.Tensor:
        """For other people's transports. Ties go to the values, without the scales that may be wrong, then to order."""
        token, ids, weights = self._rows_for(rank)
        arrived = rank.received.get("topk_weights")
        if arrived is None:
            arrived, weights = torch.zeros(len(rank.received["rows"]), 1), torch.zeros_like(weights)
        kinds: dict[tuple[int, ...], tuple[list[int], list[int]]] = collections.defaultdict(lambda: ([], []))
        for side, picks in enumerate((rank.received["topk_ids"], ids)):
            for index, row in enumerate(picks.tolist()):
                kinds[tuple(row)][side].append(index)
        ours, theirs = torch.zeros(len(arrived), 1), torch.zeros(len(self.x), 1)
        if rank.is_decodable:
            stored = rank.received["values"], self.encoded_for(rank, slice(None), rank.global_scale)[0]
            ours, theirs = (layouts.decode(values, None, None, rank.encoding).nan_to_num(0, 0, 0) for values in stored)
        matched = torch.full((len(ours),), NOBODY)
        for rows, due in kinds.values():
            if rows and due:
                found = match_rows((ours[rows], theirs[token[due]]), (arrived[rows], weights[due]))
                matched[rows] = token[due][found].masked_fill(found == NOBODY, NOBODY)
        return matched

    def _weights_of_rows(self, rank: Rank) -> torch.Tensor:
        token, known = self.of_rows[rank.rank], self.of_rows[rank.rank] != NOBODY
        picked = self.ids[token[known]] == rank.received["topk_ids"][known]
        weights = torch.ones(len(token), 1)
        weights[known] = self.weights[token[known]].float().masked_fill(~picked, 0).sum(dim=1, keepdim=True)
        return weights

    def _drop_padding(self, senders: list[Rank]) -> None:
        """A server may send its padding to experts. Such rows may hold anything, and nobody reads their results."""
        for rank in senders:
            if "padding" in rank.input:
                rank.input["topk_ids"] = rank.input["topk_ids"].masked_fill(rank.input["padding"][:, None], -1)
        self.ids = torch.cat([rank.input["topk_ids"] for rank in senders])
        self.served = {number: served & (self.ids >= 0) for number, served in self.served.items()}
        is_padding = torch.cat(
            [rank.input.get("padding", torch.zeros(len(rank.input["x"]))).bool() for rank in senders]
        )
        for number, token in self.of_rows.items():
            kept = (~torch.isin(token, is_padding.nonzero()[:, 0])).nonzero()[:, 0]
            self.call.ranks[number].keep_rows(kept)
            self.of_rows[number] = token[kept]
