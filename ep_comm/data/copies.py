"""Which copy of an expert serves a pick. The rule depends only on the source rank, the token's index and the expert."""

import bisect
import itertools
import math
from collections.abc import Sequence

_GOLDEN = (math.sqrt(5) - 1) / 2


def _in_turn(expert: int, holders: Sequence[int], source: int, token: int) -> int:
    """Each run of as many tokens as copies uses every copy once, and so do as many ranks for one token.

    Runs start at scrambled copies, or an expert that every second token picks would use only half of its own.
    """
    start = ((token // len(holders) + 1) * (2 * expert + 1) * 0x9E3779B1 >> 13) * 0x85EBCA6B >> 17
    return holders[(source + token + start) % len(holders)]


def choose_copies(
    expert: int, holders: Sequence[int], source: int, islands: Sequence[Sequence[int]], tokens: int
) -> list[int]:
    """The rank among `holders` for each of `source`'s first `tokens` tokens.

    If all ranks pick the expert equally often, every copy gets an equal share. Within that, picks stay in their island.
    """
    ranks, held = sum(map(len, islands)), set(holders)
    copies = [[rank for rank in island if rank in held] for island in islands]
    # In 1 / (ranks * copies) of all picks: what an island's copies can take, less what its own ranks ask for.
    spare = [len(own) * ranks - len(island) * len(holders) for own, island in zip(copies, islands, strict=True)]
    home = next(index for index, island in enumerate(islands) if source in island)
    position = islands[home].index(source)
    if spare[home] >= 0:
        return [_in_turn(expert, copies[home], position, token) for token in range(tokens)]

    asked = len(islands[home]) * len(holders)
    shares = dict.fromkeys(copies[home], ranks / asked)
    offered = sum(room for room in spare if room > 0)
    for own, room in zip(copies, spare, strict=True):
        if room > 0:
            shares |= dict.fromkeys(own, -spare[home] / asked * room / offered / len(own))
    # Golden-ratio steps cover the unit interval evenly, over any run of tokens and over the ranks for one token.
    points = [(token * _GOLDEN + (source + 0.5) / len(islands[home]) + expert * _GOLDEN) % 1 for token in range(tokens)]
    ends, candidates = list(itertools.accumulate(shares.values()))[:-1], list(shares)
    return [candidates[bisect.bisect(ends, point)] for point in points]
