"""`ElasticBuffer`: DeepEP's V2 API. A plain dispatch is a batch in "rows", and an expanded one is "sorted"."""

import numbers
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from ep_comm.comm.connecting import resolve_device
from ep_comm.comm.planning import Options
from ep_comm.data.batch import Batch
from ep_comm.data.errors import ArgumentError
from ep_comm.data.quantized import describe
from ep_comm.diff.recorder import muted
from ep_comm.integrations.deep_ep._arguments import check_shape, refuse
from ep_comm.integrations.deep_ep._channels import OPEN_BATCHES, Channels, Mode, Shape, check_group, experts_per_rank
from ep_comm.integrations.deep_ep._config import elastic_bytes
from ep_comm.integrations.deep_ep._elastic_handle import EPHandle
from ep_comm.integrations.deep_ep._events import CommStreams, EventHandle, EventOverlap, run_on
from ep_comm.integrations.deep_ep._passage import Passage
from ep_comm.integrations.deep_ep._payload import Payload, Tokens
from ep_kernels.numerics.sizes import round_up
from ep_kernels.runtime.launch import multiprocessors

_WITH_SYNC = Mode("V2 API with a host sync", OPEN_BATCHES, is_for_prefill=True)
# No server overlaps batches behind this API, and a communicator with one lane takes fewer launches.
_WITHOUT_SYNC = Mode("V2 API without a host sync", 1)


class _Default(int):
    """Shows DeepEP's default in the signature, and yet tells that the caller has chosen nothing."""


_DEFAULT_TIMEOUT_S = _Default(100)


class _Wanted(NamedTuple):
    """The arguments of `dispatch` that shape a route."""

    experts: Any
    capacity: Any
    alignment: Any
    expands: bool
    syncs: bool | None


