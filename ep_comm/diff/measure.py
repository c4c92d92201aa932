"""How far apart two rows are, and how far apart the formats allow them to be."""

import torch

from ep_comm.data.formats import encoding_of
from ep_comm.diff.assignment import clear_partners

# The error that rounding leaves in a row, relative to its norm. fp32 allows for TF32 matmuls.
_NOISE = {"fp32": 2**-10, "fp16": 2**-10, "bf16": 2**-7.5, "int8": 0.02, "e4m3": 0.03, "e2m1": 0.13}
MARGIN = 4.0
"""Gated experts roughly double the noise of their input, and the worst row has about twice the usual noise."""
LOOSEST = 0.75
"""A row of zeros is off by 1, and an unrelated row by 1.4."""


def noise(format: str, dtype: torch.dtype) -> float:
    return _NOISE[encoding_of(format, dtype).element]


def output_tolerance(noise: torch.Tensor) -> torch.Tensor:
    return (MARGIN * noise).clamp(max=LOOSEST)


def norms(rows: torch.Tensor) -> torch.Tensor:
    """In fp64, since faults give values whose squares overflow fp32."""
    return torch.linalg.vector_norm(rows, dim=-1, dtype=torch.float64)


def row_errors(actual: torch.Tensor, expected: torch.Tensor, floor: torch.Tensor | float = 0.0) -> torch.Tensor:
    """|actual - expected| over the largest of their norms and `floor`. Infinite if only one row is finite."""
    ours, theirs = norms(actual), norms(expected)
    errors = norms(actual.double() - expected.double()) / torch.maximum(ours, theirs).clamp(min=floor).clamp(min=1e-300)
    either, both = ours.isfinite() | theirs.isfinite(), ours.isfinite() & theirs.isfinite()
    return torch.where(both, errors, torch.where(either, torch.inf, 0.0))


def bit_errors(actual: torch.Tensor, expected: torch.Tensor) -> torch.Tensor:
    """`row_errors` of fp32 rows, but above zero wherever a bit differs, as between 0 and -0."""
    differs = (actual.view(torch.int32) != expected.view(torch.int32)).any(dim=1)
    return torch.where(differs, row_errors(actual, expected).clamp(min=torch.finfo(torch.float64).tiny), 0.0)


def peakedness(rows: torch.Tensor) -> torch.Tensor:
    """1 for Gaussian rows, and more as outliers make up their norm, which then hides the other channels' error."""
    gaussian_norms = rows.abs().mean(dim=1, dtype=torch.float64) * (rows.shape[1] * torch.pi / 2) ** 0.5
    return (norms(rows) / gaussian_norms).nan_to_num(1, 1, 1).clamp(min=1)


def explains(errors: torch.Tensor, without: torch.Tensor, tolerance: torch.Tensor | float) -> bool:
    """A hypothesis must fit every row. Tolerances can be wide, so it must also not make most rows fit worse."""
    return bool((errors <= tolerance).all() and (errors <= without).double().mean() > 0.75)


def underflow(dtype: torch.dtype, width: int) -> float:
    """The norm of a row below which `dtype` no longer rounds in proportion."""
    return torch.finfo(dtype).tiny * width**0.5


def nearest(rows: torch.Tensor, candidates: torch.Tensor) -> torch.Tensor:
    """For each row, the index of an equal candidate, or else of a close one. Rows that aren't finite count as zero."""
    ours, theirs = rows.double().nan_to_num(0, 0, 0), candidates.double().nan_to_num(0, 0, 0)

    def closeness(some: torch.Tensor, others: torch.Tensor) -> torch.Tensor:
        return -torch.cdist(ours[some], theirs[others]) / norms(ours[some]).clamp(min=1e-30)[:, None]

    signs = ours.sign().char(), theirs.sign().char()
    return clear_partners(closeness, signs, signs, -torch.inf, -1e-6, 0).clamp(min=0)


def found_among(rows: torch.Tensor, candidates: torch.Tensor, tolerance: float) -> torch.Tensor:
    """bool by row: it is finite, not zero, and within `tolerance` of a candidate."""
    if not len(candidates) or not len(rows) or candidates.shape[1] != rows.shape[1]:
        return torch.zeros(len(rows), dtype=torch.bool)
    size = norms(rows)
    return (row_errors(rows, candidates[nearest(rows, candidates)]) <= tolerance) & (size > 0) & size.isfinite()


def fit_width(rows: torch.Tensor, width: int) -> torch.Tensor:
    """Cut, or padded with zeros."""
    return torch.nn.functional.pad(rows, (0, width - rows.shape[1]))
