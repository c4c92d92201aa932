"""What config.json says about the experts' arithmetic, against each model's formula as its own code has it."""

import json
from pathlib import Path

import pytest
import torch
from torch.nn.functional import gelu, silu

import ep_comm
from ep_comm import ArgumentError, CheckpointError, load_experts
from ep_comm.data.model.families import FAMILIES
from ep_comm.diff.reference import reference_layer
from tests.checkpoints import writers
from tests.checkpoints.writers import relative_error, routed_tokens

HIDDEN, EXPERTS = 32, 4
ABSENT = object()
GROK = {"model_type": "git", "architectures": ["Grok1ForCausalLM"], "hidden_act": ABSENT}
INKLING = {"model_type": "inkling2_model", "mlp_gate_softcap": 4.0, "mlp_up_softcap": 2.5}
KIMI = {"model_type": "kimi_linear", "hidden_act": "situ", "routed_expert_hidden_size": HIDDEN, "hidden_size": 80}
MUSE = {"model_type": "muse_spark_text", "post_norm_eps": 0.5, "moe_hidden_size": HIDDEN, "hidden_size": 80}
COHERE = {"model_type": "cohere2_moe", "layer_switch": 4, "transformer_block_type": "parallel"}
ERGO = {"model_type": "ergo", "rms_norm_eps": 0.5, "hidden_act": ABSENT, "moe_expert_output_rms_norm": True}
NEMOTRON = {"model_type": "nemotron4_text", "activation_clamp_value": 3.0, "hidden_act": ABSENT}


def swiglu(gate, up):
    return silu(gate) * up


def clamped_before(limit):
    return lambda gate, up: silu(gate.clamp(max=limit)) * up.clamp(-limit, limit)


def clamped_after(limit):
    return lambda gate, up: silu(gate).clamp(max=limit) * up.clamp(-limit, limit)


def capped(a, b):
    return lambda gate, up: (a * (gate / a).tanh() if a else gate) * gate.sigmoid() * (b * (up / b).tanh() if b else up)


def offset(gate, up):
    return gate.clamp(max=2) * torch.sigmoid(1.5 * gate.clamp(max=2)) * (up.clamp(-2, 2) + 1)


def write(folder, settings, writer=None, inner=48):
    checkpoint = writers.write(folder, writer or writers.unquantized(), hidden=HIDDEN, inner=inner)
    checkpoint.config = {key: value for key, value in (checkpoint.config | settings).items() if value is not ABSENT}
    return checkpoint.save()


def drop_the_gate(checkpoint):
    checkpoint.tensors = {name: tensor for name, tensor in checkpoint.tensors.items() if "gate_proj" not in name}
    return checkpoint.save()


def assert_computes(checkpoint, activate, finish=lambda y, ids: y, tp_size=3, **options):
    x, ids, weights = routed_tokens(6, HIDDEN, EXPERTS)
    gate, up, down = (matrix[ids].double() for matrix in checkpoint.real)
    x = x * 3 / (up.std() * HIDDEN**0.5).float()
    hidden = activate(*(torch.einsum("tkih,th->tki", matrix, x.double()) for matrix in (gate, up)))
    expected = (finish(torch.einsum("tkhi,tki->tkh", down, hidden), ids) * weights[:, :, None]).sum(1)
    shards = [(own, rank, tp_size) for own in ([3, 0, 1], [2], []) for rank in range(tp_size)]
    parts = [load_experts(checkpoint.folder, 0, *shard, device="cpu", **options) for shard in shards]
    assert relative_error(sum(reference_layer(x, ids, weights, part) for part in parts), expected) < 1e-6


def assert_refused(checkpoint, *phrases, **options):
    with pytest.raises(CheckpointError) as raised:
        load_experts(checkpoint.folder, device="cpu", **options)
    assert all(phrase in str(raised.value) for phrase in phrases), raised.value


