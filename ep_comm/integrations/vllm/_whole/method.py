"""What replaces the kernel in vLLM's quantization methods. Their parameters and their loaders stay vLLM's."""

import functools
from collections.abc import Mapping
from typing import Any

import torch
from vllm.config import get_current_vllm_config
from vllm.model_executor.layers.fused_moe.fused_moe_method_base import FusedMoEMethodBase
from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts

from ep_comm.data.errors import ArgumentError
from ep_comm.data.weights import ExpertWeights
from ep_comm.experts import Experts
from ep_comm.integrations.vllm._whole import weights
from ep_comm.integrations.vllm._whole.activations import arithmetic
from ep_comm.integrations.vllm._whole.refusals import check_reload, refusal
from ep_comm.integrations.vllm._whole.schemes import Scheme, scheme_of
from ep_comm.integrations.vllm._whole.steps import Options, Steps
from ep_kernels.experts.arguments import MOST_HOPPER_SLOTS
from ep_kernels.numerics.sizes import round_up
from ep_kernels.runtime.launch import architecture

_UNUSED = ("input_scale", "input_global_scale", "weight_shape")


class EpComm:
    """What vLLM's summary of its backends shows."""


class WholeLayer(FusedMoEMethodBase):
    """Comes before a quantization method's own class."""

    supports_eplb = supports_internal_mk = True
    is_monolithic = supports_pre_processed_weights = accepts_quantized_input = False
    skip_forward_padding = has_unpadded_output = False

    steps: Steps | None = None

    def attach(self, layer: RoutedExperts, scheme: Scheme, options: Options) -> None:
        self.experts_cls, self._scheme, self._options = EpComm, scheme, options
        self._runners = get_current_vllm_config().compilation_config.static_forward_context
        # In a closure, since a method may be a module, and would then make the layer its child.
        self._shard_size = functools.partial(weights.shard_size, layer, scheme)

    def maybe_roundup_sizes(self, hidden_size: int, channels: int, *_: Any) -> tuple[int, int]:
        return hidden_size, self._shard_size(channels)

    def create_weights(self, layer: RoutedExperts, *args: Any, **kwargs: Any) -> None:
        others, moe = dict(layer.named_parameters(recurse=False)), layer.moe_config
        super().create_weights(layer, *args, **kwargs)
        own = {name: made for name, made in layer.named_parameters(recurse=False) if name not in others}
        self._loaded_names = [
            name for name, parameter in own.items() if parameter.numel() and not name.endswith(_UNUSED)
        ]
        for name, parameter in own.items():
            if moe.intermediate_size_per_partition > moe.intermediate_size_per_partition_unpadded:
                parameter.data.zero_()
            # A reload takes a layer for complete by a count of what was written, and miscounts these.
            if name.endswith(_UNUSED):
                parameter.weight_loader, parameter.weight_loader_numel = _pass_over, 0
            # `--load-format dummy` would draw negative scales, which no checkpoint has.
            if "scale" in name and parameter.is_floating_point() and not hasattr(parameter, "dummy_weight_value"):
                parameter.dummy_weight_value = _dummy_scale(name, parameter.dtype)

    def process_weights_after_loading(self, layer: RoutedExperts) -> None:
        """Also after a reload, for which vLLM has made the checkpoint's parameters anew."""
        if self.steps is not None and not any(getattr(layer, name).numel() for name in self._loaded_names):
            return
        try:
            loaded = weights.read(layer, self._scheme, self._stored(layer))
            if self.steps is None:
                experts = _experts(loaded, self._options.batch_invariant)
                self.steps = Steps(layer.layer_name, layer.moe_config, experts, self._scheme.name, self._options)
            else:
                check_reload(layer, self._runners[layer.layer_name].eplb_state)
                self.steps.experts.update(loaded)
        except ArgumentError as error:
            raise error if layer.layer_name in str(error) else refusal(layer, str(error)) from None
        for name in self._loaded_names:
            setattr(layer, name, _emptied(layer, getattr(layer, name)))
        # As parameters, EPLB moves them and sleep mode knows them. As bytes, because NCCL has no int16.
        for number, tensor in enumerate(self.steps.experts.tensors()):
            as_bytes = tensor.unsqueeze(-1).flatten(1).view(torch.uint8)
            layer.register_parameter(f"ep_comm_packed_{number}", torch.nn.Parameter(as_bytes, requires_grad=False))

    def _stored(self, layer: RoutedExperts) -> Mapping[str, torch.Tensor]:
        return {
            name: parameter.data for name, parameter in layer.named_parameters(recurse=False, remove_duplicate=False)
        }

    def get_fused_moe_quant_config(self, layer: RoutedExperts) -> None:
        return None

    def apply(
        self,
        layer: RoutedExperts,
        x: torch.Tensor,
        topk_weights: torch.Tensor,
        topk_ids: torch.Tensor,
        *_: Any,
        **shared: Any,
    ) -> torch.Tensor:
        """vLLM's runner has already started the shared experts."""
        if self.steps is None:
            raise refusal(layer, "it was called before its weights were loaded")
        return self.steps(x, topk_ids, topk_weights)


