"""Which GEMMs the Hopper kernels take, and how they are loaded for them."""

import dataclasses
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
        self._dtype, weights = gemm.source.encoding.value_dtype, gemm.weights
        self._prefetched = bytes_ahead(256, 1)
        options: dict[str, Any]
        if weights.fragments:
            sizes = Sizes(weights, gemm.is_folded, least_saving)
            kernel, box, self._row_maps = fragments_gemm_kernel, (2 * sizes.warps, 8, 32), []
            stripes = elements.view(torch.int32).view(-1, weights.padded_inputs // 16, 32)
            options = {"SIZES": sizes, "num_warps": sizes.warps, "maxnreg": 168 if gemm.is_folded else 96}
        else:
            # fp8 takes a box for each half. A stripe is 8 rows of gate and 8 of up, so 8 of each of 16 are one half.
            sides = (16, 16) if not gemm.on_fp8_cores else (16, 8) if weights.gated else (8, 16)
            kernel, box, row_box = hopper_gemm_kernel, (*sides, weights.chunk), (128, weights.chunk)
            stripes = elements.view(self._dtype).view(-1, weights.inputs // weights.chunk * 16, weights.chunk)
            # Up gathers its rows, and is given a map that it never reads.
            self._row_maps = [tensor_map(stripes.view(-1, weights.chunk), row_box)]
            options = {"LEAST_SAVING": least_saving, "row_map": tensor_map_type(self._dtype, row_box), "maxnreg": 168}
        self._weight_map, map_type = tensor_map(stripes, box), tensor_map_type(stripes.dtype, box)
        self._kernel = load(kernel, elements.device, overlap=True, GEMM=gemm, weight_map=map_type, **options)

    def __call__(self, operands: Operands, scratch: torch.Tensor, positions: int, programs: int) -> None:
        (source, weights, groups, result, waiting), maps = operands, self._row_maps
        if maps and self.gemm.role == "down":
            width, first = self.gemm.source.width, source.elements - scratch.data_ptr()
            rows = scratch.view(self._dtype).as_strided((positions, width), (width, 1), first // self._dtype.itemsize)
            maps = [tensor_map(rows, maps[0].block_shape)]
        self._kernel(programs, self._weight_map, *maps, source, weights, groups, result.rows, waiting, self._prefetched)


def load_gemms(problem: Problem, demand: Demand | None) -> list[HopperGemm]:
    up, down = problem.gemms
    if down.on_fp8_cores:
        # Up writes the intermediate quantized, with each column of scales in one run.
        hidden = Rows(dataclasses.replace(down.source.encoding, scale_layout=COLUMN_MAJOR), down.source.width)
        up, down = dataclasses.replace(up, requantized=hidden), dataclasses.replace(down, source=hidden)
    pairs = zip((up, down), problem.projections, strict=True)
    return [HopperGemm(gemm, packed.tensors["elements"], _least_saving(gemm, demand)) for gemm, packed in pairs]
