"""Improves a table by swapping two ranks' experts. Every expert keeps its number of copies."""

import numpy as np

from ep_comm.planner.packing import Problem

NOTHING = 1e-9
"""A difference in load that is only rounding."""
_SLOTS_AT_ONCE = 64
_STEPS_PINNED = 3
_PARTNERS_AT_ONCE = 2048
# Work is counted in pairs of places compared. A limit on time would give each rank another table.
_WORK_OF_A_SEARCH = 2_000
_MOST_WORK = {_PARTNERS_AT_ONCE: np.inf, 2**15: 30_000_000, np.inf: 5_000_000}
"""For each pass over a table of up to so many places. The largest are nearly even from the start."""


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
        self._steps = self._searches = self._work = 0
        self._most_work = next(work for places, work in _MOST_WORK.items() if table.size <= places)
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
        """The work done, in searches for a swap."""
        return self._steps + 1 + self.table.size // 6

    def _partners(self, places: np.ndarray, by_load: bool = False) -> np.ndarray:
        """The places to try `places` against. Of a large table, some ranks' in turn, or half of them the lightest."""
        ranks, slots = self.table.shape
        self._searches += 1
        self._work += _WORK_OF_A_SEARCH + len(places) * min(self.table.size, _PARTNERS_AT_ONCE)
        if self.table.size <= _PARTNERS_AT_ONCE:
            return np.arange(self.table.size)
        width = min(slots, max(_SLOTS_AT_ONCE, _PARTNERS_AT_ONCE // ranks))
        count = _PARTNERS_AT_ONCE // width
        chosen = (self._searches * count + np.arange(count)) % ranks
        if by_load:
            chosen[: count // 2] = np.argsort(self.loads, kind="stable")[: count // 2]
        return (chosen[:, None] * slots + (self._searches * width + np.arange(width)) % slots).ravel()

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

    def _crowding(self, places: np.ndarray, partners: np.ndarray) -> np.ndarray:
        """[places, partners]: how many more pairs of copies would share an island after the swap."""
        own, counts, theirs = self._experts[places], self._in_island, self._experts[partners]
        island, islands = self._island_of[places[0]], self._island_of[partners]
        change = (counts[:, own] - counts[island, own]).T[:, islands] + (
            counts[island, theirs] - counts[islands, theirs] + 2
        )
        return np.where(islands == island, 0, change)

    def _swaps(self, places: np.ndarray, partners: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """For some places of one rank, by partners: the load shed, the busier rank's after, and what is forbidden."""
        rank, ranks = self._rank_of[places[0]], self._rank_of[partners]
        shed = self._shares[places, None] - self._shares[partners]
        after = np.maximum(self.loads[rank] - shed, self.loads[ranks] + shed)
        forbidden = self._holds[:, self._experts[places]].T[:, ranks] | self._holds[rank][self._experts[partners]]
        if self._islands > 1:
            forbidden |= self._crowding(places, partners) > 0
        return shed, after, forbidden

    def _moves(self, places: np.ndarray, partners: np.ndarray) -> np.ndarray:
        """[places, partners]: how many more experts would be away from home after the swap."""
        assert self._at_home is not None
        at_home, rank, ranks = self._at_home.view(np.int8), self._rank_of[places[0]], self._rank_of[partners]
        own, theirs = self._experts[places], self._experts[partners]
        return (at_home[rank, own] - at_home[:, own]).T[:, ranks] + (at_home[ranks, theirs] - at_home[rank][theirs])

    def _spread_over_islands(self) -> None:
        """Part copies that share an island while another has fewer. No later swap undoes this."""
        swapped, limit = True, self._work + self._most_work
        while swapped:
            swapped = False
            counts = self._in_island[self._island_of, self._experts]
            for place in np.flatnonzero(counts > self._in_island.min(axis=0)[self._experts] + 1).tolist():
                if self._work > limit:
                    return
                counts, places = self._in_island[:, self._experts[place]], np.array([place])
                if counts[self._island_of[place]] > counts.min() + 1:
                    partners = self._partners(places)
                    _, after, forbidden = self._swaps(places, partners)
                    forbidden |= self._crowding(places, partners) == 0
                    if not forbidden.all():
                        self._swap(place, partners[np.where(forbidden, np.inf, after).argmin()])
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
        limit = self._work + self._most_work
        while True:
            rank = int(self.loads.argmax())
            peak = self.loads[rank]
            ties = int(np.count_nonzero(self.loads > peak - NOTHING))
            if peak < best_peak - NOTHING or (peak < best_peak + NOTHING and ties < best_ties):
                best, best_peak, best_ties, failures = self._experts.copy(), peak, ties, 0
            if peak <= goal or self._work > limit:
                break
            self._steps += 1
            places = np.arange(rank * slots + self._steps % stride, (rank + 1) * slots, stride)
            partners = self._partners(places, by_load=True)
            self._work += self.table.size // 16  # for keeping the best table
            shed, after, forbidden = self._swaps(places, partners)
            forbidden |= shed < NOTHING
            if failures:
                forbidden |= (pinned_until[partners] > self._steps) | (pinned_until[places, None] > self._steps)
            cost = after
            if self._at_home is not None:
                # Any swap that helps comes before one that doesn't. Shedding little leaves room for others.
                cost = np.maximum(after, goal) + move_cost * self._moves(places, partners) + 1e-4 * shed
                cost += after > peak - NOTHING
            choice = np.where(forbidden, np.inf, cost).argmin()
            helps = after.flat[choice] < best_peak - NOTHING
            if forbidden.flat[choice] or (not helps and failures == patience):
                break
            other = partners[choice % len(partners)]
            self._swap(places[choice // len(partners)], other)
            if not helps:
                failures += 1
                pinned_until[other] = self._steps + _STEPS_PINNED + 1
        if failures:
            self._adopt(best)

    def send_home(self, goal: float) -> None:
        """Make every swap that saves a move and keeps both ranks within `goal`."""
        assert self._at_home is not None
        swapped, limit = True, self._work + self._most_work
        while swapped:
            swapped = False
            for place in np.flatnonzero(~self._at_home[self._rank_of, self._experts]).tolist():
                if self._work > limit:
                    return
                places = np.array([place])
                partners = self._partners(places)
                _, after, forbidden = self._swaps(places, partners)
                moves = np.where(forbidden | (after > goal), 0, self._moves(places, partners))
                if moves.min() < 0:
                    self._swap(place, partners[moves.argmin()])
                    swapped = True
