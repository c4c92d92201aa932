"""The flags of verify and bench that say how a batch is laid out."""

import dataclasses
from collections.abc import Sequence
from typing import Annotated, Any

import typer

from ep_comm.cli.launching import choices
from ep_comm.comm.planning import check_layout
from ep_comm.data.batch import LAYOUTS
from ep_comm.data.errors import ArgumentError

_PANEL = "The batch"
LayoutOption = Annotated[
    list[str] | None,
    typer.Option(
        "--layout",
        "--layouts",
        help=f"{', '.join(LAYOUTS)}. By default rows. Repeat it, or separate names with commas.",
        rich_help_panel=_PANEL,
    ),
]
AlignmentOption = Annotated[
    int, typer.Option("--alignment", help="Start each slot at a multiple of this row.", rich_help_panel=_PANEL)
]
ExactOption = Annotated[
    bool, typer.Option("--exact", help="Size rows and sorted batches to what arrives.", rich_help_panel=_PANEL)
]
UnweightedOption = Annotated[
    bool,
    typer.Option(
        "--unweighted",
        help="Leave the router weights of sorted and masked batches to finalize.",
        rich_help_panel=_PANEL,
    ),
]


@dataclasses.dataclass(frozen=True)
class Arrangement:
    """The arguments of `prepare` and `finalize` that depend on the batch's layout."""

    layout: str = "rows"
    alignment: int = 1
    exact: bool = False
    weighted: bool = True

    @property
    def for_prepare(self) -> dict[str, Any]:
        return {"layout": self.layout, "alignment": self.alignment, "exact": self.exact}

    @property
    def for_warm_up(self) -> dict[str, Any]:
        return {"layouts": [self.layout], "exact": self.exact}

    @classmethod
    def of(cls, case: dict[str, Any]) -> "Arrangement":
        """From a case of a report, which holds its fields."""
        return cls(*(case[field.name] for field in dataclasses.fields(cls)))

    def __str__(self) -> str:
        notes = [f"by {self.alignment}"] * (self.alignment > 1) + ["exact"] * self.exact
        return " ".join([self.layout, *notes, *["unweighted"] * (not self.weighted)])

    def beside(self, format: str) -> str:
        """Names a case, leaving out the usual arrangement."""
        return format if self == Arrangement() else f"{format} ({self})"


def arrangements(given: Sequence[str] | None, alignment: int, exact: bool, unweighted: bool) -> tuple[Arrangement, ...]:
    """One for each layout, with the flags that it can take. A flag that no layout takes is refused."""
    layouts = choices("--layout", given, LAYOUTS) or ("rows",)
    check_layout("sorted", alignment)
    for flag, is_given, takers in (
        ("--alignment", alignment != 1, ["sorted", "masked"]),
        ("--exact", exact, ["rows", "sorted"]),
        ("--unweighted", unweighted, ["sorted", "masked"]),
    ):
        if is_given and not set(takers) & set(layouts):
            raise ArgumentError(f"{flag} needs --layout {' or '.join(takers)}")
    return tuple(
        Arrangement(
            name, 1 if name == "rows" else alignment, exact and name != "masked", not unweighted or name == "rows"
        )
        for name in layouts
    )
