"""The return of a communicator's only rank, if each pick has a result: it adds them straight into the output."""

import triton
import triton.language as tl

from ep_kernels.comm.arguments import Lane
from ep_kernels.comm.combine import store_totals
from ep_kernels.comm.layout import FAULT, HALTED, RETURNING_STEP, SENDING_STEP
from ep_kernels.picks.sums import ANY_SLOT, Partials, add_listed
from ep_kernels.runtime.target import follow_previous_kernel, pointer


@triton.jit
def lone_return_kernel(
    lane: Lane,
    partials: Partials,
    out: tl.int64,
    token_count: tl.int32,
    LANE: tl.constexpr,
    ADDING: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """One program a tile."""
    SHAPES: tl.constexpr = LANE.rows
    TILES: tl.constexpr = (SHAPES.output + ADDING.columns - 1) // ADDING.columns
    follow_previous_kernel()
    state, program = pointer(lane.local, tl.int64), tl.program_id(0)
    healthy = tl.load(state + FAULT) == 0
    tile, tokens = program % TILES, (program // TILES).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    total, _ = add_listed(partials, tokens, tokens < token_count, SHAPES.top_k, ANY_SLOT, tile, ADDING)
    store_totals(out, tokens, token_count, tile, tl.where(healthy, total, float("nan")), SHAPES)
    if program == 0:
        tl.store(state + SENDING_STEP, tl.load(state + RETURNING_STEP) + 1)
        tl.store(state + HALTED, 1, ~healthy)
