"""Send each token once to each island that needs it, to the sender's *gateway* there, which relays it.

The leg between islands is `all_to_all` with gateways as the only destinations. It is *fixed*, with `max_tokens` rows
for every island and so no sizes to read on the host, or else *sized* by the headers to the rows that are needed.
"""

import collections
import contextlib
import dataclasses
import itertools
from collections.abc import Callable
from typing import Any

import torch

from ep_comm.data.config import plan_rows
from ep_comm.data.errors import ArgumentError, UnavailableError
from ep_comm.data.stats import Stats
from ep_comm.protocol.faults import Fault, Kind, StepFailed
from ep_comm.protocol.step import Step
from ep_comm.ranks.group import Group
from ep_comm.transports.base import Arrival, Site
from ep_comm.transports.collective.base import LAST_WORDS_S, CollectiveTransport
from ep_comm.transports.collective.engine import CollectiveFailed
from ep_comm.transports.collective.headers import FIXED, ISLAND_FAULT, ROW_COUNTS
from ep_comm.transports.peer import memory
from ep_comm.transports.peer.one_sided import OneSided
from ep_comm.transports.two_level.relay import Columns, Relay, Round
from ep_kernels.numerics.encoding import Encoding

MOST_FIXED_TOKENS = 512
"""Outside a graph, a longer step is sized: its padding would cost more than a host sync."""
_ISLAND_ROWS, _OWN_ROWS = ROW_COUNTS, ROW_COUNTS + 1


@dataclasses.dataclass
class _Traffic:
    outgoing: list[int]
    incoming: list[int]
    most_rows: int
    """That any gateway of this island takes in."""
    batch_rows: int
    tokens: torch.Tensor | None = None
    """Of a sized step: the token of each row sent, by gateway and then by token."""
    starts: torch.Tensor | None = None
    """Of a sized step: where each rank's rows start in the batch."""
    rows: torch.Tensor | None = None
    """Of a sized step that returns by pick: [gateways, tokens], the row that each token was sent as."""
    rounds: tuple[Round, ...] = ()


