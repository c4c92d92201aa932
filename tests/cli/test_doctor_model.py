"""`doctor --model` against what loading really does."""

import json

import pytest
import torch
from typer.testing import CliRunner

from ep_comm import load_experts
from ep_comm.checkpoints.stored_tensor import StoredTensor
from ep_comm.cli import app
from ep_comm.cli.doctor_model import examine_model
from tests.checkpoints import writers
from tests.checkpoints.test_published import KINDS
from tests.checkpoints.writers import WRITERS, shard_by_expert, write

QUICK = ("gptq_rules", "modelopt_smoothed", "fp8_block")


def size(weights):
    projections = [p for part in weights.parts or [weights] for p in (part.gate, part.up, part.down)]
    return sum(tensor.nbytes for projection in projections for tensor in projection.tensors().values())


@pytest.mark.parametrize(
    "kind", [pytest.param(kind, marks=[] if kind in QUICK else pytest.mark.slow) for kind in WRITERS | KINDS]
)
def test_it_gives_the_format_and_the_size_of_a_real_load_and_reads_no_data(kind, tmp_path, monkeypatch):
    writer = (WRITERS | KINDS)[kind]()
    write(tmp_path, writer, inner=384)
    shares = [load_experts(tmp_path, 0, ids, rank, 2, device="cpu") for ids in ([0, 1], [2, 3]) for rank in range(2)]
    monkeypatch.delattr(StoredTensor, "_fill")
    found = examine_model(str(tmp_path), None, ranks=4, tp=2, max_tokens=16).data
    assert found["loads"] and found["layers"][0]["format"] == writer.format
    assert found["memory"]["experts_bytes"] == max(map(size, shares))


def doctor(*arguments):
    done = CliRunner().invoke(app, ["doctor", *map(str, arguments)])
    return done.exit_code, done.stdout


def test_the_command(tmp_path):
    checkpoint = write(tmp_path, KINDS["one_bf16_expert"]())
    checkpoint.tensors["model.layers.0.self_attn.o_proj.weight"] = torch.zeros(100, 50, dtype=torch.float8_e4m3fn)
    checkpoint.save(shard_by_expert_or_dense)
    code, text = doctor("--model", tmp_path, "--ranks", 2)
    assert code == 0 and "3 in fp8_block; 1 in bf16" in text and "10.0 kB" in text, text
    assert doctor("--model", tmp_path, "--ranks", 4, "--tp", 3)[0] == doctor("--model", tmp_path / "absent")[0] == 2

    damaged = tmp_path / "expert-3.safetensors"
    damaged.write_bytes(damaged.read_bytes()[:-1])
    code, text = doctor("--model", tmp_path, "--json")
    assert code == 1 and not json.loads(text)["loads"] and f"{damaged}: " in json.loads(text)["problems"][0]


def shard_by_expert_or_dense(name):
    return shard_by_expert(name) if ".experts." in name else "dense.safetensors"


def test_it_finds_a_tensor_that_any_one_expert_lacks(tmp_path):
    checkpoint = write(tmp_path, writers.awq())
    del checkpoint.tensors["model.layers.0.mlp.experts.1.down_proj.qzeros"]
    (problem,) = examine_model(str(checkpoint.save().folder), None, ranks=1, tp=1, max_tokens=16).data["problems"]
    assert "experts.1.down_proj.qzeros is missing" in problem