@pytest.mark.parametrize(
    "settings, activate",
    [
        (GROK, lambda gate, up: gelu(gate) * up),
        ({"model_type": "gemma4_text", "hidden_act": ABSENT}, lambda gate, up: gelu(gate, approximate="tanh") * up),
        (INKLING, capped(4, 2.5)),
        (INKLING | {"mlp_gate_softcap": 0}, capped(0, 2.5)),
        (KIMI | {"activation_situ_beta": 4, "activation_situ_linear_beta": 2.5}, capped(4, 2.5)),
        (KIMI | {"activation_situ_beta": None}, capped(1, 0)),
        ({"model_type": "exaone_moe", "swiglu_limits": [1.5, 9]}, clamped_before(1.5)),
        ({"model_type": "step3p5", "swiglu_limits": [1.5, 9], "swiglu_limits_shared": [1, 1]}, clamped_after(1.5)),
        ({"model_type": "bailing_hybrid", "expert_swiglu_limit_list": [1.5, 9]}, clamped_after(1.5)),
        *(({"model_type": "bailing_hybrid", "expert_swiglu_limit_list": no}, swiglu) for no in ([0, 2], [None], [])),
        ({"model_type": "gigachat4"}, clamped_before(10)),
        ({"model_type": "deepseek_v4", "swiglu_limit": None}, swiglu),
        ({"model_type": None, "hidden_act": "swigluoai", "swiglu_alpha": 1.5, "swiglu_limit": 2}, offset),
        ({"model_type": "gpt_oss", "hidden_act_alpha": 1.5, "swiglu_limit": 2}, offset),
        ({"model_type": "new", "architectures": ["DeepseekV3ForCausalLM"]}, swiglu),
        ({"architectures": ["FSDPQwen3MoeForCausalLM"]}, swiglu),
        ({"architectures": ["MiniMaxM1ForCausalLM"]}, swiglu),
        ({"architectures": ["MiniMaxText01ForCausalLM"]}, swiglu),
        (COHERE | {"use_gated_activation": True, "order_of_interleaved_layers": "local_attn_first"}, swiglu),
        ({"model_name": "a/b", "unsloth_fixed": True, "mergekit_version": "1", "output_attentions": True}, swiglu),
        ({"max_seq_length": 16, "chat_template": "x", "_name_or_path": "a/b", "use_kernels": True}, swiglu),
        ({"model_type": "ernie4_5_moe", "sinkhorn_2gate": True, "weight_share_add_bias": True}, swiglu),
        ({"model_type": "laguna", "gating_types": ["per_head"]}, swiglu),
        ({"attn_new_gate": 2, "new_token_id": 7, "moe_new_loss": 1, "use_new": False, "swiglu_limit": 0}, swiglu),
    ],
)
def test_a_familys_own_formula(settings, activate, tmp_path):
    checkpoint = write(tmp_path, settings)
    checkpoint.config = {"model_type": "a_new_wrapper", "projector_act": "new", "text_config": checkpoint.config}
    if settings.get("model_type", "") is None:
        del checkpoint.config["model_type"]
    assert_computes(checkpoint.save(), activate)


def test_situ_on_mxfp4_weights_whose_shards_hold_silent_channels(tmp_path):
    settings = KIMI | {"activation_situ_beta": 4, "activation_situ_linear_beta": 2.5}
    assert_computes(write(tmp_path, settings, writers.WRITERS["ct_mxfp4"](), inner=64), capped(4, 2.5))


def test_a_cap_with_no_gate(tmp_path):
    assert_computes(drop_the_gate(write(tmp_path, NEMOTRON)), lambda _, up: (3 * (up / 3).tanh()).relu() ** 2)


def rms_norm(y):
    return y / (y.square().mean(-1, keepdim=True) + 0.5).sqrt()


def test_a_gain_and_then_a_norm_on_each_experts_output(tmp_path):
    checkpoint, name = write(tmp_path, MUSE), "model.layers.0.mlp.experts.post_expert_norm.weight"
    assert_refused(checkpoint, "has no tensor post_expert_norm.weight")
    checkpoint.tensors[name] = gain = torch.randn(HIDDEN).bfloat16()
    assert_computes(checkpoint.save(), swiglu, lambda y, _: rms_norm(y * (1 + gain.double())), tp_size=1)
    with pytest.raises(ArgumentError, match="tp_size must be 1, not 2: .* norm"):
        load_experts(tmp_path, tp_size=2, device="cpu")
    checkpoint.tensors[name] = gain[:-1]
    assert_refused(checkpoint.save(), name, "should be [32]")


