"""Files that were cut for tensor parallelism, with no index."""

import pytest
import torch
from safetensors.torch import load_file, save_file

from ep_comm import load_experts
from ep_comm.cli.doctor_model import examine_model
from tests.checkpoints import writers
from tests.checkpoints.test_files import refused
from tests.checkpoints.writers import WRITERS, assert_reassemble

STEM = "model.layers.0.block_sparse_moe.experts.0"


def cut(folder, writer, ranks, inner):
    """As Grok-2 is published: a set of files for each projection, and one of what is not cut."""
    checkpoint = writers.write(folder, writer, inner=inner, experts=2, family="mixtral")
    (folder / "model.safetensors").unlink()
    save_file({"model.norm.weight": torch.ones(128)}, folder / "pytorch_model-00000-TP-common.safetensors")
    for number, module in enumerate(("w1", "w2", "w3"), 1):
        for rank in range(ranks):
            slices = {
                name: tensor.tensor_split(ranks, int(module == "w2"))[rank].contiguous() if tensor.dim() else tensor
                for name, tensor in checkpoint.tensors.items()
                if f".{module}." in name
            }
            save_file(slices, folder / f"pytorch_model-{number:05}-TP-{rank:03}.safetensors")
    return checkpoint


@pytest.mark.parametrize(
    "writer, ranks, inner",
    [("unquantized", 8, 52), ("unquantized", 1, 8), ("fp8_block", 2, 256), ("modelopt_nvfp4", 4, 64)],
)
def test_the_slices_are_joined_and_cut_anew(writer, ranks, inner, tmp_path):
    checkpoint = cut(tmp_path, WRITERS[writer](), ranks, inner)
    for tp_size in (1, 3):
        shards = [load_experts(tmp_path, 0, [1], rank, tp_size, device="cpu") for rank in range(tp_size)]
        assert_reassemble(shards, [real[1:] for real in checkpoint.real])
    assert examine_model(str(tmp_path), None, 2, 2, 8).ok


@pytest.mark.parametrize(
    "lost, phrase", [("*2-TP-001*", "TP-001"), ("*-TP-000*", "TP-000"), ("*-TP-003*", "has slices of shapes")]
)
def test_a_missing_file_is_noticed_by_every_rank(lost, phrase, tmp_path):
    cut(tmp_path, writers.unquantized(), 4, 32)
    for file in tmp_path.glob(lost):
        file.unlink()
    refused(tmp_path, STEM, phrase, tp_rank=2, tp_size=4)


def test_slices_that_make_no_whole_are_refused(tmp_path):
    cut(tmp_path, WRITERS["fp8_tensor"](), 2, 32)
    file = tmp_path / "pytorch_model-00001-TP-001.safetensors"
    save_file(load_file(file) | {f"{STEM}.w1.weight_scale": torch.tensor(3.0)}, file)
    refused(tmp_path, f"{STEM}.w1.weight_scale", "differs between the files of ranks 0 and 1")
    (tmp_path / "old-TP-001.safetensors").write_bytes(file.read_bytes())
    refused(tmp_path, "is in both", "old-TP-001")


def test_slices_that_end_in_a_part_of_a_block_are_refused(tmp_path):
    cut(tmp_path, WRITERS["fp8_block"](), 2, 192)
    refused(tmp_path, "weight_scale_inv", "whole blocks")
