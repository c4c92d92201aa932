"""How GEMMs are loaded for the plain Triton loop, which takes them all."""

from typing import Any

import torch

from ep_kernels.experts import tile_choice
from ep_kernels.experts.arguments import Gemm, Operands, Rows
from ep_kernels.experts.gemm import gemm_kernel
from ep_kernels.experts.plans import load_persistent
from ep_kernels.experts.prefetching import bytes_ahead
from ep_kernels.experts.problem import Problem
from ep_kernels.experts.tile_model import Demand
from ep_kernels.experts.tilings import Tiling


class PlainGemm:
    def __init__(self, gemm: Gemm, tiling: Tiling, hidden: Rows, device: torch.device) -> None:
        gemm = tile_choice.requantizing(gemm, tiling, hidden)
        self.gemm, options = gemm, {"num_warps": tiling.warps, "maxnreg": tiling.registers}
        self.kernel, self.programs = load_persistent(gemm_kernel, device, GEMM=gemm, TILING=tiling, **options)
        self._prefetched = bytes_ahead(tiling.outputs, self.kernel.programs_per_multiprocessor)
        self.piece_elements = self.programs * tiling.rows * tiling.outputs if tiling.least_saving else 0

    def arguments(self, operands: Operands, positions: int) -> tuple[Any, ...]:
        return *operands, self._prefetched


def load_gemms(problem: Problem, demand: Demand | None) -> list[PlainGemm]:
    hidden, device = problem.hidden, problem.device
    return [PlainGemm(gemm, tile_choice.choose(gemm, demand, problem.sm), hidden, device) for gemm in problem.gemms]
