"""Models for the whole layer. Only their experts are quantized, so that a server needs no other quantized kernel."""

import dataclasses
import json

import torch
from safetensors.torch import save_file

from tests.integrations.vllm_server import quantizers
from tests.integrations.vllm_server.models import VOCABULARY
from tests.integrations.vllm_server.quantizers import QUANTIZERS

HEAD = 64


@dataclasses.dataclass(frozen=True)
class Qwen:
    """Qwen3-MoE. Only vLLM gives it a `shared` expert. The experts add about as much as the residual holds."""

    kind: str
    hidden: int = 512
    intermediate: int = 768
    experts: int = 16
    top_k: int = 4
    layers: int = 2
    shared: int = 0
    seed: int = 0

    @property
    def name(self):
        return f"{self.kind}_{self.hidden}x{self.intermediate}" + "_shared" * bool(self.shared)

    @property
    def rounds_rows(self):
        return QUANTIZERS[self.kind].rounds_rows

    def save(self, folder):
        _write(folder, self.tensors()[0], self.config(), self.settings())

    def save_unquantized(self, folder):
        """With the values that the quantized weights stand for. Returns what transformers can load."""
        _write(folder, self.tensors()[1], self.config(), None)
        return folder

    def settings(self):
        return QUANTIZERS[self.kind].settings

    def tensors(self):
        """As they are stored, and as they are meant."""
        normal, hidden = _normal(self.seed), self.hidden
        dense, stored, real = self._outside_the_layers(normal), {}, {}
        for layer in range(self.layers):
            prefix = f"model.layers.{layer}"
            dense |= self._attention(normal, prefix, biased="")
            dense[f"{prefix}.mlp.gate.weight"] = normal(3.2, self.experts, hidden).bfloat16()
            if self.shared:
                dense[f"{prefix}.mlp.shared_expert_gate.weight"] = normal(1, 1, hidden).bfloat16()
                for role, shape in _shapes(hidden, self.shared).items():
                    dense[f"{prefix}.mlp.shared_expert.{role}.weight"] = normal(1, *shape).bfloat16()
            dense |= {f"{prefix}.self_attn.{x}_norm.weight": torch.ones(HEAD).bfloat16() for x in "qk"}
            for expert in range(self.experts):
                for role, shape in _shapes(hidden, self.intermediate).items():
                    stem = f"{prefix}.mlp.experts.{expert}.{role}"
                    parts, real[f"{stem}.weight"] = QUANTIZERS[self.kind].store(_uneven(normal(0.9, *shape)))
                    stored |= {f"{stem}.{name}": part for name, part in parts.items()}
        return dense | stored, dense | real

    def _outside_the_layers(self, normal):
        return {
            "model.embed_tokens.weight": normal(0.3 * self.hidden**0.5, VOCABULARY, self.hidden).bfloat16(),
            "lm_head.weight": normal(1.9, VOCABULARY, self.hidden).bfloat16(),
            "model.norm.weight": torch.ones(self.hidden).bfloat16(),
        }

    def _attention(self, normal, prefix, biased):
        """There are 8 heads, so that 8 ranks can share them."""
        hidden, width = self.hidden, 8 * HEAD
        tensors = {f"self_attn.{x}_proj.weight": normal(0.3, width, hidden) for x in "qkv"}
        tensors["self_attn.o_proj.weight"] = normal(0.3, hidden, width)
        tensors |= {f"self_attn.{x}_proj.bias": normal(0.1, hidden if x == "o" else width) for x in biased}
        tensors |= {f"{name}_layernorm.weight": torch.ones(hidden) for name in ("input", "post_attention")}
        return {f"{prefix}.{name}": tensor.bfloat16() for name, tensor in tensors.items()}

    def config(self):
        return {
            "architectures": ["Qwen3MoeForCausalLM"],
            "model_type": "qwen3_moe",
            "hidden_size": self.hidden,
            "moe_intermediate_size": self.intermediate,
            "shared_expert_intermediate_size": self.shared,
            "intermediate_size": self.intermediate,
            "num_experts": self.experts,
            "num_experts_per_tok": self.top_k,
            "norm_topk_prob": True,
            "num_hidden_layers": self.layers,
            "num_attention_heads": 8,
            "num_key_value_heads": 8,
            "head_dim": HEAD,
            "vocab_size": VOCABULARY,
            "max_position_embeddings": 1024,
            "torch_dtype": "bfloat16",
            "tie_word_embeddings": False,
            "hidden_act": "silu",
            "rms_norm_eps": 1e-6,
        }


