"""From the parameters that vLLM has loaded to `ExpertWeights`."""

from collections.abc import Mapping

import torch
from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts

from ep_comm.data.weights import ExpertWeights
from ep_comm.integrations.vllm._topology import local_experts
from ep_comm.integrations.vllm._whole.activations import arithmetic, is_interleaved
from ep_comm.integrations.vllm._whole.refusals import refusal
from ep_comm.integrations.vllm._whole.schemes import Scheme
from ep_kernels.numerics.sizes import round_up

_Pair = tuple[torch.Tensor | None, torch.Tensor | None]


def shard_size(layer: RoutedExperts, scheme: Scheme, channels: int) -> int:
    """Where equal shards would cut a scale's block, the loader is told to give each rank whole blocks."""
    moe, granule = layer.moe_config, scheme.granule
    if channels % granule == 0:
        return channels
    if moe.intermediate_size % granule:
        raise refusal(layer, f"its {moe.intermediate_size} channels are no whole number of blocks of {scheme.name}")
    # gpt-oss has a loader of its own, which cuts the biases in the same places.
    if moe.has_bias and not (scheme.name == "MXFP4" and type(layer).__name__ == "GptOssRoutedExperts"):
        raise refusal(
            layer,
            f"shards of {channels} channels cut the blocks of {scheme.name}, and vLLM can't then shard the biases; "
            "use --enable-expert-parallel",
        )
    moe.tp_shard_with_padding = True
    return round_up(channels, granule)


def read(layer: RoutedExperts, scheme: Scheme, stored: Mapping[str, torch.Tensor]) -> ExpertWeights:
    """A tensor-parallel shard is read as whole experts, since it is vLLM that adds the shards' results."""
    moe = layer.moe_config
    first = scheme.read(lambda name: stored[f"w13_{name}"])
    second = scheme.read(lambda name: stored[f"w2_{name}"])
    rows = first.values.shape[1]
    if is_interleaved(layer) and (first.scales is not None and first.scales.shape[1] != rows):
        raise refusal(layer, f"its gate and up alternate, so they share the scales of {scheme.name}")
    (gate, up), scales = _split(layer, first.values), _split(layer, first.scales)
    assert up is not None
    if scheme.is_integer and moe.tp_shard_with_padding:
        # The loader pads with zero bits, which as integers are no zero weights.
        loaded = max(0, moe.intermediate_size - moe.tp_rank * up.shape[1])
        for own in scales:
            if own is not None:
                own[:, loaded:] = 0
    return ExpertWeights.from_tensors(
        gate,
        up,
        second.values,
        expert_ids=local_experts(layer.expert_map, layer.global_num_experts),
        scales=(*scales, second.scales),
        zeros=(*_split(layer, first.zeros), second.zeros),
        multipliers=(*_split_multipliers(layer, first.multipliers), second.multipliers),
        biases=(*_split(layer, _bias(layer, "w13_bias")), _bias(layer, "w2_bias")),
        dtype=moe.in_dtype,
        format=scheme.format,
        **arithmetic(layer),
    )


def _split(layer: RoutedExperts, fused: torch.Tensor | None) -> _Pair:
    if fused is None or not layer.moe_config.is_act_and_mul:
        return None, fused
    half = fused.shape[1] // 2
    return (fused[:, 0::2], fused[:, 1::2]) if is_interleaved(layer) else (fused[:, :half], fused[:, half:])


def _split_multipliers(layer: RoutedExperts, fused: torch.Tensor | None) -> _Pair:
    if fused is None:
        return None, None
    fused = fused.view(len(fused), -1)
    return fused[:, 0] if layer.moe_config.is_act_and_mul else None, fused[:, -1]


def _bias(layer: RoutedExperts, name: str) -> torch.Tensor | None:
    """GPTQ's method makes biases whether or not the model has any."""
    if not layer.moe_config.has_bias and name not in layer._loaded_expert_biases:
        return None
    if (bias := getattr(layer, name, None)) is None:
        raise refusal(layer, f"its experts have biases, which {type(layer.quant_method).__name__} doesn't load")
    return bias.data
