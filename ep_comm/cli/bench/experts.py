"""`ep-comm bench --weights`: how long one rank's experts take on each main loop, with no exchange."""

import dataclasses
import itertools
import statistics
from collections.abc import Iterator
from typing import Any

import torch
from rich.console import Console
from rich.table import Table

from ep_comm.cli.bench.round_trip import rounds_for
from ep_comm.cli.bench.timing import Driver, EagerDriver, GraphDriver
from ep_comm.cli.host_memory import check_fits
from ep_comm.cli.launching import World, counted
from ep_comm.cli.verify import checks
from ep_comm.cli.verify.layer import Layer
from ep_comm.cli.verify.reference import rounding_between
from ep_comm.data.batch import Batch
from ep_comm.data.config import Config
from ep_comm.data.errors import ArgumentError
from ep_comm.data.formats import check_format, encoding_of
from ep_comm.data.model.model_config import ModelShape, read_model_shape
from ep_comm.data.quantized import quantize
from ep_comm.data.weights import ExpertWeights
from ep_comm.diff.reference import reference_layer
from ep_comm.experts import Experts

_Row = dict[str, Any]
# The shape, the token counts and the repeats. On a GPU, the experts are one rank's share of DeepSeek-V3 on 8.
_DEFAULTS = {
    "cuda": (ModelShape(7168, 2048, 32, 8, torch.bfloat16), (1, 16, 128, 2048), 7),
    "cpu": (ModelShape(128, 64, 4, 2, torch.bfloat16), (1, 16), 3),
}
_DIFFERENT_EXPERTS, _ROUTINGS, _CHECKED_ROWS = 3, 4, 64
_GLOBAL_SCALE = 16.0


@dataclasses.dataclass(frozen=True)
class ExpertsRequest:
    """Empty fields take their defaults, which depend on the device."""

    weights: str
    loops: tuple[str, ...]
    formats: tuple[str, ...]
    tokens: tuple[int, ...]
    shape: dict[str, int]
    model: str | None
    repeats: int | None


def _shape(request: ExpertsRequest, default: ModelShape, most_tokens: int) -> ModelShape:
    shape = default if request.model is None else read_model_shape(request.model, None)
    shape = dataclasses.replace(shape, **request.shape)  # type: ignore[arg-type]
    Config(shape.hidden_size, shape.num_experts, shape.top_k, most_tokens, shape.dtype)  # Refuses sizes out of range.
    if shape.top_k > shape.num_experts:
        raise ArgumentError(f"a token can't pick {shape.top_k} different experts out of {shape.num_experts}")
    check_fits(4 * 3 * _DIFFERENT_EXPERTS * shape.intermediate_size * shape.hidden_size, "these experts")
    return shape


def _weights(shape: ModelShape, weight_format: str, device: torch.device) -> ExpertWeights:
    """Rounding is slow, so the slots hold copies of a few experts. Each copy has its own memory."""
    few = Layer(shape, None, 0, weight_format, 0).load(range(_DIFFERENT_EXPERTS), device=device)
    slots = torch.arange(shape.num_experts, device=device) % _DIFFERENT_EXPERTS
    return dataclasses.replace(few.map(lambda tensor: tensor[slots]), expert_ids=tuple(range(shape.num_experts)))


def _batches(shape: ModelShape, tokens: int, format: str, device: torch.device) -> list[Batch]:
    """Several routings in turn, so that a small batch doesn't find its weights in the cache."""
    on: dict[str, Any] = {"generator": torch.Generator(device).manual_seed(tokens), "device": device}
    x = torch.randn(tokens, shape.hidden_size, dtype=shape.dtype, **on)
    rows = quantize(x, format, _GLOBAL_SCALE if encoding_of(format).has_global_scale else None)
    shares, source = 0.1 + torch.rand(tokens, shape.top_k, **on), torch.zeros_like(x[:, :2], dtype=torch.int32)
    routings = (torch.rand(tokens, shape.num_experts, **on).topk(shape.top_k).indices.int() for _ in range(_ROUTINGS))
    output = torch.empty_like(x)
    return [Batch(rows, ids, shares, ids, source, output) for ids in routings]


