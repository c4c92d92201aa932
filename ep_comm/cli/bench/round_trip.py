"""A round trip with no experts in it: checked against plain torch, then timed."""

import dataclasses
import statistics
from collections.abc import Mapping
from typing import NamedTuple, Protocol

import torch

from ep_comm.cli.arrangement import Arrangement
from ep_comm.cli.bench.timing import Driver, Team
from ep_comm.comm.communicator import Communicator
from ep_comm.data import placement as placements
from ep_comm.data.batch import Batch
from ep_comm.data.config import Config
from ep_comm.data.errors import Error
from ep_comm.data.formats import encoding_of
from ep_comm.data.quantized import Quantized
from ep_comm.diff import batches
from ep_kernels.numerics.quantize import quantize_torch

# Partial sums are rounded to 8 bits, then their sum is. `naive` may also round after every addition.
_TOLERANCE = 2**-7
_GLOBAL_SCALE = 64.0
_ROWS = Arrangement()


class WrongAnswer(Error):
    """What is wrong gets no time."""


class Tokens(NamedTuple):
    """One rank's input."""

    x: torch.Tensor
    topk_ids: torch.Tensor
    topk_weights: torch.Tensor
    format: str
    global_scale: torch.Tensor | None


class Received(Protocol):
    """The rows that reached a rank. Picks that it doesn't serve may hold any other id."""

    @property
    def activations(self) -> Quantized: ...
    @property
    def topk_ids(self) -> torch.Tensor: ...
    @property
    def topk_weights(self) -> torch.Tensor: ...
    @property
    def expert_output(self) -> torch.Tensor: ...


class Exchange(Protocol):
    """One rank of an all-to-all implementation."""

    def dispatch(self, tokens: Tokens) -> Received: ...

    def combine(self, partial: torch.Tensor, out: torch.Tensor) -> None: ...

    def check(self) -> None:
        """Raise any fault that the device recorded."""


class OurExchange:
    def __init__(self, comm: Communicator, arrangement: Arrangement = _ROWS) -> None:
        self._comm, self.arrangement, self._keywords = comm, arrangement, arrangement.for_prepare

    def dispatch(self, tokens: Tokens) -> Received:
        self._batch = self._comm.prepare(*tokens, max_tokens=len(tokens.x), **self._keywords)
        return self._batch

    def combine(self, partial: torch.Tensor, out: torch.Tensor) -> None:
        self._comm.finalize(partial, self._batch, out, weighted=self.arrangement.weighted)
        del self._batch

    def check(self) -> None:
        self._comm.check()


@dataclasses.dataclass(frozen=True)
class Timing:
    """Microseconds of one round trip on the slowest rank."""

    median_us: float
    fastest_us: float
    slowest_us: float
    error: float
    """The worst row's relative error in the checks."""
    rows_sent: int
    """By all ranks, each token once to each rank that serves it."""
    remote_rows_sent: int
    method: str


def make_tokens(
    config: Config, team: Team, count: int, format: str, topk_ids: torch.Tensor | None = None
) -> dict[int, Tokens]:
    """Random tokens for the ranks of this process. `topk_ids` is [ranks, count, top_k], or else routing is uniform."""
    device, made = team.device, {}
    has_scale = encoding_of(format).has_global_scale
    for rank in team.local_ranks:
        generator = torch.Generator(device).manual_seed(1000 * count + rank)
        scores = torch.rand(count, config.num_experts, generator=generator, device=device)
        weights, ids = scores.topk(config.top_k)
        made[rank] = Tokens(
            torch.randn(count, config.hidden_size, generator=generator, device=device, dtype=config.dtype),
            (ids if topk_ids is None else topk_ids[rank]).to(device, torch.int32).contiguous(),
            weights / weights.sum(1, keepdim=True),
            format,
            torch.full((1,), _GLOBAL_SCALE, device=device) if has_scale else None,
        )
    return made


