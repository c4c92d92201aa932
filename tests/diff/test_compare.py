"""Two runs, token by token, with no model to ask."""

import dataclasses

import pytest
import torch

import ep_comm
from ep_comm.diff.diagnosis import diagnose
from ep_comm.testing import virtual_ranks
from tests.diff import runs
from tests.diff.runs import FAULTY, Run
from tests.diff.test_faults import scramble_a_row, squaring_the_weights, swapping_gate_and_up


@pytest.fixture(scope="module")
def alone(tmp_path_factory):
    return Run(counts=(24,), capacity=24).in_threads(tmp_path_factory.mktemp("alone"))


@pytest.fixture(scope="module")
def alike(tmp_path_factory):
    return Run().in_threads(tmp_path_factory.mktemp("alike"))


def place(diagnosis):
    assert diagnosis.first, diagnosis.text
    return diagnosis.first.step, diagnosis.first.layer, diagnosis.first.rank, diagnosis.first.stage


@pytest.mark.parametrize("format", ["none", "fp8_block", "nvfp4_swizzled"])
def test_one_wrong_row_is_found_through_the_noise(alone, tmp_path, format):
    def spoil(partial, before):
        partial[2] = partial[2].roll(5) * 4

    run = Run(format, "naive", config={"placement": "round_robin"}, on_partial=spoil).in_threads(tmp_path)
    diagnosis = diagnose(alone, run)
    first = diagnosis.first
    assert diagnose(run).ok
    assert (diagnosis.finding_count, first.step, first.layer, first.bad_rows, first.cause) == (1, 1, 1, 1, None)
    assert first.run == str(run)


def test_the_same_format_on_both_sides_tightens_the_tolerance(tmp_path):
    good = Run("fp8_block", counts=(12, 12)).in_threads(tmp_path / "a")
    off = Run("fp8_block", on_partial=lambda partial, _: partial[2].mul_(1.5)).in_threads(tmp_path / "b")
    assert diagnose(good, off).first.bad_rows == 1
    assert diagnose(good, off, tolerance=0.5).ok


@pytest.mark.parametrize("reference", ["alone", "alike"])
@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ({"on_partial": lambda partial, _: partial.zero_()}, "share_missing"),
        ({"on_partial": lambda partial, _: partial.mul_(2)}, "share_counted_twice"),
        ({"experts": squaring_the_weights}, "router_weights_twice"),
        ({"experts": swapping_gate_and_up}, None),
    ],
)
def test_faulty_experts_are_traced_to_their_rank(request, tmp_path, reference, fault, cause):
    diagnosis = diagnose(request.getfixturevalue(reference), Run("mxfp8", **fault).in_threads(tmp_path))
    assert (*place(diagnosis), diagnosis.first.cause) == (*FAULTY, "experts", cause), diagnosis.text


def test_ranks_with_the_same_experts_are_compared_row_by_row(alike, tmp_path):
    spoiled = []

    def negate_a_row(batch, weights):
        partial = runs.right_experts(batch, weights)
        spoiled.append(int((batch.source[:, 0] == 2).nonzero()[0]))
        partial[spoiled[0]] *= -1
        return partial

    diagnosis = diagnose(alike, Run(transport="naive", experts=negate_a_row).in_threads(tmp_path))
    assert place(diagnosis) == (*FAULTY, "experts") and diagnosis.first.rows == spoiled


@pytest.mark.parametrize(
    "fault", [lambda x, *_: scramble_a_row(x, None), lambda x, ids, _: ids[2].add_(1).remainder_(6)]
)
def test_a_different_input_or_routing_is_the_first_divergence(alike, tmp_path, fault):
    diagnosis = diagnose(alike, Run(on_input=fault).in_threads(tmp_path))
    assert place(diagnosis) == (*FAULTY, "input") and diagnosis.first.rows == [2]


def deep_model(comm, format, tokens_of):
    """Layers that feed each other and route for themselves, so that noise piles up and flips picks."""
    x = runs.inputs(0, 0, 0, 30)[0][tokens_of(comm)]
    for layer in range(5):
        normed = torch.nn.functional.rms_norm(x.float(), x.shape[1:])
        weights, ids = normed[:, layer : layer + runs.EXPERTS].softmax(dim=1).topk(runs.TOP_K)
        batch = comm.prepare(normed.bfloat16(), ids, weights, format, runs.global_scale_for(format), layer)
        x = x + comm.finalize(runs.right_experts(batch, runs.weights(layer).select(comm.local_experts)), batch)


def record_deep(folder, ranks, format, tokens_of, **options):
    with virtual_ranks(Run(capacity=30).make_config(), ranks, "all_to_all", device="cpu") as comms:
        with ep_comm.record(folder, **options):
            comms.run(deep_model, format, tokens_of)
    return folder


@pytest.mark.parametrize(("format", "layers"), [("none", None), ("mxfp8", None), ("nvfp4", None), ("mxfp4", [4])])
def test_noise_that_piles_up_over_layers_is_not_reported(tmp_path, format, layers):
    a = record_deep(tmp_path / "a", 1, "none", lambda comm: slice(None), layers=layers)
    b = record_deep(tmp_path / "b", 3, format, lambda comm: slice(comm.rank, None, 3), layers=layers)
    diagnosis = diagnose(a, b)
    assert diagnosis.ok and diagnosis.checked_rows["compared"] >= 20 * len(layers or range(5)), diagnosis.text


def test_tokens_that_only_one_run_has_are_counted(tmp_path):
    a = record_deep(tmp_path / "a", 1, "none", lambda comm: slice(None), layers=[0])
    b = record_deep(tmp_path / "b", 1, "none", lambda comm: slice(4, None), layers=[0])
    diagnosis = diagnose(a, b)
    assert diagnosis.ok and diagnosis.checked_rows["compared"] == 26 and "4 tokens" in diagnosis.text


def test_groups_that_each_serve_half_the_experts_add_up(alone, tmp_path):
    with ep_comm.record(tmp_path):
        for placement in ([[0], [1, 2]], [[3, 4], [5]]):
            Run(counts=(12, 12), config={"placement": placement}).in_threads(tmp_path)
    diagnosis = diagnose(alone, tmp_path, model=runs.model())
    assert diagnosis.ok and diagnosis.checked_rows["compared"] == 96, diagnosis.text


def test_runs_with_nothing_in_common_are_not_called_equal(alone, tmp_path):
    other = dataclasses.replace(Run(), hidden=128).in_threads(tmp_path)
    diagnosis = diagnose(alone, other)
    assert not diagnosis.ok and "nothing was compared" in diagnosis.text
