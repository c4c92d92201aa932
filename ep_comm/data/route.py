"""Where the picks of one step went."""

import dataclasses
from typing import NamedTuple

import torch

from ep_comm.data.device_table import DeviceTable, is_capturing
from ep_comm.data.placement import Placement, Table
from ep_kernels.comm.layout import ID_MASK
from ep_kernels.experts.arguments import PickLists


class Sizes(NamedTuple):
    """What an exact step has read on the host."""

    counts: torch.Tensor
    host_counts: list[int]
    live_rows: int


@dataclasses.dataclass(frozen=True, eq=False)
class KeptRoute:
    """What outlives a step, so that later ones can send other rows the same way, or bring other rows back.

    The same picks on the same table give the same rows in the same order.
    """

    picks: torch.Tensor
    """This rank's ids, or the `places` of a return by pick, which hold them."""
    holds_places: bool
    layout: str
    alignment: int
    max_tokens: int | None
    sizes: Sizes | None
    fixed_rows: int
    placement: Placement | None
    """None for the communicator's own, so that another communicator with the same table can take the route."""
    table: Table
    tag_code: int
    was_captured: bool
    number: int
    """If not 0, it goes into later steps' tags, so that ranks that take different routes fault."""

    def topk_ids(self) -> torch.Tensor:
        return torch.where(self.picks >= 0, self.picks & ID_MASK.value, -1) if self.holds_places else self.picks

    def __reduce__(self) -> tuple[type[None], tuple[()]]:
        """A batch that is saved or copied must not take the communicator along."""
        return type(None), ()


@dataclasses.dataclass(eq=False, slots=True)
class Route:
    """Filled in by whoever sees the picks first, and read by the experts and the return. A batch's copies share it."""

    picks_per_slot: float
    """If routing were even. Experts choose their tiles by it."""
    table: DeviceTable | None = None
    spared_multiprocessors: int = 0
    """The exchange of another batch may be using so many, so the experts leave them free."""
    depends_on_copies: bool = False
    """Which picks are added on one rank depends on the token's index."""
    positions: torch.Tensor | None = None
    """int32 [rows that arrived, picks]: where each row's results are, then -1. None if each has one, in its place.

    In a return by pick, a result is in its own pick's column.
    """
    pick_positions: torch.Tensor | None = None
    """Of a sorted batch, or a return by pick: the same numbers, each in its own pick's column."""
    places: torch.Tensor | None = None
    """For a return by pick: int32 [tokens, top_k], the rank, slot and id of each of this rank's own picks, or -1."""
    lists: PickLists | None = None
    """Set if the dispatch has listed the picks by slot."""
    has_pick_results: bool = False
    """The return gets a result for each pick, and `positions` are the picks' slots."""
    local_ids: torch.Tensor | None = None
    weights: torch.Tensor | None = None
    """Both [rows that arrived, top_k]: the picks from which a sorted or masked batch was made."""
    sizes: Sizes | None = None
    for_gradients: tuple[KeptRoute, torch.Tensor | None] | None = None
    """If the step takes part in autograd: this route to keep, and what ties its two backward passes together."""
    applied: tuple[torch.Tensor, ...] = ()
    """The router weights with which an `Experts` has run on such a batch."""

    def expect_pick_results(self, slots: torch.Tensor | None) -> None:
        """With None, a result for each row again."""
        self.has_pick_results, self.positions = slots is not None, slots

    def were_applied(self, weights: torch.Tensor) -> bool:
        """A copy of `weights` counts as much as they do, so only ones don't. A capture can't read whether they are."""
        return any(used is weights or is_capturing(used.device) or bool((used != 1).any()) for used in self.applied)
