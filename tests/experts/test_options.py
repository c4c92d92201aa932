"""Models whose experts differ from the usual in their arithmetic, or from each other in how they are stored."""

import dataclasses

import pytest
import torch

from benchmarks.expected import live_rows, worst_row_error
from benchmarks.random_experts import random_weights
from ep_comm import ArgumentError, Experts, ExpertWeights
from ep_comm.data.weights import Activation
from ep_comm.diff.reference import reference_layer
from ep_comm.experts import cutlass, flashinfer
from tests.experts.checks import assert_matches
from tests.experts.generators import make_batch, random_batch

EYE = torch.eye(32)[None]
everywhere = pytest.mark.parametrize("backend", ["reference", "torch", "triton"])
both_backends = pytest.mark.parametrize("backend", ["torch", "triton"])


def result(weights, backend, shares, x=1.0, format="none"):
    """The first channel of a token that holds `x` throughout and picks expert 0 with each of `shares`."""
    rows = torch.full((1, 32), x, dtype=weights.dtype, device=weights.device)
    batch = make_batch(rows, [[0] * len(shares)], [shares], format)
    if backend == "reference":
        return reference_layer(rows, batch.topk_ids, batch.topk_weights, weights)[0, 0].item()
    return Experts(weights, backend)(batch)[0, 0].item()


@everywhere
def test_the_router_weight_can_go_on_the_input(device, backend):
    biases = None, torch.ones(1, 32), torch.full((1, 32), 3.0)
    options = {"biases": biases, "activation": "relu2", "router_weight_on_input": True}
    weights = ExpertWeights.from_tensors(None, 4 * EYE, EYE, **options).to(device)
    assert result(weights, backend, [0.5, 0.25]) == ((2 + 1) ** 2 + 3) + ((1 + 1) ** 2 + 3)


@everywhere
@pytest.mark.parametrize(("after", "expected"), [(True, -4.0), (False, -2 * 1.761594)])
def test_the_limit_can_come_after_the_activation(device, backend, after, expected):
    weights = ExpertWeights.from_tensors(3 * EYE, -5 * EYE, EYE, limit=2, limit_after_activation=after).to(device)
    assert result(weights, backend, [1.0]) == pytest.approx(expected, rel=1e-5)


@both_backends
def test_a_result_that_fits_fp16_only_once_it_is_weighted(device, backend):
    weights = ExpertWeights.from_tensors(None, 10 * EYE, 1000 * EYE, activation="relu2", dtype=torch.float16)
    assert result(weights.to(device), backend, [0.25]) == pytest.approx(25_000, rel=2**-11)


@pytest.mark.parametrize(
    ("backend", "dtype", "format"),
    [
        ("triton", torch.bfloat16, "mxfp4"),
        ("triton", torch.bfloat16, "fp8_block_ue8m0"),
        ("triton", torch.float32, "mxfp8_swizzled"),
        ("triton", torch.float32, "int8_token"),
        ("torch", torch.bfloat16, "fp8_block_ue8m0_packed"),
    ],
)
def test_the_largest_activations_stay_finite(device, backend, dtype, format):
    weights = ExpertWeights.from_tensors(None, 2.0**-126 * EYE, EYE, activation="relu2", dtype=dtype).to(device)
    assert result(weights, backend, [1.0], torch.finfo(dtype).max, format) == pytest.approx(16, rel=0.02)


def test_an_infinite_activation_is_not_made_finite(device):
    weights = ExpertWeights.from_tensors(None, 2.0**-126 * EYE, EYE, activation="relu2", dtype=torch.bfloat16)
    assert not abs(result(weights.to(device), "triton", [1.0], torch.inf, "mxfp4")) < torch.inf


@both_backends
@pytest.mark.parametrize(("format", "alike"), [("nvfp4", True), ("fp8_block", False)])
def test_a_multiplier_for_each_input(device, backend, format, alike):
    weights = random_weights(format, 2, 160, 96, device=device)
    on = {"generator": torch.Generator(device).manual_seed(1), "device": device}
    gate, up, down = (0.25 + 2 * torch.rand(2, inputs, **on) for inputs in (160, 160, 96))
    factors = {"gate": up if alike else gate, "up": up, "down": down}
    changes = {role: dataclasses.replace(getattr(weights, role), input_multiplier=p) for role, p in factors.items()}
    smoothed = dataclasses.replace(weights, **changes)
    torch.testing.assert_close(smoothed.dequantize()[2], weights.dequantize()[2] * down[:, None])
    assert_matches(smoothed, random_batch(weights, format=weights.format), Experts(smoothed, backend))


@pytest.mark.parametrize(("gate", "up"), [("int4", "float"), ("fp8_channel", "fp8_block"), ("nvfp4", "fp8_block")])
def test_gate_and_up_stored_in_different_ways(device, gate, up):
    options = {"device": device, "bias": True, "activation": Activation(limit=1.0)}
    weights = random_weights(up, 2, 160, 96, **options)
    weights = dataclasses.replace(weights, gate=random_weights(gate, 2, 160, 96, seed=1, **options).gate)
    assert_matches(weights, random_batch(weights, format=weights.format))


