"""The 4-bit GEMMs of `humming-kernels` at its own tile choice, as vLLM's indexed and grouped experts run them."""

import copy
import json
import math
import types
from typing import Any

import torch

from benchmarks.experts_problem import Case, Model, Step
from benchmarks.peers.vllm_shared import apply_arguments, expert_map, fused_projections, layer_config, vllm_version
from ep_comm.data.weights import ExpertWeights, Projection
from ep_kernels.numerics.sizes import round_up


def _layer(projection: Projection, dtype: torch.dtype) -> Any:
    from humming.layer import HummingLayer
    from humming.schema import HummingWeightSchema

    experts, outputs, inputs = projection.shape
    tensors = {
        "weight": projection.values.view(torch.int32),
        "weight_scale": projection.scales,
        "weight_scale_2": projection.multiplier,
        "bias": projection.bias,
    }
    if projection.element == "int4":
        dtypes = {"b_dtype": "uint4"}
    elif projection.multiplier is None:
        dtypes = {"b_dtype": "float4e2m1", "bs_dtype": "float8e8m0"}
        tensors["weight_scale"] = projection.scales.view(torch.float8_e8m0fnu)
    else:
        dtypes = {"b_dtype": "float4e2m1", "bs_dtype": "float8e4m3", "weight_scale_2_type": "tensor"}
    layer = HummingLayer(
        outputs,
        inputs,
        HummingWeightSchema(weight_scale_group_size=projection.block[1], **dtypes),
        # As in vLLM. Only the weights are padded: the kernel reads and writes rows of the true sizes.
        pad_n_to_multiple=256,
        pad_k_to_multiple=128,
        num_experts=experts,
        has_bias=projection.bias is not None,
        torch_dtype=dtype,
    )
    for name, tensor in tensors.items():
        if tensor is not None:
            setattr(layer, name, torch.nn.Parameter(tensor, requires_grad=False))
    layer.transform()
    return layer


def _quantization(first: Any, second: Any) -> Any:
    from vllm.model_executor.layers.quantization.utils.humming.moe import make_humming_moe_quant_config

    names = {"scale": "weight_scale", "gscale": "weight_scale_2", "bias": "bias"}
    tensors = {
        f"w{index}_{name}": getattr(layer, attribute, None)
        for index, layer in ((1, first), (2, second))
        for name, attribute in names.items()
    }
    configs = {"w13": first.humming_config, "w2": second.humming_config}
    return make_humming_moe_quant_config(None, str(first.humming_config.b_dtype), humming_configs=configs, **tensors)


def _one_tile(tiles: list[Any], picks: int) -> str:
    """The entry of Humming's table that serves `picks`. Given the whole table, it compiles every batch size's tile."""
    return json.dumps(next(tile for above, up_to, tile in tiles if above < picks <= up_to))


class Humming:
    def __init__(self, model: Model, weights: ExpertWeights) -> None:
        like = weights.up
        if like.element not in ("int4", "e2m1") or like.zeros is not None or like.group_index is not None:
            raise ValueError("the Humming peer takes symmetric int4, MXFP4 or NVFP4 weights")
        import humming
        from vllm.model_executor.layers.fused_moe.experts import fused_humming_moe
        from vllm.v1.worker import workspace

        self.versions = vllm_version() | {"humming-kernels": humming.__version__}
        self._model, self._expert_map = model, expert_map(model, weights.device)
        if not workspace.is_workspace_manager_initialized():
            # As in a server. Without it, the grouped experts set up their scratch space in every call.
            workspace.init_workspace_manager(weights.device)
        # It takes whole scale groups only.
        sizes = [round_up(size, like.block[1]) for size in (model.hidden, model.intermediate)]
        first, second = (_layer(projection, weights.dtype) for projection in fused_projections(weights, *sizes))
        self._weights = first.weight, second.weight
        configs = layer_config(model, weights, *sizes), _quantization(first, second)
        self._experts = {
            "indexed": fused_humming_moe.HummingIndexedExperts(*configs),
            "grouped": fused_humming_moe.HummingGroupedExperts(*configs),
        }
        for experts in self._experts.values():
            # vLLM sizes them for the Humming that it pins, and a newer one knows its own need.
            experts.locks = max(experts.locks, first.locks, key=len)

    def _step(self, experts: Any, case: Case) -> Step:
        from vllm.forward_context import override_forward_context

        picks = math.ceil(case.global_ids.numel() * self._model.local_experts / self._model.experts)
        experts = copy.copy(experts)
        experts.w13_tuning_config_str = _one_tile(experts.w13_tuning_config, picks)
        experts.w2_tuning_config_str = _one_tile(experts.w2_tuning_config, picks)
        arguments = apply_arguments(experts, *self._weights, self._expert_map, case)

        def run() -> torch.Tensor:
            with override_forward_context(types.SimpleNamespace(dp_metadata=None)):
                experts.apply(**arguments)
            return arguments["output"]

        return Step(run)

    def steps(self, case: Case) -> dict[str, Step]:
        return {name: self._step(experts, case) for name, experts in self._experts.items()}
