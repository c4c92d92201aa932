"""The comparison with fp32 that the tests of the Triton experts share."""

import torch

from benchmarks.expected import expected_output, live_rows, worst_row_error
from ep_comm import Experts

# About three times the error of rounding the weights, the intermediate and the result once each.
TOLERANCES = {torch.bfloat16: 1e-2, torch.float16: 1.5e-3, torch.float32: 2e-5}


def assert_matches(weights, batch, experts=None):
    experts = experts or Experts(weights, "triton")
    output = experts(batch)
    assert output is batch.expert_output
    intermediate = experts.link.intermediate_format(batch.activations.format)
    expected, live = expected_output(weights, batch, intermediate), live_rows(batch)
    if intermediate == "none":
        assert worst_row_error(output, expected, batch) < TOLERANCES[weights.dtype]
    else:
        # An intermediate value on the edge between two e4m3 codes may go either way, which moves it by up to 1/8.
        assert worst_row_error(output, expected, batch) < 6e-2
        assert (output[live, : weights.hidden_size] - expected[live]).norm() <= 1.5e-2 * expected.norm()
    assert not output[live, weights.hidden_size :].any()
    return output
