"""The `ep-comm` command. Its commands and flags are public; this package's Python names are private."""

import typer

from ep_comm.cli.bench.command import bench
from ep_comm.cli.diff import diff
from ep_comm.cli.doctor import doctor
from ep_comm.cli.verify.command import verify

__all__: list[str] = []

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
app.command()(verify)
app.command()(bench)
app.command()(diff)
app.command()(doctor)


@app.callback()
def _about() -> None:
    """Check, time and debug expert-parallel MoE layers."""


def main() -> None:
    app(prog_name="ep-comm")
