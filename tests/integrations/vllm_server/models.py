"""Small Qwen3-MoE checkpoints with seeded random weights."""

import dataclasses
import json

import torch
from safetensors.torch import save_file

VOCABULARY, LAYERS, EXPERTS, TOP_K, INTERMEDIATE, HEAD, BLOCK = 1024, 2, 16, 4, 512, 128, 128


@dataclasses.dataclass(frozen=True)
class Model:
    hidden: int
    fp8: bool
    layers, top_k = LAYERS, TOP_K

    @property
    def name(self):
        return f"{'fp8' if self.fp8 else 'bf16'}_{self.hidden}"

    def save(self, folder):
        tensors, config = self._tensors(), self._config()
        if self.fp8:
            for name in [name for name in tensors if name.endswith("_proj.weight")]:
                tensors[name], tensors[f"{name}_scale_inv"] = _in_fp8_blocks(tensors[name])
            config["quantization_config"] = {
                "quant_method": "fp8",
                "fmt": "e4m3",
                "activation_scheme": "dynamic",
                "weight_block_size": [BLOCK, BLOCK],
                # Otherwise vLLM takes the routers for fp8 with no scales, and every router weight is zero.
                "modules_to_not_convert": [f"model.layers.{layer}.mlp.gate" for layer in range(LAYERS)],
            }
        folder.mkdir(parents=True)
        save_file(tensors, folder / "model.safetensors")
        (folder / "config.json").write_text(json.dumps(config))

    def _tensors(self):
        """The experts add about as much as the residual holds, so a wrong row shows in the logits."""
        generator, hidden = torch.Generator().manual_seed(0), self.hidden

        def normal(deviation, *shape):
            return (torch.randn(shape, generator=generator) * deviation).bfloat16()

        def reads_hidden(deviation, outputs):
            return normal(deviation * (1024 / hidden) ** 0.5, outputs, hidden)

        def ones(size):
            return torch.ones(size, dtype=torch.bfloat16)

        tensors = {
            "model.embed_tokens.weight": normal(0.3, VOCABULARY, hidden),
            "lm_head.weight": reads_hidden(0.06, VOCABULARY),
            "model.norm.weight": ones(hidden),
        }
        for layer in range(LAYERS):
            weights = {"input_layernorm": ones(hidden), "post_attention_layernorm": ones(hidden)}
            weights |= {"self_attn.q_norm": ones(HEAD), "self_attn.k_norm": ones(HEAD)}
            weights["mlp.gate"] = reads_hidden(0.1, EXPERTS)
            weights |= {f"self_attn.{name}_proj": reads_hidden(0.01, hidden) for name in "qkvo"}
            for expert in range(EXPERTS):
                weights[f"mlp.experts.{expert}.gate_proj"] = reads_hidden(0.03, INTERMEDIATE)
                weights[f"mlp.experts.{expert}.up_proj"] = reads_hidden(0.03, INTERMEDIATE)
                weights[f"mlp.experts.{expert}.down_proj"] = normal(0.03, hidden, INTERMEDIATE)
            tensors |= {f"model.layers.{layer}.{name}.weight": weight for name, weight in weights.items()}
        return tensors

    def _config(self):
        return {
            "architectures": ["Qwen3MoeForCausalLM"],
            "model_type": "qwen3_moe",
            "hidden_size": self.hidden,
            "moe_intermediate_size": INTERMEDIATE,
            "intermediate_size": INTERMEDIATE,
            "num_experts": EXPERTS,
            "num_experts_per_tok": TOP_K,
            "norm_topk_prob": True,
            "num_hidden_layers": LAYERS,
            "num_attention_heads": self.hidden // HEAD,
            "num_key_value_heads": self.hidden // HEAD,
            "head_dim": HEAD,
            "vocab_size": VOCABULARY,
            "max_position_embeddings": 1024,
            "torch_dtype": "bfloat16",
            "tie_word_embeddings": False,
            "hidden_act": "silu",
            "rms_norm_eps": 1e-6,
        }


def _in_fp8_blocks(weight):
    blocks = weight.float().unflatten(1, (-1, BLOCK)).unflatten(0, (-1, BLOCK))
    scales = blocks.abs().amax(dim=(1, 3)) / 448
    return (blocks / scales[:, None, :, None]).reshape(weight.shape).to(torch.float8_e4m3fn), scales
