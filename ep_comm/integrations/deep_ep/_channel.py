"""The communicators behind one `Buffer`, each made at the first call that needs it, and their open batches."""

import contextlib
import logging
import os
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from ep_comm.comm.communicator import Communicator
from ep_comm.comm.connecting import connect
from ep_comm.comm.pending import Pending
from ep_comm.data.batch import Batch
from ep_comm.data.config import Config
from ep_comm.data.errors import ArgumentError, UnavailableError

# Both servers overlap two micro-batches.
OPEN_BATCHES = 2
# Ranks of a server load and compile at their own pace.
_TIMEOUT_S = 600.0
# A larger capacity compiles new kernels, so on a GPU start at the servers' usual prefill chunk.
_SMALLEST_CAPACITY = {"cuda": 8192, "cpu": 64}

_log = logging.getLogger("ep_comm.deep_ep")


class Shape(NamedTuple):
    """What a `Buffer` learns only from its calls."""

    hidden: int
    dtype: torch.dtype
    experts: int
    top_k: int
    capacity: int
    device: torch.device


class Trip:
    """One batch, from its dispatch until its sums are home. Then it lets go of every tensor."""

    def __init__(self, channel: "Channel", arriving: Pending[Batch]) -> None:
        self.channel = channel
        self._arriving: Pending[Batch] | None = arriving
        self._returning: Pending[torch.Tensor] | None = None

    @property
    def is_open(self) -> bool:
        """Whether its sums have yet to be sent."""
        return self._arriving is not None

    def batch(self) -> Batch:
        assert self._arriving is not None
        return self._arriving.wait()

    def arrive(self) -> None:
        if self.is_open:
            self.batch()

    def send_back(self, partial: torch.Tensor, out: torch.Tensor | None = None, **options: Any) -> Pending[Any]:
        self._returning = self.channel.comm.finalize_async(partial, self.batch(), out, **options)
        self._arriving = None
        return self._returning

    def finalize(self, partial: torch.Tensor, out: torch.Tensor | None = None, **options: Any) -> torch.Tensor:
        """`send_back` and `finish` in one call, which saves launches."""
        output = self.channel.comm.finalize(partial, self.batch(), out, **options)
        self._arriving = None
        self.finish()
        return output

    def finish(self) -> None:
        """Free the batch's place in the communicator. If it was never combined, junk goes home and is dropped."""
        if self.is_open:
            self.send_back(self.batch().expert_output)
        if self._returning is not None:
            self._returning.wait()
            self._returning = None
        if self in self.channel.trips:
            self.channel.trips.remove(self)


class Channel:
    """A communicator that, like DeepEP, never refuses a dispatch because earlier ones were not combined."""

    def __init__(self, comm: Communicator) -> None:
        self.comm = comm
        self.trips: list[Trip] = []

    def start(self, *arguments: Any, **options: Any) -> tuple[Trip, Pending[Batch]]:
        self._make_room()
        arriving = self.comm.prepare_async(*arguments, **options)
        self.trips.append(Trip(self, arriving))
        return self.trips[-1], arriving

    def prepare(self, *arguments: Any, **options: Any) -> Trip:
        """`start`, and wait for the batch."""
        self._make_room()
        batch = self.comm.prepare(*arguments, **options)
        self.trips.append(Trip(self, Pending(lambda: batch)))
        return self.trips[-1]

    def _make_room(self) -> None:
        """All ranks make the same calls, so all choose the same batch: one on its way home, or else the oldest."""
        if len(self.trips) < OPEN_BATCHES:
            return
        if is_capturing(self.comm.device):
            raise ArgumentError(f"a CUDA graph can hold {OPEN_BATCHES} dispatches that await their combine, not more")
        min(self.trips, key=lambda trip: trip.is_open).finish()


class Channels:
    def __init__(self, group: dist.ProcessGroup) -> None:
        self.rank, self.size = group.rank(), group.size()
        self._group = group
        self._channels: dict[tuple[str, Shape], Channel] = {}
        self._closed = False

    def get(self, purpose: str, shape: Shape, lanes: int = OPEN_BATCHES, prefill: bool = False) -> Channel:
        """Collective the first time. A channel stays until `close`, since a graph may hold its addresses."""
        if (purpose, shape) not in self._channels:
            if is_capturing(shape.device):
                raise ArgumentError(f"the first call with {shape} sets up memory, so make it before capturing a graph")
            experts_per_rank(shape.experts, self.size)
            sizes = (shape.hidden, shape.experts, shape.top_k, shape.capacity)
            config = Config(*sizes, dtype=shape.dtype, timeout_s=_timeout_s(), max_in_flight=lanes)
            # DeepEP's programs often make the GPU their default device, but connecting also makes host tensors.
            with torch.device("cpu"):
                comm = self._connect(config, shape.device, prefill)
            message = "ep_comm serves DeepEP's %s on %s (%s): hidden %d, %d experts, top-%d, %d tokens a rank"
            _log.info(message, purpose, comm.transport, comm.transport_reason, *sizes)
            self._channels[purpose, shape] = Channel(comm)
        return self._channels[purpose, shape]

    def with_room(self, purpose: str, shape: Shape) -> Channel:
        """The smallest channel that holds `shape`, or else a new one for prefill, at the next power of two."""
        roomy = [
            known
            for known_purpose, known in self._channels
            if known_purpose == purpose and known.capacity >= shape.capacity
            if known._replace(capacity=shape.capacity) == shape
        ]
        if roomy:
            return self._channels[purpose, min(roomy, key=lambda known: known.capacity)]
        tokens = max(shape.capacity, _SMALLEST_CAPACITY[shape.device.type])
        return self.get(purpose, shape._replace(capacity=1 << (tokens - 1).bit_length()), prefill=True)

    def _connect(self, config: Config, device: torch.device, prefill: bool) -> Communicator:
        transport = os.environ.get("EP_COMM_DEEP_EP_TRANSPORT") or "auto"
        if transport != "auto" or device.type != "cuda":
            return connect(config, self._group, transport, device=device)
        if prefill:
            # Its peer memory doesn't grow with the batch. Where it can't be had, "auto" gives the reason.
            with contextlib.suppress(UnavailableError):
                return connect(config, self._group, "two_sided", device=device)
        return connect(config, self._group, device=device, capturable=not prefill)

    def communicators(self) -> list[Communicator]:
        # A copy, because another thread may be connecting.
        return [channel.comm for channel in self._channels.copy().values()]

    def check(self, wait: bool = False) -> None:
        """Raise a fault of any channel: a graph may replay one that no later call uses."""
        if self._closed:
            raise ArgumentError("the buffer has been destroyed")
        for comm in self.communicators():
            comm.check(wait=wait)

    def close(self) -> None:
        self._closed = True
        while self._channels:
            self._channels.popitem()[1].comm.close()


def experts_per_rank(experts: int, ranks: int) -> int:
    if not isinstance(experts, int) or experts < 1 or experts % ranks:
        raise ArgumentError(f"num_experts must be a positive multiple of the {ranks} ranks, not {experts!r}")
    return experts // ranks


def is_capturing(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


def _timeout_s() -> float:
    setting = os.environ.get("EP_COMM_TIMEOUT_S") or _TIMEOUT_S
    try:
        return float(setting)
    except ValueError:
        raise ArgumentError(f"EP_COMM_TIMEOUT_S must be a number of seconds, not {setting!r}") from None
