"""vLLM's own Triton experts behind the adapter, on two ranks, replayed in a CUDA graph with new tokens and routing."""

import functools
import gc
import importlib

import pytest
import torch
import torch.distributed as dist

import ep_comm
from ep_comm.comm.connecting import resolve_device
from ep_comm.testing import run_ranks
from tests.integrations.vllm_ranks import ENVIRONMENT, HARNESS

pytestmark = [pytest.mark.vllm, pytest.mark.gpu]
FP8 = torch.float8_e4m3fn
COUNTS = [24, 9]


def make_weights(shape, scheme, device):
    """For each GEMM: the stored weights, their scales, and their real values."""
    generator, gemms = torch.Generator().manual_seed(0), []
    for rows, columns in ((2 * shape.intermediate, shape.hidden), (shape.hidden, shape.intermediate)):
        values = torch.randn(shape.experts, rows, columns, generator=generator)
        if scheme == "none":
            values = (values * columns**-0.5).bfloat16().to(device)
            gemms.append((values, None, values.float()))
            continue
        grid = {"fp8_block": (rows // 128, columns // 128), "fp8_token": (rows, 1)}.get(scheme, (1, 1))
        scales = (0.5 + torch.rand(shape.experts, *grid, generator=generator)) * columns**-0.5
        real = scales.repeat_interleave(rows // grid[0], dim=1).repeat_interleave(columns // grid[1], dim=2)
        gemm = values.to(FP8), scales.flatten() if grid == (1, 1) else scales, real * values.to(FP8).float()
        gemms.append(tuple(tensor.to(device) for tensor in gemm))
    return gemms


def make_layer(h, shape, scheme, gemms, between, moe, device):
    from vllm.model_executor.layers.fused_moe.experts.triton_moe import TritonExperts

    expert_map = h.determine_expert_map(moe.ep_size, moe.ep_rank, shape.experts)[1]
    held = torch.arange(shape.experts) if expert_map is None else (expert_map >= 0).nonzero().flatten()
    held, expert_map = slice(held[0], held[-1] + 1), None if expert_map is None else expert_map.to(device)
    (w1, s1), (w2, s2) = ([part if part is None else part[held].clone() for part in gemm[:2]] for gemm in gemms)
    options = {
        "fp8_block": {"block_shape": [128, 128]},
        "fp8_token": {"per_act_token_quant": True, "per_out_ch_quant": True},
        "fp8_tensor": {"a1_scale": torch.tensor(0.0625, device=device), "a2_scale": torch.tensor(1.0, device=device)},
    }.get(scheme, {})
    quantization = h.Quantization.make(None if scheme == "none" else FP8, w1_scale=s1, w2_scale=s2, **options)
    settings = (h.MoEActivation.SILU, shape.experts, expert_map, False)

    def layer(x, weights, ids):
        return layer.kernel.apply(x, w1, w2, weights, ids, *settings)

    def build(between):
        layer.kernel = h.mk.FusedMoEKernel(between, TritonExperts(moe, quantization))

    layer.build = build
    build(between)
    return layer


def exact_result(gemms, x, weights, ids):
    gate, up = torch.einsum("th,enh->ten", x.float(), gemms[0][2]).chunk(2, dim=2)
    outputs = torch.einsum("tei,ehi->teh", gate.sigmoid() * gate * up, gemms[1][2])
    picks = outputs[torch.arange(len(x), device=x.device)[:, None], ids.long()]
    return (picks * (weights * (ids >= 0))[:, :, None]).sum(dim=1)


def relative_error(actual, expected):
    return ((actual.float() - expected.float()).norm() / expected.float().norm()).item()


def record(layer, inputs):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        output = layer(*inputs)
    return graph.replay, output


def replay_with_new_routing(transport, scheme):
    h = importlib.import_module(HARNESS)
    from vllm.model_executor.layers.fused_moe.prepare_finalize import make_moe_prepare_and_finalize_no_dp_ep

    device = resolve_device(None)
    h.init_workspace_manager(device)
    rank, shape = dist.get_rank(), h.Shape(hidden=512, experts=7, top_k=3, intermediate=256)
    gemms = make_weights(shape, scheme, device)
    adapter = functools.partial(h.EpCommPrepareAndFinalize, transport, dist.group.WORLD, timeout_s=120)
    spread = make_layer(h, shape, scheme, gemms, adapter(), shape.layer_config(device=device), device)
    moe = shape.layer_config(h.moe_config.FusedMoEParallelConfig.make_no_parallel(), device)
    alone = make_layer(h, shape, scheme, gemms, make_moe_prepare_and_finalize_no_dp_ep(False), moe, device)
    inputs, errors = [tensor.to(device) for tensor in shape.tokens(COUNTS[rank], rank)], []

    with torch.inference_mode(), h.step(COUNTS, sp_size=1):
        spread(*inputs)
        if transport == "all_to_all":
            with pytest.raises(ep_comm.ArgumentError, match="--enforce-eager"):
                record(spread, inputs)
        else:
            replay, replayed = record(spread, inputs)
        for step in range(1, 5):
            x, weights, ids = shape.tokens(COUNTS[rank], 2 * step + rank)
            if step == 2:
                # Rank 1 receives nothing.
                ids[:] = torch.tensor([2, 0, 3])
            if step == 3:
                ids[-4:] = -1
            if step == 4:
                # A reload makes a new kernel under the old graph. What the old one freed is then overwritten.
                spread.build(adapter())
                gc.collect()
                _overwritten = [torch.zeros(128, dtype=torch.int32, device=device) for _ in range(4096)]
            for static, new in zip(inputs, (x, weights, ids), strict=True):
                static.copy_(new)
            if transport != "all_to_all":
                replay()
            y = spread(*inputs)
            assert transport == "all_to_all" or torch.equal(replayed, y), f"the replay differs in step {step}"
            x, weights, ids = inputs
            unsharded = alone(x, weights * (ids >= 0), ids.clamp(min=0))
            errors.append((relative_error(y, unsharded), relative_error(y, exact_result(gemms, *inputs))))
    return errors


@pytest.mark.parametrize(
    "transport, scheme",
    [
        *(("one_sided", scheme) for scheme in ("none", "fp8_block", "fp8_token", "fp8_tensor", "fp8_dynamic_tensor")),
        ("two_sided", "fp8_block"),
        ("naive", "none"),
        ("all_to_all", "none"),
    ],
)
def test_triton_experts_in_a_graph(transport, scheme, monkeypatch):
    # DeepGEMM would round the block scales, on the machines that have it.
    for name, value in (ENVIRONMENT | {"VLLM_USE_DEEP_GEMM": "0"}).items():
        monkeypatch.setenv(name, value)
    ranks = run_ranks(replay_with_new_routing, 2, transport, scheme, device="cuda", timeout_s=240)
    from_unsharded, from_exact = torch.tensor(ranks).flatten(0, 1).amax(dim=0).tolist()
    print(f"{transport} {scheme}: {from_unsharded:.4f} from vLLM on one rank, {from_exact:.4f} from fp32")
    # e4m3 rounds by 2.7% on average. That enters through the gate, the up projection and the second GEMM's input.
    assert from_exact < (0.01 if scheme == "none" else 0.08)
    # A dynamic per-tensor scale depends on the other rows, so only then do the two quantize differently.
    assert from_unsharded < (0.1 if scheme == "fp8_dynamic_tensor" else 0.015)


def replay_after_refills():
    h = importlib.import_module(HARNESS)
    device, rank, shape = resolve_device(None), dist.get_rank(), h.Shape(hidden=512, experts=4)
    scales = torch.tensor(([64.0, 24.0], [8.0, 32.0])[rank], device=device)
    quantization = h.Quantization.make("nvfp4", a1_gscale=scales, g1_alphas=1 / scales, is_scale_swizzled=False)
    adapter = h.EpCommPrepareAndFinalize("one_sided", dist.group.WORLD, timeout_s=120)
    adapter.post_init_setup(h.ToyExperts(shape.layer_config(device=device), quantization))
    expert_map = h.determine_expert_map(2, rank, shape.experts)[1].to(device)
    inputs = [tensor.to(device) for tensor in shape.tokens(COUNTS[rank], rank)]

    def round_trip(x, weights, ids):
        """Each rank returns a row's first block scale, which is in proportion to the global scale."""
        _, block_scales, _, ids, weights = adapter.prepare(x, weights, ids, 4, expert_map, False, quantization)
        partial = block_scales.view(FP8)[:, :1].bfloat16().repeat(1, shape.hidden)
        adapter.finalize(y := torch.empty_like(x), partial, weights, ids, False, h.ToyExperts.reducer)
        return y

    with h.step(COUNTS, sp_size=1):
        before = round_trip(*inputs)
        replay, y = record(round_trip, inputs)
    scales.data.fill_(16)
    replay()
    adapter.check()
    torch.testing.assert_close(y, 2 * before, rtol=0.01, atol=0)
    dist.barrier(dist.new_group(backend="gloo"))
    scales.data[1] = 16 + rank
    replay()
    with pytest.raises(ep_comm.FaultError, match="global_scale of nan"):
        adapter.check()
    assert y.isnan().all()


def test_a_replay_follows_refilled_nvfp4_scales_or_faults(monkeypatch):
    for name, value in ENVIRONMENT.items():
        monkeypatch.setenv(name, value)
    run_ranks(replay_after_refills, 2, device="cuda", timeout_s=240)
