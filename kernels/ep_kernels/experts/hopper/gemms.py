"""Which layers the Hopper kernel takes, and how it is loaded for them."""

import dataclasses
from collections.abc import Sequence

import torch

from ep_kernels.experts.arguments import Gemm, Groups, RowMemory, Rows, WeightMemory
from ep_kernels.experts.hopper.kernel import hopper_gemm_kernel
from ep_kernels.numerics.scale_layout import COLUMN_MAJOR
from ep_kernels.runtime.launch import load, multiprocessors
from ep_kernels.runtime.tensor_maps import tensor_map, tensor_map_type

_MOST_SLOTS = 256


@dataclasses.dataclass(frozen=True)
class Variant:
    tma: bool = False
    fence: bool = False
    registers: bool = False
    shared: bool = False
    columns: bool = False


VARIANT = Variant(shared=True)


def takes(gemms: Sequence[Gemm]) -> bool:
    """Gated experts with no bias, in whole blocks of 128 x 128, on rows with a scale for every 128 inputs."""

    def fits(gemm: Gemm) -> bool:
        weights, source = gemm.weights, gemm.source
        in_blocks = weights.scale == "fp32" and weights.block_rows == weights.group == source.encoding.block == 128
        is_whole = weights.outputs % 256 == weights.inputs % 128 == source.width % 16 == gemm.result_width % 8 == 0
        return gemm.on_fp8_cores and in_blocks and is_whole and not weights.has_bias and gemm.result_dtype.itemsize == 2

    return gemms[0].weights.gated and gemms[0].grouping.most_slots <= _MOST_SLOTS and all(map(fits, gemms))


class HopperGemms:
    def __init__(self, gemms: Sequence[Gemm], weights: Sequence[torch.Tensor]) -> None:
        up, down = gemms
        device = weights[0].device
        hidden = Rows(dataclasses.replace(down.source.encoding, scale_layout=COLUMN_MAJOR), down.source.width)
        hidden = hidden if VARIANT.columns else down.source
        self._programs, self._kernels, self._maps = multiprocessors(device), [], []
        self._hidden = hidden
        # A stripe is 8 rows of gate and 8 of up, so a box of 8 rows in each of 16 stripes holds one of the two.
        parts = (up, (16, 8, 128), hidden), (dataclasses.replace(down, source=hidden), (8, 16, 128), None)
        for (gemm, box, result), elements in zip(parts, weights, strict=True):
            self._maps.append(
                tensor_map(elements.view(torch.float8_e4m3fn).view(-1, gemm.weights.inputs // 8, 128), box)
            )
            constants = {
                "GEMM": gemm,
                "RESULT": result,
                "weight_map": tensor_map_type(box),
                "row_map": tensor_map_type((64, 128)),
                "V": VARIANT,
            }
            self._kernels.append(load(hopper_gemm_kernel, device, overlap=True, maxnreg=168, **constants))

    def multiply(
        self,
        index: int,
        source: RowMemory,
        weights: WeightMemory,
        groups: Groups,
        result: RowMemory,
        rows: torch.Tensor,
    ) -> None:
        row_map = tensor_map(rows.view(torch.float8_e4m3fn).view(-1, self._hidden.width), (64, 128))
        self._kernels[index](self._programs, self._maps[index], row_map, source, weights, groups, result)
