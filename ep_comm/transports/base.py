"""What the communicator asks of a transport."""

import abc
import dataclasses
from typing import NamedTuple

import torch

from ep_comm.data.config import Config, plan_rows
from ep_comm.data.islands import Islands
from ep_comm.data.placement import Placement
from ep_comm.data.quantized import Quantized
from ep_comm.protocol.faults import Fault
from ep_comm.protocol.step import Step
from ep_comm.ranks.group import Group
from ep_kernels.numerics.encoding import Encoding


@dataclasses.dataclass(frozen=True)
class Site:
    """What a transport is built from."""

    config: Config
    group: Group
    device: torch.device
    placement: Placement
    sm_count: int
    first_step: int
    islands: Islands


class Arrival(NamedTuple):
    """The fields of a `Batch`, with its extras still as bytes."""

    activations: Quantized
    topk_ids: torch.Tensor
    topk_weights: torch.Tensor
    local_ids: torch.Tensor
    source: torch.Tensor
    expert_output: torch.Tensor
    extras: torch.Tensor


class Transport(abc.ABC):
    """A send half and a wait half for each direction. Arguments arrive checked, contiguous and aligned.

    Building one is collective, and raises `UnavailableError` on all ranks or on none. A fault that the host sees
    raises `StepFailed`; one that only the device sees appears later in `fault`.
    """

    needs_peer_memory = False

    def __init__(self, site: Site) -> None:
        self.config, self.device, self.placement = site.config, site.device, site.placement
        self.rank, self.size = site.group.rank, site.group.size
        self.islands = site.islands
        self.rows = plan_rows(site.config, site.group.size)

    @abc.abstractmethod
    def warm_up(self, encoding: Encoding) -> None: ...

    @abc.abstractmethod
    def send(self, step: Step) -> None: ...

    @abc.abstractmethod
    def wait(self, step: Step) -> Arrival: ...

    @abc.abstractmethod
    def send_back(self, step: Step, partial: torch.Tensor) -> None: ...

    @abc.abstractmethod
    def wait_back(self, step: Step, out: torch.Tensor) -> None: ...

    def send_and_wait(self, step: Step) -> Arrival:
        self.send(step)
        return self.wait(step)

    def send_back_and_wait(self, step: Step, partial: torch.Tensor, out: torch.Tensor) -> None:
        self.send_back(step, partial)
        self.wait_back(step, out)

    def check_capture(self) -> None:  # noqa: B027
        """Refuse a step that is being captured in a CUDA graph, if the transport can't replay."""

    def check_output(self, step: Step, out: torch.Tensor) -> None:  # noqa: B027
        """Refuse an output that the transport can't safely write."""

    @abc.abstractmethod
    def fault(self) -> Fault | None:
        """What the device has recorded so far. Never waits."""

    @abc.abstractmethod
    def synchronize(self) -> None:
        """Wait, for a bounded time, until `fault` is up to date."""

    @abc.abstractmethod
    def refuse(self, fault: Fault, step: Step | None) -> None:
        """Send an abort header in place of the next dispatch, or of `step`'s return. Never waits for a peer."""

    @abc.abstractmethod
    def abandon(self, fault: Fault) -> None:
        """No step will follow: release the peers as far as that is possible."""

    @abc.abstractmethod
    def close(self, healthy: bool) -> None: ...

    def capturing(self) -> bool:
        return self.device.type == "cuda" and torch.cuda.is_current_stream_capturing()

    def new_partial(self, rows: int) -> torch.Tensor:
        return torch.empty((rows, self.config.output_size), dtype=self.config.dtype, device=self.device)
