"""From a token's picks to the ranks that it goes to."""

import triton
import triton.language as tl

from ep_kernels.comm.arguments import Inputs
from ep_kernels.comm.faults import BAD_ID, fault_word, peer_bases, report
from ep_kernels.comm.layout import NO_COPY_LEFT, TABLE_START
from ep_kernels.runtime.target import lowest_bit, or_columns, pointer


@triton.jit
def load_ids(inputs: Inputs, tokens: tl.tensor, present: tl.tensor, LANE: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The expert ids of `tokens` in 32-bit halves, so that one compiled kernel reads every integer type."""
    picks = tl.arange(0, LANE.rows.padded_picks)[None, :]
    mask = present[:, None] & (picks < LANE.rows.top_k)
    words = inputs.ids.to(tl.pointer_type(tl.int32)) + (tokens[:, None] * LANE.rows.top_k + picks) * (
        inputs.id_bytes >> 2
    )
    return tl.load(words, mask, other=-1), tl.load(words + 1, mask & (inputs.id_bytes == 8), other=-1)


@triton.jit
def load_row_mask(inputs: Inputs) -> tl.tensor:
    """Which bits of a token's index choose its row of the placement table. None, unless an expert has copies."""
    return tl.load(pointer(inputs.table, tl.int32) + 2)


@triton.jit
def look_up(
    inputs: Inputs, table_rows: tl.tensor, low: tl.tensor, high: tl.tensor, LANE: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The whole ids (int64), and their places. The place is -1 for padding, unserved experts and bad ids."""
    wide = (high.to(tl.int64) << 32) | low.to(tl.uint32).to(tl.int64)
    experts = tl.where(inputs.id_bytes == 8, wide, low.to(tl.int64))
    known = (experts >= 0) & (experts < LANE.rows.experts)
    places = pointer(inputs.table + TABLE_START, tl.int32) + (table_rows[:, None] * LANE.rows.experts + low)
    return experts, tl.load(places, known, other=-1)


@triton.jit
def load_picks(
    inputs: Inputs, tokens: tl.tensor, present: tl.tensor, LANE: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    row_mask = load_row_mask(inputs)
    low, high = load_ids(inputs, tokens, present, LANE)
    return look_up(inputs, tokens.to(tl.int32) & row_mask, low, high, LANE)


@triton.jit
def check_picks(
    local: tl.tensor, rank: tl.tensor, step: tl.tensor, experts: tl.tensor, places: tl.tensor, LANE: tl.constexpr
) -> None:
    bad = tl.where((experts < -1) | (experts >= LANE.rows.experts) | (places == NO_COPY_LEFT), experts, -1)
    # As unsigned numbers, every bad id is smaller than -1.
    named = tl.min(bad.to(tl.uint64, bitcast=True)).to(tl.int64, bitcast=True)
    if named != -1:
        clipped = tl.minimum(tl.maximum(named, -(2**31)), 2**31 - 1)
        report(local, rank, fault_word(BAD_ID, rank, rank, 0, clipped), step, named, 0, LANE)


@triton.jit
def goes_to(places: tl.tensor, rank: tl.tensor, LANE: tl.constexpr) -> tl.tensor:
    return or_columns(((places >> LANE.rows.rank_shift) == rank).to(tl.int32)) != 0


@triton.jit
def route_bits(places: tl.tensor, word: tl.tensor, LANE: tl.constexpr) -> tl.tensor:
    """A token's *route* has one bit per destination. This is its word for ranks 32 * word onwards."""
    ranks = places >> LANE.rows.rank_shift
    return or_columns(tl.where((ranks >> 5) == word, 1 << (ranks & 31), 0))


@triton.jit
def route_pointers(local: tl.tensor, tokens: tl.tensor, word: tl.tensor, LANE: tl.constexpr) -> tl.tensor:
    """Where a step's routes are kept for its return."""
    return pointer(local + LANE.routes, tl.int32) + tokens * LANE.rows.rank_words + word


@triton.jit
def next_destination(
    bits: tl.tensor, word: tl.tensor, INDEX: tl.constexpr, LANE: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Call this `fanout` times to visit a route word in rank order: (rank, whether it is one, remaining bits)."""
    if LANE.rows.fanout == LANE.rows.ranks:
        destination, hit = tl.full((), INDEX, tl.int32), ((bits >> INDEX) & 1) != 0
    else:
        lowest, others = lowest_bit(bits)
        destination, hit, bits = 32 * word + lowest, bits != 0, others
    return destination, hit, bits


@triton.jit
def prefetch_bases(local: tl.tensor, LANE: tl.constexpr) -> tl.tuple:
    """With few ranks, every rank gets a turn in `next_destination`, so its address can be fetched ahead."""
    bases = (peer_bases(local, 0, LANE),)
    if LANE.rows.fanout == LANE.rows.ranks:
        for rank in tl.static_range(1, tl.constexpr(LANE.rows.ranks)):
            bases = bases + (peer_bases(local, rank, LANE),)  # type: ignore[assignment]
    return bases


@triton.jit
def base_of(
    local: tl.tensor, known: tl.tuple, destination: tl.tensor, INDEX: tl.constexpr, LANE: tl.constexpr
) -> tl.tensor:
    if LANE.rows.fanout == LANE.rows.ranks:
        base = known[INDEX]
    else:
        base = peer_bases(local, destination, LANE)
    return base


@triton.jit
def segment(source: tl.tensor, holder: tl.tensor, LANE: tl.constexpr) -> tl.tensor:
    """Which run of `max_tokens` rows holds `source`'s tokens on rank `holder`.

    A rank's own tokens come first, so an output that starts at the partial sums overwrites only rows that no peer
    reads.
    """
    return tl.where(source >= holder, source - holder, source - holder + LANE.rows.ranks)


@triton.jit
def row_addresses(
    start: tl.tensor, run: tl.tensor, max_tokens: tl.tensor, tokens: tl.tensor, STRIDE: tl.constexpr
) -> tl.tensor:
    """Where `tokens` lie in segment `run` of a buffer. The first sum stays the same throughout a kernel's loop."""
    return (start + (run * max_tokens).to(tl.int64) * STRIDE) + tokens.to(tl.int64) * STRIDE


@triton.jit
def is_on_route(bits: tl.tensor, word: tl.tensor, ranks: tl.tensor) -> tl.tensor:
    return ((ranks >> 5) == word) & (((bits[:, None] >> (ranks & 31)) & 1) != 0)


@triton.jit
def rows_everywhere(
    starts: tl.tensor,
    rank: tl.tensor,
    max_tokens: tl.tensor,
    tokens: tl.tensor,
    STRIDE: tl.constexpr,
    LANE: tl.constexpr,
) -> tl.tensor:
    """For each token in turn, its row in one buffer of every rank. `starts` is [1, padded ranks]."""
    runs = segment(rank, tl.arange(0, LANE.rows.padded_ranks)[None, :], LANE)
    return tl.ravel(row_addresses(starts, runs, max_tokens, tokens[:, None], STRIDE))
