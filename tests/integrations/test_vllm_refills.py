"""NVFP4 input scales that change after the ranks have agreed on one."""

import os
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import ep_comm
from ep_comm.integrations.vllm import register
from tests.integrations.test_vllm_formats import check_round_trip, nvfp4
from tests.integrations.test_vllm_guard import start_worker
from tests.integrations.vllm_ranks import on_ranks

pytestmark = pytest.mark.vllm
OLD = [64.0, 24.0, 16.0], [8.0, 32.0]
# The first expert of each rank has the same scale, so no header shows a disagreement.
NEW = [16.0, 4.0, 32.0], [16.0, 64.0]
COUNTS = [3, 2]


def refill(quantization, scales, write=lambda old, new: old.data.copy_(new)):
    new = torch.tensor(scales[dist.get_rank()], device=quantization.a1_gscale.device)
    write(quantization.a1_gscale, new)
    write(quantization.g1_alphas, 1 / new)


def as_on_a_gpu(h):
    """A layer whose scales the host can't read without a sync."""
    layer = h.Layer("naive", nvfp4(h, OLD[dist.get_rank()]))
    layer.adapter._quantized_wire.input_scale._is_on_host = False
    return layer


@on_ranks(2)
def test_writes_that_torch_does_not_count(h):
    for under_inference, write in (
        (False, lambda old, new: old.data.copy_(new)),
        (False, lambda old, new: setattr(old, "data", new)),
        (True, torch.Tensor.copy_),
    ):
        with torch.inference_mode(under_inference):
            quantization = nvfp4(h, OLD[dist.get_rank()])
            layer = h.Layer("naive", quantization)
            # In the second, rank 1 gets what it has already, and so can't tell by itself.
            for scales, agreed in ((NEW, 4), (([4.0, 2.0, 4.0], [4.0, 4.0]), 2)):
                refill(quantization, scales, write)
                check_round_trip(h, layer, COUNTS)
                assert set(quantization.a1_gscale.tolist()) == {agreed}


@on_ranks(2)
def test_where_the_host_cannot_look_a_step_follows_or_faults(h):
    layers = [as_on_a_gpu(h) for _ in range(3)]
    inputs = layers[0].shape.tokens(COUNTS[dist.get_rank()], 0)

    def forward():
        with h.step(COUNTS, sp_size=1):
            for layer in layers:
                layer(*inputs)

    for layer in layers:
        refill(layer.experts.quant_config, NEW, torch.Tensor.copy_)
    forward()
    assert [layer.experts.a1_gscale.unique().tolist() for layer in layers] == [[4]] * 3

    last = layers[-1]
    refill(last.experts.quant_config, ([2.0] * 3, [2.0] * 2))
    scales = "ep_comm.integrations.vllm._input_scale"
    with mock.patch(f"{scales}.InputScale._agree") as agree:
        check_round_trip(h, last, COUNTS)
        with mock.patch(f"{scales}._nan_unless_uniform", side_effect=lambda scale, _: scale) as check:
            forward()
    assert not agree.called and check.call_count == 1
    last.adapter.check()

    refill(last.experts.quant_config, ([2.0] * 3, [2.0, 64.0]))
    for call in (forward, last.adapter.check):
        with pytest.raises(ep_comm.FaultError, match="rank 1.*global_scale of nan"):
            call()


@on_ranks(2)
def test_the_plugin_follows_a_refill_before_a_replay(h):
    os.environ["EP_COMM_TRANSPORT"] = "naive"
    register()
    layer, worker = as_on_a_gpu(h), start_worker(h)
    quantization = layer.experts.quant_config
    read_by_graphs = quantization.a1_gscale[:1]
    refill(quantization, NEW, torch.Tensor.copy_)
    if dist.get_rank() == 0:
        worker.execute_model(SimpleNamespace(total_num_scheduled_tokens=0))
        assert read_by_graphs.item() == 16
        worker.execute_dummy_batch()
    else:
        worker.execute_model(SimpleNamespace(total_num_scheduled_tokens=2))
    assert read_by_graphs.item() == 4 and set(quantization.g1_alphas.tolist()) == {1 / 4}


@on_ranks(2)
def test_ranks_that_refill_different_layers_do_not_mix_their_scales(h):
    layer = [as_on_a_gpu(h) for _ in range(2)][dist.get_rank()]
    refill(layer.experts.quant_config, NEW, torch.Tensor.copy_)
    with pytest.raises(ep_comm.MismatchError, match="input scales of MoE layer [01], but this rank on the input"):
        layer.adapter._quantized_wire.global_scale()
    assert layer.experts.a1_gscale.tolist() == NEW[dist.get_rank()]


@on_ranks(1)
def test_tensorrt_llms_multiples_of_the_alphas_follow(h):
    from vllm.model_executor.layers.fused_moe.experts.trtllm_nvfp4_moe import TrtLlmNvFp4ExpertsModular

    ones = torch.ones(5)
    quantization = nvfp4(h, [8.0] * 5, a2_gscale=3 * ones, gemm1_clamp_limit=7.0, gemm1_beta=0.5)
    with mock.patch("torch.accelerator.current_device_index", return_value="cpu"):
        layer = h.Layer("naive", quantization, expert_map=range(5), kind=TrtLlmNvFp4ExpertsModular)
    module = torch.nn.Module()
    module.w13_weight_scale_2, module.w2_weight_scale_2 = quantization.g1_alphas, ones.clone()
    module.w13_input_scale = module.w2_input_scale = ones
    layer.experts.process_weights_after_loading(module)
    refill(quantization, [[16.0, 4.0, 32.0, 8.0, 8.0]])
    assert layer.adapter._quantized_wire.global_scale().item() == 4
    derived = module.g1_scale_c, module.gemm1_clamp_limit, module.gemm1_beta
    assert [tensor.unique().tolist() for tensor in derived] == [[3 / 4], [7 * 4], [0.5 * 4]]
