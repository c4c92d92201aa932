"""Real shapes with seeded random weights, made on the device as a checkpoint would hold them.

A token's own embedding outweighs what the layers add, so it decides the routing, and picks spread evenly. Its first
entry is the same for all tokens. The routers' first column is then a bias, with which the routing can be skewed.
"""

import dataclasses
import math
from collections.abc import Iterator
from typing import Any

import torch

Tensors = Iterator[tuple[str, torch.Tensor]]

ROUTINGS = {"even": 0.0, "skewed": 0.5}
"""The deviation of the routers' bias. That of the rest of a logit is 1."""
_SHARED_ENTRY = 4.0
_E2M1_SIZE = 2.93  # the root mean square of its 16 values


@dataclasses.dataclass(frozen=True)
class Model:
    weights: str
    """Qwen3-MoE in "bf16", "fp8" or "int4", or gpt-oss in "mxfp4"."""
    backends: tuple[str, ...]
    """vLLM's names for the kernels that can take such weights on some NVIDIA GPU, with no expert parallelism."""
    hidden: int = 2048
    intermediate: int = 768
    experts: int = 128
    top_k: int = 8
    layers: int = 48
    heads: tuple[int, int, int] = (32, 4, 128)
    """For queries, for keys and values, and their size."""
    vocabulary: int = 151936
    attention: str = "bf16"
    """Or "fp8", where the experts are."""

    @property
    def is_gpt_oss(self) -> bool:
        return self.weights == "mxfp4"

    @property
    def weight_bytes(self) -> int:
        queries, keys, size = self.heads
        experts = 3 * self.experts * self.intermediate * {"bf16": 2, "fp8": 1}.get(self.weights, 0.54)
        attention = 2 * (queries + keys) * size * (2 if self.attention == "bf16" else 1)
        return int(self.hidden * (self.layers * (experts + attention) + 4 * self.vocabulary))

    def config(self) -> dict[str, Any]:
        shared = {
            "hidden_size": self.hidden,
            "intermediate_size": self.intermediate,
            "num_experts_per_tok": self.top_k,
            "num_hidden_layers": self.layers,
            **dict(zip(("num_attention_heads", "num_key_value_heads", "head_dim"), self.heads, strict=True)),
            "vocab_size": self.vocabulary,
            "max_position_embeddings": 8192,
            "torch_dtype": "bfloat16",
            "tie_word_embeddings": False,
        }
        rope = {"rope_type": "yarn", "rope_theta": 150000.0, "factor": 2.0, "original_max_position_embeddings": 4096}
        gpt_oss = {
            "architectures": ["GptOssForCausalLM"],
            "model_type": "gpt_oss",
            "num_local_experts": self.experts,
            "layer_types": [("sliding_attention", "full_attention")[layer % 2] for layer in range(self.layers)],
            "sliding_window": 128,
            "rope_parameters": rope | {"beta_fast": 32.0, "beta_slow": 1.0, "truncate": False},
        }
        qwen = {
            "architectures": ["Qwen3MoeForCausalLM"],
            "model_type": "qwen3_moe",
            "moe_intermediate_size": self.intermediate,
            "num_experts": self.experts,
            "norm_topk_prob": True,
        }
        quantization = {} if self.weights == "bf16" else {"quantization_config": self._quantization()}
        return shared | (gpt_oss if self.is_gpt_oss else qwen) | quantization

    def _quantization(self) -> dict[str, Any]:
        if self.weights == "fp8":
            parts = ["mlp.gate", *(f"self_attn.{name}_proj" for name in "qkvo" if self.attention != "fp8")]
            plain = [f"model.layers.{layer}.{part}" for layer in range(self.layers) for part in parts]
            blocks = {"activation_scheme": "dynamic", "weight_block_size": [128, 128]}
            return {"quant_method": "fp8", **blocks, "modules_to_not_convert": plain}
        if self.weights == "int4":
            weights = {"type": "int", "num_bits": 4, "symmetric": True, "strategy": "group", "group_size": 128}
            return {
                "quant_method": "compressed-tensors",
                "format": "pack-quantized",
                "config_groups": {"group_0": {"targets": ["Linear"], "weights": weights}},
                # In int4, attention would need Marlin on both sides, which some drivers can't load.
                "ignore": ["re:.*self_attn.*", "re:.*mlp.gate$", "lm_head"],
            }
        return {"quant_method": "mxfp4"}


_FLASHINFER = ("flashinfer_cutlass", "flashinfer_trtllm")
MODELS = {
    "qwen3-30b-a3b-bf16": Model("bf16", ("triton", "flashinfer_cutedsl", *_FLASHINFER)),
    "qwen3-30b-a3b-fp8": Model(
        "fp8", ("triton", "deep_gemm", "marlin", "humming", "hpc", *_FLASHINFER), attention="fp8"
    ),
    "qwen3-30b-a3b-int4": Model("int4", ("triton", "marlin", "humming", "flashinfer_trtllm")),
    "gpt-oss-20b-mxfp4": Model(
        "mxfp4",
        ("triton", "marlin", "humming", "deep_gemm", *_FLASHINFER, *(f"{name}_afp8" for name in _FLASHINFER)),
        *(2880, 2880, 32, 4, 24, (64, 8, 64), 201088),
    ),
}


