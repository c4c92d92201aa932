"""Where the rows of a small step land on their receiver. In this file, `LANDING` is the lane's `landing`."""

from typing import NamedTuple

import triton
import triton.language as tl

from ep_kernels.comm import landing
from ep_kernels.comm.landing import Polling, await_words


class Landed(NamedTuple):
    """One step's landings on this rank."""

    polling: Polling
    base: tl.tensor
    """What the offsets of the headers and the records count from."""
    max_tokens: tl.tensor


@triton.jit
def records_of(landed: Landed, rows: tl.tensor, LANDING: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Their addresses, and the ranks that send them."""
    runs = (rows.to(tl.uint32) // landed.max_tokens.to(tl.uint32)).to(tl.int32)
    return landed.base + LANDING.side + rows * LANDING.pick_stride, (
        runs + landed.polling.lane.rank
    ) % LANDING.rows.ranks


@triton.jit
def await_scales(
    landed: Landed,
    healthy: tl.tensor,
    rows: tl.tensor,
    wanted: tl.tensor,
    first: tl.tensor,
    N: tl.constexpr,
    LANDING: tl.constexpr,
    ENCODING: tl.constexpr,
) -> tl.tensor:
    LIMIT: tl.constexpr = (LANDING.rows.side_bytes(ENCODING) - LANDING.rows.side_scales) // 4
    records, sources = records_of(landed, rows, LANDING)
    starts, notices = records + LANDING.rows.side_scales, records + LANDING.rows.side_stride
    healthy, _, _ = await_words(landed.polling, healthy, sources, starts, wanted, notices, first, N, LIMIT, LANDING)
    return healthy


@triton.jit
def take_values(
    landed: Landed,
    healthy: tl.tensor,
    rows: tl.tensor,
    wanted: tl.tensor,
    first: tl.tensor,
    N: tl.constexpr,
    LANDING: tl.constexpr,
    ENCODING: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """As `await_words`, and it empties their landing. So each word has only one reader."""
    STRIDE: tl.constexpr = LANDING.rows.value_stride(ENCODING)
    records, sources = records_of(landed, rows, LANDING)
    starts, notices = landed.polling.lane.own + LANDING.values + rows * STRIDE, records + LANDING.rows.side_stride
    healthy, words, has_come = await_words(
        landed.polling, healthy, sources, starts, wanted, notices, first, N, STRIDE // 4, LANDING
    )
    landing.empty(starts, has_come, first, N, STRIDE // 4)
    return healthy, words, has_come
