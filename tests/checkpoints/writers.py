"""Small checkpoints in every convention, with the real weights that they stand for.

Where a format's own library installs, that library packs the tensors or says what they mean. The rest are packed
here from the format's description, by code that shares nothing with the readers.
"""

import dataclasses
import functools
import json
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import save_file

E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])
FAMILIES = {
    "qwen3_moe": ("mlp", ("gate_proj", "up_proj", "down_proj"), "num_experts", "moe_intermediate_size"),
    "deepseek_v3": ("mlp", ("gate_proj", "up_proj", "down_proj"), "n_routed_experts", "moe_intermediate_size"),
    "mixtral": ("block_sparse_moe", ("w1", "w3", "w2"), "num_local_experts", "intermediate_size"),
}


@dataclasses.dataclass
class Writer:
    settings: dict | None
    linear: Callable
    """(outputs, inputs) to the tensors by suffix and the real weight."""
    format: str = "none"
    rtol: float = 0
    """Above 0 only where the outside dequantizer rounds differently."""


@dataclasses.dataclass
class Checkpoint:
    folder: Path
    config: dict
    tensors: dict
    real: tuple
    """gate, up and down."""

    def save(self, file_of=None):
        """`file_of` maps a tensor's name to its shard; without it there is one file."""
        self.folder.mkdir(exist_ok=True)
        (self.folder / "config.json").write_text(json.dumps(self.config, indent=2))
        for stale in self.folder.glob("model.safetensors*"):
            stale.unlink()
        files = {name: file_of(name) if file_of else "model.safetensors" for name in self.tensors}
        for file in set(files.values()):
            own = {name: tensor.contiguous() for name, tensor in self.tensors.items() if files[name] == file}
            save_file(own, self.folder / file)
        if file_of:
            (self.folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
        return self


def shard_by_expert(name):
    return f"expert-{name.split('.')[5]}.safetensors"


def write(folder, writer, *, hidden=128, inner=256, experts=4, family="qwen3_moe", **config):
    torch.manual_seed(0)
    block, modules, count_key, inner_key = FAMILIES[family]
    tensors, real = {}, ([], [], [])
    for expert in range(experts):
        for module, stack in zip(modules, real, strict=True):
            stored, weight = writer.linear(*((hidden, inner) if module == modules[2] else (inner, hidden)))
            tensors |= {f"model.layers.0.{block}.experts.{expert}.{module}.{k}": v for k, v in stored.items()}
            stack.append(weight.float())
    config = {
        "model_type": family,
        "hidden_size": hidden,
        inner_key: inner,
        count_key: experts,
        "num_experts_per_tok": 2,
        "hidden_act": "silu",
        "torch_dtype": "bfloat16",
        "quantization_config": json.loads(json.dumps(writer.settings)),
    } | config
    return Checkpoint(Path(folder), config, tensors, tuple(map(torch.stack, real))).save()


def random_weight(outputs, inputs):
    """Rows, runs of inputs and tensors differ in size, so that a misplaced scale shows."""
    runs = (0.25 + torch.rand(-(-inputs // 16))).repeat_interleave(16)[:inputs]
    return torch.randn(outputs, inputs) * (0.25 + torch.rand(outputs, 1)) * runs * (0.5 + torch.rand(())) / inputs**0.5


def unquantized():
    def linear(outputs, inputs):
        weight = random_weight(outputs, inputs).bfloat16()
        return {"weight": weight}, weight

    return Writer(None, linear)


def pack_words(fields, bits):
    """Runs of the last dimension into int32, the first field lowest."""
    runs = fields.numpy().astype(np.uint32).reshape(len(fields), -1, 32 // bits)
    return torch.from_numpy((runs << np.arange(0, 32, bits, dtype=np.uint32)).sum(-1, dtype=np.uint32).view(np.int32))


def _integers(outputs, inputs, bits, group_of_input, lowest_zero=0):
    groups = int(group_of_input.max()) + 1
    codes = torch.randint(2**bits, (inputs, outputs))
    zeros = torch.randint(lowest_zero, 2**bits, (groups, outputs))
    return codes, zeros, ((0.25 + torch.rand(groups, outputs)) * 2 / 2**bits / inputs**0.5).half()


def awq(group=128):
    def interleave(fields):
        return pack_words(fields.reshape(len(fields), -1, 8)[:, :, [0, 2, 4, 6, 1, 3, 5, 7]].flatten(1), 4)

    def linear(outputs, inputs):
        index = torch.arange(inputs) // (group if group > 0 else inputs)
        codes, zeros, scales = _integers(outputs, inputs, 4, index)
        real = ((codes - zeros[index]) * scales[index].float()).T
        return {"qweight": interleave(codes), "qzeros": interleave(zeros), "scales": scales}, real

    return Writer(
        {"quant_method": "awq", "bits": 4, "group_size": group, "version": "GEMM", "zero_point": True}, linear
    )


def gptq(bits=4, group=128, act_order=False, version="gptq", symmetric=False):
    def linear(outputs, inputs):
        index = (torch.randperm(inputs) if act_order else torch.arange(inputs)) // (group if group > 0 else inputs)
        codes, zeros, scales = _integers(outputs, inputs, bits, index, int(version == "gptq"))
        if symmetric:
            zeros.fill_(2 ** (bits - 1))
        stored = {
            "qweight": pack_words(codes.T, bits).T,
            "qzeros": pack_words(zeros - int(version == "gptq"), bits),
            "scales": scales,
            "g_idx": index.int(),
        }
        return stored, ((codes - zeros[index]) * scales[index].float()).T

    settings = {"bits": bits, "group_size": group, "desc_act": act_order, "checkpoint_format": version}
    return Writer({"quant_method": "gptq", "sym": symmetric} | settings, linear)


def compressed(preset, format="none", rtol=0, **weight_arguments):
    from compressed_tensors.compressors import BaseCompressor

    from examples.quantize_experts import compress, make_scheme, quantization_config

    scheme = make_scheme(preset, ["Linear"])
    scheme.weights = scheme.weights.model_copy(update=weight_arguments)

    def linear(outputs, inputs):
        stored = compress(random_weight(outputs, inputs), scheme)
        real = BaseCompressor.get_value_from_registry(scheme.format).decompress(stored, scheme)["weight"]
        if format == "nvfp4_swizzled":
            stored["input_global_scale"] = 100 + 100 * torch.rand(1)
        if format == "fp8_tensor":
            stored["input_scale"] = (1 + torch.rand(1)) / 100
        return stored, real

    return Writer(quantization_config(scheme), linear, format, rtol)


def random_nvfp4(outputs, inputs):
    """Packed values, block scales, and their product."""
    codes = torch.randint(16, (outputs, inputs), dtype=torch.uint8)
    scales = (0.25 + torch.rand(outputs, inputs // 16)).to(torch.float8_e4m3fn)
    return codes[:, 0::2] + 16 * codes[:, 1::2], scales, E2M1[codes.long()] * scales.float().repeat_interleave(16, 1)


def modelopt_nvfp4(calibrated=True):
    def linear(outputs, inputs):
        packed, scales, product = random_nvfp4(outputs, inputs)
        factor = (0.5 + torch.rand(())) / 3 / inputs**0.5
        stored = {"weight": packed, "weight_scale": scales, "weight_scale_2": factor}
        return stored | ({"input_scale": (1 + torch.rand(())) / 200} if calibrated else {}), product * factor

    return Writer(
        {"quant_method": "modelopt", "quant_algo": "NVFP4"}, linear, "nvfp4_swizzled" if calibrated else "none"
    )


def _transformers_dequantize(values, scales):
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize

    return Fp8Dequantize(None)._dequantize_one(values, scales, torch.float32)


def block_fp8(format="fp8_block"):
    def linear(outputs, inputs):
        grid = (-(-outputs // 128), -(-inputs // 128))
        values = (torch.randn(grid[0] * 128, grid[1] * 128) * 64).to(torch.float8_e4m3fn)
        scales = (0.25 + torch.rand(grid)) / 64 / inputs**0.5
        if format == "fp8_block_ue8m0":
            scales = scales.to(torch.float8_e8m0fnu)
        real = _transformers_dequantize(values, scales)[:outputs, :inputs]
        return {"weight": values[:outputs, :inputs], "weight_scale_inv": scales}, real

    settings = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
    return Writer(settings | ({"scale_fmt": "ue8m0"} if format == "fp8_block_ue8m0" else {}), linear, format)


def deepseek_v4_fp4():
    def linear(outputs, inputs):
        values = torch.randint(-128, 128, (outputs, inputs // 2), dtype=torch.int8)
        scales = torch.randint(119, 124, (outputs, inputs // 32), dtype=torch.uint8).view(torch.float8_e8m0fnu)
        return {"weight": values, "scale": scales}, _transformers_dequantize(values, scales)

    return Writer(block_fp8().settings, linear)


def tensor_fp8(settings):
    def linear(outputs, inputs):
        values = (torch.randn(outputs, inputs) * 64).to(torch.float8_e4m3fn)
        scale = (0.25 + torch.rand(())) / 64 / inputs**0.5
        return {
            "weight": values,
            "weight_scale": scale,
            "input_scale": (1 + torch.rand(())) / 100,
        }, values.float() * scale

    return Writer(settings, linear, "fp8_tensor")


# compressed-tensors dequantizes 4-bit floats in bf16, with two roundings.
_BF16_TWICE = 2**-7
WRITERS = {
    "unquantized": unquantized,
    "awq": awq,
    "awq_per_channel": functools.partial(awq, -1),
    "gptq": gptq,
    "gptq_symmetric": functools.partial(gptq, symmetric=True),
    "gptq_v2": functools.partial(gptq, version="gptq_v2", group=32),
    "gptq_act_order": functools.partial(gptq, act_order=True, group=64),
    "gptq_8_bit": functools.partial(gptq, 8),
    "gptq_group_48": functools.partial(gptq, group=48),
    "ct_int4": functools.partial(compressed, "W4A16"),
    "ct_int4_zero_point": functools.partial(compressed, "W4A16_ASYM"),
    "ct_int8": functools.partial(compressed, "W8A16"),
    "ct_int8_zero_point": functools.partial(compressed, "W8A16", symmetric=False),
    "ct_w8a8": functools.partial(compressed, "W8A8", "int8_token"),
    "ct_fp8_tensor": functools.partial(compressed, "FP8", "fp8_tensor"),
    "ct_fp8_channel": functools.partial(compressed, "FP8_DYNAMIC", "fp8_token"),
    "ct_fp8_block": functools.partial(compressed, "FP8_BLOCK", "fp8_block"),
    "ct_nvfp4_w4a16": functools.partial(compressed, "NVFP4A16", rtol=_BF16_TWICE),
    "ct_nvfp4_w4a4": functools.partial(compressed, "NVFP4", "nvfp4_swizzled", _BF16_TWICE),
    "ct_mxfp4": functools.partial(compressed, "MXFP4", "mxfp4_swizzled"),
    "ct_mxfp8": functools.partial(compressed, "MXFP8", "mxfp8_swizzled"),
    "modelopt_nvfp4": modelopt_nvfp4,
    "modelopt_nvfp4_weight_only": functools.partial(modelopt_nvfp4, False),
    "modelopt_fp8": functools.partial(tensor_fp8, {"quant_method": "modelopt", "quant_algo": "FP8"}),
    "fp8_tensor": functools.partial(tensor_fp8, {"quant_method": "fp8", "activation_scheme": "static"}),
    "fp8_block": block_fp8,
    "fp8_block_ue8m0": functools.partial(block_fp8, "fp8_block_ue8m0"),
    "deepseek_v4_fp4": deepseek_v4_fp4,
}


def write_gpt_oss(folder, *, packed, hidden=96, inner=160, experts=4):
    """MXFP4, or the bf16 form that transformers dequantizes it to."""
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    torch.manual_seed(0)
    tensors, real = {}, {}
    for module, outputs, inputs in (("gate_up_proj", 2 * inner, hidden), ("down_proj", hidden, inner)):
        name = f"model.layers.0.mlp.experts.{module}"
        blocks = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
        scales = torch.randint(121, 126, blocks.shape[:-1], dtype=torch.uint8)
        inputs_first = convert_moe_packed_tensors(blocks, scales)
        tensors |= {f"{name}_blocks": blocks, f"{name}_scales": scales} if packed else {name: inputs_first}
        tensors[f"{name}_bias"] = torch.randn(experts, outputs).bfloat16()
        real[module] = inputs_first.mT.float()
    config = {
        "model_type": "gpt_oss",
        "hidden_size": hidden,
        "intermediate_size": inner,
        "num_local_experts": experts,
        "num_experts_per_tok": 2,
        "hidden_act": "silu",
        "swiglu_limit": 7.0,
        "quantization_config": {"quant_method": "mxfp4"} if packed else None,
    }
    gate_up = real["gate_up_proj"]
    return Checkpoint(Path(folder), config, tensors, (gate_up[:, 0::2], gate_up[:, 1::2], real["down_proj"])).save()


def routed_tokens(tokens, hidden, experts, top_k=2, *, seed=0, dtype=torch.float32, device="cpu"):
    generator = torch.Generator().manual_seed(seed)
    x = torch.randn(tokens, hidden, generator=generator).to(device, dtype)
    weights, ids = torch.rand(tokens, experts, generator=generator).topk(top_k)
    return x, ids.to(device), weights.to(device)


def relative_error(actual, expected):
    return ((actual.double() - expected.double()).norm() / expected.double().norm()).item()


def assert_reassemble(shards, real):
    """The TP shards' weights, side by side, are exactly `real`."""
    parts = [shard.dequantize() for shard in shards]
    for index, dim in enumerate((1, 1, 2)):
        assert torch.equal(torch.cat([part[index] for part in parts], dim).cpu(), real[index].cpu())
