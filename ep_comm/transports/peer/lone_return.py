"""The launch that ends a step on a communicator's only rank, with no pass through the outbox."""

import torch

from ep_comm.protocol.step import Step
from ep_comm.transports.base import partials
from ep_comm.transports.peer.base import PeerTransport
from ep_kernels.comm.lone_return import lone_return_kernel
from ep_kernels.numerics.sizes import ceil_div
from ep_kernels.picks.sums import SUM_TILES, Adding, has_many_picks
from ep_kernels.runtime.launch import INTERPRETER, Bound


class LoneReturn:
    def __init__(self, transport: PeerTransport) -> None:
        self._bind, self._layout = transport.bind, transport.layout
        self._lanes = [lane.addresses for lane in transport.lanes]
        self._rows = 64 if transport.sm == INTERPRETER else 1
        self._kernels: list[tuple[Bound, int]] = []

    def kernels(self) -> list[tuple[Bound, int]]:
        """For few picks a row and for many, each with the tiles of a row."""
        if not self._kernels:
            self._kernels = [self._load(*tile) for tile in SUM_TILES]
        return self._kernels

    def _load(self, together: int, columns: int, registers: int | None) -> tuple[Bound, int]:
        rows = self._layout.rows
        adding = Adding(rows.plain.value_type, rows.output, rows.plain, columns, 8, together, together)
        kernel, _ = self._bind(
            lone_return_kernel, 2, maxnreg=registers, LANE=self._layout, ADDING=adding, ROWS=self._rows
        )
        return kernel, ceil_div(rows.output, columns)

    def __call__(self, step: Step, results: torch.Tensor, out: torch.Tensor) -> None:
        plan = step.plan
        kernel, tiles = self.kernels()[has_many_picks(plan.picks_per_slot * plan.slots / plan.max_tokens)]
        programs, lane = max(1, ceil_div(plan.token_count, self._rows) * tiles), self._lanes[plan.lane]
        kernel(programs, lane, partials(step, results), out.data_ptr(), plan.token_count)
