"""The sender's part of a row: quantized values and scales, and the front of the side row."""

import triton
import triton.language as tl

from ep_kernels.comm.copy import load_rows, store_wide
from ep_kernels.comm.routing import route_bits, route_pointers


@triton.jit
def _repeat_rows(tile: tl.tensor, TIMES: tl.constexpr) -> tl.tensor:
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
    store_wide(rows, mask, _repeat_rows(scales, rows.shape[0] // scales.shape[0]), tile * scales.shape[1], STORED)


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
def load_weights(weights: tl.tensor, tokens: tl.tensor, mask: tl.tensor, L: tl.constexpr) -> tl.tensor:
    picks = tl.arange(0, L.rows.pick_lanes)[None, :]
    pointers = weights.to(tl.pointer_type(tl.float32)) + tokens[:, None] * L.rows.top_k + picks
    return tl.load(pointers, mask[:, None] & (picks < L.rows.top_k), other=0.0)


@triton.jit
def store_picks(
    side_rows: tl.tensor,
    mask: tl.tensor,
    places: tl.tensor,
    weights: tl.tensor,
    extras: tl.tensor,
    tokens: tl.tensor,
    present: tl.tensor,
    L: tl.constexpr,
) -> None:
    """Store each token's places, weights and extras to `side_rows`, which holds an equal run of rows per token."""
    TIMES: tl.constexpr = side_rows.shape[0] // places.shape[0]
    store_wide(side_rows, mask, _repeat_rows(places, TIMES), 0, L.rows.pick_lanes)
    store_wide(side_rows + L.rows.side_weights, mask, _repeat_rows(weights, TIMES), 0, L.rows.pick_lanes)
    WORDS: tl.constexpr = (L.rows.side_scales - L.rows.side_extras) // 4
    if WORDS > 0:
        if extras != 0:
            words = load_rows(extras + tokens * (4 * WORDS), present, tl.int32, 0, triton.next_power_of_2(WORDS), WORDS)
            store_wide(side_rows + L.rows.side_extras, mask, _repeat_rows(words, TIMES), 0, WORDS)


@triton.jit
def keep_routes(local: tl.tensor, places: tl.tensor, tokens: tl.tensor, present: tl.tensor, L: tl.constexpr) -> None:
    for word in tl.static_range(tl.constexpr(L.rows.rank_words)):
        tl.store(route_pointers(local, tokens, word, L), route_bits(places, word), present)
