"""The canonical weight record: every checkpoint reader produces it, and every backend repacks from it."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Literal

import torch

from ep_comm.data import in_memory
from ep_comm.data.in_memory import ByProjection
from ep_comm.data.projection import Projection as Projection
from ep_comm.data.projection import WeightElement as WeightElement
from ep_comm.data.quantized import GlobalScale

Function = Literal["silu", "gelu", "gelu_tanh", "relu2"]


@dataclasses.dataclass(frozen=True)
class Activation:
    """hidden = f(min(gate, limit)) * (clamp(up, -limit, limit) + up_offset), or f(up) for experts with no gate.

    "silu" is g * sigmoid(alpha * g).
    """

    function: Function = "silu"
    limit: float | None = None
    alpha: float = 1.0
    up_offset: float = 0.0
    limit_after_function: bool = False
    """The first factor is min(f(gate), limit), as in Ling."""
    router_weight_on_input: bool = False
    """A pick adds expert(w * x), as in Llama-4, and not w * expert(x)."""


@dataclasses.dataclass(frozen=True, eq=False)
class ExpertWeights:
    """The experts of one layer that one rank holds, in slot order. Made by `load_experts` or `from_tensors`."""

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
    _parts: tuple["ExpertWeights", ...] = ()
    """If the experts are stored in different ways, a record for each way. The projections above then hold none."""

    @classmethod
    def from_tensors(
        cls,
        gate: torch.Tensor | None,
        up: torch.Tensor,
        down: torch.Tensor,
        *,
        expert_ids: Sequence[int] | None = None,
        scales: ByProjection = None,
        zeros: ByProjection = None,
        multipliers: ByProjection = None,
        biases: ByProjection = None,
        activation: Function | Activation = "silu",
        limit: float | None = None,
        alpha: float = 1.0,
        up_offset: float = 0.0,
        limit_after_activation: bool = False,
        router_weight_on_input: bool = False,
        dtype: torch.dtype | None = None,
        format: str | None = None,
        global_scale: GlobalScale = None,
        tp_rank: int = 0,
        tp_size: int = 1,
    ) -> "ExpertWeights":
        """`gate` and `up` are [E, I, H] and `down` is [E, H, I], with half the last dimension if they have 4 bits.

        `scales`, `zeros`, `multipliers` and `biases` each hold (gate's, up's, down's), any of which may be None. Types
        and shapes tell how the weights are quantized. `expert_ids` names the E experts, 0 to E - 1 by default. With
        `tp_size`, the tensors are already that rank's shard. Tensors that need no conversion are shared, not copied.
        """
        if not isinstance(activation, Activation):
            in_memory.check_activation(activation, gate is not None, limit, alpha, up_offset)
            numbers = None if limit is None else float(limit), float(alpha), float(up_offset)
            activation = Activation(activation, *numbers, bool(limit_after_activation), bool(router_weight_on_input))
        in_memory.check_tensor_parallel(tp_rank, tp_size)
        extras = {"scales": scales, "zeros": zeros, "multipliers": multipliers, "biases": biases}
        parts, dtype = in_memory.projections(gate, up, down, extras, dtype)
        if tp_rank:
            parts["down"] = dataclasses.replace(parts["down"], bias=None)
        return cls(
            in_memory.checked_ids(expert_ids, len(up)),
            parts.get("gate"),
            parts["up"],
            parts["down"],
            activation,
            dtype,
            range(up.shape[1]),
            *in_memory.choose_format(parts["up"], format, global_scale),
            tp_rank,
            tp_size,
        )

    @staticmethod
    def _combine(parts: Sequence["ExpertWeights"], expert_ids: Sequence[int]) -> "ExpertWeights":
        """The experts of records that differ only in how they are stored, in the order of `expert_ids`."""
        assert sorted(expert for part in parts for expert in part.expert_ids) == sorted(expert_ids)
        used = [part for part in parts if part.expert_ids] or [parts[0]]
        if len(used) == 1:
            return used[0] if used[0].expert_ids == tuple(expert_ids) else used[0]._select(expert_ids)
        return dataclasses.replace(parts[0]._select([]), expert_ids=tuple(expert_ids), _parts=tuple(used))

    @property
    def device(self) -> torch.device:
        return self._up.values.device

    @property
    def hidden_size(self) -> int:
        return self._up.shape[2]

    def _each(self, change: Callable[["ExpertWeights"], "ExpertWeights"]) -> "ExpertWeights":
        """Apply a function of records whose experts are all stored alike."""
        return self._combine([change(part) for part in self._parts], self.expert_ids) if self._parts else change(self)

    def _map(self, change: Callable[[torch.Tensor], torch.Tensor]) -> "ExpertWeights":
        if self._parts:
            return self._each(lambda part: part._map(change))
        gate = None if self._gate is None else self._gate.map(change)
        return dataclasses.replace(self, _gate=gate, _up=self._up.map(change), _down=self._down.map(change))

    def _slots_of(self, expert_ids: Sequence[int]) -> torch.Tensor:
        slots = {expert: slot for slot, expert in enumerate(self.expert_ids)}
        return torch.tensor([slots[expert] for expert in expert_ids], dtype=torch.int64, device=self.device)

    def _select(self, expert_ids: Sequence[int]) -> "ExpertWeights":
        """A copy that holds these experts, given by global id, in this order."""
        if self._parts:
            parts = [part._select([e for e in expert_ids if e in part.expert_ids]) for part in self._parts]
            return self._combine(parts, expert_ids)
        slots = self._slots_of(expert_ids)
        return dataclasses.replace(self._map(lambda tensor: tensor[slots]), expert_ids=tuple(expert_ids))

    def to(self, device: torch.device | str) -> "ExpertWeights":
        """The same weights on `device`."""
        return self._map(lambda tensor: tensor.to(device=device))

    def dequantize(self) -> tuple[torch.Tensor | None, torch.Tensor, torch.Tensor]:
        """This shard's (gate, up, down) in fp32, without padding: [E, I, H], [E, I, H] and [E, H, I]."""
        if self._parts:
            order = self._slots_of([expert for part in self._parts for expert in part.expert_ids]).argsort()
            gates, ups, downs = zip(*(part.dequantize() for part in self._parts), strict=True)
            up, down = torch.cat(ups)[order], torch.cat(downs)[order]
            return None if self._gate is None else torch.cat(gates)[order], up, down
        own = slice(self._channels.start, self._channels.stop)
        gate = None if self._gate is None else self._gate.dequantize()[:, own]
        return gate, self._up.dequantize()[:, own], self._down.dequantize()[:, :, own]
