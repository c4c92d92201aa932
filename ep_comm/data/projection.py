"""One linear layer of several experts, as it is stored."""

import dataclasses
from collections.abc import Callable
from typing import Any, Literal

import torch

from ep_kernels.numerics.dequantize import decode_e2m1_torch, decode_e8m0_torch

WeightElement = Literal["float", "e4m3", "int4", "int8", "e2m1"]


@dataclasses.dataclass(frozen=True, eq=False)
class Projection:
    """One linear layer of every expert, [experts, outputs, inputs].

    Real weight = (value - zero) * scale * multiplier * input multiplier, where absent factors are left out.
    """

    element: WeightElement
    values: torch.Tensor
    """bf16, fp16 or fp32 for "float", float8_e4m3fn for "e4m3", else uint8. Integers are unsigned.
    4-bit elements are packed two to a byte along the inputs, the even one in the low nibble."""
    scales: torch.Tensor | None = None
    """[experts, ceil(outputs / block[0]), ceil(inputs / block[1])]: floats (e4m3 too), or uint8 for e8m0."""
    block: tuple[int, int] = (1, 0)
    """The outputs and the inputs that share a scale. Each is a power of two; 0 inputs means all of them."""
    zeros: torch.Tensor | None = None
    """uint8, shaped like `scales`. Integers without it have their zero in the middle: 8 or 128."""
    multiplier: torch.Tensor | None = None
    """fp32 [experts]: per-tensor fp8 scales and NVFP4's global scale."""
    group_index: torch.Tensor | None = None
    """int32 [experts, inputs]: the scale column of each input, replacing `block[1]` (GPTQ's act-order)."""
    bias: torch.Tensor | None = None
    """fp32 [experts, outputs]."""
    input_multiplier: torch.Tensor | None = None
    """fp32 [experts, inputs]: what a smoothed checkpoint multiplies each input by."""
    output_gain: torch.Tensor | None = None
    """fp32 [experts, outputs]: the gain of the norm that follows the down projection. It is no part of the weight."""

    @property
    def shape(self) -> tuple[int, int, int]:
        experts, outputs, stored = self.values.shape
        return experts, outputs, stored * (2 if self.element in ("int4", "e2m1") else 1)

    def tensors(self) -> dict[str, torch.Tensor]:
        """The tensor fields that are present. Each has the experts as its first dimension."""
        return {name: value for name, value in vars(self).items() if isinstance(value, torch.Tensor)}

    def map(self, change: Callable[[torch.Tensor], torch.Tensor]) -> "Projection":
        changed: dict[str, Any] = {name: change(tensor) for name, tensor in self.tensors().items()}
        return dataclasses.replace(self, **changed)

    def _per_weight(self, per_block: torch.Tensor) -> torch.Tensor:
        _, outputs, inputs = self.shape
        per_row = per_block.repeat_interleave(self.block[0], dim=1)[:, :outputs]
        if self.group_index is not None:
            return per_row.gather(2, self.group_index.long()[:, None, :].expand(-1, outputs, -1))
        return per_row.repeat_interleave(self.block[1], dim=2)[:, :, :inputs] if self.block[1] else per_row

    def dequantize(self) -> torch.Tensor:
        if self.element == "e2m1":
            weights = decode_e2m1_torch(self.values)
        elif self.element == "int4":
            weights = torch.stack((self.values & 15, self.values >> 4), dim=-1).flatten(-2).float()
        else:
            weights = self.values.float()
        if self.element in ("int4", "int8"):
            middle = 8 if self.element == "int4" else 128
            weights = weights - (middle if self.zeros is None else self._per_weight(self.zeros))
        if self.scales is not None:
            is_e8m0 = self.scales.dtype == torch.uint8
            weights = weights * self._per_weight(decode_e8m0_torch(self.scales) if is_e8m0 else self.scales.float())
        if self.input_multiplier is not None:
            weights = weights * self.input_multiplier[:, None, :]
        return weights if self.multiplier is None else weights * self.multiplier[:, None, None]
