"""What config.json says about a model's experts."""

import dataclasses
from collections.abc import Callable
from typing import Unpack

import torch

from ep_comm.data.errors import ArgumentError, CheckpointError
from ep_comm.data.model.activation import Arithmetic, Formula
from ep_comm.data.model.families import UNNAMED
from ep_comm.data.model.folder import Folder, HubOptions, Model, read_json
from ep_comm.data.model.settings import Settings
from ep_comm.data.weights import Activation

MOST_EXPERTS, _MOST_LAYERS = 4096, 4096
TOP_K_KEYS = (
    "num_experts_per_tok",
    "num_experts_per_token",
    "experts_per_token",
    "top_k_experts",
    "moe_topk",
    "moe_top_k",
    "moe_k",
)
_COUNT_KEYS = ("num_local_experts", "n_routed_experts", "num_experts", "moe_num_experts")
_INTERMEDIATE_KEYS = (
    "expert_ffn_hidden_size",
    "moe_intermediate_size",
    "expert_hidden_dim",
    "intermediate_size",
    "ffn_hidden_size",
)
# Where a model with several towers keeps the settings of its language model.
_TEXT_SECTIONS = ("thinker_config", "text_config", "language_config", "llm_config")
_DTYPES = {"bfloat16": torch.bfloat16, "float16": torch.float16, "float32": torch.float32, "auto": None}
# Some quantizers keep their settings, or a part of them, beside config.json.
_QUANTIZER_FILES = {"modelopt": "hf_quant_config.json", "gptq": "quantize_config.json", "awq": "quant_config.json"}


@dataclasses.dataclass(frozen=True)
class ModelShape:
    hidden_size: int
    intermediate_size: int
    num_experts: int
    top_k: int
    dtype: torch.dtype


class ModelConfig:
    """Keys are read when they are asked for, so only one that is needed can be missing."""

    def __init__(self, folder: Folder, arithmetic: Arithmetic = None) -> None:
        path = folder.find("config.json")
        if path is None:
            raise CheckpointError(f"{folder.name} has no config.json")
        self.folder, self.file = folder, path
        sections = [Settings(path, read_json(path))]
        if not sections[0].values:
            raise CheckpointError(f"{path} is empty")
        for key in _TEXT_SECTIONS:
            if key in sections[-1]:
                sections.append(sections[-1].section(key))
        self._top, text = sections[0], sections[-1]
        self._text = text.over(text.section("ffn_config"))
        self.model_type = text.word("model_type", default=self._top.word("model_type", default=""))
        self._formula = Formula(sections, self._text, arithmetic)
        self.family = self._formula.family or UNNAMED
        # ERNIE's lists go by modality, text first. Its vision experts are numbered after the text experts.
        self.has_vision_experts = self.model_type.startswith(("ernie4_5_vl_moe", "ernie4_5_moe_vl"))

    @property
    def hidden_size(self) -> int:
        """The width that the experts work at, and so the one that travels."""
        if (latent := self._formula.width()) is not None:
            return latent
        size = self._text.integer("hidden_size", "d_model")
        self._formula.check_width(size)
        return size

    @property
    def num_layers(self) -> int | None:
        return (
            self._text.integer("num_hidden_layers", "num_layers", "n_layers", default=0, least=0, most=_MOST_LAYERS)
            or None
        )

    @property
    def zero_experts(self) -> int:
        count = self._text.integer("zero_expert_num", default=0, least=0)
        if count:
            self._text.word("zero_expert_type", among=("identity",), default="identity")
        return count

    @property
    def dtype(self) -> torch.dtype | None:
        for settings in (self._text, self._top):
            if "dtype" in settings or "torch_dtype" in settings:
                return _DTYPES[settings.word("dtype", "torch_dtype", among=_DTYPES)]
        return None

    def num_experts(self, layer: int | None = None) -> int:
        count = self._size(_COUNT_KEYS, layer)
        if count > MOST_EXPERTS:
            key = next(filter(self._text.__contains__, _COUNT_KEYS))
            raise self._text.error(key, f"is {count}, but can be {MOST_EXPERTS} at most")
        for key in filter(self._text.__contains__, _COUNT_KEYS):
            if (other := self._size((key,), layer)) != count:
                raise self._text.error(key, f"is {other}, but another key gives {count} experts")
        return count

    def intermediate_size(self, layer: int | None = None) -> int:
        return self._size(_INTERMEDIATE_KEYS, layer)

    def top_k(self, layer: int | None = None) -> int:
        """Without `layer`, the largest."""
        return self._size(TOP_K_KEYS, layer, max)

    def activation(self, layer: int, gated: bool = True) -> Activation:
        return self._formula.activation(layer, gated)

    def is_interleaved(self, module: str, in_blocks: bool) -> bool:
        return self._formula.is_interleaved(module, in_blocks)

    def quantization(self) -> Settings | None:
        """The section of config.json, with the quantizer's own file for its defaults. Either may be absent."""
        keys = ("quantization_config", "compression_config")
        sections = [settings.section(key) for settings in (self._top, self._text) for key in keys]
        stated = next((section for section in sections if section.values), None)
        for method, file in _QUANTIZER_FILES.items():
            if stated is not None and not stated.word("quant_method", default=method).startswith(method):
                continue
            if path := self.folder.find(file, optional=True):
                beside = Settings(path, read_json(path))
                beside = beside.section("quantization").over(beside) if "quantization" in beside else beside
                beside = beside.over(Settings(path, {"quant_method": method}))
                return beside if stated is None else stated.over(beside)
        return stated

    def _size(self, keys: tuple[str, ...], layer: int | None, merge: Callable[[set[int]], int] | None = None) -> int:
        """A number, or a list of one for each layer."""
        text = self._text
        key = next(filter(text.__contains__, keys), None)
        if key is None or not isinstance(entries := text.get(key), list) or not entries:
            return text.integer(*keys)
        if self.has_vision_experts:
            return text.entry(key, 0).integer(key)
        if layer is not None and layer < len(entries):
            return text.entry(key, layer).integer(key)
        sizes = {text.entry(key, index).integer(key) for index in range(len(entries))}
        if len(sizes) == 1:
            return sizes.pop()
        if layer is not None:
            raise text.error(key, f"lists {len(entries)} layers, and so has nothing for layer {layer}")
        if merge is None:
            raise text.error(key, f"differs by layer ({min(sizes)} to {max(sizes)}); say which layer with layer=")
        return merge(sizes)


def check_layer(layer: int) -> None:
    if type(layer) is not int or layer < 0:
        raise ArgumentError(f"layer must be an int that is not negative, not {layer!r}")


def read_model_shape(model: Model, layer: int | None = None, **hub: Unpack[HubOptions]) -> ModelShape:
    """The sizes of a model's MoE layers, or of one, from its config.json alone."""
    config = ModelConfig(Folder(model, **hub))
    sizes = config.hidden_size, config.intermediate_size(layer), config.num_experts(layer), config.top_k(layer)
    return ModelShape(*sizes, config.dtype or torch.bfloat16)
