"""The layer across processes: expert parallelism, tensor parallelism, and both."""

import concurrent.futures
import os

import pytest
import torch
import torch.distributed as dist

import ep_comm
from ep_comm import ArgumentError, Experts, MoE, load_experts
from ep_comm.checkpoints.sharding import shard
from ep_comm.data.weights import Activation, ExpertWeights
from ep_comm.diff.reference import reference_layer
from ep_comm.testing import run_ranks, virtual_ranks
from tests.checkpoints import writers
from tests.checkpoints.writers import relative_error, routed_tokens

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"


def groups(tp_size):
    """This rank's expert-parallel and tensor-parallel groups."""
    grid = torch.arange(dist.get_world_size()).view(-1, tp_size)
    return (dist.new_subgroups_by_enumeration(ranks.tolist())[0] for ranks in (grid.T, grid))


def config(**settings):
    return ep_comm.Config(128, 4, 2, 8, torch.float32, timeout_s=20, **settings)


def identity_weights(ids, tp_rank=0, tp_size=1):
    """relu(1 * x)^2 is x where x is 0 or 1."""
    eye = torch.eye(128).expand(4, -1, -1)
    whole = ExpertWeights.from_tensors(None, eye, eye, activation=Activation("relu2"))
    return shard(whole.select(ids), tp_rank, tp_size)


def _everything_counts_once():
    ep_group, tp_group = groups(2)
    ep_rank, tp_rank = ep_group.rank(), tp_group.rank()
    x, ids, _ = routed_tokens(3 - ep_rank, 128, 4, seed=ep_rank)
    x, shares = (x > 0).float(), torch.tensor([0.25, 0.75]).expand(len(x), 2)
    extras = {"shared_expert": lambda x: 10 * x, "routed_scaling_factor": 2.5}

    with ep_comm.connect(config(), ep_group) as comm:
        experts = Experts(identity_weights(comm.local_experts, tp_rank, 2))
        assert torch.equal(MoE(comm, experts, tp_group=tp_group)(x, ids, shares), x)
        layer = MoE(comm, experts, tp_group=tp_group, **extras)
        assert torch.equal(layer(x, ids, shares), 12.5 * x)
        some = slice(ep_rank)  # one TP group has no token
        assert torch.equal(layer(x[some], ids[some], shares[some]), 12.5 * x[some])

        zeros = torch.zeros(4, 128, 128)
        biased = shard(
            ExpertWeights.from_tensors(zeros, zeros, zeros, biases=(None, None, torch.ones(4, 128))), tp_rank, 2
        )
        assert (MoE(comm, Experts(biased.select(comm.local_experts)), tp_group=tp_group)(x, ids, shares) == 1).all()
        assert (MoE(None, Experts(biased), tp_group=tp_group)(x, ids, shares) == 1).all()

    with ep_comm.connect(config(zero_experts=1), ep_group) as comm, torch.device("meta"):
        layer = MoE(comm, experts, tp_group=tp_group, **extras)
        assert torch.equal(layer(x, ids.masked_fill(ids == 3, 4), shares), 12.5 * x)

    # Two communicators that each serve half of the experts, whole.
    with ep_comm.connect(config(placement=[[2 * tp_rank], [2 * tp_rank + 1]]), ep_group) as comm:
        layer = MoE(comm, Experts(identity_weights(comm.local_experts)), tp_group=tp_group, **extras)
        assert torch.equal(layer(x, ids, shares), 12.5 * x)
    halves = Experts(identity_weights([tp_rank, tp_rank + 2]))
    assert torch.equal(MoE(None, halves, tp_group=tp_group, **extras)(x, ids, shares), 12.5 * x)

    with ep_comm.connect(config()) as comm:
        return torch.equal(MoE(comm, Experts(identity_weights(comm.local_experts)), **extras)(x, ids, shares), 12.5 * x)


def test_tp_the_shared_expert_the_scaling_and_the_down_bias_each_count_once():
    assert run_ranks(_everything_counts_once, 4, device="cpu") == [True] * 4


