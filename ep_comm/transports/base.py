"""What the communicator asks of a transport."""

import abc
import contextlib
import dataclasses
import functools
from collections.abc import Sequence

import torch

from ep_comm.data.batch import OnDemand
from ep_comm.data.config import Config, plan_rows
from ep_comm.data.islands import Islands
from ep_comm.data.quantized import Quantized
from ep_comm.data.stats import Stats
from ep_comm.protocol.faults import Fault
from ep_comm.protocol.step import Step, StepPlan
from ep_comm.ranks.group import Group
from ep_kernels.comm.partials import PartialKind, partial_kind
from ep_kernels.experts.arguments import PickLists
from ep_kernels.layer.launches import WholeLaunch
from ep_kernels.numerics.encoding import Encoding
from ep_kernels.runtime.launch import address
from ep_kernels.runtime.torch_private import empty

MOST_CACHED_SHAPES = 256


@dataclasses.dataclass(frozen=True)
class Site:
    """What a transport is built from."""

    config: Config
    group: Group
    device: torch.device
    sm_count: int
    first_step: int
    islands: Islands
    live: Sequence[int]
    """The transport's number for each rank of `group`. The other numbers are those of lost ranks."""

    @property
    def rank(self) -> int:
        return self.live[self.group.rank]

    @property
    def size(self) -> int:
        return len(self.islands.index_of)

    @property
    def lost(self) -> list[int]:
        return sorted(set(range(self.size)) - set(self.live))


@dataclasses.dataclass(eq=False)
class Arrival:
    """One row for each token that came, as the fields of a `Batch` in "rows", with the extras still as bytes."""

    format: str
    values: torch.Tensor
    scales: torch.Tensor | None
    """As the plan's `encoding` lays them out."""
    global_scale: torch.Tensor | None
    topk_ids: torch.Tensor
    topk_weights: torch.Tensor
    local_ids: torch.Tensor
    source: torch.Tensor
    extras: torch.Tensor
    expert_output: torch.Tensor | OnDemand | None
    """None will do if the step is arranged."""
    first_row: int = 0
    """Read from here to the end and on from the start, live rows are in order of source rank and then token."""
    order: torch.Tensor | None = None
    """int32 [rows]: all the rows in that order, where no `first_row` gives it."""
    is_exact: bool = False
    """No row is dead, the rows are in order, and no later step touches these tensors."""
    lists: PickLists | None = None

    @functools.cached_property
    def activations(self) -> Quantized:
        return Quantized(self.format, self.values, self.scales, self.global_scale)


def gathered_picks(step: Step) -> int:
    """How many results a row that arrived may have, or 0 if it has its partial sum."""
    return 0 if step.route.positions is None else step.route.positions.shape[1]


def kind_of(step: Step, partial: torch.Tensor) -> PartialKind:
    return partial_kind(partial.dtype, gathered_picks(step), step.route.has_pick_results)


def partials(step: Step, partial: torch.Tensor) -> tuple[int, int, int]:
    """The fields of `Partials`."""
    return partial.data_ptr(), address(step.route.positions), address(step.result_weights)


