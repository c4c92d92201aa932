"""What the kernels that run a whole step share on the host: which steps they take, and their plans."""

import abc
import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

from ep_kernels.comm.arguments import Header, Lane, Unpack
from ep_kernels.comm.layout import GLOBAL_SCALE, LaneMap
from ep_kernels.experts.arguments import Groups, Picks, RowMemory
from ep_kernels.experts.fused_gemms import FusedOperands
from ep_kernels.experts.launches import Call, Scratch, gemm_operands
from ep_kernels.experts.pipeline import Pipeline
from ep_kernels.experts.plans import Plan
from ep_kernels.runtime.launch import Bound, load_together

Fields = tuple[Any, ...]
WholeLaunch = Callable[[Lane, Fields, Fields, Fields, int], None]
"""It takes the fields of a dispatch's `Inputs`, `Header` and `Unpack`, and the address of the output."""
TOKEN_COUNT, EXPERT_LOAD = Header._fields.index("token_count"), Unpack._fields.index("expert_load")


class WholeLaunches(abc.ABC):
    """Of one layer, on a rank that has `multiprocessors`."""

    def __init__(
        self, pipeline: Pipeline, layout: LaneMap, lanes: Sequence[Lane], most_tokens: int, multiprocessors: int
    ) -> None:
        self._pipeline, self._layout, self._lanes = pipeline, layout, lanes
        self._most_tokens, self._multiprocessors = most_tokens, multiprocessors
        self._launches: dict[int, list[WholeLaunch]] = {}

    def by_lane(self, max_tokens: int) -> list[WholeLaunch]:
        """Empty if such a step can't be one launch."""
        if not 0 < max_tokens <= self._most_tokens:
            return []
        if (launches := self._launches.get(max_tokens)) is None:
            kernel = self._kernel(max_tokens := int(max_tokens))
            launches = [self._launch(kernel, lane, max_tokens) for lane in self._lanes] if kernel else []
            self._launches[max_tokens] = launches
        return launches

    def warm_up(self) -> None:
        one_of_each = {self._size_class(count): count for count in range(1, self._most_tokens + 1)}
        load_together([functools.partial(self._kernel, count) for count in one_of_each.values()])

    @abc.abstractmethod
    def _kernel(self, max_tokens: int) -> Bound | None: ...

    @abc.abstractmethod
    def _launch(self, kernel: Bound, lane: Lane, max_tokens: int) -> WholeLaunch: ...

    def _size_class(self, max_tokens: int) -> Hashable:
        """Steps of one class have one kernel."""
        return self._plan(max_tokens)

    def _plan(self, max_tokens: int) -> Plan:
        rows = self._layout.rows
        return self._pipeline.plan_for(max_tokens * rows.ranks * rows.top_k / rows.experts, is_grouped=True)

    def _scratch(self, lane: Lane, max_tokens: int) -> Scratch[FusedOperands]:
        """For rows that lie in the inbox, with the tables of a batch that has arrived."""
        pipeline, layout, local, top_k = self._pipeline, self._layout, lane.local, self._layout.rows.top_k
        plan, count, slots = self._plan(max_tokens), max_tokens * layout.rows.ranks, pipeline.slots
        source = RowMemory(lane.own + layout.values, local + layout.scales, local + 8 * GLOBAL_SCALE.value, count)
        counts, weights, order = (local + at for at in (layout.group_counts, layout.topk_weights, layout.group_order))
        groups = Groups(counts, slots, weights, order, top_k, 0, 0, count * top_k - 1)
        picks = Picks(0, 0, count, top_k, slots)
        call = Call(source, count, groups, 0, picks, local + layout.spare_zeros, self._multiprocessors)
        return Scratch(plan, call, pipeline.device, functools.partial(_operands, plan, pipeline, call))


def _operands(plan: Plan, pipeline: Pipeline, call: Call, at: dict[str, int]) -> FusedOperands:
    assert plan.fused is not None
    up, down = gemm_operands(plan, pipeline.weights, call, at)
    return plan.fused.operands(up, down, call.multiprocessors)
