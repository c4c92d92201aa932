"""Processes that share a GPU take turns, which stops warps anywhere, and so shows races that speed alone hides."""

import pytest
import torch
import torch.distributed as dist

from benchmarks.expected import live_rows
from benchmarks.random_experts import GPT_OSS, random_weights
from ep_comm import Experts
from ep_comm.testing import run_ranks
from tests.experts.checks import assert_matches
from tests.experts.generators import random_batch

KINDS = [
    ("float", "none"),
    ("fp8_block", "fp8_block"),
    ("int4", "none"),
    ("mxfp4", "none"),
    ("mxfp4", "mxfp8_swizzled"),
]


def calls_that_differ(rows, calls):
    format, activations = KINDS[dist.get_rank()]
    options = {} if format == "fp8_block" else {"activation": GPT_OSS, "bias": True}
    weights = random_weights(format, 16, 2816, 2816, device="cuda", **options)
    experts, differing = Experts(weights, "triton"), []
    for count in rows:
        batch = random_batch(weights, count, format=activations, served=1)
        live = live_rows(batch)[:, None]
        first, wrong = assert_matches(weights, batch, experts).clone(), torch.zeros((), device="cuda")
        dist.barrier()
        for _ in range(calls):
            wrong += ((experts(batch) != first) & live).any()
        differing.append(int(wrong))
    return differing


@pytest.mark.gpu
def test_every_loop_gives_the_same_bits_while_others_use_the_gpu():
    rows = (16, 256, 8192)
    assert run_ranks(calls_that_differ, len(KINDS), rows, 300) == [[0] * len(rows)] * len(KINDS)
