"""The block-scaled loop in a layer: behind every transport, in graphs, and at a model's size."""

import pytest
import torch
import torch.distributed as dist

import ep_comm
from benchmarks.random_experts import GPT_OSS
from ep_comm.data.config import TRANSPORTS
from ep_comm.experts import first_use
from ep_comm.testing import run_ranks
from tests.experts.block_scaled import PAIRS, assert_close, assert_matches, every_pair, scaled_weights
from tests.experts.generators import make_batch, random_batch

EXPERTS, HIDDEN, TOP_K = 5, 192, 2


def steps_on_this_rank(device, transports, pairs, layouts, token_counts):
    rank, steps = dist.get_rank(), 0
    on = {"generator": torch.Generator(device).manual_seed(rank), "device": device}
    config = ep_comm.Config(HIDDEN, EXPERTS, TOP_K, max(map(max, token_counts)), timeout_s=120)
    for transport in transports:
        with ep_comm.connect(config, transport=transport, device=device) as comm:
            for pair in pairs:
                weights = scaled_weights(pair, EXPERTS, HIDDEN, 64, device=comm.device, bias=True)
                experts = ep_comm.Experts(weights.select(comm.local_experts), loop="block_scaled")
                for layout in layouts:
                    layer = ep_comm.MoE(comm, experts, layout=layout)
                    layer.warm_up()
                    for counts in token_counts:
                        x = torch.randn(counts[rank], HIDDEN, dtype=torch.bfloat16, **on)
                        ids = torch.rand(len(x), EXPERTS, **on).argsort(dim=1)[:, :TOP_K]
                        shares = 0.1 + torch.rand(len(x), TOP_K, **on)
                        y = layer(x, ids, shares)
                        layer.check()
                        if len(x):
                            assert_close(y, weights, make_batch(x, ids, shares, weights.format), pair[0])
                        steps += 1
    return steps


@pytest.mark.parametrize(
    "device", [pytest.param("cpu", marks=pytest.mark.slow), pytest.param("cuda", marks=pytest.mark.gpu)]
)
def test_behind_every_transport(device):
    """In the second step one rank has no tokens, and the buffers still hold the first step's rows."""
    cases = TRANSPORTS, [PAIRS[0], PAIRS[3]], ["rows", "sorted"], [(90, 60), (0, 3)]
    assert run_ranks(steps_on_this_rank, 2, device, *cases, timeout_s=550) == [8 * len(TRANSPORTS)] * 2


@pytest.mark.gpu
@every_pair
@pytest.mark.parametrize("rows", [12, 150])
def test_a_graph_follows_new_routing_and_new_weights(pair, rows):
    weights, updated = (scaled_weights(pair, 2, 288, 160, device="cuda", bias=True, seed=seed) for seed in (0, 1))
    layer = ep_comm.MoE(None, ep_comm.Experts(weights, loop="block_scaled"))
    batches = [random_batch(weights, rows, served=1, seed=seed) for seed in range(3)]
    given = [(batch.activations.values, batch.local_ids, batch.topk_weights) for batch in batches]
    inputs = [tensor.clone() for tensor in given[0]]
    layer(*inputs)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        y = layer(*inputs)
    for own, tensors in zip((weights, updated), given[1:], strict=True):
        layer.experts.update(own)
        for kept, new in zip(inputs, tensors, strict=True):
            kept.copy_(new)
        graph.replay()
        assert_close(y, own, make_batch(*tensors, weights.format), pair[0])


@pytest.mark.gpu
@pytest.mark.parametrize("pair", [PAIRS[0], PAIRS[3]], ids="_x_".join)
def test_at_the_size_of_gpt_oss(pair):
    """Programs take several tiles each, and the same batch gives the same bits again."""
    weights = scaled_weights(pair, 8, 2880, 2880, device="cuda", bias=True, activation=GPT_OSS)
    experts = ep_comm.Experts(weights, loop="block_scaled")
    for rows in (16, 2000):
        batch = random_batch(weights, rows, format=weights.format, served=1)
        assert_matches(experts, weights, batch)
        first = batch.expert_output.clone()
        assert all(torch.equal(experts(batch), first) for _ in range(20))


@pytest.mark.gpu
def test_building_compares_with_the_plain_loop_once(monkeypatch):
    compared = []
    monkeypatch.setattr(first_use, "_passed", set())
    monkeypatch.setattr(first_use, "compare", compared.append)
    weights = scaled_weights(PAIRS[0], device="cuda")
    for loop in ("plain", "block_scaled", "block_scaled"):
        ep_comm.Experts(weights, loop=loop)
        assert len(compared) == (loop != "plain")