def _what_is_wrong(experts: Experts, weights: ExpertWeights, batch: Batch) -> str | None:
    rows = slice(None, None, max(1, len(batch.local_ids) // _CHECKED_ROWS))
    intermediate = experts.link.intermediate_format(batch.activations.format)
    picks, between = (batch.local_ids[rows], batch.topk_weights[rows]), rounding_between(weights, intermediate)
    expected = reference_layer(batch.activations.dequantize()[rows], *picks, weights, between=between)
    errors = checks.row_errors(experts(batch)[rows], expected)
    wrong = checks.rows_beyond(errors, checks.tolerance(weights.dtype, intermediate))
    return wrong or (None if between is None else checks.rows_unlike_rounded(errors))


def _time(experts: Experts, batches: list[Batch], repeats: int) -> _Row:
    device, routings = experts.device, itertools.cycle(batches)
    driver: Driver = EagerDriver(lambda work: {0: work(0)}, device)
    if device.type == "cuda":
        driver = GraphDriver({0: torch.cuda.Stream(device)})
    samples = driver.time(lambda _: experts(next(routings)), rounds_for(len(batches[0].local_ids)), repeats)
    times = {"median_us": statistics.median(samples), "fastest_us": min(samples), "slowest_us": max(samples)}
    return times | {"method": driver.method}


def _measure(world: World, request: ExpertsRequest, shape: ModelShape, weights: ExpertWeights) -> Iterator[_Row]:
    assert request.repeats is not None
    for format, loop in itertools.product(request.formats, request.loops):
        # As from a checkpoint that calls for this format, which the automatic choice goes by.
        experts = Experts(dataclasses.replace(weights, format=format), "triton", loop=loop)
        experts.link.check_format(format)
        case = {"loop": loop, "format": format, "runs_on": experts.link.backend.main_loops(format)}
        case["intermediate_format"] = experts.link.intermediate_format(format)
        for tokens in request.tokens:
            world.say(f"timing {loop}, {format}, {counted(tokens, 'token')}")
            batches = _batches(shape, tokens, format, world.device)
            wrong = _what_is_wrong(experts, weights, batches[0])
            yield case | {"tokens": tokens} | ({"failed": wrong} if wrong else _time(experts, batches, request.repeats))
        del experts


def bench_experts(world: World, request: ExpertsRequest) -> dict[str, Any]:
    default, tokens, repeats = _DEFAULTS[world.device.type]
    filled: dict[str, Any] = {"loops": request.loops or ("auto",), "formats": request.formats or ("none",)}
    request = dataclasses.replace(
        request, tokens=request.tokens or tokens, repeats=request.repeats or repeats, **filled
    )
    shape = _shape(request, default, max(request.tokens))
    for format in request.formats:
        check_format(format, shape.hidden_size, world.device)
    rows = list(_measure(world, request, shape, _weights(shape, request.weights, world.device)))
    caveat = "These are times of Triton's interpreter. They say nothing about speed on a GPU."
    return {
        "device": world.device.type,
        "device_name": world.device_name,
        "caveat": caveat if world.device.type == "cpu" else None,
        "weights": request.weights,
        "shape": dataclasses.asdict(shape) | {"dtype": str(shape.dtype).removeprefix("torch.")},
        "tokens": list(request.tokens),
        "results": rows,
    }


def show_experts(data: dict[str, Any], console: Console) -> None:
    shape = "hidden size {hidden_size}, intermediate {intermediate_size}, top-{top_k} of {num_experts}, {dtype}"
    console.print(f"{data['device_name']}; weights {data['weights']}; {shape.format(**data['shape'])}")
    table = Table("loop", "format", title="the experts in µs, by tokens", box=None)
    for count in data["tokens"]:
        table.add_column(str(count), justify="right")
    table.add_column("runs on")
    for (*names, runs_on), rows in itertools.groupby(data["results"], lambda r: (r["loop"], r["format"], r["runs_on"])):
        table.add_row(*names, *("WRONG" if "failed" in row else f"{row['median_us']:,.1f}" for row in rows), runs_on)
    console.print(table)
    for row in data["results"]:
        if "failed" in row:
            console.print(f"{row['loop']}, {row['format']}, {counted(row['tokens'], 'token')}: {row['failed']}")
    if data["caveat"]:
        console.print(data["caveat"])
