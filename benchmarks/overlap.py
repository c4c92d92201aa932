"""Time a long layer whose exchange is on a budget of multiprocessors: whole, and in parts that hide the exchange.

    python -m benchmarks.overlap

It runs on one rank that holds all the experts. There is no link to wait for, so a small budget stands in for one.
"""

import argparse
import dataclasses
import statistics
from collections.abc import Callable, Iterator

import torch
from tabulate import tabulate

from benchmarks.experts_problem import MODELS, Model, make_weights
from ep_comm import Config, Experts, MoE
from ep_comm.cli.bench.round_trip import worst_row_error
from ep_comm.cli.bench.timing import GraphDriver
from ep_comm.testing import virtual_ranks

_TOLERANCE = 1 / 16
"""Between two runs that may round the intermediate to different e4m3 values."""


def _timed(step: Callable[[], torch.Tensor], expected: torch.Tensor | None = None) -> float:
    """In ms."""
    driver = GraphDriver({0: torch.cuda.Stream()})
    step()
    output = driver.once(lambda _: step())[0]
    if expected is not None and not (error := worst_row_error(output, expected)) <= _TOLERANCE:
        raise RuntimeError(f"the timed output is wrong by {error:.3g}")
    return statistics.median(driver.time(lambda _: step(), 1, 5)) / 1000


def measure(
    model: Model, tokens: int, part_tokens: int, in_flight: int, budgets: list[int]
) -> Iterator[dict[str, float]]:
    device = torch.device("cuda", 0)
    experts = Experts(make_weights(model, "fp8_block", device))
    x = torch.randn(tokens, model.hidden, device=device).to(experts.dtype)
    shares, ids = torch.rand(tokens, model.local_experts, device=device).topk(model.top_k)
    unlimited = Config(model.hidden, model.local_experts, model.top_k, tokens)
    with virtual_ranks(unlimited, 1, device=device) as [comm]:
        batch = comm.prepare(x, ids, shares, experts.format)
        experts_ms = _timed(lambda: experts(batch))
        expected = comm.finalize(batch.expert_output, batch).float()

    def time_on(budget: int) -> dict[str, float]:
        limited = dataclasses.replace(unlimited, exchange_multiprocessors=budget)
        with virtual_ranks(limited, 1, device=device) as [comm]:
            layers = MoE(comm, lambda batch: batch.expert_output, experts.format), MoE(comm, experts)
            exchange_ms = _timed(lambda: layers[0](x, ids, shares))
            whole_ms = _timed(lambda: layers[1](x, ids, shares), expected)
        with virtual_ranks(dataclasses.replace(limited, max_in_flight=in_flight), 1, device=device) as [comm]:
            layer = MoE(comm, experts, part_tokens=part_tokens)
            parts_ms = _timed(lambda: layer(x, ids, shares), expected)
        times = {"exchange, ms": exchange_ms, "experts": experts_ms, "whole": whole_ms, "in parts": parts_ms}
        return {"budget": budget} | times | {"parts over the longer": parts_ms / max(exchange_ms, experts_ms)}

    yield from map(time_on, budgets)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("--models", nargs="+", choices=MODELS, default=["deepseek-v3-ep8", "qwen3-235b-ep8"])
    add("--tokens", type=int, default=8192)
    add("--part-tokens", type=int, default=2048)
    add("--in-flight", type=int, default=3, help="parts at a time")
    add("--budgets", nargs="+", type=int, default=[0, 4, 3, 2], help="multiprocessors; 0 is no limit")
    options = parser.parse_args()
    for name in options.models:
        with torch.inference_mode():
            rows = list(measure(MODELS[name], options.tokens, options.part_tokens, options.in_flight, options.budgets))
        print(f"{name}\n\n{tabulate(rows, 'keys', 'github', '.2f')}\n", flush=True)


if __name__ == "__main__":
    main()
