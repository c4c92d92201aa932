"""From a fault to its error, which names the rank that is really lost.

A collective can't name any, and a rank that kept this one waiting may have been waiting too.
"""

import dataclasses
import threading
from collections.abc import Callable, Mapping

from ep_comm.data.errors import FaultError
from ep_comm.protocol.faults import Fault, Kind, to_error
from ep_comm.ranks.roster import Roster
from ep_comm.transports.base import Site

_MOST_NAMES = 16
_MOST_PATIENCE_S = 30.0
_MAY_HAVE_A_NOTE = Kind.REFUSED, Kind.CLOSED, Kind.COLLECTIVE_FAILED
_LOSSES = (Kind.TIMED_OUT, Kind.REFUSED, Kind.CLOSED, Kind.COLLECTIVE_FAILED)


class Blame:
    """Of a communicator's first fault since it started. Any thread may ask."""

    def __init__(self, site: Site, roster: Roster, tags: Mapping[str, int]) -> None:
        self._site, self._roster, self._tags = site, roster, tags
        self._fault: Fault | None = None
        self._lock = threading.RLock()

    def error(self, fault: Fault, release_peers: Callable[[Fault], None]) -> FaultError:
        site, note = self._site, None
        with self._lock:
            if self._fault is None:
                self._fault = _traced(fault, self._roster, site.config.timeout_s, release_peers)
            else:
                release_peers(fault)
        if (fault := self._fault).kind in _MAY_HAVE_A_NOTE and fault.culprit is not None:
            note = site.group.read_note(fault.culprit)
        return to_error(fault, site.rank, site.config, self._tags, note)

    def suspect(self, recorded: Fault | None) -> int | None:
        if (fault := self._fault or recorded) is None:
            return None
        return fault.culprit if fault.kind in _LOSSES and fault.culprit is not None else self._site.rank


def _traced(fault: Fault, roster: Roster, timeout_s: float, release_peers: Callable[[Fault], None]) -> Fault:
    """The others can only answer once this rank has stopped keeping them waiting."""
    own = roster.rank
    roster.read()
    if (dropper := roster.dropper()) is not None:
        fault = Fault(Kind.DROPPED, own, dropper)
    elif fault.kind == Kind.REFUSED and roster.suspects.get(fault.reporter, fault.reporter) != fault.reporter:
        # That is how an island learns that one of its ranks has given up on a collective.
        cause = f"rank {fault.reporter} gave up waiting"
        fault = dataclasses.replace(fault, kind=Kind.COLLECTIVE_FAILED, culprit=None, cause=cause)
    has_waited = fault.kind in (Kind.TIMED_OUT, Kind.COLLECTIVE_FAILED, Kind.RECOVERING)
    if fault.kind == Kind.RECOVERING:
        fault = dataclasses.replace(fault, culprit=None)
    roster.report(fault.culprit if has_waited else own)
    release_peers(fault)
    if not has_waited:
        return fault
    absent = roster.call_roll(fault.culprit, min(timeout_s, _MOST_PATIENCE_S))
    if (dropper := roster.dropper()) is not None:
        return Fault(Kind.DROPPED, own, dropper)
    if not absent:
        return fault
    # Of several that are merely silent, some may be waiting for the others.
    is_certain = len(absent) == 1 or absent[0] in roster.dead or roster.claim_of_another()
    names = ", ".join(f"rank {rank}" for rank in absent[:_MOST_NAMES]) + ", and more" * (len(absent) > _MOST_NAMES)
    cause = f"no word came from {names} ({fault.cause})"
    return dataclasses.replace(fault, culprit=absent[0] if is_certain else fault.culprit, cause=cause)
