"""Both CUTLASS backends behind every transport, at two ranks, against the whole layer in fp32."""

import dataclasses

import pytest
import torch
import torch.distributed as dist

import ep_comm
from benchmarks.expected import expected_output, worst_row_error
from benchmarks.random_experts import random_weights
from ep_comm.data.config import TRANSPORTS
from ep_comm.experts import Experts
from ep_comm.testing import run_ranks
from tests.experts.generators import make_batch
from tests.experts.test_cutlass import TOLERANCE

EXPERTS, HIDDEN, TOP_K = 7, 256, 2
FORMATS = {
    "cutlass": {"float": "none", "fp8_channel": "fp8_token"},
    "flashinfer": {"float": "none", "fp8_tensor": "fp8_tensor"},
}
# In the second step one rank has no tokens, and the buffers still hold the first step's rows.
TOKEN_COUNTS = [(40, 23), (0, 3)]


def errors_on_this_rank(backend, device):
    rank = dist.get_rank()
    generator = torch.Generator(device).manual_seed(rank)
    on = {"generator": generator, "device": device}
    errors = {}
    for transport in TRANSPORTS:
        with ep_comm.connect(ep_comm.Config(HIDDEN, EXPERTS, TOP_K, 64), transport=transport) as comm:
            for weight_format, format in FORMATS[backend].items():
                weights = random_weights(weight_format, EXPERTS, HIDDEN, 128, device=device, bias=True)
                weights = dataclasses.replace(weights, hidden_global_scale=1.0)
                experts = Experts(weights.select(comm.local_experts), backend)
                experts.warm_up()
                for counts in TOKEN_COUNTS:
                    x = torch.randn(counts[rank], HIDDEN, dtype=torch.bfloat16, **on)
                    ids = torch.randint(EXPERTS, (len(x), TOP_K), **on)
                    shares = 0.1 + torch.rand(len(x), TOP_K, **on)
                    batch = comm.prepare(x, ids, shares, format, weights.global_scale)
                    y = comm.finalize(experts(batch), batch)
                    comm.check()
                    if len(x):
                        whole = make_batch(x, ids, shares, format, weights.global_scale)
                        errors[transport, format, counts] = worst_row_error(y, expected_output(weights, whole), whole)
    return errors


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["cutlass", pytest.param("flashinfer", marks=pytest.mark.flashinfer)])
def test_matches_fp32_behind_every_transport(backend):
    for errors in run_ranks(errors_on_this_rank, 2, backend, "cuda", timeout_s=240):
        assert {transport for transport, _, _ in errors} == set(TRANSPORTS)
        assert not {case: error for case, error in errors.items() if not error < TOLERANCE[case[1]]}
