"""vLLM's `TritonExperts`, in bf16 and block fp8, at the best of the tile configurations that vLLM ships."""

import functools
import json
from pathlib import Path
from typing import Any

import torch

from benchmarks.experts_problem import Case, Model, Step
from benchmarks.peers.vllm_shared import apply_arguments, expert_map, fused_projections, layer_config, vllm_version
from ep_comm.data.weights import ExpertWeights
from ep_kernels.numerics.sizes import round_up

_BLOCK = [128, 128]


class VllmTriton:
    def __init__(self, model: Model, weights: ExpertWeights) -> None:
        from vllm.model_executor.layers.fused_moe import config
        from vllm.model_executor.layers.fused_moe.experts.triton_moe import TritonExperts

        self._model, self._is_fp8 = model, weights.up.element == "e4m3"
        self._expert_map, self.versions = expert_map(model, weights.device), vllm_version()
        # vLLM's block quantizer takes whole blocks only.
        sizes = [round_up(size, 128 if self._is_fp8 else 1) for size in (model.hidden, model.intermediate)]
        self._first, self._second = first, second = fused_projections(weights, *sizes)
        biases = {"w1_bias": first.bias, "w2_bias": second.bias}
        if self._is_fp8:
            quantization = config.fp8_w8a8_moe_quant_config(first.scales, second.scales, block_shape=_BLOCK, **biases)
        else:
            quantization = config.biased_moe_quant_config(**biases)
        self._experts = TritonExperts(layer_config(model, weights, *sizes), quantization)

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
            for experts in (8, 16, 32, 64, 128):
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

    def _arguments(self, case: Case) -> dict[str, Any]:
        return apply_arguments(self._experts, self._first.values, self._second.values, self._expert_map, case)

    def steps(self, case: Case) -> dict[str, Step]:
        from vllm.model_executor.layers.fused_moe import override_config

        arguments = self._arguments(case)

        def run(tile: dict[str, int]) -> torch.Tensor:
            with override_config(tile):
                self._experts.apply(**arguments)
            return arguments["output"]

        return {name: Step(functools.partial(run, tile)) for name, tile in self._tiles(len(case.global_ids)).items()}
