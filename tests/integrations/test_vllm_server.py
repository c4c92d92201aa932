"""The server check's judgement, and its stall against vLLM's real server and engines on the CPU."""

import contextlib
import dataclasses
import math
import os
import re
import socket

import pytest

from tests.integrations.vllm_server import answers, offline, recoveries, trials
from tests.integrations.vllm_server.answers import Distance
from tests.integrations.vllm_server.cases import CASES, Case
from tests.integrations.vllm_server.models import Model
from tests.integrations.vllm_server.server import Server


def answer(*steps):
    return [{"tokens": [max(top, key=top.get) for top in steps], "top": list(steps)}]


def test_answers_are_compared_until_they_part():
    first = answer({"a": -1.0, "b": -2.0}, {"a": -1.0, "b": -1.25}, {"a": -1.0, "b": -9.0})
    second = answer({"a": -1.0, "b": -2.0}, {"a": -1.25, "b": -1.0}, {"a": -9.0, "b": -1.0})
    assert Distance.between(first, second) == Distance([0, 0.25], ["answer 0 at token 1 (leads 0.250 and 0.250)"])


@pytest.mark.parametrize(
    "wrong", [{"a": math.nan, "b": -2.0}, {"c": -1.0, "d": -2.0}, {"a": -1.0, "b": -3.0}], ids=["nan", "other", "off"]
)
def test_one_wrong_token_in_a_hundred_fails(wrong):
    right, yardstick = {"a": -1.0, "b": -2.0}, Distance([0.1] * 100, [])
    reference = answer(*[right] * 100)
    assert Distance.between(reference, answer(*[{"a": -1.1, "b": -2.1}] * 100)).is_within(yardstick)
    assert not Distance.between(reference, answer(*[right] * 99, wrong)).is_within(yardstick)


def test_a_failure_shows_the_first_error_and_the_end_of_the_log(tmp_path):
    server = Server(None, None, tmp_path, 0, 0)
    assert server.last_words() == ""
    harmless = ["WARNING Traceback (most recent call last):", "WARNING ImportError: optional"]
    first = ["(Worker) Traceback (most recent call last):", "(Worker)   load()", "(Worker) ValueError: the cause"]
    later = ["Traceback (most recent call last):", *"abcde", "RuntimeError: the engine died"]
    server.log.write_text("\n".join(harmless + first + later))
    assert server.last_words().split("\n    ") == ["", *first, *later[-5:]]


def four_free_ports():
    while True:
        with contextlib.suppress(OSError, OverflowError), contextlib.ExitStack() as held:
            first = held.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1]
            for port in range(first + 1, first + 4):
                held.enter_context(socket.create_server(("127.0.0.1", port)))
            return first


def toy_model(folder, platform):
    metadata = folder / "toy-0.dist-info"
    metadata.mkdir()
    (metadata / "METADATA").write_text("Name: toy\n")
    (metadata / "entry_points.txt").write_text(f"[vllm.platform_plugins]\ntoy = {platform}:platform_name")
    model = Model(256, fp8=False)
    model.save(folder / "model")
    return model


def toy_server(folder, flags, variables=(), **trial):
    model = toy_model(folder, "tests.integrations.vllm_toy")
    environment = {"EP_COMM_TRANSPORT": "one_sided", "VLLM_WORKER_MULTIPROC_METHOD": "fork", **dict(variables)}
    case = Case(model, f"--enforce-eager {flags}", environment, **trial)
    return Server(case, folder / "model", folder / "server", four_free_ports(), timeout_s=10)


@pytest.mark.slow
@pytest.mark.vllm_server
@pytest.mark.parametrize(
    "flags, stalled, for_good",
    [
        ("--async-scheduling --distributed-executor-backend uni", "idle", False),
        ("--no-async-scheduling --distributed-executor-backend mp", "idle", False),
        ("--async-scheduling", "serving", True),
    ],
)
def test_a_stall_ends_the_request_and_the_server(tmp_path, monkeypatch, flags, stalled, for_good):
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    with toy_server(tmp_path, flags, stalled=stalled, for_good=for_good) as server:
        server.wait_until_healthy(300)
        assert server.stream([7], 3, replica=1) == ([8, 9, 10], None)
        assert "rank 1 did not reach" in trials.stall(server)


@pytest.mark.slow
@pytest.mark.vllm_server
def test_a_model_that_moves_its_own_tokens_does_not_start(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    with toy_server(tmp_path, "", {"TOY_MOVES_ITS_OWN_TOKENS": "1"}, refusal="none of its tokens") as server:
        assert "EP_COMM_TRANSPORT is set" in trials.refuse_to_start(server, 300)


@pytest.mark.slow
@pytest.mark.vllm_server
@pytest.mark.parametrize(
    "flags, replicas, recovery",
    [
        ("--async-scheduling --distributed-executor-backend uni", 2, "retry"),
        ("--no-async-scheduling --distributed-executor-backend mp", 2, "retry"),
        ("--async-scheduling --distributed-executor-backend uni", 3, "scale_down"),
    ],
)
def test_a_server_with_fault_tolerance_goes_on(tmp_path, monkeypatch, flags, replicas, recovery):
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    variables = {"EP_COMM_TRANSPORT": "", "EP_COMM_DEEP_EP": "1", "EP_COMM_DEEP_EP_TRANSPORT": "one_sided"}
    flags += " --all2all-backend deepep_low_latency"
    monkeypatch.setattr(answers, "NEW_TOKENS", 2)
    with toy_server(tmp_path, flags, variables, replicas=replicas, recovery=recovery) as server:
        server.wait_until_healthy(600)
        assert server.stream([7], 3, replica=1) == ([8, 9, 10], None)
        recoveries.recover(server, answers.ask_one_by_one(server))
        assert re.search(f"ep_comm fails the step: .*timed out: rank {replicas - 1}", server.log.read_text())


def toy_torchrun(folder, name):
    case = dataclasses.replace(CASES[name], model=toy_model(folder, "tests.integrations.vllm_server.queued_toy"))
    return offline.Torchrun(case, folder / "model", folder / "server", four_free_ports(), timeout_s=10)


@pytest.mark.slow
@pytest.mark.vllm_server
def test_a_stall_under_torchrun_raises_in_the_other_replica(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    with toy_torchrun(tmp_path, "external_launcher") as torchrun:
        torchrun.wait_until_healthy(300)
        assert "5 right tokens, then 'FaultError" in offline.stall(torchrun)


@pytest.mark.slow
@pytest.mark.vllm_server
def test_several_workers_a_replica_do_not_start_under_torchrun(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    with toy_torchrun(tmp_path, "external_launcher_tp2") as torchrun:
        assert "several workers" in trials.refuse_to_start(torchrun, 300)
