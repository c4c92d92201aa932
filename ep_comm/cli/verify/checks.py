"""The three checks of a step: rows as they arrive, each rank's partial sums, and the output.

Rows are compared bit for bit. No tolerance on the output could do that job: a scale that is one code off, in one
block of 16 among thousands of elements, moves the output by less than bf16's rounding does.
"""

import dataclasses
import math

import torch

from ep_comm.cli.verify.tokens import Step, Tokens
from ep_comm.data.batch import Batch
from ep_comm.data.formats import encoding_of
from ep_comm.data.quantized import Quantized
from ep_comm.diff.layouts import memory_of
from ep_comm.protocol.step import as_bytes
from ep_kernels.numerics.encoding import Encoding
from ep_kernels.numerics.scale_layout import COLUMN_MAJOR, PACKED, ROW_MAJOR, SWIZZLED

# Rounding x, three weights, the intermediate, the partial and the sum to 16 bits adds up to about 1.3 half-ulps in
# a typical row. In fp32, the order of the sums and the exponential's last bits count for more than rounding.
_TOLERANCES = {torch.bfloat16: 3 * 2.0**-8, torch.float16: 3 * 2.0**-11, torch.float32: 2e-5}
_HALF_ULPS = {"e4m3": 2.0**-4, "e2m1": 2.0**-2}


def tolerance(dtype: torch.dtype, intermediate_format: str) -> float:
    """The largest relative L2 error of a row. A backend that quantizes between its GEMMs is allowed that rounding."""
    return _TOLERANCES[dtype] + _HALF_ULPS.get(encoding_of(intermediate_format).element, 0.0)


def row_errors(actual: torch.Tensor, expected: torch.Tensor, least_size: torch.Tensor | None = None) -> torch.Tensor:
    """Each row's relative L2 error. It is infinite for a NaN, and for anything but zero where zero is expected."""
    distance, size = (actual.double() - expected).norm(dim=1), expected.double().norm(dim=1)
    size = size if least_size is None else size.maximum(least_size)
    return torch.where(distance == 0, 0, distance / size).nan_to_num(math.inf, math.inf)


def worst(errors: torch.Tensor) -> float:
    return errors.max().item() if len(errors) else 0.0


@dataclasses.dataclass(frozen=True)
class Arrived:
    """A batch on the CPU, as bytes, with what the experts made of it."""

    format: str
    values: torch.Tensor
    scales: torch.Tensor | None
    global_scale: torch.Tensor | None
    topk_ids: torch.Tensor
    topk_weights: torch.Tensor
    local_ids: torch.Tensor
    source: torch.Tensor
    partial: torch.Tensor

    @classmethod
    def copy(cls, batch: Batch, partial: torch.Tensor) -> "Arrived":
        x = batch.activations
        scales = None if x.scales is None else memory_of(x.scales).flatten().view(torch.uint8).to("cpu", copy=True)
        global_scale = None if x.global_scale is None else x.global_scale.to("cpu", copy=True)
        rest = batch.topk_ids, batch.topk_weights, batch.local_ids, batch.source, partial
        values = as_bytes(x.values).to("cpu", copy=True)
        return cls(x.format, values, scales, global_scale, *(tensor.to("cpu", copy=True) for tensor in rest))

    @property
    def live(self) -> torch.Tensor:
        return (self.topk_ids >= 0).any(dim=1)

    def origins(self, step: Step) -> torch.Tensor:
        """For each live row, which of the run's tokens it claims to be, or -1 if there is no such token."""
        ranks, tokens = self.source[self.live].long().unbind(dim=1)
        known = ranks.clamp(0, len(step.counts) - 1)
        firsts = torch.tensor([step.first(rank) for rank in range(len(step.counts))])
        exists = (ranks == known) & (tokens >= 0) & (tokens < torch.tensor(step.counts)[known])
        return torch.where(exists, firsts[known] + tokens, -1)


def check_rows(arrived: Arrived, step: Step, tokens: Tokens, sent: Quantized, experts: list[int]) -> str | None:
    """What is wrong with the rows that a rank serving `experts` received. `sent` is all the tokens."""
    slots = torch.full_like(tokens.topk_ids, -1)
    for slot, expert in enumerate(experts):
        slots[tokens.topk_ids == expert] = slot
    due = step.start + (slots[step.start : step.first(len(step.counts))] >= 0).any(dim=1).nonzero()[:, 0]
    live, origins = arrived.live, arrived.origins(step)
    if not torch.equal(origins.sort().values, due):
        missing = int((~torch.isin(due, origins)).sum())
        return f"{missing} of {len(due)} rows are missing, and {len(origins) - len(due) + missing} shouldn't be there"

    served = slots[origins] >= 0
    columns = {
        "values": (arrived.values, as_bytes(sent.values)[origins]),
        "expert ids": (arrived.topk_ids, tokens.topk_ids[origins].where(served, -1)),
        "router weights": (arrived.topk_weights, tokens.topk_weights[origins].where(served, 0)),
        "local ids": (arrived.local_ids, slots[origins]),
    }
    stray_scales = 0
    if sent.scales is not None and arrived.scales is not None:
        count = encoding_of(sent.format).scale_columns(sent._width)
        expected = memory_of(sent.scales).flatten().view(torch.uint8)
        expected = expected[_scale_bytes(len(tokens), count, encoding_of(sent.format))[origins]]
        offsets = _scale_bytes(len(live), count, encoding_of(arrived.format))
        flat = torch.nn.functional.pad(arrived.scales, (0, 1))
        offsets = offsets.clamp(max=len(arrived.scales))
        columns["scales"] = flat[offsets], expected
        stray_scales = int(flat.index_fill(0, offsets[live].flatten(), 0).count_nonzero())
    problems = []
    for name, (actual, expected) in columns.items():
        if len(wrong := live.nonzero()[:, 0][(actual[live] != expected).any(dim=1)]):
            problems.append(f"{len(wrong)} of {len(due)} rows have wrong {name} (the first is row {wrong[0]})")
    if stray_scales:
        problems.append(f"{stray_scales} scale bytes of padding and dead rows aren't zero")
    if (arrived.local_ids[~live] != -1).any():
        problems.append("a dead row has local ids")
    if sent.global_scale is not None and arrived.global_scale is not None:
        if (ours := arrived.global_scale.item()) != sent.global_scale.item():
            problems.append(f"the global scale is {ours:g}, not {sent.global_scale.item():g}")
    return "; ".join(problems) or None


def _scale_bytes(rows: int, columns: int, encoding: Encoding) -> torch.Tensor:
    """Where a consumer looks for each scale's bytes. Spelled out, so that the layout under test can't judge itself."""
    row, column, height = torch.arange(rows)[:, None], torch.arange(columns), math.ceil(rows / 4) * 4
    tile = row // 128 * math.ceil(columns / 4) + column // 4
    offsets = {
        ROW_MAJOR: row * columns + column,
        SWIZZLED: tile * 512 + row % 32 * 16 + row % 128 // 32 * 4 + column % 4,
        COLUMN_MAJOR: column * height + row,
        PACKED: (column // 4 * height + row) * 4 + column % 4,
    }[encoding.scale_layout]
    size = encoding.scale_dtype.itemsize
    return (offsets[:, :, None] * size + torch.arange(size)).flatten(1)
