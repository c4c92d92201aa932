"""Generate text with a MoE model whose experts are spread over the ranks. Each rank answers its own prompts.

    torchrun --nproc-per-node 2 examples/generate.py
    torchrun --nproc-per-node 2 examples/generate.py --format mxfp8 "Why is the sky blue?" "Name three rivers."
    torchrun --nproc-per-node 4 examples/generate.py --model granite-int4 --tp 4

examples/quantize_experts.py writes quantized checkpoints such as granite-int4.
"""

import argparse
from typing import Any

import torch
import torch.distributed as dist
from transformers import AutoTokenizer

import ep_comm
from ep_comm.integrations.transformers import expert_parallel, load_without_experts

PROMPTS = ["What is the capital of France?", "Explain in one sentence what a mixture-of-experts model is."]


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("prompts", nargs="*", default=PROMPTS, help="ranks take them in turn")
    parser.add_argument("--model", default="ibm-granite/granite-3.1-1b-a400m-instruct", help="a folder or a hub id")
    parser.add_argument("--format", choices=ep_comm.FORMATS, help="on the wire; by default the checkpoint's")
    parser.add_argument("--global-scale", type=float, help="for nvfp4 and fp8_tensor, if the checkpoint has none")
    parser.add_argument("--tp", type=int, default=1, help="how many ranks split each expert")
    parser.add_argument("--transport", choices=("auto", *ep_comm.TRANSPORTS), default="auto")
    parser.add_argument("--backend", default="auto", help="of the experts")
    parser.add_argument("--dtype", choices=("auto", "float32", "bfloat16", "float16"), default="auto")
    parser.add_argument("--max-new-tokens", type=int, default=32)
    return parser.parse_args()


def answer(model: Any, tokenizer: Any, prompt: str, max_new_tokens: int) -> str:
    if tokenizer.chat_template:
        inputs = tokenizer.apply_chat_template(
            [{"role": "user", "content": prompt}], add_generation_prompt=True, return_dict=True, return_tensors="pt"
        )
    else:
        inputs = tokenizer(prompt, return_tensors="pt")
    tokens = model.generate(**inputs.to(model.device), max_new_tokens=max_new_tokens, do_sample=False)
    return tokenizer.decode(tokens[0, inputs.input_ids.shape[1] :], skip_special_tokens=True)


def main() -> None:
    args = parse_arguments()
    ep_comm.init()
    rank, ranks = dist.get_rank(), dist.get_world_size()
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    model = load_without_experts(args.model, dtype=args.dtype)
    with expert_parallel(
        model,
        checkpoint=args.model,
        format=args.format,
        global_scale=args.global_scale,
        tp_size=args.tp,
        transport=args.transport,
        backend=args.backend,
        device="cuda" if torch.cuda.is_available() else "cpu",
    ) as parallel:
        if rank == 0:
            print(f"{parallel}, TP {args.tp}, {model.dtype}", flush=True)
        for prompt in args.prompts[rank::ranks]:
            print(
                f"[rank {rank}] {prompt}\n{answer(model, tokenizer, prompt, args.max_new_tokens)}\n", end="", flush=True
            )
    dist.destroy_process_group()


if __name__ == "__main__":
    try:
        main()
    except ep_comm.Error as error:
        raise SystemExit(str(error)) from None
