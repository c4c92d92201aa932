"""What runs a layer's routed experts, and the runner that takes any experts across ranks."""

import contextlib
import dataclasses
from collections.abc import Callable, Hashable
from typing import Protocol

import torch

from ep_comm.comm.gradients import WithGradients
from ep_comm.comm.link import Link
from ep_comm.comm.planning import Caller, Options, Request
from ep_comm.data.batch import Batch
from ep_comm.data.placement import Placement
from ep_comm.data.quantized import GlobalScale
from ep_comm.protocol.step import Tag, check_tensor
from ep_kernels.numerics.encoding import PLAIN_ELEMENTS

AnyExperts = Callable[[Batch], torch.Tensor]
SharedExpert = Callable[[torch.Tensor], torch.Tensor]
Results = tuple[torch.Tensor, torch.Tensor | None]
"""Of the routed experts, and of the shared one."""


class Runner(Protocol):
    def __call__(
        self,
        experts: AnyExperts,
        shared_expert: SharedExpert | None,
        x: torch.Tensor,
        ids: torch.Tensor,
        weights: torch.Tensor,
        max_tokens: int | None,
    ) -> Results: ...


def run_shared(shared_expert: SharedExpert, x: torch.Tensor, keeps_x: bool, width: int) -> torch.Tensor:
    """It may work in place, so it gets a copy if the layer `keeps_x` for later."""
    shared = shared_expert(x.clone() if keeps_x else x)
    check_tensor("the shared expert's result", shared, (len(x), width), tuple(PLAIN_ELEMENTS), x.device)
    return shared


@dataclasses.dataclass(eq=False, slots=True)
class SplitRunner:
    """`prepare`, any experts, `finalize`."""

    link: Link
    calls: Link | WithGradients
    """The link itself, unless the step takes part in autograd."""
    options: Options
    tag: Tag
    global_scale: GlobalScale
    placement: Placement
    caller: Caller
    keeps_x: bool
    shown: tuple[Hashable, object]
    """The layer and its experts, for observers."""

    def __call__(
        self,
        experts: AnyExperts,
        shared_expert: SharedExpert | None,
        x: torch.Tensor,
        ids: torch.Tensor,
        weights: torch.Tensor,
        max_tokens: int | None,
    ) -> Results:
        batch, shared = self.dispatch(shared_expert, x, ids, weights, self.options, max_tokens)
        try:
            return self.calls.finalize(experts(batch), batch), shared
        except BaseException as error:
            self.link.give_up(batch, "experts", error)
            raise

    def request(
        self, x: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor, options: Options, max_tokens: int | None
    ) -> Request:
        """For the next step, which the observers are told is this layer's."""
        for observer in self.link.observers:
            observer.serving(self.link, *self.shown)
        return Request(
            x, ids, weights, options, max_tokens, self.tag, self.global_scale, None, self.placement, self.caller
        )

    def dispatch(
        self,
        shared_expert: SharedExpert | None,
        x: torch.Tensor,
        ids: torch.Tensor,
        weights: torch.Tensor,
        options: Options,
        max_tokens: int | None,
    ) -> tuple[Batch, torch.Tensor | None]:
        """The shared expert runs while the tokens travel."""
        link = self.link
        request = self.request(x, ids, weights, options, max_tokens)
        if shared_expert is None:
            return self.calls.prepare(request), None
        if link.config.exchange_multiprocessors and self.calls is link:
            return self._dispatch_beside(shared_expert, request)
        pending = self.calls.prepare_async(request)
        try:
            keeps_x = self.keeps_x or link.transport.reads_inputs_until_wait
            shared = run_shared(shared_expert, x, keeps_x, link.config.output_size)
        except BaseException as error:
            link.give_up(pending.wait(), "shared expert", error)
            raise
        return pending.wait(), shared

    def _dispatch_beside(self, shared_expert: SharedExpert, request: Request) -> tuple[Batch, torch.Tensor]:
        """A dispatch on a budget leaves room for the shared expert, so the two run on different streams."""
        link, side = self.link, self.link.side_streams.of_current()
        with contextlib.ExitStack() as stack:
            stack.callback(side.join)
            with side.fork():
                batch = link.prepare(request)
            try:
                return batch, run_shared(shared_expert, request.x, True, link.config.output_size)
            except BaseException as error:
                stack.close()
                link.give_up(batch, "shared expert", error)
                raise
