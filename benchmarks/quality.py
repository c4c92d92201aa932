"""What each wire format costs in quality: perplexity, and top-1 agreement with the unsharded model.

    torchrun --nproc-per-node 2 benchmarks/quality.py TEXT_FILE...

The text's paragraphs of prose are cut into windows. The first window calibrates the global scales and isn't scored.
Exits non-zero if "none" is more than 0.5% away from the unsharded model's perplexity.
"""

import argparse
import gc
import json
import math
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from transformers import AutoModelForCausalLM, AutoTokenizer

import ep_comm
from ep_comm.integrations.transformers import expert_parallel, load_without_experts

FORMATS = ("none", "fp8_block", "mxfp8", "mxfp4", "nvfp4")
# For the formats that take a global scale: the largest magnitude that they hold.
LARGEST = {"fp8_tensor": 448.0, "nvfp4": 448.0 * 6, "nvfp4_swizzled": 448.0 * 6}
TOLERANCE = 0.005


def read_prose(files: list[Path]) -> str:
    """Paragraphs that start with a letter and end like a sentence, unwrapped. That drops headings, lists and code."""
    paragraphs = (paragraph.rstrip() for file in files for paragraph in file.read_text().split("\n\n"))
    prose = (text for text in paragraphs if text[:1].isalpha() and text.endswith((".", ":")))
    return "\n\n".join(" ".join(text.split()) for text in prose)


@torch.inference_mode()
def score(model: Any, windows: torch.Tensor, rank: int = 0, ranks: int = 1) -> torch.Tensor:
    """[predictions, 2]: the loss and the favourite token of each. Ranks take the windows in turn."""
    scores = torch.zeros(len(windows), windows.shape[1] - 1, 2, dtype=torch.float64)
    for index in range(rank, len(windows), ranks):
        window = windows[index].to(model.device)
        logits = model(window[None, :-1], use_cache=False).logits[0].float()
        scores[index, :, 0] = torch.nn.functional.cross_entropy(logits, window[1:], reduction="none")
        scores[index, :, 1] = logits.argmax(dim=1)
    return scores.flatten(0, 1)


@torch.inference_mode()
def largest_inputs(model: Any, window: torch.Tensor) -> list[float]:
    """The largest magnitude that enters each MoE layer."""
    largest: list[float] = []
    hooks = [
        module.register_forward_pre_hook(lambda _, inputs: largest.append(inputs[0].abs().max().item()))
        for name, module in model.named_modules()
        if name.endswith(".experts")
    ]
    model(window[None].to(model.device), use_cache=False, logits_to_keep=1)
    for hook in hooks:
        hook.remove()
    return largest


def run_unsharded(name: str, dtype: str, device: str, windows: torch.Tensor) -> tuple[torch.Tensor, list[float]]:
    """The reference scores and the calibration. Only rank 0 loads the whole model."""
    results: list[Any] = [None, None]
    if dist.get_rank() == 0:
        model = AutoModelForCausalLM.from_pretrained(name, dtype=dtype, experts_implementation="eager").to(device)
        results = [score(model, windows[1:]), largest_inputs(model, windows[0])]
    dist.broadcast_object_list(results)
    return results[0], results[1]


def compare(name: str, scores: torch.Tensor, reference: torch.Tensor) -> dict[str, Any]:
    excess = scores[:, 0] - reference[:, 0]
    return {
        "format": name,
        "tokens": len(scores),
        "perplexity": math.exp(scores[:, 0].mean()),
        "change": math.expm1(excess.mean()),
        "standard_error": excess.std().item() / math.sqrt(len(excess)),
        "top1_agreement": (scores[:, 1] == reference[:, 1]).double().mean().item(),
    }


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("text", type=Path, nargs="+")
    parser.add_argument("--model", default="ibm-granite/granite-3.1-1b-a400m-instruct")
    parser.add_argument("--formats", nargs="+", choices=ep_comm.FORMATS, default=FORMATS)
    parser.add_argument("--dtype", choices=("float32", "bfloat16", "float16"), default="float32")
    parser.add_argument("--windows", type=int, default=8)
    parser.add_argument("--window-tokens", type=int, default=512)
    return parser.parse_args()


def main() -> None:
    args = parse_arguments()
    ep_comm.init()
    device = "cuda" if torch.cuda.is_available() else "cpu"
    tokens = AutoTokenizer.from_pretrained(args.model)(read_prose(args.text), return_tensors="pt").input_ids[0]
    needed = (args.windows + 1) * (args.window_tokens + 1)
    if len(tokens) < needed:
        raise SystemExit(f"the text has {len(tokens)} tokens of prose, but {needed} are needed")
    windows = tokens[:needed].view(args.windows + 1, -1)

    def report(row: dict[str, Any]) -> None:
        if dist.get_rank() == 0:
            print(json.dumps(row | {"dtype": args.dtype, "device": device, "ranks": dist.get_world_size()}), flush=True)

    reference, largest = run_unsharded(args.model, args.dtype, device, windows)
    report(compare("unsharded", reference, reference))

    failed = False
    for format in args.formats:
        model = load_without_experts(args.model, dtype=args.dtype)
        gc.collect()  # the previous model
        scales = [LARGEST[format] / value for value in largest] if format in LARGEST else None
        settings = {"checkpoint": args.model, "device": device, "max_tokens_per_rank": args.window_tokens}
        with expert_parallel(model, format=format, global_scale=scales, **settings):
            scores = score(model, windows[1:], dist.get_rank(), dist.get_world_size())
        dist.all_reduce(scores)
        row = compare(format, scores, reference)
        report(row)
        failed |= format == "none" and not abs(row["change"]) <= TOLERANCE
    dist.destroy_process_group()
    if failed:
        raise SystemExit(f"format 'none' changed the perplexity by more than {TOLERANCE:.1%}")


if __name__ == "__main__":
    main()
