"""Gives ep_comm the layers whose `moe_backend` names it."""

import copy
import importlib
from typing import Any

import torch
from vllm import envs
from vllm.config import get_current_vllm_config
from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts
from vllm.model_executor.layers.quantization.online import fp8 as online_fp8
from vllm.model_executor.layers.quantization.online.requantization import skip_checkpoint_backend_selection
from vllm.model_executor.model_loader.reload import direct, layerwise

from ep_comm.integrations.vllm import _same_bits
from ep_comm.integrations.vllm._rebind import wrap
from ep_comm.integrations.vllm._settings import BACKEND
from ep_comm.integrations.vllm._whole import refusals
from ep_comm.integrations.vllm._whole.method import WholeLayer, take_over
from ep_comm.integrations.vllm._whole.steps import Options

_COMPRESSED_INTEGERS = (
    "vllm.model_executor.layers.quantization.compressed_tensors.compressed_tensors_moe.compressed_tensors_moe_wna16"
)


def install(transport: str, timeout_s: float) -> None:
    def choose_method(original: Any, layer: RoutedExperts, prefix: str, quant_config: Any, moe_config: Any) -> Any:
        if moe_config.moe_backend != BACKEND:
            return original(layer, prefix, quant_config, moe_config)
        refusals.check_settings(get_current_vllm_config())
        refusals.check_layer(layer)
        if quant_config is not None and quant_config.get_name() == "compressed-tensors":
            integers = importlib.import_module(_COMPRESSED_INTEGERS).CompressedTensorsWNA16MoEMethod
            wrap(integers, "__init__", _allow_channel_scales)
        # vLLM's own way to have a method that loads weights, but chooses no kernel.
        try:
            with skip_checkpoint_backend_selection():
                method = original(layer, prefix, quant_config, moe_config)
        except ValueError as error:
            # Some methods look for a kernel all the same, and then say only that they don't know our name.
            if BACKEND not in str(error) or quant_config is None:
                raise
            reason = f"it doesn't read these weights of the quantization {quant_config.get_name()}"
            raise refusals.refusal(layer, reason) from error
        return take_over(method, layer, Options(transport, timeout_s, _same_bits.is_asked_for()))

    wrap(RoutedExperts, "_get_quant_method", choose_method)
    wrap(online_fp8, "select_fp8_moe_backend", _select_no_kernel)
    wrap(direct, "_module_refusal", _reload_layer_by_layer)
    wrap(layerwise, "_place_kernel_tensors", _refuse_stale_experts)


def connect_layers(model: torch.nn.Module) -> int:
    """Before vLLM's warm-up, for the layers that its memory profile didn't run. Returns how many the model has."""
    layers = [module for module in model.modules() if isinstance(module, RoutedExperts)]
    for layer in layers:
        method = layer.quant_method
        if not isinstance(method, WholeLayer) or method.steps is None:
            raise refusals.refusal(layer, f"the model runs it with {type(method).__name__}, in a way of its own")
        method.steps.connect()
    return len(layers)


def _select_no_kernel(original: Any, config: Any, **keys: Any) -> Any:
    return (None, None) if config.moe_backend == BACKEND else original(config, **keys)


def _allow_channel_scales(
    original: Any, method: Any, weight_quant: Any, input_quant: Any, moe: Any, *args: Any, **kwargs: Any
) -> None:
    """The constructor asserts that any kernel but Marlin gets groups."""
    if moe.moe_backend != BACKEND or weight_quant.strategy != "channel":
        return original(method, weight_quant, input_quant, moe, *args, **kwargs)
    grouped = copy.copy(weight_quant)
    grouped.strategy = "group"
    original(method, grouped, input_quant, moe, *args, **kwargs)
    method.weight_quant, method.strategy = weight_quant, weight_quant.strategy


def _reload_layer_by_layer(original: Any, model: torch.nn.Module) -> str | None:
    """vLLM's direct reload writes into the checkpoint's parameters, which would be a second copy of the experts."""
    if any(isinstance(getattr(module, "quant_method", None), WholeLayer) for module in model.modules()):
        return "--moe-backend ep_comm"
    return original(model)


def _refuse_stale_experts(original: Any, layer: torch.nn.Module, info: Any) -> None:
    """vLLM only warns of a layer that got nothing. Unless the user chose this mode, it would have been an error."""
    original(layer, info)
    is_ours = isinstance(getattr(layer, "quant_method", None), WholeLayer)
    if is_ours and not info.load_numel and envs.VLLM_RELOAD_MODE != "layerwise":
        raise refusals.refusal(
            layer,
            "the reload left its old weights. Either the update lacks them, or the model writes them without their "
            "weight_loader, as unquantized gpt-oss does. VLLM_RELOAD_MODE=layerwise allows a partial update",
        )
