"""The `ep-comm` command. Its commands and flags are public; this package's Python names are private."""

from typing import Annotated

import typer

import ep_comm
from ep_comm.cli.balance.command import balance
from ep_comm.cli.bench.command import bench
from ep_comm.cli.diff import diff
from ep_comm.cli.doctor import doctor
from ep_comm.cli.launching import Command
from ep_comm.cli.verify.command import verify

__all__: list[str] = []

app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
app.command(cls=Command)(verify)
app.command(cls=Command)(bench)
app.command(cls=Command)(diff)
app.command(cls=Command)(doctor)
app.command(cls=Command)(balance)


def _print_version(asked: bool) -> None:
    if asked:
        print(f"ep-comm {ep_comm.__version__}")
        raise typer.Exit


@app.callback()
def _about(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version and exit.")
    ] = False,
) -> None:
    """Check, time and debug expert-parallel MoE layers."""


def main() -> None:
    app(prog_name="ep-comm")
