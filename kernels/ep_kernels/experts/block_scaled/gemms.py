"""Which batches the block-scaled loop takes, and how GEMMs are loaded for swizzled weights."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from ep_kernels.experts.arguments import Gemm, Operands, Rows
from ep_kernels.experts.block_scaled import tilings
from ep_kernels.experts.block_scaled.kernel import block_scaled_gemm_kernel
from ep_kernels.experts.plans import load_persistent
from ep_kernels.experts.problem import Packed, Problem
from ep_kernels.experts.tile_model import Demand
from ep_kernels.numerics.encoding import Encoding
from ep_kernels.numerics.scale_layout import PACKED
from ep_kernels.runtime.launch import address


def can_multiply(rows: Encoding, weights: Encoding) -> bool:
    """Both have the same blocks and scales, and the rows are no narrower than the weights."""
    return (rows.block, rows.scale) == (weights.block, weights.scale) and rows.element in ("e4m3", weights.element)


def _multiplies(projections: Sequence[Packed], rows: Encoding) -> bool:
    return projections[0].layout.is_swizzled and can_multiply(rows, projections[0].layout.encoding)


def takes(problem: Problem) -> bool:
    return _multiplies(problem.projections, problem.arrived.encoding)


def requantizes(projections: Sequence[Packed], rows: Encoding) -> bool:
    """Whether the intermediate gets the rows' format. A guessed global scale could clip it, so NVFP4 needs its own."""
    return _multiplies(projections, rows) and (not rows.has_global_scale or projections[-1].layout.has_input_scale)


def _gemms(problem: Problem) -> Sequence[Gemm]:
    if not takes(problem):
        return problem.gemms
    (up, down), encoding = problem.gemms, problem.arrived.encoding
    up = dataclasses.replace(up, source=problem.arrived)
    if not requantizes(problem.projections, encoding):
        return up, down
    # A slot's positions start anywhere, so they can't fill swizzled tiles. In this layout their words lie together.
    hidden = Rows(dataclasses.replace(encoding, scale_layout=PACKED), up.weights.channels)
    return dataclasses.replace(up, requantized=hidden), dataclasses.replace(down, source=hidden)


class BlockScaledGemm:
    piece_elements = 0

    def __init__(self, gemm: Gemm, demand: Demand | None, problem: Problem) -> None:
        self.gemm, tiling = gemm, tilings.choose(gemm, demand, problem.sm)
        options = {"GEMM": gemm, "TILING": tiling, "num_warps": tiling.warps, "maxnreg": tiling.registers}
        self.kernel, self.programs = load_persistent(block_scaled_gemm_kernel, problem.device, **options)
        self._hidden_scales = address(problem.projections[-1].tensors.get("input_scales"))

    def arguments(self, operands: Operands, positions: int) -> tuple[Any, ...]:
        source, weights, groups, result, _ = operands
        return source, weights, groups, result, self._hidden_scales


def load_gemms(problem: Problem, demand: Demand | None) -> list[BlockScaledGemm]:
    return [BlockScaledGemm(gemm, demand, problem) for gemm in _gemms(problem)]
