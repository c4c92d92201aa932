"""The launches of one layer: [decode,] [group,] GEMM with activation, [requantize,] GEMM, [sum]."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from ep_kernels.experts import tilings
from ep_kernels.experts.arguments import Gemm, Grouping, Groups, Picks, ResultMemory, RowMemory, Rows, WeightMemory
from ep_kernels.experts.conversions import decode_groups_kernel, decode_rows_kernel, requantize_kernel
from ep_kernels.experts.gemm import gemm_kernel
from ep_kernels.experts.hopper import gemms as hopper
from ep_kernels.experts.routing import group_kernel, sum_kernel
from ep_kernels.experts.weight_layout import WeightLayout
from ep_kernels.numerics.encoding import PLAIN_ELEMENTS, Encoding
from ep_kernels.numerics.sizes import ceil_div, power_of_two_above, round_up
from ep_kernels.runtime.launch import INTERPRETER, Bound, architecture, load, multiprocessors

_FEW_PICKS = 2048
_COLUMNS = 1024


@dataclasses.dataclass(frozen=True, eq=False)
class Packed:
    """One projection of every slot, as `layout` describes."""

    layout: WeightLayout
    tensors: dict[str, torch.Tensor]
    """By the fields of `WeightMemory` that the layout uses. Each has the slots as its first dimension."""

    @functools.cached_property
    def memory(self) -> WeightMemory:
        return WeightMemory(*(address(self.tensors.get(name)) for name in WeightMemory._fields))


@dataclasses.dataclass(frozen=True)
class BatchKind:
    """What a pipeline is compiled for, besides the weights."""

    layout: str
    source: Rows
    output: Rows


def address(tensor: torch.Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()


def use_fp8_cores(projections: Sequence[Packed], encoding: Encoding, sm: int) -> bool:
    """The interpreter follows Hopper, so that the CPU tests the same arithmetic."""
    rows_fit = encoding.element == "e4m3" and not 0 < encoding.block < 128
    return rows_fit and all(p.layout.fits_fp8_cores for p in projections) and (sm >= 89 or sm == INTERPRETER)


def load_gemm(gemm: Gemm, tiling: tilings.Tiling, device: torch.device) -> Bound:
    options = {"num_warps": tiling.warps, "maxnreg": tiling.registers}
    return load(gemm_kernel, device, overlap=True, GEMM=gemm, TILING=tiling, **options)


def _gemms(
    layouts: Sequence[WeightLayout], activation: Any, kind: BatchKind, grouping: Grouping, source: Rows, hidden: Rows
) -> list[Gemm]:
    *gate, up, down = layouts
    on_input = activation.router_weight_on_input
    first = functools.partial(Gemm, grouping=grouping, source=source, applies_router_weights=on_input)
    first = functools.partial(first, result_width=up.channels, stored_channels=up.channels)
    gemms = [first("gate", weights=layout, result_dtype=torch.float32) for layout in gate]
    gemms.append(first("up", weights=up, result_dtype=up.dtype, activation=activation, reads_gate=bool(gate)))
    if kind.layout == "rows":
        # Left to the sum, the router weight costs nothing. But a result may fit fp16 only once it is weighted.
        result, weights_here = (down.dtype, down.channels, down.channels), down.dtype == torch.float16
    else:
        result, weights_here = (kind.output.encoding.value_dtype, kind.output.width, up.inputs), True
    return [*gemms, Gemm("down", grouping, hidden, down, *result, applies_router_weights=weights_here and not on_input)]


class Pipeline:
    """Runs the experts on batches of one kind. Making it compiles all but the GEMMs.

    `projections` are gate and up as one, or each on its own, and then down. `requantized` is what the intermediate is
    rounded to if down runs on fp8 tensor cores, and otherwise None.
    """

    def __init__(
        self,
        projections: Sequence[Packed],
        activation: Any,
        kind: BatchKind,
        requantized: Encoding | None,
        batch_invariant: bool,
    ) -> None:
        up = projections[-2].layout
        self.projections, self.slots = projections, len(projections[0].tensors["elements"])
        self.device = device = projections[0].tensors["elements"].device
        sm, plain, source = architecture(device), Encoding(PLAIN_ELEMENTS[up.dtype]), kind.source
        grouping = Grouping(kind.layout, max(32, power_of_two_above(self.slots)))
        kernel: Callable[..., Bound] = functools.partial(load, device=device, overlap=True)
        self.rows_per_program = 64 if sm == INTERPRETER else 1 if kind.layout == "rows" else 4
        shape = {"ROWS": self.rows_per_program, "COLUMNS": _COLUMNS}

        self.decode = self.requantize = None
        if not source.encoding.is_plain and not use_fp8_cores(projections[:-1], source.encoding, sm):
            source = Rows(plain, up.padded_inputs)
            forms = {"SOURCE": kind.source, "RESULT": source}
            if kind.layout == "rows":
                self.decode = kernel(decode_rows_kernel, num_warps=2, **forms, **shape)
            else:
                self.decode = kernel(decode_groups_kernel, GROUPING=grouping, **forms, **shape)
        hidden = Rows(requantized or plain, up.channels)
        if requantized:
            small = {"ROWS": 128 if sm == INTERPRETER else 8, "COLUMNS": 256}
            self.requantize = kernel(requantize_kernel, GROUPING=grouping, DTYPE=up.float_type, RESULT=hidden, **small)

        self.gemms = _gemms([p.layout for p in projections], activation, kind, grouping, source, hidden)
        self.tables = [tilings.table_for(gemm.weights, gemm.on_fp8_cores, sm) for gemm in self.gemms]
        if batch_invariant:
            self.tables = [tilings.one_for_all(table) for table in self.tables]
        self._loaded: dict[int, list[Bound]] = {}
        self.hopper_from: float = math.inf
        """The Hopper loop runs from this many picks for each slot on, and the plain one below."""
        if hopper.takes(self.gemms, sm):
            self.hopper_from = 0 if batch_invariant else hopper.FEWEST_PICKS

        self.output = kind.output
        if kind.layout == "rows":
            self.group = kernel(group_kernel, AT_ONCE=512), kernel(group_kernel, num_warps=16, AT_ONCE=8192)
            forms = {"PARTIALS": Rows(plain, self.gemms[-1].result_width), "RESULT": kind.output}
            weights_here = not any(gemm.applies_router_weights for gemm in self.gemms)
            self.sum = kernel(
                sum_kernel, num_warps=2, HIDDEN=up.inputs, APPLIES_ROUTER_WEIGHTS=weights_here, **forms, **shape
            )

    def _kernels(self, bucket: int) -> list[Bound]:
        if bucket not in self._loaded:
            pairs = zip(self.gemms, self.tables, strict=True)
            self._loaded[bucket] = [load_gemm(gemm, table[bucket], self.device) for gemm, table in pairs]
        return self._loaded[bucket]

    @functools.cached_property
    def hopper(self) -> hopper.HopperGemms:
        return hopper.HopperGemms(self.gemms, [projection.tensors["elements"] for projection in self.projections])

    def warm_up(self) -> None:
        if self.hopper_from < math.inf:
            _ = self.hopper
        if self.hopper_from > 0:
            for bucket in range(tilings.bucket_of(self.hopper_from) + 1):
                self._kernels(bucket)

    def __call__(self, source: RowMemory, picks: Picks | Groups, rows: int, output: int, picks_per_slot: float) -> None:
        """`picks_per_slot` is a guess, by which the tiling is chosen."""
        launches = Launches(self, source, picks, rows, output)
        launches.prepare()
        if picks_per_slot >= self.hopper_from:
            launches.multiply_on_hopper()
        else:
            *first, down = self._kernels(tilings.bucket_of(picks_per_slot))
            for index, kernel in enumerate(first):
                launches.multiply(index, kernel)
            launches.requantize()
            launches.multiply(-1, down)
        launches.sum()


class Launches:
    """The scratch memory and the launches of one call. It is given `Picks` for "rows", and otherwise `Groups`."""

    def __init__(self, pipeline: Pipeline, source: RowMemory, picks: Picks | Groups, rows: int, output: int) -> None:
        self._pipeline, self._source, self._rows, self._output = pipeline, source, rows, output
        self._picks = picks if isinstance(picks, Picks) else None
        up, down = pipeline.gemms[-2:]
        positions, itemsize = rows * picks.top_k, up.weights.dtype.itemsize
        requantized = positions if pipeline.requantize else 0
        decoded_bytes = rows * up.source.width * itemsize if pipeline.decode else 0
        sizes = (
            4 * pipeline.slots,
            4 * positions if self._picks else 0,
            4 * positions * up.result_width if up.reads_gate else 0,
            positions * up.result_width * itemsize,
            requantized * down.source.width,
            round_up(requantized, 4) * down.source.scale_columns * 4,
            # The decoded rows are dead before the partials are written.
            max(decoded_bytes, positions * down.result_width * itemsize if self._picks else 0),
        )
        offsets = list(itertools.accumulate((round_up(size, 256) for size in sizes), initial=0))
        self.scratch = torch.empty(offsets.pop(), dtype=torch.uint8, device=pipeline.device)
        start = self.scratch.data_ptr()
        counts, order, self._gate, self._hidden, values, scales, self._shared = (start + offset for offset in offsets)
        self._requantized = RowMemory(values, scales, 0, positions)
        self._values = self.scratch[offsets[4] : offsets[4] + sizes[4]]
        self._groups = (
            picks
            if isinstance(picks, Groups)
            else Groups(counts, picks.slots, picks.router_weights, order, picks.top_k)
        )

    def _programs(self, width: int) -> int:
        return ceil_div(self._rows, self._pipeline.rows_per_program) * ceil_div(width, _COLUMNS)

    def _resident(self, kernel: Bound) -> int:
        return multiprocessors(self._pipeline.device) * kernel.programs_per_multiprocessor

    def prepare(self) -> None:
        pipeline, picks, decode = self._pipeline, self._picks, self._pipeline.decode
        if picks:
            if decode:
                decode(self._programs(pipeline.gemms[0].source.width), self._source, picks, self._shared)
            pipeline.group[picks.rows * picks.top_k > _FEW_PICKS](pipeline.slots, picks, self._groups)
        elif decode:
            decode(self._resident(decode), self._source, self._groups, self._shared)

    def multiply(self, index: int, kernel: Bound) -> None:
        pipeline, role = self._pipeline, self._pipeline.gemms[index].role
        if role == "down":
            source = self._requantized if pipeline.requantize else RowMemory(self._hidden)
            result = ResultMemory(self._shared if self._picks else self._output)
        else:
            source = RowMemory(self._shared) if pipeline.decode else self._source
            result = ResultMemory(self._gate if role == "gate" else self._hidden, self._gate)
        kernel(self._resident(kernel), source, pipeline.projections[index].memory, self._groups, result)

    def multiply_on_hopper(self) -> None:
        rows = self._source, self._requantized, RowMemory(self._shared if self._picks else self._output)
        weights = [projection.memory for projection in self._pipeline.projections]
        self._pipeline.hopper(rows, weights, self._groups, self._values)

    def requantize(self) -> None:
        if kernel := self._pipeline.requantize:
            kernel(self._resident(kernel), self._hidden, self._groups, self._requantized)

    def sum(self) -> None:
        if self._picks:
            self._pipeline.sum(self._programs(self._pipeline.output.width), self._shared, self._picks, self._output)
