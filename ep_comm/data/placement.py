"""Which rank serves which expert, on the host and in the device table that steps read."""

import collections
import dataclasses
import hashlib
import numbers
import threading
import weakref
from collections.abc import Collection, Iterable, Sequence
from typing import Any

import numpy as np
import torch

from ep_comm.data.copies import choose_copies
from ep_comm.data.device_table import DeviceTable, TableHolder
from ep_comm.data.errors import ArgumentError
from ep_kernels.comm.layout import NO_COPY_LEFT, SLOT_SHIFT, TABLE_ROWS, rank_shift

Table = tuple[tuple[int, ...], ...]
PlacementSpec = str | Sequence[Sequence[int]] | None

_SCHEMES = ("linear", "round_robin")


def fingerprint(value: object) -> int:
    """A 62-bit hash of `repr(value)` that is the same in every process."""
    return int.from_bytes(hashlib.blake2b(repr(value).encode(), digest_size=8).digest()) >> 2


def most_slots(ranks: int) -> int:
    return 1 << rank_shift(ranks) - SLOT_SHIFT.value


def normalize(placement: PlacementSpec, num_experts: int) -> str | Table | None:
    """A checked, hashable form of what the user passed."""
    if placement is None or (isinstance(placement, str) and placement in _SCHEMES):
        return placement
    rows = placement.tolist() if hasattr(placement, "tolist") else placement
    if isinstance(rows, str) or not isinstance(rows, Iterable):
        raise ArgumentError(f"placement must be one of {_SCHEMES} or a list of expert ids per rank, not {placement!r}")
    table: list[tuple[int, ...]] = []
    for rank, row in enumerate(rows):
        listed = row.tolist() if hasattr(row, "tolist") else row
        if not isinstance(listed, Iterable):
            raise ArgumentError(f"placement[{rank}] must be a list of expert ids, not {row!r}")
        experts: list[Any] = list(listed)
        for expert in experts:
            if not isinstance(expert, numbers.Integral) or not 0 <= int(expert) < num_experts:
                raise ArgumentError(f"placement[{rank}] holds {expert!r}, but expert ids are 0 to {num_experts - 1}")
        table.append(tuple(map(int, experts)))
        if len(set(table[-1])) < len(experts):
            repeated = collections.Counter(table[-1]).most_common(1)[0][0]
            raise ArgumentError(f"placement has expert {repeated} twice on rank {rank}; copies go on different ranks")
    return tuple(table)


def resolve(placement: PlacementSpec, num_experts: int, ranks: int) -> Table:
    """The experts of each rank, in slot order."""
    checked = normalize(placement, num_experts)
    if checked == "round_robin":
        return tuple(tuple(range(rank, num_experts, ranks)) for rank in range(ranks))
    if checked is None or isinstance(checked, str):
        share, remainder = divmod(num_experts, ranks)
        starts = [rank * share + min(rank, remainder) for rank in range(ranks + 1)]
        return tuple(tuple(range(starts[rank], starts[rank + 1])) for rank in range(ranks))
    if len(checked) != ranks:
        raise ArgumentError(f"placement lists {len(checked)} ranks, but the group has {ranks}")
    return checked


