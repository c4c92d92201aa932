"""The whole decode step of a communicator's only rank, in one launch.

Its items are, in order: the step's checks and counters, the quantizing of the rows, the listing of the picks if there
are many, the two GEMMs, and the sums.
Every program looks up all the picks for itself, so it can start to fetch weights before any other has done anything.
"""

import dataclasses
from typing import NamedTuple

import triton
import triton.language as tl

from ep_kernels.comm.arguments import Inputs, Lane
from ep_kernels.comm.combine import store_totals
from ep_kernels.comm.header import open_step, read_global_scale
from ep_kernels.comm.layout import FAULT, HALTED, ID_MASK, SENDING_STEP, SLOT_SHIFT, TABLE_START
from ep_kernels.comm.routing import check_picks, load_ids, load_row_mask, look_up
from ep_kernels.comm.stats import count_sent
from ep_kernels.comm.unpack import count_load
from ep_kernels.experts import progress
from ep_kernels.experts.arguments import Groups, Operands, RowMemory
from ep_kernels.experts.fused import Half, Sharing, run_gemms
from ep_kernels.experts.prefetching import prefetch
from ep_kernels.experts.scheduler import GemmTile
from ep_kernels.experts.sources import scale_pointers, scale_steps
from ep_kernels.numerics.quantize import load_tile, quantize_tile
from ep_kernels.picks.sums import Adding, Partials, add_listed
from ep_kernels.runtime.target import follow_previous_kernel, pointer, threads


@dataclasses.dataclass(frozen=True)
class LoneJob:
    up: Half
    down: Half
    most_tokens: int
    lists_ahead: bool
    """Each slot's picks are listed by an item of their own. That takes longer, but frees the GEMMs' registers."""
    rows: int
    """Of an item that quantizes or adds."""
    quantized_columns: int
    """Of such an item, or 0 if the first GEMM reads the tokens as they are."""
    adding: Adding
    sum_applies_router_weights: bool


class LoneStep(NamedTuple):
    token_count: tl.int32
    expert_load: tl.int64
    out: tl.int64


class _Awaited(NamedTuple):
    """What a tile of the first GEMM needs."""

    items: tl.tensor
    """The final value of `ROWS_READY`."""
    slots: tl.tensor
    picks: tl.tensor
    """All of them, with their `slots`."""


@triton.jit
def _list_picks(groups: Groups, awaited: _Awaited, slot: tl.tensor, first_position: tl.tensor) -> None:
    """Programs that share a slot write the same numbers to the same places."""
    is_own = (awaited.slots == slot).to(tl.int32)
    tl.store(pointer(groups.order, tl.int32) + (first_position + tl.cumsum(is_own, 0) - 1), awaited.picks, is_own != 0)


@triton.jit
def _await_rows(counters: tl.tensor, groups: Groups, tile: GemmTile, awaited: _Awaited, UP: tl.constexpr) -> None:
    if awaited.items > 0:
        progress.wait_until(counters, progress.ROWS_READY, awaited.items)


@triton.jit
def _list_and_await(counters: tl.tensor, groups: Groups, tile: GemmTile, awaited: _Awaited, UP: tl.constexpr) -> None:
    _list_picks(groups, awaited, tile.slot, tile.first_position - tile.skipped)
    tl.debug_barrier()
    _await_rows(counters, groups, tile, awaited, UP)


@triton.jit
def _announce_results(counters: tl.tensor, tile: GemmTile) -> None:
    progress.announce(counters, progress.RESULTS_READY)


