"""Keeps ranks in step through a model's MoE layers, although each runs its own forward passes, or none.

Before a pass, ranks tell each other their token counts, on the host. Then every rank runs every layer in order, in
as many steps as the largest count needs, and with no tokens wherever it has none.
"""

import enum
from collections.abc import Sequence
from typing import NoReturn

import torch

from ep_comm.comm.communicator import Communicator
from ep_comm.data.errors import FaultError
from ep_comm.layer.moe import MoE
from ep_comm.ranks.group import Group
from ep_comm.transports.collective.engine import CollectiveFailed, Engine

Tokens = tuple[torch.Tensor, torch.Tensor, torch.Tensor]
"""Hidden states, expert ids and router weights."""


class Idle(enum.IntEnum):
    """What a rank says in place of a token count."""

    FOR_NOW = -1
    FOR_GOOD = -2


class Lockstep:
    def __init__(self, comm: Communicator, group: Group, layers: Sequence[MoE]) -> None:
        self._comm, self._group, self._layers = comm, group, layers
        self._engine = Engine(group, torch.device("cpu"), comm.config.timeout_s)
        self._next_layer, self._most_tokens = len(layers), 0
        self._failure: FaultError | None = None
        config = comm.config
        self._no_tokens: Tokens = (
            torch.empty((0, config.hidden_size), dtype=config.dtype, device=comm.device),
            torch.empty((0, config.top_k), dtype=torch.int64, device=comm.device),
            torch.empty((0, config.top_k), dtype=torch.float32, device=comm.device),
        )

    def run(self, index: int, tokens: Tokens) -> torch.Tensor:
        """Layer `index` on this rank's tokens. A call that doesn't fit into the current pass starts another."""
        count = len(tokens[0])
        if index < self._next_layer or count > self._most_tokens:
            self._begin_pass(count)
        self._serve_until(index)
        return self._run_next_layer(tokens)

    def serve(self, idle: Idle) -> None:
        """Run the others' passes until all ranks are at least as idle as this one."""
        while self._begin_pass(idle) > idle:
            pass

    def close(self) -> None:
        self._engine.close(flush=False)
        self._layers = ()

    def _begin_pass(self, ours: int) -> int:
        self._comm.link.check_usable()
        if self._failure is not None:
            raise FaultError(f"the model is unusable after an earlier fault: {self._failure}", self._failure.rank)
        self._serve_until(len(self._layers))
        counts = torch.empty(self._group.size, dtype=torch.int64, device="cpu")
        try:
            self._engine.all_gather(counts, counts.new_tensor([ours]))()
        except CollectiveFailed as error:
            seconds = self._comm.config.timeout_s
            self._fail(
                f"a rank has exited, or has neither run the model nor called serve() or close() for {seconds:g} s "
                f"({error})"
            )
        self._most_tokens = int(counts.max())
        if self._most_tokens >= 0:
            self._next_layer = 0
        return self._most_tokens

    def _serve_until(self, index: int) -> None:
        while self._next_layer < index:
            self._run_next_layer(self._no_tokens)

    def _run_next_layer(self, tokens: Tokens) -> torch.Tensor:
        layer, capacity = self._layers[self._next_layer], self._comm.config.max_tokens_per_rank
        self._next_layer += 1
        if 0 < self._most_tokens <= capacity:
            return self._step(layer, tokens, self._most_tokens)
        output = torch.empty_like(tokens[0])
        for start in range(0, self._most_tokens, capacity):
            piece, most = slice(start, start + capacity), min(capacity, self._most_tokens - start)
            output[piece] = self._step(layer, [tensor[piece] for tensor in tokens], most)
        return output

    def _step(self, layer: MoE, tokens: Sequence[torch.Tensor], most_tokens: int) -> torch.Tensor:
        try:
            return layer(*tokens, max_tokens=most_tokens)
        except FaultError as error:
            if error.rank is None:
                self._fail(str(error))
            raise

    def _fail(self, symptom: str) -> NoReturn:
        """A broken collective can't name the rank at fault, but that rank may have left a note."""
        self._failure = FaultError(symptom)
        for rank in range(self._group.size):
            if note := self._group.read_note(rank):
                self._failure = FaultError(f"rank {rank} left the model: {note}", rank)
                break
        raise self._failure from None
