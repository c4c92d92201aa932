"""How both GEMMs are loaded as one launch, and when that is faster."""

from typing import Any, NamedTuple

from ep_kernels.experts import progress, tile_choice
from ep_kernels.experts.arguments import Operands, PieceMemory
from ep_kernels.experts.fused import Half, Sharing, fused_gemms_kernel
from ep_kernels.experts.fused_choice import FusedChoice, choose
from ep_kernels.experts.problem import Problem
from ep_kernels.experts.tile_model import Demand
from ep_kernels.runtime.launch import Bound, load, multiprocessors


class FusedOperands(NamedTuple):
    up: Operands
    down: Operands
    sharing: Sharing


class FusedGemms:
    def __init__(self, problem: Problem, choice: FusedChoice) -> None:
        up, down = problem.gemms
        self.halves = Half(tile_choice.requantizing(up, choice.up, problem.hidden), choice.up), Half(down, choice.down)
        self.choice, self._device = choice, problem.device
        self.kernel = self.load_kernel(fused_gemms_kernel, UP=self.halves[0], DOWN=self.halves[1])
        self._most_programs = programs = multiprocessors(problem.device) * choice.resident
        # The GEMMs run at the same time, so each has its own rooms and tickets.
        self._rooms = [programs * own.rows * own.outputs * (own.least_saving > 0) for own in (choice.up, choice.down)]
        self._counters = progress.counter_count(up.most_slots)
        self.piece_elements, self.ticket_count = sum(self._rooms), self._counters + 2 * programs

    def load_kernel(self, kernel: Any, **constants: Any) -> Bound:
        """One that runs these GEMMs."""
        first = self.choice.up
        bound = load(kernel, self._device, overlap=True, num_warps=first.warps, maxnreg=first.registers, **constants)
        return bound.spread(self.choice.resident)

    @classmethod
    def load(cls, problem: Problem, demand: Demand) -> "FusedGemms | None":
        """None if separate launches are faster, or if the weights need them."""
        choice = choose(problem, demand)
        return None if choice is None else cls(problem, choice)

    def operands(self, up: Operands, down: Operands, multiprocessors: int) -> FusedOperands:
        """From those of separate launches, which have the same `waiting` memory."""
        sums, counters = up.waiting
        tickets = counters + 4 * self._counters
        first = PieceMemory(sums, tickets)
        second = PieceMemory(sums + 2 * 4 * self._rooms[0], tickets + 4 * self._most_programs)
        programs = min(multiprocessors * self.choice.resident, self._most_programs)
        sharing = Sharing(counters, programs, self.choice.prefetched)
        return FusedOperands(up._replace(waiting=first), down._replace(waiting=second), sharing)
