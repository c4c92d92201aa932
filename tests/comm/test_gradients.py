"""`prepare`, `finalize` and `MoE` in autograd, against a dense model in one process."""

from unittest import mock

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import ep_comm
from benchmarks.random_experts import random_weights
from ep_comm import ArgumentError, MoE
from ep_comm.testing import run_ranks, virtual_ranks
from examples.train import train
from tests.transports.common import every_transport, poison, poisoned_allocations, small

HIDDEN, EXPERTS, TOP_K = 32, 4, 3
CONFIG = small(hidden_size=HIDDEN, num_experts=EXPERTS, top_k=TOP_K, dtype=torch.float32)
MATRICES = torch.randn(EXPERTS, HIDDEN, HIDDEN, generator=torch.Generator().manual_seed(0)) / HIDDEN**0.5


def tokens(count, rank, device="cpu"):
    on = {"generator": torch.Generator().manual_seed(rank)}
    x, ids = torch.randn(count, HIDDEN, **on), torch.randint(-1, EXPERTS, (count, TOP_K), **on)
    weights = torch.rand(count, TOP_K, **on)
    return x.to(device).requires_grad_(), ids.to(device), weights.to(device).requires_grad_()


class Matrices(torch.nn.Module):
    """It multiplies every row, dead or not, and autograd keeps the batch's own tensors."""

    def __init__(self, experts, device, weighted=True):
        super().__init__()
        self.matrices, self.weighted = torch.nn.Parameter(MATRICES[experts].to(device)), weighted

    def forward(self, batch):
        weights, partial = batch.topk_weights if self.weighted else 1, 0
        for slot, matrix in enumerate(self.matrices):
            share = ((batch.local_ids == slot) * weights).sum(-1, keepdim=True)
            partial = partial + share * (batch.activations.values @ matrix).tanh()
        return partial


def dense(matrices, x, ids, weights):
    return (torch.einsum("th,tkho->tko", x, matrices[ids]).tanh() * (weights * (ids >= 0))[..., None]).sum(1)


def twice(layer, x, ids, weights):
    """The second step overwrites the transport's buffers before the first one's backward pass."""
    return layer(x + layer(x, ids, weights), ids.flip(1), weights)


def dense_gradients(counts):
    matrices, given = MATRICES.clone().requires_grad_(), [tokens(count, rank) for rank, count in enumerate(counts)]
    sum(twice(lambda *own: dense(matrices, *own), *own).square().sum() for own in given).backward()
    return matrices.grad, [(x.grad, weights.grad) for x, _, weights in given]


def assert_close(actual, expected):
    torch.testing.assert_close(actual.cpu(), expected, rtol=1e-4, atol=1e-4)


@pytest.mark.diagonal
@every_transport
@pytest.mark.parametrize(
    ("options", "weighted", "by_pick"),
    [
        ({}, True, False),
        ({"exact": True}, True, False),
        ({"layout": "sorted", "alignment": 4}, False, False),
        ({"layout": "masked", "alignment": 1, "max_tokens": 6}, False, False),
        ({}, True, True),
    ],
)
def test_gradients_reach_the_tokens_the_router_and_the_experts(device, transport, options, weighted, by_pick):
    counts = (6, 0)
    of_matrices, of_inputs = dense_gradients(counts)

    def step(comm):
        experts, given = Matrices(comm.local_experts, device, weighted), tokens(counts[comm.rank], comm.rank, device)

        def layer(*own):
            batch = comm.prepare(*own, **options)
            return comm.finalize(experts(batch), batch, weighted=weighted)

        y = twice(layer, *given)
        load = comm.expert_load.clone()
        y.square().sum().backward()
        comm.check()
        assert_close(experts.matrices.grad, of_matrices[comm.local_experts])
        assert_close(given[0].grad, of_inputs[comm.rank][0])
        assert_close(given[2].grad, of_inputs[comm.rank][1])
        assert torch.equal(load, comm.expert_load)

    config, islands = small(**vars(CONFIG) | {"batch_invariant": by_pick}), 1 + (transport == "two_level")
    with virtual_ranks(config, 2, transport, device=device, islands=islands) as ranks, poisoned_allocations():
        ranks.run(poison)
        ranks.run(step)