@dataclasses.dataclass(frozen=True, eq=False)
class PlacementSite:
    """What the placements of one communicator have in common."""

    num_experts: int
    device: torch.device
    rank: int
    islands: Sequence[Sequence[int]]
    lock: Any = dataclasses.field(default_factory=threading.RLock)
    """Held through every call of the communicator."""
    captured: set["Placement"] = dataclasses.field(default_factory=set)
    """Those whose memory a CUDA graph may read, and which therefore last as long as the communicator."""

    placements: "weakref.WeakSet[Placement]" = dataclasses.field(default_factory=weakref.WeakSet)
    lost_ranks: set[int] = dataclasses.field(default_factory=set)

    def keep_only(self, live: Collection[int]) -> None:
        """From now on, these are the ranks that can serve experts."""
        self.lost_ranks.clear()
        self.lost_ranks.update(rank for island in self.islands for rank in island if rank not in live)
        for placement in self.placements:
            placement.drop_lost_ranks()

    def check(self, spec: PlacementSpec) -> Table:
        ranks = sum(map(len, self.islands))
        if spec is None or isinstance(spec, str):
            shares = iter(resolve(spec, self.num_experts, ranks - len(self.lost_ranks)))
            spec = [() if rank in self.lost_ranks else next(shares) for rank in range(ranks)]
        table, most = resolve(spec, self.num_experts, ranks), most_slots(ranks)
        for rank, experts in enumerate(table):
            if experts and rank in self.lost_ranks:
                raise ArgumentError(f"rank {rank} is lost, so its list in the placement must be empty")
            if len(experts) > most:
                raise ArgumentError(f"rank {rank} would have {len(experts)} slots, but {ranks} ranks allow {most} each")
        return table


