"""The canonical weight record: every checkpoint reader produces it, and every backend repacks from it."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, Literal

import torch

from ep_kernels.numerics.dequantize import decode_e2m1_torch, decode_e8m0_torch

WeightElement = Literal["float", "e4m3", "int4", "int8", "e2m1"]


@dataclasses.dataclass(frozen=True, eq=False)
class Projection:
    """One linear layer of every expert, [experts, outputs, inputs].

    Real weight = (value - zero) * scale * multiplier, where absent factors are left out.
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
        return weights if self.multiplier is None else weights * self.multiplier[:, None, None]


@dataclasses.dataclass(frozen=True)
class Activation:
    """hidden = f(min(gate, limit)) * (clamp(up, -limit, limit) + up_offset), or f(up) for experts with no gate.

    "silu" is g * sigmoid(alpha * g).
    """

    function: Literal["silu", "gelu", "gelu_tanh", "relu2"] = "silu"
    limit: float | None = None
    alpha: float = 1.0
    up_offset: float = 0.0


@dataclasses.dataclass(frozen=True, eq=False)
class ExpertWeights:
    """The experts of one layer that one rank holds, in slot order. Made by `load_experts`."""

    expert_ids: tuple[int, ...]
    _gate: Projection | None
    _up: Projection
    _down: Projection
    _activation: Activation
    dtype: torch.dtype
    """What the experts take and return."""
    _channels: range
    """The stored intermediate channels that are this shard's. The rest are padding whose activation is zero."""
    format: str = "none"
    """The activation format that the checkpoint calls for."""
    global_scale: float | None = None
    """That format's global scale, reduced over all the layer's experts."""
    tp_rank: int = 0
    tp_size: int = 1
    _hidden_global_scale: float | None = None
    """The checkpoint's global scale for the input of the down projection, for backends that quantize it statically."""

    @property
    def device(self) -> torch.device:
        return self._up.values.device

    @property
    def hidden_size(self) -> int:
        return self._up.shape[2]

    def _map(self, change: Callable[[torch.Tensor], torch.Tensor]) -> "ExpertWeights":
        gate = None if self._gate is None else self._gate.map(change)
        return dataclasses.replace(self, _gate=gate, _up=self._up.map(change), _down=self._down.map(change))

    def _select(self, expert_ids: Sequence[int]) -> "ExpertWeights":
        """A copy that holds these experts, given by global id, in this order."""
        slots = torch.tensor([self.expert_ids.index(e) for e in expert_ids], dtype=torch.int64, device=self.device)
        return dataclasses.replace(self._map(lambda tensor: tensor[slots]), expert_ids=tuple(expert_ids))

    def to(self, device: torch.device | str) -> "ExpertWeights":
        """The same weights on `device`."""
        return self._map(lambda tensor: tensor.to(device=device))

    def dequantize(self) -> tuple[torch.Tensor | None, torch.Tensor, torch.Tensor]:
        """This shard's (gate, up, down) in fp32, without padding: [E, I, H], [E, I, H] and [E, H, I]."""
        own = slice(self._channels.start, self._channels.stop)
        gate = None if self._gate is None else self._gate.dequantize()[:, own]
        return gate, self._up.dequantize()[:, own], self._down.dequantize()[:, :, own]
