"""Collectives among the live ranks, on tensors that still have a part for each lost rank."""

import torch

from ep_comm.transports.base import Site
from ep_comm.transports.collective.engine import Engine, Work


class WithGaps:
    """A lost rank's part of a source is left out, and its part of an output stays as it was."""

    def __init__(self, engine: Engine, site: Site) -> None:
        self._engine, self._live, self._size = engine, list(site.live), site.size
        self._rows = torch.tensor(self._live, device=site.device)

    def _live_parts(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor.view(self._size, -1).index_select(0, self._rows)

    def _spread(self, work: Work, parts: torch.Tensor, output: torch.Tensor) -> Work:
        def finish() -> None:
            work()
            output.view(self._size, -1).index_copy_(0, self._rows, parts)

        return finish

    def all_gather(self, output: torch.Tensor, source: torch.Tensor) -> Work:
        if not source.numel():
            return lambda: None
        parts = output.new_zeros((len(self._live), source.numel()))
        return self._spread(self._engine.all_gather(parts, source), parts, output)

    def reduce_scatter(self, output: torch.Tensor, source: torch.Tensor) -> Work:
        return self._engine.reduce_scatter(output, self._live_parts(source) if source.numel() else source)

    def all_to_all(self, output: torch.Tensor, source: torch.Tensor, incoming: list[int], outgoing: list[int]) -> Work:
        if incoming:
            sizes = ([each[rank] for rank in self._live] for each in (incoming, outgoing))
            return self._engine.all_to_all(output, source, *sizes)
        parts = torch.zeros_like(sent := self._live_parts(source))
        return self._spread(self._engine.all_to_all(parts, sent, [], []), parts, output)
