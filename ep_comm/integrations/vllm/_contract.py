"""Checks that the installed vLLM has the interfaces that the adapter and the plugin were written against."""

import importlib.util
import inspect
import pkgutil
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
    f"{_MOE}.modular_kernel:FusedMoEKernel._post_init_setup": "self",
    f"{_MOE}.all2all_utils:{_FACTORY}": "use_monolithic is_sequence_parallel num_dispatchers",
    "vllm.config.parallel:ParallelConfig.__post_init__": "self",
    "vllm.distributed.device_communicators.all2all:AgRsAll2AllManager.dispatch_router_logits": (
        "self hidden_states router_logits is_sequence_parallel extra_tensors"
    ),
}
_IMPLEMENTED = {
    *("prepare", "finalize", "activation_format", "topk_indices_dtype"),
    *("max_num_tokens_per_rank", "num_dispatchers", "output_is_reduced"),
}


def check_contract() -> None:
    if importlib.util.find_spec("vllm") is None:
        raise UnavailableError("ep_comm.integrations.vllm needs vLLM, which is not installed")
    try:
        difference = _first_difference()
    except (ImportError, AttributeError) as error:
        difference = str(error)
    if difference:
        raise UnavailableError(
            f"ep_comm does not recognise the MoE interface of vLLM {_find('vllm:__version__')}: {difference}. "
            "It is known to fit 0.26, 0.32 and 0.35. Unset EP_COMM_TRANSPORT to run without ep_comm."
        )


def _find(name: str) -> Any:
    return pkgutil.resolve_name(name)


def _first_difference() -> str | None:
    for name, expected in _PARAMETERS.items():
        found = list(inspect.signature(_find(name)).parameters)
        if found != expected.split():
            return f"{name.partition(':')[2]} takes ({', '.join(found)}), not ({', '.join(expected.split())})"
    if missing := _find(_BASE).__abstractmethods__ - _IMPLEMENTED:
        return f"a prepare-finalize must now implement {', '.join(sorted(missing))}"
    if _FACTORY not in inspect.unwrap(_find(f"{_MOE}.all2all_utils:maybe_make_prepare_finalize")).__code__.co_names:
        return f"maybe_make_prepare_finalize no longer calls {_FACTORY}"
    return None
