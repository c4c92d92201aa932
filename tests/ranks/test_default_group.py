"""What we ask of torch's NCCL backend. A CUDA build of torch shows its API even where there is no GPU."""

import datetime
import os

import pytest
import torch
import torch.distributed as dist

from ep_comm.testing import run_ranks
from ep_kernels.runtime import torch_collectives


@pytest.mark.cuda_build
def test_the_backend_has_every_method_that_we_call():
    backend = dist.ProcessGroupNCCL
    assert all(hasattr(backend, name) for name in ("set_timeout", "alltoall_base", "shutdown", "abort"))
    assert hasattr(backend, "all_gather_single") or hasattr(backend, "_allgather_base")
    assert hasattr(backend, "reduce_scatter_single") or hasattr(backend, "_reduce_scatter_base")
    assert isinstance(dist.ProcessGroup.bound_device_id, property)


@pytest.mark.cuda_build
def test_a_backend_that_would_connect_at_once_can_be_told_not_to():
    options = torch_collectives.lazy_nccl_options(datetime.timedelta(seconds=7))
    assert options._timeout.total_seconds() == 7
    assert torch.__version__ < "2.15" or options.lazy_init


@pytest.mark.cuda_build
def test_a_backend_that_guesses_its_device_is_given_ours(monkeypatch):
    takes_a_device = "device_id" in dist.ProcessGroupNCCL.__init__.__doc__
    monkeypatch.setattr(dist.ProcessGroupNCCL, "__init__", lambda _, *arguments: given.extend(arguments))
    given, device = [], torch.device("cuda", 3)
    # pybind11 refuses an instance whose real constructor hasn't run.
    with pytest.raises(TypeError, match="__init__"):
        torch_collectives.nccl_backend(dist.HashStore(), 0, 2, device, datetime.timedelta(seconds=7))
    assert given[4:] == [device] * takes_a_device


def use_the_group_and_then_leave_one_out():
    ones = torch.ones(1, device="cuda")
    dist.all_reduce(ones)
    assert ones.item() == 3
    dist.barrier()
    if dist.get_rank() != 1:
        dist.all_reduce(ones, group=dist.new_group([0, 2], use_local_synchronization=True))
    return ones.item(), os.environ["LOCAL_RANK"]


@pytest.mark.gpu
def test_ranks_make_a_new_group_without_the_others_even_after_nccl_has_connected():
    results = run_ranks(use_the_group_and_then_leave_one_out, 3, device="cuda", timeout_s=120)
    assert results == [(6, "0"), (3, "1"), (6, "2")]
