"""Measure what recording adds to a call of an MoE layer: its time, and its bytes on disk.

python -m benchmarks.recording

The layer has a prepare-finalize that moves nothing and experts that only copy, so all else is the recorder's cost.
On a GPU, the layers are also timed in a CUDA graph. The files go to TMPDIR.
"""

import contextlib
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import torch
import typer
from tabulate import tabulate

import ep_comm
from ep_comm.testing import recorded

LAYERS, EXPERTS, TOP_K = 4, 256, 8
STATES = ("off", "waiting", "recording")
"""`waiting` is a step that is not wanted, as before the start file exists."""


class InPlace:
    def prepare(self, x: torch.Tensor, *_: Any) -> tuple[torch.Tensor, None, None, None, None]:
        return x, None, None, None, None

    def finalize(self, output: torch.Tensor, results: torch.Tensor, *_: Any) -> None:
        output.copy_(results)


def model(tokens: int, hidden: int, device: torch.device) -> Callable[[], None]:
    x = torch.randn(tokens, hidden, device=device).bfloat16()
    weights, ids = torch.rand(tokens, EXPERTS, device=device).topk(TOP_K)
    layers, y = [recorded(InPlace(), layer) for layer in range(LAYERS)], torch.empty_like(x)

    def step() -> None:
        for layer in layers:
            rows = layer.prepare(x, weights, ids, EXPERTS, None, False, None, False)[0]
            layer.finalize(y, rows, weights, ids, False, None)

    return step


def measure(state: str, step: Callable[[], None], in_graph: bool, steps: int) -> tuple[float, float]:
    """The median µs of a layer's call, and its bytes."""
    wait = torch.cuda.synchronize if torch.cuda.is_available() else lambda: None
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        if state != "off":
            start_file = Path(folder, "never") if state == "waiting" else None
            stack.enter_context(ep_comm.record(folder, start_file=start_file, max_bytes=None, graph_bytes=2**30))
        step()
        if in_graph:
            with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
                step()
            step = graph.replay
        times = []
        for _ in range(steps):
            wait()
            began = time.perf_counter()
            step()
            wait()
            times.append(time.perf_counter() - began)
        written = [path.stat().st_size for path in Path(folder).glob("step*/*")]
    if len(written) != 4 * LAYERS * (steps + 1) * (state == "recording"):
        raise SystemExit(f"{len(written)} files were written in the state {state}, so the times would mislead")
    return 1e6 * statistics.median(times) / LAYERS, sum(written) / (LAYERS * (steps + 1))


def main(
    tokens: Annotated[list[int] | None, typer.Option(help="May be repeated. By default 1, 16, 128 and 1024.")] = None,
    hidden: int = 7168,
    steps: int = 15,
) -> None:
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    rows = []
    for in_graph in (False, True)[: 1 + (device.type == "cuda")]:
        for count in tokens or (1, 16, 128, 1024):
            found = {state: measure(state, model(count, hidden, device), in_graph, steps) for state in STATES}
            row = {"how": "graph" if in_graph else "eager", "tokens": count, "µs with no recording": found["off"][0]}
            row |= {f"added µs, {state}": found[state][0] - found["off"][0] for state in STATES[1:]}
            rows.append(row | {"MB a call": found["recording"][1] / 1e6})
    name = torch.cuda.get_device_name() if device.type == "cuda" else "the CPU"
    print(f"One layer's call on {name}, with a hidden size of {hidden} in bf16. torch {torch.__version__}\n")
    print(tabulate(rows, "keys", "github", floatfmt=("", "", ",.0f", ",.0f", ",.0f", ".2f")))


if __name__ == "__main__":
    typer.run(main)
