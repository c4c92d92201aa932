"""vLLM's `FusedMoEKernel` drives the adapter with every quant config, against vLLM's own reference quantizers."""

import dataclasses
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import ep_comm
from tests.integrations.vllm_ranks import on_ranks

pytestmark = pytest.mark.vllm
FP8 = torch.float8_e4m3fn


def nvfp4(h, global_scales, **options):
    """Alphas undo the input scale, and the toy's weights have none."""
    scales = torch.tensor(global_scales)
    return h.Quantization.make("nvfp4", a1_gscale=scales, g1_alphas=1 / scales, **options)


def configs(h):
    make, held = h.Quantization.make, h.Shape().layer_config().num_local_experts
    return {
        "none": make(weight_dtype="int4", block_shape=[0, 128]),
        "fp8_tensor": make(FP8, a1_scale=torch.tensor(0.046875)),
        "fp8_token": make(FP8, per_act_token_quant=True),
        "fp8_block": make(FP8, block_shape=[128, 128]),
        "fp8_block_ue8m0": make(FP8, block_shape=[128, 128]),
        "int8_token": make(torch.int8, per_act_token_quant=True),
        "mxfp8": make("mxfp8", block_shape=[1, 32], is_scale_swizzled=False),
        "mxfp8_swizzled": make("mxfp8", block_shape=[1, 32]),
        "nvfp4": nvfp4(h, [64.0] * held, is_scale_swizzled=False),
        "nvfp4_swizzled": nvfp4(h, [64.0] * held),
    }


def check_round_trip(h, layer, counts, ue8m0=False):
    """What arrives, bit for bit, and what returns."""
    quantization, rank = layer.experts.quant_config, dist.get_rank()
    inputs = [layer.shape.tokens(count, seed) for seed, count in enumerate(counts)]
    with h.step(counts, sp_size=1):
        y = layer(*inputs[rank])

    x, weights, ids = (torch.cat(parts) for parts in zip(*inputs, strict=True))
    values, scales = h.reference_quantize(x, quantization, ue8m0)
    got_values, got_scales, got_weights = layer.experts.received
    rows = h.find_rows(got_weights, weights)
    live = (rows >= 0)[:, None]
    assert sorted(rows[rows >= 0].tolist()) == (layer.expert_map[ids] >= 0).any(dim=1).nonzero().flatten().tolist()
    torch.testing.assert_close(h.widen(got_values), values[rows] * live, rtol=0, atol=0)
    if scales is None or scales.dim() < 2:
        assert got_scales is scales or torch.equal(got_scales, scales)
    else:
        expected = (scales.view(torch.uint8)[rows] * live).view(scales.dtype)
        if quantization.quant_dtype in ("nvfp4", "mxfp8") and quantization.is_scale_swizzled:
            expected = h.reference_swizzle(expected)
        torch.testing.assert_close(got_scales, expected, rtol=0, atol=0)

    real = h.real_values(values, scales, dataclasses.replace(quantization, is_scale_swizzled=False))
    real = real if quantization.a1_gscale is None else real / quantization.a1_gscale[0]
    h.assert_near(y, h.toy_result(real[:, : y.shape[1]], weights, ids).split(counts)[rank])


@pytest.mark.parametrize("transport", ep_comm.TRANSPORTS)
@on_ranks(2)
def test_every_format(h, transport):
    lines, cases = h.log_lines(), configs(h)
    # No quant config asks for MXFP4 rows: see `test_refusals`.
    # And vLLM's DeepGEMM experts lay out their own scales.
    unasked = {
        "mxfp4",
        "mxfp4_swizzled",
        "fp8_block_column_major",
        "fp8_block_ue8m0_column_major",
        "fp8_block_ue8m0_packed",
    }
    assert set(ep_comm.FORMATS) - set(cases) == unasked
    for format, quantization in cases.items():
        ue8m0 = format.endswith("ue8m0")
        with mock.patch("vllm.utils.deep_gemm.is_deep_gemm_e8m0_used", return_value=ue8m0):
            layer = h.Layer(transport, quantization)
        # Where ranks have fixed shares, 2 x 70 rows pass the 128 of a swizzled tile.
        check_round_trip(h, layer, [70, 33], ue8m0)
        assert lines()[-1].endswith(f"transport {transport}, 2 ranks, format {format}"), lines()


@pytest.mark.parametrize("transport", ["naive", "one_sided"])
@on_ranks(2)
def test_mx_alignment_pads_the_rows_but_not_the_output(h, transport):
    quantization = dataclasses.replace(h.Quantization.make("mxfp8", weight_dtype="mxfp4"), mx_alignment=256)
    layer = h.Layer(transport, quantization)
    check_round_trip(h, layer, [5, 3])
    assert layer.experts.received[0].shape[1] == 256


@on_ranks(2)
def test_deferred_quantization_sends_plain_rows(h):
    make, (x, weights, ids) = h.Quantization.make, h.Shape().tokens(4, dist.get_rank())
    for quantization in (make(FP8, block_shape=[128, 128]), make("mxfp8"), make("nvfp4"), make("mxfp4")):
        layer = h.Layer("all_to_all", quantization, expects_unquantized_inputs=True)
        h.assert_near(layer(x, weights, ids), h.toy_result(x, weights, ids))
        assert layer.experts.received[0].dtype == torch.bfloat16 and layer.experts.received[1] is None


