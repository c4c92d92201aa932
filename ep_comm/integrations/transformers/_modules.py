"""An experts module of a transformers model: reading its weights, running it, emptying it and taking its place."""

import contextlib
import copy
import dataclasses
import functools
import itertools
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch

from ep_comm.checkpoints.linear import FLOATS
from ep_comm.checkpoints.names import locate
from ep_comm.data.errors import ArgumentError
from ep_comm.data.model.model_config import TOP_K_KEYS
from ep_comm.data.weights import Activation, ExpertWeights
from ep_comm.experts.torch_backend import activate
from ep_comm.integrations.transformers._library import is_stock_implementation

Run = Callable[[torch.Tensor, torch.Tensor, torch.Tensor], torch.Tensor]
"""From hidden states, expert ids and router weights to the weighted sum of the experts."""
Tensors = Mapping[str, torch.Tensor]

# What the experts registry of transformers sets on every module that dispatches through it.
_FLAGS = ("has_gate", "has_bias", "is_transposed", "is_concatenated")
_CONVERTED = "_ep_comm_converted"
MERGE_FIRST = (
    "which ep_comm's experts would ignore; merge it into the weights before expert_parallel, "
    "with PEFT's merge_and_unload()"
)


@dataclasses.dataclass(frozen=True)
class Shape:
    num_experts: int
    hidden_size: int
    zero_experts: int


class Placeholder(torch.Tensor):
    """torch counts no write through `data`, which is how trainers often push weights. This one does."""

    @property
    def data(self) -> torch.Tensor:
        return self.detach()

    @data.setter
    def data(self, _: torch.Tensor) -> None:
        self.zero_()


