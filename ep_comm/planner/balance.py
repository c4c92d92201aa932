"""`balance`: its arguments, and the order of each rank's slots."""

import itertools
import math
import numbers
from collections.abc import Iterable, Sequence, Sized
from typing import Any

import numpy as np
import torch

from ep_comm.data.config import MOST_RANKS, check_ranks
from ep_comm.data.errors import ArgumentError
from ep_comm.data.model.model_config import MOST_EXPERTS
from ep_comm.data.placement import most_slots
from ep_comm.data.quantized import describe
from ep_comm.planner import search
from ep_comm.planner.packing import Problem
from ep_comm.planner.swapping import NOTHING

Rows = Sequence[Sequence[int]]


def balance(
    load: torch.Tensor | np.ndarray | Sequence[float],
    ranks: int,
    slots: int,
    current: Rows | None = None,
    *,
    islands: Rows | None = None,
    without: Iterable[int] = (),
    tolerance: float = 0.005,
) -> list[list[int]]:
    """A table that gives every rank `slots` experts and every expert a copy, with a light busiest rank.

    `load` has each expert's picks, summed over the ranks. The same arguments give the same table on every rank.
    With `current`, few experts move, and the busiest rank is at most `tolerance` (relative) heavier than without.
    `islands` lists the ranks of each island; an expert's copies are spread over them.
    The ranks in `without` get no experts: those that are lost, or are about to leave.
    """
    picks = _checked_load(load)
    kept = _kept_ranks(ranks, without)
    _check_room(len(picks), len(kept), slots)
    if isinstance(tolerance, bool) or not isinstance(tolerance, numbers.Real) or not 0 <= float(tolerance) < math.inf:
        raise ArgumentError(f"tolerance must be a finite number, 0 or more, not {tolerance!r}")
    ranks, slots = int(ranks), int(slots)
    rows = None if current is None else _checked_rows("current", current, "expert", len(picks))
    if rows is not None and len(rows) != ranks:
        raise ArgumentError(f"current lists {len(rows)} ranks, but ranks is {ranks}")
    island_of = np.unique(_island_of(islands, ranks)[kept], return_inverse=True)[1]
    table = dict(zip(kept, _plan(picks, slots, island_of, rows and [rows[r] for r in kept], tolerance), strict=True))
    return [table.get(rank, []) for rank in range(ranks)]


def _plan(
    picks: np.ndarray, slots: int, island_of: np.ndarray, rows: list[list[int]] | None, tolerance: float
) -> list[list[int]]:
    is_idle, ranks = not picks.any(), len(island_of)
    picks = np.ones_like(picks) if is_idle else picks / picks.max()
    best = search.lightest(Problem(picks * (ranks / math.fsum(picks)), ranks, slots, island_of))
    if rows is None:
        return np.sort(best.table).tolist()
    # With no load to go by, nothing is worth a move.
    goal = math.inf if is_idle else best.peak * (1 + tolerance) + 2 * NOTHING
    table = search.nearest(best, rows, goal).table.tolist()
    return [_in_their_slots(row, before) for row, before in zip(table, rows, strict=True)]


def rank_loads(load: Sequence[float] | np.ndarray, table: Rows) -> np.ndarray:
    """The picks that each rank serves, where an expert's copies share its picks evenly."""
    picks = np.asarray(load, dtype=np.float64)
    copies = np.bincount([expert for row in table for expert in row], minlength=len(picks))
    return np.array([(picks[list(row)] / copies[list(row)]).sum() for row in table])


def imbalance(loads: np.ndarray) -> float:
    """The busiest rank's load over the mean."""
    return float(loads.max() / loads.mean()) if loads.any() else 1.0


def _in_their_slots(row: list[int], before: list[int]) -> list[int]:
    """`row`, ordered so that an expert that stays on the rank keeps its slot."""
    staying = set(row) & set(before[: len(row)])
    arriving = iter(sorted(set(row) - staying))
    return [expert if expert in staying else next(arriving) for expert in (before + [-1] * len(row))[: len(row)]]


