"""The launches of one layer: [group,] [decode,] GEMM with activation, [requantize,] GEMM, [norm,] [sum]."""

import bisect
import functools
import itertools

from ep_kernels.experts.arguments import PickLists
from ep_kernels.experts.families import PLAIN, families_for
from ep_kernels.experts.fused_gemms import FusedGemms
from ep_kernels.experts.launches import Around, Call, Launches
from ep_kernels.experts.output_norm import Norm, OutputNorm
from ep_kernels.experts.plans import Grid, Plan, rows_per_program
from ep_kernels.experts.problem import Problem
from ep_kernels.experts.routing import group_kernel, sum_kernel
from ep_kernels.experts.tile_model import Demand
from ep_kernels.numerics.encoding import PLAIN_ELEMENTS, Encoding
from ep_kernels.numerics.sizes import ceil_div
from ep_kernels.picks.sums import SUM_TILES, Adding, has_many_picks
from ep_kernels.runtime.launch import load, load_together, multiprocessors
from ep_kernels.runtime.target import hold_back_kernel

_FEW_PICKS = 2048
_MOST_CALLS = 64
SIZES = (1 / 16, 1 / 8, 1 / 4, 0.5, 1, 2, 4, 8, 12, 16, 24, 32, 48, 64, 96, 128, 192, 256, 512, 1024, 4096)
"""Picks for each slot. A batch is planned for as the largest of these that it is expected to reach."""


class Pipeline:
    """Runs the experts on batches of one kind."""

    def __init__(self, problem: Problem, batch_invariant: bool) -> None:
        self.problem, self.slots, self.gemms, self.device = problem, problem.slots, problem.gemms, problem.device
        self.families, self._batch_invariant = families_for(problem, batch_invariant), batch_invariant
        self.weights = [projection.memory for projection in problem.projections]
        activation, up = problem.activation, self.gemms[-2].weights
        self.leaves_router_weights = not any(gemm.applies_router_weights for gemm in self.gemms)
        self.norm = None
        if (eps := activation.output_norm_eps) is not None:
            # In "rows", the sum that follows applies the router weights.
            applies_router_weights = self.leaves_router_weights and problem.batch_layout != "rows"
            norm = Norm(up.inputs, eps, activation.gain_after_norm, applies_router_weights)
            self.norm = OutputNorm(self.gemms[-1], norm, problem.projections[-1].tensors["output_gains"])
        self._plans: dict[tuple[float, bool], Plan] = {}
        self._launches: dict[tuple[Call, float, PickLists | None], Launches] = {}

        if problem.batch_layout == "rows":
            kernel = functools.partial(load, device=self.device, overlap=True)
            self._group = kernel(group_kernel, AT_ONCE=512), kernel(group_kernel, num_warps=16, AT_ONCE=4096)
            plain, self._sum_rows = Encoding(PLAIN_ELEMENTS[up.dtype]), rows_per_program(self.device)
            results = plain.value_type, self.gemms[-1].result_width, plain
            shapes = {"RESULT": problem.output, "HIDDEN": up.inputs, "ROWS": self._sum_rows}
            summing = functools.partial(kernel, sum_kernel, num_warps=2, **shapes)
            self._sums = [
                summing(maxnreg=registers, ADDING=Adding(*results, columns, 8, together, together))
                for together, columns, registers in SUM_TILES
            ]

    def plan_for(self, picks_per_slot: float, is_grouped: bool = False) -> Plan:
        key = SIZES[max(bisect.bisect_right(SIZES, picks_per_slot) - 1, 0)], is_grouped
        if key not in self._plans:
            family = next(each for each in reversed(self.families) if each.least_picks <= key[0])
            demand = Demand(self.slots, key[0], multiprocessors(self.device), is_grouped)
            may_fuse = self.problem.batch_layout == "rows" and family.load is PLAIN.load and not self._batch_invariant
            fused = FusedGemms.load(self.problem, demand) if may_fuse else None
            loaded = fused or family.load(self.problem, None if self._batch_invariant else demand)
            self._plans[key] = Plan(loaded, self.problem)
        return self._plans[key]

    def warm_up(self) -> None:
        cases = itertools.product((False, True) if self.problem.batch_layout == "rows" else (False,), SIZES)
        load(hold_back_kernel, self.device, num_warps=1, overlap=True)
        load_together([functools.partial(self.plan_for, size, is_grouped) for is_grouped, size in cases])

    def launches(self, call: Call, picks_per_slot: float, lists: PickLists | None = None) -> Launches:
        """`lists` are those of a dispatch. With them, a call with no `output` leaves its picks' results apart."""
        if (launches := self._launches.get(key := (call, picks_per_slot, lists))) is None:
            if len(self._launches) >= _MOST_CALLS:
                self._launches.clear()
            plan = self.plan_for(picks_per_slot, is_grouped=lists is not None)
            launches = self._launches[key] = self.launches_on(plan, call, picks_per_slot, lists)
        return launches

    def launches_on(self, plan: Plan, call: Call, picks_per_slot: float, lists: PickLists | None = None) -> Launches:
        group = add = None
        if picks := call.picks:
            call = call._replace(multiprocessors=lists.multiprocessors if lists else multiprocessors(self.device))
            if lists and lists.zero_count >= plan.ticket_count:
                groups = call.groups._replace(counts=lists.counts, order=lists.order)
                call = call._replace(groups=groups, tickets=lists.zeros)
            else:
                group = self._group[picks.rows * picks.top_k > _FEW_PICKS]
            if call.output:
                has_many = has_many_picks(picks_per_slot * self.slots / picks.rows)
                columns = ceil_div(self.problem.output.width, SUM_TILES[has_many][1])
                add = Grid(self._sums[has_many], ceil_div(picks.rows, self._sum_rows) * columns)
        return Launches(
            plan, Around(group, self.norm, add, self.leaves_router_weights), self.weights, call, self.device
        )
