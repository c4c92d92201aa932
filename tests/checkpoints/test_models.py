"""Tensor names and activations, against the models of transformers."""

import pytest
import torch

import ep_comm
from ep_comm import load_experts
from ep_comm.data.model.model_config import ModelShape, read_model_shape
from ep_comm.diff.reference import reference_layer
from tests.checkpoints import writers
from tests.checkpoints.writers import assert_reassemble, relative_error, routed_tokens

SMALL = {
    "vocab_size": 32,
    "hidden_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "num_experts_per_tok": 2,
    "initializer_range": 0.5,
}
MODELS = {
    "qwen3_moe": {"num_experts": 4, "moe_intermediate_size": 48, "intermediate_size": 16},
    "mixtral": {"num_local_experts": 4, "intermediate_size": 48, "hidden_act": "gelu"},
    "granitemoe": {"num_local_experts": 4, "intermediate_size": 48, "hidden_act": "gelu_pytorch_tanh"},
    "granitemoeshared": {"num_local_experts": 4, "intermediate_size": 48, "shared_intermediate_size": 16},
    "gpt_oss": {"num_local_experts": 4, "intermediate_size": 48},
    "deepseek_v3": {
        "n_routed_experts": 4,
        "moe_intermediate_size": 48,
        "intermediate_size": 16,
        "first_k_dense_replace": 1,
        "n_group": 1,
        "topk_group": 1,
    },
    "deepseek_v4": {"n_routed_experts": 4, "moe_intermediate_size": 48, "index_n_heads": 2, "o_groups": 2},
    "nemotron_h": {"n_routed_experts": 4, "moe_intermediate_size": 48, "layers_block_type": ["moe", "moe"]},
}


@pytest.mark.parametrize("original_names", [True, False])
@pytest.mark.parametrize("model_type", MODELS)
def test_a_saved_model_loads_as_the_same_function(model_type, original_names, tmp_path):
    import transformers

    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(model_type, **SMALL | MODELS[model_type])
    model = transformers.AutoModelForCausalLM.from_config(config, experts_implementation="eager")
    theirs = next(m for name, m in model.named_modules() if ".layers.1." in name and name.endswith(".experts"))
    for parameter in theirs.parameters():
        torch.nn.init.normal_(parameter, std=0.7)  # large enough to reach the clamps
    model.save_pretrained(tmp_path, save_original_format=original_names, max_shard_size="300KB")

    assert read_model_shape(tmp_path) == ModelShape(64, 48, 4, 2, torch.float32)
    tokens = routed_tokens(9, 64, 4)
    parts = [load_experts(tmp_path, 1, ids, rank, 2, device="cpu") for ids in ([3, 0], [1, 2]) for rank in range(2)]
    assert relative_error(sum(reference_layer(*tokens, part) for part in parts), theirs(*tokens)) < 1e-6


def test_llama_4_weights_the_input_in_moe_too(tmp_path):
    import transformers

    torch.manual_seed(0)
    sizes = SMALL | {
        "num_experts_per_tok": 1,
        "num_local_experts": 4,
        "intermediate_size": 32,
        "intermediate_size_mlp": 8,
    }
    model = transformers.Llama4ForCausalLM(transformers.Llama4TextConfig(**sizes))
    model.save_pretrained(tmp_path)
    theirs, x = model.model.layers[1].feed_forward.requires_grad_(False), torch.randn(9, 64) / 4
    with ep_comm.connect(ep_comm.Config.from_model(tmp_path), transport="all_to_all", device="cpu") as comm:
        layer = ep_comm.MoE(comm, ep_comm.Experts(load_experts(tmp_path, 1, device="cpu")))
        logits, ids = theirs.router(x)[1].topk(1)
        assert relative_error(layer(x, ids, logits.sigmoid()), theirs(x)[0] - theirs.shared_expert(x)) < 1e-5


def _fuse(checkpoint, gate_up_name, down_name, transposed=False):
    """The same tensors stacked over the experts, with gate and up in one."""
    suffixes = {name.rpartition(".")[2] for name in checkpoint.tensors}
    separate, checkpoint.tensors = checkpoint.tensors, {}
    for suffix in suffixes:
        gate, up, down = (
            torch.stack([separate[f"model.layers.0.mlp.experts.{e}.{module}_proj.{suffix}"] for e in range(4)])
            for module in ("gate", "up", "down")
        )
        gate_up = torch.stack((gate, up), 1) if gate.dim() == 1 else torch.cat((gate, up), 1)
        for name, tensor in ((gate_up_name, gate_up), (down_name, down)):
            checkpoint.tensors[f"model.layers.0.{name(suffix)}"] = tensor.mT if transposed else tensor
    return checkpoint.save()


@pytest.mark.parametrize("name", ["ct_int4_zero_point", "fp8_block", "modelopt_nvfp4"])
def test_quantized_tensors_under_granites_fused_names(name, tmp_path):
    checkpoint = writers.write(tmp_path, writers.WRITERS[name]())
    _fuse(checkpoint, "moe.input_linear.{}".format, "moe.output_linear.{}".format)
    assert_reassemble([load_experts(tmp_path, 0, None, rank, 3, device="cpu") for rank in range(3)], checkpoint.real)


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("hidden, inner", [(128, 128), (256, 128)])
def test_fused_block_fp8_either_way_round_when_a_matrix_is_square(hidden, inner, transposed, tmp_path):
    def named(module):
        return lambda suffix: f"mlp.experts.{module}{suffix.removeprefix('weight')}"

    checkpoint = writers.write(tmp_path, writers.block_fp8(), hidden=hidden, inner=inner)
    _fuse(checkpoint, named("gate_up_proj"), named("down_proj"), transposed)
    assert_reassemble([load_experts(tmp_path, 0, None, rank, 3, device="cpu") for rank in range(3)], checkpoint.real)
