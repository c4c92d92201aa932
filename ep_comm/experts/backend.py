"""What every experts backend provides. A backend's module names its subclass `Implementation`."""

import abc
from typing import ClassVar

import torch

from ep_comm.data.batch import Batch, PickResults
from ep_comm.data.formats import FORMATS
from ep_comm.data.weights import ExpertWeights


class Backend(abc.ABC):
    """Built only from weights that `unavailable` and `unsupported` accept. It owns the tensors it runs on."""

    formats: tuple[str, ...] = FORMATS
    """The activation formats that `run` takes with these weights."""
    live_share: float = 1.0
    """The share of a batch's picks that are expected to be this rank's. It may change speed, never correctness."""
    batch_invariant: bool = False
    """A row's bits mustn't depend on the other rows. Set before the first batch, if `can_be_batch_invariant`."""
    can_be_batch_invariant: ClassVar[bool] = False
    reads_groups: ClassVar[bool] = False
    """`run` uses the counts of sorted and masked batches. Otherwise it goes by the ids, and gets no masked batch."""

    @abc.abstractmethod
    def __init__(self, weights: ExpertWeights) -> None: ...

    @staticmethod
    def unavailable(device: torch.device) -> str | None:
        """Why the backend can't run on `device`, if it can't."""
        return None

    @staticmethod
    def unsupported(weights: ExpertWeights) -> str | None:
        """Why the backend can't take `weights`, if it can't. Asked only where it is available."""
        return None

    @abc.abstractmethod
    def run(self, batch: Batch) -> None:
        """Write the live rows of `batch.expert_output`, with zeros past the hidden size.

        `Experts` has checked the batch: it has rows, one of `formats`, the weights' device, and activations and
        an output at least as wide as the hidden size. The weights hold at least one expert.
        """

    def leaves_picks_apart(self, output_size: int) -> bool:
        """Whether `run_by_pick` can serve a layer with such outputs."""
        return False

    def run_by_pick(self, batch: Batch, also_sum: bool) -> PickResults:
        """For a batch that was grouped as it arrived. Only with `also_sum` is `batch.expert_output` written."""
        raise NotImplementedError

    @abc.abstractmethod
    def tensors(self) -> dict[str, torch.Tensor]:
        """All that differs between experts: contiguous, with the slots first, and read afresh by every `run`."""

    @property
    def storage(self) -> str:
        """How `tensors` are read. Backends of one kind, activation and `storage` can exchange slots."""
        return ", ".join(f"{name} {tensor.dtype} {list(tensor.shape[1:])}" for name, tensor in self.tensors().items())

    def warm_up(  # noqa: B027
        self, format: str, width: int, output: tuple[torch.dtype, int], layout: str
    ) -> None:
        """Compile whatever such batches will need. `output` is the dtype and width of their `expert_output`."""

    def intermediate_format(self, format: str) -> str:
        """The format that the second GEMM's input is rounded to, for activations in `format`."""
        return "none"
