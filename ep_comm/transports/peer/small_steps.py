"""The launches of a one-sided step that is small enough to go through landings, with no fence."""

from typing import Any, NamedTuple

from ep_comm.protocol.step import StepPlan
from ep_comm.transports.peer.base import PeerTransport
from ep_kernels.comm.arrange import Arranging
from ep_kernels.comm.partials import PartialKind
from ep_kernels.comm.small_dispatch import small_dispatch_and_arrange_kernel, small_dispatch_kernel
from ep_kernels.comm.small_return import small_return_kernel
from ep_kernels.comm.small_tiles import SmallDispatchJob, SmallReturnJob, arranging_job, dispatch_job, return_job
from ep_kernels.numerics.encoding import Encoding
from ep_kernels.runtime.launch import Bound


class Launch(NamedTuple):
    """One direction of a one-sided step. The first programs send, and the others wait."""

    kernel: Bound
    senders: int
    waiters: int
    shares: tuple[int, ...] = ()
    """The other fields of `Senders`, in a dispatch that isn't small."""
    arrangers: tuple[tuple[int, int], int] | None = None
    """In a dispatch that arranges: the fields of `Shares`, and the waiters that do it."""


class _Dispatcher(NamedTuple):
    kernel: Bound
    most_waiters: int
    job: SmallDispatchJob
    arranging: Arranging | None = None


class _Returner(NamedTuple):
    kernel: Bound
    most_waiters: int
    job: SmallReturnJob


class SmallSteps:
    def __init__(self, transport: PeerTransport) -> None:
        self._bind, self._layout, self._sm = transport.bind, transport.layout, transport.sm
        self._most_waiting = transport.most_waiting
        self._dispatchers: dict[tuple[Encoding, bool, bool], _Dispatcher] = {}
        self._returners: dict[PartialKind, _Returner] = {}

    def _load(self, kernel: object, job: SmallDispatchJob | SmallReturnJob, **more: Any) -> tuple[Bound, int]:
        bound, resident = self._bind(kernel, job.warps, maxnreg=job.registers, LANE=self._layout, JOB=job, **more)
        # Waiters leave room for senders, whichever of them the GPU starts first.
        return bound, max(1, min(resident * 7 // 8, self._most_waiting))

    def dispatcher(self, encoding: Encoding, quantized: bool, arranges: bool = False) -> _Dispatcher:
        """If it `arranges`, `encoding` is the batch's."""
        if (key := (encoding, quantized, arranges)) not in self._dispatchers:
            if arranges:
                job, arranging = arranging_job(encoding, quantized, self._layout, self._sm)
                loaded = self._load(small_dispatch_and_arrange_kernel, job, ARRANGING=arranging)
                self._dispatchers[key] = _Dispatcher(*loaded, job, arranging)
            else:
                job = dispatch_job(encoding, quantized, self._layout, self._sm)
                self._dispatchers[key] = _Dispatcher(*self._load(small_dispatch_kernel, job), job)
        return self._dispatchers[key]

    def returner(self, kind: PartialKind) -> _Returner:
        if (returner := self._returners.get(kind)) is None:
            job = return_job(kind, self._layout.rows, self._sm)
            returner = self._returners[kind] = _Returner(*self._load(small_return_kernel, job), job)
        return returner

    def plan_dispatch(self, plan: StepPlan, arranges: bool) -> Launch:
        encoding, rows = plan.batch_encoding if arranges else plan.encoding, self._layout.rows
        kernel, room, job, arranging = self.dispatcher(encoding, plan.is_quantized, arranges)
        senders, count = job.senders(rows, plan.token_count, plan.max_tokens), rows.ranks * plan.max_tokens
        items = 1 + job.unpacking.count(rows.plain if arranges else encoding, count) + plan.slots * plan.lists_picks
        if arranging is None:
            return Launch(kernel, senders, min(items + job.taken_items(rows, plan.max_tokens), room))
        unpackers = min(items, room // 4)
        arrangers, shares = arranging.shares(count, max(1, room - unpackers), plan.zero_dead_rows, plan.has_gaps)
        return Launch(kernel, senders, arrangers + unpackers, (), (shares, arrangers))

    def plan_return(self, plan: StepPlan, kind: PartialKind) -> Launch:
        (kernel, room, job), rows = self.returner(kind), self._layout.rows
        senders, items = 1 + job.pushed_items(rows, plan.max_tokens), 1 + job.added_items(rows, plan.token_count)
        return Launch(kernel, senders, min(items, room))
