"""The format and the global scales of a layer's activations.

They follow from all the layer's experts, whichever this rank loads, since senders and receivers must agree.
"""

import warnings
from collections.abc import Callable, Iterable

from ep_comm.checkpoints.linear import SMALLEST_SCALE, Linear
from ep_comm.checkpoints.names import StoredLayer
from ep_comm.checkpoints.schemes import SMOOTHING, Schemes
from ep_comm.checkpoints.unquantized import has_no_scales
from ep_comm.data.errors import CheckpointError
from ep_comm.data.formats import encoding_of
from ep_comm.data.printable import printable


def shared_format(schemes: Schemes, linears: Iterable[Linear]) -> str:
    """A token travels once for all its experts, so where they call for different formats it isn't quantized."""
    format = None
    for linear in linears:
        own = "none" if linear.has(SMOOTHING) else schemes.presumed(linear).format
        if own == "none" or format not in (None, own):
            return "none"
        format = own
    return format or "none"


def unweighted_format(format: str) -> str:
    """For experts that take a token times its router weight. The token travels without it, and so is larger than
    what their input scales were calibrated for.
    """
    if not encoding_of(format).has_global_scale:
        return format
    return "fp8_token" if format == "fp8_tensor" else "none"


def check_smoothing(layer: StoredLayer) -> None:
    """A quantizer smooths an input for all the experts or for none, so factors that only some have were lost."""
    if not any(ending.endswith(SMOOTHING) for ending in layer.linear("up", 0).layer_endings):
        return
    for roles in (("gate", "up"), ("down",)):
        linears = [linear for linear in layer.linears(*roles) if not has_no_scales(linear)]
        lacking = [linear for linear in linears if not linear.has(SMOOTHING)]
        if 0 < len(lacking) < len(linears):
            lacking[0].tensor(SMOOTHING)  # raises


def _calibrations(schemes: Schemes, linears: Iterable[Linear]) -> tuple[list[float], list[Linear]]:
    """The global scales that were calibrated, and the projections that have none."""
    scales, uncalibrated = [], []
    for linear in linears:
        convention = schemes.presumed(linear)
        stored = linear.scalar(convention.input_scale, least=0) if linear.has(convention.input_scale) else 0
        if stored < SMALLEST_SCALE:
            uncalibrated.append(linear)
        else:
            scales.append(1 / stored if convention.input_scale_divides else stored)
    return scales, uncalibrated


def global_scale(schemes: Schemes, layer: StoredLayer, format: str, top_k: Callable[[], int]) -> float | None:
    """The smallest that any expert was calibrated for, so that none clips.

    An expert that calibration never reached adds nothing: every token was measured at the experts that it did reach.
    """
    if not encoding_of(format).has_global_scale:
        return None
    scales, uncalibrated = _calibrations(schemes, layer.linears("gate", "up"))
    if uncalibrated:
        first = uncalibrated[0]
        if not scales:
            first.scalar(schemes.presumed(first).input_scale)  # raises, and says what is wrong with it
        experts = sorted({linear.expert for linear in uncalibrated})
        lost = [expert for expert in experts if _lost_its_scales(schemes, layer, expert)]
        if lost and len(lost) >= top_k():
            up = layer.linear("up", lost[0])
            raise CheckpointError(
                f"{up.store.path}: {up.stem}.{schemes.presumed(up).input_scale} is missing or 0. "
                f"Calibration did reach experts {lost}, whose down projections have scales, so their tokens could clip"
            )
        warnings.warn(
            f"{printable(str(first.store.path))}: calibration never reached experts {experts}: "
            f"{printable(first.stem)}.{schemes.presumed(first).input_scale} is missing or 0, "
            "so they use the layer's scale",
            stacklevel=2,
        )
    return min(scales)


def _lost_its_scales(schemes: Schemes, layer: StoredLayer, expert: int) -> bool:
    calibrated = [role for role in layer.roles if _calibrations(schemes, [layer.linear(role, expert)])[0]]
    return calibrated == ["down"]


def hidden_global_scale(schemes: Schemes, layer: StoredLayer) -> float | None:
    """For the input of the down projection, which most backends quantize dynamically. So it may be absent.

    Experts share their tokens but not their intermediate, so one's range says nothing about another's.
    """
    if not encoding_of(shared_format(schemes, layer.linears("down"))).has_global_scale:
        return None
    scales, uncalibrated = _calibrations(schemes, layer.linears("down"))
    return None if uncalibrated else min(scales)
