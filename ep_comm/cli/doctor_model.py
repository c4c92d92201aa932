"""`ep-comm doctor --model`: whether a checkpoint loads, in which formats, and how much memory a rank needs."""

import functools
import itertools
import math
from typing import Annotated, Any

import torch
import typer
from rich.console import Console
from rich.filesize import decimal

from ep_comm.checkpoints.dense import dense_bytes
from ep_comm.checkpoints.loader import Checkpoint
from ep_comm.checkpoints.names import layers_with_experts
from ep_comm.checkpoints.survey import LayerSurvey, Survey
from ep_comm.cli.launching import Report
from ep_comm.data import placement
from ep_comm.data.config import TRANSPORTS, Config, check_ranks
from ep_comm.data.errors import ArgumentError, CheckpointError
from ep_comm.data.model.folder import Folder
from ep_comm.data.model.model_config import ModelConfig
from ep_comm.data.printable import printable

ModelOption = Annotated[
    str | None, typer.Option(help="Instead, check a folder or hub id for --ranks ranks, from its config and headers.")
]
RevisionOption = Annotated[str | None, typer.Option(help="With --model: its branch, tag or commit on the hub.")]
TpOption = Annotated[int, typer.Option(help="With --model: how many of the ranks split each expert.")]
MaxTokensOption = Annotated[int, typer.Option(help="With --model: the communicator's capacity for each rank.")]


def examine_model(model: str, revision: str | None, ranks: int, tp: int, max_tokens: int) -> Report:
    check_ranks(ranks)
    if tp < 1 or ranks % tp:
        raise ArgumentError(f"--tp must be at least 1 and divide the {ranks} ranks, not {tp}")
    Config(1, 1, 1, max_tokens)  # refuses a bad --max-tokens before any file is read
    folder = Folder(model, revision=revision)
    ModelConfig(folder)  # a model that can't be found is no finding about it
    found: dict[str, Any] = {"model": model, "ranks": ranks, "tp": tp, "problems": []}
    try:
        _examine(Checkpoint(folder, headers_only=True), found, max_tokens)
    except CheckpointError as error:
        found["problems"].append(str(error))
    found["problems"] = list(dict.fromkeys(found["problems"]))
    found["loads"] = not found["problems"]
    return Report(found["loads"], found, functools.partial(_show, found))


def _examine(checkpoint: Checkpoint, found: dict[str, Any], max_tokens: int) -> None:
    stored, ranks, tp = checkpoint.config, found["ranks"], found["tp"]
    survey, layers = Survey(checkpoint, tp), dict[int, LayerSurvey]()
    for layer in layers_with_experts(checkpoint.store, stored) or [0]:
        try:
            layers[layer] = survey.layer(layer)
        except CheckpointError as error:
            found["problems"].append(str(error))
    found["layers"] = [
        {"layers": list(alike), "weights": weights, "format": format}
        for (weights, format), alike in itertools.groupby(layers, lambda n: (layers[n].weights, layers[n].format))
    ]
    if found["problems"]:
        return
    experts, dtype = max(len(layer.expert_bytes) for layer in layers.values()), stored.dtype or torch.bfloat16
    config = Config(stored.hidden_size, experts, stored.top_k(), max_tokens, dtype)
    found["shape"] = {name: getattr(config, name) for name in ("hidden_size", "num_experts", "top_k")}
    found["shape"] |= {"zero_experts": stored.zero_experts, "dtype": str(dtype).removeprefix("torch.")}
    drafts = {number: layers.pop(number) for number in list(layers) if number >= (stored.num_layers or math.inf)}
    # A token's experts are on `ranks / tp` ranks.
    memories = {name: config.memory(name, ranks // tp).worst for name in TRANSPORTS}
    memory = {
        "experts_bytes": _busiest(list(layers.values()), ranks // tp, tp),
        "draft_experts_bytes": _busiest(list(drafts.values()), ranks // tp, tp),
        "other_weights_bytes": dense_bytes(checkpoint, dtype),
        "max_tokens_per_rank": max_tokens,
        "communicator_bytes": memories,
    }
    total = memory["experts_bytes"] + memory["other_weights_bytes"] + memories["one_sided"]  # type: ignore[operator]
    found["memory"] = memory | {"total_bytes": total}


def _busiest(layers: list[LayerSurvey], sets: int, tp: int) -> int:
    held = dict.fromkeys(itertools.product(range(sets), range(tp)), 0)
    for layer in layers:
        table = placement.resolve(None, len(layer.expert_bytes), sets)
        for row, shard in held:
            held[row, shard] += sum(layer.expert_bytes[expert][shard] for expert in table[row])
    return max(held.values())


def _show(found: dict[str, Any], console: Console) -> None:
    say = functools.partial(console.print, soft_wrap=True)
    if found["loads"]:
        shape = found["shape"]
        say(f"{printable(found['model'])} loads, as far as its config and headers show.", style="green")
        say(
            f"  {shape['num_experts']} experts, top-{shape['top_k']}, "
            f"hidden size {shape['hidden_size']}, {shape['dtype']}"
        )
    else:
        say(f"{printable(found['model'])} does not load.", style="red")
    for problem in found["problems"][:5]:
        say(f"  {problem}")
    if len(found["problems"]) > 5:
        say(f"  and {len(found['problems']) - 5} more, which --json lists")
    for group in found.get("layers", []):
        first, last, count = group["layers"][0], group["layers"][-1], len(group["layers"])
        which = f"layer {first}" if count == 1 else f"{count} layers from {first} to {last}"
        weights = "; ".join(f"{experts} in {kind}" for kind, experts in group["weights"].items())
        say(f"  {which}: experts: {weights}; activation format: {group['format']}")
    if not found["loads"]:
        return
    memory = found["memory"]
    say(
        f"\nMemory of the busiest of {found['ranks']} ranks, at EP {found['ranks'] // found['tp']} and TP {found['tp']}"
    )
    say(f"  routed experts  {decimal(memory['experts_bytes']):>10}")
    say(f"  other weights   {decimal(memory['other_weights_bytes']):>10}  whole on every rank, as floats")
    transport = f"one_sided, for {memory['max_tokens_per_rank']} tokens a rank"
    say(f"  communicator    {decimal(memory['communicator_bytes']['one_sided']):>10}  {transport}")
    say(f"  total           {decimal(memory['total_bytes']):>10}  without the KV cache and activations")
    if memory["draft_experts_bytes"]:
        say(f"  The draft head's experts would add {decimal(memory['draft_experts_bytes'])}.")