@pytest.mark.parametrize("hidden", [8, 32])
def test_the_routers_gradient_keeps_its_bits_in_bf16(hidden):
    """In 8 columns, its 12 bytes take two steps."""

    def step(comm):
        _, ids, weights = tokens(5, comm.rank)
        batch = comm.prepare(torch.ones(5, hidden).bfloat16(), ids, weights)
        factors = torch.where(batch.topk_ids >= 0, torch.pi * (batch.topk_ids + 1), 0)
        partial = (batch.topk_weights * factors).sum(1, keepdim=True) * (torch.arange(hidden) == 0)
        comm.finalize(partial, batch).sum().backward()
        assert torch.equal(weights.grad, torch.pi * (ids + 1))

    with virtual_ranks(ep_comm.Config(hidden, EXPERTS, TOP_K), 2, "all_to_all", device="cpu") as ranks:
        ranks.run(step)


@pytest.mark.parametrize("transport", [None, "one_sided"])
@pytest.mark.parametrize("frozen_inputs", [False, True])
def test_a_layer_trains_with_its_shared_and_zero_experts(device, transport, frozen_inputs):
    def gradients(routed, matrices, device):
        x, ids, weights = tokens(6, 0, device)
        ids, gain = ids.masked_fill(ids == 3, EXPERTS), torch.full((), 0.5, device=device, requires_grad=True)
        given = (x.detach(), ids, weights.detach()) if frozen_inputs else (x, ids, weights)
        twice(routed(lambda x: gain * x), *given).square().sum().backward()
        return [tensor.grad for tensor in (matrices, gain, *[x, weights][: 2 * (not frozen_inputs)])]

    def by_hand(shared):
        def layer(x, ids, weights):
            identity = (weights * (ids == EXPERTS)).sum(1, keepdim=True) * x
            return 0.5 * (dense(matrices, x, ids.masked_fill(ids == EXPERTS, -1), weights) + identity) + shared(x)

        return layer

    matrices, experts = MATRICES.clone().requires_grad_(), Matrices(range(EXPERTS), device)
    with ep_comm.connect(
        small(**vars(CONFIG) | {"zero_experts": 1}), transport=transport or "naive", device=device
    ) as comm:
        options = {"routed_scaling_factor": 0.5, "num_experts": EXPERTS, "zero_experts": 1}
        ours = gradients(
            lambda shared: MoE(transport and comm, experts, shared_expert=shared, **options), experts.matrices, device
        )
    for actual, expected in zip(ours, gradients(by_hand, matrices, "cpu"), strict=True):
        assert_close(actual, expected)


@pytest.mark.parametrize("frozen_inputs", [False, True])
def test_a_rank_whose_experts_got_no_row_still_makes_its_backward_steps(frozen_inputs):
    class Lazy(Matrices):
        def forward(self, batch):
            return super().forward(batch) if len(batch.source) else torch.zeros(0, HIDDEN)

    def step(comm):
        (x, ids, weights), experts = tokens(4, comm.rank), Lazy(comm.local_experts, "cpu")
        x.requires_grad_(not frozen_inputs)
        MoE(comm, experts)(x, ids.clamp(max=1), weights.detach()).sum().backward()
        return experts.matrices.grad is not None, x.grad is not None and bool(x.grad.any())

    with virtual_ranks(CONFIG, 2, "all_to_all", device="cpu") as ranks:
        assert ranks.run(step) == [(True, not frozen_inputs), (False, not frozen_inputs)]


def test_ranks_that_want_different_gradients_fault():
    def step(comm):
        x, ids, weights = tokens(4, comm.rank)
        given = (x, ids, weights.detach()) if comm.rank else (x.detach(), ids, weights)
        with pytest.raises(ep_comm.MismatchError, match="the gradient of"):
            MoE(comm, Matrices(comm.local_experts, "cpu"))(*given).sum().backward()

    with virtual_ranks(CONFIG, 2, "all_to_all", device="cpu") as ranks:
        ranks.run(step)


