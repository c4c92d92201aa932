"""Plants a fault for `ep-comm diff` to find: MXFP8 scales reach a kernel that reads them swizzled, row-major.

    EP_COMM_RECORD=run torchrun --nproc-per-node 2 examples/unswizzled_scales.py
    ep-comm diff run

Nothing raises, and the output is garbage. With --fixed the scales are swizzled, and `ep-comm diff` finds nothing.
"""

import sys
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist

import ep_comm
from ep_comm.testing import recorded

HIDDEN, EXPERTS, TOP_K, TOKENS, LAYERS = 1024, 8, 2, 64, 2


def gathered(rows: torch.Tensor) -> torch.Tensor:
    parts: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(parts, rows)
    return torch.cat(parts)


class AllGatherPrepareFinalize:
    """A server's own transport, with the methods of vLLM's."""

    def prepare(self, x: torch.Tensor, weights: torch.Tensor, ids: torch.Tensor, *args: Any) -> tuple[Any, ...]:
        _, _, _, quant_config, _ = args
        sent = ep_comm.quantize(x, quant_config.quant_dtype)
        values, scales = gathered(sent.values.view(torch.uint8)).view(sent.values.dtype), gathered(sent.scales)
        if quant_config.quant_dtype == "nvfp4" or "--fixed" in sys.argv:  # the fault: MXFP8 needs this too
            scales = scales.view(-1, 4, 32, scales.shape[1] // 4, 4).transpose(1, 3)
        return values, scales.flatten(), None, gathered(ids), gathered(weights)

    def finalize(self, output: torch.Tensor, partial: torch.Tensor, *args: Any) -> None:
        total = partial.float()
        dist.all_reduce(total)
        output.copy_(total.split(TOKENS)[dist.get_rank()])


def main() -> None:
    ep_comm.init()
    rank, size = dist.get_rank(), dist.get_world_size()
    if size % 2:
        sys.exit("run this on an even number of ranks, so that the rows fill whole tiles of 128")
    torch.manual_seed(rank)
    is_local = torch.arange(EXPERTS) % size == rank
    expert_map = torch.where(is_local, torch.arange(EXPERTS) // size, -1)
    quant_config = SimpleNamespace(quant_dtype="mxfp8", is_scale_swizzled=True)
    for layer in [recorded(AllGatherPrepareFinalize(), tag=index) for index in range(LAYERS)]:
        x = (torch.randn(TOKENS, HIDDEN) * torch.randn(HIDDEN).exp()).bfloat16()
        weights, ids = torch.randn(TOKENS, EXPERTS).softmax(dim=1).topk(TOP_K)
        values, scales, _, ids, weights = layer.prepare(
            x, weights, ids, EXPERTS, expert_map, False, quant_config, False
        )
        # Each expert is the identity, in a kernel that reads swizzled scales.
        rows = ep_comm.Quantized("mxfp8_swizzled", values, scales).dequantize()
        partial = rows * (weights * is_local[ids]).sum(dim=1, keepdim=True)
        layer.finalize(torch.empty_like(x), partial.bfloat16(), weights, ids, False, None)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
