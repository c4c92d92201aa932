"""Tiles that are cut into pieces, on the plain loop."""

import pytest
import torch
import triton
import triton.language as tl
from hypothesis import given
from hypothesis import strategies as st

from benchmarks.expected import expected_output, live_rows, worst_row_error
from benchmarks.random_experts import random_weights
from ep_comm import Experts
from ep_kernels.experts import plans, scheduler
from ep_kernels.experts.tilings import Tiling
from ep_kernels.runtime.launch import launch
from tests.experts.checks import assert_matches
from tests.experts.generators import random_batch
from tests.experts.test_layouts import grouped_result
from tests.experts.test_triton import force


@triton.jit
def list_pieces(found, tiles, TURNS: tl.constexpr, SAVING: tl.constexpr):
    for item in range(scheduler.most_items(tiles, SAVING)):
        piece = scheduler.piece_at(item, tiles, TURNS, SAVING)
        own, first, last = scheduler.rooms_of(piece, TURNS)
        fields = (piece.index, piece.first, piece.end, piece.place, own, first, last)
        for field in tl.static_range(7):
            tl.store(found + (item * tl.num_programs(0) + tl.program_id(0)) * 7 + field, fields[field])


@given(st.integers(0, 14), st.integers(1, 6), st.integers(1, 20), st.integers(0, 4))
def test_pieces_cover_every_turn_once_and_have_rooms_of_their_own(tiles, programs, turns, saving):
    found = torch.zeros(tiles + 2 * programs, 7, dtype=torch.int32)
    launch(list_pieces, (programs,), torch.device("cpu"), found, tiles, TURNS=turns, SAVING=saving)
    pieces = sorted(row for row in found.tolist() if row[1] < row[2])
    covered = [(tile, turn) for tile, first, end, *_ in pieces for turn in range(first, end)]
    assert covered == [(tile, turn) for tile in range(tiles) for turn in range(turns)]
    cut = [row for row in pieces if row[2] - row[1] < turns]
    assert saving or not cut
    assert len({row[4] for row in cut}) == len(cut) and all(row[3] < programs and row[4] < 2 * programs for row in cut)
    for tile, *_, first, last in cut:
        assert [row[4] for row in cut if row[0] == tile] == list(range(first, last + 1))


def test_a_slightly_longer_share_is_taken_if_it_divides_a_tile():
    found = torch.zeros(2, 5, 7, dtype=torch.int32)
    launch(list_pieces, (5,), torch.device("cpu"), found, 2, TURNS=20, SAVING=1)
    pieces = [row[:3] for row in found.view(-1, 7).tolist() if row[1] < row[2]]
    assert pieces == [[0, 0, 10], [0, 10, 20], [1, 0, 10], [1, 10, 20]]


@pytest.mark.parametrize(
    ("format", "layout", "tiling"),
    [
        ("float", "sorted", Tiling(16, 64, 64, least_saving=1)),
        ("fp8_block", "rows", Tiling(16, 256, 128, least_saving=1)),
        ("int4_zeros", "rows", Tiling(32, 128, 128, few_rows=16, least_saving=1)),
    ],
)
def test_the_sums_are_right_and_the_same_every_time(monkeypatch, device, format, layout, tiling):
    force(monkeypatch, tiling)
    if device.type == "cpu":
        monkeypatch.setattr(plans, "multiprocessors", lambda _: 5)
    weights = random_weights(
        format, 2, *((736, 96) if device.type == "cpu" else (2912, 1312)), device=device, bias=True
    )
    batch, experts = random_batch(weights, 24, format=weights.format), Experts(weights, "triton")
    if layout == "rows":
        first, second = (assert_matches(weights, batch, experts)[live_rows(batch)] for _ in range(2))
    else:
        first, second = (grouped_result(experts, batch, layout) for _ in range(2))
        assert worst_row_error(first, expected_output(weights, batch), batch) < 1e-2
    assert torch.equal(first, second)
