"""A program that uses public names only, so that every release can run it."""

import torch

import ep_comm
from ep_comm.testing import virtual_ranks

LAYERS = (("none", None), ("fp8_block", None), ("nvfp4_swizzled", 64.0), ("mxfp8", None))
EXPECTS = {3: "mxfp8_swizzled"}
"""The last layer holds a fault: its scales arrive row-major."""


def serve(comm):
    for layer, (format, global_scale) in enumerate(LAYERS):
        # No random numbers, whose sequence is torch's to change.
        count = 3 - comm.rank
        ramp = torch.arange(count * 160.0).view(count, 160)
        x = ((ramp * 7 + layer + comm.rank) % 23 - 11) * 2 ** (ramp // 32 % 4 - 2)
        ids = torch.tensor([[0, 3], [2, -1], [1, 0]])[:count]
        batch = comm.prepare(x.bfloat16(), ids, torch.full((count, 2), 0.5), format, global_scale, layer)
        gain = (batch.topk_weights * (batch.topk_ids + 1)).sum(dim=1, keepdim=True)
        comm.finalize(batch.expert_output.copy_(batch.activations.dequantize() * gain), batch)


def record(folder):
    with virtual_ranks(ep_comm.Config(160, 4, 2, 4), 2, "all_to_all", device="cpu") as ranks:
        with ep_comm.record(folder, expects=EXPECTS):
            ranks.run(serve)
