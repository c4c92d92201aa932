"""The command: its options, the plan of each layer, and the picture."""

import dataclasses
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import typer
from rich.console import Console
from rich.table import Table
from rich.text import Text

from ep_comm.cli.balance.recorded_load import RecordedLayer, read_layers
from ep_comm.cli.launching import JsonOption, Report, run_command
from ep_comm.cli.output_file import ForceOption, OutputFile
from ep_comm.data import placement as placements
from ep_comm.data.config import check_ranks
from ep_comm.data.errors import ArgumentError
from ep_comm.data.model.model_config import MOST_EXPERTS
from ep_comm.data.printable import printable
from ep_comm.diff.writing import ANYONE
from ep_comm.planner import balance as planner

_BARS = "▁▂▃▄▅▆▇█"
_MOST_BARS = 48


@dataclasses.dataclass(frozen=True)
class LayerPlan:
    layer: int
    load: list[int]
    now_from: str
    """Either "recorded", or "linear" where the recording has another number of ranks."""
    now: np.ndarray
    planned: np.ndarray
    moved: int
    table: list[list[int]]

    @classmethod
    def of(
        cls, number: int, layer: RecordedLayer, ranks: int, slots: int, islands: list[list[int]] | None
    ) -> "LayerPlan":
        load, recorded = layer.load, layer.placement(ranks)
        current = recorded or placements.resolve("linear", len(load), ranks)
        table = planner.balance(load, ranks, slots, recorded, islands=islands)
        moved = sum(len(set(new) - set(old)) for old, new in zip(current, table, strict=True))
        now, planned = (planner.rank_loads(load, each) for each in (current, table))
        return cls(number, load, "recorded" if recorded else "linear", now, planned, moved, table)

    def to_json(self) -> dict[str, Any]:
        now, planned = (
            {"imbalance": planner.imbalance(loads), "rank_load": loads.tolist()} for loads in (self.now, self.planned)
        )
        return {
            "layer": self.layer,
            "load": self.load,
            "now": now | {"placement": self.now_from},
            "planned": planned | {"moved": self.moved},
            "table": self.table,
        }


def _bars(loads: np.ndarray, top: float) -> Text:
    """A bar for each rank, or for the busiest of a few neighbours if there are many."""
    shares = loads / (loads.mean() or 1)
    bars = Text()
    for share in map(max, np.array_split(shares, min(len(shares), _MOST_BARS))):
        bars.append(_BARS[round(share / top * (len(_BARS) - 1))], "red" if share > 1.1 else "green")
    return bars


def _show(console: Console, plans: Sequence[LayerPlan], notes: Sequence[str], out: Path) -> None:
    figures = np.array([[planner.imbalance(plan.now), planner.imbalance(plan.planned)] for plan in plans])
    top = max(2.0, figures.max())
    table = Table("layer", "picks", "now", "by rank", "planned", "by rank", "moved", box=None)
    for plan, (now, planned) in zip(plans, figures, strict=True):
        drawn = (f"{now:.2f}", _bars(plan.now, top), f"{planned:.2f}", _bars(plan.planned, top))
        table.add_row(str(plan.layer), str(sum(plan.load)), *drawn, str(plan.moved))
    for column in table.columns:
        column.overflow = "fold"
    console.print(table)
    now, planned = figures.mean(axis=0)
    console.print(f"\nThe busiest rank has {now:.2f} times the mean load now, and {planned:.2f} under the plan.")
    console.print(f"A full bar is {top:.2f} times the mean. The tables are in {printable(str(out))}.", soft_wrap=True)
    for note in notes:
        console.print(f"Note: {printable(note)}.", soft_wrap=True)


def balance(
    recording: Annotated[str, typer.Argument(help="A folder that ep_comm.record or EP_COMM_RECORD wrote.")],
    ranks: Annotated[int, typer.Option(help="How many ranks to plan for.")],
    slots: Annotated[int, typer.Option(help="How many experts each rank holds.")],
    island_size: Annotated[
        int | None, typer.Option(help="Spread an expert's copies over islands of this many neighbouring ranks.")
    ] = None,
    out: Annotated[Path, typer.Option(help="Gets each layer's table, as JSON.")] = Path("placement.json"),
    force: ForceOption = False,
    experts: Annotated[
        int | None, typer.Option(min=1, max=MOST_EXPERTS, help="The experts of a layer, if the recording doesn't say.")
    ] = None,
    as_json: JsonOption = False,
) -> None:
    """Plan where each layer's experts should live, from the routing of a recorded run."""

    def work() -> Report:
        check_ranks(ranks)
        if island_size is not None and island_size < 1:
            raise ArgumentError(f"--island-size must be positive, not {island_size}")
        islands = None
        if island_size:
            islands = [list(range(ranks))[first : first + island_size] for first in range(0, ranks, island_size)]
        file = OutputFile(out, force, ANYONE)
        file.check()
        layers, notes = read_layers(recording, experts)
        plans = [LayerPlan.of(number, layer, ranks, slots, islands) for number, layer in layers.items()]
        if any(plan.now_from == "linear" for plan in plans):
            notes.append(f'where the recording has no placement on {ranks} ranks, "now" is the linear one')
        file.write(json.dumps({plan.layer: plan.table for plan in plans}).encode() + b"\n")
        data = {"ranks": ranks, "slots": slots, "out": str(out), "notes": notes}
        data["layers"] = [plan.to_json() for plan in plans]
        return Report(True, data, lambda console: _show(console, plans, notes, out))

    run_command(work, as_json)
