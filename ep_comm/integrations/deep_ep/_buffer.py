"""`Buffer`: DeepEP's names, parameter order and defaults, and the refusal of what ep_comm lacks."""

from typing import Any

import torch
import torch.distributed as dist

from ep_comm.comm.connecting import resolve_device
from ep_comm.data.errors import ArgumentError
from ep_comm.integrations.deep_ep import _low_latency as low_latency
from ep_comm.integrations.deep_ep import _normal as normal
from ep_comm.integrations.deep_ep._arguments import refuse
from ep_comm.integrations.deep_ep._channels import Channels
from ep_comm.integrations.deep_ep._config import Config, low_latency_bytes
from ep_comm.integrations.deep_ep._events import CommStreams, EventHandle, EventOverlap, run_on
from ep_comm.integrations.deep_ep._masks import MaskedChannels, Unfailing
from ep_comm.integrations.deep_ep._payload import Tokens


class Buffer:
    """All ranks of `group` make the same calls in the same order. Threads may share a buffer if they take turns.

    The first call with a new shape connects, which is collective. The sizes and network options of the constructor,
    `config` and `allocate_on_comm_stream` change no result, and are ignored.
    """

    num_sms: int = 20

    def __init__(
        self,
        group: dist.ProcessGroup | None,
        num_nvl_bytes: int = 0,
        num_rdma_bytes: int = 0,
        low_latency_mode: bool = False,
        num_qps_per_rank: int = 24,
        allow_nvlink_for_low_latency_mode: bool = True,
        allow_mnnvl: bool = False,
        explicitly_destroy: bool = False,
        enable_shrink: bool = False,
        comm: Any = None,
        *,
        use_fabric: bool = False,
    ) -> None:
        refuse("Buffer", comm=comm if group is None else None)
        self.channels = MaskedChannels(group) if enable_shrink else Channels(group)
        self.group, self.rank, self.group_size = group, self.channels.rank, self.channels.size
        self.num_nvl_bytes, self.num_rdma_bytes, self.low_latency_mode = num_nvl_bytes, num_rdma_bytes, low_latency_mode
        self.explicitly_destroy, self.enable_shrink = explicitly_destroy, enable_shrink
        self._streams, calls = CommStreams(), low_latency.LowLatency(self.channels, group)
        self._low_latency = Unfailing(self.channels, calls) if isinstance(self.channels, MaskedChannels) else calls

    def check(self, *, wait: bool = True) -> None:
        """Wait for the calls and graph replays so far, and raise any fault. DeepEP has no such call.

        `wait=False` raises only what the device has found already, as every dispatch and combine does first.
        """
        self.channels.check(wait)

    def destroy(self) -> None:
        self.channels.close()

    @staticmethod
    def is_sm90_compiled() -> bool:
        """Callers ask this to learn whether they may send fp8, which ep_comm can on every device."""
        return True

    @staticmethod
    def set_num_sms(new_num_sms: int) -> None:
        Buffer.num_sms = new_num_sms

    @staticmethod
    def capture() -> EventOverlap:
        return EventOverlap(EventHandle())

    @staticmethod
    def get_dispatch_config(num_ranks: int) -> Config:
        return Config(Buffer.num_sms)

    @staticmethod
    def get_combine_config(num_ranks: int) -> Config:
        return Config(Buffer.num_sms)

    @staticmethod
    def get_low_latency_rdma_size_hint(
        num_max_dispatch_tokens_per_rank: int, hidden: int, num_ranks: int, num_experts: int
    ) -> int:
        return low_latency_bytes(num_max_dispatch_tokens_per_rank, hidden, num_ranks, num_experts)

    def get_comm_stream(self) -> torch.cuda.Stream:
        """The stream of normal mode, on the current device."""
        return self._streams.current()

    def get_dispatch_layout(
        self,
        topk_idx: torch.Tensor,
        num_experts: int,
        previous_event: EventOverlap | None = None,
        async_finish: bool = False,
        allocate_on_comm_stream: bool = False,
    ) -> tuple[torch.Tensor, None, torch.Tensor, torch.Tensor, EventOverlap]:
        """Tokens per rank, None, picks per expert, whether each token goes to each rank, and an event."""
        self.channels.check()
        streams = (self._streams.beside(topk_idx), previous_event, async_finish)
        layout, event = run_on(*streams, normal.layout_of, topk_idx, num_experts, self.group_size)
        return layout.tokens_per_rank, None, layout.picks_per_expert, layout.is_token_in_rank, event

    def dispatch(
        self,
        x: Tokens,
        handle: Any = None,
        num_tokens_per_rank: torch.Tensor | None = None,
        num_tokens_per_rdma_rank: torch.Tensor | None = None,
        is_token_in_rank: torch.Tensor | None = None,
        num_tokens_per_expert: torch.Tensor | None = None,
        topk_idx: torch.Tensor | None = None,
        topk_weights: torch.Tensor | None = None,
        expert_alignment: int = 1,
        num_worst_tokens: int = 0,
        config: Config | None = None,
        previous_event: EventOverlap | None = None,
        async_finish: bool = False,
        allocate_on_comm_stream: bool = False,
    ) -> tuple[Any, Any, Any, Any, Any, EventOverlap]:
        """The rows that arrive, their local ids and weights, the picks of each local expert, a handle and an event."""
        self.channels.check()
        streams = (self._streams.beside(x), previous_event, async_finish)
        if handle is not None:
            refuse("a dispatch from a handle", topk_idx=topk_idx, topk_weights=topk_weights)
            rows, event = run_on(*streams, normal.dispatch_again, self.channels, x, handle)
            return rows, None, None, None, None, event
        if num_tokens_per_rank is None or num_tokens_per_expert is None or is_token_in_rank is None:
            raise ArgumentError("dispatch needs a handle, or else the results of get_dispatch_layout")
        layout = normal.Layout(num_tokens_per_rank, num_tokens_per_expert, is_token_in_rank)
        arguments = (x, layout, topk_idx, topk_weights, expert_alignment, num_worst_tokens)
        results, event = run_on(*streams, normal.dispatch, self.channels, *arguments)
        return (*results, event)

    def combine(
        self,
        x: torch.Tensor,
        handle: Any,
        topk_weights: torch.Tensor | None = None,
        bias: Tokens | None = None,
        config: Config | None = None,
        previous_event: EventOverlap | None = None,
        async_finish: bool = False,
        allocate_on_comm_stream: bool = False,
    ) -> tuple[torch.Tensor, torch.Tensor | None, EventOverlap]:
        """Each token's sum of the rows of `x`, which the caller has weighted; the same for `topk_weights`; an event."""
        self.channels.check()
        streams = (self._streams.beside(x), previous_event, async_finish)
        sums, event = run_on(*streams, normal.combine, self.channels, x, handle, topk_weights, bias)
        return (*sums, event)

    def clean_low_latency_buffer(self, num_max_dispatch_tokens_per_rank: int, hidden: int, num_experts: int) -> None:
        """The two modes share no memory, so there is nothing to clean."""

    def low_latency_dispatch(
        self,
        x: torch.Tensor,
        topk_idx: torch.Tensor,
        num_max_dispatch_tokens_per_rank: int,
        num_experts: int,
        cumulative_local_expert_recv_stats: torch.Tensor | None = None,
        dispatch_wait_recv_cost_stats: torch.Tensor | None = None,
        use_fp8: bool = True,
        round_scale: bool = False,
        use_ue8m0: bool = False,
        async_finish: bool = False,
        return_recv_hook: bool = False,
        *,
        use_nvfp4: bool = False,
        x_global_scale: torch.Tensor | None = None,
        **fork_options: Any,
    ) -> tuple[Any, torch.Tensor, Any, EventOverlap, low_latency.Hook | None]:
        """Rows by local expert, their counts, a handle, an event, and the hook after which the first two are ready."""
        refuse("low_latency_dispatch", dispatch_wait_recv_cost_stats=dispatch_wait_recv_cost_stats, **fork_options)
        return self._low_latency.low_latency_dispatch(
            x,
            topk_idx,
            num_max_dispatch_tokens_per_rank,
            num_experts,
            low_latency.format_of(use_fp8, round_scale, use_ue8m0, use_nvfp4),
            x_global_scale,
            cumulative_local_expert_recv_stats,
            async_finish,
            return_recv_hook,
        )

    def low_latency_combine(
        self,
        x: torch.Tensor,
        topk_idx: torch.Tensor,
        topk_weights: torch.Tensor,
        handle: Any,
        use_logfmt: bool = False,
        zero_copy: bool = False,
        async_finish: bool = False,
        return_recv_hook: bool = False,
        out: torch.Tensor | None = None,
        combine_wait_recv_cost_stats: torch.Tensor | None = None,
        **fork_options: Any,
    ) -> tuple[torch.Tensor, EventOverlap, low_latency.Hook | None]:
        """Each token's weighted sum of its rows in `x`, an event, and the hook after which the sums are ready."""
        refuse(
            "low_latency_combine",
            use_logfmt=use_logfmt,
            combine_wait_recv_cost_stats=combine_wait_recv_cost_stats,
            **fork_options,
        )
        rows = low_latency.filled_buffer(handle) if zero_copy else x
        return self._low_latency.low_latency_combine(
            rows, topk_idx, topk_weights, handle, out, async_finish, return_recv_hook
        )

    def get_next_low_latency_combine_buffer(self, handle: Any) -> torch.Tensor:
        """Where to write the rows for the handle's next `low_latency_combine(zero_copy=True)`."""
        return low_latency.combine_buffer(handle)

    def low_latency_query_mask_buffer(self, mask_status: torch.Tensor) -> None:
        """Write 1 for each masked rank, on the current stream. Until a recovery, a fault sets one more entry.

        That is the late rank's, or this rank's own if no other is to blame.
        """
        self._masks("low_latency_query_mask_buffer").query(mask_status)

    def low_latency_update_mask_buffer(self, rank_to_mask: int, mask: bool = False) -> None:
        """Say whether the next recovery drops a rank. Every rank that stays must say the same."""
        self._masks("low_latency_update_mask_buffer").update(rank_to_mask, mask)

    def low_latency_clean_mask_buffer(self) -> None:
        """Ask for a recovery that drops no further rank. Every rank that stays must do so."""
        self._masks("low_latency_clean_mask_buffer").clean()

    def recover(self) -> None:
        """Forget any fault, and go on without the masked ranks. Collective. DeepEP has no such call.

        After a change of the mask, the next `low_latency_dispatch` does this by itself, but a graph's replay can't.
        """
        self._masks("recover").recover()

    def _masks(self, call: str) -> MaskedChannels:
        if not isinstance(self.channels, MaskedChannels):
            raise ArgumentError(f"{call} needs a Buffer with enable_shrink=True")
        return self.channels

    def get_local_buffer_tensor(
        self, dtype: torch.dtype, size: torch.Size | None = None, offset: int = 0, use_rdma_buffer: bool = False
    ) -> torch.Tensor:
        """A tensor with no elements. Callers zero it after a fault, but a recovery clears ep_comm's memory itself."""
        refuse("get_local_buffer_tensor", size=size, offset=offset or None)
        return torch.empty(0, dtype=dtype, device=resolve_device(None))
