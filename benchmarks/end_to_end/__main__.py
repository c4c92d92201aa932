"""Time vLLM on one GPU with each of its MoE backends and with ours, and check that the outputs agree.

    python -m benchmarks.end_to_end --out results

Each backend gets a process of its own. A second run with the same --out goes on where the first one ended.
"""

import argparse
import contextlib
import dataclasses
import json
import os
import re
import signal
import subprocess
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from benchmarks.end_to_end import contender, table
from benchmarks.end_to_end.contender import OURS, Job, Sizes
from benchmarks.end_to_end.models import MODELS, Model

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


def attempt(job: Job, folder: Path, patience_s: float) -> dict[str, Any]:
    """The job's result, or under "failed" why there is none."""
    order, result, log = folder / "job.json", folder / "result.json", folder / "log.txt"
    if result.exists() and order.read_text() == job.as_json():
        return json.loads(result.read_text())
    folder.mkdir(parents=True, exist_ok=True)
    result.unlink(missing_ok=True)
    order.write_text(job.as_json())
    print(f"running {folder}", file=sys.stderr, flush=True)
    paths = [str(_ROOT), str(_ROOT / "kernels"), *filter(None, [os.environ.get("PYTHONPATH")])]
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("EP_COMM_")}
    environment = _DEFAULTS | inherited | _ENVIRONMENT | {"PYTHONPATH": os.pathsep.join(paths)}
    with log.open("w") as output:
        command = [sys.executable, "-m", contender.__name__, str(order)]
        process = subprocess.Popen(command, env=environment, stdout=output, stderr=output, start_new_session=True)
    try:
        process.wait(patience_s)
    except subprocess.TimeoutExpired:
        result.write_text(json.dumps({"failed": f"it had no result after {patience_s:g} s."}))
    finally:
        # With the compilers that it has started.
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
    if not result.exists():
        errors = re.findall(r"^(?:\[rank0\]: )?([\w.]+(?:Error|Exception)\b.*)", log.read_text(errors="replace"), re.M)
        cause = errors[-1][:300] if errors else f"it exited with {process.returncode}."
        result.write_text(json.dumps({"failed": cause}))
    return json.loads(result.read_text())


def compare(
    models: Mapping[str, Model], out: Path, sizes: Sizes, backends: Sequence[str] | None, patience_s: float, warm: bool
) -> tuple[str, bool]:
    """The report, and whether every model has a comparison."""
    sections, complete = [], True
    for name, model in models.items():
        jobs = {backend: Job(model, backend, sizes) for backend in (OURS, *(backends or ("auto", *model.backends)))}
        results = {backend: attempt(job, out / name / backend, patience_s) for backend, job in jobs.items()}
        again = [backend for backend in jobs if warm and "failed" not in results[backend]][:2]
        starts = {
            backend: attempt(
                dataclasses.replace(jobs[backend], only_start=True), out / name / f"{backend}-warm", patience_s
            )
            for backend in again
        }
        text, is_compared = table.section(f"{name}, {model.layers} layers", results, starts)
        sections.append(text)
        complete &= is_compared
    return "\n\n".join(("# vLLM end to end", *sections)) + "\n", complete


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--out", type=Path, required=True, metavar="DIR", help="gets report.md, the logs and the JSON")
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument(
        "--backends", nargs="+", help="stock's, by their --moe-backend names; by default all that may fit"
    )
    parser.add_argument("--layers", type=int, help="fewer than the real number, for a small GPU")
    parser.add_argument("--patience-s", type=float, default=600, help="for one backend, with all that it compiles")
    parser.add_argument("--warm-start", action="store_true", help="also time a second start, of ours and of stock")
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
    text, complete = compare(models, out, Sizes(), options.backends, options.patience_s, options.warm_start)
    (out / "report.md").write_text(text)
    print(text)
    sys.exit(not complete)


if __name__ == "__main__":
    main()
