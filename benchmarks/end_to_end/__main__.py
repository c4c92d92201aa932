"""Time vLLM on one GPU with each of its MoE backends and with ours, and check that the outputs agree.

    python -m benchmarks.end_to_end --out results

Each backend gets a process of its own. A second run with the same --out goes on where the first one ended.
"""

import argparse
import concurrent.futures
import contextlib
import dataclasses
import json
import os
import re
import select
import subprocess
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import IO, Any

import torch

from benchmarks.end_to_end import contender, table
from benchmarks.end_to_end.contender import OURS, Job, Sizes
from benchmarks.end_to_end.models import MODELS, Model
from benchmarks.end_to_end.sharing import Machine

_BESIDE_WEIGHTS = 6 << 30
"""An engine's activations, graphs and CUDA context."""
_ROOT = Path(__file__).parents[2]
_ENVIRONMENT = {
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
    "VLLM_NO_USAGE_STATS": "1",
    "HF_HUB_OFFLINE": "1",
}
# These only save time at the start: sampling is greedy, and each case has a round to warm up in.
_DEFAULTS = {"VLLM_USE_FLASHINFER_SAMPLER": "0", "VLLM_DEEP_GEMM_WARMUP": "skip"}


def _next_stage(process: subprocess.Popen[bytes], clock: Callable[[], float], patience_s: float) -> None:
    """Let the contender go on, and wait until it asks again or ends."""
    orders, asks, deadline = process.stdin, process.stdout, clock() + patience_s
    assert orders is not None and asks is not None
    try:
        orders.write(b"\n")
    except BrokenPipeError:
        return
    while not select.select([asks], [], [], 0.5)[0] and process.poll() is None:
        if clock() > deadline:
            raise TimeoutError
    if process.poll() is not None or asks.read(1) != contender.ASKS:
        raise ChildProcessError


def _run(job: Job, order: Path, log: IO[str], machine: Machine, place: int, patience_s: float) -> int:
    paths = [str(_ROOT), str(_ROOT / "kernels"), *filter(None, [os.environ.get("PYTHONPATH")])]
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("EP_COMM_")}
    environment = _DEFAULTS | inherited | _ENVIRONMENT | {"PYTHONPATH": os.pathsep.join(paths)}
    command, pipe = [sys.executable, "-m", contender.__name__, str(order)], subprocess.PIPE
    process = subprocess.Popen(command, 0, env=environment, stdin=pipe, stdout=pipe, stderr=log, start_new_session=True)
    with process, machine.process(process.pid), contextlib.suppress(ChildProcessError):
        _next_stage(process, machine.running_s, patience_s)  # It imports vLLM.
        with machine.memory(place, job.model.weight_bytes + job.cache_bytes + _BESIDE_WEIGHTS):
            try:
                if not job.only_start:
                    _next_stage(process, machine.running_s, patience_s)  # It starts, and warms up.
                with machine.alone(process.pid):
                    _next_stage(process, time.monotonic, patience_s)
            finally:
                process.kill()  # An engine can take long to shut down.
                process.wait()
    return process.returncode


def attempt(job: Job, folder: Path, machine: Machine, place: int, patience_s: float) -> dict[str, Any]:
    """The job's result, or under "failed" why there is none."""
    order, result, log = folder / "job.json", folder / "result.json", folder / "log.txt"
    if result.exists() and order.read_text() == job.as_json():
        return json.loads(result.read_text())
    folder.mkdir(parents=True, exist_ok=True)
    result.unlink(missing_ok=True)
    order.write_text(job.as_json())
    try:
        with log.open("w") as output:
            cause = f"it exited with {_run(job, order, output, machine, place, patience_s)}."
        errors = re.findall(r"^(?:\[rank0\]: )?([\w.]+(?:Error|Exception)\b.*)", log.read_text(errors="replace"), re.M)
        cause = errors[-1][:300] if errors else cause
    except TimeoutError:
        cause = f"it had no result after {patience_s:g} s."
    if not result.exists() and not machine.is_stopped:
        result.write_text(json.dumps({"failed": cause}))
    print(f"ended {folder}", file=sys.stderr, flush=True)
    return json.loads(result.read_text())


def attempt_all(jobs: Mapping[Path, Job], machine: Machine, patience_s: float) -> dict[Path, dict[str, Any]]:
    # A process that waits for the GPU's memory still holds the host's.
    with concurrent.futures.ThreadPoolExecutor(2 * machine.most_engines) as pool:
        try:
            each = (pool.submit(attempt, jobs[at], at, machine, place, patience_s) for place, at in enumerate(jobs))
            return {folder: running.result() for folder, running in zip(jobs, list(each), strict=True)}
        finally:
            pool.shutdown(wait=False, cancel_futures=True)
            machine.stop()


def compare(
    models: Mapping[str, Model],
    out: Path,
    sizes: Sizes,
    backends: Sequence[str] | None,
    patience_s: float,
    warm: bool,
    gpu_bytes: int = 0,
) -> tuple[str, bool]:
    """The report, and whether every model has a comparison."""

    def run(jobs: Mapping[Path, Job]) -> dict[Path, dict[str, Any]]:
        return attempt_all(jobs, Machine(gpu_bytes, len(os.sched_getaffinity(0))), patience_s)

    jobs = {
        out / name / backend: Job(model, backend, sizes)
        for name, model in models.items()
        for backend in (OURS, *(backends or model.backends))
    }
    results, again = run(jobs), {}
    for name in models if warm else ():
        ran = [folder for folder in jobs if folder.parent.name == name and "failed" not in results[folder]]
        again |= {Path(f"{folder}-warm"): dataclasses.replace(jobs[folder], only_start=True) for folder in ran[:2]}
    starts, sections = run(again), []
    for name, model in models.items():
        own, warmed = (
            {(jobs | again)[folder].backend: result for folder, result in each.items() if folder.parent.name == name}
            for each in (results, starts)
        )
        sections.append(table.section(f"{name}, {model.layers} layers", own, warmed))
    texts, are_compared = zip(*sections, strict=True)
    return "\n\n".join(("# vLLM end to end", *texts)) + "\n", all(are_compared)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--out", type=Path, required=True, metavar="DIR", help="gets report.md, the logs and the JSON")
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument(
        "--backends", nargs="+", help="stock's, by their --moe-backend names; by default all that may fit"
    )
    parser.add_argument("--layers", type=int, help="fewer than the real number, for a small GPU")
    parser.add_argument(
        "--patience-s", type=float, default=600, help="for a backend to start, with all that it compiles"
    )
    parser.add_argument("--warm-start", action="store_true", help="also time a second start, of ours and of stock")
    parser.add_argument(
        "--gpu-gib", type=float, help="for engines that start side by side; by default all that is free"
    )
    options = parser.parse_args()
    if options.layers is not None and options.layers < 1:
        parser.error("--layers must be at least 1")
    for name in options.backends or ():
        if name == OURS or not name.isidentifier():
            parser.error(f"--backends takes the names of vLLM's own backends, not {name!r}")
    models = {
        name: dataclasses.replace(MODELS[name], layers=options.layers or MODELS[name].layers) for name in options.models
    }
    out = options.out.absolute()
    gpu_bytes = torch.cuda.mem_get_info()[0] if options.gpu_gib is None else int(options.gpu_gib * 2**30)
    text, complete = compare(models, out, Sizes(), options.backends, options.patience_s, options.warm_start, gpu_bytes)
    (out / "report.md").write_text(text)
    print(text)
    sys.exit(not complete)


if __name__ == "__main__":
    main()
