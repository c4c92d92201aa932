"""`ep-comm verify`: transports x formats across ranks, against an fp32 reference."""

import functools
from pathlib import Path
from typing import Annotated

from typer import Option

from ep_comm.cli.arrangement import AlignmentOption, ExactOption, LayoutOption, UnweightedOption, arrangements
from ep_comm.cli.launching import (
    DeviceOption,
    IslandsOption,
    JsonOption,
    RanksOption,
    Report,
    VirtualOption,
    choices,
    launch,
    run_command,
)
from ep_comm.cli.output_file import ForceOption, OutputFile
from ep_comm.cli.verify.layer import WEIGHT_FORMATS
from ep_comm.cli.verify.options import DTYPES, Options, check_before_start
from ep_comm.cli.verify.run import run_all
from ep_comm.cli.verify.table import show
from ep_comm.data.config import TRANSPORTS
from ep_comm.data.errors import ArgumentError
from ep_comm.data.formats import FORMATS
from ep_comm.diff.writing import OWNER_ONLY
from ep_comm.experts.loops import LOOPS

_LIST = "Repeat it, or separate names with commas."
_real = functools.partial(Option, rich_help_panel="A real layer")
_random = functools.partial(Option, min=1, rich_help_panel="A random layer (the default)")


def verify(
    ranks: RanksOption = None,
    virtual: VirtualOption = False,
    device: DeviceOption = None,
    transport: Annotated[
        list[str] | None,
        Option("--transport", "--transports", help=f"auto, {', '.join(TRANSPORTS)}. By default all available. {_LIST}"),
    ] = None,
    format: Annotated[
        list[str] | None,
        Option("--format", "--formats", help=f"{', '.join(FORMATS)}. By default all that the backend takes. {_LIST}"),
    ] = None,
    weights: Annotated[str, Option(help=f"Round float weights to: {', '.join(WEIGHT_FORMATS)}.")] = "none",
    backend: Annotated[str, Option(help="The experts' backend: auto, torch, triton, cutlass or flashinfer.")] = "auto",
    loop: Annotated[str, Option(help=f"The main loop of the triton backend: {', '.join(LOOPS)}.")] = "auto",
    tp: Annotated[int, Option(min=1, help="Split each expert between this many of the ranks.")] = 1,
    dtype: Annotated[str | None, Option(help=f"{', '.join(DTYPES)}. By default the model's, or bfloat16.")] = None,
    tokens: Annotated[int | None, Option(min=1, help="The largest token count of a rank.")] = None,
    timeout: Annotated[float, Option(help="The seconds that a rank waits for another in a step.")] = 60.0,
    model: Annotated[str | None, _real(metavar="ID_OR_DIR", help="Use this model's weights and routing.")] = None,
    layer: Annotated[int, _real(min=0, help="Which of the model's layers.")] = 0,
    text: Annotated[Path | None, _real(help="Run the model on this file instead of the built-in text.")] = None,
    inputs: Annotated[Path | None, _real(help="Take x, topk_ids and topk_weights from this safetensors file.")] = None,
    save_inputs: Annotated[Path | None, _real(help="Write the tokens to this file, for --inputs.")] = None,
    force: ForceOption = False,
    hidden: Annotated[int | None, _random(help="The hidden size.")] = None,
    intermediate: Annotated[int | None, _random(help="An expert's intermediate size.")] = None,
    experts: Annotated[int | None, _random(help="The number of experts.")] = None,
    top_k: Annotated[int | None, _random(help="The experts that a token picks.")] = None,
    seed: Annotated[int, _random(min=0, max=2**32, help="Seeds the weights and the tokens.")] = 0,
    layout: LayoutOption = None,
    alignment: AlignmentOption = 1,
    exact: ExactOption = False,
    unweighted: UnweightedOption = False,
    islands: IslandsOption = 1,
    as_json: JsonOption = False,
) -> None:
    """Run a MoE layer on each transport in each format, and compare every rank with an fp32 reference.

    With no launcher around it, it starts 2 ranks. Exits with 1 if it finds a fault, and with 2 if it can't run.
    """

    def work() -> Report:
        if force and save_inputs is None:
            raise ArgumentError("--force needs --save-inputs")
        sizes = {"hidden_size": hidden, "intermediate_size": intermediate, "num_experts": experts, "top_k": top_k}
        options = Options(
            transports=choices("--transport", transport, ("auto", *TRANSPORTS)),
            formats=choices("--format", format, FORMATS),
            arrangements=arrangements(layout, alignment, exact, unweighted),
            weights=weights,
            backend=backend,
            loop=loop,
            tp=tp,
            model=model,
            layer=layer,
            text=text,
            inputs=inputs,
            save_inputs=None if save_inputs is None else OutputFile(save_inputs, force, OWNER_ONLY),
            sizes={name: size for name, size in sizes.items() if size is not None},
            dtype=dtype,
            tokens=tokens,
            seed=seed,
            timeout_s=timeout,
        )
        default, check = max(2, tp, 2 * islands), functools.partial(check_before_start, options, virtual, device)
        result = launch(
            run_all,
            options,
            ranks=ranks,
            virtual=virtual,
            device=device,
            default_ranks=default,
            islands=islands,
            check=check,
        )
        return Report(all(case["ok"] for case in result["cases"]), result, functools.partial(show, result))

    run_command(work, as_json)
