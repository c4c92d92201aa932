"""PyTorch's CUTLASS grouped GEMMs, in bf16 and in fp8 with one scale a row. Nothing is built, and nothing syncs."""

import dataclasses
from collections.abc import Sequence

import torch

from ep_comm.data.batch import Batch
from ep_comm.data.quantized import quantize
from ep_comm.data.weights import ExpertWeights, Projection
from ep_comm.experts.backend import Backend
from ep_comm.experts.padding import fit, stack_outputs
from ep_comm.experts.torch_backend import activate
from ep_kernels.numerics.sizes import round_up
from ep_kernels.runtime.launch import architecture
from ep_kernels.runtime.torch_private import grouped_mm, scaled_grouped_mm

_ALIGNMENT = 16
_MOST_EXPERTS = 1023
_PICKS_PER_PASS = 2**16
"""Bounds the temporaries, which hold a row for every pick, served or not: only the device knows which are."""


@dataclasses.dataclass(frozen=True, eq=False)
class _GroupedLinear:
    weight: torch.Tensor
    """[experts, outputs, inputs]."""
    scales: torch.Tensor | None
    """fp32 [experts, outputs], for fp8 weights."""
    bias: torch.Tensor | None
    """fp32 [experts + 1, outputs]. The last row serves the picks that have no expert."""

    @classmethod
    def pack(cls, projections: Sequence[Projection]) -> "_GroupedLinear":
        experts, outputs, inputs = projections[0].shape
        ones = torch.ones(experts, outputs, dtype=torch.float32, device=projections[0].values.device)
        outputs, inputs = round_up(outputs, _ALIGNMENT), round_up(inputs, _ALIGNMENT)
        scales = bias = None
        if projections[0].element == "e4m3":
            weight = stack_outputs([p.values for p in projections], outputs, inputs)
            scales = stack_outputs([_channel_scales(p, ones) for p in projections], outputs)
        else:
            weight = stack_outputs([p.values.bfloat16() for p in projections], outputs, inputs)
        if any(p.bias is not None for p in projections):
            bias = stack_outputs([0 * ones if p.bias is None else p.bias for p in projections], experts + 1, outputs)
        return cls(weight, scales, bias)

    def tensors(self) -> dict[str, torch.Tensor]:
        present = {name: tensor for name, tensor in vars(self).items() if tensor is not None}
        return {name: tensor[: len(self.weight)] for name, tensor in present.items()}

    def __call__(
        self, x: torch.Tensor, x_scales: torch.Tensor | None, slots: torch.Tensor, ends: torch.Tensor
    ) -> torch.Tensor:
        """`x` is sorted by slot, and slot e stops at row `ends[e]`. Rows past the last end come back unspecified."""
        if self.scales is None:
            y = grouped_mm(x, self.weight.mT, ends)
        else:
            assert x_scales is not None
            y = scaled_grouped_mm(x, self.weight.mT, x_scales, self.scales, ends)
        return y if self.bias is None else self.bias[slots].add_(y)


def _channel_scales(projection: Projection, ones: torch.Tensor) -> torch.Tensor:
    """fp32 [experts, outputs]: what a stored 1 stands for in each output channel."""
    return dataclasses.replace(projection, values=ones[:, :, None]).dequantize()[:, :, 0]


def _projection_refusal(projection: Projection) -> str | None:
    if projection.element not in ("float", "e4m3"):
        return f"it takes bfloat16 and fp8 weights, not {projection.element}"
    if projection.scales is not None and projection.scales.shape[2] > 1:
        return f"it takes fp8 scales per tensor or per channel, not in blocks of {projection.block}"
    if projection.input_multiplier is not None:
        return "it has no multiplier for each input (pre_quant_scale)"
    return None


