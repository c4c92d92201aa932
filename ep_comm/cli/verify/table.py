"""verify's result, for people."""

import math

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from ep_comm.cli.arrangement import Arrangement
from ep_comm.cli.launching import counted
from ep_comm.cli.verify.run import Result
from ep_comm.data.formats import FORMATS
from ep_comm.data.printable import printable

_MOST_RANK_COLUMNS, _MOST_RANKS_EXPLAINED = 8, 4
_STAGES = ("fault", "rows", "experts", "output")


def show(result: Result, console: Console) -> None:
    def say(text: str, style: str | None = None) -> None:
        console.print(text, style=style, soft_wrap=True)

    cases = result["cases"]
    for line in _heading(result):
        say(printable(line))
    console.print(_table(cases))
    say("rows: what arrived, against what was sent, bit for bit. experts: the worst partial sum of any rank.")
    say("rank N: its worst output row. Errors are relative L2, against fp32 on the same quantized values.")
    say("quantization: what the format itself costs against unquantized activations (RMS over tokens; not judged).")
    for rounded in dict.fromkeys(case["intermediate_format"] for case in cases):
        if rounded != "none":
            formats = dict.fromkeys(case["format"] for case in cases if case["intermediate_format"] == rounded)
            say(f"With {', '.join(formats)}, the experts round to {rounded} between their GEMMs: the limit allows it.")
    for loops in dict.fromkeys(case["runs_on"] for case in cases):
        if loops is not None:
            formats = dict.fromkeys(case["format"] for case in cases if case["runs_on"] == loops)
            say(f"With {', '.join(formats)}, the experts run on {loops}.")
    for reason in result["not_run"]:
        say(f"Not run: {printable(reason)}", "yellow")
    failed = [case for case in cases if not case["ok"]]
    for case in failed:
        say(f"\n{case['transport']} with {Arrangement.of(case).beside(case['format'])} failed:", "red")
        for line in _first_problems(case) + (case["diagnosis"]["text"].splitlines() if case["diagnosis"] else []):
            say(f"  {printable(line)}")
    verdict = f"FAILED: {len(failed)} of {len(cases)}" if failed else f"OK: {len(cases)} of {len(cases)}"
    say(f"\n{verdict} cases {'failed' if failed else 'passed'} in {result['seconds']} s", "red" if failed else "green")


def _heading(result: Result) -> list[str]:
    world, layer, cases = result["world"], result["layer"], result["cases"]
    source = "random" if layer["model"] is None else f"{layer['model']} layer {layer['layer']}"
    rounded = "" if layer["weights"] == "none" else f", weights rounded to {layer['weights']}"
    counts = ", then ".join(str(list(step)) for step in result["tokens"]["counts"])
    backend = result["backend"] + (f", {result['kernels']}" if result["backend"] == "triton" else "")
    if len(result["backend_formats"]) < len(FORMATS):
        backend += f" (with these weights it takes only {', '.join(result['backend_formats'])})"
    paths = {}
    for case in cases:
        chosen = "" if case["transport_reason"] == "requested" else f"; auto chose it: {case['transport_reason']}"
        islands = f", {counted(case['islands'], 'island')}" * (case["transport"] == "two_level")
        paths[case["transport"]] = f"{case['transport']} ({case['engine']}{islands}{chosen})"
    return [
        f"ranks:      {world['description']}" + (f", as EP {world['ep']} x TP {world['tp']}" * (world["tp"] > 1)),
        f"layer:      {source}{rounded}; hidden {layer['hidden_size']}, intermediate {layer['intermediate_size']}, "
        f"top-{layer['top_k']} of {layer['num_experts']}, {layer['dtype']}",
        f"tokens:     {result['tokens']['source']}; {counts}; the second step has padding",
        f"experts:    {backend}",
        f"transports: {', '.join(paths.values())}",
    ]


def _table(cases: list[Result]) -> Table:
    size = len(cases[0]["ranks"])
    width = math.ceil(size / _MOST_RANK_COLUMNS)
    spans = [range(start, min(start + width, size)) for start in range(0, size, width)]
    names = [f"rank {span[0]}" if len(span) == 1 else f"{span[0]}-{span[-1]}" for span in spans]
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    for name in ("transport", "format", "rows", "experts", *names, "limit", "quantization", ""):
        table.add_column(name, overflow="fold")
    for case in cases:
        ranks, limit = case["ranks"], case["tolerance"]
        exact = [rank["rows_exact"] for rank in ranks]
        table.add_row(
            case["transport"],
            Arrangement.of(case).beside(case["format"]),
            Text("WRONG", "red") if False in exact else "exact" if all(exact) else "-",
            _worst([rank["experts_error"] for rank in ranks], limit),
            *(_worst([ranks[rank]["output_error"] for rank in span], limit) for span in spans),
            f"{limit:.1e}",
            f"{case['quantization_error']:.1e}",
            Text("ok", "green") if case["ok"] else Text("FAILED", "red"),
        )
    return table


def _worst(errors: list[float], limit: float) -> Text:
    if any(map(math.isnan, errors)):
        return Text("-")
    return Text(f"{max(errors):.1e}", "red" if max(errors) > limit else "")


def _first_problems(case: Result) -> list[str]:
    """The earliest stage of the earliest step that went wrong. What follows it is a consequence."""
    found = [(problem, rank["rank"]) for rank in case["ranks"] for problem in rank["problems"]]
    step, stage = min((problem["step"], _STAGES.index(problem["stage"])) for problem, _ in found)
    lines = [
        f"rank {rank}, step {step}, {problem['stage']}: {problem['message']}"
        for problem, rank in found
        if (problem["step"], problem["stage"]) == (step, _STAGES[stage])
    ]
    more = len(lines) - _MOST_RANKS_EXPLAINED
    return lines[:_MOST_RANKS_EXPLAINED] + [f"and {counted(more, 'more rank')}"] * (more > 0)
