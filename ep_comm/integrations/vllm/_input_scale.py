"""NVFP4 input scales may differ between experts and ranks, but a token is quantized once. So all ranks agree on one.

A step reads the first expert's scale in place, and its header compares that between ranks. So a refill with one
value needs nothing. After any other, the ranks agree again if the host can tell, and else the device faults.
"""

import collections
import weakref
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

import torch
from vllm import forward_context
from vllm.model_executor import utils as model_utils

from ep_comm.data.errors import ArgumentError
from ep_kernels.runtime.torch_private import write_count

if TYPE_CHECKING:
    from vllm.model_executor.layers.fused_moe.experts.trtllm_nvfp4_moe import TrtLlmNvFp4ExpertsModular

Exchange = Callable[[Any], list[Any]]
"""Gives every rank's value. Collective."""


class InputScale:
    """The scale of one kernel. Making it, and every method, is collective."""

    def __init__(self, experts: Any, exchange: Exchange, layer: int, of_layer: dict[int, torch.Tensor]) -> None:
        """`of_layer` holds, by address, the scales of each kernel that the layer has had: a graph may read any."""
        self._experts, self._config, self._exchange, self._of_layer = experts, experts.quant_config, exchange, of_layer
        if self._config.a1_gscale is None:
            raise ArgumentError("vLLM activations with quant_dtype='nvfp4' need a1_gscale, but it is None")
        self._is_on_host, self._has_derived_constants = self._config.a1_gscale.is_cpu, False
        self._agree()
        _NEWEST[layer] = self

    def process_weights(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Around the experts' `process_weights_after_loading`, which derives further constants from the alphas."""
        self._agree()
        result = original(*args, **kwargs)
        self._has_derived_constants = True
        return result

    def for_step(self) -> torch.Tensor:
        """The global scale of a `prepare`."""
        if self._is_on_host:
            self._agree_again()
            return self.entries[:1]
        if not (unchecked := _PASS.unchecked(self)):
            return self.entries[:1]
        if not (self.entries.is_cuda and torch.cuda.is_current_stream_capturing()):
            for scale in unchecked:
                scale.follow_refill()
        return _nan_unless_uniform(self.entries[:1], (scale.entries for scale in unchecked))

    def follow_refill(self) -> None:
        """Agree again if torch has counted a write. Otherwise this reads nothing on the device."""
        if self._mark() != self._agreed_mark:
            self._agree_again()

    def _mark(self) -> tuple[int, int | None]:
        ours = self._config.a1_gscale
        return ours.data_ptr(), write_count(ours)

    def _agree_again(self) -> None:
        self._agree()
        if self._has_derived_constants:
            _derive_constants(self._experts)

    @torch.inference_mode()
    def _agree(self) -> None:
        """Give all experts of all ranks the smallest scale, which clips nothing that another wouldn't.

        The first GEMM's alphas undo that scale, so they change with it.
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
        # Through `data`, so that another kernel on the same scales doesn't take a write of ours for a refill.
        entries = ours.data.view(-1) if ours.numel() else ours.new_empty(1)
        self.entries = self._of_layer.setdefault(ours.data_ptr(), entries)
        for tensor in self._of_layer.values():
            tensor.fill_(min(scales))
        self._agreed_mark = self._mark()


_NEWEST: weakref.WeakValueDictionary[int, InputScale] = weakref.WeakValueDictionary()
"""Of each layer, by its number."""


def _in_layer_order() -> list[InputScale]:
    return [scale for _, scale in sorted(_NEWEST.items())]


def follow_refills() -> None:
    """Before a step that may be a replay, in which no layer is called. Collective if scales were refilled."""
    for scale in _in_layer_order():
        scale.follow_refill()


class _Pass:
    """A check in each layer would slow a step, so the first layer of a forward pass checks them all."""

    def __init__(self) -> None:
        self._context: Callable[[], object] = lambda: None
        self._ahead: set[int] = set()

    def unchecked(self, caller: InputScale) -> list[InputScale]:
        if not forward_context.is_forward_context_available():
            return [caller]
        context = forward_context.get_forward_context()
        if context is self._context() and id(caller) in self._ahead:
            self._ahead.remove(id(caller))
            return []
        device = caller.entries.device
        others = [scale for scale in _in_layer_order() if scale is not caller and scale.entries.device == device]
        self._context, self._ahead = weakref.ref(context), set(map(id, others))
        return [caller, *others]


_PASS = _Pass()


def _nan_unless_uniform(scale: torch.Tensor, layers: Iterable[torch.Tensor]) -> torch.Tensor:
    """A scale of NaN faults the step on every rank."""
    by_length = collections.defaultdict(list)
    for entries in layers:
        by_length[len(entries)].append(entries)
    for length, alike in by_length.items():
        table = torch.cat(alike).view(-1, length)
        scale = scale.masked_fill((table != table[:, :1]).any(), torch.nan)
    return scale


@torch.inference_mode()
def _derive_constants(experts: "TrtLlmNvFp4ExpertsModular") -> None:
    """TensorRT-LLM's experts keep multiples of the alphas. To process the weights again would scale the alphas too."""
    if not hasattr(experts, "g1_scale_c"):
        return
    experts.g1_scale_c.copy_(experts._compute_g1_scale_c())
    clamp = experts.gemm1_clamp_limit, experts._gemm1_clamp_limit_unfolded
    for folded, unfolded in clamp, (experts.gemm1_beta, experts._gemm1_beta_unfolded):
        if unfolded is not None and not experts.is_situ:
            folded.copy_(unfolded / experts.g1_alphas)
