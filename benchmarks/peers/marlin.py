"""vLLM's Marlin experts, with vLLM's own repacking, routing, activation and sum.

On a driver older than CUDA 13.2's they load only with `vllm_overlay`.
"""

import types
from pathlib import Path

import torch

from benchmarks.experts_problem import Case, Model, Step
from benchmarks.peers.vllm_overlay import MARKER
from benchmarks.peers.vllm_shared import activation_config, activation_kind, expert_map, fused_projections, vllm_version
from ep_comm import UnavailableError
from ep_comm.data.weights import ExpertWeights, Projection
from ep_comm.experts.padding import fit
from ep_kernels.numerics.sizes import round_up


def _repack_int4(projection: Projection) -> tuple[torch.Tensor, torch.Tensor]:
    from vllm import _custom_ops
    from vllm.model_executor.layers.quantization.utils.marlin_utils import marlin_moe_permute_scales

    experts, outputs, inputs = projection.shape
    as_gptq = projection.values.view(torch.int32).mT.contiguous()
    values = _custom_ops.gptq_marlin_moe_repack(as_gptq, inputs, outputs, 4)
    return values, marlin_moe_permute_scales(projection.scales.mT.contiguous(), inputs, outputs, projection.block[1])


class Marlin:
    def __init__(self, model: Model, weights: ExpertWeights) -> None:
        import vllm

        self.versions = vllm_version()
        if Path(vllm.__file__).with_name(MARKER).exists():
            self.versions["Marlin"] = "compiled ahead from vLLM's PTX"
        try:
            self._repack(model, weights)
        except RuntimeError as error:
            if "unsupported toolchain" not in str(error):
                raise
            raise UnavailableError(
                "the driver is too old for Marlin's PTX; see benchmarks.peers.vllm_overlay"
            ) from error

    def _repack(self, model: Model, weights: ExpertWeights) -> None:
        from vllm.model_executor.layers.quantization.utils import marlin_utils, marlin_utils_fp4
        from vllm.scalar_type import scalar_types

        # The sizes that vLLM pads gpt-oss to for Marlin.
        self._hidden, intermediate = round_up(model.hidden, 256), round_up(model.intermediate, 128)
        first, second = fused_projections(weights, self._hidden, intermediate)
        layer = types.SimpleNamespace(
            num_experts=model.local_experts,
            hidden_size=self._hidden,
            intermediate_size_per_partition=intermediate,
            params_dtype=weights.dtype,
        )
        global1 = global2 = None
        bias2 = second.bias
        if first.element == "int4":
            (w1, scales1), (w2, scales2) = _repack_int4(first), _repack_int4(second)
        elif first.multiplier is None:
            w1, w2, scales1, scales2, _, _ = marlin_utils_fp4.prepare_moe_mxfp4_layer_for_marlin(
                layer, first.values, second.values, first.scales, second.scales, None, None
            )
        else:
            w1, scales1, global1, w2, scales2, global2 = marlin_utils_fp4.prepare_nvfp4_moe_layer_for_marlin(
                layer,
                first.values,
                first.scales,
                first.multiplier,
                second.values,
                second.scales,
                second.multiplier,
                True,
            )
            if model.bias:
                # The kernel folds this scale, about 2**100, into the routing weight, which it applies after the bias.
                bias2 = (bias2 / global2.float().view(-1, 1)).to(bias2.dtype)
        self._constants = {
            "w1": w1,
            "w2": w2,
            "w1_scale": scales1,
            "w2_scale": scales2,
            "global_scale1": global1,
            "global_scale2": global2,
            "bias1": marlin_utils.marlin_permute_bias(first.bias) if model.bias else None,
            "bias2": marlin_utils.marlin_permute_bias(bias2) if model.bias else None,
            "quant_type_id": (scalar_types.uint4b8 if first.element == "int4" else scalar_types.float4_e2m1f).id,
            "global_num_experts": model.experts,
            "expert_map": expert_map(model, weights.device),
            "workspace": marlin_utils.marlin_make_workspace_new(weights.device, 4),
            "activation": activation_kind(model),
            "activation_config": activation_config(model),
        }

    def steps(self, case: Case) -> dict[str, Step]:
        from vllm import _custom_ops
        from vllm.model_executor.layers.fused_moe.experts.marlin_moe import fused_marlin_moe

        x = fit(case.batch.activations.values, self._hidden)
        arguments = self._constants | {"topk_weights": case.batch.topk_weights, "topk_ids": case.global_ids}

        def plain_sum(picks: torch.Tensor, output: torch.Tensor, *_: object) -> torch.Tensor:
            _custom_ops.moe_sum(picks, output)
            return output

        steps = {"its default sum": Step(lambda: fused_marlin_moe(x, **arguments))}
        if arguments["expert_map"] is None:
            steps["its moe_sum kernel"] = Step(lambda: fused_marlin_moe(x, moe_sum=plain_sum, **arguments))
        return steps
