"""No tile reads past the end of its weights. The values would be thrown away, but on a GPU the read can fault."""

import numpy as np
import pytest
import torch
from triton.runtime.interpreter import InterpreterBuilder

from ep_comm import Experts
from ep_comm.experts import triton_loops
from tests.experts.block_scaled import PAIRS, scaled_weights
from tests.experts.generators import random_batch

MARGIN = 2**16


@pytest.fixture
def margins(monkeypatch):
    """The addresses that follow each packed tensor, which hold nothing."""
    found = {}

    def with_margins(pack, weights):
        for gemm, packed in enumerate(all_packed := pack(weights)):
            for name, tensor in packed.tensors.items():
                memory = torch.zeros(tensor.nbytes + MARGIN, dtype=torch.uint8)
                own = memory[: tensor.nbytes].view(tensor.dtype).view(tensor.shape)
                packed.tensors[name], found[gemm, name] = own.copy_(tensor), memory[tensor.nbytes :]
        return all_packed

    for name in ("pack_plain", "pack_swizzled"):
        pack = getattr(triton_loops, name)
        monkeypatch.setattr(triton_loops, name, lambda weights, pack=pack: with_margins(pack, weights))
    return found


@pytest.mark.parametrize("loop", ["plain", "block_scaled"])
@pytest.mark.parametrize(("pair", "rows"), [(PAIRS[0], 12), (PAIRS[1], 150), (PAIRS[3], 150)])
def test_a_tile_that_overhangs_the_last_output(loop, pair, rows, margins, monkeypatch):
    """320 outputs end with a whole part of the block-scaled epilogue, inside a tile."""
    weights = scaled_weights(pair, 1, 320, 160, bias=True)
    experts, load = Experts(weights, loop=loop), InterpreterBuilder.create_masked_load
    read, overrun = set(), set()

    def checked(builder, pointers, mask, *rest):
        addresses = pointers.data[np.broadcast_to(mask.data, pointers.data.shape).astype(bool)].astype(np.int64)
        for name, margin in margins.items():
            past, size = addresses - margin.data_ptr(), margin.storage_offset()
            read.update([name] * bool(((past < 0) & (past >= -size)).any()))
            overrun.update([name] * bool(((past >= 0) & (past < MARGIN)).any()))
        return load(builder, pointers, mask, *rest)

    monkeypatch.setattr(InterpreterBuilder, "create_masked_load", checked)
    experts(random_batch(weights, rows, format=weights.format, served=1))
    assert {(gemm, name) for gemm in (0, 1) for name in ("elements", "scales", "biases")} <= read and not overrun
