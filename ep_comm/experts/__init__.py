"""`Experts`: one rank's experts of one layer, on one of several backends."""

import importlib

import torch

from ep_comm.data.batch import Batch
from ep_comm.data.errors import ArgumentError, UnavailableError
from ep_comm.data.formats import encoding_of
from ep_comm.data.quantized import describe
from ep_comm.data.weights import ExpertWeights
from ep_comm.experts.backend import Backend
from ep_kernels.numerics.encoding import PLAIN_ELEMENTS

__all__ = ["Experts"]

# Each backend's module. One named `torch` would replace this module's own `torch` when imported.
_BACKENDS = {"torch": "torch_backend", "triton": "triton_backend", "cutlass": "cutlass", "flashinfer": "flashinfer"}


def _implementation(name: str) -> type[Backend]:
    return importlib.import_module(f"{__name__}.{_BACKENDS[name]}").Implementation


def _availability(device: torch.device) -> dict[str, str | None]:
    """For each backend, why it can't run on `device`, or None if it can."""
    return {name: _implementation(name).unavailable(device) for name in _BACKENDS}


class Experts:
    """Maps a batch to the router-weighted sum of this rank's experts, for each of its rows.

    `backend` is "torch", "triton", "cutlass" or "flashinfer". "auto" is "triton" for weights on a GPU and "torch"
    otherwise. Backends repack what they need, so drop `weights` afterwards to free the original tensors.
    """

    def __init__(self, weights: ExpertWeights, backend: str = "auto") -> None:
        if not isinstance(weights, ExpertWeights):
            raise ArgumentError(f"weights must come from load_experts, not be {describe(weights)}")
        if backend == "auto":
            backend = "triton" if weights.device.type == "cuda" else "torch"
        if not isinstance(backend, str) or backend not in _BACKENDS:
            raise ArgumentError(f"unknown backend {backend!r}; the backends are auto, {', '.join(_BACKENDS)}")
        implementation = _implementation(backend)
        if reason := implementation.unavailable(weights.device):
            raise UnavailableError(f"backend {backend!r} can't run on {weights.device}: {reason}")
        if reason := implementation.unsupported(weights):
            raise ArgumentError(f"backend {backend!r} can't take these weights: {reason}")
        self._backend = implementation(weights)
        self.backend = backend
        self.formats = self._backend.formats
        self.expert_ids = weights.expert_ids
        self.hidden_size = weights.hidden_size
        self.dtype = weights.dtype
        self.device = weights.device
        self.format = weights.format
        self.global_scale = weights.global_scale
        self.tp_rank = weights.tp_rank
        self.tp_size = weights.tp_size

    def __repr__(self) -> str:
        return f"Experts({len(self.expert_ids)} of hidden size {self.hidden_size} on {self.device}, {self.backend!r})"

    def __call__(self, batch: Batch) -> torch.Tensor:
        """Write the live rows of `batch.expert_output`, and return it."""
        self._check(batch)
        if not self.expert_ids:
            batch.expert_output.zero_()
        elif len(batch.expert_output):
            self._backend.run(batch)
        return batch.expert_output

    def warm_up(
        self,
        format: str | None = None,
        *,
        top_k: int | None = None,
        padded_size: int | None = None,
        output_size: int | None = None,
    ) -> None:
        """Compile every kernel that batches in `format` (by default the checkpoint's) can need, at any row count."""
        format = self.format if format is None else format
        self._check_format(format)
        if self.expert_ids:
            self._backend.warm_up(format, top_k, padded_size or self.hidden_size, output_size or self.hidden_size)

    def _expect_layer_of(self, num_experts: int) -> None:
        """Size tiles for batches whose picks spread over `num_experts`, not just over this rank's experts."""
        self._backend.live_share = len(self.expert_ids) / num_experts

    def _intermediate_format(self, format: str) -> str:
        """The format that the second GEMM's input is rounded to. "none" is `dtype`, or something wider."""
        return self._backend.intermediate_format(format)

    def _check_format(self, format: str) -> None:
        if format not in self.formats:
            encoding_of(format)
            raise ArgumentError(
                f"backend {self.backend!r} takes {', '.join(self.formats)} with these weights, not {format!r}"
            )

    def _check(self, batch: Batch) -> None:
        if not isinstance(batch, Batch):
            raise ArgumentError(f"experts take the Batch that prepare returned, not {describe(batch)}")
        activations, ids, weights, output = batch.activations, batch.local_ids, batch.topk_weights, batch.expert_output
        self._check_format(activations.format)
        rows = activations.values.shape[0]
        if activations.format == "none" and activations.values.dtype != self.dtype:
            raise ArgumentError(f"the activations are {activations.values.dtype}, but the experts take {self.dtype}")
        if activations._width < self.hidden_size:
            raise ArgumentError(f"the activations are {activations._width} wide; the experts take {self.hidden_size}")
        if ids.dtype != torch.int32 or ids.dim() != 2 or ids.shape[0] != rows or not ids.shape[1]:
            raise ArgumentError(f"local_ids must be torch.int32 [{rows}, top_k], not {describe(ids)}")
        if weights.dtype != torch.float32 or weights.shape != ids.shape:
            raise ArgumentError(f"topk_weights must be torch.float32 {list(ids.shape)}, not {describe(weights)}")
        is_float_matrix = output.dtype in PLAIN_ELEMENTS and output.dim() == 2
        if not is_float_matrix or output.shape[0] != rows or output.shape[1] < self.hidden_size:
            raise ArgumentError(
                f"expert_output must hold {rows} rows of at least {self.hidden_size} floats, not {describe(output)}"
            )
        for tensor in (activations.values, activations.scales, ids, weights, output):
            if tensor is not None and tensor.device != self.device:
                raise ArgumentError(f"the batch is on {tensor.device}, but the experts are on {self.device}")
            if tensor is not None and not tensor.is_contiguous():
                raise ArgumentError(f"a batch's tensors must be contiguous, and its {describe(tensor)} is not")
