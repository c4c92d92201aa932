"""What is done to a running server. Each function returns a line for the report, or raises `Failed`."""

import contextlib
import re
import subprocess
import sys
import time

from tests.integrations.vllm_server import answers
from tests.integrations.vllm_server.server import Failed

STREAMED_TOKENS = 24


def prove_what_ran(case, before, after):
    """From the workers' reports around the prompts. The device counts the picks, so those of replays are included."""
    counts, transports = after - before, sorted(key.split()[1] for key in after if key.startswith("transport "))
    asked = answers.PROMPTS[: answers.ALONE] + answers.PROMPTS
    needed = sum(len(prompt) + answers.NEW_TOKENS - 1 for prompt in asked) * case.model.top_k * case.model.layers
    line = (
        f"ep_comm served {counts['picks']} picks on {', '.join(transports) or 'no transport'} (the prompts need "
        f"{needed}); {counts['replays']} graph replays; microbatches in {counts['microbatched calls']} calls and "
        f"{counts['microbatched replays']} replays; {after['deep_gemm']} calls of DeepGEMM's experts since the start"
    )
    if (
        counts["picks"] < needed
        or (case.transport and transports != [case.transport])
        or bool(after["deep_gemm"]) != (not case.is_whole and case.model.fp8)
        or bool(counts["replays"]) != case.in_graphs
        or bool(counts["microbatched calls"] + counts["microbatched replays"]) != ("--enable-dbo" in case.flags)
    ):
        raise Failed(f"not the path that the case names: {line}")
    return line


def prove_the_whole_layer(case, before, after):
    backends = sorted(key.split()[1] for key in after if key.startswith("experts "))
    late, on_gpu = (after - before)["kernels"], case.in_graphs
    line = (
        f"the experts are ep_comm's {', '.join(backends)}; {before['kernels']} of its kernels were loaded at start-up, "
        f"and {late} in a request; EPLB has changed {after['moved']} slots; "
        f"shared experts ran on a second stream in {after['second stream']} calls"
    )
    if (
        backends != ["triton" if on_gpu else "torch"]
        or bool(before["kernels"]) != on_gpu
        or late
        or bool(after["moved"]) != ("--enable-eplb" in case.flags)
        or bool(after["second stream"]) != bool(case.model.shared and on_gpu)
    ):
        raise Failed(f"not the path that the case names: {line}")
    return line


def stall(server):
    """Replica 1 sleeps through the timeout, just before a graph replay or between the halves of an eager step."""
    case, prompt = server.case, answers.PROMPTS[1]
    serving = int(case.stalled == "serving")
    healthy, error = server.stream(prompt, STREAMED_TOKENS, serving)
    if error:
        raise Failed(f"before the stall, a request ended in {error}")
    server.order("prepare_a_stall", replica=1, seconds=3600 if case.for_good else server.timeout_s + 3)
    began = time.monotonic()
    tokens, error = server.stream(prompt, STREAMED_TOKENS, serving)
    waited = time.monotonic() - began
    if not error or not tokens or tokens != healthy[: len(tokens)]:
        raise Failed(f"with a stall, the client got {tokens} and {error or 'no error'}; without, {healthy}")
    if server.is_healthy():
        raise Failed(f"/health is 200 after the request ended in {error}")
    cause = re.search(r"ep_comm stops the engine: (.*(?:timed out:|came from) rank (\d+).*)", server.log.read_text())
    if not cause or int(cause[2]) // case.workers_per_replica != 1:
        raise Failed(f"the log doesn't name a rank of replica 1 as late: {cause and cause[0]}")
    return (
        f"the {case.stalled} replica stalled{' for good' * case.for_good}: "
        f"{len(tokens)} right tokens, then {error} after {waited:.0f} s; "
        f"/health is not 200; the log says '{cause[1]}'"
    )


def refuse_to_start(server, seconds):
    with contextlib.suppress(Failed):
        server.wait_until_healthy(seconds)
    if server.is_healthy():
        raise Failed("the server started")
    if not (cause := re.search(f"ArgumentError: (.*{server.case.refusal}.*)", server.log.read_text())):
        raise Failed("the server didn't start, but for another reason")
    return f"the server didn't start; the log says '{cause[1]}'"


def diff_recording(server):
    """Checks each row that was sent, each expert's result against fp32, and each sum."""
    command = [sys.executable, "-m", "ep_comm", "diff", server.folder / "recording", "--model", server.model_folder]
    result = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    line = "ep-comm diff: " + result.stdout.strip().replace("\n", "\n    ")
    if result.returncode:
        raise Failed(line)
    return line
