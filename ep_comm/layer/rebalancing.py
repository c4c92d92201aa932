"""`MoE.rebalance`: the ranks agree on a table, fetch what they lack, agree that all have it, and only then write."""

import contextlib
import itertools
import secrets
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from ep_comm.comm.communicator import Communicator
from ep_comm.data import placement as placements
from ep_comm.data.device_table import is_capturing
from ep_comm.data.errors import ArgumentError, Error, FaultError, MismatchError, UnavailableError
from ep_comm.data.placement import Placement, PlacementSpec
from ep_comm.data.quantized import describe
from ep_comm.data.weights import ExpertWeights
from ep_comm.experts import Experts
from ep_comm.layer.tensor_parallel import TensorParallel
from ep_comm.layer.transfer import LOADED, Carriers, Move, Transfer, plan_moves
from ep_comm.ranks.group import Group

Load = ExpertWeights | Callable[[list[int]], ExpertWeights] | None
TORN = -1
"""The id of a slot while it is being overwritten. No placement has it, so no step runs on such experts."""


class _Offer(NamedTuple):
    layer: str
    table: int
    """Its fingerprint."""
    held: Sequence[int]
    storage: str
    tensors: int
    is_connected: bool
    can_load: bool
    global_scale: float | None
    lot: int
    """A random number. The lowest of all ranks' names this call."""


def _on_all(group: Group | None, whose: str, work: Callable[[], Any]) -> list[Any]:
    """Every rank's result of `work`. If it raises on one, all raise."""
    if group is None:
        return [work()]
    try:
        value = work()
    except BaseException as error:
        cause = str(error) if isinstance(error, Error) else f"{type(error).__name__}: {error}"
        kind = [isinstance(error, ArgumentError), isinstance(error, MismatchError)]
        with contextlib.suppress(FaultError):
            group.post({"error": cause, "kind": kind})
        raise
    answers = group.exchange({"value": value})
    for rank, answer in zip(group.members, answers, strict=True):
        if "error" in answer:
            message = f"rank {rank}{whose} could not rebalance, so the old placement stays: {answer['error']}"
            is_refusal, is_mismatch = answer["kind"]
            if is_mismatch:
                raise MismatchError(message, rank)
            raise ArgumentError(message) if is_refusal else FaultError(message, rank)
    return [answer["value"] for answer in answers]


def _check_same_layer(layers: Sequence[str], ranks: Sequence[int], whose: str) -> None:
    for rank, layer in zip(ranks, layers, strict=True):
        if layer != layers[0]:
            raise MismatchError(
                f"ranks {ranks[0]} and {rank}{whose} rebalance different layers, so nothing moves: "
                f"{layers[0]}, and {layer}",
                rank,
            )


