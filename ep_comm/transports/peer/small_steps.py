"""The launches of a one-sided step that is small enough to go in flagged words, with no fence."""

from typing import NamedTuple

from ep_comm.protocol.step import StepPlan
from ep_comm.transports.peer.base import PeerTransport
from ep_kernels.comm.partials import PartialKind
from ep_kernels.comm.small_dispatch import FRONT_SENDERS, small_dispatch_kernel
from ep_kernels.comm.small_return import small_return_kernel
from ep_kernels.comm.tiles import (
    SMALL_REGISTERS,
    SmallDispatchJob,
    SmallReturnJob,
    small_dispatch_job,
    small_return_job,
)
from ep_kernels.numerics.encoding import Encoding
from ep_kernels.numerics.sizes import ceil_div
from ep_kernels.runtime.launch import Bound


class _Dispatcher(NamedTuple):
    kernel: Bound
    most_waiters: int
    job: SmallDispatchJob


class _Returner(NamedTuple):
    kernel: Bound
    most_waiters: int
    job: SmallReturnJob


class SmallSteps:
    def __init__(self, transport: PeerTransport) -> None:
        self._bind, self._layout, self._sm = transport.bind, transport.layout, transport.sm
        self._most_waiting = transport.most_waiting
        self._dispatchers: dict[tuple[Encoding, bool], _Dispatcher] = {}
        self._returners: dict[PartialKind, _Returner] = {}

    def _load(self, kernel: object, job: SmallDispatchJob | SmallReturnJob) -> tuple[Bound, int]:
        registers = SMALL_REGISTERS if job.warps == 1 else None
        bound, resident = self._bind(kernel, job.warps, maxnreg=registers, LANE=self._layout, JOB=job)
        # Waiters leave room for senders, whichever of them the GPU starts first.
        return bound, max(1, min(resident * 7 // 8, self._most_waiting))

    def dispatcher(self, encoding: Encoding, quantized: bool) -> _Dispatcher:
        if (encoding, quantized) not in self._dispatchers:
            job = small_dispatch_job(encoding, quantized, self._layout, self._sm)
            self._dispatchers[encoding, quantized] = _Dispatcher(*self._load(small_dispatch_kernel, job), job)
        return self._dispatchers[encoding, quantized]

    def returner(self, kind: PartialKind) -> _Returner:
        if (returner := self._returners.get(kind)) is None:
            job = small_return_job(kind, self._layout.rows, self._sm)
            returner = self._returners[kind] = _Returner(*self._load(small_return_kernel, job), job)
        return returner

    def dispatch_programs(self, plan: StepPlan) -> tuple[Bound, int, int]:
        """The kernel, its senders and its waiters."""
        (kernel, most_waiters, job), rows = self.dispatcher(plan.encoding, plan.is_quantized), self._layout.rows
        count, words = rows.ranks * plan.max_tokens, rows.value_stride(plan.encoding) // 4
        items = 1 + job.unpacking.count(plan.encoding, count) + plan.slots * plan.lists_picks
        items += ceil_div(count, job.taken_rows) * ceil_div(words, job.taken_words)
        senders = FRONT_SENDERS.value + plan.token_count * ceil_div(rows.padded, job.columns)
        return kernel, senders, min(items, most_waiters)

    def return_programs(self, plan: StepPlan, kind: PartialKind) -> tuple[Bound, int, int]:
        """The same of the return."""
        (kernel, most_waiters, job), rows = self.returner(kind), self._layout.rows
        senders = 1 + ceil_div(rows.ranks * plan.max_tokens, job.rows) * ceil_div(rows.output, job.pushed_columns)
        return kernel, senders, min(1 + plan.token_count * ceil_div(rows.output, job.added_columns), most_waiters)
