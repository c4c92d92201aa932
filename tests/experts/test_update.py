"""Weights that come from memory, and that change in place."""

import dataclasses

import pytest
import torch

from benchmarks.expected import live_rows
from benchmarks.random_experts import random_weights
from ep_comm import ArgumentError, Experts, ExpertWeights
from tests.experts.generators import random_batch
from tests.experts.test_options import mixed_layer

ONES = torch.ones(2, 32, 32)
FP8 = ONES.to(torch.float8_e4m3fn)


def rebuilt(weights, **options):
    parts = weights.gate, weights.up, weights.down
    fields = {"scales": "scales", "zeros": "zeros", "multipliers": "multiplier", "biases": "bias"}
    extras = {keyword: [getattr(part, field) for part in parts] for keyword, field in fields.items()}
    return ExpertWeights.from_tensors(*(part.values for part in parts), **extras, **options)


def live_result(experts, batch):
    return experts(batch)[live_rows(batch)]


@pytest.mark.parametrize("hidden", [96, 288])
@pytest.mark.parametrize(
    "format", ["float", "fp8_tensor", "fp8_channel", "fp8_block", "int4", "int8_zeros", "mxfp4", "nvfp4"]
)
def test_from_tensors_tells_the_quantization_from_types_and_shapes(format, hidden):
    weights = random_weights(format, 2, hidden, 160, bias=True)
    ours = rebuilt(weights, global_scale=weights.global_scale)
    assert all(map(torch.equal, ours.dequantize(), weights.dequantize()))
    assert (ours.format, ours.dtype, ours.expert_ids) == (weights.format, torch.bfloat16, (0, 1))
    for backend in ("torch", "triton"):
        assert Experts(ours, backend).link.storage == Experts(weights, backend).link.storage


def test_from_tensors_takes_signed_integers_and_scales_by_expert_or_by_row():
    signed, by_row = (-3 * ONES).to(torch.int8), torch.arange(64.0).view(2, 32)
    weights = ExpertWeights.from_tensors(None, signed, FP8, scales=(None, by_row, torch.tensor([2.0, 4.0])))
    _, up, down = weights.dequantize()
    assert torch.equal(up[:, :, 5], -3 * by_row) and down[:, 1, 1].tolist() == [2, 4]


def test_only_the_first_shard_keeps_the_down_bias():
    options = {"biases": (None, None, ONES[:, 0]), "tp_size": 2}
    first, second = (ExpertWeights.from_tensors(ONES, ONES, ONES, tp_rank=rank, **options) for rank in (0, 1))
    assert first.down.bias is not None and second.down.bias is None


@pytest.mark.parametrize(
    ("up", "options", "message"),
    [
        (ONES[0], {}, r"up must be a tensor \[experts"),
        (ONES.double(), {}, r"up must be \[2, 32, 32\]"),
        (FP8, {}, "needs scales"),
        (ONES, {"scales": (None, ONES, None)}, "takes no scales"),
        (FP8, {"scales": ONES}, "three tensors"),
        (FP8, {"scales": (None, torch.ones(2, 3, 1), None)}, "powers of two"),
        (FP8, {"scales": (None, torch.tensor([1.0, 0.0]), None)}, "positive and finite"),
        (FP8, {"scales": (None, ONES * torch.nan, None)}, "must be finite"),
        (FP8, {"scales": (None, ONES, None), "zeros": (None, ONES.byte(), None)}, "zeros must"),
        (ONES, {"expert_ids": [1, 1]}, "2 different experts"),
        (ONES, {"activation": "swish"}, "activation must be one of"),
        (ONES, {"global_scale": 2.0}, "takes no global_scale"),
    ],
)
def test_from_tensors_names_what_is_wrong(up, options, message):
    with pytest.raises(ArgumentError, match=message):
        ExpertWeights.from_tensors(ONES, up, ONES, **options)


def check_update_and_move(backend, old, new):
    """`old` and `new` hold three experts each, and call for the same format."""
    before = old.dequantize()
    with torch.inference_mode():
        experts = Experts(old, backend)
    batch, addresses = random_batch(old, format=old.format), [t.data_ptr() for t in experts.tensors()]
    experts.update(new.select([2, 0, 1]).to("cpu"))
    assert torch.equal(live_result(experts, batch), live_result(Experts(new, backend), batch))
    assert addresses == [tensor.data_ptr() for tensor in experts.tensors()]

    other = Experts(old.select([1]), backend)
    assert other.link.storage == experts.link.storage
    with torch.inference_mode():
        for own, theirs in zip(experts.tensors(), other.tensors(), strict=True):
            assert own.is_contiguous() and len(own) == 3
            own[0] = theirs[0]
    experts.link.relabel([7, 1, 2])
    moved = dataclasses.replace(batch, local_ids=torch.where(batch.local_ids == 0, 0, -1).int())
    assert experts.expert_ids == (7, 1, 2) and torch.equal(live_result(experts, moved), live_result(other, moved))
    assert all(map(torch.equal, before, old.dequantize()))


@pytest.mark.parametrize(
    ("backend", "format"), [("torch", "int4_act_order"), ("triton", "int4_zeros"), ("triton", "nvfp4")]
)
def test_update_and_move_in_place(device, backend, format):
    check_update_and_move(backend, *(random_weights(format, 3, device=device, bias=True, seed=s) for s in (0, 1)))


def test_update_carries_the_global_scale():
    weights = random_weights("fp8_tensor")
    experts = Experts(weights)
    tensor = experts.link.global_scale
    experts.update(dataclasses.replace(weights, global_scale=0.5))
    assert experts.global_scale == 0.5 and experts.link.global_scale is tensor and tensor.tolist() == [0.5]


def test_update_of_a_mixed_layer():
    weights = mixed_layer("cpu")[0]
    doubled = weights.map(lambda tensor: 2 * tensor if tensor.is_floating_point() else tensor)
    experts, batch = Experts(weights), random_batch(weights)
    experts.update(doubled)
    assert torch.equal(live_result(experts, batch), live_result(Experts(doubled), batch))


@pytest.mark.parametrize("backend", ["torch", "triton"])
def test_a_refused_update_changes_nothing(backend):
    weights = random_weights("int4")
    experts = Experts(weights, backend)
    before = [tensor.clone() for tensor in experts.tensors()]
    for other, message in (
        (random_weights("int4", 3), "needs the experts"),
        (random_weights("int4_zeros"), "same shape, quantization"),
        (random_weights("int4", intermediate=128), "same shape, quantization"),
        (rebuilt(weights, limit=7), "limit=7.0"),
        (dataclasses.replace(weights, global_scale=1.0), "global_scale"),
        (dataclasses.replace(random_weights("int4", seed=1), format="fp8_block"), "call for 'fp8_block'"),
        (ONES, "must come from"),
    ):
        with pytest.raises(ArgumentError, match=message):
            experts.update(other)
    assert all(map(torch.equal, before, experts.tensors()))


@pytest.mark.gpu
@pytest.mark.parametrize(("backend", "format"), [("triton", "fp8_block"), ("cutlass", "fp8_channel")])
def test_a_graph_follows_an_update(backend, format):
    old, new = (random_weights(format, device="cuda", bias=True, seed=seed) for seed in (0, 1))
    experts, batch, graph = Experts(old, backend), random_batch(old, format=old.format), torch.cuda.CUDAGraph()
    expected = live_result(Experts(new, backend), batch)
    assert not torch.equal(live_result(experts, batch), expected)
    with torch.cuda.graph(graph):
        experts(batch)
    experts.update(new)
    graph.replay()
    assert torch.equal(batch.expert_output[live_rows(batch)], expected)
