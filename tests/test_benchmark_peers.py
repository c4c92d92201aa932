"""What can be checked of the experts benchmark's further peers with neither a GPU nor the peers."""

import pytest
import torch

from benchmarks.experts_problem import Model, make_weights
from benchmarks.peers.humming import Humming
from benchmarks.peers.triton_kernels_peer import TritonKernels, _expert_bits

MODEL = Model(128, 128, 4, 4, 2)


@pytest.mark.parametrize(("peer", "format"), [(Humming, "bf16"), (Humming, "int4_zeros"), (TritonKernels, "nvfp4")])
def test_other_formats_are_refused(peer, format):
    with pytest.raises(ValueError, match="peer takes"):
        peer(MODEL, make_weights(MODEL, format, torch.device("cpu")))


def test_expert_bits_leave_out_other_ranks():
    bits = _expert_bits(torch.tensor([[0, 31], [-1, 33], [-1, -1]], dtype=torch.int32), 40)
    assert bits.tolist() == [[1 + 2**31, 0], [0, 2], [0, 0]]


def test_further_peers_have_their_own_table():
    pytest.importorskip("tabulate")
    from benchmarks.tables import markdown

    case = {"format": "mxfp4", "model": "small", "tokens": 16, "of_limit": 0.5, "limit": "bytes"}
    times = {"ep_comm": 100.0, "marlin": 150.0, "humming": 80.0, "triton_kernels": 120.0}
    text = markdown([case | {"contender": name, "us": us} for name, us in times.items()])
    targets, further = text.split("## Experts against further peers")
    assert "1.50×" in targets and "humming" not in targets
    assert "**0.80×**" in further and " 1.20× " in further and "marlin" not in further
