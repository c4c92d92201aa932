"""`prepare` and `finalize` in autograd. The backward of each is the other, along the same route."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any

import torch
from torch.autograd.function import once_differentiable

from ep_comm.comm.arranging import own_the_memory
from ep_comm.comm.link import Link
from ep_comm.comm.pending import Pending
from ep_comm.comm.planning import Request
from ep_comm.data.batch import Batch, picks_in_rows
from ep_comm.data.config import Config
from ep_comm.data.errors import ArgumentError
from ep_comm.data.quantized import Quantized
from ep_comm.data.route import KeptRoute

NO_GRAD = "call it under torch.no_grad() or torch.inference_mode()"


def requires_grad(rows: object, weights: object = None) -> bool:
    """For any arguments, which the step will check."""
    values = rows.values if isinstance(rows, Quantized) else rows
    return getattr(values, "requires_grad", False) or getattr(weights, "requires_grad", False)


def obstacle(config: Config | None, format: str) -> str | None:
    """Why no gradient can pass through such a step, if none can."""
    for own in (format, config.combine_format if config else "none"):
        if own != "none":
            return f"gradients pass only in the format 'none', not {own!r}"
    if config and config.output_size != config.hidden_size:
        return "gradients travel as tokens, so they need an output_size that equals hidden_size"
    return None


def _tag(what: str, route: KeptRoute) -> str:
    """Ranks that want different gradients then fault."""
    return f"the gradient of {what} in step {route.tag_code}"


def _bring_weights_home(link: Link, route: KeptRoute, gradient: torch.Tensor) -> torch.Tensor:
    """A return only adds rows. One rank alone serves a pick and small integers add exactly, so bytes go as those."""
    width, parts = link.config.output_size, []
    for first in range(0, 4 * link.config.top_k, width):
        batch = link.prepare_along(route, None, tag=_tag("topk_weights", route))
        rows = gradient.reshape(-1, gradient.shape[-1])
        spread = torch.where(picks_in_rows(batch), rows, 0).contiguous().view(-1).view(torch.uint8)
        partial = batch.expert_output.zero_()
        part = spread.view(len(rows), 4 * link.config.top_k)[:, first : first + width]
        partial.view(len(rows), width)[:, : part.shape[1]] = part
        parts.append(link.finalize(partial, batch)[:, : part.shape[1]])
    returned = torch.cat(parts, dim=1)
    # A faulted step gives NaN, which is no byte.
    as_bytes = returned.masked_fill(returned.isnan(), 0xFF).to(torch.uint8)
    return as_bytes.view(-1).view(torch.float32).view(len(returned), link.config.top_k)


class _Prepare(torch.autograd.Function):
    """Its last output is empty. `_Finalize` takes it, so that every rank comes here whatever its experts used."""

    @staticmethod
    def forward(
        ctx: Any, x: torch.Tensor, weights: torch.Tensor, _trained: object, link: Link, route: KeptRoute, batch: Batch
    ) -> tuple[torch.Tensor, ...]:
        ctx.link, ctx.route = link, route
        outputs = batch.activations.values.detach(), batch.topk_weights.detach()
        ctx.mark_non_differentiable(
            *(own for own, needs in zip(outputs, ctx.needs_input_grad, strict=False) if not needs)
        )
        return *outputs, x.new_empty(0)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, of_rows: torch.Tensor, of_weights: torch.Tensor, _: torch.Tensor) -> tuple[Any, ...]:
        link, route, of_x, of_picks = ctx.link, ctx.route, None, None
        if ctx.needs_input_grad[0]:
            batch = link.prepare_along(route, None, tag=_tag("x", route))
            of_x = link.finalize(of_rows[..., : link.config.hidden_size], batch)
        if ctx.needs_input_grad[1]:
            of_picks = _bring_weights_home(link, route, of_weights)
        return of_x, of_picks, None, None, None, None


class _Finalize(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        partial: torch.Tensor,
        weights: torch.Tensor | None,
        _anchor: torch.Tensor | None,
        link: Link,
        route: KeptRoute,
        returning: Pending[torch.Tensor],
    ) -> torch.Tensor:
        """`weights` are those that `partial` lacks."""
        ctx.link, ctx.route = link, route
        # A checkpoint's recomputation stops at the last tensor that was saved, which must come after the step.
        ctx.save_for_backward(partial if ctx.needs_input_grad[1] else None, weights, partial.new_empty(0))
        return returning.wait()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, of_output: torch.Tensor) -> tuple[Any, ...]:
        link, route, (partial, weights, _), of_weights = ctx.link, ctx.route, ctx.saved_tensors, None
        batch = link.prepare_along(route, of_output, tag=_tag("the output", route), returns=False, zero_dead_rows=True)
        of_partial = batch.activations.values[..., : link.config.output_size]
        if partial is not None:
            products = (of_partial.float() * partial).sum(dim=-1, keepdim=True)
            of_weights = torch.where(batch.local_ids >= 0, products, 0)
        return of_partial if weights is None else of_partial * weights, of_weights, None, None, None, None


def check_connected(batch: Batch, partial: object, weighted: bool = True) -> None:
    # A rank that got no row has nothing to compute its result from.
    if requires_grad(batch.activations, batch.topk_weights if weighted else None) and not requires_grad(partial):
        if (batch.local_ids >= 0).any():
            raise ArgumentError(
                "the batch requires grad, but the experts' result doesn't, so its gradient would be lost; "
                f"compute it with operations that autograd knows, or {NO_GRAD}"
            )


@dataclasses.dataclass(frozen=True)
class WithGradients:
    """The calls of a `Link`, for grad mode."""

    link: Link
    trained: torch.Tensor | None = None
    """A parameter of the experts. With it, the output requires grad even on a rank whose experts got no row."""

    def prepare(self, request: Request) -> Batch:
        return self.prepare_async(request).wait()

    def prepare_async(self, request: Request) -> Pending[Batch]:
        x, format = request.x, request.options.format
        if reason := obstacle(self.link.config, x.format if isinstance(x, Quantized) and format == "none" else format):
            self.link.decline(ArgumentError(f"an input requires grad, but {reason}; {NO_GRAD}"))
        if isinstance(request.extras, Mapping) and any(map(requires_grad, request.extras.values())):
            self.link.decline(ArgumentError("one of the extras requires grad, but none passes through them; detach it"))
        # A dead row's gradient is zero, which its NaN would spoil.
        options = request.options._replace(zero_dead_rows=True)
        with torch.no_grad():
            arriving = self.link.prepare_async(request._replace(options=options))
        return Pending(functools.partial(self._attach, request, arriving), self.link.lock)

    @torch.enable_grad()
    def _attach(self, request: Request, arriving: Pending[Batch]) -> Batch:
        with torch.no_grad():
            batch = arriving.wait()
            route, anchor = self.link.keep(batch, is_numbered=True), None
            own_the_memory(batch)  # Autograd may keep any of it.
        x, weights = request.x.values if isinstance(request.x, Quantized) else request.x, request.topk_weights
        if self.trained is not None or requires_grad(x, weights):
            rows, batch.topk_weights, anchor = _Prepare.apply(x, weights, self.trained, self.link, route, batch)
            batch.activations = dataclasses.replace(batch.activations, values=rows)
        assert batch.route is not None
        batch.route.for_gradients = route, anchor
        return batch

    def finalize(
        self, partial: torch.Tensor, batch: Batch, out: torch.Tensor | None = None, weighted: bool = True
    ) -> torch.Tensor:
        return self.finalize_async(partial, batch, out, weighted).wait()

    def finalize_async(
        self, partial: torch.Tensor, batch: Batch, out: torch.Tensor | None = None, weighted: bool = True
    ) -> Pending[torch.Tensor]:
        assert batch.route is not None and batch.route.for_gradients is not None
        link, (route, anchor) = self.link, batch.route.for_gradients
        try:
            if out is not None:
                raise ArgumentError("a finalize that takes part in autograd makes its own output; pass no out")
            check_connected(batch, partial, weighted)
        except ArgumentError as error:
            link.decline(error, batch)
        with torch.no_grad():
            returning = link.finalize_async(partial, batch, None, weighted)
        arguments = partial, None if weighted else batch.topk_weights, anchor, link, route, returning
        return Pending(functools.partial(torch.enable_grad()(_Finalize.apply), *arguments), link.lock)


def was_prepared_for_gradients(batch: object) -> bool:
    return isinstance(batch, Batch) and batch.route is not None and batch.route.for_gradients is not None
