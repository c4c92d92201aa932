"""What each rank does in the tests of the transformers integration. The reference is always the unmodified model."""

import functools
import time
import warnings

import pytest
import torch
import torch.distributed as dist
import transformers
from safetensors.torch import load_file, save_file
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS

import ep_comm
from ep_comm.integrations.transformers import expert_parallel, load_without_experts
from tests.checkpoints import writers
from tests.checkpoints.writers import relative_error

SMALL = {
    "vocab_size": 64,
    "hidden_size": 64,
    "num_hidden_layers": 3,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "num_experts_per_tok": 2,
    "initializer_range": 0.1,
    "bos_token_id": None,
    "eos_token_id": None,
    "pad_token_id": 0,
}
MODELS = {
    "granitemoe": {"num_local_experts": 5, "intermediate_size": 64},
    "qwen3_moe": {"num_experts": 6, "moe_intermediate_size": 48, "intermediate_size": 16, "mlp_only_layers": [1]},
    "mixtral": {"num_local_experts": 4, "intermediate_size": 48, "hidden_act": "gelu"},
    "deepseek_v3": {
        **{"n_routed_experts": 8, "moe_intermediate_size": 48, "intermediate_size": 16, "first_k_dense_replace": 1},
        **{"n_group": 2, "topk_group": 1, "q_lora_rank": 16, "kv_lora_rank": 16},
    },
    "gpt_oss": {"num_local_experts": 4, "intermediate_size": 45},
    "llama4_text": {"num_local_experts": 4, "intermediate_size": 48, "intermediate_size_mlp": 16, "head_dim": 32},
    "nemotron_h": {"n_routed_experts": 4, "moe_intermediate_size": 48, "layers_block_type": ["attention", "moe"]},
}
# Import the models' code before ranks are forked.
for _name in MODELS:
    transformers.MODEL_FOR_CAUSAL_LM_MAPPING[transformers.CONFIG_MAPPING[_name]]


def build(model_type="granitemoe", implementation="eager", **settings):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(model_type, **SMALL | MODELS.get(model_type, {}) | settings)
    model = transformers.AutoModelForCausalLM.from_config(config, experts_implementation=implementation)
    for name, parameter in model.named_parameters():
        if ".experts." in name:
            # Biases that aren't zero, and gpt-oss's gates large enough to reach their clamps.
            torch.nn.init.normal_(parameter, std=0.6 if model_type == "gpt_oss" and "gate_up" in name else 0.2)
    return model.eval().to("cuda" if torch.cuda.is_available() else "cpu")


def prompt(model, length, batch=1):
    generator = torch.Generator().manual_seed(100 * dist.get_rank() + length)
    return torch.randint(1, model.config.vocab_size, (batch, length), generator=generator).to(model.device)


@torch.no_grad()
def logits(model, tokens):
    return model(tokens, use_cache=False).logits.float()


def distance(model, reference, length=9):
    tokens = prompt(model, length)
    expected = logits(reference, tokens)
    return ((logits(model, tokens) - expected).norm() / expected.norm()).item()


def assert_generates_alike(model, reference, tokens, new_tokens):
    settings = {"max_new_tokens": new_tokens, "do_sample": False, "output_logits": True}
    ours, theirs = (m.generate(tokens, return_dict_in_generate=True, **settings) for m in (model, reference))
    assert ours.sequences.shape[1] == tokens.shape[1] + new_tokens and torch.equal(ours.sequences, theirs.sequences)
    torch.testing.assert_close(ours.logits, theirs.logits, rtol=1e-4, atol=1e-4)


def expert_parameters(model):
    return [name for name in model.state_dict() if ".experts." in name]


