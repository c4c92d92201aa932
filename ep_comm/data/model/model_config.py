"""What config.json says about a model's experts."""

import dataclasses
from typing import Literal

import torch

from ep_comm.data.errors import CheckpointError
from ep_comm.data.model.folder import Folder, Model, read_json
from ep_comm.data.model.settings import Settings
from ep_comm.data.weights import Activation

_DTYPES = {"bfloat16": torch.bfloat16, "float16": torch.float16, "float32": torch.float32}
_FUNCTIONS: dict[str, Literal["silu", "gelu", "gelu_tanh", "relu2"]] = {
    "silu": "silu",
    "swish": "silu",
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "relu2": "relu2",
}
_CLAMPED_BY_DEFAULT = ("deepseek_v4", "glm5_next", "hy_v4")
_OTHER_SWIGLUS = ("minimax_m3", "openai_privacy_filter", "step3p")
_EXPERT_COUNTS = ("num_local_experts", "n_routed_experts", "num_experts")
# Older quantizers keep their settings beside config.json.
_QUANTIZER_FILES = {"hf_quant_config.json": "modelopt", "quantize_config.json": "gptq", "quant_config.json": "awq"}


@dataclasses.dataclass(frozen=True)
class ModelShape:
    hidden_size: int
    intermediate_size: int
    num_experts: int
    top_k: int
    dtype: torch.dtype


class ModelConfig:
    def __init__(self, folder: Folder) -> None:
        path = folder.find("config.json")
        if path is None:
            raise CheckpointError(f"{folder.name} has no config.json")
        self._folder = folder
        self._top = Settings(path, read_json(path))
        self._text = text = self._top.section("text_config") if "text_config" in self._top else self._top
        self.file = path
        self.model_type = text.word("model_type", default="")
        self.is_gpt_oss = self.model_type == "gpt_oss" or text.values.get("architectures") == ["GptOssForCausalLM"]
        self.num_experts = text.integer(*_EXPERT_COUNTS)
        for key in _EXPERT_COUNTS:
            if key in text and text.integer(key) != self.num_experts:
                raise text.error(key, f"is {text.integer(key)}, but another key gives {self.num_experts} experts")
        self.hidden_size = text.integer("moe_latent_size", "hidden_size")
        self.intermediate_size = text.integer("moe_intermediate_size", "intermediate_size")

    @property
    def top_k(self) -> int:
        return self._text.integer("num_experts_per_tok", "experts_per_token", "top_k_experts")

    @property
    def dtype(self) -> torch.dtype | None:
        for settings in (self._text, self._top):
            if "dtype" in settings or "torch_dtype" in settings:
                return _DTYPES[settings.word("dtype", "torch_dtype", among=_DTYPES)]
        return None

    @property
    def activation(self) -> Activation:
        text = self._text
        if self.is_gpt_oss:  # its hidden_act says "silu", and the rest is fixed in the model's code
            return Activation("silu", text.number("swiglu_limit", 7.0), text.number("swiglu_alpha", 1.702), 1.0)
        if self.model_type.startswith(_OTHER_SWIGLUS) or "swiglu_alpha" in text or "swiglu_limits" in text:
            raise text.error("model_type", f"is {self.model_type!r}, whose variant of SwiGLU is not supported")
        name = text.word("mlp_hidden_act", "hidden_activation", "hidden_act", among=_FUNCTIONS, default="silu")
        limit = text.number("swiglu_limit", 10.0 if self.model_type.startswith(_CLAMPED_BY_DEFAULT) else 0.0)
        return Activation(_FUNCTIONS[name], limit or None)

    def quantization(self) -> Settings | None:
        for settings in (self._top, self._text):
            for key in ("quantization_config", "compression_config"):
                if settings.section(key).values:
                    return settings.section(key)
        for file, method in _QUANTIZER_FILES.items():
            if path := self._folder.find(file):
                return Settings(path, {"quant_method": method} | read_json(path))
        return None


def read_model_shape(model: Model) -> ModelShape:
    """The sizes of a model's MoE layers, from its config.json alone."""
    config = ModelConfig(Folder(model))
    return ModelShape(
        config.hidden_size, config.intermediate_size, config.num_experts, config.top_k, config.dtype or torch.bfloat16
    )
