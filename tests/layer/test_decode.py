"""A decode step on `one_sided`: the receive groups the picks, and the return adds them up."""

import collections

import pytest
import torch

import ep_comm
from benchmarks.random_experts import random_weights
from ep_comm import Experts, MoE
from ep_comm.cli.verify.checks import row_errors, tolerance, worst
from ep_comm.diff.reference import reference_layer
from ep_comm.testing import virtual_ranks
from tests.checkpoints.writers import relative_error
from tests.launches import launched_kernels
from tests.transports.common import poison

EXPERTS, HIDDEN, TOP_K = 6, 256, 3


def tokens(comm, count):
    """With padding, and experts that a token names twice."""
    on = {"generator": torch.Generator().manual_seed(count + 100 * comm.rank)}
    x, ids = torch.randn(count, HIDDEN, **on), torch.randint(-1, EXPERTS, (count, TOP_K), **on)
    return x.to(comm.device, comm.config.dtype), ids.to(comm.device), torch.rand(count, TOP_K, **on).to(comm.device)


def assert_within_rounding(y, layer, weights, x, ids, shares):
    """As `ep-comm verify` judges: each row, against fp32 on the same quantized values."""
    expected = reference_layer(ep_comm.quantize(x, layer.format, layer.global_scale).dequantize(), ids, shares, weights)
    assert worst(row_errors(y, expected)) <= tolerance(x.dtype, layer.experts.link.intermediate_format(layer.format))


@pytest.mark.diagonal
@pytest.mark.parametrize("counts", [(1, 0), (7, 3), (70, 130)])
@pytest.mark.parametrize(
    ("format", "dtype", "lanes"),
    [("fp8_block", torch.bfloat16, 1), ("int4", torch.float16, 1), ("float", torch.bfloat16, 2)],
)
def test_fewer_launches_give_the_bits_of_the_separate_calls(device, format, dtype, lanes, counts):
    # With many picks a slot, a GPU requantizes in the first GEMM only on the Hopper loop, which needs 256 channels.
    weights = random_weights(format, EXPERTS, HIDDEN, 256 if device.type == "cuda" else 128, dtype=dtype, device=device)
    config = ep_comm.Config(HIDDEN, EXPERTS, TOP_K, 130, dtype, max_in_flight=lanes)
    with virtual_ranks(config, 2, "one_sided", device=device) as ranks:
        layers = [MoE(comm, Experts(weights.select(comm.local_experts), "triton")) for comm in ranks]

        def separately(comm):
            layer = layers[comm.rank]
            batch = comm.prepare(*tokens(comm, counts[comm.rank]), layer.format, max_tokens=max(counts))
            return comm.finalize(layer.experts(batch), batch)

        expected = ranks.run(separately)
        ranks.run(poison)
        with launched_kernels() as names:
            outputs = ranks.run(lambda comm: layers[comm.rank](*tokens(comm, counts[comm.rank]), max(counts)))
        assert not {"group_kernel", "sum_kernel"} & set(names)
        is_fused = max(counts) < 10
        is_whole = is_fused and lanes == 1
        assert names.count("small_layer_kernel" if is_whole else "fused_gemms_kernel") == 2 * is_fused
        assert lanes > 1 or len(names) == 2 * (1 if is_whole else 4), collections.Counter(names)
        # On a GPU, GEMMs that share a launch cut their tiles in other places.
        assert (is_fused and device.type == "cuda") or all(map(torch.equal, outputs, expected))
        assert_within_rounding(outputs[0], layers[0], weights, *tokens(ranks[0], counts[0]))


@pytest.mark.parametrize("count", [1, 2])
def test_a_long_batch_is_grouped_by_the_experts_whose_launches_are_planned_once(device, count):
    weights = random_weights("float", EXPERTS, HIDDEN, 64, device=device)

    def body(comm):
        layer, (x, ids, shares) = MoE(comm, Experts(weights.select(comm.local_experts), "triton")), tokens(comm, 3)
        ids[1] = -1
        for given in ((x, ids, shares), (-x, ids.roll(1, 0), shares / 2)):
            assert_within_rounding(layer(*given), layer, weights, *given)
            layer.experts.link.plan_rows = None
        assert comm.stats().steps == 2
        with pytest.raises(ep_comm.FaultError, match=f"expert id {EXPERTS}"):
            assert layer(x, torch.full_like(ids, EXPERTS), shares).isnan().all()
            layer.check()

    config = ep_comm.Config(HIDDEN, EXPERTS, TOP_K, 1024 // count + 1)
    with virtual_ranks(config, count, "one_sided", device=device) as ranks, launched_kernels() as names:
        ranks.run(body)
    assert "group_kernel" in names and ("sum_kernel" in names) == (count > 1) != ("lone_return_kernel" in names)


@pytest.mark.slow
def test_one_slot_gets_every_pick_of_the_largest_step(device):
    weights, count = random_weights("float", 64, 64, 64, device=device), 1024
    x = torch.randn(count, 64, generator=torch.Generator().manual_seed(0)).to(device, weights.dtype)
    ids, shares = torch.zeros(count, 64, dtype=torch.int32, device=device), torch.ones(count, 64, device=device) / 64
    with virtual_ranks(ep_comm.Config(64, 64, 64, count), 1, "one_sided", device=device) as ranks:
        with launched_kernels() as names:
            [y] = ranks.run(lambda comm: MoE(comm, Experts(weights, "triton"))(x, ids, shares))
    assert relative_error(y, reference_layer(x.float(), ids, shares, weights)) < 0.01
    assert "group_kernel" not in names


def test_experts_that_another_layer_has_moved_are_refused():
    weights = random_weights("float", EXPERTS, HIDDEN, 64)

    def call_after_the_move(comm):
        experts = Experts(weights.select(comm.local_experts), "triton")
        moving, staying = MoE(comm, experts, placement=comm.place()), MoE(comm, experts)
        moving.rebalance([[3, 4, 5], [0, 1, 2]])
        with pytest.raises(ep_comm.Error, match="the batch was prepared for experts"):
            staying(*tokens(comm, 2))

    with virtual_ranks(ep_comm.Config(HIDDEN, EXPERTS, TOP_K, 4), 2, "one_sided", device="cpu") as ranks:
        ranks.run(call_after_the_move)
