"""With `batch_invariant` in both the `Config` and the `Experts`, a token's output depends on that token alone."""

import pytest
import torch
import torch.distributed as dist

import ep_comm
from benchmarks.random_experts import random_weights
from ep_comm import ArgumentError, Experts, MoE
from ep_comm.checkpoints.sharding import shard
from ep_comm.testing import run_ranks, virtual_ranks
from tests.layer.test_moe_ranks import GRANITE

EXPERTS, TOP_K = 8, 4


def tokens(weights, count, top_k=TOP_K):
    on = {"generator": torch.Generator().manual_seed(0)}
    shares, ids = torch.rand(count, len(weights.expert_ids), **on).topk(top_k)
    return [
        tensor.to(weights.device) for tensor in (torch.randn(count, weights.hidden_size, **on).bfloat16(), ids, shares)
    ]


def outputs(weights, given, backend, counts, transport, table=None, moved_to=None, batch_invariant=True):
    """Of all the tokens, of which the ranks hold `counts`."""

    def run(comm):
        experts = Experts(weights.select(comm.local_experts), backend, batch_invariant=True)
        layer = MoE(comm, experts)
        if moved_to:
            layer.rebalance(moved_to)
        return layer(*(tensor.split(counts)[comm.rank] for tensor in given), max(counts))

    sizes = weights.hidden_size, len(weights.expert_ids), given[1].shape[1], max(counts)
    config = ep_comm.Config(*sizes, placement=table, batch_invariant=batch_invariant, timeout_s=600)
    islands = 2 if transport == "two_level" else 1
    with virtual_ranks(config, len(counts), transport, device=weights.device, islands=islands) as ranks:
        return torch.cat(ranks.run(run))


COPIES = [[7, 0, 1, 2, 3], [0, 4, 5, 6, 7]]


@pytest.mark.diagonal
@pytest.mark.parametrize(("backend", "kind"), [("torch", "float"), ("triton", "fp8_block")])
@pytest.mark.parametrize(
    "setting",
    [
        ((5, 7), "one_sided", COPIES),
        ((0, 11, 1), "two_sided", "round_robin"),
        ((3, 3, 3, 3), "two_level"),
        ((12, 0), "naive"),
        ((6, 6), "all_to_all", COPIES, [[1, 3, 5, 7, 2], [0, 2, 4, 6, 5]]),
    ],
    ids=lambda setting: setting[1],
)
def test_ranks_placements_copies_and_transports_change_no_bit(device, backend, kind, setting):
    weights = random_weights(kind, EXPERTS, 128, 128, device=device)
    given = tokens(weights, 12)
    alone = outputs(weights, given, backend, (12,), "all_to_all")
    assert torch.equal(outputs(weights, given, backend, *setting), alone)
    assert torch.equal(outputs(weights, [tensor[5:6] for tensor in given], backend, (1,), "all_to_all"), alone[5:6])


def test_partial_sums_do_change_them():
    weights = random_weights("float", EXPERTS, 128, 128)
    given = tokens(weights, 12)
    one, two = (
        outputs(weights, given, "torch", counts, "all_to_all", batch_invariant=False) for counts in [(12,), (6, 6)]
    )
    assert not torch.equal(one, two)


@pytest.mark.parametrize(
    ("tables", "cause"), [([COPIES], "has copies"), ([None, [[4, 5, 6, 7], [0, 1, 2, 3]]], "a rebalance")]
)
def test_invariant_experts_refuse_what_would_change_their_bits(tables, cause):
    weights = random_weights("float", EXPERTS, 128, 128)
    with pytest.raises(ArgumentError, match=rf"{cause}.*Config\(batch_invariant=True\)"):
        outputs(weights, tokens(weights, 12), "torch", (6, 6), "all_to_all", *tables, batch_invariant=False)


def shards_add_up_alike(device):
    whole = random_weights("float", EXPERTS, 128, 384, dtype=torch.float32)
    experts = Experts(shard(whole, dist.get_rank(), 3).to(device), batch_invariant=True)
    layer, (x, ids, shares) = MoE(None, experts, tp_group=dist.group.WORLD), tokens(whole.to(device), 64)
    together = layer(x.float(), ids, shares)
    assert torch.equal(layer(x.float()[20:], ids[20:], shares[20:]), together[20:])
    layer = MoE(None, Experts(shard(whole, dist.get_rank(), 3).to(device)), tp_group=dist.group.WORLD)
    layer.experts = experts
    with pytest.raises(ep_comm.Error, match="build the layer with them"):
        layer(x.float(), ids, shares)


def test_three_tensor_parallel_ranks_add_in_one_order(device):
    run_ranks(shards_add_up_alike, 3, device, device=device)


@pytest.mark.slow
@pytest.mark.parametrize("layer", [0, 12, 23])
def test_granite_on_one_two_and_four_ranks(device, layer):
    weights = ep_comm.load_experts(GRANITE, layer, range(32), device=device)
    given = tokens(weights, 16, top_k=8)
    transport = "one_sided" if device.type == "cuda" else "all_to_all"
    one, two, four = (outputs(weights, given, "auto", (16 // ranks,) * ranks, transport) for ranks in (1, 2, 4))
    assert torch.equal(one, two) and torch.equal(one, four) and one.isfinite().all() and one.any()
