"""The end-to-end benchmark's judgement, and its engine on the CPU with small models."""

import dataclasses
import itertools
import json
import math
import os

import pytest

from benchmarks.end_to_end import contender, table
from benchmarks.end_to_end.__main__ import attempt_all, compare
from benchmarks.end_to_end.contender import Job, Sizes
from benchmarks.end_to_end.models import MODELS
from benchmarks.end_to_end.sharing import Machine
from tests.integrations import vllm_cpu
from tests.integrations.vllm_server.server import declare_plugins


def result(decode_ms, prefill_ms, off=0.0, skew_effect=1.0):
    def routing(shift):
        answers = {"prefill": [-9 + shift, -8 - shift], "decode": [-7 + shift + off]}
        return {
            "ms": {"decode, 1": float(decode_ms), "prefill, 8": float(prefill_ms)},
            "busiest": 1,
            "answers": answers,
        }

    return {"kernel": "K", "machine": "M", "routings": {"even": routing(0), "skewed": routing(skew_effect)}}


def test_each_case_gets_the_fastest_backend_that_agrees():
    results = {
        "ep_comm": result(2, 10),
        "a": result(1, 30, off=0.1),
        "b": result(3, 15),
        "wrong": result(0.1, 1, off=0.5),
        "missing": {"failed": "ImportError: no such kernel"},
    }
    text, is_compared = table.section("model", results, {})
    rows = [[cell.strip() for cell in line.split("|")[2:-1]] for line in text.splitlines() if line.startswith("| even")]
    assert is_compared
    assert rows == [["decode, 1", "a", "1.00", "2.00", "0.50"], ["prefill, 8", "b", "15.00", "10.00", "1.50"]]
    assert "`wrong` ran K. It DISAGREES" in text and "`missing` didn't run: ImportError: no such kernel" in text


@pytest.mark.parametrize(
    "ours, stock",
    [
        (result(1, 1, off=math.nan), result(1, 1)),
        (result(1, 1, skew_effect=0), result(1, 1, skew_effect=0)),
        ({"failed": "it exited with 1."}, result(1, 1)),
    ],
    ids=["nan", "the experts have no effect", "ours failed"],
)
def test_no_times_are_shown_without_agreement(ours, stock):
    text, is_compared = table.section("model", {"ep_comm": ours, "auto": stock}, {})
    assert not is_compared and "ours, ms" not in text


@pytest.mark.slow
@pytest.mark.vllm_server
@pytest.mark.parametrize("name", MODELS)
def test_our_side_runs_on_the_cpu(name, tmp_path, monkeypatch):
    """Stock has no kernel here, so it is named as one that didn't run."""
    declare_plugins(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    for variable, value in vllm_cpu.ENVIRONMENT.items():
        monkeypatch.setenv(variable, value)
    sizes = {"hidden": 128, "intermediate": 128, "experts": 16, "layers": 2, "heads": (2, 2, 64), "vocabulary": 512}
    sizes["attention"] = "bf16"  # vLLM has no fp8 linear layer here
    engine = {"enforce_eager": True, "kv_cache_memory_bytes": 1 << 26}
    arguments = {name: dataclasses.replace(MODELS[name], **sizes)}, tmp_path, Sizes((2,), ((1, 24),), 2, 1, engine)
    text, complete = compare(*arguments, ["marlin"] if "int4" in name else ["hpc"], 500, warm=False)
    ours = json.loads((tmp_path / name / "ep_comm/result.json").read_text())
    assert ours.get("kernel") == "EpComm", ours
    assert not complete and "didn't run" in text
    even, skewed = ours["routings"].values()
    assert list(even["ms"]) == ["decode, 2", "prefill, 24"] and even["busiest"] < skewed["busiest"]
    assert (len(even["answers"]["prefill"]), len(even["answers"]["decode"])) == (23, 16 * 7)
    # Finite, and changed by the routing. The tokens are random, so they are unlikely.
    assert table.distance(ours, ours) == 0 and max(even["answers"]["decode"]) < -1


STAND_IN = """
import json, os, sys, time
from pathlib import Path
order = Path(sys.argv[1])
backend, events = json.loads(order.read_text())["backend"], open(order.parents[1] / "events", "a", buffering=1)
for stage, ticks in (("import", 0), ("start", 60 if backend == "slow" else 3), ("time", 10)):
    sys.stdin.readline()
    if stage == "start" and backend == "broken":
        raise KeyError("no such kernel")
    for _ in range(10**6 if backend == "stuck" and stage == "start" else ticks):
        print(backend, stage, file=events)
        time.sleep(0.01)
    if stage == "time":
        order.with_name("result.json").write_text("{}")
    os.write(1, b"?")
sys.stdin.readline()
"""


def test_engines_start_side_by_side_and_are_timed_alone(tmp_path, monkeypatch):
    (tmp_path / "stand_in.py").write_text(STAND_IN)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    monkeypatch.setattr(contender, "__name__", "stand_in")
    model, backends = MODELS["gpt-oss-20b-mxfp4"], ("slow", "fast", "broken", "stuck")
    jobs = {tmp_path / backend: Job(model, backend, Sizes()) for backend in backends}
    slow, fast, broken, stuck = attempt_all(jobs, Machine(4 * model.weight_bytes + (24 << 30), 4), 3).values()
    assert slow == fast == {} and "KeyError" in broken["failed"] and "no result after 3 s" in stuck["failed"]
    runs = [event for event, _ in itertools.groupby((tmp_path / "events").read_text().splitlines())]
    assert runs.count("fast time") == runs.count("slow time") == 1 < runs.count("slow start")


@pytest.mark.parametrize(("name", "token_bytes"), [("qwen3-30b-a3b-fp8", 98_304), ("gpt-oss-20b-mxfp4", 49_152)])
def test_the_kv_cache_holds_256_requests_to_their_end(name, token_bytes):
    tokens = Job(MODELS[name], "triton", Sizes()).cache_bytes / token_bytes
    assert 256 * 5 * 16 * 1.1 < tokens < 30_000  # A request's 68 tokens take five blocks.
