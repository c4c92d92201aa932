"""The two searches: for the lightest table, and for one as light that is near the current one."""

import heapq
import itertools
from collections.abc import Iterator, Sequence

import numpy as np

from ep_comm.planner.packing import Problem, count_copies, holdings, pack
from ep_comm.planner.swapping import NOTHING, Plan

_EVEN = 1.0005
"""A peak that is not worth lowering."""
_PATIENCE = 3
_EFFORT = 300
_PATIENCE_NEAR = 30
_MOVE_COSTS = (0.01, 0.001, 0.03)


def lightest(problem: Problem) -> Plan:
    """Tries numbers of copies, always next to those of the lightest plan that has untried neighbours."""
    best = Plan(problem, pack(problem, count_copies(problem)))
    best.lighten(_EVEN, _PATIENCE)
    effort, tried = best.effort, {best.copies.tobytes()}
    frontier = [(best.peak, 0, _other_copies(best))]
    while frontier and best.peak > _EVEN and effort < _EFFORT:
        copies = next((copies for copies in frontier[0][2] if copies.tobytes() not in tried), None)
        if copies is None:
            heapq.heappop(frontier)
            continue
        tried.add(copies.tobytes())
        plan = Plan(problem, pack(problem, copies))
        if plan.floor < best.peak:
            plan.lighten(_EVEN, _PATIENCE)
        effort += plan.effort
        heapq.heappush(frontier, (plan.peak, len(tried), _other_copies(plan)))
        if plan.peak < best.peak - NOTHING:
            best = plan
    return best


def _other_copies(plan: Plan) -> Iterator[np.ndarray]:
    """The numbers of copies with one taken from an expert that can spare it and given to another, likeliest first."""
    load, copies = plan.problem.load, plan.copies
    givers = np.flatnonzero(copies > 1)
    givers = givers[np.argsort(load[givers] / (copies[givers] - 1), kind="stable")].tolist()
    by_share = np.argsort(-load / copies, kind="stable").tolist()
    on_busiest = set(plan.table[plan.loads.argmax()].tolist())
    takers = sorted((e for e in by_share if copies[e] < plan.problem.ranks), key=lambda e: e not in on_busiest)
    for distance in range(len(givers) + len(takers)):
        for index, giver in enumerate(givers[: distance + 1]):
            if distance - index < len(takers) and (taker := takers[distance - index]) != giver:
                changed = copies.copy()
                changed[giver] -= 1
                changed[taker] += 1
                yield changed


def nearest(best: Plan, current: Sequence[Sequence[int]], goal: float) -> Plan:
    """A table whose peak is within `goal`, which `best` reaches, with few experts on a rank that lacks them now."""
    problem = best.problem
    at_home = holdings(current, len(problem.load))
    found, effort = [], 0
    for move_cost, copies in itertools.product(_MOVE_COSTS, _copies_towards(best, at_home.sum(axis=0))):
        plan = Plan(problem, pack(problem, copies, current), at_home)
        if plan.floor <= goal:
            plan.lighten(goal, _PATIENCE_NEAR, move_cost)
        if plan.peak <= goal:
            plan.send_home(goal)
            found.append(plan)
        effort += plan.effort
        if (found and (effort > _EFFORT or not found[-1].moves)) or effort > 3 * _EFFORT:
            break
    if not found:
        found.append(Plan(problem, _matched(best, at_home), at_home))
        found[0].send_home(goal)
    return min(found, key=lambda plan: plan.moves)


def _copies_towards(best: Plan, copies: np.ndarray) -> Iterator[np.ndarray]:
    """Numbers of copies that fill the slots, from the nearest to `copies` to those of `best`, in growing strides."""
    load, copies = best.problem.load, np.maximum(copies, 1)
    gains, losses = _steps_between(copies, best.copies, -load), _steps_between(best.copies, copies, load)
    optional = min(len(gains), len(losses))
    for changes in sorted({min(2**power // 2, optional) for power in range(optional.bit_length() + 2)}):
        gained, lost = (np.bincount(e[: len(e) - optional + changes], minlength=len(load)) for e in (gains, losses))
        yield copies + gained - lost


def _steps_between(fewer: np.ndarray, more: np.ndarray, load: np.ndarray) -> np.ndarray:
    """An expert for each copy that `more` has over `fewer`, by rising load of a copy without it."""
    gaps = np.maximum(more - fewer, 0)
    experts = np.arange(len(load)).repeat(gaps)
    counts = np.arange(len(experts)) - (gaps.cumsum() - gaps - fewer)[experts]
    return experts[np.argsort(load[experts] / counts, kind="stable")]


def _matched(best: Plan, at_home: np.ndarray) -> np.ndarray:
    """`best`'s rows, each given to the rank of its island that holds most of it already."""
    islands, table = best.problem.island_of, best.table.copy()
    # Whole numbers this small are exact in fp32, whatever the order of the sum.
    shared = at_home.astype(np.float32) @ holdings(best.table, at_home.shape[1]).T.astype(np.float32)
    shared[islands[:, None] != islands] = -1
    for _ in islands:
        rank, row = divmod(int(shared.argmax()), len(islands))
        table[rank] = best.table[row]
        shared[rank] = shared[:, row] = -1
    return table
