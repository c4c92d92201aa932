"""The kinds of published checkpoint that take more than one convention: rules, other names and other keys."""

import json

import pytest
import torch
from safetensors.torch import save_file

import ep_comm
from ep_comm import CheckpointError, load_experts
from ep_comm.diff.reference import reference_layer
from tests.checkpoints import writers
from tests.checkpoints.test_files import refused
from tests.checkpoints.writers import Writer, assert_reassemble, relative_error, routed_tokens, shard_by_expert, write

EXPERTS = "model.layers.0.mlp.experts"


def load(checkpoint, *args, **kwargs):
    return load_experts(checkpoint.folder, *args, device="cpu", **kwargs)


def under(settings, writer, format=None):
    return Writer(settings, writer.linear, format or writer.format)


def by_module(settings, usual, **unusual):
    """`unusual` has a writer for such as e1 (all of expert 1) or e2_down."""
    modules = iter(f"e{expert}_{role}" for expert in range(4) for role in ("gate", "up", "down"))

    def linear(outputs, inputs):
        module = next(modules)
        return unusual.get(module, unusual.get(module[:2], usual)).linear(outputs, inputs)

    return Writer(settings, linear)


def without_g_idx(writer):
    def linear(outputs, inputs):
        stored, real = writer.linear(outputs, inputs)
        return {suffix: tensor for suffix, tensor in stored.items() if suffix != "g_idx"}, real

    return Writer(writer.settings, linear)


def auto_round(writer, **settings):
    return under({"quant_method": "auto-round", "bits": 4, "group_size": 128} | settings, without_g_idx(writer))


