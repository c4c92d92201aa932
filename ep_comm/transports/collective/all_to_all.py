"""Send each token once to each rank that serves it, with `all_to_all_single`. Batches have no dead rows."""

from typing import NamedTuple

import torch

from ep_comm.data.errors import ArgumentError
from ep_comm.protocol.step import Step, from_bytes
from ep_comm.transports.base import Arrival, Site
from ep_comm.transports.collective.base import CollectiveTransport
from ep_comm.transports.collective.headers import ROW_COUNTS


class _Traffic(NamedTuple):
    tokens: torch.Tensor
    """The token of each row sent, by destination and then by token."""
    outgoing: list[int]
    incoming: list[int]
    outgoing_picks: list[int]
    incoming_picks: list[int]


class AllToAll(CollectiveTransport[_Traffic]):
    def __init__(self, site: Site) -> None:
        super().__init__(site, counts_in_header=2)

    def route(self, picks: torch.Tensor, hits: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        return hits, torch.stack((hits.sum(dim=1), picks.sum(dim=(1, 2))), dim=1)

    def check_capture(self) -> None:
        if self.capturing():
            raise ArgumentError(
                "all_to_all reads its sizes on the host, so a CUDA graph can't capture it; transport='naive' can"
            )

    def start_rows(self, step: Step, rows: torch.Tensor, hits: torch.Tensor, headers: list[list[int]] | None) -> None:
        assert headers is not None
        transit = self.transit(step)
        counts = transit.header[:, ROW_COUNTS:].T
        outgoing, outgoing_picks = counts.tolist()
        incoming, incoming_picks = ([header[ROW_COUNTS + field] for header in headers] for field in range(2))
        tokens = torch.nonzero_static(hits, size=sum(outgoing))[:, 1]
        returned = counts[1] * self.rows.result_stride if self.picks else counts[0] * self.sum_bytes
        self.count_traffic(counts[0], rows.shape[1], returned)
        transit.traffic = _Traffic(tokens, outgoing, incoming, outgoing_picks, incoming_picks)
        transit.received = rows.new_empty((sum(incoming), rows.shape[1]))
        transit.work = self.everyone.all_to_all(transit.received, rows[tokens], incoming, outgoing)

    def wait(self, step: Step) -> Arrival:
        front, scales, values = self.receive(step)
        return self.unpack(step, front, scales, from_bytes(values, torch.uint8), has_dead_rows=False)

    def start_sums(self, step: Step, partial: torch.Tensor) -> None:
        transit = self.transit(step)
        traffic, sums = transit.traffic, self.to_wire(partial)
        transit.received = sums.new_empty((len(traffic.tokens), sums.shape[1]))
        transit.work = self.everyone.all_to_all(transit.received, sums, traffic.outgoing, traffic.incoming)

    def start_results(self, step: Step, partial: torch.Tensor, positions: torch.Tensor) -> None:
        assert self.picks and step.route.local_ids is not None
        traffic = (transit := self.transit(step)).traffic
        served = torch.nonzero_static(step.route.local_ids.view(-1) >= 0, size=sum(traffic.incoming_picks))[:, 0]
        results = self.picks.pack(step, partial, positions.view(-1)[served])
        transit.received = results.new_empty((sum(traffic.outgoing_picks), results.shape[1]))
        transit.work = self.everyone.all_to_all(
            transit.received, results, traffic.outgoing_picks, traffic.incoming_picks
        )

    def result_rows(self, step: Step, places: torch.Tensor) -> torch.Tensor:
        ranks = torch.where(places >= 0, places >> self.rows.rank_shift, self.size)
        return ranks.view(-1).argsort(stable=True).argsort().int()

    def add_sums(self, step: Step) -> torch.Tensor:
        traffic = self.transit(step).traffic
        return self.add_by_token(step, traffic.tokens, traffic.outgoing)
