"""The causes that more than one stage can have."""

from collections.abc import Callable

import torch

from ep_comm.diff.recording import Call
from ep_comm.diff.report import Cause


def nan_began(bad_rows: torch.Tensor, where: str) -> Cause | None:
    if bad_rows.isfinite().all(dim=1).any():
        return None
    return Cause("nan", f"{'A NaN' if bad_rows.isnan().any() else 'An infinity'} began {where}.")


def stale(
    call: Call, count: int, what: str, found_in: Callable[[Call], torch.Tensor | None], has_gaps: bool = False
) -> Cause | None:
    """`found_in` says which of `count` bad rows an earlier call also has. All must turn up somewhere.

    But a buffer that `has_gaps` also holds rows that no call wrote, so a quarter will do.
    """
    found, latest = torch.zeros(count, dtype=torch.bool), None
    for earlier in call.earlier():
        if (hits := found_in(earlier)) is not None and hits.any():
            found, latest = found | hits, latest or f"step {earlier.step}, layer {earlier.layer}"
            if found.all():
                return Cause("stale_rows", f"The rows are stale: they hold {what} of {latest}.")
    if has_gaps and (some := int(found.sum())) >= max(2, count / 4):
        return Cause("stale_rows", f"The rows are stale: {some} of them hold {what} of {latest}, or of earlier calls.")
    return None


def share(rank: int | None, times: int, how: str) -> Cause:
    """A `rank` of None is alone in its group, where its number would always be 0."""
    name, words = ("share_missing", "is missing") if times == 0 else ("share_counted_twice", "is counted twice")
    whose = "This rank's own" if rank is None else f"Rank {rank}'s"
    return Cause(name, f"{whose} share {words}: {how}.")


def weights_twice(where: str) -> Cause:
    return Cause("router_weights_twice", f"The router weights are applied twice: {where}.")
