"""vLLM's experts behind FlashInfer's one-sided all-to-all, writing straight into its workspace."""

from typing import Any

import torch

from benchmarks.experts_problem import Case, Model, Step
from benchmarks.peers.flashinfer_all_to_all import Rows
from benchmarks.peers.marlin import Marlin
from benchmarks.peers.vllm_triton import VllmTriton
from ep_comm import ExpertWeights
from ep_kernels.numerics.sizes import round_up


def _expert_map(model: Model, weights: ExpertWeights) -> torch.Tensor:
    """Each expert's slot or -1. Dead rows hold the id just past its end, so a -1 lies there too."""
    slots = torch.full((model.experts + 1,), -1, dtype=torch.int32)
    slots[list(weights.expert_ids)] = torch.arange(model.local_experts, dtype=torch.int32)
    return slots.to(weights.device)[:-1]


class MarlinRank(Marlin):
    def __init__(self, model: Model, weights: ExpertWeights) -> None:
        super().__init__(model, weights)
        self._constants["expert_map"] = _expert_map(model, weights)

    @staticmethod
    def width(model: Model) -> int:
        """vLLM pads tokens for Marlin before it sends them."""
        return round_up(model.hidden, 256)

    def steps_for(self, rows: Rows) -> dict[str, Step]:
        self._constants["output"] = rows.expert_output
        return self.steps(Case(rows, rows.topk_ids))


class VllmTritonRank(VllmTriton):
    def __init__(self, model: Model, weights: ExpertWeights) -> None:
        super().__init__(model, weights)
        self._expert_map = _expert_map(model, weights)

    @staticmethod
    def width(model: Model) -> int:
        return model.hidden

    def _arguments(self, case: Case) -> dict[str, Any]:
        return super()._arguments(case) | {"output": case.batch.expert_output}

    def steps_for(self, rows: Rows) -> dict[str, Step]:
        return self.steps(Case(rows, rows.topk_ids))
