"""Checks the rows that a rank received, bit for bit.

No tolerance on the output could do that job: a scale that is one code off, in one block of 16 among thousands of
elements, moves the output by less than bf16's rounding does.
"""

import dataclasses
import itertools
import math
from collections.abc import Iterator

import torch

from ep_comm.cli.arrangement import Arrangement
from ep_comm.cli.verify.tokens import Step, Tokens
from ep_comm.data.batch import Batch
from ep_comm.data.formats import encoding_of
from ep_comm.data.quantized import Quantized
from ep_comm.diff import batches
from ep_comm.diff.layouts import memory_of
from ep_comm.protocol.step import as_bytes
from ep_kernels.numerics.encoding import Encoding
from ep_kernels.numerics.scale_layout import COLUMN_MAJOR, PACKED, ROW_MAJOR, SWIZZLED


def _bytes_of(scales: torch.Tensor) -> torch.Tensor:
    return memory_of(scales).flatten().view(torch.uint8)


@dataclasses.dataclass(frozen=True)
class Arrived:
    """A batch on the CPU, as one list of rows, with what the experts made of it. Values and scales are bytes."""

    format: str
    shape: tuple[int, ...]
    """[rows], or [slots, rows] if masked."""
    host_counts: list[int] | None
    scales: torch.Tensor | None
    global_scale: torch.Tensor | None
    counts: torch.Tensor | None
    offsets: torch.Tensor | None
    live: torch.Tensor
    values: torch.Tensor
    topk_ids: torch.Tensor
    topk_weights: torch.Tensor
    local_ids: torch.Tensor
    source: torch.Tensor
    partial: torch.Tensor

    @classmethod
    def copy(cls, batch: Batch, partial: torch.Tensor) -> "Arrived":
        x = batch.activations
        values, *rest = (
            batches.by_row(batch, tensor)
            for tensor in (x.values, batch.topk_ids, batch.topk_weights, batch.local_ids, batch.source, partial)
        )
        scales = None if x.scales is None else _bytes_of(x.scales)
        tensors = scales, x.global_scale, batch.counts, batch.offsets, batches.live_rows(batch), as_bytes(values), *rest
        copies = [None if tensor is None else tensor.to("cpu", copy=True) for tensor in tensors]
        return cls(x.format, tuple(batch.source.shape[:-1]), batch.host_counts, *copies)  # type: ignore[arg-type]

    def origins(self, step: Step) -> torch.Tensor:
        """For each live row, which of the run's tokens it claims to be, or -1 if there is no such token."""
        ranks, tokens = self.source[self.live].long().unbind(dim=1)
        known = ranks.clamp(0, len(step.counts) - 1)
        firsts = torch.tensor([step.first(rank) for rank in range(len(step.counts))])
        exists = (ranks == known) & (tokens >= 0) & (tokens < torch.tensor(step.counts)[known])
        return torch.where(exists, firsts[known] + tokens, -1)


def check_rows(
    arrived: Arrived, arrangement: Arrangement, step: Step, tokens: Tokens, sent: Quantized, experts: list[int]
) -> str | None:
    """What is wrong with the rows that a rank serving `experts` received. `sent` is all the tokens."""
    slots = torch.full_like(tokens.topk_ids, -1)
    for slot, expert in enumerate(experts):
        slots[tokens.topk_ids == expert] = slot
    slots[: step.start] = slots[step.first(len(step.counts)) :] = -1
    picked = slots == torch.arange(len(experts))[:, None, None]
    origins = arrived.origins(step)
    if arrangement.layout == "rows":
        due, counts = (slots >= 0).any(dim=1).nonzero()[:, 0], picked.sum(dim=(1, 2))
        served = slots[origins] >= 0
        picks = (
            tokens.topk_ids[origins].where(served, -1),
            tokens.topk_weights[origins].where(served, 0),
            slots[origins],
        )
    else:
        (row_slots, due), counts = picked.any(dim=2).nonzero().T, picked.any(dim=2).sum(dim=1)
        added = tokens.topk_weights[due].where(picked[row_slots, due], 0).sum(dim=1, keepdim=True)
        picks = torch.tensor(experts, dtype=torch.int64)[row_slots, None], added, row_slots[:, None]
    if not torch.equal(origins.sort().values, due.sort().values):
        found, wanted = (torch.bincount(rows + 1, minlength=len(tokens) + 1) for rows in (origins, due))
        missing = int((wanted - found).clamp(min=0).sum())
        return f"{missing} of {len(due)} rows are missing, and {len(origins) - len(due) + missing} shouldn't be there"
    if arrangement.layout != "rows" and not torch.equal(origins, due):
        return "the rows aren't in order of slot, then rank, then token"
    problems = [*_wrong_groups(arrived, arrangement, counts.tolist()), *_wrong_contents(arrived, origins, picks, sent)]
    return "; ".join(problems) or None


