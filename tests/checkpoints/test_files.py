"""Damaged files, edited settings, bad arguments, and what a rank reads."""

import json
import re
import subprocess
import sys

import pytest
import torch
from safetensors.torch import save_file

from ep_comm import ArgumentError, CheckpointError, load_experts
from ep_comm.cli.doctor_model import examine_model
from ep_comm.data.model.model_config import read_model_shape
from tests.checkpoints import writers
from tests.checkpoints.writers import WRITERS, assert_reassemble, shard_by_expert, write

STEM = "model.layers.0.mlp.experts.2.up_proj"


def refused(folder, *phrases, **arguments):
    with pytest.raises(CheckpointError) as caught:
        load_experts(folder, device="cpu", **arguments)
    for phrase in phrases:
        assert str(phrase) in str(caught.value)


@pytest.fixture
def plain(tmp_path):
    return write(tmp_path, writers.unquantized(), hidden=32, inner=48)


@pytest.mark.parametrize("name", [name for name in WRITERS if name != "deepseek_v4_fp4"])
def test_any_tensor_missing_or_misshapen_is_named(name, tmp_path):
    checkpoint = write(tmp_path, WRITERS[name](), inner=128, hidden=256, experts=3)
    for tensor_name in [n for n in checkpoint.tensors if n.startswith(STEM)]:
        tensor = checkpoint.tensors.pop(tensor_name)
        optional = tensor_name.endswith("weight_shape") or (tensor_name.endswith("g_idx") and "act_order" not in name)
        if not optional and "input_" not in tensor_name:
            refused(checkpoint.save().folder, tmp_path / "model.safetensors", tensor_name, "missing")
        checkpoint.tensors[tensor_name] = torch.cat([torch.atleast_1d(tensor)] * 2)
        refused(checkpoint.save().folder, tmp_path / "model.safetensors", tensor_name)
        checkpoint.tensors[tensor_name] = tensor


@pytest.mark.parametrize(
    "name, suffix",
    [
        ("modelopt_nvfp4", "weight_scale_2"),
        ("modelopt_nvfp4", "input_scale"),
        ("modelopt_nvfp4", "weight_scale"),
        ("ct_nvfp4_w4a4", "weight_global_scale"),
        ("ct_nvfp4_w4a4", "input_global_scale"),
        ("fp8_tensor", "weight_scale"),
        ("fp8_block", "weight_scale_inv"),
        ("awq", "scales"),
    ],
)
def test_a_scale_of_zero_inf_or_nan_is_named(name, suffix, tmp_path):
    checkpoint = write(tmp_path, WRITERS[name](), experts=3)
    good = checkpoint.tensors[f"{STEM}.{suffix}"]
    for value in (0, torch.nan) if good.dtype == torch.float8_e4m3fn else (0, torch.nan, torch.inf):
        value = -1 if value == 0 and suffix.startswith("input") else value  # 0 there means uncalibrated
        bad = good.float().clone()
        bad.view(-1)[0 if value == 0 and name != "fp8_block" else -1 :] = value
        checkpoint.tensors[f"{STEM}.{suffix}"] = bad.to(good.dtype)
        refused(checkpoint.save().folder, "model.safetensors", f"{STEM}.{suffix}", "expert 2")


def test_a_bad_input_scale_stops_the_ranks_that_do_not_hold_its_expert_too(tmp_path):
    checkpoint = write(tmp_path, writers.modelopt_nvfp4())
    checkpoint.tensors[f"{STEM}.input_scale"].fill_(torch.nan)
    refused(checkpoint.save().folder, f"{STEM}.input_scale", experts=[0])


def test_a_shard_of_zero_padding_is_not_taken_for_missing_scales(tmp_path):
    checkpoint = write(tmp_path, writers.modelopt_nvfp4())
    checkpoint.tensors[f"{STEM}.weight_scale"].view(torch.uint8)[128:] = 0
    assert not load_experts(checkpoint.save().folder, 0, [2], 1, 2, device="cpu").dequantize()[1].any()


