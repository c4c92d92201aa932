"""Time a whole MoE layer over 8 ranks, beside FlashInfer's one-sided all-to-all with vLLM's best experts.

    python -m benchmarks.layer --peers DIR --peers DIR --json layer.json

The folders hold FlashInfer's modules (see benchmarks.round_trip) and what benchmarks.experts takes.
"""

import dataclasses
import functools
import statistics
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from benchmarks import harness, tables
from benchmarks.experts_problem import MODELS, Model, Step
from benchmarks.harness import OURS, PEER, Job, Row
from benchmarks.isolation import compile_transport
from benchmarks.peers.flashinfer_all_to_all import VERSIONS, OneSided
from benchmarks.peers.flashinfer_vllm import MarlinRank, VllmTritonRank
from benchmarks.random_experts import WEIGHT_FORMATS, random_weights
from ep_comm import Config, Experts, ExpertWeights, MoE, UnavailableError
from ep_comm.cli.bench.round_trip import Tokens, make_tokens, rounded, worst_row_error
from ep_comm.cli.bench.timing import Driver, Team
from ep_comm.diff.reference import reference_layer
from ep_comm.experts.padding import fit

RANKS, TOKENS = 8, (16, 1024)
_CHECKED_TOKENS = 8


@dataclasses.dataclass(frozen=True)
class Layer:
    model: Model
    weights: str
    peer_experts: type[MarlinRank | VllmTritonRank]
    tolerance: float
    """The worst row's relative error against fp32: that of a few bf16 roundings, or of one to e4m3."""
    batch_invariant: bool = False

    @property
    def format(self) -> str:
        return WEIGHT_FORMATS[self.weights].activations

    def config(self, counts: Sequence[int]) -> Config:
        sizes = self.model.hidden, self.model.experts, self.model.top_k, max(counts)
        return Config(*sizes, timeout_s=10, batch_invariant=self.batch_invariant)


LAYERS = {
    "gpt-oss-20b": Layer(dataclasses.replace(MODELS["gpt-oss-20b"], local_experts=4), "mxfp4", MarlinRank, 1 / 64),
    "deepseek-v3": Layer(MODELS["deepseek-v3-ep8"], "fp8_block", VllmTritonRank, 1 / 16),
}


class Problem:
    """Random weights and tokens, and the reference's answer for tokens from all over each rank's batch."""

    def __init__(self, layer: Layer, counts: Sequence[int], team: Team, build: Callable[[ExpertWeights], Any]) -> None:
        self._layer, self._team, model = layer, team, layer.model
        self.tokens = {count: make_tokens(layer.config(counts), team, count, layer.format) for count in counts}
        self._checked = {count: torch.linspace(0, count - 1, _CHECKED_TOKENS).long() for count in counts}
        cases = [(count, rank) for count in counts for rank in team.local_ranks]
        samples = [self._sample(self.tokens[count][rank], self._checked[count]) for count, rank in cases]
        x, ids, shares = map(torch.cat, zip(*samples, strict=True))
        self.experts, total = {}, torch.zeros_like(x)
        for rank in range(team.size):
            sizes = model.local_experts, model.hidden, model.intermediate
            options = {"device": team.device, "activation": model.activation, "bias": model.bias, "seed": rank}
            held = tuple(range(rank * model.local_experts, (rank + 1) * model.local_experts))
            weights = dataclasses.replace(random_weights(layer.weights, *sizes, **options), expert_ids=held)
            total += reference_layer(x, ids, shares, weights)
            if rank in team.local_ranks:
                self.experts[rank] = build(weights)
        self._expected = dict(zip(cases, total.split(_CHECKED_TOKENS), strict=True))

    @staticmethod
    def _sample(tokens: Tokens, rows: torch.Tensor) -> tuple[torch.Tensor, ...]:
        return rounded(tokens)[rows], tokens.topk_ids[rows], tokens.topk_weights[rows]

    def measure(self, driver: Driver, count: int, step: Callable[[int], torch.Tensor]) -> Row:
        """Times `step`, and checks what its last timed call returned."""
        outputs = {}

        def keep(rank: int) -> None:
            outputs[rank] = step(rank)

        timed = self._team.gather(driver.time(keep, rounds=20 if count <= 128 else 3, repeats=5))
        samples = [max(sample) for sample in zip(*timed, strict=True)]
        errors = [
            worst_row_error(output[self._checked[count], : self._layer.model.hidden], self._expected[count, rank])
            for rank, output in outputs.items()
        ]
        error = max(self._team.gather(max(errors)))
        if not error < self._layer.tolerance:
            return {"tokens": count, "failed": f"the output is wrong: a row's relative error is {error:.3g}"}
        spread = {"median_us": statistics.median(samples), "fastest_us": min(samples), "slowest_us": max(samples)}
        return {"tokens": count, "error": error} | spread


