"""What a diagnosis found, as data and as text."""

import dataclasses
import math
from collections.abc import Callable, Hashable, Iterable
from typing import Any, NamedTuple

import torch

from ep_comm.data.printable import printable
from ep_comm.diff.coverage import Coverage, is_enough
from ep_comm.diff.files import STAGES, job_rank
from ep_comm.diff.measure import norms

_MOST_FINDINGS, _MOST_REMARKS, _MOST_ROWS = 32, 20, 256
_MAP_SIZE = 64, 128
DONT_KNOW = "I don't know. No hypothesis explains the data."


class Cause(NamedTuple):
    name: str
    text: str


class Culprit(NamedTuple):
    """The expert that all bad rows pick."""

    expert: int
    rows: int
    """All that pick it on this rank."""
    is_one_copy: bool = False
    """The rows that its copies on other ranks served are right."""


@dataclasses.dataclass(frozen=True)
class Verdict:
    """The outcome of one check on one rank. `rows` numbers the rows of the tensors as the user knows them."""

    stage: str
    rank: int
    rows: torch.Tensor
    actual: torch.Tensor
    expected: torch.Tensor
    errors: torch.Tensor
    bad: torch.Tensor
    symptom: str
    """Completes "3 of 8 rows ..."."""
    explain: Callable[[], Cause | None]
    picks: torch.Tensor | None = None
    """For each row, the ids of the experts that serve it on this rank, and -1."""
    culprit: Culprit | None = None
    tolerance: torch.Tensor | float | None = None
    """What each row was allowed. None unless the columns are channels of the model."""

    def bad_columns(self) -> torch.Tensor:
        """Those that are off by more than the tolerance over the bad rows, or by far more in one of them."""
        if self.tolerance is None:
            return torch.zeros(0, dtype=torch.int64)
        actual, expected = self.actual[self.bad].double(), self.expected[self.bad].double()
        allowed = torch.as_tensor(self.tolerance).expand(len(self.bad))[self.bad, None]
        # An outlier's own rounding is large beside the row's RMS.
        sizes = expected.nan_to_num(0, 0, 0).abs()
        allowed = allowed * torch.maximum(sizes, norms(sizes)[:, None] / sizes.shape[1] ** 0.5)
        excess = torch.where(actual == expected, 0.0, (actual - expected).abs() / allowed).nan_to_num(math.inf)
        return ((excess.square().mean(dim=0) > 1) | (excess.amax(dim=0) > 3)).nonzero()[:, 0]


@dataclasses.dataclass(frozen=True)
class Finding:
    run: str
    step: int
    layer: int
    tag: int | str | None
    stage: str
    group: str
    rank: int
    rows: list[int]
    """The first of the bad rows of the batch or, in the input and output stages, of the bad tokens."""
    bad_rows: int
    checked_rows: int
    error: float
    symptom: str
    cause: str | None
    explanation: str | None
    """None if no hypothesis was tested, as after the first divergence, whose effects would mislead."""
    expert: int | None = None
    """The one expert that all the bad rows belong to."""
    expert_rows: int | None = None
    one_copy: bool = False
    columns: list[int] = dataclasses.field(default_factory=list)
    """The first of the wrong columns of the bad rows."""
    bad_columns: int = 0
    checked_columns: int = 0

    @property
    def owner(self) -> str:
        """Says whose the bad rows are, if `expert` is known."""
        whose = f"rank {self.rank}'s copy of expert {self.expert}" if self.one_copy else f"expert {self.expert}"
        share = f"{self.bad_rows} of its {self.expert_rows} here"
        return f"The bad rows all belong to {whose} ({share})." + " Its other copies are right." * self.one_copy


@dataclasses.dataclass
class Cell:
    """One rank and layer, over all steps."""

    error: float = 0.0
    first_bad: tuple[int, str] | None = None


