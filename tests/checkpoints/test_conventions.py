import json

import pytest
import torch

from ep_comm import load_experts
from ep_comm.checkpoints.sharding import shard
from ep_comm.diff.reference import reference_layer
from tests.checkpoints import writers
from tests.checkpoints.writers import WRITERS, assert_reassemble, relative_error, routed_tokens, write

EXPERT = "model.layers.0.mlp.experts"


def load(checkpoint, *args, **kwargs):
    return load_experts(checkpoint.folder, *args, device="cpu", **kwargs)


@pytest.mark.parametrize("name", WRITERS)
def test_reads_the_real_weights_whole_and_in_shards(name, tmp_path):
    writer = WRITERS[name]()
    checkpoint = write(tmp_path, writer, hidden=256, inner=384, experts=3)
    whole = load(checkpoint, experts=[2, 0])
    assert (whole.expert_ids, whole.format, whole.dtype) == ((2, 0), writer.format, torch.bfloat16)
    for actual, real in zip(whole.dequantize(), checkpoint.real, strict=True):
        torch.testing.assert_close(actual, real[[2, 0]], rtol=writer.rtol, atol=0)

    shards = [load(checkpoint, 0, [2, 0], rank, 5) for rank in range(5)]
    assert_reassemble(shards, whole.dequantize())
    for rank, loaded in enumerate(shards):
        cut = shard(whole, rank, 5)
        assert loaded.channels == cut.channels
        for ours, theirs in ((loaded.gate, cut.gate), (loaded.up, cut.up), (loaded.down, cut.down)):
            assert ours.block == theirs.block and torch.equal(ours.dequantize(), theirs.dequantize())
            assert all(tensor.is_contiguous() for tensor in ours.tensors().values())

    none = load(checkpoint, experts=[])
    assert (none.format, none.global_scale) == (whole.format, whole.global_scale)
    assert none.dequantize()[2].shape == (0, 256, 384)


@pytest.mark.parametrize("packed", [True, False])
def test_gpt_oss_shards_sum_to_what_transformers_computes(packed, tmp_path):
    from transformers import GptOssConfig
    from transformers.models.gpt_oss.modeling_gpt_oss import GptOssExperts

    floats = writers.write_gpt_oss(tmp_path / "floats", packed=False)
    checkpoint = writers.write_gpt_oss(tmp_path / "model", packed=packed)
    theirs = GptOssExperts(GptOssConfig(hidden_size=96, intermediate_size=160, num_local_experts=4))
    theirs.load_state_dict({name.rpartition(".")[2]: tensor for name, tensor in floats.tensors.items()})
    tokens = routed_tokens(9, 96, 4)
    shards = [load(checkpoint, tp_rank=rank, tp_size=3) for rank in range(3)]
    assert_reassemble(shards, checkpoint.real)
    assert relative_error(sum(reference_layer(*tokens, part) for part in shards), theirs(*tokens)) < 1e-6


def test_awq_nibble_order(tmp_path):
    checkpoint = write(tmp_path, writers.awq(-1), hidden=8, inner=8, experts=1)
    stem = f"{EXPERT}.0.up_proj"
    checkpoint.tensors[f"{stem}.qweight"].fill_(0x75316420)
    checkpoint.tensors[f"{stem}.qzeros"].fill_(0x00010000)
    checkpoint.tensors[f"{stem}.scales"].fill_(2)
    assert load(checkpoint.save()).dequantize()[1][0, :, 0].tolist() == [0, 0, 4, 6, 8, 10, 12, 14]


def test_symmetric_gptq_keeps_no_zero_points(tmp_path):
    weights = load(write(tmp_path, writers.gptq(symmetric=True)))
    assert weights.up.zeros is None and weights.down.zeros is None and weights.up.group_index is None


def test_block_fp8_with_partial_last_blocks(tmp_path):
    checkpoint = write(tmp_path, writers.block_fp8(), hidden=160, inner=200, family="deepseek_v3")
    assert_reassemble([load(checkpoint, tp_rank=rank, tp_size=3) for rank in range(3)], checkpoint.real)


def test_compressed_tensors_act_order(tmp_path):
    checkpoint = write(tmp_path, writers.compressed("W4A16", group_size=32), experts=1)
    checkpoint.config["quantization_config"]["config_groups"]["group_0"]["weights"]["actorder"] = "group"
    expected = []
    for module, real in zip(("gate_proj", "up_proj", "down_proj"), checkpoint.real, strict=True):
        stem, inputs = f"{EXPERT}.0.{module}", real.shape[2]
        index, scales = torch.randperm(inputs) // 32, checkpoint.tensors[f"{stem}.weight_scale"]
        checkpoint.tensors[f"{stem}.weight_g_idx"] = index.int()
        expected.append((real / scales.repeat_interleave(32, 1)).round() * scales[:, index])
    assert_reassemble([load(checkpoint.save(), tp_rank=rank, tp_size=3) for rank in range(3)], expected)


