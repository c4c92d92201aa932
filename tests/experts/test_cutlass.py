"""The `cutlass` backend. On the CPU its packing, grouping and summing run around stand-ins for the two GEMMs."""

import dataclasses

import pytest
import torch

from benchmarks.expected import expected_output, live_rows, worst_row_error
from benchmarks.random_experts import GPT_OSS, random_weights
from ep_comm import ArgumentError, UnavailableError
from ep_comm.data.weights import Activation
from ep_comm.experts import Experts, cutlass
from ep_kernels.runtime.launch import compile_only
from tests.experts.generators import make_batch, random_batch
from tests.experts.test_layouts import grouped_result, with_an_idle_expert
from tests.experts.test_update import check_update_and_move

# Against fp32 throughout. bf16 rounds four times by up to 1/256, and e4m3 rounds the second GEMM's input by up to 1/16.
TOLERANCE = {"none": 1 / 64, "fp8_token": 1 / 16, "fp8_tensor": 1 / 16}
PAIRS = [("float", "none"), ("fp8_channel", "fp8_token"), ("fp8_tensor", "fp8_token"), ("fp8_tensor", "fp8_tensor")]


def grouped_product(a, b, ends):
    """What the GEMMs do to the rows that have a group. The others become NaN."""
    assert ends.dtype == torch.int32 and ends.shape == b.shape[:1]
    assert a.is_contiguous() and b.mT.is_contiguous()
    assert b.shape[1] % 16 == 0 and b.shape[2] % 16 == 0
    y = torch.full((len(a), b.shape[2]), torch.nan)
    for weight, start, end in zip(b, [0, *ends.tolist()], ends.tolist(), strict=False):
        y[start:end] = a[start:end] @ weight
    return y


def grouped_mm(a, b, ends):
    assert a.dtype == b.dtype == torch.bfloat16
    return grouped_product(a.float(), b.float(), ends).bfloat16()


def scaled_grouped_mm(a, b, a_scales, b_scales, ends, out_dtype):
    assert a.dtype == b.dtype == torch.float8_e4m3fn and a_scales.dtype == b_scales.dtype == torch.float32
    assert a_scales.shape == (len(a),) and b_scales.shape == (len(b), b.shape[2])
    assert a_scales.is_contiguous() and b_scales.is_contiguous()
    return grouped_product(a.float() * a_scales[:, None], (b.mT.float() * b_scales[:, :, None]).mT, ends).to(out_dtype)


@pytest.fixture
def stand_ins(monkeypatch):
    monkeypatch.setattr(cutlass.Implementation, "unavailable", lambda device: None)
    monkeypatch.setattr(torch, "_grouped_mm", grouped_mm)
    monkeypatch.setattr(torch, "_scaled_grouped_mm", scaled_grouped_mm)


@pytest.fixture
def device(device, request):
    if device.type == "cpu":
        request.getfixturevalue("stand_ins")
    return device


def check(weights, batch):
    experts, format = Experts(weights, "cutlass"), batch.activations.format
    output = experts(batch)
    assert worst_row_error(output, expected_output(weights, batch), batch) < TOLERANCE[format]
    assert not output[live_rows(batch), weights.hidden_size :].any()
    return experts


@pytest.mark.diagonal
@pytest.mark.parametrize("weight_format, format", PAIRS)
@pytest.mark.parametrize("hidden, intermediate", [(256, 128), (100, 75)])
def test_matches_fp32_with_dead_rows_repeats_and_idle_experts(device, weight_format, format, hidden, intermediate):
    weights = random_weights(weight_format, 9, hidden, intermediate, device=device, bias=True)
    check(weights, random_batch(weights, 1, 2, format, served=1))
    check(weights, random_batch(weights, 37, 6, format, width=hidden + 28, output_size=hidden + 4))


@pytest.mark.parametrize("gated", [True, False])
@pytest.mark.parametrize("activation", [GPT_OSS, *map(Activation, ["gelu", "gelu_tanh", "relu2"])], ids=str)
def test_activations(device, activation, gated):
    weights = random_weights(device=device, activation=activation, gated=gated)
    check(weights, random_batch(weights))


