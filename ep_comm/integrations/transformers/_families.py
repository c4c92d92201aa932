"""The families whose experts are not of the usual kind, and finding the experts of any model."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from ep_comm.data.activation import Activation
from ep_comm.data.errors import ArgumentError
from ep_comm.integrations.transformers._modules import ExpertsModule, Run


class _Family(ExpertsModule):
    class_name: str

    @classmethod
    def recognizes(cls, module: torch.nn.Module) -> bool:
        """Not once transformers has moved the family to the usual kind, as it has Aria by 5.27."""
        is_named = any(base.__name__ == cls.class_name for base in type(module).__mro__)
        return is_named and not ExpertsModule.recognizes(module)


class _Llama4(_Family):
    """Its experts get every token, already weighted, so the whole block is replaced."""

    class_name = "Llama4TextMoe"
    router_weight_on_input = True
    paths: Mapping[str, str] = {"gate_up": "experts.gate_up_proj", "down": "experts.down_proj"}

    def by_expert(self, role: str, tensor: torch.Tensor) -> torch.Tensor:
        return tensor.mT

    def function(self) -> Callable[[torch.Tensor], torch.Tensor]:
        return self.module.experts.act_fn

    def forward(self, run: Run, hidden_states: torch.Tensor) -> Any:  # type: ignore[override]
        x = hidden_states.reshape(-1, hidden_states.shape[-1])
        scores, logits = self.module.router(x)
        ids = logits.topk(self.module.top_k).indices
        return self.module.shared_expert(x) + run(x, ids, scores.gather(1, ids)), logits

    def run_own(self, x: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
        alone = {path: self.parameter(role)[int(ids[0, 0])][None] for role, path in self.paths.items()}
        with self.shadowed({**alone, "router": lambda _: (weights[:, :1], None), "shared_expert": torch.zeros_like}):
            return self.module.forward(x)[0]


class _Aria(_Family):
    class_name = "AriaExperts"
    paths: Mapping[str, str] = {"gate_up": "fc1.weight", "down": "fc2.weight"}

    def by_expert(self, role: str, tensor: torch.Tensor) -> torch.Tensor:
        return tensor.mT

    def forward(self, run: Run, hidden_states: torch.Tensor, router_logits: torch.Tensor) -> Any:  # type: ignore[override]
        return run(hidden_states, *self.module.route_tokens_to_experts(router_logits))

    def run_own(self, x: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
        with self.shadowed({"route_tokens_to_experts": lambda _: (ids, weights)}):
            return self.module.forward(x, None)


class _Dbrx(_Family):
    """Each parameter is [experts * channels, hidden]."""

    class_name = "DbrxExperts"
    paths: Mapping[str, str] = {"gate": "mlp.w1", "up": "mlp.v1", "down": "mlp.w2"}

    def by_expert(self, role: str, tensor: torch.Tensor) -> torch.Tensor:
        stack = tensor.view(self.module.num_experts, -1, tensor.shape[-1])
        return stack.mT if role == "down" else stack

    def stand_in(self, role: str, pool: Callable[[Sequence[int]], torch.Tensor]) -> torch.Tensor:
        return pool(self.by_expert("up", self.parameter(role)).shape)

    def function(self) -> Callable[[torch.Tensor], torch.Tensor]:
        return self.module.mlp.activation_fn

    def forward(
        self, run: Run, hidden_states: torch.Tensor, top_k_index: torch.Tensor, top_k_weights: torch.Tensor
    ) -> Any:
        return run(hidden_states.flatten(0, -2), top_k_index, top_k_weights).view(hidden_states.shape)

    def run_own(self, x: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
        return self.module.forward(x[None], ids, weights)[0]


class _JetMoe(_Family):
    """Its router returns tokens sorted by expert, so the whole block is replaced. Its attention experts stay."""

    class_name = "JetMoeMoE"
    paths: Mapping[str, str] = {"gate_up": "input_linear.weight", "down": "output_linear.weight"}

    def function(self) -> Callable[[torch.Tensor], torch.Tensor]:
        return self.module.activation

    def forward(self, run: Run, layer_input: torch.Tensor) -> Any:  # type: ignore[override]
        x = layer_input.flatten(0, -2)
        logits, ids = self.module.router(x)[-1].topk(self.module.router.top_k)
        return run(x, ids, logits.softmax(dim=1).to(x.dtype)).view(layer_input.shape) + self.module.bias

    def run_own(self, x: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
        counts = ids[:, 0].bincount(minlength=self.shape.num_experts).tolist()
        routing = None, torch.arange(len(x), device=x.device), weights[:, 0], counts, None
        with self.shadowed({"router": lambda _: routing, "bias": 0}):
            return self.module.forward(x[None])[0]


class _Normed(ExpertsModule):
    """A norm follows each expert. Muse Spark's experts share a gain, stored less 1, that comes before it. Ergo's each
    have one that comes after it. The probe refuses any other kind.
    """

    @classmethod
    def recognizes(cls, module: torch.nn.Module) -> bool:
        norm = getattr(module, "post_expert_norm", None)
        return hasattr(norm, "weight") and hasattr(norm, "eps") and super().recognizes(module)

    @property
    def paths(self) -> Mapping[str, str]:
        return {**super().paths, "gain": "post_expert_norm.weight"}

    def by_expert(self, role: str, tensor: torch.Tensor) -> torch.Tensor:
        if role == "gain" and tensor.dim() == 1:
            return (tensor.float() + 1).expand(self.shape.num_experts, -1)
        return super().by_expert(role, tensor)

    def stand_in(self, role: str, pool: Callable[[Sequence[int]], torch.Tensor]) -> torch.Tensor:
        shape = self.parameter(role).shape
        return pool((1, *shape))[0] if len(shape) == 1 else super().stand_in(role, pool)

    def activation(self) -> Activation:
        eps, comes_after = self.module.post_expert_norm.eps, self.parameter("gain").dim() == 2
        return dataclasses.replace(super().activation(), output_norm_eps=eps, gain_after_norm=comes_after)


_KINDS = (_Llama4, _Aria, _Dbrx, _JetMoe, _Normed, ExpertsModule)


def recognize(name: str, module: torch.nn.Module, config: Any = None) -> ExpertsModule | None:
    return next((kind(name, module, config) for kind in _KINDS if kind.recognizes(module)), None)


def find_experts(model: torch.nn.Module) -> list[ExpertsModule]:
    """In the order in which the model runs them."""

    def within(name: str, module: torch.nn.Module, config: Any) -> list[ExpertsModule]:
        # PEFT's wrappers show the attributes of what they wrap.
        if not hasattr(module, "base_layer") and (experts := recognize(name, module, config)):
            return [experts]
        config = getattr(module, "config", config)
        children = [(f"{name}.{key}".lstrip("."), child) for key, child in module.named_children()]
        return [experts for path, child in children for experts in within(path, child, config)]

    found = list({id(experts.module): experts for experts in within("", model, None)}.values())
    if not found:
        raise ArgumentError(f"{type(model).__name__} has no experts that ep_comm knows how to take over")
    for other in found:
        other.check_unadapted()
        if other.shape != found[0].shape:
            raise ArgumentError(f"{other.name} has {other.shape}, but {found[0].name} has {found[0].shape}")
    return found
