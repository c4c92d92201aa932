"""CUDA graphs, and what else only a GPU can show."""

import pytest
import torch
import triton

import ep_comm
from ep_comm.testing import virtual_ranks
from tests.comm.test_layouts import toy_results
from tests.transports.common import (
    assert_exact,
    assert_output,
    checked_round_trip,
    every_transport,
    inputs,
    on_ranks,
    peer_transports,
    scale_for,
    small,
    toy_experts,
)

pytestmark = pytest.mark.gpu
CONFIG = small(max_tokens_per_rank=64, ring_bytes=2**15)
replayable = pytest.mark.parametrize("transport", ["naive", "one_sided", "two_sided"])


class Captured:
    def __init__(self, comm, count, format):
        self.comm, self.count, self.format, self.inputs = comm, count, format, inputs(comm, count)
        self.eager(seed=0)
        self.graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(self.graph):
            batch = comm.prepare(*self.inputs, format, scale_for(format), max_tokens=count)
            self.y = comm.finalize(toy_experts(batch), batch)

    def eager(self, seed):
        checked_round_trip(self.comm, [self.count - 1] * self.comm.size, self.format, seed, max_tokens=self.count)

    def replay(self, seed):
        for static, new in zip(self.inputs, inputs(self.comm, self.count, seed), strict=True):
            static.copy_(new)
        self.graph.replay()
        self.comm.check()
        assert_output(self.comm, self.y, *self.inputs, self.format)


def replay_in_any_order(comm):
    one, eight = Captured(comm, 1, "none"), Captured(comm, 8, "nvfp4_swizzled")
    for seed, graph in enumerate([eight, one, one, None, eight], start=1):
        graph.replay(seed) if graph else checked_round_trip(comm, [64] * comm.size, seed=seed)
    eight.replay(6) if comm.rank == 0 else eight.eager(6)
    comm.set_placement([[3], [2, 0, 1]])
    eight.replay(7)

    eight.inputs[1][0, 0] = 77 if comm.rank else 0
    eight.graph.replay()
    with pytest.raises(ep_comm.FaultError, match="rank 1 .*expert id 77"):
        comm.check()
    assert eight.y.isnan().all()


@replayable
def test_graphs_replay_with_new_routing_and_placement(transport):
    on_ranks(replay_in_any_order, 2, transport, "cuda", config=CONFIG)


def replay_two_layers(comm):
    """Each layer has its own layout, and its own placement with a copied expert."""
    format, given = "fp8_block_ue8m0_packed", inputs(comm, 6)
    layers = [
        (comm.place([[0, 1, 2], [3, 0, 1]]), {"layout": "masked"}),
        (comm.place([[3, 2], [1, 0]]), {"layout": "sorted", "alignment": 4}),
    ]

    def run():
        for placement, options in layers:
            batch = comm.prepare(*given, format, max_tokens=6, placement=placement, **options)
            yield comm.finalize(toy_results(batch, False), batch, weighted=False)

    list(run())
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        outputs = list(run())
    steps = comm.stats().steps
    for seed in (1, 2, 3):
        for static, new in zip(given, inputs(comm, 6, seed), strict=True):
            static.copy_(new)
        graph.replay()
        comm.check()
        x, ids, weights = given
        expected = ep_comm.quantize(x, format).dequantize() * ((ids + 1) * weights).sum(1, keepdim=True)
        for y in outputs:
            assert_exact(y, expected)
        layers[0][0].update([[3, 1, 2], [2, 0, 3]])
    assert comm.stats().steps == steps + 6
    with pytest.raises(ep_comm.ArgumentError, match="has captured a sorted or masked batch with room for 2"):
        layers[1][0].update([[3, 2, 1], [1, 0]])
    with pytest.raises(ep_comm.ArgumentError, match="can't capture it"), torch.cuda.graph(torch.cuda.CUDAGraph()):
        given[0].zero_()
        comm.prepare(*given, exact=True)
    checked_round_trip(comm, [3, 2])


@replayable
def test_layouts_replicas_and_counters_in_replays(transport):
    on_ranks(replay_two_layers, 2, transport, "cuda", config=small(dtype=torch.float32))


def capture_all_to_all(comm):
    arguments = inputs(comm, 1)
    with pytest.raises(ValueError, match="naive"), torch.cuda.graph(torch.cuda.CUDAGraph()):
        arguments[0].zero_()
        comm.prepare(*arguments)
    checked_round_trip(comm, [3, 2])


def test_all_to_all_refuses_capture():
    on_ranks(capture_all_to_all, 2, "all_to_all", "cuda")


def count_compiles(comm):
    checked_round_trip(comm, [16, 16], "nvfp4_swizzled")
    compiles = []
    triton.knobs.compilation.listener = lambda **compile: compiles.append(compile["src"].name)
    checked_round_trip(comm, [1, 17], "nvfp4_swizzled", max_tokens=17)
    checked_round_trip(comm, [0, 3], "nvfp4_swizzled")
    assert compiles == []
    ep_comm.quantize(torch.ones(1, 96, device="cuda"), "mxfp4")
    assert compiles == ["_quantize_kernel"]


@every_transport
def test_new_token_counts_compile_nothing(transport):
    on_ranks(count_compiles, 2, transport, "cuda", config=CONFIG)


def past_two_gib(comm):
    count, hidden = comm.config.max_tokens_per_rank, comm.config.hidden_size
    x = torch.empty((count, hidden), dtype=torch.bfloat16, device=comm.device).normal_()
    ids = torch.full((count, 1), 1 - comm.rank, device=comm.device)
    batch = comm.prepare(x, ids, torch.ones(count, 1, device=comm.device))
    assert batch.activations.values.numel() > 2**31
    y = comm.finalize(batch.activations.values, batch)
    comm.check()
    assert torch.equal(y, x)


@peer_transports
def test_offsets_past_2_to_the_31(transport):
    with virtual_ranks(ep_comm.Config(16384, 2, 1, 2**16 + 8), 2, transport) as ranks:
        ranks.run(past_two_gib)
    torch.cuda.empty_cache()
