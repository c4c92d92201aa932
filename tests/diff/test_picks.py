"""A return by pick rounds each result on its own, and applies the router weights at the token's home."""

import pytest
import torch

import ep_comm
from ep_comm.diff.diagnosis import diagnose
from ep_comm.testing import virtual_ranks
from tests.diff import runs
from tests.diff.test_damage import edit

HIDDEN, COUNTS = 128, (7, 5)
MODEL = {0: runs.weights(0, HIDDEN)}


def serve(comm, weigher, layout, fault, repeats):
    """`weigher` applies the router weights. At "home", only finalize is given them, as in DeepEP's low latency mode."""
    x, ids, weights = runs.own(runs.inputs(0, 0, 0, sum(COUNTS), HIDDEN), COUNTS, comm.rank)
    ids[0, 1], ids[1, 1] = ids[0, 0 if repeats else 1], -1
    batch = comm.prepare(x, ids, torch.zeros_like(weights) if weigher == "home" else weights, tag=0, layout=layout)
    gate, up, down = (matrices[batch.topk_ids[..., 0].clamp(0, runs.EXPERTS - 1)] for matrices in MODEL[0].dequantize())
    rows = batch.activations.values.float()[..., None]
    results = (down @ (torch.nn.functional.silu(gate @ rows) * (up @ rows)))[..., 0]
    results = batch.expert_output.copy_(results * batch.topk_weights if weigher == "experts" else results)
    picks = (ids.flip(1), weights.flip(1)) if weigher == "home" else None
    if fault and comm.rank == 1:
        fault(comm, results, picks)
    comm.link.finalize(results, batch, weighted=weigher != "finalize", picks=picks)


def record(folder, weigher, format="fp8_block", transport="all_to_all", layout="sorted", fault=None, repeats=False):
    config = ep_comm.Config(HIDDEN, runs.EXPERTS, runs.TOP_K, max(COUNTS), combine_format=format, batch_invariant=True)
    islands = 2 if transport == "two_level" else 1
    with virtual_ranks(config, 2, transport, device="cpu", islands=islands) as comms, ep_comm.record(folder):
        comms.run(serve, weigher, layout, fault, repeats)
    return folder


@pytest.mark.diagonal
@pytest.mark.parametrize("weigher", ["experts", "finalize", "home"])
@pytest.mark.parametrize("format", ["fp8_block", "none"])
@pytest.mark.parametrize(
    ("transport", "layout"), [("all_to_all", "rows"), ("one_sided", "masked"), ("two_level", "sorted")]
)
def test_a_healthy_run_has_no_finding(tmp_path, weigher, format, transport, layout):
    diagnosis = diagnose(record(tmp_path, weigher, format, transport, layout, repeats=True), model=MODEL)
    assert diagnosis.ok and diagnosis.checked_rows["summed"] == sum(COUNTS), diagnosis.text
    assert diagnosis.checked_rows["against fp32"] == 2 * sum(COUNTS) - 2 * len(COUNTS)


def on_the_way_back(change):
    """After the recorder has seen the results and before it sees the output."""

    def fault(comm, *_):
        go_back = comm.link.transport.send_back_and_wait

        def send_back_and_wait(step, results, out):
            picks = step.picks_at_home
            change(step, results)
            go_back(step, results, out)
            step.picks_at_home = picks

        comm.link.transport.send_back_and_wait = send_back_and_wait

    return fault


def square_the_weights(step, _):
    step.picks_at_home = step.picks_at_home[0], step.picks_at_home[1] ** 2


def ask_for_another_expert(comm, results, picks):
    picks[0][2, 0] = min(set(range(runs.EXPERTS)) - set(picks[0][2].tolist()))


FAULTS = {
    "a lost share": (on_the_way_back(lambda _, results: results.zero_()), "output", 0, "share_missing"),
    "a share 4% too large": (on_the_way_back(lambda _, results: results.mul_(1.04)), "output", 0, None),
    "weights twice": (on_the_way_back(square_the_weights), "output", 1, "router_weights_twice"),
    "doubled results": (lambda _, results, __: results.mul_(2), "experts", 1, "share_counted_twice"),
    "a pick that was never sent": (ask_for_another_expert, "output", 1, "pick_never_sent"),
}


@pytest.mark.parametrize("name", FAULTS)
def test_a_fault_is_still_found(tmp_path, name):
    fault, *expected = FAULTS[name]
    first = (diagnosis := diagnose(record(tmp_path, "home", fault=fault), model=MODEL)).first
    assert [first.stage, first.rank, first.cause] == expected, diagnosis.text


def test_the_weights_at_home_are_what_another_run_is_compared_with(tmp_path):
    diagnosis = diagnose(record(tmp_path / "sent", "experts", "none"), record(tmp_path / "home", "home", "none"))
    assert diagnosis.ok and diagnosis.checked_rows["compared"] == sum(COUNTS), diagnosis.text


def test_picks_at_home_that_are_lost_or_malformed_are_damage_and_no_finding(tmp_path):
    [path] = record(tmp_path, "home").glob("step*/*.rank0.output.*")
    edit(path, {"topk_ids": lambda ids: ids[:, :1]})
    diagnosis = diagnose(tmp_path, model=MODEL)
    assert not diagnosis.findings and "topk_weights is missing or malformed" in diagnosis.damage[0], diagnosis.text
    assert diagnosis.checked_rows["summed"] == COUNTS[1]
