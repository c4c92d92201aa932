"""A layer passes no gradients on, so it refuses a callable whose result would need them."""

import dataclasses
import functools
from collections.abc import Callable
from typing import TypeVar

import torch

from ep_comm.data.batch import Batch
from ep_comm.data.errors import ArgumentError
from ep_comm.experts import Experts
from ep_comm.layer.runners import AnyExperts, SharedExpert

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
    return dataclasses.replace(given, activations=activations, expert_output=given.expert_output.detach())


def _call_in_grad_mode(function: Callable[[_Input], torch.Tensor], given: _Input, whose: str) -> torch.Tensor:
    """Only running it shows what it has closed over."""
    # Leaving inference mode also brings autograd back inside a custom operator.
    with torch.inference_mode(False), torch.enable_grad():
        result = function(_detached(given))
    if getattr(result, "requires_grad", False):
        raise refusal(f"the result of {whose}")
    return result


def watched(experts: AnyExperts, shared: SharedExpert | None) -> tuple[AnyExperts, SharedExpert | None]:
    if type(experts) is not Experts:
        experts = functools.partial(_call_in_grad_mode, experts, whose="the experts")
    if shared is not None:
        shared = functools.partial(_call_in_grad_mode, shared, whose="the shared expert")
    return experts, shared
