import contextlib
import json
import os
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Annotated

import typer

from tests.integrations.vllm_server import answers, trials
from tests.integrations.vllm_server.answers import Distance
from tests.integrations.vllm_server.cases import CASES, REFERENCES, stock, yardstick
from tests.integrations.vllm_server.server import Failed, Server


class Check:
    def __init__(self, folder, timeout_s, start_s):
        self._folder, self._timeout_s, self._start_s = folder, timeout_s, start_s
        self._jobs, self._servers, self._printing, self._began = {}, [], threading.Lock(), time.monotonic()
        self._failed = set()

    def run(self, cases, references, jobs, port):
        """Returns the names of the servers that failed."""
        models = {case.model for case in cases.values()}
        # The references go first, because the cases wait for their answers.
        servers = {name: case for name, case in references.items() if case.model in models} | cases
        with ThreadPoolExecutor(jobs) as pool:
            list(pool.map(lambda model: model.save(self._folder / model.name), models))
            try:
                for index, (name, case) in enumerate(servers.items()):
                    self._jobs[name] = pool.submit(self._try, name, case, port + 2 * index, name in cases)
                for job in self._jobs.values():
                    job.result()
            except BaseException:
                pool.shutdown(wait=False, cancel_futures=True)
                for server in self._servers:
                    server.kill()
                raise
        return sorted(self._failed)

    def _say(self, name, line):
        with self._printing:
            print(f"[{time.monotonic() - self._began:3.0f} s] {name}: {line}", flush=True)

    @contextlib.contextmanager
    def _reported(self, name, server=None):
        """Whatever goes wrong with one server, the others go on."""
        try:
            yield
        except Exception as error:
            self._failed.add(name)
            cause = error if isinstance(error, Failed) else repr(error)
            self._say(name, f"FAILED: {cause}{server.last_words() if server else ''}")

    def _try(self, name, case, port, under_test):
        server, got = Server(case, self._folder / case.model.name, self._folder / name, port, self._timeout_s), {}
        diff = None
        with self._reported(name, server), ThreadPoolExecutor(1) as aside, server:
            self._servers.append(server)
            if case.refusal:
                self._say(name, trials.refuse_to_start(server, self._start_s))
                self._say(name, "PASSED")
                return got
            server.wait_until_healthy(self._start_s)
            self._say(name, "started")
            before = server.order("report")
            (server.folder / "record_now").touch()
            got |= {"alone": answers.ask_one_by_one(server), "together": answers.ask_at_once(server)}
            after = server.order("report")
            if name == stock(case.model):
                server.order("lose_an_expert")
                got["spoilt"] = answers.ask_at_once(server)
            (server.folder / "answers.json").write_text(json.dumps(got))
            if under_test:
                with self._reported(name):
                    self._say(name, trials.prove_what_ran(case, before, after))
            if case.recorded:
                diff = aside.submit(trials.diff_recording, server)
            if case.stalled:
                self._say(name, trials.stall(server))
        if under_test and got:
            with self._reported(name):
                self._compare(name, case, got)
            with self._reported(name):
                if diff:
                    self._say(name, diff.result())
        if under_test:
            self._say(name, "FAILED" if name in self._failed else "PASSED")
        return got

    def _compare(self, name, case, got):
        reference, other = (self._jobs[role(case.model)].result() for role in (stock, yardstick))
        if "spoilt" not in reference or not other:
            raise Failed("a stock server gave no answers to compare with")
        expected = reference["alone"] + reference["together"]
        bound = Distance.between(expected, other["alone"] + other["together"])
        control = Distance.between(reference["together"], reference["spoilt"])
        rebatched = Distance.between(reference["alone"], reference["together"][: answers.ALONE])
        self._say(name, f"yardstick, stock against stock on one rank: {bound}")
        self._say(name, f"stock against itself in other batches: {rebatched}")
        self._say(name, f"stock against itself without one expert: {control}")
        for phase in ("alone", "together"):
            self._say(name, f"stock against ep_comm, prompts {phase}: {Distance.between(reference[phase], got[phase])}")
        if control.is_within(bound):
            raise Failed("the bound is so loose that it would pass a lost expert")
        if not Distance.between(expected, got["alone"] + got["together"]).is_within(bound):
            raise Failed(f"further from stock vLLM than {answers.ALLOWANCE:g} times the yardstick")


def main(
    names: Annotated[list[str] | None, typer.Argument(help=f"By default all of: {', '.join(CASES)}.")] = None,
    folder: Annotated[Path | None, typer.Option(help="A new folder for the models, logs and answers.")] = None,
    jobs: Annotated[int, typer.Option(help="Servers at a time.")] = max(1, len(os.sched_getaffinity(0)) // 2),
    port: Annotated[int, typer.Option(help="The first port. Each server takes two.")] = 8100,
    timeout_s: Annotated[float, typer.Option(help="ep_comm's timeout, which a stalled rank outlasts.")] = 30,
    start_s: Annotated[int, typer.Option(help="How long a server may take to start.")] = 600,
):
    """Compare `vllm serve` with and without ep_comm, with all ranks on one GPU, and stall a rank."""
    if unknown := set(names or ()) - set(CASES):
        raise typer.BadParameter(f"no such case: {', '.join(sorted(unknown))}")
    folder = (folder or Path(tempfile.mkdtemp(prefix="vllm-server-check-"))).absolute()
    print(f"Logs: {folder}/NAME/server.log", flush=True)
    cases = {name: CASES[name] for name in names or CASES}
    failed = Check(folder, timeout_s, start_s).run(cases, REFERENCES, jobs, port)
    print(f"Failed: {', '.join(failed)}" if failed else f"All {len(cases)} cases passed.")
    raise typer.Exit(bool(failed))


if __name__ == "__main__":
    typer.run(main)
