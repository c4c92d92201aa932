"""Train a small MoE layer whose experts are spread over the ranks.

torchrun --nproc-per-node 2 examples/train.py
"""

import torch
import torch.distributed as dist
from torch import nn

import ep_comm

HIDDEN, EXPERTS, TOP_K, TOKENS = 32, 8, 2, 64


class OwnExperts(nn.Module):
    """This rank's experts, in plain torch, so that autograd knows them."""

    def __init__(self, count: int) -> None:
        super().__init__()
        self.experts = nn.ModuleList(
            nn.Sequential(nn.Linear(HIDDEN, 64), nn.GELU(), nn.Linear(64, HIDDEN)) for _ in range(count)
        )

    def forward(self, batch: ep_comm.Batch) -> torch.Tensor:
        rows = batch.activations.values
        partial = torch.zeros_like(rows)
        for slot, expert in enumerate(self.experts):
            row, pick = torch.where(batch.local_ids == slot)
            partial = partial.index_add(0, row, batch.topk_weights[row, pick, None] * expert(rows[row]))
        return partial


def train(steps: int = 100) -> list[float]:
    """The loss of each step, averaged over the ranks."""
    ep_comm.init()
    config = ep_comm.Config(HIDDEN, EXPERTS, TOP_K, max_tokens_per_rank=TOKENS, dtype=torch.float32)
    with ep_comm.connect(config) as comm:
        torch.manual_seed(0)  # every rank has the same router, and learns the same function
        router, wanted = nn.Linear(HIDDEN, EXPERTS).to(comm.device), nn.Linear(HIDDEN, HIDDEN).to(comm.device)
        torch.manual_seed(1 + comm.rank)
        layer = ep_comm.MoE(comm, OwnExperts(len(comm.local_experts)).to(comm.device))
        optimizer, losses = torch.optim.Adam([*router.parameters(), *layer.parameters()], lr=1e-2), []
        for _ in range(steps):
            x = torch.randn(TOKENS, HIDDEN, device=comm.device)
            logits, topk_ids = router(x).topk(TOP_K)
            y = layer(x, topk_ids, logits.softmax(dim=1))
            loss = (y - wanted(x).tanh().detach()).square().mean() / comm.size
            optimizer.zero_grad()
            loss.backward()
            layer.check()
            # An expert's gradient already covers every rank's tokens. The router's covers only this rank's.
            total = loss.detach()
            for tensor in (total, *(parameter.grad for parameter in router.parameters())):
                dist.all_reduce(tensor)
            optimizer.step()
            losses.append(total.item())
    return losses


if __name__ == "__main__":
    losses = train()
    if dist.get_rank() == 0:
        print(f"the loss fell from {losses[0]:.3f} to {losses[-1]:.3f}")
    dist.destroy_process_group()
