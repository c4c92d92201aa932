"""Counters, and the ranges that profilers show."""

import time

import pytest
import torch

import ep_comm
from ep_comm.testing import virtual_ranks
from tests.transports.common import PEER_TRANSPORTS, SMALL, every_transport, inputs, round_trip


def two_steps(comm):
    x, ids, weights = inputs(comm, 3 - comm.rank)
    ids[:] = torch.tensor([[[0, 1], [0, 2], [-1, -1]], [[1, -1], [0, 1], [0, 0]]][comm.rank][: len(x)])
    for format in ("none", "fp8_block"):
        round_trip(comm, x, ids, weights, format, max_tokens=3)
    return comm.stats()


@every_transport
def test_steps_rows_and_bytes(device, transport):
    with virtual_ranks(SMALL, 2, transport, device=device) as ranks:
        first, second = ranks.run(two_steps)
    assert (first.steps, first.rows_sent) == (2, [4, 2])
    assert (second.steps, second.rows_sent) == (2, [4, 0])
    # A row is 256 bytes of bf16, or 128 of fp8 and a scale, and then its picks.
    if transport in PEER_TRANSPORTS:
        assert first.bytes_sent == [2 * (288 + 176), 288 + 176] and first.bytes_returned == [1024, 512]
    elif transport == "all_to_all":
        assert first.bytes_sent == [2 * (280 + 156), 280 + 156] and first.bytes_returned == [1024, 512]
    elif transport == "naive":
        assert first.bytes_sent == [3 * (280 + 156)] * 2 and first.bytes_returned == [6 * 512] * 2


def test_the_wait_names_the_late_rank():
    def step(comm):
        arguments = inputs(comm, 1)
        pending = None if comm.rank == 1 else comm.prepare_async(*arguments)
        sent[comm.rank] = True
        while not (sent[0] and sent[2]):
            time.sleep(0.01)
        time.sleep(0.3 * (comm.rank == 1))
        batch = pending.wait() if pending else comm.prepare(*arguments)
        waits = comm.stats().wait_s
        comm.finalize(batch.expert_output, batch)
        return waits

    for transport in PEER_TRANSPORTS:
        sent = [False] * 3
        with virtual_ranks(SMALL, 3, transport, device="cpu") as ranks:
            waits = ranks.run(step)[0]
        assert waits[1] > 0 == waits[0] == waits[2]


def test_a_profile_shows_prepare_and_finalize():
    with ep_comm.connect(SMALL, transport="naive", device="cpu") as comm:
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            batch = comm.prepare_async(*inputs(comm, 3)).wait()
            comm.finalize(batch.expert_output, batch)
    names = [event.name for event in profile.events() if event.name.startswith("ep_comm")]
    assert names == ["ep_comm.prepare", "ep_comm.prepare.wait", "ep_comm.finalize"]


@pytest.mark.parametrize("transport", ["naive", "all_to_all", "two_level"])
@pytest.mark.parametrize("slow_before", ["prepare", "finalize"])
@pytest.mark.diagonal
def test_collectives_name_the_slow_rank_too(transport, slow_before):
    def steps(comm):
        for is_slow in (False, comm.rank == 2, False):
            time.sleep(0.5 * (is_slow and slow_before == "prepare"))
            batch = comm.prepare(*inputs(comm, 1))
            time.sleep(0.5 * (is_slow and slow_before == "finalize"))
            comm.finalize(batch.expert_output.zero_(), batch)
        return comm.stats().wait_s

    with virtual_ranks(SMALL, 3, transport, device="cpu", islands=[[0, 1], [2]]) as ranks:
        waits = ranks.run(steps)[0]
    assert max(waits) == waits[2] > 0


@every_transport
def test_the_counters_can_be_read_while_a_step_waits(device, transport):
    def step(comm):
        if comm.rank == 1:
            while ranks[0].link.is_between_steps:
                time.sleep(0.01)
            seen.append(ranks[0].stats(wait=False))
        round_trip(comm, *inputs(comm, 1))

    seen = []
    with virtual_ranks(SMALL, 2, transport, device=device) as ranks:
        ranks.run(step)
        assert seen[0].steps <= 1 and ranks[0].stats(wait=False) == ranks[0].stats()
