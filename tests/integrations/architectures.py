"""Every MoE architecture of the installed transformers, as a tiny random model."""

import re
from importlib.util import find_spec
from pathlib import Path

import torch
import transformers

EXPERTS, HIDDEN = 4, 64
SIZES = {
    **dict.fromkeys(("num_local_experts", "n_routed_experts", "num_experts", "moe_num_experts"), EXPERTS),
    **dict.fromkeys(
        ("num_experts_per_tok", "num_experts_per_token", "top_k_experts", "moe_topk", "moe_top_k", "moe_k"), 2
    ),
    **dict.fromkeys(("hidden_size", "d_model", "out_hidden_size", "text_hidden_size", "projection_dim"), HIDDEN),
    **dict.fromkeys(("intermediate_size", "moe_intermediate_size", "expert_ffn_hidden_size", "ffn_hidden_size"), 48),
    **dict.fromkeys(("intermediate_size_mlp", "dense_intermediate_size", "shared_expert_intermediate_size"), 32),
    **dict.fromkeys(("shared_intermediate_size", "moe_shared_expert_intermediate_size", "share_expert_dim"), 32),
    **dict.fromkeys(("num_attention_heads", "num_key_value_heads", "num_heads", "n_heads", "index_n_heads"), 2),
    **dict.fromkeys(("n_group", "topk_group", "first_k_dense_replace", "num_dense_layers", "depth"), 1),
    **dict.fromkeys(("q_lora_rank", "kv_lora_rank", "o_lora_rank"), 16),
    **{"num_hidden_layers": 4, "vocab_size": 128, "pad_token_id": 0, "initializer_range": 0.1},
}
SIZES |= {
    **dict.fromkeys(("linear_num_heads", "linear_num_key_heads", "linear_num_value_heads", "mamba_n_heads"), 2),
    **dict.fromkeys(("swa_num_attention_heads", "swa_num_key_value_heads", "o_groups", "zero_expert_num"), 2),
    **dict.fromkeys(("linear_head_dim", "linear_key_head_dim", "linear_value_head_dim", "ssm_state_size"), 16),
    **dict.fromkeys(("mamba_d_state", "mamba_chunk_size", "chunk_size", "mamba_num_heads", "mamba_head_dim"), 8),
    **dict.fromkeys(("projection_intermediate_size", "vocab_size_per_layer_input", "encoder_ffn_dim"), 128),
}
_THREE_ROPES = {"rope_type": "default", "rope_theta": 1e4}
_SPARSE = ["dense", "sparse", "sparse", "sparse"]
# What a model's config needs beyond SIZES, by its folder in transformers.models.
QUIRKS = {
    "dbrx": {"n_layers": 2, "attn_config": {"rope_theta": 1e4, "clip_qkv": 8.0}},
    "deepseek_ocr2": {"text_config": {"mlp_layer_types": _SPARSE}, "vision_config": {"sam_config": {"image_size": 64}}},
    "diffusion_gemma": {
        "canvas_length": 4,
        "vision_config": {"model_type": "gemma4_vision", "position_embedding_size": 8},
    },
    "dots3_note": {
        "vision_config": {"pyramid_num_routed": [-1, -1, 2, 4], "adapter_in_dim": HIDDEN, "adapter_out_dim": HIDDEN},
        "audio_config": {"adapter_input_size": HIDDEN, "adapter_out_dim": HIDDEN},
    },
    "dots1": {"n_shared_experts": 1},
    "ernie4_5_vl_moe": {
        "text_config": {
            "moe_intermediate_size": [48, 16],
            "rope_parameters": _THREE_ROPES | {"mrope_section": [6, 6, 4]},
        }
    },
    "gemma4": {"text_config": {"enable_moe_block": True}},
    "glm4v_moe": {"text_config": {"rope_parameters": _THREE_ROPES | {"mrope_section": [2, 3, 3]}}},
    "hunyuan_v1_moe": {"head_dim": 32, "moe_topk": [2, 1, 2, 3]},
    **dict.fromkeys(("inkling2", "inkling2_loop"), {"text_config": {"unpadded_vocab_size": 128}}),
    "kolibri1_1": {"index_num_heads": 1},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "longcat_flash": {"num_layers": 2},
    "mimo_v2_flash": {"num_attention_heads": 4},
    "muse_spark": {"text_config": {"moe_hidden_size": HIDDEN}},
    "nllb_moe": {"encoder_layers": 4, "decoder_layers": 4, "decoder_ffn_dim": 32},
    "qwen3_omni_moe": {
        "audio_config": {"encoder_layers": 1, "encoder_attention_heads": 2, "downsample_hidden_size": 8}
    },
    "qwen4_exp": {
        "text_config": {"indexer_n_heads": 2, "indexer_kv_heads": 1, "indexer_head_dim": 32, "head_dim": 32}
        | {"indexer_budget": 16, "indexer_compress_ratio": 4}
    },
    "step3p7": {"text_config": {"sliding_window": 8, "mlp_layer_types": _SPARSE, "swiglu_limits": [0, 0, 0.5, 1]}},
    "switch_transformers": {"d_ff": 32},
    "vitpose_backbone": {"part_features": 16},
    "zaya": {"num_experts_per_tok": 1},
}
_MODEL_TYPES = {"nllb_moe": "nllb-moe", "qwen3_omni_moe": "qwen3_omni_moe_thinker"}
_MODEL_TYPES["inkling"] = "inkling_mm_model" if find_spec("scipy") else "inkling_text"  # its vision tower needs scipy


