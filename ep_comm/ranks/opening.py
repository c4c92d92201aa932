"""How ranks begin a collective call: they find each other in the store, whatever became of their earlier calls.

A count of each rank's own calls would be wrong for ever once a rank had skipped one, or had been restarted. So the
store holds the number of the present *round*, which ends when all ranks have joined it or one has given up.
"""

import json
import time
from collections.abc import Sequence

import torch.distributed as dist

from ep_comm.ranks.asking import ask, tell
from ep_comm.ranks.meeting import Meeting, absence, check_subjects

GRACE_S = 2.0
"""How long a rank waits for others that have given up on it, in case they are trying again."""


class Opening:
    def __init__(self, store: dist.Store, rank: int, size: int, store_timeout_s: float) -> None:
        self._store, self._rank, self._size = dist.PrefixStore("ep_comm", store), rank, size
        self._store_timeout_s = store_timeout_s

    def join(self, subject: str, seconds: float, moment: int | None, members: Sequence[int]) -> tuple[int, dist.Store]:
        """The number of the round in which all ranks met, and a part of the store that is theirs alone.

        `moment` is how far the program has got. A rank that the others gave up on at the same moment is late, and
        fails soon, since they are waiting for it elsewhere by now. At a later moment it has only skipped a call.
        """
        occasion = json.dumps([subject, moment])
        is_late = moment is not None and self._take_missed() == occasion
        deadline = time.monotonic() + (min(seconds, GRACE_S) if is_late else seconds)
        while True:
            number = int(ask(self._store_timeout_s, lambda: self._store.compare_set("round", "", "1")))
            missing, subjects = self._attend(number, subject, deadline)
            if self._rank not in missing:
                break
        if missing:
            if moment is not None and not is_late:
                tell(lambda: self._leave_word(missing, occasion))
            raise absence([members[rank] for rank in ([self._rank] if is_late else missing)], subject, seconds)
        check_subjects({members[rank]: theirs for rank, theirs in subjects.items()}, subject)
        return number, dist.PrefixStore(str(number), self._store)

    def _leave_word(self, missing: list[int], occasion: str) -> None:
        for rank in missing:
            self._store.set(f"missed/{rank}", occasion)

    def _take_missed(self) -> str | None:
        """The occasion on which the others last gave up on this rank."""

        def take() -> str | None:
            key = f"missed/{self._rank}"
            if not self._store.check([key]):
                return None
            occasion = self._store.get(key).decode()
            self._store.delete_key(key)
            return occasion

        return ask(self._store_timeout_s, take)

    def _attend(self, number: int, subject: str, deadline: float) -> tuple[list[int], dict[int, str]]:
        """The missing ranks, and each rank's subject. A round that lacks everyone is void, and all go on to the next.

        A killed process leaves its offer behind. So all must also confirm, and its successor voids the round.
        """
        offers, confirmations = (
            Meeting(self._store, f"{name}/{number}", self._rank, self._size, self._store_timeout_s)
            for name in ("offers", "confirmations")
        )
        everyone, attended = list(range(self._size)), []
        missing, subjects = everyone, {}
        try:
            if self._rank not in offers.values():
                attended.append(offers)
                offers.come(subject)
                if not (missing := offers.verdict(deadline)):
                    subjects = offers.values()
                    attended.append(confirmations)
                    confirmations.come(None)
                    missing = confirmations.verdict(max(deadline, time.monotonic() + GRACE_S))
        except KeyboardInterrupt:
            offers.call_off(everyone)
            confirmations.call_off(everyone)
            raise
        if not attended:
            offers.call_off(everyone)
            confirmations.call_off(everyone)
        ask(self._store_timeout_s, lambda: self._store.compare_set("round", str(number), str(number + 1)))
        for meeting in attended:
            meeting.go()
        return missing, subjects
