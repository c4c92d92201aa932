"""two_level between real processes, as islands of two. On a GPU the leg between islands is NCCL."""

import os
import signal
import time

import pytest
import torch
import torch.distributed as dist

import ep_comm
from ep_comm.testing import run_ranks
from tests.comm.test_layouts import KINDS, checked_step
from tests.transports import test_faults
from tests.transports.common import checked_round_trip, inputs, meet, small, toy_experts
from tests.transports.test_graphs import Captured

CONFIG = small(num_experts=8, top_k=3, max_tokens_per_rank=10)
COUNTS = [10, 0, 7, 9]


def _in_islands(size, body, args):
    os.environ["EP_COMM_ISLAND"] = f"island{dist.get_rank() // size}"
    return body(*args)


def in_islands(body, *args, ranks=4, size=2, **options):
    return run_ranks(_in_islands, ranks, size, body, args, timeout_s=300, **options)


def every_path():
    with ep_comm.connect(CONFIG) as comm:
        assert (comm.transport, comm.islands) == ("two_level", [[0, 1], [2, 3]])
        checked_round_trip(comm, COUNTS, "fp8_block")
        checked_step(comm, COUNTS, "fp8_block", KINDS["masked"] | {"max_tokens": 10}, halves=True, weighted=False)
        checked_step(comm, COUNTS, "fp8_block", KINDS["exact sorted"])
    for case in (disagree_across_islands, refuse_in_one_island):
        with ep_comm.connect(CONFIG) as comm:
            case(comm)


def disagree_across_islands(comm):
    test_faults.assert_faults(comm, "disagree about tag", tag=comm.rank // 2, max_tokens=3)


def refuse_in_one_island(comm):
    error = ep_comm.ArgumentError if comm.rank == 3 else ep_comm.FaultError
    test_faults.assert_faults(comm, "x has 11 tokens", error, inputs(comm, 11 if comm.rank == 3 else 3))


def test_steps_and_disagreements(device):
    in_islands(every_path, device=device)


def every_fault():
    for case in test_faults.CASES:
        with ep_comm.connect(test_faults.SMALL, transport="two_level") as comm:
            case(comm)


def test_every_fault_between_two_islands_of_one(device):
    in_islands(every_fault, ranks=2, size=1, device=device)


def replay():
    with ep_comm.connect(CONFIG, capturable=True) as comm:
        one, eight = Captured(comm, 1, "none"), Captured(comm, 8, "fp8_block_column_major")
        for seed, graph in enumerate([eight, one, one, None, eight], start=1):
            graph.replay(seed) if graph else checked_round_trip(comm, COUNTS, seed=seed)
        eight.replay(6) if comm.rank == 0 else eight.eager(6)
        arguments = inputs(comm, 8)
        torch.cuda.set_sync_debug_mode("error")
        batch = comm.prepare(*arguments, max_tokens=8)
        comm.finalize(batch.expert_output.zero_(), batch)
        torch.cuda.set_sync_debug_mode("default")

        comm.set_placement([[0, 1], [2, 3], [4, 5], [7, 6] if comm.rank == 2 else [6, 7]])
        eight.graph.replay()
        with pytest.raises(ep_comm.FaultError, match="disagree about placement"):
            comm.check()
        assert eight.y.isnan().all()


@pytest.mark.gpu
def test_a_decode_step_has_no_host_sync_and_replays_and_a_disagreement_still_faults():
    in_islands(replay)


def lose_rank_3(signal_number, mid_step):
    comm = test_faults.warm("two_level", 4)
    arguments = inputs(comm, 3)
    batch = comm.prepare(*arguments, max_tokens=3) if mid_step else None
    meet(comm)
    if comm.rank == 3:
        os.kill(os.getpid(), signal_number)
    y, start = None, time.monotonic()
    with pytest.raises(ep_comm.FaultError) as raised:
        batch = batch or comm.prepare(*arguments, max_tokens=3)
        y = comm.finalize(toy_experts(batch), batch)
        comm.check()
    assert time.monotonic() - start < 30, "the wait must be bounded by a few timeouts"
    assert y is None or y.isnan().all()
    comm.close()
    return raised.value.rank, str(raised.value)


@pytest.mark.sample(2)
@pytest.mark.parametrize(
    ("signal_number", "mid_step"),
    [(signal.SIGKILL, False), (signal.SIGKILL, True), (signal.SIGSTOP, False), (signal.SIGSTOP, True)],
)
def test_every_island_names_a_rank_that_died_or_stalled(device, signal_number, mid_step):
    faults = in_islands(lose_rank_3, signal_number, mid_step, device=device, may_die=[3])
    assert all(rank == 3 and "rank 3 " in message for rank, message in faults[:3]), faults