def _mistakes():
    rank, everyone = dist.get_rank(), dist.group.WORLD
    x, ids, shares = routed_tokens(3, 128, 4)

    def build(tp_rank, tp_size, **arguments):
        return MoE(None, Experts(identity_weights(range(4), tp_rank, tp_size)), tp_group=everyone, **arguments)

    for tp_rank, tp_size in ((0, 1), (0, 2), (rank, 4)):
        with pytest.raises(ArgumentError, match=f"count once.*tp_rank 0 of tp_size {tp_size}"):
            build(tp_rank, tp_size)
    with pytest.raises(ArgumentError, match="unknown format 'fp7'"):
        build(rank, 2, format="fp7" if rank else "none")
    with pytest.raises(ep_comm.MismatchError, match="routed_scaling_factor"):
        build(rank, 2, routed_scaling_factor=1 + rank)
    with pytest.raises(ep_comm.MismatchError, match="same tokens"):
        build(rank, 2)(x[rank:], ids[rank:], shares[rank:])
    with pytest.raises(ep_comm.MismatchError, match="zero_experts"):
        build(rank, 2, num_experts=4, zero_experts=rank)
    # Two threads whose turns come in another order on each rank.
    with concurrent.futures.ThreadPoolExecutor(1) as pool, pytest.raises(ep_comm.MismatchError, match="one order"):
        pool.submit(build(rank, 2), x + rank, ids, shares).result()

    def fail(_):
        raise RuntimeError("out of ideas")

    for mistake in ("overlap", "experts", "shared expert", "grad", "placement"):
        with ep_comm.connect(config()) as comm:
            experts = Experts(identity_weights(comm.local_experts))
            if mistake == "overlap":
                with pytest.raises(ArgumentError, match="share both tp_group and the communicator"):
                    MoE(comm, experts, tp_group=everyone)
                continue
            layer = MoE(comm, fail if rank and mistake == "experts" else experts, shared_expert=torch.neg)
            if rank and mistake == "shared expert":
                layer.shared_expert = fail
            if mistake == "placement":
                comm.set_placement([[0, 1], [3, 2]])
            phrase = {"grad": "requires grad", "placement": r"serves \[3, 2\]"}.get(mistake, "out of ideas")
            with pytest.raises(Exception if rank else ep_comm.FaultError, match=phrase):
                layer(x.clone().requires_grad_(rank == 1 and mistake == "grad"), ids, shares)
    return True


def test_a_mistake_on_one_rank_raises_on_all():
    assert run_ranks(_mistakes, 2, device="cpu") == [True] * 2


def _a_tp_rank_fails_and_carries_on():
    rank = dist.get_rank()
    x, ids, shares = torch.ones(3, 128), torch.zeros(3, 2, dtype=torch.int64), torch.ones(3, 2)
    layer, other = (MoE(None, lambda batch: batch.activations.values, tp_group=dist.group.WORLD) for _ in range(2))
    with pytest.raises(ArgumentError if rank else ep_comm.FaultError, match="topk_weights must be"):
        layer(x, ids, shares.double() if rank else shares)
    assert torch.equal(layer(10 * x, ids, shares), 20 * x)

    assert torch.equal(other(x, ids, shares), 2 * x)
    if rank:
        os._exit(0)
    with pytest.raises(ep_comm.FaultError, match="sum over tp_group failed"):
        other(x, ids, shares)
    return True


def test_a_failed_step_is_never_summed_with_the_next():
    assert run_ranks(_a_tp_rank_fails_and_carries_on, 2, device="cpu", timeout_s=60, may_die=[1])[0]


