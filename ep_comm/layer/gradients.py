"""Whether gradients pass through a layer. One that passes none refuses whatever would need them."""

import dataclasses
import functools
from collections.abc import Callable
from typing import TypeVar

import torch

from ep_comm.comm import gradients
from ep_comm.data.batch import Batch
from ep_comm.data.config import Config
from ep_comm.data.errors import ArgumentError
from ep_comm.experts import Experts
from ep_comm.layer.local_runner import LocalRunner
from ep_comm.layer.parts import PartsRunner
from ep_comm.layer.runners import AnyExperts, Runner, SharedExpert, SplitRunner

_Input = TypeVar("_Input", Batch, torch.Tensor)


COMPILED = "a compiled layer passes gradients only if x or topk_weights requires grad"


def obstacle(config: Config | None, experts: object, format: str, tp_size: int) -> str | None:
    """Why no gradient can pass through such a layer, if none can."""
    if isinstance(experts, Experts):
        return "ep_comm.Experts is for inference only"
    if tp_size > 1:
        return "a layer with a tp_group is for inference only"
    return gradients.obstacle(config, format)


def refusal(what: str, reason: str) -> ArgumentError:
    return ArgumentError(f"{what} requires grad, but {reason}; {gradients.NO_GRAD}")


def training(runner: Runner, experts: object) -> Runner:
    """The runner for grad mode, of a layer with no obstacle."""
    if isinstance(runner, LocalRunner):
        return dataclasses.replace(runner, keeps_x=True)
    if isinstance(runner, PartsRunner):
        runner = runner.split
    assert isinstance(runner, SplitRunner)
    parameters = experts.parameters() if isinstance(experts, torch.nn.Module) else ()
    trained = next((parameter for parameter in parameters if parameter.requires_grad), None)
    return dataclasses.replace(runner, calls=gradients.WithGradients(runner.link, trained), keeps_x=True)


def _detached(given: _Input) -> _Input:
    """Or writing to them would tie a transport's own buffers into the graph for good."""
    if not isinstance(given, Batch):
        return given.detach()
    activations = dataclasses.replace(given.activations, values=given.activations.values.detach())
    return dataclasses.replace(given, activations=activations, expert_output=given.expert_output.detach())


def _call_in_grad_mode(
    function: Callable[[_Input], torch.Tensor], given: _Input, whose: str, reason: str
) -> torch.Tensor:
    """Only running it shows what it has closed over."""
    # Leaving inference mode also brings autograd back inside a custom operator.
    with torch.inference_mode(False), torch.enable_grad():
        result = function(_detached(given))
    if getattr(result, "requires_grad", False):
        raise refusal(f"the result of {whose}", reason)
    return result


def watched(experts: AnyExperts, shared: SharedExpert | None, reason: str) -> tuple[AnyExperts, SharedExpert | None]:
    if type(experts) is not Experts:
        experts = functools.partial(_call_in_grad_mode, experts, whose="the experts", reason=reason)
    if shared is not None:
        shared = functools.partial(_call_in_grad_mode, shared, whose="the shared expert", reason=reason)
    return experts, shared
