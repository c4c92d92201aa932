"""What the card itself allows, measured in the same run: a large copy, and two empty launches."""

import functools
import statistics
from collections.abc import Iterator

import torch
import triton
import triton.language as tl

from benchmarks.harness import Row
from ep_comm.cli.bench.timing import GraphDriver, Team
from ep_kernels.runtime.launch import Bound
from ep_kernels.runtime.target import follow_previous_kernel

_COPY_BYTES = 2**29


@triton.jit
def _empty_kernel(unused: tl.int64) -> None:
    follow_previous_kernel()


@functools.cache
def copy_bytes_per_us(device: torch.device) -> float:
    """Counting bytes read and bytes written, on the whole GPU."""
    source = torch.randn(_COPY_BYTES // 4, device=device)
    target, driver = torch.empty_like(source), GraphDriver({0: torch.cuda.Stream(device)})
    # A kernel, because `copy_` in a graph reaches a fifth less.
    samples = driver.time(lambda _: torch.neg(source, out=target), rounds=4, repeats=5)
    return 2 * _COPY_BYTES / statistics.median(samples)


def measure(team: Team) -> Iterator[Row]:
    empty = Bound(_empty_kernel, team.device, overlap=True)
    samples = team.graph_driver().time(lambda _: (empty(1, 0), empty(1, 0)), rounds=500, repeats=5)
    yield {"median_us": statistics.median(samples), "copy_bytes_per_us": copy_bytes_per_us(team.device)}