class Implementation(Backend):
    def __init__(self, weights: ExpertWeights) -> None:
        self._gated = weights.gate is not None
        self._first = _GroupedLinear.pack([p for p in (weights.gate, weights.up) if p is not None])
        self._second = _GroupedLinear.pack([weights.down])
        self._activation, self._hidden_size = weights.activation, weights.hidden_size
        self._slots = torch.arange(len(weights.expert_ids), dtype=torch.int32, device=weights.device)
        self._is_fp8 = weights.up.element == "e4m3"
        self.formats = ("fp8_token", "fp8_tensor") if self._is_fp8 else ("none",)

    @staticmethod
    def unavailable(device: torch.device) -> str | None:
        # Elsewhere PyTorch answers the same call with a loop over the experts that reads the routing on the host.
        if device.type != "cuda" or architecture(device) // 10 not in (9, 10):
            return "PyTorch has CUTLASS grouped GEMMs for GPUs of compute capability 9.x and 10.x only"
        return None

    @staticmethod
    def unsupported(weights: ExpertWeights) -> str | None:
        projections = [p for p in (weights.gate, weights.up, weights.down) if p is not None]
        if weights.dtype != torch.bfloat16:
            return f"it computes in torch.bfloat16, not {weights.dtype}"
        if reason := next(filter(None, map(_projection_refusal, projections)), None):
            return reason
        if weights.activation.router_weight_on_input:
            return "it applies the router weight to an expert's output, and has no router_weight_on_input"
        if weights.activation.output_norm_eps is not None:
            return "it has no norm on each expert's output"
        if len({p.element for p in projections}) > 1:
            return "it can't mix fp8 and bfloat16 projections"
        if weights.up.element == "e4m3" and (sm := architecture(weights.device)) >= 100:
            return f"PyTorch's row-wise fp8 grouped GEMM is for Hopper, not sm_{sm}"
        if len(weights.expert_ids) > _MOST_EXPERTS:
            return f"it takes at most {_MOST_EXPERTS} experts on a rank, not {len(weights.expert_ids)}"
        return None

    def tensors(self) -> dict[str, torch.Tensor]:
        linears = {"first": self._first, "second": self._second}
        return {f"{role} {name}": t for role, linear in linears.items() for name, t in linear.tensors().items()}

    def constants(self) -> list[torch.Tensor]:
        return [self._slots]

    def intermediate_format(self, format: str) -> str:
        return "fp8_token" if self._is_fp8 else "none"

    def warm_up(self, format: str, width: int, output: tuple[torch.dtype, int], layout: str) -> None:
        if self._is_fp8:
            quantize(torch.zeros(1, self._second.weight.shape[2], device=self._slots.device), "fp8_token")

    def run(self, batch: Batch) -> None:
        activations, output = batch.activations, batch.expert_output
        rows, top_k = batch.local_ids.shape
        values = fit(activations.values[:, : self._hidden_size], self._first.weight.shape[2])
        scales = None if activations.scales is None else activations.scales[:, 0]
        if activations.global_scale is not None:
            scales = activations.global_scale.reciprocal().expand(rows)
        step = max(1, _PICKS_PER_PASS // top_k)
        for start in range(0, rows, step):
            part = slice(start, start + step)
            ids = batch.local_ids[part]
            picks = self._apply_experts(values[part], None if scales is None else scales[part], ids)
            weighted = picks.masked_fill_(ids[:, :, None] < 0, 0) * batch.topk_weights[part, :, None]
            output[part, : self._hidden_size] = weighted.sum(dim=1)[:, : self._hidden_size]
        output[:, self._hidden_size :] = 0

    def _apply_experts(self, values: torch.Tensor, scales: torch.Tensor | None, ids: torch.Tensor) -> torch.Tensor:
        """[rows, top_k, padded hidden size]: each pick's expert on its row, unspecified where the id is -1."""
        slots, order = ids.masked_fill(ids < 0, len(self._slots)).flatten().sort(stable=True)
        ends = torch.searchsorted(slots, self._slots, right=True, out_int32=True)
        rows = order // ids.shape[1]
        x = values.view(torch.uint8).index_select(0, rows).view(values.dtype)
        first = self._first(x, None if scales is None else scales[rows], slots, ends).float()
        gate, up = first.chunk(2, dim=1) if self._gated else (None, first)
        hidden = activate(gate, up, self._activation)
        if self._is_fp8:
            quantized = quantize(hidden, "fp8_token")
            assert quantized.scales is not None
            second = self._second(quantized.values, quantized.scales.flatten(), slots, ends)
        else:
            second = self._second(hidden.bfloat16(), None, slots, ends)
        return torch.empty_like(second).index_copy_(0, order, second).view(*ids.shape, -1)
