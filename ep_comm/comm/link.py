"""All that a layer may ask of a communicator beyond its public calls."""

from collections.abc import Hashable
from typing import NoReturn

import torch
import torch.distributed as dist

from ep_comm.comm.carrier import Carrier
from ep_comm.comm.communicator import Communicator
from ep_comm.comm.pending import Pending
from ep_comm.comm.requests import Caller, Request
from ep_comm.data.batch import Batch, PickResults
from ep_comm.data.errors import ArgumentError, Error
from ep_comm.data.placement import Placement
from ep_comm.protocol.step import Gather, Tag, encode_tag
from ep_comm.ranks.group import Group
from ep_kernels.runtime.ranges import named_range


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

    @property
    def carrier(self) -> Carrier:
        return self._comm._carrier

    @property
    def reads_inputs_until_wait(self) -> bool:
        return self._comm._transport.reads_inputs_until_wait

    def steps_so_far(self) -> int:
        """Replays included. 0 where the device can't be asked, which the caller is about to refuse."""
        comm = self._comm
        return 0 if comm._closed or comm._transport.capturing() else comm.stats().steps

    def placement(self, placement: object) -> Placement:
        """`placement` if it is one of this communicator's, and the default one for None."""
        return self._comm._requests.placement(placement)

    def enrol(self, placement: Placement, tag: Tag) -> tuple[str, Caller]:
        """A new layer's name, which is alike on all ranks: they tag their layers alike, or build them in one order."""
        with self._comm._lock:
            earlier = placement.layers_by_tag[code := encode_tag(tag)]
            placement.layers_by_tag[code] += 1
            shown = tag if tag is None or isinstance(tag, str) else code
            name = f"layer {earlier} of those with tag {shown!r} on placement {placement.number}"
            return name, Caller(encode_tag(name), placement.new_holder())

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

    @property
    def is_observed(self) -> bool:
        """Whether `finalizing` must be shown the partial sums, which costs a fused step one more launch."""
        return any(getattr(observer, "reads_partials", True) for observer in self._comm._observers)

    @named_range("ep_comm.prepare")
    def prepare(self, request: Request) -> Batch:
        return self._comm._prepare(request)

    @named_range("ep_comm.prepare")
    def prepare_async(self, request: Request) -> Pending[Batch]:
        return self._comm._start_prepare(request)

    @named_range("ep_comm.finalize")
    def finalize_picks(self, results: PickResults, batch: Batch) -> torch.Tensor:
        """`finalize` for a batch that came grouped. Observers are shown its `expert_output`."""
        comm = self._comm
        with comm._lock:
            step, _, out = comm._begin_return(batch.expert_output, batch, None, True)
            step.gather = Gather(batch.local_ids, None if results.weighted else batch.topk_weights, by_pick=True)
            comm._run(comm._transport.send_back_and_wait, step, results.rows, out)
            return comm._end(step, out, None)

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
