"""Time a layer on 8 virtual ranks before and after `rebalance`, and a round trip with replicas beside one without.

python -m benchmarks.rebalance
"""

import argparse
import functools
import statistics
import time
from collections.abc import Iterator

import torch
from tabulate import tabulate

from benchmarks.experts_problem import Model
from benchmarks.harness import Row
from benchmarks.random_experts import random_weights
from ep_comm import Communicator, Config, Experts, MoE, Placement, balance
from ep_comm.cli.bench.round_trip import Tokens, make_tokens, rounded, rounds_for, worst_row_error
from ep_comm.cli.bench.timing import Driver, EagerDriver, Team
from ep_comm.comm.connecting import resolve_device
from ep_comm.diff.reference import reference_layer
from ep_comm.planner.balance import Rows, imbalance, rank_loads
from ep_comm.testing import VirtualRanks, virtual_ranks

RANKS, FORMAT, SKEW = 8, "fp8_block", 2.0
MODELS = {"deepseek-v3": Model(7168, 2048, 256, 32, 8), "tiny": Model(128, 128, 16, 2, 2)}


def skewed_routing(model: Model, tokens: int, table: Rows) -> torch.Tensor:
    """[ranks, tokens, top_k]: log-normal popularity, with rank 0's experts favoured until it has twice the mean."""
    generator = torch.Generator().manual_seed(0)
    noise = -torch.empty(RANKS * tokens, model.experts).exponential_(generator=generator).log()
    scores = noise + 0.5 * torch.randn(model.experts, generator=generator)
    favoured = torch.isin(torch.arange(model.experts), torch.tensor(table[0]))
    low, high = 0.0, 4.0
    for _ in range(10):
        bias = (low + high) / 2
        ids = (scores + bias * favoured).topk(model.top_k).indices
        loads = rank_loads(ids.flatten().bincount(minlength=model.experts).tolist(), table)
        low, high = (bias, high) if loads[0] < SKEW * loads.mean() else (low, bias)
    return ids.view(RANKS, tokens, -1)


def time_layer(model: Model, count: int, team: Team, ranks: VirtualRanks, driver: Driver) -> Iterator[Row]:
    weights = random_weights(FORMAT, model.experts, model.hidden, model.intermediate, device=team.device)
    slots = model.local_experts + 1
    first = balance(torch.zeros(model.experts), RANKS, slots)
    tokens = make_tokens(ranks[0].config, team, count, FORMAT, skewed_routing(model, count, first))
    checked = torch.linspace(0, count - 1, 4).long()
    samples = [(rounded(own)[checked], own.topk_ids[checked], own.topk_weights[checked]) for own in tokens.values()]
    expected = reference_layer(*map(torch.cat, zip(*samples, strict=True)), weights)
    placed = ranks.run(lambda comm: comm.place(first))
    layers = [
        MoE(comm, Experts(weights.select(own.local_experts)), placement=own)
        for comm, own in zip(ranks, placed, strict=True)
    ]
    outputs = {}

    def step(rank: int) -> None:
        outputs[rank] = layers[rank](*tokens[rank][:3], max_tokens=count)

    def measure(when: str) -> Row:
        for own in placed:
            own.load.zero_()
        microseconds = statistics.median(driver.time(step, rounds=3, repeats=5))
        ranks.run(Communicator.check)
        error = worst_row_error(torch.cat([outputs[rank][checked] for rank in range(RANKS)]), expected)
        if not error < 1 / 16:
            raise SystemExit(f"the output is wrong {when}: a row's relative error is {error:.3g}")
        served = torch.stack([own.load.sum() for own in placed]).cpu().numpy()
        return {"layer": when, "µs": microseconds, "busiest / mean": imbalance(served), "error": error}

    before = measure("before")
    yield before
    table = balance(sum(own.load for own in placed), RANKS, slots, first)
    start = time.perf_counter()
    ranks.run(lambda comm: layers[comm.rank].rebalance(table))
    cost = {"moved": sum(len(set(new) - set(old)) for old, new in zip(first, table, strict=True))}
    cost["rebalance, ms"] = round(1000 * (time.perf_counter() - start))
    after = measure("after")
    yield after | {"speed-up": before["µs"] / after["µs"]} | cost


def time_round_trips(model: Model, counts: list[int], team: Team, ranks: VirtualRanks, driver: Driver) -> Iterator[Row]:
    """Uniform routing. A rank's spare slots hold the experts that follow its own."""
    own, placed = model.local_experts, {}
    for name, slots in {"no replica": own, "one spare slot": own + 1, "every expert twice": 2 * own}.items():
        table = [[(rank * own + slot) % model.experts for slot in range(slots)] for rank in range(RANKS)]
        placed[name] = ranks.run(Communicator.place, table)

    def round_trip(placements: list[Placement], tokens: dict[int, Tokens], rank: int) -> None:
        batch = ranks[rank].prepare(*tokens[rank], max_tokens=len(tokens[rank].x), placement=placements[rank])
        ranks[rank].finalize(batch.expert_output, batch)

    for count in counts:
        tokens, samples = make_tokens(ranks[0].config, team, count, FORMAT), {name: [] for name in placed}
        for name in 2 * list(placed):
            samples[name] += driver.time(functools.partial(round_trip, placed[name], tokens), rounds_for(count), 5)
        ranks.run(Communicator.check)
        times = {name: statistics.median(times) for name, times in samples.items()}
        yield {"tokens": count} | {f"{name}, µs": microseconds for name, microseconds in times.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", choices=MODELS, default="deepseek-v3")
    parser.add_argument("--tokens", nargs="+", type=int, default=[1, 16, 128, 1024], help="the layer gets the most")
    parser.add_argument("--transport", default="one_sided")
    options = parser.parse_args()
    model, most = MODELS[options.model], max(options.tokens)
    with virtual_ranks(Config(model.hidden, model.experts, model.top_k, most), RANKS, options.transport) as ranks:
        team = Team(RANKS, resolve_device(None), virtual=True)
        driver: Driver = EagerDriver(lambda work: dict(enumerate(ranks.run(lambda comm: work(comm.rank)))), team.device)
        if team.device.type == "cuda":
            print(torch.cuda.get_device_name())
            driver = team.graph_driver()
        for measure, counts in ((time_layer, most), (time_round_trips, options.tokens)):
            print(
                tabulate(measure(model, counts, team, ranks, driver), "keys", "github", ".5g"), end="\n\n", flush=True
            )


if __name__ == "__main__":
    main()
