"""`Experts`: one rank's experts of one layer, on one of several backends."""

import contextlib
import functools
import importlib
from typing import Any

import torch

from ep_comm.data.batch import Batch
from ep_comm.data.errors import ArgumentError, UnavailableError
from ep_comm.data.quantized import describe
from ep_comm.data.weights import ExpertWeights
from ep_comm.experts.as_rows import as_rows, may_hide_repeats, with_repeats_apart
from ep_comm.experts.backend import Backend
from ep_comm.experts.checks import check_layout
from ep_comm.experts.link import ExpertsLink
from ep_comm.experts.loops import check_loop
from ep_comm.experts.mixed import Mixed
from ep_kernels.runtime.ranges import named_range

__all__ = ["Experts"]

# Each backend's module. One named `torch` would replace this module's own `torch` when imported.
_BACKENDS = {"torch": "torch_backend", "triton": "triton_backend", "cutlass": "cutlass", "flashinfer": "flashinfer"}


def _implementation(name: str) -> type[Backend]:
    return importlib.import_module(f"{__name__}.{_BACKENDS[name]}").Implementation


def _availability(device: torch.device) -> dict[str, str | None]:
    """For each backend, why it can't run on `device`, or None if it can."""
    return {name: _implementation(name).unavailable(device) for name in _BACKENDS}


def _without_autocast(device: torch.device) -> contextlib.AbstractContextManager[Any]:
    is_on = torch.amp.is_autocast_available(device.type) and torch.is_autocast_enabled(device.type)
    return torch.autocast(device.type, enabled=False) if is_on else contextlib.nullcontext()


def _check_weights(weights: ExpertWeights) -> None:
    if not isinstance(weights, ExpertWeights):
        raise ArgumentError(
            f"weights must come from load_experts or ExpertWeights.from_tensors, not be {describe(weights)}"
        )


def _build(name: str, weights: ExpertWeights, loop: str) -> Backend:
    implementation = _implementation(name)
    if reason := implementation.unavailable(weights.device):
        raise UnavailableError(f"backend {name!r} can't run on {weights.device}: {reason}")
    for part in weights.parts or (weights,):
        if reason := implementation.unsupported(part):
            raise ArgumentError(f"backend {name!r} can't take these weights: {reason}")
    build: Any = implementation if loop == "auto" else functools.partial(implementation, loop=loop)  # type: ignore[call-arg]
    with _without_autocast(weights.device):
        backend = Mixed(weights, build) if weights.parts else build(weights)
    if not backend.formats:
        raise ArgumentError(f"backend {name!r} can't take these weights: no activation format suits all the experts")
    return backend


