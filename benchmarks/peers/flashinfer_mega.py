"""FlashInfer's pull-style mega-MoE for Hopper in block fp8: a whole layer in one kernel, and a second for the sum.

It needs FlashInfer 0.7.6 and nvidia-cutlass-dsl, which are imported on first use.
"""

import functools
import importlib
import importlib.metadata
import os
from typing import Any

import torch

from benchmarks.experts_problem import Case, Model, Step
from ep_comm.data.weights import Activation, ExpertWeights, Projection

# The public `MoEEpLayer` stages its input in every call, so this is the package that its backend calls.
_PACKAGE = "flashinfer.moe_ep.kernel_src.sm90.pull_style_cutedsl_megakernel"
_BLOCK = 128
# Its table of tiles was tuned on 4 ranks whose tokens picked 6 of 384 experts.
_TABLE_TOKENS_PER_EXPERT_ROW = 384 // (4 * 6)


def _interleave(gate: Projection, up: Projection, run: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Values and scales, with gate and up in alternating runs of rows.

    A block then holds rows of both under one scale. That is up's times a power of two, so only gate is rounded again.
    """
    assert gate.scales is not None and up.scales is not None
    experts, outputs, inputs = gate.values.shape
    scales = up.scales * (gate.scales / up.scales).log2().ceil().clamp(min=0).exp2()
    values = gate.values.new_empty(experts, outputs // run, 2, run, inputs)
    for side, (own, ratios) in enumerate([(gate.values, gate.scales / scales), (up.values, up.scales / scales)]):
        for expert in range(experts):
            blocks = own[expert].float().view(-1, _BLOCK, inputs // _BLOCK, _BLOCK)
            values[expert, :, side] = (blocks * ratios[expert, :, None, :, None]).view(-1, run, inputs)
    return values.view(experts, 2 * outputs, inputs), scales.repeat_interleave(2, dim=1)


class FlashInferMega:
    """On one rank, since it needs the whole GPU. Its input is quantized and staged outside the timing, like ours."""

    def __init__(self, model: Model, weights: ExpertWeights) -> None:
        is_plain = not model.bias and model.activation == Activation(limit=model.activation.limit)
        if weights.format != "fp8_block" or not is_plain or model.hidden % _BLOCK or model.intermediate % _BLOCK:
            raise ValueError("FlashInfer's mega-MoE peer takes block fp8 in whole blocks, with SwiGLU and no bias")
        # Its own switch for one rank: plain CUDA memory in place of NVSHMEM's.
        os.environ["MEGA_NO_DIST"] = "1"
        self._library: Any = importlib.import_module(_PACKAGE)
        packages = {"FlashInfer": "flashinfer-python", "CuTe DSL": "nvidia-cutlass-dsl"}
        self.versions = {name: importlib.metadata.version(package) for name, package in packages.items()}
        self._model = model
        assert weights.gate is not None
        first = _interleave(weights.gate, weights.up, self._library.Fp8GateUpInterleave)
        second = weights.down.values, weights.down.scales
        # The two Nones are the scales of its per-tensor mode.
        self._weights = [(values.transpose(1, 2), scales, None, None) for values, scales in (first, second)]

    def steps(self, case: Case) -> dict[str, Step]:
        model, rows = self._model, len(case.global_ids)
        tiles = functools.partial(self._library.default_knobs, fp8_scale_mode="blockwise")
        # It picks its tile by the token count alone, so the one for as many rows an expert is tried too.
        alike = max(1, _TABLE_TOKENS_PER_EXPERT_ROW * rows * model.top_k // model.experts)
        choices: dict[str, dict[str, Any] | None] = {"its default tile": None}
        if tiles(alike) != tiles(rows):
            choices[f"its tile for {alike} tokens"] = tiles(alike)
        return {f"one rank, {name}": self._step(case, knobs) for name, knobs in choices.items()}

    def _step(self, case: Case, knobs: dict[str, Any] | None) -> Step:
        model, batch = self._model, case.batch
        sizes = model.local_experts, len(case.global_ids), model.top_k, model.hidden, model.intermediate
        buffer = self._library.get_symm_buffer_for_hopper_fp8_mega_moe(
            *sizes, rank=0, world_size=1, fp8_scale_mode="blockwise", knobs=knobs, gate_up_clamp=model.activation.limit
        )
        buffer.x[:], buffer.x_sf[:, : model.hidden // _BLOCK] = batch.activations.values, batch.activations.scales
        buffer.topk_idx[:], buffer.topk_weights[:] = batch.local_ids, batch.topk_weights
        # Given no output, it returns its own and saves a copy.
        return Step(functools.partial(self._library.hopper_fp8_mega_moe, None, *self._weights, buffer))
