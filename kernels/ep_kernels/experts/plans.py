"""What is compiled for the batches of one size: the GEMMs, on either loop, and the conversions that they need."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from ep_kernels.experts.arguments import Gemm, Grouping, Operands, Rows
from ep_kernels.experts.conversions import decode_groups_kernel, decode_rows_kernel, requantize_kernel
from ep_kernels.experts.gemm import gemm_kernel
from ep_kernels.experts.hopper.gemms import HopperGemm
from ep_kernels.experts.prefetching import bytes_ahead
from ep_kernels.experts.tilings import Tiling
from ep_kernels.experts.weight_layout import WeightLayout
from ep_kernels.numerics.sizes import power_of_two_above
from ep_kernels.runtime.launch import INTERPRETER, Bound, architecture, load, multiprocessors

COLUMNS = 1024
"""Of a program that converts or sums rows."""


@dataclasses.dataclass(frozen=True)
class BatchKind:
    """What a pipeline is compiled for, besides the weights."""

    layout: str
    source: Rows
    output: Rows


class Persistent(NamedTuple):
    """A kernel whose programs all run at once, and loop over the work."""

    kernel: Bound
    programs: int


def _persistent(kernel: Bound, device: torch.device) -> Persistent:
    return Persistent(kernel, multiprocessors(device) * kernel.programs_per_multiprocessor)


def rows_per_program(device: torch.device) -> int:
    return 64 if architecture(device) == INTERPRETER else 1


def describe_gemms(
    layouts: Sequence[WeightLayout], activation: Any, kind: BatchKind, grouping: Grouping, source: Rows, hidden: Rows
) -> tuple[Gemm, ...]:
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
    weights_here = weights_here and not on_input and activation.output_norm_eps is None
    return *gemms, Gemm("down", grouping, hidden, down, *result, applies_router_weights=weights_here)


def load_gemm(gemm: Gemm, tiling: Tiling, device: torch.device) -> Bound:
    options = {"num_warps": tiling.warps, "maxnreg": tiling.registers}
    return load(gemm_kernel, device, overlap=True, GEMM=gemm, TILING=tiling, **options)


class PlainGemm:
    """`hidden` is the intermediate's form. "up" requantizes to it, if it must be and the tiles are wide enough."""

    def __init__(self, gemm: Gemm, tiling: Tiling, hidden: Rows, device: torch.device) -> None:
        channels = tiling.outputs // (2 if gemm.weights.gated else 1)
        if gemm.role == "up" and not hidden.encoding.is_plain and channels % hidden.encoding.block == 0:
            gemm = dataclasses.replace(gemm, requantized=hidden)
        self.gemm, self.tiling = gemm, tiling
        self._kernel, self.programs = _persistent(load_gemm(gemm, tiling, device), device)
        self._prefetched = bytes_ahead(tiling.outputs, self._kernel.programs_per_multiprocessor)
        self.piece_elements = self.programs * tiling.rows * tiling.outputs if tiling.least_saving else 0

    def __call__(self, operands: Operands, scratch: torch.Tensor, positions: int) -> None:
        self._kernel(self.programs, *operands, self._prefetched)


class Decoding:
    """Brings a batch's rows into the form that `up` reads, in tiles of `rows` by `columns`."""

    def __init__(self, up: Gemm, kind: BatchKind, device: torch.device) -> None:
        options: dict[str, Any] = {"SOURCE": kind.source, "RESULT": up.source, "INPUTS": up.weights.inputs}
        if kind.layout == "rows":
            kernel, rows, warps = decode_rows_kernel, rows_per_program(device), 2
        else:
            kernel, rows, warps = decode_groups_kernel, max(4, rows_per_program(device)), 4
            options["GROUPING"] = up.grouping
        # A folded row's scale depends on all its values.
        self.columns = max(COLUMNS, power_of_two_above(up.source.width)) if up.is_folded else COLUMNS
        self.rows = max(1, rows * COLUMNS // self.columns)
        options |= {"ROWS": self.rows, "COLUMNS": self.columns, "num_warps": min(max(warps, self.columns // 1024), 16)}
        self.kernel, self.programs = _persistent(load(kernel, device, overlap=True, **options), device)


class Plan:
    def __init__(self, loaded: Sequence[PlainGemm | HopperGemm], kind: BatchKind, device: torch.device) -> None:
        self.loaded, self.up, self.down = loaded, loaded[-2].gemm, loaded[-1].gemm
        self.piece_elements = max(own.piece_elements for own in loaded)
        self.ticket_count = max(2 * own.programs if own.piece_elements else 0 for own in loaded)
        up, down, is_interpreted = self.up, self.down, architecture(device) == INTERPRETER
        self.requantize = None
        self.decode = Decoding(up, kind, device) if up.source != kind.source or up.is_folded else None
        if down.on_fp8_cores and up.requantized is None:
            options: dict[str, Any] = {"GROUPING": up.grouping, "DTYPE": up.weights.float_type}
            options |= {"RESULT": down.source, "ROWS": 128 if is_interpreted else 8, "COLUMNS": 256}
            self.requantize = _persistent(load(requantize_kernel, device, overlap=True, **options), device)
