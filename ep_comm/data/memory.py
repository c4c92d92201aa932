"""What each transport takes of a rank's device: arithmetic only."""

import dataclasses
import math
from collections.abc import Callable

from ep_comm.data.islands import Islands
from ep_kernels.comm.layout import LaneMap, Rows
from ep_kernels.numerics.encoding import Encoding


@dataclasses.dataclass(frozen=True)
class Memory:
    """The bytes that one rank needs on its device."""

    peer: int
    """Mapped by the other ranks, from `connect` to `close`."""
    local: int
    """Private, from `connect` to `close`."""
    transient: int
    """At most this much more while batches are open, from PyTorch's allocator. It follows a step's token counts."""
    expected: int
    """In all, when every rank sends a full batch and experts are picked evenly."""

    @property
    def worst(self) -> int:
        """In all, however tokens are routed."""
        return self.peer + self.local + self.transient


@dataclasses.dataclass(frozen=True)
class Demand:
    """Full steps in one format."""

    rows: Rows
    encoding: Encoding
    tokens: int
    lanes: int
    islands: Islands
    layout: LaneMap | None
    """One lane of the transport's peer memory, if it has any."""
    island: int = 0
    round_rows: int = 0
    """For `two_level`: the island in question, and how many rows a gateway relays there at once."""

    @property
    def token_bytes(self) -> int:
        return self.rows.value_stride(self.encoding) + self.rows.side_stride

    @property
    def sum_bytes(self) -> int:
        return self.rows.plain.value_bytes(self.rows.output)

    @property
    def most_rows(self) -> int:
        return self.rows.ranks * self.tokens

    def chance_to_need(self, ranks: int) -> float:
        """That a token has a pick on any of `ranks` ranks, if its picks are distinct and equally likely."""
        experts = self.rows.experts
        elsewhere = experts * (1 - ranks / self.rows.ranks)
        picks = range(min(self.rows.top_k, experts))
        return 1 - math.prod(max(elsewhere - pick, 0) / (experts - pick) for pick in picks)

    def memory(self, worst: float, expected: float | None = None) -> Memory:
        """From one lane's transient bytes."""
        fixed = (self.layout.peer_bytes, self.layout.local_bytes) if self.layout else (0, 0)
        usual = sum(fixed) + (worst if expected is None else min(expected, worst))
        return Memory(*(self.lanes * math.ceil(part) for part in (*fixed, worst, usual)))

    def with_picks(self, memory: Memory, transport: str) -> Memory:
        """A return by pick adds a sorted batch, and the result rows that the transport holds on their way."""
        rows = self.rows
        batch = self.most_rows * min(rows.top_k, math.ceil(rows.experts / rows.ranks))
        holders = {
            "one_sided": 0,
            "two_sided": 1,
            "two_level": len(self.islands) + self.islands.most_clients(self.island),
        }
        results = holders.get(transport, rows.ranks + 1) * self.tokens * rows.top_k * rows.result_stride
        more = self.lanes * (batch * (self.token_bytes + self.sum_bytes) + results)
        return dataclasses.replace(memory, transient=memory.transient + more, expected=memory.expected + more)


def _naive(demand: Demand) -> Memory:
    # Rows as sent, received and unpacked; sums as computed, widened to fp32, and received.
    return demand.memory(demand.most_rows * (3 * demand.token_bytes + 2 * demand.sum_bytes + 8 * demand.rows.output))


def _all_to_all(demand: Demand) -> Memory:
    rows, token = demand.rows, demand.token_bytes

    def peak(sent: float, arrived: float) -> float:
        going = (2 * demand.tokens + sent + 2 * arrived) * token + arrived * demand.sum_bytes
        # The batch, its sums and their wire form; the sums that return, and three fp32 rows a token to add them.
        wire = rows.return_stride * (1 if rows.returned.is_plain else 2)
        returning = arrived * (token + demand.sum_bytes + wire) + sent * rows.return_stride
        return max(going, returning + demand.tokens * 12 * rows.output)

    usual = demand.most_rows * demand.chance_to_need(1)
    return demand.memory(peak(demand.tokens * min(rows.ranks, rows.top_k), demand.most_rows), peak(usual, usual))


def _one_sided(demand: Demand) -> Memory:
    rows = demand.rows
    copies_rows = rows.value_stride(rows.plain) != rows.plain.value_bytes(rows.padded) or rows.padded % 32 != 0
    stages = rows.return_stride != demand.sum_bytes
    return demand.memory(demand.most_rows * (copies_rows * demand.token_bytes + stages * demand.sum_bytes))


def _two_sided(demand: Demand) -> Memory:
    return demand.memory(demand.most_rows * (demand.token_bytes + demand.sum_bytes + 2 * demand.rows.return_stride))


def _two_level(demand: Demand) -> Memory:
    rows, token, islands, tokens = demand.rows, demand.token_bytes, demand.islands, demand.tokens

    def peak(sent: float, taken_in: float, arrived: float) -> float:
        crossing = (2 * tokens + sent + taken_in) * token
        relaying = (taken_in + 2 * min(taken_in, demand.round_rows) + arrived) * token
        # The batch and its sums stay, while the gateway's sums leave and this rank's own come back and are added.
        leaving = taken_in * (demand.sum_bytes + 2 * rows.return_stride * (not rows.returned.is_plain))
        returning = sent * rows.return_stride + max(leaving, tokens * 12 * rows.output)
        return max(crossing, relaying, arrived * (token + demand.sum_bytes) + returning)

    size = len(islands.members[demand.island])
    sent = tokens * sum(demand.chance_to_need(len(members)) for members in islands.members)
    most_taken_in = islands.most_clients(demand.island) * tokens
    usual = peak(sent, most_taken_in * demand.chance_to_need(size), demand.most_rows * demand.chance_to_need(1))
    return demand.memory(peak(len(islands) * tokens, most_taken_in, demand.most_rows), usual)


_ESTIMATES: dict[str, Callable[[Demand], Memory]] = {
    "naive": _naive,
    "all_to_all": _all_to_all,
    "one_sided": _one_sided,
    "two_sided": _two_sided,
    "two_level": _two_level,
}


def estimate(transport: str, demand: Demand) -> Memory:
    memory = _ESTIMATES[transport](demand)
    return demand.with_picks(memory, transport) if demand.rows.by_pick else memory
