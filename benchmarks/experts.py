"""Time one rank's whole expert computation beside its peers, in CUDA graphs, on outputs that were checked first.

    python -m benchmarks.experts --peers DIR --json experts.json

The peers are vLLM 0.36, the DeepGEMM and triton_kernels that it carries, humming-kernels and FlashInfer. What DIR
holds comes before what is installed. A peer that is missing or wrong is skipped by name.
"""

import argparse
import dataclasses
import functools
import itertools
import json
import multiprocessing
import os
import statistics
import sys
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from benchmarks.expected import expected_output, live_rows, worst_row_error
from benchmarks.experts_problem import MODELS, ROUTINGS, Case, Contender, Model, Step, make_cases, make_weights
from benchmarks.harness import stack_versions
from benchmarks.limits import copy_bytes_per_us
from benchmarks.peers.deep_gemm_peer import DeepGemmAlone, MegaMoe
from benchmarks.peers.flashinfer_mega import FlashInferMega
from benchmarks.peers.grouped_mm import GroupedMm, GroupedMmAlone
from benchmarks.peers.humming import Humming
from benchmarks.peers.marlin import Marlin
from benchmarks.peers.triton_kernels_peer import TritonKernels
from benchmarks.peers.vllm_triton import VllmTriton
from benchmarks.regrouping import regroup, sum_by_row
from benchmarks.tables import versions_line
from ep_comm import Config, MoE
from ep_comm.comm.connecting import connect_group
from ep_comm.data.route import Route
from ep_comm.data.weights import ExpertWeights
from ep_comm.experts import Experts
from ep_comm.ranks.group import Group
from ep_kernels.runtime.launch import multiprocessors

Row = dict[str, Any]
Task = tuple[str, str, str, int, str]
"""A contender, a model, a format, a token count and a routing."""


class Ours:
    versions: dict[str, str] = {}

    def __init__(self, backend: str, model: Model, weights: ExpertWeights, **options: Any) -> None:
        self._experts = Experts(weights, backend, **options)
        self._experts_in_layer = model.experts

    def steps(self, case: Case) -> dict[str, Step]:
        # Its own output, so that it can't pass the check on what another contender wrote.
        output, route = (
            torch.empty_like(case.batch.expert_output),
            Route(case.batch.local_ids.numel() / self._experts_in_layer),
        )
        batch = dataclasses.replace(case.batch, expert_output=output, route=route)
        return {self._experts.backend: Step(lambda: self._experts(batch))}


class OursSorted(Ours):
    """The call on a batch that arrives sorted: the GEMMs with the activation, and neither grouping nor a sum."""

    def steps(self, case: Case) -> dict[str, Step]:
        batch, origins = regroup(case.batch, len(self._experts.expert_ids), "sorted")
        batch = dataclasses.replace(batch, host_counts=batch.counts.tolist())
        finish = functools.partial(sum_by_row, origins=origins, rows=len(case.global_ids))
        return {self._experts.backend: Step(lambda: self._experts(batch), finish)}


class OursIn16Bits(Ours):
    """MXFP4 by MXFP8 without the fp8 tensor cores."""

    def __init__(self, model: Model, weights: ExpertWeights) -> None:
        super().__init__("triton", model, weights)
        pipeline = self._experts.link.backend.pipeline(
            "rows", weights.format, model.hidden, weights.dtype, model.hidden
        )
        pipeline.families = [family for family in pipeline.families if not family.is_variant]


class OursLayer:
    """`MoE` on a group of one rank, for which picks of other ranks are padding. Unlike MegaMoE, it quantizes too."""

    versions: dict[str, str] = {}

    def __init__(self, model: Model, weights: ExpertWeights) -> None:
        self._model, self._experts = model, Experts(weights, "triton")

    def steps(self, case: Case) -> dict[str, Step]:
        """As for MegaMoE, its tiles are sized both as if every pick were this rank's, and for the rank's true share."""
        counts = {self._model.local_experts, self._model.experts}
        return {f"one rank, of a layer of {count} experts": self._step(case, count) for count in sorted(counts)}

    def _step(self, case: Case, experts: int) -> Step:
        model, device, batch = self._model, self._experts.device, case.batch
        x = batch.activations.dequantize().to(self._experts.dtype)
        config = Config(model.hidden, experts, model.top_k, len(x), placement=[range(model.local_experts)])
        group = Group(0, 1, dist.HashStore(), config.timeout_s, neighbours={})
        comm = connect_group(config, group, "one_sided", device, multiprocessors(device))
        layer = MoE(comm, self._experts, allow_missing_experts=True)
        return Step(lambda: layer(x, batch.topk_ids, batch.topk_weights, len(x)))


