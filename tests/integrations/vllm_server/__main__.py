import contextlib
import fnmatch
import json
import os
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Annotated

import typer

from tests.integrations.vllm_server import answers, offline, recoveries, trials
from tests.integrations.vllm_server.answers import Distance
from tests.integrations.vllm_server.cases import CASES, REFERENCES, on_the_cpu, stock, yardstick
from tests.integrations.vllm_server.reference import Reference
from tests.integrations.vllm_server.server import Failed, Server


class Check:
    def __init__(self, folder, timeout_s, start_s):
        self._folder, self._timeout_s, self._start_s = folder, timeout_s, start_s
        self._jobs, self._servers, self._printing, self._began = {}, [], threading.Lock(), time.monotonic()
        self._failed, self._references, self._following = set(), {}, threading.Lock()

    def run(self, cases, references, jobs, port):
        """Returns the names of the servers that failed."""
        models = {case.model for case in cases.values()}
        compared = {case.model for case in cases.values() if not case.offline}
        # The references go first, because the cases wait for their answers.
        servers = {name: case for name, case in references.items() if case.model in compared} | cases
        with ThreadPoolExecutor(jobs) as pool:
            list(pool.map(self._save, models))
            try:
                for index, (name, case) in enumerate(servers.items()):
                    self._jobs[name] = pool.submit(self._try, name, case, port + 4 * index, name in cases)
                for job in self._jobs.values():
                    job.result()
            except BaseException:
                pool.shutdown(wait=False, cancel_futures=True)
                for server in self._servers:
                    server.kill()
                raise
        return sorted(self._failed)

    def _save(self, model):
        with self._reported(model.name):
            model.save(self._folder / model.name)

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
        kind = offline.Torchrun if case.offline else Server
        server, got = kind(case, self._folder / case.model.name, self._folder / name, port, self._timeout_s), {}
        diff = None
        with self._reported(name, server), ThreadPoolExecutor(1) as aside, server:
            self._servers.append(server)
            if case.refusal:
                self._say(name, trials.refuse_to_start(server, self._start_s))
                self._say(name, "PASSED")
                return got
            server.wait_until_healthy(self._start_s)
            self._say(name, "started")
            if case.offline:
                self._say(name, offline.stall(server))
                self._say(name, "PASSED")
                return got
            if "--load-format dummy" in case.flags:
                server.order("reload")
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
                    if case.is_whole:
                        self._say(name, trials.prove_the_whole_layer(case, before, after))
            if case.recorded:
                diff = aside.submit(trials.diff_recording, server)
            if case.sleeps:
                self._say(name, recoveries.sleep(server, got["alone"]))
            if case.recovery:
                self._say(name, recoveries.recover(server, got["alone"]))
            if case.stalled:
                self._say(name, trials.stall(server))
        if under_test and got:
            with self._reported(name):
                (self._compare_with_fp32 if case.is_whole else self._compare)(name, case, got)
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

    def _compare_with_fp32(self, name, case, got):
        given, model = got["alone"] + got["together"], case.model
        # transformers changes torch's defaults while it loads.
        with self._following:
            if model not in self._references:
                self._references[model] = Reference(model, self._folder / f"{model.name}_unquantized")
            prompts = answers.PROMPTS[: answers.ALONE] + answers.PROMPTS
            expected, rounded, spoilt = self._references[model].follow(prompts, given)
        bound, control = Distance.between(expected, rounded), Distance.between(expected, spoilt)
        new_tokens = [{key: values[-answers.NEW_TOKENS :] for key, values in answer.items()} for answer in expected]
        ours = Distance.between(new_tokens, given)
        self._say(name, f"yardstick, transformers in fp32 against itself in the server's precision: {bound}")
        self._say(name, f"fp32 against itself without one expert: {control}")
        self._say(name, f"fp32 against ep_comm: {ours}")
        if control.is_within(bound):
            raise Failed("the bound is so loose that it would pass a lost expert")
        if not ours.is_within(bound):
            raise Failed(f"further from fp32 than {answers.ALLOWANCE:g} times the yardstick")
        if "VLLM_BATCH_INVARIANT" in case.environment and got["alone"] != got["together"][: answers.ALONE]:
            raise Failed("a prompt's answer depends on its batch")


def main(
    names: Annotated[
        list[str] | None, typer.Argument(help=f"Names or patterns. By default all of: {', '.join(CASES)}.")
    ] = None,
    folder: Annotated[Path | None, typer.Option(help="A new folder for the models, logs and answers.")] = None,
    jobs: Annotated[int, typer.Option(help="Servers at a time.")] = max(1, len(os.sched_getaffinity(0)) // 2),
    port: Annotated[int, typer.Option(help="The first port. Each server takes up to four.")] = 8100,
    timeout_s: Annotated[float, typer.Option(help="ep_comm's timeout, which a stalled rank outlasts.")] = 30,
    start_s: Annotated[int, typer.Option(help="How long a server may take to start.")] = 600,
    cpu: Annotated[bool, typer.Option("--cpu", help="Run the whole layer's cases with no GPU.")] = False,
):
    """Compare `vllm serve` with and without ep_comm, with all ranks on one GPU, and stall a rank."""
    known = {name: on_the_cpu(case) for name, case in CASES.items() if case.is_whole} if cpu else CASES
    if unknown := [name for name in names or () if not fnmatch.filter(known, name)]:
        raise typer.BadParameter(f"no such case: {', '.join(sorted(unknown))}")
    folder = (folder or Path(tempfile.mkdtemp(prefix="vllm-server-check-"))).absolute()
    print(f"Logs: {folder}/NAME/server.log", flush=True)
    cases = {name: known[name] for pattern in names or "*" for name in fnmatch.filter(known, pattern)}
    failed = Check(folder, timeout_s, start_s).run(cases, REFERENCES, jobs, port)
    print(f"Failed: {', '.join(failed)}" if failed else f"All {len(cases)} cases passed.")
    raise typer.Exit(bool(failed))


if __name__ == "__main__":
    typer.run(main)
