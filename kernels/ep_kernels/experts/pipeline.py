"""The launches of one layer: [group,] [decode,] GEMM with activation, [requantize,] GEMM, [norm,] [sum]."""

import bisect
import dataclasses
import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from ep_kernels.experts import tile_choice
from ep_kernels.experts.arguments import Gemm, Grouping, Groups, Picks, RowMemory, Rows, WeightMemory
from ep_kernels.experts.folding import FOLDED_ROWS
from ep_kernels.experts.hopper import gemms as hopper
from ep_kernels.experts.launches import Launches
from ep_kernels.experts.output_norm import Norm, OutputNorm
from ep_kernels.experts.plans import COLUMNS, BatchKind, PlainGemm, Plan, describe_gemms, rows_per_program
from ep_kernels.experts.routing import group_kernel, sum_kernel
from ep_kernels.experts.tile_model import Demand
from ep_kernels.experts.weight_layout import WeightLayout
from ep_kernels.numerics.encoding import PLAIN_ELEMENTS, Encoding
from ep_kernels.numerics.sizes import ceil_div, power_of_two_above, round_up
from ep_kernels.runtime.launch import INTERPRETER, address, architecture, load, load_together, multiprocessors

_FEW_PICKS = 2048
_SUMS: tuple[dict[str, Any], ...] = (
    {"AT_ONCE": 2, "COLUMNS": 2 * COLUMNS},
    {"AT_ONCE": 8, "COLUMNS": COLUMNS, "maxnreg": 128},
)
"""With few picks a row, narrow programs would end faster than the GPU can start them. With many, the assembler
needs an allowance of registers, or it makes the loads wait for each other."""
HOPPER_FROM = 16
"""Picks for each slot. With fewer, reading the weights takes all the time, and the plain loop's tiles read faster."""
FOLDS_FROM = 1024
"""Picks for each slot. A folded tile costs the same however few rows it has, so it pays only if most tiles are full."""
SIZES = (0.5, 1, 2, 4, 8, 12, 16, 24, 32, 48, 64, 96, 128, 192, 256, 512, 1024, 4096)
"""Picks for each slot. A batch is planned for as the largest of these that it is expected to reach."""


@dataclasses.dataclass(frozen=True, eq=False)
class Packed:
    """One projection of every slot, as `layout` describes."""

    layout: WeightLayout
    tensors: dict[str, torch.Tensor]
    """By the fields of `WeightMemory` that the layout uses, and "output_gains". Each has the slots first."""

    @functools.cached_property
    def memory(self) -> WeightMemory:
        return WeightMemory(*(address(self.tensors.get(name)) for name in WeightMemory._fields))


class Grouped(NamedTuple):
    """A batch's picks, as they were listed by slot while its rows arrived."""

    counts: int
    order: int
    zeros: int
    zero_count: int
    """So many int32 at `zeros` may be used, if they are left as zeros."""


def use_fp8_cores(projections: Sequence[Packed], encoding: Encoding, sm: int) -> bool:
    """The interpreter follows Hopper, so that the CPU tests the same arithmetic."""
    rows_fit = encoding.element == "e4m3" and not 0 < encoding.block < 128
    return rows_fit and all(p.layout.fits_fp8_cores for p in projections) and (sm >= 89 or sm == INTERPRETER)


def _can_fold(gemms: Sequence[Gemm], encoding: Encoding, sm: int) -> bool:
    """Bringing the rows under one scale must change no mantissa. The interpreter follows Hopper here too."""
    rows_fit = encoding.element == "e4m3" and (encoding.block <= 0 or encoding.scale != "fp32")
    return rows_fit and gemms[0].weights.folds and hopper.takes(gemms, 90 if sm == INTERPRETER else sm)