@dataclasses.dataclass(frozen=True)
class GptOss(Qwen):
    """`kind` is "mxfp4" or "bf16". Gate and up alternate, and reach past the limit of their clamp."""

    rounds_rows = None

    @property
    def name(self):
        return f"gpt_oss_{super().name}"

    def settings(self):
        dense = ["model.layers.*.self_attn", "model.layers.*.mlp.router", "model.embed_tokens", "lm_head"]
        return {"quant_method": "mxfp4", "modules_to_not_convert": dense} if self.kind == "mxfp4" else None

    def tensors(self):
        normal, hidden, count = _normal(self.seed), self.hidden, self.experts
        dense, stored, real = self._outside_the_layers(normal), {}, {}
        projections = {"gate_up": (3, 2 * self.intermediate, hidden), "down": (0.1, hidden, self.intermediate)}
        for layer in range(self.layers):
            prefix = f"model.layers.{layer}"
            dense |= self._attention(normal, prefix, biased="qkvo")
            dense[f"{prefix}.self_attn.sinks"] = normal(1, 8).bfloat16()
            dense[f"{prefix}.mlp.router.weight"] = normal(3.2, count, hidden).bfloat16()
            dense[f"{prefix}.mlp.router.bias"] = normal(1, count).bfloat16()
            for role, (size, outputs, inputs) in projections.items():
                stem, weight = f"{prefix}.mlp.experts.{role}_proj", _uneven(normal(size, count * outputs, inputs))
                dense[f"{stem}_bias"] = normal(0.2 * outputs**0.5, count, outputs).bfloat16()
                parts, meant = (quantizers.mxfp4 if self.kind == "mxfp4" else quantizers.plain)(weight)
                real[stem] = meant.view(count, outputs, inputs).mT
                if self.kind == "mxfp4":
                    stored[f"{stem}_blocks"] = parts["weight_packed"].view(count, outputs, -1, 16)
                    stored[f"{stem}_scales"] = parts["weight_scale"].view(count, outputs, -1)
                else:
                    stored[stem] = real[stem].bfloat16()
        return dense | stored, dense | real

    def config(self):
        rope = {"rope_type": "yarn", "rope_theta": 150000.0, "factor": 2.0, "original_max_position_embeddings": 512}
        kept = {name: value for name, value in super().config().items() if "expert" not in name and "moe" not in name}
        return kept | {
            "architectures": ["GptOssForCausalLM"],
            "model_type": "gpt_oss",
            "num_local_experts": self.experts,
            "num_experts_per_tok": self.top_k,
            "layer_types": [("sliding_attention", "full_attention")[layer % 2] for layer in range(self.layers)],
            "sliding_window": 128,
            "rms_norm_eps": 1e-5,
            "rope_parameters": rope | {"beta_fast": 32.0, "beta_slow": 1.0, "truncate": False},
        }


@dataclasses.dataclass(frozen=True)
class Granite:
    """Published weights, from the hub or its cache."""

    name = "granite"
    layers, top_k, rounds_rows, shared = 24, 8, None, 0

    def save(self, folder):
        folder.parent.mkdir(parents=True, exist_ok=True)
        folder.symlink_to(self.save_unquantized(None))

    def save_unquantized(self, folder):
        from huggingface_hub import snapshot_download

        return snapshot_download("ibm-granite/granite-3.1-1b-a400m-instruct")


def _shapes(hidden, inner):
    return {"gate_proj": (inner, hidden), "up_proj": (inner, hidden), "down_proj": (hidden, inner)}


def _normal(seed):
    """`size` is that of a row's product with a vector of unit entries."""
    generator = torch.Generator().manual_seed(seed)
    return lambda size, *shape: torch.randn(shape, generator=generator) * size / shape[-1] ** 0.5


def _uneven(weight):
    """Blocks differ in size, so that a scale in the wrong place shows."""
    rows, columns = (torch.arange(size) // 32 for size in weight.shape)
    return weight * (0.5 + (rows // 4)[:, None] % 2 * 0.5 + columns * 3 % 7 / 12 * (1 + columns // 4 % 2))


def _write(folder, tensors, config, settings):
    folder.mkdir(parents=True)
    save_file({name: tensor.contiguous() for name, tensor in tensors.items()}, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config | ({"quantization_config": settings} if settings else {})))
