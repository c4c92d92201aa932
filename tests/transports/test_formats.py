"""Every format on every transport, byte for byte."""

import pytest
import torch

import ep_comm
from ep_comm.testing import run_ranks
from tests.transports.common import (
    assert_batch,
    assert_exact,
    assert_output,
    checked_round_trip,
    every_transport,
    inputs,
    on_ranks,
    poison,
    poisoned_allocations,
    round_trip,
    scale_for,
    small,
    toy_experts,
)

SWIZZLED = [format for format in ep_comm.FORMATS if format.endswith("_swizzled")]


def inspected_round_trip(comm, counts, format, **options):
    arguments = inputs(comm, counts[comm.rank])
    before = [tensor.clone() for tensor in arguments]
    with poisoned_allocations():
        batch = comm.prepare(*arguments, format, scale_for(format), **options)
    assert_batch(comm, batch, counts, format)
    y = comm.finalize(toy_experts(batch)[:, : comm.config.output_size], batch)
    assert_output(comm, y, *arguments, format)
    for tensor, copy in zip(arguments, before, strict=True):
        assert_exact(tensor, copy)


def all_formats_with_empty_ranks(comm):
    comm.warm_up(ep_comm.FORMATS[comm.rank :: comm.size])
    for format in ep_comm.FORMATS:
        poison(comm)
        x, ids, weights = inputs(comm, [1, 0][comm.rank])
        ids[:] = torch.tensor([2, 3])
        y = round_trip(comm, x, ids, weights, format)
        assert y.shape == ([1, 0][comm.rank], 128)
        assert_output(comm, y, x, ids, weights, format)
        checked_round_trip(comm, [0, 0], format)
        inspected_round_trip(comm, [3, 2], format)

        if "fp8" in format:
            each_rank_keeps_its_own_scale(comm, format)


def each_rank_keeps_its_own_scale(comm, format):
    levels = torch.tensor([1.0, 64.0], device=comm.device)
    x, ids, weights = inputs(comm, 2)
    ids[:] = torch.tensor([1, 2])
    batch = comm.prepare(x.fill_(levels[comm.rank]), ids, weights, format, scale_for(format))
    live = batch.source[:, 0] >= 0
    assert live.sum() == 4
    sent = levels[batch.source[live, :1]].expand(-1, 128)
    torch.testing.assert_close(batch.activations.dequantize()[live], sent, rtol=1e-6, atol=0)
    comm.finalize(batch.expert_output, batch)


@every_transport
def test_all_formats_with_empty_ranks_and_unequal_scales(device, transport):
    on_ranks(all_formats_with_empty_ranks, 2, transport, device)


def swizzle_edges(comm, row_counts):
    for format in SWIZZLED:
        for rows in row_counts:
            poison(comm)
            inspected_round_trip(comm, [rows, rows // 2][: comm.size], format, max_tokens=rows)


@pytest.mark.diagonal
@every_transport
@pytest.mark.parametrize(("ranks", "hidden"), [(1, 160), (2, 2880)])
def test_swizzled_scales_and_their_padding(device, transport, ranks, hidden):
    config = small(hidden_size=hidden, max_tokens_per_rank=129, ring_bytes=2**22)
    row_counts = (1, 33, 127, 129) if ranks == 1 or device.type == "cuda" else (1, 129)
    on_ranks(swizzle_edges, ranks, transport, device, row_counts, config=config)


def several_ranks(comm):
    counts = [24, 0, 17, 5][: comm.size]
    for format in ("none", "fp8_block", "nvfp4_swizzled"):
        inspected_round_trip(comm, counts, format)


@pytest.mark.diagonal
@every_transport
@pytest.mark.parametrize("ranks", [3, 4])
def test_more_ranks_through_a_ring_much_smaller_than_the_batch(device, transport, ranks):
    config = small(hidden_size=160, num_experts=10, top_k=3, max_tokens_per_rank=24, ring_bytes=ranks * 8192)
    assert config.memory("two_sided", ranks).peer * 2 < config.memory("one_sided", ranks).peer
    on_ranks(several_ranks, ranks, transport, device, config=config)


def shaped(comm, format):
    poison(comm)
    inspected_round_trip(comm, [3, 2], format)
    x, ids, weights = inputs(comm, 3, seed=1)
    wide = torch.zeros((3, 2 * x.shape[1] + 1), dtype=x.dtype, device=x.device)
    strided, misaligned = wide[:, 1::2].copy_(x), x.new_empty(x.numel() + 1)[1:].view(x.shape).copy_(x)
    variants = [
        (strided, ids.long().t().contiguous().t(), weights.bfloat16()),
        (misaligned, ids.view(torch.uint32), weights),
    ]
    for variant in variants:
        assert_output(comm, round_trip(comm, *variant, format), x, ids, weights, format)


SHAPES = [
    ({"hidden_size": 100, "top_k": 1}, "nvfp4_swizzled"),
    ({"hidden_size": 2688, "top_k": 6, "dtype": torch.float16, "combine_format": "mxfp8"}, "fp8_token"),
    ({"hidden_size": 2880, "top_k": 10, "padded_size": 3072}, "mxfp8_swizzled"),
    ({"hidden_size": 3584, "top_k": 22, "output_size": 1001, "dtype": torch.float32}, "none"),
    ({"hidden_size": 99, "top_k": 2, "combine_format": "fp8_block"}, "fp8_block"),
]


def all_shapes(transport):
    for changes, format in SHAPES:
        with ep_comm.connect(small(num_experts=24, ring_bytes=2**20, **changes), transport=transport) as comm:
            shaped(comm, format)


@every_transport
def test_odd_shapes_types_and_strides(device, transport):
    run_ranks(all_shapes, 2, transport, device=device)
