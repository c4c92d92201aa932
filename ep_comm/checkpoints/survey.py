"""What a checkpoint's experts are, from its headers. The loader itself runs, on meta tensors."""

import dataclasses
from collections.abc import Hashable

import torch

from ep_comm.checkpoints.loader import Checkpoint
from ep_comm.checkpoints.names import StoredLayer
from ep_comm.data.weights import ExpertWeights, Projection

_META = torch.device("meta")
_FLOAT_NAMES = {torch.bfloat16: "bf16", torch.float16: "fp16", torch.float32: "fp32"}


@dataclasses.dataclass(frozen=True)
class LayerSurvey:
    weights: dict[str, int]
    """How many experts are held in each way."""
    format: str
    expert_bytes: list[tuple[int, ...]]
    """For each expert, the size of each of its shards."""


class Survey:
    def __init__(self, checkpoint: Checkpoint, tp_size: int) -> None:
        self._checkpoint, self._tp_size = checkpoint, tp_size
        self._measured: dict[Hashable, tuple[str, tuple[int, ...]]] = {}

    def layer(self, layer: int) -> LayerSurvey:
        """Raises what loading would, unless it takes a tensor's values to see it."""
        stored = StoredLayer(self._checkpoint.store, self._checkpoint.config, layer)
        signatures = [self._signature(stored, expert) for expert in range(stored.num_experts)]
        samples = {signature: expert for expert, signature in enumerate(signatures)}
        format = self._load(layer, list(samples.values()), 0).format
        for signature in samples.keys() - self._measured.keys():
            shards = [self._load(layer, [samples[signature]], rank) for rank in range(self._tp_size)]
            self._measured[signature] = _describe(shards[0]), tuple(map(_size, shards))
        kinds = [self._measured[signature][0] for signature in signatures]
        counts = {kind: kinds.count(kind) for kind in dict.fromkeys(kinds)}
        return LayerSurvey(counts, format, [self._measured[signature][1] for signature in signatures])

    def _load(self, layer: int, experts: list[int], tp_rank: int) -> ExpertWeights:
        return self._checkpoint.load(layer, experts, tp_rank, self._tp_size, _META, None)

    def _signature(self, stored: StoredLayer, expert: int) -> Hashable:
        """Equal for experts that load alike."""
        signature: list[Hashable] = []
        for linear in (stored.linear(role, expert) for role in stored.roles):
            tensors = {ending: linear.store.tensor(linear.stem + ending) for ending in sorted(linear.endings)}
            signature += [self._checkpoint.schemes.convention(linear), linear.shape]
            signature += [(ending, tensor.dtype, tensor.shape) for ending, tensor in tensors.items()]
        return tuple(signature)


def _projections(weights: ExpertWeights) -> dict[str, Projection]:
    named = {"gate": weights.gate, "up": weights.up, "down": weights.down}
    return {role: projection for role, projection in named.items() if projection is not None}


def _size(weights: ExpertWeights) -> int:
    return sum(
        tensor.nbytes for projection in _projections(weights).values() for tensor in projection.tensors().values()
    )


def _describe(weights: ExpertWeights) -> str:
    names = {role: _name(projection) for role, projection in _projections(weights).items()}
    if len(set(names.values())) == 1:
        return names["up"]
    return ", ".join(f"{role} {name}" for role, name in names.items())


def _name(projection: Projection) -> str:
    """The record's blocks are left out, since a shard's may be smaller than the file's."""
    has_exponents = projection.scales is not None and projection.scales.dtype == torch.uint8
    if projection.element == "float":
        return _FLOAT_NAMES[projection.values.dtype]
    if projection.element == "e2m1":
        return "mxfp4" if has_exponents else "nvfp4"
    if projection.element != "e4m3":
        return projection.element
    if projection.scales is None:
        return "fp8_tensor"
    return "mxfp8" if has_exponents else "fp8_block" if projection.block[1] else "fp8_channel"
