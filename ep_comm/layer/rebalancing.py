"""`MoE.rebalance`: the ranks agree on a table, fetch what they lack, agree that all have it, and only then write."""

import contextlib
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from ep_comm.comm.communicator import Communicator
from ep_comm.comm.link import LayerLink
from ep_comm.data import placement as placements
from ep_comm.data.errors import ArgumentError, Error, FaultError, MismatchError, UnavailableError
from ep_comm.data.placement import Placement, PlacementSpec
from ep_comm.data.quantized import describe
from ep_comm.experts import Experts
from ep_comm.layer.transfer import Move, Transfer, plan_moves
from ep_comm.ranks.group import Group

TORN = -1
"""The id of a slot while it is being overwritten. No placement has it, so no step runs on such experts."""
_tags = itertools.count(2**30)


class _Offer(NamedTuple):
    table: int
    """Its fingerprint."""
    held: Sequence[int]
    storage: str
    tag: int


def _on_all(group: Group | None, whose: str, stage: str, work: Callable[[], Any]) -> list[Any]:
    """Every rank's result of `work`. If it raises on one, all raise."""
    if group is None:
        return [work()]
    try:
        value = work()
    except BaseException as error:
        cause = str(error) if isinstance(error, Error) else f"{type(error).__name__}: {error}"
        answer = {"stage": stage, "error": cause, "is_refusal": isinstance(error, ArgumentError)}
        with contextlib.suppress(FaultError):
            if isinstance(error, Exception):
                group.exchange(answer, "rebalance")
            else:
                group.post(answer)
        raise
    answers = group.exchange({"stage": stage, "value": value}, "rebalance")
    for rank, answer in enumerate(answers):
        if not isinstance(answer, dict) or answer.get("stage") != stage:
            raise FaultError(f"rank {rank}{whose} is out of step: it is not at this point of rebalance", rank)
        if "error" in answer:
            message = f"rank {rank}{whose} could not rebalance, so the old placement stays: {answer['error']}"
            raise ArgumentError(message) if answer["is_refusal"] else FaultError(message, rank)
    return [answer["value"] for answer in answers]


class Rebalancing:
    """One rank's part in one call."""

    _experts: Experts
    _table: placements.Table
    _transfer: Transfer
    _moves: list[Move]
    _tag: int

    def __init__(self, comm: Communicator, placement: Placement, tp_ranks: Group | None) -> None:
        self._comm, self._link, self._placement, self._tp_ranks = comm, LayerLink(comm), placement, tp_ranks

    @torch.inference_mode()
    def run(self, table: PlacementSpec, take_experts: Callable[[contextlib.ExitStack], object]) -> None:
        """`take_experts` makes the layer's own checks, and holds off its calls until the stack closes."""
        with contextlib.ExitStack() as stack:
            if self._comm.device.type == "cuda":
                stack.enter_context(torch.cuda.device(self._comm.device))
            self._everywhere("plan", lambda: self._offer(table, take_experts(stack), stack), self._plan)
            self._everywhere("fetch", self._fetch, lambda _: None)
            self._write()

    def _everywhere(self, stage: str, work: Callable[[], Any], judge: Callable[[list[Any]], None]) -> None:
        """A verdict that crosses the communicator and then the TP group has reached the whole layer."""
        _on_all(self._tp_ranks, " of tp_group", stage, lambda: judge(_on_all(self._link.group, "", stage, work)))

    def _offer(self, table: PlacementSpec, experts: object, stack: contextlib.ExitStack) -> _Offer:
        comm = self._comm
        if not isinstance(experts, Experts):
            raise ArgumentError(f"rebalance can only move the weights of an ep_comm.Experts, not {describe(experts)}")
        if table is None:
            raise ArgumentError("rebalance needs a table, such as one from ep_comm.balance, not None")
        self._experts, self._table = experts, placements.resolve(table, comm.config.num_experts, comm.size)
        held, wanted = experts.expert_ids, self._table[comm.rank]
        if len(wanted) != len(held):
            raise ArgumentError(
                f"the table gives rank {comm.rank} {len(wanted)} experts, but it has {len(held)} slots, which are "
                "overwritten in place; for spare slots, build the layer on a placement that has them"
            )
        if comm.device.type == "cuda" and torch.cuda.is_current_stream_capturing():
            raise ArgumentError("rebalance can't be captured in a graph; call it between replays")
        self._link.check_between_steps()
        comm.check()
        if comm.device.type == "cuda":
            torch.cuda.synchronize()  # steps and updates on other streams use the slots too
        changes = sum(old != new for old, new in zip(held, wanted, strict=True))
        try:
            self._transfer = Transfer(self._link.group, comm.device, experts.link.slot_tensors(), changes)
        except torch.OutOfMemoryError as error:
            raise UnavailableError(f"rank {comm.rank} has no room for the {changes} experts that arrive") from error
        stack.callback(self._transfer.close)
        return _Offer(placements.fingerprint(self._table), held, experts.link.storage, next(_tags))

    def _plan(self, answers: list[Any]) -> None:
        offers = [_Offer(*answer) for answer in answers]
        for rank, offer in enumerate(offers):
            if offer.table != offers[0].table:
                raise MismatchError(f"ranks 0 and {rank} passed different tables to rebalance; the old one stays", rank)
        before = [offer.held for offer in offers]
        held, wanted = (set(itertools.chain(*table)) for table in (before, self._table))
        if lost := held - wanted:
            raise ArgumentError(f"the table has no slot for experts {sorted(lost)}, whose weights would be lost")
        if absent := wanted - held:
            raise ArgumentError(f"the table names experts {sorted(absent)}, whose weights no rank holds")
        self._moves, self._tag = plan_moves(before, self._table, self._comm.islands), offers[0].tag
        for move in self._moves:
            source, target = offers[move.source].storage, offers[move.target].storage
            if source != target:
                raise ArgumentError(
                    f"expert {move.expert} can't move, since ranks {move.source} and {move.target} store their "
                    f"experts differently. The first has: {source}. The second has: {target}"
                )

    def _fetch(self) -> None:
        try:
            self._transfer.run(self._moves, self._tag)
        except RuntimeError as error:
            cause = str(error).partition("\n")[0]
            raise FaultError(f"the weights did not arrive, so the old placement stays: {cause}") from error

    def _write(self) -> None:
        comm, transfer = self._comm, self._transfer
        changed = [move.target_slot for move in self._moves if move.target == comm.rank]
        try:
            self._experts.link.relabel([TORN] * len(self._table[comm.rank]))
            for slots, arrivals in zip(transfer.slots, transfer.arrivals, strict=True):
                for slot, arrival in zip(changed, arrivals, strict=True):
                    slots[slot].copy_(arrival)
            self._placement.update(self._table)
            if comm.device.type == "cuda":
                torch.cuda.current_stream().synchronize()
            self._experts.link.relabel(self._table[comm.rank])
        except BaseException as error:
            # A graph's replay checks no ids, so the communicator has to go too.
            self._link.abort(ArgumentError(f"rebalance was cut short while it wrote the weights: {error!r}"))
            raise