OURS = "ep_comm"
CONTENDERS: dict[str, Callable[[Model, ExpertWeights], Contender]] = {
    OURS: functools.partial(Ours, "triton"),
    "ep_comm_cutlass": functools.partial(Ours, "cutlass"),
    "ep_comm_sorted": functools.partial(OursSorted, "triton"),
    "ep_comm_invariant": functools.partial(Ours, "triton", batch_invariant=True),
    "ep_comm_16_bits": OursIn16Bits,
    "ep_comm_layer": OursLayer,
    "deep_gemm_alone": DeepGemmAlone,
    "mega_moe": MegaMoe,
    "flashinfer_mega": FlashInferMega,
    "vllm_triton": VllmTriton,
    "grouped_mm": GroupedMm,
    "grouped_mm_alone": GroupedMmAlone,
    "marlin": Marlin,
    "humming": Humming,
    "triton_kernels": TritonKernels,
}
_INVARIANT = "ep_comm_invariant"
FORMATS = {
    "bf16": (OURS, "vllm_triton", "grouped_mm", "grouped_mm_alone", "ep_comm_cutlass", "triton_kernels", _INVARIANT),
    "fp8_block": (
        OURS,
        "ep_comm_sorted",
        "ep_comm_layer",
        "vllm_triton",
        "deep_gemm_alone",
        "mega_moe",
        "flashinfer_mega",
        _INVARIANT,
    ),
    "int4": (OURS, "marlin", "humming", _INVARIANT),
    "mxfp4": (OURS, "marlin", "humming", "triton_kernels"),
    "nvfp4": (OURS, "marlin", "humming"),
    "mxfp4_mxfp8": (OURS, "ep_comm_16_bits"),
}
TOKENS = (16, 128, 1024, 8192)
_COMPILED_AHEAD = [
    name
    for name in CONTENDERS
    if name not in ("ep_comm_cutlass", "grouped_mm", "grouped_mm_alone", "marlin", "flashinfer_mega")
]
_ROUNDS = 7
_BYTES_PER_WORKER = 12 * 2**30


def _tolerance(weights: ExpertWeights) -> float:
    """The worst row's relative error against fp32: that of a few bf16 roundings, or of one to e4m3."""
    return 1 / 16 if weights.format == "fp8_block" else 1 / 64


def _reason(error: Exception) -> str:
    """With the place, since the peers' assertions often have no message."""
    frame = traceback.extract_tb(error.__traceback__)[-1]
    return f"{type(error).__name__} at {Path(frame.filename).name}:{frame.lineno}: {error}"[:400]


def _compile(task: Task) -> None:
    """Run one case once, which leaves its kernels in its compiler's cache on disk."""
    name, model, format, tokens, routing = task
    try:
        weights = make_weights(MODELS[model], format, torch.device("cuda", torch.cuda.current_device()))
        case, contender = (
            make_cases(MODELS[model], weights, (tokens,), routing)[tokens],
            CONTENDERS[name](MODELS[model], weights),
        )
        del weights
        for step in contender.steps(case).values():
            step.run()
    except Exception as error:
        print(f"not compiled ahead: {name}, {model}, {format}, {tokens}: {_reason(error)[:120]}", file=sys.stderr)


def _compile_and_release(task: Task) -> None:
    _compile(task)
    torch.cuda.empty_cache()


