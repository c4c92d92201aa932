"""Runs a benchmark's jobs: on virtual ranks, on a GPU per rank where there are enough, or under a launcher."""

import argparse
import dataclasses
import functools
import gc
import json
import os
import sys
import tempfile
import time
import traceback
import zipfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
import triton

import ep_comm
from benchmarks.isolation import Lost, compile_ahead, isolated
from ep_comm.cli.bench.timing import Team
from ep_comm.cli.launching import World
from ep_comm.comm.connecting import resolve_device
from ep_comm.ranks.launchers import detect_launcher, launched_rank
from ep_comm.testing import run_ranks

Row = dict[str, Any]
OURS, PEER = "ep_comm", "flashinfer"
_GPU_PER_RANK_PATIENCE_S = 600.0


@dataclasses.dataclass(frozen=True)
class Job:
    label: Row
    """Starts each of its rows. Holds at least "suite" and "implementation"."""
    ranks: int
    work: Callable[[Team], Iterable[Row]]
    """Must be picklable."""
    compile: tuple[Callable[[int], object], ...] = ()
    patience_s: float = 60.0
    """How long it may go without a row."""
    versions: dict[str, str] = dataclasses.field(default_factory=dict)
    """The peer's releases, to which a row may add."""


def stack_versions() -> dict[str, str]:
    return {"torch": str(torch.__version__), "Triton": triton.__version__}


