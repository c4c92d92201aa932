"""Soft caps and the norm on each expert's output, against their formulas in fp64."""

import pytest
import torch

import ep_comm
from benchmarks.expected import live_rows, worst_row_error
from benchmarks.random_experts import random_weights
from ep_comm import ArgumentError, Experts, ExpertWeights
from ep_comm.checkpoints.sharding import shard
from ep_comm.data.weights import Activation
from ep_comm.diff.reference_weights import real_weight
from ep_kernels.experts.families import HOPPER
from tests.experts.checks import TOLERANCES
from tests.experts.generators import make_batch, random_batch
from tests.experts.test_hopper import COUNTS, on_one_loop, ragged_batch
from tests.experts.test_layouts import grouped_result

CAPS = Activation(gate_cap=1.5, up_cap=0.75)
GAIN_THEN_NORM = Activation(output_norm_eps=0.25)
NORM_THEN_GAIN = Activation("relu2", up_cap=2.0, output_norm_eps=0.25, gain_after_norm=True)
BOTH = Activation(gate_cap=1.5, up_cap=0.75, output_norm_eps=0.25)


def by_formula(weights, batch):
    activation, ids = weights.activation, batch.local_ids.long()
    x = batch.activations.dequantize()[:, : weights.hidden_size].double()
    total = torch.zeros_like(x)
    for slot in range(len(weights.expert_ids)):
        rows, picks = (ids == slot).nonzero(as_tuple=True)
        up = x[rows] @ real_weight(weights.up, slot).double().T
        if b := activation.up_cap:
            up = b * torch.tanh(up / b)
        if weights.gate is None:
            hidden = up.relu() ** 2
        else:
            gate, a = x[rows] @ real_weight(weights.gate, slot).double().T, activation.gate_cap
            hidden = (a * torch.tanh(gate / a) if a else gate) * gate.sigmoid() * up
        y = hidden @ real_weight(weights.down, slot).double().T
        if eps := activation.output_norm_eps:
            gain = weights.down.output_gain[slot]
            before, after = (1, gain) if activation.gain_after_norm else (gain, 1)
            y = y * before * ((y * before).pow(2).mean(1, keepdim=True) + eps).rsqrt() * after
        total.index_add_(0, rows, y * batch.topk_weights[rows, picks, None])
    return total.float()


def result(experts, batch, layout):
    return experts(batch) if layout == "rows" else grouped_result(experts, batch, layout)


@pytest.mark.parametrize("backend", ["triton", "torch"])
@pytest.mark.parametrize(
    ("layout", "activation", "format", "dtype"),
    [
        ("rows", CAPS, "mxfp4", torch.bfloat16),
        ("rows", BOTH, "float", torch.float16),
        ("rows", NORM_THEN_GAIN, "float", torch.bfloat16),
        ("sorted", BOTH, "float", torch.float32),
        ("masked", GAIN_THEN_NORM, "int4", torch.bfloat16),
    ],
    ids=str,
)
def test_it_matches_the_formula(device, backend, layout, activation, format, dtype):
    options = {"device": device, "dtype": dtype, "activation": activation, "gated": activation.function == "silu"}
    weights = random_weights(format, 2, 96, 64, **options)
    batch = random_batch(weights, width=104, output_size=112)
    output = result(Experts(weights, backend), batch, layout)
    assert worst_row_error(output, by_formula(weights, batch), batch) < TOLERANCES[dtype]
    assert not output[live_rows(batch), 96:].any()


def test_a_decode_step_normalizes_before_the_exchange_adds_the_picks(device):
    weights = random_weights(experts=2, hidden=64, device=device, activation=BOTH)
    batch = random_batch(weights, 3, served=1)
    with ep_comm.connect(ep_comm.Config(64, 2, 2, 4), transport="one_sided", device=device) as comm:
        y = ep_comm.MoE(comm, Experts(weights, "triton"))(batch.activations.values, batch.local_ids, batch.topk_weights)
    assert worst_row_error(y, by_formula(weights, batch), batch) < TOLERANCES[weights.dtype]


def test_a_cap_is_exact_from_tiny_values_to_huge_ones(device):
    sizes = torch.logspace(-6, 6, 64, device=device)
    x, eye = torch.stack((sizes, -sizes.clamp(max=20), sizes * torch.nan)), torch.eye(64, device=device)[None]
    weights = ExpertWeights.from_tensors(eye, eye, eye, gate_cap=4, up_cap=25)
    output = Experts(weights, "triton")(make_batch(x, [[0]] * 3, [[1.0]] * 3))
    x = x.double()
    expected = 4 * (x / 4).tanh() * x.sigmoid() * 25 * (x / 25).tanh()
    torch.testing.assert_close(output.double(), expected, rtol=1e-5, atol=0, equal_nan=True)


@pytest.mark.parametrize("backend", ["triton", "torch"])
def test_update_replaces_the_gains(device, backend):
    old, new = (random_weights(experts=2, hidden=64, device=device, activation=BOTH, seed=seed) for seed in (0, 1))
    experts, batch = Experts(old, backend), random_batch(old)
    experts.warm_up()
    experts.update(new)
    assert worst_row_error(experts(batch), by_formula(new, batch), batch) < TOLERANCES[new.dtype]


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("format", "layout"), [("float", "rows"), ("float", "masked"), ("int4", "sorted"), ("mxfp4", "rows")]
)
def test_on_the_hopper_loops(format, layout):
    weights = random_weights(format, len(COUNTS), 1792, 1152, device="cuda", activation=BOTH)
    batch, experts = ragged_batch(weights, "none"), on_one_loop(weights, layout, "none", HOPPER)
    assert (
        worst_row_error(result(experts, batch, layout), by_formula(weights, batch), batch) < TOLERANCES[weights.dtype]
    )


@pytest.mark.parametrize(
    ("settings", "phrase"),
    [
        ({"gate_cap": 0}, "gate_cap must be positive"),
        ({"activation": "gelu", "gate_cap": 4}, "gate_cap belongs to silu"),
        ({"output_gain": torch.ones(8)}, "needs output_norm_eps"),
        ({"output_norm_eps": 1e-6, "output_gain": torch.ones(7)}, r"output_gain must be \[1, 8\] or \[8\]"),
        ({"output_norm_eps": 1e-6, "tp_size": 2}, "tp_size must be 1"),
        ({"intermediate_global_scale": 0}, "intermediate_global_scale must be"),
    ],
)
def test_from_tensors_refuses(settings, phrase):
    with pytest.raises(ArgumentError, match=phrase):
        ExpertWeights.from_tensors(*torch.ones(3, 1, 8, 8), **settings)


def test_a_norm_is_not_sharded():
    with pytest.raises(ArgumentError, match="tp_size must be 1"):
        shard(random_weights(activation=GAIN_THEN_NORM), 0, 2)
