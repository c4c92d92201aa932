"""Servers load the entry points of whatever is installed, in every process."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

import ep_comm
from ep_comm.integrations import deep_ep

ROOT = Path(__file__).parents[2]
LOAD_THE_PLUGINS = """
import importlib.metadata, pathlib, sys, tomllib

groups = tomllib.loads(pathlib.Path("pyproject.toml").read_text())["project"]["entry-points"]
points = [importlib.metadata.EntryPoint(*point, group) for group in groups for point in groups[group].items()]
assert [point.load()() for point in points] == [None] * len(points) and points
heavy = {"torch", "triton", "numpy", "ep_kernels", "vllm", "sglang", "deep_ep"} & set(sys.modules)
assert not heavy, heavy
"""


def run(program, **variables):
    environment = {name: value for name, value in os.environ.items() if not name.startswith("EP_COMM_")} | variables
    environment["PYTHONPATH"] = os.pathsep.join([str(ROOT / "kernels"), environment.get("PYTHONPATH", "")])
    return subprocess.run([sys.executable, "-c", program], cwd=ROOT, env=environment, capture_output=True, text=True)


def test_the_entry_points_import_nothing_heavy_and_say_nothing():
    result = run(LOAD_THE_PLUGINS, PYTHONWARNINGS="always")
    assert (result.returncode, result.stdout, result.stderr) == (0, "", "")


def test_the_import_alone_starts_a_recording_that_the_environment_asks_for(tmp_path):
    program = "import sys, ep_comm; print(len(sys.modules['ep_comm.comm.observers'].PROCESS_OBSERVERS))"
    result = run(program, EP_COMM_RECORD=str(tmp_path))
    assert result.stdout == "1\n", result.stderr


@pytest.mark.parametrize("module", [ep_comm, deep_ep])
def test_every_public_name_is_listed_and_loads(module):
    assert set(module.__all__) <= set(dir(module))
    assert [name for name in module.__all__ if not hasattr(module, name)] == []
    assert not hasattr(module, "conect")
