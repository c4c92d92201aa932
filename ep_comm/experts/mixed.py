"""A layer whose experts are stored in different ways: a backend for each way, whose results are added in fp32."""

from collections.abc import Callable

import torch

from ep_comm.data.batch import Batch
from ep_comm.data.route import Route
from ep_comm.data.weights import ExpertWeights
from ep_comm.experts.backend import Backend, picks_per_slot


class Mixed(Backend):
    def __init__(self, weights: ExpertWeights, implementation: Callable[[ExpertWeights], Backend]) -> None:
        slot_of = {expert: slot for slot, expert in enumerate(weights.expert_ids)}
        parts = sorted(weights.parts, key=lambda part: slot_of[part.expert_ids[0]])
        self._backends = [implementation(part) for part in parts]
        self._slots = [[slot_of[expert] for expert in part.expert_ids] for part in parts]
        self.formats = tuple(f for f in self._backends[0].formats if all(f in b.formats for b in self._backends))
        # For each part, its own slot by the layer's. The last column serves the ids that are no slot.
        self._tables = torch.full((len(parts), len(slot_of) + 1), -1, dtype=torch.int32, device=weights.device)
        for table, slots in zip(self._tables, self._slots, strict=True):
            table[slots] = torch.arange(len(slots), dtype=torch.int32, device=weights.device)

    def _configured(self) -> list[Backend]:
        for backend in self._backends:
            backend.batch_invariant = self.batch_invariant
        return self._backends

    def tensors(self) -> dict[str, torch.Tensor]:
        """Here the first dimension counts one part's slots."""
        return {f"{i} {name}": t for i, backend in enumerate(self._backends) for name, t in backend.tensors().items()}

    def constants(self) -> list[torch.Tensor]:
        return [self._tables, *(tensor for backend in self._backends for tensor in backend.constants())]

    @property
    def storage(self) -> str:
        return "; ".join(f"slots {slots}: {b.storage}" for slots, b in zip(self._slots, self._backends, strict=True))

    def intermediate_format(self, format: str) -> str:
        formats = (backend.intermediate_format(format) for backend in self._backends)
        return next((own for own in formats if own != "none"), "none")

    def main_loops(self, format: str) -> str | None:
        return "; ".join(dict.fromkeys(filter(None, (own.main_loops(format) for own in self._configured())))) or None

    def warm_up(self, format: str, width: int, output: tuple[torch.dtype, int], layout: str) -> None:
        for backend in self._configured():
            backend.warm_up(format, width, (torch.float32, output[1]), "rows")

    def run(self, batch: Batch) -> None:
        columns = batch.local_ids.clamp(-1, self._tables.shape[1] - 1)
        route = Route(picks_per_slot(batch, self._tables.shape[1] - 1))
        total = torch.zeros_like(batch.expert_output, dtype=torch.float32)
        for backend, table in zip(self._configured(), self._tables, strict=True):
            ids, partial = table[columns], torch.zeros_like(total)
            shares = batch.topk_weights.masked_fill(ids < 0, 0)
            backend.run(Batch(batch.activations, batch.topk_ids, shares, ids, batch.source, partial, route=route))
            total += partial
        batch.expert_output.copy_(total)
