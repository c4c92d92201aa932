"""What went wrong in a step, as transports report it, and as an exception."""

import dataclasses
import enum
import struct
from collections.abc import Mapping, Sequence

from ep_comm.data.config import Config
from ep_comm.data.errors import ArgumentError, FaultError, MismatchError
from ep_comm.data.formats import FORMATS
from ep_comm.data.quantized import LARGEST_GLOBAL_SCALE, SMALLEST_GLOBAL_SCALE
from ep_comm.protocol.step import FORMAT_BITS, NO_RETURN, NO_ROWS, decode_tag
from ep_kernels.comm import faults
from ep_kernels.comm.layout import HEADER_FIELDS, RANK_BITS, STALE_TABLE

STALE_GRAPH = (
    "replayed a CUDA graph whose layer, experts or placement have been changed since its capture; "
    "capture it again after such a change, or use rebalance and experts.update, which graphs follow"
)


class Kind(enum.IntEnum):
    TIMED_OUT = faults.TIMED_OUT.value
    MISMATCH = faults.MISMATCH.value
    BAD_ID = faults.BAD_ID.value
    BAD_SCALE = faults.BAD_SCALE.value
    REFUSED = faults.REFUSED.value
    CLOSED = faults.CLOSED.value
    STALE = faults.STALE.value
    RECOVERING = faults.RECOVERING.value
    DROPPED = 254
    COLLECTIVE_FAILED = 255


class BadValueError(FaultError, ArgumentError):
    """An argument that only the device could see was wrong."""


@dataclasses.dataclass(frozen=True)
class Fault:
    kind: Kind
    culprit: int | None
    reporter: int
    returning: bool = False
    detail: int = 0
    step: int = 0
    theirs: int = 0
    ours: int = 0
    cause: str = ""

    @classmethod
    def decode(cls, word: int, step: int = 0, theirs: int = 0, ours: int = 0) -> "Fault":
        """From the word that `ep_kernels.comm.faults` describes."""
        bits = RANK_BITS.value
        culprit, reporter, returning = (word >> 8 + bits * index & (1 << bits) - 1 for index in range(3))
        return cls(Kind(word & 0xFF), culprit, reporter, bool(returning & 1), word >> 32, step, theirs, ours)

    def renumbered(self, numbers: Sequence[int] | Mapping[int, int]) -> "Fault":
        """The same fault, between an island's positions and the group's ranks."""
        culprit = None if self.culprit is None else numbers[self.culprit]
        return dataclasses.replace(self, culprit=culprit, reporter=numbers[self.reporter])

    @property
    def word(self) -> int:
        bits = RANK_BITS.value
        ranks = (self.culprit or 0) | self.reporter << bits | self.returning << 2 * bits
        return self.kind | ranks << 8 | self.detail << 32


class StepFailed(Exception):
    """Raised by a transport that learns of a fault on the host. The communicator turns it into the real error."""

    def __init__(self, fault: Fault) -> None:
        super().__init__(fault)
        self.fault = fault


def _from_bits(bits: int) -> float:
    return struct.unpack("<f", struct.pack("<i", bits))[0]


def _as_float(bits: int) -> str:
    return f"{_from_bits(bits):.9g}"


def _show_field(field: str, value: int, tags: Mapping[str, int]) -> str:
    if field == "format" and value % NO_RETURN < len(FORMATS):
        rows = "picks with no rows" if value & NO_ROWS else repr(FORMATS[value % NO_RETURN])
        return rows + " with no return" * bool(value & NO_RETURN)
    if field == "global_scale":
        return _as_float(value)
    if field == "tag":
        return decode_tag(value, tags)
    if field in ("extras", "placement"):
        return f"one with hash {value:016x}" if value else "none"
    return str(value)


