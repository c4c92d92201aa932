"""The families whose experts' code has been read, and what config.json means to each. All others are refused."""

import dataclasses
import re
from collections.abc import Mapping

from ep_comm.data.activation import Activation

ANY = None
"""As a family's `words`: its code looks the function up by name."""


@dataclasses.dataclass(frozen=True)
class Gain:
    """Where the gain of the norm on the experts' output is stored."""

    names: tuple[str, ...]
    """After the name of the module that holds the experts."""
    offset: float = 0.0


@dataclasses.dataclass(frozen=True)
class Family:
    base: Activation = Activation()
    """What holds where config.json is silent."""
    fields: Mapping[str, str] = dataclasses.field(default_factory=dict)
    """By key of config.json: the field of `base` that it sets."""
    required: tuple[str, ...] = ()
    """Keys with no default, or whose default the servers disagree on."""
    fixed: Mapping[str, object] = dataclasses.field(default_factory=dict)
    """Keys whose other values are not supported."""
    function_key: str = "hidden_act"
    words: tuple[str, ...] | None = ("silu", "swish")
    """What that key may say, all of which mean `base.function`."""
    width_key: str | None = None
    """Gives the width that the experts work at."""
    gain: Gain | None = None
    interleaved: str | None = None
    """The module in which gate and up alternate row by row."""
    inputs_first: bool = False
    """Stacked float weights are [experts, inputs, outputs], which the shapes of square ones don't show."""


_LIMIT = {"swiglu_limit": "limit"}
_ON_INPUT = {"moe_apply_router_weight_on_input": "router_weight_on_input"}
_CAPS = {"activation_situ_beta": "gate_cap", "activation_situ_linear_beta": "up_cap"}
_OFFSET = Family(
    Activation(limit=7.0, alpha=1.702, up_offset=1.0),
    _LIMIT | {"swiglu_alpha": "alpha", "hidden_act_alpha": "alpha", "swiglu_beta": "up_offset"},
    words=("silu", "swigluoai"),
)
_SITU = Family(Activation(gate_cap=1.0), _CAPS, words=("situ",))
_AFTER = Activation(limit_after_function=True)
_INTERLEAVED_W13 = {"inference_moe_w13_interleaved": True}
_GELU_TANH = ("gelu_pytorch_tanh", "gelu_new", "gelu_fast")

BY_FUNCTION = {
    "swigluoai": _OFFSET,
    "situ": _SITU,
    **dict.fromkeys(("silu", "swish"), Family()),
    "gelu": Family(Activation("gelu")),
    **dict.fromkeys(_GELU_TANH, Family(Activation("gelu_tanh"))),
    "relu2": Family(Activation("relu2")),
}
"""What each name stands for, where a family looks its function up."""

UNNAMED = Family(fields=_LIMIT | _ON_INPUT, required=("hidden_act",), words=ANY)
"""A config.json that names no model has no code of its own to differ from."""

