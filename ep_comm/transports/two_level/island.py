"""`one_sided` among the ranks of one island, which numbers them by their position there."""

import contextlib
import dataclasses
import threading

import torch

from ep_comm.data.config import island_config
from ep_comm.data.islands import Islands
from ep_comm.protocol.faults import Fault
from ep_comm.protocol.step import Step
from ep_comm.transports.base import Arrival, Site
from ep_comm.transports.peer.base import typed_view
from ep_comm.transports.peer.one_sided import OneSided
from ep_kernels.comm.layout import FAULT


class IslandTransport(OneSided):
    has_small_steps = groups_picks = False

    def __init__(self, site: Site) -> None:
        """`site` is that of all the islands."""
        index = site.islands.index_of[site.group.rank]
        group = site.group.part(site.islands.members[index])
        config = island_config(site.config, site.islands, index)
        super().__init__(dataclasses.replace(site, config=config, group=group, islands=Islands([0] * group.size)))
        self._meeting: threading.Barrier | None = None
        if group.neighbours is not None and group.size > 1 and self.device.type == "cuda":
            self._meeting = group.neighbours.setdefault(("meeting", index), threading.Barrier(group.size))

    def _meet(self) -> None:
        """Virtual ranks all send before any waits: a thread that loads a kernel stalls until the running ones end."""
        assert self._meeting is not None
        with contextlib.suppress(threading.BrokenBarrierError):
            self._meeting.wait(self.config.timeout_s)

    def send_and_wait(self, step: Step) -> Arrival:
        if self._meeting is None:
            return super().send_and_wait(step)
        self.send(step)
        self._meet()
        return self.wait(step)

    def send_back_and_wait(self, step: Step, partial: torch.Tensor, out: torch.Tensor) -> None:
        self._fill_outbox(step, partial)
        self._end(step, out)

    def release(self, step: Step) -> None:
        """End a step with no sums, which frees the inboxes."""
        self._end(dataclasses.replace(step, token_count=0), self.new_partial(0))

    def _end(self, step: Step, out: torch.Tensor) -> None:
        if self._meeting is not None:
            self._ready(1, self.lanes[step.lane].addresses)
            self._meet()
        self._pull(step, out, signal=self._meeting is None)

    def fault_word(self, lane: int) -> torch.Tensor:
        """int64 [1] on the device: the lane's first fault, or 0."""
        return typed_view(self.lanes[lane].private, 8 * FAULT.value, (1,), torch.int64)

    def abandon(self, fault: Fault) -> None:
        super().abandon(fault)
        if self._meeting is not None:
            self._meeting.abort()
