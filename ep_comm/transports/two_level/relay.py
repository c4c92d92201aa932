"""The leg inside an island: a gateway hands the rows that it took in to the ranks that serve them, and adds their sums.

To the island's transport a gateway's rows are its tokens, a rank's position is the one expert that it has, and a row's
source, places, weights and extras (its *front*) are extras. So nothing is routed or quantized a second time.

If the island's buffers hold the whole step, the batch is those buffers, and one step of the island's spans both
directions. Otherwise rows cross in *rounds*. A round's rows are copied into the batch at once, and its step ends with
no sums. On the way back the round is a second step, which sends only the picks.
"""

import dataclasses
import functools
from typing import NamedTuple

import torch

from ep_comm.data.batch import OnDemand
from ep_comm.data.config import island_config
from ep_comm.data.islands import Islands
from ep_comm.data.placement import Placement, PlacementSite
from ep_comm.data.route import Route
from ep_comm.protocol.step import Extras, Step, StepPlan, as_bytes, from_bytes
from ep_comm.transports.base import MOST_CACHED_SHAPES, Arrival, Site
from ep_comm.transports.peer.one_sided import OneSided
from ep_kernels.comm.layout import rank_shift
from ep_kernels.comm.scatter import Scatter, scatter_kernel
from ep_kernels.numerics.encoding import Encoding
from ep_kernels.numerics.sizes import ceil_div
from ep_kernels.runtime.launch import INTERPRETER, load

_SOURCE_BYTES = 8


class Columns(NamedTuple):
    """Rows as bytes. All of a dead row's front is 0xFF."""

    front: torch.Tensor
    scales: torch.Tensor
    values: torch.Tensor


class Round(NamedTuple):
    step: Step
    positions: torch.Tensor | None = None
    """int32: the row of the batch for each row of the inbox, or -1. None if the batch is the inbox."""


def _inside(site: Site) -> Site:
    """This rank's island, whose ranks are numbered by their position there."""
    islands, home = site.islands, site.islands.index_of[site.rank]
    live = [rank for rank in islands.members[home] if rank in site.live]
    config, one = island_config(site.config, islands, home), Islands([0] * len(islands.members[home]))
    positions = [islands.position_of[rank] for rank in live]
    return dataclasses.replace(site, config=config, group=site.group.part(live), islands=one, live=positions)


