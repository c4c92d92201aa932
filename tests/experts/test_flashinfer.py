"""The `flashinfer` backend: on a GPU the real kernel, and on the CPU a stand-in that enforces FlashInfer's rules."""

import dataclasses
import sys

import pytest
import torch

from benchmarks.expected import expected_output, live_rows, worst_row_error
from benchmarks.random_experts import GPT_OSS, random_weights
from ep_comm import ArgumentError, UnavailableError
from ep_comm.data.weights import Activation, ExpertWeights
from ep_comm.experts import Experts, flashinfer
from tests.experts import flashinfer_stand_in
from tests.experts.generators import random_batch
from tests.experts.test_cutlass import TOLERANCE
from tests.experts.test_layouts import grouped_result, with_an_idle_expert
from tests.experts.test_update import check_update_and_move

HOPPER = {"float": "none", "fp8_tensor": "fp8_tensor"}
BLACKWELL = {"mxfp4": "mxfp8_swizzled", "nvfp4": "nvfp4_swizzled"}
STAND_IN_TOLERANCE = 0.006


def calibrated(weights):
    return dataclasses.replace(weights, hidden_global_scale=1.0)


@pytest.fixture
def stand_in(monkeypatch):
    """The CPU passes for a Blackwell GPU with FlashInfer."""
    for name in ("flashinfer", "flashinfer.fused_moe", "flashinfer.fused_moe.core"):
        monkeypatch.setitem(sys.modules, name, flashinfer_stand_in)
    monkeypatch.setattr(flashinfer.Implementation, "unavailable", lambda device: None)
    monkeypatch.setattr(flashinfer, "architecture", lambda device: 100)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=[pytest.mark.gpu, pytest.mark.flashinfer])])
def device(request):
    if request.param == "cpu":
        request.getfixturevalue("stand_in")
    return request.param


def check(weights, batch):
    experts = Experts(weights, "flashinfer")
    assert experts.formats == (batch.activations.format,)
    experts.warm_up(batch.activations.format)
    output = experts(batch)
    tolerance = TOLERANCE[batch.activations.format] if output.is_cuda else STAND_IN_TOLERANCE
    assert worst_row_error(output, expected_output(weights, batch), batch) < tolerance
    assert not output[live_rows(batch), weights.hidden_size :].any()
    return experts


@pytest.mark.parametrize("weight_format, format", HOPPER.items())
@pytest.mark.parametrize("hidden, intermediate", [(256, 128), (100, 75)])
def test_matches_fp32_with_dead_rows_repeats_and_idle_experts(device, weight_format, format, hidden, intermediate):
    """FlashInfer routes up to 256 rows in one kernel and more in three, so both sizes are here."""
    weights = random_weights(weight_format, 9, hidden, intermediate, device=device, bias=True)
    weights = dataclasses.replace(weights, hidden_global_scale=4.0)
    check(weights, random_batch(weights, 1, 2, format, served=1))
    check(weights, random_batch(weights, 37, 3, format, width=hidden + 28, output_size=hidden + 4))
    check(weights, random_batch(weights, 300, 6, format))


@pytest.mark.parametrize(
    "activation, gated",
    [
        (GPT_OSS, True),
        (Activation(limit=0.5), True),
        (Activation("gelu"), True),
        (Activation("gelu_tanh"), True),
        (Activation("silu"), False),
        (Activation("gelu"), False),
        (Activation("relu2"), False),
    ],
    ids=str,
)
def test_activations(device, activation, gated):
    weights = random_weights(device=device, activation=activation, gated=gated)
    check(weights, random_batch(weights))


def test_a_batch_of_dead_rows_gives_zeros(device):
    weights = random_weights(device=device)
    assert not Experts(weights, "flashinfer")(random_batch(weights, served=0)).any()


def test_the_checkpoints_scale_keeps_large_activations_in_range(device):
    weights = random_weights("fp8_tensor", device=device)
    gate, up, down = weights.gate, weights.up, weights.down
    scales = {"scales": (gate.multiplier, up.multiplier * 1024, down.multiplier), "global_scale": 16.0}
    weights = ExpertWeights.from_tensors(gate.values, up.values, down.values, **scales, intermediate_global_scale=2**-8)
    check(weights, random_batch(weights, format="fp8_tensor"))


