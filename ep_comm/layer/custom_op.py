"""A layer's whole step as one custom operator, which torch.compile leaves opaque."""

import itertools
import weakref
from collections.abc import Callable

import torch

_steps: dict[int, weakref.WeakMethod] = {}
_keys = itertools.count()
# Every call claims to write this. Ranks must make the same calls in the same order, so the compiler
# may not reorder two of them, or drop one whose result is unused or empty.
with torch.inference_mode(False):
    _ORDER = torch.zeros(1, device="cpu")


@torch.inference_mode(False)
def register(step: Callable[..., torch.Tensor]) -> torch.Tensor:
    """A handle to the bound method `step`. It is a tensor because an int would be compiled in, once for each layer."""
    key, steps = next(_keys), _steps
    steps[key] = weakref.WeakMethod(step, lambda _: steps.pop(key))
    return torch.tensor([key], device="cpu")


# One compiled graph serves many layers, so the compiler's own CUDA graphs must not record this call.
@torch.library.custom_op("ep_comm::moe", mutates_args=["order"], tags=(torch.Tag.cudagraph_unsafe,))
def _moe(
    x: torch.Tensor,
    topk_ids: torch.Tensor,
    topk_weights: torch.Tensor,
    handle: torch.Tensor,
    order: torch.Tensor,
    max_tokens: int | None,
    wants_grad: bool,
    in_grad_mode: bool,
    output_size: int | None,
) -> torch.Tensor:
    step = _steps[int(handle)]()
    assert step is not None
    return step(x, topk_ids, topk_weights, max_tokens, wants_grad, in_grad_mode)


@_moe.register_fake
def _result_like(
    x: torch.Tensor,
    topk_ids: torch.Tensor,
    topk_weights: torch.Tensor,
    handle: torch.Tensor,
    order: torch.Tensor,
    max_tokens: int | None,
    wants_grad: bool,
    in_grad_mode: bool,
    output_size: int | None,
) -> torch.Tensor:
    return x.new_empty(x.shape if output_size is None else (*x.shape[:-1], output_size))


def call(
    handle: torch.Tensor,
    x: torch.Tensor,
    topk_ids: torch.Tensor,
    topk_weights: torch.Tensor,
    max_tokens: int | None,
    wants_grad: bool,
    in_grad_mode: bool,
    output_size: int | None,
) -> torch.Tensor:
    """Inputs are detached and refused when the graph runs, where the error is ours and the peers can be told."""
    inputs = x.detach(), topk_ids, topk_weights.detach()
    return _moe(*inputs, handle, _ORDER, max_tokens, wants_grad, in_grad_mode, output_size)
