"""A tensor under a layer's experts is read, is known to change nothing, or is refused by name."""

import pytest
import torch
from safetensors.torch import load_file, save_file

from ep_comm import load_experts
from tests.checkpoints import writers
from tests.checkpoints.test_files import refused
from tests.checkpoints.writers import WRITERS, assert_reassemble, shard_by_expert, write

BLOCK = "model.layers.0.mlp"


def stacked(folder, *modules):
    checkpoint = write(folder, writers.unquantized(), hidden=32, inner=48, experts=2)
    gate, up, down = (real.bfloat16() for real in checkpoint.real)
    checkpoint.tensors = {f"{BLOCK}.{modules[0]}": torch.cat([gate, up], 1), f"{BLOCK}.{modules[1]}": down}
    return checkpoint


@pytest.mark.parametrize(
    "name, shape",
    [
        ("experts.output_norm.weight", [32]),
        ("experts.act_fn.alpha_p", []),
        ("experts.shared_basis.weight", [4, 32]),
        ("experts.down_proj_gain", [2]),
        ("experts.down_proj_global_scale", [2]),
        ("experts.down_proj.lora_A.weight", [4, 48]),
    ],
)
@pytest.mark.parametrize("experts", [None, []])
def test_beside_stacked_experts(name, shape, experts, tmp_path):
    checkpoint = stacked(tmp_path, "experts.gate_up_proj", "experts.down_proj")
    checkpoint.tensors[f"{BLOCK}.{name}"] = torch.ones(shape)
    refused(checkpoint.save().folder, f"{BLOCK}.{name}", "not supported", experts=experts)


def test_beside_experts_that_have_no_module_of_their_own(tmp_path):
    checkpoint = stacked(tmp_path, "input_linear.weight", "output_linear.weight")
    checkpoint.tensors[f"{BLOCK}.router.layer.weight"] = torch.ones(2, 32)
    assert_reassemble([load_experts(checkpoint.save().folder, device="cpu")], checkpoint.real)
    checkpoint.tensors[f"{BLOCK}.output_norm.weight"] = torch.ones(32)
    refused(checkpoint.save().folder, f"{BLOCK}.output_norm.weight")


@pytest.mark.parametrize(
    "writer, suffix, shape",
    [
        ("unquantized", "alpha", []),
        ("unquantized", "weight_scale_2", []),
        ("fp8_block", "weight_scale", [1, 1]),
        ("fp8_tensor", "weight_zero_point", []),
        ("awq", "g_idx", [128]),
        ("modelopt_nvfp4", "weight_global_scale", []),
    ],
)
def test_a_tensor_that_only_another_convention_would_read(writer, suffix, shape, tmp_path):
    checkpoint = write(tmp_path, WRITERS[writer](), inner=128, experts=2)
    checkpoint.tensors[name := f"{BLOCK}.experts.1.up_proj.{suffix}"] = torch.full(shape, 2.0)
    refused(checkpoint.save().folder, name, "not supported")


@pytest.mark.parametrize("name", ["01.up_proj.weight", "1.up_proj.weight\n2"])
def test_a_name_that_is_nearly_a_weights(name, tmp_path):
    checkpoint = write(tmp_path, writers.unquantized(), hidden=16, inner=16)
    checkpoint.tensors[f"{BLOCK}.experts.{name}"] = torch.ones(16, 16)
    refused(checkpoint.save().folder, repr(name)[1:-1], "not supported")


def test_a_tensor_that_a_shard_holds_and_the_index_leaves_out(tmp_path):
    file = write(tmp_path, writers.unquantized(), hidden=32, inner=48).save(shard_by_expert).folder
    file /= "expert-1.safetensors"
    save_file(load_file(file) | {f"{BLOCK}.experts.1.up_proj.bias": torch.ones(48)}, file)
    refused(tmp_path, file, "experts.1.up_proj.bias", "index")


def test_what_changes_no_weight_is_left_alone(tmp_path):
    checkpoint = write(tmp_path, WRITERS["fp8_tensor"](), hidden=32, inner=32, experts=2)
    for name in ("e_score_correction_bias", "shared_experts.up_proj.weight", "1.up_proj.output_scale"):
        checkpoint.tensors[f"{BLOCK}.experts.{name}"] = torch.ones(2)
    checkpoint.tensors[f"{BLOCK}.experts.1.up_proj.weight_zero_point"] = torch.zeros(1).to(torch.float8_e4m3fn)
    assert_reassemble([load_experts(checkpoint.save().folder, device="cpu")], checkpoint.real)