def _errors(folders, tp_sizes, layer_number=0, dtype=None):
    """For each checkpoint and TP size, this rank's error against the unsharded reference."""
    errors = []
    for tp_size in tp_sizes:
        ep_group, tp_group = groups(tp_size)
        for folder in folders:
            settings = ep_comm.Config.from_model(folder, max_tokens_per_rank=16, **({"dtype": dtype} if dtype else {}))
            with ep_comm.connect(settings, ep_group) as comm:
                weights = load_experts(folder, layer_number, comm.local_experts, tp_group.rank(), tp_size, dtype=dtype)
                layer = MoE(comm if comm.size > 1 else None, Experts(weights), tp_group=tp_group)
                shape = (9 + comm.rank, settings.hidden_size, settings.num_experts, settings.top_k)
                x, ids, shares = routed_tokens(*shape, seed=comm.rank, dtype=settings.dtype, device=comm.device)
                y = layer(x, ids, shares)
            if tp_group.rank() == 0:
                seen = ep_comm.quantize(x, layer.format, layer.global_scale).dequantize()
                errors.append(
                    relative_error(
                        y, reference_layer(seen, ids, shares, load_experts(folder, layer_number, dtype=dtype))
                    )
                )
    return errors


def test_checkpoints_match_the_unsharded_layer_at_every_split_of_four_ranks(tmp_path):
    folders = [
        writers.write(tmp_path / "awq", writers.awq(), inner=768).folder,
        writers.write(tmp_path / "w4a4", writers.modelopt_nvfp4(), inner=80).folder,
        writers.write_gpt_oss(tmp_path / "gpt-oss", packed=True).folder,
    ]
    errors = sum(run_ranks(_errors, 4, folders, (1, 2, 4), 0, torch.float32, device="cpu"), [])
    assert len(errors) == 3 * (4 + 2 + 1) and max(errors) < 1e-6


@pytest.mark.parametrize("inner, tp_size", [(768, 4), (768, 8), (1536, 8)])
def test_int4_shards_that_cut_through_groups_sum_to_the_layer(inner, tp_size, tmp_path, device):
    writers.write(tmp_path, writers.gptq(), inner=inner)
    tokens = routed_tokens(5, 128, 4, dtype=torch.bfloat16, device=device)
    total = 0
    for rank in range(tp_size):
        experts = Experts(load_experts(tmp_path, 0, None, rank, tp_size, device=device))
        total += MoE(None, lambda batch, experts=experts: experts(batch))(*tokens).float()
    assert relative_error(total, reference_layer(*tokens, load_experts(tmp_path, device=device))) < 2**-7


def test_a_shared_expert_overlaps_on_peer_memory(device):
    def step(comm):
        x, ids, _ = routed_tokens(3 - comm.rank, 128, 4, seed=comm.rank, device=device)
        x, experts = (x > 0).float(), Experts(identity_weights(comm.local_experts).to(device), "torch")
        layer = MoE(comm, experts, shared_expert=lambda x: 10 * x, routed_scaling_factor=2.5)
        return torch.equal(layer(x, ids, torch.full(ids.shape, 0.5, device=device)), 12.5 * x)

    with virtual_ranks(config(), 2, "one_sided", device=device) as ranks:
        assert ranks.run(step) == [True] * 2


@pytest.mark.gpu
def test_ep_2_by_tp_2_on_the_gpu(tmp_path):
    folder = writers.write(tmp_path, writers.awq(), inner=384).folder
    errors = sum(run_ranks(_errors, 4, [folder], (2,), timeout_s=240), [])
    assert len(errors) == 2 and max(errors) < 2**-7


@pytest.mark.slow
@pytest.mark.parametrize("scheme, largest_loss", [("int4", 0.13), ("nvfp4", 0.10)])
def test_granite_quantized_by_compressed_tensors(scheme, largest_loss, tmp_path):
    from examples.quantize_experts import quantize_checkpoint

    quantize_checkpoint(GRANITE, scheme, tmp_path, layers=[12])
    for layer, bounds in ((12, (0.05, largest_loss)), (11, (0, 0))):
        ours, original = (
            load_experts(model, layer, [0, 31], device="cpu").dequantize() for model in (tmp_path, GRANITE)
        )
        assert all(bounds[0] <= loss <= bounds[1] for loss in map(relative_error, ours, original))
    for name, ranks, tp_size in (("EP 2 x TP 2", 4, 2), ("TP 8", 8, 8)):
        errors = sum(run_ranks(_errors, ranks, [tmp_path], (tp_size,), 12), [])
        print(f"{scheme}, {name}: relative error {max(errors):.2e}")
        assert max(errors) < 2**-7