@pytest.mark.parametrize("weight_format, format", BLACKWELL.items())
@pytest.mark.parametrize(
    "rows, hidden, intermediate, width, gated",
    [(128, 256, 128, 256, True), (129, 160, 96, 160, True), (5, 160, 32, 512, False), (33, 2880, 32, 3072, True)],
)
def test_blackwell_arguments(stand_in, weight_format, format, rows, hidden, intermediate, width, gated):
    """NVFP4's gate and up have different global scales here, which differ again by expert."""
    activation = GPT_OSS if weight_format == "mxfp4" else Activation(up_offset=1.0)
    activation = activation if gated else Activation("relu2")
    weights = random_weights(weight_format, 2, hidden, intermediate, activation=activation, gated=gated, bias=True)
    weights = dataclasses.replace(weights, hidden_global_scale=8.0)
    check(weights, random_batch(weights, rows, 2, format, width=width))


@pytest.mark.parametrize("weight_format, format", BLACKWELL.items())
def test_refuses_row_major_scales_even_where_the_sizes_agree(stand_in, weight_format, format):
    weights, row_major = calibrated(random_weights(weight_format)), format.removesuffix("_swizzled")
    with pytest.raises(ArgumentError, match=f"takes {format} with these weights, not '{row_major}'"):
        Experts(weights, "flashinfer")(random_batch(weights, 128, format=row_major))


@pytest.mark.parametrize(
    "weights, reason",
    [
        (random_weights("int4"), "not int4"),
        (random_weights("fp8_channel"), "not e4m3 with scales per channel"),
        (random_weights("fp8_block"), r"not e4m3 with scales in blocks of \(128, 128\)"),
        (random_weights(dtype=torch.float16), "not torch.float16"),
        (random_weights(activation=Activation("relu2")), "no relu2 activation with a gate"),
        (random_weights(activation=Activation("gelu_tanh"), gated=False), "no gelu_tanh activation without a gate"),
        (random_weights(activation=Activation(alpha=1.702), gated=False), "no alpha"),
        (random_weights(activation=Activation("gelu", limit=10.0)), "limit .* for silu only"),
        (random_weights("nvfp4", activation=Activation(limit=10.0)), "no limit .* different global scales"),
        (random_weights(activation=Activation(gate_cap=4.0)), "no soft caps"),
        (random_weights(activation=Activation("relu2", up_cap=4.0), gated=False), "no soft caps"),
        (random_weights(activation=Activation(output_norm_eps=1e-6)), "no norm"),
        (random_weights("fp8_tensor"), "would clip .* intermediate_global_scale"),
        (random_weights("nvfp4"), "would clip .* intermediate_global_scale"),
        (dataclasses.replace(random_weights("fp8_tensor"), down=random_weights().down), "one weight format"),
    ],
)
def test_refuses_what_it_lacks_by_name(stand_in, weights, reason):
    with pytest.raises(ArgumentError, match=f"'flashinfer'.*{reason}"):
        Experts(weights, "flashinfer")


@pytest.mark.parametrize("weight_format", BLACKWELL)
def test_refuses_4_bit_weights_on_hopper(stand_in, monkeypatch, weight_format):
    monkeypatch.setattr(flashinfer, "architecture", lambda device: 90)
    with pytest.raises(ArgumentError, match=f"{weight_format.upper()} weights need sm_100 or later, not sm_90"):
        Experts(random_weights(weight_format), "flashinfer")


def test_is_unavailable_on_the_cpu():
    with pytest.raises(UnavailableError, match="Hopper or Blackwell"):
        Experts(random_weights(), "flashinfer")


@pytest.mark.gpu
@pytest.mark.flashinfer
@pytest.mark.parametrize("weight_format, format", HOPPER.items())
def test_a_graph_replays_new_routing_with_the_bits_of_an_eager_call(weight_format, format):
    weights = calibrated(random_weights(weight_format, 128, 2048, 768, device="cuda"))
    batch, other = (random_batch(weights, 300, 8, format, served=1, seed=seed) for seed in (0, 1))
    experts = check(weights, batch)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        experts(batch)
    batch.local_ids.copy_(other.local_ids)
    graph.replay()
    replayed = batch.expert_output.clone()
    assert torch.equal(experts(batch), replayed)


def test_update_and_move_in_place(device):
    options = {"device": device, "bias": True, "activation": Activation(alpha=1.702, up_offset=1.0)}
    old, new = (calibrated(random_weights("fp8_tensor", 3, seed=seed, **options)) for seed in (0, 1))
    check_update_and_move("flashinfer", old, new)


@pytest.mark.parametrize("layout", ["sorted", "masked"])
def test_grouped_batches(device, layout):
    weights = random_weights(device=device)
    batch = with_an_idle_expert(weights, "none")
    output = grouped_result(Experts(weights, "flashinfer"), batch, layout)
    assert worst_row_error(output, expected_output(weights, batch), batch) < TOLERANCE["none"]
