"""The reference's own reading of stored weights. With `Projection.dequantize` it would share the backends' mistakes."""

import math

import torch

from ep_comm.data.weights import Projection

_E2M1 = [sign * size for sign in (1, -1) for size in (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)]
_E8M0 = [*(2.0 ** (code - 127) for code in range(255)), math.nan]


def _look_up(table: list, codes: torch.Tensor) -> torch.Tensor:
    return torch.tensor(table, dtype=torch.float32, device=codes.device)[codes.int()]


def real_weight(stored: Projection, slot: int) -> torch.Tensor:
    """One expert's matrix, as fp32 [outputs, inputs]."""
    if stored.element in ("int4", "e2m1"):
        levels = _E2M1 if stored.element == "e2m1" else range(16)
        weight = _look_up([(low, high) for high in levels for low in levels], stored.values[slot]).flatten(1)
    else:
        weight = stored.values[slot].float()
    outputs, inputs = (torch.arange(size, device=weight.device) for size in weight.shape)
    rows = outputs // stored.block[0]
    columns = inputs // (stored.block[1] or len(inputs)) if stored.group_index is None else stored.group_index[slot]
    if stored.element in ("int4", "int8"):
        middle = 8 if stored.element == "int4" else 128
        weight = weight - (middle if stored.zeros is None else stored.zeros[slot][rows][:, columns])
    if stored.scales is not None:
        scales = stored.scales[slot]
        weight = weight * (_look_up(_E8M0, scales) if scales.dtype == torch.uint8 else scales.float())[rows][:, columns]
    for factor in (stored.input_multiplier, stored.multiplier):
        weight = weight if factor is None else weight * factor[slot]
    return weight