def _behind(mismatch: Fault) -> Fault:
    """A value that is wrong in itself also differs from the other ranks', and the device may report that first."""
    field = HEADER_FIELDS[mismatch.detail]
    for culprit, value in ((mismatch.culprit, mismatch.theirs), (mismatch.reporter, mismatch.ours)):
        if field == "placement" and value == STALE_TABLE.value:
            return dataclasses.replace(mismatch, kind=Kind.STALE, culprit=culprit)
        # A fault that came from a peer has neither value.
        if field == "global_scale" and mismatch.theirs != mismatch.ours:
            if not SMALLEST_GLOBAL_SCALE <= _from_bits(value) <= LARGEST_GLOBAL_SCALE:
                return dataclasses.replace(mismatch, kind=Kind.BAD_SCALE, culprit=culprit, detail=value)
    return mismatch


def to_error(fault: Fault, rank: int, config: Config, tags: Mapping[str, int], note: str | None) -> FaultError:
    """The exception that `rank` raises. `note` is the culprit's own explanation, if it left one."""
    if fault.kind == Kind.MISMATCH:
        fault = _behind(fault)
    call = "finalize" if fault.returning else "prepare"
    culprit = f"rank {fault.culprit}" + (" (this rank)" if fault.culprit == rank else "")
    error: type[FaultError] = FaultError
    blamed = fault.culprit
    match fault.kind:
        case Kind.TIMED_OUT:
            waiter = "" if fault.reporter == rank else f", so rank {fault.reporter} gave up"
            text = f"timed out: {culprit} did not reach {call} within {config.timeout_s:g} s{waiter}"
        case Kind.MISMATCH:
            error, field = MismatchError, HEADER_FIELDS[fault.detail]
            text = f"rank {fault.culprit} and rank {fault.reporter} disagree about {field} in {call}"
            if (
                field == "format"
                and (fault.theirs ^ fault.ours) >> FORMAT_BITS
                or (field == "step" and fault.returning)
            ):
                text = f"rank {fault.culprit} and rank {fault.reporter} made their calls and waits in different orders"
            elif field == "format" and fault.reporter != rank and config.max_in_flight > 1:
                text += ", or about the order of their calls"
            elif fault.reporter == rank:
                theirs, ours = (_show_field(field, value, tags) for value in (fault.theirs, fault.ours))
                text += f": rank {fault.culprit} has {theirs}, rank {rank} has {ours}"
        case Kind.BAD_ID if 0 <= (expert := fault.theirs or fault.detail) < config.num_experts:
            text = (
                f"{culprit} picked expert {expert}, whose last copy was lost with its rank; "
                "recover, and then load the expert with rebalance"
            )
            blamed = None
        case Kind.BAD_ID:
            error = BadValueError
            text = (
                f"{culprit} passed expert id {fault.theirs or fault.detail} in topk_ids; "
                f"ids are 0 to {config.num_experts - 1}, or -1 for padding"
            )
        case Kind.BAD_SCALE:
            error = BadValueError
            text = f"{culprit} passed a global_scale of {_as_float(fault.detail)}; it must be positive and finite"
        case Kind.STALE:
            text = f"{culprit} {STALE_GRAPH}"
        case Kind.REFUSED:
            text = f"{culprit} aborted {call}: {note or 'its own error names the cause'}"
        case Kind.CLOSED:
            text = f"{culprit} closed its communicator while others still needed it" + (f": {note}" if note else "")
        case Kind.RECOVERING:
            text = f"rank {fault.reporter} has called recover, so this rank must call it too"
        case Kind.DROPPED:
            text = f"rank {fault.reporter} has gone on without this rank"
        case Kind.COLLECTIVE_FAILED:
            late = f"over {config.timeout_s:g} s late"
            text = f"a collective of {call} failed, so a rank has died or is {late}: {fault.cause}"
            text += f"; {culprit} left after: {note}" if note else ""
    step = f", step {fault.step}" if fault.step else ""
    return error(f"{text} [seen on rank {rank}{step}]", blamed)
