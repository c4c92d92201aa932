"""Runs a function on several ranks, each in its own process."""

import contextlib
import datetime
import faulthandler
import multiprocessing
import multiprocessing.connection
import os
import pickle
import shutil
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Collection, Iterator
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from ep_comm.comm.connecting import resolve_device
from ep_comm.data.config import check_ranks
from ep_comm.data.errors import ArgumentError, Error, FaultError
from ep_comm.ranks.default_group import make_default_group

_Result = TypeVar("_Result")
# After one rank has failed, the others get this long to report their own view.
_GRACE_S = 5.0
PRELOADED = ["ep_comm.testing"]
"""The modules that the ranks' fork server imports."""


class RankError(Error):
    """A rank started by `run_ranks` raised, died or hung."""

    _has_lines = True
    has_cause = False
    """A rank died, or raised something other than a `FaultError`."""


@contextlib.contextmanager
def temporary_folder() -> Iterator[str]:
    """Removed by this process only. `TemporaryDirectory` has an exit handler, which a forked child would run."""
    folder, process = tempfile.mkdtemp(prefix="ep-comm-"), os.getpid()
    try:
        yield folder
    finally:
        if os.getpid() == process:
            shutil.rmtree(folder)


def _rank_main(
    pipe: multiprocessing.connection.Connection,
    job: bytes,
    rank: int,
    size: int,
    folder: str,
    on_gpu: bool,
    environment: dict[str, str],
) -> None:
    os.environ.clear()
    os.environ.update(environment | {"RANK": str(rank), "LOCAL_RANK": str(rank), "WORLD_SIZE": str(size)})
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    faulthandler.enable()
    # A child that the rank forks, such as a data loader, must neither answer for it nor hide its death.
    process = os.getpid()
    os.register_at_fork(after_in_child=pipe.close)
    try:
        torch.set_num_threads(max(1, len(os.sched_getaffinity(0)) // size))
        if not on_gpu:
            os.environ["CUDA_VISIBLE_DEVICES"] = ""
        elif size > torch.cuda.device_count():
            # Virtual ranks ask for many hardware queues, which all processes on a GPU take from one pool.
            os.environ.pop("CUDA_DEVICE_MAX_CONNECTIONS", None)
        # A file outlives any one rank, so survivors can still form a new group.
        store = dist.FileStore(os.path.join(folder, "store"), -1)
        make_default_group(store, rank, size, rank, on_gpu, datetime.timedelta(minutes=10))
        function, args = pickle.loads(job)
        outcome = pickle.dumps((None, function(*args)))
    except BaseException as error:
        if os.getpid() != process:
            raise
        outcome = pickle.dumps(((isinstance(error, FaultError), traceback.format_exc()), None))
    if os.getpid() != process:
        return
    sys.stdout.flush()
    sys.stderr.flush()
    pipe.send_bytes(outcome)
    # Leaving early would cut connections that slower ranks still use.
    with contextlib.suppress(EOFError):
        pipe.recv_bytes()


def run_ranks(
    function: Callable[..., _Result],
    ranks: int,
    *args: Any,
    device: torch.device | str | None = None,
    timeout_s: float = 600.0,
    may_die: Collection[int] = (),
) -> list[_Result]:
    """Call `function(*args)` in `ranks` new processes that have a default process group, and return their results.

    The function, its arguments and its result must be picklable. With `device="cpu"` the ranks see no GPU;
    otherwise they take the GPUs in turn, if there are any. Ranks in `may_die` aren't waited for once the others
    are done, and give None if they have not answered.
    """
    check_ranks(ranks)
    on_gpu = resolve_device(device).type == "cuda" if device is not None else torch.cuda.is_available()
    # Forking from a server that has already imported torch makes a rank start in milliseconds.
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(PRELOADED)
    try:
        job = pickle.dumps((function, args))
    except (pickle.PicklingError, AttributeError, TypeError) as error:
        raise ArgumentError(f"run_ranks needs a module-level function and picklable arguments: {error}") from error
    with temporary_folder() as folder:
        pipes, processes = [], []
        try:
            for rank in range(ranks):
                ours, theirs = context.Pipe()
                arguments = (theirs, job, rank, ranks, folder, on_gpu, dict(os.environ))
                process = context.Process(target=_rank_main, args=arguments)
                process.start()
                theirs.close()
                pipes.append(ours)
                processes.append(process)
            return _collect(pipes, processes, timeout_s, may_die)
        finally:
            for process in processes:
                process.kill()
                process.join()


def _collect(pipes: list[Any], processes: list[Any], timeout_s: float, may_die: Collection[int]) -> list[Any]:
    results: list[Any] = [None] * len(pipes)
    failures: list[tuple[bool, str]] = []
    waiting, deadline = set(range(len(pipes))), time.monotonic() + timeout_s
    while waiting - set(may_die):
        ready = multiprocessing.connection.wait([pipes[rank] for rank in waiting], deadline - time.monotonic())
        if not ready:
            failures.append((True, f"ranks {sorted(waiting)} were still running, and have been stopped"))
            break
        for rank in map(pipes.index, ready):
            waiting.remove(rank)
            try:
                failure, results[rank] = pickle.loads(pipes[rank].recv_bytes())
            except (EOFError, ConnectionResetError):
                processes[rank].join(_GRACE_S)
                failure = None if rank in may_die else (False, f"exit code {processes[rank].exitcode}")
            if failure:
                failures.append((failure[0], f"rank {rank} failed: {failure[1]}"))
                deadline = min(deadline, time.monotonic() + _GRACE_S)
    if failures:
        # Causes first, then the faults that they caused on other ranks.
        error = RankError("\n".join(text for _, text in sorted(failures)))
        error.has_cause = not all(is_echo for is_echo, _ in failures)
        raise error
    return results
