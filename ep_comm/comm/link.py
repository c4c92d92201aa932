"""All that a layer may ask of a communicator beyond its public calls."""

from collections.abc import Hashable
from typing import NoReturn

import torch.distributed as dist

from ep_comm.comm.communicator import Communicator
from ep_comm.data.batch import Batch
from ep_comm.data.errors import ArgumentError, Error
from ep_comm.data.placement import Placement
from ep_comm.ranks.group import Group


class LayerLink:
    def __init__(self, comm: Communicator) -> None:
        self._comm = comm

    @property
    def group(self) -> Group:
        """For agreeing with the other ranks between steps."""
        return self._comm._group

    @property
    def process_group(self) -> dist.ProcessGroup | None:
        return self._comm._group.process_group

    def placement(self, placement: object) -> Placement:
        """`placement` if it is one of this communicator's, and the default one for None."""
        return self._comm._requests.placement(placement)

    def check_between_steps(self) -> None:
        if any(self._comm._lanes):
            raise ArgumentError("this must be done between steps, but a batch is open")

    def abort(self, error: BaseException) -> None:
        """Between steps: no step may run again, and the peers' next one raises."""
        if self._comm._death is None and not self._comm._closed:
            self._comm._abort(error, None, between_halves=True)

    def announce(self, layer: Hashable, experts: object) -> None:
        """Tell the observers which layer makes the next `prepare`, and for which experts."""
        for observer in self._comm._observers:
            observer.serving(self._comm, layer, experts)

    def refuse(self, error: Error) -> NoReturn:
        """Raise `error` in place of a `prepare`, and tell the peers. A lone rank stays usable."""
        self._comm._check_usable()
        self._comm._refuse(error)

    def give_up(self, batch: Batch, culprit: str, error: BaseException) -> None:
        """Close `batch`, if it is open, so that the peers raise instead of waiting. A lone rank stays usable."""
        comm = self._comm
        if comm._death is not None or batch not in comm._open:
            return
        if comm.size == 1:
            comm.finalize(batch.expert_output, batch)
        else:
            comm._abort(ArgumentError(f"its {culprit} raised {type(error).__name__}: {error}"), comm._open[batch])
