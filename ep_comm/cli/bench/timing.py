"""Runs and times one piece of work on all the ranks that a process drives."""

import contextlib
import dataclasses
import itertools
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Protocol, TypeVar

import torch
import torch.distributed as dist

from ep_comm.comm.communicator import Communicator
from ep_comm.comm.connecting import connect
from ep_comm.data.config import Config
from ep_comm.testing._partitions import partition
from ep_comm.testing._virtual import virtual_ranks
from ep_comm.transports import TRANSPORT_CLASSES
from ep_kernels.runtime.launch import multiprocessors

_Result = TypeVar("_Result")


class Driver(Protocol):
    """`work` takes a rank. Results are by rank, for the ranks of this process."""

    method: str

    def once(self, work: Callable[[int], _Result]) -> dict[int, _Result]: ...

    def time(self, work: Callable[[int], object], rounds: int, repeats: int) -> list[float]:
        """`repeats` samples of the microseconds of one round, each a mean over at most `rounds`."""
        ...


class GraphDriver:
    """One thread drives every rank, through one CUDA graph per rank.

    Nothing is launched eagerly. Loading a kernel waits for those that are running, which may be waiting for the very
    rank that loads; a capture loads its kernels while none runs.
    """

    method = "CUDA graphs"

    def __init__(self, streams: Mapping[int, torch.cuda.Stream]) -> None:
        self.streams = streams

    def _capture(self, work: Callable[[int], _Result]) -> tuple[dict[int, torch.cuda.CUDAGraph], dict[int, _Result]]:
        self.synchronize()
        graphs, results = {}, {}
        for rank, stream in self.streams.items():
            with torch.cuda.stream(stream):
                graph = graphs[rank] = torch.cuda.CUDAGraph()
                graph.capture_begin(capture_error_mode="relaxed")
                try:
                    results[rank] = work(rank)
                finally:
                    graph.capture_end()
        self.synchronize()
        return graphs, results

    def _replay(self, graphs: Mapping[int, torch.cuda.CUDAGraph]) -> list[torch.cuda.Event]:
        ends = []
        for rank, stream in self.streams.items():
            with torch.cuda.stream(stream):
                graphs[rank].replay()
                ends.append(torch.cuda.Event(enable_timing=True))
                ends[-1].record(stream)
        return ends

    def synchronize(self) -> None:
        for stream in (torch.cuda.current_stream(), *self.streams.values()):
            stream.synchronize()

    def once(self, work: Callable[[int], _Result]) -> dict[int, _Result]:
        graphs, results = self._capture(work)
        self._replay(graphs)
        self.synchronize()
        return results

    def time(self, work: Callable[[int], object], rounds: int, repeats: int) -> list[float]:
        def repeat(rank: int) -> None:
            for _ in range(rounds):
                work(rank)

        graphs, _ = self._capture(repeat)
        # Two replays go untimed: they upload the graphs, and let the host get ahead of the device.
        ends = [self._replay(graphs) for _ in range(repeats + 2)][1:]
        self.synchronize()
        return [
            1000 * max(start.elapsed_time(end) for start, end in zip(before, after, strict=True)) / rounds
            for before, after in itertools.pairwise(ends)
        ]


class EagerDriver:
    """The host's clock around plain calls: for the CPU, and for transports that synchronize in a step."""

    method = "eager calls"

    def __init__(self, each: Callable[[Callable[[int], Any]], dict[int, Any]], device: torch.device) -> None:
        self._each, self._device = each, device

    def _synchronize(self) -> None:
        if self._device.type == "cuda":
            torch.cuda.current_stream(self._device).synchronize()

    def once(self, work: Callable[[int], _Result]) -> dict[int, _Result]:
        return self._each(work)

    def time(self, work: Callable[[int], object], rounds: int, repeats: int) -> list[float]:
        # There is no graph launch to hide, and an interpreted round takes a tenth of a second.
        rounds = min(rounds, 10 if self._device.type == "cuda" else 1)

        def clock(rank: int) -> list[float]:
            ends = []
            # The first sample goes untimed: it lines the ranks up.
            for _ in range(repeats + 1):
                for _ in range(rounds):
                    work(rank)
                self._synchronize()
                ends.append(time.perf_counter())
            return [1e6 * (end - start) / rounds for start, end in itertools.pairwise(ends)]

        return [max(samples) for samples in zip(*self.once(clock).values(), strict=True)]


@dataclasses.dataclass(frozen=True)
class Team:
    """The ranks of a measurement: all in this process if `virtual`, or else one in each of the default group's."""

    size: int
    device: torch.device
    virtual: bool
    islands: int = 1
    """Of virtual ranks."""

    @property
    def local_ranks(self) -> list[int]:
        return list(range(self.size)) if self.virtual else [dist.get_rank()]

    @property
    def multiprocessors(self) -> int:
        """Of each rank."""
        on_partitions = self.virtual and self.device.type == "cuda"
        return partition(self.device, self.size)[1] if on_partitions else multiprocessors(self.device)

    def graph_driver(self) -> GraphDriver:
        streams = partition(self.device, self.size)[0] if self.virtual else [torch.cuda.Stream(self.device)]
        return GraphDriver(dict(zip(self.local_ranks, streams, strict=True)))

    def gather(self, value: _Result) -> list[_Result]:
        """`value` from every process."""
        if self.virtual:
            return [value]
        values: list[Any] = [None] * self.size
        dist.all_gather_object(values, value)
        return values

    @contextlib.contextmanager
    def connect(self, config: Config, transport: str) -> Iterator[tuple[dict[int, Communicator], Driver]]:
        """The communicators of this process, and the best way to time them."""
        with self.drivers(config, transport) as (comms, best, _):
            yield comms, best

    @contextlib.contextmanager
    def drivers(self, config: Config, transport: str) -> Iterator[tuple[dict[int, Communicator], Driver, Driver]]:
        """As `connect`, and then the way to time steps that synchronize with the host."""
        in_graphs = self.device.type == "cuda" and TRANSPORT_CLASSES[transport].needs_peer_memory
        if self.virtual:
            with virtual_ranks(config, self.size, transport, device=self.device, islands=self.islands) as ranks:
                eager = EagerDriver(lambda work: dict(enumerate(ranks.run(lambda comm: work(comm.rank)))), self.device)
                yield dict(enumerate(ranks)), self.graph_driver() if in_graphs else eager, eager
        else:
            with connect(config, transport=transport, device=self.device) as comm:
                eager = EagerDriver(lambda work: {comm.rank: work(comm.rank)}, self.device)
                yield {comm.rank: comm}, self.graph_driver() if in_graphs else eager, eager
