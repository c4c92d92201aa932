"""vLLM under `external_launcher`: torchrun in the place of a server, and what its program must have seen."""

import contextlib
import json
import re
import subprocess
import sys
import time

from tests.integrations.vllm_server import offline_program
from tests.integrations.vllm_server.plugin import STEPS_BEFORE_A_STALL
from tests.integrations.vllm_server.server import ENGINE_FLAGS, REQUEST_TIMEOUT_S, Failed, Server
from tests.integrations.vllm_server.trials import STREAMED_TOKENS

# torchrun gives its workers 30 s to end before it kills them.
_ENDING_S = 40


class Torchrun(Server):
    def _commands(self):
        case = self.case
        launch = f"--nproc-per-node {case.replicas * case.workers_per_replica} --master-addr 127.0.0.1"
        launch += f" --master-port {self.port} --module {offline_program.__name__}"
        flags = f"{ENGINE_FLAGS} {case.flags} --distributed-executor-backend external_launcher"
        flags += f" --data-parallel-size {case.replicas} --enable-expert-parallel"
        torchrun = [sys.executable, "-m", "torch.distributed.run", *launch.split()]
        return [[*torchrun, "--model", str(self.model_folder), *flags.split()]]

    def is_healthy(self, replica=0):
        return (self.folder / "started").exists()

    def kill(self):
        """Each worker is in a process group of its own, so torchrun must pass the signal on."""
        (torchrun,) = self._processes
        torchrun.terminate()
        with contextlib.suppress(subprocess.TimeoutExpired):
            torchrun.wait(_ENDING_S)
        super().kill()

    def outcome(self):
        path, deadline = self.folder / "outcome.json", time.monotonic() + self.timeout_s + REQUEST_TIMEOUT_S
        while not path.exists() and self._processes[0].poll() is None and time.monotonic() < deadline:
            time.sleep(0.25)
        if not path.exists():
            raise Failed(f"replica 0 {'hangs' if self._processes[0].poll() is None else 'ended with no outcome'}")
        return json.loads(path.read_text())


def stall(torchrun):
    """Replica 1 sleeps for good just before a graph replay, in the middle of replica 0's answer."""
    outcome, case = torchrun.outcome(), torchrun.case
    healthy, tokens, error = outcome["healthy"], outcome["tokens"], outcome["error"]
    if len(healthy) != STREAMED_TOKENS:
        raise Failed(f"before the stall, replica 0 got {healthy}")
    # Each step gives one token. A token of the faulted step could be the right one by chance, so they are counted too.
    if not 0 < len(tokens) < STEPS_BEFORE_A_STALL or tokens != healthy[: len(tokens)]:
        raise Failed(f"with a stall in step {STEPS_BEFORE_A_STALL}, replica 0 got {tokens}; without, {healthy}")
    if not re.match(r"\w*FaultError: .*timed out: rank 1\b", error or ""):
        raise Failed(f"replica 0 got no error that names rank 1 as late, but {error}")
    before, after = torchrun.replies("before"), torchrun.replies("after")
    replays, transports = (after - before)["replays"], [key.split()[1] for key in after if key.startswith("transport ")]
    line = f"{replays} graph replays on {', '.join(transports) or 'no transport'}"
    if transports != [case.transport] or (replays >= case.replicas * (STREAMED_TOKENS - 1)) != case.in_graphs:
        raise Failed(f"not the path that the case names: {line}")
    return f"{line}; replica 1 stalled in step {STEPS_BEFORE_A_STALL}: {len(tokens)} right tokens, then '{error}'"
