"""The arithmetic of a layer's experts, from config.json and what each family's code fixes."""

import re
from typing import Literal

from ep_comm.data.model.settings import Settings
from ep_comm.data.weights import Activation

_FUNCTIONS: dict[str, Literal["silu", "gelu", "gelu_tanh", "relu2"]] = {
    "silu": "silu",
    "swish": "silu",
    "swigluoai": "silu",
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "relu2": "relu2",
}
_NAMES = ("mlp_hidden_act", "hidden_activation", "hidden_act", "activation_function")
# These use gpt-oss's SwiGLU, though their configs may say "silu".
_OFFSET_FAMILIES = ("gpt_oss", "minimax_m3", "openai_privacy_filter")
_CLAMPED_BY_DEFAULT = ("deepseek_v4", "glm5_next", "hy_v4")
# Ling and Step list a limit for each layer, and apply it after the SiLU.
_LIMIT_LISTS = ("expert_swiglu_limit_list", "swiglu_limits")
_OFFSET_KEYS = ("swiglu_alpha", "swiglu_beta")
_ABOUT_ARITHMETIC = re.compile(
    r"swiglu|(^|_)situ(_|$)|(activation|experts?|moe)_(\w+_)?(clamp|clip|limit)|(mlp|experts?|moe)_(\w+_)?softcap"
)
_ABOUT_OTHER_PARTS = re.compile(r"share|router|dense|vision|token|capacity|^use_|fus(ed?|ion)")


def read_activation(text: Settings, model_type: str, layer: int) -> Activation:
    if "ffn_act_fn" in text:
        name = text.section("ffn_act_fn").word("name", among=_FUNCTIONS, default="silu")
    else:
        name = text.word(*_NAMES, among=_FUNCTIONS, default="silu")
    has_offset = name == "swigluoai" or model_type.startswith(_OFFSET_FAMILIES)
    _refuse_unknown(text, ("swiglu_limit", *(_OFFSET_KEYS if has_offset else _LIMIT_LISTS)))
    on_input = text.flag("moe_apply_router_weight_on_input", model_type.startswith("llama4"))
    if has_offset:
        limit, alpha = text.number("swiglu_limit", 7.0), text.number("swiglu_alpha", 1.702)
        offset = text.number("swiglu_beta", 1.0)
        return Activation("silu", limit or None, alpha, offset, router_weight_on_input=on_input)
    limit = text.number("swiglu_limit", 10.0 if model_type.startswith(_CLAMPED_BY_DEFAULT) else 0.0)
    for key in filter(text.get, _LIMIT_LISTS):
        if limit:
            raise text.error(key, "is set beside swiglu_limit, and it is unknown which applies")
        if listed := text.entry(key, layer).number(key, 0.0):
            return Activation(_FUNCTIONS[name], listed, limit_after_function=True, router_weight_on_input=on_input)
    return Activation(_FUNCTIONS[name], limit or None, router_weight_on_input=on_input)


def _refuse_unknown(text: Settings, known: tuple[str, ...]) -> None:
    """Families keep inventing clamps, and one that was ignored would go unnoticed until activations grow."""
    for key, value in text.values.items():
        is_set = any(value) if isinstance(value, list) else value
        if is_set and key not in known and _ABOUT_ARITHMETIC.search(key) and not _ABOUT_OTHER_PARTS.search(key):
            raise text.error(key, f"is {value!r}, which changes the experts' activation in a way that is not supported")
