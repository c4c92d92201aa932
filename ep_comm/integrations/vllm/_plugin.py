"""Puts the adapter in the place of vLLM's all-gather path."""

import copy
import dataclasses
import logging
from typing import Any

from vllm.config import ParallelConfig, get_current_vllm_config
from vllm.distributed.device_communicators.all2all import AgRsAll2AllManager
from vllm.model_executor.layers.fused_moe import all2all_utils
from vllm.model_executor.layers.fused_moe.modular_kernel import FusedMoEExperts, FusedMoEKernel

from ep_comm.data.errors import ArgumentError
from ep_comm.integrations.vllm._adapter import EpCommPrepareAndFinalize
from ep_comm.integrations.vllm._log import log_once
from ep_comm.integrations.vllm._rebind import wrap
from ep_comm.integrations.vllm._settings import FAULT_TOLERANCE

_BACKEND = "allgather_reducescatter"


def install(transport: str, timeout_s: float) -> None:
    def make(original: Any, use_monolithic: bool, is_sequence_parallel: bool = False, num_dispatchers: int = 1) -> Any:
        if use_monolithic or not get_current_vllm_config().parallel_config.enable_expert_parallel:
            return original(use_monolithic, is_sequence_parallel, num_dispatchers)
        return EpCommPrepareAndFinalize(transport, timeout_s=timeout_s)

    wrap(all2all_utils, "make_moe_prepare_and_finalize_naive_dp_ep", make)
    wrap(ParallelConfig, "__post_init__", _claim_backend)
    wrap(FusedMoEExperts, "is_supported_config", _choose_experts)
    wrap(FusedMoEKernel, "_post_init_setup", _refuse_other_kernels)
    wrap(AgRsAll2AllManager, "dispatch_router_logits", _refuse_gathered_logits)


def _conflict(setting: str) -> ArgumentError:
    return ArgumentError(f"EP_COMM_TRANSPORT conflicts with {setting}; drop one of the two")


def _check_backend(backend: str) -> None:
    if backend == "passthrough":
        raise _conflict("a --moe-backend that moves tokens itself (all2all backend 'passthrough')")
    # vLLM still takes these two names, and turns them into ours.
    if backend not in (_BACKEND, "naive", "pplx"):
        raise _conflict(f"--all2all-backend {backend}, since ep_comm runs behind {_BACKEND}")


def _claim_backend(original: Any, config: ParallelConfig) -> None:
    # On Blackwell "auto" would pick FlashInfer, and never ask for the adapter.
    if config.all2all_backend == "auto":
        config.all2all_backend = _BACKEND
    if config.enable_fault_tolerance:
        raise _conflict(FAULT_TOLERANCE)
    _check_backend(config.all2all_backend)
    if config.use_ubatching:
        raise _conflict("microbatching (--enable-dbo, --ubatch-size)")
    if config.enable_elastic_ep:
        raise _conflict("--enable-elastic-ep")
    original(config)


def _choose_experts(original: Any, cls: Any, moe_config: Any, *args: Any, **kwargs: Any) -> tuple[bool, str | None]:
    """vLLM asks its kernels, the fastest first. Any will do that runs behind the all-gather or FlashInfer's exchange.

    The adapter's rows suit both. TensorRT-LLM's modular bf16 kernel leaves the all-gather to its monolithic twin.
    """
    parallel = moe_config.moe_parallel_config
    if cls.is_monolithic() and parallel.use_all2all_kernels:
        return False, "kernel does its own routing, which would bypass ep_comm (EP_COMM_TRANSPORT is set)"
    supported, reason = original(cls, moe_config, *args, **kwargs)
    if not supported and parallel.use_ag_rs_all2all_kernels:
        one_sided = copy.copy(moe_config)
        one_sided.moe_parallel_config = dataclasses.replace(parallel, all2all_backend="flashinfer_nvlink_one_sided")
        if original(cls, one_sided, *args, **kwargs)[0]:
            return True, None
    return supported, reason


def _refuse_other_kernels(original: Any, kernel: FusedMoEKernel) -> None:
    parallel = kernel.fused_experts.moe_config.moe_parallel_config
    _check_backend(parallel.all2all_backend)
    original(kernel)
    if isinstance(kernel.prepare_finalize, EpCommPrepareAndFinalize):
        return
    if parallel.use_all2all_kernels and kernel.is_monolithic:
        raise _conflict(f"{type(kernel.fused_experts).__name__}, which does its own routing (see --moe-backend)")
    if parallel.use_all2all_kernels:
        raise _conflict(f"layers that bring their own {type(kernel.prepare_finalize).__name__}")
    if parallel.dp_size > 1:
        raise _conflict("data parallelism without --enable-expert-parallel")
    log_once(
        logging.WARNING,
        "EP_COMM_TRANSPORT is set, but this layer moves no tokens between ranks: "
        "that takes --enable-expert-parallel and --data-parallel-size of 2 or more",
    )


def _refuse_gathered_logits(original: Any, *args: Any, **kwargs: Any) -> Any:
    """A quantization method with no modular kernel never asks for a prepare-finalize, and shows only here."""
    raise _conflict("layers that route after vLLM's all-gather, as a quantization method with no modular kernel does")