def _checked_load(load: Any) -> np.ndarray:
    if (count := math.prod(load.shape) if hasattr(load, "shape") else _length(load)) > MOST_EXPERTS:
        raise ArgumentError(f"load must be one layer's, of at most {MOST_EXPERTS} experts, but has {count} entries")
    try:
        picks = np.array(load.tolist() if isinstance(load, torch.Tensor) else load, dtype=np.float64)
    except (TypeError, ValueError):
        raise ArgumentError(f"load must hold a number for each expert, not {describe(load)}") from None
    if picks.ndim != 1 or not len(picks):
        raise ArgumentError(f"load must have shape [num_experts], for one layer, not {list(picks.shape)}")
    if len(bad := np.flatnonzero(~np.isfinite(picks) | (picks < 0))):
        raise ArgumentError(f"a load must be finite and not negative, but expert {bad[0]}'s is {picks[bad[0]]}")
    return picks


def _length(value: object) -> int:
    return len(value) if isinstance(value, Sized) else 0


def _is_int(value: object) -> bool:
    return type(value) is int or isinstance(value, np.integer)


def _positive(name: str, value: Any) -> int:
    if not _is_int(value) or value < 1:
        raise ArgumentError(f"{name} must be a positive int, not {value!r}")
    return int(value)


def _kept_ranks(ranks: Any, without: Any) -> list[int]:
    check_ranks(ranks := _positive("ranks", ranks))
    left_out: list[Any] = list(itertools.islice(without, MOST_RANKS + 1)) if isinstance(without, Iterable) else [None]
    if not all(_is_int(rank) and 0 <= rank < ranks for rank in left_out):
        raise ArgumentError(f"without must be a list of ranks from 0 to {ranks - 1}, not {without!r}")
    if len(set(left_out)) == ranks:
        raise ArgumentError(f"without leaves none of the {ranks} ranks")
    return [rank for rank in range(ranks) if rank not in left_out]


def _check_room(experts: int, ranks: int, slots: int) -> None:
    slots = _positive("slots", slots)
    if ranks * slots < experts:
        least = math.ceil(experts / ranks)
        raise ArgumentError(f"{ranks} ranks of {slots} slots can't hold {experts} experts; each needs {least} or more")
    if slots > experts:
        raise ArgumentError(f"{experts} experts can't fill {slots} slots, since a rank holds an expert only once")
    if slots > most_slots(ranks):
        raise ArgumentError(f"slots is {slots}, but {ranks} ranks allow {most_slots(ranks)} each")


def _checked_rows(name: str, value: Any, kind: str, count: int) -> list[list[int]]:
    try:
        # One more than can be right is enough to refuse what is too long.
        listed = list(itertools.islice(value, MOST_RANKS + 1))
        rows = [
            row[: count + 1].tolist() if hasattr(row, "tolist") else list(itertools.islice(row, count + 1))
            for row in listed
        ]
    except (TypeError, IndexError):
        raise ArgumentError(f"{name} must be a list of lists of {kind}s, not {describe(value)}") from None
    if len(rows) > MOST_RANKS:
        raise ArgumentError(f"{name} has more than {MOST_RANKS} lists")
    if bad := [(n, item) for n, row in enumerate(rows) for item in row if not (_is_int(item) and 0 <= item < count)]:
        raise ArgumentError(f"{name}[{bad[0][0]}] holds {bad[0][1]!r}, but the {kind}s are 0 to {count - 1}")
    for index, row in enumerate(rows):
        if len(set(row)) < len(row):
            raise ArgumentError(f"{name}[{index}] holds {kind} {max(row, key=row.count)} twice")
    return [list(map(int, row)) for row in rows]


def _island_of(islands: Rows | None, ranks: int) -> np.ndarray:
    island_of = np.zeros(ranks, dtype=np.int64)
    if islands is not None:
        rows = _checked_rows("islands", islands, "rank", ranks)
        counts = np.bincount([rank for row in rows for rank in row], minlength=ranks)
        if len(bad := np.flatnonzero(counts != 1)):
            raise ArgumentError(f"each rank must be in one of the islands, but rank {bad[0]} is in {counts[bad[0]]}")
        for island, row in enumerate(filter(None, rows)):
            island_of[row] = island
    return island_of
