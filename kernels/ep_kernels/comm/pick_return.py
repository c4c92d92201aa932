"""The return by pick: each pick's result goes home with its router weight, and is added there in the router's order.

A *result row* is the result in its wire form, and then its weight. A rank's *room* has one for each of its picks.

In the one-sided protocol a rank pushes result rows straight into its peers' rooms. A room is free to overwrite because
its owner raised `arrived` for this step after it had added up the previous one. A rank whose wait for those flags
failed has only dead rows, so it pushes nothing.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from ep_kernels.comm.arguments import Lane
from ep_kernels.comm.combine import load_returned, store_totals
from ep_kernels.comm.copy import store_wide
from ep_kernels.comm.faults import peer_bases, raise_on_all_ranks, wait_for_all_ranks
from ep_kernels.comm.layout import ARRIVALS, FAULT, HALTED, ID_MASK, RETURNING_STEP, SENDING_STEP
from ep_kernels.comm.pack import store_quantized
from ep_kernels.numerics.quantize import load_tile, quantize_tile
from ep_kernels.picks.sums import Partials
from ep_kernels.runtime.target import follow_previous_kernel, lowest_bit, pointer

_SCANNED = tl.constexpr(16)


class Home(NamedTuple):
    """A rank's own picks, and where their results are. All tables are [tokens, top_k]."""

    room: tl.int64
    rows: tl.int64
    """int32: each pick's row of the room, if that isn't its own index."""
    places: tl.int64
    """int32, as the dispatch found them."""
    ids: tl.int64
    weights: tl.int64
    """int64 and fp32: the picks to add in place of the dispatch's, if any. One that wasn't dispatched gives NaN."""
    out: tl.int64
    token_count: tl.int32


