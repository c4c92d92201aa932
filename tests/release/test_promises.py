"""What a release made public stays. Each folder here was written by its release: never write one again."""

import json
from pathlib import Path

import pytest

from ep_comm.diff.diagnosis import diagnose
from tests.release import program, surface

RELEASES = sorted(path.parent for path in Path(__file__).parent.glob("*/surface.jsonl"))
pytestmark = pytest.mark.parametrize("release", RELEASES, ids=lambda folder: folder.name)


def broken_promises(release, part, now):
    lines = map(json.loads, (release / "surface.jsonl").read_text().splitlines())
    promised = {name: set(facts) for its_part, name, facts in lines if its_part == part}
    assert promised
    broken = [f"{name} is gone" for name in promised.keys() - now.keys()]
    for name in promised.keys() & now.keys():
        before, after = promised[name], set(now[name])
        broken += [f"{name} lost '{fact}'" for fact in before - after if not fact.startswith("needs ")]
        broken += [f"{name} now {fact}" for fact in after - before if fact.startswith("needs ")]
    return sorted(broken)


@pytest.mark.parametrize("module", [*surface.MODULES[:-1], pytest.param(surface.MODULES[-1], marks=pytest.mark.vllm)])
def test_names_attributes_and_parameters(release, module):
    assert broken_promises(release, module, surface.of_module(module)) == []


def test_commands_and_flags(release):
    assert broken_promises(release, "commands", surface.of_commands()) == []


def test_json_keys_and_exit_codes(release):
    assert broken_promises(release, "reports", surface.of_reports(release / "recording")) == []


def test_a_change_of_signature_is_noticed(release, monkeypatch):
    monkeypatch.setattr("ep_comm.quantize", lambda format, x, rounding, global_scale=1: None)
    monkeypatch.delattr("ep_comm.Communicator.check")
    assert {
        "ep_comm.Communicator lost 'has check'",
        "ep_comm.quantize lost 'global_scale=None'",
        "ep_comm.quantize lost 'position 0: x'",
        "ep_comm.quantize now needs rounding",
    } <= set(broken_promises(release, "ep_comm", surface.of_module("ep_comm")))


def test_its_recording_opens_and_its_program_still_gives_the_same(release, tmp_path):
    program.record(tmp_path)
    diagnosis = diagnose(release / "recording", tmp_path)
    assert not diagnosis.damage and diagnosis.checked_rows["compared"] == 5 * 3
    found = {(finding.layer, finding.stage, finding.cause) for finding in diagnosis.findings}
    assert found == {(3, "received", "scales_row_major")}
