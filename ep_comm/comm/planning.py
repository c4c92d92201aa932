"""The arguments of `prepare` and `finalize`, checked once for each shape, and turned into steps."""

import numbers
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import torch

from ep_comm.data.batch import LAYOUTS, OUT_IN_A_BATCH, Batch, holds, most_sorted_rows
from ep_comm.data.config import Config
from ep_comm.data.device_table import TableHolder
from ep_comm.data.errors import ArgumentError
from ep_comm.data.formats import FORMATS, check_format, encoding_of
from ep_comm.data.placement import Placement
from ep_comm.data.quantized import GlobalScale, Quantized, check_global_scale, describe
from ep_comm.data.route import KeptRoute, Route
from ep_comm.protocol import step as steps
from ep_comm.protocol.step import FORMAT_BITS, NO_RETURN, NO_ROWS, Step, StepPlan, Tag
from ep_kernels.numerics.encoding import Encoding
from ep_kernels.numerics.quantize import aligned

_MOST_PLANS = 1024
MOST_ALIGNMENT = 4096
MASKED_ALIGNMENT = 128
"""DeepGEMM's masked GEMM writes whole tiles of up to this many rows, into the next slot if this one ends sooner."""


class Caller(NamedTuple):
    """A layer, as its steps know it."""

    tag_code: int
    """Stands in for a missing tag, so that ranks in different layers fault."""
    holder: TableHolder


class Options(NamedTuple):
    """What a step's plan follows from, beside the shapes and `max_tokens`."""

    format: str = "none"
    layout: str = "rows"
    alignment: int | None = None
    exact: bool = False
    zero_dead_rows: bool = False
    lists_picks: bool = False
    sends_rows: bool = True
    returns: bool = True
    fixed_rows: int = 0


class Request(NamedTuple):
    """One call of `prepare`."""

    x: Any
    topk_ids: torch.Tensor
    topk_weights: torch.Tensor
    options: Options = Options()
    max_tokens: int | None = None
    tag: Tag = None
    global_scale: GlobalScale = None
    extras: Mapping[str, torch.Tensor] | None = None
    placement: Placement | None = None
    caller: Caller | None = None
    along: KeptRoute | None = None
    whole_tokens: int = 0
    """The `max_tokens` of the step that this is a part of, if any."""


class Format(NamedTuple):
    code: int
    encoding: Encoding
    row_major: Encoding


def check_bool(name: str, value: Any) -> bool:
    if not isinstance(value, int):
        raise ArgumentError(f"{name} must be a bool, not {describe(value)}")
    return bool(value)


def names(argument: str, given: Any) -> list[str]:
    if not isinstance(given, Iterable):
        raise ArgumentError(f"{argument} must be names of {argument}, not {describe(given)}")
    return [given] if isinstance(given, str) else list(given)


def check_layout(layout: Any, alignment: Any = None, exact: Any = False) -> None:
    if not isinstance(layout, str) or layout not in LAYOUTS:
        raise ArgumentError(f"unknown layout {layout!r}; the layouts are {', '.join(LAYOUTS)}")
    if alignment is not None and not (
        isinstance(alignment, numbers.Integral) and 1 <= int(alignment) <= MOST_ALIGNMENT
    ):
        raise ArgumentError(f"alignment must be an integer from 1 to {MOST_ALIGNMENT}, not {alignment!r}")
    if alignment not in (None, 1) and layout == "rows":
        raise ArgumentError("alignment is for layout='sorted' and 'masked', not 'rows'")
    if check_bool("exact", exact) and layout == "masked":
        raise ArgumentError("exact=True is for layout='rows' and 'sorted'; max_tokens sizes a masked batch")


def batch_layout(config: Config, layout: str) -> str:
    """A row of "rows" would be a sum over the picks that happen to share a rank."""
    return "sorted" if config.batch_invariant and layout == "rows" else layout


