"""What holds for all commands: the files that they write, the names that they print, and early refusals."""

import json
import os
import shutil
import stat
from pathlib import Path

import pytest
import torch

import ep_comm
from ep_comm.cli import launching
from ep_comm.cli.verify.real_text import read_text
from ep_comm.testing import RankError, run_ranks
from tests.checkpoints import writers
from tests.cli.running import invoke, invoke_json

RECORDING = Path(__file__).parents[1] / "diff" / "recording_v1"
NAME, AS_TEXT = "a\x1b[2J\nb", r"a\x1b[2J\nb"
TINY = "--virtual --ranks 1 --device cpu --transport naive --format none --hidden 16 --intermediate 16 --tokens 2"
WRITING = {
    "balance": ("balance", RECORDING, "--ranks 2 --slots 3"),
    "diff": ("diff", RECORDING, "--html placement.json"),
    "verify": ("verify", TINY, "--save-inputs placement.json"),
}


@pytest.fixture(autouse=True)
def elsewhere_and_with_no_umask(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    before = os.umask(0)
    yield
    os.umask(before)


def rights(path):
    return stat.S_IMODE(path.stat().st_mode)


@pytest.mark.parametrize("command, mode", [("balance", 0o666), ("diff", 0o600), ("verify", 0o600)])
def test_a_file_is_replaced_only_when_asked_and_activations_stay_private(command, mode):
    file = Path("placement.json")
    file.write_text("mine")
    assert "--force" in invoke_json(*WRITING[command], exit_code=2)["error"]["message"]
    assert file.read_text() == "mine"
    assert invoke(*WRITING[command], "--force").exit_code in (0, 1)
    assert file.read_bytes() != b"mine" and rights(file) == mode and os.listdir() == [file.name]


def test_a_write_that_fails_leaves_the_old_file(monkeypatch):
    def fail(*_):
        raise OSError(28, "No space left on device")

    Path("placement.json").write_text("mine")
    monkeypatch.setattr(os, "replace", fail)
    assert "No space" in invoke_json(*WRITING["balance"], "--force", exit_code=2)["error"]["message"]
    assert {file.read_text() for file in Path().iterdir()} == {"mine"}


def test_a_recording_is_its_owners_alone(tmp_path):
    config = ep_comm.Config(32, 2, 1, 2, torch.float32)
    with ep_comm.connect(config, transport="naive", device="cpu") as comm, ep_comm.record("run"):
        batch = comm.prepare(torch.ones(1, 32), torch.tensor([[1]]), torch.ones(1, 1))
        comm.finalize(batch.activations.values, batch)
    assert {(path.is_dir(), rights(path)) for path in tmp_path.rglob("*")} == {(True, 0o700), (False, 0o600)}


def shows_the_name_as_text(text):
    return AS_TEXT in text and "\x1b[2J" not in text


def test_names_are_shown_as_text():
    model = writers.write(Path(NAME), writers.unquantized(), hidden=16, inner=16)
    assert shows_the_name_as_text(invoke("doctor --model", model.folder).output)
    assert shows_the_name_as_text(invoke("verify", TINY.partition(" --hidden")[0], "--model", model.folder).output)
    model.folder, model.tensors[f"model.layers.0.mlp.experts.{NAME}"] = Path("model"), torch.ones(1)
    assert shows_the_name_as_text(invoke("doctor --model", model.save().folder).output)

    run = shutil.copytree(RECORDING, Path(f"run {NAME}"))
    next(run.glob("*/*.input.*")).write_bytes(b"")
    for words in (
        ("balance", run, "--ranks 2 --slots 3 --experts 4 --out", Path(f"out {NAME}")),
        ("balance", Path(NAME), "--ranks 2 --slots 3"),
        ("diff", run),
    ):
        assert shows_the_name_as_text(invoke(*words).output), words
    assert "\x1b[2J" not in invoke("doctor", Path(NAME)).output


def test_a_failed_rank_shows_names_as_text():
    model = writers.write(Path("model").resolve(), writers.unquantized(), hidden=16, inner=16)
    model.tensors[f"model.layers.0.mlp.experts.0.{NAME}"] = torch.ones(1)
    with pytest.raises(RankError) as caught:
        run_ranks(ep_comm.load_experts, 1, model.save().folder, device="cpu")
    assert shows_the_name_as_text(str(caught.value))


@pytest.mark.parametrize(
    "flags, message",
    [
        ("doctor --tp 2", "--tp needs --model"),
        ("doctor --revision main", "--revision needs --model"),
        ("doctor --max-tokens 8", "--max-tokens needs --model"),
        ("doctor --model model --virtual", "starts no ranks"),
        ("doctor --model model --max-tokens 1000000000", "max_tokens_per_rank"),
        ("doctor --ranks 2 --islands 1000000000", "--islands"),
        ("verify --backend marlin", "unknown backend"),
        ("verify --backend cutlass --device cpu", "can't run on cpu"),
        ("verify --weights int5", "unknown weight format"),
        ("verify --model ./absent", "neither a folder nor a hub id"),
        ("verify --model model --layer 7", "layer 7"),
        ("verify --model model --text absent", "absent can't be read"),
        ("verify --inputs model/config.json", "can't be read as safetensors"),
        ("verify --ranks 3 --tp 2", "must divide"),
        ("verify --intermediate 1000000000000", "would take"),
        ("verify --experts 1000000000", "num_experts"),
        ("verify --force", "--force needs"),
        ("bench --model ./absent", "neither a folder nor a hub id"),
        ("bench --tokens 1000000000", "max_tokens_per_rank"),
        ("bench --repeats 1000000000", "--repeats"),
    ],
)
def test_a_mistake_is_named_before_a_rank_starts(flags, message, monkeypatch):
    writers.write(Path("model"), writers.unquantized(), hidden=16, inner=16)
    monkeypatch.setattr(launching, "World", None)
    monkeypatch.setattr(launching, "run_ranks", None)
    result = invoke(flags, "--json")
    assert result.exit_code == 2 and message in json.loads(result.stdout)["error"]["message"]


@pytest.mark.parametrize("command", ["", "verify", "bench", "diff", "doctor", "balance"])
def test_h_is_help(command):
    result = invoke(command, "-h")
    assert result.exit_code == 0 and "Usage" in result.stdout


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_text_saved_on_windows_is_the_same_text(encoding):
    Path("text").write_bytes("Grüße\r\naus Köln".encode(encoding))
    assert read_text(Path("text")) == "Grüße\naus Köln"
