"""A replay that waits inside NCCL ends after the timeout, as soon as any thread asks for faults."""

import contextlib
import time
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import ep_comm
from ep_comm.testing import run_ranks
from ep_comm.transports.collective import stalls
from tests.transports.common import inputs, small, toy_experts

CAPTURABLE = ("naive", "two_level")


@contextlib.contextmanager
def as_in_a_replay(comm):
    """On the CPU, the steps that a graph would hold run at once."""
    with mock.patch.multiple(comm.link.transport, capturing=lambda: True, check_capture=lambda: None):
        yield


def look_twice(comm, apart_s):
    comm.check(wait=False)
    with mock.patch.object(stalls, "time", mock.Mock(monotonic=lambda: time.monotonic() + apart_s)):
        comm.check(wait=False)


def device_stays_in_a_step():
    for transport in CAPTURABLE:
        comm = ep_comm.connect(small(max_in_flight=2, timeout_s=600), transport=transport, device="cpu")
        # An eager step has NCCL's own timeout, and may stay open for any time.
        batch = comm.prepare(*inputs(comm, 1))
        look_twice(comm, 1000)
        comm.finalize(toy_experts(batch), batch)
        with as_in_a_replay(comm):
            batch = comm.prepare(*inputs(comm, 1), max_tokens=1)
            comm.finalize(toy_experts(batch), batch)
            look_twice(comm, 1000)
            first, _ = (comm.prepare(*inputs(comm, 1), max_tokens=1) for _ in range(2))
            comm.finalize(toy_experts(first), first)
        look_twice(comm, 100)
        dist.barrier()
        if comm.rank == 0:
            engine = comm.link.transport.engine
            with mock.patch.object(engine, "close") as close, mock.patch("ep_comm.ranks.roster._ROLL_CALL_S", 0):
                with pytest.raises(ep_comm.FaultError, match="over 600 s late: no word came from rank 1") as raised:
                    look_twice(comm, 601)
                with pytest.raises(ep_comm.FaultError, match="a replay timed out"):
                    comm.check(wait=False)
            assert raised.value.rank == 1 and close.mock_calls == [mock.call(flush=False)]
        dist.barrier()


def test_a_step_that_outlasts_the_timeout_is_a_fault_only_in_a_replay():
    run_ranks(device_stays_in_a_step, 2, device="cpu")


def replay_alone(transport):
    hosts = dist.new_group(backend="gloo")
    comm = ep_comm.connect(small(timeout_s=10), transport=transport)
    arguments = inputs(comm, 3)

    def step():
        batch = comm.prepare(*arguments, max_tokens=3)
        return comm.finalize(batch.expert_output.zero_(), batch)

    step()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        y = step()
    dist.barrier(hosts)
    graph.replay()
    comm.check()
    look_twice(comm, 1000)
    dist.barrier(hosts)
    if comm.rank == 0:
        graph.replay()
        with pytest.raises(ep_comm.FaultError, match="no word came from rank 1"):
            for _ in range(600):
                time.sleep(0.1)
                comm.check(wait=False)
        assert y.isnan().all()
    dist.barrier(hosts)


@pytest.mark.gpu
@pytest.mark.cuda_build
@pytest.mark.slow
@pytest.mark.parametrize("transport", CAPTURABLE)
def test_a_replay_that_a_peer_never_joins_ends_in_nan_and_names_the_peer(transport):
    run_ranks(replay_alone, 2, transport)
