"""Packs weights for the main loops that may run them, and tells what those make of each activation format."""

import functools

import torch

from ep_comm.data.errors import ArgumentError, UnavailableError
from ep_comm.data.formats import FORMATS, encoding_of
from ep_comm.data.weights import ExpertWeights
from ep_comm.experts import first_use
from ep_comm.experts.triton_packing import pack_plain, pack_swizzled, swizzled_encoding
from ep_kernels.experts.arguments import Rows
from ep_kernels.experts.block_scaled import gemms as block_scaled
from ep_kernels.experts.block_scaled import tilings
from ep_kernels.experts.families import describe, families_for
from ep_kernels.experts.problem import Problem, use_fp8_cores
from ep_kernels.runtime.launch import INTERPRETER, architecture

_NEEDS = {
    "block_scaled": "gate, up and down must all be MXFP8, all MXFP4 or all NVFP4, with no smoothing factors",
    "hopper": "it takes up to 256 gated experts in bf16 or fp16, in 4 bits, or in whole fp8 blocks of 128 x 128 with "
    "no bias, at the sizes that docs/architecture.md lists",
}


def _check_device(loop: str, device: torch.device) -> None:
    sm = architecture(device)
    if (loop == "hopper" and sm != 90) or (loop == "block_scaled" and INTERPRETER != sm < 90):
        wanted = "sm_90" if loop == "hopper" else "sm_90 or later"
        raise UnavailableError(f"loop {loop!r} needs a GPU of {wanted}, not {f'sm_{sm}' if sm else 'the CPU'}")


def swizzles_by_default(weights: ExpertWeights) -> bool:
    """Only if the checkpoint quantizes its activations to match. Otherwise the plain loop's layout decodes faster."""
    stored = swizzled_encoding(weights) if tilings.is_native(architecture(weights.device)) else None
    return stored is not None and block_scaled.can_multiply(encoding_of(weights.format), stored)


class Loops:
    def __init__(self, weights: ExpertWeights, loop: str) -> None:
        _check_device(loop, weights.device)
        self._loop, self._activation, self._dtype = loop, weights.activation, weights.dtype
        self._hidden_size, self._sm = weights.hidden_size, architecture(weights.device)
        is_asked = loop == "block_scaled" and swizzled_encoding(weights) is not None
        swizzles = is_asked or (loop == "auto" and swizzles_by_default(weights))
        self.packed = pack_swizzled(weights) if swizzles else pack_plain(weights)
        self.formats = tuple(f for f in FORMATS if loop == "auto" or families_for(self._usual_problem(f), False))
        if not self.formats:
            raise ArgumentError(f"loop {loop!r} can't take these weights: {_NEEDS[loop]}")
        if swizzles and weights.device.type == "cuda" and weights.expert_ids:
            first_use.compare_once(weights, self.packed)

    def _usual_problem(self, format: str) -> Problem:
        return self._problem("rows", format, self._hidden_size, self._dtype, self._hidden_size)

    def _problem(self, layout: str, format: str, width: int, output_dtype: torch.dtype, output_size: int) -> Problem:
        up, own = self.packed[-2].layout, functools.partial(encoding_of, dtype=self._dtype)
        arrived = source = Rows(own(format), width)
        if format != "none" and not use_fp8_cores(self.packed[:-1], arrived.encoding, self._sm):
            source = Rows(own("none"), up.padded_inputs)
        hidden = Rows(own("fp8_block" if use_fp8_cores(self.packed, own(format), self._sm) else "none"), up.channels)
        output = Rows(encoding_of("none", output_dtype), output_size)
        return Problem(self.packed, self._activation, layout, arrived, output, source, hidden, self._sm, self._loop)

    def problem(self, layout: str, format: str, width: int, output_dtype: torch.dtype, output_size: int) -> Problem:
        """For batches of this kind. Refuses those that the named loop can't take."""
        problem = self._problem(layout, format, width, output_dtype, output_size)
        if not families_for(problem, False):
            raise ArgumentError(
                f"loop {self._loop!r} can't take {layout!r} batches of {width} columns in {format!r}, with an output "
                f"of {output_size} columns in {output_dtype}; leave out loop= to let the backend choose"
            )
        return problem

    def intermediate_format(self, format: str) -> str:
        encoding = encoding_of(format)
        if block_scaled.requantizes(self.packed, encoding):
            return next(name for name in FORMATS if encoding_of(name) == encoding.row_major)
        return "fp8_block" if use_fp8_cores(self.packed, encoding, self._sm) else "none"

    def describe(self, format: str, batch_invariant: bool) -> str:
        return describe(families_for(self._usual_problem(format), batch_invariant))
