"""What V1's normal mode and V2 share: a route that can be dispatched along, or combined, any number of times."""

import dataclasses
from typing import Any

import torch

from ep_comm.comm.planning import Options, Request
from ep_comm.data.batch import Batch, picks_in_rows
from ep_comm.data.errors import ArgumentError
from ep_comm.data.route import KeptRoute
from ep_comm.integrations.deep_ep._arguments import check_shape
from ep_comm.integrations.deep_ep._channels import Channels, Mode, Shape
from ep_comm.integrations.deep_ep._payload import Payload
from ep_comm.integrations.deep_ep._trips import Channel, Trip


@dataclasses.dataclass(eq=False)
class Passage:
    mode: Mode
    shape: Shape
    route: KeptRoute
    rows: int
    trip: Trip
    """The latest dispatch. A combine that finds it open is that step's second half."""

    @classmethod
    def open(
        cls,
        channels: Channels,
        mode: Mode,
        payload: Payload,
        topk_idx: torch.Tensor,
        topk_weights: torch.Tensor | None,
        experts: int,
        max_tokens: int,
        options: Options,
    ) -> tuple["Passage", Batch]:
        """`topk_idx` must never change."""
        shape = Shape(payload.hidden, payload.dtype, experts, topk_idx.shape[1], max_tokens, payload.values.device)
        weights = torch.zeros_like(topk_idx, dtype=torch.float32) if topk_weights is None else topk_weights.detach()
        channel = channels.with_room(mode, shape)
        trip = channel.prepare(Request(payload.rows, topk_idx, weights, options, max_tokens))
        batch = trip.batch()
        return cls(mode, shape, channel.link.keep(batch, ids_stay=True), len(batch.source), trip), batch

    def dispatch(
        self, channels: Channels, payload: Payload, weights: torch.Tensor | None = None, zero_dead_rows: bool = False
    ) -> Batch:
        check_shape("x", payload.values, len(self.route.picks), "hidden")
        options = {"topk_weights": None if weights is None else weights.detach(), "zero_dead_rows": zero_dead_rows}
        channel = self._channel(channels, self.mode, payload.hidden, payload.dtype)
        self.trip = channel.prepare_along(self.route, payload.rows, payload.format, **options)
        return self.trip.batch()

    def combine(self, channels: Channels, x: torch.Tensor, bias: Any) -> torch.Tensor:
        check_shape("x", x, self.rows, "hidden")
        biases = [term for term in (bias if isinstance(bias, tuple) else (bias,)) if term is not None]
        for term in biases:
            check_shape("bias", term, len(self.route.picks), x.shape[1])
        sums = self._channel(channels, self.mode, x.shape[1], x.dtype).way_back(self.route, self.trip).finalize(x)
        return sum((term.detach() for term in biases), sums.float()).to(x.dtype) if biases else sums

    def combine_weights(self, channels: Channels, weights: torch.Tensor, only_served: bool) -> torch.Tensor:
        """A second return, of narrow fp32 rows. With `only_served`, a row gives only the picks that it serves."""
        if weights.device != self.shape.device:
            raise ArgumentError(f"topk_weights is on {weights.device}, but the rows are on {self.shape.device}")
        mode = Mode("returned weights", 1, self.mode.is_for_prefill)
        width = self.shape.top_k if only_served else weights.shape[1]
        trip = self._channel(channels, mode, width, torch.float32).way_back(self.route)
        weights = weights.detach().float()
        return trip.finalize(torch.where(picks_in_rows(trip.batch()), weights, 0) if only_served else weights)

    def _channel(self, channels: Channels, mode: Mode, hidden: int, dtype: torch.dtype) -> Channel:
        return channels.with_room(mode, self.shape._replace(hidden=hidden, dtype=dtype))
