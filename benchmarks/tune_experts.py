"""Time the plain Triton loop's candidate tilings on a Hopper GPU, and fit the tile model's paces to them.

    python -m benchmarks.tune_experts --json tilings.json

To try a tiling, add it to CANDIDATES in kernels/ep_kernels/experts/tile_choice.py with any pace. A tiling serves both
GEMMs, and is judged by the whole call's time, since alone a GEMM would find its weights in the L2 cache. Its output is
checked against fp32 first.
"""

import argparse
import concurrent.futures
import dataclasses
import itertools
import json
import math
import multiprocessing
import os
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from benchmarks.expected import expected_output, worst_row_error
from benchmarks.experts_problem import MODELS, make_cases, make_weights
from ep_comm import Experts
from ep_comm.experts.triton_backend import rows_call
from ep_kernels.experts import tile_choice
from ep_kernels.experts.arguments import Gemm, RowMemory, Rows
from ep_kernels.experts.plain import PlainGemm
from ep_kernels.experts.plans import Plan
from ep_kernels.experts.tile_choice import CANDIDATES
from ep_kernels.experts.tile_model import Candidate, estimate_us
from ep_kernels.experts.tilings import Tiling
from ep_kernels.runtime.launch import address, architecture, compile_only, multiprocessors

Row = dict[str, Any]

FORMATS = ("bf16", "fp8_block", "int4", "mxfp4")
PICKS = (0.5, 1, 4, 8, 16, 32, 64, 128, 256, 1024)
"""For each expert."""
_MOST_TOKENS = 8192
_TUNED_MODELS = [name for name, model in MODELS.items() if not model.held_out]


def _compile(gemm: Gemm, tiling: Tiling, hidden: Rows, sm: int) -> None:
    """Fills Triton's cache on disk, without a CUDA context."""
    with compile_only(sm):
        PlainGemm(gemm, tiling, hidden, torch.device("cpu"))


def time_us(run: Callable[[], None], calls: int) -> float:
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
        self.label, model = {"model": model_name, "format": format}, MODELS[model_name]
        weights = make_weights(model, format, device)
        experts = Experts(weights, "triton")
        self.pipeline = experts.link.backend.pipeline("rows", weights.format, model.hidden, weights.dtype, model.hidden)
        self.kind = tile_choice.kind_of(self.pipeline.gemms[0])
        tokens = {picks: round(picks * model.experts / model.top_k) for picks in PICKS}
        tokens = {picks: count for picks, count in tokens.items() if 8 <= count <= _MOST_TOKENS}
        cases = make_cases(model, weights, tuple(tokens.values()))
        self.batches = {picks: cases[count].batch for picks, count in tokens.items()}
        intermediate = experts.link.intermediate_format(weights.format)
        self._expected = expected_output(weights, self.batches[max(tokens)], intermediate)
        self._tolerance = 0.01 if intermediate == "none" else 0.06

    def time(self, plan: Plan, picks_per_slot: float) -> Row:
        batch, pipeline = self.batches[picks_per_slot], self.pipeline
        x, ids, output = batch.activations, batch.local_ids, batch.expert_output
        memory = rows_call(pipeline, batch, RowMemory(x.values.data_ptr(), address(x.scales)), 0, len(ids), output)
        call = pipeline.launches_on(plan, memory, picks_per_slot)

        # So that a tiling can't pass on what the one before it left in the scratch memory.
        call().fill_(torch.nan)
        call()
        error = worst_row_error(output, self._expected[: len(ids)], batch)
        row = self.label | {"picks": picks_per_slot, "counts": ids[ids >= 0].bincount().tolist(), "error": error}
        return row | (
            {"us": time_us(call, 2 if len(ids) > 1024 else 6)} if error < self._tolerance else {"failed": "wrong"}
        )

    def measure(self, tiling: Tiling) -> list[Row]:
        """A row for each size that `tiling` might suit."""
        gemms, device = self.pipeline.gemms, self.pipeline.device
        loaded = [PlainGemm(gemm, tiling, gemms[-1].source, device) for gemm in gemms]
        plan = Plan(loaded, self.pipeline.problem)
        label = {"tiling": dataclasses.astuple(tiling), "programs": [own.programs for own in loaded]}
        fewest, most = (tiling.few_rows or tiling.rows) / 32, 2 * tiling.rows if tiling.rows < 64 else math.inf
        return [label | self.time(plan, picks) for picks in self.batches if fewest <= picks <= most]

    def estimate(self, candidate: Candidate, row: Row) -> float:
        """The model's time for the GEMMs of a measured call, with an allowance for the grouping and the sum."""
        gemms, load = self.pipeline.gemms, [(count, 1.0) for count in row["counts"] if count]
        around = 7 + sum(row["counts"]) * gemms[0].weights.inputs * 3 / 4e6
        sm_count = multiprocessors(self.pipeline.device)
        return around + sum(estimate_us(candidate, gemm.weights, load, sm_count) for gemm in gemms)


