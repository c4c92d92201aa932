"""Checks that the backends' outputs agree, and sets our times beside the fastest of stock's."""

import math
import statistics
from collections.abc import Mapping
from typing import Any

from tabulate import tabulate

from benchmarks.end_to_end.contender import OURS

Result = Mapping[str, Any]

LARGEST_DISTANCE = 1 / 3
"""Rounding sends some tokens of a deep random model to other experts, so right backends differ too."""


def _difference(first: list[float], second: list[float]) -> float:
    mean = statistics.fmean(abs(a - b) for a, b in zip(first, second, strict=True))
    return mean if math.isfinite(mean) else math.inf


def distance(ours: Result, stock: Result) -> float:
    """The worst mean difference in log-probability, as a share of what the change of routing does to stock's."""
    shares = []
    for phase in ("prefill", "decode"):
        effect = _difference(*(own["answers"][phase] for own in stock["routings"].values()))
        for routing, own in stock["routings"].items():
            error = _difference(own["answers"][phase], ours["routings"][routing]["answers"][phase])
            shares.append(error / effect if 0 < effect < math.inf else math.inf)
    return max(shares)


def section(name: str, results: Mapping[str, Result], warm_starts: Mapping[str, Result]) -> tuple[str, bool]:
    """A model's part of the report, and whether it holds a comparison."""
    ours, notes, right = results[OURS], [], {}
    for backend, result in results.items():
        if "failed" in result:
            notes.append(f"`{backend}` didn't run: {result['failed']}")
        elif backend != OURS and "failed" not in ours:
            apart = distance(ours, result)
            verdict = "agrees with ours" if apart <= LARGEST_DISTANCE else "DISAGREES with ours, and is left out"
            notes.append(f"`{backend}` ran {result['kernel']}. It {verdict}: the distance is {apart:.2f}.")
            right |= {backend: result} if apart <= LARGEST_DISTANCE else {}
    for backend, result in warm_starts.items():
        outcome = f"failed: {result['failed']}" if "failed" in result else f"took {result['start_s']:.1f} s."
        notes.append(f"A warm start of `{backend}` {outcome}")
    body = _times(ours, right) if right else "There is no comparison."
    return "\n\n".join((f"## {name}", body, "\n".join(f"- {note}" for note in notes))), bool(right)


def _times(ours: Result, stock: Mapping[str, Result]) -> str:
    rows = []
    for routing, own in ours["routings"].items():
        for case, our_ms in own["ms"].items():
            best_ms, best = min((result["routings"][routing]["ms"][case], name) for name, result in stock.items())
            rows.append((routing, case, best, best_ms, our_ms, best_ms / our_ms))
    headers = ("routing", "step, requests or tokens", "fastest stock", "stock, ms", "ours, ms", "stock over ours")
    loads = " and ".join(
        f"{own['busiest']:.1f} times the mean load with {name} routing" for name, own in ours["routings"].items()
    )
    return f"{ours['machine']}. The busiest expert gets about {loads}.\n\n{tabulate(rows, headers, 'github', '.2f')}"
