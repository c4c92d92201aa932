"""A program that follows the last release's docs keeps working, and every release's recording opens.

Each folder here was written by its release: never write one again.
"""

import json
from pathlib import Path

import pytest
import safetensors

import ep_comm
from ep_comm.diff.diagnosis import diagnose
from tests.release import program, surface

HERE = Path(__file__).parent
[SURFACE] = HERE.glob("*/surface.jsonl")
RECORDING_VERSIONS = {"0.1.0": 1, "0.2.0": 2}
WITHDRAWN = {
    "ep_comm.Communicator.prepare lost 'alignment=1'": "Pass `alignment=1`",
    "ep_comm.Communicator.prepare_async lost 'alignment=1'": "Pass `alignment=1`",
    "ep_comm.MoE() lost 'alignment=1'": "Pass `alignment=1`",
    "the result of Config.memory lost 'has total'": "`Memory.total`",
    "ep_comm.Experts.warm_up lost 'keyword top_k'": "`top_k=` to `Experts.warm_up`",
    "ep_comm.Experts.warm_up lost 'top_k=None'": "`top_k=` to `Experts.warm_up`",
} | {
    f"ep_comm.integrations.deep_ep.Buffer.{call} {change}": "count on DeepEP's mask calls to raise"
    for call, needs in {
        "get_local_buffer_tensor": ["now needs dtype"],
        "low_latency_query_mask_buffer": ["now needs mask_status"],
        "low_latency_update_mask_buffer": ["now needs rank_to_mask"],
        "low_latency_clean_mask_buffer": [],
    }.items()
    for change in ("lost 'takes variadic positional'", "lost 'takes variadic keyword'", *needs)
}
"""What was broken on purpose, and the words of its upgrade step in the changelog."""


def broken_promises(part, now):
    lines = map(json.loads, SURFACE.read_text().splitlines())
    promised = {name: set(facts) for its_part, name, facts in lines if its_part == part}
    assert promised
    broken = [f"{name} is gone" for name in promised.keys() - now.keys()]
    for name in promised.keys() & now.keys():
        before, after = promised[name], set(now[name])
        broken += [f"{name} lost '{fact}'" for fact in before - after if not fact.startswith("needs ")]
        broken += [f"{name} now {fact}" for fact in after - before if fact.startswith("needs ")]
    return sorted(set(broken) - WITHDRAWN.keys())


@pytest.mark.parametrize("module", [*surface.MODULES[:-1], pytest.param(surface.MODULES[-1], marks=pytest.mark.vllm)])
def test_names_attributes_and_parameters(module):
    assert broken_promises(module, surface.of_module(module)) == []


def test_commands_and_flags():
    assert broken_promises("commands", surface.of_commands()) == []


def test_environment_variables():
    assert broken_promises("variables", surface.of_variables()) == []


def test_json_keys_and_exit_codes():
    assert broken_promises("reports", surface.of_reports(SURFACE.parent / "recording")) == []


def test_a_change_of_signature_is_noticed(monkeypatch):
    monkeypatch.setattr("ep_comm.quantize", lambda format, x, rounding, global_scale=1: None)
    monkeypatch.delattr("ep_comm.Communicator.check")
    assert {
        "ep_comm.Communicator lost 'has check'",
        "ep_comm.quantize lost 'global_scale=None'",
        "ep_comm.quantize lost 'position 0: x'",
        "ep_comm.quantize now needs rounding",
    } <= set(broken_promises("ep_comm", surface.of_module("ep_comm")))


def test_the_changelog_has_every_release_and_every_break():
    changelog = (HERE.parents[1] / "CHANGELOG.md").read_text()
    releases = {*RECORDING_VERSIONS, ep_comm.__version__}
    assert [
        words for words in (*WITHDRAWN.values(), *(f"## {each}" for each in releases)) if words not in changelog
    ] == []


@pytest.mark.parametrize("release", sorted(path.parent.name for path in HERE.glob("*/recording")))
def test_a_recording_opens_whole_and_equals_what_its_program_writes_now(release, tmp_path):
    recording, version, claimed = HERE / release / "recording", RECORDING_VERSIONS[release], set()
    for path in recording.glob("step*/*"):
        with safetensors.safe_open(path, "pt") as file:
            claimed.add(int(file.metadata()["ep_comm_recording"]))
    assert max(claimed) == version

    program.record(tmp_path, version)
    diagnosis, layers = diagnose(recording, tmp_path), len(program.LAYERS) + len(program.LATER_LAYERS) * (version >= 2)
    assert not diagnosis.damage and diagnosis.calls == 2 * layers
    assert diagnosis.checked_rows["compared"] == 5 * (layers - len(program.EXPECTS))
    found = {(finding.layer, finding.stage, finding.cause) for finding in diagnosis.findings}
    assert found == {(3, "received", "scales_row_major")}
