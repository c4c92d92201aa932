import json
import shutil
from pathlib import Path

import pytest
import safetensors.torch
import torch

import ep_comm
from ep_comm.testing import virtual_ranks
from tests.cli.running import invoke, invoke_json

VERSION_1 = Path(__file__).parents[1] / "diff" / "recording_v1"


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="module")
def recording(tmp_path_factory):
    """Two steps of two ranks. Layer 3 crowds expert 0, and layer 7 is even."""
    picks = {3: [[0, 1], [0, 2], [0, 3], [0, -1]], 7: [[0, 1], [2, 3]]}

    def steps(comm):
        for layer, ids in 2 * list(picks.items()):
            batch = comm.prepare(torch.ones(len(ids), 32), torch.tensor(ids), torch.ones(len(ids), 2), tag=layer)
            comm.finalize(batch.activations.values, batch)

    folder = tmp_path_factory.mktemp("run")
    config = ep_comm.Config(32, 4, 2, 4, torch.float32, placement="round_robin")
    with virtual_ranks(config, 2, "all_to_all", device="cpu") as ranks, ep_comm.record(folder):
        ranks.run(steps)
    return folder


def test_each_layer_gets_its_own_table(recording):
    crowded, even = invoke_json("balance", recording, "--ranks 2 --slots 3")["layers"]
    assert (crowded["layer"], crowded["load"], even["layer"], even["load"]) == (3, [16, 4, 4, 4], 7, [4] * 4)
    assert crowded["now"] == {"imbalance": 20 / 14, "rank_load": [20, 8], "placement": "recorded"}
    assert crowded["planned"] == {"imbalance": 1, "rank_load": [14, 14], "moved": 2}
    assert json.loads(Path("placement.json").read_text()) == {"3": crowded["table"], "7": even["table"]}


def test_the_load_is_drawn_by_rank_and_layer(recording):
    lines = invoke("balance", recording, "--ranks 2 --slots 3 --out tables.json").stdout.splitlines()
    assert lines[1].split() == ["3", "28", "1.43", "▆▃", "1.00", "▅▅", "2"]
    assert "tables.json" in lines[-1] and Path("tables.json").exists()


def test_another_number_of_ranks_is_compared_with_the_linear_placement(recording):
    report = invoke_json("balance", recording, "--ranks 4 --slots 2 --island-size 2")
    crowded = report["layers"][0]
    assert crowded["now"] == {"imbalance": 16 / 7, "rank_load": [16, 4, 4, 4], "placement": "linear"}
    assert crowded["planned"]["imbalance"] < 1.15 and "linear" in report["notes"][0]


def test_a_version_1_recording_is_counted_whole():
    report = invoke_json("balance", VERSION_1, "--ranks 2 --slots 3")
    assert [layer["layer"] for layer in report["layers"]] == [0, 1, 2] and not report["notes"]
    for layer in report["layers"]:
        inputs = VERSION_1.glob(f"*/layer00{layer['layer']}*.input.*")
        ids = torch.cat([safetensors.torch.load_file(path)["topk_ids"] for path in inputs])
        assert layer["load"] == [int((ids == expert).sum()) for expert in range(len(layer["load"]))]


def test_a_damaged_file_is_named_and_the_rest_counts(recording, tmp_path):
    copy = shutil.copytree(recording, tmp_path / "copy")
    damaged = next(copy.glob("step000001/layer003*rank1.input*"))
    damaged.write_bytes(b"cut short")
    report = invoke_json("balance", copy, "--ranks 2 --slots 3")
    assert report["layers"][0]["load"] == [12, 3, 3, 3] and damaged.name in report["notes"][0]


def test_mistakes_are_named_and_write_nothing(recording, tmp_path):
    for arguments, phrase in [
        ((recording, "--ranks 2 --slots 1"), "can't hold 4 experts"),
        ((recording, "--ranks 0 --slots 4"), "ranks"),
        ((recording, "--ranks 2 --slots 2 --island-size 0"), "--island-size"),
        ((recording, "--ranks 2 --slots 2 --out absent/tables.json"), "can't write"),
        ((tmp_path, "--ranks 2 --slots 2"), "not a folder that ep_comm.record wrote"),
    ]:
        assert phrase in invoke_json("balance", *arguments, exit_code=2)["error"]["message"]
    assert not list(tmp_path.iterdir())


def test_the_experts_of_a_rank_that_left_no_file_get_a_place(tmp_path):
    def step(comm):
        batch = comm.prepare(torch.ones(1, 32), torch.tensor([[0, 1]]), torch.ones(1, 2), tag=0)
        comm.finalize(batch.activations.values, batch)

    config = ep_comm.Config(32, 6, 2, 4, torch.float32)
    with virtual_ranks(config, 2, "all_to_all", device="cpu") as ranks, ep_comm.record(tmp_path / "run"):
        ranks.run(step)
    for file in tmp_path.glob("run/*/*.rank1.*"):
        file.unlink()
    (layer,) = invoke_json("balance run --ranks 2 --slots 3")["layers"]
    assert layer["load"] == [1, 1, 0, 0, 0, 0] and sorted(sum(layer["table"], [])) == list(range(6))
    assert layer["now"]["placement"] == "recorded"
    refusal = invoke_json("balance run --ranks 2 --slots 3 --force --experts 7", exit_code=2)
    assert "has 6" in refusal["error"]["message"]


def test_an_old_recording_that_lacks_a_rank_needs_the_number_of_experts(tmp_path):
    shutil.copytree(VERSION_1, tmp_path / "run", ignore=shutil.ignore_patterns("*.rank1.*"))
    assert "--experts" in invoke_json("balance run --ranks 2 --slots 3", exit_code=2)["error"]["message"]
    for layer in invoke_json("balance run --ranks 2 --slots 3 --experts 6")["layers"]:
        assert sorted(sum(layer["table"], [])) == list(range(6))