class ExpertsModule:
    """The usual kind: `gate_up_proj` and `down_proj` for all experts, and a forward that takes ids and weights."""

    router_weight_on_input = False

    def __init__(self, name: str, module: Any, config: Any) -> None:
        self.name, self.module, self._config = name, module, getattr(module, "config", config)

    @classmethod
    def recognizes(cls, module: torch.nn.Module) -> bool:
        stacks = [getattr(module, name, None) for name in ("gate_up_proj", "down_proj")]
        is_stacked = all(isinstance(stack, torch.Tensor) and stack.dim() == 3 for stack in stacks)
        return is_stacked or all(hasattr(module, flag) for flag in _FLAGS)

    # What other kinds override.

    @property
    def paths(self) -> Mapping[str, str]:
        """Where the parameters are. Their roles are gate_up, or gate and up, or only up; down; and "_bias" of these."""
        roles = ["gate_up" if self._has_gate else "up", "down"]
        biases = {f"{role}_bias": f"{role}_proj_bias" for role in roles if getattr(self.module, "has_bias", False)}
        return {role: f"{role}_proj" for role in roles} | biases

    def by_expert(self, role: str, tensor: torch.Tensor) -> torch.Tensor:
        """A view of a parameter as [experts, outputs, inputs], or of a bias as [experts, outputs]."""
        is_transposed = getattr(self.module, "is_transposed", None)
        if is_transposed is None:
            is_transposed = self.parameter("gate_up").shape[1] != 2 * self.parameter("down").shape[2]
        return tensor.mT if is_transposed and tensor.dim() == 3 else tensor

    def stand_in(self, role: str, pool: Callable[[Sequence[int]], torch.Tensor]) -> torch.Tensor:
        """Random floats for a parameter, which may be packed. `pool` gives a tensor of any shape, experts first."""
        parameter = self.parameter(role)
        packing = 2 if parameter.dtype == torch.int8 else 1
        return pool((*parameter.shape[:-1], parameter.shape[-1] * packing))

    def function(self) -> Callable[[torch.Tensor], torch.Tensor]:
        return getattr(self.module, "act_fn", torch.nn.functional.silu)

    def forward(
        self, run: Run, hidden_states: torch.Tensor, top_k_index: torch.Tensor, top_k_weights: torch.Tensor
    ) -> Any:
        """What takes the place of the module's forward."""
        return run(hidden_states, top_k_index, top_k_weights)

    def run_own(self, x: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
        """The module's own code, as a `Run`. All picks of all tokens name one expert."""
        return self.module.forward(x, ids, weights)

    # The same for all kinds.

    @property
    def is_converted(self) -> bool:
        return hasattr(self.module, _CONVERTED)

    @property
    def shape(self) -> Shape:
        experts, hidden, _ = self.by_expert("down", self.parameter("down")).shape
        return Shape(experts, hidden, getattr(self.module, "zero_expert_num", 0))

    @property
    def top_k(self) -> int:
        """The largest of any layer."""
        for config, key in itertools.product((self._config, getattr(self._config, "ffn_config", None)), TOP_K_KEYS):
            if type(value := getattr(config, key, None)) in (int, list):
                return max(value) if isinstance(value, list) else value  # type: ignore[return-value]
        raise ArgumentError(f"the config of {self.name} gives its top-k as none of {', '.join(TOP_K_KEYS)}")

    @property
    def layer(self) -> int:
        """Its number in a checkpoint."""
        if (place := locate(f"{self.name}.")) is None:
            raise ArgumentError(f"{self.name} is not in a layer of the text model, so no checkpoint gives its experts")
        return place[0].layer

    def owner(self, path: str) -> tuple[Any, str]:
        """The module that holds the attribute at `path`, and its name there."""
        parent, _, name = path.rpartition(".")
        return self.module.get_submodule(parent), name

    def parameter(self, role: str) -> torch.Tensor:
        return getattr(*self.owner(self.paths[role]))

    def check_unadapted(self) -> None:
        """PEFT and torch's parametrizations change the weights on their way into a forward that we would replace."""
        for path in self.paths.values():
            owner, name = self.owner(path)
            wrapped = hasattr(owner, "base_layer") or re.search(r"\.base_layer(\.|$)", self.name)
            if wrapped or torch.nn.utils.parametrize.is_parametrized(owner, name):
                raise ArgumentError(f"{self.name}.{path} has a LoRA or another adapter, {MERGE_FIRST}")

    def check_readable(self) -> None:
        if self.parameter("down").is_meta:
            raise ArgumentError(f"{self.name} holds no weights; pass checkpoint= to say where they are")
        for prefix, owner in self._owners().items():
            for name, tensor in owner.named_parameters(prefix):
                if name not in self.paths.values() or tensor.dtype not in FLOATS:
                    raise ArgumentError(
                        f"{self.name}.{name} ({tensor.dtype}) is not a plain float projection; "
                        "for quantized experts, use load_without_experts and pass checkpoint="
                    )

    def select(self, role: str, tensor: torch.Tensor, expert_ids: Sequence[int]) -> torch.Tensor:
        """A copy of these experts' part of a tensor that is shaped like the parameter."""
        return self.by_expert(role, tensor.detach())[list(expert_ids)]

    def record(
        self, selected: Tensors, expert_ids: Sequence[int], activation: Activation, dtype: torch.dtype
    ) -> ExpertWeights:
        """From what `select` gave for each role."""
        parts: dict[str, Any] = {r: t.float() if t.dtype == torch.float64 else t for r, t in selected.items()}
        for ending in ("", "_bias"):
            if f"gate_up{ending}" in parts:
                parts[f"gate{ending}"], parts[f"up{ending}"] = self._split(parts[f"gate_up{ending}"])
        gate, up, down = parts.get("gate"), parts["up"], parts["down"]
        biases = parts.get("gate_bias"), parts.get("up_bias"), parts.get("down_bias")
        extras: dict[str, Any] = {"biases": biases, "output_gain": parts.get("gain")}
        return ExpertWeights.from_tensors(
            gate, up, down, expert_ids=expert_ids, activation=activation, dtype=dtype, **extras
        )

    def read(self, expert_ids: Sequence[int], activation: Activation, dtype: torch.dtype) -> ExpertWeights:
        selected = {role: self.select(role, self.parameter(role), expert_ids) for role in self.paths}
        return self.record(selected, expert_ids, activation, dtype)

    def activation(self) -> Activation:
        """Found by trying the module's own function, because configs don't tell: gpt-oss calls its variant "silu"."""
        module = self.module
        values = torch.tensor([-300.0, -9.0, -2.7, -1.0, -0.3, 0.2, 0.8, 2.7, 6.0, 12.0, 300.0], device="cpu")
        gate, up = self._split(probe := torch.cartesian_prod(values, values) if self._has_gate else values[:, None])
        if gate is None:
            expected = self.function()(up)
        else:
            expected = module._apply_gate(probe) if hasattr(module, "_apply_gate") else self.function()(gate) * up

        def numbers(pattern: str) -> list[float]:
            named = (v for part in module.modules() for name, v in vars(part).items() if re.search(pattern, name))
            return [float(value) for value in named if type(value) in (int, float) and 0 < value < float("inf")]

        functions: Any = ("silu", "gelu", "gelu_tanh", "relu2")
        choices = (False, True), functions, [None, *numbers("limit|clamp")], [1.0, *numbers("alpha")], (0.0, 1.0)
        caps = [None, *numbers("cap$|situ")]
        for gate_cap, up_cap, after, function, limit, alpha, offset in itertools.product(caps, caps, *choices):
            candidate = Activation(function, limit, alpha, offset, after, gate_cap=gate_cap, up_cap=up_cap)
            if torch.allclose(activate(gate, up, candidate), expected, rtol=1e-5, atol=1e-4):
                return dataclasses.replace(candidate, router_weight_on_input=self.router_weight_on_input)
        raise ArgumentError(f"{self.name} has an activation that is no SwiGLU, GeGLU or squared ReLU known to ep_comm")

    def buffers(self) -> dict[str, torch.Tensor]:
        return {
            name: tensor for prefix, owner in self._owners().items() for name, tensor in owner.named_buffers(prefix)
        }

    @contextlib.contextmanager
    def shadowed(self, attributes: Mapping[str, Any]) -> Iterator[None]:
        """For a while, the module's code sees these attributes, and takes its plain path."""
        config = getattr(self.module, "config", None)
        # Those of transformers compute what the module's own code does, but not in fp64, or not on every device.
        if is_stock_implementation(getattr(config, "_experts_implementation", None)):
            plain: Any = copy.copy(config)
            plain._experts_implementation_internal = "eager"
            attributes = {"config": plain, **attributes}
        with contextlib.ExitStack() as undo:
            for (owner, name), value in [(self.owner(path), value) for path, value in attributes.items()]:
                own = vars(owner)  # what is here hides a parameter, a buffer, a submodule or a method
                undo.callback(*((own.__setitem__, name, own[name]) if name in own else (own.pop, name)))
                own[name] = value
            yield

    def drop_weights(self) -> None:
        """Leave meta tensors that are no parameters: they keep the shapes, and are neither loaded, moved nor saved."""
        for owner in self._owners().values():
            for name, parameter in list(owner.named_parameters(recurse=False)):
                delattr(owner, name)
                setattr(owner, name, torch.empty_like(parameter, device="meta").as_subclass(Placeholder))

    def take_over(self, run: Run) -> None:
        # accelerate's hooks move the inputs, and then call what the forward was.
        name = "_old_forward" if hasattr(self.module, "_old_forward") else "forward"
        setattr(self.module, name, functools.partial(self.forward, run))
        setattr(self.module, _CONVERTED, True)

    @property
    def _has_gate(self) -> bool:
        return getattr(self.module, "has_gate", True)

    def _owners(self) -> dict[str, torch.nn.Module]:
        return {path.rpartition(".")[0]: self.owner(path)[0] for path in self.paths.values()}

    def _split(self, fused: torch.Tensor) -> tuple[torch.Tensor | None, torch.Tensor]:
        """Gate and up, from along dimension 1."""
        if not self._has_gate:
            return None, fused
        half = fused.shape[1] // 2
        is_concatenated = getattr(self.module, "is_concatenated", True)
        return (fused[:, :half], fused[:, half:]) if is_concatenated else (fused[:, ::2], fused[:, 1::2])
