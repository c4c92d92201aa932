"""The sender's part of a row: quantized values and scales, and the front of the side row."""

import triton
import triton.language as tl

from ep_kernels.comm.arguments import Inputs
from ep_kernels.comm.copy import load_rows, store_wide
from ep_kernels.comm.routing import route_bits, route_pointers
from ep_kernels.comm.stats import count_picks
from ep_kernels.numerics.quantize import load_tile, quantize_tile
from ep_kernels.runtime.target import padded, pointer


@triton.jit
def load_tokens(
    inputs: Inputs,
    tokens: tl.tensor,
    mask: tl.tensor,
    tile: tl.tensor,
    LANE: tl.constexpr,
    ENCODING: tl.constexpr,
    QUANTIZED: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """One tile of `x` for `encode_tokens`, with its scales if it comes `QUANTIZED`."""
    scales = tl.zeros((tokens.shape[0], 1), tl.float32)
    if QUANTIZED:
        STORED: tl.constexpr = LANE.rows.padded // ENCODING.packing
        rows = tokens.to(tl.int64)[:, None]
        columns = (tl.arange(0, COLUMNS // ENCODING.packing) + tile * (COLUMNS // ENCODING.packing))[None, :]
        x = tl.load(pointer(inputs.x, tl.uint8) + rows * STORED + columns, mask[:, None] & (columns < STORED), other=0)
        if ENCODING.has_scales:
            COUNT: tl.constexpr = ENCODING.scale_columns(LANE.rows.padded)
            N: tl.constexpr = ENCODING.scale_columns(COLUMNS)
            blocks = (tl.arange(0, N) + tile * N)[None, :]
            pointers = pointer(inputs.x_scales, ENCODING.scale_type) + rows * COUNT + blocks
            scales = tl.load(pointers, mask[:, None] & (blocks < COUNT), other=0)
    else:
        x = load_tile(inputs.x, tokens, mask, tile, LANE.rows.plain.value_type, LANE.rows.hidden, COLUMNS, ENCODING)
    return x, scales


@triton.jit
def encode_tokens(
    x: tl.tensor, scales: tl.tensor, global_scale: tl.tensor, ENCODING: tl.constexpr, QUANTIZED: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    if QUANTIZED:
        values, encoded_scales = x, scales
    else:
        values, encoded_scales = quantize_tile(x, global_scale, ENCODING)
    return values, encoded_scales


@triton.jit
def repeat_rows(tile: tl.tensor, TIMES: tl.constexpr) -> tl.tensor:
    if TIMES > 1:
        repeated = tl.broadcast_to(tile[:, None, :], (tile.shape[0], TIMES, tile.shape[1]))
        tile = tl.reshape(repeated, (tile.shape[0] * TIMES, tile.shape[1]))
    return tile


@triton.jit
def store_values(
    rows: tl.tensor, mask: tl.tensor, values: tl.tensor, tile: tl.tensor, WIDTH: tl.constexpr, ENCODING: tl.constexpr
) -> None:
    STORED: tl.constexpr = (ENCODING.value_bytes(WIDTH) + 15) // 16 * 128 // values.dtype.primitive_bitwidth
    store_wide(rows, mask, values, tile * values.shape[1], STORED)


@triton.jit
def store_scales(
    rows: tl.tensor, mask: tl.tensor, scales: tl.tensor, tile: tl.tensor, WIDTH: tl.constexpr, ENCODING: tl.constexpr
) -> None:
    """`rows` holds an equal run of rows for each row of `scales`."""
    if ENCODING.block < 0:
        scales = tl.broadcast_to(scales, (scales.shape[0], 4))
    STORED: tl.constexpr = (ENCODING.scale_bytes(WIDTH) + 15) // 16 * 128 // scales.dtype.primitive_bitwidth
    store_wide(rows, mask, repeat_rows(scales, rows.shape[0] // scales.shape[0]), tile * scales.shape[1], STORED)


@triton.jit
def store_quantized(
    value_rows: tl.tensor,
    scale_rows: tl.tensor,
    mask: tl.tensor,
    values: tl.tensor,
    scales: tl.tensor,
    tile: tl.tensor,
    WIDTH: tl.constexpr,
    ENCODING: tl.constexpr,
) -> None:
    """Store one quantized tile into rows of `WIDTH` elements, with the padding to 16 bytes."""
    store_values(value_rows, mask, values, tile, WIDTH, ENCODING)
    if ENCODING.has_scales:
        store_scales(scale_rows, mask, scales, tile, WIDTH, ENCODING)


@triton.jit
def load_weights(weights: tl.tensor, tokens: tl.tensor, mask: tl.tensor, LANE: tl.constexpr) -> tl.tensor:
    picks = tl.arange(0, LANE.rows.padded_picks)[None, :]
    pointers = weights.to(tl.pointer_type(tl.float32)) + tokens[:, None] * LANE.rows.top_k + picks
    return tl.load(pointers, mask[:, None] & (picks < LANE.rows.top_k), other=0.0)


@triton.jit
def store_picks(
    side_rows: tl.tensor,
    mask: tl.tensor,
    places: tl.tensor,
    weights: tl.tensor,
    extras: tl.tensor,
    tokens: tl.tensor,
    present: tl.tensor,
    LANE: tl.constexpr,
) -> None:
    """Store each token's places, weights and extras to `side_rows`, which holds an equal run of rows per token."""
    TIMES: tl.constexpr = side_rows.shape[0] // places.shape[0]
    store_wide(side_rows, mask, repeat_rows(places, TIMES), 0, LANE.rows.padded_picks)
    store_wide(side_rows + LANE.rows.side_weights, mask, repeat_rows(weights, TIMES), 0, LANE.rows.padded_picks)
    WORDS: tl.constexpr = (LANE.rows.side_scales - LANE.rows.side_extras) // 4
    if WORDS > 0:
        if extras != 0:
            words = load_rows(extras + tokens * (4 * WORDS), present, tl.int32, 0, padded(WORDS), WORDS)
            store_wide(side_rows + LANE.rows.side_extras, mask, repeat_rows(words, TIMES), 0, WORDS)


@triton.jit
def keep_routes(
    local: tl.tensor, inputs: Inputs, places: tl.tensor, tokens: tl.tensor, present: tl.tensor, LANE: tl.constexpr
) -> None:
    for word in tl.static_range(tl.constexpr(LANE.rows.rank_words)):
        tl.store(route_pointers(local, tokens, word, LANE), route_bits(places, word, LANE), present)
    if LANE.rows.by_pick:
        picks = tl.arange(0, LANE.rows.padded_picks)[None, :]
        kept = inputs.places.to(tl.pointer_type(tl.int32)) + tokens[:, None] * LANE.rows.top_k + picks
        tl.store(kept, places, present[:, None] & (picks < LANE.rows.top_k) & (inputs.places != 0))
        count_picks(local, places, LANE)
