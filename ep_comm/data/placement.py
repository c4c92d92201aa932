"""Which rank serves which expert, on the host and in the device table that steps read."""

import hashlib
import numbers
from collections.abc import Iterable, Sequence
from typing import Any

import torch

from ep_comm.data.errors import ArgumentError
from ep_kernels.comm.layout import RANK_SHIFT, SLOT_SHIFT, TABLE_START

Table = tuple[tuple[int, ...], ...]
PlacementSpec = str | Sequence[Sequence[int]] | None

_SCHEMES = ("linear", "round_robin")


def fingerprint(value: object) -> int:
    """A 62-bit hash of `repr(value)` that is the same in every process."""
    return int.from_bytes(hashlib.blake2b(repr(value).encode(), digest_size=8).digest()) >> 2


def normalize(placement: PlacementSpec, num_experts: int) -> str | Table | None:
    """A checked, hashable form of what the user passed."""
    if placement is None or (isinstance(placement, str) and placement in _SCHEMES):
        return placement
    rows = placement.tolist() if hasattr(placement, "tolist") else placement
    if isinstance(rows, str) or not isinstance(rows, Iterable):
        raise ArgumentError(f"placement must be one of {_SCHEMES} or a list of expert ids per rank, not {placement!r}")
    table: list[tuple[int, ...]] = []
    owners: dict[int, int] = {}
    for rank, row in enumerate(rows):
        listed = row.tolist() if hasattr(row, "tolist") else row
        if not isinstance(listed, Iterable):
            raise ArgumentError(f"placement[{rank}] must be a list of expert ids, not {row!r}")
        experts: list[Any] = list(listed)
        for expert in experts:
            if not isinstance(expert, numbers.Integral) or not 0 <= int(expert) < num_experts:
                raise ArgumentError(f"placement[{rank}] holds {expert!r}, but expert ids are 0 to {num_experts - 1}")
            if int(expert) in owners:
                raise ArgumentError(f"placement has expert {expert} twice, on ranks {owners[int(expert)]} and {rank}")
            owners[int(expert)] = rank
        table.append(tuple(map(int, experts)))
    return tuple(table)


def resolve(placement: PlacementSpec, num_experts: int, ranks: int) -> Table:
    """The experts of each rank, in slot order."""
    checked = normalize(placement, num_experts)
    if checked == "round_robin":
        return tuple(tuple(range(rank, num_experts, ranks)) for rank in range(ranks))
    if checked is None or isinstance(checked, str):
        share, remainder = divmod(num_experts, ranks)
        starts = [rank * share + min(rank, remainder) for rank in range(ranks + 1)]
        return tuple(tuple(range(starts[rank], starts[rank + 1])) for rank in range(ranks))
    if len(checked) != ranks:
        raise ArgumentError(f"placement lists {len(checked)} ranks, but the group has {ranks}")
    return checked


class Placement:
    """The device side never moves, so captured graphs follow an update."""

    def __init__(self, table: Table, num_experts: int, device: torch.device) -> None:
        self.memory = torch.empty(TABLE_START.value // 4 + num_experts, dtype=torch.int32, device=device)
        self.fingerprint = self.memory[:2].view(torch.int64)
        self.places = self.memory[TABLE_START.value // 4 :]
        self.expert_load = torch.zeros(num_experts, dtype=torch.int64, device=device)
        self.update(table)

    def update(self, table: Table) -> None:
        places = [-1] * len(self.places)
        for rank, experts in enumerate(table):
            for slot, expert in enumerate(experts):
                places[expert] = rank << RANK_SHIFT.value | slot << SLOT_SHIFT.value | expert
        start = torch.tensor([fingerprint(table), 0]).view(torch.int32)
        self.memory.copy_(torch.cat((start, torch.tensor(places, dtype=torch.int32))))
        self.table = table
