"""The hook through which tools watch a communicator's steps."""

from collections.abc import Hashable
from typing import TYPE_CHECKING, Protocol

import torch

from ep_comm._batch import Batch
from ep_comm._step import Step

if TYPE_CHECKING:
    from ep_comm._communicator import Communicator


class Observer(Protocol):
    """Tensors are only valid during a call. On a GPU their kernels are enqueued, not finished."""

    def serving(self, comm: "Communicator", layer: Hashable, experts: object) -> None:
        """`MoE` says which of its layers makes the next `prepare` on `comm`, and for which experts."""

    def prepared(self, comm: "Communicator", step: Step, batch: Batch) -> None: ...

    def finalizing(self, comm: "Communicator", step: Step, batch: Batch, partial: torch.Tensor) -> None: ...

    def finalized(self, comm: "Communicator", step: Step, output: torch.Tensor) -> None: ...


PROCESS_OBSERVERS: list[Observer] = []
"""`connect` gives this very list to each communicator, so an observer added later reaches them all."""
