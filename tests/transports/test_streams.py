"""Batches in flight on several CUDA streams."""

import random

import pytest
import torch
import triton
import triton.language as tl

import ep_comm
from ep_comm.testing import VirtualRanks
from tests.transports.common import SMALL, assert_output, expected_output, inputs, peer_transports, toy_experts

pytestmark = pytest.mark.gpu
# The longer steps want more waiting programs than a lane may have on a virtual rank.
CONFIG = ep_comm.Config(1024, 16, 4, 48, timeout_s=20, ring_bytes=2**20, max_in_flight=2)
LAYOUTS = ("rows", "rows", "sorted", "masked")


@peer_transports
def test_a_lane_that_moves_to_another_stream_waits_for_the_last_one(transport):
    with ep_comm.connect(SMALL, transport=transport) as comm:
        given, outputs = [inputs(comm, 8, seed) for seed in range(3)], []
        for arguments, cycles in zip(given, (0, 10**8, 0), strict=True):
            (stream := torch.cuda.Stream()).wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(stream):
                batch = comm.prepare(*arguments)
                torch.cuda._sleep(cycles)
                outputs.append(comm.finalize(toy_experts(batch), batch))
        comm.check()
        for y, arguments in zip(outputs, given, strict=True):
            assert_output(comm, y, *arguments)


@triton.jit
def dawdle():
    """One time in four, for up to 16 µs. The clock's low bits are the dice."""
    dice = tl.extra.cuda.globaltimer().to(tl.uint32) * 2654435761 >> 16
    nanoseconds = tl.where(dice & 3 == 0, dice >> 2, 0)
    tl.inline_asm_elementwise("nanosleep.u32 $1; mov.u32 $0, 0;", "=r,r", [nanoseconds], tl.int32, False, 1)


@triton.jit(do_not_specialize=["rows"])
def toy_experts_kernel(x, ids, weights, out, rows, PICKS: tl.constexpr, WIDTH: tl.constexpr):
    dawdle()
    for first in range(4 * tl.program_id(0), rows, 4 * tl.num_programs(0)):
        row = first + tl.arange(0, 4)[:, None]
        picks, columns = row * PICKS + tl.arange(0, PICKS)[None, :], row * WIDTH + tl.arange(0, WIDTH)[None, :]
        gain = tl.sum((tl.load(ids + picks, row < rows) + 1) * tl.load(weights + picks, row < rows), 1)
        tl.store(out + columns, tl.load(x + columns, row < rows) * gain[:, None], row < rows)


@triton.jit(do_not_specialize=["size"])
def tally_kernel(y, expected, size, tally):
    """Counts the wrong elements and the right ones, and spoils `y`, so that no step passes on the last one's output."""
    indices = tl.program_id(0) * 4096 + tl.arange(0, 4096)
    is_right = tl.load(y + indices, indices < size) == tl.load(expected + indices, indices < size)
    tl.atomic_add(tally, tl.sum((~is_right & (indices < size)).to(tl.int64)))
    tl.atomic_add(tally + 1, tl.sum((is_right & (indices < size)).to(tl.int64)))
    tl.store(y + indices, float("nan"), indices < size)
    dawdle()


def second_stream(stream):
    """On the same multiprocessors."""
    from cuda.bindings import driver

    _, context = driver.cuStreamGetGreenCtx(stream.cuda_stream)
    status, handle = driver.cuGreenCtxStreamCreate(context, driver.CUstream_flags.CU_STREAM_NON_BLOCKING, 0)
    assert not int(status)
    return torch.cuda.ExternalStream(int(handle))


