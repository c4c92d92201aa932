"""Trials that a server must outlive. Each returns a line for the report, or raises `Failed`."""

import math
import re
import time

from tests.integrations.vllm_server import answers
from tests.integrations.vllm_server.server import Failed
from tests.integrations.vllm_server.trials import STREAMED_TOKENS

_STATUS_S = 110


def recover(server, before):
    """The last replica stalls or dies within a step. `before` are the answers to `ask_one_by_one`."""
    case, prompt = server.case, answers.PROMPTS[1]
    victim, dies = case.replicas - 1, case.recovery == "scale_down"
    staying = range(case.replicas - dies)
    healthy, error = server.stream(prompt, STREAMED_TOKENS, 0)
    if error:
        raise Failed(f"before the fault, a request ended in {error}")
    server.order("prepare_a_stall", replica=victim, seconds=math.inf if dies else server.timeout_s + 3)
    tokens, error = server.stream(prompt, STREAMED_TOKENS, 0)
    if not error or not tokens or tokens != healthy[: len(tokens)]:
        raise Failed(f"with a fault, the client got {tokens} and {error or 'no error'}; without, {healthy}")
    mask = _wait_for("unhealthy", server, staying)[0].get("mask")
    if mask != [rank == victim for rank in range(case.replicas)]:
        raise Failed(f"replica {victim} failed, but replica 0 reports the mask {mask}")

    began, details = time.monotonic(), {"removed_dp_ranks": [victim]} if dies else {}
    for replica in staying:
        order = {"instruction": case.recovery, "params": details, "request_id": "check"}
        server.call("POST", "/v1/fault_tolerance/apply", order, replica)
    _wait_for("healthy", server, staying)
    waited = time.monotonic() - began
    _compare(server, before, case.recovery)
    return (
        f"replica {victim} {'died' if dies else 'stalled'}: {len(tokens)} right tokens, then {error} and the mask "
        f"{mask}; {case.recovery} took {waited:.1f} s, and the answers after it equal those before"
    )


def _wait_for(wanted, server, replicas):
    deadline = time.monotonic() + _STATUS_S
    while True:
        engines = [server.call("GET", "/v1/fault_tolerance/status", None, each)["engines"][0] for each in replicas]
        if all(engine["status"] == wanted for engine in engines):
            return engines
        if time.monotonic() > deadline or any(engine["status"] == "dead" for engine in engines):
            raise Failed(f"the engines did not become {wanted}: {engines}")
        time.sleep(0.2)


def sleep(server, before):
    """At level 1, and then as a trainer does: level 2, the weights, a reload, and the rest."""
    workers = server.case.replicas * server.case.workers_per_replica

    def expect(sleeps, wakes):
        log = server.log.read_text()
        seen = [len(re.findall(f"ep_comm has {done} its buffers", log)) for done in ("freed", "restored")]
        if seen != [sleeps * workers, wakes * workers]:
            raise Failed(f"{workers} workers freed and restored their buffers {seen} times, not {sleeps, wakes} each")

    server.call("POST", "/sleep?level=1")
    expect(1, 0)
    server.call("POST", "/wake_up")
    _compare(server, before, "a sleep at level 1")
    server.call("POST", "/sleep?level=2")
    server.call("POST", "/wake_up?tags=weights")
    server.call("POST", "/collective_rpc", {"method": "reload_weights"})
    expect(2, 1)
    server.call("POST", "/wake_up?tags=kv_cache")
    expect(2, 2)
    _compare(server, before, "a sleep at level 2")
    return "each worker freed its buffers at levels 1 and 2, until the last tag; the answers after equal those before"


def _compare(server, before, event):
    if (after := answers.ask_one_by_one(server)) != before:
        raise Failed(f"the answers changed after {event}: {answers.Distance.between(before, after)}")
