"""verify must fail on planted faults, and say where they are."""

import dataclasses
import json
from unittest import mock

import pytest
import torch

from ep_comm import TRANSPORTS, Experts
from ep_comm.comm.link import Link
from ep_comm.testing import run_ranks
from ep_comm.transports import OneSided, TwoSided
from ep_kernels.numerics.scale_layout import SWIZZLED, ColumnMajor, Swizzled
from tests.cli.running import invoke, invoke_json

QUICK = "verify --virtual --device cpu --transport all_to_all"


def leave_scales_row_major(monkeypatch):
    """Every transport skips the swizzle. The buffer keeps its size and its label, so no type check can notice."""

    swizzle = SWIZZLED.arrange

    def only_pad(layout, scales):
        buffer = torch.zeros_like(swizzle(scales))
        buffer[: scales.numel()] = scales.flatten()
        return buffer

    monkeypatch.setattr(Swizzled, "arrange", only_pad)
    for transport in (OneSided, TwoSided):
        kernels = transport.dispatch_kernels
        monkeypatch.setattr(
            transport, "dispatch_kernels", lambda self, e, q, kernels=kernels: kernels(self, e.row_major, q)
        )


def verify_with_row_major_scales(arguments):
    leave_scales_row_major(pytest.MonkeyPatch())
    result = invoke(arguments)
    return result.exit_code, result.stdout


def test_mxfp8_scales_left_row_major_fail_and_are_named_on_every_transport():
    arguments = "verify --device cpu --format mxfp8_swizzled --hidden 256 --intermediate 32 --json"
    (code, text), other = run_ranks(verify_with_row_major_scales, 2, arguments, device="cpu")
    assert (code, other) == (1, (1, ""))
    report = json.loads(text)
    assert not report["ok"] and [case["transport"] for case in report["cases"]] == list(TRANSPORTS)
    for case in report["cases"]:
        assert case["diagnosis"]["first"]["cause"] == "scales_row_major"
        for rank in case["ranks"]:
            assert rank["problems"][0]["stage"] == "rows" and "wrong scales" in rank["problems"][0]["message"]
            assert rank["output_error"] is None or rank["output_error"] > 10 * case["tolerance"]


def test_only_the_affected_format_fails_and_the_text_names_the_cause(monkeypatch):
    leave_scales_row_major(monkeypatch)
    result = invoke(QUICK, "--format mxfp8,mxfp8_swizzled")
    assert result.exit_code == 1 and "FAILED: 1 of 2" in result.stdout
    explanation = result.stdout.partition("all_to_all with mxfp8_swizzled failed:")[2]
    assert "rank 0, step 0, rows:" in explanation and "row-major" in explanation.partition("Cause:")[2]


@pytest.mark.parametrize(
    ("format", "cause"),
    [("fp8_block_column_major", "scales_row_major"), ("fp8_block_ue8m0_packed", "scales_bytes_reversed")],
)
def test_deep_gemm_scales_in_the_wrong_order_fail_and_are_named(monkeypatch, format, cause):
    arrange = ColumnMajor.arrange

    def misarrange(layout, scales):
        right = arrange(layout, scales)
        if scales.dtype == torch.int32:
            return right.copy_(scales.view(torch.uint8).unflatten(1, (-1, 4)).flip(2).flatten(1).view(torch.int32))
        right.as_strided(scales.shape, (scales.shape[1], 1)).copy_(scales)
        return right

    prepare = Link.prepare

    def preparing_wrongly(*args, **keywords):
        with mock.patch.object(ColumnMajor, "arrange", misarrange):
            return prepare(*args, **keywords)

    monkeypatch.setattr(Link, "prepare", preparing_wrongly)
    (case,) = invoke_json(QUICK, f"--ranks 1 --format {format} --intermediate 32 --tokens 18", exit_code=1)["cases"]
    assert "wrong scales" in first_problems(case)[0]["message"] and case["diagnosis"]["first"]["cause"] == cause


def tamper_with_batches(monkeypatch, change):
    """Call `change(batch, row)` on rank 1's batches, with a live row."""
    prepare = Link.prepare

    def tampering(comm, *args, **keywords):
        batch = prepare(comm, *args, **keywords)
        if comm.rank == 1:
            change(batch, (batch.topk_ids >= 0).any(dim=1).nonzero()[0, 0])
        return batch

    monkeypatch.setattr(Link, "prepare", tampering)


def first_problems(case):
    return [rank["problems"][0] if rank["problems"] else None for rank in case["ranks"]]


