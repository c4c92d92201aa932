"""The weights to check recorded experts against."""

import os
from collections.abc import Callable, Mapping

from ep_comm.checkpoints import load_experts
from ep_comm.checkpoints.names import moe_layers
from ep_comm.data.errors import ArgumentError
from ep_comm.data.weights import ExpertWeights
from ep_comm.diff.recording import Call, Rank
from ep_comm.diff.report import Remarks

Model = str | os.PathLike[str] | ExpertWeights | Mapping[int, ExpertWeights]
"""A checkpoint, or weights in memory that hold all experts: the same for every layer, or by recorded layer."""
WeightsOf = Callable[[Call, Rank, Remarks], ExpertWeights | None]


def open_model(model: Model) -> WeightsOf:
    if isinstance(model, ExpertWeights | Mapping):
        in_memory = model

        def select(call: Call, rank: Rank, remarks: Remarks) -> ExpertWeights | None:
            if _is_unlike(rank, remarks):
                return None
            weights = in_memory if isinstance(in_memory, ExpertWeights) else in_memory.get(call.layer)
            if weights is None or (rank.info.tp_size or weights.tp_size) != weights.tp_size:
                remarks.note("weights", f"the experts of layer {call.layer} were not checked: no weights match them")
                return None
            return _checked(weights.select(rank.info.experts), rank)

        return select
    checkpoint = model
    layers = moe_layers(checkpoint)

    def load(call: Call, rank: Rank, remarks: Remarks) -> ExpertWeights | None:
        if _is_unlike(rank, remarks):
            return None
        info, layer = rank.info, call.layer
        if info.layer_from != "tag" or layer not in layers:
            if len(layers) == 1 and (layer == 0 or info.layer_from == "none"):
                layer = layers[0]
            elif info.layer_from == "order" and layer < len(layers):
                layer = layers[layer]
            else:
                advice = "tag each call with its layer's index in the model, or record with layers_per_step"
                remarks.note("weights", f"the experts of layer {layer} were not checked against the model: {advice}")
                return None
        picked = [expert for expert in rank.received["topk_ids"].unique().tolist() if expert in info.experts]
        shard = info.tp_rank or 0, info.tp_size or 1
        return _checked(load_experts(checkpoint, layer, picked, *shard, device="cpu"), rank)

    return load


def _is_unlike(rank: Rank, remarks: Remarks) -> bool:
    if reason := rank.info.unlike_model:
        remarks.note(("unlike", reason), f"the experts were not checked against the model: {reason}")
    return bool(reason)


def _checked(weights: ExpertWeights, rank: Rank) -> ExpertWeights:
    widths = [rank.width] + ([rank.input["x"].shape[1]] if rank.input else [])
    if not min(widths) // 2 < weights.hidden_size <= max(widths):
        raise ArgumentError(f"the model's hidden size is {weights.hidden_size}, but the recording's is {min(widths)}")
    return weights
