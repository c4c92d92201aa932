import json
import os
import shutil
import subprocess
import sys
from html.parser import HTMLParser
from pathlib import Path

import pytest
from typer.testing import CliRunner

import ep_comm
from ep_comm.cli import app
from tests.diff import runs
from tests.diff.runs import Run
from tests.diff.test_faults import swapping_gate_and_up

EXAMPLE = Path(__file__).parents[2] / "examples" / "unswizzled_scales.py"
HOSTILE = """"'><img src=x onerror=alert(1)><script>alert(1)<script>[bold]&amp;"""


def diff(*arguments):
    return CliRunner().invoke(app, ["diff", *map(str, arguments)])


@pytest.fixture(scope="module")
def swapped(tmp_path_factory):
    return Run(experts=swapping_gate_and_up).in_threads(tmp_path_factory.mktemp("swapped"))


def test_the_example_is_recorded_through_the_environment_and_diagnosed(tmp_path):
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2", "--standalone"]
    environment = os.environ | {"EP_COMM_RECORD": str(tmp_path), "CUDA_VISIBLE_DEVICES": "", "GLOO_SOCKET_IFNAME": "lo"}
    subprocess.run([*command, "--local-addr", "127.0.0.1", EXAMPLE], env=environment, check=True, timeout=300)
    result = diff(tmp_path)
    assert result.exit_code == 1
    assert "First divergence: step 0, layer 0, stage received, rank 0" in result.stdout
    assert "Cause: The scales were left row-major, but the experts expect them swizzled" in result.stdout


def test_the_model_reveals_what_one_run_cannot(swapped, tmp_path):
    without = diff(swapped)
    assert without.exit_code == 0 and "arithmetic was not checked" in without.stdout
    result = diff(swapped, "--model", runs.write_checkpoint(tmp_path / "model"), "--json")
    report = json.loads(result.stdout)
    assert result.exit_code == 1 and not report["ok"] and report["finding_count"] == 1
    assert [report["first"][key] for key in ("step", "layer", "rank", "cause")] == [*runs.FAULTY, "gate_up_swapped"]


def test_two_runs(swapped, tmp_path):
    good = Run("mxfp8", "naive", counts=(12, 12)).in_threads(tmp_path)
    assert diff(good, good).exit_code == 0
    assert "no divergence, bit for bit" in diff(good, good, "--exact").stdout
    result = diff(good, swapped)
    assert result.exit_code == 1 and "step 1, layer 1, stage experts, rank 1" in result.stdout


def test_damage_fails_the_command_and_a_bad_argument_stops_it(swapped, tmp_path):
    folder = shutil.copytree(swapped, tmp_path / "run")
    next(folder.glob("step*/*output*")).write_bytes(b"")
    result = diff(folder)
    assert result.exit_code == 1 and "no divergence in what could be read" in result.stdout
    for arguments in (
        [tmp_path / "absent"],
        [swapped, "--html", tmp_path / "no" / "page"],
        [swapped, "--tolerance", 2],
    ):
        result = diff(*arguments, "--json")
        assert result.exit_code == 2 and json.loads(result.stdout)["error"]["type"] == "ArgumentError"


class Page(HTMLParser):
    def __init__(self, source):
        super().__init__()
        self.elements, self.text = [], ""
        self.feed(source)

    def handle_starttag(self, tag, attributes):
        self.elements.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data


@pytest.fixture(scope="module")
def hostile(tmp_path_factory):
    folder = tmp_path_factory.mktemp("hostile") / f"run {HOSTILE}"
    with ep_comm.connect(Run().make_config(), device="cpu") as comm, ep_comm.record(folder, expects="mxfp8_swizzled"):
        batch = comm.prepare(*runs.inputs(0, 0, 0, 9), "mxfp8", tag=f"tag {HOSTILE}\x1b[2J\n")
        comm.finalize(batch.expert_output.zero_(), batch)
    (folder / "step000000" / f"stray {HOSTILE}").touch()
    return diff(folder, folder, "--html", folder.parent / "page.html"), folder.parent / "page.html"


def assert_all_is_text(source):
    page = Page(source)
    assert all(f"{kind} {HOSTILE}" in page.text for kind in ("run", "tag", "stray"))
    assert not {tag for tag, _ in page.elements} & {"img", "script", "link", "iframe", "a"}
    assert not any(name.startswith("on") or name in ("src", "href") for _, names in page.elements for name in names)
    assert [names["id"] for _, names in page.elements if "id" in names] == ["heat", "errors", "findings"]
    assert sum(tag == "rect" for tag, _ in page.elements) == 9 * 128


def test_tags_and_file_names_stay_text(hostile):
    result, page = hostile
    assert f"tag {HOSTILE}\\x1b[2J\\n" in result.stdout and "\x1b" not in result.stdout
    assert_all_is_text(page.read_text())


@pytest.mark.slow
def test_they_stay_text_in_chromium(hostile, tmp_path):
    browser = shutil.which("chromium") or pytest.skip("needs chromium on PATH")
    flags = ["--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-background-networking"]
    flags += ["--disable-component-update", "--disable-sync", f"--user-data-dir={tmp_path}"]
    flags += ["--no-sandbox"] * (os.geteuid() == 0)
    shown = subprocess.run([browser, *flags, "--dump-dom", hostile[1].as_uri()], capture_output=True, timeout=120)
    assert_all_is_text(shown.stdout.decode())
