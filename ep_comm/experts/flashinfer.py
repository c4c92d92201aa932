"""FlashInfer's `cutlass_fused_moe`: bf16 and per-tensor fp8, and on Blackwell MXFP4 and NVFP4 with swizzled scales."""

import dataclasses
import importlib.util
from collections.abc import Sequence
from typing import Any

import torch

from ep_comm.data.batch import Batch
from ep_comm.data.formats import encoding_of
from ep_comm.data.quantized import Quantized, quantize
from ep_comm.data.weights import Activation, ExpertWeights, Projection
from ep_comm.experts.backend import Backend
from ep_comm.experts.padding import fit, stack_outputs
from ep_kernels.numerics.quantize import aligned
from ep_kernels.numerics.scale_layout import SWIZZLED
from ep_kernels.numerics.sizes import ceil_div, round_up
from ep_kernels.runtime.launch import architecture


@dataclasses.dataclass(frozen=True)
class _Recipe:
    """One pairing of weights and activations."""

    name: str
    format: str
    intermediate_format: str
    hidden_alignment: int = 64
    intermediate_alignment: int = 64
    oldest_architecture: int = 90


_BF16 = _Recipe("bfloat16", "none", "none")
_FP8 = _Recipe("per-tensor fp8", "fp8_tensor", "fp8_tensor")
_MXFP4 = _Recipe("MXFP4", "mxfp8_swizzled", "mxfp8", 128, 128, 100)
_NVFP4 = _Recipe("NVFP4", "nvfp4_swizzled", "nvfp4", 64, 128, 100)

_ARCHITECTURES = (90, 100, 103, 107, 110, 120, 121)
# By function and whether there is a gate: the member of FlashInfer's `ActivationType`.
_ACTIVATION_TYPES = {
    ("silu", True): "Swiglu",
    ("gelu", True): "Geglu",
    ("gelu_tanh", True): "GegluTanh",
    ("silu", False): "Silu",
    ("gelu", False): "Gelu",
    ("relu2", False): "Relu2",
}


def _recipe_of(projection: Projection) -> _Recipe | None:
    element, scales = projection.element, projection.scales
    if scales is None:
        return {"float": _BF16, "e4m3": _FP8}.get(element)
    if element == "e2m1" and projection.block == (1, 32) and scales.dtype == torch.uint8:
        return _MXFP4 if projection.multiplier is None else None
    if element == "e2m1" and projection.block == (1, 16) and scales.dtype == torch.float8_e4m3fn:
        return _NVFP4
    return None


def _multiplier(projection: Projection) -> torch.Tensor:
    if projection.multiplier is None:
        return torch.ones(projection.shape[0], dtype=torch.float32, device=projection.values.device)
    return projection.multiplier


def _bias(projection: Projection) -> torch.Tensor:
    if projection.bias is None:
        return torch.zeros(projection.shape[:2], dtype=torch.float32, device=projection.values.device)
    return projection.bias


