"""What every experts backend provides. A backend's module names its subclass `Implementation`."""

import abc

import torch

from ep_comm.data.batch import Batch
from ep_comm.data.formats import FORMATS
from ep_comm.data.weights import ExpertWeights


class Backend(abc.ABC):
    """Built only from weights that `unavailable` and `unsupported` accept. It keeps only the tensors it runs on."""

    formats: tuple[str, ...] = FORMATS
    """The activation formats that `run` takes with these weights."""
    live_share: float = 1.0
    """The share of a batch's picks that are expected to be this rank's. It may change speed, never correctness."""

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

    def warm_up(self, format: str, top_k: int | None, width: int, output_size: int) -> None:  # noqa: B027
        """Compile whatever batches of this format and these widths will need."""

    def intermediate_format(self, format: str) -> str:
        """The format that the second GEMM's input is rounded to, for activations in `format`."""
        return "none"
