"""The ways to run a layer's routed experts across ranks. `LocalRunner` is the way with no communicator."""

import dataclasses
import numbers
import weakref
from collections.abc import Callable, Hashable
from typing import Protocol

import torch

from ep_comm.comm.gradients import WithGradients
from ep_comm.comm.link import Link
from ep_comm.comm.planning import Caller, Options, Request
from ep_comm.data.batch import Batch
from ep_comm.data.placement import Placement
from ep_comm.data.quantized import GlobalScale, Quantized
from ep_comm.experts import Experts
from ep_comm.protocol.step import Tag, check_tensor
from ep_kernels.numerics.encoding import PLAIN_ELEMENTS

_INTEGERS = int, numbers.Integral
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
        for observer in link.observers:
            observer.serving(link, *self.shown)
        layers_own = self.tag, self.global_scale, None, self.placement, self.caller
        request = Request(x, ids, weights, options, max_tokens, *layers_own)
        if shared_expert is None:
            return self.calls.prepare(request), None
        pending = self.calls.prepare_async(request)
        try:
            keeps_x = self.keeps_x or link.transport.reads_inputs_until_wait
            shared = run_shared(shared_expert, x, keeps_x, link.config.output_size)
        except BaseException as error:
            link.give_up(pending.wait(), "shared expert", error)
            raise
        return pending.wait(), shared


class FusedRunner:
    """A decode step in four launches: a dispatch that lists the picks by slot, two GEMMs, and a return that adds them.

    It leaves longer steps to `split`.
    """

    def __init__(self, split: SplitRunner, experts: Experts, most_tokens: int) -> None:
        self._split, self._link, self._experts, self._most_tokens = split, split.link, experts.link, most_tokens
        self._listing_options = split.options._replace(lists_picks=True)
        # A transport hands out the same `activations` for as long as the batch is the same memory.
        self._gemms: weakref.WeakKeyDictionary[Quantized, tuple[Callable[[], torch.Tensor], bool]]
        self._gemms = weakref.WeakKeyDictionary()

    def __call__(
        self,
        experts: AnyExperts,
        shared_expert: SharedExpert | None,
        x: torch.Tensor,
        ids: torch.Tensor,
        weights: torch.Tensor,
        max_tokens: int | None,
    ) -> Results:
        link = self._link
        most = link.config.max_tokens_per_rank if max_tokens is None else max_tokens
        if not (isinstance(most, _INTEGERS) and 0 < most <= self._most_tokens):
            return self._split(experts, shared_expert, x, ids, weights, max_tokens)
        batch, shared = self._split.dispatch(shared_expert, x, ids, weights, self._listing_options, max_tokens)
        try:
            self._experts.follow(batch)
            # Observers read `batch.expert_output`, which only the sum writes.
            if link.observers and any(getattr(observer, "reads_partials", True) for observer in link.observers):
                gemms, are_weighted = self._experts.plan_listed(batch, also_sum=True)
            elif planned := self._gemms.get(batch.activations):
                gemms, are_weighted = planned
            else:
                gemms, are_weighted = self._gemms[batch.activations] = self._experts.plan_listed(batch, also_sum=False)
            return link.finalize(gemms(), batch, None, are_weighted), shared
        except BaseException as error:
            link.give_up(batch, "experts", error)
            raise


def across_ranks(split: SplitRunner, experts: AnyExperts) -> Runner:
    """The fastest runner for a layer that `split` could run."""
    # A subclass may have a call of its own.
    if type(experts) is Experts and split.options.layout == "rows":
        most_tokens = split.link.transport.most_listed_tokens(len(experts.expert_ids))
        if most_tokens and experts.link.takes_lists(split.link.config.output_size):
            return FusedRunner(split, experts, most_tokens)
    return split
