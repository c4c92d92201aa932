"""OpenAI's `matmul_ogs` in MXFP4 and bf16, from the `triton_kernels` 3.5.1 that vLLM 0.36 carries."""

import functools
import math
from typing import Any

import torch
import triton

from benchmarks.experts_problem import Case, Model, Step
from benchmarks.peers.vllm_shared import vllm_version
from ep_comm.data.weights import ExpertWeights
from ep_comm.experts.padding import fit
from ep_kernels.numerics.sizes import round_up


def _interleave(gate: torch.Tensor, up: torch.Tensor) -> torch.Tensor:
    """Its fused activation reads each gate beside its up."""
    return torch.stack((gate, up), dim=2).flatten(1, 2)


def _biases(model: Model, weights: ExpertWeights) -> tuple[torch.Tensor, torch.Tensor | None]:
    """Its SwiGLU always adds 1 to up, as gpt-oss does. The bias makes up the difference, in fp32."""
    if model.activation.limit is not None and model.activation.up_offset != 1:
        raise ValueError("triton_kernels has a clamped SwiGLU only with an up offset of 1")
    zeros = torch.zeros(model.local_experts, model.intermediate, device=weights.device)
    gate, up = (zeros if projection.bias is None else projection.bias for projection in (weights.gate, weights.up))
    return _interleave(gate, up + (model.activation.up_offset - 1)), weights.down.bias


def _hopper_values(values: torch.Tensor) -> Any:
    from triton_kernels.tensor import FP4, convert_layout, wrap_torch_tensor
    from triton_kernels.tensor_details.layout import HopperMXValueLayout

    return convert_layout(wrap_torch_tensor(values.mT, dtype=FP4), HopperMXValueLayout, mx_axis=1)


def _hopper_scales(scales: torch.Tensor, warps: int) -> Any:
    from triton_kernels.tensor import convert_layout, wrap_torch_tensor
    from triton_kernels.tensor_details.layout import HopperMXScaleLayout

    # The kernel reads four scales a step, with no mask.
    padded = fit(scales, round_up(scales.shape[2], 4))
    return convert_layout(wrap_torch_tensor(padded.mT), HopperMXScaleLayout, mx_axis=1, num_warps=warps)


def _expert_bits(ids: torch.Tensor, experts: int) -> torch.Tensor:
    """uint32 [tokens, words], with a bit for each expert that a token picked."""
    ids = ids.long()
    words = ids.new_zeros((len(ids), triton.cdiv(experts, 32)))
    return words.scatter_add_(1, ids.clamp(min=0) // 32, (ids >= 0) * 2 ** (ids % 32)).int().view(torch.uint32)


class TritonKernels:
    def __init__(self, model: Model, weights: ExpertWeights) -> None:
        gate, up, down = weights.gate, weights.up, weights.down
        is_mxfp4 = up.element == "e2m1" and up.multiplier is None
        if not is_mxfp4 and up.element != "float":
            raise ValueError("the triton_kernels peer takes MXFP4 or bf16 weights")
        # Importing this makes vLLM's copy `triton_kernels`, and extends its routing to any top-k.
        from vllm.model_executor.layers.fused_moe.experts.gpt_oss_triton_kernels_moe import triton_kernels_version

        if triton_kernels_version != "3.5.1":
            raise ValueError(f"the triton_kernels peer needs vLLM's own 3.5.1, and found {triton_kernels_version}")
        self.versions = vllm_version() | {"triton_kernels": triton_kernels_version}
        self._model, self._biases = model, _biases(model, weights)
        values = _interleave(gate.values, up.values), down.values
        # Each setting is the two GEMMs' scales, and constraints on the library's choice of kernel.
        self._settings: dict[str, tuple[list[Any], dict[str, Any]]]
        if is_mxfp4:
            scales = _interleave(gate.scales, up.scales), down.scales
            self._values = [_hopper_values(tensor) for tensor in values]
            # The scales' layout fixes the warps and the tile's width. Its own benchmark takes 4 for small batches.
            self._settings = {f"{n} warps": ([_hopper_scales(tensor, n) for tensor in scales], {}) for n in (8, 4)}
        else:
            self._values = [tensor.mT for tensor in values]
            self._settings = {
                "not persistent": ([None, None], {"is_persistent": False}),
                "its choice of kernel": ([None, None], {}),
            }

    def steps(self, case: Case) -> dict[str, Step]:
        from triton_kernels.matmul_ogs import FnSpecs, FusedActivation, PrecisionConfig, matmul_ogs
        from triton_kernels.matmul_ogs_details import opt_flags
        from triton_kernels.routing import routing_from_bitmatrix
        from triton_kernels.swiglu import swiglu_fn
        from triton_kernels.tensor import Bitmatrix

        model, batch, x = self._model, case.batch, case.batch.activations.values
        # Its top-k kernel writes both of these, so they count as the router's work and aren't timed.
        ids, bits = batch.local_ids.short(), _expert_bits(batch.local_ids, model.local_experts)
        arguments = float(model.activation.alpha), float(model.activation.limit or math.inf)
        swiglu = FusedActivation(FnSpecs("swiglu", swiglu_fn, ("alpha", "limit")), arguments, 2)

        def run(scales: list[Any], constraints: dict[str, Any]) -> torch.Tensor:
            opt_flags.reset_opt_flags_constraints()
            opt_flags.update_opt_flags_constraints(constraints)
            picked = Bitmatrix(bits, shape=[len(x), 32 * bits.shape[1]], shape_max=[len(x), None], scratchpad=None)
            routing, gather, scatter = routing_from_bitmatrix(
                picked, batch.topk_weights, ids, model.local_experts, model.top_k
            )
            first, second = (
                functools.partial(
                    matmul_ogs, w=w, bias=bias, routing_data=routing, precision_config=PrecisionConfig(weight_scale=s)
                )
                for w, bias, s in zip(self._values, self._biases, scales, strict=True)
            )
            hidden = first(x, gather_indx=gather, fused_activation=swiglu)
            return second(hidden, scatter_indx=scatter, gammas=routing.gate_scal)

        # It sizes a tile for an expert's mean rows, which many experts exceed, so twice that is tried too.
        mean_rows = triton.next_power_of_2(max(1, ids.numel() // model.experts))
        steps = {}
        for rows in sorted({min(max(factor * mean_rows, 16), 128) for factor in (1, 2)}):
            for name, (scales, constraints) in self._settings.items():
                # No split K, as in vLLM on Hopper.
                tile = constraints | {"block_m": rows, "split_k": 1}
                steps[f"{name}, {rows} rows"] = Step(functools.partial(run, scales, tile))
        return steps
