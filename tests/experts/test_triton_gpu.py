"""The Triton experts at real sizes, and in CUDA graphs."""

import dataclasses

import pytest
import torch
import triton

from benchmarks.expected import expected_output, live_rows, worst_row_error
from benchmarks.random_experts import GPT_OSS, WEIGHT_FORMATS, random_weights
from ep_comm import Experts, Quantized
from tests.experts.checks import TOLERANCES, assert_matches
from tests.experts.generators import make_batch, random_batch

pytestmark = pytest.mark.gpu

# (local experts, hidden, intermediate), top_k, the share of picks that are served, and further options.
MODELS = {
    "qwen3": ((128, 2048, 768), 8, 1, {}),
    "qwen3-tp4": ((128, 2048, 192), 8, 1, {}),
    "qwen3-tp8": ((128, 2048, 96), 8, 1, {}),
    "gpt-oss": ((32, 2880, 2880), 4, 1, {"activation": GPT_OSS, "bias": True}),
    "deepseek-ep8": ((32, 7168, 2048), 8, 1 / 8, {}),
}
ACTIVATIONS = {"mxfp4": "mxfp8_swizzled", "nvfp4": "nvfp4_swizzled"}


@pytest.fixture(autouse=True)
def release_memory():
    """Several test processes share the GPU."""
    yield
    torch.cuda.empty_cache()


@pytest.mark.diagonal
@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize("format", WEIGHT_FORMATS)
def test_real_shapes(format, model):
    shape, top_k, served, options = MODELS[model]
    weights = random_weights(format, *shape, device="cuda", **options)
    experts = Experts(weights, "triton")
    assert_matches(weights, random_batch(weights, 8, top_k, served=served), experts)
    quantized = ACTIVATIONS.get(format, weights.format)
    assert_matches(weights, random_batch(weights, 2000, top_k, quantized, served=served), experts)


@pytest.mark.parametrize("format", ["float", "fp8_block"])
def test_experts_past_two_billion_weights(format):
    weights = random_weights(format, 66, 4096, 4096, device="cuda")
    x = torch.randn(2, 4096, dtype=weights.dtype, device="cuda")
    assert_matches(weights, make_batch(x, [[0], [65]], [[1], [1]], weights.format))


@pytest.mark.parametrize(("rows", "top_k"), [(300_000, 1), (16_384, 20)])
def test_rows_and_picks_past_two_billion_elements(rows, top_k):
    weights = random_weights("float", 2, 7168, 64, device="cuda")
    ends = random_batch(weights, 2, top_k, served=1)
    x = torch.zeros(rows, 7168, dtype=weights.dtype, device="cuda")
    ids, shares = torch.full((rows, top_k), -1, device="cuda").int(), torch.zeros(rows, top_k, device="cuda")
    x[[0, -1]], ids[[0, -1]], shares[[0, -1]] = ends.activations.values, ends.local_ids, ends.topk_weights
    batch = dataclasses.replace(
        ends, activations=Quantized("none", x), local_ids=ids, topk_weights=shares, expert_output=torch.empty_like(x)
    )
    output = Experts(weights, "triton")(batch)[[0, -1]]
    assert worst_row_error(output, expected_output(weights, ends), ends) < TOLERANCES[weights.dtype]


@pytest.mark.parametrize(("format", "activations"), [("fp8_block", "fp8_block"), ("int4", "nvfp4_swizzled")])
def test_after_warm_up_nothing_compiles_and_graphs_replay_new_routing(monkeypatch, format, activations):
    weights = random_weights(format, 8, 512, 256, device="cuda")
    experts = Experts(weights)
    experts.warm_up(activations)
    batches = [random_batch(weights, 100, 4, activations, seed=seed) for seed in range(3)]
    monkeypatch.setattr(triton, "compile", None)
    for rows in (1, 17, 200, 3000):
        assert_matches(weights, random_batch(weights, rows, 4, activations), experts)

    captured, graph = batches[0], torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        experts(captured)
    for batch in batches[1:]:
        for name in ("values", "scales"):
            getattr(captured.activations, name).copy_(getattr(batch.activations, name))
        captured.local_ids.copy_(batch.local_ids)
        captured.topk_weights.copy_(batch.topk_weights)
        graph.replay()
        live = live_rows(batch)
        assert torch.equal(captured.expert_output[live], assert_matches(weights, batch, experts)[live])