def test_compressed_tensors_picks_the_group_that_targets_the_experts(tmp_path):
    checkpoint = write(tmp_path, writers.compressed("W4A16"))
    settings = checkpoint.config["quantization_config"]
    ours = settings["config_groups"]["group_0"] | {"targets": [r"re:.*experts\.\d+\..*proj$"]}
    others = writers.compressed("FP8_DYNAMIC").settings["config_groups"]["group_0"]
    settings |= {"format": "mixed-precision", "config_groups": {"attention": others, "experts": ours}}
    assert_reassemble([load(checkpoint.save())], checkpoint.real)


def test_a_layer_that_the_quantizer_skipped_loads_as_floats(tmp_path):
    checkpoint = write(tmp_path, writers.unquantized(), quantization_config=writers.block_fp8().settings)
    weights = load(checkpoint)
    assert weights.format == "none"
    assert_reassemble([weights], checkpoint.real)


@pytest.mark.parametrize(
    "name, file, settings",
    [
        ("modelopt_nvfp4", "hf_quant_config.json", {"quantization": {"quant_algo": "NVFP4", "group_size": 16}}),
        ("gptq", "quantize_config.json", {"bits": 4, "group_size": 128, "desc_act": False}),
        ("awq", "quant_config.json", {"w_bit": 4, "q_group_size": 128, "version": "GEMM"}),
    ],
)
def test_settings_beside_config_json(name, file, settings, tmp_path):
    checkpoint = write(tmp_path, WRITERS[name](), quantization_config=None)
    (tmp_path / file).write_text(json.dumps(settings))
    assert_reassemble([load(checkpoint)], checkpoint.real)


def _fixed_nvfp4(convention, global_scales):
    """Both conventions get the same codes and block scales from one seed, and a global scale per projection."""
    remaining = iter(global_scales)

    def linear(outputs, inputs):
        packed, scales, product = writers.random_nvfp4(outputs, inputs)
        divisor = torch.tensor(next(remaining))
        if convention == "modelopt":
            return {"weight": packed, "weight_scale": scales, "weight_scale_2": 1 / divisor}, product / divisor
        return {
            "weight_packed": packed,
            "weight_scale": scales,
            "weight_global_scale": divisor[None],
        }, product / divisor

    base = writers.modelopt_nvfp4(False) if convention == "modelopt" else writers.compressed("NVFP4A16")
    return writers.Writer(base.settings, linear)


@pytest.mark.parametrize("global_scales", [[8.0] * 12, [2.0**power for power in range(1, 13)]])
def test_nvfp4_global_scales_divide_or_multiply_and_stay_apart(global_scales, tmp_path):
    tokens, outputs = routed_tokens(5, 128, 4), []
    for convention in ("modelopt", "compressed-tensors"):
        checkpoint = write(tmp_path / convention, _fixed_nvfp4(convention, global_scales))
        weights = load(checkpoint)
        assert_reassemble([weights], checkpoint.real)
        outputs.append(reference_layer(*tokens, weights))
    assert torch.equal(*outputs) and outputs[0].any()


@pytest.mark.parametrize("name", ["modelopt_nvfp4", "ct_nvfp4_w4a4", "fp8_tensor"])
def test_the_input_scale_covers_every_expert_whichever_are_loaded(name, tmp_path):
    checkpoint = write(tmp_path, WRITERS[name]())
    for expert, scale in enumerate(torch.tensor([1, 2, 8, 4]) / 64):
        for module in ("gate_proj", "up_proj"):
            suffix, value = ("input_global_scale", 1 / scale) if name.startswith("ct") else ("input_scale", scale)
            checkpoint.tensors[f"{EXPERT}.{expert}.{module}.{suffix}"] = value.clone()
    checkpoint.save()
    for experts in ([0, 1, 2, 3], [0, 1], [2, 3], [0], [3], []):
        assert load(checkpoint, experts=experts).global_scale == 8


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["unquantized", "awq", "gptq_act_order", "modelopt_nvfp4", "fp8_block", "fp8_tensor"])
def test_loads_onto_the_gpu_by_default(name, tmp_path):
    checkpoint = write(tmp_path, WRITERS[name]())
    shards = [load_experts(tmp_path, tp_rank=rank, tp_size=3) for rank in range(3)]
    assert all(tensor.is_cuda for part in shards for tensor in part.down.tensors().values())
    assert_reassemble(shards, checkpoint.real)
