"""Improves a table by swapping two ranks' experts. Every expert keeps its number of copies."""

import numpy as np

from ep_comm.planner.packing import Problem

NOTHING = 1e-9
"""A difference in load that is only rounding."""
_SLOTS_AT_ONCE = 64
_STEPS_PINNED = 3


class Plan:
    """A table under improvement. A place is a slot's index in the flattened table, and the peak is the busiest load."""

    def __init__(self, problem: Problem, table: np.ndarray, at_home: np.ndarray | None = None) -> None:
        """`at_home` is bool [ranks, experts]: where an expert's weights are now."""
        self.problem, self._at_home = problem, at_home
        self.copies = np.bincount(table.ravel(), minlength=len(problem.load))
        self._share = problem.load / self.copies
        self._rank_of = np.arange(problem.ranks).repeat(problem.slots)
        self._island_of = problem.island_of[self._rank_of]
        self._islands = int(problem.island_of.max()) + 1
        self._steps = 0
        self._adopt(table.flatten())
        if self._islands > 1:
            self._spread_over_islands()

    def _adopt(self, experts: np.ndarray) -> None:
        self._experts, self._shares = experts, self._share[experts]
        self.table = experts.reshape(self.problem.ranks, -1)
        self.loads = np.bincount(self._rank_of, self._shares)
        self._holds = np.zeros((self.problem.ranks, len(self.copies)), dtype=bool)
        self._holds[self._rank_of, experts] = True
        self._in_island = np.zeros((self._islands, len(self.copies)), dtype=np.int64)
        if self._islands > 1:
            np.add.at(self._in_island, (self._island_of, experts), 1)

    @property
    def peak(self) -> float:
        return float(self.loads.max())

    @property
    def floor(self) -> float:
        """No table with these copies has a lower peak."""
        shares = np.sort(self._shares)
        return max(1.0, float(shares[-1] + shares[: self.problem.slots - 1].sum()))

    @property
    def moves(self) -> int:
        """The experts that are away from home."""
        assert self._at_home is not None
        return int(np.count_nonzero(~self._at_home[self._rank_of, self._experts]))

    @property
    def effort(self) -> int:
        """The work done, in searches for a swap. A limit on time would give each rank another table."""
        return self._steps + 1 + self.table.size // 6

    def _swap(self, one: int, other: int) -> None:
        first, second = int(self._experts[one]), int(self._experts[other])
        for place, leaving, arriving in ((one, first, second), (other, second, first)):
            rank, island = self._rank_of[place], self._island_of[place]
            self._experts[place], self._shares[place] = arriving, self._share[arriving]
            self.loads[rank] += self._share[arriving] - self._share[leaving]
            self._holds[rank, leaving], self._holds[rank, arriving] = False, True
            if self._islands > 1:
                self._in_island[island, leaving] -= 1
                self._in_island[island, arriving] += 1

    def _crowding(self, places: np.ndarray) -> np.ndarray:
        """[places, all places]: how many more pairs of copies would share an island after the swap."""
        own, counts, everyones = self._experts[places, None], self._in_island, self._experts
        island, islands = self._island_of[places[0]], self._island_of
        change = counts[islands, own] - counts[island, own] + counts[island, everyones] - counts[islands, everyones] + 2
        return np.where(islands == island, 0, change)

    def _swaps(self, places: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """For some places of one rank, by all places: the load shed, the busier rank's after, and what is forbidden."""
        rank = self._rank_of[places[0]]
        shed = self._shares[places, None] - self._shares
        after = np.maximum(self.loads[rank] - shed, self.loads[self._rank_of] + shed)
        forbidden = self._holds[:, self._experts[places]].T[:, self._rank_of] | self._holds[rank][self._experts]
        if self._islands > 1:
            forbidden |= self._crowding(places) > 0
        return shed, after, forbidden

    def _moves(self, places: np.ndarray) -> np.ndarray:
        """[places, all places]: how many more experts would be away from home after the swap."""
        assert self._at_home is not None
        at_home, rank = self._at_home, self._rank_of[places[0]]
        now = at_home[self._rank_of, self._experts].astype(np.int8)
        there = at_home[:, self._experts[places]].T[:, self._rank_of]
        return now[places, None] - there + (now - at_home[rank][self._experts])

    def _spread_over_islands(self) -> None:
        """Part copies that share an island while another has fewer. No later swap undoes this."""
        swapped = True
        while swapped:
            swapped = False
            for place in np.flatnonzero(self._in_island[self._island_of, self._experts] > 1).tolist():
                counts, places = self._in_island[:, self._experts[place]], np.array([place])
                if counts[self._island_of[place]] > counts.min() + 1:
                    _, after, forbidden = self._swaps(places)
                    forbidden |= self._crowding(places) == 0
                    if not forbidden.all():
                        self._swap(place, int(np.where(forbidden, np.inf, after).argmin()))
                        swapped = True

    def lighten(self, goal: float, patience: int, move_cost: float = 0.0) -> None:
        """Swap load off the busiest rank until it is within `goal`, or `patience` swaps in a row have not helped.

        Such a swap overloads its partner, which may then find a swap of its own. The best table seen is kept.
        `move_cost` is the load that one more expert away from home is worth.
        """
        slots, goal = self.problem.slots, max(goal, self.floor + NOTHING)
        stride = -(-slots // _SLOTS_AT_ONCE)
        pinned_until = np.zeros(len(self._experts), dtype=np.int64)
        best, best_peak, best_ties, failures = self._experts.copy(), np.inf, 0, 0
        while True:
            rank = int(self.loads.argmax())
            peak = self.loads[rank]
            ties = int(np.count_nonzero(self.loads > peak - NOTHING))
            if peak < best_peak - NOTHING or (peak < best_peak + NOTHING and ties < best_ties):
                best, best_peak, best_ties, failures = self._experts.copy(), peak, ties, 0
            if peak <= goal:
                break
            self._steps += 1
            places = np.arange(rank * slots + self._steps % stride, (rank + 1) * slots, stride)
            shed, after, forbidden = self._swaps(places)
            forbidden |= shed < NOTHING
            if failures:
                forbidden |= (pinned_until > self._steps) | (pinned_until[places, None] > self._steps)
            cost = after
            if self._at_home is not None:
                # Any swap that helps comes before one that doesn't. Shedding little leaves room for others.
                cost = np.maximum(after, goal) + move_cost * self._moves(places) + 1e-4 * shed
                cost += after > peak - NOTHING
            choice = np.where(forbidden, np.inf, cost).argmin()
            helps = after.flat[choice] < best_peak - NOTHING
            if forbidden.flat[choice] or (not helps and failures == patience):
                break
            own, other = divmod(int(choice), len(self._experts))
            self._swap(places[own], other)
            if not helps:
                failures += 1
                pinned_until[other] = self._steps + _STEPS_PINNED + 1
        if failures:
            self._adopt(best)

    def send_home(self, goal: float) -> None:
        """Make every swap that saves a move and keeps both ranks within `goal`."""
        assert self._at_home is not None
        swapped = True
        while swapped:
            swapped = False
            for place in np.flatnonzero(~self._at_home[self._rank_of, self._experts]).tolist():
                places = np.array([place])
                _, after, forbidden = self._swaps(places)
                moves = np.where(forbidden | (after > goal), 0, self._moves(places))
                if moves.min() < 0:
                    self._swap(place, int(moves.argmin()))
                    swapped = True
