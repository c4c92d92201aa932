"""Quark and W4AFP8, packed here from their descriptions."""

import dataclasses
import json

import numpy as np
import pytest
import torch

import ep_comm
from ep_comm.checkpoints.dense import read_dense
from ep_comm.checkpoints.loader import Checkpoint
from ep_comm.cli.doctor_model import examine_model
from ep_comm.data.model.folder import Folder
from tests.checkpoints import writers
from tests.checkpoints.test_files import refused
from tests.checkpoints.writers import E2M1, Writer, assert_reassemble, pack_words, relative_error, write

EXPERTS = "model.layers.0.mlp.experts"
E2M3 = [n / 8 for n in range(16)] + [n / 4 for n in range(8, 16)] + [n / 2 for n in range(8, 16)]
E3M2 = [0, 1 / 16, 2 / 16, 3 / 16] + [n * 2.0**power for power in range(-4, 3) for n in (4, 5, 6, 7)]


def stage(dtype, qscheme, group=None, **more):
    axis = {"per_channel": 0, "per_group": -1}.get(qscheme)
    return {"dtype": dtype, "qscheme": qscheme, "group_size": group, "ch_axis": axis, "is_dynamic": False} | more


def dynamic(*arguments):
    return stage(*arguments, is_dynamic=True)


def quark(weight, inputs, linear, format="none", packing="reorder"):
    recipe = {"weight": weight, "input_tensors": inputs, "output_tensors": None, "bias": None}
    settings = {"quant_method": "quark", "global_quant_config": recipe, "layer_quant_config": {}, "exclude": []}
    return Writer(settings | {"export": {"pack_method": packing}, "algo_config": None}, linear, format)


def nibbles(fields, packing):
    order = [0, 2, 4, 6, 1, 3, 5, 7] if packing == "reorder" else list(range(8))
    return pack_words((fields % 16).reshape(len(fields), -1, 8)[:, :, order].flatten(1), 4)


