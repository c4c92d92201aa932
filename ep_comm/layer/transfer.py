"""Carries experts' packed weights to the ranks that will hold them. It reads the slots and never writes them."""

import datetime
import time
import weakref
from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.distributed as dist

from ep_comm.data.errors import FaultError
from ep_comm.ranks.group import Group

# NCCL matches messages by order alone, so what a failed transfer left behind would be taken for the next one's.
_SPOILED: weakref.WeakSet[dist.ProcessGroup] = weakref.WeakSet()


class Move(NamedTuple):
    expert: int
    source: int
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
            if expert != before[target][slot]:
                costs = [(r != target, island_of[r] != island_of[target], sent[r], r) for r in holders[expert]]
                source = min(costs)[-1]
                sent[source] += source != target
                moves.append(Move(expert, source, holders[expert][source], target, slot))
    return moves


class Transfer:
    """One rank's part. `slots` are uint8 [slots, bytes], and `arrivals` the same for the slots that change."""

    def __init__(self, group: Group, device: torch.device, tensors: Sequence[torch.Tensor], changes: int) -> None:
        self._group, self._device = group, device
        self.slots = [tensor.view(len(tensor), -1).view(torch.uint8) for tensor in tensors if tensor.numel()]
        self._wire = device
        if group.neighbours is None:
            if group.process_group in _SPOILED:
                raise FaultError("an earlier rebalance failed on this NCCL group, so it can carry no more weights")
            if "nccl" not in dist.get_backend(group.process_group):
                self._wire = torch.device("cpu")
        else:
            group.neighbours["weights", group.rank] = self.slots
        self.arrivals = [rows.new_empty((changes, rows.shape[1]), device=self._wire) for rows in self.slots]

    def run(self, moves: Sequence[Move], tag: int) -> None:
        """Fill `arrivals`. All ranks pass the same moves and the same tag, which no earlier transfer had."""
        group, receives = self._group, []
        for index, move in enumerate(move for move in moves if move.target == group.rank):
            for number, arrivals in enumerate(self.arrivals):
                if move.source == group.rank:
                    arrivals[index] = self.slots[number][move.source_slot]
                elif group.neighbours is not None:
                    arrivals[index] = group.neighbours["weights", move.source][number][move.source_slot]
                else:
                    receives.append((dist.irecv, arrivals[index], move.source))
        if group.neighbours is None and any(move.source != move.target for move in moves):
            sends = [
                (dist.isend, rows[move.source_slot].to(self._wire), move.target)
                for move in moves
                if move.source == group.rank != move.target
                for rows in self.slots
            ]
            self._exchange(receives + sends, tag)
        if self._device.type == "cuda":
            torch.cuda.current_stream(self._device).synchronize()

    def _exchange(self, messages: list[tuple], tag: int) -> None:
        process_group, deadline = (
            self._group.process_group,
            time.monotonic() + self._group.setup_timeout.total_seconds(),
        )
        assert process_group is not None
        works = []
        if self._wire.type == "cuda":
            _SPOILED.add(process_group)
            # NCCL connects on a group's first call, which all ranks must make, with messages or without.
            works.append(dist.all_reduce(torch.zeros(1, device=self._wire), group=process_group, async_op=True))
        if messages:
            works += dist.batch_isend_irecv(
                [dist.P2POp(op, rows, group=process_group, tag=tag, group_peer=peer) for op, rows, peer in messages]
            )
        for work in works:
            work.wait(datetime.timedelta(seconds=max(deadline - time.monotonic(), 0.1)))
        _SPOILED.discard(process_group)

    def close(self) -> None:
        if self._group.neighbours is not None:
            del self._group.neighbours["weights", self._group.rank]
