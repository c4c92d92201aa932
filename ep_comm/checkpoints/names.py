"""Where each model family keeps the experts of a layer."""

import dataclasses
import re

from ep_comm.checkpoints.linear import Linear
from ep_comm.checkpoints.store import Store
from ep_comm.data.errors import CheckpointError
from ep_comm.data.model.model_config import ModelConfig

_EXPERT_TENSOR = re.compile(r"((?:.*\.)?layers\.(\d+)\.(?:\w+\.)*?)(experts\.|(?:input|output)_linear\.)(.*)")
_NAMED = ("gate_proj", "up_proj", "down_proj")
# Draft heads and vision towers number their layers from 0 too, and Granite's shared MLP has an input_linear.
_NOT_ROUTED = re.compile(r"(^|\.)(mtp|visual|vision\w*|shared\w*)\.")


def find_linears(store: Store, config: ModelConfig, layer: int) -> dict[str, list[Linear]]:
    """For "gate" (if the model has one), "up" and "down": that projection of every expert of the layer."""
    prefix, endings = _find_layer(store, layer)
    if any(ending.startswith(("input_linear.", "output_linear.")) for ending in endings):
        return _fused(store, config, f"{prefix}input_linear", f"{prefix}output_linear")
    modules = [match for ending in endings if (match := re.match(r"experts\.(\d+)\.(\w+)\.", ending))]
    if not modules:
        return _fused(store, config, f"{prefix}experts.gate_up_proj", f"{prefix}experts.down_proj")
    last = max(modules, key=lambda match: int(match[1]))
    if int(last[1]) >= config.num_experts:
        raise CheckpointError(
            f"{store.listing}: has tensor {prefix}{last.string}, but {config.file} gives {config.num_experts} experts"
        )
    return _separate(store, config, f"{prefix}experts", {match[2] for match in modules})


def _find_layer(store: Store, layer: int) -> tuple[str, list[str]]:
    """The name of the layer's MoE block, and what follows it in the names of the experts' tensors."""
    blocks: dict[str, list[str]] = {}
    layers = set()
    for name in store.names:
        match = _EXPERT_TENSOR.fullmatch(name)
        if match and not _NOT_ROUTED.search(match[1]):
            layers.add(int(match[2]))
            if int(match[2]) == layer:
                blocks.setdefault(match[1], []).append(match[3] + match[4])
    if not blocks:
        others = f"the layers with experts are {sorted(layers)}" if layers else "no layer has any"
        raise CheckpointError(f"{store.listing}: layer {layer} has no tensor like layers.{layer}.*.experts.*; {others}")
    if len(blocks) > 1:
        raise CheckpointError(f"{store.listing}: layer {layer} has experts in several places: {', '.join(blocks)}")
    return blocks.popitem()


def _separate(store: Store, config: ModelConfig, prefix: str, seen: set[str]) -> dict[str, list[Linear]]:
    numbered = seen & {"w1", "w2", "w3"}
    modules = dict(zip(("gate", "up", "down"), ("w1", "w3", "w2") if numbered else _NAMED, strict=True))
    if modules["gate"] not in seen and config.activation.function == "relu2":
        del modules["gate"]
    shape = (config.intermediate_size, config.hidden_size)
    return {
        role: [
            Linear(store, f"{prefix}.{expert}.{module}", expert, (shape[1], shape[0]) if role == "down" else shape)
            for expert in range(config.num_experts)
        ]
        for role, module in modules.items()
    }


def _fused(store: Store, config: ModelConfig, gate_up_stem: str, down_stem: str) -> dict[str, list[Linear]]:
    experts, hidden, inner = config.num_experts, config.hidden_size, config.intermediate_size
    gate = Linear(store, gate_up_stem, 0, (inner, hidden), experts, half=0)
    down = Linear(store, down_stem, 0, (hidden, inner), experts)
    interleaved = config.is_gpt_oss or gate.has("blocks")
    transposed = False
    if gate.has("weight") and down.has("weight"):
        # Both shapes together can't be mistaken: that would need hidden == 2 * inner == inner.
        shapes = gate.tensor("weight").shape, down.tensor("weight").shape
        transposed = config.is_gpt_oss or shapes == ((experts, hidden, 2 * inner), (experts, inner, hidden))
    first = {"gate": gate, "up": dataclasses.replace(gate, half=1), "down": down}
    if config.activation.function == "relu2" and not gate.has("weight"):
        first = {"up": Linear(store, gate_up_stem.replace("gate_up_", "up_"), 0, gate.shape, experts), "down": down}
    return {
        role: [
            dataclasses.replace(linear, expert=e, interleaved=interleaved, transposed=transposed)
            for e in range(experts)
        ]
        for role, linear in first.items()
    }
