"""What is compiled for the batches of one size: the GEMMs, on any loop, and the conversions that they need."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import torch
import triton

from ep_kernels.experts.arguments import Gemm, Operands, Rows
from ep_kernels.experts.conversions import decode_groups_kernel, decode_rows_kernel, requantize_kernel
from ep_kernels.experts.fused_gemms import FusedGemms
from ep_kernels.experts.problem import Problem
from ep_kernels.numerics.sizes import power_of_two_above
from ep_kernels.runtime.launch import INTERPRETER, Bound, architecture, load, multiprocessors

COLUMNS = 1024
"""Of a program that converts rows."""


class LoadedGemm(Protocol):
    """A GEMM on any main loop. `piece_elements` is 0 if it never cuts tiles."""

    gemm: Gemm
    kernel: Bound
    programs: int
    piece_elements: int

    def arguments(self, operands: Operands, positions: int) -> tuple[Any, ...]:
        """Of `kernel`, for every launch on this memory."""


class Grid(NamedTuple):
    """A kernel, and the programs to launch."""

    kernel: Bound
    programs: int


def load_persistent(kernel: triton.JITFunction, device: torch.device, **options: Any) -> Grid:
    """For a kernel whose programs all run at once, and loop over the work."""
    bound = load(kernel, device, overlap=True, **options)
    return Grid(bound, multiprocessors(device) * bound.programs_per_multiprocessor)


def rows_per_program(device: torch.device) -> int:
    return 64 if architecture(device) == INTERPRETER else 1


class Decoding:
    """Brings a batch's rows into the form that `up` reads, in tiles of `rows` by `columns`."""

    def __init__(self, up: Gemm, arrived: Rows, device: torch.device) -> None:
        options: dict[str, Any] = {"SOURCE": arrived, "RESULT": up.source, "INPUTS": up.weights.inputs}
        if up.batch_layout == "rows":
            kernel, rows, warps = decode_rows_kernel, rows_per_program(device), 2
        else:
            kernel, rows, warps = decode_groups_kernel, max(4, rows_per_program(device)), 4
            options |= {"MASKED": up.batch_layout == "masked", "MOST_SLOTS": up.most_slots}
        # A folded row's scale depends on all its values.
        self.columns = max(COLUMNS, power_of_two_above(up.source.width)) if up.is_folded else COLUMNS
        self.rows = max(1, rows * COLUMNS // self.columns)
        options |= {"ROWS": self.rows, "COLUMNS": self.columns, "num_warps": min(max(warps, self.columns // 1024), 16)}
        self.kernel, self.programs = load_persistent(kernel, device, **options)


class Plan:
    """It has either a kernel for each GEMM, or one that is `fused`."""

    def __init__(self, loaded: Sequence[LoadedGemm] | FusedGemms, problem: Problem) -> None:
        self.loaded: Sequence[LoadedGemm] = ()
        self.fused = None
        if isinstance(loaded, FusedGemms):
            self.fused, self.gemms = loaded, [half.gemm for half in loaded.halves]
            self.piece_elements, self.ticket_count = loaded.piece_elements, loaded.ticket_count
        else:
            self.loaded, self.gemms = loaded, [own.gemm for own in loaded]
            self.piece_elements = max(own.piece_elements for own in loaded)
            self.ticket_count = max(2 * own.programs if own.piece_elements else 0 for own in loaded)
        self.up, self.down = self.gemms[-2:]
        up, down, arrived, device = self.up, self.down, problem.arrived, problem.device
        self.requantize = None
        self.decode = Decoding(up, arrived, device) if up.source != arrived or up.is_folded else None
        # A fused second GEMM requantizes its own rows.
        self.keeps_unquantized = down.on_fp8_cores and up.requantized is None
        if self.keeps_unquantized and not self.fused:
            options: dict[str, Any] = {"MOST_SLOTS": up.most_slots, "DTYPE": up.weights.float_type}
            options |= {"RESULT": down.source, "ROWS": 128 if problem.sm == INTERPRETER else 8, "COLUMNS": 256}
            self.requantize = load_persistent(requantize_kernel, device, **options)
