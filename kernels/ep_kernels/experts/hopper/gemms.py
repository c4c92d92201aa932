"""Which layers the Hopper kernel takes, and how it is loaded for them."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import torch

from ep_kernels.experts.arguments import Gemm, Groups, RowMemory, Rows, WeightMemory
from ep_kernels.experts.hopper.kernel import hopper_gemm_kernel
from ep_kernels.numerics.scale_layout import COLUMN_MAJOR
from ep_kernels.runtime.async_loads import tensor_map, tensor_map_type
from ep_kernels.runtime.launch import load, multiprocessors

_MOST_SLOTS = 256
_ROW_BOX = (64, 128)
FEWEST_PICKS = 20
"""For each slot. With fewer, reading the weights takes all the time, and the plain loop's small tiles read faster."""


def takes(gemms: Sequence[Gemm], sm: int) -> bool:
    """Gated experts with no bias, in whole blocks of 128 x 128, on rows with a scale for every 128 inputs."""

    def fits(gemm: Gemm) -> bool:
        weights, source = gemm.weights, gemm.source
        in_blocks = weights.scale == "fp32" and weights.block_rows == weights.group == source.encoding.block == 128
        is_whole = weights.outputs % 256 == weights.inputs % 128 == source.width % 16 == gemm.result_width % 8 == 0
        return gemm.on_fp8_cores and in_blocks and is_whole and not weights.has_bias and gemm.result_dtype.itemsize == 2

    up = gemms[0]
    return sm == 90 and up.weights.gated and up.grouping.most_slots <= _MOST_SLOTS and all(map(fits, gemms))


class HopperGemms:
    def __init__(self, gemms: Sequence[Gemm], weights: Sequence[torch.Tensor]) -> None:
        up, down = gemms
        device = weights[0].device
        self._hidden = Rows(dataclasses.replace(down.source.encoding, scale_layout=COLUMN_MAJOR), down.source.width)
        self._programs, self._kernels, self._maps = multiprocessors(device), [], []
        # A stripe is 8 rows of gate and 8 of up, so a box of 8 rows in each of 16 stripes holds one of the two.
        parts = (up, (16, 8, 128), self._hidden), (dataclasses.replace(down, source=self._hidden), (8, 16, 128), None)
        for (gemm, box, result), elements in zip(parts, weights, strict=True):
            stripes = elements.view(torch.float8_e4m3fn).view(-1, gemm.weights.inputs // 8, 128)
            self._maps.append(tensor_map(stripes, box))
            options: dict[str, Any] = {"weight_map": tensor_map_type(box), "row_map": tensor_map_type(_ROW_BOX)}
            options |= {"GEMM": gemm, "RESULT": result, "maxnreg": 168}
            self._kernels.append(load(hopper_gemm_kernel, device, overlap=True, **options))

    def __call__(
        self, rows: Sequence[RowMemory], weights: Sequence[WeightMemory], groups: Groups, hidden: torch.Tensor
    ) -> None:
        """`rows` are the batch's, the intermediate's and the result's. `hidden` is the intermediate's bytes."""
        row_map = tensor_map(hidden.view(torch.float8_e4m3fn).view(-1, self._hidden.width), _ROW_BOX)
        for index, kernel in enumerate(self._kernels):
            kernel(self._programs, self._maps[index], row_map, rows[index], weights[index], groups, rows[index + 1])