def mixed_layer(device, hidden=128, intermediate=64):
    """Experts 7, 3 and 9 in int4, and 5 in bf16."""
    packed, plain = (random_weights(f, n, hidden, intermediate, device=device) for f, n in (("int4", 3), ("float", 1)))
    parts = dataclasses.replace(packed, expert_ids=(3, 9, 7)), dataclasses.replace(plain, expert_ids=(5,))
    return ExpertWeights.combine(parts, [7, 5, 3, 9]), parts


@both_backends
def test_experts_stored_in_different_ways(device, backend):
    weights, parts = mixed_layer(device)
    batch = random_batch(weights, top_k=3)
    ids = torch.tensor([*weights.expert_ids, -1], device=device)[batch.local_ids]
    x = batch.activations.values.where(live_rows(batch)[:, None], 0)
    expected = sum(reference_layer(x, ids, batch.topk_weights, part) for part in parts)
    torch.testing.assert_close(reference_layer(x, ids, batch.topk_weights, weights), expected)
    assert worst_row_error(Experts(weights, backend)(batch), expected, batch) < 1e-2


def test_a_mixed_layer_keeps_its_order_and_its_size():
    weights, (packed, plain) = mixed_layer("cpu", 512, 256)
    down = weights.to("cpu").dequantize()[2]
    assert torch.equal(down[[2, 3, 0]], packed.dequantize()[2]) and torch.equal(down[1:2], plain.dequantize()[2])
    assert torch.equal(weights.select([9, 5]).dequantize()[2], down[[3, 1]])
    experts = Experts(weights, "triton")
    stored = sum(t.nbytes for w in (packed, plain) for p in (w.gate, w.up, w.down) for t in p.tensors().values())
    assert sum(tensor.nbytes for tensor in experts._backend.tensors().values()) < 1.02 * stored
    with pytest.raises(ArgumentError, match="stored in different ways"):
        experts.link.slot_tensors()


def test_other_backends_refuse_what_they_lack(monkeypatch):
    monkeypatch.setattr(flashinfer, "architecture", lambda device: 90)
    weights = random_weights()
    on_input = dataclasses.replace(weights, activation=Activation(router_weight_on_input=True))
    smoothed = dataclasses.replace(weights, up=dataclasses.replace(weights.up, input_multiplier=torch.ones(4, 128)))
    for name, backend in (("cutlass", cutlass), ("flashinfer", flashinfer)):
        assert "router_weight_on_input" in backend.Implementation.unsupported(on_input)
        assert "pre_quant_scale" in backend.Implementation.unsupported(smoothed)
        with pytest.raises(ArgumentError, match="has no batch_invariant"):
            Experts(weights, name, batch_invariant=True)
    late_limit = dataclasses.replace(weights, activation=Activation(limit=1.0, limit_after_function=True))
    assert "limit after" in flashinfer.Implementation.unsupported(late_limit)


@pytest.mark.parametrize(("backend", "format"), [("torch", "float"), ("triton", "fp8_block")])
def test_batch_invariance(device, backend, format):
    weights = random_weights(format, 1, 256, 64, device=device)
    experts, whole = Experts(weights, backend, batch_invariant=True), random_batch(weights, 40, served=1)
    x, ids, shares = whole.activations.values, whole.local_ids, whole.topk_weights
    results = [experts(make_batch(x[-rows:], ids[-rows:], shares[-rows:], weights.format)) for rows in (40, 5, 1)]
    assert all(torch.equal(some, results[0][-len(some) :]) for some in results[1:])


@pytest.mark.parametrize("backend", ["torch", "triton"])
def test_a_rows_bits_do_not_depend_on_its_place_in_a_long_batch(device, backend):
    weights = random_weights("float", 1, 256, 128, dtype=torch.float32, device=device)
    experts, whole = Experts(weights, backend, batch_invariant=True), random_batch(weights, 200, served=1)
    parts = whole.activations.values, whole.local_ids, whole.topk_weights
    assert torch.equal(experts(make_batch(*(part.flip(0) for part in parts))).flip(0), experts(whole))


@everywhere
def test_autocast_and_torchs_defaults_change_nothing(device, backend):
    weights = random_weights("fp8_tensor", 1, dtype=torch.float16, device=device, bias=True)
    batch = random_batch(weights, served=1)

    def run():
        if backend == "reference":
            return reference_layer(batch.activations.values, batch.topk_ids, batch.topk_weights, weights)
        return Experts(weights, backend)(batch).clone()

    expected = run()
    torch.set_default_dtype(torch.bfloat16)
    try:
        with torch.autocast(device.type, torch.bfloat16), torch.device("meta"):
            actual = run()
    finally:
        torch.set_default_dtype(torch.float32)
    assert torch.equal(actual, expected)


def test_a_call_is_a_named_range():
    weights = random_weights()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        Experts(weights)(random_batch(weights))
    assert "ep_comm.experts" in {event.name for event in profile.events()}
