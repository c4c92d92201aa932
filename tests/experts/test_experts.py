"""What `Experts` promises, on the torch and the Triton backend."""

import dataclasses
import gc
import types
import weakref

import pytest
import torch

import ep_comm
from benchmarks.random_experts import GPT_OSS, random_weights
from ep_comm import ArgumentError, Experts, Quantized, UnavailableError
from ep_comm.data.weights import Activation, ExpertWeights, Projection
from ep_comm.experts import _availability
from ep_comm.experts.triton_backend import Implementation
from ep_kernels.runtime import launch
from tests.experts.checks import assert_matches
from tests.experts.generators import make_batch, random_batch

both_backends = pytest.mark.parametrize("backend", ["torch", "triton"])


def by_hand(gate, up, down, device, dtype=torch.bfloat16, activation=Activation()):  # noqa: B008
    ids, channels = tuple(range(up.shape[0])), range(up.shape[1])
    return ExpertWeights(ids, gate, up, down, activation, dtype, channels).to(device)


def diagonal(value, dtype=torch.bfloat16, experts=1, **fields):
    return Projection("float", (torch.eye(32) * value).to(dtype).repeat(experts, 1, 1), **fields)


def nvfp4(code, scale, multipliers):
    """Every weight of expert e is the e2m1 `code` * scale * multipliers[e]."""
    values = torch.full((len(multipliers), 32, 16), code * 0x11, dtype=torch.uint8)
    scales = torch.as_tensor(scale).expand(len(multipliers), 32, 2).to(torch.float8_e4m3fn)
    return Projection("e2m1", values, scales, (1, 16), multiplier=torch.tensor(multipliers))


def run_on_ones(weights, backend, ids=((0,),), shares=((1.0,),)):
    x = torch.ones(len(ids), 32, dtype=weights.dtype, device=weights.device)
    return Experts(weights, backend)(make_batch(x, ids, shares)).float().cpu()


@both_backends
@pytest.mark.parametrize(("limit", "gate", "up", "expected"), [(10.0, 20, -30, -99.995), (None, 1, 2, 1.4621)])
def test_the_swiglu_limit(device, backend, limit, gate, up, expected):
    weights = by_hand(diagonal(gate), diagonal(up), diagonal(1), device, activation=Activation(limit=limit))
    torch.testing.assert_close(run_on_ones(weights, backend), torch.full((1, 32), expected), rtol=2**-8, atol=0)


@both_backends
@pytest.mark.parametrize(
    ("activation", "gated"),
    [(GPT_OSS, True), (Activation("gelu"), True), (Activation("gelu_tanh"), True), (Activation("relu2"), False)],
)
def test_activation_functions(device, backend, activation, gated):
    options = {"activation": activation, "gated": gated, "bias": True, "dtype": torch.float32}
    weights = random_weights(experts=1, device=device, **options)
    batch = random_batch(weights)
    batch.activations.values.mul_(4)
    assert_matches(weights, batch, Experts(weights, backend))


@both_backends
def test_each_pick_counts_and_scales_the_down_bias(device, backend):
    down = diagonal(0, experts=2, bias=torch.tensor([[1.0], [16.0]]).repeat(1, 32))
    weights = by_hand(diagonal(1, experts=2), diagonal(1, experts=2), down, device)
    output = run_on_ones(weights, backend, [[0, 0, 1], [1, -1, 1]], [[0.5, 0.25, 2], [1, 1, 0.5]])
    assert output.tolist() == [[32.75] * 32, [24.0] * 32]


@both_backends
def test_nvfp4_gate_and_up_use_their_own_global_scale(device, backend):
    gate, up = nvfp4(2, 1.0, [1 / 32, 1 / 8]), nvfp4(2, 1.0, [1 / 16, 1 / 64])
    weights = by_hand(gate, up, diagonal(1, experts=2), device)
    expected = torch.nn.functional.silu(torch.tensor([[1.0], [4.0]])) * torch.tensor([[2.0], [0.5]])
    output = run_on_ones(weights, backend, [[0], [1]], [[1], [1]])
    torch.testing.assert_close(output, expected.expand(2, 32), rtol=2**-8, atol=0)


@both_backends
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize(
    ("code", "scale", "multiplier", "expected"),
    [(1, 2.0**-9, 1.0, 2.0**-5), (7, 448.0, 2.0**-12, 21.0), (7, [0.0, 2.0], 2.0**-4, 12.0)],
)
def test_extreme_nvfp4_scales_neither_vanish_nor_overflow(device, backend, dtype, code, scale, multiplier, expected):
    down = nvfp4(code, scale, [multiplier])
    weights = by_hand(None, diagonal(1, dtype), down, device, dtype, Activation("relu2"))
    assert run_on_ones(weights, backend).tolist() == [[expected] * 32]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_the_smallest_nvfp4_scale_survives_beside_the_largest(device, dtype):
    down = nvfp4(1, [2.0**-9, 448.0], [1.0])
    down.values[:, :, 8:] = 0
    weights = by_hand(None, diagonal(1, dtype), down, device, dtype, Activation("relu2"))
    assert run_on_ones(weights, "triton").tolist() == [[2.0**-6] * 32]


