"""`load_without_experts`: everything else of a model, from only the files that hold it."""

import os
from typing import Any

import torch

from ep_comm.checkpoints.dense import read_dense
from ep_comm.checkpoints.loader import Checkpoint
from ep_comm.data.errors import CheckpointError
from ep_comm.data.model.folder import HUB_OPTIONS, Folder
from ep_comm.integrations.transformers._families import recognize
from ep_comm.integrations.transformers._library import import_transformers

_AUTO_CLASSES = {
    "AutoModelForCausalLM": "MODEL_FOR_CAUSAL_LM_MAPPING",
    "AutoModelForImageTextToText": "MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING",
    "AutoModelForMultimodalLM": "MODEL_FOR_MULTIMODAL_LM_MAPPING",
    "AutoModelForTokenClassification": "MODEL_FOR_TOKEN_CLASSIFICATION_MAPPING",
}


def load_without_experts(checkpoint: str | os.PathLike[str], *, auto_class: Any = None, **options: Any) -> Any:
    """`auto_class.from_pretrained(checkpoint, **options)`, but the routed experts are never read.

    Pass the result to `expert_parallel` with the same `checkpoint`. Other quantized layers become floats.
    `auto_class` is `AutoModelForCausalLM` where that knows the model, and else the one for images and text.
    """
    transformers = import_transformers()
    folder = Folder(checkpoint, **{name: options.pop(name) for name in HUB_OPTIONS if name in options})
    stored = Checkpoint(folder)
    trust = {name: options.pop(name) for name in ["trust_remote_code"] if name in options}
    source, hub = folder.for_transformers()
    config = options.pop("config", None) or transformers.AutoConfig.from_pretrained(source, **hub, **trust)
    for settings in (config, config.get_text_config()):
        vars(settings).pop("quantization_config", None)
    with torch.device("meta"):
        skeleton = (auto_class or _auto_class(config)).from_config(config, **trust)
    dtype = options.get("dtype") or options.get("torch_dtype")
    dtype = getattr(torch, dtype, None) if isinstance(dtype, str) else dtype
    dtype = dtype if isinstance(dtype, torch.dtype) else stored.config.dtype or torch.bfloat16
    tensors = read_dense(stored, {name: tensor.shape for name, tensor in skeleton.state_dict().items()}, dtype)
    model, report = _from_tensors(skeleton, tensors, options)
    # An unread scale beside a weight that was read means that the weight is quantized, and is now wrong.
    owners = {name.removesuffix(".weight") for name in model.state_dict()}
    unread = [name for name in report["unexpected_keys"] if name.rpartition(".")[0] in owners]
    if wrong := sorted([*model.state_dict().keys() & report["missing_keys"], *unread]):
        raise CheckpointError(
            f"{checkpoint}: {len(wrong)} tensors outside the routed experts are missing, or quantized in an unknown "
            f"way, such as {wrong[0]}; load this model with from_pretrained instead"
        )
    generation = folder.find("generation_config.json", optional=True)
    if generation and model.can_generate() and "generation_config" not in options:
        model.generation_config = type(model.generation_config).from_pretrained(generation.parent)
    model.name_or_path = model.config.name_or_path = os.fspath(checkpoint)
    return model


def _from_tensors(skeleton: Any, tensors: dict[str, torch.Tensor], options: dict[str, Any]) -> tuple[Any, Any]:
    """While it loads, each stack of experts is a parameter that holds none, since a model may tie two of them."""
    logging = import_transformers().logging

    def on_registration(parent: torch.nn.Module, name: str, module: torch.nn.Module | None) -> None:
        if module is not None and (experts := recognize(name, module)):
            for role, path in experts.paths.items():
                if role != "gain":  # it is among the tensors that were read
                    setattr(*experts.owner(path), torch.nn.Parameter(experts.parameter(role)[:0].clone()))

    verbosity = logging.get_verbosity()
    # Its report would list the experts as missing. What else it would list is checked by the caller.
    logging.set_verbosity_error()
    try:
        with torch.nn.modules.module.register_module_module_registration_hook(on_registration):
            model, report = type(skeleton).from_pretrained(
                None, config=skeleton.config, state_dict=tensors, output_loading_info=True, **options
            )
    finally:
        logging.set_verbosity(verbosity)
    for name, module in model.named_modules():
        if experts := recognize(name, module):
            experts.drop_weights()
            for path in experts.paths.values():
                setattr(*experts.owner(path), skeleton.get_parameter(f"{name}.{path}").detach())
    return model, report


def _auto_class(config: Any) -> Any:
    transformers = import_transformers()
    knowing = (name for name, mapping in _AUTO_CLASSES.items() if type(config) in getattr(transformers, mapping))
    return getattr(transformers, next(knowing, "AutoModelForCausalLM"))
