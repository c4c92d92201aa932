"""Layers with placements of their own, experts with several copies, and faults of one expert or one copy."""

import dataclasses

import pytest
import torch

import ep_comm
from ep_comm.diff.diagnosis import diagnose
from ep_comm.testing import virtual_ranks
from tests.diff.runs import EXPERTS, FAULTY, Run, inputs, model, right_experts

# In the faulty layer and rank, expert 0 has a copy on every other rank, and expert 3 has none.
TABLES = ([[0, 1, 5], [2, 3, 5], [4, 1]], [[0, 1, 4], [2, 3, 0], [0, 5]])
RUN = Run(counts=(14, 16, 15), tables=TABLES)


@pytest.fixture(scope="module")
def good(tmp_path_factory):
    return RUN.in_threads(tmp_path_factory.mktemp("good"))


def test_copies_raise_no_alarm_however_the_tokens_are_split(good, tmp_path):
    other = dataclasses.replace(RUN, counts=(13, 16, 16), arrangement={"layout": "masked"}, tables=TABLES[::-1])
    diagnosis = diagnose(good, other.in_threads(tmp_path), model=model())
    assert diagnosis.ok and not diagnosis.notes and diagnosis.checked_rows["compared"] == 4 * 45, diagnosis.text


def test_the_picks_of_a_copy_whose_files_are_gone_are_not_missed(tmp_path):
    for path in RUN.in_threads(tmp_path, steps=[0]).glob("step*/*rank2*"):
        path.unlink()
    diagnosis = diagnose(tmp_path)
    assert diagnosis.damage and not diagnosis.findings, diagnosis.text


def spoiling(expert):
    def run(batch, weights):
        weights.down.values[weights.expert_ids.index(expert)].neg_()
        return right_experts(batch, weights)

    return run


@pytest.mark.parametrize(
    ("expert", "layout", "words"),
    [
        (0, "rows", "rank 1's copy of expert 0"),
        (0, "sorted", "rank 1's copy of expert 0"),
        (3, "masked", "to expert 3"),
    ],
)
def test_bad_weights_are_traced_to_their_expert_or_copy(good, tmp_path, expert, layout, words):
    dataclasses.replace(RUN, experts=spoiling(expert), arrangement={"layout": layout}).in_threads(tmp_path)
    for diagnosis in (diagnose(tmp_path, model=model()), diagnose(good, tmp_path)):
        first = diagnosis.to_json()["first"]
        assert [first[key] for key in ("step", "layer", "rank", "stage")] == [*FAULTY, "experts"], diagnosis.text
        assert (first["expert"], first["one_copy"]) == (expert, expert == 0) and words in diagnosis.text


def test_no_expert_is_blamed_for_a_fault_of_the_whole_rank(tmp_path):
    run = dataclasses.replace(RUN, on_partial=lambda partial, _: partial.neg_())
    diagnosis = diagnose(run.in_threads(tmp_path, steps=[1]), model=model())
    assert diagnosis.first.expert is None and "Expert:" not in diagnosis.text


def lose_the_copys_picks(batch):
    batch.counts[2] = 0


def serve_the_picks_of_other_copies(batch):
    _, ids, weights = inputs(0, *FAULTY[:2], 45)
    token = torch.tensor([0, 14, 30])[batch.source[:, 0]] + batch.source[:, 1]
    mine = (ids[token] == 0) & (batch.source[:, :1] >= 0)
    assert (batch.topk_ids[mine] != 0).any()
    batch.topk_ids[mine], batch.topk_weights[mine] = 0, weights[token][mine]


@pytest.mark.parametrize(
    ("layout", "change", "cause"),
    [("masked", lose_the_copys_picks, None), ("rows", serve_the_picks_of_other_copies, "served_by_two_copies")],
)
def test_a_pick_must_reach_exactly_one_copy(tmp_path, layout, change, cause):
    run = dataclasses.replace(RUN, on_batch=change, arrangement={"layout": layout})
    diagnosis = diagnose(run.in_threads(tmp_path, steps=[1]))
    first = diagnosis.first
    assert first and (first.layer, first.stage, first.cause) == (1, "received", cause), diagnosis.text
    assert cause or (first.rank, first.expert, first.one_copy) == (1, 0, True)


def test_a_later_step_names_the_expert_whose_part_the_errors_follow(tmp_path):
    """The first step has one bad row. In the second, both bad rows pick expert 1 as well as the spoiled 4."""
    steps = [[4, 1], [0, 2], [3, 5]], [[4, 1], [1, 4], [3, 5]]
    shares = torch.tensor([[0.9, 0.1], [0.95, 0.05], [0.5, 0.5]])

    def serve(comm):
        for step, ids in enumerate(steps):
            batch = comm.prepare(inputs(0, step, 0, 3, 64)[0], torch.tensor(ids), shares, tag=0)
            comm.finalize(spoiling(4)(batch, model(64)[0].select(batch.slot_experts)), batch)

    with virtual_ranks(ep_comm.Config(64, EXPERTS, 2, 3), 1, "all_to_all", device="cpu") as ranks:
        with ep_comm.record(tmp_path):
            ranks.run(serve)
    diagnosis = diagnose(tmp_path, model=model(64))
    assert [(one.cause, one.expert) for one in diagnosis.findings] == [(None, None), ("one_expert_wrong", 4)]
    assert "Cause at step 1: Expert 4 differs" in diagnosis.text
