"""Runs work in processes of its own, since a peer can hang the GPU, and compiles kernels ahead on all cores."""

import concurrent.futures
import multiprocessing
import os
import sys
from collections.abc import Callable, Iterable, Iterator
from multiprocessing.connection import Connection
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from ep_comm import Config
from ep_comm.comm.connecting import connect_group
from ep_comm.ranks.group import Group
from ep_kernels.runtime.launch import compile_only

_Item = TypeVar("_Item")

# Forking spares each process the seconds of importing torch. So the parent must never touch CUDA.
_FORK = multiprocessing.get_context("fork")


class Lost(Exception):
    """A process died, or was killed for making no progress."""


def _serve(produce: Callable[[], Iterable[Any]], pipe: Connection) -> None:
    for item in produce():
        pipe.send(item)
    sys.stdout.flush()
    pipe.send(None)


def isolated(produce: Callable[[], Iterable[_Item]], patience_s: float) -> Iterator[_Item]:
    """The items of `produce()`, from a new process. It is killed after `patience_s` without one."""
    reader, writer = _FORK.Pipe(duplex=False)
    sys.stdout.flush()
    process = _FORK.Process(target=_serve, args=(produce, writer))
    process.start()
    writer.close()
    try:
        while reader.poll(patience_s):
            if (item := reader.recv()) is None:
                return
            yield item
        raise Lost(f"no result in {patience_s:g} s")
    except EOFError:
        raise Lost("its process died") from None
    finally:
        process.kill()
        process.join()


def compile_transport(config: Config, ranks: int, transport: str, format: str, sm: int, layout: str = "rows") -> None:
    """Fill Triton's cache with a transport's kernels, without using the GPU."""
    store, neighbours = dist.HashStore(), dict[int, Any]()

    def join(rank: int) -> None:
        with compile_only(sm):
            group = Group(rank, ranks, store, 300.0, neighbours=neighbours)
            comm = connect_group(config, group, transport, torch.device("cpu"), 1)
            if rank == 0:
                comm.warm_up([format], layouts=[layout])

    with concurrent.futures.ThreadPoolExecutor(ranks) as pool:
        list(pool.map(join, range(ranks)))


def compile_ahead(tasks: Iterable[Callable[[int], object]], sm: int) -> None:
    """Run `task(sm)` for each task, on all cores. A kernel that is missed only compiles later."""
    with concurrent.futures.ProcessPoolExecutor(len(os.sched_getaffinity(0)), _FORK) as pool:
        for future in [pool.submit(task, sm) for task in tasks]:
            if error := future.exception():
                print(f"could not compile ahead: {type(error).__name__}: {error}"[:400], file=sys.stderr)