class Relay:
    def __init__(self, site: Site) -> None:
        islands, self._device, self._ranks = site.islands, site.device, site.size
        home, inside = islands.index_of[site.rank], _inside(site)
        self.transport = OneSided(inside, for_decode=False)
        """Among the ranks of this island, which it numbers by their position there."""
        self.members, self.capacity = islands.members[home], inside.config.max_tokens_per_rank
        size, position = len(self.members), self.transport.rank
        table = tuple((each,) for each in range(size))
        self._placement = Placement(table, PlacementSite(size, self._device, position, [range(size)]))
        # The last entry is for padding and garbage.
        positions = [
            where if index == home else -1 for index, where in zip(islands.index_of, islands.position_of, strict=True)
        ]
        self._known_positions = torch.tensor([*positions, -1], dtype=torch.int32)
        self._positions = self._known_positions.to(self._device, copy=True)
        self._warm: set[Encoding] = set()
        self._scatter_rows = 256 if self.transport.sm == INTERPRETER else 4
        tile = {"ROWS": self._scatter_rows, "COLUMNS": 2048}
        self._scatters = {unit: load(scatter_kernel, self._device, UNIT=unit, **tile) for unit in (1, 16)}

    def join(self, site: Site) -> None:
        self.transport.join(_inside(site))
        self._placement.write_tables()
        self._positions.copy_(self._known_positions)

    def warm_up(self, encoding: Encoding, gathered_picks: int) -> None:
        for picks in {1, gathered_picks}:
            self.transport.warm_up(encoding.row_major, not encoding.is_plain, picks)

    def _dispatch(self, step: Step, rows: Columns, max_tokens: int) -> tuple[Step, Arrival]:
        encoding, top_k = step.plan.encoding.row_major, self.transport.config.top_k
        if encoding not in self._warm:
            # Otherwise the first step of the other plan would compile.
            self.warm_up(encoding, 0)
            self._warm.add(encoding)
        places = from_bytes(rows.front[:, _SOURCE_BYTES : _SOURCE_BYTES + 4 * top_k], torch.int32)
        ids = self._positions[(places >> rank_shift(self._ranks)).clamp(-1, self._ranks)]
        extras = rows.front.new_zeros((len(ids), self.transport.config.extra_bytes))
        extras[:, : rows.front.shape[1]] = rows.front
        placement, packed = self._placement, Extras(extras, (), step.extras.code if step.extras else 0)
        inner = Step(
            _inner_plan(step.plan, len(ids), max_tokens),
            Route(0),
            placement,
            placement.default_holder.table,
            placement.load,
            from_bytes(rows.values, encoding.value_dtype) if step.plan.sends_rows else None,
            ids,
            ids.view(torch.float32),  # never read: the real weights are in the front
            *(step.tag, step.tag_code, step.format_field),
            x_scales=from_bytes(rows.scales, encoding.scale_dtype) if encoding.has_scales else None,
            extras=packed,
        )
        arrival = self.transport.send_and_wait(inner)
        return dataclasses.replace(inner, x=None, x_scales=None, extras=None), arrival

    def _columns(self, arrival: Arrival) -> Columns:
        scales = arrival.extras[:, :0] if arrival.scales is None else as_bytes(arrival.scales)
        return Columns(arrival.extras, scales, as_bytes(arrival.values))

    def forward_whole(
        self, step: Step, rows: Columns
    ) -> tuple[Columns, tuple[Round, ...], torch.Tensor | OnDemand | None]:
        """Every gateway has equally many `rows`, which fit. Also returns the place for the experts' output."""
        inner, arrival = self._dispatch(step, rows, len(rows.front))
        arrived = self._columns(arrival)
        front = arrived.front.masked_fill(arrival.source[:, :1] < 0, 0xFF)
        return arrived._replace(front=front), (Round(inner),), arrival.expert_output

    def forward_in_rounds(
        self, step: Step, rows: Columns, most_rows: int, batch_rows: int, starts: torch.Tensor | None
    ) -> tuple[Columns, tuple[Round, ...]]:
        """No gateway has more than `most_rows`. The batch is in order of source rank and token.

        `starts` says where each source's rows begin in it. Without, each source has a run of `max_tokens`.
        """
        batch = Columns(
            rows.front.new_full((batch_rows, self.transport.config.extra_bytes), 0xFF),
            *(column.new_empty((batch_rows, column.shape[1])) for column in rows[1:]),
        )
        rounds = []
        for first in range(0, most_rows, self.capacity):
            part = Columns(*(column[first : first + self.capacity] for column in rows))
            inner, arrival = self._dispatch(step, part, min(self.capacity, most_rows - first))
            positions = self._place(arrival, step.plan.max_tokens, batch_rows, starts)
            for source, target in zip(self._columns(arrival), batch, strict=True):
                self._scatter(source, target, positions)
            self.transport.skip_return(inner)  # which frees the inboxes
            rounds.append(Round(inner, positions))
        return batch, tuple(rounds)

    def _place(self, arrival: Arrival, max_tokens: int, batch_rows: int, starts: torch.Tensor | None) -> torch.Tensor:
        """Advances `starts` past the rows of this round."""
        live = arrival.source[:, 0] >= 0
        sources, tokens = arrival.extras.view(torch.int32)[:, :2].long().unbind(dim=1)
        if starts is None:
            positions = sources * max_tokens + tokens
        else:
            # The rows of one source lie together, in token order. Dead rows are spread out, and change nothing.
            spread = torch.arange(len(live), device=self._device)
            sources, seen = sources.where(live, spread) % self._ranks, live.cumsum(0)
            firsts = torch.full_like(starts, len(live)).scatter_reduce_(0, sources, seen.where(live, len(live)), "amin")
            positions = (starts - firsts)[sources] + seen
            starts.index_add_(0, sources, live.long())
        # An aborted NCCL collective leaves garbage, which nothing may use as an index.
        return positions.where(live & (positions >= 0) & (positions < batch_rows), -1).int()

    def _scatter(self, source: torch.Tensor, target: torch.Tensor, positions: torch.Tensor) -> None:
        rows, width = source.shape
        if target.numel():
            unit = 1 if width % 16 else 16
            job = Scatter(source.data_ptr(), target.data_ptr(), positions.data_ptr(), rows, width // unit)
            self._scatters[unit](ceil_div(rows, self._scatter_rows), job)

    def backward(self, rounds: tuple[Round, ...], step: Step, partial: torch.Tensor) -> torch.Tensor:
        """For each row that this gateway took in, the sum over the island's ranks, or else its picks' result rows."""
        transport, rows, first = self.transport, self.transport.rows, 0
        taken_in, picks = sum(each.step.plan.token_count for each in rounds), rows.top_k if rows.by_pick else 1
        if rows.by_pick:
            returned = torch.empty((taken_in, picks * rows.result_stride), dtype=torch.uint8, device=self._device)
        else:
            returned = transport.new_partial(taken_in)
        for inner, positions in rounds:
            inner.route.positions, inner.result_weights = step.route.positions, step.result_weights
            if positions is not None:
                inner.route.positions = _through(positions, step.route.positions, picks)
                transport.send_and_wait(inner)
            own = returned[first : first + inner.plan.token_count]
            if rows.by_pick:
                transport.send_back(inner, partial)
                transport.wait_back(inner, transport.new_partial(0))
                own.copy_(transport.room(inner))
            else:
                transport.fill_outbox(inner, partial)
                transport.pull(inner, own)
            first += len(own)
        return returned


@functools.lru_cache(maxsize=MOST_CACHED_SHAPES)
def _inner_plan(plan: StepPlan, rows: int, most_rows: int) -> StepPlan:
    encoding = plan.encoding.row_major
    changes = {"encoding": encoding, "is_quantized": not encoding.is_plain, "zero_dead_rows": False}
    return dataclasses.replace(plan, token_count=rows, max_tokens=most_rows, **changes)  # type: ignore[arg-type]


def _through(rows: torch.Tensor, positions: torch.Tensor | None, picks: int) -> torch.Tensor:
    """Where the results of an inbox's rows are, from their `rows` in the batch."""
    if positions is None or not len(positions):
        return rows[:, None].repeat(1, picks)
    return positions[rows].masked_fill_(rows[:, None] < 0, -1)
