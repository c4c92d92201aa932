"""Write granite_routing.npy: the experts that Granite's router picks for real text, as uint8 [ranks, tokens, top_k].

    python -m benchmarks.granite_routing

Each rank's text is one topic of the Python language reference, which ships with Python.
"""

from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
import torch
from transformers import AutoModel, AutoTokenizer

MODEL, LAYER, TOKENS = "ibm-granite/granite-3.1-1b-a400m-instruct", 5, 512
TOPICS = ("assignment", "calls", "comparisons", "debugger", "execmodel", "formatstrings", "import", "types")


@torch.inference_mode()
def main() -> None:
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    model = AutoModel.from_pretrained(MODEL, num_hidden_layers=LAYER + 1, dtype=torch.float32)
    moe, picks = model.layers[LAYER].block_sparse_moe, []
    router = next(weight for weight in moe.router.parameters())

    def record(_: torch.nn.Module, inputs: tuple[torch.Tensor, ...]) -> None:
        picks.append((inputs[0][0] @ router.T).topk(model.config.num_experts_per_tok).indices)

    moe.register_forward_pre_hook(record)
    for topic in TOPICS:
        model(tokenizer(" ".join(topics[topic].split()), return_tensors="pt").input_ids[:, :TOKENS])
    np.save(Path(__file__).with_suffix(".npy"), torch.stack(picks).to(torch.uint8).numpy())


if __name__ == "__main__":
    main()