def fitted(candidate: Candidate, measured: list[tuple[Layer, Row]]) -> Candidate:
    """With the whole-numbered paces that come closest to the times."""

    def misfit(tried: Candidate) -> float:
        return sum(math.log(layer.estimate(tried, row) / row["us"]) ** 2 for layer, row in measured)

    candidate = candidate._replace(
        resident=measured[0][1]["programs"][0] // multiprocessors(measured[0][0].pipeline.device)
    )
    for field in ["pace", "few_rows_pace"] * 3 if candidate.tiling.few_rows else ["pace"]:
        candidate = min((candidate._replace(**{field: pace}) for pace in range(5, 100)), key=misfit)
    return candidate


def sweep(layers: list[Layer], pool: concurrent.futures.Executor, deadline: float, path: Path) -> list[Row]:
    jobs, rows = {}, []
    for rank, layer in itertools.product(range(max(map(len, CANDIDATES.values()))), layers):
        gemms, sm = layer.pipeline.gemms, architecture(layer.pipeline.device)
        for tiling, *_ in CANDIDATES[layer.kind][rank : rank + 1]:
            jobs[layer, tiling] = [pool.submit(_compile, gemm, tiling, gemms[-1].source, sm) for gemm in gemms]
    for done, ((layer, tiling), compiling) in enumerate(jobs.items()):
        if concurrent.futures.wait(compiling, deadline - time.monotonic()).not_done or time.monotonic() > deadline:
            print(f"The budget ran out after {done} of {len(jobs)} candidates.")
            break
        try:
            rows += layer.measure(tiling)
        except Exception as error:
            failure = f"{type(error).__name__}: {str(error)[-200:]}"
            rows.append(layer.label | {"tiling": dataclasses.astuple(tiling), "failed": failure})
        path.write_text(json.dumps(rows))
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--json", type=Path, required=True, help="gets every measurement")
    parser.add_argument("--budget-s", type=float, default=300)
    parser.add_argument("--workers", type=int, default=min(16, os.cpu_count() or 1))
    parser.add_argument("--models", nargs="+", choices=_TUNED_MODELS, default=_TUNED_MODELS)
    parser.add_argument("--formats", nargs="+", choices=FORMATS, default=FORMATS)
    arguments = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("tuning needs a GPU")
    deadline, device = time.monotonic() + arguments.budget_s, torch.device("cuda", torch.cuda.current_device())
    pool = concurrent.futures.ProcessPoolExecutor(arguments.workers, multiprocessing.get_context("spawn"))
    try:
        for _ in range(arguments.workers):  # Workers start on demand, and take seconds to import torch.
            pool.submit(time.sleep, 0.1)
        with torch.cuda.stream(torch.cuda.Stream()):
            layers = [Layer(model, format, device) for format in arguments.formats for model in arguments.models]
            rows = sweep(layers, pool, deadline, arguments.json)
    finally:
        pool.shutdown(cancel_futures=True)
    for kind, candidates in CANDIDATES.items():
        for candidate in candidates:
            own = [row for row in rows if "us" in row and row["tiling"] == dataclasses.astuple(candidate.tiling)]
            pairs = itertools.product(layers, own)
            if measured := [
                (layer, row)
                for layer, row in pairs
                if layer.kind == kind and all(row[key] == value for key, value in layer.label.items())
            ]:
                print(kind, fitted(candidate, measured))
    failures = [row for row in rows if "failed" in row]
    print(f"{len(rows)} measurements, of which {len(failures)} failed", *failures[:5], sep="\n")


if __name__ == "__main__":
    main()
