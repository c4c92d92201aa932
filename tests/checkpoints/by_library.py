"""Has a quantizer write small checkpoints, and say with its own dequantizer what they hold.

    python -m tests.checkpoints.by_library auto_round|gptqmodel|modelopt FOLDER

Each needs a process of its own, since they all patch transformers.
"""

import copy
import json
import sys
from pathlib import Path

import torch
import transformers
from safetensors.torch import load_file, save_file

EXPERTS, HIDDEN, INNER = 4, 128, 256
MODULES = {"gate_proj": (INNER, HIDDEN), "up_proj": (INNER, HIDDEN), "down_proj": (HIDDEN, INNER)}
STEMS = [f"model.layers.{n}.mlp.experts.{e}.{module}" for n in range(2) for e in range(EXPERTS) for module in MODULES]


def write_floats(folder):
    import tokenizers

    torch.manual_seed(0)
    sizes = {"hidden_size": HIDDEN, "moe_intermediate_size": INNER, "num_experts": EXPERTS, "num_experts_per_tok": 2}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2}
    config = transformers.Qwen3MoeConfig(vocab_size=64, num_hidden_layers=2, initializer_range=0.1, **sizes, **heads)
    transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({str(n): n for n in range(64)}, unk_token="0"))
    transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="0", eos_token="1").save_pretrained(folder)


def record(folder, dequantize):
    """`dequantize` gets a module's name, its tensors by suffix and its shape."""
    tensors, real = load_file(folder / "model.safetensors"), {}
    for stem in STEMS:
        own = {name.removeprefix(f"{stem}."): tensor for name, tensor in tensors.items() if name.startswith(f"{stem}.")}
        shape = MODULES[stem.rpartition(".")[2]]
        real[stem] = (own["weight"] if own.keys() == {"weight"} else dequantize(stem, own, shape)).float().contiguous()
    save_file(real, folder / "real.tensors")


def auto_round(root):
    from auto_round import AutoRound
    from auto_round.export.export_to_autoround.export import dynamic_import_quant_linear_for_packing
    from auto_round.export.export_to_awq.utils import dequantize_gemm

    overrides = {
        "model.layers.0.mlp.experts.1.down_proj": {"bits": 8},
        "experts.2": {"bits": 2, "group_size": 32},
        "model.layers.1.mlp.experts.3": {"bits": 16},
    }
    cases = {
        "mixed": ("auto_round", {"bits": 4, "layer_config": overrides}),
        "bare_3_bits": ("auto_round", {"bits": 3, "sym": False}),
        "awq": ("auto_round:auto_awq", {"bits": 4, "sym": False}),
    }
    for name, (packing, options) in cases.items():
        plain = {"iters": 0, "disable_opt_rtn": True, "device_map": "cpu", "enable_torch_compile": False}
        AutoRound(str(root / "float"), group_size=64, **plain, **options).quantize_and_save(str(root / name), packing)
        folder = next((root / name).rglob("model.safetensors")).parent
        written = json.loads((folder / "config.json").read_text())["quantization_config"]["packing_format"]

        def dequantize(stem, own, shape, written=written):
            group, scales = shape[1] // len(own["scales"]), own["scales"].float()
            if "awq" in written:
                return dequantize_gemm(own["qweight"], own["qzeros"], scales, 4, group).T
            bits = 32 * len(own["qweight"]) // shape[1]
            linear = dynamic_import_quant_linear_for_packing(written, bits, group, True)(
                bits, group, *shape[::-1], False
            )
            linear.qweight, linear.qzeros, linear.scales = own["qweight"], own["qzeros"], scales
            return linear(torch.eye(shape[1])).T

        record(folder, dequantize)


