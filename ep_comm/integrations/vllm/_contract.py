"""Checks that the installed vLLM has the interfaces that the adapter and the plugin were written against."""

import importlib.util
import inspect
import pkgutil
from collections.abc import Callable
from typing import Any

from ep_comm.data.errors import UnavailableError

_MOE = "vllm.model_executor.layers.fused_moe"
_BASE = f"{_MOE}.modular_kernel:FusedMoEPrepareAndFinalizeModular"
_FACTORY = "make_moe_prepare_and_finalize_naive_dp_ep"
_PREPARE = (
    "self a1 topk_weights topk_ids num_experts expert_map apply_router_weight_on_input quant_config defer_input_quant"
)
_FINALIZE = "self output fused_expert_output topk_weights topk_ids apply_router_weight_on_input weight_and_reduce_impl"

# vLLM passes most arguments by position, so a reordering would go unnoticed without their names.
_PARAMETERS = {
    f"{_BASE}.prepare": _PREPARE,
    f"{_BASE}.prepare_async": _PREPARE,
    f"{_BASE}.finalize": _FINALIZE,
    f"{_BASE}.finalize_async": _FINALIZE,
    f"{_BASE}.post_init_setup": "self fused_experts",
    f"{_BASE}.allocate_fused_expert_output": "self shape dtype device weight_and_reduce_impl",
    f"{_MOE}.modular_kernel:FusedMoEExpertsModular.output_hidden_dim": "self hidden_dim",
    f"{_MOE}.modular_kernel:FusedMoEKernel._post_init_setup": "self",
    f"{_MOE}.modular_kernel:FusedMoEExperts.is_supported_config": (
        "cls moe_config weight_key activation_key activation_format"
    ),
    f"{_MOE}.modular_kernel:FusedMoEExperts.process_weights_after_loading": "self layer",
    f"{_MOE}.all2all_utils:{_FACTORY}": "use_monolithic is_sequence_parallel num_dispatchers",
    "vllm.config.parallel:ParallelConfig.__post_init__": "self",
    "vllm.distributed.device_communicators.all2all:AgRsAll2AllManager.dispatch_router_logits": (
        "self hidden_states router_logits is_sequence_parallel extra_tensors"
    ),
}
_WORKER_PARAMETERS = {
    "vllm.v1.worker.worker_base:WorkerWrapperBase.init_device": "self",
    "vllm.v1.worker.worker_base:WorkerBase.execute_model": "self scheduler_output",
    "vllm.v1.worker.worker_base:WorkerBase.sample_tokens": "self grammar_output",
    "vllm.v1.worker.worker_base:WorkerBase.compile_or_warm_up_model": "self",
    "vllm.v1.executor.abstract:Executor.get_class": "vllm_config",
    "vllm.v1.executor.abstract:Executor.initialize_from_config": "self kv_cache_configs",
    "vllm.v1.outputs:AsyncModelRunnerOutput.get_output": "self",
}
_METHOD = f"{_MOE}.fused_moe_method_base:FusedMoEMethodBase"
_LAYER_PARAMETERS = {
    f"{_MOE}.routed_experts:RoutedExperts._get_quant_method": "self prefix quant_config moe_config",
    f"{_METHOD}.apply": "self layer x topk_weights topk_ids shared_experts shared_experts_input",
    f"{_METHOD}.maybe_roundup_sizes": "self hidden_size intermediate_size_per_partition act_dtype moe_parallel_config",
    f"{_METHOD}.process_weights_after_loading": "self layer",
    "vllm.model_executor.layers.quantization.online.requantization:skip_checkpoint_backend_selection": "",
    "vllm.model_executor.layers.quantization.online.fp8:_Fp8OnlineMoEBase._setup_kernel": (
        "self layer w13 w2 w13_scale w2_scale w13_input_scale w2_input_scale"
    ),
    "vllm.model_executor.model_loader.reload.direct:_module_refusal": "model",
    "vllm.model_executor.model_loader.reload.layerwise:_place_kernel_tensors": "layer info",
}
# The layer sets these, and would give wrong results if vLLM no longer read them.
_LAYER_NAMES = (f"{_METHOD}.supports_internal_mk", f"{_MOE}.config:FusedMoEConfig.tp_shard_with_padding")
_IMPLEMENTED = {
    *("prepare", "finalize", "activation_format", "topk_indices_dtype"),
    *("max_num_tokens_per_rank", "num_dispatchers", "output_is_reduced"),
}


