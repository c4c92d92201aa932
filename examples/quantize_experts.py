"""Write a copy of a MoE checkpoint whose routed experts are quantized by compressed-tensors.

    pip install compressed-tensors
    python examples/quantize_experts.py ibm-granite/granite-3.1-1b-a400m-instruct int4 granite-int4

Weights are rounded to nearest, with no calibration. Everything but the routed experts is copied as it is.
"""

import argparse
import json
import re
import shutil
from collections.abc import Collection
from pathlib import Path

import torch
from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.compressors.format import infer_module_format
from compressed_tensors.quantization import QuantizationConfig, QuantizationScheme, preset_name_to_scheme
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam
from huggingface_hub import snapshot_download
from safetensors import safe_open
from safetensors.torch import save_file

import ep_comm

PRESETS = {
    "int4": "W4A16",
    "int4_zero_point": "W4A16_ASYM",
    "int8": "W8A16",
    "fp8_channel": "FP8_DYNAMIC",
    "fp8_block": "FP8_BLOCK",
    "mxfp4": "MXFP4A16",
    "nvfp4": "NVFP4A16",
}
SIDE_FILES = ["*.json", "*.txt", "*.jinja", "*.model"]
EXPERT_TENSOR = re.compile(
    r"(?P<block>(?:language_)?model\.(?:\w+\.)?layers\.(?P<layer>\d+)\.\w+)\.(experts|\w+put_linear)\."
)


def make_scheme(preset: str, targets: list[str]) -> QuantizationScheme:
    scheme = preset_name_to_scheme(preset, targets)
    scheme.format = infer_module_format(torch.nn.Linear, scheme).value
    return scheme


def compress(weight: torch.Tensor, scheme: QuantizationScheme) -> dict[str, torch.Tensor]:
    """The tensors that compressed-tensors stores for one [outputs, inputs] weight."""
    args, (outputs, inputs) = scheme.weights, weight.shape
    height, width = args.block_structure or (1, args.group_size or inputs)
    if args.strategy == "tensor":
        height = outputs
    if outputs % height or inputs % width:
        raise SystemExit(
            f"a weight of {outputs} x {inputs} doesn't divide into this scheme's {height} x {width} blocks"
        )
    blocks = weight.reshape(outputs // height, height, inputs // width, width)
    low, high = blocks.amin(dim=(1, 3)), blocks.amax(dim=(1, 3))
    tensors = {"weight": weight}
    if args.strategy == "tensor_group":
        tensors["weight_global_scale"] = generate_gparam(weight.min().float(), weight.max().float())
    scale, zero = calculate_qparams(low, high, args, tensors.get("weight_global_scale"))
    tensors |= {"weight_scale": scale, "weight_zero_point": zero}
    compressed = BaseCompressor.get_value_from_registry(scheme.format).compress(tensors, scheme)
    return {name: tensor.detach().contiguous() for name, tensor in compressed.items()}


def quantization_config(scheme: QuantizationScheme) -> dict:
    config = QuantizationConfig(
        config_groups={"group_0": scheme}, format=scheme.format, quantization_status="compressed"
    )
    return config.model_dump(mode="json")


def quantize_layer(source: Path, layer: int, block: str, scheme: QuantizationScheme) -> dict[str, torch.Tensor]:
    weights = ep_comm.load_experts(source, layer, device="cpu")
    tensors = {}
    for module, stack in zip(("gate_proj", "up_proj", "down_proj"), weights.dequantize(), strict=True):
        for expert, weight in enumerate(() if stack is None else stack.to(weights.dtype)):
            for suffix, tensor in compress(weight, scheme).items():
                tensors[f"{block}.experts.{expert}.{module}.{suffix}"] = tensor
    return tensors


def quantize_checkpoint(model: str, scheme_name: str, out: Path, layers: Collection[int] | None = None) -> None:
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise SystemExit(f"{out} exists and is not an empty folder")
    source = (
        Path(model)
        if Path(model).is_dir()
        else Path(snapshot_download(model, allow_patterns=["model*.safetensors", *SIDE_FILES]))
    )
    config = json.loads((source / "config.json").read_bytes())
    if config.get("quantization_config"):
        raise SystemExit(f"{model} is already quantized")
    files = [safe_open(file, "pt") for file in sorted(source.glob("model*.safetensors"))]
    matches = {name: match for file in files for name in file.keys() if (match := EXPERT_TENSOR.match(name))}
    blocks = {int(match["layer"]): match["block"] for match in matches.values()}
    layers = sorted(set(blocks if layers is None else layers))
    if not layers or not set(layers) <= set(blocks):
        raise SystemExit(f"the layers of {model} that have experts are {sorted(blocks)}")
    replaced = {name for name, match in matches.items() if int(match["layer"]) in layers}
    if any(name.endswith("bias") for name in replaced):
        raise SystemExit(f"the experts of {model} have biases, which this example doesn't carry over")

    targets = [rf"re:{re.escape(blocks[layer])}\.experts\.\d+\.(gate|up|down)_proj$" for layer in layers]
    scheme = make_scheme(PRESETS[scheme_name], targets)
    out.mkdir(parents=True, exist_ok=True)
    index = {"metadata": {"total_size": 0}, "weight_map": {}}

    def write(file_name: str, tensors: dict[str, torch.Tensor]) -> None:
        save_file(tensors, out / file_name, metadata={"format": "pt"})
        index["weight_map"] |= dict.fromkeys(tensors, file_name)
        index["metadata"]["total_size"] += sum(tensor.nbytes for tensor in tensors.values())
        print(f"wrote {out / file_name}", flush=True)

    for layer in layers:
        write(f"model-experts-{layer:03}.safetensors", quantize_layer(source, layer, blocks[layer], scheme))
    for number, file in enumerate(files):
        if kept := {name: file.get_tensor(name) for name in file.keys() if name not in replaced}:
            write(f"model-rest-{number:03}.safetensors", kept)
    for pattern in SIDE_FILES:
        for path in source.glob(pattern):
            shutil.copyfile(path, out / path.name)
    (out / "model.safetensors.index.json").write_text(json.dumps(index, indent=2))
    (out / "config.json").write_text(
        json.dumps(config | {"quantization_config": quantization_config(scheme)}, indent=2)
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", help="a folder or a hub id")
    parser.add_argument("scheme", choices=PRESETS)
    parser.add_argument("out", type=Path, help="a new folder")
    parser.add_argument("--layers", type=int, nargs="+", help="quantize only these; the others stay as they are")
    args = parser.parse_args()
    try:
        quantize_checkpoint(args.model, args.scheme, args.out, args.layers)
    except (ep_comm.Error, OSError) as error:
        raise SystemExit(str(error)) from None


if __name__ == "__main__":
    main()
