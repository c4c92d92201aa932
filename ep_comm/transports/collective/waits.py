"""Who keeps the collectives waiting.

All ranks leave a collective at about the same moment. So a rank that waited less than this one came that much later,
and no clocks need to agree.
"""

import contextlib
import time
from collections.abc import Iterator

import torch

from ep_kernels.comm.stats import clock_kernel
from ep_kernels.runtime.launch import load


class WaitClock:
    def __init__(self, lanes: int, device: torch.device) -> None:
        self.totals = torch.zeros((lanes, 1), dtype=torch.int64, device=device)
        """The nanoseconds that each lane has waited since its last header."""
        self._kernel = load(clock_kernel, device, num_warps=1) if device.type == "cuda" else None

    def _read(self, lane: int, sign: int) -> None:
        if self._kernel is None:
            self.totals[lane] += sign * time.monotonic_ns()
        else:
            self._kernel(1, self.totals.data_ptr() + 8 * lane, sign)

    @contextlib.contextmanager
    def waiting(self, lane: int) -> Iterator[None]:
        self._read(lane, -1)
        yield
        self._read(lane, 1)

    def take(self, lane: int) -> torch.Tensor:
        waited = self.totals[lane].clone()
        self.totals[lane].zero_()
        return waited
