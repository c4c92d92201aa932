"""How far a rank's partial sums and its output may be from fp32."""

import math

import torch

from ep_comm.data.formats import encoding_of

# Rounding x, three weights, the intermediate, the partial and the sum to 16 bits adds up to about 1.3 half-ulps in
# a typical row. In fp32, the order of the sums and the exponential's last bits count for more than rounding.
_TOLERANCES = {torch.bfloat16: 3 * 2.0**-8, torch.float16: 3 * 2.0**-11, torch.float32: 2e-5}
_HALF_ULPS = {"e4m3": 2.0**-4, "e2m1": 2.0**-2}


def tolerance(dtype: torch.dtype, intermediate_format: str) -> float:
    """The largest relative L2 error of a row. A backend that quantizes between its GEMMs is allowed that rounding."""
    return _TOLERANCES[dtype] + _HALF_ULPS.get(encoding_of(intermediate_format).element, 0.0)


def row_errors(actual: torch.Tensor, expected: torch.Tensor, least_size: torch.Tensor | None = None) -> torch.Tensor:
    """Each row's relative L2 error. It is infinite for a NaN, and for anything but zero where zero is expected."""
    distance, size = (actual.double() - expected).norm(dim=1), expected.double().norm(dim=1)
    size = size if least_size is None else size.maximum(least_size)
    return torch.where(distance == 0, 0, distance / size).nan_to_num(math.inf, math.inf)


def worst(errors: torch.Tensor) -> float:
    return errors.max().item() if len(errors) else 0.0


def rows_beyond(errors: torch.Tensor, limit: float) -> str | None:
    count = int((errors > limit).sum())
    return f"{count} of {len(errors)} rows are off, by up to {worst(errors):.1e}" if count else None


def rows_unlike_rounded(errors: torch.Tensor) -> str | None:
    """Against a reference that rounds its intermediate as the experts do, rows are as close as 16-bit ones.

    Only in a few does a value on the edge between two codes go the other way.
    """
    limit = _TOLERANCES[torch.bfloat16]
    if (count := int((errors > limit).sum())) <= 1 + len(errors) // 4:
        return None
    return f"{count} of {len(errors)} rows are more than {limit:.1e} from fp32 with the same rounding between the GEMMs"
