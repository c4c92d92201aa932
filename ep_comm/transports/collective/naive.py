"""All-gather every token, then reduce-scatter the sums."""

import torch

from ep_comm.data.errors import ArgumentError
from ep_comm.protocol.step import Step, from_bytes
from ep_comm.transports.base import Arrival
from ep_comm.transports.collective.base import CollectiveTransport
from ep_comm.transports.collective.headers import FIXED, TOKENS


class Naive(CollectiveTransport[None]):
    def check_capture(self) -> None:
        if self.capturing() and not self.engine.can_be_captured:
            raise ArgumentError("naive runs on gloo between virtual ranks, which a CUDA graph can't capture")

    def start_rows(self, step: Step, rows: torch.Tensor, hits: torch.Tensor, headers: list[list[int]] | None) -> None:
        # A rank that replays a graph can't read the counts, so then all ranks go by `max_tokens`.
        if headers is None or any(header[FIXED] for header in headers):
            share = step.plan.max_tokens
        else:
            share = max(header[TOKENS] for header in headers)
        self.count_traffic(share, rows.shape[1], share * (self.sum_bytes if self.picks else 4 * self.rows.output))
        # 0xFF makes every place of a padding row -1.
        padded = torch.nn.functional.pad(rows, (0, 0, 0, share - len(rows)), value=0xFF)
        transit = self.transit(step)
        transit.received = rows.new_empty((self.size * share, rows.shape[1]))
        if self.everyone is not self.engine:
            transit.received.fill_(0xFF)
        transit.work = self.everyone.all_gather(transit.received, padded)

    def wait(self, step: Step) -> Arrival:
        front, scales, values = self.receive(step)
        return self.unpack(step, front, scales, from_bytes(values, torch.uint8), has_dead_rows=True)

    def start_sums(self, step: Step, partial: torch.Tensor) -> None:
        transit = self.transit(step)
        # Rounded like every transport's, but sent as fp32, since the collective adds in the type that it carries.
        sums = torch.where(transit.live, self.from_wire(self.to_wire(partial)), 0.0)
        transit.received = sums.new_empty((len(sums) // self.size, sums.shape[1]))
        transit.work = self.everyone.reduce_scatter(transit.received, sums)

    def start_results(self, step: Step, partial: torch.Tensor, positions: torch.Tensor) -> None:
        assert self.picks
        # One rank has a pick's result and the others have zeros, so adding them as integers moves its bits.
        transit, results = self.transit(step), self.picks.pack(step, partial, positions).view(torch.int32)
        transit.received = results.new_empty((len(results) // self.size, results.shape[1]))
        transit.work = self.everyone.reduce_scatter(transit.received, results)

    def add_sums(self, step: Step) -> torch.Tensor:
        return self.transit(step).received[: step.plan.token_count]