def time_ours(layer: Layer, counts: Sequence[int], team: Team) -> Iterator[Row]:
    problem = Problem(layer, counts, team, functools.partial(Experts, batch_invariant=layer.batch_invariant))
    with team.connect(layer.config(counts), "one_sided") as (comms, driver):
        layers = {rank: MoE(comm, problem.experts[rank]) for rank, comm in comms.items()}
        for own in layers.values():
            # Kernels must be loaded while no rank is waiting.
            own.warm_up()

        def measure(count: int, tokens: dict[int, Tokens]) -> Row:
            return problem.measure(driver, count, lambda rank: layers[rank](*tokens[rank][:3], max_tokens=count))

        for count, tokens in problem.tokens.items():
            row = measure(count, tokens)
            for comm in comms.values():
                comm.check()
            yield row


def time_peer(layer: Layer, counts: Sequence[int], team: Team) -> Iterator[Row]:
    """A row for each way that vLLM has to run the experts. The fastest counts."""
    model, width, driver = layer.model, layer.peer_experts.width(layer.model), team.graph_driver()
    exchanges = OneSided.connect(Config(width, model.experts, model.top_k, max(counts)), team)
    try:
        problem = Problem(layer, counts, team, functools.partial(layer.peer_experts, model))
    except ImportError as error:
        raise UnavailableError(f"vLLM can't be imported: {error}") from error

    def measure(count: int, tokens: dict[int, Tokens]) -> Iterator[Row]:
        outputs = {rank: torch.empty_like(mine.x) for rank, mine in tokens.items()}
        # Rows always arrive in the same memory, so the experts can be bound to it once.
        received = driver.once(lambda rank: exchanges[rank].dispatch(tokens[rank]))
        driver.once(lambda rank: exchanges[rank].combine(received[rank].expert_output, outputs[rank]))
        variants = {rank: problem.experts[rank].steps_for(rows) for rank, rows in received.items()}

        def step(steps: dict[int, Step], rank: int) -> torch.Tensor:
            exchanges[rank].dispatch(tokens[rank])
            steps[rank].run()
            exchanges[rank].combine(received[rank].expert_output, outputs[rank])
            return outputs[rank]

        for variant in variants[team.local_ranks[0]]:
            steps = {rank: choices[variant] for rank, choices in variants.items()}
            for rank, output in outputs.items():
                steps[rank].run()
                received[rank].expert_output.fill_(torch.nan)
                output.fill_(torch.nan)
            row = {"variant": variant, "versions": problem.experts[team.local_ranks[0]].versions}
            row |= problem.measure(driver, count, functools.partial(step, steps))
            if "failed" in row:
                row["skipped"] = row.pop("failed")  # Its other variants still get their turn.
            yield row

    for count, tokens in problem.tokens.items():
        yield from measure(count, {rank: mine._replace(x=fit(mine.x, width)) for rank, mine in tokens.items()})


def jobs(
    models: Sequence[str] = tuple(LAYERS), counts: Sequence[int] = TOKENS, batch_invariant: bool = False
) -> list[Job]:
    made = []
    for name in models:
        layer = dataclasses.replace(LAYERS[name], batch_invariant=batch_invariant)
        label = {"suite": "layer", "model": name, "format": layer.weights}
        ours, peer = (functools.partial(function, layer, counts) for function in (time_ours, time_peer))
        task = functools.partial(compile_transport, layer.config(counts), RANKS, "one_sided", layer.format)
        made.append(Job(label | {"implementation": OURS}, RANKS, ours, (task,), patience_s=90))
        # The driver may first have to compile Marlin's PTX.
        made.append(Job(label | {"implementation": PEER}, RANKS, peer, patience_s=150, versions=VERSIONS))
    return made


def main() -> None:
    parser = harness.new_parser(__doc__)
    parser.add_argument("--models", nargs="+", choices=LAYERS, default=list(LAYERS))
    parser.add_argument("--tokens", nargs="+", type=int, default=TOKENS)
    parser.add_argument("--batch-invariant", action="store_true", help="in our Config and our Experts")
    options = parser.parse_args()
    rows = harness.run(jobs(options.models, options.tokens, options.batch_invariant), options)
    harness.finish(rows, tables.markdown(rows))


if __name__ == "__main__":
    main()
