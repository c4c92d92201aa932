"""What becomes of a tile's sums. `steps` says which of the tile's picks each row is; spare rows repeat the last."""

from typing import NamedTuple

import triton
import triton.language as tl

from ep_kernels.experts.activations import activate, activate_gated
from ep_kernels.experts.arguments import Groups, ResultMemory, WeightMemory
from ep_kernels.experts.conversions import store_requantized
from ep_kernels.experts.main_loops import per_output, per_row
from ep_kernels.experts.scheduler import GemmTile, Span, picks_of
from ep_kernels.numerics import narrow
from ep_kernels.runtime.target import pointer


class Ending(NamedTuple):
    """What the end of a tile reads. All are 0 where the GEMM has no use for them."""

    multipliers: tl.tensor
    biases: tl.tensor
    picks: tl.tensor


@triton.jit
def load_ending(
    weights: WeightMemory, groups: Groups, tile: GemmTile, steps: tl.tensor, outputs: Span, GEMM: tl.constexpr
) -> Ending:
    indices = outputs.first + outputs.steps
    multipliers, biases, picks = 0.0, 0.0, 0
    if GEMM.weights.has_multiplier:
        multipliers = tl.load(pointer(weights.multipliers, tl.float32) + indices)
    if GEMM.weights.has_bias:
        biases = tl.load(pointer(weights.biases, tl.float32) + indices)
    if GEMM.applies_router_weights or GEMM.role == "down":
        picks = picks_of(groups, tile, steps, GEMM)
    return Ending(multipliers, biases, picks)


@triton.jit
def router_weights_of(groups: Groups, picks: tl.tensor) -> tl.tensor:
    return tl.load(groups.router_weights.to(tl.pointer_type(tl.float32)) + picks)


@triton.jit
def complete_linear(
    total: tl.tensor, ending: Ending, groups: Groups, SWAP: tl.constexpr, GEMM: tl.constexpr
) -> tl.tensor:
    """A main loop's sums to the linear layer's result, [rows, outputs]."""
    if GEMM.weights.has_multiplier:
        total *= per_output(ending.multipliers, SWAP)
    if GEMM.applies_router_weights and GEMM.role != "down":
        total *= per_row(router_weights_of(groups, ending.picks), SWAP)
    if GEMM.weights.has_bias:
        total += per_output(ending.biases, SWAP)
    if SWAP:
        total = tl.trans(total)
    return total


@triton.jit
def _place(
    tile: GemmTile, rows: tl.tensor, live: tl.tensor, CHANNELS: tl.constexpr, GEMM: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Where the result's `rows` start, the tile's channels, and which of their elements exist."""
    channels = tile.block * CHANNELS + tl.arange(0, CHANNELS)[None, :]
    return rows.to(tl.int64)[:, None] * GEMM.result_width, channels, live[:, None] & (channels < GEMM.stored_channels)


@triton.jit
def _store(
    x: tl.tensor, result: ResultMemory, tile: GemmTile, rows: tl.tensor, live: tl.tensor, GEMM: tl.constexpr
) -> None:
    starts, channels, mask = _place(tile, rows, live, x.shape[1], GEMM)
    pointers = pointer(result.rows.elements, GEMM.result_type) + starts + channels
    tl.store(pointers, narrow.round_to(x, GEMM.result_type), mask)


@triton.jit
def activated(
    x: tl.tensor, result: ResultMemory, tile: GemmTile, positions: tl.tensor, live: tl.tensor, GEMM: tl.constexpr
) -> tl.tensor:
    """From [rows, outputs] to [rows, channels]."""
    ACTIVATION: tl.constexpr = GEMM.activation
    if GEMM.weights.gated:
        ROWS: tl.constexpr = x.shape[0]
        OUTPUTS: tl.constexpr = x.shape[1]
        gate, up = tl.split(tl.permute(tl.reshape(x, (ROWS, OUTPUTS // 16, 2, 8)), (0, 1, 3, 2)))
        x = tl.reshape(activate_gated(gate, up, ACTIVATION), (ROWS, OUTPUTS // 2))
    elif GEMM.reads_gate:
        starts, channels, mask = _place(tile, positions, live, x.shape[1], GEMM)
        gate = tl.load(pointer(result.gate, tl.float32) + starts + channels, mask, other=0.0)
        x = activate_gated(gate, x, ACTIVATION)
    elif GEMM.role == "up":
        x = activate(x, ACTIVATION)
    return x


@triton.jit
def store_by_position(
    x: tl.tensor, result: ResultMemory, tile: GemmTile, steps: tl.tensor, live: tl.tensor, GEMM: tl.constexpr
) -> None:
    """The end of "up", which applies the activation function, and of "gate", which leaves that to "up"."""
    positions = tile.first_position + steps
    x = activated(x, result, tile, positions, live, GEMM)
    if GEMM.requantized is None:
        _store(x, result, tile, positions, live, GEMM)
    else:
        RESULT: tl.constexpr = GEMM.requantized
        if tl.constexpr(RESULT.width) % x.shape[1] != 0:
            # Channels that overhang repeat the last one, and would count towards its block's scale.
            x = tl.where(tile.block * x.shape[1] + tl.arange(0, x.shape[1])[None, :] < RESULT.width, x, 0.0)
        store_requantized(narrow.round_to(x, GEMM.result_type), result.rows, positions, live, tile.block, RESULT)


@triton.jit
def store_by_pick(
    x: tl.tensor,
    result: ResultMemory,
    groups: Groups,
    tile: GemmTile,
    picks: tl.tensor,
    live: tl.tensor,
    GEMM: tl.constexpr,
) -> None:
    """The end of "down"."""
    if GEMM.applies_router_weights:
        x *= router_weights_of(groups, picks)[:, None]
    _store(x, result, tile, picks, live, GEMM)