class QuantizingLayer(WholeLayer):
    """For `--quantization fp8` and its like. vLLM's method rounds the weights, and hands them to `_setup_kernel`."""

    def maybe_roundup_sizes(self, hidden_size: int, channels: int, *_: Any) -> tuple[int, int]:
        """Blocks are made from the shard, so none is cut. The method fills the last one with zeros."""
        return hidden_size, round_up(channels, self._scheme.granule)

    def _stored(self, layer: RoutedExperts) -> Mapping[str, torch.Tensor]:
        super(WholeLayer, self).process_weights_after_loading(layer)
        return self.__dict__.pop("_rounded")

    def _setup_kernel(self, layer: RoutedExperts, *tensors: torch.Tensor, **input_scales: None) -> None:
        names = "w13_weight", "w2_weight", "w13_weight_scale", "w2_weight_scale"
        self._rounded = dict(zip(names, tensors, strict=True))


def take_over(method: Any, layer: RoutedExperts, options: Options) -> WholeLayer:
    """`method` as a `WholeLayer`. What can't run is refused here, before any weight is loaded."""
    arithmetic(layer)
    scheme = scheme_of(method, layer)
    kind = _class_for(QuantizingLayer if scheme.is_made_at_load else WholeLayer, method.__class__)
    ours: WholeLayer = object.__new__(kind)
    ours.__dict__.update(method.__dict__)
    ours.attach(layer, scheme, options)
    return ours


def _experts(loaded: ExpertWeights, batch_invariant: bool) -> Experts:
    # A batch-invariant layer won't leave Hopper's loop by itself, and a user of vLLM can't name another.
    is_too_many = len(loaded.expert_ids) > MOST_HOPPER_SLOTS and architecture(loaded.device) == 90
    return Experts(loaded, batch_invariant=batch_invariant, loop="plain" if batch_invariant and is_too_many else "auto")


@functools.cache
def _class_for(ours: type, theirs: type) -> type:
    """With their name, since that is how vLLM's loaders tell the methods apart. It is a global, for pickle."""
    made = type(theirs)(theirs.__name__, (ours, theirs), {"__module__": __name__})
    globals()[theirs.__name__] = made
    return made


def _dummy_scale(name: str, dtype: torch.dtype) -> float:
    return 1e3 if "global_scale" in name else 1.0 if dtype.itemsize == 1 else 1e-3


def _pass_over(param: Any, *args: Any, **kwargs: Any) -> bool:
    return True


def _emptied(layer: RoutedExperts, parameter: torch.Tensor) -> torch.nn.Parameter:
    """Some loaders pass over a name that the model lacks, and the old weights would then go on serving."""

    def refuse(param: Any, loaded_weight: Any, weight_name: str, shard_id: Any, expert_id: Any, **_: Any) -> bool:
        # A reload is complete once this rank's experts are, and other ranks' may still follow.
        if expert_id is not None and experts.map_global_to_local(expert_id) == -1:
            return False
        raise ArgumentError(
            "--moe-backend ep_comm has repacked these experts, so load_weights alone can't change them. "
            "Use vLLM's reload_weights, or its weight transfer"
        )

    empty, experts = torch.nn.Parameter(parameter.data.new_empty(0), requires_grad=False), layer.expert_map_manager
    empty.weight_loader = refuse  # type: ignore[attr-defined]
    return empty