def _compile_in_parallel(tasks: list[Task], workers: int | None, timeout_s: float | None) -> None:
    """Returns once every worker has left the GPU. What isn't done by then compiles when it is first called."""
    if workers is None:
        workers = min(len(os.sched_getaffinity(0)), torch.cuda.mem_get_info()[0] // _BYTES_PER_WORKER)
    if tasks and workers > 1:
        with multiprocessing.get_context("spawn").Pool(min(workers, len(tasks))) as pool:
            # A worker that dies loses its task, so the wait is always bounded.
            pool.map_async(_compile_and_release, tasks, chunksize=1).wait(timeout_s or 600)


def _capture(run: Callable[[], torch.Tensor], calls: int) -> tuple[torch.cuda.CUDAGraph, torch.Tensor]:
    """A graph of `calls` calls, and the result of replaying it into a poisoned output."""
    run()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for _ in range(calls):
            result = None  # Lets the next call reuse the memory.
            result = run()
    result.fill_(torch.nan)
    graph.replay()
    return graph, result


def _median_us(graphs: Sequence[torch.cuda.CUDAGraph]) -> list[float]:
    """The graphs take turns, so that they meet the same clocks. The first round only warms up."""
    marks = [torch.cuda.Event(enable_timing=True) for _ in range(len(graphs) * (_ROUNDS + 1) + 1)]
    marks[0].record()
    for mark, graph in zip(marks[1:], itertools.cycle(graphs)):
        graph.replay()
        mark.record()
    torch.cuda.synchronize()
    times = [1000 * start.elapsed_time(end) for start, end in itertools.pairwise(marks)]
    return [statistics.median(times[len(graphs) + index :: len(graphs)]) for index in range(len(graphs))]


@functools.cache
def hardware_limits(device: torch.device) -> dict[str, float]:
    """What a large copy (bytes read and written) and a large bf16 matrix product reach on this card."""
    matrix = torch.randn(8192, 8192, dtype=torch.bfloat16, device=device)
    [product_us] = _median_us([_capture(lambda: matrix @ matrix.T, 1)[0]])
    return {"bytes_per_us": copy_bytes_per_us(device), "flops_per_us": 2 * 8192**3 / product_us}


def _limit(model: Model, weights: ExpertWeights, case: Case) -> Row:
    """The longer of moving the rows and the experts in use once, and doing the arithmetic at full rate."""
    batch, limits = case.batch, hardware_limits(weights.device)
    picks = batch.local_ids[batch.local_ids >= 0]
    projections = weights.gate, weights.up, weights.down
    expert_bytes = sum(tensor[0].nbytes for p in projections for tensor in p.tensors().values())
    row_bytes = batch.activations.values[0].nbytes + batch.expert_output[0].nbytes
    moved = len(picks.unique()) * expert_bytes + int(live_rows(batch).sum()) * row_bytes
    flops = 6 * len(picks) * model.hidden * model.intermediate
    rate = limits["flops_per_us"] * (1 if weights.format == "none" else 2)
    bounds = {"bytes": moved / limits["bytes_per_us"], "flops": flops / rate}
    return {"bytes": moved, "flops": flops, "limit_us": max(bounds.values()), "limit": max(bounds, key=bounds.get)}


def _measure(
    contenders: dict[str, Contender | str], case: Case, expected: torch.Tensor, tolerance: float, limit_us: float
) -> dict[str, Row]:
    """Each contender's fastest right step, or else why it was skipped. A string stands for one that wasn't built."""
    calls = max(1, min(10, round(1000 / max(limit_us, 1))))
    results: dict[str, Row] = {}
    timed = []
    for name, contender in contenders.items():
        if isinstance(contender, str):
            results[name] = {"skipped": contender}
            continue
        results[name] = {}
        try:
            steps = contender.steps(case)
        except Exception as error:
            results[name], steps = {"skipped": _reason(error)}, {}
        for variant, step in steps.items():
            try:
                graph, result = _capture(step.run, calls)
                error = worst_row_error(step.finish(result), expected, case.batch)
            except Exception as failure:
                results[name] = {"skipped": f"failed ({variant}): {_reason(failure)}"}
                continue
            if error < tolerance:
                # The step owns memory that its graph uses.
                timed.append((name, variant, error, graph, step))
            else:
                results[name] = {"skipped": f"wrong output ({variant}): a row is off by {error:.3g}"}
    for (name, variant, error, *_), us in zip(timed, _median_us([entry[3] for entry in timed]), strict=True):
        if us / calls < results[name].get("us", float("inf")):
            failure = results[name].pop("skipped", None)
            results[name] |= {"us": us / calls, "variant": variant, "error": error}
            if failure:
                results[name]["failed_variant"] = failure
    return results


def _rows(
    model_name: str, format: str, tokens: tuple[int, ...], names: Sequence[str], routing: str
) -> Iterator[list[Row]]:
    """The rows of one set of weights, a token count at a time."""
    model, device = MODELS[model_name], torch.device("cuda", torch.cuda.current_device())
    weights = make_weights(model, format, device)
    cases = make_cases(model, weights, tokens, routing)
    expected = expected_output(weights, cases[max(tokens)].batch)
    contenders: dict[str, Contender | str] = {}
    for name in names:
        try:
            contenders[name] = CONTENDERS[name](model, weights)
        except Exception as error:
            contenders[name] = _reason(error)
    for count, case in cases.items():
        limit = _limit(model, weights, case)
        results = _measure(contenders, case, expected[:count], _tolerance(weights), limit["limit_us"])
        for name, result in results.items():
            if "us" in result:
                result["versions"] = stack_versions() | contenders[name].versions
                result["of_limit"] = limit["limit_us"] / result["us"]
                if "us" in results.get(OURS, {}):
                    result["speedup"] = result["us"] / results[OURS]["us"]
        setting = {"gpu": torch.cuda.get_device_name(device), "model": model_name, "format": format, "tokens": count}
        setting |= {"routing": routing, "held_out": model.held_out}
        yield [setting | {"contender": name} | result | limit for name, result in results.items()]


def run(
    *,
    models: Sequence[str] = tuple(MODELS),
    formats: Sequence[str] = tuple(FORMATS),
    tokens: Sequence[int] = TOKENS,
    contenders: Sequence[str] = tuple(CONTENDERS),
    routing: str = "uniform",
    peers: str | Path | None = None,
    budget_s: float | None = None,
    json_path: str | Path | None = None,
    workers: int | None = None,
) -> list[Row]:
    """One row for each model, format, token count and contender, on the current GPU.

    A row has `skipped` with the reason, or else `us`, `of_limit` (the hardware's time over the contender's) and
    `speedup` (the contender's time over ours). No set of weights is begun after `budget_s`, of which compiling ahead
    may use two thirds. `json_path` is rewritten after every case. The caller's main module must be safe to import.
    """
    start = time.monotonic()
    if peers is not None and str(peers) not in sys.path:
        sys.path.insert(0, str(peers))
    names = {format: [name for name in FORMATS[format] if name in contenders] for format in formats}
    settings = [(model, format) for format in formats if names[format] for model in models]
    tasks = [
        (name, model, format, count, routing)
        for count in tokens
        for name in _COMPILED_AHEAD
        for model, format in settings
        if name in names[format]
    ]
    _compile_in_parallel(tasks, workers, budget_s and budget_s * 2 / 3)
    print(f"compiled ahead in {time.monotonic() - start:.0f} s", file=sys.stderr)
    rows: list[Row] = []
    for model, format in settings:
        if budget_s is not None and time.monotonic() - start > budget_s:
            unmeasured = {"model": model, "format": format, "skipped": "out of time"}
            groups = [[unmeasured | {"tokens": n, "contender": name} for n in tokens for name in names[format]]]
        else:
            groups = _rows(model, format, tuple(tokens), names[format], routing)
        for group in groups:
            rows += group
            if json_path is not None:
                Path(json_path).write_text(json.dumps(rows, indent=1))
    return rows


def table(rows: Sequence[Row]) -> str:
    """Microseconds, the share of the hardware's limit and, for a peer, its time over ours. Then what was skipped."""
    counts = sorted({row["tokens"] for row in rows})
    lines: dict[str, dict[int, str]] = {}
    skipped = {}
    for row in sorted(rows, key=lambda row: row.get("held_out", False)):
        label = f"{row['format']:12}{row['model'] + '*' * row.get('held_out', False):20}{row['contender']:18}"
        if "skipped" in row:
            skipped.setdefault(
                (row["contender"], row["skipped"]), f"skipped: {' '.join(label.split())}: {row['skipped']}"
            )
            continue
        if failure := row.get("failed_variant"):
            skipped.setdefault((row["contender"], failure), f"one variant of {' '.join(label.split())}: {failure}")
        ratio = f"{row['speedup']:.2f}x" if "speedup" in row and row["contender"] != OURS else ""
        lines.setdefault(label, {})[row["tokens"]] = f"{row['us']:.0f} {row['of_limit']:4.0%} {ratio:>6}"
    header = f"{'us, of limit, peer / ours; tokens:':50}" + "".join(f"{count:>19}" for count in counts)
    body = [label + "".join(f"{cells.get(count, '-'):>19}" for count in counts) for label, cells in lines.items()]
    body += ["* held out of all tuning"] * any(row.get("held_out") for row in rows)
    return "\n".join([header, *body, *versions_line(rows), *skipped.values()])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for name, choices in (("models", MODELS), ("formats", FORMATS), ("contenders", CONTENDERS)):
        parser.add_argument(f"--{name}", nargs="+", choices=choices, default=list(choices))
    parser.add_argument("--tokens", nargs="+", type=int, default=TOKENS)
    parser.add_argument("--routing", choices=ROUTINGS, default="uniform")
    parser.add_argument("--peers", type=Path, metavar="DIR", help="a folder of unpacked wheels to import peers from")
    parser.add_argument("--budget-s", type=float, help="begin no new set of weights after this many seconds")
    parser.add_argument("--json", type=Path, dest="json_path", help="rewritten after every case")
    parser.add_argument("--workers", type=int, help="processes that compile ahead (default: as many as fit; 0: none)")
    options = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("this benchmark needs a CUDA device")
    rows = run(**vars(options))
    print(table(rows))
    if any(row["contender"] == OURS and row.get("skipped", "out of time") != "out of time" for row in rows):
        sys.exit("ep_comm's own experts failed")


if __name__ == "__main__":
    main()