def new_parser(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("--peers", type=Path, action="append", default=[], metavar="DIR", help="where peers are; may be repeated")
    add("--json", type=Path, help="rewritten after every case")
    add("--only", choices=(OURS, PEER))
    add("--virtual", action="store_true", help="use one GPU even if there is one for each rank")
    add("--patience", type=float, help="seconds that a job may go without a result before it is killed")
    add("--budget-s", type=float, help="begin no new job after this many seconds")
    return parser


def add_peers(folders: Iterable[Path], scratch: str) -> None:
    """Put the folders first on the import path, and last the apache-tvm-ffi wheel if one lies in them."""
    for folder in folders:
        sys.path.insert(0, str(folder))
        for wheel in [*folder.glob("apache_tvm_ffi*.whl"), *folder.glob("wheels/apache_tvm_ffi*.whl")][:1]:
            with zipfile.ZipFile(wheel) as archive:
                archive.extractall(scratch)
    sys.path.append(scratch)


def _describe_gpus() -> Iterator[tuple[int, int]]:
    major, minor = torch.cuda.get_device_capability() if torch.cuda.is_available() else (0, 0)
    yield torch.cuda.device_count(), 10 * major + minor


def _rows(job: Job, virtual: bool) -> Iterator[Row]:
    """A job that ends early gives a last row with "skipped" or "failed"."""
    device = resolve_device(None)
    where = {"gpu": torch.cuda.get_device_name(device), "virtual": virtual}
    try:
        for row in job.work(Team(job.ranks, device, virtual)):
            yield where | row | {"versions": stack_versions() | job.versions | row.get("versions", {})}
    except ep_comm.UnavailableError as error:
        yield {"skipped": str(error)}
    except Exception as error:
        traceback.print_exc()
        yield {"failed": f"{type(error).__name__}: {error}"[:400]}
    gc.collect()
    torch.cuda.empty_cache()


def _rank_rows(job: Job) -> list[Row]:
    return list(_rows(job, virtual=False))


def _serve(jobs: Sequence[Job], virtual: bool) -> Iterator[Row]:
    """An empty row ends each job."""
    for job in jobs:
        if virtual:
            yield from _rows(job, virtual)
        else:
            yield from run_ranks(_rank_rows, job.ranks, job, device="cuda", timeout_s=_GPU_PER_RANK_PATIENCE_S)[0]
        yield {}


def _same_kernels(job: Job, other: Job) -> bool:
    return "transport" in job.label and all(job.label[n] == other.label.get(n) for n in ("implementation", "transport"))


def _in_own_processes(jobs: list[Job], options: argparse.Namespace, deadline: float) -> Iterator[tuple[Job, Row]]:
    [(gpus, sm)] = isolated(_describe_gpus, 120)
    if not gpus:
        sys.exit("this benchmark needs a CUDA device")
    compile_ahead([task for job in jobs for task in job.compile], sm)
    while jobs and time.monotonic() < deadline:
        # Jobs share a process until one fails. FlashInfer sizes its grids once a process, so rank counts don't mix.
        kind = jobs[0].label["implementation"], jobs[0].ranks, jobs[0].patience_s
        group = [job for job in jobs if (job.label["implementation"], job.ranks, job.patience_s) == kind]
        virtual = options.virtual or not 1 < group[0].ranks <= gpus
        patience = (options.patience or group[0].patience_s) if virtual else _GPU_PER_RANK_PATIENCE_S + 30
        rows = isolated(functools.partial(_serve, tuple(group), virtual), patience)
        try:
            for row in rows:
                if row:
                    yield group[0], row
                if not row or "failed" in row:
                    jobs.remove(group.pop(0))
                    if row or time.monotonic() > deadline or not group:
                        break
        except Lost as error:
            stuck = group[0]
            for job in [job for job in jobs if job is stuck or _same_kernels(job, stuck)]:
                jobs.remove(job)
                yield job, {"failed": str(error)} if job is stuck else {"skipped": "it got stuck in an earlier job"}
        rows.close()
    for job in jobs:
        yield job, {"skipped": "out of time"}


def _under_launcher(jobs: list[Job], launcher: str) -> Iterator[tuple[Job, Row]]:
    ep_comm.init()
    world = World(launcher, resolve_device(None))
    if world.mode != "gpu_per_rank":
        sys.exit(f"can't time {world.description}: under a launcher, each rank needs its own GPU")
    for job in jobs:
        if job.ranks in (1, world.size):
            yield from ((job, row) for row in _rows(job, virtual=job.ranks == 1))
        else:
            yield job, {"skipped": f"it needs {job.ranks} ranks, and {launcher} started {world.size}"}


def _progress(row: Row) -> str:
    names = ("suite", "implementation", "model", "transport", "format", "variant")
    label = " ".join(str(row[name]) for name in names if name in row)
    if "median_us" not in row:
        return f"{label}: {row.get('skipped') or row.get('failed')}"
    spread = f"({row['fastest_us']:.1f} to {row['slowest_us']:.1f})" if "fastest_us" in row else ""
    return f"{label:56} {row.get('tokens', ''):>6} {row['median_us']:9.1f} us {spread}"


def run(jobs: Iterable[Job], options: argparse.Namespace) -> list[Row]:
    """The rows of all jobs. They are saved as they come, so that a run that is cut short keeps them."""
    # Streams that share a hardware queue would make one rank wait behind another.
    os.environ["CUDA_DEVICE_MAX_CONNECTIONS"] = "32"
    start, launcher, rows = time.monotonic(), detect_launcher(), []
    chosen = [job for job in jobs if options.only in (None, job.label["implementation"])]
    deadline = start + (options.budget_s or float("inf"))
    with tempfile.TemporaryDirectory(prefix="ep-comm-peers-") as scratch:
        add_peers(options.peers, scratch)
        for job, row in _under_launcher(chosen, launcher) if launcher else _in_own_processes(chosen, options, deadline):
            rows.append(job.label | {"ranks": job.ranks} | row)
            if launched_rank() == 0:
                print(f"[{time.monotonic() - start:3.0f} s] {_progress(rows[-1])}", file=sys.stderr, flush=True)
                if options.json:
                    options.json.parent.mkdir(parents=True, exist_ok=True)
                    options.json.write_text(json.dumps(rows, indent=1))
    return rows


def finish(rows: Sequence[Row], text: str) -> None:
    """Print the tables once, and fail if one of our own jobs did."""
    if launched_rank() == 0:
        print(text)
    if any("failed" in row and row.get("implementation") == OURS for row in rows):
        sys.exit("one of ep_comm's own jobs failed")
