"""The experts modules of a transformers model: finding them, reading their weights, and emptying them."""

import dataclasses
import itertools
import re
from collections.abc import Sequence
from typing import Any

import torch

from ep_comm.checkpoints.linear import FLOATS
from ep_comm.data.errors import ArgumentError
from ep_comm.data.weights import Activation, ExpertWeights
from ep_comm.experts.torch_backend import activate

# What transformers' experts registry sets on every module that dispatches through it.
_FLAGS = ("has_gate", "has_bias", "is_transposed", "is_concatenated")
_PARAMETERS = {f"{stem}_proj{ending}" for stem in ("gate_up", "up", "down") for ending in ("", "_bias")}
_TOP_K_NAMES = ("num_experts_per_tok", "experts_per_token", "top_k_experts", "moe_topk", "moe_k")


def is_experts(module: object) -> bool:
    return all(hasattr(module, flag) for flag in _FLAGS)


def drop_weights(module: torch.nn.Module) -> None:
    """Leave meta tensors that are no parameters: they keep the shapes, and are neither loaded, moved nor saved."""
    for name, parameter in list(module.named_parameters(recurse=False)):
        delattr(module, name)
        setattr(module, name, torch.empty_like(parameter, device="meta"))


@dataclasses.dataclass(frozen=True)
class Shape:
    num_experts: int
    hidden_size: int
    top_k: int


@dataclasses.dataclass(frozen=True)
class ExpertsModule:
    name: str
    module: Any

    @classmethod
    def find(cls, model: torch.nn.Module) -> list["ExpertsModule"]:
        found = [cls(name, module) for name, module in model.named_modules() if is_experts(module)]
        if not found:
            raise ArgumentError(f"{type(model).__name__} has no experts that use the experts registry of transformers")
        for other in found:
            if other.shape != found[0].shape:
                raise ArgumentError(f"{other.name} has {other.shape}, but {found[0].name} has {found[0].shape}")
        return found

    @property
    def shape(self) -> Shape:
        module = self.module
        top_ks = [value for name in _TOP_K_NAMES if type(value := getattr(module.config, name, None)) is int]
        if not top_ks:
            raise ArgumentError(f"the config of {self.name} gives its top-k as none of {', '.join(_TOP_K_NAMES)}")
        return Shape(len(module.down_proj), module.down_proj.shape[2 if module.is_transposed else 1], top_ks[0])

    @property
    def layer(self) -> int:
        """Its number in a checkpoint."""
        match = re.search(r"(?:^|\.)layers\.(\d+)\.", self.name)
        if match is None:
            raise ArgumentError(f"{self.name} is not under 'layers.N', so it can't be found in a checkpoint")
        return int(match[1])

    def check_readable(self) -> None:
        if self.module.down_proj.is_meta:
            raise ArgumentError(f"{self.name} holds no weights; pass checkpoint= to say where they are")
        for name, tensor in self.module.named_parameters():
            if name not in _PARAMETERS or tensor.dtype not in FLOATS:
                raise ArgumentError(
                    f"{self.name}.{name} ({tensor.dtype}) is not a plain float projection; "
                    "for quantized experts, use load_without_experts and pass checkpoint="
                )
        self._activation()

    def read(self, expert_ids: Sequence[int], dtype: torch.dtype) -> ExpertWeights:
        """A copy of these experts."""
        module, ids = self.module, list(expert_ids)
        stem = "gate_up_proj" if module.has_gate else "up_proj"
        first, down = (getattr(module, name).detach()[ids] for name in (stem, "down_proj"))
        if module.is_transposed:
            first, down = first.mT, down.mT
        gate, up = self._split(first)
        biases = None
        if module.has_bias:
            gate_bias, up_bias = self._split(getattr(module, f"{stem}_bias").detach()[ids])
            biases = gate_bias, up_bias, module.down_proj_bias.detach()[ids]
        return ExpertWeights.from_tensors(
            gate, up, down, biases=biases, activation=self._activation(), expert_ids=ids, dtype=dtype
        )

    def _split(self, fused: torch.Tensor) -> tuple[torch.Tensor | None, torch.Tensor]:
        """Gate and up, from along dimension 1."""
        if not self.module.has_gate:
            return None, fused
        half = fused.shape[1] // 2
        return (fused[:, :half], fused[:, half:]) if self.module.is_concatenated else (fused[:, ::2], fused[:, 1::2])

    def _activation(self) -> Activation:
        """Found by trying the module's own function, because configs don't tell: gpt-oss calls its variant "silu"."""
        module = self.module
        values = torch.tensor([-300.0, -9.0, -2.7, -1.0, -0.3, 0.2, 0.8, 2.7, 6.0, 12.0, 300.0])
        probe = torch.cartesian_prod(values, values) if module.has_gate else values[:, None]
        expected = module._apply_gate(probe) if module.has_gate else module.act_fn(probe)

        def numbers(*names: str) -> list[float]:
            return [float(value) for name in names if isinstance(value := getattr(module, name, None), int | float)]

        limits, alphas = [None, *numbers("limit", "swiglu_limit")], [1.0, *numbers("alpha", "swiglu_alpha")]
        functions: Any = ("silu", "gelu", "gelu_tanh", "relu2")
        for candidate in itertools.starmap(Activation, itertools.product(functions, limits, alphas, (0.0, 1.0))):
            if torch.allclose(activate(*self._split(probe), candidate), expected, rtol=1e-4, atol=1e-4):
                return candidate
        raise ArgumentError(f"{self.name} has an activation that is no SwiGLU, GeGLU or squared ReLU known to ep_comm")