def rounds_for(tokens: int) -> int:
    """Enough rounds to hide the host's graph launches, and no more than takes a few milliseconds."""
    return max(2, min(100, 16384 // tokens))


def worst_row_error(found: torch.Tensor, expected: torch.Tensor) -> float:
    errors = (found.float() - expected).norm(dim=1) / expected.norm(dim=1)
    return errors.nan_to_num(torch.inf, torch.inf).max().item()


def _gain(ids: torch.Tensor, weights: torch.Tensor, served: torch.Tensor) -> torch.Tensor:
    """The stand-in for experts multiplies a row by this, so that a wrong id or weight shows."""
    return torch.where(served, weights * (1 + ids % 7), 0).sum(-1, keepdim=True)


def rounded(tokens: Tokens) -> torch.Tensor:
    """fp32: what plain torch makes of `x` in its format."""
    values, scales = quantize_torch(tokens.x, tokens.global_scale, encoding_of(tokens.format, tokens.x.dtype))
    return Quantized(tokens.format, values, scales, tokens.global_scale).dequantize()


class RoundTrip:
    def __init__(
        self, config: Config, team: Team, driver: Driver, exchanges: Mapping[int, Exchange], tokens: dict[int, Tokens]
    ) -> None:
        self._team, self._driver, self._exchanges, self._tokens = team, driver, exchanges, tokens
        self._config = config
        some = next(iter(exchanges.values()))
        self._arrangement = some.arrangement if isinstance(some, OurExchange) else _ROWS
        owners = torch.full((config.num_experts + 1,), -1)
        for rank, experts in enumerate(placements.resolve(config.placement, config.num_experts, team.size)):
            owners[list(experts)] = rank
        # Both ways of marking no expert, -1 and the number of experts, index the last element.
        self._owners = owners.to(team.device)
        self._outputs = {rank: torch.full_like(mine.x, torch.nan) for rank, mine in tokens.items()}

    def _raise_faults(self) -> None:
        for exchange in self._exchanges.values():
            exchange.check()

    def _accept(self, errors: list[float]) -> float:
        error = max(self._team.gather(max(errors)))
        if not error <= _TOLERANCE:
            raise WrongAnswer(f"the output is wrong: a row's relative error is {error:.3g}")
        return error

    def _check(self) -> tuple[dict[int, torch.Tensor], float]:
        """One round trip through stand-in experts. Returns the buffers that they wrote, and the error."""
        received = self._driver.once(lambda rank: self._exchanges[rank].dispatch(self._tokens[rank]))
        self._raise_faults()
        partials = {}
        for rank, rows in received.items():
            ids = rows.topk_ids
            if isinstance(rows, Batch) and rows.layout == "masked":
                ids = ids.where(batches.live_rows(rows).view(ids.shape), -1)
            weights = rows.topk_weights if self._arrangement.weighted else torch.ones_like(rows.topk_weights)
            gain = _gain(ids, weights, self._owners[ids] == rank)
            partials[rank] = rows.expert_output.copy_(rows.activations.dequantize() * gain)
        self._driver.once(lambda rank: self._exchanges[rank].combine(partials[rank], self._outputs[rank]))
        self._raise_faults()
        errors = []
        for rank, tokens in self._tokens.items():
            gain = _gain(tokens.topk_ids, tokens.topk_weights, tokens.topk_ids >= 0)
            errors.append(worst_row_error(self._outputs[rank], rounded(tokens) * gain))
        return partials, self._accept(errors)

    def run(self, rank: int) -> None:
        """The step that `measure` times, for use after it."""
        self._exchanges[rank].dispatch(self._tokens[rank])
        self._exchanges[rank].combine(self._partials[rank], self._outputs[rank])

    def _times_counted(self, rank: int) -> torch.Tensor:
        """[tokens, ranks]: the factor on a rank's answer in a token's output, if all its rows give that answer."""
        tokens, ranks = self._tokens[rank], torch.arange(self._team.size, device=self._team.device)
        serves = self._owners[tokens.topk_ids][:, :, None] == ranks
        if self._arrangement.layout == "rows":
            return serves.any(1)
        return (serves if self._arrangement.weighted else serves * tokens.topk_weights[:, :, None]).sum(1)

    def measure(self, rounds: int, repeats: int) -> Timing:
        self._partials, error = self._check()
        # Nothing runs between the timed calls, and an implementation may order rows differently each time. So every
        # row of a rank returns the same random vector, which lets the timed output be checked too.
        answers = torch.randn(self._team.size, self._config.hidden_size, generator=torch.Generator().manual_seed(0))
        answers = answers.abs().to(self._team.device, self._config.dtype)
        for rank, partial in self._partials.items():
            partial.copy_(answers[rank])
            self._outputs[rank].fill_(torch.nan)
        timed = self._team.gather(self._driver.time(self.run, rounds, repeats))
        self._raise_faults()
        errors, sent, kept = [error], 0, 0
        for rank, output in self._outputs.items():
            factors = self._times_counted(rank)
            destinations = factors > 0
            expected = sum(factors[:, peer, None] * answer.float() for peer, answer in enumerate(answers))
            errors.append(worst_row_error(output, expected))  # type: ignore[arg-type]
            sent, kept = sent + int(destinations.sum()), kept + int(destinations[:, rank].sum())
        samples = [max(sample) for sample in zip(*timed, strict=True)]
        return Timing(
            *(statistics.median(samples), min(samples), max(samples), self._accept(errors)),
            *(sum(self._team.gather(sent)), sum(self._team.gather(sent - kept)), self._driver.method),
        )
