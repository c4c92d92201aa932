"""Two runs of the same tokens, in other batches, in another order, and with extra steps."""

import pytest
import torch

import ep_comm
from ep_comm.diff.diagnosis import diagnose
from ep_comm.testing import virtual_ranks
from tests.diff import runs

HIDDEN, LAYERS = 32, 2
TOKENS = [runs.inputs(0, 0, layer, 100, HIDDEN) for layer in range(LAYERS)]
STEPS = [range(start, start + 6) for start in range(0, 24, 6)]
WARM_UP = range(50, 90)


def record(folder, steps, ranks=1, on_input=None, on_partial=None, first_layer_only=()):
    """A step is a list of tokens. The hooks get (step, layer, tensor)."""

    def serve(comm):
        if first_layer_only:
            batch = comm.prepare(*(part[list(first_layer_only)] for part in TOKENS[0]), tag=0)
            comm.finalize(batch.expert_output.zero_(), batch)
        for step, tokens in enumerate(steps):
            for layer in range(LAYERS):
                x, ids, weights = (part[list(tokens)[comm.rank :: ranks]] for part in TOKENS[layer])
                if on_input:
                    on_input(step, layer, x)
                batch = comm.prepare(x, ids, weights, tag=layer)
                gain = (batch.topk_weights * (batch.topk_ids + 1)).sum(dim=1, keepdim=True)
                partial = batch.expert_output.copy_(batch.activations.dequantize() * gain)
                if on_partial and comm.rank == ranks - 1:
                    on_partial(step, layer, partial)
                comm.finalize(partial, batch)

    config = ep_comm.Config(HIDDEN, runs.EXPERTS, runs.TOP_K, 40)
    with virtual_ranks(config, ranks, "all_to_all", device="cpu") as comms, ep_comm.record(folder):
        comms.run(serve)
    return folder


def at(place, change):
    return lambda step, layer, tensor: change(tensor) if (step, layer) == place else None


@pytest.fixture(scope="module")
def good(tmp_path_factory):
    return record(tmp_path_factory.mktemp("good"), STEPS)


def covered(diagnosis):
    return [(run.compared, run.tokens, run.warm_up_steps) for run in diagnosis.coverage]


@pytest.mark.parametrize(
    ("steps", "options", "warm_up"),
    [
        ([range(23, -1, -2), range(0, 24, 2)], {"ranks": 2}, 0),
        ([WARM_UP, WARM_UP, range(24)], {}, 2),
        (STEPS[::-1], {"first_layer_only": WARM_UP}, 1),
    ],
)
def test_the_same_tokens_are_all_compared(good, tmp_path, steps, options, warm_up):
    other = record(tmp_path, steps, **options)
    for diagnosis, order in ((diagnose(good, other), 1), (diagnose(other, good), -1)):
        assert diagnosis.ok and [run.compared for run in diagnosis.coverage] == [48, 48], diagnosis.text
        assert "first_layer_only" in options or covered(diagnosis)[::order] == [(48, 48, 0), (48, 48, warm_up)]


def test_a_repeated_step_is_covered_on_either_side(good, tmp_path):
    other = record(tmp_path, [STEPS[0], range(24)])
    assert covered(diagnose(good, other)) == covered(diagnose(other, good))[::-1] == [(48, 48, 0), (60, 60, 0)]


def test_a_fault_is_named_by_the_second_runs_step(good, tmp_path):
    other = record(tmp_path, [WARM_UP, range(23, -1, -1)], ranks=2, on_partial=at((1, 1), torch.Tensor.zero_))
    diagnosis = diagnose(good, other)
    found = [(each.step, each.layer, each.rank, each.cause) for each in diagnosis.findings]
    assert found == [(1, 1, 1, "share_missing")], diagnosis.text


@pytest.mark.parametrize("rows", [1, 6])
def test_a_wrong_input_of_the_first_layer_is_still_a_finding(good, tmp_path, rows):
    first = diagnose(good, record(tmp_path, [WARM_UP, *STEPS], on_input=at((2, 0), lambda x: x[:rows].neg_()))).first
    assert (first.step, first.layer, first.stage, first.bad_rows) == (2, 0, "input", rows)


@pytest.mark.parametrize(
    ("steps", "compared"), [(STEPS[:1], 12), (STEPS[-1:], 12), ([[*range(16), *range(50, 57)]], 32)]
)
def test_little_coverage_is_no_pass(good, tmp_path, steps, compared):
    diagnosis = diagnose(good, record(tmp_path, steps))
    assert not diagnosis.ok and not diagnosis.findings and not diagnosis.to_json()["covers_enough"]
    assert "Result: inconclusive" in diagnosis.text and f"{compared} of 48 tokens" in diagnosis.text


def flip_a_bit(tensor):
    tensor.view(torch.int16)[1, 3] ^= 1


@pytest.mark.parametrize(("hook", "stage"), [("on_input", "input"), ("on_partial", "experts")])
def test_exact_finds_one_bit(good, tmp_path, hook, stage):
    other = record(tmp_path, [range(23, -1, -1)], **{hook: at((0, 1), flip_a_bit)})
    assert diagnose(good, other).ok
    assert [(each.layer, each.stage, each.rows) for each in diagnose(good, other, exact=True).findings] == [
        (1, stage, [1])
    ]


def test_exact_passes_equal_bits_and_needs_two_runs(good, tmp_path):
    diagnosis = diagnose(good, record(tmp_path, [range(23, -1, -1)]), exact=True)
    assert diagnosis.ok and "no divergence, bit for bit" in diagnosis.text
    for arguments, options in (([good], {}), ([good, good], {"tolerance": 0.1})):
        with pytest.raises(ep_comm.ArgumentError, match="--exact"):
            diagnose(*arguments, exact=True, **options)


def test_a_difference_between_runs_names_its_columns(good, tmp_path):
    other = record(tmp_path, [range(24)], on_partial=at((0, 1), lambda partial: partial[:, 8:16].zero_()))
    assert "Columns: 8-15 (8 of 32)" in diagnose(good, other).text


def test_tokens_that_share_a_partner_each_get_its_shares(good, tmp_path):
    other = record(tmp_path, [[0, 0, *range(24)]], on_partial=at((0, 1), lambda partial: partial[:3, :4].zero_()))
    assert "Columns: 0-3 (4 of 32)" in diagnose(good, other).text
