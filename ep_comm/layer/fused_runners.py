"""The runners that do a step of our own experts in fewer launches, and with less work on the host."""

import numbers
import weakref
from collections.abc import Callable
from typing import cast

import torch

from ep_comm.comm.link import Link
from ep_comm.data.quantized import Quantized
from ep_comm.data.route import Route
from ep_comm.experts import Experts
from ep_comm.experts.triton_backend import MOST_ROWS
from ep_comm.layer.runners import AnyExperts, Results, Runner, SharedExpert, SplitRunner, run_shared
from ep_comm.transports import OneSided
from ep_kernels.layer.launches import WholeLaunch
from ep_kernels.layer.lone_launch import LoneLaunches
from ep_kernels.layer.small_launch import SmallLaunches

_INTEGERS = int, numbers.Integral


def _is_read(link: Link) -> bool:
    return bool(link.observers) and any(getattr(observer, "reads_tensors", True) for observer in link.observers)


class FusedRunner:
    """Plans the experts' launches once for each batch's memory. It leaves the very longest steps to `split`.

    A step of up to `most_listed_tokens` is three launches: a dispatch that lists the picks by slot, the GEMMs, and a
    return that adds the picks. In a longer one the experts list them, and among several ranks also add them.
    """

    def __init__(self, split: SplitRunner, experts: Experts, most_listed_tokens: int) -> None:
        self._split, self._link, self._experts = split, split.link, experts.link
        self._most_listed_tokens, self._most_tokens = most_listed_tokens, MOST_ROWS // split.link.size
        self.listing_options = split.options._replace(lists_picks=True)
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
        options = self.listing_options if most <= self._most_listed_tokens else self._split.options
        batch, shared = self._split.dispatch(shared_expert, x, ids, weights, options, max_tokens)
        try:
            self._experts.follow(batch.slot_experts, route := cast(Route, batch.route))
            if link.size == 1:
                route.expect_pick_results(batch.local_ids)
            # Observers read `batch.expert_output`, which only the experts' own sum writes.
            if _is_read(link):
                gemms, are_weighted = self._experts.plan_rows(batch, also_sum=True)
            elif planned := self._gemms.get(batch.activations):
                gemms, are_weighted = planned
            else:
                planned = self._gemms[batch.activations] = self._experts.plan_rows(batch, not route.has_pick_results)
                gemms, are_weighted = planned
            by_pick = gemms()
            if route.has_pick_results:
                return link.finalize(by_pick, batch, None, are_weighted), shared
            return link.finalize(batch.expert_output, batch), shared
        except BaseException as error:
            link.give_up(batch, "experts", error)
            raise


class WholeRunner:
    """A decode step in one launch: on a communicator's only rank, or an eager small step on several.

    It leaves longer steps to `fused`. So it does those that an observer reads, which get the same bits there.
    """

    def __init__(self, fused: FusedRunner, split: SplitRunner, experts: Experts) -> None:
        self._fused, self._split, self._link, self._experts = fused, split, split.link, experts.link
        config, transport = split.link.config, cast(OneSided, split.link.transport)
        pipeline = experts.link.backend.rows_pipeline(split.options.format, config.padded_size, config.output_size)
        lanes = [lane.addresses for lane in transport.lanes]
        kind = LoneLaunches if split.link.size == 1 else SmallLaunches
        self.launches = kind(pipeline, transport.layout, lanes, config.max_tokens_per_rank, transport.sm_count)

    def __call__(
        self,
        experts: AnyExperts,
        shared_expert: SharedExpert | None,
        x: torch.Tensor,
        ids: torch.Tensor,
        weights: torch.Tensor,
        max_tokens: int | None,
    ) -> Results:
        link, split = self._link, self._split
        by_lane = [] if self._is_faster_apart(shared_expert is not None) else self._launches_for(max_tokens)
        if not by_lane:
            return self._fused(experts, shared_expert, x, ids, weights, max_tokens)
        request = split.request(x, ids, weights, self._fused.listing_options, max_tokens)
        routed = link.whole_step(request, by_lane, check_slots=self._experts.follow)
        if shared_expert is None:
            return routed, None
        return routed, run_shared(shared_expert, x, split.keeps_x, link.config.output_size)

    def _is_faster_apart(self, has_shared_expert: bool) -> bool:
        """Among several ranks, one launch saves only the host's time, and a graph has none to save.

        A shared expert is better run while the tokens travel.
        """
        return self._link.size > 1 and (has_shared_expert or self._link.transport.capturing())

    def _launches_for(self, max_tokens: int | None) -> list[WholeLaunch]:
        """A `LoneLaunches` or a `SmallLaunches` makes one for each lane. Empty if the step isn't to be one launch."""
        link = self._link
        most = link.config.max_tokens_per_rank if max_tokens is None else max_tokens
        if not isinstance(most, _INTEGERS) or not link.is_alive or _is_read(link):
            return []
        try:
            by_lane = self.launches.by_lane(most)
        except Exception as error:
            link.decline(error)
        return by_lane if by_lane and link.transport.agrees_to_whole_step() else []


def across_ranks(split: SplitRunner, experts: AnyExperts) -> Runner:
    """The fastest runner for a layer that `split` could run."""
    # A subclass may have a call of its own.
    if type(experts) is Experts and split.options.layout == "rows":
        most_tokens = split.link.transport.most_listed_tokens(len(experts.expert_ids))
        if most_tokens and experts.link.takes_lists(split.link.config.output_size):
            return WholeRunner(FusedRunner(split, experts, most_tokens), split, experts)
    return split
