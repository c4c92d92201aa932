"""Starts all servers at once, and compares the answers of those on ep_comm with stock SGLang's."""

import http.client
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Annotated

import typer

from tests.integrations.sglang_server import installation, trials
from tests.integrations.sglang_server.cases import CASES, REFERENCES
from tests.integrations.sglang_server.server import PORTS, Server
from tests.integrations.vllm_server import answers
from tests.integrations.vllm_server.cases import WIDE_FP8
from tests.integrations.vllm_server.server import Failed


class Check:
    def __init__(self, servers, start_s):
        self._servers, self._start_s = servers, start_s
        self._began, self._answers, self._passed = time.monotonic(), {}, True

    def run(self):
        """Whether all passed. A failure ends only its own server, so one run shows all that is wrong."""
        with ThreadPoolExecutor(len(self._servers)) as pool:
            try:
                list(pool.map(self._serve, self._servers))
            finally:
                for server in self._servers.values():
                    server.kill()
        if REFERENCES.keys() <= self._answers.keys():
            for name in sorted(self._answers.keys() - REFERENCES.keys()):
                try:
                    self._say(name, trials.compare(*(self._answers[key] for key in (name, "stock", "yardstick"))))
                except Failed as failure:
                    self._fail(name, failure)
        return self._passed

    def _serve(self, name):
        with self._servers[name] as server:
            try:
                server.wait_until_up(self._start_s)
                self._say(name, "is up")
                self._answers[name] = answers.ask_one_by_one(server) + answers.ask_at_once(server)
                self._say(name, trials.prove_what_ran(server) if server.case.on_ep_comm else "has answered")
                if server.case.has_dp_attention:
                    self._say(name, trials.stall(server))
            except (Failed, OSError, http.client.HTTPException) as failure:
                self._fail(name, f"{failure!r}\n{server.last_words()}")

    def _say(self, name, line):
        print(f"[{time.monotonic() - self._began:3.0f} s] {name}: {line}", flush=True)

    def _fail(self, name, reason):
        self._passed = False
        self._say(name, f"FAILED: {reason}")


def main(
    names: Annotated[list[str] | None, typer.Argument(help=f"Of {', '.join(CASES)}. By default, the first.")] = None,
    folder: Annotated[Path | None, typer.Option(help="A new folder for the model and the logs.")] = None,
    timeout_s: Annotated[float, typer.Option(help="ep_comm's timeout, which a stalled rank outlasts.")] = 30,
    start_s: Annotated[float, typer.Option(help="How long a server may take to start.")] = 600,
    port: Annotated[int, typer.Option(help=f"The first of {PORTS} ports for each server.")] = 8600,
):
    names = names or list(CASES)[:1]
    if unknown := set(names) - CASES.keys():
        raise typer.BadParameter(f"no such case: {', '.join(sorted(unknown))}")
    folder = (folder or Path(tempfile.mkdtemp(prefix="sglang-server-check-"))).absolute()
    WIDE_FP8.save(folder / "model")
    python_path, source = installation.prepare(folder)
    print(f"ep_comm: {source}\nlogs: {folder}", flush=True)
    cases = {name: CASES[name] for name in names} | REFERENCES
    servers = {
        name: Server(name, case, folder, python_path, port + PORTS * index, timeout_s)
        for index, (name, case) in enumerate(cases.items())
    }
    passed = Check(servers, start_s).run()
    print("PASSED" if passed else "FAILED")
    sys.exit(not passed)


if __name__ == "__main__":
    typer.run(main)
