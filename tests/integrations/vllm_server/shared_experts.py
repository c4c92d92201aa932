"""Two families with a shared expert, in bf16. vLLM runs them in different ways at DP x TP."""

import dataclasses

import torch

from tests.integrations.vllm_server.checkpoints import Qwen


def _renamed(tensors, *pairs):
    """Without the gate that Qwen has on its shared expert."""
    kept = {name: tensor for name, tensor in tensors.items() if "shared_expert_gate" not in name}
    for old, new in pairs:
        kept = {name.replace(old, new): tensor for name, tensor in kept.items()}
    return kept


@dataclasses.dataclass(frozen=True)
class Glm(Qwen):
    """A replica's ranks all hold its tokens, and each a part of the shared expert. vLLM scales our sums in place."""

    kind: str = "bf16"
    shared: int = Qwen.intermediate

    @property
    def name(self):
        return f"glm_{super().name}"

    def tensors(self):
        tensors = _renamed(super().tensors()[0], ("shared_expert", "shared_experts"))
        for layer in range(self.layers):
            router = f"model.layers.{layer}.mlp.gate"
            tensors[f"{router}.weight"] /= 4  # or its sigmoids would tie at 1
            tensors[f"{router}.e_score_correction_bias"] = torch.linspace(0.05, -0.05, self.experts)
        return tensors, tensors

    def config(self):
        kept = {name: value for name, value in super().config().items() if "expert" not in name}
        return kept | {
            "architectures": ["Glm4MoeForCausalLM"],
            "model_type": "glm4_moe",
            "n_routed_experts": self.experts,
            "num_experts_per_tok": self.top_k,
            "n_shared_experts": self.shared // self.intermediate,
            "first_k_dense_replace": 0,
            "routed_scaling_factor": 2.5,
            "use_qk_norm": True,
        }


@dataclasses.dataclass(frozen=True)
class Llama4(Qwen):
    """A replica's ranks split its tokens, and each holds the whole shared expert. Router weights scale the input."""

    kind: str = "bf16"
    experts: int = 8
    top_k: int = 1
    shared: int = Qwen.intermediate

    @property
    def name(self):
        return f"llama4_{super().name}"

    def tensors(self):
        given = _renamed(super().tensors()[0], ("mlp.gate.", "mlp.router."), ("mlp", "feed_forward"))
        tensors = {name: tensor for name, tensor in given.items() if ".experts." not in name and "_norm" not in name}
        for layer in range(self.layers):
            stem = f"model.layers.{layer}.feed_forward"
            gate, up, down = (
                torch.stack([given[f"{stem}.experts.{expert}.{role}_proj.weight"].T for expert in range(self.experts)])
                for role in ("gate", "up", "down")
            )
            tensors |= {f"{stem}.experts.gate_up_proj": torch.cat([gate, up], 2), f"{stem}.experts.down_proj": down}
            tensors[f"{stem}.router.weight"] /= 4  # or every weight would be nearly 1
        return tensors, tensors

    def config(self):
        kept = {name: value for name, value in super().config().items() if "expert" not in name and "moe" not in name}
        return kept | {
            "architectures": ["Llama4ForCausalLM"],
            "model_type": "llama4_text",
            "num_local_experts": self.experts,
            "num_experts_per_tok": self.top_k,
            "attention_chunk_size": None,
            "use_qk_norm": False,
        }
