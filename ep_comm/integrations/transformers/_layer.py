"""One converted layer, and `load_state_dict` for its experts, which are no parameters any more."""

import functools
from typing import Any

import torch

from ep_comm.data.errors import ArgumentError, Error
from ep_comm.data.quantized import describe
from ep_comm.data.weights import Activation
from ep_comm.experts import Experts
from ep_comm.integrations.transformers._guard import Guard, check_no_adapter_among
from ep_comm.integrations.transformers._modules import ExpertsModule
from ep_comm.integrations.transformers._shards import Shards
from ep_comm.layer.moe import MoE


class Layer:
    """New tensors may come in several calls. This rank's part of each is kept until the experts are whole."""

    def __init__(self, module: ExpertsModule, moe: MoE, activation: Activation, shards: Shards) -> None:
        self.module, self._activation, self._shards = module, activation, shards
        self._moe: MoE | None = moe
        self._arrived: dict[str, torch.Tensor] = {}
        self._failure = ""

    @property
    def moe(self) -> MoE:
        if self._moe is None:
            raise ArgumentError("the model's ExpertParallel is closed, and its experts are gone")
        return self._moe

    def follow(self, model: torch.nn.Module) -> None:
        """From now on, a change to the module's experts reaches ours or is refused."""
        self._guard = Guard(model, self.module)
        for role, path in self.module.paths.items():
            owner, name = self.module.owner(path)
            owner.register_load_state_dict_pre_hook(functools.partial(self._on_load, role, name))

    def check_weights(self) -> None:
        """Raises if the model's other weights may be newer than these experts."""
        self._guard.check()
        if self._failure:
            raise ArgumentError(f"the last load_state_dict failed: {self._failure}")
        if self._arrived:
            lacking = [path for role, path in self.module.paths.items() if role not in self._arrived]
            raise ArgumentError(
                f"load_state_dict gave {self.module.name} a part of its experts' new weights, which change only "
                f"together; load {' and '.join(lacking)} too"
            )

    def rebalance(self, table: list[list[int]]) -> None:
        # The tensors that have arrived were cut for the experts that this rank has now.
        self.check_weights()
        self.moe.rebalance(table)

    def close(self) -> None:
        self._moe, self._arrived = None, {}

    def _on_load(self, role: str, name: str, _: Any, state: dict[str, Any], prefix: str, *rest: Any) -> None:
        try:
            if role == "down":
                check_no_adapter_among(key.removeprefix(prefix) for key in state if key.startswith(prefix))
            if prefix + name in state:
                self._receive(role, state.pop(prefix + name))
        except Error as error:
            self._failure, self._arrived = f"{prefix}{name}: {error}", {}
            rest[-1].append(self._failure)  # torch raises these together, at the end

    def _receive(self, role: str, tensor: object) -> None:
        experts, shape = self.moe.experts, self.module.parameter(role).shape
        assert isinstance(experts, Experts)
        if not isinstance(tensor, torch.Tensor) or tensor.shape != shape or tensor.is_meta:
            raise ArgumentError(f"it must be a tensor of shape {list(shape)} with values, not {describe(tensor)}")
        own = self._shards.experts_of(experts.expert_ids)
        self._arrived[role] = self.module.select(role, tensor, own)
        if self._arrived.keys() == self.module.paths.keys():
            arrived, self._arrived = self._arrived, {}
            experts.update(self._shards.cut(self.module.record(arrived, own, self._activation, experts.dtype)))
            self._failure = ""
