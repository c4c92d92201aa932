"""How much of two runs was compared, and whether that is enough to call them equal."""

import collections
import dataclasses
import itertools
from collections.abc import Mapping

LEAST_COMPARED, LEAST_PAIRED = 0.5, 0.9
"""The shares that a pass needs: compared in each run, and paired in at least one."""


@dataclasses.dataclass(frozen=True)
class Coverage:
    """Of one run. A routed token counts once for each layer."""

    run: str
    tokens: int
    paired: int
    compared: int
    warm_up_steps: int
    """The extra steps at its start, whose tokens are not counted."""


def is_enough(runs: list[Coverage]) -> bool:
    are_compared = all(run.compared and run.compared >= LEAST_COMPARED * run.tokens for run in runs)
    return are_compared and any(run.paired >= LEAST_PAIRED * run.tokens for run in runs)


class Tally:
    """One run's part in a comparison, as it goes."""

    def __init__(self) -> None:
        self.paired: dict[int, float] = collections.defaultdict(float)
        """By step."""
        self.compared = 0.0

    def unpaired_start(self, tokens: Mapping[int, int]) -> int:
        """How many steps come before the first paired token. `tokens` counts those of each step."""
        return len(list(itertools.takewhile(lambda step: step not in self.paired, sorted(tokens))))

    def coverage(self, run: str, tokens: Mapping[int, int], warm_up_steps: int) -> Coverage:
        # A run that is nearly all "warm-up" is a run that the other mostly lacks.
        if warm_up_steps > 2 * (len(tokens) - warm_up_steps):
            warm_up_steps = 0
        total = sum(tokens[step] for step in sorted(tokens)[warm_up_steps:])
        paired, compared = (min(round(count), total) for count in (sum(self.paired.values()), self.compared))
        return Coverage(run, total, paired, compared, warm_up_steps)
