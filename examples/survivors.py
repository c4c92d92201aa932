"""Kill one rank of four; the other three load its experts into their spare slots and carry on.

    python examples/survivors.py [TRANSPORT]

torchrun stops every rank when one dies, so this starts its own.
"""

import os
import signal
import sys

import torch

import ep_comm
from ep_comm.testing import run_ranks

EXPERTS, SLOTS, VICTIM = 8, 3, 0
EVEN_LOAD = [1.0] * EXPERTS


def load(experts: list[int]) -> ep_comm.ExpertWeights:
    """Stands in for `ep_comm.load_experts`."""
    gate, up, down = torch.randn(3, EXPERTS, 128, 128, generator=torch.Generator().manual_seed(0)) / 11
    return ep_comm.ExpertWeights.from_tensors(gate[experts], up[experts], down[experts], expert_ids=experts)


def serve(transport: str) -> list[str]:
    config = ep_comm.Config(128, EXPERTS, top_k=1, max_tokens_per_rank=EXPERTS, dtype=torch.float32, timeout_s=5)
    with ep_comm.connect(config, transport=transport) as comm:
        placed = comm.place(ep_comm.balance(EVEN_LOAD, comm.size, SLOTS))
        layer = ep_comm.MoE(comm, ep_comm.Experts(load(placed.local_experts).to(comm.device)), placement=placed)
        layer.warm_up()
        torch.distributed.barrier(torch.distributed.new_group(backend="gloo"))

        def step() -> torch.Tensor:
            """One token for each expert."""
            x, ids = torch.ones(EXPERTS, 128, device=comm.device), torch.arange(EXPERTS, device=comm.device)[:, None]
            y = layer(x, ids, torch.ones(EXPERTS, 1, device=comm.device))
            comm.check()
            return y

        before, log = step(), [f"rank {comm.rank} serves {placed.local_experts}"]
        if comm.rank == VICTIM:
            os.kill(os.getpid(), signal.SIGKILL)
        try:
            step()
        except ep_comm.FaultError as fault:
            comm.recover(without=[fault.rank])
            log += [f"FaultError: {fault}", f"ranks {comm.live_ranks} are left, and lack experts {placed.lost_experts}"]
            table = ep_comm.balance(EVEN_LOAD, comm.size, SLOTS, placed.table, without=[fault.rank])
            layer.rebalance(table, load=load)
        torch.testing.assert_close(step(), before)
        return [*log, f"now it serves {placed.local_experts}, and the output is as before"]


if __name__ == "__main__":
    for log in run_ranks(serve, 4, sys.argv[1] if len(sys.argv) > 1 else "one_sided", may_die=[VICTIM]):
        print(*(log or ["(killed)"]), sep="\n    ")
