"""The tokens that verify sends: where they come from, and how they are dealt to the ranks."""

import dataclasses
import itertools
from pathlib import Path

import safetensors
import safetensors.torch
import torch

from ep_comm.data.errors import ArgumentError
from ep_comm.data.model.model_config import ModelShape
from ep_comm.data.quantized import describe
from ep_kernels.numerics.encoding import PLAIN_ELEMENTS
from ep_kernels.numerics.sizes import ceil_div

_NAMES = ("x", "topk_ids", "topk_weights")


@dataclasses.dataclass(frozen=True)
class Tokens:
    x: torch.Tensor
    topk_ids: torch.Tensor
    topk_weights: torch.Tensor

    def __len__(self) -> int:
        return len(self.x)

    def __getitem__(self, rows: slice | torch.Tensor) -> "Tokens":
        return Tokens(self.x[rows], self.topk_ids[rows], self.topk_weights[rows])

    def to(self, device: torch.device) -> "Tokens":
        return Tokens(self.x.to(device), self.topk_ids.to(device), self.topk_weights.to(device))

    def encode(self) -> bytes:
        return safetensors.torch.save({name: getattr(self, name).contiguous() for name in _NAMES})


def load_tokens(path: Path, shape: ModelShape | None) -> Tokens:
    """Read what `Tokens.encode` gave, and check it against the layer's `shape` if that is known."""
    try:
        tensors = safetensors.torch.load_file(path)
    except (OSError, safetensors.SafetensorError) as error:
        raise ArgumentError(f"{path} can't be read as safetensors: {error}") from None
    if missing := [name for name in _NAMES if name not in tensors]:
        raise ArgumentError(f"{path} has no tensor {missing[0]}; it must hold {', '.join(_NAMES)}")
    x, ids, weights = (tensors[name] for name in _NAMES)
    if x.dim() != 2 or not x.numel() or x.dtype not in PLAIN_ELEMENTS:
        raise ArgumentError(f"{path}: x must be [tokens, hidden] in bf16, fp16 or fp32, not {describe(x)}")
    if ids.dim() != 2 or len(ids) != len(x) or not ids.numel() or ids.dtype not in (torch.int32, torch.int64):
        raise ArgumentError(f"{path}: topk_ids must be [{len(x)}, top_k] in int32 or int64, not {describe(ids)}")
    if weights.shape != ids.shape or weights.dtype not in PLAIN_ELEMENTS:
        raise ArgumentError(f"{path}: topk_weights must be {list(ids.shape)} floats, not {describe(weights)}")
    if shape is not None:
        if (x.shape[1], ids.shape[1]) != (shape.hidden_size, shape.top_k):
            raise ArgumentError(
                f"{path} has hidden size {x.shape[1]} and top-{ids.shape[1]} routing, "
                f"but the layer has {shape.hidden_size} and top-{shape.top_k}"
            )
        if len(bad := ids[(ids < -1) | (ids >= shape.num_experts)]):
            raise ArgumentError(f"{path}: topk_ids holds {bad[0]}, but the layer has {shape.num_experts} experts")
        x = x.to(shape.dtype)
    if not (x.isfinite().all() and weights[ids >= 0].isfinite().all()):
        raise ArgumentError(f"{path} holds a NaN or an infinity, against which no output can be checked")
    if ids.max() < 0:
        raise ArgumentError(f"{path}: topk_ids is all padding, so there is nothing to check")
    return Tokens(x, ids, weights.float())


def random_tokens(shape: ModelShape, count: int, seed: int) -> Tokens:
    """Rows and blocks differ in size, so that a scale in the wrong place is a wrong scale."""
    generator = torch.Generator().manual_seed(seed * 8192)
    hidden = shape.hidden_size
    rows = torch.exp2(2 * torch.rand(count, 1, generator=generator) - 0.5)
    blocks = torch.exp2(2 * torch.rand(count, ceil_div(hidden, 16), generator=generator) - 1)
    x = torch.randn(count, hidden, generator=generator) * rows * blocks.repeat_interleave(16, dim=1)[:, :hidden]
    ids = torch.rand(count, shape.num_experts, generator=generator).topk(shape.top_k).indices
    weights = 0.25 + torch.rand(count, shape.top_k, generator=generator)
    return Tokens(x.to(shape.dtype), ids, weights / weights.sum(dim=1, keepdim=True))


@dataclasses.dataclass(frozen=True)
class Step:
    """One call of the layer. Rank r passes `counts[r]` tokens, which follow those of rank r - 1."""

    start: int
    counts: tuple[int, ...]
    max_tokens: int | None
    only_on: str | None = None
    """A transport."""

    def first(self, rank: int) -> int:
        return self.start + sum(self.counts[:rank])

    def rows(self, rank: int) -> slice:
        return slice(self.first(rank), self.first(rank + 1))


def uneven_counts(most: int, ranks: int) -> tuple[int, ...]:
    """From `most` on the first rank down to just over half of it on the last."""
    return tuple(ceil_div(most * (2 * ranks - rank), 2 * ranks) for rank in range(ranks))


def most_tokens_to_cover(total: int, ranks: int) -> int:
    return next(most for most in itertools.count(ceil_div(total, ranks)) if sum(uneven_counts(most, ranks)) >= total)


def deal(pool: Tokens, most: int, ranks: int) -> tuple[Tokens, list[Step]]:
    """A full step of the pool's tokens as they are, then a short one with padding, in which rank 0 has no token.

    The short step comes second, so that it meets whatever the full one left in the buffers. `one_sided` has
    another protocol for the smallest steps, so it gets a third, of one token a rank.
    """
    full = Step(0, uneven_counts(most, ranks), None)
    few = tuple(min(most, 11 + rank % 4) if rank or ranks == 1 else 0 for rank in range(ranks))
    short = Step(sum(full.counts), few, max(few))
    small = Step(short.first(ranks), (1,) * ranks, 1, "one_sided")
    tokens = pool[torch.arange(small.first(ranks)) % len(pool)]
    ids = tokens.topk_ids[short.start : small.start]
    ids[1::3, 0] = -1
    ids[2::5] = -1
    # A layer that multiplies a padded pick's weight by zero, instead of leaving it out, then fails.
    tokens.topk_weights[tokens.topk_ids < 0] = torch.nan
    return tokens, [full, short, small]
