"""Which GEMMs the Hopper kernels take, and how they are loaded for them."""

import dataclasses
import functools
import math
from typing import Any

import torch

from ep_kernels.experts.arguments import MOST_HOPPER_SLOTS, Gemm, Operands, Rows
from ep_kernels.experts.hopper.fragments.kernel import fragments_gemm_kernel
from ep_kernels.experts.hopper.fragments.sizes import Sizes
from ep_kernels.experts.hopper.kernel import hopper_gemm_kernel
from ep_kernels.experts.hopper.pieces import TILE_ELEMENTS
from ep_kernels.experts.prefetching import bytes_ahead
from ep_kernels.experts.problem import Problem
from ep_kernels.experts.tile_model import Demand, likely_load, row_tiles
from ep_kernels.numerics.scale_layout import COLUMN_MAJOR
from ep_kernels.runtime.async_loads import tensor_map, tensor_map_type
from ep_kernels.runtime.launch import load, multiprocessors


def _fits(gemm: Gemm) -> bool:
    weights, source = gemm.weights, gemm.source
    is_aligned = source.width % 16 == gemm.result_width % 8 == gemm.stored_channels % 8 == 0
    if not is_aligned or gemm.result_dtype.itemsize != 2 or weights.has_input_multiplier:
        return False
    if weights.fragments:
        return weights.inputs % 8 == 0 and Sizes(weights, gemm.is_folded, 0).scale_words <= 32
    if weights.inputs % weights.chunk or weights.chunk * source.encoding.value_dtype.itemsize != 128:
        return False
    if gemm.on_fp8_cores:
        in_blocks = weights.scale == "fp32" and weights.block_rows == weights.group == source.encoding.block == 128
        return in_blocks and weights.outputs % 256 == 0 and not weights.has_bias
    return weights.is_plain and not weights.has_multiplier


def takes(problem: Problem) -> bool:
    """Gated experts in 16-bit floats or 4 bits, or with no bias in whole fp8 blocks of 128 x 128 on rows likewise."""
    up, down = problem.gemms[0], problem.gemms[-1]
    is_alike = up.weights.gated and (up.on_fp8_cores == down.on_fp8_cores or up.is_folded)
    return problem.sm == 90 and is_alike and up.most_slots <= MOST_HOPPER_SLOTS and all(map(_fits, problem.gemms))


@functools.cache
def _least_saving(gemm: Gemm, demand: Demand | None) -> int:
    """The tiles are large, so their pieces are dear, and a kernel that can cut them is a little slower.

    It pays if a third of the GPU would be idle. It also does after a few waves of long tiles, unless those wait for
    memory: the last ones then have it to themselves, and finish early anyway.
    """
    if demand is None or gemm.is_folded:
        return 0
    weights = gemm.weights
    waves = row_tiles(likely_load(demand), 128) * math.ceil(weights.outputs / 256) / demand.multiprocessors
    is_long = weights.inputs >= 96 * (128 if weights.fragments else weights.chunk)
    if waves >= (4 if is_long and demand.picks >= 96 else 2 / 3):
        return 0
    return 24 if is_long else 6


class HopperGemm:
    def __init__(self, gemm: Gemm, elements: torch.Tensor, least_saving: int) -> None:
        self.gemm, self.programs = gemm, multiprocessors(elements.device)
        self.piece_elements = self.programs * TILE_ELEMENTS.value if least_saving else 0
        self._elements, self._prefetched, weights = elements, bytes_ahead(256, 1), gemm.weights
        options: dict[str, Any]
        if weights.fragments:
            sizes = Sizes(weights, gemm.is_folded, least_saving)
            kernel, self._dtype, self._box = fragments_gemm_kernel, torch.int32, (2 * sizes.warps, 8, 32)
            options = {"SIZES": sizes, "num_warps": sizes.warps, "maxnreg": 168 if gemm.is_folded else 96}
        else:
            # fp8 takes a box for each half. A stripe is 8 rows of gate and 8 of up, so 8 of each of 16 are one half.
            sides = (16, 16) if not gemm.on_fp8_cores else (16, 8) if weights.gated else (8, 16)
            kernel, self._dtype = hopper_gemm_kernel, gemm.source.encoding.value_dtype
            self._box, self._row_box = (*sides, weights.chunk), (128, weights.chunk)
            row_map = tensor_map_type(self._dtype, self._row_box)
            options = {"LEAST_SAVING": least_saving, "row_map": row_map, "maxnreg": 168}
        weight_map = tensor_map_type(self._dtype, self._box)
        self.kernel = load(kernel, elements.device, overlap=True, GEMM=gemm, weight_map=weight_map, **options)

    def _map(self, number: int, address: int, shape: tuple[int, ...], box: tuple[int, ...]) -> list[Any]:
        return self.kernel.encode_map(number, tensor_map(address, self._dtype, shape, box))

    @functools.cached_property
    def _fixed_maps(self) -> list[Any]:
        weights, start, line = self.gemm.weights, self._elements.data_ptr(), self._box[-1]
        lines, per_stripe = (size // 128 for size in (self._elements.nbytes, weights.stripe_bytes))
        maps = self._map(0, start, (lines // per_stripe, per_stripe, line), self._box)
        if weights.fragments or self.gemm.role == "down":
            return maps
        # Up gathers its rows, and is given a map that it never reads.
        return maps + self._map(1, start, (lines, line), self._row_box)

    def arguments(self, operands: Operands, positions: int) -> tuple[Any, ...]:
        (source, weights, groups, result, waiting), maps, gemm = operands, self._fixed_maps, self.gemm
        if gemm.role == "down" and not gemm.weights.fragments:
            maps = maps + self._map(1, source.elements, (positions, gemm.source.width), self._row_box)
        return *maps, source, weights, groups, result.rows, waiting, self._prefetched


def load_gemms(problem: Problem, demand: Demand | None) -> list[HopperGemm]:
    up, down = problem.gemms
    if down.on_fp8_cores:
        # Up writes the intermediate quantized, with each column of scales in one run.
        hidden = Rows(dataclasses.replace(down.source.encoding, scale_layout=COLUMN_MAJOR), down.source.width)
        up, down = dataclasses.replace(up, requantized=hidden), dataclasses.replace(down, source=hidden)
    pairs = zip((up, down), problem.projections, strict=True)
    return [HopperGemm(gemm, packed.tensors["elements"], _least_saving(gemm, demand)) for gemm, packed in pairs]
