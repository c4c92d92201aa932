"""What all commands share: the version, and how they end when something breaks."""

import json
import os

import pytest

import ep_comm
from ep_comm.cli.verify import command
from tests.cli.running import invoke, invoke_json


def test_version():
    result = invoke("--version")
    assert (result.exit_code, result.stdout) == (0, f"ep-comm {ep_comm.__version__}\n")


def crash(world, options):
    raise KeyError("planted")


def die(world, options):
    os._exit(11)


def report_nonsense(world, options):
    return {"cases": [], "value": object()}


@pytest.mark.parametrize(
    ("job", "flags", "kind", "words"),
    [
        (crash, "--virtual", "KeyError", "planted"),
        (report_nonsense, "--virtual", "TypeError", "not JSON serializable"),
        (crash, "--ranks 2", "RankError", "KeyError: 'planted'"),
        (die, "--ranks 1", "RankError", "exit code 11"),
    ],
)
def test_a_crash_gives_json_and_not_the_exit_code_of_a_fault(monkeypatch, job, flags, kind, words):
    monkeypatch.setattr(command, "run_all", job)
    result = invoke("verify --device cpu --json", flags)
    report = json.loads(result.stdout)
    assert (result.exit_code, report["ok"], report["error"]["type"]) == (2, False, kind)
    assert words in report["error"]["message"] and words in result.stderr
    assert job is die or "Traceback" in result.stderr


@pytest.mark.parametrize(
    ("words", "message"), [("verify --ranks many", "--ranks"), ("bench --fast", "--fast"), ("diff", "Missing argument")]
)
def test_flags_that_do_not_parse_give_json(words, message):
    assert message in invoke_json(words, exit_code=2)["error"]["message"]


def test_help_is_no_error():
    result = invoke("doctor --help --json")
    assert result.exit_code == 0 and '"ok"' not in result.stdout
