"""The communicators behind one buffer, each made at the first call that needs it."""

import contextlib
import dataclasses
import itertools
import logging
import os
import threading
import weakref
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from ep_comm.comm.communicator import Communicator
from ep_comm.comm.connecting import connect
from ep_comm.data.config import Config
from ep_comm.data.errors import ArgumentError, UnavailableError
from ep_comm.data.quantized import describe
from ep_comm.integrations.deep_ep._trips import Channel

# Both servers overlap two micro-batches, and so does Megatron.
OPEN_BATCHES = 2
# Ranks of a server load and compile at their own pace.
_TIMEOUT_S = 600.0
# A larger capacity compiles new kernels, so on a GPU start at the servers' usual prefill chunk.
_SMALLEST_CAPACITY = {"cuda": 8192, "cpu": 64}
# In a return by pick, these send top_k rows for every row of a return of sums, and between hosts too.
_PADS_PICKS = ("naive", "two_level")

log = logging.getLogger("ep_comm.deep_ep")


class Shape(NamedTuple):
    """What a buffer learns only from its calls."""

    hidden: int
    dtype: torch.dtype
    experts: int
    top_k: int
    capacity: int
    device: torch.device


class Mode(NamedTuple):
    """What a channel is for."""

    name: str
    trips: int
    """How many dispatches can await their combine at no cost."""
    is_for_prefill: bool = False
    """Otherwise a CUDA graph must be able to capture it."""
    by_pick: bool = False
    weighs_at_combine: bool = False
    """Then it returns by pick where that is cheap. Elsewhere the weights take a lane of their own."""


class Channels:
    def __init__(self, group: Any, capacity: int = 0, timeout_s: float | None = None) -> None:
        """`capacity` is the most tokens a rank that the caller expects, if it has said so."""
        self.rank, self.size = check_group(group).rank(), group.size()
        self._group, self._capacity, self._timeout_s = group, capacity, timeout_s
        self._channels: dict[tuple[Mode, Shape], Channel] = {}
        self._closed = False
        with _LIVE_LOCK:
            _LIVE[next(_NUMBERS)] = self

    def has(self, mode: Mode, shape: Shape) -> bool:
        return (mode, shape) in self._channels

    def get(self, mode: Mode, shape: Shape) -> Channel:
        """Collective the first time. A channel stays until `close`, since a graph may hold its addresses."""
        if (channel := self._channels.get((mode, shape))) is not None:
            return channel
        if is_capturing(shape.device):
            raise ArgumentError(f"the first call with {shape} sets up memory, so make it before capturing a graph")
        experts_per_rank(shape.experts, self.size)
        sizes, timeout_s = (shape.hidden, shape.experts, shape.top_k, shape.capacity), _timeout_s(self._timeout_s)
        config = Config(*sizes, shape.dtype, timeout_s, max_in_flight=mode.trips, batch_invariant=mode.by_pick)
        # DeepEP's programs often make the GPU their default device, but connecting also makes host tensors.
        with torch.device("cpu"):
            comm = (self._connect_for_weights if mode.weighs_at_combine else self._connect)(config, shape.device, mode)
        way = f"{comm.transport} ({comm.transport_reason}), returning "
        way += "each pick" if comm.config.batch_invariant else "partial sums"
        message = "ep_comm serves DeepEP's %s on %s: hidden %d, %d experts, top-%d, %d tokens a rank"
        log.info(message, mode.name, way, *sizes)
        channel = self._channels[mode, shape] = Channel(comm, mode.trips)
        return channel

    def with_room(self, mode: Mode, shape: Shape) -> Channel:
        """One of the expected capacity. Past that, the smallest that holds `shape`, or a new one at a power of two."""
        if shape.capacity <= self._capacity:
            return self.get(mode, shape._replace(capacity=self._capacity))
        roomy = [
            known.capacity
            for known_mode, known in self._channels
            if known_mode == mode and known.capacity >= shape.capacity
            if known._replace(capacity=shape.capacity) == shape
        ]
        tokens = max(shape.capacity, _SMALLEST_CAPACITY[shape.device.type] * mode.is_for_prefill)
        return self.get(mode, shape._replace(capacity=min(roomy, default=1 << (tokens - 1).bit_length())))

    def _connect(self, config: Config, device: torch.device, mode: Mode) -> Communicator:
        transport = _transport()
        if transport != "auto" or device.type != "cuda":
            return connect(config, self._group, transport, device=device)
        if mode.is_for_prefill:
            # Its peer memory doesn't grow with the batch. Where it can't be had, "auto" gives the reason.
            with contextlib.suppress(UnavailableError):
                return connect(config, self._group, "two_sided", device=device)
        return connect(config, self._group, device=device, capturable=not mode.is_for_prefill)

    def _connect_for_weights(self, config: Config, device: torch.device, mode: Mode) -> Communicator:
        if _transport() not in _PADS_PICKS:
            with contextlib.suppress(UnavailableError):
                comm = self._connect(dataclasses.replace(config, batch_invariant=True), device, mode)
                if comm.transport not in _PADS_PICKS:
                    return comm
                comm.close()
        return self._connect(dataclasses.replace(config, max_in_flight=mode.trips + 1), device, mode)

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


_LIVE: weakref.WeakValueDictionary[int, Channels] = weakref.WeakValueDictionary()
_LIVE_LOCK, _NUMBERS = threading.Lock(), itertools.count()


def live_channels() -> list[Channels]:
    """Of each buffer of this process, oldest first. Thread-safe."""
    with _LIVE_LOCK:
        return list(_LIVE.values())


def live_communicators() -> list[Communicator]:
    """Of all buffers of this process. A buffer has none until tokens go through it. Thread-safe."""
    return [comm for channels in live_channels() for comm in channels.communicators()]


def check_buffers() -> None:
    """Raise any fault that a buffer of this process has recorded. Doesn't wait for the device. Thread-safe."""
    for comm in live_communicators():
        comm.check(wait=False)


def check_group(group: Any) -> dist.ProcessGroup:
    if not isinstance(group, dist.ProcessGroup):
        raise ArgumentError(f"group must be a process group that includes this process, not {describe(group)}")
    return group


def experts_per_rank(experts: Any, ranks: int) -> int:
    if not isinstance(experts, int) or experts < 1 or experts % ranks:
        raise ArgumentError(f"num_experts must be a positive multiple of the {ranks} ranks, not {experts!r}")
    return experts // ranks


def is_capturing(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


def _transport() -> str:
    return os.environ.get("EP_COMM_DEEP_EP_TRANSPORT") or "auto"


def _timeout_s(chosen_s: float | None) -> float:
    if chosen_s is not None:
        return chosen_s
    setting = os.environ.get("EP_COMM_TIMEOUT_S") or _TIMEOUT_S
    try:
        return float(setting)
    except ValueError:
        raise ArgumentError(f"EP_COMM_TIMEOUT_S must be a number of seconds, not {setting!r}") from None
