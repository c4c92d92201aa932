"""What a family of main loops is asked to multiply."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import torch

from ep_kernels.experts.arguments import Gemm, Rows, WeightMemory
from ep_kernels.experts.weight_layout import WeightLayout
from ep_kernels.numerics.encoding import Encoding
from ep_kernels.numerics.sizes import power_of_two_above
from ep_kernels.runtime.launch import INTERPRETER, address


@dataclasses.dataclass(frozen=True, eq=False)
class Packed:
    """One projection of every slot, as `layout` describes."""

    layout: WeightLayout
    tensors: dict[str, torch.Tensor]
    """By the fields of `WeightMemory` that are used, "output_gains" and "input_scales". Each has the slots first."""

    @functools.cached_property
    def memory(self) -> WeightMemory:
        return WeightMemory(*(address(self.tensors.get(name)) for name in WeightMemory._fields))


def use_fp8_cores(projections: Sequence[Packed], encoding: Encoding, sm: int) -> bool:
    """The interpreter follows Hopper, so that the CPU tests the same arithmetic."""
    rows_fit = encoding.element == "e4m3" and not 0 < encoding.block < 128
    return rows_fit and all(p.layout.fits_fp8_cores for p in projections) and (sm >= 89 or sm == INTERPRETER)


@dataclasses.dataclass(frozen=True)
class Problem:
    """Some weights, on batches of one kind, on one GPU."""

    projections: Sequence[Packed]
    """Gate and up as one, or each on its own, and then down."""
    activation: Any
    batch_layout: str
    arrived: Rows
    output: Rows
    source: Rows
    hidden: Rows
    """`source` and `hidden` are what up and down read. A family that reads other forms replaces them."""
    sm: int
    loop: str = "auto"
    """The family that the caller named."""

    @property
    def device(self) -> torch.device:
        return self.projections[0].tensors["elements"].device

    @property
    def slots(self) -> int:
        return len(self.projections[0].tensors.get("elements", ()))

    @functools.cached_property
    def gemms(self) -> tuple[Gemm, ...]:
        *gate, up, down = (projection.layout for projection in self.projections)
        activation, on_input = self.activation, self.activation.router_weight_on_input
        layout, slots = self.batch_layout, max(32, power_of_two_above(self.slots))
        first = functools.partial(Gemm, batch_layout=layout, most_slots=slots, applies_router_weights=on_input)
        first = functools.partial(first, source=self.source, result_width=up.channels, stored_channels=up.channels)
        gemms = [first("gate", weights=own, result_dtype=torch.float32) for own in gate]
        gemms.append(first("up", weights=up, result_dtype=up.dtype, activation=activation, reads_gate=bool(gate)))
        if layout == "rows":
            # Left to the sum, the router weight costs nothing. But a result may fit fp16 only once it is weighted.
            result, weights_here = (down.dtype, down.channels, down.channels), down.dtype == torch.float16
        else:
            result, weights_here = (self.output.encoding.value_dtype, self.output.width, up.inputs), True
        weights_here = weights_here and not on_input and activation.output_norm_eps is None
        return *gemms, Gemm("down", layout, slots, self.hidden, down, *result, applies_router_weights=weights_here)
