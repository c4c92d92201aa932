"""An `assert_close` on which all ranks fail together."""

from typing import Any

import torch
import torch.distributed as dist

from ep_comm.comm.communicator import Communicator
from ep_comm.data.errors import ArgumentError
from ep_comm.data.quantized import describe
from ep_comm.diff import measure
from ep_comm.diff.report import align, spans

_HEADER = ["rank", "result", "bad rows", "largest error", "first bad rows"]
# The (rtol, atol) of torch.testing.assert_close. Other types must be equal.
_DEFAULTS = {
    torch.float16: (1e-3, 1e-5),
    torch.bfloat16: (1.6e-2, 1e-5),
    torch.float32: (1.3e-6, 1e-5),
    torch.float64: (1e-7, 1e-7),
}


def assert_close(
    actual: torch.Tensor,
    expected: torch.Tensor,
    *,
    rtol: float | None = None,
    atol: float | None = None,
    format: str | None = None,
    group: dist.ProcessGroup | Communicator | None = None,
    name: str = "the tensors",
) -> None:
    """Compare this rank's tensors. If any rank's differ, every rank raises the same `AssertionError`. Collective.

    Elements are compared as in `torch.testing.assert_close`, with the defaults of `actual`'s dtype. With `format`,
    whole rows are compared instead, allowing for the noise that the format leaves in a MoE layer's output.
    `group` is the default process group if there is one. Virtual ranks pass their communicator.
    """
    try:
        verdict = _judge(actual, expected, rtol, atol, format)
    except Exception as error:
        # Raising here would leave the other ranks waiting.
        verdict = [f"{type(error).__name__}: {error}", "", "", ""]
    verdicts = _gather(verdict, group)
    if failed := [rank for rank, (result, *_) in enumerate(verdicts) if result != "ok"]:
        table = align([_HEADER, *([str(rank), *row] for rank, row in enumerate(verdicts))])
        ranks = f"rank{'s' * (len(failed) > 1)} {spans(failed)}"
        raise AssertionError("\n".join([f"{name} are not close on {ranks} of {len(verdicts)}", *table]))


def _judge(actual: Any, expected: Any, rtol: float | None, atol: float | None, format: str | None) -> list[str]:
    if not all(isinstance(tensor, torch.Tensor) for tensor in (actual, expected)) or actual.shape != expected.shape:
        return [f"{describe(actual)} is not shaped like {describe(expected)}", "", "", ""]
    if format is not None and (rtol is not None or atol is not None):
        raise ArgumentError("pass either format, or rtol and atol")
    dtype, shape = actual.dtype, (len(actual), actual.shape[1:].numel()) if actual.dim() else (1, 1)
    actual, expected = (tensor.detach().cpu().reshape(shape) for tensor in (actual, expected))
    if format is None:
        default_rtol, default_atol = _DEFAULTS.get(dtype, (0.0, 0.0))
        rtol, atol = default_rtol if rtol is None else rtol, default_atol if atol is None else atol
        close = torch.isclose(actual.double(), expected.double(), rtol, atol)
        if not (rtol or atol or dtype.is_floating_point):
            close = actual == expected  # fp64 can't tell all int64 apart
        bad, errors = ~close.all(dim=1), (actual.double() - expected.double()).abs()
    else:
        errors = measure.row_errors(actual, expected, measure.underflow(dtype, shape[1]))
        tolerance = measure.output_tolerance(torch.tensor(2**0.5 * measure.noise(format, dtype)))
        bad = (errors > tolerance) | ~actual.isfinite().all(dim=1)
    largest = f"{errors.max().item():.3g}" if errors.numel() else ""
    rows = bad.nonzero()[:, 0].tolist()
    return ["differs" if rows else "ok", f"{len(rows)}/{shape[0]}", largest, spans(rows)]


def _gather(verdict: list[str], group: dist.ProcessGroup | Communicator | None) -> list[Any]:
    if isinstance(group, Communicator):
        return group.link.group.meet("a comparison of outputs").exchange(verdict)
    if group is None and not dist.is_initialized():
        return [verdict]
    verdicts: list[Any] = [None] * dist.get_world_size(group)
    dist.all_gather_object(verdicts, verdict, group)
    return verdicts