@dataclasses.dataclass(frozen=True)
class ErrorMap:
    """|actual - expected| over the row's RMS. Each cell is the worst of a tile of rows and columns."""

    cells: list[list[float]]
    first_rows: list[int]
    tile: tuple[int, int]

    @classmethod
    def of(cls, verdict: Verdict) -> "ErrorMap":
        actual, expected = verdict.actual.double(), verdict.expected.double()
        scale = norms(expected.nan_to_num(0, 0, 0))[:, None] / expected.shape[1] ** 0.5
        errors = torch.where(actual == expected, 0.0, (actual - expected).abs() / scale).nan_to_num(math.inf, math.inf)
        height, width = (-(-size // most) for size, most in zip(errors.shape, _MAP_SIZE, strict=True))
        pooled = torch.nn.functional.max_pool2d(errors[None], (height, width), ceil_mode=True)[0]
        return cls(pooled.tolist(), verdict.rows[::height].tolist(), (height, width))


class Remarks:
    """Messages of one kind are counted, not repeated, so that a long recording costs no memory."""

    def __init__(self) -> None:
        self._kinds: dict[bool, dict[Hashable, list[Any]]] = {True: {}, False: {}}

    def _add(self, is_damage: bool, kind: Hashable, message: str) -> None:
        kinds = self._kinds[is_damage]
        kinds.setdefault(kind if kind in kinds or len(kinds) < _MOST_REMARKS else "others", [message, 0])[1] += 1

    def damage(self, kind: Hashable, message: str) -> None:
        self._add(True, kind, message)

    def note(self, kind: Hashable, message: str) -> None:
        self._add(False, kind, message)

    def listed(self, is_damage: bool) -> list[str]:
        counted = self._kinds[is_damage].values()
        return [message + (f" (and {count - 1} more like it)" if count > 1 else "") for message, count in counted]


class Diagnosis:
    def __init__(self, runs: list[str], is_exact: bool = False) -> None:
        self.runs, self.is_exact = runs, is_exact
        self.coverage: list[Coverage] = []
        """Of each run, if there are two."""
        self.findings: list[Finding] = []
        """In order of step and layer. Only the first few are kept."""
        self.finding_count = self.calls = 0
        self.checked_rows: dict[str, int] = {}
        self.cells: dict[tuple[str, str, int], dict[int, Cell]] = {}
        self.error_map: ErrorMap | None = None
        self.remarks = Remarks()
        self._first_columns = ""

    def add(self, check: str, place: tuple[str, int, int, str], tag: int | str | None, verdict: Verdict) -> None:
        run, step, layer, group = place
        self.checked_rows[check] = self.checked_rows.get(check, 0) + len(verdict.rows)
        cell = self.cells.setdefault((run, group, verdict.rank), {}).setdefault(layer, Cell())
        cell.error = max(cell.error, verdict.errors.max().item() if len(verdict.rows) else 0.0)
        if not verdict.bad.any():
            return
        cell.first_bad = cell.first_bad or (step, verdict.stage)
        self.finding_count += 1
        if len(self.findings) >= _MOST_FINDINGS:
            return
        cause = explanation = None
        if not self.findings:
            self.error_map = ErrorMap.of(verdict)
        if not self.findings or (self.findings[0].step, self.findings[0].layer) == (step, layer):
            cause, explanation = verdict.explain() or (None, DONT_KNOW)
        # A step may have too few rows to tell, or stale ones from before the recording.
        elif self.named is None and _spot(self.findings[0]) == (run, layer, verdict.stage, group, verdict.rank):
            cause, explanation = verdict.explain() or (None, DONT_KNOW)
        rows, worst = verdict.rows[verdict.bad], verdict.errors[verdict.bad].max().item()
        where = run, step, layer, tag, verdict.stage, group, verdict.rank, rows[:_MOST_ROWS].tolist()
        what = len(rows), len(verdict.rows), worst, verdict.symptom, cause, explanation
        columns, width = verdict.bad_columns(), 0 if verdict.tolerance is None else verdict.actual.shape[1]
        finding = Finding(*where, *what, *(verdict.culprit or ()))
        if not self.findings:
            self._first_columns = spans(columns.tolist())
        self.findings.append(
            dataclasses.replace(
                finding, columns=columns[:_MOST_ROWS].tolist(), bad_columns=len(columns), checked_columns=width
            )
        )

    @property
    def first(self) -> Finding | None:
        return self.findings[0] if self.findings else None

    @property
    def named(self) -> Finding | None:
        """The first finding, or a later one of its layer, stage and rank, whichever first has a cause."""
        return next((one for one in self.findings if one.cause and _spot(one) == _spot(self.findings[0])), None)

    @property
    def damage(self) -> list[str]:
        return self.remarks.listed(is_damage=True)

    @property
    def notes(self) -> list[str]:
        return self.remarks.listed(is_damage=False)

    @property
    def ok(self) -> bool:
        return not self.findings and not self.damage and self.covers_enough

    @property
    def covers_enough(self) -> bool:
        return not self.coverage or is_enough(self.coverage)

    @property
    def has_groups(self) -> bool:
        return len({key[:2] for key in self.cells}) > len(self.runs)

    def to_json(self) -> dict[str, Any]:
        findings = [dataclasses.asdict(finding) for finding in self.findings]
        found = {"first": findings[0] if findings else None, "findings": findings, "finding_count": self.finding_count}
        scope = {"runs": self.runs, "calls": self.calls, "checked_rows": self.checked_rows}
        scope |= {"coverage": [dataclasses.asdict(run) for run in self.coverage], "covers_enough": self.covers_enough}
        return scope | found | {"damage": self.damage, "notes": self.notes}

    def headline(self) -> list[tuple[str, str]]:
        """Labelled lines about the first divergence, and about what was checked."""
        checked = ", ".join(f"{count:,} rows {check}" for check, count in self.checked_rows.items()) or "no rows"
        scope = [("Checked", f"{self.calls:,} layer call{'s' * (self.calls != 1)}: {checked}")]
        scope += [("Compared", "; ".join(map(_covered, self.coverage)))] * bool(self.coverage)
        first = self.first
        if first is None and not self.covers_enough:
            return [("Result", "inconclusive: too little of the two runs could be compared"), *scope]
        if first is None:
            result = "no divergence" + ", bit for bit" * self.is_exact + " in what could be read" * bool(self.damage)
            return [("Result", result), *scope]
        tag = f" ({first.tag})" if isinstance(first.tag, str) else ""
        where = f"step {first.step}, layer {first.layer}{tag}, stage {first.stage}, rank {first.rank}"
        where += f" of {first.group}" * self.has_groups
        if (in_job := job_rank(first.group, first.rank)) not in (None, first.rank):
            where += f" (rank {in_job} of the job)"
        where += f" in {first.run}" * (len(self.runs) > 1)
        named = self.named
        unit = "rows" if first.stage in STAGES[1:3] else "tokens"
        symptom = f"{first.bad_rows} of {first.checked_rows} {unit} {first.symptom}"
        columns = f"{self._first_columns} ({first.bad_columns} of {first.checked_columns})"
        return [
            ("First divergence", f"{where}, {unit} {spans(first.rows, first.bad_rows)}"),
            ("Symptom", f"{symptom} (worst relative error {first.error:.2g})"),
            *([("Columns", columns)] * bool(first.columns)),
            *([] if first.expert is None else [("Expert", first.owner)]),
            ("Cause", first.explanation or DONT_KNOW),
            *([(f"Cause at step {named.step}", named.explanation or "")] if named and named is not first else []),
            *scope,
        ]

    def table(self) -> list[list[str]]:
        """The findings, under a header."""
        names = ["run"] * (len(self.runs) > 1) + ["step", "layer", "stage"] + ["group"] * self.has_groups + ["rank"]
        rows = [[*names, "bad rows", "error", "cause"]]
        for finding in self.findings:
            cause = finding.cause or ("unknown" if finding.explanation else "")
            figures = f"{finding.bad_rows}/{finding.checked_rows}", f"{finding.error:.2g}", cause
            rows.append([*(str(getattr(finding, name)) for name in names), *figures])
        return rows

    @property
    def text(self) -> str:
        lines = [f"{label}: {text}" for label, text in self.headline()]
        if self.findings:
            table = self.table()[:13]
            lines += ["", *align(table)]
            if self.finding_count >= len(table):
                lines.append(f"... and {self.finding_count - len(table) + 1} more")
        remarks = [f"Damage: {text}" for text in self.damage] + [f"Note: {text}" for text in self.notes]
        return "\n".join(map(printable, lines + [""] * bool(remarks) + remarks))


def _spot(finding: Finding) -> tuple[str, int, str, str, int]:
    return finding.run, finding.layer, finding.stage, finding.group, finding.rank


def _covered(run: Coverage) -> str:
    text = f"{run.compared:,} of {run.tokens:,} tokens of {run.run} ({100 * run.compared // max(run.tokens, 1)}%)"
    return text + f", after {run.warm_up_steps} warm-up step{'s' * (run.warm_up_steps > 1)}" * bool(run.warm_up_steps)


def align(table: list[list[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in table]


def spans(numbers: Iterable[int], total: int | None = None) -> str:
    """The first few runs of rising numbers, as in "0-3, 7"."""
    runs: list[list[int]] = []
    for number in numbers:
        if runs and runs[-1][1] == number - 1:
            runs[-1][1] = number
        else:
            runs.append([number, number])
    shown = sum(last - first + 1 for first, last in runs[:6])
    words = [str(first) if first == last else f"{first}-{last}" for first, last in runs[:6]]
    return ", ".join(words + ["..."] * (len(runs) > 6 or shown < (total or 0)))