def test_a_norm_and_then_each_experts_gain_on_square_weights_with_the_inputs_first(tmp_path):
    checkpoint, gains = write(tmp_path, ERGO, inner=HIDDEN), torch.randn(EXPERTS, HIDDEN)
    tensors = {"up_proj": checkpoint.real[1].mT, "down_proj": checkpoint.real[2].mT, "expert_output_norm.scale": gains}
    tensors |= {name: torch.ones(2) for name in ("gate_kernel", "shared_up_proj", "shared_expert_output_norm.scale")}
    checkpoint.tensors = {f"layers.0.feed_forward.{name}": tensor for name, tensor in tensors.items()}
    assert_computes(checkpoint.save(), lambda _, up: up.relu() ** 2, lambda y, ids: rms_norm(y) * gains[ids], tp_size=1)


@pytest.mark.parametrize(
    "settings, named",
    [
        ({"model_type": "tomorrow"}, "model_type is 'tomorrow'"),
        ({"model_type": "qwen3_moe_v2"}, "model_type is 'qwen3_moe_v2'"),
        ({"architectures": ["TomorrowForCausalLM"]}, "architectures is 'TomorrowForCausalLM'"),
        ({"model_type": None, "hidden_act": None}, "hidden_act is missing"),
        ({"zeta": 3}, "zeta is 3"),
        (COHERE | {"use_gated_activation": False}, "use_gated_activation"),
        ({"unsloth_activation": "gelu"}, "unsloth_activation"),
        ({"use_silu": False}, "use_silu is False"),
        ({"model_type": "dbrx", "ffn_config": {"ffn_act_fn": {"name": "gelu", "approximate": "tanh"}}}, "approximate"),
        ({"gated": False}, "gated is False"),
        ({"gate_activation": "gelu"}, "gate_activation"),
        ({"router_weight_on_input": True}, "router_weight_on_input"),
        ({"expert_head_scale": 2.0}, "expert_head_scale"),
        ({"mtp_hidden_act": "gelu"}, "mtp_hidden_act"),
        ({"mlp_gate_softcap": 4.0}, "mlp_gate_softcap"),
        ({"swiglu_limits": [7.0]}, "swiglu_limits"),
        ({"ffn_config": {"zeta": 3}}, "ffn_config.zeta"),
        ({"per_layer_config": {"0": {"head_dim": 8, "hidden_act": "gelu"}}}, "per_layer_config.*.hidden_act"),
        ({"model_type": "gigachat3_5", "swiglu_limit": 10.0}, "swiglu_limit"),
        ({"model_type": "gemma4_text"}, "reads hidden_activation"),
        ({"model_type": "gpt_oss", "swiglu_alpha": 1.5, "hidden_act_alpha": 2}, "another key gives 1.5"),
        (GROK | {"hidden_act": "silu"}, "hidden_act is 'silu'"),
        (INKLING | {"mlp_up_softcap": ABSENT}, "mlp_up_softcap is missing"),
        (INKLING | {"inference_moe_w13_interleaved": False}, "inference_moe_w13_interleaved"),
    ],
)
def test_what_is_unknown_is_refused_by_name(settings, named, tmp_path):
    assert_refused(write(tmp_path, settings), "config.json", named, "arithmetic=", "ep_comm_arithmetic")


def test_an_activation_that_is_an_object_is_not_taken_for_silu(tmp_path):
    assert_refused(write(tmp_path, {"hidden_act": {"type": "gelu"}}), "hidden_act must be a string")


def test_a_key_about_the_experts_outside_the_language_model_is_refused(tmp_path):
    checkpoint = write(tmp_path, {})
    checkpoint.config = {"expert_scale": 2, "text_config": checkpoint.config}
    assert_refused(checkpoint.save(), "expert_scale")


