"""What `prepare` hands to the experts."""

import dataclasses
import functools
from collections.abc import Mapping

import torch

from ep_comm.data.quantized import Quantized
from ep_comm.data.route import Route

LAYOUTS = ("rows", "sorted", "masked")
OUT_IN_A_BATCH = "out lies in a batch's memory, which the next step may overwrite; pass a tensor of your own, or none"


class OnDemand(functools.partial[torch.Tensor]):
    """Stands for a batch's `expert_output` until that is read. Callers that bring their own then spare its memory."""


class _Output:
    def __get__(self, batch: "Batch | None", owner: type) -> torch.Tensor:
        if batch is None:
            raise AttributeError("expert_output has no default")
        fields = vars(batch)
        if type(output := fields["expert_output"]) is OnDemand:
            output = fields["expert_output"] = output()
        return output

    def __set__(self, batch: "Batch", output: torch.Tensor | OnDemand) -> None:
        vars(batch)["expert_output"] = output


@dataclasses.dataclass(eq=False)
class Batch:
    """The rows that arrived on this rank, valid until their `finalize`. All are contiguous but column-major scales.

    A dead row has only -1 ids. Its scales are zero and its values unspecified (they may be NaN), so select
    rather than multiply by zero. What experts return for a dead row is never read.

    In the "sorted" and "masked" layouts a row has one pick, so top_k is 1. A masked batch's tensors have a leading
    slot dimension, and its rows past a slot's count are unspecified in every field.
    """

    activations: Quantized
    topk_ids: torch.Tensor
    """int32 [rows, top_k]: global expert ids, -1 where this rank doesn't serve the pick."""
    topk_weights: torch.Tensor
    """fp32 [rows, top_k], 0 where the id is -1."""
    local_ids: torch.Tensor
    """int32 [rows, top_k]: the same picks as slots of this rank."""
    source: torch.Tensor
    """int32 [rows, 2]: each row's rank and token, -1 for a dead row."""
    expert_output: _Output = _Output()
    """[rows, output_size]: where experts may write their result, which saves `finalize` a copy."""
    extras: Mapping[str, torch.Tensor] = dataclasses.field(default_factory=dict)
    """The tensors given to `prepare(extras=...)`, by row, and zero for a dead row."""
    _: dataclasses.KW_ONLY
    layout: str = "rows"
    alignment: int = 1
    """In a sorted or masked batch, each slot's rows start at a multiple of this."""
    counts: torch.Tensor | None = None
    """int32 [slots]: each slot's picks. None in "rows", unless it is exact."""
    offsets: torch.Tensor | None = None
    """int32 [slots + 1], in a sorted batch: where each slot's rows start, and where the last one's fillers end."""
    host_counts: list[int] | None = None
    """`counts` on the host, with `exact=True`."""
    slot_experts: tuple[int, ...] | None = None
    """The expert in each slot when the batch was prepared."""
    route: Route | None = dataclasses.field(default=None, repr=False)


def most_sorted_rows(arrived: int, top_k: int, slots: int, alignment: int) -> int:
    picks = arrived * min(top_k, slots)
    return (picks + min(picks, slots) * (alignment - 1)) // alignment * alignment


def holds(batch: Batch, address: int) -> bool:
    """Whether `address` is in the rows that arrived, or in those that are to return."""
    for tensor in (batch.activations.values, vars(batch)["expert_output"]):
        if not isinstance(tensor, OnDemand) and 0 <= address - tensor.data_ptr() < tensor.nbytes:
            return True
    return False


def origins(batch: Batch) -> torch.Tensor:
    """For each row of a sorted or masked batch, the row that arrived from which it was made. 0 for a dead one."""
    assert batch.route is not None and batch.route.positions is not None
    positions = batch.route.positions
    arrived = torch.arange(len(positions), device=positions.device)[:, None].expand_as(positions)
    # The last entry takes the positions of -1.
    return arrived.new_zeros(batch.local_ids.numel() + 1).index_put_((positions.long(),), arrived)[:-1]


def picks_in_rows(batch: Batch) -> torch.Tensor:
    """bool [all rows, top_k]: which of its token's picks each row serves. Unspecified for a spare row."""
    if batch.route is None or (arrived := batch.route.local_ids) is None:
        return batch.local_ids >= 0
    slots = batch.local_ids.view(-1, 1)
    if not len(arrived):
        return slots.new_zeros((len(slots), arrived.shape[1]), dtype=torch.bool)
    return (arrived[origins(batch)] == slots) & (slots >= 0)