def generate_unevenly(model_type, settings):
    """Prompts of 3 to 27 tokens against a capacity of 8, and a different number of new tokens on each rank."""
    rank, reference, model = dist.get_rank(), build(model_type), build(model_type)
    with expert_parallel(model, max_tokens_per_rank=8, timeout_s=60, **settings) as parallel:
        assert not expert_parameters(model)
        assert_generates_alike(model, reference, prompt(model, 3 + 8 * rank), 5 - rank)
        dist.barrier()  # would hang if generate had returned while another rank needed this one
        assert_generates_alike(model, reference, prompt(model, 5, batch=1 + rank), 1 + rank)
        return parallel.comm.local_experts, parallel.comm.expert_load.sum().item()


def generate_different_numbers_of_times():
    reference, model = build(), build()
    with expert_parallel(model, timeout_s=30):
        for length in range(4, 4 + (3, 0, 1)[dist.get_rank()]):
            assert_generates_alike(model, reference, prompt(model, length), 2)
    with pytest.raises(ep_comm.ArgumentError, match="closed"):
        logits(model, prompt(model, 2))


def call_forward_unevenly():
    rank, reference, model = dist.get_rank(), build(), build()
    parallel = expert_parallel(model, max_tokens_per_rank=4, timeout_s=30)
    with pytest.raises(ep_comm.ArgumentError, match="inference only"):
        model(prompt(model, 2))
    if rank == 0:
        # A pass that stops halfway, and one that starts there, must not put the ranks out of step.
        hook = model.model.layers[1].register_forward_pre_hook(lambda *_: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            logits(model, prompt(model, 3))
        hook.remove()
        x = torch.randn(1, 11, 64)
        with torch.inference_mode():
            ours, theirs = (m.model.layers[1].block_sparse_moe(x) for m in (model, reference))
        torch.testing.assert_close(ours, theirs, rtol=1e-4, atol=1e-4)
    for length in ([2], [7, 1, 9])[rank]:
        assert distance(model, reference, length) < 1e-5
    parallel.serve()
    dist.barrier()
    parallel.close()


def rebalance_between_passes(tp_size):
    reference, model = build("gpt_oss", num_local_experts=6), build("gpt_oss", num_local_experts=6)
    for each in (reference, model):
        for number, layer in enumerate(each.model.layers):
            layer.mlp.router.bias.data[[0, 2] if number % 2 else [3, 4]] += 50
    with pytest.raises(ep_comm.ArgumentError, match="spare_slots must be None or an int from 0 to 3, not 4"):
        expert_parallel(model, tp_size=tp_size, spare_slots=4)
    with expert_parallel(build(), timeout_s=60) as fixed, pytest.raises(ep_comm.ArgumentError, match="spare_slots"):
        fixed.rebalance()
    served = []
    with expert_parallel(model, timeout_s=60, tp_size=tp_size, spare_slots=1) as parallel:
        for _ in range(2):
            assert distance(model, reference, 16) < 1e-5
            served.append([int(placed.load.sum()) for placed in parallel.placements])
            parallel.rebalance()
    return served


def distance_with(settings):
    reference, model = build(), build()
    with expert_parallel(model, timeout_s=120, **settings):
        return distance(model, reference, 9 + dist.get_rank())


def generate_from_checkpoint(model_type, folder):
    reference = build(model_type)
    if dist.get_rank() == 0:
        reference.save_pretrained(folder)
    dist.barrier()
    model = load_without_experts(folder)
    assert not expert_parameters(model)
    with pytest.raises(ep_comm.ArgumentError, match="pass checkpoint="):
        expert_parallel(model)
    with expert_parallel(model, checkpoint=folder, timeout_s=30):
        assert_generates_alike(model, reference, prompt(model, 4 + dist.get_rank()), 2)


def distances_by_implementation():
    """Under the default, which is None, and under each that transformers lists, whether or not it could run here."""
    reference, distances = build(num_hidden_layers=1), {}
    for name in (None, *ALL_EXPERTS_FUNCTIONS):
        model = build(implementation=None, num_hidden_layers=1)
        if name is not None:
            model.config._experts_implementation = name
        chosen = model.get_experts_implementation()
        with expert_parallel(model):
            distances[name] = distance(model, reference)
        assert model.get_experts_implementation() == chosen
    return distances


def refuse_a_registered_implementation():
    def doubled(experts, *tokens):
        return 2 * ALL_EXPERTS_FUNCTIONS["batched_mm"](experts, *tokens)

    for name in ("doubled", "grouped_mm"):
        ALL_EXPERTS_FUNCTIONS.register(name, doubled)
        with pytest.raises(ep_comm.ArgumentError, match="computes something"):
            expert_parallel(build(implementation=name))


def replace_fp8_experts(folder):
    """Transformers gives an fp8 checkpoint experts of another class, which has a registry of its own."""
    from transformers.integrations.finegrained_fp8 import replace_with_fp8_linear

    reference, model = build(), build(implementation=None)
    reference.save_pretrained(folder)
    linears = [name for name, module in model.named_modules() if isinstance(module, torch.nn.Linear)]
    replace_with_fp8_linear(model, linears, transformers.FineGrainedFP8Config(weight_block_size=(32, 32)))
    assert type(model.model.layers[0].block_sparse_moe.experts).__name__ == "FP8Experts"
    with expert_parallel(model, checkpoint=folder):
        return distance(model, reference)


def distance_when_compiled():
    reference, model = build(num_hidden_layers=1), build(num_hidden_layers=1)
    with expert_parallel(model):
        model.model.layers[0].block_sparse_moe.compile(backend="eager")
        return distance(model, reference)


def write_quantized(folder, scheme):
    from examples.quantize_experts import quantize_checkpoint

    build(hidden_size=128, intermediate_size=128).save_pretrained(folder / "float")
    quantize_checkpoint(str(folder / "float"), scheme, folder / "quantized")


def generate_from_quantized(folder):
    """The reference is transformers' own experts, holding the dequantized weights."""
    reference, model = build(hidden_size=128, intermediate_size=128), load_without_experts(folder)
    for index, layer in enumerate(reference.model.layers):
        gate, up, down = ep_comm.load_experts(folder, index).dequantize()
        experts = layer.block_sparse_moe.experts
        assert 0 < (down - experts.down_proj).norm() < 0.2 * down.norm()
        experts.gate_up_proj.data, experts.down_proj.data = torch.cat((gate, up), dim=1), down
    with expert_parallel(model, checkpoint=folder, tp_size=dist.get_world_size(), timeout_s=30):
        assert_generates_alike(model, reference, prompt(model, 4 + dist.get_rank()), 2)


def fail_on_one_rank(how):
    model = build()
    if dist.get_rank() == 1:
        if how == "mid-pass":
            model.model.layers[1].register_forward_pre_hook(lambda *_: 1 / 0)
        if how == "stall":
            expert_parallel(model, timeout_s=2)
            time.sleep(4)
            return None
        with pytest.raises(ZeroDivisionError), expert_parallel(model, timeout_s=30):
            model.generate(prompt(model, 3), max_new_tokens=1)
            raise ZeroDivisionError("division by zero")
        return None
    with pytest.raises(ep_comm.FaultError) as caught, expert_parallel(model, timeout_s=2 if how == "stall" else 30):
        for _ in range(2):
            model.generate(prompt(model, 3), max_new_tokens=2)
    return str(caught.value), caught.value.rank


def refuse_bad_input(folder):
    def refused(model, message, **settings):
        with pytest.raises(ep_comm.ArgumentError, match=message):
            expert_parallel(model, **settings)

    model, reference = build(), build()
    refused(torch.nn.Linear(2, 2), "transformers model")
    refused(build("llama", intermediate_size=8), "no experts")
    refused(build(hidden_act="tanh"), "activation")
    refused(model, "divides the 1 ranks", tp_size=2)
    refused(model, "leaves out experts", placement=[[0, 1]])
    refused(model, "has 2 entries", format="nvfp4", global_scale=[1.0, 2.0])
    refused(model, "global_scale", format="nvfp4")
    refused(model, "fp7", format="fp7")
    refused(model, "loop 'block_scaled' can't take these weights", loop="block_scaled")
    build(num_local_experts=6).save_pretrained(folder)
    refused(model, "num_experts 6", checkpoint=folder)
    assert distance(model, reference) == 0, "a refusal must leave the model as it was"

    twin = transformers.AutoModelForCausalLM.from_config(model.config)
    with expert_parallel(model):
        refused(model, "already")
        assert distance(model, reference) < 1e-5
        assert logits(twin, prompt(twin, 2)).isfinite().all(), "a model that shares the config keeps its own experts"

    tensors = load_file(folder / "model.safetensors")
    save_file(tensors | {"model.layers.0.self_attn.q_proj.weight_scale": torch.ones(1)}, folder / "model.safetensors")
    with pytest.raises(ep_comm.CheckpointError, match="q_proj.weight_scale"):
        load_without_experts(folder)


def refuse_other_arithmetic(folder):
    """Only rank 1 holds expert 4, and every change is one that no flag or config key gives away."""

    def changed(layer, change):
        model = build()
        experts = model.model.layers[layer].block_sparse_moe.experts
        experts.forward = functools.partial(change, experts.forward)
        return model

    changes = {
        "weighted input": (2, lambda own, x, ids, w: own(x * w[:, :1], ids, (w != 0).to(w.dtype))),
        "a far clamp": (1, lambda own, x, ids, w: own(x.clamp(-500, 500), ids, w)),
        "one expert": (0, lambda own, x, ids, w: own(x, ids, torch.where(ids == 4, 1.01 * w, w))),
        "other ids": (0, lambda own, x, ids, w: own(x, ids.clamp(max=3), w)),
    }
    for layer, change in changes.values():
        model = changed(layer, change)
        before = logits(model, prompt(model, 5))
        with pytest.raises(ep_comm.ArgumentError, match=rf"layers\.{layer}\..*experts \(GraniteMoeExperts\) computes"):
            expert_parallel(model, timeout_s=30)
        assert torch.equal(logits(model, prompt(model, 5)), before)

    # The files say one thing, and the model's code does another.
    if dist.get_rank() == 0:
        build(ep_comm_arithmetic={"activation": "silu", "limit": 3.0}).save_pretrained(folder)
    dist.barrier()
    with pytest.raises(ep_comm.ArgumentError, match="differs by .* from Activation.*limit=3.0"):
        expert_parallel(load_without_experts(folder), checkpoint=folder, timeout_s=30)

    model = build()
    if dist.get_rank() == 1:
        experts = model.model.layers[1].block_sparse_moe.experts
        torch.nn.utils.parametrize.register_parametrization(experts, "down_proj", torch.nn.Tanh())
    with pytest.raises(ep_comm.ArgumentError, match="layers.1.block_sparse_moe.experts.down_proj has a LoRA or"):
        expert_parallel(model, timeout_s=30)


def with_peft():
    import peft

    def adapted(model_type, **targets):
        return peft.get_peft_model(build(model_type), peft.LoraConfig(init_lora_weights=False, **targets)).eval()

    for model_type in ("qwen3_moe", "llama4_text"):
        targets = {"target_modules": ["q_proj"], "target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}
        model, reference = adapted(model_type, **targets), adapted(model_type, **targets)
        assert distance(build(model_type), reference) > 0.01
        for passed in (model, model.get_base_model()):
            with pytest.raises(ep_comm.ArgumentError, match="experts.*has a LoRA.*merge_and_unload"):
                expert_parallel(passed)
        with expert_parallel(merged := model.merge_and_unload()):
            assert distance(merged, reference) < 1e-5
    model, reference = (adapted("qwen3_moe", target_modules=["q_proj"]) for _ in range(2))
    with expert_parallel(model):
        assert distance(model, reference) < 1e-5


def with_a_late_lora(folder):
    import peft

    targets = {"target_modules": ["q_proj"], "target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}
    config = peft.LoraConfig(init_lora_weights=False, **targets)
    peft.get_peft_model(build("qwen3_moe"), config).save_pretrained(folder)
    ways = (
        lambda model: peft.get_peft_model(model, config),
        lambda model: model.add_adapter(config),
        lambda model: model.load_adapter(str(folder)),
        lambda model: peft.PeftModel.from_pretrained(model, folder).merge_and_unload(),
    )
    for adapt in ways:
        with expert_parallel(model := build("qwen3_moe")), warnings.catch_warnings(action="ignore"):
            with pytest.raises((ep_comm.ArgumentError, RuntimeError), match="experts.* a LoRA.*merge_and_unload"):
                adapt(model)
                distance(model, model)
            with pytest.raises(ep_comm.ArgumentError, match="a LoRA"):
                distance(model, model)
    config = peft.LoraConfig(init_lora_weights=False, target_modules=["q_proj"])
    reference = peft.get_peft_model(build("qwen3_moe"), config).eval()
    with expert_parallel(model := build("qwen3_moe")):
        adapted = peft.get_peft_model(model, config).eval()
        peft.set_peft_model_state_dict(adapted, peft.get_peft_model_state_dict(reference))
        assert distance(adapted, reference) < 1e-5


def change_the_placeholders():
    changes = (
        lambda experts: experts.down_proj.mul_(2),
        lambda experts: experts.down_proj.data[1].copy_(torch.ones(experts.down_proj.shape[1:])),
        lambda experts: setattr(experts.down_proj, "data", torch.ones(experts.down_proj.shape)),
        lambda experts: setattr(experts, "down_proj", torch.nn.Parameter(torch.ones(experts.down_proj.shape))),
    )
    for change in changes:
        with expert_parallel(model := build("qwen3_moe", num_hidden_layers=1)):
            change(model.model.layers[0].mlp.experts)
            with pytest.raises(ep_comm.ArgumentError, match="experts.down_proj was changed after"):
                distance(model, model)


def state_the_arithmetic(folder):
    (reference := build(zeta=3)).save_pretrained(folder)
    with pytest.raises(ep_comm.CheckpointError, match="zeta is 3"):
        expert_parallel(build(), checkpoint=folder)
    with expert_parallel(model := load_without_experts(folder), checkpoint=folder, arithmetic="granitemoe"):
        assert distance(model, reference) < 1e-5


def retrained(model_type, **settings):
    model = build(model_type, **settings)
    for parameter in model.parameters():
        parameter.data += 0.05 * torch.randn_like(parameter)
    return model


def reload_weights(model_type, settings):
    model, first, second = build(model_type), build(model_type), retrained(model_type)
    with expert_parallel(model, timeout_s=30, **settings) as parallel:

        def assert_acts_as(reference):
            assert distance(model, reference) < 1e-5
            parallel.serve()

        assert tuple(model.load_state_dict(second.state_dict())) == ([], [])
        assert_acts_as(second)
        model.load_state_dict(model.state_dict())
        assert_acts_as(second)

        # A trainer's buckets may part a layer's tensors.
        state = first.state_dict()
        name = expert_parameters(first)[0]
        model.load_state_dict({name: state.pop(name)}, strict=False)
        with pytest.raises(ep_comm.ArgumentError, match="a part of its experts' new weights"):
            logits(model, prompt(model, 2))
        model.load_state_dict(state, strict=False)
        assert_acts_as(first)

        with pytest.raises(RuntimeError, match=f"{name}: it must be a tensor of shape"):
            model.load_state_dict({name: torch.zeros(3)}, strict=False)
        with pytest.raises(ep_comm.ArgumentError, match="the last load_state_dict failed"):
            logits(model, prompt(model, 2))
        model.load_state_dict(second.state_dict())
        assert_acts_as(second)


def reload_weights_under_a_graph():
    model, new = build().bfloat16(), retrained("granitemoe").bfloat16()
    x = torch.randn(1, 7, 64, dtype=torch.bfloat16, device=model.device)
    with expert_parallel(model, transport="one_sided") as parallel, torch.no_grad():
        blocks, graph = [layer.block_sparse_moe for layer in model.model.layers], torch.cuda.CUDAGraph()
        before = [block(x) for block in blocks]
        with torch.cuda.graph(graph):
            outputs = [block(x) for block in blocks]
        model.load_state_dict(new.state_dict())
        graph.replay()
        parallel.comm.check()
        for old, output, layer in zip(before, outputs, new.model.layers, strict=True):
            expected = layer.block_sparse_moe(x)
            assert relative_error(output, expected) < 0.02 < 0.1 < relative_error(old, expected)


def generate_from_fp8(folder):
    """As in DeepSeek's files: every linear layer is in blocks, the last of them partial, and a draft head follows."""
    reference = build("deepseek_v3", hidden_size=160)
    reference.generation_config.max_new_tokens = 3
    reference.save_pretrained(folder / "floats")
    floats, tensors, fp8 = load_file(folder / "floats" / "model.safetensors"), {}, writers.block_fp8()
    for name, tensor in floats.items():
        if "proj" not in name:
            tensors[name] = tensor
            continue
        stored, floats[name] = fp8.linear(*tensor.shape)
        tensors |= {name.removesuffix("weight") + suffix: part for suffix, part in stored.items()}
    save_file({name: tensor.contiguous() for name, tensor in floats.items()}, folder / "floats" / "model.safetensors")
    reference = transformers.AutoModelForCausalLM.from_pretrained(folder / "floats", experts_implementation="eager")
    tensors |= {name.replace(".2.", ".3.", 1): t.clone() for name, t in tensors.items() if ".layers.2." in name}
    config = reference.config.to_diff_dict() | {"quantization_config": fp8.settings}
    checkpoint = writers.Checkpoint(folder, config, tensors, ())
    checkpoint.save(lambda name: "draft" if "layers.3." in name else "experts" if ".experts." in name else "dense")
    reference.generation_config.save_pretrained(folder)
    (folder / "draft").unlink()
    (folder / "experts").rename(folder / "hidden")
    model = load_without_experts(folder)
    assert model.generation_config.max_new_tokens == 3
    (folder / "hidden").rename(folder / "experts")
    with expert_parallel(model, checkpoint=folder, format="none"):
        assert_generates_alike(model, reference, prompt(model, 4), 2)
        with pytest.raises(RuntimeError, match="same shape, quantization"):
            model.load_state_dict(reference.state_dict())

    del tensors["model.layers.0.self_attn.o_proj.weight_scale_inv"]
    with pytest.raises(ep_comm.CheckpointError, match="o_proj.weight_scale_inv is missing"):
        load_without_experts(checkpoint.save().folder)


def generate_on_the_gpu(transport):
    reference, model = build().bfloat16(), build().bfloat16()
    with expert_parallel(model, transport=transport, max_tokens_per_rank=8, timeout_s=120):
        tokens = prompt(model, 3 + 8 * dist.get_rank())
        assert model.generate(tokens, max_new_tokens=4 - dist.get_rank()).shape[1] > tokens.shape[1]
        # One layer on equal inputs: through the whole model, bf16 noise could flip a router's choice.
        x = torch.randn(1, 5 + 8 * dist.get_rank(), 64, dtype=torch.bfloat16, device=model.device)
        with torch.no_grad():
            ours, theirs = (m.model.layers[0].block_sparse_moe(x).float() for m in (model, reference))
    return ((ours - theirs).norm() / theirs.norm()).item()


def answer_with_granite(name, questions):
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32, experts_implementation="eager")
    inputs = tokenizer(questions[dist.get_rank()], return_tensors="pt")
    settings = {"max_new_tokens": 4 + 4 * dist.get_rank(), "do_sample": False}
    expected = model.generate(**inputs, **settings)
    with expert_parallel(model, max_tokens_per_rank=8):
        tokens = model.generate(**inputs, **settings)
    assert torch.equal(tokens, expected)
    return tokenizer.decode(tokens[0, inputs.input_ids.shape[1] :])
