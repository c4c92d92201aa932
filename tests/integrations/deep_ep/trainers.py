"""Trains two MoE layers with Megatron's or torchtitan's own dispatcher on our DeepEP API, beside a dense model.

    PYTHONPATH=<their source> python -m tests.integrations.deep_ep.trainers megatron_v1 megatron_v2 torchtitan

It prints each error relative to the dense model in fp32, and that of the same dense model in bf16.
"""

import argparse
import os
import types

import torch
import torch.distributed as dist

from ep_comm.integrations import deep_ep
from ep_comm.testing import run_ranks
from tests.integrations.deep_ep.common import here

EXPERTS, TOP_K, HIDDEN, LAYERS, TOKENS = 8, 3, 64, 2, 24


def megatron(backend):
    from megatron.core.transformer.moe.token_dispatcher import MoEFlexTokenDispatcher
    from megatron.core.transformer.transformer_config import TransformerConfig

    world, local = dist.group.WORLD, EXPERTS // dist.get_world_size()
    config = TransformerConfig(
        num_layers=LAYERS,
        hidden_size=HIDDEN,
        num_attention_heads=1,
        num_moe_experts=EXPERTS,
        moe_router_topk=TOP_K,
        moe_token_dispatcher_type="flex",
        moe_flex_dispatcher_backend=backend,
        add_bias_linear=False,
    )
    groups = types.SimpleNamespace(ep=world, tp_ep=world, expt_tp=dist.new_subgroups(1)[0])
    dispatcher = MoEFlexTokenDispatcher(local, [world.rank() * local + slot for slot in range(local)], config, groups)

    def layer(x, ids, weights, experts):
        probs = weights.new_zeros((len(x), EXPERTS)).scatter(1, ids, weights)
        arrived = dispatcher.token_dispatch(*dispatcher.dispatch_preprocess(x, probs > 0, probs))
        rows, counts, shares = dispatcher.dispatch_postprocess(*arrived)
        results = (experts(rows, counts) * shares[:, None]).to(x.dtype)
        return dispatcher.combine_postprocess(dispatcher.token_combine(dispatcher.combine_preprocess(results)))

    return layer


def torchtitan():
    from torchtitan.distributed.deepep import deepep
    from torchtitan.models.common.token_dispatcher import DeepEPTokenDispatcher

    # It registers these for CUDA alone.
    deepep._lib.impl("dispatch", deepep._dispatch_op_impl, "CPU")
    deepep._lib.impl("combine", deepep._combine_op_impl, "CPU")
    sizes = {"num_experts": EXPERTS, "top_k": TOP_K, "num_max_tokens_per_rank": 2 * TOKENS, "hidden_dim": HIDDEN}
    # Without gradients, it then expands the rows and takes no host sync.
    dispatcher = DeepEPTokenDispatcher(DeepEPTokenDispatcher.Config(**sizes, cudagraphable=True))
    dispatcher.wire_meshes(ep_mesh=dist.DeviceMesh.from_group(dist.group.WORLD, here().type))

    def layer(x, ids, weights, experts):
        rows, counts, state = dispatcher.dispatch(x, weights, ids, None)
        return dispatcher.combine(experts(rows, counts), state, x)

    return layer


TRAINERS = {
    "megatron_v1": lambda: megatron("deepep"),
    "megatron_v2": lambda: megatron("deepepv2"),
    "torchtitan": torchtitan,
}


def draw(seed, *shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).bfloat16().to(here())


def dense(x, ids, weights, matrices):
    everything = torch.einsum("th,ehw->tew", x, matrices).tanh()
    return (everything.gather(1, ids[..., None].expand(-1, -1, HIDDEN)) * weights[..., None]).sum(1).to(x.dtype)


def spread(layer):
    def run(x, ids, weights, matrices):
        def experts(rows, counts):
            *parts, spare = rows.tensor_split(counts.cumsum(0).tolist())
            own = matrices.chunk(dist.get_world_size())[dist.get_rank()]
            results = [(part @ matrix).tanh() for part, matrix in zip(parts, own, strict=True)]
            return torch.cat([*results, torch.full_like(spare, torch.nan)])

        return layer(x, ids, weights, experts)

    return run


def step(layer, dtype, seed, last_expert):
    """The picks are drawn, so that rounding can't change them. Their weights come from a router."""
    seed = 100 * seed + 10 * dist.get_rank()
    x = draw(seed, TOKENS, HIDDEN).to(dtype).requires_grad_()
    routers = (draw(1, LAYERS, HIDDEN, EXPERTS) / 8).float().requires_grad_()
    matrices = (draw(2, LAYERS, EXPERTS, HIDDEN, HIDDEN) / 8).to(dtype).requires_grad_()
    y = x
    for index in range(LAYERS):
        ids = draw(seed + 3 + index, TOKENS, last_expert).topk(TOP_K).indices
        y = layer(y, ids, (y.float() @ routers[index]).gather(1, ids).softmax(1), matrices[index])
    if not torch.is_grad_enabled():
        return {"output without gradients": y}
    y.backward(draw(seed + 9, TOKENS, HIDDEN).to(dtype))
    of_experts = matrices.grad.float()
    dist.all_reduce(of_experts)
    return {"output": y.detach(), "x": x.grad, "routers": routers.grad, "experts": of_experts}


def errors_of(trainer):
    deep_ep.install()
    layer, worst = spread(TRAINERS[trainer]()), {}
    # In the second step, only the first half of the ranks gets any row.
    for seed, (last_expert, with_gradients) in enumerate([(EXPERTS, True), (EXPERTS // 2, True), (EXPERTS, False)]):
        with torch.set_grad_enabled(with_gradients):
            runs = (dense, torch.float32), (layer, torch.bfloat16), (dense, torch.bfloat16)
            wanted, *others = (step(*run, seed, last_expert) for run in runs)
        for name, exact in wanted.items():
            errors = torch.stack([(other[name].float() - exact).norm() / exact.norm() for other in others]).cpu()
            worst[name] = torch.maximum(errors, worst.get(name, errors))
    return worst


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("trainers", nargs="+", choices=TRAINERS)
    parser.add_argument("--ranks", type=int, default=2, choices=(2, 4, 8))
    arguments, all_match = parser.parse_args(), True
    os.environ["TORCHDYNAMO_DISABLE"] = "1"
    for trainer in arguments.trainers:
        by_rank = run_ranks(errors_of, arguments.ranks, trainer)
        for name in by_rank[0]:
            ours, rounding = torch.stack([errors[name] for errors in by_rank]).amax(0).tolist()
            all_match &= (matches := ours <= 2 * rounding)
            print(f"{trainer:12} {name:25} {ours:.4f} (dense in bf16: {rounding:.4f}) {'ok' if matches else 'WRONG'}")
    raise SystemExit(not all_match)


if __name__ == "__main__":
    main()
