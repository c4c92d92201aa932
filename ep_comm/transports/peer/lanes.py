"""The memory of a rank's lanes: how it starts, who is in it, and how it is given up. Its addresses never change.

A lost rank is nothing to a kernel but words that it left behind: flags that are always up, and a header of no tokens.
What is sent to all ranks goes to a *dump* in its place.
"""

import dataclasses
import math
import threading
import weakref

import torch

from ep_comm.protocol.faults import Fault, Kind
from ep_comm.transports.base import Site
from ep_comm.transports.peer import memory
from ep_kernels.comm import layout as words
from ep_kernels.comm.arguments import Lane
from ep_kernels.comm.faults import RECORD_WORDS
from ep_kernels.comm.layout import LaneMap
from ep_kernels.numerics.sizes import round_up


def typed_view(buffer: torch.Tensor, offset: int, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
    return buffer[offset : offset + math.prod(shape) * dtype.itemsize].view(dtype).view(shape)


@dataclasses.dataclass(frozen=True)
class LaneMemory:
    """The memory of one batch in flight. Lanes share nothing, not even a step counter."""

    shared: torch.Tensor
    private: torch.Tensor
    addresses: Lane


class Lanes:
    def __init__(self, site: Site, layout: LaneMap) -> None:
        self._layout, self._count, self._device = layout, site.config.max_in_flight, site.device
        self._rank, self._size, self._timeout_s = site.rank, site.size, site.config.timeout_s
        self._memory = memory.provider_for(site.group, site.device, site.size)
        self._private_start = round_up(self._count * layout.peer_bytes, 2048)
        self.record = torch.zeros((self._count, RECORD_WORDS), dtype=torch.int64, pin_memory=site.device.type == "cuda")
        self.each: list[LaneMemory] = []
        self._dump: torch.Tensor | None = None
        self._earlier_counters = torch.zeros(layout.counts // 8, dtype=torch.int64, device="cpu")
        self._first_step, self.is_started = site.first_step, False
        self.lock = threading.Lock()
        """Held by any thread that touches the memory beside the steps, and while `is_started` changes."""
        self._in_process = site.group.neighbours.setdefault("lanes", {}) if site.group.is_virtual else {}  # type: ignore[union-attr]
        self._in_process[site.group.members[site.group.rank]] = weakref.ref(self)
        self._members = site.group.members

    def share(self, site: Site) -> list[int]:
        """Collective: new memory, and its address on each of the live ranks.

        A rank that was dropped while it was only slow goes on writing to the old memory, where it harms nobody.
        """
        self.leave()
        for member in set(self._members) - set(site.group.members):
            if member in self._in_process and (dropped := self._in_process[member]()):
                dropped.cut_off()
        self._members, layout = site.group.members, self._layout
        addresses = memory.share(self._memory, site.group, self._private_start + self._count * layout.local_bytes)
        for index in range(len(self.each), self._count):
            shared = self._memory.buffer[index * layout.peer_bytes :][: layout.peer_bytes]
            private = self._memory.buffer[self._private_start + index * layout.local_bytes :][: layout.local_bytes]
            self.each.append(LaneMemory(shared, private, Lane(shared.data_ptr(), private.data_ptr(), self._rank)))
        return addresses

    def start(self, site: Site, addresses: list[int]) -> None:
        """No rank may raise a flag before all have done this."""
        layout, self._first_step = self._layout, site.first_step
        dump_bytes = layout.peer_bytes if layout.channels else layout.scale_rows
        self._dump = torch.empty(dump_bytes, dtype=torch.uint8, device=self._device) if site.lost else None
        self.record.zero_()
        for index, lane in enumerate(self.each):
            state = torch.zeros(layout.peers // 8 + self._size, dtype=torch.int64)
            state[words.SENDING_STEP.value] = site.first_step
            state[words.TIMEOUT_NS.value] = int(self._timeout_s * 1e9)
            state[words.FAULT_RECORD.value] = self.record[index].data_ptr()
            peers = state[layout.peers // 8 :].fill_(0 if self._dump is None else self._dump.data_ptr())
            peers[list(site.live)] = torch.tensor(addresses) + index * layout.peer_bytes
            typed_view(lane.private.zero_(), 0, state.shape, torch.int64).copy_(state)
            lane.shared[: layout.records].zero_()
            lane.shared[layout.records : layout.side].view(torch.int32).fill_(words.EMPTY.value)
            if site.lost:
                lane.shared[: layout.records].copy_(self._words_of_the_lost(site.lost))
        with self.lock:
            self.is_started = True

    def _words_of_the_lost(self, lost: list[int]) -> torch.Tensor:
        layout, size, gone = self._layout, self._size, words.GONE.value
        front = torch.zeros(layout.records, dtype=torch.uint8)
        for flags in (layout.arrived, layout.ready, layout.started if layout.small_tokens else layout.ready):
            typed_view(front, flags, (size,), torch.int64)[lost] = gone
        headers = typed_view(front, layout.headers, (size, words.HEADER_WORDS.value), torch.int64)
        headers[lost] = gone
        headers[lost, words.TOKENS_FIELD.value] = 0
        # A ring's column is its distance: it posts from so far behind, and has its credits from so far ahead.
        for counts, direction in ((layout.posted, -1), (layout.credits, 1)):
            distances = [direction * (rank - self._rank) % size for rank in lost]
            typed_view(front, counts, (2 * layout.channels, size), torch.int64)[:, distances] = gone
        return front

    def counters(self) -> torch.Tensor:
        """int64 on the host: the words of local memory up to `counts`, over all lanes and all starts."""
        with self.lock:
            return self._counters()

    def _counters(self) -> torch.Tensor:
        totals = self._earlier_counters.clone()
        for lane in self.each * self.is_started:
            totals += lane.private[: self._layout.counts].cpu().view(torch.int64)
            totals[words.SENDING_STEP.value] -= self._first_step
        return totals

    def forge_farewells(self, fault: Fault) -> None:
        """As if every peer had left one. On a GPU that is a copy, which needs no kernel."""
        farewells = torch.full((self._size,), fault.word, device="cpu")
        with self.lock:
            for lane in self.each * self.is_started:
                typed_view(lane.shared, self._layout.farewells, (self._size,), torch.int64).copy_(farewells)

    def _isolate(self) -> None:
        """Whatever still runs, such as a graph's replay, reaches only this rank's own memory."""
        for lane in self.each * self.is_started:
            typed_view(lane.private, self._layout.peers, (self._size,), torch.int64).fill_(lane.addresses.own)

    def cut_off(self) -> None:
        """For a virtual rank that is dropped. Its peers keep their memory, so they call this."""
        fault = Fault(Kind.TIMED_OUT, self._rank, self._rank)
        self.forge_farewells(fault)
        with self.lock:
            for lane in self.each * self.is_started:
                typed_view(lane.shared, self._layout.voided, (1,), torch.int64).fill_(fault.word)
            self._isolate()

    def leave(self) -> None:
        """Let go of the peers' memory, once this rank's steps have ended."""
        with self.lock:
            self._isolate()
            self._earlier_counters, self.is_started = self._counters(), False
        self._memory.unmap_peers()

    def release(self) -> None:
        self.leave()
        self._memory.release()
        self._dump = None
