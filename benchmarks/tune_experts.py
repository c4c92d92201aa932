"""Time candidate tiles of the Triton experts on a Hopper GPU, and write the table of winners.

    python -m benchmarks.tune_experts --json tilings.json --table tuned.py

Copy the table over kernels/ep_kernels/experts/tuned.py. Each GEMM is swept while the other keeps its present tile.
A candidate is judged by the whole layer's time, since alone it would find its weights in the L2 cache, and only
after its output has been checked against fp32.
"""

import argparse
import concurrent.futures
import dataclasses
import itertools
import json
import multiprocessing
import os
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from benchmarks.experts_problem import MODELS, make_cases, make_weights
from ep_comm import Batch, Experts
from ep_kernels.experts import tilings, tuned
from ep_kernels.experts.arguments import Gemm, Picks, RowMemory
from ep_kernels.experts.pipeline import Launches, address, load_gemm
from ep_kernels.experts.tilings import Tiling
from ep_kernels.runtime.launch import architecture, compile_only
from tests.experts.generators import expected_output, live_rows, worst_row_error

Row = dict[str, Any]

FORMATS = ("bf16", "fp8_block", "int4", "mxfp4", "nvfp4")
TOKENS = (16, 128, 1024, 8192)
LEAST_GAIN = 1.01
_TUNED_MODELS = [name for name, model in MODELS.items() if not model.held_out]

# The likelier winners come first, because the budget cuts from the end.
CANDIDATES = {
    "float": (
        Tiling(16, 128, 128, 4, 3),
        Tiling(128, 128, 64, 4, 3, 32, swap=False),
        Tiling(64, 128, 64, 4, 4, 32),
        Tiling(16, 64, 64, 4, 5),
        Tiling(128, 256, 64, 8, 4, 64),
        Tiling(32, 64, 128, 4, 4),
        Tiling(128, 128, 64, 8, 5, 64),
        Tiling(32, 128, 64, 4, 5),
        Tiling(256, 128, 64, 8, 4, 64),
        Tiling(16, 64, 256, 4, 4),
        Tiling(128, 256, 64, 8, 4, 0, swap=False),
        Tiling(16, 64, 128, 4, 3),
        Tiling(16, 64, 128, 4, 5),
        Tiling(32, 64, 64, 4, 4),
    ),
    "fp8": (
        Tiling(16, 128, 128, 4, 4),
        Tiling(64, 128, 128, 4, 3, 0, swap=False, registers=168),
        Tiling(128, 128, 128, 8, 4, 64),
        Tiling(16, 64, 256, 4, 4),
        Tiling(128, 128, 256, 8, 3, 0, swap=False),
        Tiling(32, 64, 256, 4, 3, 16),
        Tiling(64, 128, 128, 4, 4, 32),
        Tiling(128, 64, 128, 4, 4, 32, swap=False),
        Tiling(16, 128, 256, 4, 3),
        Tiling(32, 128, 128, 8, 5, 16),
        Tiling(16, 64, 128, 4, 3),
        Tiling(16, 64, 128, 4, 4),
        Tiling(16, 128, 128, 8, 4),
        Tiling(16, 128, 128, 4, 3),
        Tiling(16, 128, 128, 4, 5),
        Tiling(16, 256, 128, 4, 3),
        Tiling(32, 128, 128, 4, 3, 16),
        Tiling(64, 128, 128, 4, 3, 16, registers=168),
        Tiling(64, 256, 128, 8, 4, 16, swap=False),
    ),
    "fragments": (
        Tiling(16, 256, 64, 4, 5, registers=168),
        Tiling(16, 128, 128, 4, 3, registers=128),
        Tiling(16, 64, 128, 4, 4),
        Tiling(64, 128, 128, 4, 3, 32),
        Tiling(16, 128, 128, 8, 4),
        Tiling(128, 128, 64, 4, 5, 64),
        Tiling(16, 128, 128, 4, 4, registers=128),
        Tiling(32, 64, 128, 4, 4, registers=128),
        Tiling(16, 128, 64, 4, 6),
        Tiling(16, 64, 256, 4, 3),
        Tiling(128, 256, 128, 8, 3, 32),
        Tiling(32, 128, 64, 4, 5, registers=128),
        Tiling(128, 128, 64, 4, 4),
        Tiling(64, 128, 64, 4, 5, 32, registers=168),
        Tiling(64, 128, 128, 8, 4, 32),
        Tiling(64, 128, 64, 4, 5, 32),
    ),
}
_HEIGHTS = ((16,), (16, 32), (64, 128), (64, 128, 256), (64, 128, 256))
"""The tile heights that are worth timing in each bucket."""