# Model types and architectures. A model with several towers goes by its language model.
_FAMILIES = {
    """afmoe aria axk1 axk2 beam deepseek_ocr2 dots1 dots3_note ernie4_5_moe ernie4_5_moe_vl ernie4_5_vl_moe flex_olmo
    flint glm4_moe glm4_moe_lite glm4v_moe granitemoe granitemoe_swa granitemoehybrid granitemoeshared hunyuan_moe_v1
    hunyuan_v1_moe hy_v3 jamba kimi_k3 kimi_k31 kimi_k3_linear kimi_linear kolibri1 kolibri1_1 lara_mini longcat_flash
    mellum mimo_v2_flash minicpm5_moe minimax minimax_m2 mistral4 mixtral olmoe phimoe qwen2_moe qwen3_5_moe qwen3_moe
    qwen3_next qwen3_omni_moe qwen3_omni_moe_thinker qwen3_vl_moe qwen4_exp qwen4_moe solar_open
    minimax_m1 minimax_text_01 unlimited_ocr""": Family(words=ANY),
    """alice_ai bailing_moe bailing_moe_v2 bailing_moe_v2_5 deepseek deepseek_ocr gigachat3_5 interns1_pro
    interns2_mobius iquest_q1 k2_horizon lfm2_moe llada2_moe longcat_flash_ngram mimo_v2 mimo_v2_omni minicpm minicpm5
    pangu_pro_moe_v2 pangu_ultra_moe quant_mixtral sarvam_mla sarvam_moe sdar_moe step3 step3_vl unlimited_language
    unlimited_ocr2 unlimited_ocr_v2 xllm xverse_moe""": Family(),
    """deepseek_v2 deepseek_v3 deepseek_v32 deepseek_vl2 deepseek_vl_v2 dots_vlm glm_moe_dsa kimi_k2
    kimi_k25 kimi_vl mistral_large3 mistral_large4 xing4_0""": Family(fields=_LIMIT, words=ANY),
    "cohere2_moe": Family(fields=_LIMIT, fixed={"use_gated_activation": True}, words=ANY),
    "deepseek_v4 deepseek_v41": Family(Activation(limit=10.0), _LIMIT, words=ANY),
    "gigachat4 glm5_next hy_v4 hy_v4_flash hy_v4_flash_vl hy_v4_vl": Family(Activation(limit=10.0), _LIMIT),
    "exaone_moe": Family(fields={"swiglu_limits": "limit"}, words=ANY),
    "step3p5 step3p7 step5 step5_vl": Family(_AFTER, {"swiglu_limits": "limit"}, words=ANY),
    "bailing_hybrid bailing_moe_v3 bailing_moe_v3_vl": Family(_AFTER, {"expert_swiglu_limit_list": "limit"}, words=ANY),
    "gpt_oss": dataclasses.replace(_OFFSET, interleaved="gate_up_proj"),
    "minimax_m3 minimax_m3_sparse minimax_m3_vl openai_privacy_filter": _OFFSET,
    "llama4": Family(Activation(router_weight_on_input=True), words=ANY),
    "laguna": Family(fields=_ON_INPUT, words=ANY),
    "dbrx": Family(function_key="ffn_act_fn", words=ANY),
    "jetmoe": Family(function_key="activation_function", words=ANY),
    "zaya": Family(fixed={"activation_func": "swiglu", "gated_linear_unit": True}, words=ANY),
    "grok1": Family(Activation("gelu"), words=("gelu",)),
    "diffusion_gemma gemma4": Family(Activation("gelu_tanh"), function_key="hidden_activation", words=ANY),
    "nemotron_h nemotron_h_puzzle": Family(Activation("relu2"), function_key="mlp_hidden_act", words=ANY),
    "nemotron4": Family(
        Activation("relu2"),
        {"activation_clamp_value": "up_cap"},
        required=("activation_clamp_value",),
        function_key="mlp_hidden_act",
        words=("relu2",),
    ),
    "inkling inkling_mm": Family(fixed=_INTERLEAVED_W13, words=ANY, interleaved="w13"),
    "inkling2 inkling2_loop": Family(
        fields={"mlp_gate_softcap": "gate_cap", "mlp_up_softcap": "up_cap"},
        required=("mlp_gate_softcap", "mlp_up_softcap"),
        fixed=_INTERLEAVED_W13,
        interleaved="w13",
    ),
    "ernie5_5_moe": dataclasses.replace(_SITU, required=tuple(_CAPS)),
    "muse_spark": Family(
        Activation(output_norm_eps=1e-8),
        {"post_norm_eps": "output_norm_eps"},
        width_key="moe_hidden_size",
        gain=Gain(("post_expert_norm.weight",), offset=1.0),
    ),
    "ergo": Family(
        Activation("relu2", output_norm_eps=1e-12, gain_after_norm=True),
        {"rms_norm_eps": "output_norm_eps"},
        required=("rms_norm_eps",),
        fixed={"moe_expert_output_rms_norm": True},
        words=("relu2",),
        gain=Gain(("expert_output_norm.scale", "post_expert_norm.weight")),
        inputs_first=True,
    ),
}
FAMILIES = {name: family for names, family in _FAMILIES.items() for name in names.split()}


def _stem(name: str) -> str:
    """The same for `Qwen3_5MoeForCausalLM` and `qwen3_5_moe_text`."""
    letters = re.sub(r"[^a-z0-9]", "", re.sub(r"For[A-Z].*", "", name).lower())
    return re.sub(r"(text|model|modellm)+$", "", letters)


_BY_STEM = {_stem(name): family for name, family in FAMILIES.items()}


def find_family(name: str) -> Family | None:
    """By model type or architecture."""
    return _BY_STEM.get(_stem(name))
