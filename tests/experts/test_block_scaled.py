"""The block-scaled loop against fp32 on the same quantized values. On Hopper, Triton emulates its products."""

import dataclasses

import pytest
import torch

import ep_comm
from benchmarks.expected import live_rows
from benchmarks.random_experts import GPT_OSS, WeightFormat, random_weights
from benchmarks.regrouping import regroup, sum_by_row
from ep_comm import Experts, UnavailableError
from ep_comm.checkpoints.sharding import shard
from ep_comm.data.weights import Activation, ExpertWeights
from ep_comm.experts import first_use, triton_packing
from ep_kernels.experts.block_scaled import tilings
from tests.experts.block_scaled import PAIRS, assert_close, assert_matches, every_pair, scaled_weights
from tests.experts.generators import make_batch, random_batch

SHORT, TALL = 12, 150
every_height = pytest.mark.parametrize("rows", [SHORT, TALL])


def block_scaled(weights, **options):
    return Experts(weights, loop="block_scaled", **options)


def batch_for(weights, rows=SHORT, format=None, **options):
    return random_batch(weights, rows, format=format or weights.format, **options)


@pytest.fixture(autouse=True)
def no_comparison_when_built(monkeypatch):
    """On a GPU it would compile several more kernels for each of these shapes."""
    monkeypatch.setattr(first_use, "compare_once", lambda *_: None)


@pytest.fixture
def as_on_blackwell(monkeypatch):
    monkeypatch.setattr(tilings, "is_native", lambda *_: True)


@pytest.mark.diagonal
@every_pair
@every_height
def test_each_pair_matches_fp32_and_requantizes(device, pair, rows):
    """Rows end in a part of a turn and of a word of scales, and a tall batch passes a tile of scales."""
    weights = scaled_weights(pair, 2, 288, 160, device=device, bias=True)
    experts = block_scaled(weights)
    assert experts.link.intermediate_format(weights.format) == pair[0]
    assert_matches(experts, weights, batch_for(weights, rows, output_size=296))


@pytest.mark.diagonal
@pytest.mark.sample(2)
@every_pair
@every_height
@pytest.mark.parametrize("layout", ["sorted", "masked"])
@pytest.mark.parametrize("suffix", ["_swizzled", ""])
def test_groups_may_start_at_any_row(device, pair, rows, layout, suffix):
    weights = scaled_weights(pair, hidden=256, device=device)
    batch = batch_for(weights, rows, pair[0] + suffix)
    batch.local_ids[batch.local_ids == 1] = 2
    grouped, origins = regroup(batch, 3, layout, alignment=3)
    assert_close(sum_by_row(block_scaled(weights)(grouped), origins, rows), weights, batch, pair[0])


@pytest.mark.diagonal
@pytest.mark.sample(2)
@every_pair
@every_height
@pytest.mark.parametrize("suffix", ["_swizzled", ""])
@pytest.mark.parametrize(("hidden", "intermediate"), [(2, 2), (34, 18), (200, 330), (384, 128)])
def test_any_shape(device, pair, rows, suffix, hidden, intermediate):
    weights = scaled_weights(pair, 2, hidden, intermediate, device=device, bias=True)
    assert_matches(block_scaled(weights), weights, batch_for(weights, rows, pair[0] + suffix))


@pytest.mark.diagonal
@pytest.mark.sample(2)
@every_pair
@every_height
@pytest.mark.parametrize(("suffix", "width"), [("_swizzled", 256), ("", 256), ("", 224)])
def test_nans_past_the_hidden_size_are_cut(device, pair, rows, suffix, width):
    weights = scaled_weights(pair, 1, device=device)
    routed = batch_for(weights, rows, "none", width=width, served=1)
    x = routed.activations.values.index_fill(1, torch.arange(160, width, device=device), torch.nan)
    batch = make_batch(x, routed.local_ids, routed.topk_weights, pair[0] + suffix, output_size=160)
    assert_matches(block_scaled(weights), weights, batch)


@pytest.mark.diagonal
@pytest.mark.sample(2)
@every_pair
@pytest.mark.parametrize(
    ("activation", "gated", "dtype"),
    [
        (GPT_OSS, True, torch.bfloat16),
        (Activation("gelu"), False, torch.float16),
        (Activation("gelu_tanh", router_weight_on_input=True), True, torch.float16),
        (Activation("relu2"), False, torch.bfloat16),
        (Activation(limit=1.0, limit_after_function=True), True, torch.float32),
        (Activation(gate_cap=4, up_cap=2, output_norm_eps=1e-6), True, torch.bfloat16),
    ],
)
def test_every_activation_and_dtype(device, pair, activation, gated, dtype):
    weights = scaled_weights(pair, 1, device=device, bias=True, activation=activation, gated=gated, dtype=dtype)
    assert_matches(block_scaled(weights), weights, batch_for(weights, 40))


@pytest.mark.sample(1)
@every_pair
def test_shards_that_cut_a_block(device, pair):
    whole = scaled_weights(pair, 1, 64, 160, device=device, bias=True)
    for weights in (shard(whole, rank, 3) for rank in range(3)):
        assert_matches(block_scaled(weights), weights, batch_for(weights))


@pytest.mark.diagonal
@pytest.mark.sample(1)
@every_pair
@every_height
def test_the_code_for_sm_120(device, pair, rows, monkeypatch):
    monkeypatch.setattr(tilings, "for_architecture", lambda sm: tilings.SM_120)
    weights = scaled_weights(pair, 2, 288, 160, device=device, bias=True)
    assert_matches(block_scaled(weights), weights, batch_for(weights, rows))


