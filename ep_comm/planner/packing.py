"""How many copies each expert gets, and a first table with those copies."""

import heapq
import itertools
from collections.abc import Iterable, Sequence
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
    missing = copies - holdings(rows, len(copies)).sum(axis=0)
    heaviest_first = np.argsort(-share, kind="stable")
    _fill(problem, rows, zip(heaviest_first.tolist(), missing[heaviest_first].tolist(), strict=True), share.tolist())
    return np.array(rows)


def _trimmed(problem: Problem, copies: np.ndarray, start: Sequence[Sequence[int]]) -> list[list[int]]:
    """An expert with too many copies loses those on the fullest and busiest ranks."""
    share, holds = problem.load / copies, holdings(start, len(copies))
    sizes, loads = holds.sum(axis=1), np.where(holds, share, 0).sum(axis=1)
    for expert in np.flatnonzero(holds.sum(axis=0) > copies).tolist():
        holders = np.flatnonzero(holds[:, expert])
        losers = holders[np.lexsort((loads[holders], sizes[holders]))[copies[expert] :]]
        holds[losers, expert] = False
        sizes[losers] -= 1
        loads[losers] -= share[expert]
    return [[e for e in row if kept[e]][: problem.slots] for row, kept in zip(start, map(bytes, holds), strict=True)]


def holdings(table: Sequence[Sequence[int]] | np.ndarray, experts: int) -> np.ndarray:
    """bool [ranks, experts]."""
    holds = np.zeros((len(table), experts), dtype=bool)
    ranks = np.arange(len(table)).repeat([len(row) for row in table])
    holds[ranks, np.fromiter(itertools.chain.from_iterable(table), np.int64)] = True
    return holds


def _fill(problem: Problem, rows: list[list[int]], wanted: Iterable[tuple[int, int]], share: list[float]) -> None:
    """Give each expert, as often as it is `wanted`, to the lightest ranks that have room and lack it."""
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
    holds = [set(row) for row in rows]
    for expert, count in wanted:
        passed = []  # the ranks with room that hold it
        for _ in range(count):
            while with_room and expert in holds[with_room[0][2]]:
                passed.append(heapq.heappop(with_room))
            if with_room:
                (picks, _, rank), given = heapq.heappop(with_room), expert
            else:
                picks, _, rank = passed.pop(passed.index(min(passed)))
                given = _hand_on(rows, holds, expert, rank)
            rows[rank].append(given)
            holds[rank].add(given)
            if len(rows[rank]) < problem.slots:
                passed.append((picks + share[given], turn[rank], rank))
        for entry in passed:
            heapq.heappush(with_room, entry)


def _hand_on(rows: list[list[int]], holds: list[set[int]], expert: int, rank: int) -> int:
    """Every rank with room has `expert`, so a full one takes it, and gives up one of its own that `rank` lacks."""
    full = next(other for other, held in enumerate(holds) if expert not in held)
    slot = next(slot for slot in reversed(range(len(rows[full]))) if rows[full][slot] not in holds[rank])
    given, rows[full][slot] = rows[full][slot], expert
    holds[full].remove(given)
    holds[full].add(expert)
    return given
