"""The kernels around the GEMMs. A pick is row * top_k + k, and is live if its id is one of this rank's slots."""

import triton
import triton.language as tl

from ep_kernels.numerics import narrow
from ep_kernels.numerics.dequantize import dequantize_tile
from ep_kernels.numerics.quantize import load_tile, quantize_tile
from ep_kernels.numerics.scale_layout import scale_offsets
from ep_kernels.runtime.target import follow_previous_kernel, pointer


@triton.jit
def _load_ids(ids: tl.tensor, picks: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """Unsigned, so that one comparison rules out both -1 and ids that are too large."""
    return tl.load(ids.to(tl.pointer_type(tl.int32)) + picks, mask, other=-1).to(tl.uint32, bitcast=True)


@triton.jit
def group_kernel(ids: tl.int64, order: tl.int64, counts: tl.int64, pick_count: tl.int32, LANES: tl.constexpr) -> None:
    """Program e counts expert e's picks, and lists them in `order` after those of the experts before it.

    Each lane owns a run of the list, so there are no atomics and only one scan.
    """
    follow_previous_kernel()
    expert = tl.program_id(0).to(tl.uint32)
    lanes = tl.arange(0, LANES)
    earlier, own = tl.zeros((LANES,), tl.int32), tl.zeros((LANES,), tl.int32)
    first = 0
    while first < pick_count:
        chosen = _load_ids(ids, first + lanes, first + lanes < pick_count)
        earlier += (chosen < expert).to(tl.int32)
        own += (chosen == expert).to(tl.int32)
        first += LANES
    tl.store(pointer(counts, tl.int32) + tl.program_id(0), tl.sum(own, 0))

    positions = tl.sum(earlier, 0) + tl.cumsum(own, 0) - own
    first = 0
    while first < pick_count:
        is_own = _load_ids(ids, first + lanes, first + lanes < pick_count) == expert
        tl.store(pointer(order, tl.int32) + positions, first + lanes, is_own)
        positions += is_own.to(tl.int32)
        first += LANES


@triton.jit
def _place(WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """This program's rows [ROWS, 1] and its first column."""
    TILES: tl.constexpr = (WIDTH + COLUMNS - 1) // COLUMNS
    rows = (tl.program_id(0) // TILES).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    return rows[:, None], tl.program_id(0) % TILES * COLUMNS


@triton.jit
def decode_kernel(
    values: tl.int64,
    scales: tl.int64,
    global_scale: tl.int64,
    ids: tl.int64,
    result: tl.int64,
    row_count: tl.int32,
    top_k: tl.int32,
    X: tl.constexpr,
    DTYPE: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """The real values of the live rows, once, rather than in every tile of the GEMM that reads them."""
    follow_previous_kernel()
    ENCODING: tl.constexpr = X.encoding
    rows, first = _place(WIDTH, ROWS, COLUMNS)
    live, row_picks = rows < 0, tl.where(rows < row_count, top_k, 0)
    first_pick = 0
    while first_pick < top_k:
        for k in tl.static_range(8):
            chosen = _load_ids(ids, rows * top_k + first_pick + k, first_pick + k < row_picks)
            live |= chosen.to(tl.int32, bitcast=True) >= 0
        first_pick += 8

    STORED: tl.constexpr = X.width // ENCODING.packing
    columns = first // ENCODING.packing + tl.arange(0, COLUMNS // ENCODING.packing)[None, :]
    stored = tl.load(pointer(values, tl.uint8) + rows * STORED + columns, live & (columns < STORED), other=0)
    factors = stored
    if ENCODING.has_scales:
        if ENCODING.block > 0:
            columns = first // ENCODING.block + tl.arange(0, COLUMNS // ENCODING.block)[None, :]
        else:
            columns = tl.zeros((1, 1), tl.int32)
        pointers = pointer(scales, ENCODING.scale_type) + scale_offsets(rows, columns, X.scale_columns, ENCODING)
        factors = tl.load(pointers, live & (columns < X.scale_columns), other=0)
    x = dequantize_tile(stored, factors, ENCODING)
    if ENCODING.has_global_scale:
        x *= 1 / tl.load(global_scale.to(tl.pointer_type(tl.float32)))
    if DTYPE == tl.float16:
        # Quantizing may have rounded a finite fp16 value up to 65536 or a little more.
        x = tl.where((tl.abs(x) > 65504) & (tl.abs(x) < 131072), tl.where(x < 0, -65504.0, 65504.0), x)
    columns = first + tl.arange(0, COLUMNS)[None, :]
    tl.store(pointer(result, DTYPE) + rows * WIDTH + columns, narrow.round_to(x, DTYPE), live & (columns < WIDTH))


@triton.jit
def requantize_kernel(
    hidden: tl.int64,
    counts: tl.int64,
    values: tl.int64,
    scales: tl.int64,
    experts: tl.int32,
    SLOTS: tl.constexpr,
    X: tl.constexpr,
    DTYPE: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """The first GEMM's result, which has a row per live pick, to `X.encoding`."""
    follow_previous_kernel()
    ENCODING: tl.constexpr = X.encoding
    TILES: tl.constexpr = (X.width + COLUMNS - 1) // COLUMNS
    BLOCKS: tl.constexpr = COLUMNS // ENCODING.block
    slots = tl.arange(0, SLOTS)
    row_count = tl.sum(tl.load(pointer(counts, tl.int32) + slots, slots < experts, other=0), 0)
    tile = tl.program_id(0)
    while tile // TILES * ROWS < row_count:
        indices = (tile // TILES * ROWS + tl.arange(0, ROWS)).to(tl.int64)
        x = load_tile(hidden, indices, indices < row_count, tile % TILES, DTYPE, X.width, COLUMNS, ENCODING)
        value_tile, scale_tile = quantize_tile(x, 1.0, ENCODING)
        rows, columns = indices[:, None], tile % TILES * COLUMNS + tl.arange(0, COLUMNS)[None, :]
        mask = (rows < row_count) & (columns < X.width)
        tl.store(pointer(values, tl.uint8) + rows * X.width + columns, value_tile, mask)
        blocks = tile % TILES * BLOCKS + tl.arange(0, BLOCKS)[None, :]
        pointers = pointer(scales, tl.float32) + scale_offsets(rows, blocks, X.scale_columns, ENCODING)
        tl.store(pointers, scale_tile, (rows < row_count) & (blocks < X.scale_columns))
        tile += tl.num_programs(0)


@triton.jit
def sum_kernel(
    partials: tl.int64,
    ids: tl.int64,
    router_weights: tl.int64,
    result: tl.int64,
    row_count: tl.int32,
    top_k: tl.int32,
    experts: tl.int32,
    PARTIAL_TYPE: tl.constexpr,
    PARTIAL_WIDTH: tl.constexpr,
    HIDDEN: tl.constexpr,
    DTYPE: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Each live row's weighted picks, added in fp32 in the order that the router gave them."""
    follow_previous_kernel()
    rows, first = _place(WIDTH, ROWS, COLUMNS)
    columns = first + tl.arange(0, COLUMNS)[None, :]
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    live, row_picks = rows < 0, tl.where(rows < row_count, top_k, 0)
    first_pick = 0
    while first_pick < top_k:
        for k in tl.static_range(8):
            picks = rows * top_k + first_pick + k
            exists = first_pick + k < row_picks
            served = _load_ids(ids, picks, exists) < experts.to(tl.uint32)
            share = tl.load(router_weights.to(tl.pointer_type(tl.float32)) + picks, exists, other=0)
            pointers = pointer(partials, PARTIAL_TYPE) + picks * PARTIAL_WIDTH + columns
            partial = narrow.widen(tl.load(pointers, served & (columns < PARTIAL_WIDTH), other=0))
            total = tl.fma(partial, tl.broadcast_to(tl.where(served, share, 0.0), total.shape), total)
            live |= served
        first_pick += 8
    if WIDTH > HIDDEN:
        total = tl.where(columns < HIDDEN, total, 0.0)
    tl.store(pointer(result, DTYPE) + rows * WIDTH + columns, narrow.round_to(total, DTYPE), live & (columns < WIDTH))
