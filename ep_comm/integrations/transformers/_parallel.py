"""`ExpertParallel`: what a converted model's experts modules call."""

import contextlib
from collections.abc import Sequence
from types import TracebackType

import torch

from ep_comm.comm.communicator import Communicator
from ep_comm.data.errors import ArgumentError, FaultError
from ep_comm.data.placement import Placement
from ep_comm.integrations.transformers._layer import Layer
from ep_comm.integrations.transformers._lockstep import Idle, Lockstep
from ep_comm.integrations.transformers._shards import Shards
from ep_comm.planner.balance import balance
from ep_comm.ranks.group import Group


class ExpertParallel:
    """The link between a model and the other ranks. Made by `expert_parallel`; use it as a context manager."""

    def __init__(self, comm: Communicator, group: Group, layers: Sequence[Layer], shards: Shards) -> None:
        self.comm = comm
        self._group, self._layers, self._shards = group, list(layers), shards
        self._lockstep = Lockstep(comm, group, [layer.moe for layer in layers])
        first = layers[0].moe
        self._summary = f"{len(layers)} layers, format {first.format}, {first.experts!r}, {comm!r}"
        self._closed = False

    def serve(self) -> None:
        """Serve the other ranks' tokens until none has any. `generate` ends with this; plain forward calls don't."""
        self._check_open()
        self._lockstep.serve(Idle.FOR_NOW)
        self.comm.check()

    @property
    def placements(self) -> list[Placement]:
        """Of each MoE layer. Without `spare_slots` they are all the communicator's."""
        return [self.comm.link.planner.placement(layer.moe.placement) for layer in self._layers]

    def rebalance(self) -> None:
        """Move each layer's experts to suit its load since the last call. Collective; it begins with `serve`."""
        placements, shards = self.placements, self._shards
        if placements[0] is self.comm.link.planner.placement(None):
            raise ArgumentError("rebalance needs a placement for each layer; pass spare_slots to expert_parallel")
        self.serve()
        # Each of an expert's shards gets all its picks, so the first one's load is the expert's.
        own = torch.stack([placed.load[: shards.num_experts] for placed in placements]).tolist()
        loads = torch.tensor(self._group.meet("rebalance").exchange(own), device="cpu").sum(0)
        islands = self.comm.islands if shards.tp_size == 1 else None
        for layer, placed, load in zip(self._layers, placements, loads, strict=True):
            current = placed.table[:: shards.tp_size]
            table = balance(load, len(current), len(current[0]), current, islands=islands)
            layer.rebalance(shards.table(table))
            placed.load.zero_()

    def close(self) -> None:
        """Serve the other ranks until all have called this, then free the experts. The model is unusable afterwards."""
        self.__exit__(None, None, None)

    def __enter__(self) -> "ExpertParallel":
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        """Closes. After an exception it serves nobody, and the other ranks raise."""
        if self._closed or self._group.is_inherited:
            return
        self._closed = True
        for layer in self._layers:
            layer.close()
        with contextlib.closing(self._lockstep):
            if error is None:
                with self.comm:
                    self._lockstep.serve(Idle.FOR_GOOD)
            else:
                if not isinstance(error, FaultError):
                    self._group.leave_note(f"{type(error).__name__}: {error}")
                self.comm.__exit__(kind, error, traceback)

    def __repr__(self) -> str:
        return f"<ExpertParallel: {self._summary}>"

    def _check_open(self) -> None:
        if self._closed:
            raise ArgumentError("the model's ExpertParallel is closed, and its experts are gone")

    # Passes are agreed on the host, which no graph can hold.
    @torch.compiler.disable
    def run_layer(self, index: int, x: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
        self._check_open()
        if torch.is_grad_enabled() and (x.requires_grad or weights.requires_grad):
            raise ArgumentError("an expert-parallel model is for inference only; call it under torch.no_grad()")
        self._layers[index].check_weights()
        picks = self._shards.picks(ids, weights, self.comm.config.top_k)
        return self._lockstep.run(index, (x.to(self.comm.config.dtype), *picks)).to(x.dtype)
