"""How `init` reads its launcher. tests/cli/test_launchers.py runs it under real ones."""

import os
import sys

import pytest
import torch
import torch.distributed as dist

import ep_comm
from ep_comm.ranks import launchers

TORCHRUN = {"RANK": "1", "WORLD_SIZE": "4"}
MPIRUN = {"OMPI_COMM_WORLD_RANK": "2", "OMPI_COMM_WORLD_SIZE": "4"}
SRUN = {"SLURM_PROCID": "3", "SLURM_STEP_NUM_TASKS": "4", "SLURM_LOCALID": "1", "SLURM_JOB_ID": "77"}


@pytest.fixture
def environment(monkeypatch):
    monkeypatch.setattr(os, "environ", {})
    return os.environ


@pytest.mark.parametrize(
    ("variables", "launcher", "rank"),
    [
        ({}, None, 0),
        (TORCHRUN | MPIRUN | SRUN, "torchrun", 1),
        (MPIRUN | SRUN, "mpirun", 2),
        (SRUN | {"PMIX_RANK": "3"}, "slurm", 3),
        ({"PMI_SIZE": "4", "PMI_RANK": "2"}, "mpirun", 2),
        ({"SLURM_PROCID": "0", "SLURM_NTASKS": "8"}, None, 0),
        ({"SLURM_PROCID": "0", "SLURM_STEP_NUM_TASKS": "1", "PMI_SIZE": "4", "PMI_RANK": "2"}, "mpirun", 2),
    ],
)
def test_the_innermost_launcher_wins(environment, variables, launcher, rank):
    environment.update(variables)
    assert (launchers.detect_launcher(), launchers.launched_rank()) == (launcher, rank)


def test_with_no_launcher_the_group_is_this_process_and_a_second_call_does_nothing(environment):
    ep_comm.init(device="cpu")
    try:
        group = dist.group.WORLD
        ep_comm.init()
        assert (dist.group.WORLD, group.size(), dist.get_backend()) == (group, 1, "gloo")
    finally:
        dist.destroy_process_group()


def test_slurm_ranks_meet_on_the_first_node_of_their_step(environment, tmp_path):
    (tmp_path / "scontrol").write_text('#!/bin/sh\n[ "$*" = "show hostnames gpu[3-4]" ] && printf "gpu3\\ngpu4\\n"\n')
    (tmp_path / "scontrol").chmod(0o755)
    environment.update(SRUN, SLURM_STEP_NUM_NODES="2", SLURM_STEP_NODELIST="gpu[3-4]", PATH=str(tmp_path))
    assert launchers._from_slurm() == launchers.Launch(rank=3, size=4, local_rank=1)
    assert environment["MASTER_ADDR"] == "gpu3"
    first_port = environment.pop("MASTER_PORT")
    environment["SLURM_STEP_ID"] = "1"
    launchers._from_slurm()
    assert environment["MASTER_PORT"] != first_port


@pytest.mark.parametrize(
    ("variables", "error", "message"),
    [
        (TORCHRUN | {"RANK": "first"}, ep_comm.ArgumentError, "must set RANK to an integer, not 'first'"),
        (TORCHRUN | {"RANK": "4"}, ep_comm.ArgumentError, "rank 4 of 4"),
        (TORCHRUN, ep_comm.ArgumentError, "MASTER_ADDR is not"),
        (MPIRUN, ep_comm.UnavailableError, "'mpi' extra"),
        (SRUN | {"SLURM_STEP_NUM_NODES": "2"}, ep_comm.UnavailableError, "set MASTER_ADDR"),
    ],
)
def test_an_incomplete_launch_is_refused_by_name(environment, monkeypatch, variables, error, message):
    environment.update(variables)
    monkeypatch.setitem(sys.modules, "mpi4py", None)
    with pytest.raises(error, match=message):
        ep_comm.init(device="cpu")


def test_a_bad_or_missing_device_is_refused(environment, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(ep_comm.ArgumentError, match="'cpu' or 'cuda'"):
        ep_comm.init(device="cuda:1")
    with pytest.raises(ep_comm.UnavailableError, match="no CUDA device"):
        ep_comm.init(device="cuda")
