"""Puts the adapter in the place of vLLM's all-gather path. vLLM has no registry for this, so names are rebound."""

import functools
import logging
from collections.abc import Callable
from typing import Any

from vllm.config import ParallelConfig, get_current_vllm_config
from vllm.distributed.device_communicators.all2all import AgRsAll2AllManager
from vllm.model_executor.layers.fused_moe import all2all_utils
from vllm.model_executor.layers.fused_moe.modular_kernel import FusedMoEKernel

from ep_comm.data.errors import ArgumentError
from ep_comm.integrations.vllm._adapter import EpCommPrepareAndFinalize
from ep_comm.integrations.vllm._log import log_once

_BACKEND = "allgather_reducescatter"


def install(transport: str, options: dict[str, Any]) -> None:
    def make(original: Any, use_monolithic: bool, is_sequence_parallel: bool = False, num_dispatchers: int = 1) -> Any:
        if use_monolithic or not get_current_vllm_config().parallel_config.enable_expert_parallel:
            return original(use_monolithic, is_sequence_parallel, num_dispatchers)
        return EpCommPrepareAndFinalize(transport, **options)

    _wrap(all2all_utils, "make_moe_prepare_and_finalize_naive_dp_ep", make)
    _wrap(ParallelConfig, "__post_init__", _claim_backend)
    _wrap(FusedMoEKernel, "_post_init_setup", _report_other_kernels)
    _wrap(AgRsAll2AllManager, "dispatch_router_logits", _report_gathered_logits)


def _wrap(owner: Any, name: str, around: Callable[..., Any]) -> None:
    """Route calls through `around(original, ...)`. A plugin may be loaded twice, so this replaces its own wrapper."""
    current = getattr(owner, name)
    original = getattr(current, "_without_ep_comm", current)

    @functools.wraps(original)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        return around(original, *args, **kwargs)

    wrapper._without_ep_comm = original  # type: ignore[attr-defined]
    setattr(owner, name, wrapper)


def _conflict(setting: str) -> ArgumentError:
    return ArgumentError(f"EP_COMM_TRANSPORT conflicts with {setting}; drop one of the two")


def _check_backend(backend: str) -> None:
    if backend == "passthrough":
        raise _conflict("a --moe-backend that moves tokens itself (all2all backend 'passthrough')")
    # vLLM turns its two retired names into ours.
    if backend not in (_BACKEND, "naive", "pplx"):
        raise _conflict(f"--all2all-backend {backend}, since ep_comm runs behind {_BACKEND}")


def _claim_backend(original: Any, config: ParallelConfig) -> None:
    # On Blackwell "auto" would pick FlashInfer, and never ask for the adapter.
    if config.all2all_backend == "auto":
        config.all2all_backend = _BACKEND
    _check_backend(config.all2all_backend)
    if config.use_ubatching:
        raise _conflict("microbatching (--enable-dbo, --ubatch-size)")
    if config.enable_elastic_ep:
        raise _conflict("--enable-elastic-ep")
    original(config)


def _report_unused(reason: str) -> None:
    log_once(logging.WARNING, f"EP_COMM_TRANSPORT is set, but ep_comm is not used {reason}")


def _report_other_kernels(original: Any, kernel: FusedMoEKernel) -> None:
    parallel = kernel.fused_experts.moe_config.moe_parallel_config
    _check_backend(parallel.all2all_backend)
    original(kernel)
    if isinstance(kernel.prepare_finalize, EpCommPrepareAndFinalize):
        return
    if not parallel.use_all2all_kernels:
        _report_unused("without --enable-expert-parallel and --data-parallel-size of 2 or more")
    elif kernel.is_monolithic:
        experts = type(kernel.fused_experts).__name__
        _report_unused(f"with {experts}, which does its own routing; choose another --moe-backend")
    else:
        _report_unused(f"in layers that bring their own {type(kernel.prepare_finalize).__name__}")


def _report_gathered_logits(original: Any, *args: Any, **kwargs: Any) -> Any:
    """A quantization method with no modular kernel never asks for a prepare-finalize, and shows only here."""
    _report_unused("in layers that route after vLLM's all-gather")
    return original(*args, **kwargs)