@pytest.mark.parametrize(
    "stated, activate",
    [
        ("step3p5", clamped_after(1.5)),
        ("ExaoneMoEForCausalLM", clamped_before(1.5)),
        ({"activation": "silu", "limit": 2, "alpha": 1.5, "up_offset": 1}, offset),
        ({"activation": "silu", "limit": [3, 1], "limit_after_activation": True}, clamped_after(3)),
        ({"activation": "silu", "gate_cap": 4, "up_cap": 2.5, "hidden_size": HIDDEN}, capped(4, 2.5)),
    ],
)
def test_the_user_states_it(stated, activate, tmp_path):
    settings = {"model_type": "tomorrow", "swiglu_limits": [1.5], "zeta": 3}
    settings |= {"hidden_size": 80} if "hidden_size" in stated else {}
    assert_computes(write(tmp_path, settings), activate, tp_size=1, arithmetic=stated)
    assert_computes(write(tmp_path, settings | {"ep_comm_arithmetic": stated}), activate, tp_size=1)


@pytest.mark.parametrize(
    "stated, phrase",
    [
        ("tomorrow", "no family that ep_comm knows"),
        ({"limit": 7}, "activation is missing"),
        ({"activation": "silu", "limits": 7}, "limits is not a keyword"),
        ({"activation": "gelu", "gate_cap": 4}, "gate_cap belongs to silu"),
        ({"activation": "silu", "limit": 10**400}, "limit must be a number"),
        ({"activation": "relu2", "limit": 7}, "need a gate"),
        (7, "must be an object"),
    ],
)
def test_a_wrong_statement_is_named(stated, phrase, tmp_path):
    assert_refused(drop_the_gate(write(tmp_path, {})), phrase, arithmetic=stated)


def fuse(checkpoint, module, interleaved):
    gate, up, down = (matrix.bfloat16() for matrix in checkpoint.real)
    both = torch.stack((gate, up), 2 if interleaved else 1).flatten(1, 2)
    names = ("w13_weight", "w2_weight") if module == "w13" else (module, "down_proj")
    checkpoint.tensors = {f"model.layers.0.mlp.experts.{name}": t for name, t in zip(names, (both, down), strict=True)}
    return checkpoint.save()


def test_inklings_w13_is_interleaved(tmp_path):
    assert_computes(fuse(write(tmp_path, INKLING), "w13", True), capped(4, 2.5))


@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize(
    "model_type, module, stated",
    [
        ("qwen3_moe", "w13", None),
        ("tomorrow", "w13", {"activation": "silu"}),
        ("gpt_oss", "gate_up_proj", "minimax_m3"),
        ("minimax_m3", "gate_up_proj", "gpt_oss"),
    ],
)
def test_the_order_of_gate_and_up_is_not_guessed(model_type, module, stated, interleaved, tmp_path):
    checkpoint = fuse(write(tmp_path, {"model_type": model_type}), module, interleaved)
    assert_refused(checkpoint, module, '"interleaved"', arithmetic=stated)
    assert_computes(checkpoint, swiglu, tp_size=1, arithmetic={"activation": "silu", "interleaved": interleaved})


def width_of(folder, settings, **overrides):
    sizes = {"model_type": "tomorrow", "hidden_size": 80, "num_experts": 4, "num_experts_per_tok": 2}
    (folder / "config.json").write_text(json.dumps({"text_config": sizes | settings}))
    return ep_comm.Config.from_model(folder, **overrides).hidden_size


@pytest.mark.parametrize(
    "settings, width",
    [(KIMI, 32), (MUSE, 32), ({"moe_latent_size": 32}, 32), ({"routed_expert_hidden_size": None, "zeta": 0.5}, 80)],
)
def test_from_model_gives_the_width_that_travels(settings, width, tmp_path):
    assert width_of(tmp_path, settings) == width


@pytest.mark.parametrize("settings", [{"zeta": 32}, {"moe_hidden_size": 160}, {"latent_ratio": 0.4}])
def test_from_model_asks_for_a_width_that_an_unknown_key_may_hold(settings, tmp_path):
    with pytest.raises(CheckpointError, match=f"{min(settings)} is .* hidden_size="):
        width_of(tmp_path, settings)
    assert width_of(tmp_path, settings, hidden_size=32) == 32


def test_the_manual_lists_every_family():
    page = (Path(__file__).parents[2] / "docs" / "models.md").read_text()
    assert [name for name in FAMILIES if f"`{name}`" not in page] == []
