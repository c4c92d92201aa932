"""The launches of one layer: [decode,] group, GEMM with activation, [requantize,] GEMM, sum."""

import dataclasses
import functools
import itertools
from collections.abc import Hashable
from typing import Any

import torch
from triton.runtime.jit import JITFunction

from ep_kernels.experts import tiles
from ep_kernels.experts.gemm import Source, gemm_kernel
from ep_kernels.experts.layout import Layout
from ep_kernels.experts.routing import decode_kernel, group_kernel, requantize_kernel, sum_kernel
from ep_kernels.numerics.encoding import PLAIN_ELEMENTS, TRITON_TYPES, Encoding, ceil_div, power_of_two_above, round_up
from ep_kernels.runtime.launch import INTERPRETER, Bound, architecture, multiprocessors

MOST_ROWS = 16384
"""Longer batches run in pieces, which bounds the scratch memory. A multiple of the 128 rows that a swizzle mixes."""

_FEW_PICKS = 2048


@dataclasses.dataclass(frozen=True, eq=False)
class Packed:
    """One projection of every expert, as `layout` describes."""

    layout: Layout
    values: torch.Tensor
    scales: torch.Tensor | None
    zeros: torch.Tensor | None
    group_index: torch.Tensor | None
    multipliers: torch.Tensor | None
    biases: torch.Tensor | None

    @functools.cached_property
    def addresses(self) -> tuple[int, ...]:
        tensors = self.values, self.scales, self.zeros, self.group_index, self.multipliers, self.biases
        return tuple(map(_address, tensors))