def moe_folders():
    """Those of transformers.models whose code has a class for experts, and Kimi K2.5, which borrows DeepSeek's."""
    files = sorted(Path(transformers.__file__).parent.glob("models/*/modeling_*.py"))
    pattern = re.compile(r"^class \w*(Experts|MoE|Moe|MOE|SparseMLP)\w*\(", re.MULTILINE)
    return [file.parent.name for file in files if pattern.search(file.read_text())] + ["kimi_k25"]


def _tiny_config(config_class, quirks):
    names = {field for base in config_class.__mro__ for field in getattr(base, "__annotations__", {})}
    settings = {name: size for name, size in SIZES.items() if name in names} | quirks
    defaults = config_class() if config_class.sub_configs else None
    for name in config_class.sub_configs:
        own, default = dict(quirks.get(name, {})), getattr(defaults, name, None)
        kind = transformers.CONFIG_MAPPING[own.pop("model_type")] if "model_type" in own else type(default)
        if kind is not type(None):
            settings[name] = _tiny_config(kind, own)
    return config_class(**settings)


def build(folder):
    torch.manual_seed(0)
    config = _tiny_config(transformers.CONFIG_MAPPING[_MODEL_TYPES.get(folder, folder)], QUIRKS.get(folder, {}))
    kinds = {
        "CausalLM": "CAUSAL_LM",
        "ImageTextToText": "IMAGE_TEXT_TO_TEXT",
        "TokenClassification": "TOKEN_CLASSIFICATION",
    }
    # The whole of a model that also sees images, as it is published.
    order = sorted(kinds, key=lambda kind: kind != "ImageTextToText")
    known = [kind for kind in order if type(config) in getattr(transformers, f"MODEL_FOR_{kinds[kind]}_MAPPING")]
    auto_class = getattr(transformers, f"AutoModelFor{known[0]}" if known else "AutoModel")
    model = (transformers.AutoBackbone if "backbone" in folder else auto_class).from_config(config).eval()
    model.set_experts_implementation("eager")
    for name, parameter in model.named_parameters():
        if re.search(r"\.experts\.|mlp\.\w+put_linear", name):
            # Gates that reach the clamps, and results that stay near 1.
            is_down = re.search("down|w2|fc2|output", name)
            torch.nn.init.normal_(parameter, std=0.005 if is_down else 0.7)
    return model


@torch.no_grad()
def logits(model):
    torch.manual_seed(1)
    return model(input_ids=torch.randint(1, 64, (2, 7), device=model.device), use_cache=False).logits
