"""What every contender of the experts benchmark is given, and what it hands back."""

import dataclasses
from collections.abc import Callable
from typing import Any, Protocol

import torch

from benchmarks.random_experts import GPT_OSS, WEIGHT_FORMATS, random_weights
from ep_comm import Batch, quantize
from ep_comm.data.weights import Activation, ExpertWeights


@dataclasses.dataclass(frozen=True)
class Model:
    """Tokens pick among `experts`, and the rank being measured holds the first `local_experts` of them."""

    hidden: int
    intermediate: int
    experts: int
    local_experts: int
    top_k: int
    activation: Activation = Activation()
    bias: bool = False
    held_out: bool = False
    """Nothing is tuned on this shape, so it shows what a model that we have never seen gets."""


MODELS = {
    "qwen3-30b-a3b": Model(2048, 768, 128, 128, 8),
    "gpt-oss-20b": Model(2880, 2880, 32, 32, 4, GPT_OSS, bias=True),
    "deepseek-v3-ep8": Model(7168, 2048, 256, 32, 8),
    "mixtral-ep2": Model(4096, 14336, 8, 4, 2),
    "qwen3-235b-ep8": Model(4096, 1536, 128, 16, 8),
    "deepseek-v2.5-ep8": Model(5120, 1536, 160, 20, 6, held_out=True),
    "deepseek-v4-ep8": Model(4096, 2048, 256, 32, 6, Activation(limit=10.0), held_out=True),
}
ROUTINGS = {"uniform": 0.0, "skewed": 1.0}
"""The standard deviation of the logarithm of an expert's popularity."""


@dataclasses.dataclass(frozen=True, eq=False)
class Case:
    batch: Batch
    global_ids: torch.Tensor
    """int32 [tokens, top_k]: every pick, this rank's or not."""


@dataclasses.dataclass(frozen=True)
class Step:
    """`run` is what is timed. `finish` turns its result into [tokens, at least hidden], for the check."""

    run: Callable[[], torch.Tensor]
    finish: Callable[[torch.Tensor], torch.Tensor] = lambda output: output


class Contender(Protocol):
    """Built from a model and its weights, which it may repack in any way."""

    versions: dict[str, str]
    """The releases that it runs on, besides torch and Triton."""

    def steps(self, case: Case) -> dict[str, Step]:
        """The contender's ways to compute `case`, by name. The fastest one counts."""
        ...


def make_weights(model: Model, format: str, device: torch.device) -> ExpertWeights:
    kinds = {"bf16": "float", "mxfp4_mxfp8": dataclasses.replace(WEIGHT_FORMATS["mxfp4"], activations="mxfp8_swizzled")}
    weights = random_weights(
        kinds.get(format, format),
        model.local_experts,
        model.hidden,
        model.intermediate,
        device=device,
        activation=model.activation,
        bias=model.bias,
    )
    # Marlin has one NVFP4 global scale for gate and up together.
    return dataclasses.replace(weights, up=dataclasses.replace(weights.up, multiplier=weights.gate.multiplier))


def _popularity(model: Model, spread: float, on: dict[str, Any]) -> torch.Tensor:
    """Log-normal, and the same on every rank, so skew changes how this rank's picks spread but not their number."""
    own = (spread * torch.randn(model.local_experts, **on)).exp()
    return (own / own.mean()).repeat(model.experts // model.local_experts)


def make_cases(
    model: Model, weights: ExpertWeights, token_counts: tuple[int, ...], routing: str = "uniform"
) -> dict[int, Case]:
    """Each case is the start of the longest, so one reference serves them all."""
    on = {"generator": torch.Generator(weights.device).manual_seed(0), "device": weights.device}
    # Flipped, since the weights are drawn from the same seed, and a token would otherwise equal one of their rows.
    x = torch.randn(max(token_counts), model.hidden, dtype=weights.dtype, **on).flip(1)
    draws = torch.rand(len(x), model.experts, **on)
    # The largest of u^(1 / p) are a sample without replacement, in proportion to p.
    scores, ids = (draws ** (1 / _popularity(model, ROUTINGS[routing], on))).topk(model.top_k)
    ids = ids.int()
    local_ids = ids.masked_fill(ids >= model.local_experts, -1)
    shares = scores.softmax(dim=1).masked_fill(local_ids < 0, 0)
    source = torch.zeros(len(x), 2, dtype=torch.int32, device=x.device)
    source[:, 1] = torch.arange(len(x))

    def first(n: int) -> Case:
        activations = quantize(x[:n], weights.format)
        batch = Batch(activations, local_ids[:n], shares[:n], local_ids[:n], source[:n], torch.empty_like(x[:n]))
        return Case(batch, ids[:n])

    return {n: first(n) for n in token_counts}