class Experts:
    """Maps a batch to the router-weighted sum of this rank's experts, for each of its rows.

    `backend` is "torch", "triton", "cutlass" or "flashinfer". "auto" is "triton" for weights on a GPU and "torch"
    otherwise. Backends keep their own copy, so drop `weights` afterwards to free the original tensors.
    With `batch_invariant`, a row's result has the same bits whatever else is in the batch.
    `loop` names the main loop of "triton" in place of the automatic choice: "plain", "hopper" or "block_scaled".
    """

    def __init__(
        self, weights: ExpertWeights, backend: str = "auto", *, batch_invariant: bool = False, loop: str = "auto"
    ) -> None:
        _check_weights(weights)
        check_loop(loop, backend)
        if backend == "auto":
            backend = "triton" if weights.device.type == "cuda" or loop != "auto" else "torch"
        if not isinstance(backend, str) or backend not in _BACKENDS:
            raise ArgumentError(f"unknown backend {backend!r}; the backends are auto, {', '.join(_BACKENDS)}")
        if batch_invariant and not _implementation(backend).can_be_batch_invariant:
            raise ArgumentError(f"backend {backend!r} has no batch_invariant; 'triton' and 'torch' have")
        self._backend = _build(backend, weights, loop)
        self.batch_invariant = self._backend.batch_invariant = bool(batch_invariant)
        self.link = ExpertsLink(backend, self._backend, weights, loop)
        self.backend, self.loop = backend, loop
        self.formats = self._backend.formats
        self.hidden_size = weights.hidden_size
        self.dtype = weights.dtype
        self.device = weights.device
        self.format = weights.format
        self.tp_rank = weights.tp_rank
        self.tp_size = weights.tp_size

    @property
    def global_scale(self) -> float | None:
        return self.link.scale_on_host

    @property
    def expert_ids(self) -> tuple[int, ...]:
        return self.link.expert_ids

    def __repr__(self) -> str:
        return f"Experts({len(self.expert_ids)} of hidden size {self.hidden_size} on {self.device}, {self.backend!r})"

    @named_range("ep_comm.experts")
    def __call__(self, batch: Batch) -> torch.Tensor:
        """Write the live rows of `batch.expert_output`, and return it."""
        if not isinstance(batch, Batch):
            raise ArgumentError(f"experts take the Batch that prepare returned, not {describe(batch)}")
        self.link.accept(batch)
        if not self.expert_ids:
            batch.expert_output.zero_()
        elif batch.expert_output.numel():
            with _without_autocast(self.device):
                if self.link.weighs_input and may_hide_repeats(batch):
                    self._backend.run(with_repeats_apart(batch))
                else:
                    self._backend.run(batch if self._backend.reads_groups else as_rows(batch))
        return batch.expert_output

    def warm_up(
        self,
        format: str | None = None,
        *,
        padded_size: int | None = None,
        output_size: int | None = None,
        layout: str = "rows",
    ) -> None:
        """Compile every kernel that `format` (by default the checkpoint's) and `layout` can need, at any row count."""
        format = self.format if format is None else format
        self.link.check_format(format)
        check_layout(layout)
        if self.link.slots:
            output = self.dtype, output_size or self.hidden_size
            for run_as in {layout, "rows"} if self.link.weighs_input else {layout}:
                self._backend.warm_up(format, padded_size or self.hidden_size, output, run_as)

    def tensors(self) -> list[torch.Tensor]:
        """The packed weights themselves, each contiguous with the slots first. To move an expert, copy its slot."""
        return self.link.slot_tensors()

    def vacate(self) -> None:
        """Hold no experts, but keep the slots for `MoE.rebalance` to fill. A rank that rejoins starts so."""
        self.link.relabel(())

    def update(self, weights: ExpertWeights) -> None:
        """Overwrite the weights and the global scale in place, on the current stream, so that captured graphs follow.

        `weights` holds the same experts, stored in the same way, on any device. If it is refused, nothing changes.
        """
        _check_weights(weights)
        if sorted(weights.expert_ids) != sorted(self.expert_ids):
            raise ArgumentError(
                f"update needs the experts {list(self.expert_ids)}, but the weights hold {list(weights.expert_ids)}"
            )
        if (weights.global_scale is None) != (self.global_scale is None):
            raise ArgumentError(
                f"the experts' global_scale is {self.global_scale}, but the new weights' is {weights.global_scale}"
            )
        with torch.inference_mode():
            if self.expert_ids or not self.link.slots:
                own, fresh = self._backend, self._packed_alike(weights, self.expert_ids, "update")
                olds, news = ([*backend.tensors().values(), *backend.constants()] for backend in (own, fresh))
                for old, new in zip(olds, news, strict=True):
                    old.copy_(new)
            self.link.set_global_scale(weights.global_scale)
            for method in filter(None, [known() for known in self.link.on_update]):
                method()

    def packed_for_slots(
        self, weights: ExpertWeights, experts: tuple[int, ...], scale: float | None
    ) -> list[torch.Tensor]:
        """`experts` of `weights`, as `tensors` would hold them in a layer with this global scale."""
        _check_weights(weights)
        if missing := sorted(set(experts) - set(weights.expert_ids)):
            raise ArgumentError(f"the weights lack experts {missing}; they hold {list(weights.expert_ids)}")
        if weights.global_scale != scale:
            raise ArgumentError(f"the layer's global_scale is {scale}, not {weights.global_scale}")
        return list(self._packed_alike(weights, experts, "load").tensors().values())

    def _packed_alike(self, weights: ExpertWeights, experts: tuple[int, ...], call: str) -> Backend:
        weights = (weights if weights.expert_ids == experts else weights.select(experts)).to(self.device)
        fresh = _build(self.backend, weights, self.loop)
        if (storage := ExpertsLink(self.backend, fresh, weights).storage) != self.link.storage:
            raise ArgumentError(
                f"{call} needs weights of the same shape, quantization and activation. "
                f"The experts have: {self.link.storage}. The new weights have: {storage}"
            )
        if weights.format != self.format:
            raise ArgumentError(
                f"the experts take activations in {self.format!r}, but the new weights call for {weights.format!r}; "
                f"{call} can't change the format, so build a new Experts"
            )
        return fresh
