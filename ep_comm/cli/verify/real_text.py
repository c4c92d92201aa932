"""What a model's experts receive on real text. Needs transformers."""

import io
import json
from pathlib import Path
from typing import Any

import torch

from ep_comm.cli.verify.tokens import Tokens
from ep_comm.data.errors import ArgumentError, CheckpointError, UnavailableError

# Abraham Lincoln, the Gettysburg Address, 1863. Public domain.
DEFAULT_TEXT = (
    "Four score and seven years ago our fathers brought forth on this continent, a new nation, conceived in Liberty, "
    "and dedicated to the proposition that all men are created equal.\n\n"
    "Now we are engaged in a great civil war, testing whether that nation, or any nation so conceived and so "
    "dedicated, can long endure. We are met on a great battle-field of that war. We have come to dedicate a portion "
    "of that field, as a final resting place for those who here gave their lives that that nation might live. It is "
    "altogether fitting and proper that we should do this.\n\n"
    "But, in a larger sense, we can not dedicate, we can not consecrate, we can not hallow this ground. The brave "
    "men, living and dead, who struggled here, have consecrated it, far above our poor power to add or detract. The "
    "world will little note, nor long remember what we say here, but it can never forget what they did here. It is "
    "for us the living, rather, to be dedicated here to the unfinished work which they who fought here have thus far "
    "so nobly advanced."
)
_MOST_TEXT_BYTES = 2**22
_ADVICE = "pass the layer's activations and routing with --inputs instead"


def read_text(path: Path | None) -> str:
    """The same text, whatever byte order mark and line ends the file has."""
    if path is None:
        return DEFAULT_TEXT
    try:
        with path.open("rb") as file:
            content = file.read(_MOST_TEXT_BYTES + 1)
        if len(content) > _MOST_TEXT_BYTES:
            raise ArgumentError(f"{path} has more than the {_MOST_TEXT_BYTES:,} bytes of text that a run can take")
        text = io.TextIOWrapper(io.BytesIO(content), json.detect_encoding(content)).read()
    except (OSError, UnicodeError) as error:
        raise ArgumentError(f"{path} can't be read as UTF-8 text: {error}") from None
    if not text:
        raise ArgumentError(f"{path} is empty")
    return text


class _Captured(Exception):
    """Ends the forward pass at the experts, with their arguments."""


def capture_tokens(model: str, layer: int, text: str, dtype: torch.dtype) -> Tokens:
    """Run the model on the CPU, as far as the experts of `layer`. Later layers aren't loaded."""
    try:
        import transformers
    except ImportError as error:
        raise UnavailableError(
            f"running a model on text needs transformers: install ep-comm with its 'transformers' extra, or {_ADVICE}"
        ) from error
    # It would list every tensor of the later layers as unexpected.
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    try:
        input_ids = transformers.AutoTokenizer.from_pretrained(model)(text, return_tensors="pt").input_ids
        config = transformers.AutoConfig.from_pretrained(model)
        config.get_text_config().num_hidden_layers = layer + 1
        network, loading = transformers.AutoModel.from_pretrained(
            model, config=config, dtype=dtype, use_safetensors=True, output_loading_info=True
        )
    except (OSError, ValueError, ImportError, RuntimeError) as error:
        reason = str(error).strip().partition("\n")[0]
        raise CheckpointError(f"transformers can't load {model} ({reason}); {_ADVICE}") from error
    # transformers fills in what a checkpoint lacks at random.
    if missing := sorted(loading["missing_keys"]):
        raise CheckpointError(f"{model} lacks {missing[0]}, so it can't be run on text; {_ADVICE}")
    if not input_ids.numel():
        raise ArgumentError(f"the tokenizer of {model} finds no token in the text")

    def capture(module: torch.nn.Module, args: tuple[Any, ...], keywords: dict[str, Any]) -> None:
        raise _Captured(*args, *keywords.values())

    for name, module in network.named_modules():
        if f".layers.{layer}." in f".{name}" and name.endswith(".experts"):
            module.register_forward_pre_hook(capture, with_kwargs=True)
    try:
        with torch.no_grad():
            network(input_ids=input_ids, use_cache=False)
    except _Captured as captured:
        match captured.args:
            case (torch.Tensor() as x, torch.Tensor() as ids, torch.Tensor() as weights) if ids.shape == weights.shape:
                return Tokens(x.flatten(0, -2).to(dtype), ids.flatten(0, -2), weights.flatten(0, -2).float())
    raise CheckpointError(f"layer {layer} of {model} calls no experts with (x, ids, weights); {_ADVICE}")
