"""The fused Triton experts. They never read the routing on the host, and run on the CPU under the interpreter."""

import torch

from ep_comm.data.batch import Batch
from ep_comm.data.formats import OLDEST_ARCHITECTURE, encoding_of
from ep_comm.data.weights import ExpertWeights, Projection
from ep_comm.experts.backend import Backend
from ep_comm.experts.triton_packing import pack
from ep_kernels.experts.gemm import Source
from ep_kernels.experts.pipeline import Pipeline, uses_fp8_cores
from ep_kernels.numerics.quantize import aligned
from ep_kernels.runtime.launch import INTERPRETER, architecture


def _storage(projection: Projection) -> tuple[object, ...]:
    optional = projection.scales, projection.zeros, projection.group_index
    return projection.element, projection.block, *(None if tensor is None else tensor.shape for tensor in optional)


class Implementation(Backend):
    @staticmethod
    def unavailable(device: torch.device) -> str | None:
        if device.type not in ("cpu", "cuda"):
            return "it needs an NVIDIA GPU or the CPU"
        sm = architecture(device)
        if sm != INTERPRETER and sm < OLDEST_ARCHITECTURE:
            return f"it needs a GPU of sm_{OLDEST_ARCHITECTURE} or later, not sm_{sm}"
        return None

    @staticmethod
    def unsupported(weights: ExpertWeights) -> str | None:
        if weights._gate is not None and _storage(weights._gate) != _storage(weights._up):
            return "the gate and up projections are quantized in different ways"
        for projection in (weights._up, weights._down):
            if projection.group_index is None and any(size & (size - 1) for size in projection.block):
                return f"scale blocks must be powers of two, not {projection.block}"
        return None

    def __init__(self, weights: ExpertWeights) -> None:
        self._activation, self._dtype, self._device = weights._activation, weights.dtype, weights.device
        self._pipelines: dict[tuple[str, int, torch.dtype, int], Pipeline] = {}
        first = [weights._up] if weights._gate is None else [weights._gate, weights._up]
        self._packed = [pack(parts, weights.dtype) for parts in (first, [weights._down]) if weights.expert_ids]

    def intermediate_format(self, format: str) -> str:
        encoding, sm = encoding_of(format), architecture(self._device)
        both_on_fp8_cores = self._packed and all(uses_fp8_cores(part.layout, encoding, sm) for part in self._packed)
        return "fp8_block" if both_on_fp8_cores else "none"

    def pipeline(self, format: str, width: int, output_dtype: torch.dtype, output_size: int) -> Pipeline:
        key = format, width, output_dtype, output_size
        if key not in self._pipelines:
            first, second = self._packed
            source, intermediate = Source(encoding_of(format, self._dtype), width), self.intermediate_format(format)
            requantized = None if intermediate == "none" else encoding_of(intermediate)
            self._pipelines[key] = Pipeline(first, second, self._activation, source, requantized, key[2:])
        return self._pipelines[key]

    def warm_up(self, format: str, top_k: int | None, width: int, output_size: int) -> None:
        self.pipeline(format, width, self._dtype, output_size).warm_up()

    def run(self, batch: Batch) -> None:
        x, output = batch.activations, aligned(batch.expert_output)
        pipeline = self.pipeline(x.format, x._width, output.dtype, output.shape[1])
        activations = aligned(x.values), None if x.scales is None else aligned(x.scales), x.global_scale
        pipeline(activations, batch.local_ids, batch.topk_weights, output, self.live_share)
        if output is not batch.expert_output:
            batch.expert_output.copy_(output)