@on_ranks(2)
def test_kernels_that_apply_a_static_scale_themselves_get_it_with_plain_rows(h):
    scale = torch.tensor(0.5)
    quantization = h.moe_config.mxfp4_w4a8_moe_quant_config(None, None, a1_scale=scale)
    layer, (x, weights, ids) = h.Layer("all_to_all", quantization), h.Shape().tokens(4, dist.get_rank())
    # The toy multiplies by whatever scale it gets.
    h.assert_near(layer(x, weights, ids), h.toy_result(x * scale, weights, ids))


@on_ranks(2)
def test_per_tensor_scales_that_differ_between_ranks(h):
    rank, lines = dist.get_rank(), h.log_lines()
    _, weights, ids = h.Shape().tokens(6, rank)
    x = torch.full((6, 160), (7.0, 448.0)[rank], dtype=torch.bfloat16)
    # vLLM's op is compiled, so its plain-torch twin stands in. The GPU test runs the real one.
    with mock.patch("vllm._custom_ops.scaled_fp8_quant", lambda x, scale, **_: h.quantize_fp8(x, scale)):
        for scale, reason in ((None, "one dynamic scale"), (torch.tensor(2.0**rank), "static scales differ")):
            layer = h.Layer("naive", h.Quantization.make(FP8, a1_scale=scale))
            h.assert_near(layer(x, weights, ids), h.toy_result(x, weights, ids))
            assert layer.experts.received[0].dtype == FP8 and layer.experts.received[1].numel() == 1
            assert reason in lines()[-1], lines()


@on_ranks(2)
def test_other_8_bit_configs_go_to_vllms_quantizer_on_arrival(h):
    x, weights, ids = h.Shape().tokens(4, dist.get_rank())
    make, scale = h.Quantization.make, torch.tensor(0.5)
    target = "vllm.model_executor.layers.fused_moe.utils.moe_kernel_quantize_input"
    for quantization in (
        make(torch.int8),
        make(torch.int8, a1_scale=scale),
        make(torch.int8, block_shape=[128, 128]),
        make(FP8, block_shape=[64, 64]),
    ):
        with mock.patch(target, side_effect=lambda rows, *_: (rows * 2, scale)) as quantizer:
            h.assert_near(h.Layer("all_to_all", quantization)(x, weights, ids), h.toy_result(x, weights, ids))
        settings = (quantization.a1_scale, quantization.quant_dtype, False, quantization.block_shape)
        quantizer.assert_called_once_with(mock.ANY, *settings)


@on_ranks(2)
def test_nvfp4_ranks_agree_on_one_input_scale(h):
    quantization = nvfp4(h, ([64.0, 24.0, 16.0], [8.0, 32.0])[dist.get_rank()])
    layer = h.Layer("all_to_all", quantization)
    assert set(quantization.a1_gscale.tolist()) == {8.0}
    check_round_trip(h, layer, [5, 4])
    # vLLM builds a second kernel on the same config for LoRA, which must not fold twice.
    check_round_trip(h, h.Layer("all_to_all", quantization), [5, 4])


@pytest.mark.parametrize("reload", ["refill", "refill_and_process", "rebuild"])
@on_ranks(2)
def test_nvfp4_scales_follow_a_reload(h, reload):
    rank, moe = dist.get_rank(), h.Shape().layer_config()
    quantization = nvfp4(h, ([64.0, 24.0, 16.0], [8.0, 32.0])[rank])
    layer = h.Layer("naive", quantization, moe=moe)
    check_round_trip(h, layer, [3, 2])
    read_by_graphs = layer.adapter._route.wire.global_scale()
    # The first expert of each rank has the same scale, so no header would show a disagreement.
    new = nvfp4(h, ([16.0, 4.0, 32.0], [16.0, 64.0])[rank])
    if reload == "rebuild":
        layer = h.Layer("naive", new, moe=moe)
    else:
        quantization.a1_gscale.copy_(new.a1_gscale)
        quantization.g1_alphas.copy_(new.g1_alphas)
    if reload == "refill_and_process":
        layer.experts.process_weights_after_loading(None)
    assert reload == "refill" or read_by_graphs.item() == 4
    check_round_trip(h, layer, [3, 2])
    assert read_by_graphs.item() == 4


@on_ranks(2)
def test_static_scales_follow_a_reload_in_place(h):
    quantization = configs(h)["fp8_tensor"]
    layer = h.Layer("naive", quantization)
    check_round_trip(h, layer, [3, 2])
    quantization.a1_scale.fill_(0.25)
    check_round_trip(h, layer, [3, 2])


@on_ranks(2)
def test_refusals(h):
    make = h.Quantization.make
    for quantization, message in (
        (make("mxfp4"), "quant_dtype='mxfp4'"),
        (make("mxfp6_e3m2"), "quant_dtype='mxfp6_e3m2'"),
        (make("mxfp6_e2m3"), "quant_dtype='mxfp6_e2m3'"),
        (make(torch.float8_e5m2), "quant_dtype=torch.float8_e5m2"),
        (make("mxfp8", block_shape=[1, 64]), r"block_shape=\[1, 64\]"),
        (make("nvfp4"), "need a1_gscale"),
        (make("nvfp4", a1_gscale=torch.tensor([1.0 + dist.get_rank()])), "from 1.0 to 2.0.*g1_alphas"),
    ):
        with pytest.raises(ep_comm.ArgumentError, match=message):
            h.Layer("naive", quantization)
