"""Sorted, masked and exact batches, and results that lack the router weights."""

import dataclasses

import pytest
import safetensors
import torch

import ep_comm
from ep_comm.diff.diagnosis import diagnose
from tests.diff import runs
from tests.diff.runs import FAULTY, Run, model, right_experts

SORTED, MASKED = {"layout": "sorted", "alignment": 4}, {"layout": "masked", "max_tokens": 9}


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    return Run(counts=(24,), capacity=24, steps=1).in_threads(tmp_path_factory.mktemp("plain"))


def versions(folder):
    return {safetensors.safe_open(path, "pt").metadata()["ep_comm_recording"] for path in folder.glob("step*/*")}


@pytest.mark.parametrize(
    ("run", "version"),
    [
        (Run("fp8_block_column_major", arrangement=MASKED, weighted=False), "2"),
        (Run("nvfp4_swizzled", "naive", arrangement=MASKED, counts=(9, 0, 8, 7)), "2"),
        (Run("fp8_block_ue8m0_packed", arrangement=SORTED, config={"combine_format": "mxfp8"}), "2"),
        (Run("none", "naive", arrangement=SORTED | {"exact": True}, weighted=False), "2"),
        (Run("mxfp8_swizzled", "naive", arrangement={"exact": True}), "1"),
    ],
)
def test_a_right_run_raises_no_alarm_and_equals_one_of_rows(plain, tmp_path, run, version):
    diagnosis = diagnose(plain, dataclasses.replace(run, steps=1).in_threads(tmp_path), model=model())
    assert diagnosis.ok and not diagnosis.notes and diagnosis.checked_rows["compared"] == 48, diagnosis.text
    assert versions(tmp_path) == {version} and versions(plain) == {"1"}


def one_matrix(batch):
    scales = batch.activations.scales
    slots, rows, columns = scales.shape
    scales.as_strided((slots * rows, columns), (1, -(-slots * rows // 4) * 4)).copy_(scales.flatten(0, 1).clone())


def row_major_slots(batch):
    for scales in batch.activations.scales:
        scales.as_strided(scales.shape, (scales.shape[1], 1)).copy_(scales.clone())


def swap_slots(batch):
    for tensor in (batch.activations.values, batch.topk_ids, batch.topk_weights, batch.source, batch.counts):
        tensor.copy_(tensor.flip(0))


def weighing(batch, weights):
    """Experts that were meant to leave the weights out. They get ones, so they look the weights up."""
    _, ids, shares = runs.inputs(0, *FAULTY[:2], 24)
    token = torch.tensor([0, 9, 16])[batch.source[:, 0]] + batch.source[:, 1]
    return right_experts(batch, weights).mul_((shares[token] * (ids[token] == batch.topk_ids)).sum(1, keepdim=True))


def not_weighing(batch, weights):
    return right_experts(dataclasses.replace(batch, topk_weights=torch.ones_like(batch.topk_weights)), weights)


@pytest.mark.parametrize(
    ("stage", "cause", "run"),
    [
        ("received", "scales_across_slots", Run("fp8_block_column_major", arrangement=MASKED, on_batch=one_matrix)),
        ("received", "scales_row_major", Run("fp8_block_column_major", arrangement=MASKED, on_batch=row_major_slots)),
        ("received", "rows_in_wrong_slot", Run(arrangement=MASKED, on_batch=swap_slots)),
        ("received", "rows_in_wrong_slot", Run(arrangement=SORTED, on_batch=lambda batch: batch.offsets[1:].add_(1))),
        ("received", None, Run(arrangement=MASKED, on_batch=lambda batch: batch.counts[:1].sub_(2))),
        ("experts", "router_weights_twice", Run(arrangement=SORTED, weighted=False, experts=weighing)),
        ("experts", "router_weights_missing", Run(arrangement=MASKED, experts=not_weighing)),
    ],
)
def test_a_fault_is_located_and_named(tmp_path, stage, cause, run):
    diagnosis = diagnose(run.in_threads(tmp_path, steps=[1], layers=[1]), model=model())
    first = diagnosis.first
    assert first and (first.step, first.layer, first.rank, first.stage, first.cause) == (*FAULTY, stage, cause), (
        diagnosis.text
    )


def test_repeated_picks_late_weights_and_a_quantized_input(tmp_path):
    x, ids, weights = runs.inputs(0, 0, 0, 6)
    ids[0], ids[1, 0] = 3, -1
    with ep_comm.connect(Run().make_config(), transport="naive", device="cpu") as comm, ep_comm.record(tmp_path):
        batch = comm.prepare(ep_comm.quantize(x, "fp8_block"), ids, weights, "fp8_block_column_major", layout="sorted")
        partial = not_weighing(batch, runs.weights())
        batch.topk_weights.mul_(3)
        comm.finalize(partial, batch, weighted=False)
    diagnosis = diagnose(tmp_path, model=model())
    assert diagnosis.ok and diagnosis.checked_rows["against fp32"] == 10, diagnosis.text