def test_a_nan_in_e8m0(tmp_path):
    checkpoint = writers.write_gpt_oss(tmp_path, packed=True)
    checkpoint.tensors["model.layers.0.mlp.experts.down_proj_scales"][3, 5, 1] = 255
    refused(checkpoint.save().folder, "down_proj_scales", "expert 3")


def test_a_group_index_out_of_range_or_undeclared(tmp_path):
    checkpoint = write(tmp_path, writers.gptq(group=32, act_order=True))
    checkpoint.tensors[f"{STEM}.g_idx"][7] = 4
    refused(checkpoint.save().folder, f"{STEM}.g_idx", "there are 4")
    checkpoint.config["quantization_config"]["desc_act"] = False
    refused(checkpoint.save().folder, "g_idx", "desc_act")


@pytest.mark.parametrize("kept", [0, 5, 100, -9000, -1])
def test_a_truncated_shard(kept, plain):
    file = plain.save(shard_by_expert).folder / "expert-2.safetensors"
    file.write_bytes(file.read_bytes()[:kept])
    refused(plain.folder, file, "model.layers.0.mlp.experts.2.", "truncated")


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: data.replace(b"\n", b"\r\n"),
        lambda data: data[:5000] + data[4000:],
        lambda data: data + b"\n",
        lambda data: data.replace(b"[48,32]", b"[48,64]"),
        lambda data: data.replace(b"[3072,6144]", b"[1072,4144]"),
    ],
    ids=["line ends", "resumed download", "appended", "wrong size", "overlap"],
)
def test_a_damaged_file_is_refused_even_after_it_has_loaded(damage, plain):
    load_experts(plain.folder, device="cpu")
    file = plain.folder / "model.safetensors"
    file.write_bytes(damage(file.read_bytes()))
    refused(plain.folder, file, "damaged")
    assert "damaged" in examine_model(str(plain.folder), None, 1, 1, 8).data["problems"][0]


def test_a_git_lfs_pointer(plain):
    (plain.folder / "model.safetensors").write_text("version https://git-lfs.github.com/spec/v1\n")
    refused(plain.folder, "model.safetensors", "git lfs pull")


def test_pickles_are_never_read(plain):
    (plain.folder / "model.safetensors").unlink()
    torch.save(plain.tensors, plain.folder / "pytorch_model.bin")
    refused(plain.folder, plain.folder, "pickled")


