"""What is asked of a server on ep_comm. Each function returns a line for the report, or raises `Failed`."""

import re
import time

from tests.integrations.sglang_server.plugin import REPLAYS_BEFORE_A_STALL
from tests.integrations.vllm_server import answers
from tests.integrations.vllm_server.answers import Distance
from tests.integrations.vllm_server.server import Failed

STREAMED_TOKENS = 24
_PROOF = ("cuda graph: True", "checks each batch")


def prove_what_ran(server):
    served = [f"serves DeepEP's {mode}" for mode in server.case.modes]
    for path in server.stage_logs:
        log = path.read_text(errors="replace")
        if missing := [line for line in (*served, *_PROOF) if line not in log]:
            raise Failed(f"not the path that the case names: {path.name} lacks {missing}")
    modes = sorted(set(re.findall(rf"serves DeepEP's ((?:{'|'.join(server.case.modes)}) on \w+)", log)))
    return f"ep_comm served {' and '.join(modes)}, with decode in CUDA graphs"


def compare(ours, stock, yardstick):
    bound, distance = Distance.between(stock, yardstick), Distance.between(stock, ours)
    line = f"against stock: {distance}\n    yardstick, stock against stock on one rank: {bound}"
    if not distance.is_within(bound):
        raise Failed(f"further from stock SGLang than {answers.ALLOWANCE:g} times the yardstick; {line}")
    return line


def stall(server):
    """Rank 1 of the last stage stalls for good just before a graph replay, while rank 0 streams an answer."""
    if not server.is_healthy():
        raise Failed("/health is not 200 before the stall")
    prompt = answers.PROMPTS[1]
    healthy, error = server.stream(prompt, STREAMED_TOKENS, 0)
    if error or len(healthy) != STREAMED_TOKENS:
        raise Failed(f"before the stall, the client got {healthy} and {error or 'no error'}")
    server.stall_file.touch()
    began = time.monotonic()
    tokens, error = server.stream(prompt, STREAMED_TOKENS, 0)
    waited = time.monotonic() - began
    if not error or not tokens or tokens != healthy[: len(tokens)]:
        raise Failed(f"with a stall, the client got {tokens} and {error or 'no error'}; without, {healthy}")
    # The prefill and each replay give one token. That of the faulted replay could be the right one by chance.
    if server.case.stages > 1 and len(tokens) > 1 + REPLAYS_BEFORE_A_STALL:
        raise Failed(f"the client got {len(tokens)} tokens, but the stall came after {REPLAYS_BEFORE_A_STALL} replays")
    if server.is_healthy():
        raise Failed(f"/health is 200 after the request ended in {error}")
    # Each stage has a communicator of its own, so only the last sees the fault, and it counts its ranks from 0.
    log = server.stage_logs[-1].read_text(errors="replace")
    cause = re.search(r"(?:ep_comm stops the server|Error): (.*timed out: rank (\d+).*)", log)
    if not cause or cause[2] != "1":
        raise Failed(f"the log doesn't name rank 1 as late: {cause and cause[0]}")
    return (
        f"rank 1{' of the last stage' * (server.case.stages > 1)} stalled for good: "
        f"{len(tokens)} right tokens, then {error} after {waited:.0f} s; "
        f"/health is not 200; the log says '{cause[1]}'"
    )
