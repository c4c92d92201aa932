"""A budget of multiprocessors for the exchange, and what runs beside it: a shared expert, or another part's experts."""

import pytest
import torch

import ep_comm
from benchmarks.random_experts import random_weights
from ep_comm import Experts, MoE
from ep_comm.testing import virtual_ranks
from ep_kernels.runtime.launch import Bound
from tests.layer.test_decode import assert_within_rounding
from tests.transports.common import assert_exact, expected_output, inputs, peer_transports, small, toy_experts

BUDGET = 3
CONFIG = small(hidden_size=1152, num_experts=6, top_k=3, max_tokens_per_rank=150, ring_bytes=2**18)


def config(**changes):
    return small(**vars(CONFIG) | changes)


@pytest.fixture
def grids(monkeypatch):
    """The most programs that each kernel was launched with."""
    most, launch = {}, Bound.__call__

    def noted(bound, programs, *args):
        name = bound._kernel.fn.__name__
        most[name] = max(programs, most.get(name, 0))
        launch(bound, programs, *args)

    monkeypatch.setattr(Bound, "__call__", noted)
    return most


@pytest.mark.diagonal
@peer_transports
@pytest.mark.parametrize(
    ("format", "layout", "by_pick"), [("none", "rows", False), ("fp8_block", "sorted", False), ("none", "masked", True)]
)
def test_no_launch_exceeds_the_budget_and_no_bit_changes(device, transport, format, layout, by_pick, grids):
    def body(comm):
        for counts in ((150, 70), (1, 0)):
            arguments = inputs(comm, counts[comm.rank])
            batch = comm.prepare(*arguments, format, layout=layout, max_tokens=max(counts), zero_dead_rows=True)
            gains = ((batch.topk_ids + 1) * batch.topk_weights).sum(-1, keepdim=True)
            y = comm.finalize(batch.activations.dequantize() * gains, batch)
            assert_exact(y, expected_output(comm, *arguments, format))

    limited = config(exchange_multiprocessors=BUDGET, batch_invariant=by_pick)
    with virtual_ranks(limited, 2, transport, device=device) as ranks:
        ranks.run(body)
    assert max(grids.values()) <= BUDGET, grids


@pytest.mark.diagonal
@pytest.mark.parametrize("transport", ["one_sided", "all_to_all"])
@pytest.mark.parametrize(("budget", "part_tokens", "lanes"), [(0, 4, 2), (BUDGET, 4, 3), (BUDGET, None, 2)])
def test_parts_and_a_shared_expert_give_the_whole_steps_result(device, transport, budget, part_tokens, lanes):
    def body(comm):
        layer = MoE(comm, toy_experts, shared_expert=lambda x: x.mul_(2), part_tokens=part_tokens)
        for counts, steps in (((11, 5), 4), ((0, 4), 1)):
            x, ids, weights = inputs(comm, counts[comm.rank])
            before, expected = comm.stats().steps, expected_output(comm, x, ids, weights).float() + 2 * x.cpu()
            assert_exact(layer(x, ids, weights, max(counts)), expected.to(x.dtype))
            assert comm.stats().steps - before == (steps if part_tokens else 1)

    limited = config(max_in_flight=lanes, exchange_multiprocessors=budget)
    with virtual_ranks(limited, 2, transport, device=device) as ranks, torch.no_grad():
        ranks.run(body)


def test_ranks_that_count_other_parts_fault_at_once():
    def body(comm):
        with pytest.raises(ep_comm.MismatchError) as raised:
            MoE(comm, toy_experts, part_tokens=4)(*inputs(comm, 2), 6 + 2 * comm.rank)
        return str(raised.value)

    with virtual_ranks(config(max_in_flight=2, timeout_s=20), 2, device="cpu") as ranks, torch.no_grad():
        assert "in parts of max_tokens=8" in ranks.run(body)[1]


def test_experts_may_return_the_same_buffer_for_every_part(device):
    with (
        virtual_ranks(config(max_in_flight=2, exchange_multiprocessors=1), 1, device=device) as [comm],
        torch.no_grad(),
    ):
        buffer, sent, finalize = torch.empty(50, CONFIG.hidden_size, device=device), [], comm.link.finalize
        comm.link.finalize = lambda partial, *others: sent.append(partial) or finalize(partial, *others)
        layer, arguments = (
            MoE(comm, lambda batch: buffer[: len(batch.source)].copy_(toy_experts(batch)), part_tokens=50),
            inputs(comm, 150),
        )
        assert_exact(layer(*arguments), expected_output(comm, *arguments))
        assert len({partial.data_ptr() for partial in sent}) == 4


def test_a_lone_rank_stays_usable_after_its_experts_raise_in_a_part():
    calls = []

    def failing(batch):
        calls.append(batch)
        if len(calls) == 2:
            raise KeyError("the second part")
        return toy_experts(batch)

    with virtual_ranks(config(max_in_flight=2), 1, "all_to_all", device="cpu") as [comm], torch.no_grad():
        layer, arguments = MoE(comm, failing, part_tokens=2), inputs(comm, 7)
        with pytest.raises(ep_comm.ArgumentError, match="max_tokens is 6"):
            layer(*arguments, 6)
        with pytest.raises(KeyError):
            layer(*arguments, 7)
        assert_exact(layer(*arguments, 7), expected_output(comm, *arguments))


@pytest.mark.parametrize(
    ("lanes", "part_tokens", "cause"), [(1, 4, "max_in_flight=2"), (2, 0, "positive"), (2, 1.5, "positive")]
)
def test_parts_that_cannot_work_are_refused(lanes, part_tokens, cause):
    with virtual_ranks(config(max_in_flight=lanes), 1, "all_to_all", device="cpu") as [comm]:
        with pytest.raises(ep_comm.ArgumentError, match=cause):
            MoE(comm, toy_experts, part_tokens=part_tokens)


@pytest.mark.gpu
def test_a_graph_of_parts_leaves_the_budget_free_and_replays_right(grids):
    device, tokens = torch.device("cuda", 0), 2048
    weights = random_weights("fp8_block", 8, 1024, 512, device=device)
    limited = ep_comm.Config(1024, 8, 2, tokens, max_in_flight=2, exchange_multiprocessors=8)
    with virtual_ranks(limited, 1, device=device) as [comm]:
        layer, graph = MoE(comm, Experts(weights), part_tokens=512), torch.cuda.CUDAGraph()
        x, scores = torch.randn(tokens, 1024, device=device).bfloat16(), torch.rand(tokens, 8, device=device)
        eager = layer(x, *reversed(scores.topk(2)))
        with torch.cuda.graph(graph):
            y = layer(x, *reversed(scores.topk(2)))
        graph.replay()
        assert torch.equal(y, eager)
        for _ in range(5):
            x.normal_(), scores.uniform_(), graph.replay()
            assert_within_rounding(y, layer, weights, x, *reversed(scores.topk(2)))
    assert grids["hopper_gemm_kernel"] == torch.cuda.get_device_properties(device).multi_processor_count - 8
