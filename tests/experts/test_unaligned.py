"""Shapes that end inside a tile. Run these under compute-sanitizer with PYTORCH_NO_CUDA_MEMORY_CACHING=1."""

import dataclasses

import pytest
import torch

from benchmarks.random_experts import GPT_OSS, WeightFormat, random_weights
from ep_comm import Quantized
from ep_kernels.experts import tile_choice
from ep_kernels.experts.tilings import Tiling
from tests.experts.checks import assert_matches
from tests.experts.generators import random_batch


@pytest.mark.parametrize(("inputs", "depth", "group"), [(96, 64, 32), (48, 32, 8), (48, 128, 16)])
def test_int4_ends_inside_the_last_tile(monkeypatch, device, inputs, depth, group):
    monkeypatch.setattr(tile_choice, "choose", lambda *_: Tiling(16, 128, depth))
    weights = random_weights(WeightFormat("int4", (1, group), "own", zeros=True), 1, inputs, inputs, device=device)
    assert_matches(weights, random_batch(weights))


@pytest.mark.parametrize(
    ("where", "rows"), [("cpu", 5), *(pytest.param("cuda", rows, marks=pytest.mark.gpu) for rows in (5, 300))]
)
def test_an_mxfp4_shard_that_is_no_multiple_of_64(where, rows):
    weights = random_weights("mxfp4", 1, 2880, 96, device=where, activation=GPT_OSS, bias=True)
    assert_matches(weights, random_batch(weights, rows, format="mxfp8_swizzled"))


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("format", "hidden", "intermediate", "rows"),
    [
        ("float", 101, 37, 200),
        ("fp8_block", 300, 130, 200),
        ("fp8_channel", 144, 48, 3),
        ("nvfp4", 304, 80, 200),
        ("int8_zeros", 200, 72, 40),
        ("int4_act_order", 96, 160, 40),
    ],
)
def test_odd_sizes(format, hidden, intermediate, rows):
    weights = random_weights(format, 3, hidden, intermediate, device="cuda", bias=True)
    assert_matches(weights, random_batch(weights, rows, 3, weights.format))


def test_tensors_that_start_anywhere(device):
    def shifted(tensor):
        return torch.cat((tensor.new_zeros(1), tensor.flatten()))[1:].view(tensor.shape)

    weights = random_weights(experts=2, device=device)
    batch = random_batch(weights)
    fields = {name: shifted(getattr(batch, name)) for name in ("local_ids", "topk_weights", "expert_output")}
    activations = Quantized("none", shifted(batch.activations.values))
    assert_matches(weights, dataclasses.replace(batch, activations=activations, **fields))
