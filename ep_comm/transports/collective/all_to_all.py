"""Send each token once to each rank that serves it, with `all_to_all_single`. Batches have no dead rows."""

from typing import NamedTuple

import torch

from ep_comm.data.errors import ArgumentError
from ep_comm.protocol.step import Step, from_bytes
from ep_comm.transports.base import Arrival
from ep_comm.transports.collective.base import CollectiveTransport
from ep_comm.transports.collective.headers import ROW_COUNTS


class _Traffic(NamedTuple):
    tokens: torch.Tensor
    """The token of each row sent, by destination and then by token."""
    outgoing: list[int]
    incoming: list[int]


class AllToAll(CollectiveTransport[_Traffic]):
    counts_in_header = 1

    def check_capture(self) -> None:
        if self.capturing():
            raise ArgumentError(
                "all_to_all reads its sizes on the host, so a CUDA graph can't capture it; transport='naive' can"
            )

    def start_rows(self, step: Step, rows: torch.Tensor, hits: torch.Tensor, headers: list[list[int]] | None) -> None:
        assert headers is not None
        transit = self.transit(step)
        counts = transit.header[:, ROW_COUNTS]
        outgoing, incoming = counts.tolist(), [header[ROW_COUNTS] for header in headers]
        tokens = torch.nonzero_static(hits, size=sum(outgoing))[:, 1]
        self.count_traffic(counts, rows.shape[1], self.sum_bytes)
        transit.traffic = _Traffic(tokens, outgoing, incoming)
        transit.received = rows.new_empty((sum(incoming), rows.shape[1]))
        transit.work = self.engine.all_to_all(transit.received, rows[tokens], incoming, outgoing)

    def wait(self, step: Step) -> Arrival:
        front, scales, values = self.receive(step)
        return self.unpack(step, front, scales, from_bytes(values, torch.uint8), has_dead_rows=False)

    def start_sums(self, step: Step, partial: torch.Tensor) -> None:
        transit = self.transit(step)
        traffic, sums = transit.traffic, self.to_wire(partial)
        transit.received = sums.new_empty((len(traffic.tokens), sums.shape[1]))
        transit.work = self.engine.all_to_all(transit.received, sums, traffic.outgoing, traffic.incoming)

    def add_sums(self, step: Step) -> torch.Tensor:
        traffic = self.transit(step).traffic
        return self.add_by_token(step, traffic.tokens, traffic.outgoing)