def _address(tensor: torch.Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()


def uses_fp8_cores(layout: Layout, encoding: Encoding, sm: int) -> bool:
    """The interpreter follows Hopper, so that the CPU tests the same arithmetic."""
    fits = layout.fits_fp8_cores and encoding.element == "e4m3" and encoding.scale != "e8m0"
    return fits and (sm >= 89 or sm == INTERPRETER)


@functools.cache
def _load(kernel: JITFunction, device: torch.device, sm: int, **constants: Any) -> Bound:
    """Layers of one shape share their kernels. `sm` tells the CPU's dry runs apart."""
    return Bound(kernel, device, overlap=True, **constants)


@dataclasses.dataclass(frozen=True)
class Gemm:
    """Everything that a GEMM is compiled for, but its tile."""

    source: Source
    layout: Layout
    activation: Hashable
    slots: int

    def load(self, tile: tiles.Tile, device: torch.device) -> Bound:
        constants = {"SLOTS": self.slots, "X": self.source, "W": self.layout, "ACTIVATION": self.activation}
        options = {"num_warps": tile.warps, "maxnreg": tile.registers}
        return _load(gemm_kernel, device, architecture(device), TILE=tile, **constants, **options)


class Pipeline:
    """Runs the experts on batches of one format, width and output. Making it compiles all but the GEMMs.

    `activation` has the fields function, limit, alpha and up_offset. `requantized` is what the first GEMM's result
    is rounded to if the second runs on fp8 tensor cores, and otherwise None.
    """

    def __init__(
        self,
        first: Packed,
        second: Packed,
        activation: Hashable,
        source: Source,
        requantized: Encoding | None,
        output: tuple[torch.dtype, int],
    ) -> None:
        self._weights, self._source, self._experts = (first, second), source, len(first.values)
        self._device = device = first.values.device
        sm, dtype, slots = architecture(device), first.layout.dtype, max(32, power_of_two_above(self._experts))
        load = functools.partial(_load, device=device, sm=sm)
        plain, float_type = Encoding(PLAIN_ELEMENTS[dtype]), TRITON_TYPES[dtype]
        self._shape = {"ROWS": 64, "COLUMNS": 1024} if sm == INTERPRETER else {"ROWS": 1, "COLUMNS": 1024}
        self._group = load(group_kernel, LANES=512), load(group_kernel, num_warps=16, LANES=8192)

        self._decode = self._requantize = None
        if not source.encoding.is_plain and not uses_fp8_cores(first.layout, source.encoding, sm):
            width = first.layout.padded_inputs
            self._decode = load(decode_kernel, num_warps=2, X=source, DTYPE=float_type, WIDTH=width, **self._shape)
            source = Source(plain, width)
        hidden = Source(requantized or plain, first.layout.channels)
        if requantized:
            rows = 128 if sm == INTERPRETER else 8
            self._requantize = load(requantize_kernel, SLOTS=slots, X=hidden, DTYPE=float_type, ROWS=rows, COLUMNS=256)
        self.gemms = Gemm(source, first.layout, activation, slots), Gemm(hidden, second.layout, None, slots)
        self.tables = [tiles.table_for(gemm.layout, gemm.source.is_fp8, sm) for gemm in self.gemms]
        self._loaded: dict[tuple[int, int], Bound] = {}
        result = {"HIDDEN": first.layout.inputs, "DTYPE": TRITON_TYPES[output[0]], "WIDTH": output[1]}
        partials = {"PARTIAL_TYPE": float_type, "PARTIAL_WIDTH": second.layout.channels}
        self._sum = load(sum_kernel, num_warps=2, **partials, **result, **self._shape)

    def _gemm(self, index: int, bucket: int) -> Bound:
        if (index, bucket) not in self._loaded:
            self._loaded[index, bucket] = self.gemms[index].load(self.tables[index][bucket], self._device)
        return self._loaded[index, bucket]

    def warm_up(self) -> None:
        for index, table in enumerate(self.tables):
            for bucket in range(len(table)):
                self._gemm(index, bucket)

    def __call__(
        self,
        activations: tuple[torch.Tensor, torch.Tensor | None, torch.Tensor | None],
        ids: torch.Tensor,
        router_weights: torch.Tensor,
        output: torch.Tensor,
        live_share: float,
    ) -> None:
        """`activations` is values, scales and global scale. `live_share` of the picks is a guess that picks tiles."""
        values, scales, global_scale = activations
        for first in range(0, len(ids), MOST_ROWS):
            rows, top_k = min(len(ids) - first, MOST_ROWS), ids.shape[1]
            scale_bytes = self._source.encoding.scale_bytes(self._source.width)
            scale_bytes = round_up(scale_bytes, 4) if self._source.encoding.swizzled else scale_bytes
            own_values, own_ids, own_weights, own_output = (
                tensor.data_ptr() + first * tensor.shape[1] * tensor.element_size()
                for tensor in (values, ids, router_weights, output)
            )
            source = own_values, _address(scales) + first * scale_bytes, _address(global_scale)
            bucket = tiles.bucket_of(rows * top_k * live_share / self._experts)
            step = Step(self, source, own_ids, rows, top_k)
            step.prepare()
            step.multiply(0, self._gemm(0, bucket))
            step.requantize()
            step.multiply(1, self._gemm(1, bucket))
            step.sum(own_weights, own_output, output.shape[1])


class Step:
    """The scratch memory and the launches for up to `MOST_ROWS` rows. Memory is passed as addresses."""

    def __init__(self, pipeline: Pipeline, source: tuple[int, int, int], ids: int, rows: int, top_k: int) -> None:
        self._pipeline, self._source, self._ids, self._rows, self._top_k = pipeline, source, ids, rows, top_k
        first, second = pipeline.gemms
        picks, itemsize = rows * top_k, first.layout.dtype.itemsize
        requantized_rows = picks if pipeline._requantize else 0
        # The decoded rows are dead before the second GEMM starts, and never larger than what it writes.
        sizes = (
            4 * pipeline._experts,
            4 * picks,
            picks * first.layout.channels * itemsize,
            requantized_rows * second.source.width,
            requantized_rows * second.source.scale_columns * 4,
            picks * second.layout.channels * itemsize,
        )
        offsets = list(itertools.accumulate((round_up(size, 256) for size in sizes), initial=0))
        self.scratch = torch.empty(offsets.pop(), dtype=torch.uint8, device=pipeline._device)
        addresses = [self.scratch.data_ptr() + offset for offset in offsets]
        self._counts, self._order, self._hidden, self._hidden_values, self._hidden_scales, self._partials = addresses

    def _programs(self, width: int) -> int:
        shape = self._pipeline._shape
        return ceil_div(self._rows, shape["ROWS"]) * ceil_div(width, shape["COLUMNS"])

    def _resident(self, kernel: Bound) -> int:
        return multiprocessors(self._pipeline._device) * kernel.programs_per_multiprocessor

    def prepare(self) -> None:
        pipeline, picks = self._pipeline, self._rows * self._top_k
        if pipeline._decode:
            programs = self._programs(pipeline.gemms[0].source.width)
            pipeline._decode(programs, *self._source, self._ids, self._partials, self._rows, self._top_k)
        pipeline._group[picks > _FEW_PICKS](pipeline._experts, self._ids, self._order, self._counts, picks)

    def multiply(self, index: int, kernel: Bound) -> None:
        pipeline = self._pipeline
        if index == 0:
            source, result = (self._partials, 0, 0) if pipeline._decode else self._source, self._hidden
        else:
            values = self._hidden_values if pipeline._requantize else self._hidden
            source, result = (values, self._hidden_scales, 0), self._partials
        routing, weights = (self._order, self._counts), pipeline._weights[index].addresses
        kernel(self._resident(kernel), *source, *routing, result, *weights, pipeline._experts, self._top_k)

    def requantize(self) -> None:
        if kernel := self._pipeline._requantize:
            addresses = self._hidden, self._counts, self._hidden_values, self._hidden_scales
            kernel(self._resident(kernel), *addresses, self._pipeline._experts)

    def sum(self, router_weights: int, output: int, width: int) -> None:
        addresses = self._partials, self._ids, router_weights, output
        self._pipeline._sum(self._programs(width), *addresses, self._rows, self._top_k, self._pipeline._experts)
