"""Write granite_load.npz: how often Granite's router picks each expert, as uint16 [passages, layers, experts] by text.

    python -m benchmarks.granite_load

"planned" and "measured" are different topics of the Python language reference, which ships with Python. "unlike" is
Granite's own model card. A passage has 512 tokens.
"""

from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
import torch
from huggingface_hub import hf_hub_download
from transformers import AutoModel, AutoTokenizer

from benchmarks.granite_routing import MODEL, TOKENS, TOPICS

OTHER_TOPICS = ("binary", "class", "customization", "attribute-access", "function", "objects", "strings", "try")
CARD_PASSAGES = 4


@torch.inference_mode()
def main() -> None:
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    model = AutoModel.from_pretrained(MODEL, dtype=torch.float32, experts_implementation="eager")
    config, counts = model.config, []

    def record(moe: torch.nn.Module, inputs: tuple[torch.Tensor, ...]) -> None:
        picks = (inputs[0][0] @ next(moe.router.parameters()).T).topk(config.num_experts_per_tok).indices
        counts.append(picks.flatten().bincount(minlength=config.num_local_experts))

    def tokens(text: str) -> torch.Tensor:
        return tokenizer(" ".join(text.split()), return_tensors="pt").input_ids

    def load(passages: list[torch.Tensor]) -> np.ndarray:
        counts.clear()
        for passage in passages:
            model(passage[:, :TOKENS], use_cache=False)
        return torch.stack(counts).unflatten(0, (len(passages), -1)).numpy().astype(np.uint16)

    for layer in model.layers:
        layer.block_sparse_moe.register_forward_pre_hook(record)
    texts = {
        "planned": [tokens(topics[topic]) for topic in TOPICS],
        "measured": [tokens(topics[topic]) for topic in OTHER_TOPICS],
        "unlike": tokens(Path(hf_hub_download(MODEL, "README.md")).read_text()).split(TOKENS, dim=1)[:CARD_PASSAGES],
    }
    np.savez_compressed(Path(__file__).with_suffix(".npz"), **{name: load(text) for name, text in texts.items()})


if __name__ == "__main__":
    main()
