"""A program that follows the docs, and writes the recording that is pinned with a release."""

import torch

import ep_comm
from ep_comm.testing import virtual_ranks

LAYERS = (("none", None), ("fp8_block", None), ("nvfp4_swizzled", 64.0), ("mxfp8", None))
EXPECTS = {3: "mxfp8_swizzled"}
"""That layer holds a fault: its scales arrive row-major."""
LATER_LAYERS = (("fp8_block", "sorted"), ("mxfp8_swizzled", "masked"), ("none", "rows"))
"""What takes a recording of version 2: the other layouts, and copies of an expert."""
COPIES = [[0, 1, 3], [2, 3, 0]]


def tokens(rank, layer):
    # No random numbers, whose sequence is torch's to change.
    count = 3 - rank
    ramp = torch.arange(count * 160.0).view(count, 160)
    x = ((ramp * 7 + layer + rank) % 23 - 11) * 2 ** (ramp // 32 % 4 - 2)
    return x.bfloat16(), torch.tensor([[0, 3], [2, -1], [1, 0]])[:count], torch.full((count, 2), 0.5)


def finalize(comm, batch):
    x = batch.activations
    rows = (
        torch.stack([x[slot].dequantize() for slot in range(len(x.values))]) if x.values.dim() == 3 else x.dequantize()
    )
    gain = (batch.topk_weights * (batch.topk_ids + 1)).sum(dim=-1, keepdim=True)
    comm.finalize(batch.expert_output.copy_(rows * gain), batch)


def serve(comm, version):
    for layer, (format, global_scale) in enumerate(LAYERS):
        finalize(comm, comm.prepare(*tokens(comm.rank, layer), format, global_scale, layer))
    if version >= 2:
        placed = comm.place(COPIES)
        for layer, (format, layout) in enumerate(LATER_LAYERS, start=len(LAYERS)):
            finalize(comm, comm.prepare(*tokens(comm.rank, layer), format, tag=layer, layout=layout, placement=placed))


def record(folder, version=2):
    with virtual_ranks(ep_comm.Config(160, 4, 2, 4), 2, "all_to_all", device="cpu") as ranks:
        with ep_comm.record(folder, expects=EXPECTS):
            ranks.run(serve, version)
