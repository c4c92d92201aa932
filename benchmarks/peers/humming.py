"""The 4-bit GEMMs of `humming-kernels` 0.1.21 at its own tile choice, between vLLM's grouping and summing kernels."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from benchmarks.experts_problem import Case, Model, Step
from benchmarks.peers.vllm_shared import activation_kind, expert_map, fused_projections
from ep_comm.data.weights import Activation, ExpertWeights, Projection
from ep_comm.experts.padding import fit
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
        types = {"b_dtype": "uint4"}
    elif projection.multiplier is None:
        types = {"b_dtype": "float4e2m1", "bs_dtype": "float8e8m0"}
        tensors["weight_scale"] = projection.scales.view(torch.float8_e8m0fnu)
    else:
        types = {"b_dtype": "float4e2m1", "bs_dtype": "float8e4m3", "weight_scale_2_type": "tensor"}
    layer = HummingLayer(
        outputs,
        inputs,
        HummingWeightSchema(weight_scale_group_size=projection.block[1], **types),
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


def _expression(activation: Activation) -> str:
    """CUDA C++ in the gate `a` and the up projection `b`. It is compiled without fast math, hence the intrinsics."""
    gate, up = "a", "b"
    if activation.limit is not None:
        limit = f"{activation.limit:e}f"
        gate, up = f"fminf(a, {limit})", f"fminf(fmaxf(b, -{limit}), {limit})"
    if activation.up_offset:
        up = f"({up} + {activation.up_offset:e}f)"
    return f"__fdividef({gate} * {up}, 1.f + __expf({-activation.alpha:e}f * {gate}))"


class Humming:
    def __init__(self, model: Model, weights: ExpertWeights) -> None:
        like = weights._up
        if like.element not in ("int4", "e2m1") or like.zeros is not None or like.group_index is not None:
            raise ValueError("the Humming peer takes symmetric int4, MXFP4 or NVFP4 weights")
        self._model, self._expert_map = model, expert_map(model, weights.device)
        # It takes whole scale groups only.
        self._hidden, self._intermediate = (round_up(n, like.block[1]) for n in (model.hidden, model.intermediate))
        projections = fused_projections(weights, self._hidden, self._intermediate)
        self._first, self._second = (_layer(projection, weights.dtype) for projection in projections)

    def _options(self, layer: Any, kind: str, case: Case) -> dict[str, Any]:
        """One tile, for the picks that this rank expects. Without it, Humming compiles every batch size's."""
        from humming.tune import get_heuristics_config

        picks = max(1, case.global_ids.numel() * self._model.local_experts // self._model.experts)
        tile = get_heuristics_config(layer.humming_config, shape_m=picks, gemm_type=kind)
        return {"valid_shape_m": picks, "compute_config": {"gemm_type": kind}, "tuning_config": tile}

    def _humming_activation(self, output: torch.Tensor, gate_up: torch.Tensor, **valid_rows: Any) -> None:
        from humming import ops

        formula = _expression(self._model.activation)
        ops.process_input(
            gate_up, outputs=output, activation_type="binary_split", activation_impl=formula, **valid_rows
        )

    def _vllm_activation(self, output: torch.Tensor, gate_up: torch.Tensor, **_: Any) -> None:
        from vllm.model_executor.layers.fused_moe.activation import apply_moe_activation

        activation = self._model.activation
        options = {"clamp_limit": activation.limit, "alpha": activation.alpha, "beta": activation.up_offset}
        apply_moe_activation(activation_kind(self._model), output, gate_up, **options)

    def steps(self, case: Case) -> dict[str, Step]:
        from vllm.model_executor.layers.fused_moe import moe_permute_unpermute as permutation
        from vllm.model_executor.layers.fused_moe.moe_align_block_size import moe_align_block_size
        from vllm.model_executor.layers.fused_moe.moe_fused_mul_sum import moe_fused_mul_sum

        model, slots, first, second = self._model, self._expert_map, self._first, self._second
        x, ids, shares = fit(case.batch.activations.values, self._hidden), case.global_ids, case.batch.topk_weights
        counts = model.experts, model.local_experts
        scratch = permutation.MoEPermuteScratch(len(x), model.top_k, *counts, x.device, self._hidden, x.dtype)
        indexed1, indexed2 = (self._options(layer, "indexed", case) for layer in (first, second))
        grouped1, grouped2 = (self._options(layer, "grouped_contiguous", case) for layer in (first, second))
        own_rows = {}
        if slots is not None:
            # Lets the activation skip other ranks' picks. Later vLLMs get it from the grouping kernel, so it is free.
            rows = torch.arange(ids.numel(), dtype=torch.int32, device=x.device)[:, None]
            own_rows = {"layout": "scatter", "scatter_idx": rows.masked_fill(case.batch.local_ids.view(-1, 1) < 0, -1)}

        def buffers() -> list[torch.Tensor]:
            """New in every call, so that a variant can't pass the check on rows that another one wrote."""
            widths = 2 * self._intermediate, self._intermediate, self._hidden
            return [x.new_empty((ids.numel(), width)) for width in widths] + [torch.empty_like(x)]

        def align(block_rows: int) -> dict[str, torch.Tensor]:
            blocks = moe_align_block_size(ids, block_rows, model.experts, slots, ignore_invalid_experts=True)
            return dict(zip(("sorted_ids", "expert_ids", "num_tokens_padded"), blocks, strict=True))

        def indexed(activate: Callable[..., None]) -> torch.Tensor:
            gate_up, hidden, picks, output = buffers()
            rows1, rows2 = (options["tuning_config"]["block_shape"][0] for options in (indexed1, indexed2))
            blocks = {count: align(count) for count in {rows1, rows2}}
            first(x, gate_up, top_k=model.top_k, **blocks[rows1], **indexed1)
            activate(hidden, gate_up, **own_rows)
            second(hidden, picks, **blocks[rows2], **indexed2)
            return moe_fused_mul_sum(picks.view(*ids.shape, -1), shares, output, ids, slots)

        def grouped(activate: Callable[..., None]) -> torch.Tensor:
            gate_up, hidden, picks, output = buffers()
            rows, _, starts, inverse, _ = permutation.moe_permute(x, None, ids, *counts, slots, scratch=scratch)
            first(rows, gate_up, expert_layout=starts, **grouped1)
            activate(hidden, gate_up, num_valid_tokens=starts[-1:])
            second(hidden, picks, expert_layout=starts, **grouped2)
            permutation.moe_unpermute(output, picks, shares, inverse, starts)
            return output

        activations = {"vLLM's": self._vllm_activation, "its own": self._humming_activation}
        return {
            f"{run.__name__}, {whose} activation": Step(functools.partial(run, activate))
            for run in (indexed, grouped)
            for whose, activate in activations.items()
        }
