"""Compares the block-scaled loop with the plain loop, once for each shape of experts on a device.

The GEMMs are compared one at a time. Rounding the intermediate to 4 bits costs more than many a fault would, so the
plain loop's intermediate is rounded in the same way, and both second GEMMs read the same values.
"""

import dataclasses
import logging
import threading
from collections.abc import Sequence

import torch

from ep_comm.data.errors import UnavailableError
from ep_comm.data.formats import FORMATS, encoding_of
from ep_comm.data.projection import Projection
from ep_comm.data.weights import ExpertWeights
from ep_comm.experts.triton_packing import pack_plain, pack_swizzled, swizzled_encoding
from ep_kernels.experts import plain
from ep_kernels.experts.arguments import Groups, Operands, PieceMemory, ResultMemory, RowMemory, Rows
from ep_kernels.experts.block_scaled import gemms as block_scaled
from ep_kernels.experts.block_scaled.tilings import MOST_SHORT_PICKS
from ep_kernels.experts.plans import LoadedGemm
from ep_kernels.experts.problem import Packed, Problem
from ep_kernels.experts.tile_model import Demand
from ep_kernels.numerics.dequantize import dequantize_torch
from ep_kernels.numerics.encoding import Encoding
from ep_kernels.numerics.quantize import quantize_torch
from ep_kernels.numerics.scale_layout import SWIZZLED
from ep_kernels.runtime.launch import address, architecture, multiprocessors

_log = logging.getLogger("ep_comm.experts")

_COUNTS = (133, 19)
"""Of the two slots. The first passes a tall tile and a tile of scales, and the second starts in the middle of both."""
_ROWS = sum(_COUNTS)
_GLOBAL_SCALE = 16.0
"""A power of two, so that the plain loop reads exactly the same values."""
_SCALES_NEAR_1 = {"e8m0": range(124, 129), "e4m3": range(0x20, 0x44)}
# For the whole of a result, and for its worst row. A value on the edge between two codes may be rounded either way.
_QUANTIZED_LIMITS, _FLOAT_LIMITS = (0.04, 0.55), (0.01, 0.02)

_passed: set[object] = set()
_lock = threading.Lock()

_Matrix = tuple[torch.Tensor, torch.Tensor | None]
"""Values, and their scales."""


def compare_once(weights: ExpertWeights, packed: Sequence[Packed]) -> None:
    key = weights.device, weights.activation, *(projection.layout for projection in packed)
    with _lock:
        if key not in _passed:
            compare(weights)
            _passed.add(key)


def compare(weights: ExpertWeights) -> None:
    """On random experts that are stored like `weights`, whose own values could hide a fault: they may be zeros."""
    stored, generator = swizzled_encoding(weights), torch.Generator(weights.device).manual_seed(0)
    assert stored is not None
    gate, up, down = (own and _random_like(own, stored, generator) for own in (weights.gate, weights.up, weights.down))
    assert up is not None and down is not None
    scale = weights.hidden_global_scale and _GLOBAL_SCALE
    probe = _Probe(
        dataclasses.replace(weights, expert_ids=(0, 1), gate=gate, up=up, down=down, hidden_global_scale=scale)
    )
    for format in FORMATS:
        if encoding_of(format).scale_layout == SWIZZLED and block_scaled.can_multiply(encoding_of(format), stored):
            probe.compare(format, _uneven((_ROWS, weights.hidden_size), generator))
            _log.info("on %s, the block-scaled loop matches the plain loop in format %r", weights.device, format)