def test_a_row_has_the_same_bits_in_any_batch(device):
    weights = scaled_weights(PAIRS[0], 2, device=device)
    experts, routed = block_scaled(weights, batch_invariant=True), batch_for(weights, TALL, "none", served=1)
    parts = routed.activations.values, routed.local_ids, routed.topk_weights
    whole, few = (experts(make_batch(*(part[first:] for part in parts), weights.format)) for first in (0, TALL - 3))
    assert torch.equal(whole[-3:], few) and few.abs().sum() > 0


@pytest.mark.parametrize("pair", [PAIRS[0], PAIRS[3]], ids="_x_".join)
def test_a_nan_stays_in_its_row(device, pair):
    weights = scaled_weights(pair, 1, device=device)
    x = batch_for(weights, 4, "none", served=1).activations.values
    x[2, 40] = torch.nan
    output = block_scaled(weights)(make_batch(x, [[0]] * 4, [[1.0]] * 4, weights.format))
    assert output.isnan().any(dim=1).tolist() == [False, False, True, False]


def test_scales_that_are_negative_or_cover_larger_blocks(device):
    nvfp4 = scaled_weights(PAIRS[3], 1, device=device)
    nvfp4.down.scales.view(torch.uint8)[:, :, ::2] |= 0x80
    blocks = random_weights(WeightFormat("e4m3", (128, 128), "e8m0"), 1, 288, 96, device=device)
    for weights, format in ((nvfp4, "nvfp4"), (blocks, "mxfp8")):
        assert_matches(block_scaled(weights), weights, batch_for(weights, format=format))


def test_nvfp4_with_no_calibration_keeps_a_16_bit_intermediate(device):
    weights = dataclasses.replace(scaled_weights(PAIRS[3], device=device, bias=True), hidden_global_scale=None)
    experts = block_scaled(weights)
    assert experts.link.intermediate_format(weights.format) == "none"
    assert "no intermediate_global_scale" in experts.link.backend.main_loops(weights.format)
    assert_matches(experts, weights, batch_for(weights))


def test_update_replaces_the_intermediates_scale_too(device):
    experts = block_scaled(scaled_weights(PAIRS[3], 2, device=device))
    weights = dataclasses.replace(scaled_weights(PAIRS[3], 2, device=device, seed=1), hidden_global_scale=3000.0)
    batch = batch_for(weights)
    experts(batch)
    experts.update(weights)
    assert_matches(experts, weights, batch)
    with pytest.raises(ep_comm.ArgumentError, match="same shape, quantization"):
        experts.update(dataclasses.replace(weights, hidden_global_scale=None))


@pytest.mark.diagonal
@pytest.mark.sample(2)
@every_pair
@pytest.mark.parametrize("format", ["none", "fp8_block", "int8_token"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_the_default_still_takes_every_format(device, pair, format, dtype, as_on_blackwell):
    weights = scaled_weights(pair, 2, 288, 160, device=device, bias=True, dtype=dtype)
    experts = Experts(weights, "triton")
    assert experts.formats == ep_comm.FORMATS
    assert experts.link.backend.main_loops(weights.format) == "the block-scaled loop"
    assert "widens" in experts.link.backend.main_loops(format) and experts.link.intermediate_format(format) == "none"
    assert_matches(experts, weights, batch_for(weights, format=format))


def test_experts_that_are_stored_in_different_ways(device):
    parts = [scaled_weights(pair, 2, device=device).select([expert]) for expert, pair in enumerate(PAIRS[:2])]
    weights = ExpertWeights.combine(parts, [0, 1])
    experts = block_scaled(weights)
    assert experts.formats == ("mxfp8", "mxfp8_swizzled")
    assert_matches(experts, weights, batch_for(weights))


def test_a_rank_with_no_experts():
    weights = scaled_weights(PAIRS[3]).select([])
    batch = batch_for(weights, served=0)
    assert not live_rows(batch).any() and not block_scaled(weights)(batch).any()


@pytest.mark.sample(1)
@pytest.mark.parametrize(
    ("pair", "is_calibrated"), [(PAIRS[3], True), (PAIRS[3], False), (PAIRS[0], True), (PAIRS[1], True)]
)
def test_the_first_use_finds_no_fault(device, pair, is_calibrated, caplog):
    weights = scaled_weights(pair, 1, 96, 64, device=device, bias=True)
    with caplog.at_level("INFO", "ep_comm.experts"):
        first_use.compare(weights if is_calibrated else dataclasses.replace(weights, hidden_global_scale=None))
    assert f"matches the plain loop in format '{weights.format}'" in caplog.text


@pytest.mark.sample(1)
@pytest.mark.parametrize(("index", "gemm"), [(0, "first"), (1, "second")])
def test_the_first_use_finds_two_scales_out_of_place(device, index, gemm, monkeypatch):
    def misplaced(weights):
        packed = triton_packing.pack_swizzled(weights)
        words = packed[index].tensors["scales"].view(-1, 4)
        words[:, :2] = words[:, :2].flip(1)
        return packed

    monkeypatch.setattr(first_use, "pack_swizzled", misplaced)
    # The checkpoint's own weights would hide it.
    zeros = scaled_weights(PAIRS[3], 1, 128, 128, device=device).map(torch.zeros_like)
    with pytest.raises(UnavailableError, match=rf'its {gemm} GEMM .* Use Experts\(weights, loop="plain"\)'):
        first_use.compare(zeros)
