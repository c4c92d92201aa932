"""Weights for the block-scaled loop, and its comparison with fp32."""

import dataclasses

import pytest
import torch
from torch.nn import functional

from benchmarks.expected import live_rows
from benchmarks.random_experts import WeightFormat, random_weights
from ep_comm import quantize
from ep_comm.diff.reference import reference_layer
from tests.experts.checks import TOLERANCES

# Activations, and weights.
PAIRS = [("mxfp8", "mxfp4"), ("mxfp8", "mxfp8"), ("mxfp4", "mxfp4"), ("nvfp4", "nvfp4")]
every_pair = pytest.mark.parametrize("pair", PAIRS, ids="_x_".join)
HIDDEN_SCALE = 24.0


def scaled_weights(pair, experts=3, hidden=160, intermediate=96, **options):
    """As from a checkpoint that quantizes its activations."""
    activations, stored = pair
    stored = WeightFormat("e4m3", (1, 32), "e8m0") if stored == "mxfp8" else stored
    weights = random_weights(stored, experts, hidden, intermediate, **options)
    scales = {"global_scale": 16.0, "hidden_global_scale": HIDDEN_SCALE} if activations == "nvfp4" else {}
    return dataclasses.replace(weights, format=f"{activations}_swizzled", **scales)


def expected_rows(weights, batch, intermediate):
    """fp32 on the same quantized values, with the intermediate rounded to the format `intermediate`."""

    def between(hidden):
        first, stop = weights.channels.start, weights.channels.stop
        padded = functional.pad(hidden.to(weights.dtype), (first, stop % 2)).cpu()
        scale = weights.hidden_global_scale if intermediate == "nvfp4" else None
        return quantize(padded, intermediate, scale).dequantize()[:, first:stop].to(hidden.device)

    ids = torch.tensor([*weights.expert_ids, -1], device=weights.device)[batch.local_ids]
    x = batch.activations.dequantize()[:, : weights.hidden_size]
    return reference_layer(x, ids, batch.topk_weights, weights, between=between)


def assert_close(output, weights, batch, intermediate):
    """Rows are as close as 16-bit ones. In a rare one, a value on the edge between two codes went the other way."""
    live = live_rows(batch)
    expected = expected_rows(weights, batch, intermediate)[live]
    errors = (output[live, : weights.hidden_size].float() - expected).norm(dim=1) / expected.norm(dim=1)
    rare = 0 if intermediate == "none" else 1 + len(errors) // 50
    assert (errors > TOLERANCES[weights.dtype]).sum() <= rare < len(errors)
    assert errors.max() < (0.06 if intermediate == "mxfp8" else 0.25)
    assert not output[live, weights.hidden_size :].any()


def assert_matches(experts, weights, batch):
    assert_close(experts(batch), weights, batch, experts.link.intermediate_format(batch.activations.format))
