"""A model may bring its own way to move tokens. So before a server starts, some must have come through ep_comm."""

import os
from collections.abc import Iterator
from typing import Any, NamedTuple, TypeVar

import torch.distributed as dist
from vllm import distributed

from ep_comm.data.errors import ArgumentError
from ep_comm.integrations.vllm._settings import BACKEND

_Own = TypeVar("_Own")


class _Stage(NamedTuple):
    made_a_step: bool
    layers_move_tokens: list[bool]
    """For vLLM's own MoE layers in the served model. Of a layer that the model brings, nothing is known."""


def connect_whole_layers(worker: Any, config: Any) -> None:
    """With `--moe-backend ep_comm`, some layers must be ours. Collective among all workers."""
    if config.kernel_config.moe_backend != BACKEND or not config.model_config.is_moe or config.is_mm_encoder_only:
        return
    from ep_comm.integrations.vllm._whole.takeover import connect_layers

    if not any(_every_stage(connect_layers(worker.get_model()), config.parallel_config.pipeline_parallel_size)):
        raise ArgumentError(
            "--moe-backend ep_comm can't run this model: it brings MoE layers of its own, in place of vLLM's"
        )


def is_asked_to_move_tokens() -> bool:
    return _setting() is not None


def refuse_bypass(worker: Any, config: Any, made_a_step: bool) -> None:
    """After the model has run. Collective among the pipeline's stages."""
    parallel = config.parallel_config
    if not (setting := _setting()) or not config.model_config.is_moe or config.is_mm_encoder_only:
        return
    one_stage = parallel.tensor_parallel_size * parallel.prefill_context_parallel_size
    if parallel.data_parallel_size == 1 and not (parallel.enable_expert_parallel and one_stage > 1):
        return
    stages = _every_stage(_Stage(made_a_step, _layers_move_tokens(worker)), parallel.pipeline_parallel_size)
    layers = [moves for stage in stages for moves in stage.layers_move_tokens]
    # The steps may be only a draft model's, which can have another backend.
    if any(stage.made_a_step for stage in stages) and (layers or config.speculative_config is None):
        return
    # Tensor-parallel ranks hold the same tokens, so in one replica vLLM's own layers only add their results.
    if parallel.data_parallel_size == 1 and layers and not any(layers):
        return
    raise ArgumentError(
        f"{setting} is set, but the model has run, and none of its tokens went through ep_comm. It has "
        f"--all2all-backend {parallel.all2all_backend} and --moe-backend {config.kernel_config.moe_backend}; "
        f"{_NEEDS[setting]}. Change those, or unset the variable"
    )


_NEEDS = {
    "EP_COMM_TRANSPORT": "ep_comm needs experts that leave the moving of tokens to vLLM",
    "EP_COMM_DEEP_EP": "ep_comm needs --enable-expert-parallel, and one of the deepep_* backends",
}


def _setting() -> str | None:
    """A program that has only called DeepEP's `install` didn't ask that vLLM's tokens take that way."""
    return next((name for name in _NEEDS if os.environ.get(name, "") not in ("", "0")), None)


def _layers_move_tokens(worker: Any) -> list[bool]:
    configs: Iterator[Any] = (getattr(module, "moe_config", None) for module in worker.get_model().modules())
    return [moe.moe_parallel_config.use_all2all_kernels for moe in configs if hasattr(moe, "moe_parallel_config")]


def _every_stage(own: _Own, count: int) -> list[_Own]:
    """A stage may hold only dense layers."""
    stages = [own] * count
    if count > 1:
        dist.all_gather_object(stages, own, distributed.get_pp_group().cpu_group)
    return stages