def gptqmodel(root):
    """Its packer, its rules and its settings file. Zero points of 0 show how it stores version 1."""
    from gptqmodel.nn_modules.qlinear.torch import TorchLinear
    from gptqmodel.quantization.config import FORMAT, QuantizeConfig, dynamic_get
    from gptqmodel.utils.model import convert_gptq_v2_to_v1_format_module

    dynamic = {
        r"-:.*\.1\.mlp\.experts\.3\.": {},
        r"+:.*\.experts\.1\.down_proj": {"bits": 8, "group_size": 32},
        r"+:.*\.experts\.[12]\.": {"bits": 2},
        r".*\.experts\.3\.gate_proj": {"bits": 3},
        r"+:experts\.0": {"bits": 8},
    }
    for version in (FORMAT.GPTQ, FORMAT.GPTQ_V2):
        settings = QuantizeConfig(bits=4, group_size=64, sym=False, desc_act=False, format=version, dynamic=dynamic)
        settings.meta_set_versionable("quantizer", ["gptqmodel:7.7.0"])
        tensors, real = load_file(root / "float" / "model.safetensors"), {}
        for stem in STEMS:
            if dynamic_get(settings.dynamic, stem) is False:
                real[stem] = tensors[f"{stem}.weight"].float()
                continue
            bits, group = (dynamic_get(settings.dynamic, stem, k, getattr(settings, k)) for k in ("bits", "group_size"))
            outputs, inputs = tensors.pop(f"{stem}.weight").shape
            index, zeros = torch.arange(inputs) // group, torch.randint(2**bits, (outputs, inputs // group))
            scales = torch.randint(1, 8, zeros.shape) / 2**bits / 64  # so that every product is exact in fp16
            floats = torch.nn.Linear(inputs, outputs, bias=False)
            floats.weight.data = (torch.randint(2**bits, (outputs, inputs)) - zeros[:, index]) * scales[:, index]
            linear = TorchLinear(bits, group, False, False, inputs, outputs, bias=False, register_buffers=True)
            linear.pack_original(floats, scales, zeros, index.int())
            real[stem] = linear.dequantize_weight().T.float().contiguous()
            assert torch.equal(real[stem], floats.weight)
            if version == FORMAT.GPTQ:
                convert_gptq_v2_to_v1_format_module(linear, settings)
            tensors |= {
                f"{stem}.{k}": getattr(linear, k).contiguous() for k in ("qweight", "qzeros", "scales", "g_idx")
            }
        folder = root / version.value
        transformers.AutoConfig.from_pretrained(root / "float").save_pretrained(folder)
        settings.save_pretrained(str(folder))
        save_file(tensors, folder / "model.safetensors")
        save_file(real, folder / "real.tensors")


def modelopt(root):
    import modelopt.torch.quantization as mtq
    from modelopt.torch.export import export_hf_checkpoint
    from modelopt.torch.quantization import qtensor

    def dequantize(stem, own, shape):
        weight, scale, shape = own["weight"], own["weight_scale"], torch.Size(shape)
        if "weight_scale_2" in own:
            packed = qtensor.NVFP4QTensor(shape, torch.float32, weight)
            return packed.dequantize(scale=scale, double_scale=own["weight_scale_2"], block_sizes={-1: 16})
        if weight.dtype == torch.uint8:
            packed = qtensor.MXFP4QTensor(shape, torch.float32, weight)
            return packed.dequantize(scale=scale.reshape(-1, 1), block_sizes={-1: 32})
        if scale.dtype == torch.uint8:
            return qtensor.MXFP8QTensor(shape, torch.float32, weight).dequantize(scale=scale)
        blocks = {"block_sizes": {-1: 128, -2: 128}} if scale.dim() else {}
        scale = scale[:, 0, :, 0] if scale.dim() else scale
        return qtensor.FP8QTensor(shape, torch.float32, weight).dequantize(scale=scale, **blocks)

    mixed = copy.deepcopy(mtq.NVFP4_DEFAULT_CFG)
    for kind in ("weight", "input"):
        fp8 = {"num_bits": (4, 3), "axis": None}
        mixed["quant_cfg"].append({"quantizer_name": f"*layers.1.mlp.experts*{kind}_quantizer*", "cfg": fp8})
    recipes = {
        "nvfp4": mtq.NVFP4_DEFAULT_CFG,
        "mxfp8": mtq.MXFP8_DEFAULT_CFG,
        "mxfp4": mtq.MXFP4_DEFAULT_CFG,
        "fp8": mtq.FP8_DEFAULT_CFG,
        "fp8_blocks": mtq.FP8_2D_BLOCKWISE_WEIGHT_ONLY_CFG,
        "mixed": mixed,
    }
    for name, recipe in recipes.items():
        model = transformers.AutoModelForCausalLM.from_pretrained(root / "float", experts_implementation="eager")
        mtq.quantize(model, copy.deepcopy(recipe), lambda model: model(torch.randint(64, (2, 32))))
        export_hf_checkpoint(model, export_dir=root / name)
        record(root / name, dequantize)


if __name__ == "__main__":
    library, root = sys.argv[1], Path(sys.argv[2])
    write_floats(root / "float")
    {"auto_round": auto_round, "gptqmodel": gptqmodel, "modelopt": modelopt}[library](root)
