"""Measure `ep_comm.balance`: on skewed loads, after a drift, on Granite's real routing, and its time. Needs no GPU.

python -m benchmarks.planner
"""

import time
from pathlib import Path

import numpy as np
from tabulate import tabulate

from ep_comm import balance
from ep_comm.planner.balance import Rows, imbalance, rank_loads

SHAPES = ((16, 4, 5), (32, 16, 3), (64, 8, 9), (128, 32, 5), (256, 32, 9), (256, 144, 2))
"""Experts, ranks and slots."""
LOADS, DRIFT, DEEPSEEK_LAYERS = 100, 0.1, 58


def skewed_loads(experts: int, count: int = LOADS) -> list[tuple[np.ndarray, np.ndarray]]:
    """Each load, and the same with every expert's changed by a normal 10%. Four distributions take turns."""
    random = np.random.default_rng(experts)
    kinds = (
        lambda: random.lognormal(0, 0.5, experts),
        lambda: random.lognormal(0, 1.2, experts),
        lambda: random.permutation(np.arange(1, experts + 1) ** -random.uniform(0.5, 1.3)),
        lambda: random.exponential(1, experts),
    )
    shares = [kinds[index % len(kinds)]() for index in range(count)]
    loads = [np.round(1e6 * share / share.sum()) for share in shares]
    return [(load, np.round(load * random.normal(1, DRIFT, experts).clip(0))) for load in loads]


def busiest(load: np.ndarray, table: Rows) -> float:
    return imbalance(rank_loads(load, table))


def moved(before: Rows, after: Rows) -> int:
    return sum(len(set(new) - set(old)) for old, new in zip(before, after, strict=True))


def on_skewed_loads(experts: int, ranks: int, slots: int) -> dict[str, object]:
    results = []
    for load, drifted in skewed_loads(experts):
        start = time.process_time()
        first = balance(load, ranks, slots)
        middle = time.process_time()
        second = balance(drifted, ranks, slots, first)
        seconds = (middle - start, time.process_time() - middle)
        figures = busiest(load, first), busiest(drifted, first), busiest(drifted, second), moved(first, second)
        results.append((*figures, *(DEEPSEEK_LAYERS * each for each in seconds)))
    names = ("busiest / mean", "after the drift", "planned again", "experts moved", "s for 58 layers", "with current")
    return {"experts, ranks, slots": f"{experts}, {ranks}, {slots}"} | dict(
        zip(names, np.mean(results, 0), strict=True)
    )


def on_granite(ranks: int) -> dict[str, object]:
    """Means over the 24 layers. Each layer has its own table, with one spare slot a rank."""
    texts = np.load(Path(__file__).with_name("granite_load.npz"))
    planned, measured, unlike = (texts[name].sum(axis=0) for name in ("planned", "measured", "unlike"))
    linear = np.arange(planned.shape[1]).reshape(ranks, -1).tolist()
    tables = [balance(load, ranks, len(linear[0]) + 1) for load in planned]

    def mean(*loads: np.ndarray) -> float:
        return float(np.mean([list(map(busiest, layers, tables)) for layers in loads]))

    return {
        "ranks": ranks,
        "linear placement": np.mean([busiest(load, linear) for load in measured]),
        "the planned text": mean(planned),
        "other topics": mean(measured),
        "each 512 tokens of them": mean(*texts["measured"]),
        "the model card": mean(unlike),
    }


def main() -> None:
    for rows in ([on_granite(ranks) for ranks in (4, 8, 16)], [on_skewed_loads(*shape) for shape in SHAPES]):
        print(tabulate(rows, "keys", "github", ".3f"), end="\n\n")


if __name__ == "__main__":
    main()
