"""NVFP4 input scales may differ between experts and ranks, but a token is quantized once. So all ranks agree on one."""

from collections.abc import Callable
from typing import Any

import torch
from vllm.model_executor import utils as model_utils
from vllm.model_executor.layers.fused_moe.config import FusedMoEQuantConfig

from ep_comm.data.errors import ArgumentError
from ep_kernels.runtime.torch_private import write_count

Exchange = Callable[[Any], list[Any]]
"""Gives every rank's value. Collective."""


class InputScale:
    """The scale of one kernel. Making it, and both methods, are collective."""

    def __init__(self, config: FusedMoEQuantConfig, exchange: Exchange, of_layer: dict[int, torch.Tensor]) -> None:
        """`of_layer` holds, by address, the scale of each kernel that the layer has had: a graph may read any."""
        ours = config.a1_gscale
        if ours is None:
            raise ArgumentError("vLLM activations with quant_dtype='nvfp4' need a1_gscale, but it is None")
        self._config, self._exchange, self._of_layer = config, exchange, of_layer
        self.tensor = ours.flatten()[:1] if ours.numel() else ours.new_empty(1)
        of_layer[self.tensor.data_ptr()] = self.tensor
        self.agree()

    @torch.inference_mode()
    def agree(self) -> None:
        """Give all experts of all ranks the smallest scale, which clips nothing that another wouldn't.

        The first GEMM's alphas undo that scale, so they change with it. The experts derive further constants from the
        alphas in their `process_weights_after_loading`, so this must run before.
        """
        ours, alphas = self._config.a1_gscale, self._config.g1_alphas
        scales = {scale for theirs in self._exchange(ours.flatten().tolist()) for scale in theirs}
        if len(scales) > 1:
            if alphas is None or model_utils.is_weights_pre_processed():
                raise ArgumentError(
                    f"the experts' nvfp4 input scales range from {min(scales)} to {max(scales)}, and ep_comm can't "
                    "give them one, since g1_alphas is missing or was processed before loading"
                )
            alphas.mul_((ours / min(scales)).view(-1, *[1] * (alphas.dim() - 1)))
            ours.fill_(min(scales))
        for tensor in self._of_layer.values():
            # Through `data`, so that another kernel on the same scales doesn't take this for a reload.
            tensor.data.fill_(min(scales))
        self._writes = write_count(ours)

    def follow_reload(self) -> None:
        """Agree again if the scales were refilled in place. Otherwise this reads nothing on the device."""
        if write_count(self._config.a1_gscale) != self._writes:
            self.agree()
