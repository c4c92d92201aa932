"""Runs transports x layouts x formats on every rank, and gathers the verdicts."""

import contextlib
import dataclasses
import datetime
import functools
import itertools
import math
import time
from typing import Any

import torch
import torch.distributed as dist

from ep_comm.cli.arrangement import Arrangement
from ep_comm.cli.launching import Connection, World
from ep_comm.cli.verify import checks
from ep_comm.cli.verify.arranged import ArrangedLayer
from ep_comm.cli.verify.arrival import Arrived, check_rows
from ep_comm.cli.verify.diagnosing import diagnose_again
from ep_comm.cli.verify.options import Options, build_problem
from ep_comm.cli.verify.reference import Reference, first_alike, quantization_error
from ep_comm.cli.verify.tokens import Step
from ep_comm.comm.communicator import Communicator
from ep_comm.comm.observers import Watched
from ep_comm.data import placement as placements
from ep_comm.data.batch import Batch
from ep_comm.data.config import TRANSPORTS
from ep_comm.data.errors import ArgumentError, FaultError, UnavailableError
from ep_comm.data.formats import check_format
from ep_comm.data.weights import ExpertWeights
from ep_comm.experts import Experts
from ep_comm.layer.moe import MoE

Result = dict[str, Any]
"""Plain data, since it travels between ranks and ends as JSON. docs/verify.md describes the fields."""


class _Watcher:
    """A communicator's observer that keeps the last batch and partial."""

    arrived: Arrived

    def serving(self, comm: Watched, layer: Any, experts: object) -> None:
        pass

    def prepared(self, comm: Watched, step: Any, batch: Batch) -> None:
        pass

    def finalizing(self, comm: Watched, step: Any, batch: Batch, partial: torch.Tensor) -> None:
        self.arrived = Arrived.copy(batch, partial)

    def finalized(self, comm: Watched, step: Any, output: torch.Tensor) -> None:
        pass


@dataclasses.dataclass(frozen=True)
class _Shard:
    """One rank's experts, and what they should add to each token in each format."""

    experts: Experts
    expected: dict[str, torch.Tensor]
    rounded: dict[str, torch.Tensor]
    """The same with the intermediate rounded, for the formats in which the block-scaled loop does that."""


