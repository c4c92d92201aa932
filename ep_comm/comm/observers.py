"""The hook through which tools watch a communicator's steps."""

from collections.abc import Hashable
from typing import Protocol

import torch

from ep_comm.data.batch import Batch
from ep_comm.data.config import Config
from ep_comm.protocol.step import Step
from ep_comm.ranks.group import Group


class Watched(Protocol):
    """What an observer may ask of a communicator's link."""

    config: Config
    rank: int
    size: int
    device: torch.device
    transport_name: str
    group: Group


class Observer(Protocol):
    """Tensors are only valid during a call. On a GPU their kernels are enqueued, not finished.

    One whose `reads_tensors` is False may be shown tensors that were never written. Of a step that is one launch, it
    is shown only `serving` and `prepared`, with None for the batch.
    One that has a method `recovering` is shown the link there, when `recover` has ended the steps under way.
    """

    def serving(self, comm: Watched, layer: Hashable, experts: object) -> None:
        """`MoE` says which of its layers makes the next `prepare` on `comm`, and for which experts."""

    def prepared(self, comm: Watched, step: Step, batch: Batch) -> None: ...

    def finalizing(self, comm: Watched, step: Step, batch: Batch, partial: torch.Tensor) -> None: ...

    def finalized(self, comm: Watched, step: Step, output: torch.Tensor) -> None: ...


PROCESS_OBSERVERS: list[Observer] = []
"""`connect` gives this very list to each communicator, so an observer added later reaches them all."""
