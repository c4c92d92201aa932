"""compressed-tensors' `transform_config`, as SpinQuant and QuIP write it."""

import pytest
import torch

from ep_comm import CheckpointError, load_experts
from ep_comm.checkpoints.dense import read_dense
from ep_comm.checkpoints.loader import Checkpoint
from ep_comm.data.model.folder import Folder
from tests.checkpoints import writers
from tests.checkpoints.test_files import refused

FOLDED = [
    {"targets": ["Linear"], "location": "weight_input", "inverse": True},
    {"targets": "Linear", "location": "weight_output"},
]


def transformed(folder, step, writer=None):
    checkpoint = writers.write(folder, writer or writers.compressed("W4A16"), inner=128, experts=1, family="mixtral")
    groups = {"R1": {"type": "hadamard", "apply": FOLDED}, "R4": {"type": "hadamard", "apply": [step] if step else []}}
    settings = checkpoint.config["quantization_config"] or {"quant_method": "compressed-tensors"}
    checkpoint.config["quantization_config"] = settings | {"transform_config": {"config_groups": groups}}
    return checkpoint.save()


@pytest.mark.parametrize(
    "step",
    [
        None,
        {"targets": ["re:.*self_attn$"], "location": "q_attn"},
        {"targets": ["re:.*o_proj$", "model.layers.1.mlp.down_proj"], "location": "input"},
        {"targets": ["Linear"], "ignore": ["re:.*experts.*"], "location": "output"},
    ],
)
def test_only_a_transform_of_the_experts_at_run_time_matters(step, tmp_path):
    checkpoint = transformed(tmp_path, step)
    shards = [load_experts(tmp_path, 0, None, rank, 3, device="cpu") for rank in range(3)]
    for axis, parts, real in zip(
        (1, 1, 2), zip(*(s.dequantize() for s in shards), strict=True), checkpoint.real, strict=True
    ):
        assert torch.equal(torch.cat(parts, axis), real)
    if step:  # the rest of the model would be wrong
        with pytest.raises(CheckpointError, match="at run time"):
            read_dense(Checkpoint(Folder(tmp_path)), {}, torch.bfloat16)


@pytest.mark.parametrize(
    "target",
    ["Linear", "MixtralMLP", "re:.*w2$", "re:.*down_proj$", "re:.*mlp$", "model.layers.0.mlp.experts.0.up_proj"],
)
def test_a_transform_of_the_experts_at_run_time_is_refused_even_for_floats(target, tmp_path):
    transformed(tmp_path, {"targets": [target], "location": "input"}, writers.unquantized())
    refused(tmp_path, "transform_config.config_groups.R4", "at run time")
