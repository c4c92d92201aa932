"""VLLM_BATCH_INVARIANT, with ep_comm as the whole layer and behind vLLM's experts."""

import dataclasses
import os
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import ep_comm
from tests.integrations.test_vllm_whole_formats import BF16, small, whole
from tests.integrations.vllm_ranks import on_ranks

pytestmark = pytest.mark.vllm
# Expert 0 has a copy in the second.
PLACEMENTS = ([0, 1, 2, -1, -1], [-1, -1, -1, 0, 1]), ([0, -1, 1, -1, 2], [0, 1, -1, 2, -1])


def turn_on():
    os.environ["VLLM_BATCH_INVARIANT"] = "1"


def with_eplb(moe):
    moe.moe_parallel_config = dataclasses.replace(moe.moe_parallel_config, enable_eplb=True)
    return moe


def with_lora(layer):
    mapping = SimpleNamespace(token_lora_mapping=torch.zeros(64, dtype=torch.int32))
    layer.adapter.set_lora_context(SimpleNamespace(punica_wrapper=SimpleNamespace(token_mapping_meta=mapping)))
    return layer


@pytest.mark.sample(1)
@pytest.mark.parametrize("transport", ["all_to_all", "one_sided", "two_sided", "two_level", "naive"])
@on_ranks(2)
def test_behind_vllms_experts_neither_batch_nor_placement_shows(h, transport):
    shape, rank = h.Shape(top_k=4), dist.get_rank()
    inputs = shape.tokens(9, rank)

    def outputs():
        layers = [h.Layer(transport, shape=shape, expert_map=maps[rank]) for maps in PLACEMENTS]
        return layers[0](*inputs), layers[1](*inputs), layers[1](*(tensor[4:5] for tensor in inputs))

    assert not torch.equal(*outputs()[:2])
    turn_on()
    lines, (first, moved, alone) = h.log_lines(), outputs()
    h.assert_near(first, h.toy_result(*inputs))
    assert torch.equal(first, moved) and torch.equal(first[4:5], alone)
    assert lines()[-1].endswith("format none, batch-invariant"), lines()


@on_ranks(2)
def test_lora_keeps_its_rows_and_what_would_change_bits_is_refused(h):
    turn_on()
    inputs, layer = h.Shape().tokens(9, dist.get_rank()), with_lora(h.Layer("all_to_all"))
    together = layer(*inputs)
    assert layer.experts.received[2].shape[1] == 2
    assert torch.equal(together[4:5], layer(*(tensor[4:5] for tensor in inputs)))
    with pytest.raises(ep_comm.ArgumentError, match="VLLM_BATCH_INVARIANT: .* with LoRA"):
        with_lora(h.Layer("all_to_all", moe=with_eplb(h.Shape().layer_config())))(*inputs)
    with pytest.raises(ep_comm.ArgumentError, match="VLLM_BATCH_INVARIANT: .* one dynamic scale"):
        h.Layer("all_to_all", h.Quantization.make(h.FP8))


@pytest.mark.sample(1)
@pytest.mark.parametrize("kind, backend", [("bf16", "torch"), ("fp8_block", "triton"), ("compressed_int4", "triton")])
@on_ranks(2)
def test_the_whole_layer_has_the_bits_of_one_rank(h, tmp_path, kind, backend):
    turn_on()
    if backend == "triton":
        os.environ["EP_COMM_TRANSPORT"] = "one_sided"
        whole().use_triton_experts()
    model = dataclasses.replace(small(kind, 128), top_k=3)
    served, lines = whole().Served(model, tmp_path, dp=2, ep=True), h.log_lines()
    x, weights, ids = h.Shape(256, 4, 3).tokens(12, dist.get_rank())
    layer = served.block().experts.routed_experts
    with served.step([12, 12]):
        together = layer.forward_modular(x, weights, ids)
    with served.step([1, 1]):
        alone = layer.forward_modular(x[5:6], weights[5:6], ids[5:6])
    assert torch.equal(together[5:6], alone)
    assert any(line.endswith(", batch-invariant") for line in lines()), lines()

    all_four = ep_comm.load_experts(whole().saved(model, tmp_path), 0, device="cpu")
    own, _ = dist.new_subgroups(1)
    comm = ep_comm.connect(ep_comm.Config(256, 4, 3, 32, batch_invariant=True), own, "all_to_all")
    one_rank = ep_comm.MoE(comm, ep_comm.Experts(all_four, backend, batch_invariant=True))
    assert torch.equal(together, one_rank(x, ids, weights, 12))


@pytest.mark.slow
@on_ranks(2)
def test_the_whole_layer_cuts_long_steps_and_refuses_eplb_over_vllms_all_reduce(h, tmp_path):
    turn_on()
    with mock.patch("ep_comm.integrations.vllm._whole.steps.MOST_RETURNED_PICKS", 8):
        cut, moving = (whole().Served(small("bf16"), tmp_path, tp=2, ep=True) for _ in range(2))
    assert cut.error() < BF16
    assert cut.block().experts.routed_experts.quant_method.steps.connect().comm.config.max_tokens_per_rank == 4
    with_eplb(moving.block().experts.moe_config)
    with pytest.raises(ep_comm.ArgumentError, match="VLLM_BATCH_INVARIANT: .* tensor-parallel ranks"):
        moving.error()
