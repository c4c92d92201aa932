"""A layer passes no gradients on, so it refuses a callable whose result would need them."""

import dataclasses
from collections.abc import Callable
from typing import TypeVar

import torch

from ep_comm.data.batch import Batch, with_fields
from ep_comm.data.errors import ArgumentError

_Input = TypeVar("_Input", Batch, torch.Tensor)


def refusal(what: str) -> ArgumentError:
    return ArgumentError(
        f"{what} requires grad, but ep_comm is for inference only; "
        "call the layer under torch.no_grad() or torch.inference_mode()"
    )


def _detached(given: _Input) -> _Input:
    """Or writing to them would tie a transport's own buffers into the graph for good."""
    if not isinstance(given, Batch):
        return given.detach()
    activations = dataclasses.replace(given.activations, values=given.activations.values.detach())
    return with_fields(given, activations=activations, expert_output=given.expert_output.detach())


def call_in_grad_mode(function: Callable[[_Input], torch.Tensor], given: _Input, whose: str) -> torch.Tensor:
    """Only running it shows what it has closed over."""
    # Leaving inference mode also brings autograd back inside a custom operator.
    with torch.inference_mode(False), torch.enable_grad():
        result = function(_detached(given))
    if getattr(result, "requires_grad", False):
        raise refusal(f"the result of {whose}")
    return result
