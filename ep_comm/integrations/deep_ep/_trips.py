"""A communicator's open batches. DeepEP's callers may combine a dispatch late, twice or never."""

from typing import Any

import torch

from ep_comm.comm.communicator import Communicator
from ep_comm.comm.pending import Pending
from ep_comm.comm.planning import Request
from ep_comm.data.batch import Batch
from ep_comm.data.errors import ArgumentError
from ep_comm.data.route import KeptRoute


class Trip:
    """One batch, from its dispatch until its sums are home. Then it lets go of every tensor."""

    def __init__(self, channel: "Channel", arriving: Pending[Batch]) -> None:
        self.channel, self.was_captured = channel, channel.link.transport.capturing()
        self._arriving: Pending[Batch] | None = arriving
        self._returning: Pending[torch.Tensor] | None = None

    @property
    def is_open(self) -> bool:
        """Whether its sums have yet to be sent."""
        return self._arriving is not None

    def batch(self) -> Batch:
        assert self._arriving is not None
        return self._arriving.wait()

    def arrive(self) -> None:
        if self.is_open:
            self.batch()

    def send_back(self, partial: torch.Tensor, out: torch.Tensor | None = None, **options: Any) -> None:
        self._returning = self.channel.link.finalize_async(partial.detach(), self.batch(), out, **options)
        self._arriving = None

    def finalize(self, partial: torch.Tensor, out: torch.Tensor | None = None, **options: Any) -> torch.Tensor:
        """`send_back` and `finish` in one call, which saves launches."""
        output = self.channel.link.finalize(partial.detach(), self.batch(), out, **options)
        self._arriving = None
        self.finish()
        return output

    def finish(self) -> None:
        """Free the batch's place in the communicator. If it was never combined, junk goes home and is dropped."""
        if self.is_open:
            self.send_back(self.batch().expert_output)
        if self._returning is not None:
            self._returning.wait()
            self._returning = None
        if self in self.channel.trips:
            self.channel.trips.remove(self)


class Channel:
    """A communicator that, like DeepEP, never refuses a dispatch because earlier ones were not combined.

    Its steps stay out of autograd, since DeepEP's callers bring their own backward passes.
    """

    def __init__(self, comm: Communicator, most_trips: int) -> None:
        self.comm, self.link, self._most_trips = comm, comm.link, most_trips
        self.trips: list[Trip] = []
        self.rank_numbers = torch.arange(comm.size, dtype=torch.int32, device=comm.device)

    def start(self, request: Request) -> tuple[Trip, Batch]:
        """Send the rows of a masked batch. It is filled once the trip has arrived."""
        self._make_room()
        arriving = self.link.prepare_async(request)
        assert arriving.early is not None
        return self._add(arriving), arriving.early

    def prepare(self, request: Request) -> Trip:
        self._make_room()
        batch = self.link.prepare(request)
        return self._add(Pending(lambda: batch))

    def prepare_along(self, route: KeptRoute, *arguments: Any, **options: Any) -> Trip:
        self._make_room()
        batch = self.link.prepare_along(route, *arguments, **options)
        return self._add(Pending(lambda: batch))

    def way_back(self, route: KeptRoute, trip: Trip | None = None) -> Trip:
        """`trip`, if it is still open here. Otherwise the route's picks travel again, with no rows."""
        if trip is not None and trip.is_open and trip.channel is self:
            return trip
        return self.prepare_along(route, None)

    def _add(self, arriving: Pending[Batch]) -> Trip:
        self.trips.append(Trip(self, arriving))
        return self.trips[-1]

    def _make_room(self) -> None:
        """All ranks make the same calls, so all choose the same batch: one on its way home, or else the oldest."""
        if len(self.trips) < self._most_trips:
            return
        trip = min(self.trips, key=lambda trip: trip.is_open)
        if trip.was_captured != self.link.transport.capturing():
            raise ArgumentError("a dispatch and its combine must be both inside a CUDA graph, or both outside")
        trip.finish()
