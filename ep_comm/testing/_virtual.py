"""Several ranks inside one process, each with the product's own communicator."""

import concurrent.futures
import contextlib
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar, overload

import torch
import torch.distributed as dist

from ep_comm.comm.communicator import Communicator
from ep_comm.comm.connecting import connect_group, resolve_device
from ep_comm.data.config import Config, check_ranks
from ep_comm.data.errors import ArgumentError, FaultError
from ep_comm.data.islands import Islands, IslandsSpec
from ep_comm.ranks.group import Group
from ep_comm.testing._lockstep import Lockstep, keep_islands_in_step
from ep_comm.testing._partitions import partition

_Result = TypeVar("_Result")


class VirtualRanks(Sequence[Communicator]):
    """The communicators of all ranks. On a GPU each rank has its own stream and its own multiprocessors."""

    def __init__(
        self,
        config: Config,
        count: int,
        transport: str,
        device: torch.device,
        first_step: int = 1,
        islands: IslandsSpec = 1,
    ) -> None:
        index_of = Islands.of(islands, count).index_of
        self.device, self._process = device, os.getpid()
        self._streams, sm_count = partition(device, count) if device.type == "cuda" else ([], 1)
        store, neighbours = dist.HashStore(), dict[int, Any]()

        def join(rank: int) -> Communicator:
            group = Group(rank, count, store, config.timeout_s, neighbours=neighbours)
            return connect_group(config, group, transport, device, sm_count, first_step, island=str(index_of[rank]))

        self._comms = self._in_threads(join, count, lambda: None)
        if self._streams:
            keep_islands_in_step([comm.link.transport for comm in self])

    @overload
    def __getitem__(self, rank: int) -> Communicator: ...

    @overload
    def __getitem__(self, rank: slice) -> Sequence[Communicator]: ...

    def __getitem__(self, rank: int | slice) -> Communicator | Sequence[Communicator]:
        return self._comms[rank]

    def __len__(self) -> int:
        return len(self._comms)

    def on_rank(self, rank: int) -> contextlib.AbstractContextManager[Any]:
        """A context in which work goes to `rank`'s stream."""
        return torch.cuda.stream(self._streams[rank]) if self._streams else contextlib.nullcontext()

    def run(self, function: Callable[..., _Result], *args: Any) -> list[_Result]:
        """Call `function(comm, *args)` on all ranks at once, a thread each, and return the results in rank order."""
        transports = [comm.link.transport for comm in self]
        barrier, votes = threading.Barrier(min(len(comm.live_ranks) for comm in self)), dict[int, bool]()
        if self._streams and transports[0].needs_peer_memory:
            for comm in self:
                comm.link.transport = Lockstep(comm.link.transport, barrier, votes)  # type: ignore[assignment]

        def run_rank(rank: int) -> _Result:
            comm = self[rank]
            try:
                return function(comm, *args)
            except BaseException as error:
                if comm.link.is_alive:
                    comm.link.abort(error)
                raise

        try:
            return self._in_threads(run_rank, len(self), barrier.abort)
        finally:
            for comm, transport in zip(self, transports, strict=True):
                comm.link.transport = transport

    def _in_threads(self, function: Callable[[int], _Result], count: int, leave: Callable[[], None]) -> list[_Result]:
        grad, inference = torch.is_grad_enabled(), torch.is_inference_mode_enabled()

        def work(rank: int) -> _Result:
            try:
                with self.on_rank(rank), torch.inference_mode(inference), torch.set_grad_enabled(grad):
                    # Otherwise all ranks' backward passes would share the GPU's one autograd thread.
                    with torch.autograd.set_multithreading_enabled(False):
                        return function(rank)
            except BaseException as error:
                error.add_note(f"raised on virtual rank {rank}")
                leave()
                raise

        self._synchronize()
        with concurrent.futures.ThreadPoolExecutor(count) as pool:
            futures = [pool.submit(work, rank) for rank in range(count)]
        self._synchronize()
        if errors := [error for future in futures if (error := future.exception())]:
            # A FaultError is often just a peer's echo of the real one.
            raise min(errors, key=lambda error: isinstance(error, FaultError))
        return [future.result() for future in futures]

    def _synchronize(self) -> None:
        if self._streams:
            for stream in (torch.cuda.current_stream(self.device), *self._streams):
                stream.synchronize()

    def close(self) -> None:
        # A forked child that exits through the `with` block shares the ranks' sockets, and can't use their streams.
        if os.getpid() != self._process:
            return
        for rank, comm in enumerate(self):
            with self.on_rank(rank):
                comm.close()


@contextlib.contextmanager
def virtual_ranks(
    config: Config,
    ranks: int,
    transport: str = "one_sided",
    *,
    device: torch.device | str | None = None,
    islands: IslandsSpec = 1,
) -> Iterator[VirtualRanks]:
    """Connect `ranks` ranks inside this process, on one device. Use the result's `run` to drive them.

    `islands` splits them as if they were on several hosts: a count, or the ranks of each.
    """
    if not isinstance(config, Config):
        raise ArgumentError(f"config must be an ep_comm.Config, not a {type(config).__name__}")
    check_ranks(ranks)
    # With fewer hardware queues than ranks, one can get stuck behind another. CUDA reads this when it starts.
    os.environ.setdefault("CUDA_DEVICE_MAX_CONNECTIONS", "32")
    with contextlib.closing(VirtualRanks(config, ranks, transport, resolve_device(device), islands=islands)) as virtual:
        yield virtual
