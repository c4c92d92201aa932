"""Carries experts' packed weights to the ranks that will hold them. It reads the slots and never writes them."""

import collections
import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

from ep_comm.comm.carrier import Carrier
from ep_comm.ranks.group import Group


class Carriers(NamedTuple):
    """What holds for the carriers of all ranks together."""

    is_connected: bool
    most_tensors: int
    """That an expert consists of. A rank with no slot has none, but joins every collective."""


LOADED = -1


class Move(NamedTuple):
    expert: int
    source: int
    """A rank, or `LOADED` if none holds the expert."""
    source_slot: int
    target: int
    target_slot: int


def plan_moves(
    before: Sequence[Sequence[int]], after: Sequence[Sequence[int]], islands: Sequence[Sequence[int]]
) -> list[Move]:
    """One move for each slot that changes, from the nearest holder that has sent least."""
    island_of = {rank: island for island, ranks in enumerate(islands) for rank in ranks}
    holders: dict[int, dict[int, int]] = {}
    for rank, row in enumerate(before):
        for slot, expert in enumerate(row):
            holders.setdefault(expert, {})[rank] = slot
    moves, sent = [], [0] * len(before)
    for target, row in enumerate(after):
        for slot, expert in enumerate(row):
            if expert not in holders:
                moves.append(Move(expert, LOADED, 0, target, slot))
            elif not before[target] or expert != before[target][slot]:
                costs = [(r != target, island_of[r] != island_of[target], sent[r], r) for r in holders[expert]]
                source = min(costs)[-1]
                sent[source] += source != target
                moves.append(Move(expert, source, holders[expert][source], target, slot))
    return moves


def _in_rounds(moves: Sequence[Move]) -> list[list[Move]]:
    """In a round no rank sends twice or takes twice, so each message goes from a slot as it lies."""
    rounds: list[list[Move]] = []
    sending, taking = collections.defaultdict[int, set[int]](set), collections.defaultdict[int, set[int]](set)
    for move in moves:
        busy = sending[move.source] | taking[move.target]
        turn = next(turn for turn in itertools.count() if turn not in busy)
        if turn == len(rounds):
            rounds.append([])
        rounds[turn].append(move)
        sending[move.source].add(turn)
        taking[move.target].add(turn)
    return rounds


def _as_rows(tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    return [tensor.view(len(tensor), -1).view(torch.uint8) for tensor in tensors if tensor.numel()]


class Transfer:
    """One rank's part. `slots` are uint8 [slots, bytes], and `arrivals` the same for the slots that change."""

    def __init__(self, group: Group, carrier: Carrier, tensors: Sequence[torch.Tensor], changes: int) -> None:
        """`group` has met for this one transfer."""
        self._group, self._carrier = group, carrier
        self.slots = _as_rows(tensors)
        self.arrivals = [rows.new_empty((changes, rows.shape[1]), device=carrier.wire) for rows in self.slots]
        self._in_process = {} if group.neighbours is None else group.neighbours.setdefault(("slots", group.number), {})
        self._in_process[group.rank] = self.slots

    def take_loaded(self, moves: Sequence[Move], load: Callable[[tuple[int, ...]], list[torch.Tensor]]) -> None:
        """Fill the `arrivals` that come from no rank."""
        own = [move for move in moves if move.target == self._group.rank]
        if indices := [index for index, move in enumerate(own) if move.source == LOADED]:
            loaded = _as_rows(load(tuple(own[index].expert for index in indices)))
            for arrivals, rows in zip(self.arrivals, loaded, strict=True):
                arrivals[indices] = rows.to(arrivals.device)

    def run(self, moves: Sequence[Move], carriers: Carriers) -> None:
        """Fill the other `arrivals`. All ranks pass the same arguments."""
        rank = self._group.rank
        index_of = {move: index for index, move in enumerate(move for move in moves if move.target == rank)}
        for move, index in index_of.items():
            if move.source in self._in_process:
                for arrivals, slots in zip(self.arrivals, self._in_process[move.source], strict=True):
                    arrivals[index] = slots[move.source_slot]
        travelling = [
            move for move in moves if move.source not in (move.target, LOADED) and self._group.neighbours is None
        ]
        if travelling and not carriers.is_connected:
            self._carrier.connect(self._group)
        for moves_at_once in _in_rounds(travelling):
            sent = next((move for move in moves_at_once if move.source == rank), None)
            taken = next((move for move in moves_at_once if move.target == rank), None)
            for number in range(carriers.most_tensors):
                has_it = number < len(self.slots)
                self._carrier.pass_on(
                    self._group.size,
                    (sent.target, self.slots[number][sent.source_slot]) if sent and has_it else None,
                    (taken.source, self.arrivals[number][index_of[taken]]) if taken and has_it else None,
                )
        if travelling:
            self._carrier.confirm(self._group.size)

    def close(self) -> None:
        if self._group.neighbours is not None:
            self._group.neighbours.pop(("slots", self._group.number), None)
