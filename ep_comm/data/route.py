"""Where the picks of one step went."""

import dataclasses

import torch

from ep_comm.data.device_table import DeviceTable
from ep_kernels.experts.arguments import PickLists


@dataclasses.dataclass(eq=False, slots=True)
class Route:
    """Filled in by whoever sees the picks first, and read by the experts and the return. A batch's copies share it."""

    picks_per_slot: float
    """If routing were even. Experts choose their tiles by it."""
    table: DeviceTable | None = None
    positions: torch.Tensor | None = None
    """int32 [rows that arrived, picks]: where each row's results are, then -1. None if each has one, in its place."""
    lists: PickLists | None = None
    """Set if the dispatch has listed the picks by slot. Each pick then has a result, and `positions` are its slots."""
    local_ids: torch.Tensor | None = None
    weights: torch.Tensor | None = None
    """Both [rows that arrived, top_k]: the picks from which a sorted or masked batch was made."""
    applied: tuple[torch.Tensor, ...] = ()
    """The router weights with which an `Experts` has run on such a batch."""

    def were_applied(self, weights: torch.Tensor) -> bool:
        return any(used is weights or used.data_ptr() == weights.data_ptr() != 0 for used in self.applied)
