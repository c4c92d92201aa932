import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import ep_comm
from ep_comm.checkpoints.sharding import shard
from ep_comm.checkpoints.synthetic import WEIGHT_FORMATS, quantize_weights
from ep_comm.data.weights import Activation, ExpertWeights
from ep_comm.diff.reference import reference_layer
from tests.checkpoints import writers
from tests.checkpoints.writers import assert_reassemble, random_weight, relative_error, routed_tokens

# Rounding to nearest: about 2.7% for e4m3, 12% for 4 bits and 0.7% for 8.
LARGEST_ERROR = {"none": 0, "fp8": 0.03, "int4": 0.16, "int8": 0.01, "mxfp4": 0.13, "nvfp4": 0.11}


def random_experts(hidden, inner, device="cpu", count=2):
    torch.manual_seed(0)
    shapes = {"gate": (inner, hidden), "up": (inner, hidden), "down": (hidden, inner)}
    matrices = [torch.stack([random_weight(*shape) for _ in range(count)]).to(device) for shape in shapes.values()]
    biases = [torch.randn(count, shape[0]) for shape in shapes.values()]
    return ExpertWeights.from_tensors(*matrices, biases=biases, activation=Activation("silu", 7.0, 1.702, 1.0))


@pytest.mark.parametrize("weight_format", WEIGHT_FORMATS)
def test_synthetic_weights_are_close_to_the_floats_and_shard_on_their_device(weight_format, device):
    floats = random_experts(176, 208, device)
    quantized = quantize_weights(floats, weight_format)
    for actual, real in zip(quantized.dequantize(), floats.dequantize(), strict=True):
        assert relative_error(actual, real) <= LARGEST_ERROR[weight_format.partition("_")[0]]
    shards = [shard(quantized, rank, 3) for rank in range(3)]
    assert_reassemble(shards, quantized.dequantize())
    tokens = routed_tokens(5, 176, 2, device=device)
    total = sum(reference_layer(*tokens, part) for part in shards)
    assert relative_error(total, reference_layer(*tokens, quantized.to("cpu"))) < 1e-6


@settings(max_examples=80)
@given(st.sampled_from(WEIGHT_FORMATS), st.integers(1, 80), st.integers(1, 200), st.integers(1, 9))
def test_shards_of_any_shape_keep_the_contract_with_the_kernels(weight_format, half_hidden, half_inner, tp_size):
    whole = quantize_weights(random_experts(2 * half_hidden, 2 * half_inner), weight_format)
    real = whole.dequantize()
    shards = [shard(whole, rank, tp_size) for rank in range(tp_size)]
    assert_reassemble(shards, real)
    assert_reassemble([whole], real)
    sizes = [len(part.channels) for part in shards]
    assert sizes == sorted(sizes, reverse=True) and sizes[0] - sizes[-1] <= 1
    for rank, part in enumerate(shards):
        foreign = [channel for channel in range(part.up.shape[1]) if channel not in part.channels]
        for projection in (part.gate, part.up):
            assert not projection.dequantize()[:, foreign].any() and not projection.bias[:, foreign].any()
        assert (part.down.bias is not None) == (rank == 0)
        assert all(size & (size - 1) == 0 for size in part.up.block + part.down.block)
        if weight_format != "none" and part.channels:
            start = sum(sizes[:rank]) - part.channels.start
            stop = start + part.up.shape[1]
            assert start % 32 == 0 and (stop % 32 == 0 or stop == 2 * half_inner)


def test_awq_zero_points_stay_with_their_experts_under_ep_and_tp(tmp_path):
    checkpoint = writers.write(tmp_path, writers.awq())
    for ep_size, tp_size in ((2, 1), (1, 2), (2, 2)):
        for ids in torch.arange(4).chunk(ep_size):
            shards = [ep_comm.load_experts(tmp_path, 0, ids, rank, tp_size, device="cpu") for rank in range(tp_size)]
            assert_reassemble(shards, [real[ids] for real in checkpoint.real])


def test_refuses_to_shard_twice_or_to_quantize_a_shard():
    part = shard(random_experts(32, 64), 1, 2)
    with pytest.raises(ep_comm.ArgumentError, match="already shard 1 of 2"):
        shard(part, 0, 2)
    with pytest.raises(ep_comm.ArgumentError, match="only unsharded float weights"):
        quantize_weights(part, "int4")
    with pytest.raises(ep_comm.ArgumentError, match="unknown weight format 'int3'"):
        quantize_weights(part, "int3")


def test_from_tensors_names_the_tensor_of_the_wrong_shape():
    up = torch.zeros(2, 8, 4)
    with pytest.raises(ep_comm.ArgumentError, match=r"down must be \[2, 4, 8\]"):
        ExpertWeights.from_tensors(up, up, up)
    with pytest.raises(ep_comm.ArgumentError, match=r"up's biases must be \[2, 8\]"):
        ExpertWeights.from_tensors(up, up, up.mT, biases=(None, torch.zeros(2, 4), None))


@pytest.mark.parametrize("limit, gate, up, expected", [(10.0, 20, -30, -99.9955), (None, 1, 2, 1.46212)])
def test_the_reference_on_known_values_with_padding_and_repeated_picks(limit, gate, up, expected):
    one = torch.ones(1, 1, 1)
    weights = ExpertWeights.from_tensors(gate * one, up * one, one, activation=Activation(limit=limit), expert_ids=[5])
    ids, shares = torch.tensor([[5, -1, 5, 2]]), torch.tensor([[0.25, torch.nan, 0.75, 9]])
    assert reference_layer(one[0], ids, shares, weights, torch.float64).item() == pytest.approx(expected, rel=1e-5)