def _wrong_groups(arrived: Arrived, arrangement: Arrangement, counts: list[int]) -> Iterator[str]:
    """Of a batch that has the right live rows."""
    expected: dict[str, object] = {}
    if arrangement.exact:
        expected = {"counts": counts, "host_counts": counts, "shape": (int(arrived.live.sum()),)}
    if arrangement.layout != "rows":
        expected["counts"] = counts
    if arrangement.layout == "sorted":
        sizes = [math.ceil(count / arrangement.alignment) * arrangement.alignment for count in counts]
        expected["offsets"] = offsets = [0, *itertools.accumulate(sizes)]
        expected |= {"shape": (offsets[-1],)} if arrangement.exact else {}
        rows = [start + row for start, count in zip(offsets, counts, strict=False) for row in range(count)]
        if arrived.live.nonzero()[:, 0].tolist() != rows:
            yield f"the slots' rows don't start at multiples of {arrangement.alignment}"
    for name, right in expected.items():
        found = getattr(arrived, name)
        if (found := found.tolist() if isinstance(found, torch.Tensor) else found) != right:
            yield f"the batch has {name} {found}, not {right}"


def _wrong_contents(
    arrived: Arrived, origins: torch.Tensor, picks: tuple[torch.Tensor, ...], sent: Quantized
) -> Iterator[str]:
    live, is_masked = arrived.live, len(arrived.shape) == 2
    differences = {
        "values": arrived.values[live] != as_bytes(sent.values)[origins],
        "expert ids": arrived.topk_ids[live] != picks[0],
        # The weights of a repeated pick are added, in any order.
        "router weights": ~torch.isclose(arrived.topk_weights[live], picks[1], 2**-22 * (picks[1].shape[1] == 1), 0),
        "local ids": arrived.local_ids[live] != picks[2],
    }
    stray_scales = 0
    if sent.scales is not None and arrived.scales is not None:
        columns = encoding_of(sent.format).scale_columns(sent.width)
        expected = _bytes_of(sent.scales)[_scale_bytes((len(sent.values),), columns, encoding_of(sent.format))[origins]]
        offsets = _scale_bytes(arrived.shape, columns, encoding_of(arrived.format))[live].clamp(max=len(arrived.scales))
        flat = torch.nn.functional.pad(arrived.scales, (0, 1))
        differences["scales"] = flat[offsets] != expected
        stray_scales = int(flat.index_fill(0, offsets.flatten(), 0).count_nonzero())
    for name, differs in differences.items():
        if len(wrong := live.nonzero()[:, 0][differs.any(dim=1)]):
            yield f"{len(wrong)} of {len(origins)} rows have wrong {name} (the first is row {wrong[0]})"
    if stray_scales and not is_masked:
        yield f"{stray_scales} scale bytes of padding and dead rows aren't zero"
    if not is_masked and (arrived.local_ids[~live] != -1).any():
        yield "a dead row has local ids"
    if sent.global_scale is not None and arrived.global_scale is not None:
        if (ours := arrived.global_scale.item()) != sent.global_scale.item():
            yield f"the global scale is {ours:g}, not {sent.global_scale.item():g}"


def _scale_bytes(shape: tuple[int, ...], columns: int, encoding: Encoding) -> torch.Tensor:
    """Where a consumer looks for each row's scales. Spelled out, so that the layout under test can't judge itself."""
    slots, rows = (1, *shape)[-2:]
    row, column = torch.arange(rows)[:, None], torch.arange(columns)
    height, words = math.ceil(rows / 4) * 4, math.ceil(columns / 4)
    in_tile = row % 32 * 16 + row % 128 // 32 * 4 + column % 4
    slot_size, in_slot = {
        ROW_MAJOR: (rows * columns, row * columns + column),
        SWIZZLED: (math.ceil(rows / 128) * words * 512, (row // 128 * words + column // 4) * 512 + in_tile),
        COLUMN_MAJOR: (height * columns, column * height + row),
        PACKED: (height * words * 4, (column // 4 * height + row) * 4 + column % 4),
    }[encoding.scale_layout]
    offsets, size = torch.arange(slots)[:, None, None] * slot_size + in_slot, encoding.scale_dtype.itemsize
    return (offsets[..., None] * size + torch.arange(size)).view(slots * rows, columns * size)
