"""The reference decodes weights by itself, and agrees with the decoding that the backends use."""

import dataclasses
import sys
from pathlib import Path

import pytest
import torch

import ep_comm
import ep_kernels
from benchmarks.expected import expected_output
from benchmarks.random_experts import WEIGHT_FORMATS, random_weights
from ep_comm.data.weights import Activation, Projection
from ep_comm.diff.reference import reference_layer
from ep_comm.diff.reference_weights import real_weight
from tests.experts.generators import make_batch

PACKAGES = tuple(str(Path(package.__file__).parent) for package in (ep_comm, ep_kernels))


@pytest.mark.parametrize("format", WEIGHT_FORMATS)
def test_both_decodings_give_the_same_bits(device, format):
    stored = random_weights(format, 2, 160, 288, device=device).down
    stored = dataclasses.replace(stored, input_multiplier=torch.linspace(0.5, 2, 2 * 288, device=device).view(2, -1))
    assert torch.equal(torch.stack([real_weight(stored, slot) for slot in range(2)]), stored.dequantize())


def test_both_decodings_agree_on_every_mxfp4_byte_under_every_scale():
    codes = torch.arange(256, dtype=torch.uint8)
    stored = Projection("e2m1", codes.repeat(1, 256, 1), codes.view(1, 256, 1))
    torch.testing.assert_close(real_weight(stored, 0), stored.dequantize()[0], rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("format", WEIGHT_FORMATS)
def test_it_runs_no_other_code_of_ours(format):
    """The import rules can't see a call of a method, such as `dequantize`."""
    weights, calls, earlier = random_weights(format), set(), sys.getprofile()
    sys.setprofile(lambda frame, *_: calls.add((frame.f_code.co_filename, frame.f_code.co_name)))
    try:
        reference_layer(torch.ones(1, 128), torch.tensor([[1]]), torch.ones(1, 1), weights)
    finally:
        sys.setprofile(earlier)
    ours = {(Path(file).stem, name) for file, name in calls if file.startswith(PACKAGES)}
    assert {call for call in ours if not call[0].startswith("reference")} == {("weights", "device")}


@pytest.mark.parametrize(
    ("activation", "expected"),
    [
        (Activation("relu2", router_weight_on_input=True), 1.5**2 * 1.5),
        (Activation("relu2", limit=2.0, limit_after_function=True), 0.5 * 2 * 2),
    ],
    ids=str,
)
def test_what_experts_are_expected_to_give_follows_their_options(activation, expected):
    eye = torch.eye(32)[None]
    weights = ep_comm.ExpertWeights.from_tensors(eye, eye, eye, expert_ids=[5], activation=activation)
    assert (expected_output(weights, make_batch(torch.full((1, 32), 3.0), [[0]], [[0.5]])) == expected).all()
