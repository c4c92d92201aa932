"""The canonical weight record: every checkpoint reader produces it, and every backend repacks from it."""

import dataclasses
from collections.abc import Callable, Sequence

import torch

from ep_comm.data import in_memory
from ep_comm.data.activation import Activation as Activation
from ep_comm.data.activation import Function
from ep_comm.data.errors import ArgumentError
from ep_comm.data.in_memory import ByProjection
from ep_comm.data.projection import Projection as Projection
from ep_comm.data.projection import WeightElement as WeightElement
from ep_comm.data.quantized import GlobalScale


@dataclasses.dataclass(frozen=True, eq=False)
class ExpertWeights:
    """The experts of one layer that one rank holds, in slot order. Made by `load_experts` or `from_tensors`."""

    expert_ids: tuple[int, ...]
    gate: Projection | None
    up: Projection
    down: Projection
    activation: Activation
    dtype: torch.dtype
    """What the experts take and return."""
    channels: range
    """The stored intermediate channels that are this shard's. The rest are padding whose activation is zero."""
    format: str = "none"
    """The activation format that the checkpoint calls for."""
    global_scale: float | None = None
    """That format's global scale, reduced over all the layer's experts."""
    tp_rank: int = 0
    tp_size: int = 1
    hidden_global_scale: float | None = None
    """The checkpoint's global scale for the input of the down projection, for backends that quantize it statically."""
    parts: tuple["ExpertWeights", ...] = ()
    """If the experts are stored in different ways, a record for each way. The projections above then hold none."""

    def __post_init__(self) -> None:
        if self.tp_size > 1 and self.activation.output_norm_eps is not None:
            raise ArgumentError(
                f"tp_size must be 1, not {self.tp_size}: these experts have a norm on their output, which needs the "
                "sum over all their channels. Spread whole experts over the ranks instead"
            )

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
        gate_cap: float | None = None,
        up_cap: float | None = None,
        output_norm_eps: float | None = None,
        output_gain: torch.Tensor | None = None,
        gain_after_norm: bool = False,
        dtype: torch.dtype | None = None,
        format: str | None = None,
        global_scale: GlobalScale = None,
        intermediate_global_scale: float | torch.Tensor | None = None,
        tp_rank: int = 0,
        tp_size: int = 1,
    ) -> "ExpertWeights":
        """`gate` and `up` are [E, I, H] and `down` is [E, H, I], with half the last dimension if they have 4 bits.

        `scales`, `zeros`, `multipliers` and `biases` each hold (gate's, up's, down's), any of which may be None. Types
        and shapes tell how the weights are quantized. `expert_ids` names the E experts, 0 to E - 1 by default. With
        `tp_size`, the tensors are already that rank's shard. Tensors that need no conversion are shared, not copied.
        """
        if not isinstance(activation, Activation):
            gating = limit, alpha, up_offset, limit_after_activation, router_weight_on_input, gate_cap, up_cap
            activation = Activation(activation, *gating, output_norm_eps, gain_after_norm)
        activation = activation.checked(gate is not None)
        in_memory.check_tensor_parallel(tp_rank, tp_size)
        extras = {"scales": scales, "zeros": zeros, "multipliers": multipliers, "biases": biases}
        parts, dtype = in_memory.projections(gate, up, down, extras, dtype)
        parts["down"] = in_memory.with_output_gain(parts["down"], output_gain, activation.output_norm_eps is not None)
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
            in_memory.checked_intermediate_scale(intermediate_global_scale),
        )

    @staticmethod
    def combine(parts: Sequence["ExpertWeights"], expert_ids: Sequence[int]) -> "ExpertWeights":
        """The experts of records that differ only in how they are stored, in the order of `expert_ids`."""
        assert sorted(expert for part in parts for expert in part.expert_ids) == sorted(expert_ids)
        used = [part for part in parts if part.expert_ids] or [parts[0]]
        if len(used) == 1:
            return used[0] if used[0].expert_ids == tuple(expert_ids) else used[0].select(expert_ids)
        return dataclasses.replace(parts[0].select([]), expert_ids=tuple(expert_ids), parts=tuple(used))

    @property
    def device(self) -> torch.device:
        return self.up.values.device

    @property
    def hidden_size(self) -> int:
        return self.up.shape[2]

    def each_part(self, change: Callable[["ExpertWeights"], "ExpertWeights"]) -> "ExpertWeights":
        """Apply a function of records whose experts are all stored alike."""
        return self.combine([change(part) for part in self.parts], self.expert_ids) if self.parts else change(self)

    def map(self, change: Callable[[torch.Tensor], torch.Tensor]) -> "ExpertWeights":
        if self.parts:
            return self.each_part(lambda part: part.map(change))
        gate = None if self.gate is None else self.gate.map(change)
        return dataclasses.replace(self, gate=gate, up=self.up.map(change), down=self.down.map(change))

    def _slots_of(self, expert_ids: Sequence[int]) -> torch.Tensor:
        slots = {expert: slot for slot, expert in enumerate(self.expert_ids)}
        return torch.tensor([slots[expert] for expert in expert_ids], dtype=torch.int64, device=self.device)

    def select(self, expert_ids: Sequence[int]) -> "ExpertWeights":
        """A copy that holds these experts, given by global id, in this order."""
        if self.parts:
            parts = [part.select([e for e in expert_ids if e in part.expert_ids]) for part in self.parts]
            return self.combine(parts, expert_ids)
        slots = self._slots_of(expert_ids)
        return dataclasses.replace(self.map(lambda tensor: tensor[slots]), expert_ids=tuple(expert_ids))

    def to(self, device: torch.device | str) -> "ExpertWeights":
        """The same weights on `device`."""
        return self.map(lambda tensor: tensor.to(device=device))

    def dequantize(self) -> tuple[torch.Tensor | None, torch.Tensor, torch.Tensor]:
        """This shard's (gate, up, down) in fp32, without padding: [E, I, H], [E, I, H] and [E, H, I]."""
        if self.parts:
            order = self._slots_of([expert for part in self.parts for expert in part.expert_ids]).argsort()
            gates, ups, downs = zip(*(part.dequantize() for part in self.parts), strict=True)
            up, down = torch.cat(ups)[order], torch.cat(downs)[order]
            return None if self.gate is None else torch.cat(gates)[order], up, down
        own = slice(self.channels.start, self.channels.stop)
        gate = None if self.gate is None else self.gate.dequantize()[:, own]
        return gate, self.up.dequantize()[:, own], self.down.dequantize()[:, :, own]