def _pack_values(projections: Sequence[Projection], outputs: int, inputs: int) -> torch.Tensor:
    if projections[0].element == "e2m1":
        # FlashInfer recognizes 4-bit weights by their being packed in int64.
        return stack_outputs([p.values for p in projections], outputs, inputs // 2).view(torch.int64)
    values = [p.values.bfloat16() if p.element == "float" else p.values for p in projections]
    return stack_outputs(values, outputs, inputs)


def _pack_block_scales(projections: Sequence[Projection], outputs: int, inputs: int) -> torch.Tensor | None:
    """Each expert's scales, swizzled on their own, as int32 [experts, padded outputs, columns / 4]."""
    if projections[0].scales is None:
        return None
    columns, rows = inputs // projections[0].block[1], round_up(outputs, 128)
    scales = stack_outputs([p.scales for p in projections if p.scales is not None], rows, columns)
    return SWIZZLED.arrange(scales.flatten(0, 1)).view(torch.uint8).view(scales.shape).view(torch.int32)


def _activation_refusal(activation: Activation, gate: Projection | None, up: Projection) -> str | None:
    function, gated = activation.function, gate is not None
    if (function, gated) not in _ACTIVATION_TYPES:
        return f"it has no {function} activation {'with' if gated else 'without'} a gate"
    if activation.router_weight_on_input:
        return "it applies the router weight to an expert's output, and has no router_weight_on_input"
    if activation.gate_cap is not None or activation.up_cap is not None:
        return "it has no soft caps (gate_cap, up_cap)"
    if activation.output_norm_eps is not None:
        return "it has no norm on each expert's output"
    if gate is not None and activation.limit is not None and activation.limit_after_function:
        return "it clamps the gate before the activation function, and has no limit after it"
    if gate is None:
        return "it has no alpha for silu without a gate" if function == "silu" and activation.alpha != 1 else None
    if function != "silu" and (activation.limit is not None or activation.up_offset):
        return f"it has a limit and an up_offset for silu only, not for {function}"
    if activation.limit is not None and not torch.equal(_multiplier(gate), _multiplier(up)):
        return "it has no limit for a gate and an up projection with different global scales"
    return None


def _scale_refusal(weights: ExpertWeights) -> str | None:
    recipe = _recipe_of(weights.up)
    if recipe in (_FP8, _NVFP4) and weights.hidden_global_scale is None:
        return (
            "it rounds the down projection's input with a fixed scale, and would clip without one. The checkpoint "
            "needs an input scale for that projection of every expert, and from_tensors takes it as "
            "intermediate_global_scale. Backend 'triton' needs none"
        )
    return None


def _merge_repeats(ids: torch.Tensor, weights: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Move the weight of a repeated pick to its first occurrence. FlashInfer's general router finds only that one."""
    same = ids[:, :, None] == ids[:, None, :]
    return ids.masked_fill(same.tril(-1).any(dim=2), -1), (same * weights[:, None, :]).sum(dim=2)


class Implementation(Backend):
    def __init__(self, weights: ExpertWeights) -> None:
        from flashinfer.fused_moe import cutlass_fused_moe
        from flashinfer.fused_moe.core import ActivationType

        gate, up, down, activation = weights.gate, weights.up, weights.down, weights.activation
        recipe = _recipe_of(up)
        assert recipe is not None
        self._recipe, self._kernel, self._device = recipe, cutlass_fused_moe, weights.device
        self.formats = (recipe.format,)
        self._hidden_size, self._width = weights.hidden_size, round_up(weights.hidden_size, recipe.hidden_alignment)
        intermediate = round_up(up.shape[1], recipe.intermediate_alignment)
        first = [up] if gate is None else [up, gate]
        self._first_blocks = _pack_block_scales(first, intermediate, self._width)
        self._second_blocks = _pack_block_scales([down], self._width, intermediate)

        # The first GEMM has one factor an expert, and it gets the gate's. The up projection, and so the activation,
        # then comes out too large by `excess`, which the rounding of the second GEMM's input takes out again.
        self._first_factor = _multiplier(first[-1]).clone()
        excess = self._first_factor / _multiplier(up)
        hidden_scale = weights.hidden_global_scale if recipe in (_FP8, _NVFP4) else 1.0
        assert hidden_scale is not None
        self._intermediate_factor, self._second_factor = hidden_scale / excess, _multiplier(down) / hidden_scale
        self._constants: dict[str, Any] = {
            "fc1_expert_weights": _pack_values(first, intermediate, self._width),
            "fc2_expert_weights": _pack_values([down], self._width, intermediate),
            "output_dtype": torch.bfloat16,
            "activation_type": ActivationType[_ACTIVATION_TYPES[activation.function, gate is not None]],
            "use_mxfp8_act_scaling": recipe is _MXFP4,
            # The fused sum uses atomics, so its last bits change from run to run.
            "use_fused_finalize": False,
        }
        if any(p.bias is not None for p in (*first, down)):
            biases = [_bias(up) * excess[:, None], *map(_bias, first[1:])]
            self._constants["fc1_expert_biases"] = stack_outputs(biases, intermediate).bfloat16()
            self._constants["fc2_expert_biases"] = fit(_bias(down), self._width).bfloat16()
        if gate is not None and activation.function == "silu" and activation != Activation():
            self._constants["swiglu_alpha"] = torch.full_like(excess, activation.alpha)
            self._constants["swiglu_beta"] = excess * activation.up_offset
            if activation.limit is not None:
                self._constants["swiglu_limit"] = torch.full_like(excess, activation.limit)

    @staticmethod
    def unavailable(device: torch.device) -> str | None:
        if device.type != "cuda" or architecture(device) not in _ARCHITECTURES:
            return "it needs a Hopper or Blackwell GPU"
        if importlib.util.find_spec("flashinfer") is None:
            return "FlashInfer isn't installed: pip install 'ep-comm[flashinfer]'"
        return None

    @staticmethod
    def unsupported(weights: ExpertWeights) -> str | None:
        if weights.dtype != torch.bfloat16:
            return f"it computes in torch.bfloat16, not {weights.dtype}"
        for projection in filter(None, (weights.up, weights.gate, weights.down)):
            recipe = _recipe_of(projection)
            if recipe is None:
                scales = f"in blocks of {projection.block}" if projection.block[1] else "per channel"
                return (
                    "it takes bfloat16, per-tensor fp8, MXFP4 and NVFP4 weights, "
                    f"not {projection.element} with scales {scales}"
                )
            if projection.input_multiplier is not None:
                return "it has no multiplier for each input (pre_quant_scale)"
            if recipe is not _recipe_of(weights.up):
                return "it needs one weight format for all the projections"
            if (sm := architecture(weights.device)) < recipe.oldest_architecture:
                return f"{recipe.name} weights need sm_{recipe.oldest_architecture} or later, not sm_{sm}"
        return _activation_refusal(weights.activation, weights.gate, weights.up) or _scale_refusal(weights)

    def tensors(self) -> dict[str, torch.Tensor]:
        fields = vars(self) | self._constants
        return {name.lstrip("_"): value for name, value in fields.items() if isinstance(value, torch.Tensor)}

    def intermediate_format(self, format: str) -> str:
        return self._recipe.intermediate_format

    def warm_up(self, format: str, width: int, output: tuple[torch.dtype, int], layout: str) -> None:
        """FlashInfer loads, or compiles, its module on the first call."""
        x = torch.zeros(1, self._width, dtype=torch.bfloat16, device=self._device)
        ids = torch.zeros(1, 1, dtype=torch.int32, device=self._device)
        activations = quantize(x, format, 1.0 if encoding_of(format).has_global_scale else None)
        self._call(activations, ids, ids.float(), torch.empty_like(x))

    def run(self, batch: Batch) -> None:
        output, hidden_size = batch.expert_output, self._hidden_size
        in_place = output.shape[1] == self._width and output.dtype == torch.bfloat16 and output.data_ptr() % 16 == 0
        result = output if in_place else output.new_empty((len(output), self._width), dtype=torch.bfloat16)
        self._call(batch.activations, *_merge_repeats(batch.local_ids, batch.topk_weights), result)
        if not in_place:
            output[:, :hidden_size] = result[:, :hidden_size]
            output[:, hidden_size:] = 0

    def _call(self, activations: Quantized, ids: torch.Tensor, weights: torch.Tensor, output: torch.Tensor) -> None:
        encoding, scales = activations.encoding, activations.scales
        if scales is not None:
            # A swizzled tile is 128 rows by 4 columns in 512 bytes, so rows of another width lose or gain whole tiles.
            tiles = scales.view(torch.uint8).view(ceil_div(len(ids), 128), -1)
            scales = aligned(fit(tiles, encoding.scale_columns(self._width) * 128)).flatten()
        self._kernel(
            input=aligned(fit(activations.values, self._width // encoding.packing)),
            token_selected_experts=ids,
            token_final_scales=weights,
            quant_scales=self._quant_scales(activations.global_scale),
            input_sf=scales,
            output=output,
            **self._constants,
        )

    def _quant_scales(self, global_scale: torch.Tensor | None) -> list[torch.Tensor | None]:
        if self._recipe is _MXFP4:
            return [self._first_blocks, self._first_factor, self._second_blocks, self._second_factor]
        if global_scale is None:
            return []
        first, second = self._first_factor / global_scale, self._second_factor
        if self._recipe is _FP8:
            return [first, self._intermediate_factor, second, global_scale.reciprocal()[0]]
        return [global_scale[0], self._first_blocks, first, self._intermediate_factor, self._second_blocks, second]
