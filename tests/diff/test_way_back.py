"""A `combine_format` rounds coarsely, so the expected output must be rounded just where the transport does it."""

import pytest
import torch
from safetensors.torch import load_file

import ep_comm
from ep_comm.diff.diagnosis import diagnose
from ep_comm.testing import virtual_ranks
from tests.diff.test_damage import edit

HIDDEN = 128


def serve(comm, count, layout):
    """Few distinct values and weights, so that many sums fall beside a boundary of fp8."""
    generator, config = torch.Generator().manual_seed(comm.rank), comm.config
    weights, ids = torch.randn(count, config.num_experts, generator=generator).softmax(dim=1).topk(config.top_k)
    x, weights = torch.randn(count, HIDDEN, generator=generator).bfloat16(), (weights * 10).round().clamp(min=1) / 10
    batch = comm.prepare(x, ids, weights, tag=0, layout=layout)
    results = torch.randn(batch.expert_output.shape, generator=generator).to(torch.float8_e4m3fn)
    comm.finalize(batch.expert_output.copy_(results), batch, weighted=layout == "rows")


def record(folder, ranks, transport, count, layout="rows", top_k=4, format="fp8_block", islands=1):
    config = ep_comm.Config(HIDDEN, 2 * ranks, top_k, count, combine_format=format)
    with virtual_ranks(config, ranks, transport, device="cpu", islands=islands) as comms, ep_comm.record(folder):
        comms.run(serve, count, layout)
    return folder


def test_picks_that_finalize_weighs_and_adds(tmp_path):
    diagnosis = diagnose(record(tmp_path, 2, "all_to_all", 80, "masked"))
    assert diagnosis.ok and diagnosis.checked_rows["summed"] == 160, diagnosis.text


@pytest.mark.slow
def test_two_level(tmp_path):
    diagnosis = diagnose(record(tmp_path, 3, "two_level", 4, islands=[[0, 2], [1]]))
    assert diagnosis.ok and diagnosis.checked_rows["summed"] == 12, diagnosis.text


def as_two_level(folder, islands, count, gain_of_last=1):
    """Replace the outputs by those of these islands, which is much faster than to run that many relays."""
    ranks, y = sum(map(len, islands)), 0

    def path(rank, stage):
        return next(folder.glob(f"step*/*.rank{rank}.{stage}.*"))

    for members in islands:
        total = torch.zeros(ranks, count, HIDDEN)
        for rank in members:
            source = load_file(path(rank, "received"))["source"].long()
            gain = gain_of_last if rank == ranks - 1 else 1
            total[source[:, 0], source[:, 1]] += load_file(path(rank, "experts"))["partial"] * gain
        y = y + ep_comm.quantize(total.flatten(0, 1).bfloat16(), "fp8_block").dequantize().float()
    for rank, own in enumerate(y.bfloat16().split(count)):
        edit(path(rank, "output"), {"y": lambda _, own=own: own})
    for each in folder.glob("step*/*"):
        edit(each, {"transport": "two_level"})
    return diagnose(folder)


def test_irregular_islands_are_found_and_hide_no_fault(tmp_path):
    islands = [[0, 3, 4], [1, 2], [5]]
    record(tmp_path, 6, "all_to_all", 6)
    assert as_two_level(tmp_path, islands, 6).ok
    assert as_two_level(tmp_path, islands, 6, gain_of_last=0).first.cause == "share_missing"
    assert as_two_level(tmp_path, islands, 6, gain_of_last=1.05).first.stage == "output"


@pytest.mark.slow
def test_tokens_that_reach_more_ranks_than_can_be_tried_in_full(tmp_path):
    record(tmp_path, 12, "all_to_all", 2, top_k=22)
    assert as_two_level(tmp_path, [range(8), range(8, 12)], 2).ok
