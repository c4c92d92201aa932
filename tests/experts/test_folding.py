"""MXFP4 on fp8 tensor cores, which must be as accurate as on 16-bit ones."""

import dataclasses

import pytest
import torch

from benchmarks.expected import expected_output, worst_row_error
from benchmarks.random_experts import GPT_OSS, random_weights
from ep_comm import Experts
from ep_comm.data.weights import Activation
from ep_kernels.experts.families import FOLDED, PLAIN, folded
from tests.experts.checks import TOLERANCES, assert_matches
from tests.experts.generators import make_batch, random_batch
from tests.experts.test_hopper import COUNTS, pipeline_of, ragged_batch
from tests.experts.test_layouts import grouped_result


def folding(weights, format, layout="rows", on_hopper=True):
    experts = Experts(weights, "triton")
    pipeline = pipeline_of(experts, layout, format)
    assert FOLDED in pipeline.families
    load = FOLDED.load if on_hopper else lambda problem, demand: PLAIN.load(folded(problem), demand)
    pipeline.families = [FOLDED._replace(least_picks=0, load=load)]
    assert pipeline.plan_for(1).up.is_folded
    return experts


@pytest.mark.parametrize(
    ("layout", "format", "activation"),
    [
        ("rows", "mxfp8_swizzled", GPT_OSS),
        ("rows", "fp8_tensor", Activation(router_weight_on_input=True)),
        ("sorted", "fp8_token", Activation()),
        ("masked", "fp8_block_ue8m0_packed", Activation()),
    ],
)
def test_it_agrees_with_fp32(device, layout, format, activation):
    sizes = (len(COUNTS), 2880, 608) if device.type == "cuda" else (2, 672, 96)
    weights = random_weights("mxfp4", *sizes, device=device, activation=activation, bias=True)
    batch = ragged_batch(weights, format) if device.type == "cuda" else random_batch(weights, format=format)
    experts = folding(weights, format, layout)
    output = experts(batch) if layout == "rows" else grouped_result(experts, batch, layout)
    if activation.router_weight_on_input:
        expected = Experts(weights, "torch")(dataclasses.replace(batch, expert_output=output.clone())).float()
    else:
        expected = expected_output(weights, batch)
    assert worst_row_error(output, expected, batch) < TOLERANCES[weights.dtype]


@pytest.mark.gpu
def test_the_plain_loop_folds_as_the_hopper_loop_does():
    """The interpreter has only the plain one, so this ties its results to a GPU's."""
    weights = random_weights("mxfp4", len(COUNTS), 2880, 608, device="cuda")
    batch, plain = ragged_batch(weights, "mxfp8"), folding(weights, "mxfp8", on_hopper=False)
    expected = folding(weights, "mxfp8")(batch).float()
    assert worst_row_error(plain(batch), expected, batch) < TOLERANCES[weights.dtype]


@pytest.mark.gpu
def test_a_long_sum_of_one_sign_keeps_its_low_bits():
    weights = random_weights("mxfp4", 1, 16384, 64, device="cuda")
    positive = {name: getattr(weights, name) for name in ("gate", "up")}
    positive = {name: dataclasses.replace(part, values=part.values & 0x77) for name, part in positive.items()}
    weights = dataclasses.replace(weights, **positive)
    x = torch.rand(200, 16384, device="cuda").bfloat16() / 16
    batch = make_batch(x, [[0]] * 200, [[1]] * 200, "mxfp8")
    assert_matches(weights, batch, folding(weights, "mxfp8"))


@pytest.mark.parametrize(("below", "windows"), [(11, 1), (12, 2), (23, 2), (24, 3), (60, 6)])
def test_scales_far_below_their_rows_largest_still_count(device, below, windows):
    """Only the last block's inputs aren't zero, and only the first block has a large scale."""
    weights, parts = random_weights("mxfp4", 2, 256, 64, device=device), {}
    for name in ("gate", "up"):
        scales = torch.full_like(getattr(weights, name).scales, 123)
        scales[1, :, 0] += below
        parts[name] = dataclasses.replace(getattr(weights, name), scales=scales)
    weights = dataclasses.replace(weights, **parts)
    x = torch.randn(4, 256, generator=torch.Generator().manual_seed(0)).to(device, weights.dtype)
    x[:, :-32] = 0
    experts = folding(weights, "mxfp8")
    assert experts._backend._packed[0].tensors["windows"].tolist() == [1, windows]
    assert_matches(weights, make_batch(x, [[0], [1], [1], [1]], [[1]] * 4, "mxfp8"), experts)


@pytest.mark.parametrize(("format", "block", "one"), [("mxfp8", 32, 127), ("fp8_block_ue8m0", 128, 1.0)])
def test_a_block_of_zeros_may_have_any_scale(device, format, block, one):
    """TransformerEngine gives it a scale of 1."""
    weights = random_weights("mxfp4", 1, 1280, 64, device=device)
    x = torch.randn(4, 1280, generator=torch.Generator().manual_seed(0)).to(device, weights.dtype) / 100
    x[:, :block] = 0
    batch = make_batch(x, [[0]] * 4, [[1]] * 4, format)
    scales = batch.activations.scales
    (scales.view(torch.uint8) if format == "mxfp8" else scales)[:, 0] = one
    assert_matches(weights, batch, folding(weights, format))


def test_a_nan_stays_in_its_row(device):
    weights = random_weights("mxfp4", 1, 256, 64, device=device)
    x = torch.ones(3, 256, dtype=weights.dtype, device=device)
    x[1, 200] = torch.nan
    output = folding(weights, "mxfp8")(make_batch(x, [[0]] * 3, [[1]] * 3, "mxfp8"))
    assert output.isnan().all(dim=1).tolist() == output.isnan().any(dim=1).tolist() == [False, True, False]


@pytest.mark.parametrize(
    ("weights", "dtype", "format"),
    [("mxfp4", torch.bfloat16, "fp8_block"), ("mxfp4", torch.float16, "mxfp8"), ("nvfp4", torch.bfloat16, "mxfp8")],
)
def test_what_would_be_rounded_again_stays_in_16_bits(weights, dtype, format):
    experts = Experts(random_weights(weights, 1, dtype=dtype), "triton")
    assert not pipeline_of(experts, "rows", format).plan_for(4096).up.is_folded
