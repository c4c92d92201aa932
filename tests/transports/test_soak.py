"""Many steps with no barriers, random delays, and every element compared."""

import dataclasses
import gc
import random
import time

import pytest
import torch

import ep_comm
from ep_comm.testing import VirtualRanks
from ep_kernels.comm.layout import EMPTY
from tests.transports.common import (
    PEER_TRANSPORTS,
    SMALL,
    assert_output,
    checked_round_trip,
    every_transport,
    expected_output,
    inputs,
    on_ranks,
    peer_transports,
    scale_for,
    small,
    toy_experts,
)


def alternate_formats(comm, rounds):
    delays, results = random.Random(comm.rank), []

    def dawdle():
        if delays.random() < 0.2:
            time.sleep(delays.random() * 0.004)

    for round in range(rounds):
        format, count = [("nvfp4", 1), ("none", 8)][round % 2]
        arguments = inputs(comm, count, seed=round)
        arguments[2].masked_fill_(arguments[1] < 0, torch.nan)
        dawdle()
        batch = comm.prepare(*arguments, format, scale_for(format))
        dawdle()
        results.append((comm.finalize(toy_experts(batch), batch), *arguments, format))
    for result in results:
        assert_output(comm, *result)


@every_transport
@pytest.mark.parametrize("full_length", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_alternating_formats_and_sizes(device, transport, full_length):
    # Interpreted kernels are slow, and so are processes that take turns on a GPU.
    is_quick = device.type == "cpu" and transport not in (*PEER_TRANSPORTS, "two_level")
    rounds = 1000 if full_length else 100 if is_quick else 16 if device.type == "cuda" else 8
    on_ranks(alternate_formats, 2, transport, device, rounds, config=small(ring_bytes=2**14))


@pytest.mark.sample(2)
@every_transport
@pytest.mark.parametrize("full_length", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_alternating_returns_by_pick(device, transport, full_length):
    config = small(ring_bytes=2**14, batch_invariant=True)
    on_ranks(alternate_formats, 2, transport, device, 300 if full_length else 4, config=config)


@every_transport
@pytest.mark.parametrize("first_step", [2**31 - 2, 2**32 - 2])
def test_step_counters_cross_their_boundaries(transport, first_step):
    ranks = VirtualRanks(SMALL, 2, transport, torch.device("cpu"), first_step)
    for seed in range(3):
        ranks.run(checked_round_trip, [3, 2], "none", seed)
    ranks.close()


SOAK_FORMATS = ("none", "fp8_token", "fp8_block", "mxfp8_swizzled", "mxfp4", "nvfp4_swizzled")
PUBLISHED_STEP = EMPTY.value + 2**32
"""Its number looks like an empty landing."""
SOAK_CONFIG = ep_comm.Config(1152, 32, 4, 48, timeout_s=20, ring_bytes=2**20)


class SoakGraph:
    """One rank's graph of a few random steps. Each replay rolls the rows, so that no step repeats the last one's."""

    def __init__(self, comm, plan, wrong):
        self.comm, self.wrong, self.steps, delays = comm, wrong, [], random.Random(comm.rank)
        for seed, format, counts, halves in plan:
            arguments = inputs(comm, counts[comm.rank], seed)
            if delays.random() < 0.2:
                # The weight of padding counts for nothing, but this one makes a small step publish its words.
                arguments[2].view(torch.int32).masked_fill_(arguments[1] < 0, EMPTY.value)
            tensors = (*arguments, expected_output(comm, *arguments, format).to(comm.device))
            self.steps.append((tensors, format, max(counts), halves, [delays.randrange(40_000) for _ in range(2)]))

    def run(self):
        comm = self.comm
        for tensors, format, most, halves, delays in self.steps:
            for tensor in tensors:
                tensor.copy_(tensor.roll(1, 0))
            torch.cuda._sleep(delays[0])
            arguments = (*tensors[:3], format, scale_for(format))
            if halves:
                batch = comm.prepare_async(*arguments, max_tokens=most).wait()
            else:
                batch = comm.prepare(*arguments, max_tokens=most if 0 < most <= 16 else None)
            torch.cuda._sleep(delays[1])
            partial = batch.expert_output.copy_(toy_experts(batch))
            y = comm.finalize_async(partial, batch).wait() if halves else comm.finalize(partial, batch)
            self.wrong += (y != tensors[3]).sum()


@pytest.mark.diagonal
@pytest.mark.gpu
@peer_transports
@pytest.mark.parametrize("first_step", [2**31 - 20_000, 2**32 - 20_000])
def test_soak_on_eight_concurrent_ranks(transport, first_step):
    soak_ranks(
        transport, first_step, 50_000, lambda chance: [chance.choice((0, 1, chance.randrange(49))) for _ in range(8)]
    )


@pytest.mark.gpu
def test_soak_of_small_steps_among_larger_ones():
    def counts(chance):
        most = chance.choice((1, 4, 16)) if chance.random() < 0.9 else 48
        return [chance.randint(0, most) for _ in range(8)]

    soak_ranks("one_sided", PUBLISHED_STEP - 20_000, 50_000, counts)


@pytest.mark.gpu
@peer_transports
def test_soak_of_returns_by_pick(transport):
    config = dataclasses.replace(SOAK_CONFIG, batch_invariant=True)
    soak_ranks(transport, 2**31 - 20_000, 50_000, lambda chance: [chance.randrange(49) for _ in range(8)], config)


def soak_ranks(transport, first_step, steps, draw_counts, config=SOAK_CONFIG):
    graphs_per_rank, steps_per_graph, chance = 6, 10, random.Random(first_step)
    ranks = VirtualRanks(config, 8, transport, torch.device("cuda", 0), first_step)
    wrong, graphs = torch.zeros(8, dtype=torch.int64, device="cuda"), []
    for comm in ranks:
        comm.warm_up(SOAK_FORMATS)
    for _ in range(graphs_per_rank):
        plan = [
            (
                chance.randrange(10**6),
                chance.choice(SOAK_FORMATS),
                draw_counts(chance),
                chance.random() < 0.5,
            )
            for _ in range(steps_per_graph)
        ]
        soaks = [SoakGraph(comm, plan, wrong[comm.rank]) for comm in ranks]
        ranks.run(lambda comm, soaks: soaks[comm.rank].run(), soaks)
        graphs.append([(torch.cuda.CUDAGraph(), soak) for soak in soaks])
        for rank, (graph, soak) in enumerate(graphs[-1]):
            with ranks.on_rank(rank):
                graph.capture_begin()
                soak.run()
                graph.capture_end()

    gc.collect()  # or an earlier test's tensors may be freed in between
    allocated = torch.cuda.memory_allocated()
    for replay in range(steps // steps_per_graph):
        for rank, (graph, _) in enumerate(chance.choice(graphs)):
            with ranks.on_rank(rank):
                graph.replay()
        # Bounds the launch queues: a full one would block the thread that must launch the other ranks.
        if replay % 4 == 3:
            torch.cuda.synchronize()
    ranks.run(ep_comm.Communicator.check)
    assert wrong.tolist() == [0] * 8 and torch.cuda.memory_allocated() == allocated
    done = ranks[0].link.transport.lanes[0].private[:8].view(torch.int64).item() - first_step
    assert done == steps + graphs_per_rank * steps_per_graph
    ranks.close()
