"""Which of a communicator's ranks are left, where they can be reached, and what each has said since a fault."""

import concurrent.futures
import threading
import time
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from ep_comm.ranks.group import Group
from ep_comm.ranks.mailbox import Address, InProcessMailbox, Letter, Mailbox, SocketMailbox

_ROLL_CALL_S = 1.0
_FIRST_KNOCK_S, _RAREST_KNOCK_S = 0.1, 2.0
_MOST_SENT_IN_TURN = 8


class Claim(NamedTuple):
    """What a rank says when it calls `recover`."""

    members: list[int]
    lot: int
    """A random number that names this attempt."""
    generation: int
    store: int | None
    """The lowest member hosts one."""


class Roster:
    def __init__(self, rank: int, mailbox: Mailbox, addresses: list[Address], live: Iterable[int]) -> None:
        self.rank, self.mailbox, self.addresses, self.live = rank, mailbox, addresses, list(live)
        self.suspects: dict[int, int | None] = {}
        """For each rank that has faulted, the one that it waited for: None if it can't tell, and itself if none."""
        self.claims: dict[int, Claim] = {}
        self.objections: dict[tuple[int, int], Letter] = {}
        """By their sender, and the lot of the attempt that they end."""
        self.newcomers: dict[int, tuple[Address, Claim]] = {}
        self.dead: set[int] = set()
        self._next_knock, self._knock_every, self._lock = 0.0, _FIRST_KNOCK_S, threading.Lock()

    @classmethod
    def gather(cls, group: Group, on_one_host: bool) -> "Roster":
        """Collective."""
        mailbox = SocketMailbox(on_one_host) if group.neighbours is None else InProcessMailbox(group.neighbours)
        return cls(group.rank, mailbox, [Address(*each) for each in group.exchange(mailbox.address)], group.members)

    def send(self, ranks: Iterable[int], letter: Letter | None) -> None:
        """Also notes which of them are `dead`."""
        others = [rank for rank in ranks if rank != self.rank]
        signed = letter and letter | {"rank": self.rank, "address": self.mailbox.address}

        def send(rank: int) -> None:
            if not self.mailbox.send(self.addresses[rank], signed):
                self.dead.add(rank)

        if len(others) < _MOST_SENT_IN_TURN:
            list(map(send, others))
        else:
            with concurrent.futures.ThreadPoolExecutor(32) as pool:
                list(pool.map(send, others))
        self._knock_every = _FIRST_KNOCK_S if letter else min(2 * self._knock_every, _RAREST_KNOCK_S)
        self._next_knock = time.monotonic() + self._knock_every

    def knock(self, ranks: Iterable[int]) -> None:
        """Look for deaths, ever more rarely, since each knock takes room in a living rank's queue."""
        if time.monotonic() >= self._next_knock:
            self.send(ranks, None)

    def read(self) -> None:
        with self._lock:
            for letter in self.mailbox.take():
                rank, address = letter["rank"], Address(*letter["address"])
                if letter.get("is_new"):
                    self.newcomers[rank] = address, Claim(*letter["claim"])
                elif "objection" in letter and self.newcomers.get(rank, [None])[0] == address:
                    del self.newcomers[rank]
                elif address == self.addresses[rank]:
                    self._file(rank, letter)

    def _file(self, rank: int, letter: Letter) -> None:
        if "claim" in letter:
            self.claims[rank] = Claim(*letter["claim"])
        elif "objection" in letter:
            self.claims.pop(rank, None)
            self.objections.update(((rank, lot), letter) for lot in letter["lots"])
        self.suspects[rank] = letter["suspect"] if "suspect" in letter else self.suspects.get(rank)

    def looks(self) -> Iterator[float]:
        """Reads the mail again and again, and gives the seconds so far."""
        start = time.monotonic()
        while True:
            self.read()
            yield (waited := time.monotonic() - start)
            time.sleep(min(0.0005 + waited / 8, 0.02))

    def dropper(self) -> int | None:
        """A rank that has gone on without this one, or is trying to."""
        leaving = (rank for rank, claim in list(self.claims.items()) if self.rank not in claim.members)
        return next((rank for rank in leaving if rank in self.live), None)

    def claim_of_another(self) -> Claim | None:
        """Of a live rank that is in `recover` already."""
        return next((claim for rank, claim in sorted(self.claims.items()) if rank in self.live), None)

    def report(self, suspect: int | None) -> None:
        """Say that this rank is alive after a fault, and whom it waited for."""
        self.suspects[self.rank] = suspect
        self.send(self.live, {"suspect": suspect})

    def call_roll(self, suspect: int | None, timeout_s: float) -> list[int]:
        """After `report`: those that are dead, or else left out by a claim, or else waited for, or else silent.

        The rank that this one waited for may have been waiting itself, and may take `timeout_s` to give up.
        """
        for waited in self.looks():
            silent = [rank for rank in self.live if rank not in self.suspects]
            self.knock(silent)
            if dead := [rank for rank in silent if rank in self.dead]:
                return dead
            if claim := self.claim_of_another():
                return [rank for rank in self.live if rank not in claim.members]
            if (last := self._last_suspect(suspect)) is not None:
                if silent == [last] or last not in silent or waited > min(_ROLL_CALL_S, timeout_s / 4):
                    return [last]
            elif not silent or waited > _ROLL_CALL_S + timeout_s * (len(silent) > 1):
                break
        return silent

    def _last_suspect(self, suspect: int | None) -> int | None:
        seen = set()
        while suspect in self.suspects and suspect not in seen:
            seen.add(suspect)
            suspect = self.suspects[suspect]
        return suspect