def test_an_index_that_points_outside_the_folder(plain):
    (plain.folder / "model.safetensors").unlink()
    (plain.folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": {STEM: "../other"}}))
    refused(plain.folder, "index.json", STEM, "not a file of the model's folder")


def test_a_bias_that_only_one_expert_has(plain):
    plain.tensors[f"{STEM}.bias"] = torch.ones(48)
    refused(plain.save().folder, STEM, "bias")


def test_quantized_weights_without_their_settings(tmp_path):
    refused(write(tmp_path, writers.block_fp8(), quantization_config=None).folder, "proj.weight", "float8_e4m3fn")


def test_weights_that_overflow_the_dtype(plain):
    plain.tensors[f"{STEM}.weight"][0, 0] = -1e6
    refused(plain.save().folder, f"{STEM}.weight", "float16", dtype=torch.float16)


@pytest.mark.parametrize(
    "name, change, phrase",
    [
        ("awq", {"quant_method": "bitsandbytes"}, "bitsandbytes"),
        ("unquantized", {"quant_method": "hqq"}, "hqq"),
        ("awq", {"version": "gemv"}, "gemv"),
        ("awq", {"group_size": "128"}, "group_size"),
        ("awq", {"group_size": 64}, "scales has shape"),
        ("gptq", {"bits": 5}, "bits is 5"),
        ("gptq", {"desc_act": "false"}, "desc_act"),
        ("gptq", {"checkpoint_format": "marlin"}, "marlin"),
        ("modelopt_nvfp4", {"quant_algo": "NVFP4_SVD"}, "NVFP4_SVD"),
        ("modelopt_nvfp4", {"quant_algo": "MIXED_PRECISION"}, "quantized_layers has no entry"),
        ("gptq", {"rotation": "hadamard"}, "rotation"),
        ("gptq", {"dynamic": {"+:(": {}}}, "invalid pattern"),
        ("gptq", {"dynamic": {".*": {"bits": 8}}}, "qweight has shape"),
        ("gptq", {"quant_method": "auto-round", "packing_format": "auto_round:mlx"}, "packing_format"),
        ("gptq", {"quant_method": "auto-round", "act_bits": 8}, "act_bits"),
        ("fp8_block", {"moe_quant_algo": "INT4"}, "moe_quant_algo"),
        ("fp8_block", {"weight_block_size": 128}, "weight_block_size"),
        ("fp8_block", {"weight_block_size": [2**30, 2**30]}, "4096 at most"),
        ("ct_int4", {"config_groups": {}}, "config_groups"),
    ],
)
def test_unsupported_settings_are_named(name, change, phrase, tmp_path):
    writer = WRITERS[name]()
    write(tmp_path, writer, experts=1, quantization_config=(writer.settings or {}) | change)
    refused(tmp_path, "config.json", "model.layers.0.mlp.experts.0.gate_proj", phrase)


@pytest.mark.parametrize(
    "change, phrase",
    [
        ({"hidden_size": None}, "hidden_size is missing"),
        ({"hidden_size": "32"}, "hidden_size must be a whole number"),
        ({"hidden_size": 64}, "has shape [48, 32]"),
        ({"num_experts": 3}, "gives 3 experts"),
        ({"num_experts": 10**9}, "num_experts is 1000000000"),
        ({"num_experts": [5000]}, "4096 at most"),
        ({"moe_intermediate_size": 1e30}, "at most"),
        ({"num_hidden_layers": 10**6}, "4096 at most"),
        ({"num_local_experts": 8}, "another key gives 8"),
        ({"hidden_act": "mish"}, "mish"),
        ({"swiglu_limit": -1, "model_type": "deepseek_v4"}, "swiglu_limit must be a number"),
        ({"swiglu_alpha": 1.5}, "swiglu_alpha"),
        ({"activation_situ_beta": 4.0}, "activation_situ_beta"),
        ({"expert_swiglu_limit_list": [7], "swiglu_limit": 10, "model_type": "bailing_hybrid"}, " swiglu_limit is 10"),
        ({"torch_dtype": "int8"}, "torch_dtype"),
        ({"quantization_config": "awq"}, "must be an object"),
    ],
)
def test_a_wrong_config_is_named(change, phrase, plain):
    plain.config |= change
    refused(plain.save().folder, "config.json", phrase)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_saved_on_windows(encoding, plain):
    file = plain.folder / "config.json"
    file.write_bytes(file.read_text().replace("\n", "\r\n").replace(": 48", ": 48.0").encode(encoding))
    assert read_model_shape(plain.folder).intermediate_size == 48
    assert_reassemble([load_experts(plain.folder, device="cpu")], plain.real)


@pytest.mark.parametrize(
    "text, phrase",
    [
        ('{"a": 1,\n}', "line"),
        ("[]", "not an object"),
        ('{"hidden_size": 1, "hidden_size": 2}', "appears twice"),
        *((text, "is empty") for text in ("", "\ufeff\r\n", "{}")),
    ],
)
def test_a_config_that_is_not_one_json_object(text, phrase, plain):
    (plain.folder / "config.json").write_text(text)
    refused(plain.folder, "config.json", phrase)


def test_a_missing_folder_or_layer(plain):
    refused(plain.folder / "absent", "neither a folder nor a hub id")
    refused(plain.folder / "config.json", "is a file")
    refused(plain.folder, "layer 3", "the layers with experts are [0]", layer=3)


@pytest.mark.parametrize(
    "arguments, phrase",
    [
        ({"experts": [4]}, "expert 4"),
        ({"experts": range(10**12)}, "expert 4"),
        ({"experts": [-1]}, "expert -1"),
        ({"experts": [1, 1]}, "twice"),
        ({"experts": 2}, "sequence"),
        ({"tp_rank": 2, "tp_size": 2}, "tp_rank"),
        ({"tp_size": 0}, "tp_size"),
        ({"layer": -1}, "layer"),
        ({"dtype": torch.int8}, "dtype"),
        ({"device": "gpu"}, "device"),
    ],
)
def test_bad_arguments(arguments, phrase, plain):
    with pytest.raises(ArgumentError, match=phrase):
        load_experts(plain.folder, **arguments)


def test_a_rank_needs_only_the_files_of_its_own_experts(plain):
    (plain.save(shard_by_expert).folder / "expert-0.safetensors").unlink()
    assert_reassemble([load_experts(plain.folder, experts=[3, 1], device="cpu")], [real[[3, 1]] for real in plain.real])
    refused(plain.folder, "expert-0.safetensors", "experts.0.gate_proj.weight")


MEASURE = """
import json, re, sys
from ep_comm import load_experts

def resident(field):
    return 1024 * int(re.search(field + r":\\s+(\\d+)", open("/proc/self/status").read())[1])

for folder, experts, tp_size in json.loads(sys.argv[1]):
    load_experts(folder + "-small", 0, experts, tp_size - 1, tp_size, device="cpu")  # pages in the code that runs
    open("/proc/self/clear_refs", "w").write("5")  # resets the peak
    before = resident("VmRSS")
    weights = load_experts(folder, 0, experts, tp_size - 1, tp_size, device="cpu")
    held = sum(t.nbytes for p in (weights.gate, weights.up, weights.down) for t in p.tensors().values())
    print("peak / shard:", (resident("VmHWM") - before) / held)
    del weights
"""


def test_peak_memory_stays_under_twice_the_shard(tmp_path, monkeypatch):
    cases = []
    for name, hidden, inner in (("unquantized", 1024, 4096), ("awq", 2048, 8192), ("gptq", 2048, 8192)):
        small = write(tmp_path / f"{name}-small", WRITERS[name](), hidden=256, inner=512, experts=2)
        grow = {256: hidden // 256, 512: inner // 512}
        large = {}
        for tensor_name, tensor in small.tensors.items():
            outputs, inputs = (grow[256], grow[512]) if "down" in tensor_name else (grow[512], grow[256])
            if not tensor_name.endswith("g_idx"):
                large[tensor_name] = tensor.repeat(*((outputs, inputs) if name == "unquantized" else (inputs, outputs)))
        (tmp_path / name).mkdir()
        save_file(large, tmp_path / name / "model.safetensors")
        config = small.config | {"hidden_size": hidden, "moe_intermediate_size": inner}
        (tmp_path / name / "config.json").write_text(json.dumps(config))
        cases += [(str(tmp_path / name), [1], 1), (str(tmp_path / name), [0, 1], 4)]
    # Freed blocks go back to the system at once, so that one case can't hide in the memory of the one before.
    monkeypatch.setenv("MALLOC_MMAP_THRESHOLD_", "65536")
    done = subprocess.run([sys.executable, "-c", MEASURE, json.dumps(cases)], capture_output=True, text=True)
    ratios = [float(ratio) for ratio in re.findall(r"peak / shard: (.*)", done.stdout)]
    print(ratios)
    assert len(ratios) == len(cases) and all(0.9 < ratio < 2 for ratio in ratios), (ratios, done.stderr)


def test_an_adapter_beside_the_weights_is_refused_if_it_may_change_the_experts(tmp_path):
    write(tmp_path, writers.unquantized(), hidden=32, inner=48)
    (tmp_path / "adapter_config.json").write_text("{}")
    refused(tmp_path, "has an adapter", "merge_and_unload")
    save_file({f"base_model.{STEM}.lora_A.weight": torch.ones(1)}, tmp_path / "adapter_model.safetensors")
    refused(tmp_path, "has an adapter")
    others = ("self_attn.q_proj", "mlp.shared_experts.up_proj")
    save_file(
        {f"model.layers.0.{name}.lora_A.weight": torch.ones(1) for name in others},
        tmp_path / "adapter_model.safetensors",
    )
    assert load_experts(tmp_path, device="cpu").hidden_size == 32
