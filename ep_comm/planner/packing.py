"""How many copies each expert gets, and a first table with those copies."""

import heapq
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np


class Problem(NamedTuple):
    load: np.ndarray
    """float64 [experts], scaled so that the mean rank's is 1."""
    ranks: int
    slots: int
    island_of: np.ndarray
    """int64 [ranks]."""


def count_copies(problem: Problem) -> np.ndarray:
    """Each spare slot goes to the expert whose copies are then the busiest."""
    load, copies = problem.load.tolist(), [1] * len(problem.load)
    busiest = [(-picks, 1, expert) for expert, picks in enumerate(load)]
    heapq.heapify(busiest)
    for _ in range(problem.ranks * problem.slots - len(load)):
        expert = heapq.heappop(busiest)[2]
        copies[expert] += 1
        if copies[expert] < problem.ranks:
            heapq.heappush(busiest, (-load[expert] / copies[expert], copies[expert], expert))
    return np.array(copies)


def pack(problem: Problem, copies: np.ndarray, start: Sequence[Sequence[int]] | None = None) -> np.ndarray:
    """A table [ranks, slots] with `copies` of each expert, which keeps all that it can of `start`."""
    share = problem.load / copies
    rows = [[] for _ in range(problem.ranks)] if start is None else _trimmed(problem, copies, start)
    missing = copies - np.bincount([expert for row in rows for expert in row], minlength=len(copies))
    heaviest_first = np.argsort(-share, kind="stable")
    _fill(problem, rows, heaviest_first.repeat(missing[heaviest_first]).tolist(), share.tolist())
    return np.array(rows)


def _trimmed(problem: Problem, copies: np.ndarray, start: Sequence[Sequence[int]]) -> list[list[int]]:
    rows, share = [list(row) for row in start], (problem.load / copies).tolist()
    surplus = np.bincount([expert for row in rows for expert in row], minlength=len(copies)) - copies
    for expert in np.flatnonzero(surplus > 0).tolist():
        holders = [rank for rank, row in enumerate(rows) if expert in row]
        holders.sort(key=lambda rank: (len(rows[rank]), sum(share[other] for other in rows[rank])))
        for rank in holders[copies[expert] :]:
            rows[rank].remove(expert)
    return [row[: problem.slots] for row in rows]


def _fill(problem: Problem, rows: list[list[int]], experts: list[int], share: list[float]) -> None:
    """Give each of `experts` in turn to the lightest rank that has room and lacks it."""
    # Equally light ranks take turns by island, which parts most copies from the start.
    turn, seen = [], [0] * problem.ranks
    for island in problem.island_of.tolist():
        turn.append(seen[island])
        seen[island] += 1
    with_room = [
        (sum(share[expert] for expert in row), turn[rank], rank)
        for rank, row in enumerate(rows)
        if len(row) < problem.slots
    ]
    heapq.heapify(with_room)
    for expert in experts:
        passed = []
        while with_room and expert in rows[with_room[0][2]]:
            passed.append(heapq.heappop(with_room))
        picks, _, rank = heapq.heappop(with_room) if with_room else passed.pop(0)
        if expert in rows[rank]:
            # Every rank with room has it, so a full rank takes it and hands on one of its own.
            full = next(row for row in rows if expert not in row)
            slot = max(slot for slot, other in enumerate(full) if other not in rows[rank])
            full[slot], expert = expert, full[slot]
        rows[rank].append(expert)
        if len(rows[rank]) < problem.slots:
            passed.append((picks + share[expert], turn[rank], rank))
        for entry in passed:
            heapq.heappush(with_room, entry)
