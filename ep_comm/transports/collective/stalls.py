"""NCCL has no timeout inside a graph's replay. So a replay shows the host which step it is in, and the host counts."""

import threading
import time

import torch

from ep_comm.protocol.faults import Fault, Kind
from ep_comm.transports.base import Site
from ep_comm.transports.collective.engine import Engine


class ReplayTimer:
    def __init__(self, site: Site, engine: Engine) -> None:
        self._rank, self._engine, self._timeout_s = site.rank, engine, site.config.timeout_s
        self._at_rest = torch.full((1,), -1, device=site.device)
        self._shown = torch.full((1,), -1, device="cpu", pin_memory=site.device.type == "cuda")
        self._step = self._shown.numpy().data
        self._captured_lanes: set[int] = set()
        self._first_seen = (-1, 0.0)
        self._fault: Fault | None = None
        self._giving_up = threading.Lock()

    def enter(self, lane: int, step: torch.Tensor) -> None:
        """While capturing, before a step's first collective. `step` is its number, on the device."""
        self._captured_lanes.add(lane)
        self._shown.copy_(step, non_blocking=True)

    def leave(self, lane: int) -> None:
        """After any step's last collective. Adds nothing to an eager one."""
        if lane in self._captured_lanes:
            self._captured_lanes.remove(lane)
            if not self._captured_lanes:
                self._shown.copy_(self._at_rest, non_blocking=True)

    def fault(self) -> Fault | None:
        """Any thread may ask. A step is late once two calls, the timeout apart, have found the device in it."""
        step = self._step[0]
        if step != -1 and self._fault is None:
            seen, since = self._first_seen
            if step != seen:
                self._first_seen = step, time.monotonic()
            elif time.monotonic() - since > self._timeout_s:
                self._give_up(step)
        return self._fault

    def _give_up(self, step: int) -> None:
        with self._giving_up:
            if self._fault is None:
                self._fault = Fault(Kind.COLLECTIVE_FAILED, None, self._rank, step=step, cause="a replay timed out")
                # This ends NCCL's kernels, for which another thread may be waiting with no limit.
                self._engine.close(flush=False)