class Transport(abc.ABC):
    """A send half and a wait half for each direction. Arguments arrive checked, contiguous and aligned.

    Building one is collective, and raises `UnavailableError` on all ranks or on none. A fault that the host sees
    raises `StepFailed`; one that only the device sees appears later in `fault`.
    """

    needs_peer_memory = False
    reads_inputs_until_wait = False
    """Otherwise `send` has read all of a step's tokens."""

    def __init__(self, site: Site) -> None:
        self.config, self.device, self.sm_count = site.config, site.device, site.sm_count
        self.rank, self.size = site.rank, site.size
        self.islands, self._is_on_gpu = site.islands, site.device.type == "cuda"
        self.rows = plan_rows(site.config, site.size)
        # Made now, because making one waits for the very kernels that it is to get past.
        self._side_stream = torch.cuda.Stream(self.device) if self._is_on_gpu else None

    @abc.abstractmethod
    def join(self, site: Site) -> None:
        """Collective: start afresh among the ranks of `site`, with the same addresses. It also ends a `sleep`."""

    @abc.abstractmethod
    def leave(self) -> None:
        """After `abandon`, before a `join`: forget the steps under way, and let go of the other ranks' memory."""

    @abc.abstractmethod
    def sleep(self, group: Group) -> None:
        """Collective, between steps: give the memory back."""

    @property
    def keeps_graphs(self) -> bool:
        """Whether captured graphs will outlive the next `join`."""
        return True

    def beside_the_steps(self) -> contextlib.AbstractContextManager[object]:
        """In this context, copies wait for no step."""
        return torch.cuda.stream(self._side_stream) if self._side_stream else contextlib.nullcontext()

    @abc.abstractmethod
    def warm_up(self, encoding: Encoding, quantized: bool = False, gathered_picks: int = 0) -> None:
        """Load the kernels of every step with these fields."""

    def warm_up_step(self, step: Step) -> None:
        """Load at least the kernels that the halves of `step` need."""
        self.warm_up(step.plan.encoding, step.plan.is_quantized, gathered_picks(step))

    def warm_up_arranging(self, encoding: Encoding, quantized: bool) -> None:  # noqa: B027
        """Load the kernels of the steps that it `arranges` in `encoding`."""

    def arranges(self, plan: StepPlan) -> bool:
        """Whether the wait half fills the step's `target`. Its arrival then has only the picks."""
        return False

    def most_listed_tokens(self, slots: int) -> int:
        """The largest `max_tokens` of a step whose plan may ask to list the picks of so many slots."""
        return 0

    def agrees_to_whole_step(self) -> bool:
        """Real ranks each choose for themselves. Virtual ranks on a GPU vote here."""
        return True

    def whole_step(self, step: Step, launch: WholeLaunch) -> torch.Tensor:
        """In place of all four halves. Returns the output."""
        raise NotImplementedError

    @abc.abstractmethod
    def send(self, step: Step) -> None: ...

    @abc.abstractmethod
    def wait(self, step: Step) -> Arrival: ...

    @abc.abstractmethod
    def send_back(self, step: Step, partial: torch.Tensor) -> None:
        """`partial` has a row for each that arrived, unless the route says how its rows add up to those."""

    @abc.abstractmethod
    def wait_back(self, step: Step, out: torch.Tensor) -> None: ...

    @abc.abstractmethod
    def skip_return(self, step: Step) -> None:
        """In place of both halves of the return, if the plan has none."""

    def send_and_wait(self, step: Step) -> Arrival:
        self.send(step)
        return self.wait(step)

    def send_back_and_wait(self, step: Step, partial: torch.Tensor, out: torch.Tensor) -> None:
        self.send_back(step, partial)
        self.wait_back(step, out)

    def check_capture(self) -> None:  # noqa: B027
        """Refuse a step that is being captured in a CUDA graph, if the transport can't replay."""

    def check_output(self, out: torch.Tensor) -> None:  # noqa: B027
        """Refuse an output in the transport's own buffers, such as those of an earlier batch."""

    def in_transit(self, lane: int) -> object:
        """Holds the tensors that the transport keeps between the halves of a lane's step."""
        return None

    def buffers(self) -> object:
        """Keeps alive the memory that `close` would release."""
        return None

    @abc.abstractmethod
    def fault(self) -> Fault | None:
        """What the device has recorded so far. Never waits."""

    @abc.abstractmethod
    def fault_flags(self) -> torch.Tensor:
        """An int64 vector on the device, not all 0 once a step has faulted. On peer memory, these are fault words."""

    @abc.abstractmethod
    def synchronize(self) -> None:
        """Wait, for a bounded time, until `fault` is up to date."""

    @abc.abstractmethod
    def stats(self) -> Stats: ...

    @abc.abstractmethod
    def interrupt(self, fault: Fault) -> None:
        """End the waits that have begun, with `fault`. Any thread may call this at any time."""

    @abc.abstractmethod
    def refuse(self, fault: Fault, step: Step | None) -> None:
        """Send an abort header in place of the next dispatch, or of `step`'s return. Never waits for a peer."""

    @abc.abstractmethod
    def abandon(self, fault: Fault) -> None:
        """No step will follow: release the peers as far as that is possible."""

    @abc.abstractmethod
    def close(self, healthy: bool) -> None: ...

    def capturing(self) -> bool:
        return self._is_on_gpu and torch.cuda.is_current_stream_capturing()

    def new_partial(self, rows: int) -> torch.Tensor:
        return empty((rows, self.config.output_size), self.config.dtype, self.device)