@pytest.mark.parametrize("hidden", [416, 1024, 7168])
def test_one_scale_that_is_one_code_off_fails(monkeypatch, hidden):
    """NVFP4 has the smallest blocks and the finest one-byte scales, so its wrong block does the least damage."""

    def nudge(batch, row):
        batch.activations.scales.view(torch.uint8)[row % 32 * 16 + row // 32 * 4] ^= 1

    tamper_with_batches(monkeypatch, nudge)
    flags = f"--format nvfp4_swizzled --hidden {hidden} --intermediate 32 --experts 4 --tokens 8"
    (case,) = invoke_json(QUICK, flags, exit_code=1)["cases"]
    assert [rank["rows_exact"] for rank in case["ranks"]] == [True, False]
    assert first_problems(case)[1]["message"].startswith("1 of 14 rows have wrong scales")


@pytest.mark.parametrize("hidden", [416, 1024])
def test_experts_that_misread_one_scale_block_fail(monkeypatch, hidden):
    """The rows are right here, so only the tolerance can tell: one block of 16 is read at half its size."""
    call = Experts.__call__

    def misreading(experts, batch):
        scales = batch.activations.scales.clone()
        if experts.expert_ids[0] == 0:
            scales.view(torch.uint8)[0, 5] -= 8
        return call(
            experts, dataclasses.replace(batch, activations=dataclasses.replace(batch.activations, scales=scales))
        )

    monkeypatch.setattr(Experts, "__call__", misreading)
    flags = f"--format nvfp4 --hidden {hidden} --intermediate 64 --experts 4 --tokens 8"
    (case,) = invoke_json(QUICK, flags, exit_code=1)["cases"]
    assert all(rank["rows_exact"] for rank in case["ranks"])
    assert first_problems(case)[0]["stage"] == "experts" and case["ranks"][1]["experts_error"] < case["tolerance"]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda batch, row: batch.activations.values[row, -1:].bitwise_xor_(1), "wrong values"),
        (lambda batch, row: batch.topk_weights[row].mul_(1.0001), "wrong router weights"),
        (lambda batch, row: batch.topk_ids[row].fill_(-1), "rows are missing"),
        (lambda batch, row: batch.source[row].fill_(99), "1 shouldn't be there"),
        (lambda batch, row: batch.activations.scales[-1:].fill_(0xFF), "1 scale bytes of padding"),
    ],
)
def test_any_change_to_a_received_row_fails(monkeypatch, change, message):
    tamper_with_batches(monkeypatch, change)
    (case,) = invoke_json(QUICK, "--format mxfp4_swizzled --intermediate 32 --tokens 8", exit_code=1)["cases"]
    assert message in first_problems(case)[1]["message"]


def swap_two_rows(batch):
    for tensor in (batch.activations.values, batch.topk_weights, batch.source):
        tensor[:2] = tensor[:2].flip(0)


@pytest.mark.parametrize(
    ("flags", "change", "message"),
    [
        ("--layout sorted", swap_two_rows, "aren't in order"),
        ("--layout sorted", lambda batch: batch.offsets[-1:].add_(1), "the batch has offsets"),
        ("--layout masked", lambda batch: batch.counts[:1].sub_(1), "1 of 16 rows are missing"),
        ("--layout masked", lambda batch: batch.topk_weights[1, 0].mul_(1.0001), "wrong router weights"),
        ("--exact", lambda batch: batch.host_counts.append(0), "the batch has host_counts"),
    ],
)
def test_any_change_to_an_arranged_batch_fails(monkeypatch, flags, change, message):
    prepare = Link.prepare
    monkeypatch.setattr(
        Link, "prepare", lambda *args, **keywords: (change(batch := prepare(*args, **keywords)), batch)[1]
    )
    small = "--ranks 1 --format none --hidden 32 --intermediate 32 --experts 2 --tokens 8"
    (case,) = invoke_json(QUICK, small, flags, exit_code=1)["cases"]
    assert message in first_problems(case)[0]["message"]


@pytest.mark.parametrize(("row", "value"), [(0, torch.nan), (2, 1e-20)], ids=["a NaN", "a padding token isn't zero"])
def test_a_wrong_output_fails_on_its_own_rank(monkeypatch, row, value):
    finalize = Link.finalize

    def spoiling(comm, partial, batch):
        output = finalize(comm, partial, batch)
        if len(output) == 12:
            output[row, 0] = value
        return output

    monkeypatch.setattr(Link, "finalize", spoiling)
    (case,) = invoke_json(QUICK, "--format none --intermediate 32 --tokens 20", exit_code=1)["cases"]
    assert first_problems(case) == [
        None,
        {"step": 1, "stage": "output", "message": "1 of 12 rows are off, by up to inf"},
    ]


def test_a_fault_between_ranks_is_reported_and_the_next_transport_still_runs(monkeypatch):
    prepare = Link.prepare

    def out_of_step(comm, request):
        return prepare(comm, request._replace(tag=comm.rank * (comm.transport_name == "all_to_all")))

    monkeypatch.setattr(Link, "prepare", out_of_step)
    result = invoke(QUICK, "--transport naive --format none,mxfp8 --tokens 8")
    assert result.exit_code == 1 and "FAILED: 1 of 3" in result.stdout
    assert "rank 0, step 0, fault:" in result.stdout and "Not run: all_to_all with mxfp8" in result.stdout
