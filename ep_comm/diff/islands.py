"""A recording doesn't name `two_level`'s islands, but only the true ones reproduce its outputs' rounding."""

import dataclasses
from collections.abc import Iterator, Sequence

import torch

from ep_comm.diff import measure
from ep_comm.diff.way_back import Partition, WayBack

_MOST_TRIED_IN_FULL = 8
"""That many parts can be grouped in 4,140 ways."""
_MOST_FAILURES = 8


def with_islands(
    way: WayBack, chosen: torch.Tensor, actual: torch.Tensor, floor: torch.Tensor, tolerance: float
) -> WayBack:
    """Start with an island for each rank, and join ranks for as long as that explains some token's output."""
    way, failures = dataclasses.replace(way, islands=[[number] for number in way.sums]), 0
    is_tried = torch.zeros(len(chosen), dtype=torch.bool)
    while True:
        errors = measure.row_errors(actual, way.total(chosen, actual.shape[1]), floor)
        misfits = ((errors > tolerance) & errors.isfinite() & ~is_tried).nonzero()[:, 0]
        # Rounding explains small errors only, so those come first.
        for row in misfits[errors[misfits].argsort()].tolist():
            scale = torch.maximum(measure.norms(actual[row]), floor[row]).item()
            if joined := _joined(way, chosen[row, None], actual[row], tolerance * scale):
                way = dataclasses.replace(way, islands=joined)
                break
            is_tried[row], failures = True, failures + 1
            if failures == _MOST_FAILURES:
                return way
        else:
            return way


def _joined(way: WayBack, token: torch.Tensor, actual: torch.Tensor, allowed: float) -> Partition | None:
    """The islands after the fewest joins that give this token's output, if any do."""
    assert way.islands
    shares = {number: way.share(number, token, len(actual)) for number in way.sums}
    parts = [tuple(members) for members in way.islands if any(shares[number].any() for number in members)]
    if len(parts) < 2:
        return None
    options = list(_groupings(parts) if len(parts) <= _MOST_TRIED_IN_FULL else _regular(parts, way))
    places = {members: place for place, members in enumerate({members for each in options for members in each})}
    returned = torch.cat([way.of_island(members, shares) for members in places])
    uses = torch.zeros(len(options), len(places))
    for index, option in enumerate(options):
        uses[index, [places[members] for members in option]] = 1
    gaps = torch.cat([measure.norms(some @ returned - actual) for some in uses.split(256)]).nan_to_num(torch.inf)
    if gaps.min() > allowed / 2:
        return None
    # A share too small to matter fits in any island, and must not be tied to one.
    fitting = (gaps <= gaps.min() + allowed / 8).nonzero()[:, 0].tolist()
    best = options[max(fitting, key=lambda index: (len(options[index]), -gaps[index].item()))]
    rest = [members for members in way.islands if tuple(members) not in parts]
    return [*best, *rest] if len(best) < len(parts) else None


def _groupings(parts: Sequence[tuple[int, ...]]) -> Iterator[list[tuple[int, ...]]]:
    if not parts:
        yield []
        return
    for rest in _groupings(parts[1:]):
        yield [parts[0], *rest]
        for index, members in enumerate(rest):
            yield [*rest[:index], parts[0] + members, *rest[index + 1 :]]


def _regular(parts: Sequence[tuple[int, ...]], way: WayBack) -> Iterator[list[tuple[int, ...]]]:
    """Runs of neighbouring ranks, of which the first may be short, and ranks that are dealt out in turn."""
    size = way.tokens.call.info.size
    firsts = torch.tensor([min(members) for members in parts])
    labels = [firsts * count // size for count in range(1, size)] + [firsts % count for count in range(2, size)]
    labels += [(firsts + shift) // length for length in range(2, size) for shift in (0, -size % length)]
    for keys in {tuple(each.tolist()) for each in labels}:
        yield [sum((part for part, own in zip(parts, keys, strict=True) if own == key), ()) for key in set(keys)]
