"""`ep-comm diff`: find the first divergence in a recording, or between two."""

from pathlib import Path
from typing import Annotated

import typer

from ep_comm.cli.launching import JsonOption, Report, run_command
from ep_comm.cli.output_file import ForceOption, OutputFile
from ep_comm.data.errors import ArgumentError
from ep_comm.diff import page
from ep_comm.diff.diagnosis import diagnose
from ep_comm.diff.writing import OWNER_ONLY


def diff(
    run: Annotated[str, typer.Argument(help="A folder that ep_comm.record or EP_COMM_RECORD wrote.")],
    other: Annotated[str | None, typer.Argument(help="A second run, to be judged against the first.")] = None,
    model: Annotated[
        str | None, typer.Option(help="A checkpoint folder or hub id, to check the experts in fp32.")
    ] = None,
    tolerance: Annotated[
        float, typer.Option(help="Allow the experts, and two runs, at least this relative error in a row.")
    ] = 0.0,
    exact: Annotated[bool, typer.Option("--exact", help="Two runs must agree bit for bit.")] = False,
    html: Annotated[Path | None, typer.Option(help="Also write the report to this file, as one web page.")] = None,
    force: ForceOption = False,
    as_json: JsonOption = False,
) -> None:
    """Say which step, layer, stage and rank of a recorded run went wrong first, and why."""

    def work() -> Report:
        if force and html is None:
            raise ArgumentError("--force needs --html")
        # The page shows errors element by element, which tell of the activations.
        file = None if html is None else OutputFile(html, force, OWNER_ONLY)
        if file is not None:
            file.check()
        diagnosis = diagnose(run, other, model=model, tolerance=tolerance, exact=exact)
        if file is not None:
            file.write(page.render(diagnosis).encode())
        return Report(diagnosis.ok, diagnosis.to_json(), lambda console: console.print(diagnosis.text, soft_wrap=True))

    run_command(work, as_json)
