"""Finds the rank that is really lost. A collective can't name any, and a rank that kept this one waiting may have been
waiting too."""

import dataclasses
from collections.abc import Callable

from ep_comm.protocol.faults import Fault, Kind
from ep_comm.ranks.roster import Roster

_MOST_NAMES = 16
_MOST_PATIENCE_S = 30.0


def blamed(fault: Fault, roster: Roster, timeout_s: float, release_peers: Callable[[Fault], None]) -> Fault:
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
