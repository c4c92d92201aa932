"""What the host passes to the transport kernels. Memory goes as addresses, and 0 stands for none.

A kernel takes any tuple of the right fields. Where every step would pay for naming them, the host passes a plain one.
"""

from typing import NamedTuple

import triton.language as tl


class Lane(NamedTuple):
    """The memory of one batch in flight on one rank, as a `LaneMap` describes it."""

    own: tl.int64
    """The part that peers can write."""
    local: tl.int64
    rank: tl.int32


class Inputs(NamedTuple):
    """What a dispatch sends."""

    x: tl.int64
    """Without it, only the picks are sent."""
    x_scales: tl.int64
    """Row-major, if `x` is quantized already."""
    ids: tl.int64
    id_bytes: tl.int32
    weights: tl.int64
    extras: tl.int64
    table: tl.int64
    places: tl.int64
    """For a return by pick: int32 [tokens, top_k], which the dispatch fills."""
    scale_address: tl.int64
    scale_value: tl.float32
    """The global scale, unless it is at `scale_address`."""


class Header(NamedTuple):
    """The fields of a step's header that the host knows."""

    format_code: tl.int32
    tag: tl.int64
    extras_code: tl.int64
    token_count: tl.int32
    max_tokens: tl.int32


class Unpack(NamedTuple):
    expert_load: tl.int64
    zero_dead_rows: tl.int32
    grouped_slots: tl.int32
    """This rank's slots, if their picks are to be counted and listed, and otherwise 0."""


class Returned(NamedTuple):
    """Where the sums of tokens `first` to `end` lie: in one run of `run_rows` for each rank that served them."""

    rows: tl.int64
    """Where token 0 would be in the first run."""
    run_rows: tl.int32
    first: tl.int32
    end: tl.int32
