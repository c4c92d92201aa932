"""Which ranks can map each other's memory."""

import collections
import itertools
import numbers
from collections.abc import Container, Hashable, Iterable, Sequence

from ep_comm.data.errors import ArgumentError

IslandsSpec = int | Sequence[Sequence[int]] | None

_USUAL_SIZE = 8


class Islands:
    """A split of the ranks. Islands are ordered by their first rank, and the ranks of each ascend."""

    def __init__(self, keys: Iterable[Hashable], reason: str = "") -> None:
        """Ranks with equal `keys` form an island."""
        by_key, self.reason = collections.defaultdict(list), reason
        """Why there are several, as a clause."""
        for rank, key in enumerate(keys):
            by_key[key].append(rank)
        self.members: tuple[tuple[int, ...], ...] = tuple(map(tuple, by_key.values()))
        seats = sorted(
            (rank, index, position)
            for index, members in enumerate(self.members)
            for position, rank in enumerate(members)
        )
        self.index_of = tuple(index for _, index, _ in seats)
        self.position_of = tuple(position for _, _, position in seats)
        self._starts = (0, *itertools.accumulate(map(len, self.members)))

    @classmethod
    def of(cls, islands: IslandsSpec, ranks: int) -> "Islands":
        """From a count of islands, which share the ranks in order, or from the ranks of each."""
        if islands is None:
            return cls(rank // _USUAL_SIZE for rank in range(ranks))
        if isinstance(islands, numbers.Integral) and 1 <= int(islands) <= ranks:
            return cls(rank * int(islands) // ranks for rank in range(ranks))
        if isinstance(islands, Sequence) and all(isinstance(members, Sequence) for members in islands):
            index_of = {rank: index for index, members in enumerate(islands) for rank in members}
            if index_of.keys() == set(range(ranks)) and sum(map(len, islands)) == ranks:
                return cls(index_of[rank] for rank in range(ranks))
        raise ArgumentError(
            f"islands must be a count from 1 to {ranks}, or lists that name each of the {ranks} ranks once, "
            f"not {islands!r}"
        )

    def gateway(self, source: int, island: int, lost: Container[int] = ()) -> int:
        """The rank of `island` that takes in the tokens of `source`.

        Between islands of one size it has the source's position. Otherwise the outsiders are dealt out in turn.
        """
        home, members = self.index_of[source], [rank for rank in self.members[island] if rank not in lost]
        return source if home == island else members[(self._starts[home] + self.position_of[source]) % len(members)]

    def most_clients(self, island: int) -> int:
        """How many ranks, itself among them, a rank of `island` is the gateway of, at most."""
        return -(-len(self.index_of) // len(self.members[island]))

    def __len__(self) -> int:
        return len(self.members)

    def __str__(self) -> str:
        sizes = sorted({len(members) for members in self.members})
        each = str(sizes[0]) if len(sizes) == 1 else f"{sizes[0]} to {sizes[-1]}"
        return f"{len(self)} island{'s' * (len(self) > 1)} of {each} rank{'s' * (sizes[-1] > 1)}"
