"""How `lone_layer_kernel` is loaded and launched."""

import functools
from collections.abc import Sequence
from typing import Any

import torch

from ep_kernels.comm.arguments import Lane
from ep_kernels.comm.layout import GLOBAL_SCALE, SPARE_ZEROS, LaneMap
from ep_kernels.experts.arguments import Groups, Picks, RowMemory
from ep_kernels.experts.fused_gemms import FusedOperands
from ep_kernels.experts.launches import Call, Scratch, gemm_operands
from ep_kernels.experts.pipeline import Pipeline
from ep_kernels.experts.plans import Plan, rows_per_program
from ep_kernels.layer.lone import LoneJob, lone_layer_kernel
from ep_kernels.picks.sums import Adding
from ep_kernels.runtime.launch import Bound, load_together

_HELD_PICKS = (128, 1024)
"""The picks that a kernel keeps in registers. A token's count as a power of two."""
_WIDEST_QUANTIZED = 8192
"""A row with one scale is quantized by one program."""


class LoneLaunch:
    """For the steps of one lane that have one `max_tokens`."""

    def __init__(self, kernel: Bound, scratch: Scratch[FusedOperands]) -> None:
        self._kernel, self._scratch = kernel, scratch

    def __call__(self, lane: Lane, inputs: tuple[Any, ...], expert_load: torch.Tensor, out: torch.Tensor) -> None:
        _memory, operands = self._scratch.allocate()
        step = out.shape[0], expert_load.data_ptr(), out.data_ptr()
        self._kernel(operands.sharing.programs, lane, inputs, step, *operands)


class LoneLaunches:
    """Of one layer, on a rank that has `multiprocessors`."""

    def __init__(
        self, pipeline: Pipeline, layout: LaneMap, lanes: Sequence[Lane], capacity: int, multiprocessors: int
    ) -> None:
        self._pipeline, self._layout, self._lanes, self._multiprocessors = pipeline, layout, lanes, multiprocessors
        self._most_tokens = min(capacity, _HELD_PICKS[-1] // layout.rows.padded_picks)
        self._launches: dict[int, list[LoneLaunch]] = {}

    def by_lane(self, max_tokens: int) -> list[LoneLaunch]:
        """Empty if such a step can't be one launch."""
        if not 0 < max_tokens <= self._most_tokens:
            return []
        if max_tokens not in self._launches:
            plan, held = self._size_class(max_tokens := int(max_tokens))
            kernel = self._kernel(plan, held)
            launches = (LoneLaunch(kernel, self._scratch(plan, lane, max_tokens)) for lane in self._lanes if kernel)
            self._launches[max_tokens] = list(launches)
        return self._launches[max_tokens]

    def warm_up(self) -> None:
        classes = set(map(self._size_class, range(1, self._most_tokens + 1)))
        load_together([functools.partial(self._kernel, *each) for each in classes], self._pipeline.device)

    def _size_class(self, max_tokens: int) -> tuple[Plan, int]:
        """The plan, and the tokens that its kernel has room for."""
        rows = self._layout.rows
        held = next(picks for picks in _HELD_PICKS if picks >= max_tokens * rows.padded_picks)
        plan = self._pipeline.plan_for(max_tokens * rows.top_k / rows.experts, is_grouped=True)
        return plan, held // rows.padded_picks

    def _kernel(self, plan: Plan, tokens: int) -> Bound | None:
        pipeline, rows = self._pipeline, self._layout.rows
        if plan.fused is None or pipeline.norm or plan.ticket_count > SPARE_ZEROS:
            return None
        up, down = plan.fused.halves
        encoding, columns = up.gemm.source.encoding, 256 * up.tiling.warps
        quantized = 0 if encoding.is_plain else encoding.tile_columns(rows.padded, 2 * columns)
        if quantized > _WIDEST_QUANTIZED or (encoding.is_plain and rows.padded != rows.hidden):
            return None
        picks = min(rows.top_k, 8)
        adding = Adding(rows.plain.value_type, down.gemm.result_width, rows.plain, columns, picks, picks, picks)
        lists_ahead = tokens * rows.padded_picks > _HELD_PICKS[0]
        job = LoneJob(
            up,
            down,
            tokens,
            lists_ahead,
            rows_per_program(pipeline.device),
            quantized,
            adding,
            pipeline.leaves_router_weights,
        )
        return plan.fused.load_kernel(lone_layer_kernel, LANE=self._layout, JOB=job)

    def _scratch(self, plan: Plan, lane: Lane, max_tokens: int) -> Scratch[FusedOperands]:
        pipeline, layout, local, top_k = self._pipeline, self._layout, lane.local, self._layout.rows.top_k
        # No peer writes to the inbox, so the quantized rows can lie there. The kernel adds the caller's tensors.
        source = RowMemory(lane.own + layout.values, local + layout.scales, local + 8 * GLOBAL_SCALE.value, max_tokens)
        groups = Groups(0, pipeline.slots, 0, local + layout.group_order, top_k, 0, 0, max_tokens * top_k - 1)
        picks = Picks(0, 0, max_tokens, top_k, pipeline.slots)
        call = Call(source, max_tokens, groups, 0, picks, local + layout.spare_zeros, self._multiprocessors)
        return Scratch(plan, call, pipeline.device, functools.partial(_operands, plan, pipeline, call))


def _operands(plan: Plan, pipeline: Pipeline, call: Call, at: dict[str, int]) -> FusedOperands:
    assert plan.fused is not None
    up, down = gemm_operands(plan, pipeline.weights, call, at)
    return plan.fused.operands(up, down, call.multiprocessors)