class Rebalancing:
    """One rank's part in one call."""

    _group: Group
    _experts: Experts
    _table: placements.Table
    _transfer: Transfer
    _moves: list[Move]
    """Between the ranks of `_group`, by their numbers there."""
    _carriers: Carriers
    _global_scale: float | None
    """Of the ranks that hold experts. Vacant ones take it over."""

    def __init__(self, comm: Communicator, placement: Placement, layer: str, tensor_parallel: TensorParallel) -> None:
        """`layer` names the layer, alike on all ranks of the communicator."""
        self._comm, self._link, self._placement = comm, comm.link, placement
        self._layer, self._tensor_parallel = layer, tensor_parallel

    @torch.inference_mode()
    def run(self, table: PlacementSpec, load: Load, take_experts: Callable[[contextlib.ExitStack], object]) -> None:
        """`take_experts` makes the layer's own checks, and holds off its calls until the stack closes.

        A result that crosses the communicator and then the TP group has reached the whole layer.
        """
        self._load = load
        with contextlib.ExitStack() as stack:
            if self._comm.device.type == "cuda":
                stack.enter_context(torch.cuda.device(self._comm.device))
            # Where the device can't be asked, the offer is about to be refused.
            steps = 0 if self._link.is_closed or is_capturing(self._comm.device) else self._link.steps_together()
            tp_ranks = self._tensor_parallel.meet("rebalance", steps)

            def plan() -> tuple[str, int]:
                self._group = self._link.group.meet("rebalance", steps)
                offers = _on_all(self._group, "", lambda: self._offer(table, take_experts(stack), stack))
                return self._tensor_parallel.layer_name, self._plan([_Offer(*offer) for offer in offers])

            layers, lots = zip(*_on_all(tp_ranks, " of tp_group", plan), strict=True)
            _check_same_layer(layers, range(len(layers)), " of tp_group")
            try:
                _on_all(tp_ranks, " of tp_group", self._gather)
            except BaseException as error:
                if not self._conclude(min(lots), all_have_fetched=False) or not isinstance(error, Exception):
                    raise
            else:
                if not self._conclude(min(lots), all_have_fetched=True):
                    raise FaultError("another rank gave up waiting for the weights, so the old placement stays")

    def _conclude(self, lot: int, all_have_fetched: bool) -> bool:
        """Write the weights, or don't, as the first rank to get here knew best. Returns which.

        Each exchange ends alike on its own ranks, but one TP group's may succeed while another's times out.
        """
        tp_size, writes = self._tensor_parallel.size, False
        try:
            shared = self._group if tp_size == 1 else Group.unmet(None, self._comm.config.timeout_s)
            writes = shared.decide(str(lot), all_have_fetched, self._link.group.size * tp_size)
        finally:
            if not writes:
                self._link.carrier.close(healthy=False)
        if writes:
            self._write()
        return writes

    def _offer(self, table: PlacementSpec, experts: object, stack: contextlib.ExitStack) -> _Offer:
        comm = self._comm
        if not isinstance(experts, Experts):
            raise ArgumentError(f"rebalance can only move the weights of an ep_comm.Experts, not {describe(experts)}")
        if table is None:
            raise ArgumentError("rebalance needs a table, such as one from ep_comm.balance, not None")
        if not (self._load is None or isinstance(self._load, ExpertWeights) or callable(self._load)):
            raise ArgumentError(
                f"load must be ExpertWeights or a function that returns them, not {describe(self._load)}"
            )
        self._experts, self._table = experts, self._placement.checked_table(table)
        held, wanted, slots = experts.expert_ids, self._table[comm.rank], experts.link.slots
        if len(wanted) not in (0, slots):
            raise ArgumentError(
                f"the table gives rank {comm.rank} {len(wanted)} experts, but it has {slots} slots, which are "
                "overwritten in place; for spare slots, build the layer on a placement that has them"
            )
        if is_capturing(comm.device):
            raise ArgumentError("rebalance can't be captured in a graph; call it between replays")
        if not self._link.is_between_steps:
            raise ArgumentError("this must be done between steps, but a batch is open")
        comm.check()
        if comm.device.type == "cuda":
            torch.cuda.synchronize()  # steps and updates on other streams use the slots too
        changes = sum(not held or held[slot] != expert for slot, expert in enumerate(wanted))
        try:
            self._transfer = Transfer(self._group, self._link.carrier, experts.link.slot_tensors(), changes)
        except torch.OutOfMemoryError as error:
            raise UnavailableError(f"rank {comm.rank} has no room for the {changes} experts that arrive") from error
        stack.callback(self._transfer.close)
        carrying = (
            len(self._transfer.slots),
            self._link.carrier.is_connected,
            self._load is not None,
            experts.global_scale,
        )
        fingerprint = placements.fingerprint(self._table)
        return _Offer(self._layer, fingerprint, held, experts.link.storage, *carrying, secrets.randbits(62))

    def _plan(self, offers: list[_Offer]) -> int:
        """Returns the lowest lot."""
        ranks = self._group.members
        _check_same_layer([offer.layer for offer in offers], ranks, "")
        for rank, offer in zip(ranks, offers, strict=True):
            if offer.table != offers[0].table:
                message = f"ranks {ranks[0]} and {rank} passed different tables to rebalance; the old one stays"
                raise MismatchError(message, rank)
        self._global_scale = next((offer.global_scale for offer in offers if offer.held), self._experts.global_scale)
        before, after = [offer.held for offer in offers], [self._table[rank] for rank in ranks]
        held, wanted = (set(itertools.chain(*table)) for table in (before, self._table))
        if lost := held - wanted:
            raise ArgumentError(f"the table has no slot for experts {sorted(lost)}, whose weights would be lost")
        islands = [[ranks.index(rank) for rank in island if rank in ranks] for island in self._comm.islands]
        self._moves = plan_moves(before, after, islands)
        if absent := {
            move.expert for move in self._moves if move.source == LOADED and not offers[move.target].can_load
        }:
            raise ArgumentError(f"the table names experts {sorted(absent)}, whose weights no rank holds; pass load")
        self._carriers = Carriers(all(offer.is_connected for offer in offers), max(offer.tensors for offer in offers))
        for move in self._moves:
            source, target = offers[move.source].storage, offers[move.target].storage
            if source != target and move.source != LOADED:
                raise ArgumentError(
                    f"expert {move.expert} can't move, since ranks {ranks[move.source]} and {ranks[move.target]} "
                    f"store their experts differently. The first has: {source}. The second has: {target}"
                )
        return min(offer.lot for offer in offers)

    def _gather(self) -> None:
        if any(move.source == LOADED for move in self._moves):
            _on_all(self._group, "", lambda: self._transfer.take_loaded(self._moves, self._loaded))
        _on_all(self._group, "", self._fetch)

    def _loaded(self, experts: tuple[int, ...]) -> list[torch.Tensor]:
        assert self._load is not None
        weights = self._load if isinstance(self._load, ExpertWeights) else self._load(list(experts))
        return self._experts.packed_for_slots(weights, experts, self._global_scale)

    def _fetch(self) -> None:
        try:
            self._transfer.run(self._moves, self._carriers)
            if self._comm.device.type == "cuda":
                torch.cuda.current_stream().synchronize()
        except RuntimeError as error:
            cause = str(error).partition("\n")[0]
            raise FaultError(f"the weights did not arrive, so the old placement stays: {cause}") from error

    def _write(self) -> None:
        comm, transfer = self._comm, self._transfer
        changed = [move.target_slot for move in self._moves if move.target == self._group.rank]
        try:
            if not self._experts.expert_ids:
                self._experts.link.set_global_scale(self._global_scale)
            self._experts.link.relabel([TORN] * self._experts.link.slots)
            for slots, arrivals in zip(transfer.slots, transfer.arrivals, strict=True):
                for slot, arrival in zip(changed, arrivals, strict=True):
                    slots[slot].copy_(arrival)
            self._placement.update(self._table)
            self._experts.link.relabel(self._table[comm.rank])
            if comm.device.type == "cuda":
                torch.cuda.current_stream().synchronize()
        except BaseException as error:
            # A graph's replay checks no ids, so the communicator has to go too.
            if self._link.is_alive:
                cause = ArgumentError(f"rebalance was cut short while it wrote the weights: {error!r}")
                self._link.abort(cause, between_halves=True)
            raise
