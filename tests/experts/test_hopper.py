"""The Gluon kernels for Hopper, against the plain Triton loop and against fp32."""

import pytest
import torch

from benchmarks.expected import live_rows
from benchmarks.random_experts import GPT_OSS, WeightFormat, random_weights
from ep_comm import Experts
from ep_comm.data.weights import Activation
from ep_kernels.experts.families import HOPPER, PLAIN
from ep_kernels.experts.hopper import gemms
from tests.experts.checks import TOLERANCES, assert_matches
from tests.experts.generators import make_batch, random_batch
from tests.experts.test_layouts import grouped_result

COUNTS = [1, 64, 0, 65, 128, 129, 2500, 191]


def pipeline_of(experts, layout, format):
    return experts._backend.pipeline(layout, format, experts.hidden_size, experts.dtype, experts.hidden_size)


def on_one_loop(weights, layout, format, family):
    experts = Experts(weights, "triton")
    pipeline = pipeline_of(experts, layout, format)
    assert family in pipeline.families, f"{family.name} doesn't take this layer"
    pipeline.families = [family._replace(least_picks=0)]
    return experts


def ragged_batch(weights, format, counts=COUNTS):
    """Slot s gets counts[s] picks, two to a row and in no order."""
    ids = torch.tensor([slot for slot, count in enumerate(counts) for _ in range(count)] + [-1] * 100)
    ids = ids[torch.randperm(len(ids), generator=torch.Generator().manual_seed(0))].view(-1, 2)
    dense = random_batch(weights, len(ids), served=1)
    return make_batch(dense.activations.values, ids, dense.topk_weights, format)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("layout", "format", "dtype", "activation"),
    [
        ("rows", "fp8_block", torch.bfloat16, Activation()),
        ("rows", "fp8_block_ue8m0_packed", torch.float16, Activation(limit=1.0, router_weight_on_input=True)),
        ("sorted", "fp8_block_column_major", torch.bfloat16, Activation("gelu")),
        ("masked", "fp8_block_ue8m0_packed", torch.bfloat16, Activation(limit=1.0, limit_after_function=True)),
    ],
)
def test_it_agrees_with_the_plain_loop(layout, format, dtype, activation):
    weights = random_weights("fp8_block", len(COUNTS), 1792, 1152, device="cuda", dtype=dtype, activation=activation)
    batch, experts = ragged_batch(weights, format), on_one_loop(weights, layout, format, HOPPER)
    live = live_rows(batch)
    expected = on_one_loop(weights, "rows", format, PLAIN)(batch)[live].float()
    batch.expert_output.fill_(torch.nan)
    results = [(experts(batch) if layout == "rows" else grouped_result(experts, batch, layout))[live] for _ in range(3)]
    # Both round the intermediate to e4m3, and a value on the edge between two codes may go either way.
    assert (results[0] - expected).norm() < 1e-2 * expected.norm()
    assert ((results[0] - expected).norm(dim=1) < 3e-2 * expected.norm(dim=1)).all()
    assert all(torch.equal(result, results[0]) for result in results[1:])


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("layout", "dtype", "activation"),
    [("rows", torch.bfloat16, GPT_OSS), ("masked", torch.float16, Activation(router_weight_on_input=True))],
)
def test_16_bit_weights_with_biases_that_end_inside_a_tile(layout, dtype, activation):
    sizes = len(COUNTS), 1856, 1216
    weights = random_weights("float", *sizes, device="cuda", dtype=dtype, activation=activation, bias=True)
    batch, experts = ragged_batch(weights, "none"), on_one_loop(weights, layout, "none", HOPPER)
    live = live_rows(batch)
    expected = on_one_loop(weights, "rows", "none", PLAIN)(batch)[live].float()
    batch.expert_output.fill_(torch.nan)
    result = (experts(batch) if layout == "rows" else grouped_result(experts, batch, layout))[live]
    assert ((result - expected).norm(dim=1) < TOLERANCES[dtype] * expected.norm(dim=1)).all()


@pytest.mark.gpu
@pytest.mark.parametrize("format", ["float", "fp8_block", "int4"])
def test_tiles_that_are_cut_into_pieces(monkeypatch, format):
    monkeypatch.setattr(gemms, "_least_saving", lambda *_: 1)
    weights = random_weights(format, 3, 1792, 1152, device="cuda")
    for programs, rows in ((5, 300), (37, 300), (132, 300), (37, 50)):
        monkeypatch.setattr(gemms, "multiprocessors", lambda _, programs=programs: programs)
        batch, experts = (
            random_batch(weights, rows, format=weights.format),
            on_one_loop(weights, "rows", weights.format, HOPPER),
        )
        results = [assert_matches(weights, batch, experts)[live_rows(batch)] for _ in range(3)]
        assert all(torch.equal(result, results[0]) for result in results[1:])


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("format", "layout", "dtype", "activation"),
    [
        ("int4_zeros", "rows", torch.float16, Activation(router_weight_on_input=True)),
        ("nvfp4", "masked", torch.bfloat16, GPT_OSS),
        (WeightFormat("int4", scale="own"), "sorted", torch.bfloat16, Activation()),
    ],
)
def test_4_bit_weights_at_every_height(format, layout, dtype, activation):
    counts = [*COUNTS, 16, 17, 32, 33]
    weights = random_weights(
        format, len(counts), 1824, 1120, device="cuda", dtype=dtype, activation=activation, bias=True
    )
    batch, experts = ragged_batch(weights, "none", counts), on_one_loop(weights, layout, "none", HOPPER)
    live = live_rows(batch)
    expected = on_one_loop(weights, "rows", "none", PLAIN)(batch)[live].float()
    batch.expert_output.fill_(torch.nan)
    result = (experts(batch) if layout == "rows" else grouped_result(experts, batch, layout))[live]
    assert ((result - expected).norm(dim=1) < TOLERANCES[dtype] * expected.norm(dim=1)).all()


@pytest.mark.gpu
def test_it_agrees_with_fp32_and_keeps_a_nan_in_its_row():
    weights = random_weights("fp8_block", len(COUNTS), 1792, 1152, device="cuda")
    batch, experts = ragged_batch(weights, "fp8_block"), on_one_loop(weights, "rows", "fp8_block", HOPPER)
    clean, others = assert_matches(weights, batch, experts).clone(), live_rows(batch)
    row = others.nonzero()[5, 0]
    batch.activations.values.view(torch.uint8)[row, 7] = 0x7F
    output, others[row] = experts(batch), False
    assert output[row].isnan().all() and torch.equal(output[others], clean[others])


@pytest.mark.gpu
@pytest.mark.parametrize("format", ["float", "fp8_block", "int4"])
def test_a_row_has_the_same_bits_alone_as_in_a_long_batch(format):
    weights = random_weights(format, len(COUNTS), 1792, 1152, device="cuda")
    experts, whole = Experts(weights, batch_invariant=True), random_batch(weights, 600, served=1)
    results = []
    for rows in (600, 200, 100, 1):
        parts = whole.activations.values[:rows], whole.local_ids[:rows], whole.topk_weights[:rows]
        results.append(experts(make_batch(*parts, weights.format))[0])
    assert results[0].any() and all(torch.equal(result, results[0]) for result in results[1:])