class Pipeline:
    """Runs the experts on batches of one kind.

    `projections` are gate and up as one, or each on its own, and then down. `requantized` is what the intermediate is
    rounded to if down runs on fp8 tensor cores, and otherwise None.
    """

    def __init__(
        self,
        projections: Sequence[Packed],
        activation: Any,
        kind: BatchKind,
        requantized: Encoding | None,
        batch_invariant: bool,
    ) -> None:
        up = projections[-2].layout
        self.projections, self.slots = projections, len(projections[0].tensors["elements"])
        self.device = projections[0].tensors["elements"].device
        self.kind, self._batch_invariant = kind, batch_invariant
        self._weights = [projection.memory for projection in projections]
        self._sm, plain, source = architecture(self.device), Encoding(PLAIN_ELEMENTS[up.dtype]), kind.source
        if not source.encoding.is_plain and not use_fp8_cores(projections[:-1], source.encoding, self._sm):
            source = Rows(plain, up.padded_inputs)
        grouping = Grouping(kind.layout, max(32, power_of_two_above(self.slots)))
        describe = functools.partial(describe_gemms, [p.layout for p in projections], activation, kind, grouping)
        hidden = Rows(requantized or plain, up.channels)
        self.gemms = describe(source, hidden)
        self.folded_gemms = describe(Rows(FOLDED_ROWS, round_up(up.inputs, 128)), hidden)
        self.leaves_router_weights = not any(gemm.applies_router_weights for gemm in self.gemms)
        self._norm = None
        if (eps := activation.output_norm_eps) is not None:
            # In "rows", the sum that follows applies the router weights.
            applies_router_weights = self.leaves_router_weights and kind.layout != "rows"
            norm = Norm(up.inputs, eps, activation.gain_after_norm, applies_router_weights)
            self._norm = OutputNorm(self.gemms[-1], norm, projections[-1].tensors["output_gains"])
        self._plans: dict[tuple[float, bool], Plan] = {}

        self.hopper_from = self.folds_from = math.inf
        """From this many picks for each slot on, the Hopper loop runs, or MXFP4 goes to the fp8 tensor cores."""
        if hopper.takes(self.gemms, self._sm):
            self.hopper_from = 0 if batch_invariant else HOPPER_FROM
        if _can_fold(self.folded_gemms, kind.source.encoding, self._sm) and not batch_invariant:
            self.folds_from = FOLDS_FROM

        if kind.layout == "rows":
            kernel = functools.partial(load, device=self.device, overlap=True)
            self._group = kernel(group_kernel, AT_ONCE=512), kernel(group_kernel, num_warps=16, AT_ONCE=4096)
            options: dict[str, Any] = {"PARTIALS": Rows(plain, self.gemms[-1].result_width), "RESULT": kind.output}
            self._sum_rows = rows_per_program(self.device)
            options |= {"HIDDEN": up.inputs, "APPLIES_ROUTER_WEIGHTS": self.leaves_router_weights}
            self._sums = [kernel(sum_kernel, num_warps=2, ROWS=self._sum_rows, **options, **own) for own in _SUMS]

    def _new_plan(self, demand: Demand) -> Plan:
        gemms = self.folded_gemms if demand.picks >= self.folds_from else self.gemms
        known = None if self._batch_invariant else demand
        loaded: list[PlainGemm | hopper.HopperGemm] = []
        if demand.picks < self.hopper_from:
            for gemm in gemms:
                loaded.append(PlainGemm(gemm, tile_choice.choose(gemm, known, self._sm), gemms[-1].source, self.device))
        else:
            for gemm, packed in zip(hopper.with_their_intermediate(gemms), self.projections, strict=True):
                loaded.append(
                    hopper.HopperGemm(gemm, packed.tensors["elements"], tile_choice.hopper_saving(gemm, known))
                )
        return Plan(loaded, self.kind, self.device)

    def plan_for(self, picks_per_slot: float, is_grouped: bool = False) -> Plan:
        key = SIZES[max(bisect.bisect_right(SIZES, picks_per_slot) - 1, 0)], is_grouped
        if key not in self._plans:
            self._plans[key] = self._new_plan(Demand(self.slots, key[0], multiprocessors(self.device), is_grouped))
        return self._plans[key]

    def warm_up(self) -> None:
        cases = itertools.product((False, True) if self.kind.layout == "rows" else (False,), SIZES)
        load_together([functools.partial(self.plan_for, size, is_grouped) for is_grouped, size in cases], self.device)

    def multiply_picks(self, plan: Plan, source: RowMemory, picks: Picks, grouped: Grouped | None) -> Launches:
        """For "rows": leaves each pick's result in the scratch memory's "shared"."""
        launches, pick_count = Launches(plan, picks, picks.rows, self.device), picks.rows * picks.top_k
        at = launches.addresses
        if grouped and grouped.zero_count < plan.ticket_count:
            grouped = None
        counts, order, tickets, _ = grouped or (at["counts"], at["order"], at["tickets"], 0)
        groups = Groups(counts, picks.slots, picks.router_weights, order, picks.top_k, 0, 0, pick_count - 1)
        if grouped is None:
            self._group[pick_count > _FEW_PICKS](self.slots, picks, groups, tickets, plan.ticket_count)
        launches.multiply(launches.decode(source, groups), self._weights, groups, tickets, at["shared"])
        if self._norm:
            self._norm(at["shared"], groups)
        return launches

    def add_picks(self, launches: Launches, picks: Picks, picks_per_row: float, output: int) -> None:
        has_many = picks_per_row > _SUMS[0]["AT_ONCE"]
        programs = ceil_div(picks.rows, self._sum_rows) * ceil_div(self.kind.output.width, _SUMS[has_many]["COLUMNS"])
        self._sums[has_many](programs, launches.addresses["shared"], picks, output)

    def run_groups(self, plan: Plan, source: RowMemory, groups: Groups, rows: int, output: int) -> None:
        launches = Launches(plan, None, rows, self.device)
        if plan.ticket_count:
            launches.part("tickets").zero_()
        source = launches.decode(source, groups)
        launches.multiply(source, self._weights, groups, launches.addresses["tickets"], output)
        if self._norm:
            self._norm(output, groups)
