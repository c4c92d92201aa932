"""The installed product, away from the checkout."""

import json
import os
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

import ep_comm

ROOT = Path(__file__).parents[1]
needs_git = pytest.mark.skipif(not (ROOT / ".git").exists(), reason="not a git checkout")


def run(*command, **options):
    result = subprocess.run([sys.executable, *map(str, command)], capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@needs_git
def test_a_wheel_built_from_the_git_url_runs_verify(tmp_path):
    run("-m", "pip", "wheel", "--no-deps", "--wheel-dir", tmp_path, f"git+{ROOT.as_uri()}")
    [wheel] = tmp_path.glob(f"ep_comm-{ep_comm.__version__}-py3-none-any.whl")
    packed = {name for name in zipfile.ZipFile(wheel).namelist() if name.endswith(".py")}
    tracked = subprocess.check_output(["git", "ls-tree", "-r", "--name-only", "HEAD", "ep_comm", "kernels"], cwd=ROOT)
    assert packed == {name.removeprefix("kernels/") for name in tracked.decode().split() if name.endswith(".py")}

    site = tmp_path / "site"
    run("-m", "pip", "install", "--no-deps", "--no-compile", "--target", site, wheel)
    outside = {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": str(site)}}
    probe = "import sys, ep_comm, ep_kernels; print(ep_comm.__file__, ep_kernels.__file__, *sys.modules)"
    first, second, *imported = run("-c", probe, **outside).split()
    assert Path(first).is_relative_to(site) and Path(second).is_relative_to(site)
    assert not {"transformers", "vllm", "flashinfer", "mpi4py", "pytest"} & set(imported)
    flags = "--transport one_sided --format mxfp8_swizzled --device cpu --json".split()
    assert json.loads(run(site / "bin" / "ep-comm", "verify", *flags, **outside))["ok"]


@pytest.mark.slow
def test_the_survivors_example():
    output = run(ROOT / "examples" / "survivors.py")
    assert output.count("timed out: rank 0 ") == output.count("ranks [1, 2, 3] are left") == 3
    assert output.count("the output is as before") == 3