def check_contract() -> None:
    _check("MoE interface", _first_difference)


def check_worker_contract() -> None:
    _check("worker interface", _first_worker_difference)


def check_layer_contract() -> None:
    _check("quantization methods", _first_layer_difference)


def check_recovery_contract() -> None:
    _check("fault tolerance", _first_recovery_difference)


def _check(interface: str, first_difference: Callable[[], str | None]) -> None:
    if importlib.util.find_spec("vllm") is None:
        raise UnavailableError("ep_comm.integrations.vllm needs vLLM, which is not installed")
    try:
        difference = first_difference()
    except (ImportError, AttributeError) as error:
        difference = str(error)
    if difference:
        raise UnavailableError(
            f"ep_comm does not recognise the {interface} of vLLM {_find('vllm:__version__')}: {difference}. "
            "It is known to fit 0.35 and 0.36. "
            "To run without ep_comm, unset EP_COMM_TRANSPORT and EP_COMM_DEEP_EP, and drop --moe-backend ep_comm."
        )


def _find(name: str) -> Any:
    return pkgutil.resolve_name(name)


def _other_parameters(parameters: dict[str, str]) -> str | None:
    for name, expected in parameters.items():
        found = list(inspect.signature(_find(name)).parameters)
        if found != expected.split():
            return f"{name.partition(':')[2]} takes ({', '.join(found)}), not ({', '.join(expected.split())})"
    return None


def _first_worker_difference() -> str | None:
    if difference := _other_parameters(_WORKER_PARAMETERS):
        return difference
    abstract = _find("vllm.v1.outputs:AsyncModelRunnerOutput").__abstractmethods__
    if missing := abstract - {"get_output", "get_kv_connector_output"}:
        return f"an AsyncModelRunnerOutput must now implement {', '.join(sorted(missing))}"
    call = _find("vllm.v1.executor.multiproc_executor:MultiprocExecutor.collective_rpc")
    if missing := {"unique_reply_rank", "kv_output_aggregator"} - set(inspect.signature(call).parameters):
        return f"collective_rpc no longer takes {', '.join(sorted(missing))}"
    return None


def _first_recovery_difference() -> str | None:
    sentinel = "vllm.v1.worker.sentinel.gpu_worker_sentinel:WorkerSentinel"
    if "retry" not in _find(f"{sentinel}.scale_down").__code__.co_names:
        return "scale_down no longer calls retry"
    if "needs_kv_cache_zeroing" not in _find("vllm.v1.kv_cache_interface:KVCacheConfig").__dataclass_fields__:
        return "KVCacheConfig no longer has needs_kv_cache_zeroing"
    return _other_parameters({f"{sentinel}.retry": "self ft_request"})


def _first_layer_difference() -> str | None:
    for name in _LAYER_NAMES:
        _find(name)
    return _other_parameters(_LAYER_PARAMETERS)


def _first_difference() -> str | None:
    if difference := _other_parameters(_PARAMETERS):
        return difference
    if missing := _find(_BASE).__abstractmethods__ - _IMPLEMENTED:
        return f"a prepare-finalize must now implement {', '.join(sorted(missing))}"
    if _FACTORY not in inspect.unwrap(_find(f"{_MOE}.all2all_utils:maybe_make_prepare_finalize")).__code__.co_names:
        return f"maybe_make_prepare_finalize no longer calls {_FACTORY}"
    return None
