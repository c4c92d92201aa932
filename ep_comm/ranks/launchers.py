"""`init`: the default process group, from whichever launcher started this process."""

import dataclasses
import os
import socket
import subprocess

import torch
import torch.distributed as dist

from ep_comm.data.errors import ArgumentError, UnavailableError
from ep_comm.ranks.default_group import make_default_group


@dataclasses.dataclass(frozen=True)
class Launch:
    rank: int
    size: int
    local_rank: int
    store: dist.Store | None = None
    """None if torch.distributed finds it through MASTER_ADDR and MASTER_PORT."""


def detect_launcher() -> str | None:
    """The innermost launcher wins: torchrun may run under mpirun, and both under Slurm."""
    if "RANK" in os.environ and "WORLD_SIZE" in os.environ:
        return "torchrun"
    if "OMPI_COMM_WORLD_SIZE" in os.environ:
        return "mpirun"
    # A batch script has SLURM_PROCID too, but only srun starts a step.
    tasks = os.environ.get("SLURM_STEP_NUM_TASKS")
    # MPICH's mpirun starts its helpers with srun, and its ranks inherit their variables, with another size.
    if tasks and "SLURM_PROCID" in os.environ and os.environ.get("PMI_SIZE", tasks) == tasks:
        return "slurm"
    return "mpirun" if "PMI_SIZE" in os.environ or "PMIX_RANK" in os.environ else None


def launched_rank() -> int:
    """This process's rank as its launcher's variables give it, even before `init`. 0 with no launcher."""
    names = {
        "torchrun": ["RANK"],
        "mpirun": ["OMPI_COMM_WORLD_RANK", "PMI_RANK", "PMIX_RANK"],
        "slurm": ["SLURM_PROCID"],
        None: [],
    }[detect_launcher()]
    return next((int(os.environ[name]) for name in names if os.environ.get(name, "").isdecimal()), 0)


def _number(name: str, default: int | None = None) -> int:
    try:
        return default if default is not None and name not in os.environ else int(os.environ[name])
    except (KeyError, ValueError):
        raise ArgumentError(f"the launcher must set {name} to an integer, not {os.environ.get(name)!r}") from None


def _from_torchrun() -> Launch:
    rank, size = _number("RANK"), _number("WORLD_SIZE")
    if not 0 <= rank < size:
        raise ArgumentError(f"RANK and WORLD_SIZE make this process rank {rank} of {size}, which can't be")
    for name in ("MASTER_ADDR", "MASTER_PORT"):
        if not os.environ.get(name):
            raise ArgumentError(f"RANK and WORLD_SIZE are set, as under torchrun, but {name} is not")
    return Launch(rank, size, _number("LOCAL_RANK", rank))


def _from_mpirun() -> Launch:
    try:
        from mpi4py import MPI
    except ImportError as error:
        raise UnavailableError("running under mpirun needs mpi4py: install ep-comm with its 'mpi' extra") from error
    world, node = MPI.COMM_WORLD, MPI.COMM_WORLD.Split_type(MPI.COMM_TYPE_SHARED)
    host = "127.0.0.1" if node.size == world.size else world.bcast(os.environ.get("MASTER_ADDR", socket.gethostname()))
    store = dist.TCPStore(host, 0, is_master=True, wait_for_workers=False) if world.rank == 0 else None
    port = world.bcast(store.port if store else None)
    return Launch(world.rank, world.size, node.rank, store or dist.TCPStore(host, port))


def _from_slurm() -> Launch:
    rank, size, nodes = _number("SLURM_PROCID"), _number("SLURM_STEP_NUM_TASKS"), _number("SLURM_STEP_NUM_NODES", 1)
    if "MASTER_ADDR" not in os.environ:
        os.environ["MASTER_ADDR"] = "127.0.0.1" if nodes == 1 else _first_slurm_host()
    # Derived from the job and the step, so that all ranks agree and neighbouring jobs don't collide.
    port = 20000 + (_number("SLURM_JOB_ID", 0) * 31 + _number("SLURM_STEP_ID", 0)) % 10000
    os.environ.setdefault("MASTER_PORT", str(port))
    return Launch(rank, size, _number("SLURM_LOCALID", 0))


def _first_slurm_host() -> str:
    try:
        command = ["scontrol", "show", "hostnames", os.environ["SLURM_STEP_NODELIST"]]
        return subprocess.run(command, capture_output=True, text=True, check=True, timeout=30).stdout.split()[0]
    except (OSError, KeyError, IndexError, subprocess.SubprocessError) as error:
        raise UnavailableError(
            f"could not find the job's first node with scontrol ({error}); set MASTER_ADDR"
        ) from error


def init(*, device: str | None = None) -> None:
    """Set up the default process group and choose this rank's GPU, under torchrun, mpirun or srun.

    Does nothing if the group exists. With no launcher, the group has this one process. `device` is "cpu" or
    "cuda"; by default the ranks use GPUs if there are any.
    """
    if device not in (None, "cpu", "cuda"):
        raise ArgumentError(f"device must be 'cpu' or 'cuda', not {device!r}")
    if dist.is_initialized():
        return
    on_gpu = device != "cpu" and torch.cuda.is_available()
    if device == "cuda" and not on_gpu:
        raise UnavailableError("cuda was asked for, but this process sees no CUDA device")
    readers = {"torchrun": _from_torchrun, "mpirun": _from_mpirun, "slurm": _from_slurm}
    launcher = detect_launcher()
    launch = readers[launcher]() if launcher else Launch(0, 1, 0, dist.HashStore())
    make_default_group(launch.store, launch.rank, launch.size, launch.local_rank, on_gpu)
