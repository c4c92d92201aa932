"""PyTorch's CUTLASS grouped GEMM in bf16: between vLLM's permute, activation and unpermute kernels, and alone."""

import functools

import torch
from torch.nn.functional import grouped_mm

from benchmarks.experts_problem import Case, Model, Step
from benchmarks.peers.vllm_shared import activation_config, activation_kind, expert_map, fused_projections, vllm_version
from ep_comm.data.weights import ExpertWeights
from ep_comm.experts.padding import fit
from ep_comm.experts.torch_backend import activate


class _GroupedGemms:
    """The GEMM has no bias, and adding one takes a pass over the result. So biases become one more input instead.

    That input is a column of ones for the first GEMM, and a channel of constant activation for the second.
    """

    def __init__(self, model: Model, weights: ExpertWeights) -> None:
        self._model, self.versions = model, dict[str, str]()
        hidden, intermediate = model.hidden, model.intermediate
        spare = 64 if model.bias else 0
        first, second = fused_projections(weights, hidden + spare, intermediate + spare)
        self._first, self._second = first.values, fit(second.values, hidden, intermediate + spare)
        if model.bias:
            self._first[:, :, hidden] = first.bias
            self._first[:, [intermediate, 2 * intermediate + spare], hidden] = 1
            constant = activate(torch.ones(()), torch.ones(()), model.activation).bfloat16().item()
            self._second[:, :, intermediate] = weights.down.bias / constant

    def _input(self, case: Case) -> torch.Tensor:
        x = case.batch.activations.values
        return torch.nn.functional.pad(x, (0, self._first.shape[2] - x.shape[1]), value=1)


class GroupedMm(_GroupedGemms):
    def __init__(self, model: Model, weights: ExpertWeights) -> None:
        super().__init__(model, weights)
        self.versions = vllm_version()

    def steps(self, case: Case) -> dict[str, Step]:
        from vllm.model_executor.layers.fused_moe import moe_permute_unpermute as permutation
        from vllm.model_executor.layers.fused_moe.activation import apply_moe_activation

        model, x, output = self._model, self._input(case), torch.empty_like(case.batch.expert_output)
        kind, slots, config = activation_kind(model), expert_map(model, x.device), activation_config(model)
        counts = model.experts, model.local_experts
        scratch = permutation.MoEPermuteScratch(*counts, x.device)

        def run(skips_other_ranks: bool) -> torch.Tensor:
            rows, _, starts, inverse, _ = permutation.moe_permute(
                x, None, case.global_ids, *counts, slots, scratch=scratch
            )
            ends, hidden = starts[1:].int(), x.new_empty((len(rows), self._second.shape[2]))
            gate_up, valid = grouped_mm(rows, self._first.mT, offs=ends), ends[-1:] if skips_other_ranks else None
            apply_moe_activation(kind, hidden, gate_up, activation_config=config, valid_token_counts=valid)
            picks = grouped_mm(hidden, self._second.mT, offs=ends)
            permutation.moe_unpermute(output, picks, case.batch.topk_weights, inverse, starts)
            return output

        steps = {"with vLLM's helper kernels": Step(functools.partial(run, False))}
        if slots is not None:
            steps["with vLLM's helper kernels, activating only this rank's picks"] = Step(functools.partial(run, True))
        return steps


class GroupedMmAlone(_GroupedGemms):
    """Only the two GEMMs are timed, so no expert layer built on them can be faster."""

    def steps(self, case: Case) -> dict[str, Step]:
        ids = case.batch.local_ids
        tokens, picks = (ids >= 0).nonzero(as_tuple=True)
        slots, order = ids[tokens, picks].sort(stable=True)
        tokens, picks = tokens[order], picks[order]
        ends = slots.bincount(minlength=len(self._first)).cumsum(0).int()
        rows = self._input(case)[tokens]
        gate, up = grouped_mm(rows, self._first.mT, offs=ends).float().chunk(2, dim=1)
        hidden = activate(gate, up, self._model.activation).bfloat16()

        def run() -> torch.Tensor:
            grouped_mm(rows, self._first.mT, offs=ends)
            return grouped_mm(hidden, self._second.mT, offs=ends)

        def finish(result: torch.Tensor) -> torch.Tensor:
            weighted = result * case.batch.topk_weights[tokens, picks, None]
            return weighted.new_zeros((len(ids), weighted.shape[1])).index_add_(0, tokens, weighted)

        return {"the two GEMMs alone": Step(run, finish)}
