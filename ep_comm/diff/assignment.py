"""Gives rows their partners without scoring every row against every candidate."""

from collections.abc import Callable, Iterator

import torch

NOBODY = -1
BLOCK = 256
"""Up to this many rows and candidates are scored in full."""
_TREES = 12

Score = Callable[[torch.Tensor, torch.Tensor], torch.Tensor]
"""From some rows and some candidates, to the fp64 score of each pair."""
Sides = tuple[torch.Tensor, torch.Tensor]
"""A tensor for the rows, and one for the candidates."""


def assign(scores: torch.Tensor, clear: float, penalty: float) -> torch.Tensor:
    """Each row's candidate, best rows first.

    A row that scores above `clear` shares a candidate, unless a free one is within `penalty` of it.
    Any other row takes a free one, or `NOBODY`.
    """
    top, best = scores.max(dim=1)
    is_alone = (top > clear) & (best.bincount()[best] == 1)
    partner, taken = best.masked_fill(~is_alone, NOBODY), torch.zeros(scores.shape[1], dtype=torch.float64)
    taken[best[is_alone]] = 1
    order = top.argsort(descending=True, stable=True)
    order = order[~is_alone[order]]
    for row, is_clear in zip(order.tolist(), (top[order] > clear).tolist(), strict=True):
        if is_clear or not taken.all():
            choice = int((scores[row] - (penalty if is_clear else 10) * taken).argmax())
            partner[row], taken[choice] = choice, 1
    return partner


def blocks(features: Sides, among: Sides, seed: int) -> Iterator[Sides]:
    """Halve both sides along random directions until they are small. Like features tend to stay together.

    Features that are small integers project exactly, so equal ones only part where there are many, and then in order.
    """
    generator = torch.Generator().manual_seed(seed)
    directions = torch.randint(-64, 65, (features[0].shape[1], 32), generator=generator).double()
    projected = [
        torch.cat([side[some].double() @ directions for some in chosen.split(1024)])
        for side, chosen in zip(features, among, strict=True)
    ]
    pending = [(torch.arange(len(among[0])), torch.arange(len(among[1])), 0)]
    while pending:
        rows, candidates, depth = pending.pop()
        if not len(rows) or not len(candidates):
            continue
        if len(rows) * len(candidates) <= BLOCK**2:
            yield among[0][rows], among[1][candidates]
            continue
        ours, theirs = projected[0][rows, depth % 32], projected[1][candidates, depth % 32]
        middle = torch.cat((ours, theirs)).median()
        low_rows, low_candidates = _is_low(ours, middle), _is_low(theirs, middle)
        pending.append((rows[low_rows], candidates[low_candidates], depth + 1))
        pending.append((rows[~low_rows], candidates[~low_candidates], depth + 1))


def _is_low(values: torch.Tensor, middle: torch.Tensor) -> torch.Tensor:
    ties = values == middle
    return (values < middle) | (ties & (ties.cumsum(0) <= (ties.sum() + 1) // 2))


def clear_partners(
    score: Score, fine: Sides, coarse: Sides, clear: float, perfect: float, penalty: float
) -> torch.Tensor:
    """For each row, a candidate that scores above `clear`, or `NOBODY`. Candidates are shared as in `assign`.

    True partners often have equal `fine` features, and always similar `coarse` ones.
    """
    partner, is_free = torch.full((len(fine[0]),), NOBODY), torch.ones(len(fine[1]), dtype=torch.bool)
    offers: list[tuple[float, int, int]] = []
    for tree in range(_TREES):
        open_rows = (partner == NOBODY).nonzero()[:, 0]
        among = open_rows, torch.arange(len(is_free))
        for rows, candidates in blocks(coarse if tree else fine, among, tree):
            scores = score(rows, candidates)
            is_clear = scores.amax(dim=1) > clear
            if not is_clear.any():
                continue
            rows, scores = rows[is_clear], scores[is_clear]
            choice = assign(scores - penalty * ~is_free[candidates], -torch.inf, penalty)
            got, chosen = scores.gather(1, choice[:, None])[:, 0], candidates[choice]
            partner[rows[got >= perfect]], is_free[chosen[got >= perfect]] = chosen[got >= perfect], False
            rest = (got > clear) & (got < perfect)
            offers += zip(got[rest].tolist(), rows[rest].tolist(), chosen[rest].tolist(), strict=True)
        if len(open_rows) * len(is_free) <= BLOCK**2:
            break
    return _settle(offers, partner.tolist(), is_free.tolist(), penalty)


def _settle(
    offers: list[tuple[float, int, int]], partner: list[int], is_free: list[bool], penalty: float
) -> torch.Tensor:
    """Each offer is made twice: for a free candidate, and at a `penalty` for a taken one."""
    bids = [(got - penalty * shares, shares, row, chosen) for shares in (False, True) for got, row, chosen in offers]
    for _, shares, row, chosen in sorted(bids, key=lambda bid: -bid[0]):
        if partner[row] == NOBODY and (shares or is_free[chosen]):
            partner[row], is_free[chosen] = chosen, False
    return torch.tensor(partner, dtype=torch.int64)
