"""What the benchmarks across ranks share: a process for each job, kernels compiled ahead, and a file of results."""

import concurrent.futures
import json
import multiprocessing
import os
import sys
import tempfile
import traceback
import zipfile
from collections.abc import Callable, Iterable, Iterator
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from ep_comm import Config, UnavailableError
from ep_comm._connect import connect_group
from ep_comm._group import Group
from ep_kernels.launch import compile_only

Row = dict[str, Any]

# Forking spares each job the seconds of importing torch. So this process must never touch CUDA.
_FORK = multiprocessing.get_context("fork")


def set_up(peers: Iterable[Path]) -> None:
    """Put the peers' folders on the import path, with the apache-tvm-ffi wheel if one lies in them."""
    # Streams that share a hardware queue would make one rank wait behind another.
    os.environ["CUDA_DEVICE_MAX_CONNECTIONS"] = "32"
    for folder in peers:
        sys.path.append(str(folder))
        for wheel in [*folder.glob("apache_tvm_ffi*.whl"), *folder.glob("wheels/apache_tvm_ffi*.whl")][:1]:
            sys.path.append(tempfile.mkdtemp(prefix="ep-comm-peer-"))
            with zipfile.ZipFile(wheel) as archive:
                archive.extractall(sys.path[-1])


def _serve(job: Callable[[], Iterable[Row]], pipe: Connection) -> None:
    try:
        for row in job():
            pipe.send(row)
    except UnavailableError as error:
        pipe.send({"skipped": str(error)})
    except Exception as error:
        traceback.print_exc()
        pipe.send({"failed": f"{type(error).__name__}: {error}"[:400]})
    pipe.send(None)
    sys.stdout.flush()
    # Tearing CUDA down in order takes seconds, or forever if a kernel hangs.
    os._exit(0)


def isolated(job: Callable[[], Iterable[Row]], patience_s: float) -> Iterator[Row]:
    """The rows of `job`, run in its own process. It is killed after `patience_s` with no row, since peers can hang.

    A job that ends early gives a last row with "skipped" or "failed".
    """
    reader, writer = _FORK.Pipe(duplex=False)
    sys.stdout.flush()
    process = _FORK.Process(target=_serve, args=(job, writer))
    process.start()
    writer.close()
    try:
        while reader.poll(patience_s):
            if (row := reader.recv()) is None:
                return
            yield row
        yield {"failed": f"no result in {patience_s:g} s"}
    except EOFError:
        yield {"failed": "its process died"}
    finally:
        process.kill()
        process.join()


def compile_transport(config: Config, ranks: int, transport: str, format: str, sm: int) -> None:
    """Fill Triton's cache with a transport's kernels, without using the GPU."""
    store, neighbours = dist.HashStore(), dict[int, Any]()

    def join(rank: int) -> None:
        with compile_only(sm):
            group = Group(rank, ranks, store, 300.0, neighbours=neighbours)
            comm = connect_group(config, group, transport, torch.device("cpu"), 1)
            if rank == 0:
                comm.warm_up([format])

    with concurrent.futures.ThreadPoolExecutor(ranks) as pool:
        list(pool.map(join, range(ranks)))


def _compile(task: Callable[[int], object]) -> None:
    if torch.cuda.is_available():
        major, minor = torch.cuda.get_device_capability()
        task(10 * major + minor)


def compile_ahead(tasks: Iterable[Callable[[int], object]]) -> None:
    """Run `task(sm)` for each task, on all cores. A kernel that is missed only compiles later."""
    with concurrent.futures.ProcessPoolExecutor(len(os.sched_getaffinity(0)), _FORK) as pool:
        for future in [pool.submit(_compile, task) for task in tasks]:
            if error := future.exception():
                print(f"could not compile ahead: {type(error).__name__}: {error}", file=sys.stderr)


class Results:
    """Rows that are saved as they come, so that a run that is cut short keeps them."""

    def __init__(self, path: Path | None) -> None:
        self.rows: list[Row] = []
        self._path = path

    def add(self, row: Row) -> None:
        self.rows.append(row)
        if self._path:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            self._path.write_text(json.dumps(self.rows, indent=1))
