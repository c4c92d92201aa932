"""The settings and layers that the whole layer can't serve. They are refused while the model is built."""

from typing import Any

from vllm.distributed.eplb.eplb_state import EplbState
from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts

from ep_comm.data.errors import ArgumentError
from ep_comm.integrations.vllm._settings import FAULT_TOLERANCE

# They differ only in how they load. Any other subclass may compute something of its own.
_PLAIN_LAYERS = ("RoutedExperts", "GptOssRoutedExperts", "TransformersRoutedExperts")


def refusal(layer: RoutedExperts, reason: str) -> ArgumentError:
    return ArgumentError(f"--moe-backend ep_comm can't run {layer.layer_name}: {reason}")


def check_fault_tolerance(config: Any) -> None:
    if config.parallel_config.enable_fault_tolerance:
        raise ArgumentError(f"--moe-backend ep_comm conflicts with {FAULT_TOLERANCE}; drop one of the two")


def check_settings(config: Any) -> None:
    check_fault_tolerance(config)
    parallel, offload = config.parallel_config, config.offload_config
    conflicts = {
        f"--all2all-backend {parallel.all2all_backend}, since ep_comm moves the tokens itself": (
            parallel.all2all_backend != "allgather_reducescatter"
        ),
        "microbatching (--enable-dbo, --ubatch-size)": parallel.use_ubatching,
        "--enable-elastic-ep": parallel.enable_elastic_ep,
        "offloading weights (--cpu-offload-gb, --offload-group-size), since the experts stay on the GPU": (
            offload.uva.cpu_offload_gb > 0 or offload.prefetch.offload_group_size > 0
        ),
        "--monokernel, which reads the experts' weights itself": getattr(config.kernel_config, "monokernel", False),
    }
    for setting, is_set in conflicts.items():
        if is_set:
            raise ArgumentError(f"--moe-backend ep_comm conflicts with {setting}; drop one of the two")


def check_layer(layer: RoutedExperts) -> None:
    moe = layer.moe_config
    if type(layer).__name__ not in _PLAIN_LAYERS or type(moe).__name__ != "FusedMoEConfig":
        raise refusal(layer, f"the model brings its own experts ({type(layer).__name__}, {type(moe).__name__})")
    if moe.is_lora_enabled:
        raise refusal(layer, "it has no LoRA on the experts; leave them out with --lora-target-modules")
    if layer.expert_map_manager.num_fused_shared_experts:
        raise refusal(layer, "its shared experts are fused into the routed ones")
    if not moe.use_ep and (moe.dp_size > 1 or moe.pcp_size > 1 or moe.is_sequence_parallel):
        raise refusal(layer, "its ranks hold different tokens, which needs --enable-expert-parallel")


def check_reload(layer: RoutedExperts, eplb: Any) -> None:
    """vLLM's loader puts each expert in the slots that it had at the start, wherever EPLB now sends its tokens."""
    if eplb is None or eplb.logical_to_physical_map is None:
        return
    moe = layer.moe_config
    spare = moe.num_experts - moe.num_logical_experts
    loaded = EplbState.build_initial_global_physical_to_logical_map(moe.num_logical_experts, spare)
    for expert, slots in enumerate(eplb.logical_to_physical_map.tolist()):
        if any(slot >= 0 and loaded[slot] != expert for slot in slots):
            raise refusal(layer, "EPLB has moved its experts, and vLLM would reload them into their old slots")