def _compile(gemm: Gemm, tile: Tiling, sm: int) -> None:
    """Fills Triton's cache on disk, without a CUDA context."""
    with compile_only(sm):
        load_gemm(gemm, tile, torch.device("cpu"))


def _time_us(run: Callable[[], None], calls: int) -> float:
    graph = torch.cuda.CUDAGraph()
    graph.capture_begin()
    try:
        for _ in range(calls):
            run()
    finally:
        graph.capture_end()
    events = [torch.cuda.Event(enable_timing=True) for _ in range(4)]
    for event in events:
        graph.replay()
        event.record()
    events[-1].synchronize()
    return round(statistics.median(a.elapsed_time(b) for a, b in itertools.pairwise(events)) * 1000 / calls, 1)


class Layer:
    """One model in one weight format."""

    def __init__(self, model_name: str, format: str, device: torch.device) -> None:
        self.name, self._model, self._device = f"{model_name} {format}", MODELS[model_name], device
        weights = make_weights(self._model, format, device)
        experts = Experts(weights, "triton")
        self.pipeline = experts._backend.pipeline(
            "rows", weights.format, self._model.hidden, weights.dtype, self._model.hidden
        )
        self._batches = {n: case.batch for n, case in make_cases(self._model, weights, TOKENS).items()}
        intermediate = experts.link.intermediate_format(weights.format)
        self._expected = expected_output(weights, self._batches[max(TOKENS)], intermediate)
        self._tolerance = 0.01 if intermediate == "none" else 0.06

    def _bucket(self, tokens: int) -> int:
        return tilings.bucket_of(tokens * self._model.top_k / self._model.experts)

    def present_tiles(self, index: int) -> list[Tiling]:
        return list(dict.fromkeys(self.pipeline.tables[index][self._bucket(tokens)] for tokens in TOKENS))

    def candidates(self, index: int) -> tuple[Tiling, ...]:
        gemm = self.pipeline.gemms[index]
        return CANDIDATES[tilings.kind_of(gemm.weights, gemm.on_fp8_cores)]

    def _launches(self, batch: Batch, chosen: list[Tiling]) -> dict[str, Callable[[], None]]:
        x, output = batch.activations, batch.expert_output
        source, ids = RowMemory(x.values.data_ptr(), address(x.scales)), batch.local_ids
        picks = Picks(ids.data_ptr(), batch.topk_weights.data_ptr(), *ids.shape, self.pipeline.slots)
        step = Launches(self.pipeline, source, picks, len(ids), output.data_ptr())
        first, second = (load_gemm(*pair, self._device) for pair in zip(self.pipeline.gemms, chosen, strict=True))
        step.scratch.fill_(0xFF)  # So that a tile can't pass on what the one before it left there.
        launches = {
            "group": step.prepare,
            "first": lambda: step.multiply(0, first),
            "requantize": step.requantize,
            "second": lambda: step.multiply(1, second),
            "sum": step.sum,
        }
        if not self.pipeline.gemms[1].on_fp8_cores:
            del launches["requantize"]
        return launches

    def _measure(self, tokens: int, chosen: list[Tiling], alone: str | None) -> Row:
        batch = self._batches[tokens]
        launches = self._launches(batch, chosen)

        def layer() -> None:
            for launch in launches.values():
                launch()

        layer()
        error = worst_row_error(batch.expert_output, self._expected[:tokens], batch)
        if not error < self._tolerance:
            return {"failed": f"error {error:.3g} in one of {int(live_rows(batch).sum())} rows"}
        calls = 2 if tokens > 1024 else 6
        kernels = {name: _time_us(launch, calls) for name, launch in launches.items() if alone in (None, name)}
        return {"layer_us": _time_us(layer, calls), "kernel_us": kernels, "error": round(error, 5)}

    def measure(self, index: int, tile: Tiling) -> list[Row]:
        """A row for each token count that `tile` suits."""
        rows, gemm = [], self.pipeline.gemms[index]
        for tokens in TOKENS:
            bucket = self._bucket(tokens)
            chosen = [table[bucket] for table in self.pipeline.tables]
            is_present, chosen[index] = chosen[index] == tile, tile
            if is_present or tile.rows in _HEIGHTS[bucket]:
                row = {"layer": self.name, "tokens": tokens, "gemm": index, "bucket": bucket, "present": is_present}
                row |= {"key": tilings.tuning_key(gemm.weights, gemm.on_fp8_cores), "tile": dataclasses.astuple(tile)}
                rows.append(row | self._measure(tokens, chosen, None if is_present else ("first", "second")[index]))
        return rows


