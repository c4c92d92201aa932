"""Ways to run the command: in this process, and as real processes under a launcher."""

import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
from pathlib import Path

from typer.testing import CliRunner

from ep_comm.cli import app

ROOT = Path(__file__).parents[2]


def invoke(*words):
    """Strings are split at spaces, and paths are kept whole."""
    arguments = [part for word in words for part in (word.split() if isinstance(word, str) else [str(word)])]
    return CliRunner().invoke(app, arguments, catch_exceptions=False)


def invoke_json(*words, exit_code=0):
    result = invoke(*words, "--json")
    assert result.exit_code == exit_code, result.output
    return json.loads(result.stdout)


def free_port(among=(0,)):
    for port in among:
        with socket.socket() as probe, contextlib.suppress(OSError):
            probe.bind(("127.0.0.1", port))
            return probe.getsockname()[1]
    raise OSError("no free port")


def start(command, **variables):
    paths = [str(ROOT), str(ROOT / "kernels"), *filter(None, [os.environ.get("PYTHONPATH")])]
    defaults = {"PYTHON": sys.executable, "PYTHONPATH": os.pathsep.join(paths), "GLOO_SOCKET_IFNAME": "lo"}
    defaults |= {"OMP_NUM_THREADS": "1", "OMPI_ALLOW_RUN_AS_ROOT": "1", "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1"}
    environment = os.environ | defaults | {name: str(value) for name, value in variables.items()}
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    return subprocess.Popen(list(map(str, command)), env=environment, text=True, start_new_session=True, **pipes)


def finish(*processes, timeout_s=400):
    """The outcome of each. Launchers pass SIGTERM on to their ranks, so nothing is left running."""
    try:
        outputs = [process.communicate(timeout=timeout_s) for process in processes]
    finally:
        for process in processes:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGTERM)
    return [
        subprocess.CompletedProcess(process.args, process.returncode, *output)
        for process, output in zip(processes, outputs, strict=True)
    ]


def run_script(name, arguments, **variables):
    return finish(start(["bash", ROOT / "launch" / name, *arguments.split()], **variables))[0]


def report_of(outcome):
    assert outcome.returncode == 0, outcome.stderr[-6000:] + outcome.stdout[-6000:]
    return json.loads(outcome.stdout)


def passed(report):
    return [(case["transport"], case["format"]) for case in report["cases"] if case["ok"]]
