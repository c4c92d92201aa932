"""What can be checked of the benchmarks' peers and tables with neither a GPU nor the peers."""

import pytest
import torch

from benchmarks.experts_problem import Model, make_weights
from benchmarks.peers.humming import Humming
from benchmarks.peers.triton_kernels_peer import TritonKernels, _expert_bits
from benchmarks.tables import markdown

MODEL = Model(128, 128, 4, 4, 2)


@pytest.mark.parametrize(("peer", "format"), [(Humming, "bf16"), (Humming, "int4_zeros"), (TritonKernels, "nvfp4")])
def test_other_formats_are_refused(peer, format):
    with pytest.raises(ValueError, match="peer takes"):
        peer(MODEL, make_weights(MODEL, format, torch.device("cpu")))


def test_expert_bits_leave_out_other_ranks():
    bits = _expert_bits(torch.tensor([[0, 31], [-1, 33], [-1, -1]], dtype=torch.int32), 40)
    assert bits.tolist() == [[1 + 2**31, 0], [0, 2], [0, 0]]


def test_each_peer_has_its_own_table():
    case = {
        "format": "mxfp4",
        "model": "small",
        "tokens": 16,
        "limit_us": 40.0,
        "routing": "uniform",
        "held_out": False,
    }
    times = {"ep_comm": 100.0, "marlin": 150.0, "humming": 80.0}
    text = markdown([case | {"contender": name, "us": us} for name, us in times.items()])
    _, ours, humming, marlin = text.split("## ")
    assert "100.0 (2.50×)" in ours and "**0.80×**" in humming and " 1.50× " in marlin


def test_a_layer_is_held_against_the_limit_of_all_ranks_experts():
    layer = {"suite": "layer", "implementation": "ep_comm", "model": "deepseek-v3", "format": "fp8_block"}
    layer |= {"tokens": 16, "ranks": 8, "virtual": True, "median_us": 3000.0}
    one_rank = {"model": "deepseek-v3-ep8", "format": "fp8_block", "tokens": 128, "limit_us": 300.0}
    assert "1.25×" in markdown([layer, one_rank | {"tokens": 16, "limit_us": 1.0}, one_rank])
    assert "1.25×" not in markdown([layer | {"virtual": False}, one_rank])
