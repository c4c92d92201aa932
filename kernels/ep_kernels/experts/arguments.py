"""What the experts' kernels are compiled for (dataclasses), and what they are launched with (named tuples)."""

import dataclasses
from typing import Any, Literal, NamedTuple

import torch
import triton.language as tl

from ep_kernels.experts.weight_layout import WeightLayout
from ep_kernels.numerics.encoding import TRITON_TYPES, Encoding

MOST_HOPPER_SLOTS = 256


@dataclasses.dataclass(frozen=True)
class Rows:
    """A matrix that a kernel reads or writes."""

    encoding: Encoding
    width: int

    @property
    def scale_columns(self) -> int:
        return self.encoding.scale_columns(self.width)


@dataclasses.dataclass(frozen=True)
class Gemm:
    """Everything that a GEMM is compiled for, but its tiling."""

    role: Literal["gate", "up", "down"]
    """"up" includes the gate, unless that is stored in another way and has a GEMM of its own before."""
    batch_layout: str
    """"rows" needs a list of the picks by slot. In "sorted" and "masked", a slot's picks are a run of rows."""
    most_slots: int
    """A power of two."""
    source: Rows
    """In the weights' dtype, or e4m3 for fp8 tensor cores. For 4-bit weights, that is in `FOLDED_ROWS`."""
    weights: WeightLayout
    result_dtype: torch.dtype
    result_width: int
    stored_channels: int
    """The columns of the result that are written."""
    activation: Any = None
    """For "up". `activations.py` reads its fields."""
    reads_gate: bool = False
    """From the result of a "gate"."""
    applies_router_weights: bool = False
    """As if to the rows that "gate" and "up" read, or to those that "down" writes."""
    requantized: Rows | None = None
    """For "up", if its tiles hold whole blocks of this: the form that it leaves the intermediate in."""

    @property
    def on_fp8_cores(self) -> bool:
        return not self.source.encoding.is_plain

    @property
    def is_folded(self) -> bool:
        return self.on_fp8_cores and self.weights.fragments

    @property
    def result_type(self) -> tl.dtype:
        return TRITON_TYPES[self.result_dtype]


class RowMemory(NamedTuple):
    elements: tl.int64
    scales: tl.int64 = 0
    global_scale: tl.int64 = 0
    scale_rows: tl.int32 = 0
    """The rows that the scales were laid out for: the whole batch's, or one slot's if it is masked."""
    slot_scale_bytes: tl.int64 = 0
    """From one slot's scales to the next one's, in a masked batch."""


class WeightMemory(NamedTuple):
    elements: tl.int64
    scales: tl.int64
    zeros: tl.int64
    group_index: tl.int64
    multipliers: tl.int64
    input_multipliers: tl.int64
    biases: tl.int64
    windows: tl.int64


class ResultMemory(NamedTuple):
    rows: RowMemory
    gate: tl.int64 = 0


class PieceMemory(NamedTuple):
    sums: tl.int64
    """Room for two tiles in fp32 for each program."""
    tickets: tl.int64
    """Two int32 for each program. They are zero before a launch, and again after it."""


class Groups(NamedTuple):
    """Each slot's picks."""

    counts: tl.int64
    slots: tl.int32
    router_weights: tl.int64
    order: tl.int64 = 0
    """For "rows": the pick at each position."""
    top_k: tl.int32 = 1
    offsets: tl.int64 = 0
    """For "sorted": each slot's first row."""
    slot_rows: tl.int32 = 0
    """For "masked": the rows that a slot has room for."""
    last_pick: tl.int32 = 0
    """For "rows". After a fault, an `order` that was made as the rows arrived may hold an earlier batch's picks."""


class PickLists(NamedTuple):
    """The `counts` and the `order` of `Groups`, made by a dispatch, and some int32 zeros that the GEMMs may borrow."""

    counts: int
    order: int
    zeros: int
    zero_count: int
    multiprocessors: int
    """That the rank has."""


class Operands(NamedTuple):
    """All that a GEMM is launched with."""

    source: RowMemory
    weights: WeightMemory
    groups: Groups
    result: ResultMemory
    waiting: PieceMemory


class Picks(NamedTuple):
    """The picks of a batch in the layout "rows". One is live if its id is a slot."""

    ids: tl.int64
    router_weights: tl.int64
    rows: tl.int32
    top_k: tl.int32
    slots: tl.int32
