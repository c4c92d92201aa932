"""Refuses shared experts of which vLLM would add only a part to each token, whoever runs the routed ones."""

from typing import Any

from ep_comm.data.errors import ArgumentError


def refuse_partial_shared_experts(worker: Any, config: Any) -> None:
    """With sequence parallelism, no all-reduce follows the layer. Some models cut their shared experts all the same."""
    if config.parallel_config.tensor_parallel_size == 1:
        return
    from vllm.model_executor.layers.fused_moe.runner.moe_runner import MoERunner
    from vllm.model_executor.layers.linear import RowParallelLinear

    for layer in worker.get_model().modules():
        if (
            not isinstance(layer, MoERunner)
            or layer.shared_experts is None
            or not layer.moe_config.is_sequence_parallel
        ):
            continue
        parts = list(layer.shared_experts.modules())
        is_cut = any(isinstance(part, RowParallelLinear) and part.tp_size > 1 for part in parts)
        gathers_tokens = any(getattr(part, "shard_sequence_parallel", False) for part in parts)
        if is_cut and not gathers_tokens:
            raise ArgumentError(
                f"ep_comm won't serve {layer.layer_name}, since its outputs would be wrong: vLLM cuts this model's "
                "shared experts among tensor-parallel ranks that hold different tokens, so each token would get only "
                "a part of them. Set --tensor-parallel-size or --data-parallel-size to 1"
            )
