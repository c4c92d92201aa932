"""`ep-comm diff`: find the first divergence in a recording, or between two."""

from pathlib import Path
from typing import Annotated

import typer

from ep_comm.cli.launching import JsonOption, Report, run_command
from ep_comm.data.errors import ArgumentError
from ep_comm.diff import page
from ep_comm.diff.diagnosis import diagnose


def diff(
    run: Annotated[str, typer.Argument(help="A folder that ep_comm.record or EP_COMM_RECORD wrote.")],
    other: Annotated[str | None, typer.Argument(help="A second run, to be judged against the first.")] = None,
    model: Annotated[
        str | None, typer.Option(help="A checkpoint folder or hub id, to check the experts in fp32.")
    ] = None,
    tolerance: Annotated[
        float, typer.Option(help="Allow the experts, and two runs, at least this relative error in a row.")
    ] = 0.0,
    html: Annotated[Path | None, typer.Option(help="Also write the report to this file, as one web page.")] = None,
    as_json: JsonOption = False,
) -> None:
    """Say which step, layer, stage and rank of a recorded run went wrong first, and why."""

    def work() -> Report:
        diagnosis = diagnose(run, other, model=model, tolerance=tolerance)
        if html is not None:
            try:
                html.write_text(page.render(diagnosis), encoding="utf-8")
            except OSError as error:
                raise ArgumentError(f"can't write {html}: {error.strerror}") from None
        return Report(diagnosis.ok, diagnosis.to_json(), lambda console: console.print(diagnosis.text, soft_wrap=True))

    run_command(work, as_json)