def test_the_limit_clamps_gate_and_up(device):
    weights = random_weights(device=device, activation=Activation(limit=0.5))
    check(weights, random_batch(weights))


@pytest.mark.parametrize("weight_format, format", PAIRS[:2])
def test_a_batch_of_dead_rows_gives_zeros(device, weight_format, format):
    weights = random_weights(weight_format, device=device)
    assert not Experts(weights, "cutlass")(random_batch(weights, format=format, served=0)).any()


def test_a_nan_stays_in_its_row(device):
    weights = random_weights(device=device)
    x = torch.randn(3, 128, dtype=torch.bfloat16, device=device)
    batch = make_batch(x, [[0, 1]] * 3, [[0.5, 0.5]] * 3)
    experts = Experts(weights, "cutlass")
    clean = experts(batch).clone()
    batch.activations.values[1, 5] = torch.nan
    assert torch.equal(experts(batch)[::2], clean[::2])


def test_long_batches_are_cut_into_passes(device, monkeypatch):
    monkeypatch.setattr(cutlass, "_PICKS_PER_PASS", 16)
    weights = random_weights("fp8_channel", device=device)
    check(weights, random_batch(weights, 23, 3, "fp8_token"))


@pytest.mark.gpu
@pytest.mark.parametrize("weight_format, format", PAIRS[:2])
def test_a_graph_replays_new_routing_with_the_bits_of_an_eager_call(weight_format, format):
    weights = random_weights(weight_format, 128, 2048, 768, device="cuda")
    batch, other = (random_batch(weights, 300, 8, format, served=1, seed=seed) for seed in (0, 1))
    experts = check(weights, batch)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        experts(batch)
    batch.local_ids.copy_(other.local_ids)
    graph.replay()
    replayed = batch.expert_output.clone()
    assert torch.equal(experts(batch), replayed)


@pytest.mark.parametrize(
    "weights, reason",
    [
        (random_weights("int4"), "not int4"),
        (random_weights("mxfp4"), "not e2m1"),
        (random_weights("fp8_block", hidden=256), r"not in blocks of \(128, 128\)"),
        (random_weights(dtype=torch.float16), "not torch.float16"),
        (random_weights(experts=1024, hidden=2, intermediate=2), "at most 1023 experts"),
        (dataclasses.replace(random_weights("fp8_tensor"), down=random_weights().down), "mix"),
    ],
)
def test_refuses_weights_by_name(stand_ins, weights, reason):
    with pytest.raises(ArgumentError, match=f"'cutlass'.*{reason}"):
        Experts(weights, "cutlass")


def test_refuses_fp8_on_blackwell(stand_ins):
    with compile_only(100), pytest.raises(ArgumentError, match="not sm_100"):
        Experts(random_weights("fp8_channel"), "cutlass")


def test_refuses_other_activation_formats(stand_ins):
    weights = random_weights("fp8_channel")
    with pytest.raises(ArgumentError, match="takes fp8_token, fp8_tensor with these weights, not 'fp8_block'"):
        Experts(weights, "cutlass")(random_batch(weights, format="fp8_block"))


def test_is_unavailable_where_pytorch_would_fall_back_to_a_loop():
    with pytest.raises(UnavailableError, match="compute capability 9.x and 10.x"):
        Experts(random_weights(), "cutlass")


def test_update_and_move_in_place(device):
    old, new = (random_weights("fp8_channel", 3, device=device, bias=True, seed=seed) for seed in (0, 1))
    check_update_and_move("cutlass", old, new)


@pytest.mark.parametrize("layout", ["sorted", "masked"])
def test_grouped_batches(device, layout):
    weights = random_weights("fp8_channel", device=device, bias=True)
    batch = with_an_idle_expert(weights, "fp8_token")
    output = grouped_result(Experts(weights, "cutlass"), batch, layout)
    assert worst_row_error(output, expected_output(weights, batch), batch) < TOLERANCE["fp8_token"]
