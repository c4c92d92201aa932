"""DeepGEMM in block fp8: its two grouped GEMMs alone, and MegaMoE, which is a whole layer in one kernel.

It is the copy that vLLM 0.36 carries, unless `deep_gemm` is installed.
"""

import functools
import importlib
import importlib.util
import types
from typing import Any

import torch

from benchmarks.experts_problem import Case, Model, Step
from benchmarks.peers.vllm_shared import fused_projections, vllm_version
from benchmarks.regrouping import regroup, sum_by_row
from ep_comm import Batch, Quantized, quantize
from ep_comm.data.weights import ExpertWeights
from ep_comm.experts.torch_backend import activate
from ep_kernels.numerics.sizes import round_up

_FORMAT = "fp8_block_column_major"


class _BlockFp8:
    def __init__(self, model: Model, weights: ExpertWeights) -> None:
        if weights.format != "fp8_block" or model.bias or model.hidden % 128 or model.intermediate % 128:
            raise ValueError("the DeepGEMM peer takes block fp8 in whole blocks, with no bias")
        is_installed = importlib.util.find_spec("deep_gemm") is not None
        self._library: Any = importlib.import_module("deep_gemm" if is_installed else "vllm.third_party.deep_gemm")
        self.versions = {"DeepGEMM": self._library.__version__} | ({} if is_installed else vllm_version())
        # Programmatic dependent launch, as in vLLM.
        self._library.set_pdl(True)
        self._model = model
        self._weights = [(p.values, p.scales) for p in fused_projections(weights, model.hidden, model.intermediate)]


class DeepGemmAlone(_BlockFp8):
    """Rows are grouped, and the intermediate is made, outside the timing. So no layer built on these can be faster."""

    def steps(self, case: Case) -> dict[str, Step]:
        slots, rows = self._model.local_experts, len(case.global_ids)
        alignment = self._library.get_mk_alignment_for_contiguous_layout()
        # The masked GEMM writes whole tiles, of up to 256 rows.
        layouts = {"masked": ("masked", 256), "contiguous": ("sorted", alignment)}
        return {name: self._step(*regroup(case.batch, slots, *layout), rows) for name, layout in layouts.items()}

    def _multiply(self, x: Quantized, index: int, result: torch.Tensor, batch: Batch, expected: int) -> torch.Tensor:
        operands = (x.values, x.scales), self._weights[index], result
        if batch.layout == "masked":
            self._library.m_grouped_fp8_gemm_nt_masked(*operands, batch.counts, expected)
        else:
            self._library.m_grouped_fp8_gemm_nt_contiguous(*operands, batch.local_ids[: len(result), 0])
        return result

    def _step(self, batch: Batch, origins: torch.Tensor, rows: int) -> Step:
        model, expected = self._model, max(1, round(batch.counts.float().mean().item()))
        used = slice(None if batch.layout == "masked" else int(batch.offsets[-1]))
        x = Quantized(_FORMAT, batch.activations.values[used], batch.activations.scales[used])
        first = batch.expert_output.new_zeros((*x.values.shape[:-1], 2 * model.intermediate))
        gate, up = self._multiply(x, 0, first, batch, expected).float().chunk(2, dim=-1)
        flat = quantize(activate(gate, up, model.activation).flatten(0, -2), "fp8_block")
        hidden = Quantized(_FORMAT, flat.values.view(gate.shape), flat.scales.view(*gate.shape[:-1], -1))

        def run() -> torch.Tensor:
            self._multiply(x, 0, first, batch, expected)
            return self._multiply(hidden, 1, batch.expert_output[used], batch, expected)

        return Step(run, lambda result: sum_by_row(result * batch.topk_weights[used], origins[used], rows))


class MegaMoe(_BlockFp8):
    """On one rank, since it needs the whole GPU. Its input is quantized and staged outside the timing, like ours."""

    def __init__(self, model: Model, weights: ExpertWeights) -> None:
        super().__init__(model, weights)
        self._weights = self._library.transform_weights_for_mega_moe(*self._weights)

    def steps(self, case: Case) -> dict[str, Step]:
        model, batch, rows = self._model, case.batch, len(case.global_ids)
        alone = types.SimpleNamespace(size=lambda: 1, rank=lambda: 0, barrier=lambda: None)
        sizes = model.local_experts, round_up(rows, 128), model.top_k, model.hidden, model.intermediate
        buffer = self._library.SymmBuffer(alone, *sizes, mma_type="fp8xfp8")
        buffer.x[:rows], buffer.x_sf[:rows] = batch.activations.values, batch.activations.scales
        buffer.topk_idx[:rows], buffer.topk_weights[:rows] = batch.local_ids, batch.topk_weights
        output = torch.empty_like(batch.expert_output)

        def run(tokens_for_tile: int) -> torch.Tensor:
            options = {"activation_clamp": model.activation.limit, "num_tokens_for_block_m": tokens_for_tile}
            self._library.fp8_fp4_mega_moe(output, *self._weights, buffer, **options)
            return output

        # It sizes its tile as if every pick were this rank's, so the rank's true share is tried too.
        counts = {rows, max(1, rows * model.local_experts // model.experts)}
        return {f"one rank, a tile for {n} tokens": Step(functools.partial(run, n)) for n in sorted(counts)}
