"""Makes the default process group, so that it behaves alike on every release of torch."""

import datetime
import os

import torch
import torch.distributed as dist

from ep_comm.ranks import machine
from ep_comm.ranks.group import Group
from ep_kernels.runtime.torch_collectives import lazy_nccl_options

_START_TIMEOUT_S = 300.0


def make_default_group(
    store: dist.Store | None,
    rank: int,
    size: int,
    local_rank: int,
    on_gpu: bool,
    timeout: datetime.timedelta = dist.constants.default_pg_timeout,
) -> None:
    """Collective. On GPUs it also chooses this rank's, and NCCL connects only when the group first uses it."""
    if not on_gpu:
        dist.init_process_group("gloo", timeout=timeout, store=store, rank=rank, world_size=size)
        return
    device = torch.device("cuda", local_rank % torch.cuda.device_count())
    torch.cuda.set_device(device)
    # From torch 2.15 every NCCL group takes its device from this, or else guesses it from the global rank.
    os.environ["LOCAL_RANK"] = str(local_rank)
    # Or the first NCCL group's monitor would end the process some minutes after any other group has failed.
    os.environ.setdefault("TORCH_NCCL_DUMP_ON_TIMEOUT", "0")
    backend, options = "cpu:gloo,cuda:nccl", lazy_nccl_options(timeout)
    dist.init_process_group(backend, timeout=timeout, store=store, rank=rank, world_size=size, pg_options=options)
    # torch splits new groups off a group that is bound to a device, and a split waits for lost ranks too.
    dist.group.WORLD.bound_device_id = None  # type: ignore[union-attr]
    # Ask rather than count: a launcher may show each rank only its own GPU.
    devices = Group.of(None, _START_TIMEOUT_S, "init").exchange(machine.device_identity(device))
    if len(set(devices)) < size:
        machine.allow_sharing_a_gpu(rank)