def test_a_backward_pass_after_the_experts_have_moved_is_refused():
    with ep_comm.connect(CONFIG, device="cpu") as comm:
        y = MoE(comm, Matrices(comm.local_experts, "cpu"))(*tokens(3, 0))
        comm.set_placement([[3, 2, 1, 0]])
        with pytest.raises(ArgumentError, match="the placement has changed"):
            y.sum().backward()


def test_no_gradient_is_lost_in_silence():
    x, ids, weights = tokens(3, 0)
    experts, ours = (
        Matrices(range(EXPERTS), "cpu"),
        ep_comm.Experts(random_weights("float", EXPERTS, HIDDEN, 32, dtype=x.dtype)),
    )
    with ep_comm.connect(CONFIG, device="cpu") as comm:
        for either in (comm, None):
            for layer, message in [
                (MoE(either, lambda batch: experts(batch).detach()), "its gradient would be lost"),
                (MoE(either, lambda batch: ours(batch)), "Experts is for inference only"),
                (MoE(either, ours), "Experts is for inference only"),
                (MoE(either, experts, "fp8_token"), "only in the format 'none', not 'fp8_token'"),
            ]:
                with pytest.raises(ArgumentError, match=message):
                    layer(x, ids, weights)
        batch = comm.prepare(x.detach(), ids, weights.detach())
        with pytest.raises(ArgumentError, match="It does if x or topk_weights requires grad"):
            comm.finalize(experts(batch), batch)


def test_a_compiled_model_trains_across_a_graph_break():
    of_matrices, _ = dense_gradients([5])
    with ep_comm.connect(CONFIG, device="cpu") as comm:
        layer = MoE(comm, Matrices(comm.local_experts, "cpu"))
        torch.compile(lambda *given: twice(layer, *given), backend="eager")(*tokens(5, 0)).square().sum().backward()
    assert_close(layer.experts.matrices.grad, of_matrices)


def test_the_training_example(device):
    first, second = run_ranks(train, 2, 60, device=device)
    assert first == second and first[-1] < first[0] / 3


def test_a_checkpointed_layer_has_the_same_gradients():
    def both_ways(comm):
        layer = MoE(comm, Matrices(comm.local_experts, "cpu"))
        (x, ids, weights), (same_x, _, _) = tokens(4, comm.rank), tokens(4, comm.rank)
        (x + layer(x, ids, weights)).sum().backward()
        checkpoint(lambda x: x + layer(x, ids, weights), same_x, use_reentrant=False).sum().backward()
        assert torch.equal(x.grad, same_x.grad)

    with virtual_ranks(CONFIG, 2, "all_to_all", device="cpu") as ranks:
        ranks.run(both_ways)


def test_ranks_that_order_two_backward_passes_differently_fault():
    def backward(comm):
        layer = MoE(comm, Matrices(comm.local_experts, "cpu"))
        losses = [layer(*tokens(4, comm.rank + 10 * microbatch)).sum() for microbatch in range(2)]
        with pytest.raises(ep_comm.MismatchError, match="tag"):
            losses[comm.rank].backward()

    with virtual_ranks(CONFIG, 2, "naive", device="cpu") as ranks:
        ranks.run(backward)


def test_the_rows_of_a_rank_in_another_step_stay_out_of_a_batch_that_was_sized_before():
    def mix_up(comm):
        x, ids, weights = (tensor.detach() for tensor in tokens(4, comm.rank))
        options = {"layout": "sorted", "exact": True}
        batch = comm.prepare(x, torch.tensor([[0, -1, -1]] + [[-1] * 3] * 3), weights, **options)
        route = comm.link.keep(batch)
        comm.finalize(batch.expert_output.zero_(), batch)
        # A GPU's host learns of the fault only later.
        with mock.patch.object(comm.link.transport, "fault", lambda: None):
            if comm.rank == 0:
                assert comm.link.prepare_along(route, x).counts.tolist() == [1, 0]
            else:
                comm.prepare(x, torch.tensor([[0, 1, 2]] * 4), weights, **options)

    with virtual_ranks(CONFIG, 2, "one_sided", device="cpu") as ranks:
        ranks.run(mix_up)