class TwoLevel(CollectiveTransport[_Traffic]):
    def __init__(self, site: Site) -> None:
        super().__init__(site, counts_in_header=2)
        relays: list[Relay] = []
        _on_all_islands(site, lambda: relays.append(Relay(site)))
        self._relay = relays[0]
        if len(site.islands) == 1 and not self.picks:
            # The one sum has been quantized on its way to the gateway already.
            self.rows = plan_rows(dataclasses.replace(self.config, combine_format="none"), self.size)
        self._turn_of, self._is_gateway = torch.zeros((2, self.size), dtype=torch.int64, device=self.device)
        self._run_of = torch.zeros(self.size, dtype=torch.int32, device=self.device)
        self._choose_gateways(site)

    def _choose_gateways(self, site: Site) -> None:
        islands, lost = site.islands, set(site.lost)
        home, left = islands.index_of[self.rank], {islands.index_of[rank] for rank in site.live}
        self._gateways = sorted(islands.gateway(self.rank, island, lost) for island in left)
        turns = {islands.index_of[gateway]: turn for turn, gateway in enumerate(self._gateways)}
        self._turn_of.copy_(torch.tensor([turns.get(index, 0) for index in islands.index_of]))
        self._is_gateway.zero_()[self._gateways] = 1
        self._entries = {source: islands.gateway(source, home, lost) for source in site.live}
        """Where each live rank's tokens enter this island."""
        self._most_clients = max(collections.Counter(self._entries.values()).values())
        size, position = len(self._relay.members), islands.position_of[self.rank]
        self._is_even = not lost and self.size % size == 0
        if self._is_even:
            # An inbox has a run for each client of each gateway, from this rank's own on and round the island.
            by_run = sorted(site.live, key=lambda rank: (islands.position_of[self._entries[rank]] - position) % size)
            self._run_of.copy_(torch.tensor(by_run).argsort())

    def join(self, site: Site) -> None:
        super().join(site)
        _on_all_islands(site, lambda: self._relay.join(site))
        self._choose_gateways(site)

    def leave(self) -> None:
        super().leave()
        self._relay.transport.leave()

    def sleep(self, group: Group) -> None:
        super().sleep(group)
        self._relay.transport.sleep(group)

    def wrap_island(self, wrap: Callable[[OneSided], Any]) -> None:
        """From now on, reach the island's transport through what `wrap` makes of it."""
        self._relay.transport = wrap(self._relay.transport)

    def warm_up(self, encoding: Encoding, quantized: bool = False, gathered_picks: int = 0) -> None:
        super().warm_up(encoding, quantized)
        self._relay.warm_up(encoding, gathered_picks)

    def check_capture(self) -> None:
        if self.capturing() and not self.engine.can_be_captured:
            raise ArgumentError("two_level runs on gloo between virtual ranks, which a CUDA graph can't capture")

    def is_fixed(self, step: Step) -> bool:
        return self.capturing() or (
            step.plan.is_bounded and not step.plan.exact and step.plan.max_tokens <= MOST_FIXED_TOKENS
        )

    def route(self, picks: torch.Tensor, hits: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        by_island = hits.new_zeros((len(self._gateways), hits.shape[1]), dtype=torch.int32)
        by_island = by_island.index_add_(0, self._turn_of, hits.int()) > 0
        return by_island, torch.stack((by_island.sum(dim=1)[self._turn_of], hits.sum(dim=1)), dim=1)

    def start_rows(self, step: Step, rows: torch.Tensor, hits: torch.Tensor, headers: list[list[int]] | None) -> None:
        transit = self.transit(step)
        if headers is None or any(header[FIXED] for header in headers):
            traffic, counts = self._fixed_traffic(step.plan.max_tokens), self._is_gateway * step.plan.max_tokens
            # 0xFF makes every place of a padding row -1.
            padded = torch.nn.functional.pad(rows, (0, 0, 0, step.plan.max_tokens - len(rows)), value=0xFF)
            sent = padded.repeat(len(self._gateways), 1)
        else:
            counts = self._is_gateway * transit.header[:, _ISLAND_ROWS]
            traffic = self._sized_traffic(counts.tolist(), headers, hits)
            sent = rows[traffic.tokens]
            if self.picks:
                traffic.rows = hits.view(-1).cumsum(0).view(hits.shape) - 1
        self.count_traffic(counts, rows.shape[1], counts * self.sum_bytes)
        transit.traffic, transit.received = traffic, rows.new_empty((sum(traffic.incoming), rows.shape[1]))
        transit.work = self.everyone.all_to_all(transit.received, sent, traffic.incoming, traffic.outgoing)

    def _fixed_traffic(self, max_tokens: int) -> _Traffic:
        outgoing, incoming = (
            [0] * self.size,
            [max_tokens * (self._entries.get(rank) == self.rank) for rank in range(self.size)],
        )
        for gateway in self._gateways:
            outgoing[gateway] = max_tokens
        return _Traffic(outgoing, incoming, self._most_clients * max_tokens, self.size * max_tokens)

    def _sized_traffic(self, outgoing: list[int], headers: list[list[int]], hits: torch.Tensor) -> _Traffic:
        taken_in, incoming = dict.fromkeys(self._relay.members, 0), [0] * self.size
        for source, entry in self._entries.items():
            taken_in[entry] += headers[source][_ISLAND_ROWS]
            incoming[source] = headers[source][_ISLAND_ROWS] * (entry == self.rank)
        *starts, batch_rows = itertools.accumulate((header[_OWN_ROWS] for header in headers), initial=0)
        tokens = torch.nonzero_static(hits, size=sum(outgoing))[:, 1]
        return _Traffic(
            outgoing, incoming, max(taken_in.values()), batch_rows, tokens, torch.tensor(starts, device=self.device)
        )

    def wait(self, step: Step) -> Arrival:
        traffic, rows = self.transit(step).traffic, Columns(*self.receive(step))
        is_fixed, expert_output, order = traffic.tokens is None, None, None
        if is_fixed and self._is_even and traffic.most_rows <= self._relay.capacity:
            arrived, traffic.rounds, expert_output = self._relay.forward_whole(step, rows)
            if step.plan.is_arranged:
                tokens = torch.arange(step.plan.max_tokens, dtype=torch.int32, device=self.device)
                order = (self._run_of[:, None] * step.plan.max_tokens + tokens).view(-1)
        else:
            arrived, traffic.rounds = self._relay.forward_in_rounds(
                step, rows, traffic.most_rows, traffic.batch_rows, traffic.starts
            )
        del rows
        arrival = self.unpack(step, *arrived, is_fixed, expert_output)
        arrival.order = order
        return arrival

    def row_sums(self, step: Step, partial: torch.Tensor) -> torch.Tensor:
        """The relay adds a row's picks on their way into its outbox."""
        return partial

    def start_sums(self, step: Step, partial: torch.Tensor) -> None:
        self._cross_back(step, self.to_wire(self._relay.backward(self.transit(step).traffic.rounds, step, partial)))

    def start_results(self, step: Step, partial: torch.Tensor, positions: torch.Tensor) -> None:
        self._cross_back(step, self._relay.backward(self.transit(step).traffic.rounds, step, partial))

    def result_rows(self, step: Step, places: torch.Tensor) -> torch.Tensor:
        """Each gateway returns a result row for every pick of the tokens that it took in."""
        traffic, (tokens, top_k) = self.transit(step).traffic, places.shape
        turns, own = (
            self._turn_of[(places >> self.rows.rank_shift).clamp(min=0)],
            torch.arange(tokens, device=self.device),
        )
        rows = (
            turns * step.plan.max_tokens + own[:, None] if traffic.rows is None else traffic.rows[turns, own[:, None]]
        )
        return (rows * top_k + torch.arange(top_k, device=self.device)).int()

    def _vouch_for_the_island(self, step: Step) -> None:
        if (fault := self._island_fault()) and fault.kind == Kind.TIMED_OUT:
            # The rank that kept the island waiting would keep the collective waiting just as long.
            raise StepFailed(fault)
        # Without it, other islands would take this one's NaN for a result.
        self.transit(step).header[:, ISLAND_FAULT] = self._relay.transport.fault_word(step.plan.lane)

    def skip_return(self, step: Step) -> None:
        for inner, positions in self.transit(step).traffic.rounds:
            if positions is None:
                self._relay.transport.skip_return(inner)
        self._vouch_for_the_island(step)
        super().skip_return(step)

    def _cross_back(self, step: Step, sums: torch.Tensor) -> None:
        self._vouch_for_the_island(step)
        traffic = (transit := self.transit(step)).traffic
        transit.received = sums.new_empty((sum(traffic.outgoing), sums.shape[1]))
        transit.work = self.everyone.all_to_all(transit.received, sums, traffic.outgoing, traffic.incoming)

    def add_sums(self, step: Step) -> torch.Tensor:
        traffic, received = self.transit(step).traffic, self.transit(step).received
        if traffic.tokens is not None:
            return self.add_by_token(step, traffic.tokens, traffic.outgoing)
        total = torch.zeros((step.plan.token_count, self.rows.output), dtype=torch.float32, device=self.device)
        # An island that a token didn't need returns zeros, so both kinds of step give the same bits.
        for rows in received.tensor_split(len(self._gateways)):
            total += self.from_wire(rows[: step.plan.token_count])
        return total

    def check_output(self, out: torch.Tensor) -> None:
        """A batch may be the island's own buffers."""
        self._relay.transport.check_output(out)

    def stats(self) -> Stats:
        """What goes to this island's ranks is counted as the relay moves it, whoever's tokens they are."""
        outer, inner = super().stats(), self._relay.transport.stats()
        for position, rank in enumerate(self._relay.members):
            outer.bytes_sent[rank] = inner.bytes_sent[position]
            outer.bytes_returned[rank] = inner.bytes_returned[position]
            outer.wait_s[rank] += inner.wait_s[position]
        return outer

    def _island_fault(self) -> Fault | None:
        fault = self._relay.transport.fault()
        return fault and fault.renumbered(self._relay.members)

    def fault(self) -> Fault | None:
        """The headers' verdict comes first, as a step that they condemn goes on to fail in the island too."""
        fault = super().fault()
        return fault if fault and fault.kind != Kind.COLLECTIVE_FAILED else self._island_fault() or fault

    def synchronize(self) -> None:
        """A step that the headers condemn may never end, if it was enqueued unread."""
        with self.collectives(returning=True):
            self.engine.wait_for_stream(unless=self.fault)
            if fault := self.fault():
                raise StepFailed(fault)

    def interrupt(self, fault: Fault) -> None:
        super().interrupt(fault)
        self._relay.transport.interrupt(self._in_island(fault))

    def _in_island(self, fault: Fault) -> Fault:
        """The farewell for this rank's island, where a fault from elsewhere reads as this rank's giving up."""
        positions = {rank: position for position, rank in enumerate(self._relay.members)}
        if (
            fault.kind in (Kind.TIMED_OUT, Kind.REFUSED, Kind.CLOSED, Kind.RECOVERING)
            and {fault.culprit, fault.reporter} <= positions.keys()
        ):
            return fault.renumbered(positions)
        return Fault(Kind.REFUSED, positions[self.rank], positions[self.rank], fault.returning)

    def refuse(self, fault: Fault, step: Step | None) -> None:
        self._relay.transport.abandon(self._in_island(fault))
        with contextlib.suppress(StepFailed):
            super().refuse(fault, step)

    def abandon(self, fault: Fault) -> None:
        self._relay.transport.abandon(self._in_island(fault))
        if fault.kind in (Kind.COLLECTIVE_FAILED, Kind.TIMED_OUT, Kind.DROPPED):
            self.engine.close(flush=False)
        elif not self.capturing():
            # Of the collectives that were enqueued unread, some bring the peers the verdict, and some may never end.
            try:
                self.engine.wait_for_stream(LAST_WORDS_S)
            except CollectiveFailed:
                self._relay.transport.interrupt(self._in_island(fault))
                self.engine.close(flush=False)

    def buffers(self) -> object:
        return self._relay.transport.buffers()

    def close(self, healthy: bool) -> None:
        super().close(healthy)
        self._relay.transport.close(healthy)


def _on_all_islands(site: Site, set_up: Callable[[], None]) -> None:
    """If one island can't be set up, no rank may go on."""
    outcome = memory.outcome_of(set_up)
    if failure := next((each["error"] for each in site.group.exchange(outcome) if "error" in each), None):
        raise UnavailableError(failure)