@triton.jit
def _keep_the_books(
    lane: Lane, inputs: Inputs, call: LoneStep, slot_count: tl.tensor, LANE: tl.constexpr, JOB: tl.constexpr
) -> None:
    """All that a dispatch and a return do beside moving rows. It also leaves the picks' slots for the sums."""
    ENCODING: tl.constexpr = JOB.up.gemm.source.encoding
    local, state = lane.local, pointer(lane.local, tl.int64)
    step, was_healthy = tl.load(state + SENDING_STEP), tl.load(state + HALTED) == 0
    tokens, picks = tl.arange(0, JOB.most_tokens), tl.arange(0, LANE.rows.padded_picks)[None, :]
    row_mask, present = load_row_mask(inputs), tokens < call.token_count
    low, high = load_ids(inputs, tokens, present, LANE)
    experts, places = look_up(inputs, tokens & row_mask, low, high, LANE)
    open_step(lane, step, read_global_scale(inputs, ENCODING), tl.load(pointer(inputs.table, tl.int64)), LANE)
    check_picks(local, lane.rank, step, experts, places, LANE)
    slots = _slots_of(places, slot_count, LANE)
    kept = pointer(local + LANE.local_ids, tl.int32) + tokens[:, None] * LANE.rows.top_k + picks
    tl.store(kept, slots, present[:, None] & (picks < LANE.rows.top_k))
    count_load(call.expert_load, places & ID_MASK, (slots >= 0) & was_healthy, LANE, False)
    live_rows = tl.sum((tl.max(slots, axis=1) >= 0).to(tl.int32), axis=0)
    count_sent(local, tl.arange(0, 1), live_rows + tl.arange(0, 1), ENCODING, LANE)
    tl.debug_barrier()
    tl.store(state + SENDING_STEP, step + 1)
    tl.store(state + HALTED, 1, tl.load(state + FAULT, volatile=True) != 0)


@triton.jit
def _slots_of(places: tl.tensor, slot_count: tl.tensor, LANE: tl.constexpr) -> tl.tensor:
    slots = (places >> SLOT_SHIFT) & LANE.rows.slot_mask
    return tl.where((places >= 0) & (slots < slot_count), slots, -1)