class RandomCheckpoint:
    """Every process that makes one on the same kind of device gets the same tensors."""

    def __init__(self, model: Model, device: torch.device) -> None:
        self._model, self._on = model, {"device": device, "generator": torch.Generator(device).manual_seed(0)}
        # All layers' experts together add a little less than the embedding holds.
        self._down_size = 2.0 / math.sqrt(model.layers)

    def __iter__(self) -> Tensors:
        model = self._model
        for name, size, first in (("model.embed_tokens", model.hidden**0.5, _SHARED_ENTRY), ("lm_head", 2.0, 0.0)):
            weight = self._normal(size, model.vocabulary, model.hidden)
            weight[:, 0] = first
            yield f"{name}.weight", weight
        yield "model.norm.weight", self._ones(model.hidden)
        for layer in range(model.layers):
            experts = self._gpt_oss_experts() if model.is_gpt_oss else self._qwen_experts()
            for name, tensor in (*self._attention(), *experts):
                yield f"model.layers.{layer}.{name}", tensor

    def _normal(self, size: float, *shape: int) -> torch.Tensor:
        """`size` is that of a row's product with a vector of unit entries."""
        return (torch.randn(shape, dtype=torch.float32, **self._on) * (size / shape[-1] ** 0.5)).bfloat16()

    def _ones(self, *shape: int) -> torch.Tensor:
        return torch.ones(shape, dtype=torch.bfloat16, device=self._on["device"])

    def _linear(self, kind: str, size: float, *shape: int) -> dict[str, torch.Tensor]:
        weight, deviation = self._normal(size, *shape), size / shape[-1] ** 0.5
        if kind == "fp8":
            scales = self._ones(*shape[:-2], shape[-2] // 128, shape[-1] // 128).float() * (deviation / 64)
            values = (weight * (64 / deviation)).clamp(-448, 448).to(torch.float8_e4m3fn)
            return {"weight": values, "weight_scale_inv": scales}
        if kind == "int4":
            codes = ((weight * (2.5 / deviation)).round().clamp(-7, 7) + 8).to(torch.uint8)
            words = (codes[..., 0::2] | codes[..., 1::2] << 4).contiguous().view(torch.int32)
            return {
                "weight_packed": words,
                "weight_scale": self._ones(*shape[:-1], shape[-1] // 128) * (deviation / 2.5),
            }
        return {"weight": weight}

    def _attention(self) -> Tensors:
        model = self._model
        (queries, keys, size), hidden = model.heads, model.hidden
        shapes = {"q": (queries * size, hidden), "k": (keys * size, hidden), "v": (keys * size, hidden)}
        for name, shape in (shapes | {"o": (hidden, queries * size)}).items():
            gain = self._down_size / 16 if name == "o" else 1.0
            for part, tensor in self._linear(model.attention, gain, *shape).items():
                yield f"self_attn.{name}_proj.{part}", tensor
            if model.is_gpt_oss:
                yield f"self_attn.{name}_proj.bias", self._ones(shape[0]) * 0
        if model.is_gpt_oss:
            yield "self_attn.sinks", self._ones(queries)
        else:
            yield from ((f"self_attn.{name}_norm.weight", self._ones(size)) for name in "qk")
        yield from ((f"{name}_layernorm.weight", self._ones(hidden)) for name in ("input", "post_attention"))

    def _qwen_experts(self) -> Tensors:
        model = self._model
        yield "mlp.gate.weight", self._normal(1.0, model.experts, model.hidden)
        inward, outward = (model.intermediate, model.hidden), (model.hidden, model.intermediate)
        for role, size, shape in (("gate", 1.0, inward), ("up", 1.0, inward), ("down", self._down_size, outward)):
            for part, stacked in self._linear(model.weights, size, model.experts, *shape).items():
                yield from ((f"mlp.experts.{n}.{role}_proj.{part}", tensor) for n, tensor in enumerate(stacked))

    def _gpt_oss_experts(self) -> Tensors:
        model = self._model
        yield "mlp.router.weight", self._normal(1.0, model.experts, model.hidden)
        yield "mlp.router.bias", self._ones(model.experts) * 0
        inward, outward = (2 * model.intermediate, model.hidden), (model.hidden, model.intermediate)
        for role, size, (outputs, inputs) in (("gate_up", 1.0, inward), ("down", self._down_size / 2, outward)):
            stem, groups = f"mlp.experts.{role}_proj", (model.experts, outputs, inputs // 32)
            exponent = round(math.log2(size / inputs**0.5 / _E2M1_SIZE))
            yield f"{stem}_blocks", torch.randint(256, (*groups, 16), dtype=torch.uint8, **self._on)
            yield f"{stem}_scales", torch.full(groups, 127 + exponent, dtype=torch.uint8, device=self._on["device"])
            yield f"{stem}_bias", self._normal(0.1 * size * outputs**0.5, model.experts, outputs)


@torch.inference_mode()
def set_routing(loaded: torch.nn.Module, model: Model, routing: str) -> float:
    """In place, so that graphs follow. Returns the busiest expert's load over the mean, on the embeddings alone."""
    parameters, generator = dict(loaded.named_parameters()), torch.Generator().manual_seed(0)
    routers = [weight for name, weight in parameters.items() if name.endswith(("mlp.gate.weight", "mlp.router.weight"))]
    if len(routers) != model.layers:
        raise RuntimeError(f"found {len(routers)} routers in {model.layers} layers")
    tokens = next(weight for name, weight in parameters.items() if "embed" in name)[: min(model.vocabulary, 8192)]
    busiest = 0.0
    for router in routers:
        router.data[:, 0] = torch.randn(model.experts, generator=generator) * (ROUTINGS[routing] / _SHARED_ENTRY)
        load = (tokens.float() @ router.float().T).topk(model.top_k).indices.flatten().bincount()
        busiest += float(load.max() * model.experts / load.sum())
    return busiest / len(routers)
