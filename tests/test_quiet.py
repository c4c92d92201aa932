"""A program that ends normally prints only what it means to."""

import sys

import pytest
import torch

from tests.cli.running import finish, free_port, start
from tests.test_docs import python_blocks

COMPILES_GLUON = """
import threading
from triton.experimental.gluon.language import _semantic
from ep_comm import Experts
from ep_kernels.runtime.launch import compile_only
from tests.experts.generators import random_batch
from benchmarks.random_experts import random_weights

weights = random_weights("float", 1, 1024, 512)
with compile_only(90) as kernels:
    Experts(weights, "triton")(random_batch(weights, 400, 1, "none"))
print(sum(kernel.name == "hopper_gemm_kernel" for kernel in kernels))
threading.Thread(target=lambda held: threading.Event().wait(), args=(_semantic.GluonSemantic,), daemon=True).start()
"""
NEVER_CLOSES = """
import torch
import ep_comm

def main():
    ep_comm.init()
    for transport in ep_comm.TRANSPORTS:
        comm = ep_comm.connect(ep_comm.Config(128, 4, 1, 4), transport=transport)
        x = torch.ones(4, 128, dtype=torch.bfloat16, device=comm.device)
        batch = comm.prepare(x, torch.arange(4, device=comm.device)[:, None], torch.ones(4, 1, device=comm.device))
        assert torch.equal(comm.finalize(batch.activations.dequantize(), batch), x)
    print("done")

main()
torch.distributed.destroy_process_group()
"""


def on_two_ranks(code, device):
    """Started as torchrun would, but without its own lines on stderr."""
    shared = {"WORLD_SIZE": 2, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
    if device.type == "cpu":
        shared["CUDA_VISIBLE_DEVICES"] = ""
    ranks = finish(*(start([sys.executable, "-c", code], RANK=rank, **shared) for rank in range(2)))
    assert [(rank.returncode, rank.stderr) for rank in ranks] == [(0, "")] * 2
    return [[line for line in rank.stdout.splitlines() if not line.startswith("[Gloo]")] for rank in ranks]


def test_after_compiling_a_hopper_loop(tmp_path):
    (outcome,) = finish(start([sys.executable, "-c", COMPILES_GLUON], TRITON_CACHE_DIR=tmp_path))
    assert (outcome.returncode, outcome.stdout, outcome.stderr) == (0, "2\n", "")


@pytest.mark.gpu
def test_the_readme():
    (code,) = python_blocks("../README.md")
    assert on_two_ranks(code, torch.device("cuda"))[1] == ["rank 1 serves experts [4, 5, 6, 7], and got [5, 256]"]


def test_with_communicators_left_open(device):
    assert on_two_ranks(NEVER_CLOSES, device) == [["done"]] * 2
