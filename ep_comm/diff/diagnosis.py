"""`diagnose`: every check, in order, on one layer of one step at a time."""

import functools
import os

import torch

from ep_comm.data.errors import ArgumentError
from ep_comm.diff.check_experts import ExpertsCheck, check_finite
from ep_comm.diff.check_output import Shares, check_output
from ep_comm.diff.check_received import check_input, check_received
from ep_comm.diff.compare import Comparison
from ep_comm.diff.culprit import with_culprits
from ep_comm.diff.files import STAGES
from ep_comm.diff.matching import Tokens
from ep_comm.diff.model import Model, WeightsOf, open_model
from ep_comm.diff.recording import Call, Rank, Recording
from ep_comm.diff.report import Diagnosis, Remarks, Verdict
from ep_comm.diff.run import Run


@torch.no_grad()
def diagnose(
    folder: str | os.PathLike[str],
    other: str | os.PathLike[str] | None = None,
    *,
    model: Model | None = None,
    tolerance: float = 0.0,
    exact: bool = False,
) -> Diagnosis:
    """Check a recording against itself, against `model` if given, and `other` against it if given.

    The result has `ok`, `findings`, `text` and `to_json()`. `tolerance` is the least relative error that the experts
    and the comparison of two runs may report; the formats may allow more.
    With `exact`, two runs must have the same bits.
    """
    if not 0 <= tolerance < 1:
        raise ArgumentError(f"the tolerance must be at least 0 and below 1, not {tolerance}")
    if exact and (other is None or tolerance):
        raise ArgumentError("--exact compares the bits of two runs, so it needs a second run and takes no --tolerance")
    recordings = [Recording(path) for path in (folder, other) if path is not None]
    weights_of = None if model is None else open_model(model)
    diagnosis = Diagnosis([recording.name for recording in recordings], exact)
    check = functools.partial(_check, diagnosis=diagnosis, weights_of=weights_of, tolerance=tolerance)
    remarks, runs = diagnosis.remarks, [Run(recording, diagnosis, check) for recording in recordings]
    for recording in recordings:
        recording.note_what_was_left_out(remarks)
    comparison = None if other is None else Comparison(diagnosis, runs[0], runs[1], tolerance)
    visit = runs[0].check if comparison is None else comparison.add
    for step in sorted({step for recording in recordings for step in recording.steps}):
        for layer in sorted({key[1] for recording in recordings for key in recording.calls_in(step, remarks)}):
            visit(step, layer)
    if not diagnosis.calls:
        raise ArgumentError("nothing could be read: " + "; ".join(diagnosis.damage or ["the step folders are empty"]))
    if comparison is not None:
        comparison.finish()
    if model is None and other is None and diagnosis.ok:
        remarks.note("model", "the experts' arithmetic was not checked; pass --model, or a second run")
    return diagnosis


def _check(call: Call, diagnosis: Diagnosis, weights_of: WeightsOf | None, tolerance: float) -> Shares | None:
    """Stop at the first bad stage: the later ones only inherit its fault."""
    diagnosis.calls += 1
    tokens = Tokens.of(call)
    shares = None if tokens is None else Shares(tokens)
    place, found_before = (call.recording.name, call.step, call.layer, call.group), diagnosis.finding_count
    for stage in STAGES:
        arguments = shares, weights_of, tolerance, diagnosis.remarks
        checks = [check for rank in call.ranks.values() if (check := _check_stage(stage, call, rank, *arguments))]
        for (name, _), verdict in zip(checks, with_culprits([verdict for _, verdict in checks]), strict=True):
            diagnosis.add(name, place, call.info.tag, verdict)
        if diagnosis.finding_count > found_before:
            break
    return shares


def _check_stage(
    stage: str,
    call: Call,
    rank: Rank,
    shares: Shares | None,
    weights_of: WeightsOf | None,
    tolerance: float,
    remarks: Remarks,
) -> tuple[str, Verdict] | None:
    """The name of the check and its verdict, unless a file that it needs is missing."""
    if stage == "input" and rank.input:
        return "sent", check_input(rank)
    if stage == "received" and rank.received and shares:
        return "received", check_received(shares.tokens, rank)
    if stage == "experts" and rank.experts and rank.is_decodable and "topk_weights" in rank.received:
        if weights_of and (weights := weights_of(call, rank, remarks)):
            return "against fp32", ExpertsCheck(call, rank, weights, tolerance).verdict()
        return "computed", check_finite(rank)
    if stage == "output" and rank.input and rank.output and shares and not call.info.ends_only:
        if not (reason := rank.info.unchecked_sums):
            return "summed", check_output(shares, rank)
        remarks.note(("sums", reason), f"the outputs were not checked against their partial sums: {reason}")
    return None