def exponents(outputs, inputs):
    stored = torch.randint(112, 118, (outputs, inputs // 32), dtype=torch.uint8)
    return stored, (stored.float() - 127).exp2().repeat_interleave(32, 1)


def mxfp8(settings, scale):
    def linear(outputs, inputs):
        values, (stored, scales) = (
            (64 * torch.randn(outputs, inputs)).to(torch.float8_e4m3fn),
            exponents(outputs, inputs),
        )
        return {"weight": values, scale: stored}, values.float() * scales

    return Writer(settings, linear, "mxfp8_swizzled")


def mxfp4_under_fp8():
    def linear(outputs, inputs):
        codes, (stored, scales) = torch.randint(16, (outputs, inputs), dtype=torch.uint8), exponents(outputs, inputs)
        tensors = {"weight": codes[:, 0::2] + 16 * codes[:, 1::2], "weight_scale": stored + 6}
        return tensors, writers.E2M1[codes.long()] * scales * 64

    return Writer(writers.block_fp8().settings | {"store_dtype": "mxfp4"}, linear)


def modelopt_blocks(dimensions):
    def linear(outputs, inputs):
        stored, real = writers.block_fp8().linear(outputs, inputs)
        scales = stored["weight_scale_inv"]
        return {
            "weight": stored["weight"],
            "weight_scale": scales[:, None, :, None] if dimensions == 4 else scales,
        }, real

    return Writer({"quant_method": "modelopt", "quant_algo": "FP8_PB_WO"}, linear)


def smoothed():
    def linear(outputs, inputs):
        stored, real = writers.modelopt_nvfp4().linear(outputs, inputs)
        factors = 2.0 ** (torch.arange(inputs) % 7 - 3)
        return stored | {"pre_quant_scale": factors.bfloat16()}, real * factors

    return Writer({"quant_method": "modelopt", "quant_algo": "NVFP4_AWQ", "pre_quant_scale": True}, linear)


def gptq_rules():
    dynamic = {
        r"-:.*\.experts\.3\.": {},
        r"+:experts\.0": {"bits": 8},  # a pattern must match from the start
        r"+:.*\.experts\.1\.(gate|down)_proj": {"bits": 8, "group_size": 32},
        r".*\.experts\.[12]\.": {"bits": 2},
    }
    wide, narrow = writers.gptq(8, 32), writers.gptq(2)
    others = {"e1_gate": wide, "e1_down": wide, "e1": narrow, "e2": narrow, "e3": writers.unquantized()}
    return by_module(writers.gptq().settings | {"dynamic": dynamic}, writers.gptq(), **others)


def auto_round_overrides():
    extra = {f"{EXPERTS}.1.down_proj": {"bits": 8}, "experts.2.": {"group_size": 32}, r".*\.3\.up_proj": {"bits": 16}}
    others = {"e1_down": writers.gptq(8), "e2": writers.gptq(group=32), "e3_up": writers.unquantized()}
    mixed = by_module(None, writers.gptq(), **others)
    return auto_round(mixed, packing_format="auto_round:auto_gptq", extra_config=extra)


def modelopt_mixed(layers, **others):
    settings = {"quant_method": "modelopt", "quant_algo": "MIXED_PRECISION"}
    settings["quantized_layers"] = {name: {"quant_algo": algorithm} for name, algorithm in layers.items()}
    return under(settings, by_module(None, writers.modelopt_nvfp4(), **others), "none" if others else "nvfp4_swizzled")


def two_and_eight_bits():
    narrow, wide = (writers.compressed("W4A16", num_bits=bits, symmetric=bits == 8) for bits in (2, 8))
    groups = {
        "all": narrow.settings["config_groups"]["group_0"],
        "down": wide.settings["config_groups"]["group_0"] | {"targets": ["re:.*down_proj$"]},
    }
    downs = {f"e{expert}_down": wide for expert in range(4)}
    return by_module(narrow.settings | {"config_groups": groups}, narrow, **downs)


KINDS = {
    "auto_round_gptq": lambda: auto_round(writers.gptq(), packing_format="auto_round:auto_gptq"),
    "auto_round_old": lambda: auto_round(
        writers.gptq(), quant_method="intel/auto-round", backend="auto_round:gptq:exllamav2"
    ),
    "auto_round_awq": lambda: auto_round(writers.awq(), packing_format="auto_round:auto_awq"),
    "auto_round_bare": lambda: auto_round(writers.gptq(version="gptq_v2"), packing_format="auto_round"),
    "auto_round_overrides": auto_round_overrides,
    "gptq_rules": gptq_rules,
    "one_bf16_expert": lambda: by_module(writers.block_fp8().settings, writers.block_fp8(), e2=writers.unquantized()),
    "modelopt_by_layer": lambda: modelopt_mixed(
        {
            "language_model.model.layers.0.mlp.experts": "NVFP4",
            "model.layers.1.mlp.experts": "FP8",
            "mtp.layers.0.mlp.experts": "FP8",
        }
    ),
    "modelopt_by_expert": lambda: modelopt_mixed(
        {EXPERTS: "NVFP4", f"{EXPERTS}.1": "FP8"}, e1=writers.tensor_fp8(None)
    ),
    "modelopt_mxfp8": lambda: mxfp8({"quant_method": "modelopt", "quant_algo": "MXFP8"}, "weight_scale"),
    "modelopt_blocks": lambda: modelopt_blocks(4),
    "modelopt_blocks_2d": lambda: modelopt_blocks(2),
    "modelopt_smoothed": smoothed,
    "v4_in_nvfp4": lambda: under(writers.block_fp8().settings | {"moe_quant_algo": "NVFP4"}, writers.modelopt_nvfp4()),
    "mxfp8": lambda: mxfp8({"quant_method": "mxfp8"}, "weight_scale_inv"),
    "mxfp4_under_fp8": mxfp4_under_fp8,
    "ct_2_and_8_bits": two_and_eight_bits,
    "ct_3_bits": lambda: writers.compressed("W4A16", num_bits=3, symmetric=False),
    "ct_6_bits": lambda: writers.compressed("W4A16", num_bits=6),
}


@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_loads_exactly_at_any_split(kind, tmp_path):
    writer = KINDS[kind]()
    checkpoint = write(tmp_path, writer).save(shard_by_expert)
    loaded = []
    for ids, tp_size in (([3, 0, 2, 1], 3), ([2], 1), ([], 1)):
        loaded += (shards := [load(checkpoint, 0, ids, rank, tp_size) for rank in range(tp_size)])
        assert_reassemble(shards, [real[ids] for real in checkpoint.real])
    assert {(weights.format, weights.global_scale) for weights in loaded} == {(writer.format, loaded[0].global_scale)}


def _plain_layer(real, x, ids, weights, activate=lambda gate, up: torch.nn.functional.silu(gate) * up):
    gate, up, down = (matrix[ids] for matrix in real)
    hidden = activate(*(torch.einsum("tkih,th->tki", matrix, x.float()) for matrix in (gate, up)))
    return torch.einsum("tkhi,tki,tk->th", down, hidden, weights)


@pytest.mark.parametrize("backend", ["torch", "triton"])
@pytest.mark.parametrize(
    "kind", [pytest.param(kind, marks=[] if kind == "modelopt_smoothed" else pytest.mark.slow) for kind in KINDS]
)
def test_each_kind_runs_on_both_backends(kind, backend, device, tmp_path):
    checkpoint = write(tmp_path, KINDS[kind]())
    tokens, total = routed_tokens(5, 128, 4, dtype=torch.bfloat16), 0
    for rank in range(2):
        experts = ep_comm.Experts(load_experts(tmp_path, 0, None, rank, 2, device=device), backend)
        x, ids, weights = (tensor.to(device) for tensor in tokens)
        with ep_comm.connect(ep_comm.Config(128, 4, 2), transport="all_to_all", device=device) as comm:
            batch = comm.prepare(x, ids, weights)
            total += comm.finalize(experts(batch), batch).float().cpu()
    assert relative_error(total, _plain_layer(checkpoint.real, *tokens)) < 0.01


def test_a_rank_learns_the_layers_format_without_the_other_ranks_files(tmp_path):
    checkpoint = write(tmp_path, KINDS["one_bf16_expert"]()).save(shard_by_expert)
    for expert in (0, 2, 3):
        (tmp_path / f"expert-{expert}.safetensors").unlink()
    assert load(checkpoint, experts=[1]).format == "none"


def test_gptqmodel_borrows_from_the_next_zero_point(tmp_path):
    checkpoint = write(tmp_path, writers.gptq(version="gptq_v2"))
    for name in (name for name in checkpoint.tensors if name.endswith("qzeros")):
        checkpoint.tensors[name] -= 0x11111111
    checkpoint.config["quantization_config"] |= {
        "checkpoint_format": "gptq",
        "meta": {"quantizer": ["gptqmodel:2.2.0"]},
    }
    assert_reassemble([load(checkpoint.save())], checkpoint.real)


def test_gptq_v2_stated_only_beside_config_json(tmp_path):
    checkpoint = write(tmp_path, writers.gptq(version="gptq_v2"))
    settings = checkpoint.config["quantization_config"]
    (tmp_path / "quantize_config.json").write_text(json.dumps(settings))
    del settings["checkpoint_format"]
    assert_reassemble([load(checkpoint.save())], checkpoint.real)
    for key in ("checkpoint_format", "format"):
        settings |= {"checkpoint_format": None, key: "gptq"}
        refused(checkpoint.save().folder, tmp_path / "config.json", tmp_path / "quantize_config.json", "gptq_v2")


def test_symmetric_zero_points_give_away_the_wrong_version(tmp_path):
    checkpoint = write(tmp_path, writers.gptq(version="gptq_v2", symmetric=True))
    del checkpoint.config["quantization_config"]["checkpoint_format"]
    refused(checkpoint.save().folder, "qzeros", "zero points of gptq_v2")


def test_a_single_file_wins_over_an_index_only_once_its_shards_are_gone(tmp_path):
    checkpoint = write(tmp_path, writers.unquantized(), hidden=32, inner=48).save(shard_by_expert)
    assert_reassemble([load(checkpoint)], checkpoint.real)
    save_file({name: 2 * tensor for name, tensor in checkpoint.tensors.items()}, tmp_path / "model.safetensors")
    refused(tmp_path, "both model.safetensors and expert-0.safetensors")
    for shard in tmp_path.glob("expert-*"):
        shard.unlink()
    assert_reassemble([load(checkpoint)], [2 * real for real in checkpoint.real])


def test_an_index_may_add_files_to_the_single_one(tmp_path):
    checkpoint = write(tmp_path, writers.unquantized(), hidden=32, inner=48)
    checkpoint.save(lambda name: "extra.safetensors" if ".3." in name else "model.safetensors")
    assert_reassemble([load(checkpoint)], checkpoint.real)


@pytest.mark.parametrize("value", [None, 0.0, 1e-42])
@pytest.mark.parametrize("name, suffix", [("modelopt_nvfp4", "input_scale"), ("ct_nvfp4_w4a4", "input_global_scale")])
def test_an_uncalibrated_expert_takes_the_layers_scale(name, suffix, value, tmp_path):
    checkpoint = write(tmp_path, writers.WRITERS[name](), hidden=32, inner=32)
    for key in [key for key in checkpoint.tensors if key.endswith(suffix)]:
        largest = 2.0 ** -int(key.split(".")[5])
        checkpoint.tensors[key] = torch.tensor(largest if suffix == "input_scale" else 1 / largest)
        if ".experts.0." in key:
            checkpoint.tensors |= {key: torch.tensor(value or 0.0)}
            if value is None:
                del checkpoint.tensors[key]
    checkpoint.save()
    for ids in ([0], [3]):
        with pytest.warns(UserWarning, match=r"never reached experts \[0\]"):
            weights = load(checkpoint, experts=ids)
        assert (weights.global_scale, weights.hidden_global_scale) == (2, None)


def test_lost_input_scales_are_an_error_once_a_token_may_have_gone_unmeasured(tmp_path):
    checkpoint = write(tmp_path, writers.WRITERS["fp8_tensor"](), hidden=32, inner=32)
    for role in ("gate", "up"):
        del checkpoint.tensors[f"{EXPERTS}.1.{role}_proj.input_scale"]
    with pytest.warns(UserWarning, match=r"experts \[1\]"):
        load(checkpoint.save())
    for role in ("gate", "up"):
        checkpoint.tensors[f"{EXPERTS}.2.{role}_proj.input_scale"] = torch.tensor(0.0)
    refused(checkpoint.save().folder, "1.up_proj.input_scale is missing or 0", "experts [1, 2]", experts=[0])


@pytest.mark.parametrize("name, format", [("fp8_tensor", "fp8_token"), ("modelopt_nvfp4", "none")])
def test_a_scale_for_weighted_inputs_does_not_clip_the_tokens(name, format, tmp_path):
    checkpoint = write(tmp_path, writers.WRITERS[name](), hidden=32, inner=32, model_type="llama4_text")
    x, ids, _ = routed_tokens(8, 32, 4)
    x, ids, weights = x.bfloat16(), ids[:, :1], torch.full((8, 1), 0.125)
    scale = (x * weights).abs().max() / (448 if name == "fp8_tensor" else 448 * 6)
    checkpoint.tensors |= {key: scale.clone() for key in checkpoint.tensors if key.endswith("input_scale")}
    loaded = load(checkpoint.save())
    with ep_comm.connect(ep_comm.Config(32, 4, 1, 8), transport="all_to_all", device="cpu") as comm:
        y = ep_comm.MoE(comm, ep_comm.Experts(loaded))(x, ids, weights)
    assert relative_error(y, reference_layer(x, ids, weights, loaded)) < 0.1
    assert (loaded.format, loaded.global_scale) == (format, None)


def test_a_layer_with_no_calibrated_expert_is_an_error(tmp_path):
    checkpoint = write(tmp_path, writers.WRITERS["fp8_tensor"](), hidden=32, inner=32)
    checkpoint.tensors = {name: tensor for name, tensor in checkpoint.tensors.items() if "input_scale" not in name}
    refused(checkpoint.save().folder, f"{EXPERTS}.0.gate_proj.input_scale is missing")


def test_lost_smoothing_factors_are_named_on_every_rank(tmp_path):
    checkpoint = write(tmp_path, smoothed(), hidden=32, inner=32)
    del checkpoint.tensors[f"{EXPERTS}.2.up_proj.pre_quant_scale"]
    refused(checkpoint.save().folder, "2.up_proj.pre_quant_scale is missing", experts=[0])


@pytest.mark.parametrize("ending", ["up_proj.svdquant_lora_a", "up_proj.lora_A.weight", "norm.weight"])
def test_an_unknown_part_of_an_expert_is_named(ending, tmp_path):
    checkpoint = write(tmp_path, writers.modelopt_nvfp4(), hidden=32, inner=32)
    checkpoint.tensors[f"{EXPERTS}.1.up_proj.weight_quantizer._amax"] = torch.ones(32)
    assert_reassemble([load(checkpoint.save())], checkpoint.real)
    checkpoint.tensors[f"{EXPERTS}.1.{ending}"] = torch.ones(32)
    refused(checkpoint.save().folder, f"{EXPERTS}.1.{ending}", "not supported")


@pytest.mark.parametrize(
    "spelling, layer",
    [
        ("model.language_model.layers.0.mlp.experts.{module}.{expert}.{suffix}", 0),
        ("mtp.layers.1.mlp.experts.{expert}.{module}.{suffix}", 49),
        ("mtp.0.ffn.experts.{expert}.{module}.{suffix}", 48),
    ],
)
def test_other_names(spelling, layer, tmp_path):
    checkpoint = write(tmp_path, writers.modelopt_nvfp4(), hidden=32, inner=64, num_hidden_layers=48)
    parts = [dict(zip(("expert", "module", "suffix"), name.split(".")[5:], strict=True)) for name in checkpoint.tensors]
    checkpoint.tensors = {
        spelling.format(**part): t for part, t in zip(parts, checkpoint.tensors.values(), strict=True)
    }
    assert_reassemble([load(checkpoint.save(), layer)], checkpoint.real)


def _from_model(folder, config, **settings):
    (folder / "config.json").write_text(json.dumps({"hidden_size": 64} | config))
    found = ep_comm.Config.from_model(folder, **settings)
    return found.num_experts, found.top_k, found.zero_experts


@pytest.mark.parametrize(
    "config, settings, expected",
    [
        ({"num_experts": 64, "moe_topk": [8, 8]}, {}, (64, 8, 0)),
        ({"num_experts": [16, 64], "moe_topk": [2, 8]}, {"layer": 0}, (16, 2, 0)),
        ({"moe_num_experts": 64, "moe_k": 6, "torch_dtype": "auto"}, {}, (64, 6, 0)),
        ({"num_experts": 256, "num_experts_per_token": 8}, {}, (256, 8, 0)),
        ({"n_routed_experts": 512, "moe_topk": 12, "zero_expert_num": 256}, {}, (512, 12, 256)),
        ({"torch_dtype": "int8"}, {"num_experts": 4, "top_k": 2, "dtype": torch.float16}, (4, 2, 0)),
    ],
)
def test_from_model_reads_other_spellings_and_lets_an_override_stand_in(config, settings, expected, tmp_path):
    assert _from_model(tmp_path, config, **settings) == expected


@pytest.mark.parametrize(
    "config, phrase",
    [
        ({"num_experts": [16, 64], "moe_topk": 2}, "differs by layer"),
        ({"num_experts": 16}, "moe_topk"),
        ({"num_experts": 16, "moe_topk": 2, "zero_expert_num": 4, "zero_expert_type": "constant"}, "zero_expert_type"),
    ],
)
def test_from_model_names_what_it_cannot_read(config, phrase, tmp_path):
    with pytest.raises(CheckpointError, match=phrase):
        _from_model(tmp_path, config)


def test_sizes_listed_by_layer(tmp_path):
    checkpoint = write(tmp_path, writers.unquantized(), hidden=32, inner=48, moe_intermediate_size=[48, 96])
    assert_reassemble([load(checkpoint)], checkpoint.real)
