"""What every experts backend provides. A backend's module names its subclass `Implementation`."""

import abc
from collections.abc import Callable
from typing import ClassVar

import torch

from ep_comm.data.batch import Batch
from ep_comm.data.formats import FORMATS
from ep_comm.data.weights import ExpertWeights
from ep_kernels.experts.pipeline import Pipeline


def picks_per_slot(batch: Batch, slots: int) -> float:
    """As expected. It may change speed, never correctness."""
    if batch.host_counts is not None:
        return sum(batch.host_counts) / slots
    return batch.local_ids.numel() / slots if batch.route is None else batch.route.picks_per_slot


class Backend(abc.ABC):
    """Built only from weights that `unavailable` and `unsupported` accept. It owns the tensors it runs on."""

    formats: tuple[str, ...] = FORMATS
    """The activation formats that `run` takes with these weights."""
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

    def takes_lists(self, output_size: int) -> bool:
        """Whether `plan_rows` can serve a layer with such outputs."""
        return False

    def plan_rows(self, batch: Batch, also_sum: bool) -> tuple[Callable[[], torch.Tensor], bool]:
        """For a batch in "rows", with a route: a call that gives each pick's result, and whether those are weighted.

        It serves every batch in the same memory. Only with `also_sum` does it write `batch.expert_output`.
        """
        raise NotImplementedError

    def rows_pipeline(self, format: str, width: int, output_size: int) -> Pipeline:
        """What `plan_rows` plans with."""
        raise NotImplementedError

    @abc.abstractmethod
    def tensors(self) -> dict[str, torch.Tensor]:
        """All that differs between experts: contiguous, with the slots first, and read afresh by every `run`."""

    def constants(self) -> list[torch.Tensor]:
        """What else it keeps on the device. `Experts.update` writes these too, in case they have been discarded."""
        return []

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

    def main_loops(self, format: str) -> str | None:
        """The main loops that run activations in `format`, in words. None if the backend has none of ours."""
        return None