@triton.jit
def store_results(
    targets: tl.tensor,
    partials: Partials,
    picks: tl.tensor,
    exists: tl.tensor,
    tile: tl.tensor,
    SHAPES: tl.constexpr,
    DTYPE: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """One tile of the result rows of those `picks` that have a position."""
    WIRE: tl.constexpr = SHAPES.returned
    positions = tl.load(partials.positions.to(tl.pointer_type(tl.int32)) + picks, exists, other=-1)
    live = positions >= 0
    results = load_tile(partials.rows, positions, live, tile, DTYPE, SHAPES.output, COLUMNS, WIRE)
    weighed = live & (tile == 0) & (partials.weights != 0)
    weights = tl.load(partials.weights.to(tl.pointer_type(tl.float32)) + positions, weighed, other=1.0)
    values, scales = quantize_tile(results, 1.0, WIRE)
    store_quantized(targets, targets + SHAPES.return_scales, live, values, scales, tile, SHAPES.output, WIRE)
    fourfold = tl.broadcast_to(weights[:, None], (weights.shape[0], 4))
    store_wide(targets + SHAPES.return_stride, live & (tile == 0), fourfold, 0, 4)


@triton.jit
def _add_up(home: Home, tokens: tl.tensor, tile: tl.tensor, SHAPES: tl.constexpr, COLUMNS: tl.constexpr) -> tl.tensor:
    TOP_K: tl.constexpr = SHAPES.top_k
    UNROLLED: tl.constexpr = TOP_K if TOP_K < 8 else 8
    firsts, exists = tokens.to(tl.int64) * TOP_K, tokens < home.token_count
    is_given, picks = home.weights != 0, tl.arange(0, SHAPES.padded_picks)[None, :]
    all_places = home.places.to(tl.pointer_type(tl.int32)) + firsts
    places = tl.load(all_places[:, None] + picks, exists[:, None] & (picks < TOP_K), other=-1)
    sent = tl.where(places >= 0, places & ID_MASK, -1)
    total = tl.zeros((tokens.shape[0], COLUMNS), tl.float32)
    for pick in tl.range(TOP_K, loop_unroll_factor=UNROLLED):
        place = tl.load(all_places + pick, exists, other=-1)
        ids = tl.where(place >= 0, place & ID_MASK, -1).to(tl.int64)
        ids = tl.load(home.ids.to(tl.pointer_type(tl.int64)) + firsts + pick, exists & is_given, other=ids)
        # A token has one result for an expert that it names twice. That is its first pick's, with all their weight.
        source = tl.min(tl.where(sent == ids[:, None], picks, TOP_K), axis=1)
        counts = (ids >= 0) & (source < TOP_K) & (is_given | (source == pick))
        rows = firsts + source
        rows = tl.load(
            home.rows.to(tl.pointer_type(tl.int32)) + rows, counts & (home.rows != 0), other=rows.to(tl.int32)
        )
        rows = home.room + rows.to(tl.int64) * SHAPES.result_stride
        weights = tl.where(is_given, home.weights + 4 * (firsts + pick), rows + SHAPES.return_stride)
        weights = tl.load(weights.to(tl.pointer_type(tl.float32)), counts, other=0.0)
        weights = tl.where((ids >= 0) & (source == TOP_K), float("nan"), weights)
        results = load_returned(rows, counts, tile, SHAPES, COLUMNS)
        total = tl.fma(results, tl.broadcast_to(weights[:, None], results.shape), total)
    return total


@triton.jit
def _fill_output(
    home: Home, healthy: tl.tensor, item: tl.tensor, programs: tl.tensor, SHAPES: tl.constexpr, TILE: tl.constexpr
) -> None:
    ROWS: tl.constexpr = TILE.rows
    COLUMNS: tl.constexpr = TILE.columns
    TILES: tl.constexpr = (SHAPES.output + COLUMNS - 1) // COLUMNS
    while item // TILES * ROWS < home.token_count:
        tile, tokens = item % TILES, item // TILES * ROWS + tl.arange(0, ROWS)
        total = tl.where(healthy, _add_up(home, tokens, tile, SHAPES, COLUMNS), float("nan"))
        store_totals(home.out, tokens, home.token_count, tile, total, SHAPES)
        item += programs


@triton.jit
def _push(
    lane: Lane,
    partials: Partials,
    max_tokens: tl.tensor,
    programs: tl.tensor,
    LANE: tl.constexpr,
    DTYPE: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """Most picks are another rank's, so a program first finds which of its next items have one of this rank's."""
    SHAPES: tl.constexpr = LANE.rows
    ROWS: tl.constexpr = TILE.rows
    COLUMNS: tl.constexpr = TILE.columns
    TILES: tl.constexpr = (SHAPES.output + COLUMNS - 1) // COLUMNS
    first, run_picks, turns = tl.program_id(0), max_tokens * SHAPES.top_k, tl.arange(0, _SCANNED)
    count = run_picks * SHAPES.ranks
    while first // TILES * ROWS < count:
        scanned = ((first + turns * programs) // TILES * ROWS)[:, None] + tl.arange(0, ROWS)[None, :]
        positions = tl.load(partials.positions.to(tl.pointer_type(tl.int32)) + scanned, scanned < count, other=-1)
        left = tl.sum(tl.where(tl.max(positions, axis=1) >= 0, 1 << turns, 0), axis=0)
        while left != 0:
            turn, left = lowest_bit(left)
            item = first + turn * programs
            picks = item // TILES * ROWS + tl.arange(0, ROWS)
            runs = picks // run_picks
            rooms = peer_bases(lane.local, (runs + lane.rank) % SHAPES.ranks, LANE) + LANE.outbox
            targets = rooms + (picks - runs * run_picks).to(tl.int64) * SHAPES.result_stride
            store_results(targets, partials, picks, picks < count, item % TILES, SHAPES, DTYPE, COLUMNS)
        first += _SCANNED * programs


@triton.jit
def pick_return_kernel(
    lane: Lane,
    partials: Partials,
    home: Home,
    max_tokens: tl.int32,
    pushers: tl.int32,
    LANE: tl.constexpr,
    JOB: tl.constexpr,
) -> None:
    """The first programs are the send half and never wait. The others wait, add up, and end the step."""
    SHAPES: tl.constexpr = LANE.rows
    PUSHED: tl.constexpr = JOB.pushed
    ADDED: tl.constexpr = JOB.added
    DTYPE: tl.constexpr = JOB.dtype
    follow_previous_kernel(LANE.is_only_lane)
    state, program = pointer(lane.local, tl.int64), tl.program_id(0)
    step, healthy = tl.load(state + RETURNING_STEP), tl.load(state + FAULT) == 0
    if program < pushers:
        _push(lane, partials, max_tokens, pushers, LANE, DTYPE, PUSHED)
        # As in the dispatch, the last to finish has acquired all the others' stores.
        tl.debug_barrier()
        if tl.atomic_add(state + ARRIVALS, 1, sem="acq_rel", scope="gpu") == pushers - 1:
            raise_on_all_ranks(lane.local, lane.rank, LANE.ready, step, healthy, LANE)
            tl.store(state + ARRIVALS, 0)
    else:
        healthy = wait_for_all_ranks(lane, step, healthy, program == pushers, 1, LANE)
        _fill_output(home, healthy, program - pushers, tl.num_programs(0) - pushers, SHAPES, ADDED)
        tl.store(state + SENDING_STEP, step + 1, program == pushers)
        tl.store(state + HALTED, 1, ~healthy)


@triton.jit
def pack_results_kernel(
    partials: Partials, targets: tl.int64, count: tl.int32, SHAPES: tl.constexpr, JOB: tl.constexpr
) -> None:
    """For a transport that moves the result rows itself. One program a tile."""
    ROWS: tl.constexpr = JOB.pushed.rows
    COLUMNS: tl.constexpr = JOB.pushed.columns
    DTYPE: tl.constexpr = JOB.dtype
    TILES: tl.constexpr = (SHAPES.output + COLUMNS - 1) // COLUMNS
    tile, picks = tl.program_id(0) % TILES, tl.program_id(0) // TILES * ROWS + tl.arange(0, ROWS)
    rows = targets + picks.to(tl.int64) * SHAPES.result_stride
    store_results(rows, partials, picks, picks < count, tile, SHAPES, DTYPE, COLUMNS)


@triton.jit
def add_results_kernel(home: Home, fault: tl.int64, SHAPES: tl.constexpr, TILE: tl.constexpr) -> None:
    """The other end of that. The output is NaN if there is an int64 at `fault`, and it isn't zero."""
    follow_previous_kernel()
    healthy = tl.load(fault.to(tl.pointer_type(tl.int64)), fault != 0, other=0) == 0
    _fill_output(home, healthy, tl.program_id(0), tl.num_programs(0), SHAPES, TILE)