class SoakStep:
    def __init__(self, comm, tally, seed, counts, layout, halves):
        self.comm, self.tally, self.halves = comm, tally, halves
        self.inputs = inputs(comm, counts[comm.rank], seed)
        self.options = {"layout": layout, "alignment": 1, "max_tokens": max(counts)}
        self.expected = expected_output(comm, *self.inputs).to(comm.device)
        self.y = torch.empty_like(self.expected)

    def prepare(self):
        if self.halves:
            self.batch = self.comm.prepare_async(*self.inputs, **self.options).wait()
        else:
            self.batch = self.comm.prepare(*self.inputs, **self.options)

    def finalize(self):
        batch, self.batch = self.batch, None
        ids, width = batch.topk_ids, self.y.shape[1]
        # Rounding each pick would lose the exact sum.
        out = (
            batch.expert_output if batch.layout == "rows" else torch.empty_like(batch.expert_output, dtype=torch.float)
        )
        tensors = (batch.activations.values, ids, batch.topk_weights, out)
        toy_experts_kernel[(32,)](*tensors, ids.shape[:-1].numel(), ids.shape[-1], width)
        if self.halves:
            self.comm.finalize_async(out, batch, self.y).wait()
        else:
            self.comm.finalize(out, batch, self.y)
        tally_kernel[(self.y.numel() // 4096 + 1,)](self.y, self.expected, self.y.numel(), self.tally)


def load_own_kernels():
    """Loading one waits for those that run, which may be waiting for the rank that loads."""
    x, ids = torch.zeros(CONFIG.hidden_size, dtype=CONFIG.dtype, device="cuda"), torch.zeros(4, device="cuda").int()
    for picks, out in ((CONFIG.top_k, x), (1, x.float())):
        toy_experts_kernel[(1,)](x, ids, ids.float(), out, 0, picks, len(x))
    tally_kernel[(1,)](x, x, 0, ids.long())


def capture(pairs, streams):
    """Each stream keeps to its lane, and neither waits for the other until the end."""
    graph = torch.cuda.CUDAGraph()
    graph.capture_begin()
    streams[1].wait_stream(streams[0])
    for pair in pairs:
        for half in (SoakStep.prepare, SoakStep.finalize):
            for step, stream in zip(pair, streams, strict=True):
                with torch.cuda.stream(stream):
                    half(step)
    streams[0].wait_stream(streams[1])
    graph.capture_end()
    return graph


@peer_transports
@pytest.mark.parametrize("steps", [20_000, pytest.param(1_000_000, marks=pytest.mark.slow)])
def test_soak_with_two_batches_in_flight_on_two_streams(transport, steps):
    ranks, chance, pairs_per_graph = VirtualRanks(CONFIG, 8, transport, torch.device("cuda", 0)), random.Random(0), 10
    tally, streams, graphs = torch.zeros(2, dtype=torch.int64, device="cuda"), [], []
    load_own_kernels()
    for comm in ranks:
        comm.warm_up(layouts=set(LAYOUTS))
        with ranks.on_rank(comm.rank):
            streams.append((torch.cuda.current_stream(), second_stream(torch.cuda.current_stream())))

    def plan():
        most = chance.choice((1, 4, 16, 48))
        counts = [chance.choice((0, most, chance.randint(1, most))) for _ in ranks]
        return chance.randrange(10**6), counts, chance.choice(LAYOUTS), chance.random() < 0.5

    for _ in range(4):
        plans = [(plan(), plan()) for _ in range(pairs_per_graph)]
        pairs = [[[SoakStep(comm, tally, *each) for each in both] for both in plans] for comm in ranks]
        torch.cuda.synchronize()
        captured = []
        for rank, own in enumerate(pairs):
            with ranks.on_rank(rank):
                captured.append(capture(own, streams[rank]))
        graphs.append((captured, sum(sum(each[1]) for both in plans for each in both), pairs))

    tokens = 0
    for replay in range(steps // (2 * pairs_per_graph)):
        captured, count, _ = chance.choice(graphs)
        tokens += count
        for rank, graph in enumerate(captured):
            with ranks.on_rank(rank):
                graph.replay()
        # Bounds the launch queues: a full one would block the thread that must launch the other ranks.
        if replay % 2:
            torch.cuda.synchronize()
    ranks.run(ep_comm.Communicator.check)
    assert tally.tolist() == [0, tokens * CONFIG.hidden_size] and ranks[0].stats().steps == steps
    ranks.close()