class Run:
    def __init__(self, world: World, options: Options) -> None:
        self._started = time.monotonic()
        self.world, self.options = world, options
        world.say(world.description)
        self.problem = problem = build_problem(world, options)
        self.groups = world.size // options.tp
        own_group, self.tp_rank = divmod(world.process, options.tp)
        self.ep_group, self.tp_group = self._process_groups()

        placement = placements.resolve(None, problem.config.num_experts, self.groups)
        ranks = range(self.groups) if world.virtual else [own_group]
        weights = {rank: problem.layer.load(placement[rank], self.tp_rank, options.tp) for rank in ranks}
        experts = {rank: Experts(weights[rank].to(world.device), options.backend, loop=options.loop) for rank in ranks}
        self._some_experts = some = experts[own_group]
        self.transports = options.transports or TRANSPORTS
        self.formats = options.formats or some.formats
        for format in self.formats:
            some.link.check_format(format)
            check_format(format, problem.config.padded_size, world.device)
        self.variants = list(itertools.product(options.arrangements, self.formats))
        if weights[own_group].activation.router_weight_on_input and not all(way.weighted for way, _ in self.variants):
            raise ArgumentError("this model weights an expert's input, which finalize can't do; leave out --unweighted")
        # A rank with no expert can't tell what the backend does with them.
        self.intermediate = world.gather({format: some.link.intermediate_format(format) for format in self.formats})[0]
        self.loops = world.gather({format: some.link.backend.main_loops(format) for format in self.formats})[0]

        world.say(f"computing the fp32 reference for {len(problem.tokens)} tokens")
        self.reference = Reference.of(problem.tokens, self.formats, weights[own_group])
        self.shards = {rank: self._shard(experts[rank], weights[rank]) for rank in ranks}
        self.outputs = self.reference.outputs(problem.layer, world)

    def _shard(self, experts: Experts, weights: ExpertWeights) -> _Shard:
        rounded = self.reference.rounded_share_of(weights, self.intermediate)
        return _Shard(experts, self.reference.share_of(weights), rounded)

    def _process_groups(self) -> tuple[Any, Any]:
        """Neighbouring ranks split the same experts, and pass the same tokens."""
        if self.options.tp == 1:
            return None, None
        grid = torch.arange(self.world.size).view(self.groups, self.options.tp)
        timeout = datetime.timedelta(seconds=max(self.options.timeout_s, 60))
        ep_group, tp_group = (dist.new_subgroups_by_enumeration(rows.tolist(), timeout)[0] for rows in (grid.T, grid))
        return ep_group, tp_group

    def all_cases(self) -> Result:
        cases: list[Result] = []
        not_run = []
        for index, transport in enumerate(self.transports):
            with contextlib.ExitStack() as stack:
                try:
                    connection = stack.enter_context(self.world.connect(self.problem.config, transport, self.ep_group))
                except UnavailableError as error:
                    if self.options.transports:
                        raise
                    not_run.append(str(error))
                    self.world.say(str(error))
                    continue
                self._warm_up(connection)
                ran = self._cases_of(connection, index * len(self.variants))
            cases += ran
            if rest := [arrangement.beside(format) for arrangement, format in self.variants[len(ran) :]]:
                not_run.append(f"{transport} with {', '.join(rest)}, since a fault ends a communicator")
        if not cases:
            raise UnavailableError("; ".join(not_run))
        return self._summary() | {"cases": cases, "not_run": not_run}

    def _cases_of(self, connection: Connection, done: int) -> list[Result]:
        """Each layout and format in turn. The first failure gets a diagnosis."""
        cases, total = [], len(self.transports) * len(self.variants)
        for number, (arrangement, format) in enumerate(self.variants, done + 1):
            cases.append(case := self._case(connection, arrangement, format))
            name, verdict = arrangement.beside(format), "ok" if case["ok"] else "FAILED"
            self.world.say(f"[{number:{len(str(total))}}/{total}] {case['transport']} {name}: {verdict}")
            if case["faulted"]:
                return cases
        if failed := next((case for case in cases if not case["ok"]), None):
            self.world.say(f"recording {failed['format']} once more, to find the cause")
            again = functools.partial(self._case, connection, Arrangement.of(failed), failed["format"])
            failed["diagnosis"] = diagnose_again(self.world, self.problem.layer, self._some_experts, again)
        return cases

    def _warm_up(self, connection: Connection) -> None:
        """Compile before any timeout runs. Each process builds a part, and finds the rest in Triton's cache."""
        world = self.world
        if world.device.type == "cuda":
            world.say(f"compiling and loading the kernels for {connection.comms[0].transport}")
        # Formats that differ only in their layout share some kernels, so one process takes both.
        families = list(dict.fromkeys(map(first_alike, self.formats)))[world.process :: world.processes]
        for formats in ([format for format in self.formats if first_alike(format) in families], self.formats):
            for comm, arrangement in itertools.product(connection.comms, self.options.arrangements):
                comm.warm_up(formats, **arrangement.for_warm_up)
                for format in formats:
                    self.shards[comm.rank].experts.warm_up(format, layout=arrangement.layout)
            world.gather(None)

    def _case(self, connection: Connection, arrangement: Arrangement, format: str) -> Result:
        limit = checks.tolerance(self.problem.config.dtype, self.intermediate[format])
        ranks, comm = connection.run(self._on_rank, arrangement, format, limit), connection.comms[0]
        return {
            "transport": comm.transport,
            "transport_reason": comm.transport_reason,
            "engine": self.world.engine(comm.transport, comm.size),
            "islands": len(comm.islands),
            "format": format,
            **dataclasses.asdict(arrangement),
            "ok": not any(rank["problems"] for rank in ranks),
            "faulted": any(problem["stage"] == "fault" for rank in ranks for problem in rank["problems"]),
            "tolerance": limit,
            "intermediate_format": self.intermediate[format],
            "runs_on": self.loops[format],
            "quantization_error": quantization_error(self.outputs, format),
            "ranks": ranks,
            "diagnosis": None,
        }

    def _on_rank(self, comm: Communicator, arrangement: Arrangement, format: str, limit: float) -> Result:
        scale = self.reference.sent[first_alike(format)].global_scale
        parts = comm, self.shards[comm.rank].experts, format, None if scale is None else scale.item(), self.tp_group
        tag = self.options.layer
        layer = MoE(*parts, tag=tag) if arrangement == Arrangement() else ArrangedLayer(*parts, tag, arrangement)
        result: Result = {"rank": comm.rank * self.options.tp + self.tp_rank, "rows": 0, "rows_exact": True}
        result |= {"experts_error": 0.0, "output_error": 0.0, "problems": []}
        watcher, observers = _Watcher(), comm.link.observers
        comm.link.observers = [*observers, watcher]
        try:
            for number, step in enumerate(self.problem.steps):
                if step.only_on not in (None, comm.transport):
                    continue
                own = self.problem.tokens[step.rows(comm.rank)].to(comm.device)
                try:
                    output = layer(own.x, own.topk_ids, own.topk_weights, step.max_tokens)
                    layer.check()
                except FaultError as error:
                    result["problems"].append({"step": number, "stage": "fault", "message": str(error)})
                    return result | {"rows_exact": None, "experts_error": math.nan, "output_error": math.nan}
                found = self._judge(result, comm, arrangement, format, step, watcher.arrived, output.cpu(), limit)
                result["problems"] += [{"step": number, "stage": stage, "message": text} for stage, text in found]
        finally:
            comm.link.observers = observers
        return result

    def _judge(
        self,
        result: Result,
        comm: Communicator,
        arrangement: Arrangement,
        format: str,
        step: Step,
        arrived: Arrived,
        output: torch.Tensor,
        limit: float,
    ) -> list[tuple[str, str]]:
        """Add one step's figures to `result`, and return what is wrong at each stage."""
        name, problems = first_alike(format), []
        sent = self.reference.sent[name]
        if wrong := check_rows(arrived, arrangement, step, self.problem.tokens, sent, comm.local_experts):
            result["rows_exact"] = False
            problems.append(("rows", wrong))
        origins, whole = arrived.origins(step), self.outputs[name]
        result["rows"] += len(origins)
        partial = arrived.partial[arrived.live].double()
        if not arrangement.weighted:
            partial *= arrived.topk_weights[arrived.live]
        if arrangement.layout != "rows":
            origins, place = origins.unique(return_inverse=True)
            partial = partial.new_zeros(len(origins), partial.shape[1]).index_add(0, place, partial)
        # A rank's share of a token may be next to nothing, so it is held to the size of an average share at least.
        least_size = whole[origins].double().norm(dim=1) / math.sqrt(self.world.size)
        shard = self.shards[comm.rank]
        share = shard.rounded.get(name, shard.expected[name])[origins]
        for stage, errors in (
            ("experts", checks.row_errors(partial, share, least_size)),
            ("output", checks.row_errors(output, whole[step.rows(comm.rank)])),
        ):
            result[f"{stage}_error"] = max(result[f"{stage}_error"], checks.worst(errors))
            wrong = checks.rows_beyond(errors, limit)
            if stage == "experts" and name in shard.rounded:
                wrong = wrong or checks.rows_unlike_rounded(errors)
            if wrong:
                problems.append((stage, wrong))
        return problems

    def _summary(self) -> Result:
        options, problem, experts = self.options, self.problem, self._some_experts
        shape = dataclasses.asdict(problem.layer.shape) | {"dtype": str(experts.dtype).removeprefix("torch.")}
        return {
            "world": self.world.facts() | {"ep": self.groups, "tp": options.tp},
            "layer": {"model": options.model, "layer": options.layer, "weights": options.weights} | shape,
            "tokens": {"source": options.tokens_source, "counts": [step.counts for step in problem.steps]},
            "backend": experts.backend,
            "loop": experts.loop,
            "backend_formats": experts.formats,
            "kernels": "compiled" if self.world.device.type == "cuda" else "interpreted",
            "seconds": round(time.monotonic() - self._started, 1),
        }


def run_all(world: World, options: Options) -> Result:
    return Run(world, options).all_cases()
