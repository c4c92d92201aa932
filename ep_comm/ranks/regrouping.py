"""How the ranks that are left find each other: each tells all the others whom it counts on, and they compare.

The lowest of them hosts a new store. A rank that gives up says so, which ends the same attempt on the others.
"""

import contextlib
import math
import secrets
import time
from collections.abc import Iterable, Iterator, Sequence

import torch.distributed as dist

from ep_comm.data.errors import Error, FaultError, MismatchError
from ep_comm.data.placement import fingerprint
from ep_comm.ranks.asking import ask
from ep_comm.ranks.group import Group
from ep_comm.ranks.meeting import absence
from ep_comm.ranks.roster import Claim, Roster

_MOST_RIVALS = 8


class Regrouping:
    """One rank's attempt."""

    def __init__(self, roster: Roster, group: Group, members: Iterable[int], is_new: bool = False) -> None:
        self._roster, self._group, self._members, self._is_new = roster, group, sorted(members), is_new
        self._lot, self._timeout_s = secrets.randbits(62), group.setup_timeout.total_seconds()
        self._patience_s = 3 * self._timeout_s
        """A rank that is in a step must first give up there, and find out why."""
        self._awaited = [rank for rank in self._members if rank not in roster.live]
        """A newcomer, until it has told its address."""
        self._claims: dict[int, Claim] = {}
        self._dropped: FaultError | None = None
        self._met_at = -math.inf
        self._rivals: list[list[int]] = []
        """The different lists of members that this rank has seen."""

    @contextlib.contextmanager
    def run(self) -> Iterator[Group]:
        """The members' group. They are the live ranks once the block has ended well."""
        roster = self._roster
        roster.read()
        self._check_not_dropped()
        try:
            group = self._meet()
            group.is_hopeless = self._is_hopeless
            yield group
            group.is_hopeless = bool
        except BaseException as error:
            cause = self._cause_of(error)
            lots = [claim.lot for claim in self._claims.values()]
            objection = {"objection": str(cause), "lots": lots, "culprit": getattr(cause, "rank", None)}
            roster.send(
                self._readers, objection | {"rivals": self._rivals if isinstance(cause, MismatchError) else None}
            )
            if cause is error:
                raise
            raise cause from error
        roster.live = self._members

    @property
    def _reachable(self) -> list[int]:
        return [rank for rank in self._members if rank not in self._awaited]

    @property
    def _readers(self) -> list[int]:
        """Those that are left out are told too, so that they fault when they wake."""
        return [*self._reachable, *(rank for rank in self._roster.live if rank not in self._members)]

    def _meet(self) -> Group:
        roster, host = self._roster, self._members[0]
        store, number = roster.mailbox.host_store() if host == roster.rank else (None, None)
        own = self._claims[roster.rank] = Claim(self._members, self._lot, self._group.generation + 1, number)
        letter = {"claim": own, "is_new": self._is_new}
        roster.send(self._readers, letter)
        for waited in roster.looks():
            self._check_not_dropped()
            if self._take_claims():
                roster.send(self._members_that_are_new, letter)
            missing = [rank for rank in self._members if rank not in self._claims]
            roster.knock(rank for rank in missing if rank not in self._awaited)
            self._check_objections()
            if all(rank in roster.dead and rank not in self._awaited for rank in missing):
                break
            if waited > self._patience_s:
                raise absence(missing, "recover", self._patience_s)
        if missing:
            raise self._death(missing)
        self._check_agreement()
        self._met_at = time.monotonic()
        roster.suspects.clear()
        roster.objections.clear()
        claims = [self._claims[rank] for rank in self._members]
        if store is None:
            store = ask(
                self._timeout_s, lambda: roster.mailbox.reach_store(roster.addresses[host], claims[0].store or 0)
            )
        store.set_timeout(self._group.setup_timeout)
        own_part = dist.PrefixStore(str(fingerprint([claim.lot for claim in claims])), store)
        group = self._group.moved(own_part, self._members, max(claim.generation for claim in claims))
        group.subject = "recover"
        return group

    @property
    def _members_that_are_new(self) -> list[int]:
        return [rank for rank in self._members if rank not in self._roster.live]

    def _take_claims(self) -> bool:
        """Returns whether a newcomer's was among them."""
        roster, has_come = self._roster, False
        for rank in [rank for rank in self._awaited if rank in roster.newcomers]:
            roster.addresses[rank], roster.claims[rank] = roster.newcomers.pop(rank)
            roster.dead.discard(rank)
            self._awaited.remove(rank)
            has_come = True
        for rank, claim in list(self._claims.items()):
            # Its owner gave up before this rank's claim came, and may try again.
            if (rank, claim.lot) in roster.objections and (rank, self._lot) not in roster.objections:
                del self._claims[rank]
        for rank in self._reachable:
            if rank not in self._claims and rank in roster.claims and (rank, self._lot) not in roster.objections:
                self._claims[rank] = roster.claims.pop(rank)
        return has_come

    def _check_not_dropped(self) -> None:
        """A rank that this one leaves out has no say, unless the two would go on apart."""
        own = self._roster.rank
        for rank, claim in list(self._roster.claims.items()):
            has_a_say = rank in self._members or not set(claim.members) & set(self._members)
            if own not in claim.members and rank in self._roster.live and has_a_say:
                self._dropped = FaultError(f"rank {rank} has gone on without this rank", own)
                raise self._dropped

    def _check_objections(self) -> None:
        for rank in self._members:
            if letter := self._roster.objections.get((rank, self._lot)):
                message = f"rank {rank} could not recover: {letter['objection']}"
                raise (
                    self._mismatch(message, letter["rivals"])
                    if letter["rivals"]
                    else FaultError(message, letter["culprit"])
                )

    def _mismatch(self, message: str, rivals: list[list[int]]) -> MismatchError:
        """It names a rank that only this one counts on, so that ranks agree in the end by leaving out more."""
        self._rivals = [list(members) for members in dict.fromkeys(map(tuple, rivals))][:_MOST_RIVALS]
        doubted = (rank for rank in self._members if any(rank not in members for members in rivals))
        return MismatchError(message, next(doubted, None))

    def _check_agreement(self) -> None:
        for rank, claim in sorted(self._claims.items()):
            if claim.members != self._members:
                message = (
                    f"the ranks disagree about who is left: rank {rank} counts on {claim.members}, "
                    f"and rank {self._roster.rank} on {self._members}"
                )
                raise self._mismatch(message, [each.members for each in self._claims.values()])

    def _is_hopeless(self) -> bool:
        roster = self._roster
        roster.read()
        roster.knock(self._members)
        return any(rank in roster.dead or (rank, self._lot) in roster.objections for rank in self._members)

    def _death(self, ranks: Sequence[int]) -> FaultError:
        names = ", ".join(f"rank {rank}" for rank in ranks)
        return FaultError(f"recover needs {names}, which has died or closed; recover without it", ranks[0])

    def _cause_of(self, error: BaseException) -> BaseException:
        """A death shows in many ways, and a wait that ended early can't tell whom it lacked."""
        roster = self._roster
        if not isinstance(error, Error) or error is self._dropped:
            return error
        # A dying process closes its sockets one by one.
        for pause_s in (0, 0.1, 0.5) if math.isfinite(self._met_at) else (0,):
            time.sleep(pause_s)
            roster.send(self._reachable, None)
            if dead := [rank for rank in self._reachable if rank in roster.dead]:
                return self._death(dead)
        roster.read()
        try:
            self._check_objections()
        except FaultError as objection:
            return error if type(error) is not FaultError else objection
        if type(error) is FaultError and time.monotonic() - self._met_at < self._timeout_s:
            return FaultError(f"another rank has given up on recover: {error}")
        return error
