import contextlib
import importlib.util
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Annotated

import typer

from tests.integrations.recording_check import judging, servers
from tests.integrations.sglang_server.server import PORTS
from tests.integrations.vllm_server.answers import PROMPTS
from tests.integrations.vllm_server.server import Failed

NEW_TOKENS, TIMED_TOKENS, QUIET_S = 5, 24, 1.0
BATCH = sorted((prompt for prompt in PROMPTS if 3 <= len(prompt) <= 25), key=len, reverse=True)[:8]


class Check:
    """One server, from its start to the verdicts on its recording."""

    def __init__(self, name, case, folder, port):
        self._name, self._case, self._folder, self._recording = name, case, folder, folder / "recording"
        self._server, self._began, self._seen = servers.server_for(case, folder, port), time.monotonic(), set()
        self.has_passed = True

    def run(self, start_s):
        parts = {}
        try:
            with self._server:
                servers.wait_until_up(self._server, start_s)
                self._serve(parts)
        except Exception as error:
            self._fail(f"{error!r}\n{self._server.last_words()}")
        # The GPU is free by now.
        for fault, steps in parts.items():
            part, model = judging.part_of(self._recording, steps, fault), self._folder / "model"
            try:
                if fault == "none":
                    self._say(f"healthy: {judging.judge_healthy(part, model)}")
                else:
                    self._say(f"{fault}: {judging.judge_faulty(part, model, fault, self._case.experts_per_rank)}")
            except Exception as error:
                self._fail(f"{fault}: {error if isinstance(error, Failed) else repr(error)}")
        self._say("PASSED" if self.has_passed else "FAILED")
        return self.has_passed

    def stop(self):
        with contextlib.suppress(AttributeError):  # It may not have started.
            self._server.kill()

    def _serve(self, parts):
        log = servers.log_of(self._server)
        if log.count("ep_comm records this rank's") < 2 or "ep_comm.record:" in log or "can't record" in log:
            self._fail("the log doesn't say that both ranks are recorded in full")
        self._timed()  # The first request compiles kernels.
        before, waiting_s = self._timed()
        if judging.steps_of(self._recording):
            self._fail("steps were recorded before the start file existed")
        (self._folder / "start").touch()
        after, recording_s = self._timed()
        self._say(
            f"ms a token: {1e3 * waiting_s:.2f} before the start file, and {1e3 * recording_s:.2f} while recording"
        )
        if before != after:
            self._fail("the same request got other log-probabilities while it was recorded")
        for fault in ("none", *self._case.faults):
            (self._folder / "next").write_text(fault)
            (self._folder / "next").rename(self._folder / "fault")
            self._server.complete(BATCH, NEW_TOKENS, 1)
            parts[fault] = self._new_steps()

    def _timed(self):
        began = time.perf_counter()
        answer = self._server.complete(BATCH[:1], TIMED_TOKENS, 1)
        return answer, (time.perf_counter() - began) / TIMED_TOKENS

    def _new_steps(self):
        """Idle replicas go on stepping for a while after the last answer."""
        files = None
        while files != (files := sorted(self._recording.glob("step*/*"))):
            time.sleep(QUIET_S)
        new = judging.steps_of(self._recording) - self._seen
        self._seen |= new
        return new

    def _say(self, line):
        print(f"[{time.monotonic() - self._began:3.0f} s] {self._name}: {line}", flush=True)

    def _fail(self, reason):
        self.has_passed = False
        self._say(f"FAILED: {reason}")


def main(
    names: Annotated[
        list[str] | None,
        typer.Argument(help=f"Of {', '.join(servers.CASES)}. By default, all whose server is installed."),
    ] = None,
    folder: Annotated[Path | None, typer.Option(help="A new folder for the models, logs and recordings.")] = None,
    jobs: Annotated[int, typer.Option(help="Servers at a time. With more than 1, ignore the times.")] = 4,
    port: Annotated[int, typer.Option(help=f"The first of {PORTS} ports for each server.")] = 9100,
    start_s: Annotated[int, typer.Option(help="How long a server may take to start.")] = 600,
):
    """Record stock servers with graphs on, plant faults in their code, and expect `ep-comm diff` to name each."""
    names = names or [name for name, case in servers.CASES.items() if importlib.util.find_spec(case.server)]
    if not names or (unknown := set(names) - servers.CASES.keys()):
        raise typer.BadParameter(f"no such case: {', '.join(sorted(unknown))}" if names else "no server is installed")
    folder = (folder or Path(tempfile.mkdtemp(prefix="recording-check-"))).absolute()
    print(f"Logs and recordings: {folder}/NAME", flush=True)
    checks = [Check(name, servers.CASES[name], folder / name, port + PORTS * i) for i, name in enumerate(names)]
    with ThreadPoolExecutor(jobs) as pool:
        try:
            passed = list(pool.map(lambda check: check.run(start_s), checks))
        except BaseException:
            pool.shutdown(wait=False, cancel_futures=True)
            for check in checks:
                check.stop()
            raise
    failed = [name for name, has_passed in zip(names, passed, strict=True) if not has_passed]
    print(f"Failed: {', '.join(failed)}" if failed else f"All {len(names)} cases passed.")
    raise typer.Exit(bool(failed))


if __name__ == "__main__":
    typer.run(main)
