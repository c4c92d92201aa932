"""The arguments of `prepare` and `finalize`, checked and turned into what transports take."""

import numbers
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import torch

from ep_comm.data.batch import LAYOUTS, OUT_IN_A_BATCH, Batch, holds
from ep_comm.data.config import Config
from ep_comm.data.device_table import TableHolder
from ep_comm.data.errors import ArgumentError
from ep_comm.data.formats import FORMATS, check_format, encoding_of
from ep_comm.data.placement import Placement, fingerprint
from ep_comm.data.quantized import GlobalScale, Quantized, check_global_scale, describe
from ep_comm.protocol import step as steps
from ep_comm.protocol.step import Step, Tag
from ep_kernels.numerics.encoding import Encoding
from ep_kernels.numerics.quantize import aligned

MOST_ALIGNMENT = 4096
MASKED_ALIGNMENT = 128
"""DeepGEMM's masked GEMM writes whole tiles of up to this many rows, into the next slot if this one ends sooner."""


class Caller(NamedTuple):
    """A layer, as its steps know it."""

    tag_code: int
    """Stands in for a missing tag, so that ranks in different layers fault."""
    holder: TableHolder


class Request(NamedTuple):
    """What the caller passed to `prepare`."""

    x: torch.Tensor | Quantized
    topk_ids: torch.Tensor
    topk_weights: torch.Tensor
    format: str
    global_scale: GlobalScale
    tag: Tag
    max_tokens: int | None
    zero_dead_rows: bool
    extras: Mapping[str, torch.Tensor] | None
    placement: Placement | None
    layout: str
    alignment: int | None
    exact: bool
    wants_groups: bool = False
    caller: Caller | None = None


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


class Requests:
    def __init__(self, config: Config, device: torch.device, default_placement: Placement) -> None:
        self._config, self._device, self._default = config, device, default_placement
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

    def _tag_code(self, tag: Tag) -> int:
        if not isinstance(tag, str):
            return steps.encode_tag(tag)
        if tag not in self.tags:
            if len(self.tags) >= 4096:
                self.tags.clear()
            self.tags[tag] = steps.encode_tag(tag)
        return self.tags[tag]

    def _take_quantized(self, request: Request, x: Quantized) -> tuple[Request, torch.Tensor | None]:
        """The request with the values as its `x`, and their row-major scales."""
        format, width = x.format if request.format == "none" else request.format, self._config.padded_size
        if self.format(format).row_major != self.format(x.format).row_major:
            raise ArgumentError(f"x is quantized as {x.format!r}, which can't arrive as {format!r}")
        if request.global_scale is not None:
            raise ArgumentError("a quantized x brings its own global_scale")
        if format == "none":
            return request._replace(x=x.values), None
        if x.values.dim() != 2 or x.width != width:
            raise ArgumentError(f"a quantized x must hold rows of padded_size={width}, not {describe(x.values)}")
        encoding, scales = x.encoding, x.scales
        for tensor in (x.values, scales):
            if tensor is not None and tensor.device != self._device:
                raise ArgumentError(f"x is on {tensor.device}, but the communicator is on {self._device}")
        if scales is not None:
            scales = aligned(encoding.scale_layout.restore(scales, len(x.values), encoding.scale_columns(width)))
        return request._replace(x=x.values, format=format, global_scale=x.global_scale), scales

    def step(self, request: Request, lane: int, history: int) -> Step:
        config, device, x_scales, is_quantized = self._config, self._device, None, False
        if isinstance(request.x, Quantized):
            request, x_scales = self._take_quantized(request, request.x)
            is_quantized = request.format != "none"
        x, ids, weights, format, scale, tag, most = request[:7]
        zero_dead_rows, extras, placement, layout, alignment, exact, wants_groups, caller = request[7:]
        tokens = steps.check_inputs(config, device, x, ids, weights, is_quantized)
        code, encoding, row_major = self.format(format)
        if scale is not None or encoding.has_global_scale:
            scale = check_global_scale(scale, format, device)
        tag_code, max_tokens = self._tag_code(tag), steps.check_max_tokens(config, most, tokens)
        packed, extras_layout = None, ()
        if extras is not None and not (isinstance(extras, Mapping) and not extras):
            packed, extras_layout = steps.pack_extras(config, device, extras, tokens)  # type: ignore[assignment]
        is_arranged = False
        if not (isinstance(layout, str) and layout == "rows" and alignment is None and exact is False):
            check_layout(layout, alignment, exact)
            is_arranged = layout != "rows" or bool(exact)
        if alignment is None:
            alignment = MASKED_ALIGNMENT if layout == "masked" else 1
        placement = self.placement(placement)
        table = (placement.default_holder if caller is None else caller.holder).table
        if tag is None and caller is not None:
            tag_code = caller.tag_code
        # By position, since matching this many keywords takes as long as a launch.
        return Step(
            *(lane, format, code, history, row_major if is_arranged else encoding, encoding),
            *(aligned(x), x_scales, is_quantized, ids.contiguous(), weights.float().contiguous(), scale),  # type: ignore[arg-type]
            *(tag, tag_code, tokens, max_tokens, most is not None, check_bool("zero_dead_rows", zero_dead_rows)),
            *(
                packed,
                extras_layout,
                fingerprint(extras_layout) if extras_layout else 0,
                placement,
                placement.slot_experts,
            ),
            *(table, layout, int(alignment), bool(exact), wants_groups),
        )

    def check_return(self, step: Step, batch: Batch, partial: Any, out: Any, weighted: Any) -> None:
        config, device = self._config, self._device
        shape = (*batch.source.shape[:-1], config.output_size)
        steps.check_tensor("partial", partial, shape, (config.dtype, torch.float32), device)
        if out is not None:
            steps.check_tensor("out", out, (step.token_count, config.output_size), (config.dtype,), device)
            steps.check_writable(out)
        if weighted is not True and not check_bool("weighted", weighted) and step.layout == "rows":
            raise ArgumentError(
                "weighted=False needs one pick a row, so layout='sorted' or 'masked'; "
                "a row of layout='rows' is a sum over picks already"
            )
        if not weighted and batch._picks is not None and batch._picks.were_weighted(batch.topk_weights):
            raise ArgumentError(
                "ep_comm.Experts has applied this batch's router weights, and weighted=False would apply them again"
            )


def check_outlasts(out: torch.Tensor, open_batches: Mapping[Batch, Step]) -> None:
    """Some transports hand out their own buffers as a batch. All refuse alike, so that a program runs on any."""
    for batch, step in open_batches.items():
        if not step.is_arranged and out.numel() and holds(batch, out.data_ptr()):
            raise ArgumentError(OUT_IN_A_BATCH)
