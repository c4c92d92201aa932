"""Count a model's picks on some text, move its experts, and show each layer's load on other text before and after.

torchrun --nproc-per-node 4 examples/rebalance.py
"""

import argparse
import pydoc_data.topics
from typing import Any

import torch
import torch.distributed as dist
from transformers import AutoTokenizer

import ep_comm
from ep_comm.integrations.transformers import ExpertParallel, expert_parallel, load_without_experts


def imbalance(model: Any, parallel: ExpertParallel, tokens: torch.Tensor) -> torch.Tensor:
    """For each layer, the busiest rank's picks over the mean."""
    for placement in parallel.placements:
        placement.load.zero_()
    with torch.no_grad():
        model(tokens[None].to(model.device), logits_to_keep=1)
    parallel.serve()
    everyones: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(everyones, [int(placement.load.sum()) for placement in parallel.placements])
    served = torch.tensor(everyones, dtype=torch.float32)
    return served.amax(0) / served.mean(0)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="ibm-granite/granite-3.1-1b-a400m-instruct", help="a folder or a hub id")
    parser.add_argument("--tokens", type=int, default=256, help="of each rank, in each of the two texts")
    parser.add_argument("--spare-slots", type=int, default=1)
    parser.add_argument("--dtype", choices=("auto", "float32", "bfloat16", "float16"), default="auto")
    args = parser.parse_args()
    ep_comm.init()
    rank, ranks = dist.get_rank(), dist.get_world_size()
    # The Python language reference comes with Python. Each rank takes two passages of its own.
    reference = "".join(pydoc_data.topics.topics.values())
    tokenizer, stride = AutoTokenizer.from_pretrained(args.model), len(reference) // (2 * ranks)
    planned_on, measured_on = (
        tokenizer(" ".join(passage.split()), truncation=True, max_length=args.tokens, return_tensors="pt").input_ids[0]
        for passage in (reference[index * stride :][:stride] for index in (2 * rank, 2 * rank + 1))
    )

    model, device = load_without_experts(args.model, dtype=args.dtype), "cuda" if torch.cuda.is_available() else "cpu"
    with expert_parallel(model, checkpoint=args.model, device=device, spare_slots=args.spare_slots) as parallel:
        before = imbalance(model, parallel, measured_on)
        imbalance(model, parallel, planned_on)
        parallel.rebalance()
        after = imbalance(model, parallel, measured_on)
    if rank == 0:
        print("The busiest rank's load over the mean, before and after rebalance():")
        for layer, (old, new) in enumerate(zip(before, after, strict=True)):
            print(f"layer {layer:2}  {old:.2f}  {new:.2f}")
        print(f"mean      {before.mean():.2f}  {after.mean():.2f}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
