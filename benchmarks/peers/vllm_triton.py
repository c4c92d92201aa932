"""vLLM's `TritonExperts`, in bf16 and block fp8, at the best of the tile configurations that vLLM ships."""

import functools
import json
from pathlib import Path
from typing import Any

import torch

from benchmarks.experts_problem import Case, Model, Step
from benchmarks.peers.vllm_shared import activation_kind, expert_map, fused_projections
from ep_comm.data.weights import ExpertWeights
from ep_comm.experts.padding import fit
from ep_kernels.numerics.sizes import round_up

_BLOCK = [128, 128]


class VllmTriton:
    def __init__(self, model: Model, weights: ExpertWeights) -> None:
        from vllm.model_executor.layers.fused_moe import config
        from vllm.model_executor.layers.fused_moe.experts.triton_moe import TritonExperts

        self._model, self._is_fp8 = model, weights._up.element == "e4m3"
        self._expert_map, self._activation = expert_map(model, weights.device), activation_kind(model)
        # vLLM's block quantizer takes whole blocks only.
        self._hidden, self._intermediate = (
            round_up(size, 128 if self._is_fp8 else 1) for size in (model.hidden, model.intermediate)
        )
        self._first, self._second = first, second = fused_projections(weights, self._hidden, self._intermediate)
        options = {
            "w1_bias": first.bias,
            "w2_bias": second.bias,
            "gemm1_alpha": model.activation.alpha,
            "gemm1_beta": model.activation.up_offset,
            "gemm1_clamp_limit": model.activation.limit,
        }
        if self._is_fp8:
            quantization = config.fp8_w8a8_moe_quant_config(first.scales, second.scales, block_shape=_BLOCK, **options)
        else:
            quantization = config.biased_moe_quant_config(**options)
        layer = config.FusedMoEConfig(
            num_experts=model.experts,
            experts_per_token=model.top_k,
            hidden_dim=self._hidden,
            intermediate_size=self._intermediate,
            num_local_experts=model.local_experts,
            num_logical_experts=model.experts,
            activation=self._activation,
            device=weights.device,
            routing_method=config.RoutingMethodType.TopK,
            moe_parallel_config=config.FusedMoEParallelConfig.make_no_parallel(),
            in_dtype=weights.dtype,
        )
        self._experts = TritonExperts(layer, quantization)

    def _tiles(self, tokens: int) -> dict[str, dict[str, int]]:
        """vLLM's own choice on this card, then what each of its Hopper tables has for the same rows an expert."""
        from vllm.model_executor.layers import fused_moe
        from vllm.model_executor.layers.fused_moe.fused_moe import try_get_optimal_moe_config

        model = self._model
        dtype, block = ("fp8_w8a8", _BLOCK) if self._is_fp8 else (None, None)
        shapes = self._first.shape, self._second.shape
        choose = functools.partial(try_get_optimal_moe_config, *shapes, model.top_k, dtype, block_shape=block)
        tiles = {"its own choice": choose(tokens)}
        tiles["its choice for this rank's share"] = choose(max(1, tokens * model.local_experts // model.experts))
        folder = Path(fused_moe.__file__).with_name("configs")
        suffix = ",dtype=fp8_w8a8,block_shape=[128,128]" if self._is_fp8 else ""
        for card in ("H100_80GB_HBM3", "H200"):
            for experts in (32, 128):
                path = folder / f"E={experts},N={model.intermediate},device_name=NVIDIA_{card}{suffix}.json"
                if path.exists():
                    table = {int(key): entry for key, entry in json.loads(path.read_text()).items() if key.isdigit()}
                    nearest = min(table, key=lambda size: abs(size - tokens * experts / model.experts))
                    tiles[f"its {card} table for {experts} experts"] = table[nearest]
        distinct: dict[str, dict[str, int]] = {}
        for name, tile in tiles.items():
            if tile not in distinct.values():
                distinct[name] = tile
        return distinct

    def steps(self, case: Case) -> dict[str, Step]:
        from vllm.model_executor.layers.fused_moe import override_config

        model, activations = self._model, case.batch.activations
        tokens = len(case.global_ids)
        sizes = tokens, 2 * self._intermediate, self._hidden, model.top_k, model.experts, model.local_experts
        shapes = self._experts.workspace_shapes(*sizes, None, self._activation)
        workspace13, workspace2, output = (case.batch.expert_output.new_empty(shape) for shape in shapes)
        arguments: dict[str, Any] = {
            "output": output,
            "hidden_states": fit(activations.values, self._hidden),
            "w1": self._first.values,
            "w2": self._second.values,
            "topk_weights": case.batch.topk_weights,
            "topk_ids": case.global_ids,
            "activation": self._activation,
            "global_num_experts": model.experts,
            "expert_map": self._expert_map,
            "a1q_scale": activations.scales,
            "a2_scale": None,
            "workspace13": workspace13,
            "workspace2": workspace2,
            "expert_tokens_meta": None,
            "apply_router_weight_on_input": False,
        }

        def run(tile: dict[str, int]) -> torch.Tensor:
            with override_config(tile):
                self._experts.apply(**arguments)
            return output

        return {name: Step(functools.partial(run, tile)) for name, tile in self._tiles(tokens).items()}
