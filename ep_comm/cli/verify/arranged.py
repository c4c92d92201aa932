"""A layer like `MoE`, for the batch layouts that `MoE` doesn't ask for."""

import dataclasses

import torch
import torch.distributed as dist

from ep_comm.cli.arrangement import Arrangement
from ep_comm.comm.communicator import Communicator
from ep_comm.experts import Experts


@dataclasses.dataclass(frozen=True)
class ArrangedLayer:
    comm: Communicator
    experts: Experts
    format: str
    global_scale: float | None
    tp_group: dist.ProcessGroup | None
    tag: int
    arrangement: Arrangement

    def __call__(self, x: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor, most: int | None) -> torch.Tensor:
        comm, weighted, keywords = self.comm, self.arrangement.weighted, self.arrangement.for_prepare
        batch = comm.prepare(x, ids, weights, self.format, self.global_scale, self.tag, max_tokens=most, **keywords)
        ones = torch.ones_like(batch.topk_weights)
        partial = self.experts(batch if weighted else dataclasses.replace(batch, topk_weights=ones))
        y = comm.finalize(partial, batch, weighted=weighted)
        if self.tp_group is None:
            return y
        comm.check()
        dist.all_reduce(total := y.float(), group=self.tp_group)
        return total.to(y.dtype)

    def check(self) -> None:
        self.comm.check()