class Placement:
    """Which ranks serve which experts in one layer. Made by `comm.place`."""

    def __init__(self, table: Table, site: PlacementSite, number: int = 0, lost: Iterable[int] = ()) -> None:
        """`number` tells a communicator's placements apart, alike on all ranks."""
        self.site, self._ranks, self.number = site, len(table), number
        with torch.inference_mode(False):
            self._load = torch.zeros(site.num_experts, dtype=torch.int64, device=site.device)
        self._holders: weakref.WeakSet[TableHolder] = weakref.WeakSet()
        self._captured_tables: set[DeviceTable] = set()
        self._layers_so_far: collections.Counter[int] = collections.Counter()
        self._layers: weakref.WeakKeyDictionary[TableHolder, tuple[int, int]] = weakref.WeakKeyDictionary()
        self._inherited_layers: dict[int, list[int]] = {}
        self.open_batches = 0
        self._captured_slots: list[int] | None = None
        self._lost = frozenset(lost)
        self.update(table)
        self.default_holder = self.new_holder()
        site.placements.add(self)

    @property
    def table(self) -> list[list[int]]:
        """Every rank's experts, in slot order."""
        return [list(experts) for experts in self.experts_by_rank]

    @property
    def local_experts(self) -> list[int]:
        return list(self.slot_experts)

    @property
    def lost_experts(self) -> list[int]:
        """Those whose last copy was lost with its rank. A pick of one faults, until a rank serves it again."""
        return sorted(self._lost)

    @property
    def load(self) -> torch.Tensor:
        """int64 [num_experts] on the device: the picks that this rank has served. Steps add to it; zero it at will."""
        return self._load

    def __repr__(self) -> str:
        slots = sum(map(len, self.experts_by_rank))
        return f"<Placement of {self.site.num_experts} experts in {slots} slots on {self._ranks} ranks>"

    def update(self, table: PlacementSpec) -> None:
        """Change the table in place, between steps. The next step faults if ranks differ.

        Captured graphs follow, but one whose `Experts` hold other experts than the table says faults.
        """
        with self.site.lock:
            checked = self.checked_table(table)
            self._refill(checked)
            held = frozenset(expert for experts in checked for expert in experts)
            self._lost -= held
            self._words = torch.from_numpy(self._encode(checked))
            self.experts_by_rank, self.slot_experts = checked, checked[self.site.rank]
            # A lost expert counts, since it never adds zero in silence.
            self.served, self.has_copies = held | self._lost, len(held) < sum(map(len, checked))
            self.write_tables()

    def _refill(self, table: Table) -> None:
        """A rank that had no experts when it captured a sorted or masked batch must capture again once it has some."""
        if room := self._captured_slots:
            if table[self.site.rank] and not room[self.site.rank]:
                self.retire_graphs()
            self._captured_slots = [slots or len(experts) for slots, experts in zip(room, table, strict=True)]

    def enrol(self, tag_code: int) -> tuple[int, TableHolder]:
        """A new layer's number among those with its tag, and its tables."""
        with self.site.lock:
            if heirs := self._inherited_layers.get(tag_code):
                number = heirs.pop(0)
            else:
                number = self._layers_so_far[tag_code]
                self._layers_so_far[tag_code] += 1
            holder = self.new_holder()
            self._layers[holder] = tag_code, number
            return number, holder

    def bequest(self) -> list[Any]:
        """For `inherit`, as JSON."""
        layers = list(self._layers_so_far.items()), sorted(self._layers.values())
        return [self.number, self.table, self.lost_experts, *layers]

    @classmethod
    def inherit(cls, bequest: list[Any], site: PlacementSite) -> "Placement":
        """A newcomer's copy. The layers that it builds get the numbers of those that the other ranks still have."""
        number, table, lost, counts, layers = bequest
        placement = cls(table, site, number, lost)
        placement._layers_so_far.update(dict(counts))
        for tag_code, layer in layers:
            placement._inherited_layers.setdefault(tag_code, []).append(layer)
        return placement

    def write_tables(self) -> None:
        for on_device in self._captured_tables | {holder.table for holder in self._holders}:
            on_device.follow(self._words, self.slot_experts, self.served)

    def retire_graphs(self) -> None:
        for holder in list(self._holders):
            holder.retire()

    def drop_lost_ranks(self) -> None:
        table = [() if rank in self.site.lost_ranks else experts for rank, experts in enumerate(self.experts_by_rank)]
        if tuple(table) != self.experts_by_rank:
            self._lost = self.served
            self.update(table)

    def _new_table(self) -> DeviceTable:
        table = DeviceTable(self.site.num_experts, self.site.device, self._keep)
        table.follow(self._words, self.slot_experts, self.served)
        return table

    def _keep(self, table: DeviceTable) -> None:
        self._captured_tables.add(table)
        self.site.captured.add(self)

    def new_holder(self) -> TableHolder:
        with self.site.lock:
            holder = TableHolder(self._new_table)
            self._holders.add(holder)
            return holder

    def checked_table(self, spec: PlacementSpec) -> Table:
        """The table that `update` would take. All ranks come to the same verdict."""
        table = self.site.check(spec)
        if self.open_batches:
            raise ArgumentError("a placement must be changed between steps, but a batch is open")
        for rank, experts in enumerate(table):
            if self._captured_slots and len(experts) > self._captured_slots[rank] > 0:
                raise ArgumentError(
                    f"rank {rank} would have {len(experts)} slots, but a CUDA graph has captured a sorted or masked "
                    f"batch with room for {self._captured_slots[rank]}; make a new placement and capture again"
                )
        return table

    def note_capture(self) -> None:
        now = list(map(len, self.experts_by_rank))
        self._captured_slots = list(map(min, now, self._captured_slots or now))

    def _encode(self, table: Table) -> np.ndarray:
        site, shift = self.site, rank_shift(self._ranks)
        copies: dict[int, dict[int, int]] = collections.defaultdict(dict)
        for rank, experts in enumerate(table):
            for slot, expert in enumerate(experts):
                copies[expert][rank] = rank << shift | slot << SLOT_SHIFT.value | expert
        places = np.full((TABLE_ROWS + 1, site.num_experts), -1, np.int32)
        places[:-1, sorted(self._lost)] = NO_COPY_LEFT.value
        for expert, by_rank in copies.items():
            if len(by_rank) == 1:
                [places[:-1, expert]] = by_rank.values()
            else:
                chosen = choose_copies(expert, list(by_rank), site.rank, site.islands, TABLE_ROWS)
                places[:-1, expert] = [by_rank[rank] for rank in chosen]
            places[-1, expert] = by_rank.get(site.rank, -1)
        row_mask = TABLE_ROWS - 1 if len(copies) < sum(map(len, table)) else 0
        return np.concatenate((np.array([fingerprint(table), row_mask], np.int64).view(np.int32), places.ravel()))