class Planner:
    def __init__(self, config: Config, ranks: int, device: torch.device, default_placement: Placement) -> None:
        self._config, self._ranks, self._device, self._default = config, ranks, device, default_placement
        self._plans: dict[tuple[Any, ...], StepPlan] = {}
        # A route's picks count once, however often it is taken.
        self._uncounted = torch.zeros_like(default_placement.load)
        self._spared = config.exchange_multiprocessors if config.max_in_flight > 1 else 0
        self._formats: dict[str, Format] = {}
        self.tags: dict[str, int] = {}

    def format(self, format: str) -> Format:
        if not isinstance(format, str) or format not in self._formats:
            check_format(format, self._config.padded_size, self._device)
            encoding = encoding_of(format, self._config.dtype)
            self._formats[format] = Format(FORMATS.index(format), encoding, encoding.row_major)
        return self._formats[format]

    def placement(self, placement: Any) -> Placement:
        if placement is None:
            return self._default
        if not isinstance(placement, Placement):
            raise ArgumentError(f"placement must come from comm.place, not be {describe(placement)}")
        if placement.site is not self._default.site:
            raise ArgumentError("this placement was made by another communicator")
        return placement

    def _string_code(self, tag: str) -> int:
        if tag not in self.tags:
            if len(self.tags) >= 4096:
                self.tags.clear()
            self.tags[tag] = steps.encode_tag(tag)
        return self.tags[tag]

    def _unwrap(
        self, x: Quantized, options: Options, global_scale: GlobalScale
    ) -> tuple[torch.Tensor, torch.Tensor | None, Options]:
        """Its values, their row-major scales, and the options with the format in which they arrive."""
        format, width = x.format if options.format == "none" else options.format, self._config.padded_size
        if self.format(format).row_major != self.format(x.format).row_major:
            raise ArgumentError(f"x is quantized as {x.format!r}, which can't arrive as {format!r}")
        if global_scale is not None:
            raise ArgumentError("a quantized x brings its own global_scale")
        if format == "none":
            return x.values, None, options
        if x.values.dim() != 2 or x.width != width:
            raise ArgumentError(f"a quantized x must hold rows of padded_size={width}, not {describe(x.values)}")
        encoding, scales = x.encoding, x.scales
        for tensor in (x.values, scales):
            if tensor is not None and tensor.device != self._device:
                raise ArgumentError(f"x is on {tensor.device}, but the communicator is on {self._device}")
        if scales is not None:
            scales = aligned(encoding.scale_layout.restore(scales, len(x.values), encoding.scale_columns(width)))
        return x.values, scales, options._replace(format=format)

    def _new_plan(
        self, lane: int, tensors: tuple[Any, Any, Any], is_quantized: bool, options: Options, most: Any, slots: int
    ) -> StepPlan:
        config = self._config
        format, layout, alignment, exact, zero_dead_rows, lists_picks, sends_rows, returns, fixed_rows = options
        tokens = steps.check_inputs(config, self._device, *tensors, is_quantized or not sends_rows)
        code, encoding, row_major = self.format(format)
        max_tokens = steps.check_max_tokens(config, most, tokens)
        check_layout(layout, alignment, exact)
        layout = batch_layout(config, layout)
        is_arranged = layout != "rows" or bool(exact or fixed_rows)
        if fixed_rows:
            most_rows = self._ranks * max_tokens
            if layout == "sorted":
                most_rows = most_sorted_rows(most_rows, config.top_k, slots, int(alignment or 1))
            if exact or layout == "masked" or fixed_rows < most_rows:
                raise ArgumentError(f"fixed_rows must be at least {most_rows}, in a step that isn't exact or masked")
        return StepPlan(
            lane=lane,
            token_count=tokens,
            max_tokens=max_tokens,
            is_bounded=most is not None,
            slots=slots,
            picks_per_slot=max_tokens * self._ranks * config.top_k / config.num_experts,
            format=format,
            format_code=code + NO_ROWS * (not sends_rows) + NO_RETURN * (not returns),
            encoding=row_major if is_arranged else encoding,
            batch_encoding=encoding,
            is_quantized=is_quantized,
            layout=layout,
            alignment=int(alignment or (MASKED_ALIGNMENT if layout == "masked" else 1)),
            exact=bool(exact),
            is_arranged=is_arranged,
            zero_dead_rows=check_bool("zero_dead_rows", zero_dead_rows),
            lists_picks=lists_picks,
            sends_rows=sends_rows,
            returns=returns,
            fixed_rows=fixed_rows,
        )

    def step(self, lane: int, history: int, request: Request) -> Step:
        x, ids, weights, options, max_tokens, tag, scale, extras, placement, caller, along, whole_tokens = request
        x_scales, is_quantized = None, False
        if not options.sends_rows:
            x = ids  # for the number of tokens
        elif isinstance(x, Quantized):
            scale, (x, x_scales, options) = x.global_scale, self._unwrap(x, options, scale)
            is_quantized = options.format != "none"
        placement = self.placement(placement)
        if along is not None and along.table != placement.experts_by_rank:
            raise ArgumentError("the placement has changed since the step whose route this one was to take")
        slots = len(placement.slot_experts)
        # The key holds all that the checks look at, so finding a plan stands in for them.
        try:
            key = (
                (x.shape, x.dtype, x.device, x.layout, is_quantized),
                (ids.shape, ids.dtype, ids.device, ids.layout),
                (weights.shape, weights.dtype, weights.device, weights.layout),
                (lane, options, max_tokens, slots),
            )
            plan = self._plans.get(key)
        except (AttributeError, TypeError):
            plan = None
        if plan is None:
            plan = self._new_plan(lane, (x, ids, weights), is_quantized, options, max_tokens, slots)
            if len(self._plans) >= _MOST_PLANS:
                self._plans.clear()
            self._plans[key] = plan

        table = (placement.default_holder if caller is None else caller.holder).table
        if tag is None and caller is not None:
            tag_code = caller.tag_code
        else:
            tag_code = self._string_code(tag) if isinstance(tag, str) else steps.encode_tag(tag)
        if whole_tokens:
            # Ranks that count other parts would each wait for a different half.
            tag_code = self._string_code(f"{tag_code if tag is None else tag}, in parts of max_tokens={whole_tokens}")
        if weights.dtype is not torch.float32:
            weights = weights.float()
        route, field = Route(plan.picks_per_slot, table, self._spared), history << FORMAT_BITS | plan.format_code
        x, ids, weights = aligned(x) if plan.sends_rows else None, ids.contiguous(), weights.contiguous()
        load = placement.load if along is None else self._uncounted
        step = Step(plan, route, placement, table, load, x, ids, weights, tag, tag_code, field, x_scales, along)
        if self._config.batch_invariant:
            route.places = torch.empty_like(ids, dtype=torch.int32)
        else:
            route.depends_on_copies = placement.has_copies
        if scale is not None or plan.encoding.has_global_scale:
            step.global_scale = check_global_scale(scale, plan.format, self._device)
        if extras is not None and not (isinstance(extras, Mapping) and not extras):
            step.extras = steps.pack_extras(self._config, self._device, extras, plan.token_count)
        return step

    def check_results(self, step: Step, batch: Batch, partial: Any, weighted: Any) -> None:
        shape = (*batch.source.shape[:-1], self._config.output_size)
        steps.check_tensor("partial", partial, shape, (self._config.dtype, torch.float32), self._device)
        steps.refuse_gradients("partial", partial)
        if weighted is True or check_bool("weighted", weighted):
            return
        if step.plan.layout == "rows":
            raise ArgumentError(
                "weighted=False needs one pick a row, so layout='sorted' or 'masked'; "
                "a row of layout='rows' is a sum over picks already"
            )
        if step.route.were_applied(batch.topk_weights):
            raise ArgumentError(
                "ep_comm.Experts has applied this batch's router weights, and weighted=False would apply them again"
            )

    def check_out(self, step: Step, out: Any, open_batches: Mapping[Batch, Step]) -> None:
        config = self._config
        steps.check_tensor("out", out, (step.plan.token_count, config.output_size), (config.dtype,), self._device)
        steps.refuse_gradients("out", out)
        steps.check_writable(out)
        # Some transports hand out their own buffers as a batch. All refuse alike, so that a program runs on any.
        for batch, other in open_batches.items():
            if not other.plan.is_arranged and out.numel() and holds(batch, out.data_ptr()):
                raise ArgumentError(OUT_IN_A_BATCH)
