"""What a collective transport counts for `Stats`.

All ranks leave a collective at about the same moment. So a rank that waited less than this one came that much later,
and no clocks need to agree.
"""

import contextlib
import time
from collections.abc import Iterator

import torch

from ep_comm.data.stats import Stats
from ep_comm.transports.base import Site
from ep_comm.transports.collective.headers import Headers
from ep_kernels.comm.stats import clock_kernel
from ep_kernels.runtime.launch import load


class Counters:
    def __init__(self, site: Site, headers: Headers) -> None:
        self._headers, device = headers, site.device
        self._by_rank = torch.zeros((4, site.size), dtype=torch.int64, device=device)
        self.rows_sent, self.bytes_sent, self.bytes_returned, self.lateness_ns = self._by_rank
        self._waited = torch.zeros((site.config.max_in_flight, 1), dtype=torch.int64, device=device)
        """The nanoseconds that each lane has waited since its last header."""
        self._clock = load(clock_kernel, device, num_warps=1) if device.type == "cuda" else None
        self._earlier, self._earlier_steps, self._is_started = torch.zeros_like(self._by_rank, device="cpu"), 0, False

    def start(self) -> None:
        self._by_rank.zero_()
        self._waited.zero_()
        self._is_started = True

    def stop(self) -> None:
        """Keep the totals on the host, since the device's memory may be discarded."""
        totals, self._is_started = self._totals(), False
        self._earlier, self._earlier_steps = totals

    def _totals(self) -> tuple[torch.Tensor, int]:
        if not self._is_started:
            return self._earlier, self._earlier_steps
        return self._earlier + self._by_rank.cpu(), self._earlier_steps + self._headers.steps()

    def stats(self) -> Stats:
        totals, steps = self._totals()
        rows_sent, bytes_sent, bytes_returned, lateness = totals.tolist()
        return Stats(steps, rows_sent, bytes_sent, bytes_returned, [nanoseconds / 1e9 for nanoseconds in lateness])

    def _read_clock(self, lane: int, sign: int) -> None:
        if self._clock is None:
            self._waited[lane] += sign * time.monotonic_ns()
        else:
            self._clock(1, self._waited.data_ptr() + 8 * lane, sign)

    @contextlib.contextmanager
    def waiting(self, lane: int) -> Iterator[None]:
        self._read_clock(lane, -1)
        yield
        self._read_clock(lane, 1)

    def take_wait(self, lane: int) -> torch.Tensor:
        waited = self._waited[lane].clone()
        self._waited[lane].zero_()
        return waited
