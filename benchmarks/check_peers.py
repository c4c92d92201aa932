"""Run every peer of the experts and of the layer once, and check its output. Do this after upgrading one.

    python -m benchmarks.check_peers --peers DIR

Each runs in a process of its own, so one that crashes or hangs hides no other. They all run at once, which makes the
compilers' waits overlap, and the times only a rough guide. The exit status is 1 unless every peer passed.
"""

import argparse
import concurrent.futures
import contextlib
import json
import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from benchmarks import experts, layer
from benchmarks.experts_problem import MODELS
from benchmarks.harness import OURS, PEER, Row
from benchmarks.tables import versions_line

_LOG_LINES = 6


def commands(model: str, tokens: int) -> Iterator[tuple[str, list[str]]]:
    """A label, and the arguments of Python."""
    for format, names in experts.FORMATS.items():
        for name in (name for name in names if not name.startswith(OURS)):
            case = f"--models {model} --formats {format} --contenders {name} --tokens {tokens}"
            yield f"{name} {format}", f"-m benchmarks.experts {case} --workers 0".split()
    for name in layer.LAYERS:
        case = f"--models {name} --tokens {layer.TOKENS[0]}"
        yield f"layer {name}", f"-m benchmarks.layer {case} --only {PEER} --virtual".split()


def run(arguments: list[str], folders: list[Path], timeout_s: float) -> tuple[list[Row], str]:
    """The command's rows, with one more if it ended badly, and what it wrote to stderr."""
    path = os.pathsep.join([*map(str, folders), *filter(None, [os.environ.get("PYTHONPATH")])])
    with tempfile.TemporaryDirectory() as scratch, Path(scratch, "log").open("w+") as log:
        result = Path(scratch, "rows.json")
        process = subprocess.Popen(
            [sys.executable, *arguments, "--json", str(result)],
            env=os.environ | {"PYTHONPATH": path},
            stdout=subprocess.DEVNULL,
            stderr=log,
            start_new_session=True,
        )
        try:
            failure = f"it exited with {process.returncode}" if process.wait(timeout_s) else None
        except subprocess.TimeoutExpired:
            failure = f"it didn't end in {timeout_s:g} s"
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)  # With its compilers and workers.
        process.wait()
        rows = json.loads(result.read_text() or "[]") if result.exists() else []
        if failure or not rows:
            rows.append({"failed": failure or "it gave no result"})
        log.seek(0)
        return rows, log.read()


def _problem(row: Row) -> str | None:
    return row.get("failed") or row.get("skipped") or row.get("failed_variant")


def describe(label: str, rows: list[Row], log: str) -> Iterator[str]:
    for row in rows:
        if us := row.get("us", row.get("median_us")):
            yield f"ok      {label:26}{us:9.1f} us, error {row['error']:.4f} ({row['variant']})"
        if problem := _problem(row):
            yield f"FAILED  {label:26}{problem}"
    if any("failed" in row for row in rows):
        yield from (f"    {line[:200]}" for line in log.splitlines()[-_LOG_LINES:])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("--peers", type=Path, action="append", default=[], metavar="DIR", help="where peers are; may be repeated")
    add("--model", choices=MODELS, default="qwen3-235b-ep8", help="the experts' shape")
    add("--tokens", type=int, default=128)
    add("--timeout-s", type=float, default=300)
    add("--logs", type=Path, metavar="FILE", help="gets all that the peers wrote to stderr")
    options = parser.parse_args()
    tasks, all_rows, logs = dict(commands(options.model, options.tokens)), [], ""
    with concurrent.futures.ThreadPoolExecutor(len(tasks)) as pool:
        labels = {pool.submit(run, task, options.peers, options.timeout_s): label for label, task in tasks.items()}
        for future in concurrent.futures.as_completed(labels):
            rows, log = future.result()
            all_rows += rows
            print(*describe(labels[future], rows, log), sep="\n", flush=True)
            if options.logs:
                options.logs.write_text(logs := f"{logs}== {labels[future]}\n{log}\n")
    print(*versions_line(all_rows))
    sys.exit(any(map(_problem, all_rows)))


if __name__ == "__main__":
    main()
