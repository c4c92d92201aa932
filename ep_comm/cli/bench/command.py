"""`ep-comm bench`: how long prepare and finalize take here, for each transport, format and token count."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Annotated, Any

import torch
import typer
from rich.console import Console
from rich.table import Table

from ep_comm.cli import launching
from ep_comm.cli.arrangement import (
    AlignmentOption,
    Arrangement,
    ExactOption,
    LayoutOption,
    UnweightedOption,
    arrangements,
)
from ep_comm.cli.bench.experts import ExpertsRequest, bench_experts, show_experts
from ep_comm.cli.bench.round_trip import OurExchange, RoundTrip, WrongAnswer, make_tokens, rounds_for
from ep_comm.cli.bench.timing import Team
from ep_comm.cli.host_memory import check_fits
from ep_comm.cli.launching import Report, World, choices
from ep_comm.cli.verify.layer import WEIGHT_FORMATS
from ep_comm.data.config import TRANSPORTS, Config
from ep_comm.data.errors import ArgumentError, UnavailableError
from ep_comm.data.formats import FORMATS, check_format
from ep_comm.data.printable import printable
from ep_comm.experts.loops import LOOPS
from ep_comm.ranks.launchers import detect_launcher

_Row = dict[str, Any]


@dataclasses.dataclass(frozen=True)
class _Defaults:
    shape: dict[str, Any]
    tokens: tuple[int, ...]
    repeats: int


_ON_GPU = _Defaults({"hidden_size": 7168, "num_experts": 256, "top_k": 8}, (1, 16, 128, 2048), 7)
_ON_CPU = _Defaults({"hidden_size": 256, "num_experts": 8, "top_k": 2}, (1, 16), 3)


@dataclasses.dataclass(frozen=True)
class _Request:
    """Empty fields take their defaults, which depend on the device."""

    transports: tuple[str, ...]
    formats: tuple[str, ...]
    arrangements: tuple[Arrangement, ...]
    tokens: tuple[int, ...]
    shape: dict[str, int]
    model: str | None
    repeats: int | None


def _counts(given: Sequence[str] | None) -> tuple[int, ...]:
    words = [word.strip() for text in given or () for word in text.split(",")]
    if not all(word.isdecimal() and int(word) > 0 for word in words):
        raise ArgumentError(f"--tokens takes positive integers, such as 1,16,128, not {','.join(words)!r}")
    return tuple(dict.fromkeys(map(int, words)))


def _caveat(world: World) -> str | None:
    if world.device.type == "cpu":
        return (
            "These are CPU times: one_sided and two_sided run in Triton's interpreter. "
            "They say nothing about speed on a GPU."
        )
    if world.virtual:
        return "Virtual ranks share one GPU's memory, so these times measure that memory and launch cost, not NVLink."
    return None


def _measure(world: World, config: Config, transport: str, request: _Request) -> Iterator[_Row]:
    assert request.repeats is not None
    team = Team(world.size, world.device, world.virtual, world.islands)
    with team.drivers(config, transport) as (comms, best, eager):
        for arrangement in request.arrangements:
            for comm in comms.values():
                comm.warm_up(request.formats, **arrangement.for_warm_up)
            exchanges = {rank: OurExchange(comm, arrangement) for rank, comm in comms.items()}
            for format, count in itertools.product(request.formats, request.tokens):
                name = f"{transport}, {arrangement.beside(format)}"
                world.say(f"timing {name}, {launching.counted(count, 'token')} a rank")
                case = {"transport": transport, "format": format, "tokens": count} | dataclasses.asdict(arrangement)
                if reason := _too_large(world, config, arrangement, count):
                    yield case | {"skipped": f"{name}, {count} tokens: {reason}"}
                    continue
                tokens = make_tokens(config, team, count, format)
                trip = RoundTrip(config, team, eager if arrangement.exact else best, exchanges, tokens)
                try:
                    yield case | dataclasses.asdict(trip.measure(rounds_for(count), request.repeats))
                except WrongAnswer as error:
                    yield case | {"failed": str(error)}
                del trip


def _too_large(world: World, config: Config, arrangement: Arrangement, count: int) -> str | None:
    """One-pick batches are sized for the worst case, which at prefill sizes no GPU holds."""
    if arrangement.layout == "rows" or arrangement.exact or world.device.type != "cuda":
        return None
    slots = math.ceil(config.num_experts / world.size)
    rows = world.size * count * (slots if arrangement.layout == "masked" else min(slots, config.top_k))
    # Each rank holds two batches and a partial. The check of one rank at a time adds three copies in fp32.
    needed = rows * config.hidden_size * (3 * config.dtype.itemsize * (world.size if world.virtual else 1) + 12)
    if needed < min(world.gather(torch.cuda.get_device_properties(world.device).total_memory)) * 3 // 4:
        return None
    return f"it would take {needed / 2**30:,.0f} GiB; at this size use --layout sorted --exact"


def _config(request: _Request, defaults: _Defaults) -> Config:
    settings: dict[str, Any] = request.shape | {"max_tokens_per_rank": max(request.tokens or defaults.tokens)}
    config = (
        Config(**(defaults.shape | settings)) if request.model is None else Config.from_model(request.model, **settings)
    )
    if config.top_k > config.num_experts:
        raise ArgumentError(f"a token can't pick {config.top_k} different experts out of {config.num_experts}")
    if defaults is _ON_CPU:
        check_fits(4 * config.max_tokens_per_rank * (2 * config.hidden_size + config.num_experts), "a rank's tokens")
    return config


def _bench(world: World, request: _Request) -> dict[str, Any]:
    if world.mode == "shared_gpu":
        raise ArgumentError(
            f"can't time {world.description}: processes take turns on a GPU, so the figures would mean nothing. "
            "Give each rank its own GPU, or run `ep-comm bench --virtual` with no launcher"
        )
    defaults = _ON_GPU if world.device.type == "cuda" else _ON_CPU
    tokens, formats = request.tokens or defaults.tokens, request.formats or ("none",)
    config = world.from_first(functools.partial(_config, request, defaults))
    for format in formats:
        check_format(format, config.hidden_size, world.device)
    rows: list[_Row] = []
    request = dataclasses.replace(request, formats=formats, tokens=tokens, repeats=request.repeats or defaults.repeats)
    for transport in request.transports or TRANSPORTS:
        try:
            rows += _measure(world, config, transport, request)
        except UnavailableError as error:
            if request.transports:
                raise
            rows.append({"transport": transport, "skipped": str(error)})
        torch.cuda.empty_cache()
    if all("skipped" in row for row in rows):
        raise UnavailableError("; ".join(row["skipped"] for row in rows))
    shape = {name: getattr(config, name) for name in defaults.shape} | {"dtype": str(config.dtype).split(".")[1]}
    return world.facts() | {"caveat": _caveat(world), "shape": shape, "tokens": list(tokens), "results": rows}


def _names(row: _Row) -> tuple[str, str]:
    return row["transport"], Arrangement.of(row).beside(row["format"])


def _show(data: dict[str, Any], console: Console) -> None:
    console.print(data["description"])
    console.print("hidden size {hidden_size}, top-{top_k} of {num_experts}, {dtype}".format(**data["shape"]))
    table = Table("transport", "format", title="prepare + finalize in µs, by tokens per rank", box=None)
    for count in data["tokens"]:
        table.add_column(str(count), justify="right")
    table.add_column("timed with")
    cases = [row for row in data["results"] if "tokens" in row]
    for names, group in itertools.groupby(cases, _names):
        rows = list(group)
        cells = [
            "WRONG" if "failed" in row else "-" if "skipped" in row else f"{row['median_us']:,.1f}" for row in rows
        ]
        table.add_row(*names, *cells, next((row["method"] for row in rows if "method" in row), ""))
    console.print(table)
    for row in data["results"]:
        if "skipped" in row:
            console.print(f"skipped: {printable(row['skipped'])}")
        elif "failed" in row:
            console.print(f"{', '.join(_names(row))}, {row['tokens']} tokens: {row['failed']}")
    if data["caveat"]:
        console.print(data["caveat"])


def _start(request: _Request, ranks: int | None, virtual: bool, device: str | None, islands: int) -> Report:
    default_ranks = 2 * islands
    # Counting GPUs doesn't start CUDA, which must first read the settings for virtual ranks.
    gpus = 0 if device == "cpu" or detect_launcher() else torch.cuda.device_count()
    if gpus:
        virtual = virtual or (ranks or 2) > gpus
        default_ranks = 8 if virtual else gpus
    data = launching.launch(
        _bench,
        request,
        ranks=ranks,
        virtual=virtual,
        device=device,
        default_ranks=default_ranks,
        islands=islands,
        check=lambda _: _config(request, _ON_GPU if gpus else _ON_CPU),
    )
    return Report(not any("failed" in row for row in data["results"]), data, functools.partial(_show, data))


def _start_experts(request: ExpertsRequest, device: str | None) -> Report:
    if request.weights not in WEIGHT_FORMATS:
        raise ArgumentError(f"--weights can't be {request.weights!r}; the choices are {', '.join(WEIGHT_FORMATS)}")
    if launcher := detect_launcher():
        raise ArgumentError(f"--weights times one rank's experts, so it can't run under {launcher}")
    data = launching.launch(bench_experts, request, ranks=1, virtual=True, device=device)
    return Report(not any("failed" in row for row in data["results"]), data, functools.partial(show_experts, data))


def _refuse(given: dict[str, object], why: str) -> None:
    if flags := [flag for flag, is_given in given.items() if is_given]:
        raise ArgumentError(f"leave out {', '.join(flags)}: {why}")


def _list_option(*names: str, help: str) -> Any:
    return typer.Option(*names, help=f"{help} Repeat it, or separate values with commas.")


def bench(
    ranks: launching.RanksOption = None,
    virtual: launching.VirtualOption = False,
    device: launching.DeviceOption = None,
    transports: Annotated[
        list[str] | None,
        _list_option("--transport", "--transports", help=f"{', '.join(TRANSPORTS)}. By default all available."),
    ] = None,
    formats: Annotated[
        list[str] | None, _list_option("--format", "--formats", help=f"{', '.join(FORMATS)}. By default none.")
    ] = None,
    tokens: Annotated[
        list[str] | None, _list_option("--tokens", help="Tokens per rank. On a GPU, 1,16,128,2048 by default.")
    ] = None,
    model: Annotated[str | None, typer.Option(metavar="ID_OR_DIR", help="Take the shape from a config.json.")] = None,
    hidden: Annotated[int | None, typer.Option(help="The hidden size. On a GPU, 7168 by default.")] = None,
    experts: Annotated[
        int | None, typer.Option(help="The number of experts. On a GPU, 256, or 32 with --weights.")
    ] = None,
    top_k: Annotated[int | None, typer.Option(help="Picks per token. On a GPU, 8 by default.")] = None,
    repeats: Annotated[
        int | None, typer.Option(min=1, max=10_000, help="Samples behind each median. On a GPU, 7.")
    ] = None,
    weights: Annotated[
        str | None, typer.Option(help=f"Time one rank's experts instead, with weights in: {', '.join(WEIGHT_FORMATS)}.")
    ] = None,
    loops: Annotated[
        list[str] | None, _list_option("--loop", "--loops", help=f"With --weights: {', '.join(LOOPS)}.")
    ] = None,
    intermediate: Annotated[
        int | None, typer.Option(min=1, help="With --weights: the intermediate size. On a GPU, 2048 by default.")
    ] = None,
    layout: LayoutOption = None,
    alignment: AlignmentOption = 1,
    exact: ExactOption = False,
    unweighted: UnweightedOption = False,
    islands: launching.IslandsOption = 1,
    as_json: launching.JsonOption = False,
) -> None:
    """Time prepare + finalize, with no experts between them, on outputs that were checked first.

    Each rank gets a GPU if there are enough. Otherwise the ranks are virtual, on one GPU, and 8 by default.
    With --weights, it times one rank's experts instead, on each --loop.
    """

    def work() -> Report:
        sizes = {"hidden_size": hidden, "num_experts": experts, "top_k": top_k}
        shape = {name: size for name, size in (sizes | {"intermediate_size": intermediate}).items() if size is not None}
        named, ways = choices("--format", formats, FORMATS), arrangements(layout, alignment, exact, unweighted)
        if weights is not None:
            given = {"--ranks": ranks is not None, "--virtual": virtual, "--transport": transports, "--layout": layout}
            _refuse(given | {"--exact": exact, "--islands": islands > 1}, "--weights times one rank's experts alone")
            own = ExpertsRequest(
                weights, choices("--loop", loops, LOOPS), named, _counts(tokens), shape, model, repeats
            )
            return _start_experts(own, device)
        _refuse({"--loop": loops, "--intermediate": intermediate}, "no experts run without --weights")
        request = _Request(
            choices("--transport", transports, TRANSPORTS), named, ways, _counts(tokens), shape, model, repeats
        )
        return _start(request, ranks, virtual, device, islands)

    launching.run_command(work, as_json)
