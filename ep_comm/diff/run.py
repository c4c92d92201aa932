"""A recording whose layers can be read in any order, and are checked once each."""

import collections
import functools
from collections.abc import Callable

from ep_comm.diff.check_output import Shares
from ep_comm.diff.layer import Layer
from ep_comm.diff.matching import Tokens
from ep_comm.diff.recording import Call, Recording
from ep_comm.diff.report import Diagnosis, Remarks


class Run:
    def __init__(self, recording: Recording, diagnosis: Diagnosis, check: Callable[[Call], Shares | None]) -> None:
        self.recording, self._diagnosis, self._check = recording, diagnosis, check
        self.is_faulty: dict[tuple[int, int], bool] = {}
        """By step and layer, for those that have been checked."""
        self.tokens: collections.Counter[int] = collections.Counter()
        """By step: the routed tokens of all the layers that `checked` gave."""
        self._last: tuple[tuple[int, int], Layer | None] = (-1, -1), None

    @functools.cached_property
    def steps_with(self) -> dict[int, list[int]]:
        """By layer."""
        steps = collections.defaultdict(list)
        for step in self.recording.steps:
            for layer in {key[1] for key in self.recording.calls_in(step)}:
                steps[layer].append(step)
        return dict(steps)

    def _calls(self, step: int, layer: int, remarks: Remarks) -> list[Call]:
        keys = [key for key in self.recording.calls_in(step) if key[1] == layer]
        return [call for key in keys if (call := self.recording.load(*key, remarks))]

    def check(self, step: int, layer: int) -> list[Shares]:
        before = self._diagnosis.finding_count
        groups = [self._check(call) for call in self._calls(step, layer, self._diagnosis.remarks)]
        self.is_faulty[step, layer] = self._diagnosis.finding_count > before
        return [shares for shares in groups if shares]

    def read(self, step: int, layer: int) -> Layer | None:
        """With no check and no remark."""
        if self._last[0] == (step, layer):
            return self._last[1]
        return _joined([Shares(tokens) for call in self._calls(step, layer, Remarks()) if (tokens := Tokens.of(call))])

    def checked(self, step: int, layer: int) -> Layer | None:
        if (step, layer) in self.is_faulty:
            return self.read(step, layer)
        groups = self.check(step, layer)
        if (joined := _joined(groups)) is not None:
            self.tokens[step] += int(joined.is_routed.sum())
        elif groups:
            where = f"step {step}, layer {layer} of {self.recording.name}"
            self._diagnosis.remarks.damage("shapes", f"the groups' hidden sizes or top-k differ at {where}")
        self._last = (step, layer), joined
        return joined


def _joined(groups: list[Shares]) -> Layer | None:
    shapes = {(shares.tokens.x.shape[1], shares.tokens.ids.shape[1]) for shares in groups}
    return Layer(groups) if len(shapes) == 1 else None