def test_every_int4_code_is_rounded_once_under_scales_far_apart(device):
    codes = (torch.arange(32)[:, None] + torch.arange(32)) % 16
    scales = torch.tensor([-255 * 2.0**-90, 201 * 2.0**10]).repeat(1, 32, 1)
    down = Projection("int4", (codes[:, ::2] | codes[:, 1::2] << 4).to(torch.uint8)[None], scales, (1, 16))
    weights = by_hand(None, diagonal(1), down, device, activation=Activation("relu2"))
    batch = make_batch(torch.eye(32, dtype=torch.bfloat16, device=device), [[0]] * 32, [[1]] * 32)
    expected = (codes - 8) * scales[0].repeat_interleave(16, dim=1)
    assert torch.equal(Experts(weights, "triton")(batch).cpu(), expected.T.bfloat16())


@pytest.mark.parametrize(("format", "global_scale"), [("nvfp4", 0.04), ("mxfp4", None), ("fp8_tensor", 2.0**-8)])
def test_the_largest_fp16_activations_stay_finite(device, format, global_scale):
    half = torch.float16
    weights = by_hand(None, diagonal(2.0**-14, half), diagonal(1, half), device, half, Activation("relu2"))
    x = torch.full((1, 32), 65000.0, dtype=half, device=device)
    batch = make_batch(x, [[0]], [[1]], format, global_scale)
    assert batch.activations.dequantize().min() > 65504
    torch.testing.assert_close(Experts(weights, "triton")(batch), (x / 2**14) ** 2, rtol=0.02, atol=0)


@both_backends
def test_a_nan_stays_in_its_row(device, backend):
    weights = random_weights(experts=1, device=device)
    experts, batch = Experts(weights, backend), random_batch(weights, served=1)
    clean = experts(batch).clone()
    batch.activations.values[4, 7] = torch.nan
    output, others = experts(batch), torch.arange(9, device=device) != 4
    assert output[4].isnan().all() and torch.equal(output[others], clean[others])


@both_backends
def test_no_rows_no_live_rows_and_no_experts(device, backend):
    weights = random_weights(device=device)
    experts = Experts(weights, backend)
    assert experts(random_batch(weights, rows=0)).shape == (0, 128)
    assert experts(random_batch(weights, served=0)).shape == (9, 128)
    nobody = Experts(weights.select([]), backend)
    nobody.warm_up()
    assert not nobody(random_batch(weights, served=0)).any()


@both_backends
@pytest.mark.parametrize("format", ["none", "mxfp8_swizzled"])
def test_wider_activations_are_cut_and_a_wider_output_is_zero_filled(device, backend, format):
    weights = random_weights(experts=2, hidden=96, device=device)
    batch = random_batch(weights, format=format, width=160, output_size=136)
    assert_matches(weights, batch, Experts(weights, backend))


def test_row_major_scales_are_never_read_as_swizzled():
    x = torch.randn(128, 128, generator=torch.Generator().manual_seed(0)) * 2.0 ** (torch.arange(128)[:, None] % 5 - 2)
    weights = random_weights(experts=1)
    batch = make_batch(x.bfloat16(), torch.zeros(128, 1), torch.ones(128, 1), "mxfp8")
    values, scales = batch.activations.values, batch.activations.scales
    with pytest.raises(ArgumentError, match="swizzled"):
        Quantized("mxfp8_swizzled", values, scales)
    right = assert_matches(weights, batch).clone()
    mislabelled = dataclasses.replace(batch, activations=Quantized("mxfp8_swizzled", values, scales.flatten()))
    assert (Experts(weights, "triton")(mislabelled) - right).norm() > right.norm() / 2


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"expert_output": torch.empty(9, 64)}, "at least 128"),
        ({"expert_output": torch.empty(128, 9).T}, "contiguous"),
        ({"expert_output": torch.empty(9, 128, device="meta")}, "is on meta"),
        ({"local_ids": torch.zeros(9, 2, dtype=torch.int64)}, "local_ids"),
        ({"topk_weights": torch.ones(9, 3)}, "topk_weights"),
        ({"activations": Quantized("none", torch.ones(9, 128))}, "float32, but the experts take"),
        ({"activations": Quantized("none", torch.ones(9, 64).bfloat16())}, "64 wide"),
    ],
)
def test_a_wrong_batch_is_refused(change, message):
    weights = random_weights()
    with pytest.raises(ArgumentError, match=message):
        Experts(weights)(dataclasses.replace(random_batch(weights), **change))


def test_choosing_a_backend():
    weights = random_weights()
    assert (Experts(weights).backend, Experts(weights, "triton").formats) == ("torch", ep_comm.FORMATS)
    reasons = _availability(torch.device("cpu"))
    assert reasons["torch"] is None and reasons["triton"] is None and reasons["flashinfer"]
    with pytest.raises(ArgumentError, match="unknown backend 'marlin'"):
        Experts(weights, "marlin")
    with launch.compile_only(75), pytest.raises(UnavailableError, match="sm_75"):
        Experts(weights, "triton")


def test_capability_is_asked_of_the_given_device(monkeypatch):
    monkeypatch.setattr(
        launch, "_properties", lambda device: types.SimpleNamespace(major=9 - 2 * device.index, minor=0)
    )
    assert Implementation.unavailable(torch.device("cuda", 0)) is None
    assert "sm_70" in Implementation.unavailable(torch.device("cuda", 1))


def test_triton_keeps_one_packed_copy_of_the_weights():
    weights = random_weights("nvfp4", hidden=1024, intermediate=512)
    stored = sum(t.nbytes for p in (weights.gate, weights.up, weights.down) for t in p.tensors().values())
    experts, original = Experts(weights, "triton"), weakref.ref(weights.down.values)
    del weights
    gc.collect()
    kept = experts.link.slot_tensors()
    assert original() is None and sum(t.nbytes for t in kept) < 1.02 * stored