class ElasticBuffer:
    """All ranks of `group` make the same calls in the same order.

    The first dispatch with a new shape connects, which is collective. Rows always arrive in one order. Sizes in bytes,
    numbers of SMs, network options and `allocate_on_comm_stream` change no result, and are ignored.
    """

    def __init__(
        self,
        group: dist.ProcessGroup,
        num_bytes: int | None = None,
        num_cpu_bytes: int = 0,
        num_max_tokens_per_rank: int = 0,
        hidden: int = 0,
        num_topk: int = 0,
        use_fp8_dispatch: bool = False,
        deterministic: bool = False,
        allow_hybrid_mode: bool = True,
        allow_multiple_reduction: bool = True,
        prefer_overlap_with_compute: bool = True,
        sl_idx: int = 3,
        num_allocated_qps: int = 0,
        num_cpu_timeout_secs: int = 300,
        num_gpu_timeout_secs: float = _DEFAULT_TIMEOUT_S,
        explicitly_destroy: bool = False,
    ) -> None:
        refuse("ElasticBuffer", num_cpu_bytes=num_cpu_bytes or None)
        self.num_max_tokens_per_rank = _count("num_max_tokens_per_rank", num_max_tokens_per_rank, least=0)
        timeout_s = None if num_gpu_timeout_secs is _DEFAULT_TIMEOUT_S else num_gpu_timeout_secs
        self.channels = Channels(group, self.num_max_tokens_per_rank, timeout_s)
        self.group, self.rank_idx, self.num_ranks = group, self.channels.rank, self.channels.size
        self.num_scaleout_ranks, self.num_scaleup_ranks = self.get_logical_domain_size()
        self.scaleout_rank_idx, self.scaleup_rank_idx = 0, self.rank_idx
        self.num_bytes = num_bytes or self.get_buffer_size_hint(group, num_max_tokens_per_rank, hidden, num_topk)
        self.deterministic, self.explicitly_destroy = deterministic, explicitly_destroy
        self.allow_hybrid_mode, self.allow_multiple_reduction = allow_hybrid_mode, allow_multiple_reduction
        self.prefer_overlap_with_compute, self.num_allocated_qps = prefer_overlap_with_compute, num_allocated_qps
        self._streams, self._sms = CommStreams(), multiprocessors(resolve_device(None))

    def check(self, *, wait: bool = True) -> None:
        """Wait for the calls and graph replays so far, and raise any fault. DeepEP has no such call."""
        self.channels.check(wait)

    def destroy(self) -> None:
        self.channels.close()

    @staticmethod
    def get_buffer_size_hint(
        group: dist.ProcessGroup,
        num_max_tokens_per_rank: int,
        hidden: int,
        num_topk: int = 0,
        use_fp8_dispatch: bool = False,
        allow_hybrid_mode: bool = True,
        allow_multiple_reduction: bool = True,
    ) -> int:
        return elastic_bytes(num_max_tokens_per_rank, hidden, num_topk, check_group(group).size())

    def get_theoretical_num_sms(self, num_experts: int, num_topk: int, *links: float, **named_links: float) -> int:
        """ep_comm's kernels may use them all."""
        return self._sms

    def get_theoretical_num_qps(self, num_sms: int) -> int:
        return self.num_allocated_qps

    def get_logical_domain_size(self) -> tuple[int, int]:
        """One domain, since a handle counts the rows of every rank apart."""
        return 1, self.num_ranks

    def get_comm_stream(self) -> torch.cuda.Stream:
        """The stream of the async calls, on the current device."""
        return self._streams.current()

    @staticmethod
    def capture() -> EventHandle:
        return EventHandle()

    @muted()
    def barrier(self, use_comm_stream: bool = True, with_cpu_sync: bool = False, sequential: bool = True) -> None:
        """A round trip with no tokens, on the current stream."""
        self.channels.check()
        self._streams.take_turn(None)
        shape = Shape(4, torch.float32, self.num_ranks, 1, 1, resolve_device(None))
        comm = self.channels.get(Mode("barrier", 1), shape).comm
        x = torch.empty((0, shape.hidden), dtype=shape.dtype, device=shape.device)
        batch = comm.prepare(x, x[:, :1].long(), x[:, :1])
        comm.finalize(batch.expert_output, batch)
        self.channels.check(wait=with_cpu_sync)

    def dispatch(
        self,
        x: Tokens,
        topk_idx: torch.Tensor | None = None,
        topk_weights: torch.Tensor | None = None,
        cumulative_local_expert_recv_stats: torch.Tensor | None = None,
        num_experts: int | None = None,
        num_max_tokens_per_rank: int | None = None,
        expert_alignment: int | None = None,
        num_sms: int = 0,
        num_qps: int = 0,
        previous_event: EventHandle | None = None,
        previous_event_before_epilogue: EventHandle | None = None,
        async_with_compute_stream: bool = False,
        allocate_on_comm_stream: bool = False,
        handle: EPHandle | None = None,
        do_handle_copy: bool = True,
        do_cpu_sync: bool | None = None,
        do_expand: bool = False,
        do_zero_padding: bool = False,
        use_tma_aligned_col_major_sf: bool = False,
    ) -> tuple[Tokens, torch.Tensor | None, torch.Tensor | None, EPHandle, EventOverlap]:
        """The rows that arrive, their local ids unless they are expanded, their weights, a handle and an event."""
        self.channels.check()
        if do_zero_padding and not do_expand:
            raise ArgumentError("do_zero_padding needs do_expand")
        if topk_weights is not None:
            check_shape("topk_weights", topk_weights, "tokens", "top_k")
        wanted = _Wanted(num_experts, num_max_tokens_per_rank, expert_alignment, bool(do_expand), do_cpu_sync)
        zeroes, totals = bool(do_zero_padding), cumulative_local_expert_recv_stats

        def work() -> tuple[Tokens, torch.Tensor | None, torch.Tensor | None, EPHandle]:
            payload = Payload.of(x, use_tma_aligned_col_major_sf)
            if handle is None:
                used, batch = self._open(payload, topk_idx, topk_weights, wanted, zeroes, do_handle_copy, num_sms)
            else:
                used = _check_reuse(handle, topk_idx, wanted)
                batch = used.passage.dispatch(self.channels, payload, topk_weights, zeroes)
            if totals is not None:
                check_shape("cumulative_local_expert_recv_stats", totals, used.num_experts // self.num_ranks)
                totals.add_(used.counts())
            ids, weights = (
                (None, batch.topk_weights[:, 0]) if do_expand else (batch.local_ids.long(), batch.topk_weights)
            )
            return payload.as_given(batch.activations), ids, None if topk_weights is None else weights, used

        events = previous_event, previous_event_before_epilogue, async_with_compute_stream
        (rows, ids, weights, used), event = self._run(work, (x, topk_idx, topk_weights, totals, handle), *events)
        if handle is None:
            used.ready = event.event
        return rows, ids, weights, used, event

    def _open(
        self, payload: Payload, ids: Any, weights: Any, wanted: _Wanted, zeroes: bool, copies_ids: bool, num_sms: int
    ) -> tuple[EPHandle, Batch]:
        check_shape("topk_idx", ids, len(payload.values), "top_k")
        local = experts_per_rank(wanted.experts, self.num_ranks)
        capacity = self.num_max_tokens_per_rank if wanted.capacity is None else wanted.capacity
        capacity = max(1, _count("num_max_tokens_per_rank", capacity, least=0))
        alignment = 1 if wanted.alignment is None else _count("expert_alignment", wanted.alignment, least=1)
        syncs = wanted.syncs is None or bool(wanted.syncs)
        mode, rows = _WITH_SYNC if syncs else _WITHOUT_SYNC, self.num_ranks * capacity
        options = Options(payload.format, exact=syncs, zero_dead_rows=zeroes)
        if wanted.expands:
            rows = round_up(rows * min(ids.shape[1], local) + (alignment - 1) * local, alignment)
            options = options._replace(layout="sorted", alignment=alignment)
            mode = mode._replace(by_pick=not self.allow_multiple_reduction)
        # A return by pick keeps the ids by itself.
        ids = ids.clone(memory_format=torch.contiguous_format) if copies_ids and not mode.by_pick else ids.detach()
        options = options._replace(fixed_rows=0 if syncs else rows)
        passage, batch = Passage.open(self.channels, mode, payload, ids, weights, wanted.experts, capacity, options)
        return EPHandle(passage, batch, alignment, num_sms or self._sms), batch

    def combine(
        self,
        x: torch.Tensor,
        handle: EPHandle,
        topk_weights: torch.Tensor | None = None,
        bias: Tokens | None = None,
        num_sms: int = 0,
        num_qps: int = 0,
        previous_event: EventHandle | None = None,
        previous_event_before_epilogue: EventHandle | None = None,
        async_with_compute_stream: bool = False,
        allocate_on_comm_stream: bool = False,
    ) -> tuple[torch.Tensor, torch.Tensor | None, EventOverlap]:
        """Each token's sum of its rows in `x`, which the caller has weighted; its picks' `topk_weights`; an event."""
        self.channels.check()
        passage = _checked(handle).passage

        def work() -> tuple[torch.Tensor, torch.Tensor | None]:
            rows, weights = x, topk_weights
            if handle.do_expand:
                check_shape("x", x, "rows", "hidden")
                rows = _with_rows(x, passage.rows)
                if weights is not None:
                    check_shape("topk_weights", weights, len(x))
                    weights = _with_rows(weights[:, None], passage.rows)
            elif weights is not None:
                check_shape("topk_weights", weights, passage.rows, passage.shape.top_k)
            sums = passage.combine(self.channels, rows, bias)
            return sums, None if weights is None else passage.combine_weights(self.channels, weights, only_served=True)

        events = previous_event, previous_event_before_epilogue, async_with_compute_stream
        (sums, returned), event = self._run(work, (x, topk_weights, bias, handle), *events)
        return sums, returned, event

    def _run(
        self, work: Callable[[], Any], inputs: tuple[Any, ...], first: Any, second: Any, is_async: bool
    ) -> tuple[Any, EventOverlap]:
        """After the events `first` and `second`. A blocking call stays on the current stream, which costs less."""

        def after_second(*_inputs: Any) -> Any:
            if second is not None:
                second.current_stream_wait()
            return work()

        stream = self._streams.beside(inputs[0]) if is_async else None
        self._streams.take_turn(stream)
        return run_on(stream, first, is_async, after_second, *inputs)


def _count(name: str, value: Any, least: int) -> int:
    if not isinstance(value, numbers.Integral) or int(value) < least:
        raise ArgumentError(f"{name} must be an integer of at least {least}, not {value!r}")
    return int(value)


def _checked(handle: Any) -> EPHandle:
    if not isinstance(handle, EPHandle):
        raise ArgumentError(f"handle must come from ElasticBuffer.dispatch, not be {describe(handle)}")
    return handle


def _check_reuse(handle: Any, topk_idx: Any, wanted: _Wanted) -> EPHandle:
    _checked(handle)
    refuse("a dispatch from a handle", topk_idx=topk_idx, do_cpu_sync=wanted.syncs or None)
    names = "num_experts", "num_max_tokens_per_rank", "expert_alignment", "do_expand"
    for name, given in zip(names, wanted, strict=False):
        if given is not None and given != getattr(handle, name):
            raise ArgumentError(f"{name} is {given!r}, but the handle was made with {getattr(handle, name)!r}")
    return handle


def _with_rows(rows: torch.Tensor, count: int) -> torch.Tensor:
    """DeepEP reads only an expanded batch's live rows, so a caller may add spare ones or cut them off."""
    return rows[:count] if len(rows) >= count else torch.nn.functional.pad(rows, (0, 0, 0, count - len(rows)))
