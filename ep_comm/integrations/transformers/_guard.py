"""Notices what is done to a module's experts after they were taken over, since none of it would reach ours.

The module then holds placeholders, which PEFT skips with at most a warning.
"""

import re
from collections.abc import Iterable

import torch

from ep_comm.data.errors import ArgumentError
from ep_comm.integrations.transformers._modules import MERGE_FIRST, ExpertsModule
from ep_kernels.runtime.torch_private import write_count

_OF_AN_ADAPTER = re.compile(r"(^|\.)(lora_\w+|base_layer|parametrizations)(\.|$)")


def check_no_adapter_among(names: Iterable[str]) -> None:
    """`names` are those of a state dict's tensors under the experts."""
    for name in filter(_OF_AN_ADAPTER.search, names):
        raise ArgumentError(f"{name} is of a LoRA or another adapter, {MERGE_FIRST}")


class Guard:
    def __init__(self, model: torch.nn.Module, module: ExpertsModule) -> None:
        steps = module.name.split(".")
        self._module, self._above = module, [model.get_submodule(".".join(steps[:n])) for n in range(len(steps))]
        self._placeholders = {
            role: (module.parameter(role), write_count(module.parameter(role))) for role in module.paths
        }

    def check(self) -> None:
        module = self._module
        for role, (placeholder, writes) in self._placeholders.items():
            if (
                getattr(*module.owner(module.paths[role]), None) is not placeholder
                or write_count(placeholder) != writes
            ):
                raise ArgumentError(
                    f"{module.name}.{module.paths[role]} was changed after expert_parallel, which ep_comm's experts "
                    "would ignore; give them new weights with load_state_dict"
                )
        for owner in self._above:
            for adapter, config in (vars(owner).get("peft_config") or {}).items():
                for target in getattr(config, "target_parameters", None) or ():
                    if any(f".{module.name}.{path}".endswith(f".{target}") for path in module.paths.values()):
                        raise ArgumentError(f"{module.name} has a LoRA, {adapter!r} on {target}, {MERGE_FIRST}")
