"""The launches of one layer: [group,] [decode,] GEMM with activation, [requantize,] GEMM, [norm,] [sum]."""

import bisect
import functools
import itertools
from collections.abc import Sequence
from typing import Any

from ep_kernels.experts.arguments import Groups, Picks, RowMemory, Rows
from ep_kernels.experts.families import families_for
from ep_kernels.experts.launches import Launches
from ep_kernels.experts.output_norm import Norm, OutputNorm
from ep_kernels.experts.plans import COLUMNS, Plan, rows_per_program
from ep_kernels.experts.problem import Problem
from ep_kernels.experts.routing import group_kernel, sum_kernel
from ep_kernels.experts.tile_model import Demand
from ep_kernels.numerics.encoding import PLAIN_ELEMENTS, Encoding
from ep_kernels.numerics.sizes import ceil_div
from ep_kernels.runtime.launch import load, load_together, multiprocessors

_FEW_PICKS = 2048
_SUMS: tuple[dict[str, Any], ...] = (
    {"AT_ONCE": 2, "COLUMNS": 2 * COLUMNS},
    {"AT_ONCE": 8, "COLUMNS": COLUMNS, "maxnreg": 128},
)
"""With few picks a row, narrow programs would end faster than the GPU can start them. With many, the assembler
needs an allowance of registers, or it makes the loads wait for each other."""
SIZES = (0.5, 1, 2, 4, 8, 12, 16, 24, 32, 48, 64, 96, 128, 192, 256, 512, 1024, 4096)
"""Picks for each slot. A batch is planned for as the largest of these that it is expected to reach."""


class Pipeline:
    """Runs the experts on batches of one kind."""

    def __init__(self, problem: Problem, batch_invariant: bool) -> None:
        self.problem, self.slots, self.gemms, self.device = problem, problem.slots, problem.gemms, problem.device
        self.families, self._batch_invariant = families_for(problem, batch_invariant), batch_invariant
        self._weights = [projection.memory for projection in problem.projections]
        activation, up = problem.activation, self.gemms[-2].weights
        self.leaves_router_weights = not any(gemm.applies_router_weights for gemm in self.gemms)
        self._norm = None
        if (eps := activation.output_norm_eps) is not None:
            # In "rows", the sum that follows applies the router weights.
            applies_router_weights = self.leaves_router_weights and problem.batch_layout != "rows"
            norm = Norm(up.inputs, eps, activation.gain_after_norm, applies_router_weights)
            self._norm = OutputNorm(self.gemms[-1], norm, problem.projections[-1].tensors["output_gains"])
        self._plans: dict[tuple[float, bool], Plan] = {}

        if problem.batch_layout == "rows":
            kernel = functools.partial(load, device=self.device, overlap=True)
            self._group = kernel(group_kernel, AT_ONCE=512), kernel(group_kernel, num_warps=16, AT_ONCE=4096)
            plain, self._sum_rows = Encoding(PLAIN_ELEMENTS[up.dtype]), rows_per_program(self.device)
            options: dict[str, Any] = {"PARTIALS": Rows(plain, self.gemms[-1].result_width), "RESULT": problem.output}
            options |= {"HIDDEN": up.inputs, "APPLIES_ROUTER_WEIGHTS": self.leaves_router_weights}
            self._sums = [kernel(sum_kernel, num_warps=2, ROWS=self._sum_rows, **options, **own) for own in _SUMS]

    def plan_for(self, picks_per_slot: float, is_grouped: bool = False) -> Plan:
        key = SIZES[max(bisect.bisect_right(SIZES, picks_per_slot) - 1, 0)], is_grouped
        if key not in self._plans:
            family = next(each for each in reversed(self.families) if each.least_picks <= key[0])
            demand = Demand(self.slots, key[0], multiprocessors(self.device), is_grouped)
            loaded = family.load(self.problem, None if self._batch_invariant else demand)
            self._plans[key] = Plan(loaded, self.problem)
        return self._plans[key]

    def warm_up(self) -> None:
        cases = itertools.product((False, True) if self.problem.batch_layout == "rows" else (False,), SIZES)
        load_together([functools.partial(self.plan_for, size, is_grouped) for is_grouped, size in cases], self.device)

    def multiply_picks(self, plan: Plan, source: RowMemory, picks: Picks, grouped: Sequence[int] | None) -> Launches:
        """For "rows": leaves each pick's result in the scratch memory's "shared". `grouped` is `Batch._grouped`."""
        launches, pick_count = Launches(plan, picks, picks.rows, self.device), picks.rows * picks.top_k
        at = launches.addresses
        counts, order, tickets, most_tickets = grouped or (0, 0, 0, -1)
        if must_group := most_tickets < plan.ticket_count:
            counts, order, tickets = at["counts"], at["order"], at["tickets"]
        groups = Groups(counts, picks.slots, picks.router_weights, order, picks.top_k, 0, 0, pick_count - 1)
        if must_group:
            self._group[pick_count > _FEW_PICKS](self.slots, picks, groups, tickets, plan.ticket_count)
        launches.multiply(launches.decode(source, groups), self._weights, groups, tickets, at["shared"])
        if self._norm:
            self._norm(at["shared"], groups)
        return launches

    def add_picks(self, launches: Launches, picks: Picks, picks_per_row: float, output: int) -> None:
        has_many, width = picks_per_row > _SUMS[0]["AT_ONCE"], self.problem.output.width
        programs = ceil_div(picks.rows, self._sum_rows) * ceil_div(width, _SUMS[has_many]["COLUMNS"])
        self._sums[has_many](programs, launches.addresses["shared"], picks, output)

    def run_groups(self, plan: Plan, source: RowMemory, groups: Groups, rows: int, output: int) -> None:
        launches = Launches(plan, None, rows, self.device)
        if plan.ticket_count:
            launches.part("tickets").zero_()
        source = launches.decode(source, groups)
        launches.multiply(source, self._weights, groups, launches.addresses["tickets"], output)
        if self._norm:
            self._norm(output, groups)