def winners(rows: list[Row]) -> list[tuple[Row, Row]]:
    """(present, best) for each GEMM and token count."""
    timed = sorted((row for row in rows if "layer_us" in row), key=lambda row: row["layer_us"])
    pairs = []
    for present in (row for row in rows if row.get("present") and "layer_us" in row):
        best = next(row for row in timed if all(row[field] == present[field] for field in ("layer", "tokens", "gemm")))
        pairs.append((present, best if best["layer_us"] * LEAST_GAIN < present["layer_us"] else present))
    return sorted(pairs, key=lambda pair: (pair[0]["layer"], pair[0]["tokens"], pair[0]["gemm"]))


def table_source(rows: list[Row]) -> str:
    table = {key: dict(buckets) for key, buckets in tuned.HOPPER.items()}
    for present, best in winners(rows):
        if best is not present:
            table.setdefault(best["key"], {})[best["bucket"]] = tuple(best["tile"])
    lines = [f'"""{tuned.__doc__}"""', "", "from typing import Any", ""]
    lines.append("HOPPER: dict[str, dict[int, tuple[Any, ...]]] = {")
    for key, buckets in sorted(table.items()):
        lines += [f'    "{key}": {{', *(f"        {b}: {tile}," for b, tile in sorted(buckets.items())), "    },"]
    return "\n".join([*lines, "}", ""])


def sweep(arguments: argparse.Namespace, pool: concurrent.futures.Executor, deadline: float) -> list[Row]:
    device = torch.device("cuda", torch.cuda.current_device())
    jobs: dict[tuple[Layer, int, Tiling], concurrent.futures.Future[None]] = {}

    def submit(layer: Layer, index: int, tile: Tiling) -> None:
        if (layer, index, tile) not in jobs:
            jobs[layer, index, tile] = pool.submit(_compile, layer.pipeline.gemms[index], tile, architecture(device))

    layers = []
    for format, model in itertools.product(arguments.formats, arguments.models):
        layers.append(Layer(model, format, device))
        for index in (0, 1):
            for tile in layers[-1].present_tiles(index):
                submit(layers[-1], index, tile)
    for rank, layer, index in itertools.product(range(max(map(len, CANDIDATES.values()))), layers, (0, 1)):
        for tile in layer.candidates(index)[rank : rank + 1]:
            submit(layer, index, tile)

    rows: list[Row] = []
    for done, ((layer, index, tile), job) in enumerate(jobs.items()):
        if not concurrent.futures.wait([job], deadline - time.monotonic()).done or time.monotonic() > deadline:
            print(f"The budget ran out after {done} of {len(jobs)} kernels.")
            break
        try:
            job.result()
            rows += layer.measure(index, tile)
        except Exception as error:
            failure = f"{type(error).__name__}: {str(error)[-200:]}"
            rows.append({"layer": layer.name, "gemm": index, "tile": dataclasses.astuple(tile), "failed": failure})
        if done % 16 == 0:
            _save(arguments, rows)
    return rows


def _save(arguments: argparse.Namespace, rows: list[Row]) -> None:
    arguments.json.write_text(json.dumps(rows))
    arguments.table.write_text(table_source(rows))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--json", type=Path, required=True, help="every measurement")
    parser.add_argument("--table", type=Path, required=True, help="the winners, as a Python module")
    parser.add_argument("--budget-s", type=float, default=120)
    parser.add_argument("--workers", type=int, default=min(16, os.cpu_count() or 1))
    parser.add_argument("--models", nargs="+", choices=_TUNED_MODELS, default=_TUNED_MODELS)
    parser.add_argument("--formats", nargs="+", choices=FORMATS, default=FORMATS)
    arguments = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("tuning needs a GPU")
    deadline = time.monotonic() + arguments.budget_s
    pool = concurrent.futures.ProcessPoolExecutor(arguments.workers, multiprocessing.get_context("spawn"))
    try:
        for _ in range(arguments.workers):  # Workers start on demand, and take seconds to import torch.
            pool.submit(time.sleep, 0.1)
        with torch.cuda.stream(torch.cuda.Stream()):
            rows = sweep(arguments, pool, deadline)
        _save(arguments, rows)
    finally:
        pool.shutdown(cancel_futures=True)
    for present, best in winners(rows):
        name = f"{present['layer']} {present['tokens']} #{present['gemm']}"
        print(name, present["layer_us"], "->", best["layer_us"], *best["tile"][:6])
    failures = [row for row in rows if "failed" in row]
    print(f"{len(failures)} failed", *failures[:5], sep="\n")


if __name__ == "__main__":
    main()
