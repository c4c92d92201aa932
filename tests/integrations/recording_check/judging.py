"""What `ep-comm diff` must say about each part of a recording."""

from ep_comm.diff.diagnosis import diagnose
from tests.integrations.recording_check import faults
from tests.integrations.vllm_server.server import Failed

CAUSES = {
    faults.SCALES: "scales_column_major",
    faults.SHARE: "share_missing",
    faults.WEIGHTS: "router_weights_twice",
    faults.EXPERT: "one_expert_wrong",
    faults.STALE: "stale_rows",
}
EVERY_CHECK = {"sent", "received", "against fp32", "summed"}


def steps_of(recording):
    return {path.name for path in recording.glob("step*")}


def part_of(recording, steps, name):
    """A recording of only these steps."""
    part = recording.with_name(f"{recording.name}-{name}")
    part.mkdir()
    for entry in ("ranks", *steps):
        (part / entry).symlink_to(recording / entry)
    return part


def judge_healthy(part, model):
    alone, diagnosis = diagnose(part), diagnose(part, model=model)
    if not alone.ok or not diagnosis.ok or diagnosis.notes:
        raise Failed(f"a healthy run has a finding or a gap:\n{(diagnosis if alone.ok else alone).text}")
    if not all(diagnosis.checked_rows.get(check) for check in EVERY_CHECK):
        raise Failed(f"not every stage was checked:\n{diagnosis.text}")
    return diagnosis.text.replace("\n", "; ")


def judge_faulty(part, model, fault, experts_per_rank):
    """With no `experts_per_rank`, every rank has a shard of every expert."""
    diagnosis = diagnose(part, model=model)
    first = diagnosis.named
    if first is None or (first.layer, first.cause) != (faults.LAYER, CAUSES[fault]):
        raise Failed(f"expected {CAUSES[fault]} in layer {faults.LAYER}:\n{diagnosis.text}")
    # A share is missed by the owners of its tokens, whose finding says whose it was.
    if fault == faults.SHARE and first.group != f"ranks{faults.RANK}":
        is_located = first.explanation.startswith(f"Rank {faults.RANK}'s share")
    else:
        is_located = (first.group, first.rank) in ((f"ranks{faults.RANK}", 0), ("ranks0_1", faults.RANK))
    if first.group == f"ranks{faults.RANK}":
        is_located &= f"(rank {faults.RANK} of the job)" in diagnosis.text and "Rank 0's" not in diagnosis.text
    if not is_located or diagnosis.damage:
        raise Failed(f"expected rank {faults.RANK}, and no damage:\n{diagnosis.text}")
    if fault == faults.EXPERT and first.expert != (expert := faults.RANK * (experts_per_rank or 0) + faults.SLOT):
        raise Failed(f"expected expert {expert}:\n{diagnosis.text}")
    return "; ".join(
        f"{label}: {text}" for label, text in diagnosis.headline() if label.startswith(("First divergence", "Cause"))
    )