@triton.jit
def _item_count(token_count: tl.tensor, WIDTH: tl.constexpr, COLUMNS: tl.constexpr, JOB: tl.constexpr) -> tl.tensor:
    return tl.cdiv(token_count, JOB.rows) * ((WIDTH + COLUMNS - 1) // COLUMNS)


@triton.jit
def _quantize(
    inputs: Inputs, result: RowMemory, token_count: tl.tensor, item: tl.tensor, LANE: tl.constexpr, JOB: tl.constexpr
) -> None:
    RESULT: tl.constexpr = JOB.up.gemm.source
    ENCODING: tl.constexpr = RESULT.encoding
    COLUMNS: tl.constexpr = JOB.quantized_columns
    TILES: tl.constexpr = (RESULT.width + COLUMNS - 1) // COLUMNS
    tile, tokens = item % TILES, (item // TILES * JOB.rows + tl.arange(0, JOB.rows)).to(tl.int64)
    present, rows, global_scale = tokens < token_count, tokens[:, None], read_global_scale(inputs, ENCODING)
    x = load_tile(inputs.x, tokens, present, tile, LANE.rows.plain.value_type, LANE.rows.hidden, COLUMNS, ENCODING)
    values, scales = quantize_tile(x, global_scale, ENCODING)
    columns = tile * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    targets = pointer(result.elements, tl.uint8) + rows * RESULT.width + columns
    tl.store(targets, values, present[:, None] & (columns < RESULT.width))
    if ENCODING.has_scales:
        columns = tile * scales.shape[1] + tl.arange(0, scales.shape[1])[None, :]
        places = scale_pointers(result, 0, rows, RESULT, False) + scale_steps(result, columns, RESULT)
        tl.store(places, scales, present[:, None] & (columns < RESULT.scale_columns))
    if ENCODING.has_global_scale:
        tl.store(pointer(result.global_scale, tl.float32), global_scale)


@triton.jit
def _add_up(lane: Lane, down: Operands, call: LoneStep, item: tl.tensor, LANE: tl.constexpr, JOB: tl.constexpr) -> None:
    SHAPES: tl.constexpr = LANE.rows
    ADDING: tl.constexpr = JOB.adding
    TILES: tl.constexpr = (SHAPES.output + ADDING.columns - 1) // ADDING.columns
    tile, tokens = item % TILES, (item // TILES * JOB.rows + tl.arange(0, JOB.rows)).to(tl.int64)
    healthy = tl.load(pointer(lane.local, tl.int64) + FAULT) == 0
    weights = down.groups.router_weights if JOB.sum_applies_router_weights else 0 * lane.local
    partials, end = Partials(down.result.rows.elements, lane.local + LANE.local_ids, weights), down.groups.slots
    total, _ = add_listed(partials, tokens, tokens < call.token_count, SHAPES.top_k, end.to(tl.uint32), tile, ADDING)
    store_totals(call.out, tokens, call.token_count, tile, tl.where(healthy, total, float("nan")), SHAPES)


@triton.jit
def _with_inputs(operands: Operands, elements: tl.tensor, router_weights: tl.tensor) -> Operands:
    """The host plans the operands once, without the addresses that change from call to call."""
    source, weights, groups, result, waiting = operands
    source = RowMemory(elements, source.scales, source.global_scale, source.scale_rows, source.slot_scale_bytes)
    counts, slots, _, order, top_k, offsets, slot_rows, last_pick = groups
    groups = Groups(counts, slots, router_weights, order, top_k, offsets, slot_rows, last_pick)
    return Operands(source, weights, groups, result, waiting)


@triton.jit
def lone_layer_kernel(
    lane: Lane,
    inputs: Inputs,
    call: LoneStep,
    planned_up: Operands,
    planned_down: Operands,
    sharing: Sharing,
    LANE: tl.constexpr,
    JOB: tl.constexpr,
) -> None:
    UP: tl.constexpr = JOB.up
    DOWN: tl.constexpr = JOB.down
    PICKS: tl.constexpr = LANE.rows.padded_picks
    QUANTIZES: tl.constexpr = JOB.quantized_columns > 0
    lanes = tl.arange(0, threads())
    is_first = (lanes == 0) & (tl.program_id(0) == 0)
    prefetch(inputs.table + 0 * lanes, tl.where(is_first, (TABLE_START + 4 * LANE.rows.experts) & -16, 0))
    follow_previous_kernel()
    up = _with_inputs(planned_up, planned_up.source.elements if QUANTIZES else inputs.x, inputs.weights)
    down = _with_inputs(planned_down, planned_down.source.elements, inputs.weights)
    counters, tokens = sharing.counters, tl.arange(0, JOB.most_tokens)
    # These loads are on their way while the number is drawn.
    row_mask = load_row_mask(inputs)
    low, high = load_ids(inputs, tokens, tokens < call.token_count, LANE)
    number = progress.draw(counters)
    _, places = look_up(inputs, tokens & row_mask, low, high, LANE)

    if number == 0:
        _keep_the_books(lane, inputs, call, up.groups.slots, LANE, JOB)
        progress.announce(counters, progress.RESULTS_READY)
        number = progress.draw(counters)
    row_items = 0 * number
    if QUANTIZES:
        row_items = _item_count(call.token_count, UP.gemm.source.width, JOB.quantized_columns, JOB)
        while number <= row_items:
            _quantize(inputs, up.source, call.token_count, number - 1, LANE, JOB)
            progress.announce(counters, progress.ROWS_READY)
            number = progress.draw(counters)

    slots, cells = tl.ravel(_slots_of(places, up.groups.slots, LANE)), tl.arange(0, JOB.most_tokens * PICKS)
    counts = tl.histogram(tl.maximum(slots, 0), UP.gemm.most_slots, slots >= 0)
    listing_items = up.groups.slots if JOB.lists_ahead else 0
    awaited = _Awaited(row_items + listing_items, slots, cells // PICKS * LANE.rows.top_k + cells % PICKS)
    if JOB.lists_ahead:
        while number <= awaited.items:
            slot = number - 1 - row_items
            earlier = tl.sum(tl.where(tl.arange(0, UP.gemm.most_slots) < slot, counts, 0), 0)
            _list_picks(up.groups, awaited, slot, earlier)
            progress.announce(counters, progress.ROWS_READY)
            number = progress.draw(counters)
    AWAIT_ROWS: tl.constexpr = _await_rows if JOB.lists_ahead else _list_and_await
    number, first, tiles = run_gemms(
        number, 1 + awaited.items, up, down, counts, awaited, sharing, UP, DOWN, AWAIT_ROWS, _announce_results
    )

    end = first + _item_count(call.token_count, LANE.rows.output, JOB.adding.columns, JOB)
    while number < end:
        progress.wait_until(counters, progress.RESULTS_READY, tiles + 1)
        _add_up(lane, down, call, number - first, LANE, JOB)
        number = progress.draw(counters)
    if progress.is_last_to_leave(number - end):
        if tiles == 0:
            # Then nobody may have seen these counts end.
            progress.wait_until(counters, progress.ROWS_READY, awaited.items)
            progress.wait_until(counters, progress.RESULTS_READY, 1)
        progress.clear(counters, UP.gemm.most_slots)