def _uneven(shape: tuple[int, int], generator: torch.Generator) -> torch.Tensor:
    """About 1 in size, which differs from block to block, so that a misplaced scale shows."""
    (rows, columns), device = shape, generator.device
    powers = torch.randint(-3, 2, (rows, columns // 32 + 1), generator=generator, device=device)
    sizes = powers.float().exp2().repeat_interleave(32, dim=1)[:, :columns]
    return torch.randn(shape, generator=generator, dtype=torch.float32, device=device) * sizes


def _random_like(model: Projection, stored: Encoding, generator: torch.Generator) -> Projection:
    """Its outputs have about the size of its inputs."""
    (_, outputs, inputs), slots = model.shape, len(_COUNTS)

    def codes(choices: range, columns: int) -> torch.Tensor:
        shape, device = (slots, outputs, columns), generator.device
        return torch.randint(choices.start, choices.stop, shape, generator=generator, dtype=torch.uint8, device=device)

    values, size = codes(range(256), inputs // stored.packing), 3.0
    if stored.element == "e4m3":
        values, size = (values & 0xBF).view(torch.float8_e4m3fn), 0.5  # Below 2, so no NaN.
    scales = codes(_SCALES_NEAR_1[stored.scale], stored.scale_columns(inputs)).view(stored.scale_dtype)
    multiplier = torch.full((slots,), inputs**-0.5 / size, dtype=torch.float32, device=generator.device)
    bias = None if model.bias is None else _uneven((slots, outputs), generator) / 2
    return Projection(model.element, values, scales, (1, stored.block), multiplier=multiplier, bias=bias)


class _Probe:
    """A batch in the layout "rows", with one pick a row, whose order scatters each slot's rows."""

    def __init__(self, weights: ExpertWeights) -> None:
        self._weights, self._device = weights, weights.device
        self._swizzled, self._plain = pack_swizzled(weights), pack_plain(weights)
        self._global_scale = torch.full((1,), _GLOBAL_SCALE, dtype=torch.float32, device=self._device)
        self._counts = torch.tensor(_COUNTS, dtype=torch.int32, device=self._device)
        self._order = torch.arange(_ROWS, dtype=torch.int32, device=self._device) * 7 % _ROWS
        self._shares = torch.linspace(0.5, 1, _ROWS, dtype=torch.float32, device=self._device)

    def compare(self, format: str, x: torch.Tensor) -> None:
        arrived = Rows(encoding_of(format), x.shape[1])
        rows = quantize_torch(x, self._global_scale, arrived.encoding)
        floats = Rows(encoding_of("none", self._weights.dtype), arrived.width)
        plain_up, plain_down = plain.load_gemms(self._problem(self._plain, floats), None)
        plain_hidden, _ = self._run(plain_up, self._plain[0], (self._decode(rows, arrived), None))
        for picks in (1, MOST_SHORT_PICKS + 1):
            demand = Demand(len(_COUNTS), picks, multiprocessors(self._device))
            up, down = block_scaled.load_gemms(self._problem(self._swizzled, arrived), demand)
            hidden, form = self._run(up, self._swizzled[0], rows), down.gemm.source
            rounded = self._decode(quantize_torch(plain_hidden, self._global_scale, form.encoding), form)
            decoded, limits = self._decode(hidden, form), _FLOAT_LIMITS if form.encoding.is_plain else _QUANTIZED_LIMITS
            self._judge(decoded, rounded, limits, f"first GEMM in {format!r}")
            expected, _ = self._run(plain_down, self._plain[1], (decoded, None))
            actual, _ = self._run(down, self._swizzled[1], hidden)
            self._judge(actual, expected, _FLOAT_LIMITS, f"second GEMM in {format!r}")

    def _problem(self, packed: Sequence[Packed], arrived: Rows) -> Problem:
        floats = encoding_of("none", self._weights.dtype)
        output, hidden = Rows(floats, arrived.width), Rows(floats, packed[0].layout.channels)
        sm = architecture(self._device)
        return Problem(packed, self._weights.activation, "rows", arrived, output, output, hidden, sm)

    def _decode(self, matrix: _Matrix, form: Rows) -> torch.Tensor:
        global_scale = self._global_scale if form.encoding.has_global_scale else None
        return dequantize_torch(*matrix, global_scale, form.encoding).to(self._weights.dtype).contiguous()

    def _run(self, loaded: LoadedGemm, projection: Packed, source: _Matrix) -> _Matrix:
        form = loaded.gemm.requantized or Rows(encoding_of("none", self._weights.dtype), loaded.gemm.result_width)
        shape = _ROWS, form.width // form.encoding.packing
        values = torch.zeros(shape, dtype=form.encoding.value_dtype, device=self._device)
        scales = form.encoding.empty_scales(_ROWS, form.width, self._device)
        tables = address(self._counts), len(_COUNTS), address(self._shares), address(self._order)
        operands = Operands(
            RowMemory(address(source[0]), address(source[1]), address(self._global_scale), _ROWS),
            projection.memory,
            Groups(*tables, last_pick=_ROWS - 1),
            ResultMemory(RowMemory(address(values), address(scales), 0, _ROWS)),
            PieceMemory(0, 0),
        )
        loaded.kernel(loaded.programs, *loaded.arguments(operands, _ROWS))
        return values, scales

    def _judge(self, actual: torch.Tensor, expected: torch.Tensor, limits: tuple[float, float], what: str) -> None:
        errors, sizes = (actual.float() - expected.float()).norm(dim=1), expected.float().norm(dim=1)
        typical = sizes.square().mean().sqrt()
        whole, worst = (errors.norm() / sizes.norm()).item(), (errors / sizes.maximum(typical)).max().item()
        if not (whole <= limits[0] and worst <= limits[1]):
            raise UnavailableError(
                f"the block-scaled loop gives wrong results on {self._device} (sm_{architecture(self._device)}): its "
                f"{what} differs from the plain loop's by {whole:.1%}, and by {worst:.1%} in the worst row. "
                'Use Experts(weights, loop="plain"), and please report this'
            )