def microscaled(dtype, inputs, format):
    def linear(outputs, width):
        exponents = torch.randint(119, 124, (outputs, width // 32), dtype=torch.uint8)
        if dtype == "fp4":
            codes = torch.randint(16, (outputs, width), dtype=torch.uint8)
            packed, values = codes[:, 0::2] + 16 * codes[:, 1::2], E2M1[codes.long()]
        elif dtype == "fp8_e4m3":
            packed = torch.randn(outputs, width).to(torch.float8_e4m3fn)
            values = packed.float()
        else:
            codes, sizes = torch.randint(64, (outputs, width)), torch.tensor(E2M3 if "e2m3" in dtype else E3M2)
            bits = (codes.numpy()[..., None] >> np.arange(6) & 1).reshape(outputs, -1)
            packed = torch.from_numpy(np.packbits(bits, axis=1, bitorder="little"))
            values = torch.cat([sizes, -sizes])[codes]
        real = values * (2 ** (exponents.float() - 127)).repeat_interleave(32, 1)
        return {"weight": packed, "weight_scale": exponents}, real

    return quark(stage(dtype, "per_group", 32, scale_format="e8m0"), inputs, linear, format)


def fp8_by_channel():
    def linear(outputs, inputs):
        values, scales = torch.randn(outputs, inputs).to(torch.float8_e4m3fn), (1 + torch.rand(outputs)) / 16
        return {"weight": values, "weight_scale": scales}, values.float() * scales[:, None]

    return quark(stage("fp8_e4m3", "per_channel"), dynamic("fp8_e4m3", "per_channel"), linear, "fp8_token")


def nvfp4():
    def linear(outputs, inputs):
        stored, real = writers.modelopt_nvfp4().linear(outputs, inputs)
        stored["input_scale_2"] = 4 * stored.pop("input_scale")
        return stored, real

    whole = stage("fp8_e4m3", "per_tensor")
    return quark(
        [stage("fp4", "per_group", 16), whole], [dynamic("fp4", "per_group", 16), whole], linear, "nvfp4_swizzled"
    )


def integers(dtype, group, symmetric, packing="reorder", inputs=None, format="none"):
    bits = int(dtype[-1])
    low = 0 if dtype.startswith("u") else -(2 ** (bits - 1))

    def store(fields):
        fields = fields.T if group else fields.T.squeeze(0) if fields.shape[1] == 1 else fields
        if bits == 8:
            return fields.to(getattr(torch, dtype))
        return nibbles(torch.atleast_2d(fields), packing).view(*fields.shape[:-1], -1)

    def linear(outputs, width):
        size = group or width
        codes, zeros = (torch.randint(low, low + 2**bits, (outputs, n)) for n in (width, width // size))
        zeros, scales = zeros * (not symmetric), ((1 + torch.rand(zeros.shape)) / 2**bits / 8).half()
        real = (codes - zeros.repeat_interleave(size, 1)) * scales.float().repeat_interleave(size, 1)
        stored = {"weight": store(codes), "weight_zero_point": store(zeros)}
        return stored | {"weight_scale": scales.T if group else scales[:, 0]}, real

    weight = stage(dtype, "per_group" if group else "per_channel", group, symmetric=symmetric)
    return quark(weight, inputs, linear, format, packing)


def int4_of_fp8():
    def linear(outputs, inputs):
        codes, rows, whole = torch.randint(-8, 8, (outputs, inputs)), 1 + torch.rand(outputs), torch.rand(()) / 32
        stored = {"weight": nibbles(codes, "reorder"), "weight_scale": whole, "weight_scale_2": rows}
        return stored, codes * rows[:, None] * whole

    weight = [stage("fp8_e4m3", "per_tensor"), stage("int4", "per_channel", symmetric=True)]
    return quark(weight, dynamic("fp8_e4m3", "per_tensor"), linear, "fp8_token")


def w4afp8(group=128):
    def linear(outputs, inputs):
        codes, scales = torch.randint(-8, 8, (outputs, inputs)), (1 + torch.rand(outputs, inputs // group)) / 64
        pairs = (16 * codes[:, 1::2] + codes[:, 0::2] % 16).to(torch.int8)
        return {"weight": pairs, "weight_scale_inv": scales}, codes * scales.repeat_interleave(group, 1)

    return Writer({"quant_method": "w4afp8"} | ({} if group == 128 else {"group_size": group}), linear, "fp8_token")


STATIC_FP8, MX_INPUTS = stage("fp8_e4m3", "per_tensor"), dynamic("fp4", "per_group", 32)
KINDS = {
    "w4afp8": w4afp8(),
    "w4afp8_group_32": w4afp8(32),
    "mxfp4": microscaled("fp4", MX_INPUTS, "mxfp4_swizzled"),
    "mxfp6_e2m3": microscaled("fp6_e2m3", dynamic("fp6_e2m3", "per_group", 32), "mxfp8_swizzled"),
    "mxfp6_e3m2": microscaled("fp6_e3m2", None, "none"),
    "mxfp8": microscaled("fp8_e4m3", dynamic("fp8_e4m3", "per_group", 32), "mxfp8_swizzled"),
    "fp8_tensor": quark(STATIC_FP8, STATIC_FP8, writers.tensor_fp8(None).linear, "fp8_tensor"),
    "fp8_channel": fp8_by_channel(),
    "fp8_block": quark(
        stage("fp8_e4m3", "per_block", block_size=[128, 128]),
        dynamic("fp8_e4m3", "per_group", 128),
        writers.block_fp8().linear,
        "fp8_block",
    ),
    "nvfp4": nvfp4(),
    "int4": integers("int4", 32, symmetric=True),
    "int4_zero_points": integers("int4", 64, symmetric=False, packing="order"),
    "uint4": integers("uint4", 128, symmetric=False),
    "uint4_by_channel": integers("uint4", None, symmetric=False),
    "int8": integers("int8", None, True, inputs=dynamic("int8", "per_channel"), format="int8_token"),
    "uint8_groups": integers("uint8", 32, symmetric=False),
    "int4_of_fp8": int4_of_fp8(),
}


@pytest.mark.parametrize("kind", KINDS)
def test_shards_hold_the_real_weights(kind, tmp_path):
    checkpoint = write(tmp_path, KINDS[kind], experts=2)
    shards = [ep_comm.load_experts(tmp_path, 0, [1], rank, 3, device="cpu") for rank in range(3)]
    assert_reassemble(shards, [real[1:] for real in checkpoint.real])
    assert {part.format for part in shards} == {KINDS[kind].format}
    assert examine_model(str(tmp_path), None, 1, 1, 8).data["layers"][0]["format"] == KINDS[kind].format
    if kind == "nvfp4":
        scales = [tensor for name, tensor in checkpoint.tensors.items() if "input_" in name and "down" not in name]
        assert shards[0].global_scale == pytest.approx(1 / max(scales).item())


@pytest.mark.parametrize("backend", ["torch", "triton"])
@pytest.mark.parametrize(
    "kind", [pytest.param(kind, marks=[] if kind in ("w4afp8", "int4_of_fp8") else pytest.mark.slow) for kind in KINDS]
)
def test_shards_run_and_sum_to_the_layer(kind, backend, device, tmp_path):
    gate, up, down = write(tmp_path, KINDS[kind], inner=128, experts=2).real
    x, ids, weights = writers.routed_tokens(3, 128, 2)
    hidden = torch.nn.functional.silu(x @ gate.mT) * (x @ up.mT)
    expected = ((hidden @ down.mT)[ids, torch.arange(3)[:, None]] * weights[..., None]).sum(1)
    shards = [ep_comm.load_experts(tmp_path, 0, None, rank, 2, device=device) for rank in range(2)]
    tokens = x.to(device, torch.bfloat16), ids.to(device), weights.to(device)
    wholes = [dataclasses.replace(part, tp_rank=0, tp_size=1) for part in shards]  # so that each runs with no group
    total = sum(ep_comm.MoE(None, ep_comm.Experts(part, backend))(*tokens).float() for part in wholes)
    assert relative_error(total.cpu(), expected) < (0.35 if "fp4" in KINDS[kind].format else 0.09)


@pytest.mark.parametrize("from_modelopt", [False, True])
def test_w4afp8_keeps_input_scales_under_other_names(from_modelopt, tmp_path):
    checkpoint = write(tmp_path, KINDS["w4afp8"], inner=128, experts=2)
    checkpoint.tensors |= {f"{EXPERTS}.{e}.w{n}.input_scale": torch.ones(1) for e in range(2) for n in (1, 2, 3)}
    if from_modelopt:
        checkpoint.config["quantization_config"] = None
        (tmp_path / "hf_quant_config.json").write_text(json.dumps({"quantization": {"quant_algo": "MIXED_PRECISION"}}))
    assert_reassemble([ep_comm.load_experts(checkpoint.save().folder, device="cpu")], checkpoint.real)


@pytest.mark.parametrize("kind, dense", [("w4afp8", "fp8_block"), ("uint4", "uint4")])
def test_the_other_layers_are_dequantized(kind, dense, tmp_path):
    checkpoint, stem = write(tmp_path, KINDS[kind], inner=128, experts=1), "model.layers.0.self_attn.o_proj"
    stored, real = KINDS[dense].linear(128, 256)
    checkpoint.tensors |= {f"{stem}.{suffix}": tensor for suffix, tensor in stored.items()}
    found = read_dense(Checkpoint(Folder(checkpoint.save().folder)), {f"{stem}.weight": real.shape}, torch.float32)
    assert list(found) == [f"{stem}.weight"] and torch.equal(found[f"{stem}.weight"], real)


@pytest.mark.parametrize("pattern", ["*mlp.experts.*", "*.mlp.experts", "model.layers.0.mlp.experts"])
def test_an_entry_for_the_experts_wins_over_the_global_one(pattern, tmp_path):
    checkpoint = write(tmp_path, KINDS["uint4"], inner=128, experts=1)
    settings, other = checkpoint.config["quantization_config"], KINDS["int4"].settings["global_quant_config"]
    settings["layer_quant_config"] = {"*self_attn*": other, pattern: settings["global_quant_config"]}
    settings["global_quant_config"] = other
    assert_reassemble([ep_comm.load_experts(checkpoint.save().folder, device="cpu")], checkpoint.real)


@pytest.mark.parametrize(
    "change, phrase",
    [
        ({"dtype": "fp8_e5m2"}, "fp8_e5m2"),
        ({"scale_format": "e5m3"}, "scale_format"),
        ({"ch_axis": 0}, "ch_axis"),
        ({"group_size": 64}, "group_size"),
    ],
)
def test_other_settings_are_refused_by_name(change, phrase, tmp_path):
    checkpoint = write(tmp_path, KINDS["mxfp4"], inner=128, experts=1)
    checkpoint.config["quantization_config"]["global_quant_config"]["weight"] |= change
    refused(checkpoint.save().folder, "config.json", phrase)


def test_a_rotation_is_refused_only_if_the_experts_apply_it(tmp_path):
    checkpoint = write(tmp_path, KINDS["mxfp4"], inner=128, experts=1)
    checkpoint.config["quantization_config"]["algo_config"] = [{"name": "rotation", "r1": True, "r4": True}]
    refused(checkpoint.save().folder, "r4", "at run time")
    checkpoint.tensors["model.layers.1.mlp.down_proj.input_rotation"] = torch.ones(32, 32, dtype=torch.int8)
    assert_reassemble([ep_comm.load_experts(checkpoint.save().folder, device="cpu")], checkpoint.real)
    checkpoint.tensors[f"{EXPERTS}.0.down_proj.input_rotation"] = torch.ones(32, 32, dtype=torch.int8)
    refused(checkpoint.save().folder, "0.down_proj.input_rotation")
