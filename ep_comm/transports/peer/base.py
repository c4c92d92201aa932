"""What the two peer-memory transports share: lanes of memory, the batch's tensors, summing, and faults."""

import abc
import dataclasses
import functools
import math
from typing import Any

import torch

from ep_comm.data.config import plan_layout
from ep_comm.data.quantized import Quantized
from ep_comm.protocol.faults import Fault, Kind, StepFailed
from ep_comm.protocol.step import Step
from ep_comm.transports.base import Arrival, Site, Transport
from ep_comm.transports.peer import memory
from ep_kernels.comm import layout as words
from ep_kernels.comm.combine import combine_kernel, stage_kernel
from ep_kernels.comm.faults import RECORD_WORDS, farewell_kernel
from ep_kernels.comm.tiles import MOST_SHORT_ROWS, Tile, combine_tile, row_tile
from ep_kernels.numerics.encoding import TRITON_TYPES, Encoding
from ep_kernels.runtime.launch import Bound, architecture, load


def typed_view(buffer: torch.Tensor, offset: int, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
    return buffer[offset : offset + math.prod(shape) * dtype.itemsize].view(dtype).view(shape)


@dataclasses.dataclass(frozen=True)
class Lane:
    """The memory of one batch in flight. Lanes share nothing, not even a step counter."""

    shared: torch.Tensor
    private: torch.Tensor
    addresses: tuple[int, int, int]
    """What every kernel takes first: the two buffers' addresses, and the rank."""


@dataclasses.dataclass(frozen=True)
class Tiled:
    """A kernel whose programs loop over tiles."""

    kernel: Bound
    tile: Tile
    resident: int
    """How many of its programs can run at once."""

    def programs(self, rows: int, width: int) -> int:
        return max(1, min(self.tile.count(rows, width), self.resident))


class PeerTransport(Transport):
    needs_peer_memory = True
    uses_rings: bool

    def __init__(self, site: Site) -> None:
        super().__init__(site)
        self.sm, self._sm_count = architecture(self.device), site.sm_count
        self.layout = plan_layout(self.config, self.size, self.uses_rings, self.sm)
        lanes = self.config.max_in_flight
        self._memory: Any = memory.allocate(site.group, lanes * self.layout.peer_bytes, self.device)
        self._record = torch.zeros((lanes, RECORD_WORDS), dtype=torch.int64, pin_memory=self.device.type == "cuda")
        self._record_words = self._record.numpy().reshape(-1).data
        self._table, self._expert_load = self.placement.memory.data_ptr(), self.placement.expert_load.data_ptr()
        self.batch_views = functools.lru_cache(maxsize=256)(self._batch_views)
        self.is_wire_form = self.rows.return_stride == self.rows.plain.value_bytes(self.rows.output)
        self.is_wire_form &= self.rows.returned.is_plain
        self.most_short_tokens = MOST_SHORT_ROWS // self.size
        # The values of "is long" that a batch can have.
        self.lengths = (False, True) if self.config.max_tokens_per_rank > self.most_short_tokens else (False,)
        self._stages: dict[torch.dtype, Tiled] = {}
        # No rank may raise a flag before all have cleared theirs.
        memory.on_all_ranks(site.group, lambda: self._set_up(site.first_step))

    def _set_up(self, first_step: int) -> None:
        self.lanes = [self._new_lane(index, first_step) for index in range(self.config.max_in_flight)]
        self._farewell = load(farewell_kernel, self.device, L=self.layout)
        tiles = [combine_tile(self.rows.returned, self.rows.output, self.sm, is_long) for is_long in self.lengths]
        self._combiners = [self.tiled(combine_kernel, tile, PULL=not self.uses_rings) for tile in tiles]
        self._wait_for_stream()

    def _new_lane(self, index: int, first_step: int) -> Lane:
        layout, start = self.layout, index * self.layout.peer_bytes
        shared = self._memory.buffer[start : start + layout.peer_bytes]
        shared[: layout.side].zero_()
        state = torch.zeros(layout.peers // 8 + self.size, dtype=torch.int64)
        state[words.SENDING_STEP.value] = first_step
        state[words.TIMEOUT_NS.value] = int(self.config.timeout_s * 1e9)
        state[words.FAULT_RECORD.value] = self._record[index].data_ptr()
        state[layout.peers // 8 :] = torch.tensor(self._memory.addresses) + start
        private = torch.zeros(layout.local_bytes, dtype=torch.uint8, device=self.device)
        typed_view(private, 0, state.shape, torch.int64).copy_(state)
        return Lane(shared, private, (shared.data_ptr(), private.data_ptr(), self.rank))

    def bind(self, kernel: Any, warps: int, **constants: Any) -> tuple[Bound, int]:
        """The loaded kernel, and how many of its programs this rank can have resident."""
        # Lanes may run on different streams. Neither one lane's waiting programs, nor a next kernel that launched
        # early behind them, may keep another lane's off the GPU.
        lanes = self.config.max_in_flight
        bound = load(kernel, self.device, num_warps=warps, overlap=lanes == 1, **constants)
        return bound, max(1, bound.programs_per_multiprocessor * self._sm_count // lanes)

    def tiled(self, kernel: Any, tile: Tile, **constants: Any) -> Tiled:
        bound, resident = self.bind(
            kernel, tile.warps, maxnreg=tile.registers, L=self.layout, ROWS=tile.rows, COLUMNS=tile.columns, **constants
        )
        return Tiled(bound, tile, resident)

    def dispatch_arguments(self, step: Step) -> tuple[int | float, ...]:
        """The leading arguments of both dispatch kernels."""
        scale, ids = step.global_scale, step.topk_ids
        scale_arguments = (scale.data_ptr(), 1.0) if isinstance(scale, torch.Tensor) else (0, scale or 1.0)
        return (
            *self.lanes[step.lane].addresses,
            *(step.x.data_ptr(), ids.data_ptr(), ids.element_size(), step.topk_weights.data_ptr()),
            *(0 if step.extras is None else step.extras.data_ptr(), self._table, *scale_arguments),
            *(step.format_field, step.tag_code, step.extras_code, step.token_count, step.max_tokens),
        )

    @torch.inference_mode(False)
    def _batch_views(self, lane: int, encoding: Encoding, count: int) -> tuple[Any, ...]:
        """What `unpack` writes, as tensors. Cached, because making a view costs more than a small kernel."""
        layout, private, picks = self.layout, self.lanes[lane].private, (count, self.rows.top_k)
        scale_memory, columns = private[layout.scales :], encoding.scale_columns(self.rows.padded)
        return (
            encoding.scale_layout.view(scale_memory, count, columns, encoding.scale_dtype)
            if encoding.has_scales
            else None,
            typed_view(private, 8 * words.GLOBAL_SCALE.value, (1,), torch.float32)
            if encoding.has_global_scale
            else None,
            typed_view(private, layout.topk_ids, picks, torch.int32),
            typed_view(private, layout.topk_weights, picks, torch.float32),
            typed_view(private, layout.local_ids, picks, torch.int32),
            typed_view(private, layout.source, (count, 2), torch.int32),
            typed_view(private, layout.extras, (count, self.rows.side_scales - self.rows.side_extras), torch.uint8),
        )

    def arrival(self, step: Step, value_rows: torch.Tensor, expert_output: torch.Tensor) -> Arrival:
        """`value_rows` is the received values as uint8 [rows, stride]. They are copied only if rows are padded."""
        encoding = step.encoding
        scales, global_scale, ids, weights, slots, source, extras = self.batch_views(
            step.lane, encoding, value_rows.shape[0]
        )
        values, width = value_rows.view(encoding.value_dtype), self.rows.padded // encoding.packing
        if values.shape[1] != width:
            values = values[:, :width].contiguous()
        activations = Quantized(step.format, values, scales, global_scale)
        return Arrival(activations, ids, weights, slots, source, expert_output, extras)

    def _stage_kernel(self, dtype: torch.dtype) -> Tiled:
        if dtype not in self._stages:
            tile = row_tile(self.rows.returned, self.rows.output, self.sm, stores_per_thread=2)
            self._stages[dtype] = self.tiled(stage_kernel, tile, SOURCE=TRITON_TYPES[dtype])
        return self._stages[dtype]

    def stage(self, step: Step, partial: torch.Tensor, outbox: int) -> None:
        """Put the live rows of `partial` at `outbox`, in their wire form."""
        stage, rows = self._stage_kernel(partial.dtype), partial.shape[0]
        local = self.lanes[step.lane].addresses[1]
        stage.kernel(stage.programs(rows, self.rows.output), local, partial.data_ptr(), outbox, rows)

    def combine(self, step: Step, returned: int, out: torch.Tensor, signal: bool) -> None:
        combiner = self._combiners[step.token_count > self.most_short_tokens]
        programs = combiner.programs(step.token_count, self.rows.output)
        arguments = (returned, out.data_ptr(), step.token_count, step.max_tokens, int(signal))
        combiner.kernel(programs, *self.lanes[step.lane].addresses, *arguments)

    @abc.abstractmethod
    def dispatch_kernels(self, encoding: Encoding) -> Any:
        """Compile the kernels of `encoding`, or return them if that has been done."""

    def warm_up(self, encoding: Encoding) -> None:
        self.dispatch_kernels(encoding)
        self._stage_kernel(self.config.dtype)
        self._stage_kernel(torch.float32)

    def fault(self) -> Fault | None:
        record = self._record_words
        for start in range(0, len(record), RECORD_WORDS):
            if record[start]:
                return Fault.decode(*record[start : start + RECORD_WORDS])
        return None

    def _wait_for_stream(self) -> None:
        if self.device.type == "cuda":
            torch.cuda.current_stream(self.device).synchronize()

    def synchronize(self) -> None:
        # A peer that timed out just after our wait ended may have reused the buffer that we were reading.
        for lane in self.lanes:
            for word in typed_view(lane.shared, self.layout.farewells, (self.size,), torch.int64).tolist():
                if word and Fault.decode(word).kind == Kind.TIMED_OUT:
                    raise StepFailed(self.fault() or Fault.decode(word))

    def refuse(self, fault: Fault, step: Step | None) -> None:
        self.abandon(fault)

    def abandon(self, fault: Fault) -> None:
        self._last_fault = fault
        # A captured launch wouldn't run. Then `close` delivers the farewell.
        if not self.capturing():
            for lane in self.lanes:
                self._farewell(1, *lane.addresses[1:], fault.word)

    def close(self, healthy: bool) -> None:
        self.abandon(Fault(Kind.CLOSED, self.rank, self.rank) if healthy else self._last_fault)
        self._wait_for_stream()
        self.batch_views.cache_clear()
        self.lanes, self._memory = [], None
