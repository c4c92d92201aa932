"""Kill one rank of four; the other three connect again with a new placement and carry on.

    python examples/survivors.py [TRANSPORT]

torchrun stops every rank when one dies, so this starts its own.
"""

import os
import signal
import sys

import torch
import torch.distributed as dist

import ep_comm
from ep_comm.testing import run_ranks

EXPERTS, VICTIM = 8, 2


def scaling_experts(batch: ep_comm.Batch) -> torch.Tensor:
    """Expert e multiplies by e + 1. Real ones would be loaded again for the new `comm.local_experts`."""
    return batch.activations.dequantize() * ((batch.topk_ids + 1) * batch.topk_weights).sum(dim=1, keepdim=True)


def step(comm: ep_comm.Communicator) -> list[float]:
    """One token for each expert."""
    x = torch.ones(EXPERTS, 128, dtype=torch.bfloat16, device=comm.device)
    ids = torch.arange(EXPERTS, device=comm.device)[:, None]
    batch = comm.prepare(x, ids, torch.ones(EXPERTS, 1, device=comm.device))
    y = comm.finalize(scaling_experts(batch), batch)
    comm.check()
    return y[:, 0].tolist()


def connect(group: dist.ProcessGroup | None, transport: str) -> ep_comm.Communicator:
    config = ep_comm.Config(128, EXPERTS, top_k=1, max_tokens_per_rank=EXPERTS, timeout_s=8)
    comm = ep_comm.connect(config, group, transport)
    comm.warm_up()
    return comm


def serve(transport: str) -> list[str]:
    comm = connect(None, transport)
    log = [f"rank {comm.rank} serves {comm.local_experts}: {step(comm)}"]
    dist.barrier(dist.new_group(backend="gloo"))
    if comm.rank == VICTIM:
        os.kill(os.getpid(), signal.SIGKILL)
    try:
        step(comm)
    except ep_comm.FaultError as fault:
        log.append(f"FaultError: {fault}")
        # The collective transports can't name the rank. A server would ask its own supervisor.
        lost = VICTIM if fault.rank is None else fault.rank
    comm.close()

    # On gloo, since torch may split an NCCL group off the default one, which would wait for the lost rank.
    ranks = [rank for rank in range(4) if rank != lost]
    survivors = dist.new_group(ranks, backend="gloo", use_local_synchronization=True)
    with connect(survivors, transport) as comm:
        log.append(f"now rank {comm.rank} of {comm.size} serves {comm.local_experts}: {step(comm)}")
    return log


if __name__ == "__main__":
    for log in run_ranks(serve, 4, sys.argv[1] if len(sys.argv) > 1 else "one_sided", may_die=[VICTIM]):
        print(*(log or ["(killed)"]), sep="\n    ")
